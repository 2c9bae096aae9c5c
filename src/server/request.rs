//! Reads a request's query and headers, and makes sense of its body.

use super::audit::Witness;
use axum::extract::Query;
use http::header;
use http::request::Parts;
use serde::Deserialize;
use serde_json::Value;

use super::admission::Patch;
use super::authorise::Caller;
use super::error::{ApiError, Result};
use crate::api::{FEATURES_HEADER, Features};

/// A request, less its body.
pub struct Call {
    pub caller: Caller,
    pub witness: Option<Witness>,
    pub query: Parameters,
    pub accept: String,
    pub content_type: String,
    /// What the client can read.
    pub features: Features,
}

/// The query parameters that Berth acts on. Fields are always checked strictly, whatever `fieldValidation` says.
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
    pub port: Option<String>,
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
        let caller = Caller::of(&parts.extensions)?.clone();
        let Query(query) = Query::try_from_uri(&parts.uri).map_err(|error| ApiError::bad_request(error.body_text()))?;
        let text = |name| parts.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let content_type = text(header::CONTENT_TYPE).split(';').next().unwrap_or_default().trim().to_lowercase();
        // Only `berth` parses records into types that refuse unknown values. Other clients, such as kubectl, accept
        // anything, so they count as having every feature.
        let features = if text(header::USER_AGENT).starts_with("berth/") {
            Features::parse(text(header::HeaderName::from_static(FEATURES_HEADER)))
        } else {
            Features::ours()
        };
        Ok(Self {
            caller,
            witness: parts.extensions.get().cloned(),
            query,
            accept: text(header::ACCEPT).into(),
            content_type,
            features,
        })
    }

    /// Refuses an unknown value, so that a misspelling cannot turn a dry run into a real write.
    pub fn is_dry_run(&self) -> Result<bool> {
        match self.query.dry_run.as_deref() {
            None => Ok(false),
            Some("All") => Ok(true),
            Some(other) => Err(ApiError::bad_request(format_args!("dryRun must be All, not {other:?}"))),
        }
    }

    /// Parses the body as JSON. An empty body gives null.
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
            // serde's error is not passed on, because it could quote a Secret's value.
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
