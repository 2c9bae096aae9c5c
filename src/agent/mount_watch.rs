//! Checks every mount of the node at intervals, off the agent's loop.

use std::time::Duration;

use futures::StreamExt;
use tokio::time::sleep;

use super::context::Context;
use super::decide::{MountCheck, Target};
use super::inputs::Input;

const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Keeps the checks' share of the processor the same as the mounts grow in number.
const PAUSE_PER_MOUNT: Duration = Duration::from_millis(300);
const CHECKS_AT_ONCE: usize = 8;

pub(super) async fn run(context: Context) {
    while let Some(targets) = context.inbox.ask(Input::MountsToCheck).await {
        let mounts = u32::try_from(targets.len()).unwrap_or(u32::MAX);
        let checks = futures::stream::iter(targets).map(|target| check(&context, target));
        // Mounts that answer go to the loop together, so that they cost one turn of it.
        let mut findings = checks.buffer_unordered(CHECKS_AT_ONCE);
        let mut healthy = Vec::new();
        while let Some((target, found)) = findings.next().await {
            match found {
                MountCheck::Dead(_) | MountCheck::Gone | MountCheck::Hung => {
                    context.inbox.tell(Input::MountsChecked(vec![(target, found)])).await
                }
                _ => healthy.push((target, found)),
            }
        }
        if !healthy.is_empty() {
            context.inbox.tell(Input::MountsChecked(healthy)).await;
        }
        sleep((PAUSE_PER_MOUNT * mounts).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn check(context: &Context, target: Target) -> (Target, MountCheck) {
    let found = context.examiner.examine(&context.parts.host, &context.config.layout, &target).await;
    (target, found)
}
