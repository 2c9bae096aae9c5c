//! A Job's `count`, as the `autoscaling/v1` Scale that kubectl reads and writes.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::Method;
use serde_json::{Value, json};

use super::admission::{self, Half};
use super::error::{ApiError, Result};
use super::records;
use super::request::Call;
use crate::api::{JOB_LABEL, Job, JobSpec, JobType, Metadata, Object, Ref, Spec};
use crate::cache::Cluster;

pub async fn serve(cluster: &Cluster, method: &Method, target: &Ref, call: &Call, body: &[u8]) -> Result<Response> {
    let body = call.json(body)?;
    let options = records::options(call, Half::Spec)?;
    let admitted = match *method {
        Method::GET => {
            return Ok(Json(scale_of(job(target, Some(&records::fresh(cluster, target).await?))?)).into_response());
        }
        Method::PUT => admission::edit(cluster, target, options, |old| scaled(job(target, old)?, &body)).await?,
        Method::PATCH => {
            let patch = call.patch(body)?;
            let change = |old: Option<&Object>| {
                let job = job(target, old)?;
                let mut scale = scale_of(job);
                patch.on_document(&mut scale)?;
                scaled(job, &scale)
            };
            admission::edit(cluster, target, options, change).await?
        }
        _ => return Err(ApiError::not_allowed(format_args!("{method} is not allowed on a job's scale"))),
    };
    Ok(records::warning(Json(scale_of(job(target, Some(&admitted.object))?)).into_response(), &admitted.warnings))
}

fn job<'a>(target: &Ref, stored: Option<&'a Object>) -> Result<&'a Arc<Job>> {
    stored.and_then(JobSpec::find_in).ok_or_else(|| ApiError::not_found(target))
}

fn scale_of(job: &Job) -> Value {
    let Metadata { name, namespace, uid, resource_version, creation_timestamp, .. } = &job.metadata;
    json!({
        "apiVersion": "autoscaling/v1",
        "kind": "Scale",
        "metadata": {
            "name": name, "namespace": namespace, "uid": uid,
            "resourceVersion": resource_version.to_string(), "creationTimestamp": creation_timestamp,
        },
        "spec": {"replicas": job.spec.count},
        "status": {"replicas": job.status.running, "selector": format!("{JOB_LABEL}={name}")},
    })
}

fn scaled(job: &Job, scale: &Value) -> Result<Object> {
    let target = job.reference();
    if job.spec.r#type == JobType::System {
        let message = "a System job has one copy on each matching node; change its nodeSelector instead";
        return Err(ApiError::invalid_field(&target, "spec.replicas", message));
    }
    let spec = scale["spec"].as_object().filter(|spec| spec.keys().all(|field| field == "replicas"));
    let spec = spec.ok_or_else(|| ApiError::invalid_field(&target, "spec", "must be a map with only `replicas`"))?;
    let mut record = json!(job);
    // Clients written in Go leave out a field that is zero, so a missing count means 0.
    record["spec"]["count"] = spec.get("replicas").filter(|count| !count.is_null()).cloned().unwrap_or(json!(0));
    for precondition in ["uid", "resourceVersion"] {
        record["metadata"][precondition] = scale["metadata"][precondition].clone();
    }
    Half::Spec.read(&target, record)
}
