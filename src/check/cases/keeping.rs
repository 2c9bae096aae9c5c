//! Whether data is kept where it should be, and only there.

use serde_json::json;

use crate::api::{Capability, Mount, Name, Reclaim, Volume, VolumeSpec, VolumeTemplate, reaches};
use crate::check::outcome::{Outcome, Result, Stop, fail, skip};
use crate::check::rig::{DATA, FILE, Rig};
use crate::words::pairs;

pub async fn write(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |_| ()).await?;
    let task = rig.mount("writer", &volume).await.map_err(|stop| match stop {
        Stop::Refused(why) => {
            Stop::Refused(format!("{why}; these come from --parameter, --capacity and the Plugin's volumeDefaults"))
        }
        other => other,
    })?;
    // A parameter that the check does not know may name storage that exists, and deleting the disk would destroy it.
    let found = task.run("list the volume", r#"ls "$1/" | sed '/^lost+found$/d;q'"#, DATA).await?;
    if !found.is_empty() {
        let disk = rig.edit(&volume, json!({"reclaim": Reclaim::Retain})).await?.status.external_id.unwrap_or_default();
        return fail(format!("a new volume already holds {found:?}, so its disk {disk} is kept; check the parameters"));
    }
    let piece = task.write(FILE).await?;
    task.expect(FILE, &piece, "what was just written is not there").await?;
    let other = rig.volume("other", |_| ()).await?;
    if rig.mount("stranger", &other).await?.has(FILE).await? {
        return fail("a new volume holds the file that was written to another; check the parameters");
    }
    Ok(format!("1Mi written and read back on {}, and not seen in another volume", rig.survey.first.node))
}

pub async fn same_node(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |_| ()).await?;
    let writer = rig.mount("writer", &volume).await?;
    let piece = writer.write(FILE).await?;
    rig.stop(writer).await?;
    rig.mount("reader", &volume).await?.expect(FILE, &piece, "data was lost when the volume came off").await?;
    Ok("data is kept when the volume comes off and goes on again".into())
}

pub async fn other_node(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |_| ()).await?;
    let writer = rig.mount("writer", &volume).await?;
    let second = second_node(rig, &volume).await?;
    let piece = writer.write(FILE).await?;
    rig.stop(writer).await?;
    let reader = rig.start(rig.user("reader", second, &volume)).await?;
    reader.expect(FILE, &piece, "data did not follow the volume to another node").await?;
    Ok(format!("data follows the volume from {} to {second}", rig.survey.first.node))
}

/// Another node that can reach the volume's disk. Without one, the case is skipped.
pub async fn second_node<'a>(rig: &Rig<'a>, volume: &Volume) -> Result<&'a Name> {
    match rig.survey.second_node(&rig.with_disk(volume).await?.status.topology) {
        Some(node) => Ok(node),
        None if rig.survey.others.is_empty() => skip("only one node in service runs the plugin"),
        None => skip("no other node can reach the disk"),
    }
}

pub async fn ephemeral(rig: &Rig<'_>) -> Outcome {
    for name in ["first", "second"] {
        let mount = Mount { template: Some(DATA.into()), path: DATA.into(), ..Mount::default() };
        let mut job = rig.job(name, &rig.survey.first.node, vec![mount], |_| ());
        job.spec.volume_templates.push(VolumeTemplate { name: DATA.into(), ephemeral: true, spec: rig.volume_spec() });
        let task = rig.start(job).await?;
        if task.has(FILE).await? {
            return fail("a new volume holds the data of one that was deleted");
        }
        task.write(FILE).await?;
        rig.stop(task).await?;
        rig.until("the disk's deletion", |records| records.all::<VolumeSpec>().next().is_none().then_some(())).await?;
    }
    Ok("the disk goes with its task, and the next one is empty".into())
}

pub async fn topology(rig: &Rig<'_>) -> Outcome {
    let first = &rig.survey.first;
    if !rig.survey.plugin.can(Capability::Topology) || first.storage.topology.is_empty() {
        return skip("the driver reports no topology");
    }
    let place = rig.survey.others.iter().find(|it| it.storage.topology != first.storage.topology).unwrap_or(first);
    let topology = &place.storage.topology;
    let volume = rig
        .volume("data", |spec| {
            spec.create_on = None;
            spec.topology = vec![topology.clone()];
        })
        .await?;
    let made_in = rig.with_disk(&volume).await?.status.topology;
    if !reaches(topology, &made_in) {
        let made_in: Vec<_> = made_in.iter().map(pairs).collect();
        return fail(format!("a disk was asked for in {}, and made in {}", pairs(topology), made_in.join(" or ")));
    }
    let task = rig.start(rig.user("writer", &place.node, &volume)).await?;
    task.expect(FILE, &task.write(FILE).await?, "what was just written is not there").await?;
    Ok(format!("a disk that is asked for in {} works on {}", pairs(topology), place.node))
}
