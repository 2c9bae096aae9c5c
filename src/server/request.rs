//! Reads a request's query, headers and body, within the limits.

use axum::body::Body;
use axum::extract::Query;
use http::header;
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::admission::Patch;
use super::error::{ApiError, Result};
use crate::api::{FEATURES_HEADER, Features, Role, limits};

/// A request, less its body.
pub struct Call {
    pub role: Role,
    pub query: Parameters,
    pub accept: String,
    pub content_type: String,
    /// What the client can read.
    pub features: Features,
}

/// Those that Berth acts on. Fields are always checked strictly, whatever `fieldValidation` says.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Parameters {
    pub label_selector: String,
    pub field_selector: String,
    pub limit: usize,
    pub r#continue: String,
    pub include_object: String,
    pub resource_version: String,
    pub timeout_seconds: u64,
    pub watch: Flag,
    pub allow_watch_bookmarks: Flag,
    pub send_initial_events: Option<Flag>,
    pub dry_run: Option<String>,
    pub field_manager: String,
    pub force: Flag,
    pub propagation_policy: Option<String>,
}

/// As in Kubernetes, any value but `0` and `false` sets it.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(from = "String")]
pub struct Flag(pub bool);

impl From<String> for Flag {
    fn from(text: String) -> Self {
        Self(text != "0" && !text.eq_ignore_ascii_case("false"))
    }
}

impl Call {
    pub fn read(parts: &Parts) -> Result<Self> {
        let role = parts.extensions.get::<Role>().copied().filter(|role| *role != Role::Join);
        let role = role.ok_or_else(|| ApiError::unauthorized("this needs an admin or read-only token"))?;
        let Query(query) = Query::try_from_uri(&parts.uri).map_err(|error| ApiError::bad_request(error.body_text()))?;
        let text = |name| parts.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let content_type = text(header::CONTENT_TYPE).split(';').next().unwrap_or_default().trim().to_lowercase();
        // Only `berth` reads records into closed types. Other clients, such as kubectl, take whatever comes.
        let features = if text(header::USER_AGENT).starts_with("berth/") {
            Features::parse(text(header::HeaderName::from_static(FEATURES_HEADER)))
        } else {
            Features::ours()
        };
        Ok(Self { role, query, accept: text(header::ACCEPT).into(), content_type, features })
    }

    /// A misspelt value must not turn a trial into a real write.
    pub fn is_dry_run(&self) -> Result<bool> {
        match self.query.dry_run.as_deref() {
            None => Ok(false),
            Some("All") => Ok(true),
            Some(other) => Err(ApiError::bad_request(format_args!("dryRun must be All, not {other:?}"))),
        }
    }

    /// Null for an empty body.
    pub fn json(&self, body: &[u8]) -> Result<Value> {
        if body.is_empty() {
            return Ok(Value::Null);
        }
        if self.content_type.contains("protobuf") {
            return Err(ApiError::unsupported("Berth reads JSON, not protobuf"));
        }
        serde_json::from_slice(body)
            .map_err(|error| ApiError::bad_request(format_args!("the body is not JSON: {error}")))
    }

    pub fn patch(&self, body: Value) -> Result<Patch> {
        let manager = &self.query.field_manager;
        match self.content_type.as_str() {
            // serde's own message could quote a Secret's value.
            "application/json-patch+json" => serde_json::from_value(body).map(Patch::Json).map_err(|_| {
                ApiError::bad_request(
                    "a JSON Patch is a list of operations, each with `op`, `path` and what `op` needs",
                )
            }),
            _ if !body.is_object() => Err(ApiError::bad_request("the patch must be a map")),
            "application/merge-patch+json" | STRATEGIC => Ok(Patch::Merge(body)),
            "application/apply-patch+yaml" if (1..=128).contains(&manager.len()) => {
                Ok(Patch::Apply { manifest: body, manager: manager.clone(), force: self.query.force.0 })
            }
            "application/apply-patch+yaml" => {
                Err(ApiError::bad_request("apply needs a fieldManager of up to 128 bytes"))
            }
            other => Err(ApiError::unsupported(format_args!(
                "{other:?} is not a kind of patch; use application/merge-patch+json or application/json-patch+json"
            ))),
        }
    }
}

pub const STRATEGIC: &str = "application/strategic-merge-patch+json";

/// Reads a body, taking one permit of `room` for each byte. They are held for as long as the result is.
pub async fn read_body(mut body: Body, room: &Semaphore) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>)> {
    let too_large = || ApiError::too_large(format_args!("a request may be {} MiB", limits::REQUEST_BYTES >> 20));
    if body.size_hint().lower() > limits::REQUEST_BYTES as u64 {
        return Err(too_large());
    }
    let read = async {
        let (mut bytes, mut permits) = (Vec::new(), None::<SemaphorePermit>);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| ApiError::bad_request(format_args!("cannot read the body: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            if bytes.len() + data.len() > limits::REQUEST_BYTES {
                return Err(too_large());
            }
            let permit = room.try_acquire_many(data.len() as u32);
            let permit = permit.map_err(|_| ApiError::too_many("too many large requests at once; try again"))?;
            match &mut permits {
                Some(held) => held.merge(permit),
                None => permits = Some(permit),
            }
            bytes.extend_from_slice(data);
        }
        Ok((bytes, permits))
    };
    let timely = tokio::time::timeout(limits::REQUEST_TIME, read).await;
    timely.map_err(|_| ApiError::too_slow("the body did not arrive in time"))?
}
