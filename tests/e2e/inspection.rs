//! Seeing what tasks use, and reaching their ports: by `berth`, and by the programs that people bring.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::{fs, thread};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::https::{request, token_of};
use crate::support::records::{assert_says, shell, with};
use crate::support::site::{Site, found, until};

#[test]
fn top_measures_tasks_and_nodes_and_writes_nothing() {
    let mut site = Site::cluster(&["a", "b"]);
    let hungry = "head -c 3000000 /dev/zero > file; held=$(head -c 20000000 /dev/zero | tr '\\0' x); echo fed; while :; do :; done";
    site.job("hungry", shell(hungry), json!({"nodeSelector": {"berth.dev/node": "a"}}));
    site.ready("job/hungry");
    until("it has its memory", || site.run("logs job/hungry") == "fed\n");
    let version = || site.get("job/hungry")["metadata"]["resourceVersion"].clone();
    let before = version();
    let used: Value = serde_json::from_str(&site.run("top job/hungry -o json")).unwrap();
    let figure = |name: &str| used[0][name].as_u64().unwrap();
    assert!((20_000_000..200_000_000).contains(&figure("memoryBytes")), "{used}");
    assert!(
        (3_000_000..4_000_000).contains(&figure("diskBytes")) && (1..1300).contains(&figure("cpuMillis")),
        "{used}"
    );
    let metrics = request(&site.kubeconfig, Some(&token_of(&site.kubeconfig)), "GET /metrics/usage").text();
    assert_says(
        &metrics,
        &[r#"berth_task_memory_bytes{namespace="default",name="hungry","#, r#"berth_node_cores{node="b"}"#],
    );
    assert_eq!(version(), before);

    site.run("token create ann -n staging --write-kubeconfig ann");
    assert!(!site.run("top -A --kubeconfig ann").contains("hungry"));
    site.refuses(&["top", "-n", "default", "--kubeconfig", "ann"], "only for the namespace staging");
    site.end("b", Signal::KILL);
    let output = site.command(&["top", "nodes"]).output().unwrap();
    assert_says(&String::from_utf8_lossy(&output.stdout), &["MEMORY%", "\na "]);
    assert_says(&String::from_utf8_lossy(&output.stderr), &["node/b is left out"]);
}

#[test]
fn a_forwarded_port_carries_data_both_ways_and_outlasts_a_replacement() {
    let mut site = Site::cluster(&["a"]);
    site.job("db", site.idler(""), json!({}));
    site.ready("job/db");
    // A process shares its node's network, so this stands in for the task's own server.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    site.spawn("forward", &mut site.command(&["port-forward", "job/db", &format!(":{port}")]));
    let address =
        found("it listens", || Some(site.log("forward").split_once("from ")?.1.split_once(" ->")?.0.to_owned()));
    let sent: Vec<u8> = (0..3_000_000u32).map(|at| (at % 251) as u8).collect();
    for _ in 0..2 {
        let mut client = TcpStream::connect(&address).unwrap();
        let mut back = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                let (mut peer, mut all) = (server.accept().unwrap().0, Vec::new());
                peer.read_to_end(&mut all).unwrap();
                peer.write_all(&all).unwrap();
            });
            client.write_all(&sent).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
            client.read_to_end(&mut back).unwrap();
        });
        assert!(back == sent);
        let old = site.allocations("db")[0]["metadata"]["name"].as_str().unwrap().to_owned();
        site.run(&format!("delete allocation/{old}"));
        until("another runs", || site.allocations("db").iter().any(|it| it["status"]["phase"] == "Running"));
    }
    drop(server);
    assert_eq!(TcpStream::connect(&address).unwrap().read(&mut [0]).unwrap(), 0);
    until("the refusal is shown", || site.log("forward").contains("Connection refused"));
    assert_says(&site.run("audit"), &["port-forward"]);
    site.refuses(&["port-forward", "job/db", "sql"], "no port named");
}

fn get(address: &str, host: &str, path: &str) -> String {
    let mut answer = String::new();
    if let Ok(mut stream) = TcpStream::connect(address) {
        let _ = write!(stream, "GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut answer));
    }
    answer
}

#[test]
#[ignore = "needs prometheus and traefik"]
fn needs_tools_prometheus_and_traefik_follow_a_job_through_a_move() {
    let mut site = Site::cluster(&["a", "b"]);
    let server = shell("echo served by $BERTH_NODE > index.html; exec busybox httpd -f -p 127.0.0.1:$BERTH_PORT_HTTP");
    let task = with(
        server,
        json!({"name": "main", "ports": [{"name": "http", "hostPort": "auto"}], "readiness": {"tcp": "http"}}),
    );
    let metadata = json!({"name": "web", "annotations": {"berth.dev/route-http": "Host(`web.test`)"}});
    site.apply_yaml(&format!("kind: Job\nmetadata: {metadata}\nspec: {}", json!({"tasks": [task]})));

    let config = berth::client::Config::load(&site.kubeconfig).unwrap();
    fs::write(site.path("ca.pem"), &config.authority).unwrap();
    let (token, api) = (site.run("token create reader").trim().to_owned(), &config.servers[0]);
    let (prometheus, traefik) = (site.address("prometheus"), site.address("traefik"));
    let access = json!({"authorization": {"type": "Bearer", "credentials": token}, "tls_config": {"ca_file": site.path("ca.pem")}});
    let discovery = with(
        access.clone(),
        json!({"url": format!("https://{api}/berth/v1/discovery/prometheus?port=http"), "refresh_interval": "1s"}),
    );
    let usage = json!({"job_name": "usage", "scheme": "https", "metrics_path": "/metrics/usage", "static_configs": [{"targets": [api]}]});
    let scrapes = json!([{"job_name": "tasks", "http_sd_configs": [discovery]}, with(access, usage)]);
    fs::write(
        site.path("prometheus.yml"),
        json!({"global": {"scrape_interval": "5s"}, "scrape_configs": scrapes}).to_string(),
    )
    .unwrap();
    site.spawn(
        "prometheus",
        Command::new("prometheus").current_dir(site.path("")).arg(format!("--web.listen-address={prometheus}")),
    );
    let provider = json!({
        "endpoint": format!("https://{api}/berth/v1/discovery/traefik"), "pollInterval": "1s",
        "headers": {"Authorization": format!("Bearer {token}")}, "tls": {"ca": site.path("ca.pem")},
    });
    let settings = json!({
        "global": {"checkNewVersion": false, "sendAnonymousUsage": false},
        "entryPoints": {"web": {"address": traefik}}, "providers": {"http": provider},
    });
    fs::write(site.path("traefik.yml"), settings.to_string()).unwrap();
    site.spawn("traefik", Command::new("traefik").arg(format!("--configFile={}", site.path("traefik.yml"))));

    for is_moved in [false, true] {
        site.ready("job/web");
        let allocation =
            site.allocations("web").into_iter().find(|it| it["metadata"]["deletionTimestamp"].is_null()).unwrap();
        let (node, port) =
            (allocation["spec"]["node"].as_str().unwrap(), &allocation["status"]["ports"][0]["hostPort"]);
        until("traefik routes to it", || get(&traefik, "web.test", "/").contains(&format!("served by {node}")));
        until("prometheus has it", || {
            get(&prometheus, "any", "/api/v1/targets").contains(&format!("127.0.0.1:{port}/metrics"))
        });
        if !is_moved {
            site.run(&format!("drain {node} --timeout 60s"));
        }
    }
    until("prometheus has its memory", || {
        get(&prometheus, "any", "/api/v1/query?query=berth_task_memory_bytes").contains(r#""name":"web""#)
    });
}

#[test]
#[ignore = "needs k9s and tmux"]
fn needs_tools_k9s_lists_and_describes_a_job() {
    let mut site = Site::cluster(&["a"]);
    site.job("ledger", site.idler(""), json!({}));
    fs::write(site.path("config.yaml"), "k9s: {skipLatestRevCheck: true}").unwrap();
    let (folder, socket, kubeconfig) = (site.path(""), site.path("tmux"), site.kubeconfig.display().to_string());
    site.spawn("tmux", Command::new("tmux").args(["-D", "-S", &socket]));
    let tmux = |words: &[&str]| Command::new("tmux").args(["-N", "-S", &socket]).args(words).output().unwrap();
    let k9s = format!(
        "HOME={folder} K9S_CONFIG_DIR={folder} k9s --kubeconfig {kubeconfig} --logFile {folder}/k9s.log --splashless -c jobs.berth.dev"
    );
    until("tmux answers", || tmux(&["new", "-d", "-x", "160", "-y", "40", &k9s]).status.success());
    let screen = || String::from_utf8_lossy(&tmux(&["capture-pane", "-p"]).stdout).into_owned();
    until("it lists the job", || screen().lines().any(|line| line.contains("ledger") && line.contains("1/1")));
    tmux(&["send", "d"]);
    until("it describes the job", || screen().contains("API Version:  berth.dev/v1"));
    tmux(&["kill-server"]);
}
