//! Which records a list or a watch is about.

use std::sync::Arc;

use smol_str::ToSmolStr;

use super::authorise::Target;
use super::error::{ApiError, Result};
use super::request::Parameters;
use crate::api::selector::Selector;
use crate::api::{API_VERSION, JOB_LABEL, Key, Kind, Name, Object, Record, Ref, Spec};
use crate::view::{View, global};

pub struct Filter {
    pub kind: Kind,
    namespace: Option<Name>,
    labels: Selector,
    fields: Selector,
}

/// A field that can be selected by, and how to read it.
type Field = (&'static str, fn(&Object) -> Option<Name>);

macro_rules! fields {
    ($kind:ident($record:ident): $($name:literal => $value:expr),+) => {
        &[$(($name, |object| match object {
            #[allow(unused_variables, reason = "a field may be a constant")]
            Object::$kind($record) => Some($value.to_smolstr()),
            _ => None,
        })),+]
    };
}

const OF_EVERY_KIND: &[Field] = &[
    ("metadata.name", |object| Some(object.metadata().name.clone())),
    ("metadata.namespace", |object| Some(object.metadata().namespace.clone())),
];

fn fields_of(kind: Kind) -> impl Iterator<Item = &'static Field> {
    let own: &[Field] = match kind {
        Kind::Job => fields!(Job(job): "spec.type" => job.spec.r#type),
        Kind::JobVersion => fields!(JobVersion(version): "spec.job" => version.spec.job),
        Kind::Allocation => fields!(Allocation(it):
            "spec.job" => it.spec.job, "spec.node" => it.spec.node, "status.phase" => it.status.phase,
            "spec.plugin" => it.spec.plugin().map_or("", |plugin| plugin.name.as_str()),
            "owner.name" => it.metadata.owner_references.last().map_or("", |owner| owner.name.as_str()),
            "owner.kind" => it.metadata.owner_references.last().map_or("", |owner| owner.kind.singular())),
        Kind::Volume => fields!(Volume(volume): "spec.plugin" => volume.spec.plugin),
        Kind::Attachment => fields!(Attachment(it):
            "spec.volume" => it.spec.volume, "spec.node" => it.spec.node, "spec.plugin" => it.spec.plugin,
            "status.phase" => it.status.phase),
        Kind::Snapshot => fields!(Snapshot(it):
            "spec.volume" => it.spec.volume.as_deref().unwrap_or_default(),
            "spec.plugin" => it.plugin().map_or("", Name::as_str)),
        Kind::Transfer => fields!(Transfer(it): "spec.volume" => it.spec.volume, "status.phase" => it.status.phase),
        Kind::Backup => fields!(Backup(it):
            "spec.volume" => it.spec.volume, "spec.repository" => it.spec.repository, "status.phase" => it.status.phase),
        Kind::Node => fields!(Node(it):
            "spec.unschedulable" => it.spec.unschedulable, "spec.drain" => it.spec.drain, "spec.fenced" => it.spec.fenced),
        Kind::Event => fields!(Event(it):
            "involvedObject.kind" => it.spec.about.kind, "involvedObject.name" => it.spec.about.name,
            "involvedObject.namespace" => it.spec.about.namespace, "involvedObject.uid" => it.spec.about_uid,
            "involvedObject.apiVersion" => API_VERSION, "reason" => it.spec.reason, "type" => it.spec.r#type),
        _ => &[],
    };
    OF_EVERY_KIND.iter().chain(own)
}

type Records<'a> = Box<dyn Iterator<Item = Object> + 'a>;

impl Filter {
    pub fn target(&self) -> Target<'_> {
        Target::Records { kind: self.kind, namespace: self.namespace.as_deref() }
    }

    pub fn new(kind: Kind, namespace: Option<&str>, query: &Parameters) -> Result<Self> {
        let read =
            |name, text: &str| text.parse().map_err(|error| ApiError::bad_request(format_args!("{name}: {error}")));
        let labels = read("labelSelector", &query.label_selector)?;
        let fields: Selector = read("fieldSelector", &query.field_selector)?;
        if let Some(unknown) = fields.keys().find(|key| fields_of(kind).all(|(name, _)| name != key)) {
            let known = fields_of(kind).map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            let plural = kind.plural();
            return Err(ApiError::bad_request(format_args!("{plural} can be selected by {known}, not by {unknown}")));
        }
        let namespace = namespace.map(Name::new).or_else(|| fields.exact("metadata.namespace").cloned());
        Ok(Self { kind, namespace, labels, fields })
    }

    /// The one name that it selects, if there is one.
    pub fn name(&self) -> Option<&Name> {
        self.fields.exact("metadata.name")
    }

    /// The key of the record called `name`, if the filter leaves only one namespace for it.
    fn key_of(&self, name: &Name) -> Option<Key> {
        if self.kind.is_namespaced() {
            Some(Key::new(self.namespace.clone()?, name.clone()))
        } else {
            Some(global(name))
        }
    }

    pub fn is_of_one_record(&self) -> bool {
        self.name().and_then(|name| self.key_of(name)).is_some()
    }

    pub fn matches(&self, object: &Object) -> bool {
        let metadata = object.metadata();
        object.kind() == self.kind
            && self.namespace.as_ref().is_none_or(|namespace| metadata.namespace == *namespace)
            && self.labels.matches_labels(&metadata.labels)
            && self.fields.matches(|key| fields_of(self.kind).find(|(name, _)| *name == key)?.1(object))
    }

    /// The matching records whose keys come after `after`, in key order.
    pub fn select<'a>(&'a self, view: &'a View, after: Option<&'a Key>) -> impl Iterator<Item = Object> + 'a {
        let candidates =
            self.indexed(view, after).unwrap_or_else(|| view.list(self.kind, self.namespace.as_deref(), after));
        candidates.filter(|object| self.matches(object))
    }

    fn indexed<'a>(&self, view: &'a View, after: Option<&Key>) -> Option<Records<'a>> {
        if let Some(key) = self.name().and_then(|name| self.key_of(name)) {
            let object = view.object(&Ref::new(self.kind, &key)).filter(|_| after < Some(&key));
            return Some(Box::new(object.into_iter()));
        }
        let sibling = |field| self.key_of(self.fields.exact(field)?);
        let cluster_wide = |field| self.fields.exact(field).filter(|name| !name.is_empty()).map(global);
        let job_label = || self.key_of(self.labels.exact(JOB_LABEL)?);
        let node = cluster_wide("spec.node");
        let plugin = cluster_wide("spec.plugin");
        let volume = sibling("spec.volume").filter(|volume| !volume.name.is_empty());
        Some(match self.kind {
            Kind::JobVersion => group(view.versions_of_job(&sibling("spec.job")?), after),
            Kind::Allocation => match (node, sibling("spec.job")) {
                (Some(node), _) => group(view.allocations_on_node(&node), after),
                (_, Some(job)) => group(view.allocations_of_job(&job), after),
                _ => group(view.instances_of_plugin(&plugin?), after),
            },
            Kind::Volume => match job_label() {
                Some(job) => group(view.volumes_of_job(&job), after),
                None => Box::new(view.volumes_of_plugin(&plugin?).after(after).cloned().map(Object::Volume)),
            },
            Kind::Attachment => match (volume, node) {
                (Some(volume), _) => group(view.attachments_of_volume(&volume), after),
                (_, Some(node)) => group(view.attachments_on_node(&node), after),
                _ => Box::new(view.attachments_of_plugin(&plugin?).after(after).cloned().map(Object::Attachment)),
            },
            Kind::Snapshot => match volume {
                Some(volume) => group(view.snapshots_of_volume(&volume), after),
                None => group(view.snapshots_of_plugin(&plugin?), after),
            },
            Kind::Event => group(view.events_about_name(&self.involved()?), after),
            _ => return None,
        })
    }

    fn involved(&self) -> Option<Key> {
        let field = |name| self.fields.exact(name).cloned();
        let implied = || {
            let kind = Kind::from_name(&field("involvedObject.kind")?)?;
            if kind.is_namespaced() { self.namespace.clone() } else { Some(Name::default()) }
        };
        Some(Key::new(field("involvedObject.namespace").or_else(implied)?, field("involvedObject.name")?))
    }
}

fn group<'a, S: Spec>(records: &'a [Arc<Record<S>>], after: Option<&Key>) -> Records<'a> {
    let start = records.partition_point(|record| Some(&record.key()) <= after);
    Box::new(records[start..].iter().cloned().map(S::wrap))
}
