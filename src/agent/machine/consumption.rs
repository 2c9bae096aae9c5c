//! What the whole machine uses, from the kernel's counters. Blocks.

use std::path::Path;
use std::{fs, io};

use crate::api::{Consumption, MachineConsumption};

/// The disk is the one that has `folder`, or would have it.
pub(super) fn read(folder: &Path) -> io::Result<MachineConsumption> {
    let (times, memory) = (fs::read_to_string("/proc/stat")?, fs::read_to_string("/proc/meminfo")?);
    // The fourth and fifth figures are idle time, and those after the seventh are another machine's or counted already.
    let ticks = times.split_whitespace().skip(1).take(7).enumerate().filter(|(at, _)| !matches!(at, 3 | 4));
    let busy: u64 = ticks.filter_map(|(_, ticks)| ticks.parse::<u64>().ok()).sum();
    let bytes_of = |name: &str| {
        let line = memory.lines().find_map(|line| line.strip_prefix(name));
        line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0) << 10
    };
    let disk = folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    let used = Consumption {
        cpu_seconds: busy as f64 / rustix::param::clock_ticks_per_second() as f64,
        cpu_millis: 0,
        memory_bytes: bytes_of("MemTotal:").saturating_sub(bytes_of("MemAvailable:")),
        disk_bytes: disk.as_ref().map(|disk| disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize),
    };
    Ok(MachineConsumption {
        used,
        cores: times.lines().skip(1).filter(|line| line.starts_with("cpu")).count() as u64,
        memory_size_bytes: bytes_of("MemTotal:"),
        disk_size_bytes: used.disk_bytes.zip(disk).map(|(used, disk)| used + disk.f_bavail * disk.f_frsize),
    })
}
