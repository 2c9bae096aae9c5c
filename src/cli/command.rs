//! The list of commands, and the runtime that each gets.

use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use tracing::Level;

use super::*;

#[derive(Parser)]
#[command(name = "berth", version, about, after_help = exit::HELP, max_term_width = 110)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(clap::Subcommand)]
enum Command {
    CsiLocal(crate::local::Options),
    Version(about::Version),
    Completions(about::Completions),
    #[command(hide = true)]
    Man(about::Man),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::CsiLocal(options) => crate::local::run(options).await,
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

/// Also gives the command's name.
fn parse() -> (String, Arguments) {
    use clap::{CommandFactory, FromArgMatches};
    let matches = Arguments::command().get_matches_from(connect::after_command(std::env::args_os().collect()));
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
