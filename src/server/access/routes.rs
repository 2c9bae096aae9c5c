//! The routes about the cluster itself, which are not records.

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
    request: Request,
) -> Result<(StatusCode, Json<Issued>), ApiError> {
    authorise(&caller, Verb::IssueToken, Target::Records { kind: Kind::Token, namespace: None })?;
    let NewToken { name, role } = small_body(request).await?;
    let need = Need { feature: Feature::ControllerTokens, action: "a token for controllers".into() };
    check_needs(&*shared.store, (role == Role::Controller).then_some(need).into_iter().collect()).await?;
    let secret = Digest(random().map_err(|error| ApiError::unavailable(error.to_string()))?);
    let bearer = Bearer::new(&name, secret).ok_or_else(|| {
        ApiError::bad_request("a token's name has up to 63 lower-case letters and digits, with dashes only inside")
    })?;
    if !shared.tokens.create(&bearer, role).await? {
        return Err(ApiError::already_exists(&Ref::new(Kind::Token, &Key::global(name)), false));
    }
    tracing::info!("created token/{name} with the role {role}");
    let (token, kubeconfig) = match role {
        Role::Join | Role::Controller => (JoinToken { bearer, pin: shared.tokens.authority().pin() }.expose(), None),
        Role::Admin | Role::ReadOnly => (bearer.expose(), Some(shared.files.kubeconfig_for(&bearer))),
    };
    Ok((StatusCode::CREATED, Json(Issued { token: Sensitive::new(token), kubeconfig: kubeconfig.map(Sensitive::new) })))
}

async fn rotate_join_token(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Issued>, ApiError> {
    authorise(&caller, Verb::RotateJoinToken, Target::Cluster)?;
    shared.tokens.rotate_join().await?;
    tracing::info!("rotated the join token");
    let unwritten = |error| ApiError::unavailable(format!("the old join token is revoked, but {error:#}"));
    let token = shared.files.write().await.map_err(unwritten)?;
    Ok(Json(Issued { token: Sensitive::new(token.expose()), kubeconfig: None }))
}

async fn take_backup(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<impl IntoResponse, ApiError> {
    authorise(&caller, Verb::BackUp, Target::Cluster)?;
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
