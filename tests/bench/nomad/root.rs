//! The benchmark behind `hack/bench --nomad`: the same trials on Berth and on Nomad, with the same CSI driver.

mod berth_cluster;
#[allow(dead_code, reason = "the plugin and the tests use the rest")]
#[path = "../../e2e/support/cloud.rs"]
mod cloud;
mod cluster;
mod host;
mod nomad_cluster;
mod sandbox;
mod table;
mod trials;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use berth_cluster::Berth;
use clap::{Parser, ValueEnum};
use cluster::{Site, System};
use host::Image;
use nomad_cluster::Nomad;
use sandbox::Order;
use tokio::signal::unix::{SignalKind, signal};
use trials::{Figure, Trial};

/// Measures Berth beside the Nomad on PATH. It needs root
#[derive(Parser)]
#[command(bin_name = "hack/bench --nomad")]
struct Options {
    /// The release build of berth
    #[arg(long)]
    berth: PathBuf,
    /// The test plugin
    #[arg(long)]
    plugin: PathBuf,
    /// The rows to measure [default: all]
    #[arg(value_name = "ROW")]
    trials: Vec<Trial>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match sandbox::enter() {
        Ok(Some(order)) => measure(order).await,
        Ok(None) => compare(Options::parse()).await,
        Err(error) => Err(error),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("hack/bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs each trial on each system, in a sandbox of its own, and prints the rows as they come.
async fn compare(options: Options) -> anyhow::Result<()> {
    let trials = if options.trials.is_empty() { Trial::value_variants() } else { &options.trials };
    ensure!(rustix::process::geteuid().is_root(), "--nomad needs root, for namespaces and for Nomad's exec driver");
    let nomad = host::find("nomad")?;
    let busybox = host::find_busybox()?;
    host::find("unshare")?;
    host::find("ip")?;
    let real = |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot use {}", path.display()));
    let (berth, plugin) = (real(&options.berth)?, real(&options.plugin)?);

    // From here on there are things to remove, so a signal must not simply end the process.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let image = trials.contains(&Trial::Container).then(|| Image::import(&busybox)).transpose()?;
    let mut run = async |trial: Trial, system: System, program: &PathBuf| -> anyhow::Result<Vec<Figure>> {
        let site = Site {
            folder: std::env::temp_dir().canonicalize()?.join(format!("berth-nomad-{}", std::process::id())),
            program: program.clone(),
            plugin: plugin.clone(),
            busybox: busybox.clone(),
            container: image.as_ref().filter(|_| trial == Trial::Container).map(|image| image.container.clone()),
        };
        let signalled = async {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        sandbox::run(&Order { trial, system, site }, signalled).await
    };

    table::print_head(&host::nomad_version(&nomad)?);
    for &trial in trials {
        let of_berth = run(trial, System::Berth, &berth).await?;
        let of_nomad = run(trial, System::Nomad, &nomad).await?;
        table::print_rows(&of_berth, &of_nomad);
    }
    Ok(())
}

/// Runs one trial on one system, inside the sandbox.
async fn measure(Order { trial, system, site }: Order) -> anyhow::Result<()> {
    let figures = match system {
        System::Berth => trials::run::<Berth>(trial, &site).await?,
        System::Nomad => trials::run::<Nomad>(trial, &site).await?,
    };
    // Nomad's breaches are its own affair, but a figure that Berth got by breaking a rule is worthless.
    if let (System::Berth, Some(breach)) = (system, site.cloud().violations().first()) {
        bail!("Berth broke a rule of CSI: {breach}");
    }
    println!("{}", serde_json::to_string(&figures)?);
    Ok(())
}
