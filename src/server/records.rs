//! Gets, creates, replaces, patches and deletes one record.

use crate::api::Role;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde::Deserialize;
use serde_json::Value;

use super::admission::{self, Admitted, Half, Options, Preconditions};
use super::authorise::Target;
use super::error::{ApiError, Result};
use super::present::{Form, JSON};
use super::request::{Call, STRATEGIC};
use crate::api::{Key, Kind, Metadata, Object, Ref, parse};
use crate::cache::Cluster;

/// The record as it is now, whichever controller last wrote it.
pub async fn fresh(cluster: &Cluster, target: &Ref) -> Result<Object> {
    cluster.catch_up().await?;
    cluster.view().object(target).ok_or_else(|| ApiError::not_found(target))
}

pub async fn get(cluster: &Cluster, target: &Ref, call: &Call) -> Result<Response> {
    Ok((JSON, Form::of(call, Target::record(target)).one(&fresh(cluster, target).await?, cluster.clock().now()))
        .into_response())
}

pub async fn create(
    cluster: &Cluster,
    kind: Kind,
    namespace: Option<&str>,
    call: &Call,
    body: &[u8],
) -> Result<Response> {
    let mut body = call.json(body)?;
    generate_name(cluster, &mut body);
    let name = body["metadata"]["name"].as_str().unwrap_or_default();
    let target = Ref::new(kind, &Key::new(namespace.unwrap_or_default(), name));
    let mut object = parse(kind, body).map_err(|faults| ApiError::invalid(&target, faults))?;
    if namespace.is_some() {
        admission::place(&mut object, &target)?;
    }
    Ok(answer(cluster, call, admission::create(cluster, object, options(call, Half::Spec)?).await?))
}

/// Turns `metadata.generateName` into a name, unless the record has one.
fn generate_name(cluster: &Cluster, record: &mut Value) {
    let Some(Value::Object(metadata)) = record.get_mut("metadata") else { return };
    if let Some(Value::String(stem)) = metadata.remove("generateName")
        && metadata.get("name").is_none_or(|name| name == "")
    {
        // The stem is cut so that the name fits every kind.
        metadata.insert("name".into(), format!("{stem:.55}{:08x}", cluster.new_uid().bits() as u32).into());
    }
}

pub async fn replace(cluster: &Cluster, target: &Ref, half: Half, call: &Call, body: &[u8]) -> Result<Response> {
    let mut object = half.read(target, call.json(body)?)?;
    admission::place(&mut object, target)?;
    Ok(answer(cluster, call, admission::update(cluster, object, options(call, half)?).await?))
}

pub async fn patch(cluster: &Cluster, target: &Ref, half: Half, call: &Call, body: &[u8]) -> Result<Response> {
    let body = call.json(body)?;
    let expects_merged_lists = call.content_type == STRATEGIC && has_list_of_maps(&body);
    let mut admitted = admission::patch(cluster, target, &call.patch(body)?, options(call, half)?).await?;
    if expects_merged_lists {
        admitted.warnings.push("a list in a patch replaces the whole list; --type=json changes one entry".into());
    }
    Ok(answer(cluster, call, admitted))
}

fn has_list_of_maps(patch: &Value) -> bool {
    match patch {
        Value::Array(items) => items.iter().any(Value::is_object),
        Value::Object(map) => map.values().any(has_list_of_maps),
        _ => false,
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct DeleteOptions {
    /// For a deletion, kubectl asks for a dry run only in the body, and not in the query.
    dry_run: Option<Vec<String>>,
    /// The `uid` and `resourceVersion` that the record must have.
    preconditions: Option<Metadata>,
    propagation_policy: Option<String>,
    orphan_dependents: Option<bool>,
}

pub async fn delete(cluster: &Cluster, target: &Ref, call: &Call, body: &[u8]) -> Result<Response> {
    let mut body = call.json(body)?;
    if let Some(Value::Object(preconditions)) = body.get_mut("preconditions") {
        preconditions.retain(|_, value| !value.is_null());
    }
    let asked = Option::<DeleteOptions>::deserialize(body).map_err(ApiError::bad_request)?.unwrap_or_default();
    let policy = asked.propagation_policy.as_deref().or(call.query.propagation_policy.as_deref());
    if policy == Some("Orphan") || asked.orphan_dependents == Some(true) {
        return Err(ApiError::bad_request("Berth cannot orphan: what a record owns goes with it"));
    }
    let dry_run = call.is_dry_run()? || asked.dry_run.is_some_and(|stages| !stages.is_empty());
    let expected = Preconditions::from(&asked.preconditions.unwrap_or_default());
    let mut admitted =
        admission::delete(cluster, target, expected, Options { dry_run, ..options(call, Half::Spec)? }).await?;
    if policy == Some("Foreground") {
        admitted.warnings.push("Berth removes what a record owns in the background".into());
    }
    Ok(answer(cluster, call, admitted))
}

pub fn options(call: &Call, half: Half) -> Result<Options<'_>> {
    Ok(Options {
        dry_run: call.is_dry_run()?,
        half,
        by_editor: call.caller.role == Role::Editor,
        witness: call.witness.as_ref(),
    })
}

fn answer(cluster: &Cluster, call: &Call, admitted: Admitted) -> Response {
    let code = if admitted.created { StatusCode::CREATED } else { StatusCode::OK };
    let body =
        Form::of(call, Target::record(&admitted.object.reference())).one(&admitted.object, cluster.clock().now());
    warning((code, JSON, body).into_response(), &admitted.warnings)
}

pub fn warning(mut response: Response, warnings: &[String]) -> Response {
    for value in warnings.iter().filter_map(|text| HeaderValue::try_from(format!("299 - {text:?}")).ok()) {
        response.headers_mut().append(header::WARNING, value);
    }
    response
}
