//! Gathers the work of callers who arrive while others are being served, so that it is done in one go.

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

/// It has no task of its own: whoever gets a turn does the work of all who wait. A caller who is alone waits for nothing.
pub struct Gathering<Work, Done> {
    waiting: Mutex<Waiting<Work, Done>>,
    turns: Semaphore,
}

impl<Work, Done> Gathering<Work, Done> {
    pub fn new(turns_at_once: usize) -> Self {
        Self { waiting: Mutex::new(Waiting { callers: Vec::new(), round: 0 }), turns: Semaphore::new(turns_at_once) }
    }

    /// `do_all` gives one result for each piece of work, in order. There is no result if the caller who had taken up this
    /// work was dropped, and the work may then be half done.
    pub async fn join<All: Future<Output = Vec<Done>>>(
        &self,
        work: Work,
        do_all: impl FnOnce(Vec<Work>) -> All,
    ) -> Option<Done> {
        let (sender, mut done) = oneshot::channel();
        let own_round = {
            let mut waiting = self.waiting.lock();
            waiting.callers.push((work, sender));
            waiting.round
        };
        tokio::select! {
            biased;
            done = &mut done => return done.ok(),
            _turn = self.turns.acquire() => {
                let callers = self.waiting.lock().take(own_round);
                let (all, senders): (Vec<_>, Vec<_>) = callers.into_iter().filter(|(_, it)| !it.is_closed()).unzip();
                if !all.is_empty() {
                    senders.into_iter().zip(do_all(all).await).for_each(|(sender, result)| drop(sender.send(result)));
                }
            }
        }
        done.await.ok()
    }
}

struct Waiting<Work, Done> {
    callers: Vec<(Work, oneshot::Sender<Done>)>,
    /// Rises each time that the callers are taken.
    round: u64,
}

impl<Work, Done> Waiting<Work, Done> {
    /// A caller whose work is under way already takes nothing, so that its answer does not wait for later work.
    fn take(&mut self, round: u64) -> Vec<(Work, oneshot::Sender<Done>)> {
        if round != self.round {
            return Vec::new();
        }
        self.round += 1;
        std::mem::take(&mut self.callers)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    const WORK_TAKES: Duration = Duration::from_secs(1);

    /// Each caller learns its own number and how many were served with it.
    async fn serve(all: Vec<u8>) -> Vec<(u8, usize)> {
        sleep(WORK_TAKES).await;
        all.iter().map(|number| (*number, all.len())).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_arrive_during_a_turn_share_the_next() {
        let gathering = Gathering::new(1);
        let results = join_all((0..4).map(|number| gathering.join(number, serve))).await;
        assert_eq!(results, [(0, 1), (1, 3), (2, 3), (3, 3)].map(Some));
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_does_not_wait_for_the_work_of_later_callers() {
        let gathering = Gathering::new(2);
        let began = tokio::time::Instant::now();
        // Callers 2 and 3 are served from 1000 ms. The other turn comes free at 1200 ms, when 3 is next in line for it.
        let callers = (0..).zip([0, 200, 300, 400, 1100]).map(async |(number, arrives)| {
            sleep(Duration::from_millis(arrives)).await;
            gathering.join(number, serve).await;
            began.elapsed().as_millis()
        });
        assert_eq!(join_all(callers).await, [1000, 1200, 2000, 2000, 2200]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_who_leaves_holds_up_nobody() {
        let gathering = Gathering::new(1);
        let patience = [WORK_TAKES * 9, WORK_TAKES / 2, WORK_TAKES * 3 / 2, WORK_TAKES * 9];
        let callers = (0..).zip(patience).map(|(number, patience)| timeout(patience, gathering.join(number, serve)));
        let results: Vec<_> = join_all(callers).await.into_iter().map(Result::ok).collect();
        // The second leaves while it waits, and the third while it does the work of the fourth too.
        assert_eq!(results, [Some(Some((0, 1))), None, None, Some(None)]);
        assert_eq!(gathering.join(4, serve).await, Some((4, 1)));
    }
}
