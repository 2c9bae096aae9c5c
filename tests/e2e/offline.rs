//! A node that boots while no controller answers.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;

use crate::support::cluster::CONTROLLER;
use crate::support::records::{assert_says, mounting, with};
use crate::support::site::{Site, until};

#[test]
fn only_a_job_with_start_offline_and_local_volumes_starts_and_the_log_says_why_the_others_wait() {
    let mut site = Site::with_disks(&["a"], &[]);
    let command = [env!("CARGO_BIN_EXE_berth"), "csi-local", "--per-node"];
    let plugin = json!({"name": "plugin", "command": command, "csiPlugin": {"name": "local", "type": "Monolith"}});
    site.job("local", plugin, json!({"type": "System"}));
    site.apply("Secret", "db", json!({"data": {"password": "swordfish"}}));
    let secret = json!({"secretEnv": {"PASSWORD": {"secret": "db", "key": "password"}}});
    let folder = json!({"plugin": "local", "parameters": {"backing": "folder"}});
    for (job, volume, start_offline) in
        [("db", &folder, true), ("plain", &folder, false), ("roaming", &json!({}), true)]
    {
        site.volume(job, volume.clone());
        let task = with(with(site.idler("echo $PASSWORD >> data/seen"), mounting(job)), secret.clone());
        site.job(job, task, json!({"startOffline": start_offline}));
        site.running(job, 1);
    }
    site.waits("job/roaming", "VolumeNotLocal");
    let kit = site.path("a/offline");
    assert_eq!(fs::metadata(&kit).unwrap().permissions().mode() & 0o777, 0o600);

    site.end(CONTROLLER, Signal::KILL);
    site.reboot("a");
    let offline = site.start_number("db", 2);
    assert_says(&site.log("a"), &["waits for a leader, because it mounts volume/plain", "despite startOffline"]);
    assert_eq!((site.starts("plain").len(), site.starts("roaming").len()), (1, 1));

    site.start_again(CONTROLLER);
    site.start_number("plain", 2);
    site.start_number("roaming", 2);
    assert_eq!(site.running("db", 1), [offline]);
    assert_eq!(site.run("exec job/db -- cat data/seen"), "swordfish\nswordfish\n");
    site.run("delete job/db");
    until("the Secret has left the disk", || !fs::read_to_string(&kit).unwrap_or_default().contains("swordfish"));
}
