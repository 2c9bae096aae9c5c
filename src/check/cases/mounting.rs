//! The ways in which a volume can be given to a task.

use crate::api::{Mount, Reason, Sensitive, Volume, VolumeMode};
use crate::check::outcome::{Outcome, Result, Stop, fail, skip};
use crate::check::rig::{DATA, FILE, Rig, mount};
use crate::check::task::Task;

/// A user and group that no machine is likely to have.
const OWNER: &str = "43210:43210";

pub async fn block(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |spec| spec.mode = VolumeMode::Block).await?;
    let writer = rig.mount("writer", &volume).await.map_err(Stop::unless_refused)?;
    if writer.holds(r#"test -d "$1""#, DATA).await? {
        return fail("a Block volume was mounted as a folder");
    }
    let piece = writer.write(DATA).await?;
    rig.stop(writer).await?;
    rig.mount("reader", &volume).await?.expect(DATA, &piece, "the device has lost its data").await?;
    Ok("a raw device keeps its data".into())
}

pub async fn flags(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |spec| spec.mount_flags = vec![Sensitive::new("noexec")]).await?;
    let task = rig.mount("writer", &volume).await.map_err(Stop::unless_refused)?;
    task.run("write a script", r#"echo '#!/bin/sh' >"$1"; chmod +x "$1""#, FILE).await?;
    if task.holds(r#""$1""#, FILE).await? {
        return skip("the driver takes the flag noexec, and mounts without it");
    }
    Ok("with noexec, no program on the volume runs".into())
}

pub async fn sub_path(rig: &Rig<'_>) -> Outcome {
    let volume = rig.volume("data", |_| ()).await?;
    let in_folder = |name: &str| {
        let mount = Mount { sub_path: Some(name.into()), ..mount(&volume, DATA) };
        rig.job(name, &rig.survey.first.node, vec![mount], |_| ())
    };
    let inner = rig.start(in_folder("inner")).await?;
    let piece = inner.write(FILE).await?;
    rig.stop(inner).await?;
    let whole = rig.mount("whole", &volume).await?;
    whole.expect("data/inner/file", &piece, "what was written under a subPath is not in that folder").await?;
    if !whole.holds(r#"ln -s / "$1""#, "data/escape").await? {
        return Ok("a folder is mounted alone; the storage has no symbolic links".into());
    }
    rig.stop(whole).await?;

    let escape = rig.scope.create(in_folder("escape")).await?;
    let refusal = rig.until("a start to fail", |records| records.wait(|reason| reason == Reason::StartFailed));
    tokio::select! {
        biased;
        Ok(_) = rig.running(&escape) => fail("a subPath that is a link to / was mounted"),
        refusal = refusal => refusal.map(|_| "a folder is mounted alone, and a link out of the volume is refused".into()),
    }
}

/// Starts a task on a new volume. The case is skipped unless the node's agent is root.
async fn as_root<'a>(rig: &Rig<'a>) -> Result<(Volume, Task<'a>)> {
    let volume = rig.volume("data", |_| ()).await?;
    let task = rig.mount("root", &volume).await?;
    match task.is_root().await? {
        true => Ok((volume, task)),
        false => skip(format!("the agent of {} is not root", rig.survey.first.node)),
    }
}

pub async fn owner(rig: &Rig<'_>) -> Outcome {
    let (volume, root) = as_root(rig).await?;
    rig.stop(root).await?;
    let volume = rig.edit(&volume, serde_json::json!({"owner": OWNER})).await?;
    let job =
        rig.job("user", &rig.survey.first.node, vec![mount(&volume, DATA)], |task| task.user = Some(OWNER.into()));
    let task = rig.start(job).await?;
    task.expect(FILE, &task.write(FILE).await?, "the owner cannot read its own file").await?;
    Ok(format!("the user {OWNER} can write to a volume that it owns"))
}

pub async fn read_only(rig: &Rig<'_>) -> Outcome {
    let (volume, writer) = as_root(rig).await?;
    let piece = writer.write(FILE).await?;
    rig.stop(writer).await?;
    let mount = Mount { read_only: true, ..mount(&volume, DATA) };
    let reader = rig.start(rig.job("reader", &rig.survey.first.node, vec![mount], |_| ())).await?;
    reader.expect(FILE, &piece, "a read-only mount lacks the data").await?;
    if reader.holds(r#"echo written >"$1""#, "data/forbidden").await? {
        return fail("a task has written to a read-only mount");
    }
    // A process is given a link to the driver's mount, unless Berth has had to make a read-only mount of its own.
    if !reader.holds(r#"test -L "$1""#, DATA).await? {
        // A driver in a container binds the folder and then makes it read-only, and only the first step reaches the host.
        // The mount point is named after the allocation.
        let is_read_only_anywhere = r#"grep -qs "/$1 ro[, ]" /proc/[0-9]*/mountinfo"#;
        return match reader.holds(is_read_only_anywhere, &reader.allocation.uid().to_string()).await? {
            true => Ok("the driver's mount is read-only in its container, and the task's refuses a write".into()),
            false => {
                fail("the driver was asked for a read-only mount and made a writable one; Berth covers it with its own")
            }
        };
    }
    Ok("the driver's mount can be read, and refuses a write".into())
}
