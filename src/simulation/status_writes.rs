//! What a client with write access may send to `/status`, by mistake or to get a stuck record moving.

use serde_json::{Value, json};

use super::site::Request;
use super::world::World;
use crate::api::Kind;
use crate::view::View;

fn patches() -> Vec<(Kind, Value)> {
    vec![
        (Kind::Attachment, Value::Null),
        (Kind::Attachment, json!({"claims": null})),
        (Kind::Attachment, json!({"phase": "Detaching", "unmounted": true, "claims": null})),
        (Kind::Allocation, Value::Null),
        (Kind::Allocation, json!({"phase": "Failed"})),
        (Kind::Volume, Value::Null),
        (Kind::Volume, json!({"externalId": null})),
        (Kind::Volume, json!({"nodes": ["elsewhere"], "allocations": null})),
        (Kind::Snapshot, Value::Null),
        (Kind::Node, json!({"identity": null})),
        (Kind::Node, json!({"heartbeating": false})),
        (Kind::Plugin, json!({"attachRequired": false, "provider": null})),
        (Kind::Job, Value::Null),
        (Kind::Job, json!({"running": 7, "ready": 7})),
    ]
}

impl World {
    pub fn status_write(&mut self, view: &View) -> Option<Request> {
        let (kind, status) = self.pick(patches().into_iter().filter(|(kind, _)| view.count(*kind) > 0))?;
        let target = self.pick(view.list(kind, None, None))?.reference();
        Some(Request::PatchStatus(target, status))
    }
}
