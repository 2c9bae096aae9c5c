//! Two tasks that want one volume.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::keeping::second_node;
use crate::api::{AccessMode, Reason};
use crate::check::outcome::{Outcome, Result, Stop, fail};
use crate::check::rig::{FILE, Rig};
use crate::check::task::Task;

/// NFS clients remember for up to a minute that a file is absent.
const CACHE_LIFE: Duration = Duration::from_secs(65);

pub async fn exclusion(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |_| ()).await?;
    let holder = rig.mount("holder", &volume).await?;
    let rival = rig.scope.create(rig.user("rival", &rig.survey.first.node, &volume)).await?;
    let turned_away = rig.until("a second task to wait", |records| records.wait(|why| why == Reason::VolumeInUse));
    tokio::select! {
        biased;
        Ok(_) = rig.running(&rival) => return fail("two tasks have a SingleNodeWriter volume at once"),
        waiting = turned_away => waiting?,
    };
    let piece = holder.write(FILE).await?;
    rig.stop(holder).await?;
    rig.running(&rival).await?.expect(FILE, &piece, "the second task lacks the first one's data").await?;
    Ok("a second task waits for the first, and then finds its data".into())
}

pub async fn on_one_node(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |spec| spec.access_mode = AccessMode::SingleNodeMultiWriter).await?;
    let one = rig.mount("one", &volume).await.map_err(Stop::unless_refused)?;
    let other = rig.mount("other", &volume).await?;
    let piece = one.write(FILE).await?;
    other.expect(FILE, &piece, "a task does not see what another on its node has written").await?;
    rig.stop(one).await?;
    other.expect(FILE, &piece, "a task lost its mount when another on its node stopped").await?;
    Ok("two tasks on one node see the same files, and either may stop".into())
}

pub async fn by_two_nodes(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |spec| spec.access_mode = AccessMode::MultiNodeMultiWriter).await?;
    let one = rig.mount("one", &volume).await.map_err(Stop::unless_refused)?;
    let second = second_node(rig, &volume).await?;
    let other = rig.start(rig.user("other", second, &volume)).await?;
    pass(&one, &other, "data/there").await?;
    pass(&other, &one, "data/back").await?;
    Ok(format!("tasks on {} and {second} see each other's writes", rig.survey.first.node))
}

async fn pass(writer: &Task<'_>, reader: &Task<'_>, path: &str) -> Result<()> {
    let piece = writer.write(path).await?;
    let deadline = Instant::now() + CACHE_LIFE.min(reader.scope.step_timeout.0);
    while !reader.has(path).await? && Instant::now() < deadline {
        sleep(Duration::from_millis(500)).await;
    }
    reader.expect(path, &piece, "a task does not see what one on another node has written").await
}
