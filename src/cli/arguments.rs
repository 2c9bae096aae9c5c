//! The list of commands, and the async runtime that each command runs on.

use super::commands::import;
use super::commands::{audit, label};
use super::commands::{port_forward, top};
use super::flag_order;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use tracing::Level;

use super::commands::{
    abandon, about, agent, apply, backup, check, controller, cp, create, delete, describe, dev, diff, disarm, drain,
    events, exec, get, jobs, logs, nodes, store, token, transfer, ui, undelete, wait, why,
};

use super::terminal::{exit, logging};

#[derive(Parser)]
#[command(name = "berth", bin_name = "berth", version, about, after_help = exit::HELP, max_term_width = 110)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(clap::Subcommand)]
enum Command {
    Dev(dev::Options),
    Apply(apply::Options),
    Diff(diff::Options),
    Validate(apply::Validate),
    Import(import::Options),
    Get(get::Options),
    Describe(describe::Options),
    Why(why::Options),
    Check(check::Options),
    Ui(ui::Options),
    Events(events::Options),
    Audit(audit::Options),
    Logs(logs::Options),
    Exec(exec::Options),
    PortForward(port_forward::Options),
    Top(top::Options),
    Cp(cp::Options),
    Wait(wait::Options),
    Create(create::Options),
    Label(label::Options),
    Delete(delete::Options),
    Undelete(undelete::Options),
    Scale(jobs::Scale),
    Run(jobs::RunJob),
    Rollout(jobs::Rollout),
    Move(transfer::Move),
    Backup(backup::Options),
    Restore(transfer::Restore),
    Refresh(backup::Refresh),
    /// Place nothing new on a node; what runs there stays
    #[command(after_help = "Examples:\n  berth cordon node-1 node-2")]
    Cordon(nodes::Nodes),
    Drain(drain::Options),
    /// End a node's cordon and its drain
    #[command(after_help = "Examples:\n  berth uncordon node-1")]
    Uncordon(nodes::Nodes),
    Fence(nodes::Fence),
    /// Let a fenced node take work again
    #[command(after_help = "Examples:\n  berth unfence node-2")]
    Unfence(nodes::Nodes),
    Disarm(disarm::Disarm),
    /// Let FencePolicies fence nodes again, after `berth disarm`
    #[command(after_help = "Examples:\n  berth arm")]
    Arm(disarm::Policies),
    Abandon(abandon::Options),
    Controller(controller::Options),
    Token(token::Options),
    Store(store::Options),
    Agent(agent::Options),
    CsiLocal(crate::csi_local::Options),
    Schema(about::Schema),
    Version(about::Version),
    Completions(about::Completions),
    #[command(hide = true)]
    Man(about::Man),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Dev(options) => dev::run(options).await,
            Self::Apply(options) => apply::run(options).await,
            Self::Diff(options) => diff::run(options).await,
            Self::Get(options) => get::run(options).await,
            Self::Describe(options) => describe::run(options).await,
            Self::Ui(options) => ui::run(options).await,
            Self::Why(options) => why::run(options).await,
            Self::Check(options) => check::run(options).await,
            Self::Events(options) => events::run(options).await,
            Self::Audit(options) => audit::run(options).await,
            Self::Label(options) => label::run(options).await,
            Self::Logs(options) => logs::run(options).await,
            Self::Exec(options) => exec::run(options).await,
            Self::PortForward(options) => port_forward::run(options).await,
            Self::Top(options) => top::run(options).await,
            Self::Cp(options) => cp::run(options).await,
            Self::Move(options) => transfer::relocate(options).await,
            Self::Backup(options) => backup::run(options).await,
            Self::Restore(options) => transfer::restore(options).await,
            Self::Refresh(options) => backup::refresh(options).await,
            Self::Wait(options) => wait::run(options).await,
            Self::Create(options) => create::run(options).await,
            Self::Delete(options) => delete::run(options).await,
            Self::Undelete(options) => undelete::run(options).await,
            Self::Drain(options) => drain::run(options).await,
            Self::Validate(options) => apply::validate(options),
            Self::Import(options) => import::run(&options),
            Self::Scale(options) => jobs::scale(options).await,
            Self::Run(options) => jobs::run(options).await,
            Self::Rollout(options) => jobs::rollout(options).await,
            Self::Cordon(options) => nodes::cordon(options).await,
            Self::Uncordon(options) => nodes::uncordon(options).await,
            Self::Fence(options) => nodes::fence(options).await,
            Self::Unfence(options) => nodes::unfence(options).await,
            Self::Disarm(options) => disarm::disarm(options).await,
            Self::Arm(options) => disarm::arm(options).await,
            Self::Abandon(options) => abandon::run(options).await,
            Self::Controller(options) => controller::run(options).await,
            Self::Token(options) => token::run(options).await,
            Self::Store(options) => store::run(options).await,
            Self::Agent(options) => agent::run(options).await,
            Self::CsiLocal(options) => crate::csi_local::run(options).await,
            Self::Schema(about::Schema) => about::schema(),
            Self::Version(options) => about::version(options).await,
            Self::Completions(options) => about::completions(&options),
            Self::Man(options) => about::man(&options),
        }
    }
}

pub fn main() -> ExitCode {
    let (name, arguments) = parse();
    let is_daemon = matches!(name.as_str(), "controller" | "agent" | "csi-local");
    arguments.logging.start(if is_daemon { Level::INFO } else { Level::WARN });
    let mut builder = match name.as_str() {
        "controller" | "dev" => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    exit::conclude(builder.enable_all().build().context("cannot start the runtime").and_then(|runtime| {
        let outcome = runtime.block_on(Box::pin(arguments.command.run()));
        // A read of standard input cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }))
}

/// Parses the command line, and returns the command's name with the arguments.
fn parse() -> (String, Arguments) {
    use clap::{CommandFactory, FromArgMatches};
    let command = Arguments::command();
    let words = flag_order::commands_first(&command, std::env::args_os().collect());
    let matches = command.get_matches_from(words);
    let name = matches.subcommand_name().unwrap_or_default().to_owned();
    (name, Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_of_every_command_are_consistent() {
        Arguments::command().debug_assert();
    }
}
