//! Compose files. Each service becomes a Job, and each named volume a Volume.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};

use super::field::{Field, Weight};
use super::records::Records;
use super::units::{self, push};
use crate::api::Kind;

const NETWORKS: &str = "all jobs share the nodes' network";

pub fn convert(file: Field, folder: &Path, records: &mut Records) {
    file.pass_over(&["version", "name"]);
    file.get("networks").replace(NETWORKS);
    file.get("secrets").replace("each service that uses one says how to create it");
    let services = file.get("services").entries();
    let mut users = BTreeMap::<_, usize>::new();
    for source in services.iter().flat_map(|service| service.all("volumes")).filter_map(source_of) {
        *users.entry(source).or_default() += 1;
    }
    for volume in file.get("volumes").entries() {
        volume.get("driver").expect(&["local"]);
        let origin = volume.or(file.get("volumes"));
        let mut spec = records.assumed_volume(origin);
        spec["accessMode"] = json!((users.get(volume.key) > Some(&1)).then_some("SingleNodeMultiWriter"));
        records.add(origin, Kind::Volume, json!({"name": volume.key}), spec);
    }
    let mut needed = BTreeSet::new();
    for service in &services {
        needed.extend(service.get("depends_on").keys());
        needed.extend(service.all("depends_on").into_iter().filter_map(Field::short));
    }
    for service in &services {
        job(*service, needed.contains(service.key), folder, records);
    }
    file.pass_over(&file.keys().into_iter().filter(|key| key.starts_with("x-")).collect::<Vec<_>>());
}

fn source_of<'a>(mount: Field<'a>) -> Option<&'a str> {
    mount.short().map_or_else(|| mount.get("source").short(), |text| Some(text.split_once(':')?.0))
}

fn job(service: Field, is_needed: bool, folder: &Path, records: &mut Records) {
    let name = units::name(service.key);
    service.get("build").lose(format!("Berth builds no images; build the image of {name}, and push it to a registry"));
    service.get("networks").replace(NETWORKS);
    service.get("depends_on").replace("jobs start in any order, and a task that fails is restarted");
    for key in ["container_name", "hostname", "links"] {
        service.get(key).replace(&format!("the job is found as {name}"));
    }
    service
        .get("env_file")
        .lose("env_file is not read; put its variables in `env`, or in a Secret that `envFrom` names");
    if !matches!(service.get("restart").text(), Some("always" | "unless-stopped")) {
        service.get("restart").replace("a task is always restarted; `type: Batch` runs one to its end");
    }
    service.get("deploy.restart_policy").replace("a task is always restarted");
    let is_on_host = |key| service.get(key).parsed("host", |mode| (mode == "host").then_some(())).is_some();
    let limits = service.get("deploy.resources.limits");
    let mut task = json!({
        "name": name,
        "image": text(service.get("image")).unwrap_or(name.clone()),
        "command": words(service.get("entrypoint")),
        "args": words(service.get("command")),
        "env": pairs(service.get("environment")),
        "user": text(service.get("user")),
        "workingDir": text(service.get("working_dir")),
        "privileged": service.get("privileged").flag(),
        "readOnlyRoot": service.get("read_only").flag(),
        "capabilities": units::capabilities(service.get("cap_add")),
        "dropCapabilities": units::capabilities(service.get("cap_drop")),
        "sysctls": pairs(service.get("sysctls")),
        "shmSize": units::size(service.get("shm_size"), 1024.0),
        "stopSignal": service.get("stop_signal").text(),
        "stopTimeout": service.get("stop_grace_period").text(),
        "tmpfs": service.get("tmpfs").texts(),
        "network": is_on_host("network_mode").then_some("Host"),
        "hostPID": is_on_host("pid"),
        "hostIPC": is_on_host("ipc"),
        "resources": {
            "memory": units::size(limits.get("memory").or(service.get("mem_limit")), 1024.0),
            "cpu": limits.get("cpus").or(service.get("cpus")).text(),
        },
        "readiness": health_check(service.get("healthcheck")),
        "ports": ports(service),
    });
    if service.get("entrypoint").exists() && task["command"] == json!([]) {
        service.get("entrypoint").lose("the image's entrypoint will run; move `args` to `command` to replace it");
    }
    let written = json!([task["command"], task["args"], task["env"]]).to_string();
    for rest in written.split("$(").skip(1) {
        if let Some((variable, _)) = rest.split_once(')').filter(|(variable, _)| task["env"].get(variable).is_some()) {
            service.note(Weight::Lost, format!("Berth replaces $({variable}) with that variable; rename one of them"));
        }
    }
    if is_needed && task["ports"] == json!([]) && task["network"].is_null() {
        service.note(
            Weight::Lost,
            format!(
                "other services can reach {name} only on its `ports`, and it has none; add the one that it listens on"
            ),
        );
    }
    for limit in service.get("ulimits").entries() {
        let both = || Some(format!("{}:{}", limit.get("soft").text()?, limit.get("hard").text()?));
        task["ulimits"][limit.key] = json!(limit.short().map(String::from).or_else(both));
    }
    for device in service.all("devices") {
        let mut paths = device.text().unwrap_or_default().split(':');
        push(&mut task["devices"], json!(units::device(device, paths.next().unwrap_or_default(), paths.next())));
    }
    for secret in service.all("secrets") {
        let source = secret.short().or_else(|| secret.get("source").text()).unwrap_or_default();
        let path = Path::new("/run/secrets").join(secret.get("target").text().unwrap_or(source));
        let name = units::name(source);
        secret.note(
            Weight::Differs,
            format!("create its Secret with `berth create secret {name} --from-file value=FILE`"),
        );
        push(&mut task["files"], json!({"path": path, "secret": name, "key": "value", "mode": "0444"}));
    }
    let mut spec = json!({"count": service.get("deploy.replicas").or(service.get("scale")).number()});
    service.all("volumes").into_iter().for_each(|mounted| mount(mounted, folder, &mut task, &mut spec, records));
    spec["tasks"] = json!([task]);
    records.add(service, Kind::Job, json!({"name": service.key, "annotations": pairs(service.get("labels"))}), spec);
}

fn mount(mount: Field, folder: &Path, task: &mut Value, spec: &mut Value, records: &Records) {
    let (short, source, target) =
        (mount.short().map(|text| filled(mount, text)), text(mount.get("source")), text(mount.get("target")));
    let (source, path, read_only) = match &short {
        Some(short) => units::bind(mount, short),
        None => (source.as_deref(), target.as_deref().unwrap_or_default(), mount.get("read_only").flag()),
    };
    match source {
        _ if mount.get("type").text() == Some("tmpfs") => push(&mut task["tmpfs"], json!(path)),
        None => {
            let name = units::name(path);
            push(
                &mut spec["volumeTemplates"],
                json!({"name": name, "ephemeral": true, "spec": records.assumed_volume(mount)}),
            );
            push(&mut task["mounts"], json!({"template": name, "path": path}));
        }
        Some(source) if source.starts_with(['.', '/', '~', '$']) => {
            let on_host: std::path::PathBuf =
                if source.starts_with('.') { folder.join(source).components().collect() } else { source.into() };
            mount.note(Weight::Differs, format!("{} must exist on whichever node runs the job", on_host.display()));
            push(
                &mut task["hostMounts"],
                json!({"source": on_host.to_string_lossy(), "path": path, "readOnly": read_only}),
            );
        }
        Some(volume) => {
            push(&mut task["mounts"], json!({"volume": units::name(volume), "path": path, "readOnly": read_only}))
        }
    }
}

fn ports(service: Field) -> Vec<Value> {
    let mut ports: Vec<Value> = service.all("ports").into_iter().filter_map(published).collect();
    for exposed in service.all("expose") {
        let port = published(exposed).filter(|new| ports.iter().all(|old| old["port"] != new["port"]));
        if port.is_some() {
            exposed.lose("a port that is only exposed becomes open on the node's address, as all `ports` are");
        }
        ports.extend(port.map(|port| json!({"port": port["port"], "protocol": port["protocol"]})));
    }
    ports
}

fn published(field: Field) -> Option<Value> {
    let long = || {
        let [address, on_node, port, protocol] =
            ["host_ip", "published", "target", "protocol"].map(|key| text(field.get(key)).unwrap_or_default());
        format!("{address}:{on_node}:{port}/{protocol}")
    };
    let written = field.short().map_or_else(long, |text| filled(field, text));
    let (numbers, protocol) = written.split_once('/').unwrap_or((&written, ""));
    let mut parts = numbers.rsplitn(3, ':').map(|part| Some(part).filter(|part| !part.is_empty()));
    let [port, on_node, address] = [(); 3].map(|()| parts.next().flatten());
    let (Some(Ok(port)), Ok(on_node)) = (port.map(str::parse::<u16>), on_node.map(str::parse::<u16>).transpose())
    else {
        field.lose(format!("the port {numbers} is left out; list each port by its number"));
        return None;
    };
    if !["", "tcp", "udp"].contains(&protocol) {
        field.lose(format!("the port {numbers} is left out, since only TCP and UDP can be published"));
        return None;
    }
    if on_node.is_some_and(|on_node| on_node != port) {
        field.note(Weight::Differs, format!("other jobs too reach the port {port} under its published number"));
    }
    let on_node = on_node.map_or(json!("auto"), |on_node| json!(Some(on_node).filter(|on_node| *on_node != port)));
    let address = address.map(|address| address.trim_matches(['[', ']']));
    Some(
        json!({"port": port, "hostPort": on_node, "hostIP": address, "protocol": (protocol == "udp").then_some("UDP")}),
    )
}

fn health_check(check: Field) -> Value {
    let test = check.get("test");
    let words: Vec<_> = test.items().into_iter().filter_map(text).collect();
    let command = match words.split_first() {
        Some((script, [])) if !test.is_list() => json!(["sh", "-c", script]),
        Some((way, script)) if way == "CMD-SHELL" => json!(["sh", "-c", script.join(" ")]),
        Some((way, command)) if way == "CMD" && !check.get("disable").flag() => json!(command),
        _ => {
            check.replace("the task counts as ready while it runs");
            return Value::Null;
        }
    };
    check.get("start_period").replace("a check that fails only marks the task as not ready");
    json!({"command": command, "interval": check.get("interval").text(), "timeout": check.get("timeout").text(), "failures": check.get("retries").number()})
}

fn words(field: Field) -> Vec<String> {
    match field.short() {
        Some(_) => field.parsed("a command line", |line| shlex::split(&filled(field, line))).unwrap_or_default(),
        None => field.items().into_iter().filter_map(text).collect(),
    }
}

/// A map, or a list of `KEY=VALUE`.
fn pairs(field: Field) -> BTreeMap<String, String> {
    let from_shell = |at: Field, key: &str| at.lose(format!("{key} takes its value from your shell; write it out"));
    let listed = |item: Field| {
        let line = text(item)?;
        let pair = line.split_once('=').map(|(key, value)| (key.into(), value.into()));
        pair.or_else(|| {
            from_shell(item, &line);
            None
        })
    };
    let mapped = |entry: Field| {
        text(entry).map(|value| (entry.key.into(), value)).or_else(|| {
            from_shell(field, entry.key);
            None
        })
    };
    match field.is_list() || field.short().is_some() {
        true => field.items().into_iter().filter_map(listed).collect(),
        false => field.entries().into_iter().filter_map(mapped).collect(),
    }
}

fn text(field: Field) -> Option<String> {
    field.text().map(|text| filled(field, text))
}

/// Fills in the defaults of variables. The environment is not read, since its values would end up in the manifest.
fn filled(field: Field, text: &str) -> String {
    let fill = |part: &str| {
        if part
            .split('$')
            .skip(1)
            .any(|rest| rest.starts_with(|letter: char| letter.is_ascii_alphabetic() || letter == '_'))
        {
            field.lose(
                "a $VARIABLE takes its value from your shell; import the output of `docker compose config` instead",
            );
        }
        units::substitute(part, |variable| {
            let default =
                variable.split_once('-').filter(|(name, _)| !name.contains('?')).map(|(_, default)| default.to_owned());
            match default {
                Some(_) => field.note(Weight::Differs, "a variable has been replaced by its default"),
                None => field.lose(format!("${{{variable}}} takes its value from your shell; import the output of `docker compose config` instead")),
            }
            default
        })
    };
    text.split("$$").map(fill).collect::<Vec<_>>().join("$")
}
