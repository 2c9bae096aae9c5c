//! A volume's whole life on drivers that hold real files: csi-local, and Kubernetes' hostpath driver.

use std::path::Path;

use rustix::mount::{UnmountFlags, unmount};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::check::Findings;
use crate::support::records::{assert_says, mounting, nodes_of, on, send, with};
use crate::support::remains::mounts_under;
use crate::support::site::{Site, until};

/// Runs the driver on two nodes as the Plugin `disks`. `$(POOL)` in its arguments is a folder of the site's.
fn with_driver(command: &[&str]) -> Site {
    let site = Site::cluster(&["a", "b"]);
    let role = json!({"name": "disks", "type": "Monolith"});
    let task = json!({"name": "plugin", "command": command, "env": {"POOL": site.path("pool")}, "csiPlugin": role});
    site.job("disks", task, json!({"type": "System"}));
    site.plugin_reads("2/2", "2/2");
    site
}

/// Runs the script to a successful end with the volume at `data`, and gives what it printed.
fn run_on(site: &Site, volume: &str, script: &str) -> String {
    site.job("errand", with(site.traced("", script), mounting(volume)), json!({"type": "Batch", "retries": 0}));
    site.wait("job/errand", "condition=Complete");
    let output = site.run("logs job/errand");
    site.run("delete job/errand");
    output
}

fn whole_life(site: &Site, spec: Value) {
    let volume = |name, more| site.volume(name, with(with(spec.clone(), json!({"reclaim": "Delete"})), more));
    volume("data", json!({"capacity": "32Mi"}));
    site.job("db", with(site.idler("echo first > data/rows; sync data/rows"), mounting("data")), json!({}));
    site.running("db", 1);
    site.once("volume/data", "shows its usage", |volume| volume["status"]["usage"]["totalBytes"].as_u64() > Some(0));
    site.apply("Snapshot", "copy", json!({"volume": "data", "reclaim": "Delete"}));
    site.ready("snapshot/copy");
    site.run("exec job/db -- cp /dev/null data/rows");

    volume("restored", json!({"capacity": "32Mi", "source": {"snapshot": "copy"}}));
    assert_eq!(run_on(site, "restored", "cat data/rows; echo second >> data/rows"), "first\n");
    volume("clone", json!({"capacity": "32Mi", "source": {"volume": "restored"}}));
    assert_eq!(run_on(site, "clone", "cat data/rows"), "first\nsecond\n");

    volume("data", json!({"capacity": "64Mi"}));
    // Some grow only while detached.
    site.run("rollout restart job/db");
    site.start_number("db", 2);
    site.once("volume/data", "has grown", |volume| volume["status"]["capacity"] == "64Mi");

    let ids = ["data", "restored", "clone"].map(|name| site.disk_id(name));
    site.run("delete job/db");
    site.run("delete volumes,snapshots --all --timeout 60s");
    assert_eq!(mounts_under(Path::new(&site.path(""))), Vec::<std::path::PathBuf>::new());
    let left = std::process::Command::new("find").arg(site.path("pool")).output().unwrap().stdout;
    assert!(!ids.iter().any(|id| String::from_utf8_lossy(&left).contains(id)));
}

#[test]
fn csi_local_serves_a_whole_life_from_a_shared_pool() {
    let site = with_driver(&["berth", "csi-local", "--pool", "$(POOL)"]);
    whole_life(&site, json!({"parameters": {"backing": "folder"}}));

    site.volume("moving", json!({"parameters": {"backing": "folder"}}));
    site.user("db", "moving", json!({}));
    let node = site.running("db", 1).remove(0).node;
    site.berth(&["drain", &node, "--timeout", "60s"]);
    let other = site.running("db", 1).remove(0).node;
    assert_eq!(site.run("exec job/db -- cat data/nodes"), format!("{node}\n{other}\n"));
}

/// Takes the mounts of one of two users away, and ends its task.
fn a_lost_mount_is_made_again_and_disturbs_nobody_else(backing: &str) {
    let site = with_driver(&["berth", "csi-local", "--pool", "$(POOL)"]);
    let shared = json!({"accessMode": "SingleNodeMultiWriter", "capacity": "32Mi", "parameters": {"backing": backing}});
    site.volume("data", shared);
    site.user("db", "data", on("a"));
    let first = site.running("db", 1).remove(0);
    let record = std::fs::read(site.path(&format!("pool/volumes/{}/record.json", site.disk_id("data")))).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    site.user("other", "data", on("a"));
    let other = site.running("other", 1);

    let paths = &record["attachments"]["a"];
    let target = Path::new(paths["targets"].as_object().unwrap().keys().next().unwrap());
    if target.is_symlink() {
        std::fs::remove_file(target).and_then(|()| std::fs::create_dir(target)).unwrap();
    } else {
        unmount(target, UnmountFlags::DETACH).unwrap();
    }
    if backing == "image" {
        unmount(paths["staged"].as_str().unwrap(), UnmountFlags::DETACH).unwrap();
    }
    send(first.pid, Signal::KILL);
    site.start_number("db", 2);
    site.ready("job/db");
    assert_eq!(site.run("exec job/db -- cat data/nodes"), "a\na\na\n");
    assert_eq!(site.starts("other"), other);
    site.await_event(&format!("allocation/{}", first.allocation), "lost its mount");
    site.run("delete jobs db other");
    site.run("delete volume/data --timeout 60s");
}

#[test]
fn a_task_does_not_restart_on_the_empty_folder_that_a_lost_mount_leaves() {
    a_lost_mount_is_made_again_and_disturbs_nobody_else("folder");
}

#[test]
#[ignore = "needs root"]
fn needs_root_a_lost_staging_mount_is_staged_again() {
    a_lost_mount_is_made_again_and_disturbs_nobody_else("image");
}

#[test]
fn what_a_pool_on_one_node_has_retained_is_found_by_its_id_alone() {
    let site = with_driver(&["berth", "csi-local", "--per-node", "--pool", "$(POOL)/$(BERTH_NODE)"]);
    // Which node is asked first depends on the new record's uid, so this is done several times.
    for (round, node) in ["a", "b"].repeat(3).into_iter().enumerate() {
        let name = format!("data-{round}");
        let place = json!([{"local.csi.berth.dev/node": node}]);
        site.volume(&name, json!({"parameters": {"backing": "folder"}, "topology": place}));
        site.apply("Snapshot", &name, json!({"volume": name}));
        let snapshot = format!("snapshot/{name}");
        site.ready(&snapshot);
        let disk = site.disk_id(&name);
        let copy = site.get(&snapshot)["status"]["externalId"].clone();
        site.run(&format!("delete {snapshot} volume/{name}"));

        site.volume(&name, json!({"externalId": disk}));
        site.apply("Snapshot", &name, json!({"plugin": "disks", "externalId": copy}));
        site.ready(&format!("volume/{name}"));
        site.ready(&snapshot);
        assert_eq!(site.get(&format!("volume/{name}"))["status"]["topology"], place);
        assert_eq!(site.get(&snapshot)["status"]["origin"]["topology"], place);
    }
}

#[test]
fn csi_local_serves_a_whole_life_from_a_pool_on_each_node() {
    let site = with_driver(&["berth", "csi-local", "--per-node", "--pool", "$(POOL)/$(BERTH_NODE)"]);
    whole_life(&site, json!({"parameters": {"backing": "folder"}}));

    site.volume("pinned", json!({"parameters": {"backing": "folder"}, "topology": {"local.csi.berth.dev/node": "b"}}));
    site.user("db", "pinned", json!({}));
    assert_eq!(nodes_of(&site.running("db", 1)), ["b"]);
    site.refuses(&["drain", "b"], "nowhere else to go");
    site.volume("shared", json!({"accessMode": "MultiNodeMultiWriter"}));
    site.comes_to_say("volume/shared", "Refused", &["accessMode"]);
}

#[test]
#[ignore = "needs root"]
fn needs_root_csi_local_images_enforce_their_size_and_survive_a_reboot() {
    let mut site = with_driver(&["berth", "csi-local", "--pool", "$(POOL)"]);
    let image = |more| with(json!({"capacity": "32Mi", "parameters": {"backing": "image"}}), more);
    whole_life(&site, image(json!({})));

    site.volume("small", image(json!({})));
    let fill = "head -c 40M /dev/zero > data/big && echo fits || echo full; rm data/big";
    assert_says(&run_on(&site, "small", fill), &["No space left", "full"]);
    site.volume("small", image(json!({"capacity": "64Mi"})));
    site.once("volume/small", "has grown", |volume| volume["status"]["capacity"] == "64Mi");
    site.user("db", "small", json!({}));
    let node = site.running("db", 1).remove(0).node;
    until("there is room", || site.berth(&["exec", "job/db", "--", "sh", "-c", fill]) == "fits\n");

    site.reboot(&node);
    site.start_number("db", 4);
    site.ready("job/db");
    assert_eq!(site.run("exec job/db -- cat data/nodes"), format!("{node}\n{node}\n"));

    site.volume("raw", image(json!({"mode": "Block"})));
    run_on(&site, "raw", "test -b data; printf sector | dd of=data conv=fsync");
    assert_eq!(run_on(&site, "raw", "head -c 6 data; echo"), "sector\n");
    site.run("delete job/db");
    site.run("delete volumes --all --timeout 60s");
}

#[test]
#[ignore = "needs root"]
fn needs_root_csi_local_passes_the_check_with_each_kind_of_pool() {
    let shared = with_driver(&["berth", "csi-local", "--pool", "$(POOL)"]);
    let per_node = with_driver(&["berth", "csi-local", "--per-node", "--pool", "$(POOL)/$(BERTH_NODE)"]);
    for (site, backing, own_cases) in [
        (&shared, "backing=folder", &["other-node", "shared-by-nodes"][..]),
        (&per_node, "backing=image", &["topology", "block", "offline-growth"]),
    ] {
        let findings = Findings::of(site, &["--parameter", backing, "--capacity", "32Mi", "--disruptive"]);
        findings.assert_passed(&["read-only", "snapshot", "clones", "plugin-restart"]);
        findings.assert_passed(own_cases);
    }
}

mod needs_drivers {
    use super::*;

    fn hostpath(flags: &[&str]) -> Site {
        let program = std::env::var("HOSTPATH_PLUGIN").expect("HOSTPATH_PLUGIN names the hostpath driver");
        let usual = ["--endpoint=$(CSI_ENDPOINT)", "--nodeid=$(BERTH_NODE)", "--statedir=$(POOL)/$(BERTH_NODE)"];
        with_driver(&[&[program.as_str(), "--check-volume-lifecycle"], &usual[..], flags].concat())
    }

    #[test]
    #[ignore = "needs drivers"]
    fn hostpath_passes_the_check() {
        let site = hostpath(&["--enable-controller-modify-volume", "--accepted-mutable-parameter-names=speed"]);
        let findings = Findings::of(&site, &["--mutable-parameter", "speed=fast", "--disruptive"]);
        findings.assert_passed(&["mutable-parameters", "snapshot", "clones", "read-only", "plugin-restart"]);
    }

    #[test]
    #[ignore = "needs drivers"]
    fn hostpath_serves_a_whole_life() {
        let site = hostpath(&[]);
        assert_eq!(site.get("plugin/disks")["status"]["attachRequired"], false);
        whole_life(&site, json!({}));
    }

    #[test]
    #[ignore = "needs drivers"]
    fn hostpath_serves_a_whole_life_with_an_attach_step() {
        let site = hostpath(&["--enable-attach"]);
        assert_eq!(site.get("plugin/disks")["status"]["attachRequired"], true);
        whole_life(&site, json!({}));
    }
}
