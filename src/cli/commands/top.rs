//! `berth top`.

use crate::api::{ClusterConsumption, Consumption, Kind, Name, Size};
use crate::cli::connect::Cluster;
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::{self, Notation, Table, note};
use crate::client::Call;
use crate::server::USAGE_PATH;

/// Show the CPU, memory and disk that tasks or nodes use now
///
/// A task's disk is what it has written outside its volumes. `berth get volumes` shows how full those are.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth top
  berth top job/db
  berth top nodes")]
pub struct Options {
    /// `jobs` or `nodes`, with a name if only one is wanted
    #[arg(value_name = "KIND[/NAME]", default_value = "jobs", num_args = 1..=2)]
    words: Vec<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Put the greatest user first
    #[arg(long, value_parser = ["cpu", "memory", "disk"])]
    sort_by: Option<String>,
    /// Print the figures as data
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Notation>,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let typed = options.words.join("/");
    let (kind, name) = typed.split_once('/').map_or((&*typed, None), |(kind, name)| (kind, Some(Name::new(name))));
    let is_of_nodes = match Kind::from_name(kind) {
        Some(Kind::Node) => true,
        Some(Kind::Job) => false,
        _ => return Err(bad_input("write `berth top jobs` or `berth top nodes`")),
    };
    let session = options.cluster.session()?;
    let call = Call::get(USAGE_PATH)
        .with_any("namespace", Some(&session.namespace).filter(|_| !options.all_namespaces))
        .with_any("node", name.as_ref().filter(|_| is_of_nodes));
    let ClusterConsumption { mut nodes, mut tasks, missing } = session.client.json(call).await?;
    missing.iter().for_each(out::warn);
    tasks.retain(|task| name.as_ref().is_none_or(|name| task.job == *name));
    let rank = |used: &Consumption| {
        std::cmp::Reverse(match options.sort_by.as_deref() {
            Some("cpu") => used.cpu_millis,
            Some("memory") => used.memory_bytes,
            Some(_) => used.disk_bytes.unwrap_or(0),
            None => 0,
        })
    };
    nodes.sort_by_key(|node| rank(&node.machine.used));
    tasks.sort_by_key(|task| (rank(&task.used), task.namespace.clone(), task.allocation.clone()));
    match options.output {
        Some(notation) => {
            notation.print(&if is_of_nodes { serde_json::json!(nodes) } else { serde_json::json!(tasks) })
        }
        None if is_of_nodes && nodes.is_empty() => note!("No nodes found."),
        None if is_of_nodes => {
            let mut table = Table::new(["NAME", "CPU", "CPU%", "MEMORY", "MEMORY%", "DISK", "DISK%"]);
            for node in nodes {
                let (machine, [cpu, memory, disk]) = (node.machine, cells(&node.machine.used));
                let of_cpu = share(Some(machine.used.cpu_millis), Some(machine.cores * 1000));
                let of_memory = share(Some(machine.used.memory_bytes), Some(machine.memory_size_bytes));
                table.row([
                    node.node.into(),
                    cpu,
                    of_cpu,
                    memory,
                    of_memory,
                    disk,
                    share(machine.used.disk_bytes, machine.disk_size_bytes),
                ]);
            }
            table.print();
        }
        None if tasks.is_empty() => note!("No running tasks found."),
        None => {
            let skipped = usize::from(!options.all_namespaces);
            let mut table = Table::new(
                ["NAMESPACE", "ALLOCATION", "TASK", "NODE", "CPU", "MEMORY", "DISK"].into_iter().skip(skipped),
            );
            for task in tasks {
                let names = [task.namespace, task.allocation, task.task, task.node].map(String::from);
                table.row(names.into_iter().chain(cells(&task.used)).skip(skipped));
            }
            table.print();
        }
    }
    Ok(())
}

const UNKNOWN: &str = "<unknown>";

fn cells(used: &Consumption) -> [String; 3] {
    let size = |bytes| Size::from_bytes(bytes).rounded();
    [format!("{}m", used.cpu_millis), size(used.memory_bytes), used.disk_bytes.map_or(UNKNOWN.into(), size)]
}

fn share(part: Option<u64>, whole: Option<u64>) -> String {
    let percent = part.zip(whole).and_then(|(part, whole)| part.saturating_mul(100).checked_div(whole));
    percent.map_or(UNKNOWN.into(), |percent| format!("{}%", percent.min(100)))
}
