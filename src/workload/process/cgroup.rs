//! CPU and memory limits, by cgroup v2 or v1. A task without limits gets no cgroup.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cgroup_home::{Controller, Home, SLICE};
use super::pids::unless_gone;
use crate::workload::{CPU_PERIOD_MICROS, Context, Limits, Result, cpu_quota_micros};

/// The group to which the processes of a delegated group are moved, to make way for tasks.
const LEAF: &str = "service";
/// Processes may fork while they are being moved, so the move is repeated up to this often.
const MOVE_ROUNDS: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
struct Group {
    path: PathBuf,
    unified: bool,
    controller: Controller,
    limit: u64,
}

impl Group {
    fn create(&self) -> io::Result<File> {
        fs::create_dir_all(&self.path)?;
        self.set_limit()?;
        // Moving a lone thread through `tasks` avoids a machine-wide lock that takes milliseconds.
        OpenOptions::new().write(true).open(self.path.join(if self.unified { "cgroup.procs" } else { "tasks" }))
    }

    fn set_limit(&self) -> io::Result<()> {
        if let Some(home) = self.path.parent().filter(|_| self.unified) {
            let above = home.parent().filter(|_| home.ends_with(SLICE));
            above.into_iter().chain([home]).try_for_each(|folder| hand_down(folder, self.controller))?;
        }
        let quota = cpu_quota_micros(self.limit);
        match (self.controller, self.unified) {
            (Controller::Cpu, true) => set(&self.path, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?,
            (Controller::Cpu, false) => {
                set(&self.path, "cpu.cfs_period_us", CPU_PERIOD_MICROS)?;
                set(&self.path, "cpu.cfs_quota_us", quota)?;
            }
            // Swap would let the task exceed the limit. The swap files are missing if the kernel
            // does not account for swap.
            (Controller::Memory, true) => {
                set(&self.path, "memory.max", self.limit)?;
                let _ = set(&self.path, "memory.swap.max", 0);
            }
            (Controller::Memory, false) => {
                set(&self.path, "memory.limit_in_bytes", self.limit)?;
                let _ = set(&self.path, "memory.memsw.limit_in_bytes", self.limit);
            }
        }
        Ok(())
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path.join(file)).unwrap_or_default()
    }
}

/// Lets the groups in `folder` use the controller. The kernel allows that only in a group that holds no process.
fn hand_down(folder: &Path, controller: Controller) -> io::Result<()> {
    let is_root = !folder.join("cgroup.type").exists();
    for _ in 0..if is_root { 0 } else { MOVE_ROUNDS } {
        let members = fs::read_to_string(folder.join("cgroup.procs"))?;
        if members.is_empty() {
            break;
        }
        fs::create_dir_all(folder.join(LEAF))?;
        for pid in members.lines() {
            // It may have exited. If it stays, the last line reports that.
            let _ = set(&folder.join(LEAF), "cgroup.procs", pid);
        }
    }
    set(folder, "cgroup.subtree_control", format!("+{}", controller.name()))
}

fn set(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    OpenOptions::new().write(true).open(folder.join(file))?.write_all(value.to_string().as_bytes())
}

/// The cgroups of one run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cgroups(Vec<Group>);

impl Cgroups {
    /// Leaves out the limits that have an [`obstacle`](Controller::obstacle).
    pub fn plan(name: &str, limits: Limits) -> Self {
        let group = |(controller, limit): (Controller, Option<u64>)| {
            let (limit, Home { folder, unified, .. }) = (limit?, controller.home()?);
            Some(Group { path: folder.join(format!("berth-{name}")), unified, controller, limit })
        };
        let wanted = [(Controller::Cpu, limits.cpu_millis), (Controller::Memory, limits.memory_bytes)];
        Self(wanted.into_iter().filter_map(group).collect())
    }

    /// Returns the files to which a new process writes `0` to join.
    pub fn create(&self) -> Result<Vec<File>> {
        let create = |group: &Group| {
            group.create().context(|| format!("cannot set the {} limit in {:?}", group.controller.name(), group.path))
        };
        self.0.iter().map(create).collect()
    }

    /// Sets the limits again. They lapse when the unit that holds them ends.
    pub fn restore(&self) {
        for group in self.0.iter().filter(|group| group.unified && group.path.exists()) {
            if let Err(error) = group.set_limit() {
                tracing::warn!("cannot set the {} limit in {:?} again: {error}", group.controller.name(), group.path);
            }
        }
    }

    pub fn members(&self) -> io::Result<Vec<u32>> {
        let mut members = Vec::new();
        for group in &self.0 {
            let list = unless_gone(fs::read_to_string(group.path.join("cgroup.procs")))?.unwrap_or_default();
            members.extend(list.lines().filter_map(|pid| pid.parse::<u32>().ok()));
        }
        Ok(members)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.0.iter().filter(|group| group.controller == Controller::Memory).any(|group| {
            let events = group.read(if group.unified { "memory.events" } else { "memory.oom_control" });
            events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
        })
    }

    /// An empty cgroup that stays behind does no harm, so failure is not reported.
    pub fn remove(&self) {
        for group in &self.0 {
            let _ = fs::remove_dir(&group.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::cgroup_home::lay_out;
    use super::*;

    #[test]
    fn v2_limits_are_written_and_kills_for_memory_are_noticed() {
        let dir = tempfile::tempdir().unwrap();
        lay_out(dir.path(), &[("cgroup.subtree_control", ""), ("slice/cgroup.subtree_control", "")]);
        let path = dir.path().join("slice/task");
        lay_out(&path, &[("cpu.max", ""), ("memory.max", ""), ("cgroup.procs", ""), ("memory.events", "oom_kill 0\n")]);
        let group = |controller, limit| Group { path: path.clone(), unified: true, controller, limit };
        let cgroups = Cgroups(vec![group(Controller::Cpu, 500), group(Controller::Memory, 4096)]);

        cgroups.create().unwrap();

        assert_eq!(fs::read_to_string(dir.path().join("cgroup.subtree_control")).unwrap(), "", "it is not delegated");
        assert_eq!(cgroups.0[0].read("cpu.max"), "50000 100000");
        assert_eq!(cgroups.0[0].read("memory.max"), "4096");
        assert!(!cgroups.ran_out_of_memory());
        lay_out(&path, &[("memory.events", "oom 1\noom_kill 1\n")]);
        assert!(cgroups.ran_out_of_memory());
    }
}
