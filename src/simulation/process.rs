//! One run of a controller or an agent. A crash ends its tokio tasks and loses its memory, and can come between any two
//! effects.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::world::{Check, Shared};
use crate::api::Name;

/// A paused clock moves only when every task sleeps, so a loop that never sleeps would hang the run without this limit.
const MOST_POLLS_PER_INSTANT: u32 = 20_000;

#[derive(Clone, Default)]
pub struct Life {
    pub ended: CancellationToken,
    /// How many more steps the process takes before it crashes; 0 is no limit.
    fuse: Arc<AtomicU32>,
}

impl Life {
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.fuse, &other.fuse)
    }

    pub fn crash_after(&self, steps: u32) {
        self.fuse.store(steps, Relaxed);
    }
}

#[derive(Clone)]
pub struct Process {
    pub world: Shared,
    pub name: Name,
    pub life: Life,
}

impl Process {
    /// A new process, which ends at the latest when `host` is cancelled.
    pub fn new(world: &Shared, name: &Name, host: &CancellationToken) -> Self {
        Self { world: world.clone(), name: name.clone(), life: Life { ended: host.child_token(), ..Life::default() } }
    }

    /// A point at which the process may crash, called before and after each effect. It never returns after a crash,
    /// because tokio drops the process's tasks one by one and the remaining ones must have no further effect.
    pub async fn step(&self) {
        if self.life.fuse.try_update(Relaxed, Relaxed, |steps| steps.checked_sub(1)) == Ok(1) {
            self.life.ended.cancel();
        }
        if self.life.ended.is_cancelled() {
            pending().await
        }
    }

    /// A step that takes a moment.
    pub async fn wait(&self) {
        let moment = self.world.lock().millis(0..=3);
        if !moment.is_zero() {
            sleep(moment).await;
        }
        self.step().await;
    }

    /// Runs a role until it crashes. It has no other reason to end.
    pub async fn run(&self, role: impl Future<Output = String>) {
        self.world.lock().note(&self.name, "starts");
        let mut role = pin!(role);
        let mut instant = Instant::now();
        let mut polls = 0;
        let watched = poll_fn(|context| {
            polls = if std::mem::replace(&mut instant, Instant::now()) == instant { polls + 1 } else { 0 };
            if polls > MOST_POLLS_PER_INSTANT { "it spins".to_owned().into() } else { role.as_mut().poll(context) }
        });
        match self.life.ended.run_until_cancelled(watched).await {
            Some(why) => self.world.lock().violate(Check::RolesKeepRunning, format_args!("{}: {why}", self.name)),
            None => self.world.lock().note(&self.name, "has crashed"),
        }
    }
}
