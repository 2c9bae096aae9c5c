//! One task of a Nomad job, with what it takes from its group.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::api::{Kind, variables};
use crate::import::field::{Field, Weight};
use crate::import::records::Records;
use crate::import::units::{self, push};

pub struct Setting<'a, 'b, 'c> {
    pub job: Field<'a>,
    pub group: Field<'a>,
    pub name: &'b str,
    pub namespace: Option<&'a str>,
    /// The Job's spec.
    pub spec: &'b mut Value,
    pub records: &'b mut Records<'c>,
    /// The labels of the ports that an earlier task has.
    pub placed_ports: Vec<&'a str>,
}

/// What Nomad's `${NAME}` stand for in one task.
#[derive(Default)]
struct Variables(BTreeMap<String, String>);

impl Variables {
    fn filled(&self, field: Field, text: &str) -> String {
        units::substitute(text, |name| {
            let known = self
                .0
                .get(name)
                .cloned()
                .or_else(|| Some(format!("$({})", variables::of_label(name.strip_prefix("meta.")?))));
            // Any other plain name is left for the task's shell.
            if known.is_none() && (name.starts_with("NOMAD_") || name.contains(['.', '('])) {
                field.lose(format!("${{{name:.80}}} has no equal in Berth"));
            }
            known
        })
    }

    fn text(&self, field: Field) -> Option<String> {
        let text = self.filled(field, field.text()?);
        if text.contains("$NOMAD_") {
            field.lose("Berth sets no $NOMAD_ variables; see its own under BERTH_");
        }
        Some(text)
    }

    fn texts(&self, field: Field) -> Vec<String> {
        field.items().into_iter().filter_map(|item| self.text(item)).collect()
    }
}

impl<'a> Setting<'a, '_, '_> {
    pub fn task(&mut self, task: Field<'a>, all: &[Field<'a>]) -> Option<Value> {
        let (driver, config, hook) = (task.get("driver"), task.get("config"), task.get("lifecycle.hook").text());
        let is_container = matches!(driver.text(), Some("docker" | "podman"));
        if !is_container && !matches!(driver.text(), Some("exec" | "exec2" | "raw_exec")) || hook == Some("poststop") {
            task.lose(
                "the task is left out: Berth runs containers and processes, and none after the others have stopped",
            );
            return None;
        }
        if matches!(driver.text(), Some("exec" | "exec2")) {
            driver.note(Weight::Lost, "a process is not isolated, and runs as the agent's user unless it has a `user`");
        }
        let is_sidecar = task.get("lifecycle.sidecar").flag();
        if hook == Some("poststart") {
            task.get("lifecycle").lose("the task starts with the others, and is restarted like them");
        }
        let is_init = hook == Some("prestart") && !is_sidecar;
        let network = self.group.get("network").or(task.get("resources.network"));
        network.pass_over(&["mbits"]);
        let mode = config.get("network_mode").or(network
            .get("mode")
            .present()
            .filter(|mode| mode.short() != Some("host"))
            .unwrap_or(config.get("network_mode")));
        let is_bridged = is_container
            && mode.parsed("host or bridge", |mode| ["host", "bridge"].contains(&mode).then_some(mode)) != Some("host");
        if all.len() > 1 && network.get("mode").short() == Some("bridge") {
            network.get("mode").note(Weight::Lost, "a job's containers share `localhost` only with `network: Host`");
        }
        let mut names = self.variables(task, is_container);
        let ports = self.ports(
            task,
            network,
            is_bridged,
            !is_init && (!is_container || !is_bridged || network.get("mode").short() == Some("bridge")),
            &mut names,
        );
        let resources = task.get("resources");
        resources.get("cpu").replace("`resources.cpu` would be a hard limit in cores, and not a share in MHz");
        let mut made = json!({
            "name": units::name(task.label().unwrap_or_default()),
            "init": is_init,
            "user": task.get("user").text(),
            "stopTimeout": task.get("kill_timeout").text(),
            "stopSignal": task.get("kill_signal").text(),
            "resources": {
                "cpu": resources.get("cores").text(),
                "memory": resources.get("memory_max").or(resources.get("memory")).number().map(|mebibytes| format!("{mebibytes}Mi")),
            },
            "ports": ports,
        });
        let command: Vec<_> =
            names.texts(config.get("command")).into_iter().chain(names.texts(config.get("args"))).collect();
        made[if is_container { "args" } else { "command" }] = json!(command);
        made["workingDir"] = json!(names.text(config.get("work_dir")));
        for level in [self.job, self.group, task] {
            for entry in level.all("meta").into_iter().flat_map(Field::entries) {
                made["env"][format!("NOMAD_META_{}", entry.key)] = json!(names.text(entry));
            }
        }
        for entry in task.all("env").into_iter().flat_map(Field::entries) {
            made["env"][entry.key] = json!(names.text(entry));
        }
        task.all("template").into_iter().for_each(|block| template(block, is_container, &names, &mut made));
        task.all("volume_mount").into_iter().for_each(|block| self.mount(block, &names, &mut made));
        if is_container {
            made["network"] = json!((!is_bridged).then_some("Host"));
            self.container(config, &names, &mut made);
        }
        if !is_init {
            [self.group, task]
                .iter()
                .flat_map(|level| level.all("service"))
                .for_each(|service| self.service(service, task, &names, &mut made));
        }
        plugin(task.get("csi_plugin"), &mut made);
        Some(made)
    }

    fn variables(&self, task: Field, is_container: bool) -> Variables {
        let of_berth = [
            ("NOMAD_ALLOC_INDEX", "INDEX"),
            ("NOMAD_ALLOC_ID", "ALLOC"),
            ("NOMAD_ALLOC_NAME", "ALLOC"),
            ("NOMAD_SHORT_ALLOC_ID", "ALLOC"),
            ("NOMAD_JOB_NAME", "JOB"),
            ("NOMAD_JOB_ID", "JOB"),
            ("NOMAD_NAMESPACE", "NAMESPACE"),
            ("node.unique.name", "NODE"),
            ("node.unique.id", "NODE"),
            ("attr.unique.hostname", "NODE"),
            ("attr.unique.network.ip-address", "NODE_IP"),
        ];
        let mut names: BTreeMap<_, _> =
            of_berth.iter().map(|(theirs, ours)| (theirs.to_string(), format!("$(BERTH_{ours})"))).collect();
        let root = if is_container { "/" } else { "" };
        names.extend([
            ("NOMAD_TASK_DIR".into(), format!("{root}local")),
            ("NOMAD_SECRETS_DIR".into(), format!("{root}secrets")),
        ]);
        for (name, level) in [("NOMAD_TASK_NAME", task), ("NOMAD_GROUP_NAME", self.group)] {
            names.insert(name.into(), level.label().unwrap_or_default().into());
        }
        let metas = [self.job, self.group, task]
            .into_iter()
            .flat_map(|level| level.get("meta").keys())
            .map(|key| format!("NOMAD_META_{key}"));
        names.extend(
            metas
                .chain(task.get("env").keys().into_iter().map(String::from))
                .map(|name| (name.clone(), format!("$({name})"))),
        );
        Variables(names)
    }

    /// The task gets the ports that its `config` names. With `takes_rest`, it also gets those that no task has yet.
    fn ports(
        &mut self,
        task: Field<'a>,
        network: Field<'a>,
        is_bridged: bool,
        takes_rest: bool,
        names: &mut Variables,
    ) -> Vec<Value> {
        let (listed, mapped) = (task.get("config.ports").texts(), task.get("config.port_map"));
        let is_own_network = !self.group.get("network").exists();
        let mut ports = Vec::new();
        for port in network.all("port") {
            let label = port.label().unwrap_or_default();
            let (name, fixed) = (units::name(label), port.get("static").number());
            let to = port.get("to").or(mapped.child(label)).short().and_then(|to| to.parse::<u64>().ok());
            let inside = to.filter(|_| is_bridged).or(fixed);
            let on_node = fixed.map_or(format!("$({})", variables::of_port(&name)), |number| number.to_string());
            let told = [
                ("PORT", inside.map_or(on_node.clone(), |number| number.to_string())),
                ("ADDR", format!("$(BERTH_NODE_IP):{on_node}")),
                ("IP", "$(BERTH_NODE_IP)".into()),
                ("HOST_IP", "$(BERTH_NODE_IP)".into()),
                ("HOST_PORT", on_node),
            ];
            names.0.extend(told.map(|(what, value)| (format!("NOMAD_{what}_{}", label.replace('-', "_")), value)));
            if (takes_rest || is_own_network || listed.contains(&label)) && !self.placed_ports.contains(&label) {
                self.placed_ports.push(label);
                let on_node = fixed.map_or(json!("auto"), |number| json!(Some(number).filter(|_| fixed != inside)));
                ports.push(json!({"name": name, "port": inside, "hostPort": on_node}));
            }
        }
        ports
    }

    fn mount(&mut self, block: Field, names: &Variables, made: &mut Value) {
        let label = block.get("volume").text();
        let Some(volume) = self.group.all("volume").into_iter().find(|volume| volume.label() == label) else {
            return block.lose("the mount is left out, as the group has no such volume");
        };
        volume.pass_over(&["access_mode", "attachment_mode"]);
        block.get("propagation_mode").expect(&["private"]);
        let source = units::name(volume.get("source").text().unwrap_or_default());
        let read_only = block.get("read_only").flag() | volume.get("read_only").flag();
        let mut mount = json!({"path": names.text(block.get("destination")), "readOnly": read_only});
        let is_of_host = volume.get("type").text() != Some("csi");
        if volume.get("per_alloc").flag() {
            let template = json!({"name": source, "spec": self.records.assumed_volume(volume)});
            let names = format!("{}-{source}-INDEX", units::name(self.name));
            volume.note(
                Weight::Lost,
                format!("each allocation has the Volume {names}; to keep the disks, give their Volumes those names"),
            );
            if self.spec["volumeTemplates"].as_array().is_none_or(|templates| !templates.contains(&template)) {
                push(&mut self.spec["volumeTemplates"], template);
            }
            mount["template"] = json!(source);
        } else {
            if is_of_host {
                volume.note(Weight::Lost, format!("Berth has no host volumes; create the Volume {source} and fill it with `berth cp`, or use `hostMounts`"));
            }
            mount["volume"] = json!(source);
        }
        push(&mut made["mounts"], mount);
    }

    fn container(&mut self, config: Field, names: &Variables, made: &mut Value) {
        let is_on_host = |key| config.get(key).parsed("host", |mode| (mode == "host").then_some(())).is_some();
        let own = json!({
            "image": names.text(config.get("image")).map(|image| image.trim_start_matches("docker://").to_owned()),
            "command": names.texts(config.get("entrypoint")),
            "pullPolicy": config.get("force_pull").flag().then_some("Always"),
            "privileged": config.get("privileged").flag(),
            "readOnlyRoot": config.get("readonly_rootfs").flag(),
            "capabilities": units::capabilities(config.get("cap_add")),
            "dropCapabilities": units::capabilities(config.get("cap_drop")),
            "shmSize": units::size(config.get("shm_size"), 1024.0),
            "sysctls": config.get("sysctl").strings(),
            "ulimits": config.get("ulimit").strings(),
            "hostPID": is_on_host("pid_mode"),
            "hostIPC": is_on_host("ipc_mode"),
        });
        json_patch::merge(made, &own);
        config.get("auth_soft_fail").replace("an image is pulled without a password unless it has a `pullSecret`");
        if let Some(auth) = config.get("auth").present() {
            let name = units::name(&format!("{}-{}-registry", self.name, made["name"].as_str().unwrap_or_default()));
            let data = json!({"username": auth.get("username").text(), "password": auth.get("password").text()});
            self.records.add(
                auth,
                Kind::Secret,
                json!({"name": name, "namespace": self.namespace}),
                json!({"data": data}),
            );
            made["pullSecret"] = json!(name);
        }
        for device in config.all("devices") {
            push(
                &mut made["devices"],
                json!(units::device(
                    device,
                    device.get("host_path").text().unwrap_or_default(),
                    device.get("container_path").text()
                )),
            );
        }
        for volume in config.all("volumes") {
            let text = names.text(volume).unwrap_or_default();
            let (source, path, read_only) = units::bind(volume, &text);
            bind(volume, source.unwrap_or_default(), path, read_only, made);
        }
        for mount in config.all("mount").into_iter().chain(config.all("mounts")) {
            let [source, path] = ["source", "target"].map(|key| names.text(mount.get(key)).unwrap_or_default());
            match mount.get("type").text() {
                Some("tmpfs") => push(&mut made["tmpfs"], json!(path)),
                Some("bind") => bind(mount, &source, &path, mount.get("readonly").flag(), made),
                _ => mount.lose("Docker's own volumes are left out; mount a Volume instead"),
            }
        }
    }

    /// Takes the service's first check for the task that has its port.
    fn service(&self, service: Field, task: Field, names: &Variables, made: &mut Value) {
        service.get("name").replace(&format!(
            "the job is found as {}.NAMESPACE.berth, and its ports by their SRV records",
            units::name(self.name)
        ));
        service.pass_over(&["provider", "port"]);
        let ports: Vec<_> = made["ports"].as_array().into_iter().flatten().map(|port| port["name"].clone()).collect();
        for check in service.all("check") {
            let port = check.get("port").or(service.get("port")).text().map(units::name);
            let is_own = match check.get("task").or(service.get("task")).text() {
                Some(name) => task.label() == Some(name),
                None => ports.contains(&json!(port)) || check.get("type").short() == Some("script"),
            };
            if !is_own || !made["readiness"].is_null() {
                continue;
            }
            check.pass_over(&["name"]);
            made["readiness"] = match check.get("type").text() {
                Some("tcp") => json!({"tcp": port}),
                Some("http") => json!({"http": {"port": port, "path": check.get("path").text()}}),
                Some("script") => {
                    json!({"command": ([names.texts(check.get("command")), names.texts(check.get("args"))].concat())})
                }
                _ => return check.lose("a check is by TCP, HTTP or a command"),
            };
            json_patch::merge(
                &mut made["readiness"],
                &json!({"interval": check.get("interval").text(), "timeout": check.get("timeout").text()}),
            );
        }
    }
}

fn template(block: Field, is_container: bool, names: &Variables, made: &mut Value) {
    let Some(text) = block.get("data").text() else {
        return block.lose("a template that has a `source` is left out; put its text in `files`");
    };
    block.get("change_mode").replace("a change to the job replaces its allocations");
    if text.contains(block.get("left_delimiter").text().unwrap_or("{{")) {
        block.note(
            Weight::Lost,
            "Berth fills in no templates, so the text is as it was written; use `secretEnv`, a Secret or a job's name",
        );
    }
    block.pass_over(&["right_delimiter"]);
    let destination = names.text(block.get("destination")).unwrap_or_default();
    if block.get("env").flag() {
        for (name, value) in text
            .lines()
            .filter(|line| !line.trim_start().starts_with(['#', '{']))
            .filter_map(|line| line.split_once('='))
        {
            made["env"][name.trim()] = json!(value.trim().trim_matches('"'));
        }
    } else {
        let path = Path::new(if is_container { "/" } else { "" }).join(destination);
        push(&mut made["files"], json!({"path": path, "text": text, "mode": block.get("perms").text()}));
    }
}

/// A source that is not a path of the host is in the task's own folder, so the files that are there go to `path` instead.
fn bind(field: Field, source: &str, path: &str, read_only: bool, made: &mut Value) {
    let own_folder = Path::new("/").join(source);
    let mut has_moved = false;
    for file in made["files"].as_array_mut().into_iter().flatten() {
        if let Some(Ok(rest)) = file["path"].as_str().map(|old| Path::new(old).strip_prefix(&own_folder)) {
            file["path"] = json!(Path::new(path).join(rest).components().collect::<std::path::PathBuf>());
            has_moved = true;
        }
    }
    match () {
        () if has_moved => {}
        () if source.starts_with('/') => {
            push(&mut made["hostMounts"], json!({"source": source, "path": path, "readOnly": read_only}))
        }
        () => field.lose(format!("the mount of {source} is left out, as no template writes there")),
    }
}

fn plugin(block: Field, made: &mut Value) {
    let Some(r#type) = block.get("type").parsed("a plugin's type", |word| {
        ["Controller", "Node", "Monolith"].into_iter().find(|known| known.eq_ignore_ascii_case(word))
    }) else {
        return;
    };
    made["csiPlugin"] = json!({"name": block.get("id").text().map(units::name), "type": r#type});
    block.get("health_timeout").replace("a plugin is used as soon as it answers");
    block.get("stage_publish_base_dir").replace("Berth gives the plugin its own paths");
    let folder = block.get("mount_dir").text().unwrap_or("/csi").trim_end_matches('/');
    // Nomad's examples write unix://csi/csi.sock, which is relative to the image's working folder.
    let spellings = [format!("unix://{folder}/csi.sock"), format!("unix:/{folder}/csi.sock")];
    let mend = |word: &mut Value| {
        *word = json!(word.as_str().map(|text| {
            spellings
                .iter()
                .fold(text.to_owned(), |text, old| text.replace(old, "$(CSI_ENDPOINT)"))
                .replace(&format!("{folder}/csi.sock"), "/csi/csi.sock")
        }));
    };
    for key in ["command", "args"] {
        made[key].as_array_mut().into_iter().flatten().for_each(mend);
    }
    if let Some(variables) = made["env"].as_object_mut() {
        variables.remove("CSI_ENDPOINT");
        variables.values_mut().for_each(mend);
    }
}
