//! A slow walk over all records, which plans each again although nothing has woken it.
//!
//! Such a step should have nothing to do. If it has, a wake-up was missed: the step repairs the record, and the miss is
//! reported, because it is a bug.

use std::sync::Arc;
use std::time::Duration;

use super::walk::Walk;
use crate::api::Ref;
use crate::reconcile::Step;
use crate::view::View;

/// The sweep looks at this many records, and then pauses for [`PAUSE`].
const RECORDS_AT_A_TIME: usize = 50;
const PAUSE: Duration = Duration::from_secs(1);

/// Called with each record for which the sweep found something to do, and with the step that does it.
pub type OnMissedWakeUp = Arc<dyn Fn(&Ref, &Step) + Send + Sync>;

#[derive(Clone)]
pub struct SweepSettings {
    /// From the end of one round to the start of the next.
    pub rest: Duration,
    pub on_missed_wake_up: OnMissedWakeUp,
}

impl Default for SweepSettings {
    fn default() -> Self {
        let report = |subject: &Ref, _: &Step| {
            tracing::warn!(record = %subject, namespace = %subject.namespace, "the sweep found work that nothing had asked for");
            crate::metrics::missed_wake_up(subject.kind.singular());
        };
        Self { rest: Duration::from_secs(60), on_missed_wake_up: Arc::new(report) }
    }
}

/// How far the present round has come.
#[derive(Default)]
pub struct Sweep {
    /// The leader's uptime at which the sweep continues.
    pub resumes_at: Duration,
    walk: Walk,
    batch: Vec<Ref>,
}

impl Sweep {
    /// The next record to plan, unless the sweep is pausing.
    pub fn next(&mut self, view: &View, uptime: Duration, rest: Duration) -> Option<Ref> {
        if self.batch.is_empty() && uptime >= self.resumes_at {
            let has_ended_round = self.walk.fill(view, &mut self.batch, RECORDS_AT_A_TIME);
            self.resumes_at = uptime + if has_ended_round { rest } else { PAUSE };
        }
        self.batch.pop()
    }

    pub fn hold_back(&mut self, uptime: Duration) {
        self.resumes_at = self.resumes_at.max(uptime + PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::api::{Key, Node, NodeSpec, Object, Secret, SecretSpec};

    #[test]
    fn a_round_visits_every_record_once_at_a_bounded_pace_and_then_rests() {
        let mut view = View::default();
        for number in 0..70 {
            let name = number.to_string();
            let node = Object::from(Node::new(&Key::global(&name), NodeSpec::default()));
            let secret = Object::from(Secret::new(&Key::new("default", &name), SecretSpec::default()));
            for object in [node, secret] {
                view.apply(&object.reference(), Some(object));
            }
        }
        let mut sweep = Sweep::default();
        let mut visit = |second| -> Vec<_> {
            std::iter::from_fn(|| sweep.next(&view, Duration::from_secs(second), Duration::from_secs(60))).collect()
        };
        let batches = [0, 1, 2, 61].map(&mut visit);
        assert_eq!(batches.each_ref().map(Vec::len), [50, 50, 40, 0]);
        assert_eq!(batches.iter().flatten().collect::<BTreeSet<_>>().len(), 140);
        assert_eq!(visit(62), batches[0]);
    }
}
