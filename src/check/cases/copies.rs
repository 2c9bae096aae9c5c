//! Snapshots and clones.

use futures::future::try_join_all;

use crate::api::{Capability, VolumeSource};
use crate::check::outcome::{Outcome, fail, skip};
use crate::check::rig::{FILE, Rig, mount};

const CLONES: [&str; 3] = ["a", "b", "c"];

pub async fn snapshot(rig: &Rig<'_>) -> Outcome {
    if !rig.survey.plugin.can(Capability::Snapshot) {
        return skip("the driver takes no snapshots");
    }
    let volume = rig.volume("data", |_| ()).await?;
    let writer = rig.mount("writer", &volume).await?;
    let before = writer.write(FILE).await?;
    writer.run("sync the volume", r#"sync -f "$1""#, FILE).await?;
    let snapshot = rig.snapshot(&volume).await?;
    let after = writer.write(FILE).await?;

    let source = VolumeSource { snapshot: Some(snapshot.name().clone()), volume: None, backup: None };
    let restored = rig.volume("restored", |spec| spec.source = Some(source)).await?;
    let reader = rig.mount("reader", &restored).await?;
    reader.expect(FILE, &before, "the restored volume lacks the data of its snapshot").await?;
    reader.write(FILE).await?;
    writer.expect(FILE, &after, "a write to the restored volume has changed the original").await?;
    Ok("a restored volume has the data of that moment, and a life of its own".into())
}

pub async fn clones(rig: &Rig<'_>) -> Outcome {
    if !rig.survey.plugin.can(Capability::Clone) {
        return skip("the driver makes no clones");
    }
    let volume = rig.volume("data", |_| ()).await?;
    let writer = rig.mount("writer", &volume).await?;
    let piece = writer.write(FILE).await?;
    rig.stop(writer).await?;

    let source = VolumeSource { volume: Some(volume.name().clone()), snapshot: None, backup: None };
    let clones = try_join_all(CLONES.map(|name| rig.volume(name, |spec| spec.source = Some(source.clone())))).await?;
    let mounts = clones.iter().zip(CLONES).map(|(clone, name)| mount(clone, name)).collect();
    let reader = rig.start(rig.job("reader", &rig.survey.first.node, mounts, |_| ())).await?;
    for name in CLONES {
        reader.expect(&format!("{name}/file"), &piece, "a clone lacks the data of its source").await?;
        let mark = format!("{name}/mark");
        if reader.has(&mark).await? {
            return fail("a write to one clone shows in another");
        }
        reader.write(&mark).await?;
    }
    rig.stop(reader).await?;
    if rig.mount("original", &volume).await?.has("data/mark").await? {
        return fail("a write to a clone shows in its source");
    }
    Ok(format!("{} clones that are made at once each have the data, and a life of their own", CLONES.len()))
}
