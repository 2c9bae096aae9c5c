//! Paces the orders of a burst that is spread over many nodes.
//!
//! A message costs both ends far more than one more order in it does. A node that waits for its turn gathers further
//! orders, and gets them all in one message.

use std::collections::VecDeque;
use std::time::Duration;

use super::allowance::Allowance;

/// What one message is charged, which allows 4,000 a second.
const PRICE: Duration = Duration::from_micros(250);
/// This many messages go without waiting.
const BURST: u32 = 1000;
/// When no order has been given for this long, there is nothing more to gather.
const QUIET: Duration = Duration::from_millis(200);
/// Turns are given a few at a time, so that the leader need not wake for each.
const TICK: Duration = Duration::from_millis(5);
/// How long an order that is [`Haste::Soon`] waits for company. A quick attach has ended by then.
const PUT_OFF_BY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Haste {
    /// The node can do little with the order until another follows, and would only take time from the steps that lead there.
    Soon,
    Now,
}

/// The times are the leader's uptime.
pub struct Pacing<Link> {
    line: VecDeque<Link>,
    /// The links that join the line later, each with the time at which it does.
    put_off: VecDeque<(Duration, Link)>,
    allowance: Allowance,
    last_order: Duration,
}

impl<Link> Default for Pacing<Link> {
    fn default() -> Self {
        Self {
            line: VecDeque::new(),
            put_off: VecDeque::new(),
            allowance: Allowance::default(),
            last_order: Duration::ZERO,
        }
    }
}

impl<Link> Pacing<Link> {
    /// Notes a new order, with its link unless that has as early a turn already.
    pub fn note_order(&mut self, joins: Option<(Link, Haste)>, uptime: Duration) {
        match joins {
            Some((link, Haste::Now)) => self.line.push_back(link),
            Some((link, Haste::Soon)) => self.put_off.push_back((uptime + PUT_OFF_BY, link)),
            None => {}
        }
        self.last_order = uptime;
    }

    /// The next link that has been put off for long enough. It is to join the line, unless it has done so meanwhile.
    pub fn pop_put_off(&mut self, uptime: Duration) -> Option<Link> {
        self.put_off.pop_front_if(|(until, _)| *until <= uptime).map(|(_, link)| link)
    }

    /// The next link whose turn has come.
    pub fn pop(&mut self, uptime: Duration) -> Option<Link> {
        self.line.pop_front_if(|_| uptime >= self.last_order + QUIET || self.allowance.spend(PRICE, BURST, uptime))
    }

    /// When to call [`Self::pop`] again, if any link waits.
    pub fn next_turn(&self, uptime: Duration) -> Option<Duration> {
        if self.line.is_empty() { self.put_off.front().map(|(until, _)| *until) } else { Some(uptime + TICK) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns(pacing: &mut Pacing<u32>, millis: u64) -> Vec<u32> {
        std::iter::from_fn(|| pacing.pop(Duration::from_millis(millis))).collect()
    }

    #[test]
    fn a_burst_is_paced_in_order_while_it_lasts_and_let_go_when_it_ends() {
        let mut pacing = Pacing::default();
        (0..5000).for_each(|link| pacing.note_order(Some((link, Haste::Now)), Duration::ZERO));
        assert_eq!(turns(&mut pacing, 0), Vec::from_iter(0..1000));
        pacing.note_order(None, Duration::from_millis(100));
        assert_eq!(turns(&mut pacing, 100), Vec::from_iter(1000..1400));
        assert_eq!(pacing.next_turn(Duration::from_millis(100)), Some(Duration::from_millis(105)));
        assert_eq!(turns(&mut pacing, 300), Vec::from_iter(1400..5000));
        assert_eq!(pacing.next_turn(Duration::from_millis(300)), None);
    }

    #[test]
    fn a_steady_flow_below_the_limit_never_waits() {
        let mut pacing = Pacing::default();
        for millis in 0..5000 {
            (0..3).for_each(|link| pacing.note_order(Some((link, Haste::Now)), Duration::from_millis(millis)));
            assert_eq!(turns(&mut pacing, millis), [0, 1, 2]);
        }
    }
}
