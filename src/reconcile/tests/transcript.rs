//! The steps that the reconcilers take, as lines that a person can read.

use std::time::Duration;

use crate::api::{Condition, ConditionType, EventType, Kind, Object, Reason, Request, Write};
use crate::reconcile::Step;
use crate::view::View;
use crate::words::listed;

#[derive(Default)]
pub struct Transcript {
    text: String,
    /// The uptime of the last line.
    last_time: Duration,
    /// Text that holds a random uid, with what is shown in its place.
    stand_ins: Vec<(String, String)>,
}

impl Transcript {
    pub fn add_heading(&mut self, heading: &str) {
        self.text += &format!("\n# {heading}\n");
    }

    /// `view` is the one that the step was planned on.
    pub fn add_step(&mut self, view: &View, uptime: Duration, step: &Step) {
        let mut lines: Vec<_> = step.txn.writes.iter().filter_map(|write| self.describe_write(view, write)).collect();
        let warnings = step.notices.iter().filter(|notice| notice.r#type == EventType::Warning);
        lines.extend(warnings.map(|notice| format!("warn    {}: {}", notice.about, notice.message)));
        lines.extend(step.call.iter().map(|call| match &call.call.request {
            Request::Attach { storage_node, .. } | Request::Detach { storage_node, .. } => {
                format!("CALL    {} on {storage_node}", call.method())
            }
            _ => format!("CALL    {}", call.method()),
        }));
        if !lines.is_empty() && uptime != self.last_time {
            self.last_time = uptime;
            lines.insert(0, format!("(at {}s)", uptime.as_secs()));
        }
        for line in lines {
            self.text += &format!("{line}\n");
        }
    }

    /// The lines added since the last call.
    pub fn take(&mut self) -> String {
        let text = std::mem::take(&mut self.text);
        self.stand_ins.iter().fold(text, |text, (random, stand_in)| text.replace(random, stand_in))
    }

    /// Nothing for a write that changes nothing that is shown.
    fn describe_write(&mut self, view: &View, write: &Write) -> Option<String> {
        let new = match write {
            Write::Put(object) => object,
            Write::Delete(record) if record.kind == Kind::JobVersion => return None,
            Write::Delete(record) => return Some(format!("remove  {record}")),
        };
        let old = view.object(&new.reference());
        if old.is_none() && new.kind() == Kind::Allocation {
            let name = &new.metadata().name;
            let (stem, _) = name.rsplit_once('-')?;
            let earlier = self.stand_ins.iter().filter(|(other, _)| other.starts_with(&format!("{stem}-"))).count();
            self.stand_ins.push((name.to_string(), format!("{stem}#{}", earlier + 1)));
        }
        if new.kind() == Kind::Volume {
            self.stand_ins.push((new.metadata().uid.to_string(), format!("<{}>", new.metadata().name)));
        }
        let verb = match old {
            _ if new.kind() == Kind::JobVersion => return None,
            None => "create",
            Some(old) if new.metadata().is_deleting() && !old.metadata().is_deleting() => "delete",
            Some(old) if summary(&old) == summary(new) => return None,
            Some(_) => "update",
        };
        Some(format!("{verb}  {} {}", new.reference(), summary(new)))
    }
}

/// What matters most about a record, and what it waits for unless that wait ends by itself in moments.
fn summary(object: &Object) -> String {
    let facts = match object {
        Object::Allocation(allocation) => {
            let command = &allocation.spec.tasks[0].command[0];
            format!("runs {command} on {}, {}", allocation.spec.node, allocation.status.phase)
        }
        Object::Attachment(attachment) => {
            let claims = listed(attachment.status.claims.iter().map(|claim| &claim.allocation));
            format!("{}, claims: {}", attachment.status.phase, if claims.is_empty() { "none" } else { &claims })
        }
        Object::Volume(volume) => {
            let disk = volume.disk_state().id().map_or("no disk".into(), |disk| format!("disk {disk}"));
            listed([disk].into_iter().chain(volume.status.topology.iter().map(crate::words::pairs)))
        }
        Object::Job(job) => format!("{} of {} ready", job.status.ready, job.status.desired),
        Object::Plugin(plugin) => format!("{} of {} nodes", plugin.status.nodes_healthy, plugin.status.nodes_expected),
        Object::Node(node) if node.status.conditions.is_true(ConditionType::Drained) => "drained".into(),
        Object::Node(node) => format!("{:?}", node.standing()),
        Object::Snapshot(snapshot) => format!("ready to use: {}", snapshot.status.ready_to_use),
        _ => String::new(),
    };
    let is_told = |condition: &&Condition| {
        [ConditionType::Ready, ConditionType::Resized].contains(&condition.r#type)
            && !condition.reason.is_short_lived()
            && ![Reason::AllocationNotReady, Reason::WaitingForAttachment, Reason::Finished].contains(&condition.reason)
    };
    let waits = object.conditions().iter().filter(is_told);
    waits.fold(format!("[{facts}]"), |line, wait| format!("{line} {}: {}", wait.reason, wait.message))
}
