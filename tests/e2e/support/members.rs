//! Controllers that run their own etcd members.

use std::fs;

use rustix::process::Pid;

use super::site::{Site, until};

impl Site {
    /// The flags that give a controller's member free ports.
    pub fn member_ports(&mut self, name: &str) -> Vec<String> {
        ["client", "peer"].map(|side| format!("--etcd-{side}-port={}", self.port(&format!("{name}-{side}")))).into()
    }

    /// The process of the controller's member, while both run.
    pub fn member_of(&mut self, controller: &str) -> Option<Pid> {
        let parent = self.is_running(controller).then(|| self.pid(controller).as_raw_pid().to_string())?;
        fs::read_dir("/proc").unwrap().flatten().find_map(|process| {
            let stat = fs::read_to_string(process.path().join("stat")).ok()?;
            let [pid, "(etcd)", state, its_parent, ..] = *stat.split(' ').collect::<Vec<_>>() else { return None };
            Pid::from_raw(pid.parse().ok()?).filter(|_| its_parent == parent && state != "Z")
        })
    }

    /// Waits until `berth get controllers` gives these statuses, in the order of the names.
    #[track_caller]
    pub fn controllers_read(&self, statuses: &[&str]) {
        until(&format!("the controllers read {statuses:?}"), || {
            let table = self.attempt(&["get", "controllers"]).unwrap_or_default();
            table.lines().skip(1).filter_map(|row| row.split_whitespace().nth(1)).eq(statuses.iter().copied())
        });
    }
}
