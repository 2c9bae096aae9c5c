//! `berth check`.

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::api::{Kind, Name, Size, Span};
use crate::check::{Check, Report, Settings, Step, Verdict};
use crate::cli::connect::Cluster;
use crate::cli::select;
use crate::cli::terminal::exit::Exit;
use crate::cli::terminal::out::{self, Line, Notation, Table, Tone, note, say};

/// The code of a program that SIGINT has ended.
const INTERRUPTED: u8 = 130;
/// The code with which every command says that the cluster was out of reach.
const OUTAGE: u8 = 3;

/// Find out whether a plugin and its storage really work
///
/// It makes volumes and small process tasks in a namespace of its own, writes data and reads it back, and removes all
/// that it made, after Ctrl-C too. It exits with 1 if a case fails. A Secret that is named without a namespace is taken
/// from the one that -n gives.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth check plugin/nfs
  berth check plugin/hetzner --capacity 10Gi -o junit > check.xml
  berth check plugin/cephfs --disruptive")]
pub struct Options {
    /// plugin/NAME, or just NAME
    #[arg(value_name = "PLUGIN", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// The size of each volume. Up to 16 exist at once, and two grow to twice this
    #[arg(long, default_value = "128Mi", value_name = "SIZE", value_parser = capacity)]
    capacity: Size,
    /// A parameter for each volume, over the Plugin's volumeDefaults; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    parameter: Vec<(String, String)>,
    /// A mutable parameter to set on a mounted volume; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    mutable_parameter: Vec<(String, String)>,
    /// The Secret for every call [default: those of the Plugin's defaults]
    #[arg(long, value_name = "NAME")]
    secret: Option<Name>,
    /// Also restart the plugin on one node, and fill that node's slots. Its other volumes may be disturbed
    #[arg(long)]
    disruptive: bool,
    /// How long each wait within a case may last
    #[arg(long, default_value = "2m", value_name = "DURATION", value_parser = step_timeout)]
    timeout: Span,
    /// Print this in place of the table
    #[arg(short, long, value_enum)]
    output: Option<Format>,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
    Junit,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

fn capacity(text: &str) -> Result<Size, String> {
    let size: Size = text.parse()?;
    if size.bytes() < 16 << 20 {
        Err("the least is 16Mi; a number without a unit counts bytes".into())
    } else {
        Ok(size)
    }
}

fn step_timeout(text: &str) -> Result<Span, String> {
    let span: Span = text.parse()?;
    if span < Span::seconds(1) { Err("the least is 1s".into()) } else { Ok(span) }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.cluster.session()?;
    let settings = Settings {
        plugin: select::one(&options.words, &[Kind::Plugin], &session.namespace)?.name,
        capacity: options.capacity,
        parameters: options.parameter.into_iter().collect(),
        mutable_parameters: options.mutable_parameter.into_iter().collect(),
        secret: options.secret,
        secrets_namespace: session.namespace,
        is_disruptive: options.disruptive,
        step_timeout: options.timeout,
    };
    let check = Check::prepare(&session.client, settings).await?;
    let namespace = check.namespace();
    let by_hand = format!("to remove what is left, run `berth delete jobs,volumes,snapshots --all -n {namespace}`");
    note!("checking in the namespace {namespace}");

    let interrupt = CancellationToken::new();
    let tell = |step: &Step| out::eprint(&Line::from(format!("{} ", step.name)).then(verdict(step)));
    let report = tokio::select! {
        // The handlers must be in place before anything is made.
        biased;
        twice = interrupted_twice(&interrupt) => {
            twice?;
            note!("{by_hand}");
            return Err(Exit::Silent(INTERRUPTED).into());
        }
        report = check.run(&interrupt, tell) => report?,
    };
    match options.output {
        None => print_table(&report),
        Some(Format::Json) => Notation::Json.print(&serde_json::to_value(&report)?),
        Some(Format::Junit) => out::raw(&report.to_junit()?),
    }
    if check.has_left_records() {
        note!("{by_hand}");
    }
    match (interrupt.is_cancelled(), report.count(Verdict::Failed)) {
        (true, _) => Err(Exit::Silent(INTERRUPTED).into()),
        (false, _) if check.has_met_an_outage() => Err(Exit::Silent(OUTAGE).into()),
        (false, 0) => Ok(()),
        (false, _) => Err(Exit::Silent(1).into()),
    }
}

/// Cancels `interrupt` at the first signal, and returns at the second.
async fn interrupted_twice(interrupt: &CancellationToken) -> anyhow::Result<()> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let mut keyboard = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let mut hang_up = listen(SignalKind::hangup())?;
    loop {
        let is_insistent = tokio::select! {
            _ = keyboard.recv() => true,
            _ = terminate.recv() => true,
            // A terminal that closes may send this more than once.
            _ = hang_up.recv() => false,
        };
        if interrupt.is_cancelled() && is_insistent {
            return Ok(());
        }
        interrupt.cancel();
        note!("removing what the check has made; interrupt again to leave it");
    }
}

fn verdict(step: &Step) -> Line {
    match step.verdict {
        Verdict::Passed => Line::new(Tone::Good, "passed"),
        Verdict::Skipped => Line::new(Tone::Faint, "skipped"),
        Verdict::Failed => Line::new(Tone::Bad, "FAILED"),
    }
}

fn print_table(report: &Report) {
    let mut table = Table::new(["CASE", "RESULT", "TIME", "DETAIL"]);
    for step in &report.steps {
        table.row([step.name.into(), verdict(step), format!("{:.1}s", step.seconds).into(), Line::from(&step.message)]);
    }
    table.print();
    let [passed, skipped, failed] = [Verdict::Passed, Verdict::Skipped, Verdict::Failed].map(|it| report.count(it));
    let Report { provider, version, seconds, .. } = report;
    say!("{provider} {version}: {passed} passed, {skipped} skipped, {failed} failed, in {seconds:.1}s");
}
