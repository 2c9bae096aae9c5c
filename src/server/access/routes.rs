//! The routes about the cluster itself, which are not records.

use super::tokens::Grant;
use crate::api::{Span, check_name};
use crate::server::audit::{Action, Subject, Witness};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};

use super::{CredentialFiles, Tokens};
use crate::api::{Feature, Key, Kind, Name, Need, Ref, Role, Sensitive, limits};
use crate::credentials::{Bearer, Digest, JoinToken, random};
use crate::server::ApiError;
use crate::server::admission::check_needs;
use crate::server::authorise::{Caller, Target, Verb, authorise};
use crate::store::{Store, backup};

pub const TOKENS_PATH: &str = "/berth/v1/tokens";
pub const JOIN_TOKEN_PATH: &str = "/berth/v1/join-token";
pub const BACKUP_PATH: &str = "/berth/v1/backup";

/// These bodies hold only a few names. They are too small to need counting against the memory limit for all bodies.
pub(super) const SMALL_BODY_BYTES: usize = 4096;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    pub name: Name,
    pub role: Role,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Name>,
    /// How long from now the token works.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<Span>,
}

impl NewToken {
    /// Fails with a message for a request whose role and namespace do not go together.
    pub fn check(&self) -> Result<(), String> {
        match (self.role, &self.namespace) {
_ if self.expires.is_some_and(|span| span.0.is_zero()) => Err("a token cannot expire at once; leave the expiry out for none".into()),
(Role::Editor, None) => Err("an editor's token is for one namespace; name it with -n".into()),
(Role::Editor | Role::ReadOnly, Some(namespace)) => check_name(Kind::Job, namespace).map_err(|why| format!("the namespace {why}")),
(_, Some(_)) => Err("only an editor's or a read-only token can be limited to a namespace; leave out -n, or choose one of those roles".into()),
(_, None) => Ok(()),
}
    }
}

/// A new token. This answer is the only time that it is shown.
#[derive(Serialize, Deserialize)]
pub struct Issued {
    pub token: Sensitive,
    /// Absent for a token that only joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubeconfig: Option<Sensitive>,
}

#[derive(Clone)]
struct Shared {
    tokens: Arc<Tokens>,
    files: Arc<CredentialFiles>,
    store: Arc<dyn Store>,
}

/// `store` must be the back end without its decrypting wrapper, so that encrypted values stay encrypted in a backup.
pub fn routes(tokens: Arc<Tokens>, files: Arc<CredentialFiles>, store: Arc<dyn Store>) -> Router {
    Router::new()
        .route(TOKENS_PATH, post(create_token).layer(DefaultBodyLimit::max(SMALL_BODY_BYTES)))
        .route(JOIN_TOKEN_PATH, post(rotate_join_token))
        .route(BACKUP_PATH, get(take_backup))
        .with_state(Shared { tokens, files, store })
}

async fn create_token(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
    request: Request,
) -> Result<(StatusCode, Json<Issued>), ApiError> {
    authorise(&caller, Verb::IssueToken, Target::Records { kind: Kind::Token, namespace: None })?;
    let asked: NewToken = small_body(request).await?;
    asked.check().map_err(ApiError::bad_request)?;
    let NewToken { name, role, namespace, expires } = asked;
    let needs = [
        (role == Role::Controller, Feature::ControllerTokens, "a token for controllers"),
        (namespace.is_some() || expires.is_some(), Feature::ScopedTokens, "a token with a namespace or an expiry"),
    ];
    let needs =
        needs.into_iter().filter(|need| need.0).map(|(_, feature, action)| Need { feature, action: action.into() });
    check_needs(&*shared.store, needs.collect()).await?;
    let grant = Grant { role, namespace: namespace.clone(), expires: expires.map(|span| shared.tokens.now() + span.0) };
    let secret = Digest(random().map_err(|error| ApiError::unavailable(error.to_string()))?);
    let bearer = Bearer::new(&name, secret).ok_or_else(|| {
        ApiError::bad_request("a token's name has up to 63 lower-case letters and digits, with dashes only inside")
    })?;
    if !shared.tokens.create(&bearer, grant).await? {
        return Err(ApiError::already_exists(&Ref::new(Kind::Token, &Key::global(name)), false));
    }
    tracing::info!("created token/{name} with the role {role}");
    witness.note(Action::Create, &Subject::named(format!("token/{name}"))).await;
    let (token, kubeconfig) = match role {
        Role::Join | Role::Controller => (JoinToken { bearer, pin: shared.tokens.authority().pin() }.expose(), None),
        Role::Admin | Role::Editor | Role::ReadOnly => {
            (bearer.expose(), Some(shared.files.kubeconfig_for(&bearer, namespace.as_ref())))
        }
    };
    Ok((StatusCode::CREATED, Json(Issued { token: Sensitive::new(token), kubeconfig: kubeconfig.map(Sensitive::new) })))
}

async fn rotate_join_token(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
) -> Result<Json<Issued>, ApiError> {
    authorise(&caller, Verb::RotateJoinToken, Target::Cluster)?;
    shared.tokens.rotate_join().await?;
    witness.note(Action::Update, &Subject::named("token/join")).await;
    let unwritten = |error| ApiError::unavailable(format!("the old join token is revoked, but {error:#}"));
    let token = shared.files.write().await.map_err(unwritten)?;
    Ok(Json(Issued { token: Sensitive::new(token.expose()), kubeconfig: None }))
}

async fn take_backup(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
) -> Result<impl IntoResponse, ApiError> {
    authorise(&caller, Verb::BackUp, Target::Cluster)?;
    witness.note(Action::BackUp, &Subject::named("store")).await;
    let mut chunks = backup::take(&*shared.store, "");
    // The first chunk is read before the response begins, so that an early failure can still be sent as an error.
    let first = chunks.try_next().await?;
    let body = Body::from_stream(stream::iter(first.map(Ok)).chain(chunks));
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body))
}

pub(super) async fn small_body<T: serde::de::DeserializeOwned>(request: Request) -> Result<T, ApiError> {
    let read = tokio::time::timeout(limits::REQUEST_TIME, Json::<T>::from_request(request, &())).await;
    let read = read.map_err(|_| ApiError::too_slow("the body did not arrive in time"))?;
    Ok(read.map_err(|error| ApiError::bad_request(error.body_text()))?.0)
}
