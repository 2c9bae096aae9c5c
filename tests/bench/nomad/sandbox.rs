//! Runs one trial in new network, mount and process namespaces. Nothing in them can reach another machine, and their
//! end stops every task and removes every mount. Containers belong to the host's engine, and so are outside them.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use anyhow::{Context, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::cluster::{SOON, Site, System, until};
use crate::host;
use crate::trials::{Figure, Trial};

/// Hands the order to the copy of this program that runs inside.
const ORDER_VARIABLE: &str = "BERTH_BENCH_ORDER";

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub trial: Trial,
    pub system: System,
    pub site: Site,
}

/// Gives up when `signalled` ends. A trial that fails leaves its folder, for the logs.
pub async fn run(order: &Order, signalled: impl Future<Output = ()>) -> anyhow::Result<Vec<Figure>> {
    let folder = &order.site.folder;
    fs::create_dir(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let earlier_cgroups = host::nomad_cgroups();

    let mut command = Command::new("unshare");
    // The shell is the first process, and so reaps the orphans.
    command.args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", r#""$0"; exit"#]).arg(std::env::current_exe()?);
    // The user's variables could point either system at a real cluster.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("TMPDIR", folder);
    command.env(ORDER_VARIABLE, serde_json::to_string(order)?);
    // Ctrl-C must reach only this process, which cleans up.
    command.process_group(0).stdin(Stdio::null());
    // SAFETY: one system call, which takes no lock and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let (mut answer, writer) = std::io::pipe()?;
    let mut sandbox = command.stdout(writer).spawn().context("cannot start unshare")?;
    // It holds the other end of the pipe.
    drop(command);

    let status = tokio::select! {
        status = sandbox.wait() => Some(status?),
        () = signalled => None,
    };
    if status.is_none() {
        sandbox.kill().await?;
    }
    let mut figures = String::new();
    answer.read_to_string(&mut figures)?;

    let has_failed = status.is_some_and(|status| !status.success());
    // It is repeated because processes that were killed take a moment to go.
    let clean_up = async || {
        if let Some(container) = &order.site.container {
            host::remove_containers(&container.image)?;
        }
        if !has_failed {
            fs::remove_dir_all(folder)?;
        }
        Ok(Some(()))
    };
    until("all that the trial made is removed", SOON, clean_up).await?;
    host::remove_nomad_cgroups(&earlier_cgroups).await;
    ensure!(!has_failed, "the trial failed on {:?}; its logs are in {}", order.system, folder.display());
    ensure!(status.is_some(), "interrupted");
    Ok(serde_json::from_str(&figures)?)
}

/// The order, if this is the copy that runs inside. It leaves the machine's network itself, so that no way of starting
/// it can put Nomad there.
pub fn enter() -> anyhow::Result<Option<Order>> {
    let Ok(order) = std::env::var(ORDER_VARIABLE) else { return Ok(None) };
    // SAFETY: only unsharing the table of files is unsafe. The runtime has this one thread, so all its work moves.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("cannot make a network namespace")?;
    host::output(std::process::Command::new("ip").args(["link", "set", "lo", "up"]))?;
    Ok(Some(serde_json::from_str(&order)?))
}
