//! Routes each request by its method and path, and checks that the caller may make it.

use super::audit::Subject;
use super::targets;
use super::{namespaces, review};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use http::request::Parts;
use http::{Method, header};

use super::admission::Half;
use super::authorise::{Target, Verb, authorise};
use super::body::read_body;
use super::error::{ApiError, Result};
use super::filter::Filter;
use super::reply::{SendWithin, holding};
use super::request::Call;
use super::shares::Pool;
use super::watch::{self, Hub};
use super::{discovery, gauges, list, records, scale};
use crate::api::{API_VERSION, GROUP, Key, Kind, Ref, limits};
use crate::cache::Cluster;

const READY_TIMEOUT: Duration = Duration::from_secs(3);

struct Server {
    cluster: Arc<Cluster>,
    hub: Arc<Hub>,
    requests: Arc<Pool>,
    watches: Arc<Pool>,
    body_bytes: Arc<Pool>,
}

/// The whole API, as the router's fallback. Apart from `/healthz` and `/readyz`, it refuses a request that has no
/// [`Caller`](super::authorise::Caller) among its extensions.
pub fn router(cluster: Arc<Cluster>) -> Router {
    let server = Server {
        hub: Hub::following(&cluster),
        cluster,
        requests: Pool::new(limits::CONCURRENT_REQUESTS, "requests at once"),
        watches: Pool::new(limits::OPEN_WATCHES, "open watches"),
        body_bytes: Pool::new(limits::CONCURRENT_BODY_BYTES, "bytes in the bodies of requests"),
    };
    Router::new().fallback(serve).with_state(Arc::new(server))
}

/// A path below a group's version.
struct Resource<'a> {
    kind: Kind,
    namespace: Option<&'a str>,
    /// Empty for the collection; else a name, and perhaps a subresource.
    rest: &'a [&'a str],
}

impl<'a> Resource<'a> {
    fn at(path: &'a [&'a str]) -> Option<Self> {
        let (is_core, path) = match path {
            ["apis", GROUP, "v1", path @ ..] => (false, path),
            ["api", "v1", path @ ..] => (true, path),
            _ => return None,
        };
        let (namespace, plural, rest) = match path {
            ["namespaces", namespace, plural, rest @ ..] => (Some(*namespace), plural, rest),
            [plural, rest @ ..] => (None, plural, rest),
            [] => return None,
        };
        let kind =
            Kind::from_plural(plural).filter(|kind| *kind != Kind::Epoch && is_core == (*kind == Kind::Event))?;
        let fits = if kind.is_namespaced() { namespace.is_some() || rest.is_empty() } else { namespace.is_none() };
        fits.then_some(Self { kind, namespace, rest })
    }
}

async fn serve(State(server): State<Arc<Server>>, request: Request) -> Response {
    let mut response = admit(&server, request).await.into_response();
    response.extensions_mut().get_or_insert(SendWithin(limits::REPLY_TIME));
    response
}

/// A request counts against its token's share until its reply is sent.
async fn admit(server: &Server, request: Request) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let path: Vec<_> = parts.uri.path().split('/').filter(|segment| !segment.is_empty()).take(10).collect();
    // These two paths need no token, so they must not use up the request slots of callers who have one.
    match path[..] {
        ["healthz"] => return Ok("ok\n".into_response()),
        ["readyz"] => return ready(&server.cluster).await,
        _ => {}
    }
    let call = Call::read(&parts)?;

    let resource = Resource::at(&path);
    let is_collection = resource.as_ref().is_some_and(|resource| resource.rest.is_empty());
    let is_watch = is_collection && parts.method == Method::GET && call.query.watch.0;
    let share = if is_watch { server.watches.take(&call.caller)? } else { server.requests.take(&call.caller)? };
    let mut response = match resource {
        Some(resource) => route(server, resource, &parts, &call, body).await?,
        None => beside_records(server, &parts.method, &path, &call, body).await?,
    };
    if is_watch {
        response.extensions_mut().insert(SendWithin(limits::WATCH_TIME + limits::REPLY_TIME));
    }
    Ok(holding(response, share))
}

async fn route(server: &Server, resource: Resource<'_>, parts: &Parts, call: &Call, body: Body) -> Result<Response> {
    let Resource { kind, namespace, rest } = resource;
    let cluster = &*server.cluster;
    let method = &parts.method;
    // For a token of one namespace, all namespaces are that one.
    let namespace = namespace.or(call.caller.namespace.as_deref().filter(|_| kind.is_namespaced()));
    let verb =
        if method != Method::GET && matches!(rest, [_, "status"]) { Verb::WriteStatus } else { Verb::of(method) };
    authorise(&call.caller, verb, Target::Records { kind, namespace })?;
    if matches!(kind, Kind::Token | Kind::Event) && !matches!(*method, Method::GET | Method::DELETE) {
        return Err(not_allowed(method, kind));
    }
    let mut room = server.body_bytes.empty_share(&call.caller);
    let body = if method == Method::GET { Vec::new() } else { read_body(body, &mut room).await? };
    let Some((name, subresource)) = rest.split_first() else {
        return match *method {
            Method::GET if call.query.watch.0 => {
                watch::serve(cluster, &server.hub, Filter::new(kind, namespace, &call.query)?, call).await
            }
            Method::GET => list::serve(cluster, Filter::new(kind, namespace, &call.query)?, call).await,
            Method::POST => records::create(cluster, kind, namespace, call, &body).await,
            _ => Err(not_allowed(method, kind)),
        };
    };
    let target = Ref::new(kind, &Key::new(namespace.unwrap_or_default(), *name));
    let half = match subresource {
        [] => Half::Spec,
        ["status"] if discovery::has_status(kind) && method != Method::DELETE => Half::Status,
        ["scale"] if kind == Kind::Job => return scale::serve(cluster, method, &target, call, &body).await,
        _ => return Err(no_such_path()),
    };
    match *method {
        Method::GET => records::get(cluster, &target, call).await,
        Method::PUT => records::replace(cluster, &target, half, call, &body).await,
        Method::PATCH => records::patch(cluster, &target, half, call, &body).await,
        Method::DELETE => records::delete(cluster, &target, call, &body).await,
        _ => Err(not_allowed(method, kind)),
    }
}

/// The routes that are about no record.
async fn beside_records(server: &Server, method: &Method, path: &[&str], call: &Call, body: Body) -> Result<Response> {
    let caller = &call.caller;
    authorise(caller, Verb::Read, Target::Cluster)?;
    let mut room = server.body_bytes.empty_share(caller);
    let body = if method == Method::GET { Vec::new() } else { read_body(body, &mut room).await? };
    let document = match path {
        ["api", "v1", "namespaces", name @ ..] if name.len() < 2 => {
            return namespaces::serve(&server.cluster, method, name.first().copied(), call, &body);
        }
        ["apis", review::GROUP, "v1", review::PLURAL] if method == Method::POST => return review::serve(call, &body),
        _ if method != Method::GET => return Err(no_such_path()),
        ["berth", "v1", "discovery", format @ ("prometheus" | "traefik")] => {
            let filter = Filter::new(Kind::Allocation, caller.namespace.as_deref(), &call.query)?;
            authorise(caller, Verb::Read, filter.target())?;
            // A controller that is cut off must not pass an old list for the present one.
            server.cluster.catch_up().await?;
            match *format {
                "prometheus" => targets::for_prometheus(&server.cluster.view(), &filter, call.query.port.as_deref()),
                _ => targets::for_traefik(&server.cluster.view(), &filter),
            }
        }
        ["metrics"] => {
            authorise(caller, Verb::ReadMetrics, Target::Cluster)?;
            return gauges::serve(&server.cluster);
        }
        // kubectl reads this document as protobuf, in which an empty body is an empty document.
        ["openapi", "v2"] => return Ok([(header::CONTENT_TYPE, "application/octet-stream")].into_response()),
        path => discovery::document(path).ok_or_else(no_such_path)?,
    };
    Ok(Json(document).into_response())
}

/// The verb and the record of a request, as the audit trail gives them.
pub fn subject_of(method: &Method, path: &str) -> (String, Subject) {
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).take(10).collect();
    let resource = Resource::at(&segments);
    let verb = match (method, resource.as_ref().and_then(|resource| resource.rest.get(1))) {
        (&Method::POST, Some(action)) => (*action).to_owned(),
        (&Method::POST, None) => "create".into(),
        (&Method::PUT | &Method::PATCH, _) => "update".into(),
        _ => method.as_str().to_lowercase(),
    };
    let subject = resource.map_or(Subject::named(path), |Resource { kind, namespace, rest }| Subject {
        namespace: namespace.unwrap_or_default().into(),
        record: rest.first().map_or(kind.plural().into(), |name| format!("{}/{name}", kind.singular())),
    });
    (verb, subject)
}

async fn ready(cluster: &Cluster) -> Result<Response> {
    match tokio::time::timeout(READY_TIMEOUT, cluster.catch_up()).await {
        Ok(Ok(())) => Ok("ok\n".into_response()),
        // The cause is left out, because it may name hosts and this path needs no token.
        _ => Err(ApiError::unavailable("this controller cannot reach its store")),
    }
}

fn no_such_path() -> ApiError {
    ApiError::missing(format_args!("there is no such path; /apis/{API_VERSION} lists what Berth serves"))
}

fn not_allowed(method: &Method, kind: Kind) -> ApiError {
    ApiError::not_allowed(format_args!("{method} is not allowed here on {}", kind.plural()))
}
