//! Changes to records that land together or not at all.

use super::{Object, Record, Ref, Revision, Spec};

/// Every write is guarded by the revision that it was planned on, so repeating a transaction whose outcome is unknown
/// is safe.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Txn {
    /// Records that must still be at these revisions; 0 means that the record must not exist.
    pub guards: Vec<(Ref, Revision)>,
    pub writes: Vec<Write>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    Put(Object),
    Delete(Ref),
}

impl Txn {
    /// Stores `object` if the stored record is still at the object's `resourceVersion`, which is 0 for a new one.
    /// A record that is being deleted and has no finalizer left is removed instead.
    pub fn put(&mut self, object: Object) {
        let target = object.reference();
        let metadata = object.metadata();
        self.guards.push((target.clone(), metadata.resource_version));
        let finished = metadata.is_deleting() && metadata.finalizers.is_empty();
        self.writes.push(if finished { Write::Delete(target) } else { Write::Put(object) });
    }

    /// The records that it stores.
    pub fn puts(&self) -> impl Iterator<Item = &Object> {
        self.writes.iter().filter_map(|write| match write {
            Write::Put(object) => Some(object),
            Write::Delete(_) => None,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }
}

/// What one revision did to one record. At least one side is present.
#[derive(Clone, Debug)]
pub struct Change {
    pub old: Option<Object>,
    pub new: Option<Object>,
}

impl Change {
    /// The record before and after, whichever exist.
    pub fn sides(&self) -> impl Iterator<Item = &Object> {
        self.old.iter().chain(&self.new)
    }

    /// Whether the record was created, was removed, or differs in `aspect`.
    pub fn alters<'a, S: Spec, T: PartialEq>(&'a self, aspect: impl Fn(&'a Record<S>) -> T) -> bool {
        let of = |side: &'a Option<Object>| side.as_ref().and_then(S::find_in).map(|record| aspect(record));
        of(&self.old) != of(&self.new)
    }
}
