//! A worker that uses the mount of another allocation.

use super::{Fixture, Health, PLUGIN, TaskNews, attached, attachment_id, consumer, job, plugin, stopped, task, uid};
use crate::agent::decide::MountCheck;
use crate::api::{AllocationOrder, AllocationPhase, Assignment, Borrowed, JobType, PluginSpec, Reason, Work};

fn lender() -> AllocationOrder {
    let mut order = consumer("db", "data");
    order.spec.volumes.extend(consumer("db", "wal").spec.volumes);
    order
}

fn borrower() -> AllocationOrder {
    let mut worker = job("worker", vec![task("worker")]);
    let borrowed = Some(Borrowed { volume: "data".into(), plugin: "disks".into(), from: uid(1) });
    worker.spec.r#type = JobType::Batch;
    worker.spec.work =
        Some(Work { assignment: Assignment::Visit, path: None, mode: Default::default(), borrowed }.into());
    worker
}

fn with_borrower() -> Fixture {
    let mut fixture = Fixture::new();
    let allocations = [(PLUGIN, plugin("csi", PluginSpec::default())), (1, lender())];
    fixture.complete(&allocations, &[(11, attached("data", &[1])), (12, attached("wal", &[1]))]);
    fixture.log.clear();
    fixture.order(2, borrower());
    fixture.did(&["start worker"]);
    fixture
}

#[test]
fn every_volume_of_the_lender_comes_off_once_its_slower_borrower_has_exited() {
    let mut fixture = with_borrower();
    fixture.holds.insert("stop worker");
    fixture.order(1, stopped(lender()));
    fixture.did(&["stop db", "stop worker"]);
    fixture.release();
    assert_eq!(fixture.log.iter().filter(|did| did.starts_with("unpublish")).count(), 2, "{:?}", fixture.log);
    assert_eq!(fixture.status(1).0, AllocationPhase::Succeeded);
}

#[test]
fn a_borrower_is_not_ready_while_the_mount_hangs() {
    let mut fixture = with_borrower();
    assert_eq!(fixture.status(2), (AllocationPhase::Running, None));
    let target = fixture.node.visible_mount(attachment_id(11), uid(1)).unwrap();
    fixture.node.observe_mount(&target, MountCheck::Hung);
    assert_eq!(fixture.status(2), (AllocationPhase::Running, Some(Reason::MountHung)));
}

#[test]
fn a_borrower_that_waits_for_the_plugin_starts_once_that_is_healthy() {
    let mut fixture = Fixture::mounted(PluginSpec { restart_consumers: true, ..PluginSpec::default() });
    let healthy = Health::Healthy(fixture.node.instance(&"disks".into()).unwrap().fingerprint.clone());
    fixture.tell("csi", TaskNews::Plugin(Health::NotReady));
    fixture.order(2, borrower());
    assert_eq!(fixture.status(2), (AllocationPhase::Starting, Some(Reason::NodePluginUnavailable)));
    fixture.tell("csi", TaskNews::Plugin(healthy));
    fixture.did(&["start worker"]);
}
