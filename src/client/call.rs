//! Requests, before they are sent.

use std::fmt::Write;

use bytes::Bytes;
use http::Method;
use serde::Serialize;

use crate::api::{API_VERSION, Key, Kind, Name, Ref};

const JSON: &str = "application/json";

#[derive(Clone, Debug)]
pub struct Call {
    pub(super) method: Method,
    /// The path, including its query string.
    pub(super) path: String,
    pub(super) accept: &'static str,
    pub(super) content_type: &'static str,
    pub(super) body: Bytes,
}

impl Call {
    fn new(method: Method, path: String) -> Self {
        Self { method, path, accept: JSON, content_type: JSON, body: Bytes::new() }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path.into())
    }

    pub fn post(path: impl Into<String>) -> Self {
        Self::new(Method::POST, path.into())
    }

    pub fn delete(path: impl Into<String>) -> Self {
        Self::new(Method::DELETE, path.into())
    }

    pub fn merge_patch(path: impl Into<String>, patch: &impl Serialize) -> Self {
        Self { content_type: "application/merge-patch+json", ..Self::new(Method::PATCH, path.into()).body(patch) }
    }

    pub fn body(self, body: &impl Serialize) -> Self {
        // Records and JSON values have string keys and no fallible field, so they always serialise.
        Self { body: serde_json::to_vec(body).unwrap_or_default().into(), ..self }
    }

    pub fn with(mut self, parameter: &str, value: impl ToString) -> Self {
        let separator = if self.path.contains('?') { '&' } else { '?' };
        self.path = format!("{}{separator}{parameter}={}", self.path, escape(&value.to_string()));
        self
    }

    pub fn with_any(self, parameter: &str, value: Option<impl ToString>) -> Self {
        value.into_iter().fold(self, |call, value| call.with(parameter, value))
    }

    /// Asks the server to check the write and answer it, but not to store it.
    pub fn dry_run(self, is_dry: bool) -> Self {
        self.with_any("dryRun", is_dry.then_some("All"))
    }

    /// Asks for columns ready to print, in place of records.
    pub fn as_table(self) -> Self {
        Self { accept: "application/json;as=Table;v=v1;g=meta.k8s.io", ..self }
    }
}

/// Some of the records of one kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub kind: Kind,
    namespace: Option<Name>,
    labels: Option<String>,
    fields: Vec<String>,
}

impl Query {
    /// All records of the kind, in every namespace.
    pub fn all(kind: Kind) -> Self {
        Self { kind, namespace: None, labels: None, fields: Vec::new() }
    }

    pub fn one(record: &Ref) -> Self {
        Self::all(record.kind).within(&record.namespace).field("metadata.name", &record.name)
    }

    /// The allocations of a job.
    pub fn allocations_of(job: &Key) -> Self {
        Self::all(Kind::Allocation).within(&job.namespace).field("spec.job", &job.name)
    }

    /// The events of one record.
    pub fn workers_of(owner: &Ref) -> Self {
        let allocations = Self::all(Kind::Allocation).within(&owner.namespace);
        allocations.field("owner.kind", owner.kind.singular()).field("owner.name", &owner.name)
    }

    pub fn events_of(record: &Ref) -> Self {
        let events = Self::all(Kind::Event).within(&record.namespace);
        events.field("involvedObject.kind", record.kind).field("involvedObject.name", &record.name)
    }

    /// An empty namespace means all of them. Cluster-wide kinds ignore it.
    pub fn within(self, namespace: &Name) -> Self {
        Self { namespace: Some(namespace.clone()).filter(|name| self.kind.is_namespaced() && !name.is_empty()), ..self }
    }

    pub fn labelled(self, selector: impl Into<Option<String>>) -> Self {
        Self { labels: selector.into(), ..self }
    }

    pub fn field(self, field: &str, value: impl std::fmt::Display) -> Self {
        self.fields(format!("{field}={value}"))
    }

    pub fn fields(mut self, selector: String) -> Self {
        self.fields.push(selector);
        self
    }

    pub fn path(&self) -> String {
        let group = if self.kind == Kind::Event { "/api/v1".into() } else { format!("/apis/{API_VERSION}") };
        let scope = self.namespace.as_ref().map(|name| format!("/namespaces/{}", escape(name))).unwrap_or_default();
        format!("{group}{scope}/{}", self.kind.plural())
    }

    pub fn call(&self) -> Call {
        let fields = (!self.fields.is_empty()).then(|| self.fields.join(","));
        Call::get(self.path()).with_any("labelSelector", self.labels.as_ref()).with_any("fieldSelector", fields)
    }
}

pub fn path_of(record: &Ref) -> String {
    format!("{}/{}", Query::all(record.kind).within(&record.namespace).path(), escape(&record.name))
}

fn escape(text: &str) -> String {
    text.bytes().fold(String::new(), |mut escaped, byte| {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            escaped.push(byte.into());
        } else {
            let _ = write!(escaped, "%{byte:02X}");
        }
        escaped
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_steer_the_path_or_the_query() {
        let record = Ref::new(Kind::Job, &Key::new("a/b", "c?d"));
        assert_eq!(path_of(&record), "/apis/berth.dev/v1/namespaces/a%2Fb/jobs/c%3Fd");
        let call = Query::all(Kind::Node).within(&"a".into()).labelled("x in (y)&z".to_owned()).call();
        assert_eq!(call.path, "/apis/berth.dev/v1/nodes?labelSelector=x%20in%20%28y%29%26z");
    }
}
