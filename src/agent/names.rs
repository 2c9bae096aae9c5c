//! Where each job's allocations are, as far as this node knows.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tokio::sync::oneshot;

use super::decide::Entry;
use super::inputs::Lookup;
use crate::api::{Endpoint, Key, Up};

/// Limits how many unknown jobs the node asks about on one link, because a task can look up any number of names.
const MAX_UNKNOWN_FOLLOWS: usize = 10_000;

type Reply = oneshot::Sender<Option<Vec<Endpoint>>>;

#[derive(Default)]
pub(super) struct Directory {
    known: BTreeMap<Key, Vec<Endpoint>>,
    changes: Vec<Entry>,
    link: Option<Following>,
}

/// The state that lasts only as long as the current link.
#[derive(Default)]
struct Following {
    asked: BTreeSet<Key>,
    unsent: VecDeque<Key>,
    /// The jobs that were asked for, and that the leader said have no allocations.
    empty: BTreeSet<Key>,
    waiting: BTreeMap<Key, Vec<Reply>>,
}

impl Following {
    fn follow(&mut self, job: &Key) {
        if self.asked.insert(job.clone()) {
            self.unsent.push_back(job.clone());
        }
    }
}

impl Directory {
    pub fn from_journal(entries: &[Entry]) -> Self {
        let mut known = BTreeMap::new();
        for entry in entries {
            if let Entry::Endpoints(job, endpoints) = entry {
                known.insert(job.clone(), endpoints.clone());
            }
        }
        known.retain(|_, endpoints| !endpoints.is_empty());
        Self { known, ..Self::default() }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.known.iter().map(|(job, endpoints)| Entry::Endpoints(job.clone(), endpoints.clone()))
    }

    pub fn take_changes(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.changes)
    }

    pub fn set_linked(&mut self, linked: bool) {
        self.link = linked.then(Following::default);
    }

    pub fn take_request(&mut self) -> Option<Up> {
        self.link.as_mut()?.unsent.pop_front().map(Up::Follow)
    }

    pub fn learn(&mut self, jobs: Vec<(Key, Vec<Endpoint>)>, complete: bool) {
        let Some(link) = &mut self.link else { return };
        if complete {
            // What the leader has not mentioned may have moved or gone while the node was away.
            let mentioned: BTreeSet<_> = jobs.iter().map(|(job, _)| job).collect();
            self.known.keys().filter(|job| !mentioned.contains(job)).for_each(|job| link.follow(job));
        }
        for (job, endpoints) in jobs {
            for reply in link.waiting.remove(&job).into_iter().flatten() {
                let _ = reply.send(Some(endpoints.clone()));
            }
            let old = if endpoints.is_empty() {
                link.empty.extend(link.asked.get(&job).cloned());
                self.known.remove(&job)
            } else {
                self.known.insert(job.clone(), endpoints.clone())
            };
            if old.unwrap_or_default() != endpoints {
                self.changes.push(Entry::Endpoints(job, endpoints));
            }
        }
    }

    pub fn look_up(&mut self, Lookup { job, may_wait, reply }: Lookup) {
        let mut answer = self.known.get(&job).cloned();
        if let Some(link) = &mut self.link {
            // A known job is followed too, since in a large cluster the leader no longer sends every job's endpoints.
            if answer.is_some() || link.asked.len() < self.known.len() + MAX_UNKNOWN_FOLLOWS {
                link.follow(&job);
            }
            answer = answer.or(link.empty.contains(&job).then(Vec::new));
            if answer.is_none() && may_wait && link.asked.contains(&job) {
                let waiting = link.waiting.entry(job).or_default();
                waiting.retain(|reply| !reply.is_closed());
                return waiting.push(reply);
            }
        }
        let _ = reply.send(answer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(directory: &mut Directory, job: &Key) -> oneshot::Receiver<Option<Vec<Endpoint>>> {
        let (reply, answer) = oneshot::channel();
        directory.look_up(Lookup { job: job.clone(), may_wait: true, reply });
        answer
    }

    #[test]
    fn a_miss_asks_the_leader_once_and_the_answer_outlives_link_and_process() {
        let job = Key::new("default", "db");
        let endpoints = vec![Endpoint { index: 0, address: "10.0.0.1".into(), ready: true, ports: Vec::new() }];
        let mut directory = Directory::default();
        directory.set_linked(true);
        let waiting = [ask(&mut directory, &job), ask(&mut directory, &job)];
        assert_eq!([directory.take_request(), directory.take_request()], [Some(Up::Follow(job.clone())), None]);
        directory.learn(vec![(job.clone(), endpoints.clone())], false);
        for mut answer in waiting {
            assert_eq!(answer.try_recv(), Ok(Some(endpoints.clone())));
        }

        let mut restarted = Directory::from_journal(&directory.take_changes());
        assert_eq!(ask(&mut restarted, &job).try_recv(), Ok(Some(endpoints)));
        assert_eq!(ask(&mut restarted, &Key::new("default", "other")).try_recv(), Ok(None));

        restarted.set_linked(true);
        restarted.learn(Vec::new(), true);
        assert_eq!(restarted.take_request(), Some(Up::Follow(job.clone())));
        restarted.learn(vec![(job.clone(), Vec::new())], false);
        assert_eq!(ask(&mut restarted, &job).try_recv(), Ok(Some(Vec::new())));
        assert_eq!(restarted.entries().count(), 0);
    }
}
