//! Keeps the agent's unit startable when the cgroups of tasks are below that unit's own.
//!
//! systemd starts an agent in the unit's top group. The kernel refuses that while the group hands controllers down, so
//! they must be taken back whenever the agent ends. The next agent sets the limits again.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::cgroup_home;

/// Its input ends when the agent does, even if that is killed.
const TAKE_BACK: &str = r#"read -r _; echo -cpu -memory >"$1/cgroup.subtree_control""#;

/// Takes the controllers back when it is dropped, or when this process dies.
pub struct CgroupGuard(Child);

impl CgroupGuard {
    /// `None` if tasks' cgroups go anywhere else. Call this before any task starts.
    pub fn start() -> Option<Self> {
        let group = cgroup_home::own_group_if_home()?;
        let guard = Self::of(&group);
        guard.inspect_err(|error| tracing::warn!("cannot guard {group:?}, so a restart may fail: {error}")).ok()
    }

    fn of(group: &Path) -> std::io::Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", TAKE_BACK, "berth-guard"])
            .arg(group)
            .stdin(Stdio::piped())
            .spawn()
            .map(Self)
    }
}

impl Drop for CgroupGuard {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_controllers_are_taken_back_at_the_end() {
        let group = tempfile::tempdir().unwrap();
        let control = group.path().join("cgroup.subtree_control");
        let guard = CgroupGuard::of(group.path()).unwrap();
        assert!(!control.exists());
        drop(guard);
        assert_eq!(std::fs::read_to_string(control).unwrap(), "-cpu -memory\n");
    }
}
