//! Namespaces, as kubectl expects them. They are not stored: every one is said to exist, and a write to one does nothing.

use std::collections::BTreeSet;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{Method, StatusCode};
use prost::Message;
use serde::Deserialize;
use serde_json::{Value, json};

use super::authorise::{Target, Verb, authorise};
use super::error::{ApiError, Result};
use super::request::Call;
use super::{discovery, protobuf};
use crate::api::{DEFAULT_NAMESPACE, Key, Kind, Name, check_name};
use crate::cache::Cluster;
use crate::view::View;

#[derive(Message, Deserialize)]
struct Written {
    #[prost(message, required, tag = "1")]
    metadata: Named,
}

#[derive(Message, Deserialize)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

pub fn serve(cluster: &Cluster, method: &Method, name: Option<&str>, call: &Call, body: &[u8]) -> Result<Response> {
    let (status, name) = match (method, name) {
        (&Method::GET, None) => {
            let names = call.caller.namespace.clone().map_or_else(|| in_use(&cluster.view()), |own| [own].into());
            let items: Vec<_> = names.iter().map(|name| namespace(name)).collect();
            return Ok(Json(json!({"apiVersion": "v1", "kind": "NamespaceList", "metadata": {}, "items": items}))
                .into_response());
        }
        // After a 404, kubectl would report a missing namespace instead of the missing record.
        (&Method::GET, Some(name)) => return Ok(Json(namespace(name)).into_response()),
        (&Method::POST, None) => {
            let from_json = || Written::deserialize(call.json(body)?).map_err(ApiError::bad_request);
            (StatusCode::CREATED, protobuf::unwrap::<Written>(body).unwrap_or_else(from_json)?.metadata.name)
        }
        (&Method::PUT | &Method::PATCH, Some(name)) => (StatusCode::OK, name.into()),
        _ => return Err(ApiError::not_allowed("namespaces need no deleting; one is gone when its records are")),
    };
    authorise(&call.caller, Verb::Write, Target::Records { kind: Kind::Job, namespace: Some(&name) })?;
    check_name(Kind::Job, &name).map_err(|why| ApiError::unprocessable(format_args!("the namespace {why}")))?;
    Ok((status, Json(namespace(&name))).into_response())
}

fn in_use(view: &View) -> BTreeSet<Name> {
    let mut names = BTreeSet::from([Name::new_static(DEFAULT_NAMESPACE)]);
    for kind in discovery::kinds().filter(|kind| kind.is_namespaced()) {
        let mut after = None;
        while let Some(object) = view.list(kind, None, after.as_ref()).next() {
            names.insert(object.metadata().namespace.clone());
            after = Some(Key::new(object.metadata().namespace.clone(), char::MAX.to_string()));
        }
    }
    names
}

fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}, "status": {"phase": "Active"}})
}
