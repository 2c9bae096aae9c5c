//! The documents from which kubectl learns what is served.

use serde_json::{Map, Value, json};

use crate::api::{API_VERSION, GROUP, Kind, schema};

/// The Kubernetes release whose conventions are followed. kubectl warns if it is far from its own.
const KUBERNETES_MINOR: &str = "34";

pub fn document(path: &[&str]) -> Option<Value> {
    let version = json!({"groupVersion": API_VERSION, "version": "v1"});
    let group = json!({"apiVersion": "v1", "kind": "APIGroup", "name": GROUP, "versions": [version], "preferredVersion": version});
    Some(match path {
        ["version"] => json!({
            "major": "1",
            "minor": KUBERNETES_MINOR,
            "gitVersion": format!("v1.{KUBERNETES_MINOR}.0+berth.{}", env!("CARGO_PKG_VERSION")),
            "gitCommit": "", "gitTreeState": "", "buildDate": "", "goVersion": "", "compiler": "rustc",
            "platform": format!("{}/{}", std::env::consts::OS, std::env::consts::ARCH),
        }),
        ["api"] => json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}),
        ["api", "v1"] => {
            let namespaces = json!({
                "name": "namespaces", "singularName": "namespace", "kind": "Namespace", "namespaced": false,
                "verbs": ["create", "get", "list", "patch", "update"], "shortNames": ["ns"],
            });
            resource_list("v1", vec![resource(Kind::Event), namespaces])
        }
        ["apis"] => json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": [group]}),
        ["apis", GROUP] => group,
        ["apis", GROUP, "v1"] => resource_list(API_VERSION, kinds().flat_map(with_subresources).collect()),
        ["openapi", "v3"] => {
            let url = format!("/openapi/v3/apis/{API_VERSION}");
            json!({"paths": {format!("apis/{API_VERSION}"): {"serverRelativeURL": url}}})
        }
        ["openapi", "v3", "apis", GROUP, "v1"] => openapi(),
        _ => return None,
    })
}

/// The kinds that are served in Berth's own API group.
pub fn kinds() -> impl Iterator<Item = Kind> {
    Kind::ALL.iter().copied().filter(|kind| !matches!(kind, Kind::Event | Kind::Epoch))
}

pub fn has_status(kind: Kind) -> bool {
    !matches!(kind, Kind::Event | Kind::Token)
}

fn resource_list(version: &str, resources: Vec<Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version, "resources": resources})
}

fn resource(kind: Kind) -> Value {
    let verbs: &[&str] = match kind {
        Kind::Event | Kind::Token => &["delete", "get", "list", "watch"],
        Kind::Attachment => &["get", "list", "patch", "update", "watch"],
        Kind::Allocation | Kind::JobVersion => &["delete", "get", "list", "patch", "update", "watch"],
        _ => &["create", "delete", "get", "list", "patch", "update", "watch"],
    };
    // As in Kubernetes, `delete all --all` must not reach storage.
    let categories: &[&str] = match kind {
        Kind::Job | Kind::Allocation => &["all"],
        Kind::Plugin | Kind::Volume | Kind::Attachment | Kind::Snapshot | Kind::Transfer => &["storage"],
        _ => &[],
    };
    json!({
        "name": kind.plural(), "singularName": kind.singular(), "kind": kind, "namespaced": kind.is_namespaced(),
        "verbs": verbs, "shortNames": kind.short_names(), "categories": categories,
    })
}

fn with_subresources(kind: Kind) -> impl Iterator<Item = Value> {
    let subresource = |name| {
        json!({
            "name": format!("{}/{name}", kind.plural()), "singularName": "", "kind": kind,
            "namespaced": kind.is_namespaced(), "verbs": ["get", "patch", "update"],
        })
    };
    let scale = (kind == Kind::Job).then(|| {
        let mut scale = subresource("scale");
        scale["group"] = json!("autoscaling");
        scale["version"] = json!("v1");
        scale["kind"] = json!("Scale");
        scale
    });
    [Some(resource(kind)), has_status(kind).then(|| subresource("status")), scale].into_iter().flatten()
}

/// The OpenAPI document. `kubectl explain` needs it, and it tells `kubectl apply` to leave validation to the server. It
/// lists no kinds of patch, because `kubectl apply` would then switch to a strategic merge.
fn openapi() -> Value {
    let mut paths = Map::new();
    let mut schemas = Map::new();
    for kind in kinds() {
        let scope = if kind.is_namespaced() { "namespaces/{namespace}/" } else { "" };
        let name = format!("dev.berth.v1.{kind}");
        let content = json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{name}")}}});
        let parameter = |name| json!({"name": name, "in": "query", "schema": {"type": "string"}});
        let patch = json!({
            "x-kubernetes-group-version-kind": {"group": GROUP, "version": "v1", "kind": kind},
            "parameters": (["dryRun", "fieldManager", "fieldValidation"].map(parameter)),
            "responses": {"200": {"description": "The record.", "content": content}},
        });
        paths.insert(format!("/apis/{API_VERSION}/{scope}{}/{{name}}", kind.plural()), json!({"patch": patch}));
        schemas.insert(name, schema::for_openapi(kind));
    }
    let info = json!({"title": "Berth", "version": env!("CARGO_PKG_VERSION")});
    json!({"openapi": "3.0.0", "info": info, "paths": paths, "components": {"schemas": schemas}})
}
