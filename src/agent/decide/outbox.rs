//! Keeps a report from being sent twice on one link.

use crate::api::Timestamp;

pub(super) struct Outbox<Report> {
    /// The last that this link was given.
    pub sent: Option<Report>,
    pub held_until: Option<Timestamp>,
}

impl<Report> Default for Outbox<Report> {
    fn default() -> Self {
        Self { sent: None, held_until: None }
    }
}

impl<Report: Clone + PartialEq> Outbox<Report> {
    /// The leader has been told something else, so the next report is sent even if it has nothing to say.
    pub fn supersede(&mut self, told: Report) {
        self.sent = Some(told);
    }

    /// The report, unless it is the one that was sent last.
    pub fn pass(&mut self, report: Report) -> Option<Report> {
        self.held_until = None;
        (self.sent.replace(report.clone()).as_ref() != Some(&report)).then_some(report)
    }
}
