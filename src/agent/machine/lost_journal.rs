//! Distinguishes a journal that has been lost from one that was never written.

use std::fs;
use std::path::Path;

use anyhow::{Context, bail};

use crate::workload::{self, Runtime, State};

/// Stops an agent that has no journal if volumes may be in use, because it would report them as unmounted.
pub(super) async fn refuse_if_volumes_are_in_use(volumes: &Path, runtime: &dyn Runtime) -> anyhow::Result<()> {
    if !has_attachments(volumes).with_context(|| format!("cannot list {}", volumes.display()))? {
        return Ok(());
    }
    if let Some(sign) = sign_of_use(volumes, runtime).await? {
        bail!(
            "the agent's journal is missing or empty, and {sign}, so the agent cannot know what is mounted; put the \
             file `journal` back in the data folder, or restart the machine"
        );
    }
    Ok(())
}

/// Each plugin has a folder, which holds a folder for each attachment.
fn has_attachments(volumes: &Path) -> std::io::Result<bool> {
    for plugin in fs::read_dir(volumes)? {
        let plugin = plugin?;
        if plugin.file_type()?.is_dir() && fs::read_dir(plugin.path())?.next().is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn sign_of_use(volumes: &Path, runtime: &dyn Runtime) -> anyhow::Result<Option<String>> {
    // A plugin's own folder may be a mount, made so that it can be shared with a container.
    let is_of_a_volume = |point: &Path| point.strip_prefix(volumes).is_ok_and(|rest| rest.components().count() > 1);
    if let Some(point) = workload::mount_points()?.into_iter().find(|point| is_of_a_volume(point)) {
        return Ok(Some(format!("{} is mounted", point.display())));
    }
    for id in runtime.list().await? {
        let state = runtime.inspect(&id).await;
        let state =
            state.with_context(|| format!("the agent has no journal, and cannot tell whether task {id} runs"))?;
        if matches!(state, State::Running { .. }) {
            return Ok(Some(format!("task {id} runs")));
        }
    }
    Ok(None)
}
