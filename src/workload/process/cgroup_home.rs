//! Chooses where the cgroups of tasks go.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use crate::workload::mount_table::{self, MountEntry};

/// The unit whose group systemd delegates for tasks. Below the agent's own, limits would lapse at each of its restarts.
const TASKS_UNIT: &str = "berth-tasks.service";
/// The group that holds the tasks where nothing is delegated.
pub const SLICE: &str = "berth.slice";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Controller {
    Cpu,
    Memory,
}

/// Where tasks' cgroups go.
#[derive(Debug, PartialEq, Eq)]
pub struct Home {
    pub folder: PathBuf,
    pub unified: bool,
    /// Whether this process is in that very group.
    holds_agent: bool,
}

impl Controller {
    pub fn name(self) -> &'static str {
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
                 run it as root, or in a unit with Delegate=yes",
                self.name()
            )
        })
    }

    pub fn home(self) -> Option<Home> {
        self.home_among(&mount_table::read().ok()?, &fs::read_to_string("/proc/self/cgroup").ok()?, is_delegated)
    }

    fn home_among(self, mounts: &[MountEntry], memberships: &str, is_delegated: fn(&Path) -> bool) -> Option<Home> {
        let listed = |list: &str| list.split([',', ' ', '\n']).any(|item| item == self.name());
        let writable = |folder: &Path| rustix::fs::access(folder.join("cgroup.procs"), Access::WRITE_OK).is_ok();
        let own = |mount: &MountEntry, unified: bool| {
            let mut lines = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) = lines.find(|(list, _)| if unified { list.is_empty() } else { listed(list) })?;
            Some(mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?))
        };
        if let Some(mount) = mounts.iter().rfind(|mount| mount.kind == "cgroup" && listed(&mount.options)) {
            return own(mount, false).filter(|own| writable(own)).map(|folder| Home {
                folder,
                unified: false,
                holds_agent: true,
            });
        }
        let mount = mounts.iter().rfind(|mount| mount.kind == "cgroup2")?;
        let own = own(mount, true)?;
        let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).unwrap_or_default();
        let is_usable = |folder: &&Path| writable(folder) && listed(&read(folder, "cgroup.controllers"));
        let above = own.ancestors().take_while(|folder| folder.starts_with(&mount.point));

        let tasks_unit = own.with_file_name(TASKS_UNIT);
        let mut delegated = [tasks_unit.as_path()].into_iter().chain(above.clone()).filter(is_usable);
        if let Some(folder) = delegated.find(|folder| is_delegated(folder)) {
            return Some(Home { folder: folder.into(), unified: true, holds_agent: folder == own });
        }
        // A group that holds processes cannot hand controllers down, and these are not the agent's to move.
        let top = above.filter(is_usable).last()?;
        let is_root = !top.join("cgroup.type").exists();
        (is_root || read(top, "cgroup.procs").is_empty()).then(|| Home {
            folder: top.join(SLICE),
            unified: true,
            holds_agent: false,
        })
    }
}

/// The agent's own group on cgroup v2, if tasks' groups go right below it.
pub fn own_group_if_home() -> Option<PathBuf> {
    let mut homes = [Controller::Cpu, Controller::Memory].into_iter().filter_map(Controller::home);
    homes.find(|home| home.unified && home.holds_agent).map(|home| home.folder)
}

/// systemd marks a group that it has delegated. Before version 251, only root can read the mark.
fn is_delegated(folder: &Path) -> bool {
    ["user.delegate", "trusted.delegate"].iter().any(|mark| rustix::fs::getxattr(folder, *mark, &mut [0; 1]).is_ok())
}

#[cfg(test)]
pub fn lay_out(root: &Path, files: &[(&str, &str)]) {
    for (path, content) in files {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), content).unwrap();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUP: [(&str, &str); 3] =
        [("cgroup.procs", ""), ("cgroup.type", ""), ("cgroup.controllers", "memory pids\n")];

    fn home(root: &Path, controller: Controller, own: &str) -> Option<PathBuf> {
        let mounts = mount_table::parse(format!("1 0 0:1 / {} rw - cgroup2 none rw", root.display()).as_bytes());
        let is_service = |folder: &Path| folder.extension().is_some_and(|kind| kind == "service");
        let home = controller.home_among(&mounts, &format!("0::/{own}\n"), is_service)?;
        Some(home.folder.strip_prefix(root).unwrap().into())
    }

    #[test]
    fn with_nothing_delegated_tasks_go_below_the_highest_group_that_the_agent_may_write() {
        let dir = tempfile::tempdir().unwrap();
        lay_out(&dir.path().join("user"), &GROUP);
        lay_out(&dir.path().join("user/app"), &GROUP);
        assert_eq!(home(dir.path(), Controller::Memory, "user/app"), Some("user/berth.slice".into()));
        assert_eq!(home(dir.path(), Controller::Cpu, "user/app"), None);

        lay_out(dir.path(), &[("user/cgroup.procs", "7\n")]);
        assert_eq!(home(dir.path(), Controller::Memory, "user/app"), None);
    }

    #[test]
    fn tasks_stay_within_what_systemd_has_delegated() {
        let dir = tempfile::tempdir().unwrap();
        for group in ["", "system", "system/agent.service", "system/agent.service/service"] {
            lay_out(&dir.path().join(group), &GROUP);
        }
        lay_out(dir.path(), &[("system/agent.service/cgroup.procs", "7\n")]);
        for own in ["system/agent.service", "system/agent.service/service"] {
            assert_eq!(home(dir.path(), Controller::Memory, own), Some("system/agent.service".into()));
        }
        lay_out(&dir.path().join("system").join(TASKS_UNIT), &GROUP);
        let chosen = home(dir.path(), Controller::Memory, "system/agent.service");
        assert_eq!(chosen, Some("system/berth-tasks.service".into()));
    }
}
