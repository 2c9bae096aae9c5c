//! The logs of several tasks at once, line by line.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt, TryStreamExt};

use crate::api::{Allocation, Name, Ref, TaskState, TaskStatus, Timestamp, Uid};
use crate::client::{self, Call, Client, Download, path_of};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub follow: bool,
    pub tail: Option<u64>,
    pub previous: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub allocation: Ref,
    uid: Uid,
    pub task: Name,
    /// The allocation's name, and the task's if there are several.
    pub label: String,
}

impl Source {
    pub fn new(allocation: &Allocation, task: &Name) -> Self {
        let name = allocation.name();
        let label = if allocation.spec.tasks.len() > 1 { format!("{name}/{task}") } else { name.to_string() };
        Self { allocation: allocation.reference(), uid: allocation.uid(), task: task.clone(), label }
    }

    /// Streams the log in pieces. Each ends at a line end, except the last one and the parts of an overlong line.
    pub fn read(&self, client: &Client, reading: Reading) -> BoxStream<'static, client::Result<Bytes>> {
        let call = Call::get(path_of(&self.allocation) + "/log")
            .with("task", &self.task)
            .with_any("follow", reading.follow.then_some(true))
            .with_any("previous", reading.previous.then_some(true))
            .with_any("tail", reading.tail);
        let client = client.clone();
        let download = futures::stream::once(async move { client.stream(call).await });
        download
            .map_ok(|download| futures::stream::try_unfold((Some(download), BytesMut::new()), whole_lines))
            .try_flatten()
            .boxed()
    }
}

type Unread = (Option<Download>, BytesMut);

async fn whole_lines((download, mut unread): Unread) -> client::Result<Option<(Bytes, Unread)>> {
    let Some(mut download) = download else { return Ok(None) };
    while let Some(chunk) = download.chunk().await? {
        let line_end = chunk.iter().rposition(|byte| *byte == b'\n').map(|at| unread.len() + at + 1);
        unread.extend_from_slice(&chunk);
        if let Some(end) = line_end.or((unread.len() >= MAX_LINE_BYTES).then_some(unread.len())) {
            return Ok(Some((unread.split_to(end).freeze(), (Some(download), unread))));
        }
    }
    Ok((!unread.is_empty()).then(|| (unread.freeze(), (None, BytesMut::new()))))
}

pub fn has_started(task: &TaskStatus) -> bool {
    task.started_at.is_some() || task.state != TaskState::Waiting
}

/// Follows each run of the tasks that are passed to [`Follower::cover`]. A stream that breaks is reopened at the log's
/// end.
pub struct Follower {
    client: Client,
    limit: usize,
    /// `None` marks the end of a run.
    streams: SelectAll<BoxStream<'static, (Source, Option<client::Result<Bytes>>)>>,
    open: BTreeSet<Source>,
    /// For each source, the start time of the run whose log was opened last.
    runs: BTreeMap<Source, Option<Timestamp>>,
    /// The sources whose streams broke before their logs ended.
    broken: BTreeSet<Source>,
}

impl Follower {
    pub fn new(client: &Client, limit: usize) -> Self {
        let (open, runs, broken) = Default::default();
        Self { client: client.clone(), limit, streams: SelectAll::new(), open, runs, broken }
    }

    /// Sets the tasks that should be followed now. Returns false if there are more of them than the limit.
    pub fn cover<'a>(
        &mut self,
        tasks: impl Iterator<Item = (&'a Allocation, &'a TaskStatus)>,
        tail: Option<u64>,
    ) -> bool {
        let mut runs = BTreeMap::new();
        let mut has_room = true;
        for (allocation, task) in tasks.filter(|(_, task)| has_started(task)) {
            let source = Source::new(allocation, &task.name);
            let mut run = self.runs.get(&source).copied();
            let is_new = run != Some(task.started_at);
            let is_cut_off = task.state == TaskState::Running && self.broken.contains(&source);
            if (is_new || is_cut_off) && !self.open.contains(&source) {
                has_room = self.open.len() < self.limit;
                if has_room {
                    let (delay, tail) = if is_new { (Duration::ZERO, tail) } else { (RETRY_AFTER, Some(0)) };
                    self.start(source.clone(), tail, delay);
                    run = Some(task.started_at);
                }
            }
            runs.extend(run.map(|run| (source, run)));
        }
        self.broken.retain(|source| runs.contains_key(source));
        self.runs = runs;
        has_room
    }

    fn start(&mut self, source: Source, tail: Option<u64>, delay: Duration) {
        self.open.insert(source.clone());
        self.broken.remove(&source);
        let pieces = source.read(&self.client, Reading { follow: true, tail, previous: false });
        let ended =
            tokio::time::sleep(delay).map(|()| pieces).flatten_stream().map(Some).chain(futures::stream::iter([None]));
        self.streams.push(ended.map(move |piece| (source.clone(), piece)).boxed());
    }

    pub fn open_streams(&self) -> usize {
        self.open.len()
    }

    /// A source whose stream broke and has not been reopened.
    pub fn cut_off(&self) -> Option<&Source> {
        self.broken.first()
    }

    /// The next lines, or `None` when a run has ended. It waits for ever while nothing is open. Safe to cancel.
    pub async fn next(&mut self) -> Option<(Source, client::Result<Bytes>)> {
        let Some((source, piece)) = self.streams.next().await else { return std::future::pending().await };
        match &piece {
            None => drop(self.open.remove(&source)),
            Some(Err(error)) if error.is_transient() => drop(self.broken.insert(source.clone())),
            Some(_) => {}
        }
        Some((source, piece?))
    }
}
