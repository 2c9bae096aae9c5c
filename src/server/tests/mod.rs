//! The router over a store in memory, with no listener and no reconcilers.

mod bounds;
mod crowding;
mod editors;
mod lists;
mod secrets;
mod status;
mod storage;
mod undelete;
mod watches;
mod writes;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use http::Request;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;

use super::authorise::Caller;
use crate::api::{Kind, Object, Revision, Role, Txn, Uid, parse};
use crate::cache::{Clock, Cluster};
use crate::store::{Memory, Outcome, Store};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const MERGE: &str = "application/merge-patch+json";
const JSON_PATCH: &str = "application/json-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

#[derive(Clone)]
struct Api {
    cluster: Arc<Cluster>,
    router: Router,
    role: Option<Role>,
    token: &'static str,
    accept: &'static str,
    namespace: Option<&'static str>,
}

struct Answer {
    code: u16,
    warnings: String,
    body: Value,
}

impl Answer {
    #[track_caller]
    fn ok(self) -> Value {
        assert!(self.code < 300, "{}", self.body);
        self.body
    }

    #[track_caller]
    fn refused(self, code: u16, words: &str) {
        assert!(self.code == code && self.body["message"].as_str().unwrap().contains(words), "{}", self.body);
    }
}

impl Api {
    async fn new() -> Self {
        Self::over(Arc::new(Memory::new())).await
    }

    async fn over(store: Arc<dyn Store>) -> Self {
        let clock = Clock::simulated("2026-01-01T00:00:00Z".parse().unwrap(), 1);
        let (cluster, following) = Cluster::open(store, clock).await.unwrap();
        tokio::spawn(following);
        let router = super::router(cluster.clone());
        Self { cluster, router, role: Some(Role::Admin), token: "admin", accept: "application/json", namespace: None }
    }

    fn read_only(&self) -> Self {
        Self { role: Some(Role::ReadOnly), token: "reader", ..self.clone() }
    }

    fn with_token(&self, token: &'static str) -> Self {
        Self { token, ..self.clone() }
    }

    fn tables(&self) -> Self {
        Self { accept: TABLE, ..self.clone() }
    }

    /// A relative path is in the default namespace, or in none if its kind has none.
    async fn open(&self, method: &str, path: &str, content_type: &str, body: Body) -> Response {
        let uri = match Kind::from_plural(path.split(['/', '?']).next().unwrap()) {
            Some(Kind::Event) => format!("/api/v1/namespaces/default/{path}"),
            Some(kind) if kind.is_namespaced() => format!("/apis/berth.dev/v1/namespaces/default/{path}"),
            Some(_) => format!("/apis/berth.dev/v1/{path}"),
            None => path.into(),
        };
        let request = Request::builder().method(method).uri(uri);
        let mut request =
            request.header("content-type", content_type).header("accept", self.accept).body(body).unwrap();
        if let Some(role) = self.role {
            request
                .extensions_mut()
                .insert(Caller { namespace: self.namespace.map(Into::into), ..Caller::new(self.token, role) });
        }
        self.router.clone().oneshot(request).await.unwrap()
    }

    async fn send(&self, method: &str, path: &str, content_type: &str, body: Value) -> Answer {
        let body = if body.is_null() { Body::empty() } else { body.to_string().into() };
        let (parts, body) = self.open(method, path, content_type, body).await.into_parts();
        let bytes = body.collect().await.unwrap().to_bytes();
        Answer {
            code: parts.status.as_u16(),
            warnings: parts.headers.get_all("warning").iter().map(|value| value.to_str().unwrap()).collect(),
            body: serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into()),
        }
    }

    async fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "", Value::Null).await
    }

    async fn create(&self, path: &str, name: &str, spec: Value) -> Answer {
        self.send("POST", path, "", json!({"metadata": {"name": name}, "spec": spec})).await
    }

    async fn merge(&self, path: &str, patch: Value) -> Answer {
        self.send("PATCH", path, MERGE, patch).await
    }

    async fn delete(&self, path: &str) -> Answer {
        self.send("DELETE", path, "", Value::Null).await
    }

    /// Stores new records in one revision, as a reconciler does.
    async fn plant(&self, objects: impl IntoIterator<Item = Object>) {
        let mut txn = Txn::default();
        for mut object in objects {
            object.stamp(self.cluster.new_uid(), self.cluster.clock().now());
            txn.put(object);
        }
        assert!(matches!(self.cluster.commit(txn, None).await, Ok(Outcome::Committed(_))));
    }

    fn revision(&self) -> Revision {
        self.cluster.view().revision()
    }
}

fn job() -> Value {
    json!({"tasks": [{"name": "main", "command": ["true"]}]})
}

/// A record of `kind` in the default namespace, with as little in it as the kind allows.
fn sample(kind: Kind, name: &str) -> Object {
    let uid = Uid::from_random(1);
    let spec = match kind {
        Kind::Job => job(),
        Kind::JobVersion => json!({"job": "db", "revision": 1, "version": "v", "tasks": []}),
        Kind::Allocation => {
            json!({"job": "db", "index": 0, "node": "n", "type": "Service", "version": "v", "tasks": []})
        }
        Kind::Volume => json!({"plugin": "p"}),
        Kind::Snapshot => json!({"volume": "data"}),
        Kind::Transfer => json!({"volume": "data", "to": {"node": "n"}}),
        Kind::Backup => json!({"volume": "data", "repository": "offsite"}),
        Kind::FencePolicy => json!({"power": {"command": ["fence_dummy"]}}),
        Kind::Repository => json!({"url": "/backups", "secret": "default/keys"}),
        Kind::Attachment => json!({
            "volume": "data", "node": "n", "volumeUid": uid, "plugin": "p", "externalId": "d", "storageNode": "s",
            "attach": true, "shape": {"accessMode": "SingleNodeWriter", "mode": "Filesystem"},
        }),
        Kind::Event => json!({
            "about": {"kind": "Node", "name": "n"}, "aboutUid": uid, "type": "Warning", "reason": "Lost",
            "message": "gone\u{1b}[2J", "count": 1, "lastSeen": "2026-01-01T00:00:00Z",
        }),
        Kind::Token => json!({"role": "Admin", "hash": "0".repeat(64)}),
        Kind::Epoch => json!({"number": 1, "recovering": false}),
        Kind::Plugin | Kind::Secret | Kind::Node => json!({}),
    };
    parse(kind, json!({"metadata": {"name": name, "namespace": "default"}, "spec": spec})).unwrap()
}

fn names(list: &Value) -> Vec<&str> {
    list["items"].as_array().unwrap().iter().map(|item| item["metadata"]["name"].as_str().unwrap()).collect()
}

fn version(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap()
}
