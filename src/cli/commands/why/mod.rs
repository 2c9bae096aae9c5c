//! `berth why`.

#[cfg(test)]
mod tests;

use crate::api::{DEFAULT_NAMESPACE, Name};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::{self, Line, Notation, Tone};
use crate::cli::terminal::time::from_now;
use crate::why::answer::{Answer, Chain, ExplainedHop, Severity};
use crate::why::investigate;

/// Explain what a record waits for, down to the cause, and what would end the wait
///
/// It exits with 0 whenever it has an answer, even if that is that nothing is waited for.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth why job/db
  berth why volume/db-data-0
  berth why node/node-2")]
pub struct Options {
    #[arg(value_name = "KIND/NAME", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// Print the answer as data
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Notation>,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let record = select::one(&options.words, &[], &namespace)?;
    // The user will type the advised commands without this command's --namespace, so they must name any namespace other
    // than the kubeconfig's.
    let home = options.cluster.config()?.namespace.clone().unwrap_or(Name::new_static(DEFAULT_NAMESPACE));
    let Some(answer) = investigate(&client, &record, &home).await? else {
        // Fetch the record, so that a missing one is reported with the server's own error.
        client.object(&record).await?;
        anyhow::bail!("{record} has only just been created; ask again");
    };
    match options.output {
        Some(notation) => notation.print(&serde_json::to_value(&answer)?),
        None => lines(&answer).iter().for_each(out::print),
    }
    Ok(())
}

fn lines(answer: &Answer) -> Vec<Line> {
    answer.chains.iter().map(chain_lines).collect::<Vec<_>>().join(&Line::default())
}

fn chain_lines(chain: &Chain) -> Vec<Line> {
    let mut lines: Vec<_> = chain.steps.iter().enumerate().flat_map(|(depth, hop)| hop_lines(depth, hop)).collect();
    if let Some(cause) = &chain.cause {
        lines.extend([Line::default(), Line::new(Tone::Strong, "Cause: ").and(Tone::Plain, cause)]);
    }
    lines.extend(chain.notes.iter().map(|note| Line::from(format!("  {note}"))));
    if !chain.remedies.is_empty() {
        lines.extend([Line::default(), Line::new(Tone::Strong, "What to do:")]);
    }
    for remedy in &chain.remedies {
        lines.push(Line::from(format!("  {}", remedy.text)));
        lines.extend(remedy.command.iter().map(|command| Line::from("    ").and(Tone::Accent, command)));
    }
    // Line ends become spaces, so that a plugin's message cannot pass for a line of the explanation.
    lines.into_iter().map(|line| line.fitted(usize::MAX)).collect()
}

fn hop_lines(depth: usize, hop: &ExplainedHop) -> Vec<Line> {
    let branch = if depth == 0 { String::new() } else { format!("{}└─ ", "   ".repeat(depth - 1)) };
    let tone = match hop.severity {
        Severity::Good => Tone::Good,
        Severity::Resting => Tone::Plain,
        Severity::Waiting => Tone::Waiting,
        Severity::Bad => Tone::Bad,
    };
    let mut head = Line::new(Tone::Faint, branch).and(Tone::Strong, &hop.record).and(tone, format!("  {}", hop.state));
    let context: Vec<_> =
        hop.facts.iter().cloned().chain(hop.since.map(|since| format!("since {}", from_now(since)))).collect();
    if !context.is_empty() {
        head = head.and(Tone::Faint, format!("  ({})", context.join(", ")));
    }
    let detail =
        |label: &str, text: &str| Line::from("   ".repeat(depth + 1)).and(Tone::Faint, label).and(Tone::Plain, text);
    let mut lines = vec![head];
    lines.extend(hop.message.iter().map(|message| detail("", message)));
    lines.extend(hop.last_error.iter().map(|error| detail("the plugin's last error: ", error)));
    lines.extend(hop.retry_at.map(|time| detail("next try: ", &format!("{} ({time})", from_now(time)))));
    lines
}
