//! A private network: a namespace for each machine, joined by a bridge. Nothing of it has a name or a route on the
//! host, and the kernel removes it when its last process and file are gone.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::{panic, thread};

use rustix::thread::{UnshareFlags, unshare_unsafe};

/// The hardware address of no interface.
const NOWHERE: &str = "02:00:00:00:00:00";

struct Machine {
    namespace: File,
    address: String,
}

impl Machine {
    fn namespace_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }
}

pub struct Network(BTreeMap<&'static str, Machine>);

impl Network {
    /// Runs `work` beside the bridge, from where it and all that it starts reach every machine, whatever is cut.
    pub fn around(machines: &[&'static str], work: impl FnOnce(Self) + Send) {
        in_new_namespace(|| work(Self::wire(machines)));
    }

    fn wire(names: &[&'static str]) -> Self {
        let here = |line: &str| ip(&mut Command::new("ip"), line);
        here("link add name switch up type bridge");
        here("address add 192.0.2.1/24 dev switch");
        let machines = names.iter().zip(2..).map(|(name, host)| {
            let namespace = in_new_namespace(|| File::open("/proc/thread-self/ns/net").unwrap());
            (*name, Machine { namespace, address: format!("192.0.2.{host}") })
        });
        let network = Self(machines.collect());
        for (name, machine) in &network.0 {
            let namespace = machine.namespace_path();
            here(&format!("link add name {name} master switch up type veth peer name eth0 netns {namespace}"));
            for line in [&format!("address add {}/24 dev eth0", machine.address), "link set eth0 up", "link set lo up"]
            {
                ip(&mut network.command(name, "ip"), line);
            }
        }
        network
    }

    pub fn address(&self, machine: &str) -> &str {
        &self.0[machine].address
    }

    /// The child is the program itself, so signals reach it.
    pub fn command(&self, machine: &str, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args([&format!("--net={}", self.0[machine].namespace_path()), "--", program]);
        // etcd would send its peers' traffic to a proxy that the environment names.
        command.env("NO_PROXY", "*").env("no_proxy", "*");
        command
    }

    /// Packets between them vanish. Neither side gets an error, as it would from a route or a closed port.
    pub fn cut(&self, machine: &str, others: &[&str]) {
        self.both_ways(machine, others, |to| format!("neighbour replace {to} dev eth0 lladdr {NOWHERE} nud permanent"));
    }

    pub fn join(&self, machine: &str, others: &[&str]) {
        self.both_ways(machine, others, |to| format!("neighbour delete {to} dev eth0"));
    }

    fn both_ways(&self, machine: &str, others: &[&str], line: impl Fn(&str) -> String) {
        for &other in others.iter().filter(|other| **other != machine) {
            for (from, to) in [(machine, other), (other, machine)] {
                ip(&mut self.command(from, "ip"), &line(self.address(to)));
            }
        }
    }
}

fn ip(command: &mut Command, line: &str) {
    let output = command.args(line.split(' ')).output().expect("ip and nsenter are on PATH");
    assert!(output.status.success(), "ip {line}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A namespace belongs to a thread, so the other tests keep the host's.
fn in_new_namespace<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let enter = || {
        // SAFETY: only unsharing the table of files is unsound.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("root may make network namespaces");
        work()
    };
    thread::scope(|scope| scope.spawn(enter).join().unwrap_or_else(|failure| panic::resume_unwind(failure)))
}
