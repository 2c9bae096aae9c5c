//! What the page shows of a record that no watch can deliver: what it uses now, and the end of its tasks' logs.

use serde::Serialize;

use crate::api::{AllocationSpec, ClusterConsumption, Consumption, Kind, Name, Ref, Size};
use crate::client::{self, Call, Client, path_of};
use crate::server::USAGE_PATH;

const LOG_LINES: u32 = 100;
const LOG_BYTES: usize = 64 << 10;

#[derive(Default, Serialize)]
pub struct Readings {
    usage: Vec<Titled>,
    logs: Vec<Titled>,
    /// Why something is missing.
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Titled {
    title: String,
    text: String,
}

pub async fn of(client: &Client, record: &Ref) -> Readings {
    let mut readings = Readings::default();
    if let Err(error) = fill(client, record, &mut readings).await {
        readings.notes.push(error.to_string());
    }
    readings
}

async fn fill(client: &Client, record: &Ref, readings: &mut Readings) -> client::Result<()> {
    let node = match record.kind {
        Kind::Node => Some(record.name.clone()),
        Kind::Job => None,
        Kind::Allocation => {
            let allocation = client.get::<AllocationSpec>(&record.key()).await?;
            for task in allocation.status.tasks.iter().filter(|task| task.started_at.is_some()) {
                let text = log(client, record, &task.name).await.unwrap_or_else(|error| error.to_string());
                readings.logs.push(Titled { title: task.name.to_string(), text });
            }
            Some(allocation.spec.node)
        }
        _ => return Ok(()),
    };
    let namespace = Some(&record.namespace).filter(|namespace| !namespace.is_empty());
    let call = Call::get(USAGE_PATH).with_any("node", node).with_any("namespace", namespace);
    let ClusterConsumption { nodes, tasks, missing } = client.json(call).await?;
    let machines = nodes.iter().filter(|_| record.kind == Kind::Node);
    readings.usage.extend(machines.map(|node| titled("The whole machine".into(), &node.machine.used)));
    let tasks = tasks.iter().filter(|task| match record.kind {
        Kind::Job => task.job == record.name,
        Kind::Allocation => task.allocation == record.name,
        _ => true,
    });
    readings.usage.extend(tasks.map(|task| titled(format!("{} · {}", task.allocation, task.task), &task.used)));
    readings.notes = missing;
    Ok(())
}

fn titled(title: String, used: &Consumption) -> Titled {
    let size = |bytes| Size::from_bytes(bytes).rounded();
    let disk = used.disk_bytes.map(|bytes| format!(", {} disk", size(bytes))).unwrap_or_default();
    Titled { title, text: format!("{}m CPU, {} memory{disk}", used.cpu_millis, size(used.memory_bytes)) }
}

async fn log(client: &Client, allocation: &Ref, task: &Name) -> client::Result<String> {
    let mut download =
        client.stream(Call::get(path_of(allocation) + "/log").with("task", task).with("tail", LOG_LINES)).await?;
    let mut end = Vec::new();
    while let Some(chunk) = download.chunk().await? {
        end.extend_from_slice(&chunk);
        end.drain(..end.len().saturating_sub(LOG_BYTES));
    }
    Ok(String::from_utf8_lossy(&end).into_owned())
}
