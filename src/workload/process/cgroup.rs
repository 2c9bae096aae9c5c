//! CPU and memory limits, by cgroup v2 or v1. A task without limits gets no cgroup.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::pids::unless_gone;
use crate::workload::mount_table::{self, MountEntry};
use crate::workload::{CPU_PERIOD_MICROS, Context, Limits, Result, cpu_quota_micros};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Controller {
    Cpu,
    Memory,
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }

    /// Why this limit cannot be enforced here, if it cannot.
    pub fn obstacle(self) -> Option<String> {
        self.home().is_none().then(|| {
            format!(
                "{0} limits are not enforced for processes: the agent may not make cgroups with the {0} controller; \
                 run it as root, or delegate that controller to its user",
                self.name()
            )
        })
    }

    fn home(self) -> Option<Home> {
        self.home_among(&mount_table::read().ok()?, &fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    fn home_among(self, mounts: &[MountEntry], memberships: &str) -> Option<Home> {
        let listed = |list: &str| list.split([',', ' ', '\n']).any(|item| item == self.name());
        let writable = |folder: &Path| rustix::fs::access(folder.join("cgroup.procs"), Access::WRITE_OK).is_ok();
        let own = |mount: &MountEntry, unified: bool| {
            let mut lines = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) = lines.find(|(list, _)| if unified { list.is_empty() } else { listed(list) })?;
            Some(mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?))
        };
        if let Some(mount) = mounts.iter().rfind(|mount| mount.kind == "cgroup" && listed(&mount.options)) {
            return own(mount, false).filter(|own| writable(own)).map(|folder| Home { folder, unified: false });
        }
        // In v2 a group that holds processes cannot hand controllers down, so tasks cannot go below the agent's own.
        let mount = mounts.iter().rfind(|mount| mount.kind == "cgroup2")?;
        let own = own(mount, true)?;
        let top =
            own.ancestors().take_while(|folder| folder.starts_with(&mount.point)).filter(|f| writable(f)).last()?;
        let read = |file| fs::read_to_string(top.join(file)).unwrap_or_default();
        let is_root = !top.join("cgroup.type").exists();
        let usable = listed(&read("cgroup.controllers")) && (is_root || read("cgroup.procs").is_empty());
        usable.then(|| Home { folder: top.join("berth.slice"), unified: true })
    }
}

/// Where tasks' cgroups go.
#[derive(Debug, PartialEq, Eq)]
struct Home {
    folder: PathBuf,
    unified: bool,
}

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
        if self.unified {
            let above: Vec<_> = self.path.ancestors().skip(1).take(2).collect();
            for folder in above.into_iter().rev() {
                set(folder, "cgroup.subtree_control", format!("+{}", self.controller.name()))?;
            }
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
        // Moving a lone thread through `tasks` avoids a machine-wide lock that takes milliseconds.
        OpenOptions::new().write(true).open(self.path.join(if self.unified { "cgroup.procs" } else { "tasks" }))
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path.join(file)).unwrap_or_default()
    }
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
            let (limit, Home { folder, unified }) = (limit?, controller.home()?);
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
    use super::*;

    fn lay_out(root: &Path, files: &[(&str, &str)]) {
        for (path, content) in files {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), content).unwrap();
        }
    }

    #[test]
    fn v2_tasks_go_below_the_highest_group_that_the_agent_may_write() {
        let dir = tempfile::tempdir().unwrap();
        let files = [("cgroup.procs", ""), ("cgroup.type", ""), ("cgroup.controllers", "memory pids\n")];
        lay_out(&dir.path().join("user"), &files);
        lay_out(&dir.path().join("user/app"), &files);
        let mounts = mount_table::parse(format!("1 0 0:1 / {} rw - cgroup2 none rw", dir.path().display()).as_bytes());

        let home = Home { folder: dir.path().join("user/berth.slice"), unified: true };
        assert_eq!(Controller::Memory.home_among(&mounts, "0::/user/app\n"), Some(home));
        assert_eq!(Controller::Cpu.home_among(&mounts, "0::/user/app\n"), None);

        lay_out(dir.path(), &[("user/cgroup.procs", "7\n")]);
        assert_eq!(Controller::Memory.home_among(&mounts, "0::/user/app\n"), None);
    }

    #[test]
    fn v2_limits_are_written_and_kills_for_memory_are_noticed() {
        let dir = tempfile::tempdir().unwrap();
        lay_out(dir.path(), &[("cgroup.subtree_control", ""), ("slice/cgroup.subtree_control", "")]);
        let path = dir.path().join("slice/task");
        lay_out(&path, &[("cpu.max", ""), ("memory.max", ""), ("cgroup.procs", ""), ("memory.events", "oom_kill 0\n")]);
        let group = |controller, limit| Group { path: path.clone(), unified: true, controller, limit };
        let cgroups = Cgroups(vec![group(Controller::Cpu, 500), group(Controller::Memory, 4096)]);

        cgroups.create().unwrap();

        assert_eq!(cgroups.0[0].read("cpu.max"), "50000 100000");
        assert_eq!(cgroups.0[0].read("memory.max"), "4096");
        assert!(!cgroups.ran_out_of_memory());
        lay_out(&path, &[("memory.events", "oom 1\noom_kill 1\n")]);
        assert!(cgroups.ran_out_of_memory());
    }
}
