//! Berth's own log, on standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::out;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// How Berth's own log is written
    #[arg(long, global = true, help_heading = "Logging", env = "BERTH_LOG_FORMAT", value_enum, default_value_t = Format::Text)]
    log_format: Format,
    /// error, warn, info, debug or trace [default: info for controller, agent and csi-local, else warn]
    #[arg(long, global = true, help_heading = "Logging", env = "BERTH_LOG", value_name = "LEVEL")]
    log_level: Option<Level>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Options {
    pub fn start(&self, default: Level) {
        let level = self.log_level.unwrap_or(default);
        // Libraries are limited to warnings, because at more verbose levels they log each frame, headers included.
        let filter = Targets::new().with_default(level.min(Level::WARN)).with_target("berth", level);
        let lines = tracing_subscriber::fmt::layer().with_writer(|| out::Stderr).log_internal_errors(false);
        let log = tracing_subscriber::registry().with(filter);
        match self.log_format {
            Format::Text => log.with(lines.with_target(false).with_ansi(out::is_stderr_styled())).init(),
            Format::Json => log.with(lines.json().flatten_event(true)).init(),
        }
    }
}
