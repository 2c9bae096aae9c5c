//! Links made of channels. Like TCP, one may stall or break, and never reorders or skips.

use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::faults::Fault;
use super::process::Process;
use super::world::World;
use crate::api::{Down, Hello, Name, Uid};
use crate::credentials::DialError;
use crate::link::{Arrival, Dialer, Link, Tunnel};

/// A call's grace covers its time on the link and its lateness in the plugin together. This is the link's share.
pub const LONGEST_CALL_DELAY: Duration = Duration::from_secs(2);

#[async_trait]
impl Dialer for Process {
    async fn dial(&self, hello: Hello) -> Result<Link, DialError> {
        self.thaw().await;
        self.wait().await;
        let unreachable = || DialError::Unreachable("no leader answers".into());
        let mut world = self.world.lock();
        if world.machine(&self.name).cut_off_until > Instant::now() {
            return Err(unreachable());
        }
        let leaders = world
            .controllers
            .iter()
            .filter(|(_, it)| !it.life.ended.is_cancelled() && it.frozen_until <= Instant::now());
        let leaders = leaders.filter_map(|(name, controller)| Some((name.clone(), controller.arrivals.clone()?)));
        let leaders: Vec<_> = leaders.filter(|(_, arrivals)| !arrivals.is_closed()).collect();
        let (leader, arrivals) = world.pick(leaders).ok_or_else(unreachable)?;

        let hello = world.transmit_hello(&self.name, hello).ok_or_else(unreachable)?;
        let ((up, agent_says), (to_leader, leader_hears)) = (mpsc::channel(16), mpsc::channel(16));
        let ((leader_down, leader_says), (to_agent, down)) = (mpsc::channel(256), mpsc::channel(256));
        arrivals
            .try_send(Arrival {
                hello: hello.into(),
                invited: true,
                up: leader_hears,
                down: leader_down,
                pulse: Default::default(),
            })
            .map_err(|_| unreachable())?;
        world.note(&self.name, format_args!("dials {leader}"));
        world.hear(&self.name, &leader);
        let wire = Wire { agent: self.clone(), leader };
        tokio::spawn(async move {
            let heard = |world: &mut World| {
                if world.hear(&wire.agent.name, &wire.leader) {
                    world.machine(&wire.agent.name).hardware.attended = Some(Instant::now());
                }
            };
            let down = |world: &mut World, node: &str, message: Box<Down>| world.transmit_down(node, *message);
            let up = |world: &mut World, node: &str, message| world.transmit_up(node, message).map(Box::new);
            tokio::select! {
                biased;
                _ = wire.carry(leader_says, to_agent, down, |message| matches!(**message, Down::Call { .. }), |_| ()) => {}
                _ = wire.carry(agent_says, to_leader, up, |_| false, heard) => {}
            }
            wire.agent.world.lock().note(&wire.agent.name, format_args!("loses {}", wire.leader));
        });
        Ok(Link { up, down })
    }

    async fn tunnel(&self, _: Uid) -> Result<Tunnel, DialError> {
        Err(DialError::Unreachable("simulated tasks have no streams".into()))
    }
}

struct Wire {
    agent: Process,
    leader: Name,
}

impl Wire {
    /// Carries the messages of one direction until the link breaks.
    async fn carry<T, Delivered>(
        &self,
        mut from: mpsc::Receiver<T>,
        to: mpsc::Sender<Delivered>,
        transmit: fn(&mut World, &str, T) -> Option<Delivered>,
        is_call: fn(&T) -> bool,
        on_delivery: impl Fn(&mut World),
    ) -> Option<()> {
        let Process { world, name, .. } = &self.agent;
        let mut backed_up_since = None;
        loop {
            let message = from.recv().await?;
            let waiting_since = *backed_up_since.get_or_insert_with(Instant::now);
            let (delay, cut_off_until) = {
                let mut world = world.lock();
                if world.strikes(Fault::LinkBreaks, name) {
                    return None;
                }
                let longest = if world.strikes(Fault::LinkStalls, name) { 1500 } else { 1 };
                let paused_until =
                    world.controllers[&self.leader].frozen_until.max(world.machine(name).hardware.frozen_until);
                (world.millis(0..=longest), world.machine(name).cut_off_until.max(paused_until))
            };
            if cut_off_until > Instant::now() {
                // The far end learns nothing during a partition, even if the near end hangs up.
                sleep_until(cut_off_until).await;
            }
            if !delay.is_zero() {
                sleep(delay).await;
            }
            if is_call(&message) && waiting_since.elapsed() > LONGEST_CALL_DELAY {
                return None;
            }
            let message = transmit(&mut world.lock(), name, message)?;
            to.send(message).await.ok()?;
            on_delivery(&mut world.lock());
            backed_up_since.take_if(|_| from.is_empty());
        }
    }
}

impl World {
    /// Notes that `controller` has heard the node. That ends the node's silence only if the controller holds the
    /// current term, which it returns.
    fn hear(&mut self, node: &Name, controller: &Name) -> bool {
        let leads = self.records.term == Some(self.controllers[controller].term);
        if leads {
            self.machine(node).end_silence();
        }
        leads
    }
}
