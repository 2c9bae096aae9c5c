//! Every request passes through here. It goes to the hub of agents' links or to the workers' desk, goes to the API
//! with its [`Caller`], or is refused.

use crate::server::audit::{Trail, Witness};
use crate::server::routes::subject_of;
use http::StatusCode;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Request};
use hyper::body::{Body as _, Frame, Incoming};
use tokio::io::{AsyncRead, AsyncWrite};
use tower::ServiceExt;

use super::visit::Visit;
use super::{CONTROLLERS_PATH, Tokens};
use crate::api::{Ref, Sensitive, limits};
use crate::credentials::Bearer;
use crate::link::desk::DESK_PATH;
use crate::link::{Hub, OPEN_PATH, TUNNEL_PATH};
use crate::server::ApiError;
use crate::server::authorise::{Caller, Target, Verb, authorise, check_api_user, is_allowed};
use crate::server::desk::Desk;

pub struct Gate {
    pub api: Router,
    pub hub: Arc<Hub>,
    pub desk: Desk,
    pub tokens: Arc<Tokens>,
    pub trail: Arc<Trail>,
}

impl Gate {
    /// Routes one request, and tells `visit` once the peer has shown that it belongs to the cluster.
    pub(super) async fn pass(&self, request: Request<Incoming>, visit: Arc<Visit>) -> Response {
        if header_bytes(&request) > limits::HEADER_BYTES {
            let message = format!("a request's target and headers may be {} KiB", limits::HEADER_BYTES >> 10);
            return ApiError::headers_too_large(message).into_response();
        }
        let identified = self.identify(request.headers()).await;
        match (request.uri().path(), identified) {
            (OPEN_PATH, identified) => {
                let invited = may_join(identified);
                let mut response =
                    self.hub.serve_link(request.into_body(), invited, move || visit.welcome_agent()).await;
                let pins = HeaderValue::try_from(self.tokens.authority().spelled_pins()).ok();
                response
                    .headers_mut()
                    .extend(pins.map(|pins| (http::HeaderName::from_static(crate::link::PINS_HEADER), pins)));
                response.map(Body::new)
            }
            (TUNNEL_PATH, _) => self.hub.serve_tunnel(request, || visit.welcome_agent()).map(Body::new),
            (path, _) if path.starts_with(DESK_PATH) => {
                self.desk.serve(request, || visit.welcome_agent()).await.into_response()
            }
            ("/healthz" | "/readyz", identified)
                if identified.as_ref().is_none_or(|(_, caller)| check_api_user(caller).is_err()) =>
            {
                self.api.clone().oneshot(request).await.into_response()
            }
            (_, identified) => {
                let (method, uri) = (request.method().clone(), request.uri().clone());
                let token = identified.as_ref().map(|(_, caller)| caller.token.clone()).unwrap_or_default();
                let response = match identified {
                    Some((bearer, caller)) => self.call_api(request, &visit, &bearer, caller).await,
                    None => refuse_stranger(request.headers()),
                };
                if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
                    let (verb, subject) = subject_of(&method, uri.path());
                    let subject = response.extensions().get::<Ref>().map_or(subject, Into::into);
                    self.trail.note_refusal(token, &verb, &subject, response.status().as_u16()).await;
                }
                response
            }
        }
    }

    /// Serves a connection that carries one agent's link and no HTTP.
    pub(super) async fn pass_link(&self, socket: impl AsyncRead + AsyncWrite + Send + 'static, visit: &Visit) {
        let is_invited = |token: Option<Sensitive>| async move {
            may_join(self.identify_token(token.unwrap_or_default().expose()).await)
        };
        let pins = self.tokens.authority().spelled_pins();
        self.hub.serve_plain_link(socket, pins, is_invited, || visit.welcome_agent()).await;
    }

    async fn call_api(
        &self,
        mut request: Request<Incoming>,
        visit: &Visit,
        bearer: &Bearer,
        caller: Caller,
    ) -> Response {
        let is_joining = request.method() == http::Method::POST && request.uri().path() == CONTROLLERS_PATH;
        let allowed = match is_joining {
            true => authorise(&caller, Verb::AddController, Target::Cluster),
            false => check_api_user(&caller),
        };
        if let Err(refusal) = allowed.and_then(|()| visit.welcome_client(&caller)) {
            return refusal.into_response();
        }
        if is_audited() {
            request.extensions_mut().insert(Witness { trail: self.trail.clone(), token: caller.token.clone() });
        }
        request.extensions_mut().insert(caller);
        let request = request.map(|body| self.until_revoked(Body::new(body), bearer));
        let is_read = request.method() == http::Method::GET;
        let call = self.api.clone().oneshot(request);
        // A caller who hangs up must not stop a change between its commit and its entry in the trail.
        let Ok(response) = if is_read { call.await } else { to_the_end(call).await };
        response.map(|body| self.until_revoked(body, bearer))
    }

    async fn identify(&self, headers: &HeaderMap) -> Option<(Bearer, Caller)> {
        let header = headers.get(AUTHORIZATION)?.to_str().ok()?;
        let (_, token) = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
        self.identify_token(token).await
    }

    async fn identify_token(&self, token: &str) -> Option<(Bearer, Caller)> {
        let bearer = Bearer::parse(token.trim())?;
        let caller = self.tokens.caller(&bearer).await?;
        Some((bearer, caller))
    }

    /// Makes the body fail when the token is revoked. A body of known length is left alone, because only one of unknown
    /// length, such as a watch, a log or a command's input, can go on for ever.
    fn until_revoked(&self, body: Body, bearer: &Bearer) -> Body {
        if body.size_hint().exact().is_some() {
            return body;
        }
        Body::new(Revocable { body, revoked: Some(self.tokens.clone().revoked(bearer.clone()).boxed()) })
    }
}

/// Only the build for `hack/bench` can do without the trail, so that it can measure what the trail costs.
fn is_audited() -> bool {
    #[cfg(feature = "bench")]
    if std::env::var_os("BERTH_BENCH_UNAUDITED").is_some() {
        return false;
    }
    true
}

fn may_join(identified: Option<(Bearer, Caller)>) -> bool {
    identified.is_some_and(|(_, caller)| is_allowed(&caller, Verb::Join, Target::Cluster))
}

/// Runs the work in place, which is cheaper than a task. If this is dropped, a task finishes the work.
async fn to_the_end<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    struct Unfinished<T: Send + 'static>(Option<BoxFuture<'static, T>>);
    impl<T: Send + 'static> Drop for Unfinished<T> {
        fn drop(&mut self) {
            if let (Some(work), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
                runtime.spawn(work);
            }
        }
    }
    let mut unfinished = Unfinished(Some(work.boxed()));
    std::future::poll_fn(move |context| {
        let Some(mut work) = unfinished.0.take() else { return Poll::Pending };
        let polled = work.poll_unpin(context);
        unfinished.0 = polled.is_pending().then_some(work);
        polled
    })
    .await
}

fn refuse_stranger(headers: &HeaderMap) -> Response {
    let refusal = ApiError::unauthorized(if headers.contains_key(AUTHORIZATION) {
        "this token is unknown or was revoked, or it has expired; ask an admin for another, or use the kubeconfig in a controller's data folder"
    } else {
        "this needs a bearer token; a controller's data folder has a kubeconfig with one"
    });
    ([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))], refusal).into_response()
}

/// The size of a request's target and headers. It is checked here because hyper's own limits bound its buffers only
/// roughly, and let larger headers through.
fn header_bytes(request: &Request<Incoming>) -> usize {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    target + headers.sum::<usize>()
}

struct Revocable {
    body: Body,
    /// Resolves when the token is revoked, and is `None` after that.
    revoked: Option<BoxFuture<'static, ()>>,
}

impl hyper::body::Body for Revocable {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.revoked.as_mut().is_none_or(|revoked| revoked.poll_unpin(context).is_ready()) {
            self.revoked = None;
            return Poll::Ready(Some(Err(axum::Error::new("the token was revoked or has expired"))));
        }
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use futures::channel::oneshot;

    use super::*;

    #[tokio::test]
    async fn work_goes_on_when_its_caller_hangs_up() {
        let ((commit, committed), (note, noted)) = (oneshot::channel::<()>(), oneshot::channel());
        assert!(to_the_end(async { note.send(committed.await) }).now_or_never().is_none());
        commit.send(()).unwrap();
        assert_eq!(noted.await, Ok(Ok(())));
    }
}
