//! Says what deleting a volume does to the jobs that use it, and asks before going on.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{IsTerminal, stderr, stdin};

use anyhow::bail;

use crate::api::{Allocation, Job, Kind, Object, Reclaim, Spec, Uid, Volume, VolumeSpec, VolumeUse};
use crate::cli::terminal::out::{self, note};
use crate::client::{self, Client, Query};

/// Warns if a job that stays uses one of the volumes among `doomed`. Fails if it asks, and the answer is not yes.
pub async fn confirm(client: &Client, doomed: &[Object], may_ask: bool) -> anyhow::Result<()> {
    let consequences = consequences(client, doomed).await?;
    if consequences.is_empty() {
        return Ok(());
    }
    out::warn(format_args!(
        "deleting a volume that is in use:{}\nWhile a deletion waits, `berth undelete volume/NAME` takes it back.",
        out::indented(consequences)
    ));
    if !may_ask || !stdin().is_terminal() || !stderr().is_terminal() {
        return Ok(());
    }
    note!("Delete anyway? [y/N]");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        bail!("nothing was deleted; answer yes, or pass --yes");
    }
    Ok(())
}

async fn consequences(client: &Client, doomed: &[Object]) -> client::Result<Vec<String>> {
    let volumes = doomed.iter().filter_map(VolumeSpec::find_in);
    let volumes = volumes.filter(|volume| volume.has_disk() && !volume.is_deleting());
    let mut volumes: BTreeMap<_, _> = volumes.map(|volume| (volume.key(), volume)).collect();
    let namespaces: BTreeSet<_> = volumes.keys().map(|key| key.namespace.clone()).collect();
    let going: BTreeSet<Uid> = doomed.iter().map(|object| object.metadata().uid).collect();
    let mut consequences = Vec::new();
    for namespace in namespaces {
        let jobs: Vec<Job> = client.list(&Query::all(Kind::Job).within(&namespace)).await?;
        let staying = jobs.iter().filter(|job| !job.is_deleting() && !going.contains(&job.uid()));
        let staying: BTreeSet<_> = staying.map(|job| job.name()).collect();
        let mut allocations: Vec<Allocation> = client.list(&Query::all(Kind::Allocation).within(&namespace)).await?;
        allocations.retain(|it| !it.status.phase.is_finished() && staying.contains(&it.spec.job));
        for allocation in &allocations {
            for used in allocation.spec.volumes.iter().filter(|used| !used.ephemeral) {
                let volume = volumes.remove(&allocation.key().sibling(&used.name));
                consequences.extend(volume.map(|volume| consequence(volume, allocation, used)));
            }
        }
    }
    Ok(consequences)
}

fn consequence(volume: &Volume, allocation: &Allocation, used: &VolumeUse) -> String {
    let job = &allocation.spec.job;
    let when = match volume.status.allocations.first() {
        Some(holder) => format!("when allocation/{holder} next stops"),
        None => "at once, as no copy holds it yet".into(),
    };
    let disk = if volume.spec.reclaim == Reclaim::Delete { "its data is destroyed" } else { "its disk is kept" };
    let then = if used.template.is_some() { "comes up on an empty disk" } else { "cannot start" };
    format!("{} goes {when}, and {disk}; the next copy of job/{job} then {then}", volume.reference())
}
