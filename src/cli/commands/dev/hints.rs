//! What to try next, in commands that work when pasted into another terminal.

use std::path::Path;

use super::story::nodes_of;
use crate::api::{DEFAULT_NAMESPACE, JobSpec, NodeSpec, plugin_of};
use crate::cli::terminal::out::{Line, Table, Tone};
use crate::client::{self, Mirror};
use crate::words::quoted;

pub fn hints(mirror: &Mirror, kubeconfig: &Path, is_ready: bool) -> Vec<Line> {
    let berth = program();
    let mut table = Table::default();
    let mut hint = |command: String, what: &str| {
        table.row([
            Line::new(Tone::Accent, format_args!("  {berth} {command}")),
            Line::new(Tone::Faint, format_args!("# {what}")),
        ]);
    };
    hint("get all".into(), "everything in the cluster");
    let jobs = mirror.all::<JobSpec>().filter(|job| job.metadata.namespace == DEFAULT_NAMESPACE);
    match jobs.min_by_key(|job| (job.is_ready(), plugin_of(&job.spec.tasks).is_some())) {
        None => hint("apply -f FILE".into(), "run something"),
        Some(job) if !is_ready => hint(format!("why {}", job.reference()), "what it waits for"),
        Some(job) => {
            hint(format!("logs {} -f", job.reference()), "its output");
            if let Some(node) = nodes_of(mirror, job).first().filter(|_| mirror.all::<NodeSpec>().count() > 1) {
                hint(format!("drain {node}"), "move it to another node, data and all");
                hint(format!("uncordon {node}"), "bring that node back");
            }
        }
    }
    let mut lines = vec![Line::from("In another terminal, try:")];
    let found = std::env::var_os("BERTH_CONFIG")
        .map(Into::into)
        .or_else(|| Some(client::default_data_dir()?.join("kubeconfig")));
    if found.and_then(|found| found.canonicalize().ok()) != kubeconfig.canonicalize().ok() {
        lines.push(Line::new(
            Tone::Accent,
            format_args!("  export BERTH_CONFIG={}", quoted(&kubeconfig.to_string_lossy())),
        ));
    }
    lines.extend(table.take_lines());
    lines.push("Ctrl-C stops the cluster and keeps its data.".into());
    lines
}

/// How to call this program: `berth` if `PATH` leads to it, and otherwise its path.
fn program() -> String {
    let Ok(this) = std::env::current_exe() else { return "berth".into() };
    let path = std::env::var_os("PATH").unwrap_or_default();
    if std::env::split_paths(&path).find_map(|folder| folder.join("berth").canonicalize().ok()).as_ref() == Some(&this)
    {
        return "berth".into();
    }
    let nearby = std::env::current_dir().ok().and_then(|here| Some(Path::new(".").join(this.strip_prefix(here).ok()?)));
    quoted(&nearby.unwrap_or(this).to_string_lossy())
}
