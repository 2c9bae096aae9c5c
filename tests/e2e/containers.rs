//! Jobs and plugins in containers.

use std::fs;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::CONTROLLER;
use crate::support::image::{Image, bridge_address};
use crate::support::records::{assert_says, shell, with};
use crate::support::site::{Site, until};

mod needs_docker {
    use super::*;

    fn container(image: &Image, script: &str) -> Value {
        with(shell(script), json!({"image": image.name, "pullPolicy": "Never", "stopTimeout": "0s"}))
    }

    fn local_plugin(site: &Site, image: &str) {
        let task = json!({
            "name": "plugin", "image": image, "pullPolicy": "Never", "command": ["/berth", "csi-local", "--pool", "/pool"],
            "hostMounts": [{"source": site.path("pool"), "path": "/pool"}],
            "csiPlugin": {"name": "disks", "type": "Monolith"},
        });
        site.job("disks", task, json!({"type": "System"}));
    }

    #[test]
    #[ignore = "needs docker"]
    fn a_containerised_plugin_serves_a_containerised_task_through_an_upgrade_and_a_drain() {
        let image = Image::with_berth();
        let mut site = Site::cluster(&["a"]);
        fs::create_dir(site.path("pool")).unwrap();
        local_plugin(&site, &image.name);
        site.volume("data", json!({"owner": "1234:1234", "parameters": {"backing": "folder"}}));
        let task = container(&image, "echo $BERTH_NODE >> /data/nodes; exec sleep 600");
        site.job(
            "db",
            with(task, json!({"user": "1234:1234", "mounts": [{"volume": "data", "path": "/data"}]})),
            json!({}),
        );
        let starts = |site: &Site, expected: &str| {
            site.ready("job/db");
            let read = || site.attempt(&["exec", "job/db", "--", "cat", "/data/nodes"]);
            until(&format!("the volume holds {expected:?}"), || read().is_ok_and(|nodes| nodes == expected));
        };
        starts(&site, "a\n");
        let file = site.path(&format!("pool/volumes/{}/data/nodes", site.disk_id("data")));
        assert_eq!(fs::read_to_string(file).unwrap(), "a\n");

        local_plugin(&site, "berth-test:no-such-tag");
        site.comes_to_say("job/disks", "RolloutStalled", &["no-such-tag"]);
        site.plugin_reads("1/1", "1/1");
        let newer = image.retagged();
        local_plugin(&site, &newer.name);
        site.run("rollout status job/disks --timeout 60s");
        site.restart("a");
        site.let_things_happen();
        starts(&site, "a\n");

        site.agent("b", CONTROLLER);
        site.plugin_reads("2/2", "2/2");
        site.run("drain a --timeout 60s");
        starts(&site, "a\nb\n");
        // An image goes only after its containers.
        drop(site);
    }

    #[test]
    #[ignore = "needs docker"]
    fn an_exit_code_and_a_lack_of_memory_are_reported_across_an_agent_restart() {
        let image = Image::busybox();
        let mut site = Site::cluster(&["a"]);
        let task = container(
            &image,
            "touch /site/began; until [ -e /site/done ]; do sleep 0.1; done; echo bye; touch /site/ended; exit 7",
        );
        fs::create_dir(site.path("shared")).unwrap();
        let shared = json!({"hostMounts": [{"source": site.path("shared"), "path": "/site"}]});
        site.job("once", with(task, shared), json!({"type": "Batch", "retries": 0}));
        site.await_file("shared/began");
        site.end("a", Signal::KILL);
        site.touch("shared/done");
        site.await_file("shared/ended");
        site.start_again("a");
        site.waits("job/once", "RunFailed");
        assert_eq!(site.allocations("once")[0]["status"]["tasks"][0]["exitCode"], 7);
        assert_eq!(site.run("logs job/once"), "bye\n");

        let greedy = container(&image, "x=$(head -c 200000000 /dev/zero | tr '\\0' x)");
        site.job("greedy", with(greedy, json!({"resources": {"memory": "16Mi"}})), json!({}));
        let copies = || site.allocations("greedy");
        until("it ran out of memory", || copies().iter().any(|copy| copy["status"]["tasks"][0]["oomKilled"] == true));
    }

    #[test]
    #[ignore = "needs docker"]
    fn a_taken_port_is_named_and_published_once_it_is_free() {
        let image = Image::busybox();
        let mut site = Site::cluster(&["a"]);
        let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = squatter.local_addr().unwrap();
        let serving = json!({
            "ports": [{"name": "web", "port": 80, "hostPort": address.port()}],
            "files": [{"path": "/www/index.html", "text": "hello"}],
            "readiness": {"http": {"port": "web"}},
        });
        site.job("web", with(container(&image, "exec httpd -f -h /www"), serving), json!({}));
        assert_says(&site.copy_waits("web", "StartFailed"), &[&address.port().to_string()]);
        drop(squatter);
        site.ready("job/web");
        TcpStream::connect(address).unwrap();
        site.restart("a");
        site.run("delete job/web");
        until("the port is closed", || TcpStream::connect(address).is_err());
    }

    #[test]
    #[ignore = "needs docker"]
    fn a_container_finds_a_job_by_name_without_set_up() {
        let image = Image::busybox();
        let mut site = Site::cluster(&[]);
        // One agent on an engine answers for all its containers, and it must be this one.
        until("no other agent serves names on the bridge", || UdpSocket::bind((bridge_address(), 53)).is_ok());
        let [server, upstream] = ["names", "upstream"].map(|name| site.address(name));
        site.agent_with("a", CONTROLLER, &["--address", "127.0.0.7", "--dns", &server, "--dns-upstream", &upstream]);
        site.job("db", site.idler(""), json!({}));
        site.job("client", container(&image, "exec sleep 600"), json!({}));
        site.ready("job/client");
        let look_up = || site.attempt(&["exec", "job/client", "--", "nslookup", "-type=a", "db.default.berth"]);
        until("it resolves", || look_up().is_ok_and(|answer| answer.contains("127.0.0.7")));
    }

    #[test]
    #[ignore = "needs docker"]
    fn a_private_image_is_pulled_once_its_secret_is_right() {
        let image = Image::busybox();
        let mut pulled = None;
        let mut site = Site::cluster(&["a"]);
        let address = site.address("registry");
        let users = site.path("users");
        assert!(Command::new("htpasswd").args(["-Bbc", &users, "reader", "sesame"]).output().unwrap().status.success());
        let config = json!({
            "version": "0.1", "storage": {"filesystem": {"rootdirectory": site.path("registry")}},
            "http": {"addr": address}, "auth": {"htpasswd": {"realm": "test", "path": users}},
        });
        fs::write(site.path("registry.yml"), config.to_string()).unwrap();
        site.spawn("registry", Command::new("docker-registry").args(["serve", &site.path("registry.yml")]));
        site.await_port("registry");
        let name = pulled.insert(image.pushed(&address, &site.path("docker"))).name.clone();

        site.run("create secret login --from-literal username=reader --from-literal password=wrong");
        let task = with(
            container(&image, "exec sleep 600"),
            json!({"image": name, "pullPolicy": "IfAbsent", "pullSecret": "login"}),
        );
        site.job("web", task, json!({}));
        assert_says(&site.copy_waits("web", "ImagePullFailed"), &[&name, "unauthorized"]);
        site.spawn("waiting", &mut site.command(&["apply", "-f", "manifest.json", "--wait"]));
        until("the wait has begun", || site.log("waiting").contains("unauthorized"));
        site.run("create secret login --from-literal password=sesame --overwrite");
        assert!(site.exit("waiting").success());
        assert_says(&site.log("waiting"), &[&format!("pulled {name}")]);
        assert_says(&site.run("events"), &[&format!("pulling {name}"), &format!("pulled {name}")]);
    }
}
