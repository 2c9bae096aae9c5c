//! Tokens for one namespace, and the audit trail.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::CONTROLLER;
use crate::support::https::{request, token_of};
use crate::support::records::{assert_says, shell};
use crate::support::site::{Site, output_in_time, until};

/// The entries of the trail, each as `TOKEN VERB NAMESPACE RECORD STATUS`.
fn trail(site: &Site, flags: &str) -> Vec<String> {
    let line = |entry: Value| {
        let words = ["token", "verb", "namespace", "record"].map(|field| entry[field].as_str().unwrap_or("-"));
        format!("{} {}", words.join(" "), entry["refused"].as_u64().unwrap_or(200))
    };
    site.run(&format!("audit -o json {flags}")).lines().map(|text| line(serde_json::from_str(text).unwrap())).collect()
}

#[test]
fn an_editor_works_in_its_namespace_and_the_trail_says_who_did_what() {
    let mut site = Site::cluster(&["a"]);
    site.refuses(&["token", "create", "ann", "--role", "admin", "-n", "staging"], "leave out -n");
    site.refuses(&["token", "create", "ann", "--role", "editor"], "name it with -n");
    site.run("token create ann --role editor -n staging --expires 30d --write-kubeconfig ann");
    assert_says(&site.run("token list"), &["Editor", "staging"]);
    let exposed =
        "{apiVersion: berth.dev/v1, kind: Repository, metadata: {name: r}, spec: {url: /r, secret: staging/keys}}";
    let applied = output_in_time(&mut site.command(&["apply", "--dry-run", "-f", site.write_manifest(exposed)]));
    assert_says(&String::from_utf8_lossy(&applied.stderr), &["the tasks of token/ann may get the Secret"]);
    site.job("theirs", shell("exec sleep 600"), json!({}));
    let process = "{apiVersion: berth.dev/v1, kind: Job, metadata: {name: host}, spec: {tasks: [{name: t, command: [sleep, '600']}]}}";
    site.berth(&["apply", "--wait", "-n", "staging", "-f", site.write_manifest(process)]);

    let admin = site.kubeconfig.clone();
    site.kubeconfig = site.path("ann").into();
    site.run("create secret db --from-literal password=swordfish");
    let web = "{apiVersion: berth.dev/v1, kind: Job, metadata: {name: web}, spec: {nodeSelector: {no: where}, tasks: [{name: t, image: web}]}}";
    site.berth(&["apply", "-f", site.write_manifest(web)]);
    site.run("label job/web tier=front");
    assert_eq!(site.run("get jobs -A -o name"), "job/host\njob/web\n");
    site.waits("job/web", "Unplaceable");
    assert_says(&site.run("why job/web"), &["Unplaceable"]);
    assert_says(&site.run("get all"), &["node/a"]);
    site.refuses(&["logs", "job/theirs", "-n", "default"], "only for the namespace staging");
    site.refuses(&["exec", "job/host", "--", "id"], "only containers");
    site.refuses(&["exec", "volume/data", "--", "id"], "runs on the host");
    site.refuses(&["cordon", "a"], "may change only");
    site.refuses(&["audit"], "only an admin");
    site.run("delete job/web");

    site.kubeconfig = admin;
    site.run("exec job/theirs -- true");
    site.end(CONTROLLER, Signal::KILL);
    site.start_again(CONTROLLER);
    site.await_port(CONTROLLER);
    let web = ["create", "update", "delete"].map(|verb| format!("ann {verb} staging job/web 200"));
    assert_eq!(trail(&site, "job/web"), web);
    let all = trail(&site, "--since 1h").join("\n");
    let expected = [
        "admin create - token/ann 200",
        "ann create staging secret/db 200",
        "ann exec staging allocation/host-0-",
        "ann update - node/a 403",
        "admin exec default allocation/theirs-0-",
    ];
    assert_says(&all, &expected);
    assert_says(&site.log(CONTROLLER), &[r#"audit token="ann" verb="delete" namespace="staging" record="job/web""#]);
    assert!(!(site.run("audit") + &site.log(CONTROLLER)).contains("swordfish"));
}

#[test]
fn an_explanation_ends_where_the_namespace_does() {
    let mut site = Site::cluster(&["a"]);
    site.job(
        "disks",
        json!({"name": "plugin", "command": ["false"], "csiPlugin": {"name": "disks", "type": "Monolith"}}),
        json!({}),
    );
    site.run("token create ann --role editor -n staging --write-kubeconfig ann");
    site.kubeconfig = site.path("ann").into();
    site.volume("data", json!({}));
    until("it is explained", || site.run("why volume/data").contains("plugin/disks"));
    assert!(!site.run("why volume/data").contains("does not exist"));
}

#[test]
fn a_token_that_expires_is_refused_and_its_watch_ends() {
    let site = Site::cluster(&[]);
    site.run("token create brief --expires 5s --write-kubeconfig brief");
    let watch = output_in_time(&mut site.command(&["get", "jobs", "-w", "--kubeconfig", "brief"]));
    assert_says(&String::from_utf8_lossy(&watch.stderr), &["has expired"]);
    assert_eq!(request(&site.kubeconfig, Some(&token_of(site.path("brief"))), "GET /version").status, 401);
    assert_eq!(trail(&site, "--tail 1"), [" get - /version 401"]);
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_every_controller_adds_to_one_trail() {
    let mut site = Site::new();
    let etcd = site.etcd();
    for name in ["one", "two"] {
        site.controller(name, &["--etcd", &etcd]);
        site.kubeconfig = site.path(&format!("{name}/kubeconfig")).into();
        site.run(&format!("create secret {name} --from-literal a=b"));
    }
    site.end("one", Signal::KILL);
    assert_eq!(trail(&site, ""), ["admin create default secret/one 200", "admin create default secret/two 200"]);
}

#[test]
fn labels_are_set_replaced_and_removed() {
    let mut site = Site::cluster(&[]);
    site.agent_with("a", CONTROLLER, &["--label", "rack=r1"]);
    site.run("label node/a ssd=true tier=db");
    site.refuses(&["label", "node", "a", "tier=web"], "--overwrite");
    site.refuses(&["label", "node/a", "rack-"], "from its agent");
    site.refuses(&["label", "node/a", "a b=c"], "a b");
    site.run("--overwrite label nodes -l berth.dev/node=a tier=web ssd-");
    assert_eq!(
        site.get("node/a")["metadata"]["labels"],
        json!({"berth.dev/node": "a", "name": "a", "rack": "r1", "tier": "web"})
    );
}

#[test]
fn an_index_picks_one_allocation() {
    let site = Site::cluster(&["a"]);
    site.job("web", shell("echo copy $BERTH_INDEX; exec sleep 600"), json!({"count": 2}));
    site.ready("job/web");
    assert_eq!(site.berth(&["exec", "job/web", "--index", "1", "--", "printenv", "BERTH_INDEX"]), "1\n");
    until("its log is there", || site.run("logs job/web --index 1") == "copy 1\n");
    site.refuses(&["logs", "job/web", "--index", "2"], "it has 0, 1");
}

#[test]
fn the_ca_is_not_switched_while_a_node_cannot_know_the_next() {
    let mut site = Site::cluster(&["a"]);
    site.end("a", Signal::TERM);
    site.run("store replace-ca");
    site.end(CONTROLLER, Signal::TERM);
    site.start_again(CONTROLLER);
    site.await_port(CONTROLLER);
    site.refuses(&["store", "replace-ca"], "node/a may not know the next CA");
    site.start_again("a");
    until("the node has learnt it", || site.attempt(&["store", "replace-ca"]).is_ok());
}

#[test]
fn the_secrets_key_is_replaced_under_a_running_task() {
    let mut site = Site::new();
    for (file, byte) in [("old", 1), ("new", 2)] {
        std::fs::write(site.path(file), [byte; 32]).unwrap();
    }
    site.controller(CONTROLLER, &["--secrets-key-file", "old"]);
    site.agent("a", CONTROLLER);
    site.apply("Secret", "db", json!({"data": {"P": "swordfish"}}));
    let with_secret = |task| crate::support::records::with(task, json!({"envFrom": [{"secret": "db"}]}));
    site.job("db", with_secret(site.idler("")), json!({}));
    let first = site.running("db", 1);

    for flags in [&["--secrets-key-file", "new", "--spare-secrets-key-file", "old"][..], &["--secrets-key-file", "new"]]
    {
        site.end(CONTROLLER, Signal::TERM);
        site.controller(CONTROLLER, flags);
    }
    site.job("later", with_secret(site.idler("")), json!({}));
    site.ready("job/later");
    assert_eq!((site.inside("job/later", "echo $P"), site.running("db", 1)), ("swordfish\n".into(), first));
    site.end(CONTROLLER, Signal::TERM);
    site.spawn_controller(CONTROLLER, &["--secrets-key-file", "old"]);
    assert!(!site.exit(CONTROLLER).success());
    assert_says(&site.log(CONTROLLER), &["encrypted with another key"]);
}
