//! The machines' power, which both the faults and Berth's own fence agent work.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::fleet::{Fleet, NODES};
use crate::support::site::until;

/// A node that is cut off gets this long to show that it still writes.
const SWITCH_TAKES: Duration = Duration::from_millis(1500);
/// A machine that Berth has switched off, but no longer had cause to fence, is turned on by hand after this long.
const OPERATOR_COMES_AFTER: Duration = Duration::from_secs(20);

impl Fleet {
    pub fn cut_power(&self, node: &str) {
        let mut site = self.site.lock();
        if !self.switches.is_off(node) {
            site.power_off(node);
            self.switches.set(node, false);
        }
    }

    pub fn restore_power(&self, node: &str) {
        let mut site = self.site.lock();
        if self.switches.is_off(node) {
            site.start_again(node);
            // The next loss of power needs that.
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
            let journal = site.path(&format!("{node}/journal"));
            until("the journal names the boot", || std::fs::read_to_string(&journal).unwrap().contains(boot.trim()));
            self.switches.set(node, true);
        }
    }

    pub fn kill(&self, daemon: &str) {
        let mut site = self.site.lock();
        if !self.switches.is_off(daemon) {
            assert!(site.is_running(daemon), "{daemon} exited by itself");
            site.end(daemon, Signal::KILL);
        }
    }

    /// Its machine may have been switched off, and even on again, since it was killed.
    pub fn revive(&self, daemon: &str) {
        let mut site = self.site.lock();
        if !self.switches.is_off(daemon) && !site.is_running(daemon) {
            site.start_again(daemon);
        }
    }

    pub fn signal(&self, daemon: &str, signal: Signal) {
        let site = self.site.lock();
        if !self.switches.is_off(daemon) {
            site.signal(daemon, signal);
        }
    }

    /// Does what the fence agent asks for, until `is_over`.
    pub fn work_switches(&self, is_over: impl Fn() -> bool) {
        let mut asked_off = BTreeMap::new();
        let mut switched_off = BTreeMap::new();
        while !is_over() {
            for node in NODES {
                if self.switches.take_request("off", node) {
                    asked_off.entry(node).or_insert_with(Instant::now);
                }
                if asked_off.get(node).is_some_and(|at| at.elapsed() > SWITCH_TAKES) {
                    eprintln!("{:.3} Berth switches {node} off", jiff::Timestamp::now());
                    self.cut_power(node);
                    asked_off.remove(node);
                    switched_off.insert(node, Instant::now());
                }
                let is_forgotten = switched_off.get(node).is_some_and(|at| at.elapsed() > OPERATOR_COMES_AFTER);
                if self.switches.take_request("on", node) || is_forgotten {
                    self.restore_power(node);
                    switched_off.remove(node);
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
