//! The cases that other users of the node may notice.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{sleep, timeout};

use crate::api::{Allocation, AllocationSpec, Kind, Reason};
use crate::check::outcome::{Outcome, Result, Stop, fail, skip};
use crate::check::rig::{DATA, FILE, Rig, mount};
use crate::check::task::Task;
use crate::client::{Mirror, Query};

/// A node with more free slots than this is not filled.
const MOST_SLOTS: u64 = 32;
/// Writes through one open file, as a database does, and exits at the first error.
const WRITER: &str = "exec 3>>data/log; while :; do echo line >&3; sync data/log; sleep 0.1; done";
/// Succeeds once the writer has added some lines.
const AWAIT_LINES: &str = r#"
    goal=$(($(wc -l <data/log) + 10))
    while lines=$(wc -l <data/log); do [ "$lines" -lt $goal ] || exit 0; sleep 0.1; done
    exit 1"#;

pub async fn limit(rig: &Rig<'_>) -> Outcome {
    let place = &rig.survey.first;
    let free = match place.free_slots() {
        None => return skip("the driver sets no limit"),
        Some(_) if !rig.survey.settings.is_disruptive => return skip("it fills a node, which takes --disruptive"),
        Some(free) if free > MOST_SLOTS => return skip(format!("filling a node would take {free} disks")),
        Some(free) => free,
    };
    let names: Vec<_> = (0..free).map(|number| format!("v{number}")).collect();
    let volumes = try_join_all(names.iter().map(|name| rig.volume(name, |_| ()))).await?;
    let mounts = volumes.iter().zip(&names).map(|(volume, name)| mount(volume, name)).collect();
    let holder = rig.start(rig.job("holder", &place.node, mounts, |_| ())).await?;
    for name in &names {
        holder.write(&format!("{name}/file")).await?;
    }
    let extra = rig.volume("extra", |_| ()).await?;
    let extra = rig.scope.create(rig.user("extra", &place.node, &extra)).await?;
    rig.until("one more to wait", |records| records.wait(|reason| reason == Reason::Unplaceable)).await?;
    rig.stop(holder).await?;
    rig.running(&extra).await?.write(FILE).await?;
    Ok(format!("{} takes its {} volumes, and one more waits for a slot", place.node, place.storage.max_volumes))
}

pub async fn plugin_restart(rig: &Rig<'_>) -> Outcome {
    if !rig.survey.settings.is_disruptive {
        return skip("it restarts the plugin, which takes --disruptive");
    }
    let volume = rig.volume("data", |_| ()).await?;
    let job = rig.job("writer", &rig.survey.first.node, vec![mount(&volume, DATA)], |task| {
        task.command = ["sh", "-ec", WRITER].map(String::from).into();
    });
    let writer = rig.start(job.clone()).await?;
    let piece = writer.write(FILE).await?;
    replace_instance(rig).await?;

    if rig.survey.plugin.spec.restart_consumers {
        let has_restarted =
            |it: &&Allocation| it.is_ready() && (it.uid() != writer.allocation.uid() || restarts(it) > 0);
        rig.until("the writer's restart", |records| records.all::<AllocationSpec>().find(has_restarted).map(drop))
            .await?;
        rig.running(&job).await?.expect(FILE, &piece, "data was lost in the plugin's restart").await?;
        return Ok(
            "restartConsumers is set, and the writer came back with its data; unset it to see whether it is needed"
                .into(),
        );
    }
    if let Err(errors) = goes_on(rig, &writer).await {
        return fail(format!("mounts die with the plugin, so set restartConsumers: true on the Plugin ({errors})"));
    }
    writer.expect(FILE, &piece, "data was lost in the plugin's restart").await?;
    Ok("a writer went on through the plugin's restart, so restartConsumers is not needed".into())
}

fn restarts(allocation: &Allocation) -> u32 {
    allocation.status.tasks.iter().map(|task| task.restarts).sum()
}

/// Whether the writer's first run still writes.
async fn goes_on(rig: &Rig<'_>, writer: &Task<'_>) -> std::result::Result<(), String> {
    /// How long an agent may take to report that a task has ended.
    const REPORT_TIME: Duration = Duration::from_secs(1);
    let words = |(Stop::Skipped(why) | Stop::Refused(why) | Stop::Failed(why) | Stop::Outage(why))| why;
    writer.attempt(AWAIT_LINES, "").await.map_err(words)??;
    sleep(REPORT_TIME).await;
    let now: Allocation = rig.scope.client.get(&writer.allocation.key()).await.map_err(|error| error.to_string())?;
    if now.is_ready() && restarts(&now) == 0 { Ok(()) } else { Err("the writer had to be restarted".into()) }
}

/// Deletes the node instance on the first node, and waits until its successor is healthy.
async fn replace_instance(rig: &Rig<'_>) -> Result<()> {
    let node = &rig.survey.first.node;
    let on_node = [Query::all(Kind::Allocation).field("spec.node", node)];
    let mut mirror = Mirror::open(&rig.scope.client, &on_node).await?;
    let serving = |mirror: &Mirror| {
        let is_instance = |it: &&Allocation| {
            it.spec.plugin().is_some_and(|role| role.name == *rig.survey.plugin.name() && role.r#type.serves_node())
        };
        mirror.all::<AllocationSpec>().filter(is_instance).find(|it| it.is_wanted() && it.is_healthy_plugin()).cloned()
    };
    let Some(old) = serving(&mirror) else { return fail(format!("the plugin is not healthy on {node}")) };
    rig.scope.delete(&old.reference()).await?;
    let successor = async {
        while serving(&mirror).is_none_or(|new| new.uid() == old.uid()) {
            mirror.changed().await?;
        }
        Ok(())
    };
    let limit = rig.scope.step_timeout;
    let plugin = rig.survey.plugin.reference();
    let late = |_| fail(format!("the plugin is not back on {node} after {limit}; run `berth why {plugin}`"));
    timeout(limit.0, successor).await.unwrap_or_else(late)
}
