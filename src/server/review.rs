//! Answers `kubectl auth can-i`, and tools that ask the same before they list anything.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use prost::Message;
use serde::Deserialize;
use serde_json::json;

use super::authorise::{Caller, Target, Verb, authorise};
use super::error::{ApiError, Result};
use super::protobuf;
use super::request::Call;
use crate::api::{Kind, Role};

pub const GROUP: &str = "authorization.k8s.io";
pub const PLURAL: &str = "selfsubjectaccessreviews";

#[derive(Message, Deserialize)]
struct Review {
    #[prost(message, required, tag = "2")]
    spec: Question,
}

#[derive(Message, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Question {
    #[prost(message, optional, tag = "1")]
    resource_attributes: Option<Attributes>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Attributes {
    #[prost(string, tag = "1")]
    namespace: String,
    #[prost(string, tag = "2")]
    verb: String,
    #[prost(string, tag = "3")]
    group: String,
    #[prost(string, tag = "5")]
    resource: String,
    #[prost(string, tag = "6")]
    subresource: String,
}

pub fn serve(call: &Call, body: &[u8]) -> Result<Response> {
    let from_json = || Review::deserialize(call.json(body)?).map_err(ApiError::bad_request);
    let review = protobuf::unwrap::<Review>(body).unwrap_or_else(from_json)?;
    let status = match judge(&call.caller, &review.spec.resource_attributes.unwrap_or_default()) {
        Ok(()) => json!({"allowed": true}),
        Err(refusal) => json!({"allowed": false, "reason": refusal.to_string()}),
    };
    let answer = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "SelfSubjectAccessReview", "metadata": {}, "spec": {}, "status": status});
    Ok((StatusCode::CREATED, Json(answer)).into_response())
}

fn judge(caller: &Caller, asked: &Attributes) -> Result<()> {
    let verb = match (asked.verb.as_str(), asked.subresource.as_str()) {
        (_, "exec" | "portforward") => Verb::Exec,
        ("get", "log") => Verb::ReadLogs,
        ("get" | "list" | "watch", _) => Verb::Read,
        (_, "status") => Verb::WriteStatus,
        ("delete", _) => Verb::Delete,
        _ => Verb::Write,
    };
    // Kubernetes' own nodes, jobs and secrets are not served.
    let kind = Kind::from_plural(&asked.resource)
        .filter(|kind| asked.group == if *kind == Kind::Event { "" } else { crate::api::GROUP });
    match (kind, asked.resource.as_str()) {
        (Some(kind), _) => {
            let namespace = Some(&*asked.namespace).filter(|name| !name.is_empty()).or(caller.namespace.as_deref());
            authorise(caller, verb, Target::Records { kind, namespace: namespace.filter(|_| kind.is_namespaced()) })
        }
        (None, "namespaces") if verb == Verb::Read => Ok(()),
        (None, "*" | "") if caller.role == Role::Admin => Ok(()),
        (None, _) => Err(ApiError::forbidden("that is not a kind that this token can use in Berth")),
    }
}
