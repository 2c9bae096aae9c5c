//! What an explanation may ask of the cluster. Each question but `Nodes` is answered from an index on the server.

use std::sync::Arc;

use crate::api::{Key, Kind, Name, Object, Record, Ref, Spec};
use crate::client::Query;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    Record(Ref),
    AllocationsOf(Key),
    AllocationsOn(Name),
    AttachmentsOn(Name),
    VersionsOf(Key),
    Nodes,
}

impl Question {
    pub fn query(&self) -> Query {
        match self {
            Self::Record(record) => Query::one(record),
            Self::AllocationsOf(job) => Query::allocations_of(job),
            Self::AllocationsOn(node) => Query::all(Kind::Allocation).field("spec.node", node),
            Self::AttachmentsOn(node) => Query::all(Kind::Attachment).field("spec.node", node),
            Self::VersionsOf(job) => Query::all(Kind::JobVersion).within(&job.namespace).field("spec.job", &job.name),
            Self::Nodes => Query::all(Kind::Node),
        }
    }
}

/// Asks a [`Question`] through a callback, and returns the result as typed records.
pub struct Records<'a>(pub &'a mut dyn FnMut(Question) -> Vec<Object>);

impl Records<'_> {
    pub fn object(&mut self, record: &Ref) -> Option<Object> {
        self.0(Question::Record(record.clone())).pop()
    }

    pub fn get<S: Spec>(&mut self, key: &Key) -> Option<Arc<Record<S>>> {
        S::find_in(&self.object(&Ref::new(S::KIND, key))?).cloned()
    }

    pub fn all<S: Spec>(&mut self, question: Question) -> Vec<Arc<Record<S>>> {
        self.0(question).iter().filter_map(S::find_in).cloned().collect()
    }
}
