//! What a process task uses. It needs no cgroup, since everything of a task descends from its supervisor.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::with_record;
use crate::workload::folder::TaskFolder;
use crate::workload::{Error, Result, State, Usage, blocking, not_running};

/// A walk cannot be cancelled, so it gives up by itself.
const MOST_FILES: usize = 200_000;

pub async fn usage(folder: &TaskFolder) -> Result<Usage> {
    let measured = with_record(folder, |record| match record.state()? {
        State::Running { .. } => Ok(of_family(record.header.supervisor.pid)),
        _ => Err(not_running()),
    });
    measured.await?.ok_or_else(not_running)
}

/// A process that ends meanwhile is left out.
fn of_family(supervisor: u32) -> Usage {
    let read = |pid: u32, file: &str| {
        String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
    };
    let number = |word: &str| word.parse::<u64>().ok();
    let (mut ticks, mut memory_bytes, mut open) = (0, 0, vec![supervisor]);
    while let Some(pid) = open.pop() {
        let stat = read(pid, "stat");
        // These four are its own time and that of the children it has waited for.
        let times = stat.rsplit_once(") ").into_iter().flat_map(|(_, fields)| fields.split(' ').skip(11).take(4));
        ticks += times.filter_map(number).sum::<u64>();
        if pid != supervisor {
            // The proportional size counts a database's shared buffers once, and not once for each of its processes.
            let sizes = read(pid, "smaps_rollup");
            memory_bytes += sizes
                .lines()
                .find_map(|line| number(line.strip_prefix("Pss:")?.split_whitespace().next()?))
                .unwrap_or(0)
                << 10;
        }
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children = read(pid, &format!("task/{}/children", thread.file_name().display()));
            open.extend(children.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
        }
    }
    Usage { cpu: Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64), memory_bytes }
}

/// Volumes are links in the working folder, or mounts that only the task sees, so the walk meets none.
pub async fn disk_usage(folder: TaskFolder) -> Result<u64> {
    blocking(move || {
        let (mut bytes, mut files, mut open) = (0, 0, vec![folder.work()]);
        while let Some(folder) = open.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let Ok(found) = entry.metadata() else { continue };
                (bytes, files) = (bytes + found.blocks() * 512, files + 1);
                open.extend(found.is_dir().then(|| entry.path()));
                if files > MOST_FILES {
                    return Err(Error::Failed("the task has too many files to measure".into()));
                }
            }
        }
        Ok(bytes)
    })
    .await
}
