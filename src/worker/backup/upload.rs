//! Makes one snapshot of a volume in the repository.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::ChildStdout;

use super::label::{self, Root, Summary};
use super::restic::Restic;
use super::{DEVICE_FILE, locks};
use crate::api::{Name, Reason, Size, Upload, VolumeMode};
use crate::worker::Volume;
use crate::worker::failure::{Doing, Failure, Result};
use crate::worker::office::Office;

/// restic has made a snapshot, but without some files.
const INCOMPLETE: i32 = 3;

pub fn upload(office: &Office, upload: &Upload, volume: Volume) -> Result<()> {
    let restic = Restic::new(&upload.repository)?;
    office.begin("uploading");
    let own_tag = label::tag("uid", upload.label.uid);
    let find_own = || {
        let mut found = None;
        restic.snapshots(&["--tag", &own_tag], |listed| found = listed.backup()).map(|()| found)
    };
    if upload.is_repeat
        && let Some(earlier) = find_own()?
    {
        let verdict = check_is_whole(office, &restic, upload, volume, &earlier.id)?;
        office.amend(|report| report.backups = vec![earlier]);
        return verdict;
    }

    let attempt =
        |parent| locks::despite_stale_ones(&restic, false, || run(office, &restic, upload, volume, parent, &[]));
    let (summary, verdict) = match attempt(upload.parent.as_ref()) {
        // The parent has been removed, or is damaged.
        Err(failure)
            if upload.parent.is_some() && matches!(failure.reason, Reason::BackupDamaged | Reason::WorkFailed) =>
        {
            attempt(None)
        }
        outcome => outcome,
    }?;
    // restic 0.14 prints only the start of the id.
    let id = if summary.snapshot_id.len() < 64 {
        find_own()?.map(|found| found.id)
    } else {
        Some(summary.snapshot_id.clone())
    };
    let id = id.ok_or_else(|| Failure::new("restic has succeeded, and its snapshot is not in the repository"))?;
    println!("saved as snapshot {id}");
    office.amend(|report| report.backups = vec![label::stored(id, upload.label.clone(), Some(&summary))]);
    verdict
}

/// restic saves a snapshot even if it could not read every file, and the worker that heard of that is gone.
fn check_is_whole(office: &Office, restic: &Restic, upload: &Upload, volume: Volume, id: &Name) -> Result<Result<()>> {
    if volume.mode == VolumeMode::Block {
        return Ok(Ok(()));
    }
    let (summary, verdict) = run(office, restic, upload, volume, Some(id), &["--dry-run", "--no-lock"])?;
    // A volume that is in use gains files all the time.
    let lacking = if upload.is_live { 0 } else { summary.files_new };
    let lacks = || {
        Failure::new(format!(
            "an interrupted upload has saved a snapshot that lacks {}",
            crate::words::counted(lacking as usize, "file")
        ))
    };
    Ok(verdict.and_then(|()| if lacking == 0 { Ok(()) } else { Err(lacks()) }))
}

/// Gives the summary of the snapshot that was made, and whether that is whole.
fn run(
    office: &Office,
    restic: &Restic,
    upload: &Upload,
    volume: Volume,
    parent: Option<&Name>,
    flags: &[&str],
) -> Result<(Summary, Result<()>)> {
    let root = (volume.mode == VolumeMode::Filesystem).then(|| root_of(volume)).transpose().doing("read the volume")?;
    let mut command = restic.command(&["backup", "--json", "--host", "berth"]);
    command.env("RESTIC_PROGRESS_FPS", "0.5").args(flags);
    command.args(label::tags(&upload.label, root).iter().flat_map(|tag| ["--tag", tag]));
    match root {
        None => command
            .args(["--stdin", "--stdin-filename", DEVICE_FILE])
            .stdin(File::open(volume.path).doing("open the volume")?),
        Some(Root { is_empty: true, .. }) => {
            fs::write("empty", "").doing("make a stand-in for no files")?;
            command.arg("empty")
        }
        Some(_) => {
            command.args(parent.map_or(vec!["--force"], |parent| vec!["--parent", parent]));
            // The files are then at the top of the snapshot, where plain restic finds them.
            command.arg(".").current_dir(volume.path)
        }
    };
    let ended = restic.start(&mut command, None, |output| follow(office, restic, output))?;
    match (ended.code, &ended.output) {
        (Some(0), Ok(Some(summary))) => Ok((summary.clone(), Ok(()))),
        (Some(INCOMPLETE), Ok(Some(summary))) if upload.is_live && !ended.has_unread_file => {
            Ok((summary.clone(), Ok(())))
        }
        (Some(INCOMPLETE), Ok(Some(summary))) => {
            let first = ended.complaints.front().map_or("", String::as_str);
            Ok((summary.clone(), Err(Failure::new(format!("some files cannot be read: {first}")))))
        }
        _ => Err(ended.failure()),
    }
}

fn root_of(volume: Volume) -> io::Result<Root> {
    let folder = fs::metadata(volume.path)?;
    let is_empty = fs::read_dir(volume.path)?.next().is_none();
    Ok(Root { uid: folder.uid(), gid: folder.gid(), mode: folder.mode() & 0o7777, is_empty })
}

fn follow(office: &Office, restic: &Restic, output: ChildStdout) -> io::Result<Option<Summary>> {
    let mut summary = None;
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        let json: serde_json::Value = serde_json::from_str(&line).unwrap_or_default();
        if json["message_type"] == "status" {
            let done = Size::from_bytes(json["bytes_done"].as_u64().unwrap_or(0)).rounded();
            office.progress(format!("uploading, {done} so far"));
            continue;
        }
        restic.say(&line);
        if json["message_type"] == "summary" {
            summary = serde_json::from_value(json).ok();
        }
    }
    Ok(summary)
}
