//! The benchmark behind `hack/bench`: the real controller, store, TLS and API against simulated nodes.

mod baseline;
mod data;
mod fleet;
mod rig;
mod trial;
mod writes;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use trial::{Figures, Scale};

// The simulated nodes share the cores with the controller, so they get the allocator that real agents have.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures a controller at fractions of 5,000 nodes, 150,000 allocations and 50,000 attached volumes
#[derive(Parser)]
struct Options {
    /// The release build of berth
    #[arg(long)]
    berth: PathBuf,
    /// Run on a one-member etcd from PATH, and measure etcd alone as well
    #[arg(long)]
    etcd: bool,
    /// Measure moves and backups instead: all cases, or those whose names begin so. It needs root, rsync, restic and xfsprogs
    #[arg(long, num_args = 0..=1, default_missing_value = "", value_name = "CASE")]
    data: Option<String>,
    /// Measure single writes instead, in turn with a controller that keeps no audit trail, or with this other build of berth
    #[arg(long, num_args = 0..=1, value_name = "BERTH")]
    writes: Option<Option<PathBuf>>,
    /// Measure this other build of berth first, at each size, and print the ratios to it
    #[arg(long, value_name = "BERTH")]
    against: Option<PathBuf>,
    /// Give up on a size after this many seconds
    #[arg(long, default_value_t = 900)]
    patience: u64,
    /// What to divide the full size by
    #[arg(default_values = ["100", "10", "1"], value_parser = clap::builder::PossibleValuesParser::new(["100", "10", "1"]))]
    one_in: Vec<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let mut columns = Vec::new();
    if let Some(other) = &options.writes {
        print(&[("Median".into(), writes::run(&options.berth, other.as_deref(), options.etcd).await?)]);
        return Ok(());
    }
    if let Some(chosen) = &options.data {
        for case in data::CASES.iter().filter(|case| case.name.starts_with(chosen)) {
            eprintln!("{}", case.name);
            columns.push((case.name.into(), data::run(&options.berth, case).await?));
        }
        print(&columns);
        return Ok(());
    }
    for one_in in &options.one_in {
        let scale = Scale::one_in(one_in.parse()?);
        eprintln!("{} nodes, {} allocations, {} volumes", scale.nodes, scale.allocations, scale.volumes);
        let run = async |berth| trial::run(berth, scale, options.etcd, Duration::from_secs(options.patience)).await;
        if let Some(other) = &options.against {
            let (theirs, ours) = (run(other).await?.0, run(&options.berth).await?.0);
            let ratios =
                ours.iter().zip(&theirs).map(|((figure, ours), (_, theirs))| (*figure, ours / theirs)).collect();
            columns.extend([
                ("Other".into(), theirs),
                (format!("{} nodes", scale.nodes), ours),
                ("Ratio".into(), ratios),
            ]);
            continue;
        }
        let (mut figures, samples) = run(&options.berth).await?;
        if options.etcd {
            figures.extend(baseline::run(scale, &samples).await?);
        }
        columns.push((format!("{} nodes", scale.nodes), figures));
    }
    print(&columns);
    Ok(())
}

fn print(columns: &[(String, Figures)]) {
    let row = |first: &str, cells: Vec<String>| {
        println!("| {first:52} | {} |", cells.iter().map(|cell| format!("{cell:>10}")).collect::<Vec<_>>().join(" | "))
    };
    row("Figure", columns.iter().map(|(heading, _)| heading.clone()).collect());
    row("---", vec!["---:".into(); columns.len()]);
    for (at, (figure, _)) in columns.iter().take(1).flat_map(|(_, figures)| figures).enumerate() {
        let values = columns.iter().filter_map(|(_, figures)| figures.get(at));
        row(figure, values.map(|(_, value)| cell(*value)).collect());
    }
}

fn cell(value: f64) -> String {
    match value {
        // A ratio of two figures that are both zero.
        _ if value.is_nan() => String::new(),
        _ if value >= 100.0 || value.fract() == 0.0 => format!("{value:.0}"),
        _ => format!("{value:.2}"),
    }
}
