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
    /// Measure single writes instead, in turn with this other build of berth
    #[arg(long, value_name = "BERTH")]
    writes: Option<PathBuf>,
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
        print(&[("Median".into(), writes::run(&options.berth, other, options.etcd).await?)]);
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
        let (mut figures, samples) =
            trial::run(&options.berth, scale, options.etcd, Duration::from_secs(options.patience)).await?;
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
        row(
            figure,
            values
                .map(|(_, value)| format!("{value:.*}", if *value >= 100.0 || value.fract() == 0.0 { 0 } else { 2 }))
                .collect(),
        );
    }
}
