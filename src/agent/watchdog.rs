//! Keeps the node's promise to stop writing when its lease runs out.
//!
//! **Guarantee.** While a leader may rely on the promise, guarded tasks run only under an armed device, and that is fed
//! only while the lease is fresh. The device is disarmed only after a release, or once those tasks have stopped and
//! their volumes are unmounted.
//!
//! The steps are: note the lease in the journal, arm the device, note the promise, and only then tell the leader.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{error, info, warn};

use super::context::Context;
use super::decide::{Lease, NodeState};
use super::host::Fencing;
use crate::api::{Renewal, Up, WatchdogCheck, WatchdogOrder, whole_millis};

/// How often a device that is not in use is looked at, and one that has failed is tried again.
const CHECK_EVERY: Duration = Duration::from_secs(10);
const ASK_FOR_RELEASE_EVERY: Duration = Duration::from_millis(250);
const SHORTEST_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
enum Device {
    Disarmed,
    /// An earlier agent of this boot may have left it armed.
    Inherited,
    Armed,
    /// It could not be disarmed, so it is fed for as long as nothing needs a reset.
    Stuck,
}

/// How far the present lease has come.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// No leader has been told of it, so it can simply be dropped.
    Private,
    Promised,
    /// The agent has asked for release, and never takes that back.
    Releasing,
    Released,
}

#[derive(Clone, Copy, PartialEq)]
struct Feed {
    until: Duration,
    every: Duration,
}

/// All times are on the host's `lease_clock`.
pub(super) struct Watchdog {
    context: Context,
    /// Absent until a leader has said.
    order: Option<WatchdogOrder>,
    device: Device,
    stage: Stage,
    round: u64,
    /// The journal holds the lease and the promise as they are now.
    is_journalled: bool,
    is_leaving: bool,
    check: Option<WatchdogCheck>,
    check_at: Duration,
    renew_at: Duration,
    feed: watch::Sender<Option<Feed>>,
}

impl Watchdog {
    pub fn new(context: Context, node: &NodeState) -> Self {
        let lease = node.lease();
        Self {
            context,
            order: None,
            device: if lease.is_some() && node.is_of_this_boot() { Device::Inherited } else { Device::Disarmed },
            stage: if lease.and_then(Lease::promise).is_some() { Stage::Promised } else { Stage::Private },
            round: 0,
            is_journalled: true,
            is_leaving: false,
            check: None,
            check_at: Duration::ZERO,
            renew_at: Duration::ZERO,
            feed: watch::Sender::default(),
        }
    }

    /// Feeds the device. It is a task of its own, so that a slow disk under the agent's loop resets nothing.
    pub fn feeder(&self) -> impl Future<Output = ()> + use<> {
        feed(self.context.parts.fencing.clone(), self.feed.subscribe())
    }

    pub fn check(&self) -> Option<Box<WatchdogCheck>> {
        self.check.clone().map(Box::new)
    }

    pub fn obey(&mut self, order: WatchdogOrder) {
        if self.order.as_ref() != Some(&order) {
            self.check_at = Duration::ZERO;
        }
        self.order = Some(order);
    }

    /// A leader that does not know of promises relies on none.
    pub fn note_link(&mut self, knows_of_promises: bool) {
        self.renew_at = Duration::ZERO;
        if !knows_of_promises && self.stage != Stage::Private {
            self.stage = Stage::Released;
        }
    }

    pub fn note_journal(&mut self, is_written: bool) {
        self.is_journalled |= is_written;
    }

    /// Asks for release, because the agent is about to end. Returns how long that or a halt can take.
    pub fn leave(&mut self, node: &NodeState) -> Duration {
        self.is_leaving = true;
        node.lease().map_or(Duration::ZERO, |lease| lease.settings.lease.0 + lease.wanted_timeout().0)
    }

    pub fn would_reset(&self) -> bool {
        matches!(self.device, Device::Inherited | Device::Armed)
    }

    pub fn take_renewal(&mut self, node: &NodeState) -> Option<Up> {
        let lease = node.lease().filter(|_| self.is_journalled && self.stage != Stage::Released)?;
        let promise = lease.promise()?;
        let now = self.now();
        if now < self.renew_at {
            return None;
        }
        let is_releasing = self.stage == Stage::Releasing;
        self.stage = if is_releasing { Stage::Releasing } else { Stage::Promised };
        self.renew_at = now + if is_releasing { ASK_FOR_RELEASE_EVERY } else { lease.beat() };
        let promise = Some(promise).filter(|_| !is_releasing);
        Some(Up::Renew(Renewal { asked_millis: whole_millis(now), round: self.round, promise }))
    }

    pub fn take_grant(&mut self, node: &mut NodeState, granted: Renewal) {
        let Some(lease) = node.lease().filter(|_| granted.round == self.round) else { return };
        match (granted.promise, self.stage) {
            (None, Stage::Releasing) => self.stage = Stage::Released,
            (Some(promise), Stage::Promised | Stage::Releasing) => {
                let ends_millis = granted.asked_millis.saturating_add(whole_millis(promise.lease.0));
                node.set_lease(Some(Lease { ends_millis: ends_millis.max(lease.ends_millis), ..lease.clone() }));
            }
            _ => {}
        }
    }

    /// Does all that is due. It comes before each plan, so that the plan starts nothing that must not run.
    pub async fn tend(&mut self, node: &mut NodeState, is_linked: bool) {
        match node.lease().cloned() {
            Some(lease) => self.keep(node, lease).await,
            None => self.consider_lease(node, is_linked).await,
        }
        let lease = node.lease();
        let until = match self.device {
            Device::Disarmed | Device::Inherited => None,
            Device::Stuck if lease.is_none() || node.needs_no_reset() => Some(Duration::MAX),

            Device::Armed | Device::Stuck => lease.map(Lease::ends),
        };
        let every = lease.and_then(|lease| lease.timeout).map_or(Duration::from_millis(250), |timeout| timeout.0 / 8);
        let feed = until.map(|until| Feed { until, every });
        self.feed.send_if_modified(|old| std::mem::replace(old, feed) != feed);
        *self.context.longest_heartbeat.lock() = lease.map(Lease::beat);
        self.context.grace_after_lapse.send_replace(lease.filter(|_| node.is_halted()).map(Lease::beat));
        if lease.is_none() {
            node.end_halt();
        }
    }

    /// When [`Self::tend`] or [`Self::take_renewal`] next has something to do.
    pub fn next_due(&self, node: &NodeState, is_linked: bool) -> Option<Instant> {
        let due = match node.lease() {
            Some(lease) if lease.timeout.is_none() => Duration::ZERO,
            Some(lease) => {
                let halt = Some(lease.halts_at()).filter(|_| !node.is_halted());
                halt.into_iter().chain(is_linked.then_some(self.renew_at)).min()?
            }
            None => self.order.as_ref()?.settings.as_ref().map(|_| self.check_at)?,
        };
        Some(Instant::now() + due.saturating_sub(self.now()).max(SHORTEST_WAIT))
    }

    fn now(&self) -> Duration {
        self.context.parts.fencing.lease_clock()
    }

    async fn consider_lease(&mut self, node: &mut NodeState, is_linked: bool) {
        let Some(WatchdogOrder { settings: Some(settings), wanted }) = self.order.clone() else {
            return self.check = None;
        };
        if self.now() < self.check_at {
            return;
        }
        self.check_at = self.now() + CHECK_EVERY;
        let checked = match self.device {
            Device::Stuck => return,
            _ => self.context.parts.fencing.check_watchdog(&settings.device).await,
        };
        match checked {
            Err(error) => self.report(&settings.device, error.to_string()),
            Ok(()) if wanted && is_linked && !self.is_leaving && !node.is_winding_down() => {
                // No leader relies on the node yet, so the first lease needs nobody's grant.
                let ends_millis = whole_millis(self.now() + settings.lease.0);
                node.set_lease(Some(Lease { settings, timeout: None, ends_millis }));
                (self.stage, self.is_journalled, self.renew_at) = (Stage::Private, false, Duration::ZERO);
                self.round += 1;
            }
            Ok(()) if wanted => self.check_at = self.now() + ASK_FOR_RELEASE_EVERY,
            Ok(()) => self.report(&settings.device, String::new()),
        }
    }

    async fn keep(&mut self, node: &mut NodeState, lease: Lease) {
        let is_unwanted = |order: &WatchdogOrder| !order.wanted || order.settings.as_ref() != Some(&lease.settings);
        if self.is_leaving || self.order.as_ref().is_some_and(is_unwanted) {
            self.give_back();
        }
        // Opening the device may feed it, so that too needs a fresh lease.
        let is_wanted = matches!(self.stage, Stage::Private | Stage::Promised) && !node.is_winding_down();
        let may_arm = self.device == Device::Inherited || self.device == Device::Disarmed && is_wanted;
        if may_arm && self.is_journalled && self.now() < lease.halts_at() {
            self.arm(node, &lease).await;
        }
        let is_fresh = self.now() < lease.halts_at();
        match self.stage {
            Stage::Private if is_fresh => {}
            Stage::Private | Stage::Released => {
                self.disarm(&lease).await;
                node.set_lease(None);
                self.stage = Stage::Private;
            }
            Stage::Promised | Stage::Releasing
                if is_fresh && matches!(self.device, Device::Armed | Device::Stuck) && !node.has_wound_down() =>
            {
                node.end_halt()
            }
            Stage::Promised | Stage::Releasing => {
                if node.halt() && !is_fresh {
                    warn!(node = %self.context.config.name, "the watchdog's lease has lapsed, so tasks that use volumes are stopped until a leader renews it");
                }
                if node.needs_no_reset() {
                    self.disarm(&lease).await;
                }
            }
        }
    }

    fn give_back(&mut self) {
        match self.stage {
            Stage::Private => self.stage = Stage::Released,
            Stage::Promised => (self.stage, self.renew_at) = (Stage::Releasing, Duration::ZERO),
            Stage::Releasing | Stage::Released => {}
        }
    }

    async fn arm(&mut self, node: &mut NodeState, lease: &Lease) {
        let device = &lease.settings.device;
        match self.context.parts.fencing.arm_watchdog(device, lease.wanted_timeout()).await {
            Ok(timeout) if lease.timeout.is_none_or(|promised| timeout <= promised) => {
                info!(node = %self.context.config.name, "the watchdog is armed, with a timeout of {timeout}");
                self.device = Device::Armed;
                self.report(device, String::new());
                if lease.timeout.is_none() {
                    node.set_lease(Some(Lease { timeout: Some(timeout), ..lease.clone() }));
                    self.is_journalled = false;
                }
            }
            failed => {
                let why = failed
                    .map_or_else(|error| error.to_string(), |timeout| format!("its timeout has grown to {timeout}"));
                self.report(device, why);
                // The attempt may have armed it all the same.
                self.device = Device::Inherited;
                self.check_at = self.now() + CHECK_EVERY;
                self.give_back();
                node.set_lease(Some(Lease { ends_millis: 0, ..lease.clone() }));
            }
        }
    }

    async fn disarm(&mut self, lease: &Lease) {
        if !self.would_reset() {
            return;
        }
        let device = &lease.settings.device;
        let was_armed = std::mem::replace(&mut self.device, Device::Disarmed) == Device::Armed;
        match self.context.parts.fencing.disarm_watchdog(device).await {
            Ok(()) => info!(node = %self.context.config.name, "the watchdog is disarmed"),
            Err(error) if was_armed => {
                self.device = Device::Stuck;
                self.report(
                    device,
                    format!("it cannot be disarmed, so stopping this agent resets the machine: {error}"),
                );
            }
            Err(error) => {
                warn!(node = %self.context.config.name, "cannot make sure that {device} is disarmed: {error}")
            }
        }
    }

    fn report(&mut self, device: &str, error: String) {
        let check = WatchdogCheck { device: device.into(), error };
        if !check.error.is_empty() && self.check.as_ref() != Some(&check) {
            error!(node = %self.context.config.name, "cannot use the watchdog {device}: {}", check.error);
        }
        self.check = Some(check);
    }
}

async fn feed(fencing: Arc<dyn Fencing>, mut orders: watch::Receiver<Option<Feed>>) {
    loop {
        let order = *orders.borrow_and_update();
        match order.filter(|feed| fencing.lease_clock() < feed.until) {
            Some(Feed { every, .. }) => {
                if let Err(error) = fencing.feed_watchdog().await {
                    error!("cannot feed the watchdog, so it may reset the machine: {error}");
                }
                sleep(every).await;
            }
            None if orders.changed().await.is_err() => return,
            None => {}
        }
    }
}
