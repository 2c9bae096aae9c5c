//! Writes a lost or damaged record afresh, from the containers that bear the task's label.

use std::net::Ipv4Addr;

use tracing::warn;

use super::request::ID_LABEL;
use super::runs::Record;
use super::{ContainerDriver, list_labelled, list_runs};
use crate::workload::folder::{TaskFolder, set_aside};
use crate::workload::{Expected, Result, TaskId, blocking};

impl ContainerDriver {
    /// Returns whether the engine has a container of the task. If it has none, nothing is written.
    pub async fn rebuild(&self, id: &TaskId, folder: &TaskFolder, expected: Option<&Expected>) -> Result<bool> {
        let docker = self.engine.client().await?;
        let address = expected.map_or(Ipv4Addr::LOCALHOST.into(), |expected| expected.address);
        let mut record = self.first_record(id, None, address);
        // The containers of release 1 lack this label, and have the full id as their name.
        let labelled = list_labelled(docker, ID_LABEL, &self.full_id(id)).await?;
        if let Some((name, _run)) = labelled.first().and_then(|container| container.rsplit_once('-')) {
            record.name = name.into();
        }
        let mut numbers = list_runs(docker, &record).await?;
        numbers.sort_unstable();
        let Some(mut latest) = numbers.last().copied() else { return Ok(false) };
        for number in numbers {
            if record.look_up(docker, number).await?.is_some_and(|run| run.is_running()) {
                latest = number;
            }
        }
        // The record is written as if that container's start had got no answer, so the engine's
        // state decides whether it ever ran.
        record.run = latest.saturating_sub(1);
        record.starting = true;
        warn!(task = %id, "its record was lost or damaged, and is written afresh from {}", record.container(latest));
        store_afresh(record, folder.clone()).await?;
        Ok(true)
    }
}

async fn store_afresh(record: Record, folder: TaskFolder) -> Result<()> {
    blocking(move || {
        folder.create()?;
        set_aside(&folder.container_record())?;
        record.store(&folder)
    })
    .await
}
