//! Recent changes, numbered, and shared by all watchers.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::api::{Change, Object, Revision, Strings, Task, Tasks, Timestamp, VolumeSpec, VolumeTemplate, limits};
use crate::server::filter::Filter;
use crate::server::present::Form;

pub struct Entry {
    pub revision: Revision,
    change: Change,
    weight: usize,
    /// The JSON made so far, by form and by whether the record is shown as gone. Nothing is serialised until a watcher
    /// asks.
    rendered: Mutex<Vec<((Form, bool), Bytes)>>,
}

impl Entry {
    pub fn concerns(&self, filter: &Filter) -> bool {
        self.change.sides().any(|side| filter.matches(side))
    }

    /// The event's type and object. A record that enters or leaves the filter is added or deleted.
    pub fn event(&self, filter: &Filter, form: Form, now: Timestamp) -> Option<(&'static str, Bytes)> {
        let [old, new] = [&self.change.old, &self.change.new].map(|side| side.as_ref().filter(|it| filter.matches(it)));
        let (r#type, object) = match (old, new) {
            (None, new) => ("ADDED", new?),
            (Some(_), Some(new)) => ("MODIFIED", new),
            (Some(old), None) => ("DELETED", old),
        };
        let key = (form, new.is_none());
        let mut rendered = self.rendered.lock();
        if let Some((_, json)) = rendered.iter().find(|(known, _)| *known == key) {
            return Some((r#type, json.clone()));
        }
        let mut object = object.clone();
        if new.is_none() {
            // Clients resume from the version of the last event, so a deleted record carries the revision of this
            // change.
            object.metadata_mut().resource_version = self.revision;
        }
        let json = Bytes::from(form.one(&object, now).into_boxed_slice());
        rendered.push((key, json.clone()));
        Some((r#type, json))
    }
}

pub struct History {
    entries: VecDeque<Arc<Entry>>,
    /// The number of the oldest entry.
    first: u64,
    weight: usize,
    /// Every change after this revision is here.
    pub floor: Revision,
    pub head: Revision,
}

impl History {
    pub fn after(revision: Revision) -> Self {
        Self { entries: VecDeque::new(), first: 0, weight: 0, floor: revision, head: revision }
    }

    /// Adds a change, drops the oldest ones that exceed the limits, and returns the new change's number.
    pub fn push(&mut self, revision: Revision, change: &Change) -> u64 {
        let weight = change.sides().map(weight).max().unwrap_or_default();
        self.weight += weight;
        self.entries.push_back(Arc::new(Entry {
            revision,
            change: change.clone(),
            weight,
            rendered: Mutex::default(),
        }));
        while self.entries.len() > limits::WATCH_HISTORY || self.weight > limits::WATCH_HISTORY_BYTES {
            let Some(oldest) = self.entries.pop_front() else { break };
            self.first += 1;
            self.floor = oldest.revision;
            self.weight -= oldest.weight;
        }
        self.first + self.entries.len() as u64 - 1
    }

    pub fn has(&self, number: u64) -> bool {
        number >= self.first
    }

    /// The number that the first change after `revision` has, or will have.
    pub fn number_after(&self, revision: Revision) -> u64 {
        self.first + self.entries.partition_point(|entry| entry.revision <= revision) as u64
    }

    pub fn starting_at(&self, number: u64) -> impl Iterator<Item = (u64, &Arc<Entry>)> {
        let skipped = (number.saturating_sub(self.first) as usize).min(self.entries.len());
        (self.first + skipped as u64..).zip(self.entries.range(skipped..))
    }
}

/// The memory that keeping `object` costs, from the parts that a user can make large.
fn weight(object: &Object) -> usize {
    const ENTRY: usize = 48;
    fn texts<'a>(texts: impl Iterator<Item = &'a String>) -> usize {
        texts.map(|text| text.len() + ENTRY).sum()
    }
    let map = |map: &Strings| texts(map.keys().chain(map.values()));
    let volume =
        |spec: &VolumeSpec| map(&spec.parameters) + map(&spec.context) + spec.topology.iter().map(map).sum::<usize>();
    let task = |task: &Task| {
        let files = task.files.iter().flat_map(|file| file.text.iter().chain([&file.path]));
        let paths = task.mounts.iter().map(|mount| &mount.path).chain(task.secret_env.keys());
        size_of::<Task>() + map(&task.env) + texts(task.command.iter().chain(&task.args).chain(files).chain(paths))
    };
    let job = |tasks: &Tasks, templates: &[VolumeTemplate]| {
        tasks.iter().map(task).chain(templates.iter().map(|template| volume(&template.spec))).sum()
    };
    let spec = match object {
        Object::Job(it) => job(&it.spec.tasks, &it.spec.volume_templates),
        Object::JobVersion(it) => job(&it.spec.tasks, &it.spec.volume_templates),
        // Allocations share their tasks in the view, but each serialised allocation has its own copy of them.
        Object::Allocation(it) => job(&it.spec.tasks, &[]),
        Object::Volume(it) => volume(&it.spec),
        Object::Secret(it) => it.spec.data.iter().map(|(key, value)| key.len() + value.expose().len() + ENTRY).sum(),
        _ => 0,
    };
    1024 + spec + map(&object.metadata().annotations) + 2 * ENTRY * object.metadata().labels.len()
}
