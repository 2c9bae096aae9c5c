//! Changes to a disk that holds data: its size, and its mutable parameters.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::api::{Capability, ConditionType, Plugin, Size, Usage, Volume};
use crate::check::outcome::{Outcome, Result, fail, skip};
use crate::check::rig::{DATA, FILE, Rig};
use crate::check::task::{Piece, Task};
use crate::words::pairs;

/// How long a new size may take to show, once the driver has said that it is there.
const SHOWS_WITHIN: Duration = Duration::from_secs(15);
/// A larger volume is judged by its size alone, as filling it would take long.
const MOST_FILLED: u64 = 256 << 20;

fn can_grow(plugin: &Plugin) -> bool {
    plugin.can(Capability::ControllerGrow) || plugin.can(Capability::NodeGrow)
}

pub async fn online(rig: &Rig<'_>) -> Outcome {
    let plugin = &rig.survey.plugin;
    if !can_grow(plugin) {
        return skip("the driver cannot grow volumes");
    }
    if plugin.can(Capability::GrowOffline) && !plugin.can(Capability::GrowOnline) {
        return skip("the driver grows a volume only while it is detached");
    }
    let (task, before) = Before::measure(rig).await?;
    let volume = before.double(rig).await?;
    before.compare(rig, &volume, &task).await
}

pub async fn offline(rig: &Rig<'_>) -> Outcome {
    if !can_grow(&rig.survey.plugin) {
        return skip("the driver cannot grow volumes");
    }
    let (task, before) = Before::measure(rig).await?;
    rig.stop(task).await?;
    let volume = before.double(rig).await?;
    let has_grown = |it: &&Volume| it.status.capacity.max(it.status.growing_to) >= volume.spec.capacity;
    rig.until("the disk to grow", |records| records.since(&volume).filter(has_grown).map(drop)).await?;
    before.compare(rig, &volume, &rig.mount("reader", &volume).await?).await
}

/// What shows how large a volume is.
enum Gauge {
    /// The task's own view of the file system.
    FileSystem(Size),
    /// The task sees the storage that the volume shares, but the driver measures the volume itself.
    Driver(Usage),
    Nothing,
}

/// A volume before it is grown.
struct Before {
    volume: Volume,
    capacity: Size,
    piece: Piece,
    gauge: Gauge,
}

impl Before {
    async fn measure<'a>(rig: &Rig<'a>) -> Result<(Task<'a>, Self)> {
        let volume = rig.volume("data", |_| ()).await?;
        let task = rig.mount("writer", &volume).await?;
        let piece = task.write(FILE).await?;
        let capacity = rig.with_disk(&volume).await?.status.capacity.unwrap_or(rig.survey.settings.capacity);
        let size = task.size_of(DATA).await?;
        let is_own = |usage: &Usage| usage.total_bytes > 0 && usage.is_of_disk_sized(capacity);
        let gauge = if is_own(&Usage { total_bytes: size.bytes(), ..Usage::default() }) {
            Gauge::FileSystem(size)
        } else if rig.survey.plugin.can(Capability::Usage) {
            let usage = rig.until("the driver to measure the volume", |records| records.since(&volume)?.status.usage);
            Some(usage.await?).filter(is_own).map_or(Gauge::Nothing, Gauge::Driver)
        } else {
            Gauge::Nothing
        };
        Ok((task, Self { volume, capacity, piece, gauge }))
    }

    async fn double(&self, rig: &Rig<'_>) -> Result<Volume> {
        rig.edit(&self.volume, json!({"capacity": Size::from_bytes(self.capacity.bytes().saturating_mul(2))})).await
    }

    async fn compare(&self, rig: &Rig<'_>, volume: &Volume, task: &Task<'_>) -> Outcome {
        let is_done = |it: &&Volume| it.status.conditions.get(ConditionType::Resized).is_none();
        rig.until("the volume to grow", |records| records.since(volume).filter(is_done).map(drop)).await?;
        task.expect(FILE, &self.piece, "data was lost in the growth").await?;
        let old = match self.gauge {
            Gauge::FileSystem(size) => size,
            Gauge::Driver(usage) => Size::from_bytes(usage.total_bytes),
            Gauge::Nothing => {
                return skip("data is kept, but a volume has no size of its own that could be seen to grow");
            }
        };
        let deadline = Instant::now() + SHOWS_WITHIN.min(rig.scope.step_timeout.0);
        let new = loop {
            let new = self.size_now(rig, task).await?;
            if new.bytes() > old.bytes() + old.bytes() / 2 {
                break new;
            }
            if Instant::now() >= deadline {
                return fail(format!(
                    "the driver says that it has doubled the volume, which still has {}",
                    new.rounded()
                ));
            }
            sleep(Duration::from_millis(250)).await;
        };
        let grown = format!("grown from {} to {}", old.rounded(), new.rounded());
        if let Gauge::Driver(_) = self.gauge {
            return Ok(format!("{grown} by the driver's own measure, with its data"));
        }
        if old.bytes() > MOST_FILLED {
            return Ok(format!("{grown}, with its data"));
        }
        let fill = r#"head -c "$1" /dev/zero >data/filler; sync data/filler"#;
        task.run("write more than the volume held before its growth", fill, &old.bytes().to_string()).await?;
        Ok(format!("{grown}, with its data, and filled past its old size"))
    }

    async fn size_now(&self, rig: &Rig<'_>, task: &Task<'_>) -> Result<Size> {
        if let Gauge::FileSystem(_) = self.gauge {
            return task.size_of(DATA).await;
        }
        let usage = rig.until("the volume's usage", |records| records.since(&self.volume)?.status.usage).await?;
        Ok(Size::from_bytes(usage.total_bytes))
    }
}

pub async fn modification(rig: &Rig<'_>) -> Outcome {
    let wanted = &rig.survey.settings.mutable_parameters;
    if wanted.is_empty() {
        return skip("each driver has its own; name one with --mutable-parameter");
    }
    let volume = rig.volume("data", |_| ()).await?;
    let task = rig.mount("writer", &volume).await?;
    let piece = task.write(FILE).await?;
    let volume = rig.edit(&volume, json!({"mutableParameters": wanted})).await?;
    let is_done = |it: &&Volume| *it.status.mutable_parameters == *wanted;
    rig.until("the modification", |records| records.since(&volume).filter(is_done).map(drop)).await?;
    task.expect(FILE, &piece, "data was lost in the modification").await?;
    Ok(format!("the driver has taken {} for a mounted volume, and its data is kept", pairs(wanted)))
}
