//! What `berth dev` prints about each record: a line when it changes, and a panel with its present state.

use std::collections::BTreeMap;

use crate::api::{Allocation, AttachmentPhase, ConditionType, DEFAULT_NAMESPACE, Job, Kind, Name, Object, Ref};
use crate::cli::commands::apply;
use crate::cli::terminal::out::{Line, Table, Tone};
use crate::cli::terminal::progress::{self, Standing};
use crate::client::{Change, Mirror};
use crate::words::listed;

pub const KINDS: [Kind; 6] = [Kind::Node, Kind::Plugin, Kind::Volume, Kind::Attachment, Kind::Job, Kind::Allocation];

/// Remembers what was last printed about each record, so that only changes are printed.
#[derive(Default)]
pub struct Story {
    told: BTreeMap<Ref, String>,
    explained: BTreeMap<Ref, String>,
}

impl Story {
    pub fn tell(&mut self, Change { object, is_gone }: &Change) -> Option<Line> {
        let record = object.reference();
        let (tone, text) = match object {
            _ if !is_gone => state(object)?,
            Object::Attachment(attachment) => (Tone::Plain, format!("detached from {}", attachment.spec.node)),
            _ => (Tone::Plain, "deleted".into()),
        };
        let before =
            if *is_gone { Some(self.told.remove(&record)?) } else { self.told.insert(record.clone(), text.clone()) };
        let subject = match object {
            Object::Attachment(attachment) => Ref::new(Kind::Volume, &attachment.volume_key()),
            _ => record,
        };
        (before.as_ref() != Some(&text)).then(|| sentence(&subject, tone, text))
    }

    /// A line for each record that is not ready, saying what it waits for. A wait that was already printed is left out.
    pub fn explain(&mut self, mirror: &Mirror) -> Vec<Line> {
        let waits = shown(mirror).filter_map(|object| Some((object.reference(), wait(object)?)));
        let before = std::mem::replace(&mut self.explained, waits.collect());
        let news = self.explained.iter().filter(|(record, why)| before.get(record) != Some(why));
        news.map(|(record, why)| sentence(record, Tone::Waiting, why)).collect()
    }
}

pub fn applied(change: &apply::Change) -> Line {
    let (tone, verb) = change.verb();
    sentence(&change.manifest.reference(), tone, verb)
}

fn sentence(subject: &Ref, tone: Tone, text: impl std::fmt::Display) -> Line {
    Line::from(format!("{:17} ", name(subject))).and(tone, text)
}

fn name(record: &Ref) -> String {
    let is_usual = record.namespace.is_empty() || record.namespace == DEFAULT_NAMESPACE;
    if is_usual { record.to_string() } else { format!("{record} -n {}", record.namespace) }
}

fn shown(mirror: &Mirror) -> impl Iterator<Item = &Object> {
    mirror.objects().filter(|object| !matches!(object.kind(), Kind::Attachment | Kind::Allocation))
}

fn wait(object: &Object) -> Option<String> {
    match progress::readiness(object) {
        Standing::Done(_) => None,
        Standing::Waiting(why) | Standing::Failed(why) => Some(why),
    }
}

pub fn is_settled(mirror: &Mirror) -> bool {
    shown(mirror).all(|object| wait(object).is_none())
}

/// A record's state in a few words. Returns `None` if the leader has not looked at the record yet, or if its kind is
/// shown only through other records, as an Allocation is through its Job.
fn state(object: &Object) -> Option<(Tone, String)> {
    let is_ready = object.conditions().is_true(ConditionType::Ready);
    let text = match object {
        Object::Attachment(attachment) => {
            let (tone, verb) = match attachment.status.phase {
                AttachmentPhase::Attaching => (Tone::Waiting, "attaching to"),
                AttachmentPhase::Attached => (Tone::Good, "attached to"),
                AttachmentPhase::Detaching => (Tone::Waiting, "detaching from"),
            };
            return Some((tone, format!("{verb} {}", attachment.spec.node)));
        }
        _ if object.observed_generation() == 0 => return None,
        Object::Node(node) if node.spec.fenced => "fenced".into(),
        Object::Node(_) if !is_ready => "not ready".into(),
        Object::Node(node) if node.status.conditions.is_true(ConditionType::Drained) => "drained".into(),
        Object::Node(node) if node.is_draining() => "draining".into(),
        Object::Node(node) if node.spec.unschedulable => "cordoned".into(),
        Object::Node(_) => "ready".into(),
        Object::Plugin(plugin) => {
            let status = &plugin.status;
            let nodes = format!("{}/{}", status.nodes_healthy, status.nodes_expected);
            match format!("{}/{}", status.controllers_healthy, status.controllers_expected) {
                controllers if controllers == nodes || status.controllers_expected == 0 => format!("{nodes} healthy"),
                controllers => format!("{nodes} healthy on nodes, {controllers} controllers"),
            }
        }
        Object::Volume(volume) => match (&volume.status.external_id, volume.status.capacity) {
            (None, _) => "has no disk yet".into(),
            (Some(_), None) => "has its disk".into(),
            (Some(_), Some(size)) => format!("has a disk of {}", size.rounded()),
        },
        Object::Job(job) => match &job.status.run {
            Some(run) => format!("run {} {}", run.number, run.phase.to_string().to_lowercase()),
            None => format!("{}/{} ready", job.status.ready, job.status.desired),
        },
        _ => return None,
    };
    Some((if is_ready { Tone::Good } else { Tone::Waiting }, text))
}

/// One row for each record. If there is no room for all, the records that wait come first.
pub fn panel(mirror: &Mirror) -> Vec<Line> {
    const MAX_ROWS: usize = 10;
    let mut objects: Vec<_> = shown(mirror).map(|object| (object, wait(object))).collect();
    if objects.len() > MAX_ROWS {
        objects.sort_by_key(|(object, wait)| (wait.is_none(), object.kind() == Kind::Node));
    }
    let mut table = Table::default();
    for (object, wait) in objects.iter().take(MAX_ROWS) {
        let mark = if wait.is_none() { Line::new(Tone::Good, "● ") } else { Line::new(Tone::Waiting, "○ ") };
        let (tone, text) = state(object).unwrap_or((Tone::Waiting, "new".into()));
        let detail = wait.clone().unwrap_or_else(|| whereabouts(mirror, object));
        table.row([
            mark.and(Tone::Plain, name(&object.reference())),
            Line::new(tone, text),
            Line::new(Tone::Faint, detail),
        ]);
    }
    let mut lines = table.take_lines();
    if objects.len() > MAX_ROWS {
        lines.push(Line::new(Tone::Faint, format_args!("  and {} more", objects.len() - MAX_ROWS)));
    }
    lines
}

fn whereabouts(mirror: &Mirror, object: &Object) -> String {
    match object {
        Object::Node(node) => node.status.machine.address.to_string(),
        Object::Plugin(plugin) => plugin.status.provider.to_string(),
        Object::Volume(volume) if !volume.status.nodes.is_empty() => format!("on {}", listed(&volume.status.nodes)),
        Object::Job(job) if job.status.running > 0 => format!("on {}", listed(nodes_of(mirror, job))),
        _ => String::new(),
    }
}

pub fn nodes_of<'a>(mirror: &'a Mirror, job: &Job) -> std::collections::BTreeSet<&'a Name> {
    let is_of_job = |allocation: &&Allocation| {
        allocation.spec.job == *job.name() && allocation.metadata.namespace == job.metadata.namespace
    };
    mirror
        .all()
        .filter(is_of_job)
        .filter(|allocation| allocation.is_wanted())
        .map(|allocation| &allocation.spec.node)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Key, Plugin, PluginSpec};

    #[test]
    fn only_a_change_that_shows_is_told() {
        let mut story = Story::default();
        let mut tell = |healthy, is_gone| {
            let mut plugin = Plugin::new(&Key::global("local"), PluginSpec::default());
            plugin.status.observed_generation = 1;
            plugin.status.nodes_expected = 3;
            plugin.status.nodes_healthy = healthy;
            story.tell(&Change { object: plugin.into(), is_gone }).map(|line| line.render(false))
        };
        assert_eq!(tell(0, false).unwrap(), "plugin/local      0/3 healthy");
        assert_eq!(tell(0, false), None);
        assert_eq!(tell(3, false).unwrap(), "plugin/local      3/3 healthy");
        assert_eq!(tell(3, true).unwrap(), "plugin/local      deleted");
    }
}
