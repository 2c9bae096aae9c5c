//! What status shows of real drivers, mounts and disks, and what drivers are sent.

use std::time::Duration;

use berth::api::Reason;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::cloud::{Effect, Fault, Rpc, ZONE_KEY};
use crate::support::records::{assert_says, nodes_of, with};
use crate::support::site::{Site, until};

/// A job whose copies each get a new disk of this size.
fn with_own_disks(site: &Site, job: &str, count: usize, capacity: &str) {
    let task = with(site.idler(""), json!({"mounts": [{"template": "data", "path": "data"}]}));
    let template = json!({"name": "data", "spec": {"plugin": "disks", "capacity": capacity}});
    site.job(job, task, json!({"count": count, "volumeTemplates": [template]}));
}

#[test]
fn a_drivers_warning_shows_on_the_volume_and_goes_with_a_fresh_mount() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.cloud.edit_disk(&site.disk_id("data"), |disk| disk.abnormal = Some("a path is down".into()));
    site.user("db", "data", json!({}));
    site.comes_to_say("volume/data", "DriverWarns", &["node a", "a path is down"]);
    site.running("db", 1);
    assert_eq!(site.starts("db").len(), 1, "a warning alone restarts nothing");

    site.follow_advice("volume/data", Reason::DriverWarns);
    site.start_number("db", 2);
    site.waits_for_nothing("volume/data");
}

#[test]
fn failing_stats_show_on_the_volume() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.inject(Fault::new(Rpc::NodeGetVolumeStats, Effect::fail(Code::Internal)));
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    site.comes_to_say("volume/data", "StatsFailing", &["NodeGetVolumeStats", "injected fault"]);
    site.running("db", 1);

    site.cloud.clear_faults();
    site.follow_advice("volume/data", Reason::StatsFailing);
    site.start_number("db", 2);
    site.waits_for_nothing("volume/data");
}

#[test]
fn free_space_shows_on_the_plugin_and_steers_new_disks() {
    let site = Site::cluster(&["a", "b"]);
    for (node, bytes) in [("a", 150 << 20), ("b", 1000 << 20)] {
        site.cloud.set_zone(node, node);
        site.cloud.set_pool(node, bytes);
    }
    site.run_plugin(&["--zone", "any", "--local-disks", "--pools"]);
    let pools_read = |a: &str, b: &str| {
        let pools = json!([{"topology": {ZONE_KEY: "a"}, "free": a}, {"topology": {ZONE_KEY: "b"}, "free": b}]);
        site.once("plugin/disks", &format!("has {a} and {b} free"), |plugin| plugin["status"]["pools"] == pools);
    };
    pools_read("150Mi", "1000Mi");

    // The driver refuses nothing, so only the figures can keep a second disk off the small pool.
    with_own_disks(&site, "db", 4, "100Mi");
    assert_eq!(nodes_of(&site.running("db", 4)), ["a", "b", "b", "b"]);
    pools_read("50Mi", "700Mi");
}

#[test]
fn the_owners_group_is_sent_to_a_driver_that_applies_it() {
    let site = Site::with_disks(&["a"], &["--mount-group"]);
    site.volume("data", json!({"owner": "1234:1235"}));
    site.user("db", "data", json!({}));
    site.running("db", 1);
    let group = |rpc| site.cloud.calls_of(rpc).remove(0).capability.unwrap().mount_group;
    assert_eq!(group(Rpc::NodeStageVolume).as_deref(), Some("1235"));
    assert_eq!(group(Rpc::NodePublishVolume).as_deref(), Some("1235"));
    assert_eq!(group(Rpc::CreateVolume), None);
}

#[test]
fn node_calls_get_the_node_secret_and_controller_calls_the_other() {
    let site = Site::with_disks(&["a"], &[]);
    site.run("create secret admin --from-literal admin=for-controllers");
    site.run("create secret user --from-literal user=for-nodes");
    let spec = json!({"secret": "admin", "nodeSecret": "user", "reclaim": "Delete"});
    site.volume("data", spec.clone());
    site.user("db", "data", json!({}));
    site.running("db", 1);
    site.volume("data", with(spec, json!({"capacity": "2Mi"})));
    site.once("volume/data", "has grown", |volume| volume["status"]["capacity"] == "2Mi");
    site.run("delete job/db");
    site.run("delete volume/data");

    let of_node = [Rpc::NodeStageVolume, Rpc::NodePublishVolume, Rpc::NodeExpandVolume];
    let of_controller = [
        Rpc::CreateVolume,
        Rpc::ControllerPublishVolume,
        Rpc::ControllerExpandVolume,
        Rpc::ControllerUnpublishVolume,
        Rpc::DeleteVolume,
    ];
    for (rpcs, secret) in
        [(&of_node[..], json!({"user": "for-nodes"})), (&of_controller, json!({"admin": "for-controllers"}))]
    {
        for rpc in rpcs {
            let sent: Vec<_> = site.cloud.calls_of(*rpc).iter().map(|call| json!(call.secrets)).collect();
            assert!(!sent.is_empty() && sent.iter().all(|it| *it == secret), "{rpc:?} got {sent:?}");
        }
    }
}

#[test]
fn not_found_for_a_path_with_nothing_mounted_does_not_block_the_next_job() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("first", "data", json!({}));
    site.running("first", 1);

    // While the volume is still at the path, the same answer proves nothing.
    site.cloud.inject(Fault::new(Rpc::NodeUnpublishVolume, Effect::fail(Code::NotFound)));
    site.run("delete job/first --wait=false");
    site.user("second", "data", json!({}));
    assert_says(&site.copy_waits("first", "MountFailed"), &["NodeUnpublishVolume"]);
    assert!(site.starts("second").is_empty());

    site.cloud.edit_script(|script| script.faults[0].effect = Effect::fail_after(Code::NotFound));
    site.running("second", 1);
    assert!(site.cloud.calls_of(Rpc::NodeUnpublishVolume).iter().all(|call| call.code() == Some(Code::NotFound)));
}

#[test]
fn a_small_jobs_calls_do_not_queue_behind_a_large_jobs() {
    const LARGE: usize = 16;
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"maxConcurrentCalls": 1}));
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::Hold));
    let await_queued = |count: usize| {
        let is_queued = |volume: &&Value| volume["status"]["conditions"][0]["reason"] == "CallInProgress";
        until("every volume waits for its call", || site.list("volumes").iter().filter(is_queued).count() == count);
    };
    with_own_disks(&site, "large", LARGE, "1Mi");
    await_queued(LARGE);
    with_own_disks(&site, "small", 1, "1Mi");
    await_queued(LARGE + 1);
    // Attaches stay quick, which must not make the leader prepare many creations at once.
    let slow = Fault::new(Rpc::CreateVolume, Effect::Delay(Duration::from_millis(120)));
    site.cloud.edit_script(|script| script.faults = vec![slow]);
    site.running("small", 1);
    site.running("large", LARGE);

    let disk = site.disk_id("small-data-0");
    let place = site.cloud.calls_of(Rpc::CreateVolume).iter().position(|call| call.volume == disk).unwrap();
    assert!(place < LARGE / 4, "{place} disks of the large job were made first");
}

mod needs_root {
    use std::ffi::CString;
    use std::fs::{self, File};
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};
    use std::process::Command;

    use berth::api::Reason;
    use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
    use serde_json::json;

    use crate::support::cluster::CONTROLLER;
    use crate::support::records::{assert_says, is_alive};
    use crate::support::site::{Site, until};

    /// A FUSE mount without a server. It hangs while the returned file is open, and is dead from then on.
    fn mount_unserved(path: &Path) -> File {
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", device.as_raw_fd());
        mount("unserved", path, "fuse", MountFlags::empty(), CString::new(options).unwrap().as_c_str()).unwrap();
        device
    }

    /// The job `db` runs on the volume `data`, which is mounted at the returned path.
    fn with_real_mount() -> (Site, PathBuf) {
        let site = Site::with_disks(&["a"], &["--bind-mounts"]);
        site.volume("data", json!({}));
        site.user("db", "data", json!({}));
        site.running("db", 1);
        let target = site.disk("data").published.remove(0).path;
        (site, target)
    }

    #[test]
    #[ignore = "needs root"]
    fn a_mount_that_turns_read_only_is_shown_and_a_restart_mounts_it_afresh() {
        let (site, target) = with_real_mount();
        mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
        site.comes_to_say("volume/data", "MountReadOnly", &["node a"]);
        site.explained("job/db", Reason::MountReadOnly);
        assert_eq!(site.starts("db").len(), 1);

        site.follow_advice("volume/data", Reason::MountReadOnly);
        site.start_number("db", 2);
        site.waits_for_nothing("volume/data");
        site.waits_for_nothing("job/db");
        assert_eq!(site.read("data", "nodes"), "a\na\n");
    }

    #[test]
    #[ignore = "needs root"]
    fn a_mount_that_dies_is_shown_and_mounted_afresh_by_itself() {
        let (site, target) = with_real_mount();
        unmount(&target, UnmountFlags::DETACH).unwrap();
        drop(mount_unserved(&target));
        site.start_number("db", 2);
        assert!(!is_alive(site.starts("db")[0].pid));
        assert_says(&site.run("events"), &["BadMount", "volume/data is dead"]);
        site.waits_for_nothing("volume/data");
        site.waits_for_nothing("job/db");
        assert_eq!(site.read("data", "nodes"), "a\na\n");
    }

    #[test]
    #[ignore = "needs root"]
    fn a_node_with_a_full_disk_says_so_and_recovers() {
        let mut site = Site::cluster(&[]);
        fs::create_dir(site.path("a")).unwrap();
        mount("small", site.path("a"), "tmpfs", MountFlags::empty(), c"size=4m,mode=700").unwrap();
        site.agent("a", CONTROLLER);
        let filler = site.path("a/filler");
        fs::write(&filler, vec![1; 4 << 20]).unwrap_err();

        site.job("web", site.idler(""), json!({}));
        site.comes_to_say("node/a", "AgentFailing", &["No space left"]);
        let answer = site.explained("job/web", Reason::AgentFailing);
        assert_says(&answer, &["node/a", "free some space"]);
        assert!(!answer.contains("`command`") && !answer.contains("rollout undo"), "{answer}");

        fs::remove_file(filler).unwrap();
        site.waits_for_nothing("node/a");
        site.running("web", 1);
    }

    #[test]
    #[ignore = "needs root"]
    fn a_node_with_a_hung_disk_says_so_and_recovers() {
        struct Frozen(String);
        impl Drop for Frozen {
            fn drop(&mut self) {
                let _ = Command::new("fsfreeze").args(["--unfreeze", &self.0]).status();
            }
        }
        let run =
            |program, arguments: &[&str]| assert!(Command::new(program).args(arguments).status().unwrap().success());
        let mut site = Site::cluster(&[]);
        let [image, folder] = ["a.img", "a"].map(|name| site.path(name));
        fs::create_dir(&folder).unwrap();
        run("mkfs.ext4", &["-q", &image, "16m"]);
        run("mount", &["-o", "loop", &image, &folder]);
        site.agent("a", CONTROLLER);
        run("fsfreeze", &["--freeze", &folder]);
        let frozen = Frozen(folder);

        site.job("web", site.idler(""), json!({}));
        site.comes_to_say("node/a", "AgentFailing", &["has not answered"]);
        drop(frozen);
        site.waits_for_nothing("node/a");
        site.running("web", 1);
    }

    #[test]
    #[ignore = "needs root"]
    fn deleting_a_job_ends_a_start_that_hangs() {
        let site = Site::cluster(&["a"]);
        fs::create_dir(site.path("hung")).unwrap();
        // It is dropped before the site, whose clean-up would hang on it too.
        let _device = mount_unserved(Path::new(&site.path("hung")));
        site.job("web", json!({"name": "main", "command": [site.path("hung/program")]}), json!({}));
        site.copy_waits("web", "Starting");
        site.let_things_happen();

        site.run("delete job/web --wait=false");
        until("the copy has gone", || site.allocations("web").is_empty());
    }
}
