//! Chooses a node for each allocation: first apart from the job's other allocations, then one with a link, then the least busy.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::iter::Peekable;
use std::sync::Arc;

use foldhash::HashMap;

use super::fit::{Needs, Obstacle, fits};
use crate::api::{Allocation, JobType, Name, Node, Spread};
use crate::reconcile::draft::Draft;

/// The number of the job's allocations in the node's spread domain, and then the number of all allocations on the node.
/// Lower is better.
type Score = (usize, usize);

/// How many nodes without a link are passed over. After an election there may be thousands.
const MOST_PASSED_OVER: usize = 64;

/// Nodes are drawn from the ranking by load only until no remaining node could have a better score, so placing an
/// allocation on a large cluster reads a few nodes, not all.
pub struct Placer<'a> {
    spread: &'a Spread,
    undrawn: Peekable<Box<dyn Iterator<Item = &'a (usize, Name)> + 'a>>,
    /// The nodes drawn so far, each with its score and the load that it had before this step. A score here may be too
    /// low, but never too high.
    drawn: BinaryHeap<Reverse<(Score, &'a Name, usize)>>,
    allocations: HashMap<Option<&'a Name>, usize>,
    placed: HashMap<Name, Vec<Arc<Allocation>>>,
    pub nodes_read: usize,
}

impl<'a> Placer<'a> {
    pub fn new(draft: &Draft<'a>, spread: &'a Spread, allocations: impl Iterator<Item = &'a Allocation>) -> Self {
        let ranking: Box<dyn Iterator<Item = _>> = Box::new(draft.facts.loads.lightest_first());
        let mut placer = Self {
            spread,
            undrawn: ranking.peekable(),
            drawn: BinaryHeap::new(),
            allocations: HashMap::default(),
            placed: HashMap::default(),
            nodes_read: 0,
        };
        for node in allocations.filter_map(|allocation| draft.view.node(&allocation.spec.node)) {
            *placer.allocations.entry(placer.domain(node)).or_default() += 1;
        }
        placer
    }

    fn domain(&self, node: &'a Node) -> Option<&'a Name> {
        if self.spread.by == Spread::BY_NODE { Some(node.name()) } else { node.metadata.labels.get(&self.spread.by) }
    }

    fn allocations_in_domain(&self, node: &'a Node) -> usize {
        self.allocations.get(&self.domain(node)).copied().unwrap_or(0)
    }

    pub fn placed_on(&self, node: &Name) -> &[Arc<Allocation>] {
        self.placed.get(node).map_or(&[], Vec::as_slice)
    }

    /// An allocation is leaving, so it no longer counts against its domain.
    pub fn vacate(&mut self, draft: &Draft<'a>, allocation: &Allocation) {
        if let Some(count) =
            draft.view.node(&allocation.spec.node).and_then(|node| self.allocations.get_mut(&self.domain(node)))
        {
            *count = count.saturating_sub(1);
        }
    }

    /// Undoes [`Self::vacate`].
    pub fn reoccupy(&mut self, node: &'a Node) {
        *self.allocations.entry(self.domain(node)).or_default() += 1;
    }

    pub fn occupy(&mut self, node: &'a Node, allocation: Arc<Allocation>) {
        self.reoccupy(node);
        self.placed.entry(node.name().clone()).or_default().push(allocation);
    }

    pub fn check(&mut self, draft: &Draft, needs: &Needs, node: &'a Node) -> Result<(), Obstacle> {
        self.nodes_read += 1;
        fits(draft, needs, node, self.placed_on(node.name()))?;
        match self.domain(node) {
            _ if !self.spread.required || needs.job.spec.r#type == JobType::System => Ok(()),
            None => Err(Obstacle::NoSpreadLabel(self.spread.by.clone())),
            Some(_) if self.allocations_in_domain(node) > 0 => Err(Obstacle::Spread(self.spread.by.clone())),
            Some(_) => Ok(()),
        }
    }

    /// The best node that fits, or how many nodes each obstacle rules out. A link counts for less than the spread,
    /// and for more than the load: a node without one may be seconds away after an election, or dead and not yet lost.
    pub fn choose(&mut self, draft: &Draft<'a>, needs: &Needs) -> Result<&'a Node, BTreeMap<Obstacle, usize>> {
        let mut tried = Vec::new();
        let mut obstacles = BTreeMap::new();
        let mut chosen: Option<(&Node, usize)> = None;
        let mut passed_over = 0;
        while let Some((node, entry @ ((in_domain, _), name, _))) = self.next_best(draft) {
            tried.push(Reverse(entry));
            let is_linked = draft.facts.is_linked(name);
            match chosen {
                Some((_, fewest)) if in_domain > fewest || passed_over == MOST_PASSED_OVER => break,
                Some(_) if !is_linked => passed_over += 1,
                _ => match self.check(draft, needs, node) {
                    Ok(()) => {
                        chosen = Some((node, in_domain));
                        if is_linked {
                            break;
                        }
                    }
                    Err(obstacle) => *obstacles.entry(obstacle).or_default() += 1,
                },
            }
        }
        self.nodes_read += passed_over;
        self.drawn.extend(tried);
        chosen.map(|(node, _)| node).ok_or(obstacles)
    }

    fn next_best(&mut self, draft: &Draft<'a>) -> Option<(&'a Node, (Score, &'a Name, usize))> {
        loop {
            let best = self.drawn.peek().map(|Reverse((score, ..))| *score);
            let (queued_score, name, load) =
                match self.undrawn.next_if(|(load, _)| best.is_none_or(|best| (0, *load) < best)) {
                    Some((load, name)) => ((0, *load), name, *load),
                    None => self.drawn.pop()?.0,
                };
            let Some(node) = draft.view.node(name) else { continue };
            let score = (self.allocations_in_domain(node), load + self.placed_on(name).len());
            if score <= queued_score {
                return Some((node, (score, name, load)));
            }
            self.nodes_read += 1;
            self.drawn.push(Reverse((score, name, load)));
        }
    }
}
