//! How busy each node is, counting placements that are not stored yet.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use crate::api::{Allocation, Change, Name, Object};

#[derive(Default)]
pub struct Loads {
    counts: HashMap<Name, usize>,
    ranking: BTreeSet<(usize, Name)>,
    /// Placements whose transactions are still in flight, and that the view does not have. Other jobs are planned
    /// meanwhile, and must not be given the same room.
    assumed: HashMap<Name, Vec<Arc<Allocation>>>,
}

impl Loads {
    /// Every node that has or had allocations or a record, with its number of unfinished allocations.
    pub fn lightest_first(&self) -> impl Iterator<Item = &(usize, Name)> {
        self.ranking.iter()
    }

    pub fn assumed_on(&self, node: &Name) -> &[Arc<Allocation>] {
        self.assumed.get(node).map_or(&[], Vec::as_slice)
    }

    /// Every placement whose transaction is still in flight, in no particular order.
    pub fn assumed(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.assumed.values().flatten()
    }

    pub fn observe(&mut self, change: &Change) {
        let loaded_node = |side: &Option<Object>| match side {
            Some(Object::Allocation(allocation)) if !allocation.status.phase.is_finished() => {
                Some(allocation.spec.node.clone())
            }
            _ => None,
        };
        let before = loaded_node(&change.old);
        let after = loaded_node(&change.new);
        if let (None, Some(Object::Allocation(new))) = (&change.old, &change.new)
            && self.take(new)
        {
            // It was counted when it was assumed.
            self.shift(Some(new.spec.node.clone()), after);
        } else {
            self.shift(before, after);
        }
        match (&change.old, &change.new) {
            (None, Some(Object::Node(node))) => self.adjust(node.name(), 0),
            (Some(Object::Node(node)), None) if self.ranking.remove(&(0, node.name().clone())) => {
                self.counts.remove(node.name());
            }
            _ => {}
        }
    }

    pub fn assume(&mut self, allocation: Arc<Allocation>) {
        self.adjust(&allocation.spec.node, 1);
        self.assumed.entry(allocation.spec.node.clone()).or_default().push(allocation);
    }

    /// The transaction has ended, so the view has the allocation or never will.
    pub fn forget(&mut self, allocation: &Allocation) {
        if self.take(allocation) {
            self.adjust(&allocation.spec.node, -1);
        }
    }

    /// Returns whether the allocation was assumed. It still counts.
    fn take(&mut self, allocation: &Allocation) -> bool {
        let Some(assumed) = self.assumed.get_mut(&allocation.spec.node) else { return false };
        let was_assumed = assumed.extract_if(.., |other| other.uid() == allocation.uid()).count() > 0;
        if assumed.is_empty() {
            self.assumed.remove(&allocation.spec.node);
        }
        was_assumed
    }

    fn shift(&mut self, from: Option<Name>, to: Option<Name>) {
        if from != to {
            from.iter().for_each(|node| self.adjust(node, -1));
            to.iter().for_each(|node| self.adjust(node, 1));
        }
    }

    fn adjust(&mut self, node: &Name, by: isize) {
        let count = self.counts.entry(node.clone()).or_default();
        self.ranking.remove(&(*count, node.clone()));
        *count = count.saturating_add_signed(by);
        self.ranking.insert((*count, node.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{AllocationSpec, Key};

    #[test]
    fn a_placement_counts_once_from_its_plan_on_unless_it_is_never_stored() {
        let spec = AllocationSpec { node: "a".into(), ..AllocationSpec::default() };
        let allocation = Arc::new(Allocation::new(&Key::global("web-0"), spec));
        let state = |loads: &Loads| (loads.lightest_first().next().unwrap().0, loads.assumed().count());
        let mut loads = Loads::default();
        loads.assume(allocation.clone());
        assert_eq!(state(&loads), (1, 1));
        loads.forget(&allocation);
        assert_eq!(state(&loads), (0, 0));

        loads.assume(allocation.clone());
        loads.observe(&Change { old: None, new: Some(Object::Allocation(allocation.clone())) });
        assert_eq!(state(&loads), (1, 0));
        loads.forget(&allocation);
        assert_eq!(state(&loads), (1, 0));
    }
}
