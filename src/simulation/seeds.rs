//! Runs that are generated from a seed. `hack/simulate` runs many, or replays one.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::faults::{Incident, WEATHER};
use super::manifests;
use super::site::{Report, Request, Site, simulate};
use super::storage::Traits;
use super::users::{ACTIONS, Action};
use super::world::{Counts, Milestone};

const SEEDS: Range<u64> = 0..208;
/// A batch stops after this many failures, since the rest are likely to have the same cause.
const MOST_FAILURES: usize = 20;

/// `BERTH_WITHOUT` names incidents and actions to leave out, which shows what a failure depends on.
fn is_left_out(name: &str) -> bool {
    std::env::var("BERTH_WITHOUT").unwrap_or_default().split(' ').any(|left_out| left_out == name)
}

fn run(seed: u64, is_traced: bool) -> Report {
    let mut dice = fastrand::Rng::with_seed(seed);
    let traits = Traits::random(&mut dice);
    simulate(dice, traits, is_traced, async |site| {
        site.storm().await;
        site.check_truth().await;
        site.finish().await;
    })
}

impl Site {
    async fn storm(&mut self) {
        let mut actions = Vec::new();
        let mut incidents = Vec::new();
        let mut plugin = manifests::plugin(&self.traits);
        let steps = {
            let mut world = self.world.lock();
            world.pick_weather();
            for (action, weight) in ACTIONS {
                let keeps_it_moving = matches!(action, Action::Drain | Action::Correct | Action::ApplyPlugin);
                actions
                    .extend(std::iter::repeat_n(action, if keeps_it_moving || world.chance(0.7) { weight } else { 0 }));
            }
            incidents.extend(
                Incident::ALL.into_iter().filter(|incident| *incident == Incident::PowerOn || world.chance(0.4)),
            );
            actions.retain(|action| !is_left_out(&format!("{action:?}")));
            incidents.retain(|incident| !is_left_out(&format!("{incident:?}")));
            world.dice.shuffle(&mut plugin);
            world.dice.usize(10..40)
        };
        for part in plugin {
            self.send(&Request::Apply(part)).await;
        }
        if !is_left_out("ApplyFencePolicy") && self.world.lock().chance(0.6) {
            sleep(std::time::Duration::from_millis(100)).await;
            self.act(Action::ApplyFencePolicy).await;
        }
        for action in [Action::ApplyVolume, Action::ApplyJob, Action::ApplyJob] {
            self.act(action).await;
            self.pause().await;
        }
        for _ in 0..steps {
            if incidents.contains(&Incident::Restore) && self.backup.is_none() {
                self.act(Action::BackUp).await;
            }
            let (incident, action) = {
                let mut world = self.world.lock();
                (world.pick(&incidents).filter(|_| world.chance(0.4)), world.pick(&actions))
            };
            if let Some(incident) = incident {
                self.strike(*incident).await;
            } else if let Some(action) = action {
                self.act(*action).await;
            }
            self.pause().await;
        }
    }

    /// Waits a random time, so that the next action may come while the last is under way, or after it has settled.
    async fn pause(&self) {
        let pause = {
            let mut world = self.world.lock();
            let longest = world.pick([10, 100, 500, 3000, 8000, 30_000]).unwrap();
            world.millis(0..=longest)
        };
        sleep(pause).await;
    }
}

/// Runs the seeds, and panics with a list of those that failed a check.
fn run_all(seeds: Range<u64>) -> Counts {
    let next = AtomicU64::new(seeds.start);
    let failures = Mutex::new(Vec::new());
    let counts = Mutex::new(Counts::new());
    let work = || {
        let claim = || Some(next.fetch_add(1, Relaxed)).filter(|seed| *seed < seeds.end);
        for seed in std::iter::from_fn(claim).take_while(|_| failures.lock().len() < MOST_FAILURES) {
            let report = run(seed, false);
            if let Some(violation) = report.violation {
                eprintln!("seed {seed}: {violation}");
                failures.lock().push(seed);
            }
            report.counts.into_iter().for_each(|(what, count)| *counts.lock().entry(what).or_default() += count);
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let mut failures = failures.into_inner();
    failures.sort_unstable();
    assert!(failures.is_empty(), "seeds {failures:?} failed; for a trace, run: hack/simulate {}", failures[0]);
    counts.into_inner()
}

/// `BERTH_SEEDS` holds the first seed and a count. One seed alone is traced.
#[test]
fn every_seed_keeps_every_promise() {
    let Ok(chosen) = std::env::var("BERTH_SEEDS") else { return assert_everything_happened(&run_all(SEEDS)) };
    let numbers: Vec<u64> = chosen.split(' ').map(|number| number.parse().unwrap()).collect();
    if let [first, count @ (2..)] = numbers[..] {
        run_all(first..first + count).iter().for_each(|(what, count)| println!("{count:>9} {what}"));
        return println!("{count} seeds from {first} kept every promise");
    }
    let report = run(numbers[0], true);
    report.trace.iter().for_each(|line| println!("{line}"));
    if let Some(violation) = report.violation {
        panic!("seed {}: {violation}", numbers[0]);
    }
}

fn assert_everything_happened(counts: &Counts) {
    let expected = (WEATHER.iter().map(|(fault, _)| format!("{fault:?}")))
        .chain(ACTIONS.iter().map(|(action, _)| format!("{action:?}")))
        .chain(Incident::ALL.iter().map(|incident| format!("{incident:?}")))
        .chain(Milestone::ALL.iter().map(|milestone| format!("{milestone:?}")));
    let missing: Vec<_> = expected.filter(|what| !counts.contains_key(what) && !is_left_out(what)).collect();
    assert!(missing.is_empty(), "in no run did this happen: {missing:?}");
    assert!(counts["VolumeMoved"] >= SEEDS.end / 2, "volumes seldom moved: {counts:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        let first = run(seed, true);
        let second = run(seed, true);
        assert_eq!(first.trace.iter().zip(&second.trace).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.trace.len(), second.trace.len(), "seed {seed}");
        assert_eq!(first.counts, run(seed, false).counts, "tracing changes seed {seed}");
    }
}
