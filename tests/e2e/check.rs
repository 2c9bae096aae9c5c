//! `berth check`: that it passes a sound driver, catches each flaw, and leaves nothing behind.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::text;
use crate::support::records::assert_says;
use crate::support::site::{Site, until};

/// Each case's result and message.
pub struct Findings(BTreeMap<String, (String, String)>);

impl Findings {
    /// Checks the Plugin `disks`, and that the check has left no record of its own.
    #[track_caller]
    pub fn of(site: &Site, flags: &[&str]) -> Self {
        let output = site.command(&["check", "plugin/disks", "-o", "json"]).args(flags).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
        let case = |it: &Value| (text(&it["name"]), (text(&it["result"]), text(&it["message"])));
        let findings = Self(report["cases"].as_array().unwrap().iter().map(case).collect());
        eprintln!("{:#?}", findings.0);
        assert_eq!(output.status.code(), Some(i32::from(!findings.with("failed").is_empty())));
        assert_no_records(site);
        findings
    }

    pub fn with(&self, result: &str) -> Vec<&str> {
        self.0.iter().filter(|(_, (found, _))| found == result).map(|(name, _)| name.as_str()).collect()
    }

    #[track_caller]
    pub fn assert_passed(&self, cases: &[&str]) {
        assert_eq!(self.with("failed"), [""; 0]);
        let passed = self.with("passed");
        assert!(cases.iter().all(|case| passed.contains(case)), "{passed:?}");
    }

    #[track_caller]
    fn says(&self, case: &str, words: &str) {
        assert_says(&self.0[case].1, &[words]);
    }
}

#[track_caller]
fn assert_no_records(site: &Site) {
    let left = site.run("get jobs,allocations,volumes,attachments,snapshots -A");
    assert!(!left.contains("check-"), "{left}");
}

#[test]
fn a_driver_passes_what_it_does_well_and_its_other_users_notice_nothing() {
    let site = Site::with_disks(&["a", "b"], &["--modify", "--zone", "z", "--max-volumes", "20"]);
    site.run("create secret keys --from-literal key=sesame");
    site.tune(json!({"volumeDefaults": {"secret": "keys"}}));
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let before = site.running("db", 1);

    let findings = Findings::of(&site, &["--mutable-parameter", "iops=5"]);
    // As root, Berth's own read-only mount shows up this plugin's links, which are always writable.
    let is_root = rustix::process::geteuid().is_root();
    assert_eq!(findings.with("failed"), if is_root { &["read-only"][..] } else { &[] });
    let mut skipped = findings.with("skipped");
    skipped.retain(|case| is_root || !["owner", "read-only"].contains(case));
    assert_eq!(skipped, ["agent-restart", "mount-flags", "plugin-restart", "volume-limit"]);
    findings.says("online-growth", "grown from 128Mi to 256Mi");

    assert_eq!((site.cloud.disks().len(), site.cloud.snapshots().len()), (1, 0));
    assert_eq!(site.running("db", 1), before);
    assert!(site.cloud.calls_of(Rpc::CreateVolume).iter().all(|call| call.secrets["key"] == "sesame"));
}

#[test]
fn each_flaw_of_a_driver_fails_the_case_that_is_about_it() {
    let flaws = ["empty-restore", "empty-clone", "idle-growth"].map(|flaw| format!("--flaw={flaw}"));
    let site = Site::with_disks(&["a"], &flaws.each_ref().map(String::as_str));
    let findings = Findings::of(&site, &[]);
    let mut failed = findings.with("failed");
    failed.retain(|case| *case != "read-only");
    assert_eq!(failed, ["clones", "offline-growth", "online-growth", "snapshot"]);
    findings.says("snapshot", "lacks the data of its snapshot");
    findings.says("clones", "lacks the data of its source");
    findings.says("online-growth", "still has 128Mi");
    findings.says("other-node", "only one node");
}

#[test]
fn a_driver_that_loses_data_at_a_detach_is_caught() {
    let site = Site::with_disks(&["a", "b"], &["--flaw=forgetful", "--no-growth", "--no-snapshots"]);
    let findings = Findings::of(&site, &[]);
    findings.says("same-node", "data was lost");
    findings.says("other-node", "did not follow");
    findings.says("snapshot", "takes no snapshots");
    findings.says("offline-growth", "cannot grow");
}

#[test]
fn storage_that_holds_data_is_neither_written_to_nor_deleted() {
    let site = Site::with_disks(&["a"], &["--flaw=second-hand"]);
    site.tune(json!({"volumeDefaults": {"parameters": {"subdir": "${pvc.metadata.name}"}}}));
    site.refuses(&["check", "disks"], "add --parameter 'subdir=${pv.metadata.name}'");
    assert!(site.cloud.calls_of(Rpc::CreateVolume).is_empty());

    let findings = Findings::of(&site, &["--parameter", "subdir=${pv.metadata.name}"]);
    let [disk] = &site.cloud.disks()[..] else { panic!("the disk is not kept") };
    findings.says("write", &format!(r#"already holds "ledger", so its disk {} is kept"#, disk.id));
    assert_eq!(std::fs::read_dir(site.cloud.data(&disk.id)).unwrap().count(), 1);
}

#[test]
#[ignore = "needs root"]
fn needs_root_a_writable_mount_and_one_that_dies_with_the_plugin_are_caught() {
    let plain = ["--bind-mounts", "--no-growth", "--no-snapshots", "--max-volumes", "4"];
    let site = Site::with_disks(&["a"], &plain);
    let findings = Findings::of(&site, &["--disruptive"]);
    findings.assert_passed(&["read-only", "owner", "volume-limit", "plugin-restart"]);
    findings.says("plugin-restart", "is not needed");

    let site = Site::with_disks(&["a"], &[&plain[..3], &["--flaw=ignores-read-only", "--flaw=mounts-die"]].concat());
    let findings = Findings::of(&site, &["--disruptive"]);
    assert_eq!(findings.with("failed"), ["plugin-restart", "read-only"]);
    findings.says("plugin-restart", "set restartConsumers: true");

    site.tune(json!({"restartConsumers": true}));
    Findings::of(&site, &["--disruptive"]).says("plugin-restart", "the writer came back with its data");
}

#[test]
fn a_failure_quotes_the_driver_in_a_table_and_in_junit() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::fail(Code::InvalidArgument)));
    let table = site.command(&["check", "disks"]).output().unwrap();
    assert_eq!(table.status.code(), Some(1));
    let table = String::from_utf8(table.stdout).unwrap();
    assert_says(&table, &["FAILED", "InvalidArgument: injected fault", "the first case did not pass", "1 failed"]);
    let junit = site.command(&["check", "disks", "-o", "junit"]).output().unwrap().stdout;
    assert_says(&String::from_utf8(junit).unwrap(), &[r#"failures="1""#, "injected fault"]);

    site.refuses(&["check", "plugin/disk"], "disk");
    site.refuses(&["check", "disks", "--capacity", "100"], "the least is 16Mi");
    site.run("token create viewer --write-kubeconfig viewer.yaml");
    site.refuses(&["check", "disks", "--kubeconfig", "viewer.yaml"], "error: this token is read-only");
    site.run("cordon a");
    site.refuses(&["check", "disks"], "not cordoned");
    assert_no_records(&site);
}

#[test]
fn an_interrupted_check_removes_what_it_made() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.cloud.inject(Fault::new(Rpc::CreateSnapshot, Effect::Hold));
    site.spawn("check", &mut site.command(&["check", "disks"]));
    site.await_calls(Rpc::CreateSnapshot, 1);
    site.signal("check", Signal::INT);
    until("it has heard", || site.log("check").contains("removing"));
    site.cloud.clear_faults();

    assert_eq!(site.exit("check").code(), Some(130));
    assert_says(&site.log("check"), &["the check was interrupted"]);
    assert_no_records(&site);
    assert!(site.cloud.disks().is_empty() && site.cloud.snapshots().is_empty());
}

#[test]
fn a_lost_node_is_not_put_down_to_the_driver() {
    let mut site = Site::cluster_with(&["a"], &["--node-timeout", "6s"]);
    site.run_plugin(&[]);
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::Hold));
    site.spawn("check", &mut site.command(&["check", "disks", "--timeout", "8s"]));
    site.await_calls(Rpc::CreateVolume, 1);
    site.signal("check", Signal::STOP);
    site.power_off("a");
    site.waits("node/a", "NodeLost");
    site.signal("check", Signal::CONT);

    assert_eq!(site.exit("check").code(), Some(3));
    assert_says(&site.log("check"), &["the driver cannot be judged: node a is no longer ready", "berth delete"]);
}
