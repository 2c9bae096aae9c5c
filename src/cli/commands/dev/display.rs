//! Shows the cluster converging. Changes scroll past, and a terminal also gets the present state and the latest logs.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::hints::hints;
use super::story::{self, Story};
use crate::api::{AllocationSpec, Node, NodeSpec, Ref, Revision, TaskState};
use crate::cli::commands::tail::{Follower, Source};
use crate::cli::terminal::out::{self, Line, Tone, say};
use crate::cli::terminal::screen;
use crate::client::{self, Change, Client, Mirror, Query};

/// A wait that lasts this long is explained.
const EXPLAIN_AFTER: Duration = Duration::from_secs(3);
/// The shortest time between two passes over all records.
const FRAME: Duration = Duration::from_millis(20);
const FOLLOWED_TASKS: usize = 8;
/// On a terminal, this many of the latest log lines stay on screen. Elsewhere, only this many are printed of each task.
const LOG_LINES: usize = 4;

pub struct Display {
    started: Instant,
    mirror: Mirror,
    story: Story,
    logs: Follower,
    latest_lines: VecDeque<Line>,
    lines_printed: BTreeMap<Source, usize>,
}

impl Display {
    /// Starts to watch the cluster. Every change after this call will be shown.
    pub async fn open(client: &Client, started: Instant) -> client::Result<Self> {
        Ok(Self {
            started,
            mirror: Mirror::open(client, &story::KINDS.map(Query::all)).await?,
            story: Story::default(),
            logs: Follower::new(client, FOLLOWED_TASKS),
            latest_lines: VecDeque::new(),
            lines_printed: BTreeMap::new(),
        })
    }

    /// Gives the nodes a moment to join, so that the first placements see them all.
    pub async fn await_nodes(&mut self, nodes: &[(Ref, Revision)]) -> client::Result<()> {
        let present = self.mirror.objects().map(|object| Change { object: object.clone(), is_gone: false });
        self.tell(&present.collect::<Vec<_>>());
        let deadline = Instant::now() + EXPLAIN_AFTER;
        while !nodes.iter().all(|(node, _)| self.mirror.get::<NodeSpec>(&node.key()).is_some_and(Node::is_ready)) {
            let Ok(changes) = timeout_at(deadline, self.mirror.changed()).await else { break };
            self.tell(&changes?);
        }
        Ok(())
    }

    /// The cluster is announced as ready once it has settled and shows all of `expected`.
    pub async fn run(&mut self, expected: &[(Ref, Revision)], kubeconfig: &Path) -> client::Result<Infallible> {
        let mut is_announced = false;
        let mut has_hinted = false;
        let mut look_at = Some(Instant::now());
        let mut explain_at = Some(Instant::now() + EXPLAIN_AFTER);
        loop {
            tokio::select! {
                changes = self.mirror.changed() => {
                    self.tell(&changes?);
                    look_at.get_or_insert_with(|| Instant::now() + FRAME);
                    explain_at.get_or_insert_with(|| Instant::now() + EXPLAIN_AFTER);
                }
                next = self.logs.next() => {
                    if let Some((source, Ok(lines))) = next {
                        self.take_log(source, &lines);
                        // The pause limits the CPU time that a task can cost by flooding its log.
                        sleep(Duration::from_millis(2)).await;
                    }
                    look_at.get_or_insert_with(|| Instant::now() + FRAME);
                }
                () = alarm(&mut look_at) => {
                    self.follow_logs();
                    if !is_announced && self.shows(expected) && story::is_settled(&self.mirror) {
                        out::print(&Line::new(Tone::Good, format_args!("\nReady in {:.2}s.", self.seconds())));
                        self.hint(kubeconfig, true);
                        is_announced = true;
                        has_hinted = true;
                    }
                    self.draw();
                }
                () = alarm(&mut explain_at) => {
                    self.story.explain(&self.mirror).into_iter().for_each(|line| self.stamp(line));
                    if !std::mem::replace(&mut has_hinted, true) {
                        out::print(&Line::new(Tone::Waiting, "\nThe cluster is up, and not all is ready yet."));
                        self.hint(kubeconfig, false);
                    }
                }
            }
        }
    }

    fn shows(&self, expected: &[(Ref, Revision)]) -> bool {
        let mut expected = expected.iter().filter(|(record, _)| story::KINDS.contains(&record.kind));
        expected.all(|(record, least)| {
            self.mirror.object(record).is_some_and(|object| object.metadata().resource_version >= *least)
        })
    }

    fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    pub fn stamp(&self, line: Line) {
        out::print(&Line::new(Tone::Faint, format_args!("{:7.2}s  ", self.seconds())).then(line));
    }

    fn tell(&mut self, changes: &[Change]) {
        for change in changes {
            if let Some(line) = self.story.tell(change) {
                self.stamp(line);
            }
        }
    }

    fn hint(&self, kubeconfig: &Path, is_ready: bool) {
        hints(&self.mirror, kubeconfig, is_ready).iter().for_each(out::print);
        if !out::is_styled() {
            say!("");
        }
    }

    fn follow_logs(&mut self) {
        let consumers = self.mirror.all::<AllocationSpec>().filter(|allocation| allocation.spec.plugin().is_none());
        let tasks = consumers.flat_map(|allocation| allocation.status.tasks.iter().map(move |task| (allocation, task)));
        self.logs.cover(tasks.filter(|(_, task)| task.state == TaskState::Running), Some(LOG_LINES as u64));
        self.lines_printed.retain(|source, _| self.mirror.object(&source.allocation).is_some());
    }

    fn take_log(&mut self, source: Source, lines: &[u8]) {
        let (text, label) =
            (String::from_utf8_lossy(lines), Line::new(Tone::Accent, format_args!("{} | ", source.label)));
        let labelled = |line: &str| label.clone().and(Tone::Plain, format_args!("{line:.500}"));
        if out::is_styled() {
            let last: Vec<_> = text.lines().rev().take(LOG_LINES).collect();
            self.latest_lines.extend(last.into_iter().rev().map(labelled));
            self.latest_lines.drain(..self.latest_lines.len().saturating_sub(LOG_LINES));
            return;
        }
        let printed = self.lines_printed.entry(source).or_default();
        let first: Vec<_> = text.lines().take(LOG_LINES - *printed).map(labelled).collect();
        *printed += first.len();
        first.into_iter().for_each(|line| self.stamp(line));
    }

    fn draw(&self) {
        if out::is_styled() {
            let gap = || [Line::default()];
            let logs = self.latest_lines.iter().cloned();
            screen::show(
                &gap().into_iter().chain(story::panel(&self.mirror)).chain(gap()).chain(logs).collect::<Vec<_>>(),
            );
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        screen::show(&[]);
    }
}

/// Resolves at `time` and then clears it. It never resolves if no time is set.
async fn alarm(time: &mut Option<Instant>) {
    match *time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
    *time = None;
}
