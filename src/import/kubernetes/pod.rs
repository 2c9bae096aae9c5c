//! A pod's containers and volumes.

use std::path::Path;

use serde_json::{Value, json};

use super::{Known, seconds};
use crate::api::NODE_LABEL;
use crate::import::field::{Field, Weight};
use crate::import::records::Records;
use crate::import::units::{self, push};

pub struct Pod<'a, 'b> {
    pub spec: Field<'a>,
    pub namespace: Option<&'b str>,
    pub known: &'b Known<'a>,
    pub records: &'b Records<'b>,
    /// The Job's spec.
    pub job: &'b mut Value,
}

impl<'a> Pod<'a, '_> {
    pub fn convert(&mut self) {
        let spec = self.spec;
        spec.get("restartPolicy").expect(if self.job["type"] == "Batch" {
            &["OnFailure", "Never"]
        } else {
            &["Always"]
        });
        spec.get("dnsPolicy").expect(&["ClusterFirst", "ClusterFirstWithHostNet"]);
        spec.get("schedulerName").expect(&["default-scheduler"]);
        spec.get("tolerations").replace("nodes have no taints");
        for (label, value) in
            spec.get("nodeSelector").strings().into_iter().filter(|(label, _)| !label.ends_with("kubernetes.io/os"))
        {
            self.job["nodeSelector"][if label == "kubernetes.io/hostname" { NODE_LABEL } else { label }] = json!(value);
        }
        let containers = spec.all("containers");
        if containers.len() > 1 && !spec.get("hostNetwork").flag() {
            spec.get("containers").note(Weight::Lost, "a job's containers share `localhost` only with `network: Host`");
        }
        for container in spec.all("initContainers").into_iter().chain(containers) {
            let task = self.task(container);
            push(&mut self.job["tasks"], task);
        }
        if let Some(templates) = self.job["volumeTemplates"].as_array_mut()
            && let Some(group) = spec.get("securityContext.fsGroup").number()
        {
            let owner = format!("{}:{group}", spec.get("securityContext.runAsUser").number().unwrap_or(0));
            templates.iter_mut().for_each(|template| template["spec"]["owner"] = json!(owner));
            spec.get("securityContext.fsGroup").note(
                Weight::Lost,
                "`owner` gives away only the root folder of a template's volume, and adds no group to the task",
            );
        }
    }

    fn task(&mut self, container: Field<'a>) -> Value {
        let (spec, security, resources) = (self.spec, container.get("securityContext"), container.get("resources"));
        container.pass_over(&["terminationMessagePath", "terminationMessagePolicy"]);
        resources
            .get("requests")
            .replace("a task's `resources` are both its request and its limit, and come from `limits`");
        let [user, group] =
            ["runAsUser", "runAsGroup"].map(|key| security.get(key).or(spec.get("securityContext").get(key)).number());
        let mut task = json!({
            "name": container.get("name").text(),
            "init": container.key == "initContainers" && container.get("restartPolicy").text().is_none(),
            "image": container.get("image").text(),
            "pullPolicy": container.get("imagePullPolicy").text(),
            "pullSecret": spec.get("imagePullSecrets.name").text().map(units::name),
            "command": container.get("command").texts(),
            "args": container.get("args").texts(),
            "workingDir": container.get("workingDir").text(),
            "user": user.map(|user| group.map_or(user.to_string(), |group| format!("{user}:{group}"))),
            "privileged": security.get("privileged").flag(),
            "readOnlyRoot": security.get("readOnlyRootFilesystem").flag(),
            "capabilities": units::capabilities(security.get("capabilities.add")),
            "dropCapabilities": units::capabilities(security.get("capabilities.drop")),
            "network": spec.get("hostNetwork").flag().then_some("Host"),
            "hostPID": spec.get("hostPID").flag(),
            "hostIPC": spec.get("hostIPC").flag(),
            "resources": {"cpu": resources.get("limits.cpu").text(), "memory": resources.get("limits.memory").text()},
            "stopTimeout": seconds(spec.get("terminationGracePeriodSeconds")),
            "preStop": container.get("lifecycle.preStop.exec.command").texts(),
            "readiness": probe(container.get("readinessProbe")),
            "liveness": probe(container.get("livenessProbe")),
        });
        for port in container.all("ports") {
            if self.job["count"].as_u64() > Some(1) {
                port.note(
                    Weight::Differs,
                    "a port is published on its node, so each allocation needs a node of its own, or `hostPort: auto`",
                );
            }
            let [name, protocol, address] = ["name", "protocol", "hostIP"].map(|key| port.get(key).text());
            let [number, on_node] = ["containerPort", "hostPort"].map(|key| port.get(key).number());
            push(
                &mut task["ports"],
                json!({"name": name, "port": number, "hostPort": on_node, "hostIP": address, "protocol": protocol}),
            );
        }
        container.all("envFrom").into_iter().for_each(|source| self.variables(source, &mut task));
        container.all("env").into_iter().for_each(|variable| self.variable(variable, &mut task));
        container.all("volumeMounts").into_iter().for_each(|mount| self.mount(mount, &mut task));
        task
    }

    /// Notes at `name` if the record is in none of the files.
    fn known(&self, kind: &'static str, name: Field<'a>) -> Option<Field<'a>> {
        let wanted = name.text()?;
        let found =
            self.known.0.iter().find(|(key, _)| **key == (kind, self.namespace, wanted)).map(|(_, found)| *found);
        if found.is_none() {
            name.lose(format!(
                "what comes from the {kind} {wanted} is left out; import the file that has it in the same command"
            ));
        }
        found
    }

    fn variables(&self, source: Field<'a>, task: &mut Value) {
        let prefix = source.get("prefix").text();
        if let Some(secret) = source.get("secretRef.name").text() {
            push(&mut task["envFrom"], json!({"secret": units::name(secret), "prefix": prefix}));
        }
        for (name, value) in self
            .known("ConfigMap", source.get("configMapRef.name"))
            .into_iter()
            .flat_map(|map| map.get("data").strings())
        {
            task["env"][format!("{}{name}", prefix.unwrap_or_default())] = json!(value);
        }
    }

    fn variable(&self, variable: Field<'a>, task: &mut Value) {
        let (name, from) = (variable.get("name").text().unwrap_or_default(), variable.get("valueFrom"));
        if let Some(secret) = from.get("secretKeyRef").present() {
            return task["secretEnv"][name] =
                json!({"secret": secret.get("name").text().map(units::name), "key": secret.get("key").text()});
        }
        from.pass_over(&["fieldRef.apiVersion"]);
        let of_pod = from.get("fieldRef.fieldPath").parsed("something that Berth tells a task", |path| match path {
            "metadata.name" => Some("$(BERTH_JOB)-$(BERTH_INDEX)"),
            "metadata.namespace" => Some("$(BERTH_NAMESPACE)"),
            "spec.nodeName" => Some("$(BERTH_NODE)"),
            "status.hostIP" | "status.podIP" => Some("$(BERTH_NODE_IP)"),
            _ => None,
        });
        let key = from.get("configMapKeyRef.key").text().unwrap_or_default();
        let of_map =
            self.known("ConfigMap", from.get("configMapKeyRef.name")).and_then(|map| map.get("data").child(key).text());
        task["env"][name] =
            json!(if from.exists() { of_pod.or(of_map) } else { variable.get("value").text().or(Some("")) });
    }

    fn mount(&mut self, mount: Field<'a>, task: &mut Value) {
        let [name, path, sub_path] = ["name", "mountPath", "subPath"].map(|key| mount.get(key).text());
        let (read_only, path) = (mount.get("readOnly").flag(), path.unwrap_or_default());
        let mut made =
            json!({"path": path, "subPath": sub_path, "readOnly": read_only, "template": name.map(units::name)});
        let volume = self.spec.all("volumes").into_iter().find(|volume| volume.get("name").short() == name);
        // A name that is not among the pod's volumes is that of a claim template.
        let Some(volume) = volume else { return push(&mut task["mounts"], made) };
        let has = |key| volume.keys().contains(&key);
        if let Some(claim) = volume.get("persistentVolumeClaim").present() {
            json_patch::merge(
                &mut made,
                &json!({"template": null, "volume": claim.get("claimName").text().map(units::name), "readOnly": read_only | claim.get("readOnly").flag()}),
            );
            push(&mut task["mounts"], made);
        } else if let Some(source) = volume.get("hostPath.path").text() {
            volume.get("hostPath.type").replace("the path must exist on the node");
            let source = sub_path.map_or(source.into(), |sub_path| Path::new(source).join(sub_path));
            push(
                &mut task["hostMounts"],
                json!({"source": source, "path": path, "readOnly": read_only, "propagation": mount.get("mountPropagation").text()}),
            );
        } else if has("configMap") || has("secret") {
            self.files(volume, path, sub_path, task);
        } else if volume.get("emptyDir.medium").text() == Some("Memory") {
            push(&mut task["tmpfs"], json!(path));
        } else if has("emptyDir") {
            let mut spec = self.records.assumed_volume(volume);
            volume.get("emptyDir.sizeLimit").text().into_iter().for_each(|limit| spec["capacity"] = json!(limit));
            let template = json!({"name": made["template"], "ephemeral": true, "spec": spec});
            if self.job["volumeTemplates"].as_array().is_none_or(|templates| !templates.contains(&template)) {
                push(&mut self.job["volumeTemplates"], template);
            }
            push(&mut task["mounts"], made);
        } else {
            mount.lose(format!("the mount at {path} is left out, as its kind of volume has no equal in Berth"));
        }
    }

    /// Each key of a ConfigMap or a Secret becomes a file.
    fn files(&self, volume: Field<'a>, folder: &str, only: Option<&str>, task: &mut Value) {
        let (source, secret) = (volume.get("configMap").or(volume.get("secret")), volume.get("secret.secretName"));
        let record = || self.known(if secret.exists() { "Secret" } else { "ConfigMap" }, secret.or(source.get("name")));
        let listed: Vec<_> = source
            .all("items")
            .into_iter()
            .filter_map(|item| item.get("key").text().zip(item.get("path").text()))
            .collect();
        let every_key = || {
            record()
                .into_iter()
                .flat_map(|record| [record.get("data").keys(), record.get("stringData").keys()])
                .flatten()
                .map(|key| (key, key))
                .collect()
        };
        let octal = |text: &str| {
            text.strip_prefix('0')
                .map_or(text.parse().ok(), |digits| u32::from_str_radix(digits.trim_start_matches('o'), 8).ok())
        };
        let mode = source.get("defaultMode").parsed("a mode", octal).unwrap_or(0o644);
        for (key, name) in if listed.is_empty() { every_key() } else { listed } {
            let path = match only {
                Some(only) if only != name => continue,
                Some(_) => folder.into(),
                None => Path::new(folder).join(name),
            };
            let mut file = match secret.text() {
                Some(secret) => json!({"secret": units::name(secret), "key": key}),
                None => json!({"text": record().and_then(|map| map.get("data").child(key).text())}),
            };
            json_patch::merge(&mut file, &json!({"path": path, "mode": format!("{mode:04o}")}));
            push(&mut task["files"], file);
        }
    }
}

fn probe(probe: Field) -> Value {
    probe.get("successThreshold").expect(&["1"]);
    probe.get("httpGet.scheme").expect(&["HTTP"]);
    json!({
        "command": probe.get("exec.command").texts(),
        "tcp": probe.get("tcpSocket.port").text(),
        "http": {"port": probe.get("httpGet.port").text(), "path": probe.get("httpGet.path").text()},
        "delay": seconds(probe.get("initialDelaySeconds")),
        "interval": seconds(probe.get("periodSeconds")),
        "timeout": seconds(probe.get("timeoutSeconds")),
        "failures": probe.get("failureThreshold").number(),
    })
}
