//! The work queue: repeated wake-ups collapse, a key never runs twice at once, and lanes take turns.

use std::collections::{BTreeSet, VecDeque};
use std::hash::Hash;

use foldhash::HashMap;
use tokio::time::Instant;

use crate::spare_room;

/// Keys in one lane wait for each other; a long lane does not hold up a short one.
pub trait Lane {
    fn lane(&self) -> u64;
}

/// How many keys a lane runs before the next lane's turn. Keys that are adjacent in a lane are mostly adjacent in the
/// store, so running a few in a row touches fewer of its pages.
const KEYS_PER_TURN: usize = 16;

/// What a finished run asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Next {
    /// Run the key again at this time, even if nothing wakes it.
    pub at: Option<Instant>,
    /// The key rests until this time: a wake-up that comes earlier is delayed.
    pub not_before: Option<Instant>,
}

enum State {
    Ready,
    Running {
        woken: bool,
        may_rest: bool,
    },
    /// The key is in `timers` at `due`. If it is resting, `due` is the end of the rest, and [`Rest::then`] says when it
    /// runs afterwards, if at all.
    Timed {
        due: Instant,
        resting: Option<Rest>,
    },
}

#[derive(Clone, Copy)]
struct Rest {
    then: Option<Instant>,
}

/// The queue's size is bounded by the number of keys. It does no waiting itself: the caller sleeps until
/// [`Self::next_due`].
pub struct Queue<K> {
    states: HashMap<K, State>,
    lanes: HashMap<u64, VecDeque<K>>,
    turns: VecDeque<u64>,
    /// How many keys the first lane has had in this turn.
    served: usize,
    timers: BTreeSet<(Instant, K)>,
    ready: usize,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self {
            states: HashMap::default(),
            lanes: HashMap::default(),
            turns: VecDeque::new(),
            served: 0,
            timers: BTreeSet::new(),
            ready: 0,
        }
    }
}

impl<K: Clone + Ord + Hash + Lane> Queue<K> {
    pub fn wake(&mut self, key: K) {
        match self.states.get_mut(&key) {
            Some(State::Ready) => {}
            Some(State::Running { woken, .. }) => *woken = true,
            Some(State::Timed { due, resting: Some(rest) }) => rest.then = Some(*due),
            Some(State::Timed { due, resting: None }) => {
                self.timers.remove(&(*due, key.clone()));
                self.make_ready(key);
            }
            None => self.make_ready(key),
        }
    }

    /// Wakes the key, and cuts its rest short.
    pub fn hurry(&mut self, key: K) {
        match self.states.get_mut(&key) {
            Some(State::Running { may_rest, .. }) => *may_rest = false,
            Some(State::Timed { resting, .. }) => *resting = None,
            Some(State::Ready) | None => {}
        }
        self.wake(key);
    }

    /// The next key to run. It is not handed out again before [`Self::finish`].
    pub fn pop(&mut self, now: Instant) -> Option<K> {
        self.fire_timers(now);
        let turn = *self.turns.front()?;
        let lane = self.lanes.get_mut(&turn)?;
        let key = lane.pop_front()?;
        self.served += 1;
        if lane.is_empty() {
            self.lanes.remove(&turn);
            self.turns.pop_front();
            self.served = 0;
        } else if self.served == KEYS_PER_TURN {
            self.turns.rotate_left(1);
            self.served = 0;
        }
        self.ready -= 1;
        self.states.insert(key.clone(), State::Running { woken: false, may_rest: true });
        Some(key)
    }

    /// Hands out a key as [`Self::pop`] would, unless it is waiting, running or has a timer.
    pub fn start_if_idle(&mut self, key: &K) -> bool {
        let is_idle = !self.states.contains_key(key);
        if is_idle {
            self.states.insert(key.clone(), State::Running { woken: false, may_rest: true });
        }
        is_idle
    }

    pub fn finish(&mut self, key: K, next: Next) {
        let (woken, may_rest) = match self.states.remove(&key) {
            Some(State::Running { woken, may_rest }) => (woken, may_rest),
            _ => (false, true),
        };
        match (next.not_before.filter(|_| may_rest), next.at) {
            (Some(rested), at) => {
                self.set_timer(key, rested, Some(Rest { then: if woken { Some(rested) } else { at } }))
            }
            (None, _) if woken => self.make_ready(key),
            (None, Some(at)) => self.set_timer(key, at, None),
            (None, None) => {}
        }
        if spare_room::is_wasted(self.states.capacity(), self.states.len()) {
            self.states.shrink_to_fit();
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// How many keys wait for their turn.
    pub fn depth(&self) -> usize {
        self.ready
    }

    fn fire_timers(&mut self, now: Instant) {
        while self.next_due().is_some_and(|due| due <= now) {
            let Some((_, key)) = self.timers.pop_first() else { return };
            match self.states.remove(&key) {
                Some(State::Timed { resting: Some(Rest { then: None }), .. }) => {}
                Some(State::Timed { resting: Some(Rest { then: Some(at) }), .. }) => self.set_timer(key, at, None),
                _ => self.make_ready(key),
            }
        }
    }

    fn set_timer(&mut self, key: K, due: Instant, resting: Option<Rest>) {
        self.timers.insert((due, key.clone()));
        self.states.insert(key, State::Timed { due, resting });
    }

    fn make_ready(&mut self, key: K) {
        let lane = self.lanes.entry(key.lane()).or_default();
        if lane.is_empty() {
            self.turns.push_back(key.lane());
        }
        lane.push_back(key.clone());
        self.ready += 1;
        self.states.insert(key, State::Ready);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    impl Lane for &str {
        fn lane(&self) -> u64 {
            self.as_bytes()[0].into()
        }
    }

    fn drain(queue: &mut Queue<&'static str>, now: Instant) -> Vec<&'static str> {
        std::iter::from_fn(|| queue.pop(now)).collect()
    }

    #[test]
    fn wake_ups_collapse_and_lanes_take_turns() {
        let mut queue = Queue::default();
        ["a1", "a2", "a1", "a3", "b1"].into_iter().for_each(|key| queue.wake(key));
        assert_eq!(drain(&mut queue, Instant::now()), ["a1", "a2", "a3", "b1"]);

        let long = (0..1000).map(|number| &*format!("c{number}").leak());
        long.chain(["d1"]).for_each(|key| queue.wake(key));
        let order = drain(&mut queue, Instant::now());
        assert_eq!((order.len(), order[KEYS_PER_TURN]), (1001, "d1"));
    }

    #[test]
    fn hurrying_ends_a_rest_and_forestalls_one() {
        let mut queue = Queue::default();
        let now = Instant::now();
        let rest = Next { at: None, not_before: Some(now + Duration::from_secs(5)) };
        queue.finish("resting", rest);
        queue.wake("running");
        assert_eq!(drain(&mut queue, now), ["running"]);
        queue.hurry("resting");
        queue.hurry("running");
        queue.finish("running", rest);
        assert_eq!(drain(&mut queue, now), ["resting", "running"]);
        assert_eq!(queue.next_due(), None);
    }

    #[test]
    fn a_key_woken_while_it_runs_runs_again_afterwards() {
        let mut queue = Queue::default();
        let now = Instant::now();
        queue.wake("a");
        assert_eq!(queue.pop(now), Some("a"));
        queue.wake("a");
        assert_eq!(queue.pop(now), None);
        queue.finish("a", Next::default());
        assert_eq!(drain(&mut queue, now), ["a"]);
    }

    #[test]
    fn a_wake_up_overtakes_a_timer_but_not_a_rest() {
        let mut queue = Queue::default();
        let now = Instant::now();
        let after = |seconds| now + Duration::from_secs(seconds);
        queue.finish("timed", Next { at: Some(after(9)), not_before: None });
        queue.finish("resting", Next { at: Some(after(9)), not_before: Some(after(1)) });
        queue.finish("untouched", Next { at: Some(after(9)), not_before: Some(after(1)) });
        queue.finish("done", Next { at: None, not_before: Some(after(1)) });
        queue.wake("timed");
        queue.wake("resting");
        assert_eq!(drain(&mut queue, now), ["timed"]);
        assert_eq!(drain(&mut queue, after(1)), ["resting"]);
        assert_eq!(drain(&mut queue, after(9)), ["untouched"]);
        assert_eq!(queue.next_due(), None);
    }
}
