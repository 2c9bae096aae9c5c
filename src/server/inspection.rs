//! What the leader learns by asking the nodes: what they and their tasks use, and the last logs of tasks that are gone.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use futures::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::authorise::{Caller, Target, Verb, authorise};
use super::error::{ApiError, Result};
use super::gauges::OPEN_METRICS;
use super::streams::Streams;
use crate::api::{
    Allocation, AllocationId, ClusterConsumption, Consumption, Key, Kind, LastLog, LastLogs, Measurement, Name,
    NodeConsumption, TaskConsumption, TaskState, TunnelPurpose, TunnelRequest, Uid,
};
use crate::link::Frame;

pub const USAGE_PATH: &str = "/berth/v1/usage";
pub const LAST_LOGS_PATH: &str = "/berth/v1/last-logs";
/// This is within the 10 s that Prometheus gives a scrape.
const TIME_LIMIT: Duration = Duration::from_secs(8);
const NODES_AT_ONCE: usize = 512;
const ANSWER_BYTES: usize = 64 << 20;

pub(super) fn routes() -> Router<Arc<Streams>> {
    Router::new()
        .route(USAGE_PATH, get(usage))
        .route("/metrics/usage", get(usage))
        .route(&format!("{LAST_LOGS_PATH}/{{namespace}}/{{name}}"), get(last_logs))
}

#[derive(Deserialize)]
struct Wanted {
    namespace: Option<Name>,
    node: Option<Name>,
}

async fn usage(
    State(streams): State<Arc<Streams>>,
    Extension(caller): Extension<Caller>,
    Query(wanted): Query<Wanted>,
    request: Request,
) -> Result<Response> {
    let namespace = wanted.namespace.or(caller.namespace.clone());
    authorise(&caller, Verb::Read, Target::Records { kind: Kind::Allocation, namespace: namespace.as_deref() })?;
    if let Some(leader) = streams.hub.leader_elsewhere().await {
        return streams.forward(&leader, request).await;
    }
    let used = measure(&streams, &caller, namespace, wanted.node).await;
    Ok(match request.uri().path() {
        USAGE_PATH => Json(used).into_response(),
        _ => ([(http::header::CONTENT_TYPE, OPEN_METRICS)], as_metrics(&used)).into_response(),
    })
}

async fn measure(
    streams: &Streams,
    caller: &Caller,
    namespace: Option<Name>,
    only: Option<Name>,
) -> ClusterConsumption {
    let running_on = |node: &Name| -> Vec<(Arc<Allocation>, Name)> {
        let view = streams.cluster.view();
        let here = view.allocations_on_node(&Key::global(node.clone())).iter();
        let wanted = here.filter(|it| namespace.as_ref().is_none_or(|namespace| it.metadata.namespace == *namespace));
        let tasks = wanted.flat_map(|it| it.status.tasks.iter().map(move |task| (it, task)));
        tasks
            .filter(|(_, task)| task.state == TaskState::Running)
            .map(|(it, task)| (it.clone(), task.name.clone()))
            .collect()
    };
    let give_up = Instant::now() + TIME_LIMIT;
    let nodes = all_nodes(streams).into_iter().filter(|node| only.as_ref().is_none_or(|only| only == node));
    let mut answers = futures::stream::iter(nodes)
        .map(|node| async move {
            let running = running_on(&node);
            let tasks = running.iter().map(|(allocation, task)| (allocation.id(), task.clone())).collect();
            let answer = ask::<Measurement>(streams, caller, &node, TunnelPurpose::Measure { tasks }, give_up).await;
            (node, running, answer)
        })
        .buffered(NODES_AT_ONCE);
    let mut all = ClusterConsumption::default();
    while let Some((node, running, answer)) = answers.next().await {
        let Ok(Measurement { machine, tasks }) = answer.map_err(|why| all.missing.push(why)) else { continue };
        all.tasks.extend(running.into_iter().zip(tasks).filter_map(|((allocation, task), used)| {
            let Key { namespace, name } = allocation.key();
            Some(TaskConsumption {
                namespace,
                job: allocation.spec.job.clone(),
                allocation: name,
                task,
                node: node.clone(),
                used: used?,
            })
        }));
        all.nodes.push(NodeConsumption { node, machine });
    }
    all
}

async fn last_logs(
    State(streams): State<Arc<Streams>>,
    Extension(caller): Extension<Caller>,
    Path((namespace, name)): Path<(Name, Name)>,
    request: Request,
) -> Result<Response> {
    authorise(&caller, Verb::ReadLogs, Target::Records { kind: Kind::Allocation, namespace: Some(&namespace) })?;
    if let Some(leader) = streams.hub.leader_elsewhere().await {
        return streams.forward(&leader, request).await;
    }
    let (streams, caller, of, give_up) = (&*streams, &caller, &Key::new(namespace, name), Instant::now() + TIME_LIMIT);
    let ask = |node: Name| async move {
        ask::<Vec<LastLog>>(streams, caller, &node, TunnelPurpose::LastLogs { of: of.clone() }, give_up).await
    };
    let mut answers = futures::stream::iter(all_nodes(streams)).map(ask).buffered(NODES_AT_ONCE);
    let mut all = LastLogs::default();
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(logs) => all.logs.extend(logs),
            Err(why) => all.missing.push(why),
        }
        all.logs.sort_by_key(|log| log.removed);
        all.logs.drain(..all.logs.len().saturating_sub(MOST_LOGS));
    }
    Ok(Json(all).into_response())
}

/// The newest are kept.
const MOST_LOGS: usize = 200;

fn all_nodes(streams: &Streams) -> Vec<Name> {
    streams.cluster.view().nodes.iter().map(|node| node.name().clone()).collect()
}

/// The error names the node.
async fn ask<T: DeserializeOwned>(
    streams: &Streams,
    caller: &Caller,
    node: &Name,
    purpose: TunnelPurpose,
    give_up: Instant,
) -> Result<T, String> {
    let exchange = async {
        streams.check_inspection(node, "this")?;
        let _share = streams.open_streams.take_in(node, caller)?;
        let request = TunnelRequest { allocation: AllocationId::new(Uid::default()), task: Name::default(), purpose };
        let mut tunnel = streams.hub.tunnel(node, request).await.map_err(ApiError::unavailable)?;
        let mut answer = Vec::new();
        loop {
            match tunnel.incoming.recv().await {
                Some(Frame::Stdout(data)) if answer.len() < ANSWER_BYTES => answer.extend(data),
                Some(Frame::Exit(_)) => return serde_json::from_slice(&answer).map_err(ApiError::internal),
                Some(Frame::Error(why)) => return Err(ApiError::unavailable(why)),
                _ => return Err(ApiError::unavailable("its stream broke")),
            }
        }
    };
    let answer = timeout_at(give_up, exchange).await.unwrap_or(Err(ApiError::unavailable("it did not answer in time")));
    answer.map_err(|why| format!("node/{node} is left out: {why}"))
}

/// Names of records need no escaping.
fn as_metrics(used: &ClusterConsumption) -> String {
    let of_task = |TaskConsumption { namespace, job, allocation, task, node, used }: &TaskConsumption| {
        (
            format!(r#"namespace="{namespace}",name="{job}",allocation="{allocation}",task="{task}",node="{node}""#),
            *used,
        )
    };
    let tasks: Vec<_> = used.tasks.iter().map(of_task).collect();
    let nodes: Vec<_> = used.nodes.iter().map(|it| (format!(r#"node="{}""#, it.node), it.machine)).collect();
    let mut text = String::new();
    let mut family = |name: &str, samples: &mut dyn Iterator<Item = (&String, Option<f64>)>| {
        let (base, r#type) = name.strip_suffix("_total").map_or((name, "gauge"), |base| (base, "counter"));
        // Writing to a string cannot fail.
        let _ = writeln!(text, "# TYPE berth_{base} {type}");
        for (labels, value) in samples.filter_map(|(labels, value)| Some((labels, value?))) {
            let _ = writeln!(text, "berth_{name}{{{labels}}} {value}");
        }
    };
    type Figure = fn(&Consumption) -> Option<f64>;
    let figures: [(&str, Figure); 3] = [
        ("cpu_seconds_total", |used| Some(used.cpu_seconds)),
        ("memory_bytes", |used| Some(used.memory_bytes as f64)),
        ("disk_bytes", |used| Some(used.disk_bytes? as f64)),
    ];
    for (name, figure) in figures {
        family(&format!("task_{name}"), &mut tasks.iter().map(|(labels, used)| (labels, figure(used))));
        family(&format!("node_{name}"), &mut nodes.iter().map(|(labels, machine)| (labels, figure(&machine.used))));
    }
    family("node_cores", &mut nodes.iter().map(|(labels, it)| (labels, Some(it.cores as f64))));
    family("node_memory_size_bytes", &mut nodes.iter().map(|(labels, it)| (labels, Some(it.memory_size_bytes as f64))));
    family(
        "node_disk_size_bytes",
        &mut nodes.iter().map(|(labels, it)| (labels, it.disk_size_bytes.map(|bytes| bytes as f64))),
    );
    family("nodes_not_measured", &mut [(&String::new(), Some(used.missing.len() as f64))].into_iter());
    text + "# EOF\n"
}
