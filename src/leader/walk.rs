//! A walk over all records, a few at a time, while the view goes on changing.

use std::cmp::Reverse;

use crate::api::{Key, Kind, Ref};
use crate::reconcile;
use crate::view::View;

#[derive(Default)]
pub struct Walk {
    /// The kinds that are left, the next one last. Those with few records go first, since they hold up the others least.
    kinds: Vec<Kind>,
    last_seen: Option<Key>,
}

impl Walk {
    /// Adds the next records to plan, until there are about `count`. Returns whether the walk has ended, and then starts
    /// over.
    pub fn fill(&mut self, view: &View, batch: &mut Vec<Ref>, count: usize) -> bool {
        if self.kinds.is_empty() {
            self.kinds = Kind::ALL.to_vec();
            self.kinds.sort_by_key(|kind| Reverse(view.count(*kind)));
        }
        while let Some(kind) = self.kinds.last() {
            // Events are skipped, since they are planned all together and only when there are too many.
            let after = self.last_seen.take();
            for object in view.list(*kind, None, after.as_ref()).take_while(|_| *kind != Kind::Event) {
                batch.extend(reconcile::subjects_of(&object));
                if batch.len() >= count {
                    self.last_seen = Some(object.metadata().key());
                    return false;
                }
            }
            self.kinds.pop();
        }

        true
    }
}
