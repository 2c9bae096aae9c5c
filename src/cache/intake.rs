//! Hands a user's new Job to the leader, if that is this controller, so that one transaction stores the Job and its first step.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::Note;
use crate::api::{Job, Object, Txn, Write};
use crate::store::{Outcome, StoreError};

/// A Job that is not stored yet.
pub struct Submission {
    pub job: Arc<Job>,
    /// It must be stored in the same transaction as the Job.
    pub note: Option<Note>,
    pub receipt: Receipt,
}

/// It must be settled or declined. If it is dropped, the submitter waits until the term ends, and the outcome is unknown.
pub struct Receipt(oneshot::Sender<Option<Result<Outcome, StoreError>>>);

impl Receipt {
    /// Nothing was stored, and the submitter is to store the Job alone.
    pub fn decline(self) {
        let _ = self.0.send(None);
    }

    pub fn settle(self, outcome: &Result<Outcome, StoreError>) {
        match outcome {
            // The leader's part of the transaction may be the cause.
            Ok(Outcome::Conflict | Outcome::Deposed) | Err(StoreError::TooLarge(_) | StoreError::Invalid(_)) => {
                self.decline()
            }
            outcome => drop(self.0.send(Some(outcome.clone()))),
        }
    }
}

#[derive(Default)]
pub struct Intake {
    leader: Mutex<Option<mpsc::Sender<Submission>>>,
    is_busy: AtomicBool,
}

impl Intake {
    /// Jobs are handed over while the receiver lives. Only one waits there, since a burst is cheaper to store together.
    pub fn open(&self) -> mpsc::Receiver<Submission> {
        let (sender, submissions) = mpsc::channel(1);
        *self.leader.lock() = Some(sender);
        submissions
    }

    /// A busy leader would only decline, so it is not asked.
    pub fn set_busy(&self, is_busy: bool) {
        self.is_busy.store(is_busy, Ordering::Relaxed);
    }

    /// Returns none if `txn` was not stored and is the caller's to store.
    pub(super) async fn offer(&self, txn: &Txn, note: &Option<Note>) -> Option<Result<Outcome, StoreError>> {
        let [Write::Put(Object::Job(job))] = txn.writes.as_slice() else { return None };
        if job.metadata.resource_version != 0 || self.is_busy.load(Ordering::Relaxed) {
            return None;
        }
        let leader = self.leader.lock().clone()?;
        let (sender, outcome) = oneshot::channel();
        leader.try_send(Submission { job: job.clone(), note: note.clone(), receipt: Receipt(sender) }).ok()?;
        tokio::select! {
            biased;
            Ok(outcome) = outcome => outcome,
            // A submission that is sent just as the term ends is never dropped, so the receipt alone would not do.
            () = leader.closed() => Some(Err(StoreError::Unknown("the leader's term has ended".into()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::api::{JobSpec, Key};

    fn writing(revision: u64) -> Txn {
        let mut job = Job::new(&Key::new("default", "db"), JobSpec::default());
        job.metadata.resource_version = revision;
        let mut txn = Txn::default();
        txn.put(job.into());
        txn
    }

    async fn answer_after(reply: impl FnOnce(Receipt)) -> Option<Result<Outcome, StoreError>> {
        let (intake, txn) = (Intake::default(), writing(0));
        let mut submissions = intake.open();
        tokio::join!(intake.offer(&txn, &None), async move { reply(submissions.recv().await.unwrap().receipt) }).0
    }

    #[tokio::test]
    async fn a_job_is_left_to_its_submitter_only_if_it_was_certainly_not_stored() {
        for refusal in [Ok(Outcome::Conflict), Ok(Outcome::Deposed), Err(StoreError::TooLarge(String::new()))] {
            assert_eq!(answer_after(|receipt| receipt.settle(&refusal)).await, None);
        }
        for outcome in [Ok(Outcome::Committed(7)), Err(StoreError::Unknown(String::new()))] {
            assert_eq!(answer_after(|receipt| receipt.settle(&outcome)).await, Some(outcome));
        }
        assert!(matches!(answer_after(drop).await, Some(Err(StoreError::Unknown(_)))));
        assert!(matches!(answer_after(std::mem::forget).await, Some(Err(StoreError::Unknown(_)))));
    }

    #[test]
    fn only_a_new_job_is_handed_over_and_only_to_a_leader_with_room() {
        let intake = Intake::default();
        let is_handed_over = |revision| intake.offer(&writing(revision), &None).now_or_never().is_none();
        assert!(!is_handed_over(0));
        let mut submissions = intake.open();
        assert_eq!([5, 0, 0].map(is_handed_over), [false, true, false]);
        submissions.try_recv().unwrap();
        intake.set_busy(true);
        assert!(!is_handed_over(0));
        intake.set_busy(false);
        drop(submissions);
        assert!(!is_handed_over(0));
    }
}
