//! Fences that Berth sets by itself, and the bad days on which it must set none.

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::hazards::UNATTACHED;
use super::{DISK, play, seconds};
use crate::api::{Fencer, Kind, Name, Reason};
use crate::simulation::faults::Fault;
use crate::simulation::manifests::{power, record, target};
use crate::simulation::site::{NODE_TIMEOUT, Request, Site};
use crate::simulation::storage::{Reach, Traits};
use crate::simulation::world::{Milestone, NODES};

fn switch() -> Value {
    json!({"power": power(false)})
}

fn watchdog() -> Value {
    json!({"watchdog": {}})
}

fn others(node: &Name) -> impl Iterator<Item = &'static str> {
    NODES.into_iter().filter(move |other| other != node)
}

impl Site {
    /// Applies the policy, waits until it has been checked, and returns the node on which `db` runs.
    async fn guard_with(&self, policy: Value) -> Name {
        self.apply(record(Kind::FencePolicy, "all", policy)).await;
        sleep(seconds(15)).await;
        self.writer()
    }

    async fn policy_reason(&self) -> Option<Reason> {
        self.read(|view, _| view.fence_policies.iter().next()?.status.conditions.reason()).await
    }

    async fn fencer(&self, node: &Name) -> Option<Fencer> {
        self.read(|view, _| Some(view.node(node)?.status.fence.as_ref()?.by)).await
    }

    async fn until_moved_from(&self, node: &Name) {
        self.until(|_, world| world.users_of(&DISK).iter().any(|task| task.node != *node)).await;
    }

    fn cut_off(&self, node: &str, for_seconds: u64) {
        self.world.lock().machine(node).cut_off_until = Instant::now() + seconds(for_seconds);
    }

    fn times(&self, milestone: Milestone) -> u64 {
        self.world.lock().counts.get(&format!("{milestone:?}")).copied().unwrap_or(0)
    }

    /// Ends both controllers, which come back after this long.
    fn lose_controllers(&self, for_seconds: u64) {
        let mut world = self.world.lock();
        world.fixed_downtime = Some(seconds(for_seconds));
        world.controllers.values().for_each(|controller| controller.life.ended.cancel());
    }

    fn crash_leader(&self) {
        let mut world = self.world.lock();
        world.fixed_downtime = Some(seconds(1));
        let leader = world.leader().unwrap();
        world.controllers[&leader].life.ended.cancel();
    }
}

#[test]
fn a_dead_nodes_volume_is_written_elsewhere_in_12_s_and_its_fence_goes_when_it_is_back() {
    for traits in [Traits::PLAIN, UNATTACHED] {
        play(traits, async |site| {
            let node = site.guard_with(switch()).await;
            let cut = Instant::now();
            site.world.lock().power_off(&node);
            site.until_moved_from(&node).await;
            assert!(cut.elapsed() < seconds(12), "{:?}", cut.elapsed());
            assert_eq!(site.fencer(&node).await, Some(Fencer::Power));
            site.power_on(&node);
            site.until(|view, _| view.node(&node).unwrap().is_ready()).await;
        });
    }
}

#[test]
fn with_power_on_a_machine_that_was_switched_off_comes_back_by_itself() {
    play(Traits::PLAIN, async |site| {
        let node = site.guard_with(json!({"power": power(true)})).await;
        site.cut_off(&node, 20);
        site.until_moved_from(&node).await;
        site.until(|view, _| view.node(&node).unwrap().is_ready()).await;
        assert_eq!((site.times(Milestone::SwitchedOff), site.times(Milestone::SwitchedOn)), (1, 1));
    });
}

#[test]
fn a_switch_that_fails_or_lies_moves_nothing_until_it_works() {
    for fault in [Fault::SwitchFails, Fault::SwitchLies] {
        play(UNATTACHED, async |site| {
            let node = site.guard_with(switch()).await;
            site.world.lock().weather.insert(fault, 1.0);
            site.cut_off(&node, 200);
            sleep(seconds(90)).await;
            assert_eq!(site.writer(), node);
            site.world.lock().weather.clear();
            site.until_moved_from(&node).await;
        });
    }
}

#[test]
fn a_switch_that_reads_off_while_its_node_runs_is_not_believed() {
    play(UNATTACHED, async |site| {
        let node = site.writer();
        site.world.lock().machine(&node).hardware.is_miswired = true;
        site.guard_with(switch()).await;
        sleep(seconds(20)).await;
        let reason = site.policy_reason().await;
        site.cut_off(&node, 60);
        sleep(seconds(70)).await;
        assert_eq!((site.writer(), reason), (node.clone(), Some(Reason::SwitchReadsOff)));
        site.world.lock().machine(&node).hardware.is_miswired = false;
    });
}

#[test]
fn nothing_is_switched_off_while_most_nodes_are_silent() {
    for head_start in [0, 2] {
        play(UNATTACHED, async |site| {
            let node = site.guard_with(switch()).await;
            site.world.lock().weather.insert(Fault::SwitchFails, 1.0);
            site.cut_off(&node, 120 + head_start);
            sleep(seconds(head_start)).await;
            site.cut_off(others(&node).next().unwrap(), 125);
            sleep(seconds(15)).await;
            site.world.lock().weather.clear();
            sleep(seconds(100)).await;
            assert_eq!(site.times(Milestone::SwitchedOff), 0);
        });
    }
}

#[test]
fn nothing_is_switched_off_because_the_controllers_were_away() {
    play(UNATTACHED, async |site| {
        let node = site.guard_with(switch()).await;
        let writer = site.writers_life();
        site.cut_off(&node, 63);
        site.lose_controllers(60);
        sleep(seconds(120)).await;
        assert!(!writer.is_cancelled());
    });
}

#[test]
fn a_new_leader_listens_for_a_lost_node_itself_before_it_switches_it_off() {
    play(UNATTACHED, async |site| {
        let node = site.guard_with(switch()).await;
        site.world.lock().weather.insert(Fault::SwitchFails, 1.0);
        site.cut_off(&node, 200);
        site.until(|view, _| view.node(&node).unwrap().is_lost()).await;
        site.lose_controllers(30);
        sleep(seconds(29)).await;
        site.world.lock().weather.clear();
        sleep(NODE_TIMEOUT).await;
        assert_eq!(site.times(Milestone::SwitchedOff), 0);
        site.until_moved_from(&node).await;
    });
}

#[test]
fn a_late_off_does_not_strike_a_node_that_has_come_back() {
    for (fault, leader_goes) in
        [(Fault::SwitchIsSlow, false), (Fault::SwitchActsLate, false), (Fault::SwitchActsLate, true)]
    {
        play(UNATTACHED, async |site| {
            site.guard_with(json!({"power": power(true)})).await;
            for _ in 0..3 {
                let node = site.writer();
                site.world.lock().weather.insert(fault, 1.0);
                site.world.lock().machine(&node).hardware.frozen_until = Instant::now() + seconds(11);
                site.until(|view, _| view.node(&node).unwrap().status.power_off.is_some()).await;
                sleep(seconds(1) / 2).await;
                if leader_goes {
                    site.crash_leader();
                }
                sleep(seconds(30)).await;
                site.world.lock().weather.clear();
                site.power_on(&node);
                site.settle().await;
            }
        });
    }
}

#[test]
fn a_persons_fence_stays_when_the_node_is_back() {
    play(Traits::PLAIN, async |site| {
        let node = site.guard_with(switch()).await;
        site.world.lock().power_off(&node);
        site.until_moved_from(&node).await;
        assert!(site.send(&Request::Fence(target(Kind::Node, &node))).await);
        site.power_on(&node);
        sleep(seconds(120)).await;
        assert_eq!(site.fencer(&node).await, Some(Fencer::Person));
    });
}

#[test]
fn a_node_whose_volume_could_not_move_is_neither_switched_off_nor_armed() {
    play(Traits { is_monolith: true, reach: Reach::Node, ..Traits::PLAIN }, async |site| {
        let node = site.guard_with(json!({"power": power(false), "watchdog": {}})).await;
        let writer = site.writers_life();
        site.cut_off(&node, 120);
        sleep(seconds(130)).await;
        assert!(!writer.is_cancelled());
    });
}

#[test]
fn a_node_that_stops_its_tasks_in_time_is_spared() {
    play(UNATTACHED, async |site| {
        let node = site.guard_with(watchdog()).await;
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        site.cut_off(&node, 90);
        site.until_moved_from(&node).await;
        assert_eq!(site.fencer(&node).await, Some(Fencer::Watchdog));
        site.until(|view, _| view.node(&node).unwrap().is_ready()).await;
        assert_eq!((site.times(Milestone::MachineSpared), site.times(Milestone::MachineReset)), (1, 0));
    });
}

#[test]
fn a_task_that_was_already_stopping_is_killed_in_time_to_spare_the_machine() {
    play(UNATTACHED, async |site| {
        let tasks =
            site.read(|view, _| view.jobs.iter().find(|job| job.name() == "db").unwrap().spec.tasks.clone()).await;
        let mut slow = json!(tasks.first());
        slow["stopTimeout"] = "2m".into();
        site.patch(Kind::Job, "db", json!({"tasks": [slow]})).await;
        site.settle().await;
        site.guard_with(watchdog()).await;
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        site.patch(Kind::Job, "db", json!({"count": 0})).await;
        sleep(seconds(1)).await;
        site.lose_controllers(60);
        sleep(seconds(50)).await;
        assert_eq!((site.times(Milestone::MachineSpared), site.times(Milestone::MachineReset)), (1, 0));
    });
}

#[test]
fn a_node_that_cannot_unmount_is_reset_before_its_volume_moves() {
    play(UNATTACHED, async |site| {
        let node = site.guard_with(watchdog()).await;
        site.world.lock().machine(&node).hardware.pace = 0.96;
        site.world.lock().weather.insert(Fault::EngineFails, 1.0);
        site.cut_off(&node, 90);
        sleep(seconds(35)).await;
        site.world.lock().weather.clear();
        assert_eq!(site.times(Milestone::MachineReset), 1);
        site.until_moved_from(&node).await;
    });
}

#[test]
fn an_agent_that_is_paused_again_and_again_cannot_outlast_the_margin() {
    play(UNATTACHED, async |site| {
        let node = site.guard_with(watchdog()).await;
        site.world.lock().machine(&node).hardware.pace = 0.96;
        site.world.lock().weather.insert(Fault::EngineFails, 1.0);
        site.cut_off(&node, 90);
        // It cannot stop its task, is paused on its way to the last feed, makes that when it wakes, is paused again, and dies.
        sleep(seconds(17)).await;
        for paused in [seconds(9) / 2, seconds(60)] {
            site.world.lock().machine(&node).hardware.frozen_until = Instant::now() + paused;
            sleep(seconds(9) / 2 + seconds(1) / 1000).await;
            site.world.lock().weather.clear();
        }
        site.restart_agent(&node);
        site.until_moved_from(&node).await;
    });
}

#[test]
fn a_watchdog_that_the_node_has_not_confirmed_is_not_relied_on() {
    play(UNATTACHED, async |site| {
        let node = site.writer();
        site.world.lock().machine(&node).hardware.has_watchdog = false;
        site.guard_with(watchdog()).await;
        assert_eq!(site.policy_reason().await, Some(Reason::WatchdogUnusable));
        site.cut_off(&node, 120);
        sleep(seconds(130)).await;
        assert_eq!(site.writer(), node);
    });
}

#[test]
fn a_deposed_leader_renews_no_lease() {
    play(UNATTACHED, async |site| {
        let node = site.guard_with(watchdog()).await;
        let deposed = {
            let mut world = site.world.lock();
            let leader = world.leader().unwrap();
            world.controllers.get_mut(&leader).unwrap().cut_off_until = Instant::now() + seconds(120);
            world.records.term = None;
            world.fixed_downtime = Some(seconds(1) / 10);
            world.records.memory.expire_leader().unwrap()
        };
        // Only the writer's node stays with the deposed leader.
        for _ in 0..20 {
            sleep(seconds(4)).await;
            for other in others(&node) {
                if site.world.lock().machine(other).silence() > seconds(3) {
                    site.restart_agent(other);
                }
            }
        }
        deposed.tell();
        site.until_moved_from(&node).await;
    });
}

#[test]
fn restarting_the_agent_or_the_controllers_resets_nothing() {
    play(UNATTACHED, async |site| {
        let node = site.guard_with(watchdog()).await;
        let writer = site.writers_life();
        let is_armed_again = async || {
            sleep(seconds(70)).await;
            assert!(site.read(|view, _| view.node(&node).unwrap().status.armed.is_some()).await);
            assert!(!writer.is_cancelled());
        };
        site.lose_controllers(5);
        is_armed_again().await;
        site.crash_leader();
        is_armed_again().await;
        site.restart_agent(&node);
        is_armed_again().await;
        site.world.lock().fixed_downtime = Some(seconds(60));
        site.world.lock().machine(&node).agent_told_to_leave.cancel();
        is_armed_again().await;
    });
}

#[test]
fn losing_every_controller_stops_the_tasks_unless_the_policy_is_disarmed() {
    for disarmed in [false, true] {
        play(UNATTACHED, async |site| {
            let node = site.guard_with(watchdog()).await;
            let writer = site.writers_life();
            site.patch(Kind::FencePolicy, "all", json!({"disarmed": disarmed})).await;
            sleep(seconds(2)).await;
            site.lose_controllers(120);
            sleep(seconds(110)).await;
            assert_eq!(writer.is_cancelled(), !disarmed);
            site.settle().await;
            assert_eq!((site.writer(), site.times(Milestone::MachineReset)), (node, 0));
        });
    }
}

#[test]
fn start_offline_starts_a_task_without_a_leader_only_if_its_volume_is_local() {
    let local = Traits { is_monolith: true, reach: Reach::Node, ..Traits::PLAIN };
    for (traits, start_offline, starts) in [(local, true, true), (local, false, false), (UNATTACHED, true, false)] {
        play(traits, async |site| {
            site.patch(Kind::Job, "db", json!({"startOffline": start_offline})).await;
            sleep(seconds(5)).await;
            let node = site.writer();
            site.lose_controllers(120);
            site.world.lock().power_off(&node);
            site.power_on(&node);
            sleep(seconds(60)).await;
            assert_eq!(site.world.lock().users_of(&DISK).len(), usize::from(starts));
        });
    }
}
