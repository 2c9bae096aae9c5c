//! Stock kubectl against a real controller that has no nodes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use crate::support::site::{Site, until};

const PATIENCE: Duration = Duration::from_secs(120);

const JOB: &str = "
apiVersion: berth.dev/v1
kind: Job
metadata: {name: db, labels: {tier: data}}
spec:
  count: 2
  nodeSelector: {rack: a}
  tasks: [{name: main, command: [sleep, '1000']}]
";

const SECRET: &str = "
apiVersion: berth.dev/v1
kind: Secret
metadata: {name: keys}
spec: {data: {password: hunter2, user: root}}
";

/// Ends with the test.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Kubectl(Site);

impl Kubectl {
    fn start() -> Self {
        let mut site = Site::new();
        site.controller("control", &[]);
        until("the controller has written a kubeconfig", || site.kubeconfig.exists());
        Self(site)
    }

    /// `line` is split at spaces.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("kubectl");
        command.args(line.split(' ')).arg("--kubeconfig").arg(&self.0.kubeconfig);
        command.env("HOME", self.0.path("")).env("TMPDIR", self.0.path(""));
        command.env("KUBE_EDITOR", "sed -i /count:/s/6/7/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn output(&self, line: &str, input: &str) -> Output {
        let mut child = self.command(line).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap()
    }

    /// It must succeed without a warning.
    #[track_caller]
    fn feed(&self, line: &str, input: &str) -> String {
        let output = self.output(line, input);
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.feed(line, "")
    }

    #[track_caller]
    fn fails(&self, line: &str, input: &str) -> String {
        let output = self.output(line, input);
        assert!(!output.status.success(), "{line}: {output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    #[track_caller]
    fn field(&self, record: &str, path: &str) -> String {
        self.run(&format!("get {record} -o jsonpath={{{path}}}"))
    }

    /// Starts a command that goes on, and returns its lines as they come.
    fn follow(&self, line: &str) -> (Process, mpsc::Receiver<String>) {
        let mut child = self.command(line).stderr(Stdio::inherit()).spawn().unwrap();
        let (lines, receiver) = mpsc::channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| lines.send(line)));
        (Process(child), receiver)
    }
}

#[track_caller]
fn has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in:\n{text}");
}

fn first_column(table: &str) -> Vec<&str> {
    table.lines().filter_map(|line| line.split(' ').next()).collect()
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_discovers_and_explains_every_kind() {
    let kubectl = Kubectl::start();
    // A kubectl of another release warns of the skew.
    has(&String::from_utf8(kubectl.output("version", "").stdout).unwrap(), &["Server Version: v1.", "+berth."]);
    has(&kubectl.run("api-resources"), &["allocations", "alloc", "volumes", "events", "berth.dev/v1"]);
    has(&kubectl.run("explain job.spec.tasks.mounts"), &["subPath", "Mount only this folder"]);
    for kind in kubectl.run("api-resources --api-group=berth.dev -o name").lines() {
        has(&kubectl.run(&format!("explain {kind} --recursive")), &["spec", "conditions"]);
    }
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_applies_diffs_and_removes_dropped_fields() {
    let kubectl = Kubectl::start();
    let changed = JOB.replace("  nodeSelector: {rack: a}\n", "").replace("count: 2", "count: 3");
    has(&kubectl.feed("apply --dry-run=server -f -", JOB), &["created (server dry run)"]);
    has(&kubectl.fails("get job db", ""), &["job \"db\" not found"]);
    has(&kubectl.feed("apply -f -", JOB), &["job.berth.dev/db created"]);
    has(&kubectl.feed("apply -f -", JOB), &["unchanged"]);
    has(&kubectl.fails("diff -f -", &changed), &["-  count: 2", "+  count: 3", "-    rack: a"]);
    has(&kubectl.feed("apply -f -", &changed), &["configured"]);
    assert_eq!(kubectl.field("job db", ".spec.nodeSelector"), "");
    assert_eq!(kubectl.field("job db", ".metadata.generation"), "2");
    let refusal = kubectl.fails("apply -f -", &JOB.replace("count", "cuont"));
    has(&refusal, &["The Job \"db\" is invalid", "spec.cuont", "did you mean \"count\""]);

    let saved = kubectl.run("get jobs -o yaml");
    kubectl.run("delete job db");
    has(&kubectl.feed("apply -f -", &saved), &["created"]);
    // kubectl makes this write conditional, so it loses if it meets one of the job's status.
    until("the job is replaced", || kubectl.output("replace -f -", JOB).status.success());
    assert_eq!(kubectl.field("job db", ".spec.count"), "2");
    has(&kubectl.fails("create -f -", JOB), &["already exists"]);
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_applies_on_the_server_and_takes_over_from_the_client() {
    let kubectl = Kubectl::start();
    let without = |line: &str| JOB.replace(line, "");
    kubectl.feed("apply --server-side -n fresh -f -", JOB);
    kubectl.feed("apply --server-side -n fresh -f -", &without("  count: 2\n"));
    assert_eq!(kubectl.field("job db -n fresh", ".spec.count"), "1");
    let rival = "apply --server-side -n fresh --field-manager=rival -f -";
    has(&kubectl.fails(rival, &JOB.replace("rack: a", "rack: b")), &["spec.nodeSelector.rack"]);

    kubectl.feed("apply -f -", JOB);
    kubectl.feed("apply --server-side -f -", &without("  nodeSelector: {rack: a}\n"));
    assert_eq!(kubectl.field("job db", ".spec.nodeSelector"), "");
    assert_eq!(kubectl.field("job db", ".spec.count"), "2");
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_gets_tables_by_selector_in_chunks_and_sorted() {
    let kubectl = Kubectl::start();
    let volume = |(name, plugin, size)| {
        let metadata = format!("{{name: {name}, labels: {{size: {size}}}}}");
        format!(
            "apiVersion: berth.dev/v1\nkind: Volume\nmetadata: {metadata}\nspec: {{plugin: {plugin}, capacity: 1Gi}}\n"
        )
    };
    kubectl.feed("apply -f -", &[("a", "r", "big"), ("b", "q", "small"), ("c", "p", "big")].map(volume).join("---\n"));
    let table = kubectl.run("get vol");
    has(&table, &["CAPACITY", "USED", "STATUS", "1Gi"]);
    assert!(!table.contains("RECLAIM"), "{table}");
    has(&kubectl.run("get storage -A -o wide --show-labels"), &["NAMESPACE", "RECLAIM", "Retain", "size=big"]);
    for (flags, names) in [
        ("--chunk-size=2", &["a", "b", "c"][..]),
        ("--sort-by=.spec.plugin", &["c", "b", "a"]),
        ("-l size=big --chunk-size=1", &["a", "c"]),
        ("--field-selector spec.plugin=q", &["b"]),
    ] {
        assert_eq!(first_column(&kubectl.run(&format!("get volumes --no-headers {flags}"))), names, "{flags}");
    }
    assert_eq!(kubectl.run("get namespaces -o name"), "namespace/default\n");
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_patches_edits_labels_and_scales() {
    let kubectl = Kubectl::start();
    kubectl.feed("create -f -", JOB);
    for (line, count) in [
        (r#"patch job db -p {"spec":{"count":3}}"#, "3"),
        (r#"patch job db --type=merge -p {"spec":{"count":4}}"#, "4"),
        (r#"patch job db --type=json -p [{"op":"replace","path":"/spec/count","value":5}]"#, "5"),
        ("scale job db --replicas=6", "6"),
        ("edit job db", "7"),
    ] {
        kubectl.run(line);
        assert_eq!(kubectl.field("job db", ".spec.count"), count, "{line}");
    }
    // This write is conditional, so it loses if it meets one of the job's status.
    until("the job is scaled", || {
        kubectl.output("scale job db --current-replicas=7 --replicas=0", "").status.success()
    });
    assert_eq!(kubectl.field("job db", ".spec.count"), "0");
    kubectl.run("label job db tier- app=db");
    kubectl.run("annotate job db note=hello");
    assert_eq!(kubectl.field("job db", ".metadata.labels"), r#"{"app":"db"}"#);
    assert_eq!(kubectl.field("job db", ".metadata.annotations.note"), "hello");
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_watches_and_waits_through_a_held_deletion() {
    let kubectl = Kubectl::start();
    kubectl.feed("apply -f -", &JOB.replace("name: db,", "name: db, finalizers: [example.com/hold],"));
    let (_watching, rows) = kubectl.follow("get jobs -w --show-labels --output-watch-events");
    let row_with = |part: &str| while !rows.recv_timeout(PATIENCE).unwrap().contains(part) {};
    row_with("tier=data");
    let (_waiting, met) = kubectl.follow("wait job/db --for=jsonpath={.metadata.labels.seen}=yes --timeout=120s");
    kubectl.run("label job db seen=yes");
    row_with("seen=yes");
    has(&met.recv_timeout(PATIENCE).unwrap(), &["condition met"]);

    kubectl.run("delete job db --dry-run=server");
    assert_eq!(kubectl.field("job db", ".metadata.deletionTimestamp"), "");
    let (mut deleting, _lines) = kubectl.follow("delete job db --timeout=120s");
    row_with("Deleting");
    kubectl.run(r#"patch job db -p {"metadata":{"finalizers":null}}"#);
    row_with("DELETED");
    assert!(deleting.0.wait().unwrap().success());
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_never_sees_a_secrets_value() {
    let kubectl = Kubectl::start();
    kubectl.feed("apply -f -", SECRET);
    kubectl.feed("apply -f -", &SECRET.replace(", user: root", ""));
    assert_eq!(kubectl.field("secret keys", ".spec.data.*"), "<redacted>");
    let saved = kubectl.run("get secret keys -o yaml");
    kubectl.feed("apply --server-side -f -", SECRET);
    for shown in [saved, kubectl.run("get secrets -o json"), kubectl.run("describe secret keys")] {
        assert!(shown.contains("redacted") && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_waits_for_conditions_and_shows_events() {
    let kubectl = Kubectl::start();
    kubectl.feed("apply -f -", JOB);
    kubectl.run("wait --for=condition=Ready=False job/db --timeout=120s");
    has(&kubectl.run("get all -o wide"), &["0/2", "Unplaceable"]);
    kubectl.run("scale job db --replicas=0");
    kubectl.run("wait --for=condition=Ready jobs --all --timeout=120s");

    kubectl.feed("apply -f -", "apiVersion: berth.dev/v1\nkind: Node\nmetadata: {name: spare}\n");
    until("the node has an event", || kubectl.run("describe no spare").contains("Warning"));
    for line in ["describe no spare", "events --for node/spare", "get events -A"] {
        has(&kubectl.run(line), &["Warning", "NeverJoined"]);
    }
    assert!(!kubectl.run("describe job db").contains("NeverJoined"));
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_namespaces_generated_names_and_can_i_work() {
    let mut kubectl = Kubectl::start();
    let namespace = "{apiVersion: v1, kind: Namespace, metadata: {name: staging}}";
    kubectl.run("create namespace staging");
    assert!(kubectl.output("apply -f -", &format!("---\n{namespace}")).status.success());
    kubectl.0.berth(&["apply", "-f", kubectl.0.write_manifest(&format!("---\n{namespace}\n---{JOB}"))]);
    has(&kubectl.fails("create namespace Not_Valid", ""), &["Not_Valid"]);

    let generated = JOB.replace("name: db", "generateName: run-");
    let names = [(); 2].map(|()| kubectl.feed("create -o name -f -", &generated));
    assert!(names[0].starts_with("job.berth.dev/run-") && names[0] != names[1], "{names:?}");

    kubectl.0.run("token create ann --role editor -n staging --write-kubeconfig ann");
    kubectl.0.kubeconfig = kubectl.0.path("ann").into();
    assert_eq!(kubectl.run("auth can-i create jobs"), "yes\n");
    has(
        &kubectl.fails("auth can-i create jobs -n default", ""),
        &["no - this token is only for the namespace staging"],
    );
    has(&kubectl.fails("auth can-i delete nodes", ""), &["no - "]);
}

#[test]
#[ignore = "needs kubectl"]
fn needs_kubectl_kustomize_follows_images_and_names() {
    let kubectl = Kubectl::start();
    let job = "{apiVersion: berth.dev/v1, kind: Job, metadata: {name: db}, spec: {tasks: [{
        name: main, image: 'postgres:16', envFrom: [{secret: keys}], mounts: [{volume: data, path: /data}]}]}}";
    let volume = "{apiVersion: berth.dev/v1, kind: Volume, metadata: {name: data}, spec: {plugin: elsewhere}}";
    let kustomization = "{resources: [all.yaml], configurations: [berth.yaml], namePrefix: blue-, images: [{name: postgres, newTag: '17'}]}";
    for (file, text) in [
        ("all.yaml", &*format!("{SECRET}---\n{job}\n---\n{volume}\n")),
        ("berth.yaml", include_str!("../../hack/package/kustomize.yaml")),
        ("kustomization.yaml", kustomization),
    ] {
        std::fs::write(kubectl.0.path(file), text).unwrap();
    }
    kubectl.run(&format!("apply -k {}", kubectl.0.path("")));
    let fields = ["image", "envFrom[0].secret", "mounts[0].volume"]
        .map(|field| kubectl.field("job/blue-db", &format!(".spec.tasks[0].{field}")));
    assert_eq!(fields, ["postgres:17", "blue-keys", "blue-data"]);
    assert_eq!(kubectl.field("volume/blue-data", ".spec.plugin"), "elsewhere");
}
