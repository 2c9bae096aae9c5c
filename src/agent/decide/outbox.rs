//! Keeps a report from being sent twice on one link.

use crate::api::Timestamp;

pub(super) struct Outbox<Report> {
    /// The last report that was sent on this link.
    pub sent: Option<Report>,
    pub held_until: Option<Timestamp>,
}

impl<Report> Default for Outbox<Report> {
    fn default() -> Self {
        Self { sent: None, held_until: None }
    }
}

impl<Report: Clone + PartialEq> Outbox<Report> {
    /// Notes that the leader has been sent `told` by another route, so that the next report is sent
    /// even if it is empty.
    pub fn supersede(&mut self, told: Report) {
        self.sent = Some(told);
    }

    /// Returns the report, unless it equals the one that was sent last.
    pub fn pass(&mut self, report: Report) -> Option<Report> {
        self.held_until = None;
        (self.sent.replace(report.clone()).as_ref() != Some(&report)).then_some(report)
    }
}
