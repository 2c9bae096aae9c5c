//! Three controllers with their etcd members, and five agents, under real faults. `hack/chaos` runs it for longer.
//!
//! The seed picks the faults, their victims and their lengths. Timing is the machine's, so a run does not replay.

mod data;
mod faults;
mod fleet;
mod ledger;
mod network;
mod power;
mod records;

use crate::support::records::with;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use faults::{LANES, Storm};
use fleet::{CONTROLLERS, Fleet, NODES, holds};
use ledger::Ledger;
use network::Network;
use records::{COPIES, Writers};
use serde_json::{Value, json};

use crate::support::cloud::{self, Effect, Rpc};
use crate::support::cluster::text;
use crate::support::site::{found, until};

#[test]
#[ignore = "needs etcd, root and data"]
fn needs_etcd_needs_root_needs_data_nothing_is_lost_or_stuck_after_kills_pauses_and_partitions() {
    let setting = |name: &str| std::env::var(name).ok().map(|value| value.parse::<u64>().expect("a whole number"));
    let length = Duration::from_secs(setting("CHAOS_SECONDS").unwrap_or(30));
    let seed = setting("CHAOS_SEED").unwrap_or(1);
    eprintln!("seed {seed}, for {length:?}");
    Network::around(&[&CONTROLLERS[..], &NODES].concat(), |network| {
        let fleet = Fleet::start(network);
        thread::scope(|scope| {
            let trial = scope.spawn(|| put_to_trial(&fleet, length, seed));
            fleet.work_switches(|| trial.is_finished());
        });
    });
}

fn put_to_trial(fleet: &Fleet, length: Duration, seed: u64) {
    let writers = deploy(fleet);
    let ledger = Ledger::open(fleet);
    settle(fleet, &writers);
    rage(fleet, &writers, &ledger, length, seed);
    let healed = Instant::now();
    data::conclude(fleet);
    settle(fleet, &writers);
    eprintln!("settled {:.1?} after the last fault", healed.elapsed());
    eprintln!("{} acknowledged API writes, none lost", ledger.audit(fleet));
    audit_volumes(fleet, &writers);
    data::audit_backups(fleet);
    dismantle(fleet);
    eprintln!("{} CSI calls, {} violations", fleet.cloud.calls().len(), fleet.cloud.violations().len());
    CONTROLLERS.iter().chain(&NODES).for_each(|daemon| fleet.assert_running(daemon));
}

fn deploy(fleet: &Fleet) -> Writers {
    // Steps that take a while leave faults room to strike within them.
    for rpc in
        [Rpc::ControllerPublishVolume, Rpc::ControllerUnpublishVolume, Rpc::NodeStageVolume, Rpc::NodeUnstageVolume]
    {
        fleet.cloud.inject(cloud::Fault::new(rpc, Effect::Delay(Duration::from_millis(200))));
    }
    let site = fleet.site.lock();
    // A call that gets no answer holds its volume up for this long.
    site.apply("Plugin", "disks", json!({"timeouts": {"default": "5s", "attach": "5s", "detach": "5s"}}));
    site.run_plugin(&[]);
    let power = with(fleet.switches.power(), json!({"timeout": "5s", "powerOn": true}));
    site.apply("FencePolicy", "all", json!({"power": power}));
    site.repository(&site.path("repository"), json!({}));
    Writers::start(&site)
}

/// Returns with every fault healed.
fn rage(fleet: &Fleet, writers: &Writers, ledger: &Ledger, length: Duration, seed: u64) {
    let storm = &Storm::new(fleet, writers, length);
    let calm = &AtomicBool::new(false);
    let began = Instant::now();
    let mut dice = fastrand::Rng::with_seed(seed);
    thread::scope(|scope| {
        for controller in 0..CONTROLLERS.len() {
            scope.spawn(move || {
                for round in (0..).take_while(|_| !calm.load(Ordering::Relaxed)) {
                    ledger.write(fleet, controller, round);
                    thread::sleep(Duration::from_millis(200));
                }
            });
        }
        let lanes = LANES.each_ref().map(|lane| (lane, dice.fork()));
        let lanes = lanes.map(|(lane, mut dice)| scope.spawn(move || storm.run_lane(lane, &mut dice)));
        let outcomes = lanes.map(|lane| lane.join());
        calm.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok), "a lane of faults failed, as it says above");
    });
    let counts = storm.counts.lock();
    eprintln!("{} faults in {:.0?}: {counts:?}", counts.values().sum::<u32>(), began.elapsed());
    for fault in LANES.iter().flat_map(|lane| lane.faults) {
        assert!(counts.contains_key(fault), "{fault:?} never had its effect");
    }
}

/// Waits until the records say that all is well, the disks agree, and every copy writes.
fn settle(fleet: &Fleet, writers: &Writers) {
    let nodes = NODES.len();
    let all_ready = |records: &[Value]| records.iter().all(|record| holds(record, "Ready"));
    let ready = |kinds: &str, count: usize| {
        let complete = |all: &Vec<Value>| all.len() == count && all_ready(all);
        found(&format!("there are just {count} {kinds}, all ready"), || {
            fleet.list(kinds).map(without_ended_workers).filter(complete)
        })
    };
    found("the disks are attached and mounted where the records say, and nowhere else", || {
        for (kinds, count) in [("nodes", nodes), ("allocations", nodes + COPIES), ("jobs", 2), ("volumes", COPIES)] {
            ready(kinds, count);
        }
        let place = |it: &Value| (text(&it["spec"]["externalId"]), text(&it["spec"]["node"]));
        let claimed: BTreeSet<_> = ready("attachments", COPIES).iter().map(place).collect();
        let agrees = |disk: &cloud::Disk| {
            let mounted = disk.published.iter().map(|mount| &mount.node);
            let places: Vec<_> = disk.attached.iter().chain(disk.staged.keys()).chain(mounted).collect();
            places.len() == 3 && places.iter().all(|node| claimed.contains(&(disk.id.clone(), node.to_string())))
        };
        let disks = fleet.cloud.disks();
        (disks.len() == COPIES && disks.iter().all(agrees) && ready("plugins", 1)[0]["status"]["nodesHealthy"] == nodes)
            .then_some(())
    });
    for copy in 0..COPIES {
        let before = writers.acknowledged(copy).len();
        until(&format!("copy {copy} writes"), || writers.acknowledged(copy).len() > before);
    }
}

/// They are kept for their logs.
fn without_ended_workers(mut records: Vec<Value>) -> Vec<Value> {
    records
        .retain(|record| record["spec"]["work"].is_null() || record["status"]["conditions"][0]["reason"] != "Finished");
    records
}

/// Stops the writers, and reads their disks behind Berth's back.
fn audit_volumes(fleet: &Fleet, writers: &Writers) {
    // What follows holds the site, so no switch could be worked.
    fleet.site.lock().run("delete fencepolicy/all");
    let site = fleet.site.lock();
    site.run("delete job/writer");
    until("every disk is detached", || fleet.cloud.disks().iter().all(|disk| disk.attached.is_empty()));
    let mut moves = 0;
    for copy in 0..COPIES {
        let disk = text(&site.get(&format!("volume/writer-data-{copy}"))["status"]["externalId"]);
        let volume = fs::read_to_string(fleet.cloud.data(&disk).join("records")).unwrap();
        let acknowledged = writers.acknowledged(copy);
        let history = records::judge(&volume, &acknowledged).expect("the volume is intact");
        eprintln!("writer-data-{copy}: {history:?}");
        moves += history.moves;
    }
    assert!(moves > 0, "no volume ever moved");
}

fn dismantle(fleet: &Fleet) {
    for records in ["transfers --all", "repository/offsite", "volumes --all", "job/disks", "plugin/disks"] {
        fleet.site.lock().run(&format!("delete {records}"));
    }
    for kinds in ["backups", "snapshots", "volumes", "attachments", "allocations", "jobs", "plugins"] {
        until(&format!("no {kinds} are left"), || fleet.list(kinds).is_some_and(|all| all.is_empty()));
    }
    until("no disk or plugin is left", || {
        fleet.cloud.disks().is_empty() && fleet.cloud.snapshots().is_empty() && fleet.cloud.instances().is_empty()
    });
}
