//! What only the container driver does.

use berth::workload::{Error, Image, PullPolicy, Runtime, State};

use crate::workload_fixture::{Fixture, file, run, until};

#[tokio::test]
async fn an_absent_engine_is_named_and_harms_no_process() {
    let mut fixture = Fixture::for_processes();
    fixture.runtime = fixture.reopen().with_engine(format!("unix://{}", fixture.path("absent.sock").display()));
    let mut launch = fixture.script("container", "true");
    launch.image = Some(Image { reference: "any".into(), pull: PullPolicy::IfAbsent, credentials: None });

    assert_eq!(fixture.runtime.drivers().await.container_engine, None);
    let refusal = fixture.runtime.start(&launch).await.unwrap_err();
    assert!(matches!(&refusal, Error::Engine(message) if message.contains("absent.sock")), "{refusal}");
    assert_eq!(fixture.runtime.inspect(&launch.id).await, Ok(State::Absent));
    assert_eq!(fixture.output(&fixture.script("process", "echo fine")).await, "fine\n");
}

mod needs_docker {
    use std::fs;
    use std::net::TcpListener;
    use std::process::{Command, Stdio};
    use std::sync::atomic::{AtomicUsize, Ordering};

    use berth::workload::{Credentials, Dns, HostMount, Limits, Port, Propagation, Tmpfs};
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpStream;

    use super::*;
    use crate::workload_fixture::{Fixture, mount};

    fn docker(args: &[&str]) -> String {
        run(Command::new("docker").args(args))
    }

    fn containers(fixture: &Fixture) -> Vec<String> {
        let filter = format!("ancestor={}", fixture.image.as_ref().unwrap());
        docker(&["ps", "--all", "--quiet", "--filter", &filter]).lines().map(String::from).collect()
    }

    fn free_port() -> u16 {
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
    }

    async fn greeting(address: impl tokio::net::ToSocketAddrs) -> Option<String> {
        let mut text = String::new();
        TcpStream::connect(address).await.ok()?.read_to_string(&mut text).await.ok()?;
        Some(text)
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn a_command_replaces_the_entrypoint_and_old_containers_go() {
        let fixture = Fixture::for_containers();
        assert!(fixture.runtime.drivers().await.container_engine.is_some());
        let mut launch = fixture.script("task", "");
        launch.command = vec![];
        launch.args = vec![];
        assert_eq!(fixture.output(&launch).await, "entry default\n");
        launch.args = vec!["given".into()];
        assert_eq!(fixture.output(&launch).await, "entry given\n");
        launch.command = vec!["echo".into(), "own".into()];
        launch.args = vec![];
        assert_eq!(fixture.output(&launch).await, "own\n");

        assert_eq!(containers(&fixture).len(), 2);
        fixture.runtime.remove(&launch.id).await.unwrap();
        assert_eq!(containers(&fixture).len(), 0);
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn a_start_cut_short_is_adopted_and_a_deleted_container_reads_as_exited() {
        let fixture = Fixture::for_containers();
        let launch = fixture.script("task", "exec sleep 600");
        let since = fixture.runtime.start(&launch).await.unwrap();
        let path = fixture.path("tasks/uid.task/container");
        let settled = fs::read_to_string(&path).unwrap();
        let cut_short =
            settled.replace(r#""run":1"#, r#""run":0"#).replace(r#""starting":false"#, r#""starting":true"#);
        assert_ne!(cut_short, settled);
        fs::write(&path, cut_short).unwrap();

        assert_eq!(fixture.reopen().inspect(&launch.id).await, Ok(State::Running { since }));
        assert_eq!(fixture.reopen().start(&launch).await, Ok(since));
        docker(&["rm", "--force", &containers(&fixture)[0]]);
        assert_eq!(fixture.exit(&launch.id).await.code, None);
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn the_user_limits_and_mounts_are_as_asked() {
        let fixture = Fixture::for_containers();
        let volume = fixture.volume("disk");
        fs::write(volume.join("rows"), "row\n").unwrap();
        let mut launch = fixture.script(
            "task",
            "set -e; id -u; hostname; cat /etc/key /data/rows /host/rows; touch /scratch/new
             df -k /scratch /dev/shm | awk 'NR > 1 { print $2 }'; grep -c ' /data [^ ]* ro' /proc/mounts
             grep CapBnd /proc/self/status | grep -c '[13579bdf]...$'; test -c /dev/loop-control
             cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null || cut -d' ' -f1 /sys/fs/cgroup/cpu.max",
        );
        launch.user = Some("app".into());
        launch.limits.cpu_millis = Some(1500);
        launch.files = vec![file("/etc/key", "key\n", true)];
        launch.mounts = vec![mount(&volume, "/data")];
        launch.mounts[0].read_only = true;
        let source = volume;
        let target = "/host".into();
        launch.host_mounts = vec![HostMount { source, target, read_only: false, propagation: Propagation::None }];
        launch.tmpfs = vec![Tmpfs { target: "/scratch".into(), size_bytes: Some(1 << 20) }];
        launch.container.shm_bytes = Some(2 << 20);
        launch.container.hostname = Some("db-0".into());
        launch.container.capabilities = vec!["NET_ADMIN".into()];
        launch.container.devices = vec!["/dev/loop-control".into()];

        assert_eq!(fixture.output(&launch).await, "1234\ndb-0\nkey\nrow\nrow\n1024\n2048\n1\n1\n150000\n");
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn host_namespaces_are_shared_on_request() {
        let fixture = Fixture::for_containers();
        let mut launch = fixture.script("task", "for kind in net pid ipc; do readlink /proc/self/ns/$kind; done");
        let host = ["net", "pid", "ipc"].map(|kind| fs::read_link(format!("/proc/self/ns/{kind}")).unwrap());
        let shared = |log: String| log.lines().filter(|line| host.contains(&line.into())).count();
        assert_eq!(shared(fixture.output(&launch).await), 0);
        let options = &mut launch.container;
        options.host_network = true;
        options.host_pid = true;
        options.host_ipc = true;
        assert_eq!(shared(fixture.output(&launch).await), 3);
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn running_out_of_memory_is_reported() {
        let fixture = Fixture::for_containers();
        let mut launch = fixture.script("task", "exec dd if=/dev/zero of=/dev/null bs=128M count=1");
        launch.limits = Limits { cpu_millis: None, memory_bytes: Some(32 << 20) };
        fixture.runtime.start(&launch).await.unwrap();
        let exit = fixture.exit(&launch.id).await;
        assert_eq!((exit.signal, exit.out_of_memory), (Some(9), true));
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn a_port_is_published_and_a_taken_one_is_named() {
        let fixture = Fixture::for_containers();
        let host = free_port();
        let mut launch = fixture.script("server", "exec nc -ll -p 8000 -e echo hello");
        launch.container.ports = vec![Port { task: 8000, host, udp: false, address: None }];
        fixture.runtime.start(&launch).await.unwrap();

        let own = fixture.runtime.check_address(&launch.id, 8000).await.unwrap();
        for address in [own, (launch.address, host).into()] {
            until(async || greeting(address).await.as_deref() == Some("hello\n")).await;
        }
        let mut rival = fixture.script("rival", "true");
        rival.container.ports = launch.container.ports;
        assert!(fixture.refusal(&rival).await.contains(&host.to_string()));
        assert_eq!(containers(&fixture).len(), 1);
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn the_gateway_is_reached_and_named_as_dns_server_on_both_networks() {
        let fixture = Fixture::for_containers();
        let gateway = fixture.runtime.container_gateway().await.unwrap().unwrap();
        let listener = TcpListener::bind((gateway, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || listener.incoming().take(2).for_each(drop));
        let mut launch = fixture
            .script("task", &format!("nc {gateway} {port} && grep -E '^(nameserver|search)' /etc/resolv.conf | sort"));
        launch.container.dns = Dns { servers: vec![gateway], search: vec!["default.berth".into()] };

        for host_network in [false, true] {
            launch.container.host_network = host_network;
            assert_eq!(fixture.output(&launch).await, format!("nameserver {gateway}\nsearch default.berth\n"));
        }
    }

    /// Serves on loopback, to the user `reader` with the password `sesame`.
    async fn registry(fixture: &Fixture) -> (tokio::process::Child, String) {
        let address = format!("127.0.0.1:{}", free_port());
        let store = fixture.path("registry");
        let users = fixture.path("users");
        run(Command::new("htpasswd").arg("-Bbc").arg(&users).args(["reader", "sesame"]));
        let config = serde_json::json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": store}},
            "http": {"addr": address},
            "auth": {"htpasswd": {"realm": "test", "path": users}},
        });
        fs::write(fixture.path("registry.yml"), config.to_string()).unwrap();
        let mut command = tokio::process::Command::new("docker-registry");
        command.arg("serve").arg(fixture.path("registry.yml")).stdout(Stdio::null()).stderr(Stdio::null());
        let server = command.kill_on_drop(true).spawn().unwrap();
        until(async || TcpStream::connect(&address).await.is_ok()).await;
        (server, address)
    }

    #[tokio::test]
    #[ignore = "needs docker"]
    async fn a_pull_follows_the_policy_and_needs_the_password() {
        let mut fixture = Fixture::for_containers();
        let (mut server, address) = registry(&fixture).await;
        let reference = format!("{address}/private");
        let local = fixture.image.replace(reference.clone()).unwrap();
        let config = fixture.path("docker").display().to_string();
        docker(&["tag", &local, &reference]);
        docker(&["--config", &config, "login", "--username", "reader", "--password", "sesame", &address]);
        docker(&["--config", &config, "push", &reference]);
        docker(&["rmi", &local, &reference]);

        let reports = AtomicUsize::new(0);
        let prepare = async |pull, password: &str| {
            let mut launch = fixture.script("task", "");
            let credentials = Some(Credentials { username: "reader".into(), password: password.into() });
            launch.image = Some(Image { reference: reference.clone(), pull, credentials });
            fixture
                .runtime
                .prepare(&launch, &|progress| _ = reports.fetch_add(progress.layers_total, Ordering::Relaxed))
                .await
        };
        let refused = |outcome, cause| matches!(outcome, Err(Error::Image(message)) if message.contains(cause));
        assert!(refused(prepare(PullPolicy::Never, "sesame").await, "pullPolicy is Never"));
        assert!(refused(prepare(PullPolicy::IfAbsent, "wrong").await, "unauthorized"));
        assert_eq!(prepare(PullPolicy::IfAbsent, "sesame").await, Ok(()));
        assert!(reports.load(Ordering::Relaxed) > 0);
        assert_eq!(fixture.output(&fixture.script("task", "echo pulled")).await, "pulled\n");

        server.kill().await.unwrap();
        assert_eq!(prepare(PullPolicy::IfAbsent, "sesame").await, Ok(()));
        assert!(refused(prepare(PullPolicy::Always, "sesame").await, "cannot pull"));
    }
}
