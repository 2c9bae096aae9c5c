//! A task's logs, commands run in it, and connections to its ports. All pass through the leader, which holds the node's link.

use super::admission::editors;
use super::audit::{Action, Witness};
use crate::api::Role;
use crate::api::{Feature, Need};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures::stream;
use http::header::{AUTHORIZATION, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use tokio::time::timeout;

use super::ApiError;
use super::authorise::{Caller, Target, Verb, authorise};
use super::reply::holding;
use super::shares::{Pool, Share};
use crate::api::{API_VERSION, Allocation, Key, Kind, Name, Ref, TunnelPurpose, TunnelRequest, limits};
use crate::cache::Cluster;
use crate::credentials::{Connector, SERVER_NAME};
use crate::link::{Frame, Hub, Reader, Tunnel};

/// Marks a request that one controller has passed to another, which must not pass it on.
const FORWARDED: &str = "berth-forwarded";
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);
/// The handshake needs its own limit, because the kernel of a frozen leader still accepts connections.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// This is longer than all the waits that the leader may make for one request.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(45);

pub struct Streams {
    pub cluster: Arc<Cluster>,
    pub hub: Arc<Hub>,
    peers: Connector,
    /// The open streams, counted for each node. An agent has the same limit, but cannot divide it among tokens, because
    /// it does not know whose streams it serves.
    pub(super) open_streams: Arc<Pool>,
}

impl Streams {
    pub fn new(cluster: Arc<Cluster>, hub: Arc<Hub>, peers: Connector) -> Arc<Self> {
        let open_streams = Pool::new(limits::STREAMS_PER_NODE, "log and exec streams to one node");
        Arc::new(Self { cluster, hub, peers, open_streams })
    }
}

pub fn routes(streams: Arc<Streams>) -> Router {
    let allocation = format!("/apis/{API_VERSION}/namespaces/{{namespace}}/allocations/{{name}}");
    Router::new()
        .route(&format!("{allocation}/log"), get(log))
        .route(&format!("{allocation}/exec"), post(exec))
        .route(&format!("{allocation}/port-forward"), post(connect))
        .merge(super::inspection::routes())
        .route(&format!("/apis/{API_VERSION}/namespaces/{{namespace}}/volumes/{{name}}/visit"), post(visit))
        .with_state(streams)
}

#[derive(serde::Deserialize)]
#[serde(transparent)]
struct Parameters(Vec<(String, String)>);

impl Parameters {
    fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a String> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value)
    }

    fn get<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, ApiError> {
        let wrong = |_| ApiError::bad_request(format!("the parameter {name} must be {expected}"));
        self.all(name).find(|value| !value.is_empty()).map(|value| value.parse().map_err(wrong)).transpose()
    }

    fn flag(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.get(name, "true or false")?.unwrap_or_default())
    }
}

async fn log(
    State(streams): State<Arc<Streams>>,
    Extension(caller): Extension<Caller>,
    Path((namespace, name)): Path<(Name, Name)>,
    Query(asked): Query<Parameters>,
    request: Request,
) -> Result<Response, ApiError> {
    authorise(&caller, Verb::ReadLogs, Target::Records { kind: Kind::Allocation, namespace: Some(&namespace) })?;
    let tail = asked.get("tail", "a number of lines")?;
    let purpose = TunnelPurpose::Logs { follow: asked.flag("follow")?, tail, previous: asked.flag("previous")? };
    if let Some(leader) = streams.hub.leader_elsewhere().await {
        return streams.forward(&leader, request).await;
    }
    let (tunnel, share) = streams.open(&caller, Key::new(namespace, name), &asked, purpose).await?;
    // An error aborts the body, so that a log that was cut short does not pass for a whole one.
    let text = stream::try_unfold(tunnel, |mut tunnel| async move {
        match tunnel.incoming.recv().await {
            Some(Frame::Stdout(text) | Frame::Stderr(text)) => Ok(Some((text, tunnel))),
            Some(Frame::Exit(_)) => Ok(None),
            _ => Err("the node's stream broke"),
        }
    });
    let headers = [(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok(holding((headers, Body::from_stream(text)).into_response(), share))
}

async fn exec(
    State(streams): State<Arc<Streams>>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
    Path((namespace, name)): Path<(Name, Name)>,
    Query(asked): Query<Parameters>,
    request: Request,
) -> Result<Response, ApiError> {
    let key = Key::new(namespace, name);
    streams.check_entry(&caller, &key)?;
    let command: Vec<_> = asked.all("command").cloned().collect();
    if command.is_empty() {
        return Err(ApiError::bad_request("give the command, as one `command` parameter for each word"));
    }
    let purpose = TunnelPurpose::Exec { command, tty: asked.flag("tty")?, stdin: asked.flag("stdin")? };
    if let Some(leader) = streams.hub.leader_elsewhere().await {
        return streams.forward(&leader, request).await;
    }
    let (action, record) = streams.what_runs(&key, &asked);
    witness.note(action, &(&record).into()).await;
    let (tunnel, share) = streams.open(&caller, key, &asked, purpose).await?;
    Ok(holding(relay(tunnel, request.into_body()), share))
}

async fn connect(
    State(streams): State<Arc<Streams>>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
    Path((namespace, name)): Path<(Name, Name)>,
    Query(asked): Query<Parameters>,
    request: Request,
) -> Result<Response, ApiError> {
    let key = Key::new(namespace, name);
    streams.check_entry(&caller, &key)?;
    let port = asked.get("port", "a port's number")?.ok_or_else(|| ApiError::bad_request("give the parameter port"))?;
    if let Some(leader) = streams.hub.leader_elsewhere().await {
        return streams.forward(&leader, request).await;
    }
    let node = streams.cluster.view().allocations.get(&key).map(|allocation| allocation.spec.node.clone());
    node.map_or(Ok(()), |node| streams.check_inspection(&node, "port-forward"))?;
    witness.note(Action::PortForward, &(&Ref::new(Kind::Allocation, &key)).into()).await;
    let (tunnel, share) = streams.open(&caller, key, &asked, TunnelPurpose::Connect { port }).await?;
    Ok(holding(relay(tunnel, request.into_body()), share))
}

/// Passes frames both ways, until the node's side ends or the response is dropped.
fn relay(Tunnel { outgoing, incoming }: Tunnel, input: Body) -> Response {
    // The response holds the tunnel open, so a caller may end its request and still read the output.
    let (held, released) = tokio::sync::oneshot::channel::<()>();
    let mut input = Reader::new(input);
    tokio::spawn(async move {
        let pump = async {
            while let Ok(Some(frame)) = input.frame().await {
                let _ = outgoing.send(frame).await;
            }
            let _ = outgoing.send(Frame::StdinClosed).await;
            std::future::pending::<()>().await
        };
        futures::future::select(std::pin::pin!(pump), released).await;
    });
    let output = stream::unfold(Some((incoming, held)), |open| async move {
        let (mut incoming, held) = open?;
        let frame = incoming.recv().await.unwrap_or_else(|| Frame::Error("the node's stream broke".into()));
        let rest = (!matches!(frame, Frame::Exit(_) | Frame::Error(_))).then_some((incoming, held));
        Some((Ok::<_, std::convert::Infallible>(frame.encode()), rest))
    });
    ([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(output)).into_response()
}

/// Answers with the worker in which commands can reach the volume. It ends by itself once they have.
async fn visit(
    State(streams): State<Arc<Streams>>,
    Extension(caller): Extension<Caller>,
    Path((namespace, name)): Path<(Name, Name)>,
) -> Result<Response, ApiError> {
    let volume = Ref::new(Kind::Volume, &Key::new(namespace, name));
    authorise(&caller, Verb::Exec, Target::record(&volume))?;
    Ok(axum::Json(super::work::begin_visit(&streams.cluster, &volume).await?).into_response())
}

impl Streams {
    /// Succeeds if the caller may run a command in the allocation, or connect to it.
    fn check_entry(&self, caller: &Caller, key: &Key) -> Result<(), ApiError> {
        let record = Ref::new(Kind::Allocation, key);
        authorise(caller, Verb::Exec, Target::record(&record))?;
        if caller.role != Role::Editor {
            return Ok(());
        }
        let view = self.cluster.view();
        editors::check_use(&view, &view.object(&record).ok_or_else(|| ApiError::not_found(&record))?)
    }

    pub(super) fn check_inspection(&self, node: &Name, action: &str) -> Result<(), ApiError> {
        let need = Need { feature: Feature::Inspection, action: action.into() };
        let checked = self.cluster.view().node(node).map_or(Ok(()), |node| need.check_agent(node));
        checked.map_err(|wait| ApiError::unprocessable(wait.message))
    }

    /// A command in the worker that visits a volume is noted as one in that volume.
    fn what_runs(&self, key: &Key, asked: &Parameters) -> (Action, Ref) {
        let view = self.cluster.view();
        let owner = view.allocations.get(key).and_then(|allocation| allocation.metadata.owner_references.first());
        let volume = owner.filter(|owner| owner.kind == Kind::Volume).map(|owner| owner.target(&key.namespace));
        let is_copy = volume.is_some()
            && asked.all("command").nth(2).is_some_and(|errand| errand == "pack" || errand == "unpack");
        (if is_copy { Action::Copy } else { Action::Exec }, volume.unwrap_or_else(|| Ref::new(Kind::Allocation, key)))
    }

    /// Returns once the agent has said that the stream is open.
    async fn open(
        &self,
        caller: &Caller,
        key: Key,
        asked: &Parameters,
        purpose: TunnelPurpose,
    ) -> Result<(Tunnel, Share), ApiError> {
        let allocation = self.cluster.view().allocations.get(&key).cloned();
        let allocation = allocation.ok_or_else(|| ApiError::not_found(&Ref::new(Kind::Allocation, &key)))?;
        let task = choose_task(&allocation, asked.get("task", "a name")?)?;
        let node = &allocation.spec.node;
        let request = TunnelRequest { allocation: allocation.id(), task, purpose };
        let share = self.open_streams.take_in(node, caller)?;
        let mut tunnel = self.hub.tunnel(node, request).await.map_err(|why| ApiError::unavailable(why.to_string()))?;
        match timeout(OPEN_TIMEOUT, tunnel.incoming.recv()).await {
            Ok(Some(Frame::Opened)) => Ok((tunnel, share)),
            Ok(Some(Frame::Error(why))) => {
                Err(ApiError::bad_request(format!("{}: {why:.1000}", allocation.reference())))
            }
            _ => Err(ApiError::unavailable(format!("node/{node} did not open the stream; see its agent's log"))),
        }
    }

    /// Passes the request on to the leader with the caller's token, which the leader checks again.
    pub async fn forward(&self, leader: &str, request: Request) -> Result<Response, ApiError> {
        let (parts, body) = request.into_parts();
        if parts.headers.contains_key(FORWARDED) {
            return Err(ApiError::unavailable("the controllers are changing leader; try again"));
        }
        let forwarded = async {
            let target = parts.uri.path_and_query().map_or("/", |target| target.as_str());
            let mut request = Request::builder().method(parts.method).uri(format!("https://{SERVER_NAME}{target}"));
            if let Some(token) = parts.headers.get(AUTHORIZATION) {
                request = request.header(AUTHORIZATION, token);
            }
            let request = request.header(FORWARDED, "true").body(body)?;
            let mut connection = timeout(HANDSHAKE_TIMEOUT, self.peers.connect(leader)).await??;
            anyhow::Ok(connection.send_request(request).await?)
        };
        match timeout(FORWARD_TIMEOUT, forwarded).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(response) => Ok(response.map(Body::new)),
            Err(error) => Err(ApiError::unavailable(format!("the leader does not answer ({error}); try again"))),
        }
    }
}

/// The task called `wanted`, or without a name the first task that is not an init task.
fn choose_task(allocation: &Allocation, wanted: Option<Name>) -> Result<Name, ApiError> {
    let tasks = &allocation.spec.tasks;
    let found = tasks.iter().find(|task| wanted.as_ref().map_or(!task.init, |wanted| task.name == *wanted));
    found.map(|task| task.name.clone()).ok_or_else(|| {
        let names: Vec<_> = tasks.iter().map(|task| task.name.as_str()).collect();
        ApiError::bad_request(format!(
            "{} has no such task; choose one of {}",
            allocation.reference(),
            names.join(", ")
        ))
    })
}
