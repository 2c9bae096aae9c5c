//! Ends what outlives an agent: its tasks, containers and mounts. All are found from the agent's own folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// `folder` is an agent's data folder, or holds some. It does not panic, as it runs when a test has.
pub fn end_all(folder: &Path) {
    let tasks = task_folders(folder, 4);
    for name in fields(&tasks, "container", "name") {
        remove_containers(&name);
    }
    let markers: Vec<_> = fields(&tasks, "process", "marker").map(|marker| format!("BERTH_RUN={marker}")).collect();
    let deadline = Instant::now() + Duration::from_secs(30);
    while let found @ [_, ..] = processes(folder, &markers).as_slice()
        && Instant::now() < deadline
    {
        // All freeze first, so that none sees another die, as in a loss of power.
        for signal in [Signal::STOP, Signal::KILL] {
            found.iter().for_each(|pid| _ = kill_process(*pid, signal));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    for point in mounts_under(folder).iter().rev() {
        let _ = unmount(point, UnmountFlags::DETACH);
    }
    // A Block volume's loop device outlasts its users.
    for device in fs::read_dir("/sys/block").into_iter().flatten().flatten() {
        if fs::read_to_string(device.path().join("loop/backing_file"))
            .is_ok_and(|image| Path::new(&image).starts_with(folder))
        {
            let _ = Command::new("losetup").arg("--detach").arg(Path::new("/dev").join(device.file_name())).output();
        }
    }
}

pub fn mounts_under(folder: &Path) -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let points = table.lines().filter_map(|line| line.split(' ').nth(4)).map(PathBuf::from);
    points.filter(|point| point.starts_with(folder)).collect()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

fn task_folders(folder: &Path, depth: u32) -> Vec<PathBuf> {
    match depth {
        _ if folder.join("identity").exists() => children(&folder.join("tasks")).collect(),
        0 => Vec::new(),
        _ => children(folder).flat_map(|child| task_folders(&child, depth - 1)).collect(),
    }
}

/// One field from the first line of each task's record.
fn fields(tasks: &[PathBuf], record: &str, field: &str) -> impl Iterator<Item = String> {
    tasks.iter().filter_map(move |task| {
        let header: Value = serde_json::from_str(fs::read_to_string(task.join(record)).ok()?.lines().next()?).ok()?;
        header[field].as_str().map(Into::into)
    })
}

/// Those that belong to one of the runs, or work in the folder.
fn processes(folder: &Path, markers: &[String]) -> Vec<Pid> {
    let is_ours = |process: &PathBuf| {
        let environment = fs::read(process.join("environ")).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|entry| markers.iter().any(|marker| marker.as_bytes() == entry))
            || fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd.starts_with(folder))
    };
    let pid = |process: PathBuf| Pid::from_raw(process.file_name()?.to_str()?.parse().ok()?);
    children(Path::new("/proc")).filter(is_ours).filter_map(pid).collect()
}

fn remove_containers(task: &str) {
    let filter = format!("label=berth.dev/runs-of={task}");
    let Ok(listed) = Command::new("docker").args(["ps", "-aq", "--filter", &filter]).output() else { return };
    for id in String::from_utf8_lossy(&listed.stdout).lines() {
        let _ = Command::new("docker").args(["rm", "-fv", id]).output();
    }
}
