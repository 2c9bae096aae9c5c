//! What a container uses, as its engine counts it.

use std::time::Duration;

use bollard::query_parameters::{InspectContainerOptions, StatsOptions};
use futures::TryStreamExt;

use super::ContainerDriver;
use super::engine::{QUICK, call};
use crate::workload::folder::TaskFolder;
use crate::workload::{Result, Usage, not_running};

impl ContainerDriver {
    pub async fn usage(&self, folder: &TaskFolder) -> Result<Usage> {
        let (_, run) = self.running(folder).await?;
        let mut readings =
            self.engine.client().await?.stats(&run.container, Some(StatsOptions { stream: false, one_shot: true }));
        let reading =
            call(QUICK, readings.try_next()).await.map_err(|failure| failure.during("measure the container"))?;
        let reading = reading.ok_or_else(not_running)?;
        let memory = reading.memory_stats.unwrap_or_default();
        // As in `docker stats`, cached files that are not in use do not count. The first name is that of cgroup v1.
        let idle =
            ["total_inactive_file", "inactive_file"].iter().find_map(|name| memory.stats.as_ref()?.get(*name).copied());
        Ok(Usage {
            cpu: Duration::from_nanos(reading.cpu_stats.and_then(|cpu| cpu.cpu_usage?.total_usage).unwrap_or(0)),
            memory_bytes: memory.usage.unwrap_or(0).saturating_sub(idle.unwrap_or(0)),
        })
    }

    pub async fn disk_usage(&self, folder: &TaskFolder) -> Result<u64> {
        let (_, run) = self.running(folder).await?;
        let sized =
            self.engine.client().await?.inspect_container(&run.container, Some(InspectContainerOptions { size: true }));
        let details = call(QUICK, sized).await.map_err(|failure| failure.during("measure the container"))?;
        Ok(details.size_rw.unwrap_or(0).unsigned_abs())
    }
}
