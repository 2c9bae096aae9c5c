//! What an allocation does next: pull, wait, start, watch, stop, finish, go.

use super::plugin::PluginState;
use super::task::{Doing, Note, STEADY, TaskState};
use super::*;

pub(super) struct AllocationState {
    pub order: AllocationOrder,
    /// This process has had the order from a leader, and it stands.
    pub ordered: bool,
    /// A later order has come, and could not be read.
    pub is_order_unreadable: bool,
    pub withdrawn: bool,
    pub stopping: bool,
    pub finished: Option<AllocationPhase>,
    pub tasks: Vec<TaskState>,
    pub plugin: PluginState,
    /// The leader's calls that it is serving.
    pub controller_calls: usize,
    /// What holds back all of its tasks, as of the last plan.
    pub obstacle: Option<Wait>,
    pub outbox: report::Outbox<AllocationReport>,
    journalled: Progress,
}

impl AllocationState {
    pub fn new(order: AllocationOrder) -> Self {
        let task = |spec: &Task| {
            let status = TaskStatus { name: spec.name.clone(), ..TaskStatus::default() };
            TaskState { entry: TaskEntry { status, ..TaskEntry::default() }, ..TaskState::default() }
        };
        let mut state = Self {
            tasks: order.spec.tasks.iter().map(task).collect(),
            order,
            ordered: false,
            is_order_unreadable: false,
            withdrawn: false,
            stopping: false,
            finished: None,
            plugin: PluginState::default(),
            controller_calls: 0,
            obstacle: None,
            outbox: report::Outbox::default(),
            journalled: Progress::default(),
        };
        state.journalled = state.progress();
        state
    }

    pub fn resume(&mut self, progress: Progress) {
        (self.withdrawn, self.stopping, self.finished) = (progress.withdrawn, progress.stopping, progress.finished);
        for (task, entry) in self.tasks.iter_mut().zip(&progress.tasks) {
            (task.entry, task.known) = (entry.clone(), progress.finished.is_some());
        }
        self.journalled = progress;
    }

    pub fn progress(&self) -> Progress {
        Progress {
            withdrawn: self.withdrawn,
            stopping: self.stopping,
            finished: self.finished,
            tasks: self.tasks.iter().map(|task| task.entry.clone()).collect(),
        }
    }

    pub fn each_task(&self) -> impl Iterator<Item = (&Task, &TaskState)> {
        self.order.spec.tasks.iter().zip(&self.tasks)
    }

    pub fn is_live(&self) -> bool {
        self.tasks.iter().any(TaskState::is_live)
    }

    pub fn has_unreadable_task(&self) -> bool {
        self.tasks.iter().any(TaskState::is_unreadable)
    }

    pub fn is_batch(&self) -> bool {
        self.order.spec.r#type == JobType::Batch
    }

    /// The leader wants it gone.
    pub fn is_dismissed(&self) -> bool {
        self.order.stop || self.withdrawn
    }

    pub fn is_prepared(&self) -> bool {
        self.each_task().all(|(spec, task)| {
            (spec.image.is_none() || task.pulled || task.entry.succeeded.is_some())
                && self.missing_secret(spec).is_none()
        })
    }

    /// How a Batch allocation has ended, if it has.
    fn batch_success(&self) -> Option<bool> {
        let mut results = self.tasks.iter().map(|task| task.entry.succeeded);
        match results.clone().any(|result| result == Some(false)) {
            true => Some(false),
            false => (self.is_batch() && results.all(|result| result.is_some())).then_some(true),
        }
    }

    /// Whether every init task that comes before this one has finished.
    pub fn has_turn(&self, index: usize) -> bool {
        let mut tasks = self.each_task().enumerate();
        let first_init = tasks.find(|(_, (spec, task))| spec.init && task.entry.succeeded != Some(true));
        first_init.is_none_or(|(first, _)| first == index)
    }

    pub fn missing_secret(&self, task: &Task) -> Option<Wait> {
        let in_env = task.secret_env.values().map(|source| (&source.secret, Some(&source.key)));
        let in_files = task.files.iter().filter_map(|file| Some((file.secret.as_ref()?, file.key.as_ref())));
        let mut wanted = task.pull_secret.iter().map(|name| (name, None)).chain(in_env).chain(in_files);
        wanted.find_map(|(name, key)| {
            let message = match self.order.secrets.get(name) {
                None => format!("task {} needs secret/{name}, which does not exist", task.name),
                Some(data) => {
                    let key = key.filter(|key| !data.contains_key(*key))?;
                    format!("task {} needs the key {key:?}, which secret/{name} does not have", task.name)
                }
            };
            Some(Wait::new(Reason::SecretMissing, message).on(Ref::new(Kind::Secret, &self.order.key.sibling(name))))
        })
    }
}

/// What is asked of all of an allocation's tasks.
enum Aim {
    /// With the attachment behind each volume.
    Run(BTreeMap<Name, Uid>),
    /// Start nothing, and leave what runs.
    Hold,
    /// Stop what runs.
    Halt,
    Remove,
}

impl Node {
    pub fn observe_task(&mut self, task: TaskRef, news: TaskNews, now: Timestamp) {
        let uid = task.allocation;
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        let batch = state.is_batch();
        let (Some(spec), Some(own)) = (state.order.spec.tasks.get(task.index), state.tasks.get_mut(task.index)) else {
            return;
        };
        let is_answer = matches!(
            news,
            TaskNews::Found(_)
                | TaskNews::Pulled
                | TaskNews::Removed
                | TaskNews::Failed(_)
                | TaskNews::Unreadable(_)
                | TaskNews::Unmounted(..)
        );
        let is_cancelled = is_answer && own.doing.is_none_or(|doing| news == TaskNews::Pulled && doing != Doing::Pull);
        if is_cancelled || task.run != own.run && !(is_answer && own.doing == Some(Doing::Stop)) {
            return;
        }
        if let TaskNews::Plugin(health) = news {
            self.observe_health(uid, health, now);
        } else {
            let lost = if let TaskNews::Unmounted(attachment, _) = news { Some(attachment) } else { None };
            let note = own.observe(spec, batch, news, now);
            if own.is_unreadable() {
                self.woken.extend(self.behind_backlog.iter().copied().map(Subject::Allocation));
            }
            if spec.csi_plugin.is_some() && !own.watched {
                state.plugin = PluginState { fingerprint: state.plugin.fingerprint.take(), ..PluginState::default() };
            }
            self.note(uid, note);
            lost.inspect(|attachment| self.publish_again(*attachment, uid));
        }
        self.touch(Subject::Allocation(uid));
    }

    /// Whether the journal knows of a run of the task.
    pub fn has_started(&self, task: TaskRef) -> bool {
        let task = self.allocations.get(&task.allocation).and_then(|state| state.tasks.get(task.index));
        task.is_some_and(|task| task.entry.status.started_at.is_some())
    }

    pub(super) fn note(&mut self, uid: Uid, note: Option<Note>) {
        if let (Some((r#type, reason, message)), Some(state)) = (note, self.allocations.get(&uid))
            && !state.withdrawn
        {
            self.next.actions.push(Action::Event { allocation: state.order.key.clone(), r#type, reason, message });
        }
    }

    pub(super) fn plan_allocation(&mut self, uid: Uid, now: Timestamp) {
        let subject = Subject::Allocation(uid);
        self.advance(uid);
        let Some(state) = self.allocations.get(&uid) else { return };
        let (aim, obstacle) = self.aim(uid, state, now);
        if obstacle.is_some() && !self.backlog.is_empty() {
            self.behind_backlog.insert(uid);
        }
        for index in 0..state.tasks.len() {
            self.plan_task(uid, index, &aim, now);
        }

        let Some(state) = self.allocations.get_mut(&uid) else { return };
        state.obstacle = obstacle;
        let progress = state.progress();
        if progress != state.journalled {
            self.next.sync |= progress.finished != state.journalled.finished;
            self.next.entries.push(Entry::Progress(uid, progress.clone()));
            state.journalled = progress;
        }
        let is_gone = matches!(aim, Aim::Remove) && state.tasks.iter().all(|task| task.removed);
        if !state.is_live() {
            self.clear_from_backlog(subject);
        }
        if is_gone { self.forget_allocation(uid) } else { self.consider_report(uid, now) }
    }

    /// Takes the two steps that are never taken back: to stopping, and to finished.
    fn advance(&mut self, uid: Uid) {
        let Some(state) = self.allocations.get(&uid).filter(|state| state.finished.is_none()) else { return };
        let stopping =
            state.stopping || state.batch_success().is_some() || state.is_dismissed() && !self.is_needed(uid, state);
        let is_over = stopping && !state.is_live() && self.still_published(uid, state).is_none();
        let has_failed = state.is_batch() && state.batch_success() != Some(true);
        let finished = is_over.then_some(if has_failed { AllocationPhase::Failed } else { AllocationPhase::Succeeded });
        if stopping != state.stopping || is_over {
            self.allocations.entry(uid).and_modify(|state| (state.stopping, state.finished) = (stopping, finished));
            self.touch(Subject::Allocation(uid));
        }
    }

    fn aim(&self, uid: Uid, state: &AllocationState, now: Timestamp) -> (Aim, Option<Wait>) {
        if state.finished.is_some() && state.withdrawn {
            return (Aim::Remove, None);
        }
        // A plugin that mounts another's volumes is a consumer too.
        let is_kept = self.keeps_plugins && state.order.spec.plugin().is_some() && state.order.spec.volumes.is_empty();
        if state.stopping || self.winding_down && !is_kept && !self.is_needed(uid, state) {
            let published = self.still_published(uid, state).filter(|_| !state.is_live());
            return (Aim::Halt, published.map(|volume| self.why_not(volume, Step::Unpublish(uid), now)));
        }
        match self.clearance(uid, state, now) {
            Ok(attachments) => (Aim::Run(attachments), None),
            Err(wait) if self.has_lost_a_volume(uid, state) => (Aim::Halt, Some(wait)),
            Err(wait) => (Aim::Hold, Some(wait)),
        }
    }

    /// The attachment behind each volume, if tasks may start.
    fn clearance(&self, uid: Uid, state: &AllocationState, now: Timestamp) -> Result<BTreeMap<Name, Uid>, Wait> {
        if state.is_order_unreadable {
            return Err(unreadable::wait());
        }
        let order = &state.order;
        let mut attachments = BTreeMap::new();
        for used in &order.spec.volumes {
            attachments.insert(used.name.clone(), self.granted(uid, &order.key.sibling(&used.name))?);
        }
        for attachment in attachments.values() {
            self.check_mounted(*attachment, uid, now)?;
        }
        let wait_for = |record: Ref, what: &str| {
            Err(Wait::new(Reason::WaitingForPredecessor, format!("waiting for {record} {what}")).on(record))
        };
        let rival = index::exclusive(order)
            .iter()
            .find_map(|topic| self.allocations_in(topic).find(|(peer, other)| *peer != uid && other.is_live()));
        if let Some((_, rival)) = rival {
            return wait_for(Ref::new(Kind::Allocation, &rival.order.key), "to exit");
        }
        let backlog = self.backlog.iter().filter(|subject| !self.may_pass(order, **subject));
        for subject in backlog.filter(|_| !attachments.is_empty()) {
            match subject {
                Subject::Allocation(replaced) => {
                    if let Some(replaced) = self.order(*replaced).filter(|replaced| replaced.spec.plugin().is_none()) {
                        return wait_for(Ref::new(Kind::Allocation, &replaced.key), "to exit, as it was replaced");
                    }
                }
                Subject::Volume(old) => {
                    let is_of = |old: &VolumeState, used: &VolumeUse| used.plugin == old.entry.spec.plugin;
                    let old =
                        self.volumes.get(old).filter(|old| order.spec.volumes.iter().any(|used| is_of(old, used)));
                    if let Some(old) = old {
                        return wait_for(Ref::new(Kind::Volume, &old.volume_key()), "to come off this node");
                    }
                }
            }
        }
        Ok(attachments)
    }

    /// A task whose record cannot be read may never be cleaned up, so it holds up only the users of its own volumes.
    fn may_pass(&self, order: &AllocationOrder, in_backlog: Subject) -> bool {
        let is_needed = |volume: Key| order.spec.volumes.iter().any(|used| order.key.sibling(&used.name) == volume);
        match in_backlog {
            Subject::Allocation(uid) => self.allocations.get(&uid).is_some_and(|old| {
                let mut volumes = old.order.spec.volumes.iter().map(|used| old.order.key.sibling(&used.name));
                old.has_unreadable_task() && !volumes.any(is_needed)
            }),
            Subject::Volume(uid) => {
                let old = self.volumes.get(&uid);
                old.is_some_and(|old| self.is_held_by_unreadable_task(old) && !is_needed(old.volume_key()))
            }
        }
    }

    fn plan_task(&mut self, uid: Uid, index: usize, aim: &Aim, now: Timestamp) {
        let subject = Subject::Allocation(uid);
        let Some(state) = self.allocations.get(&uid) else { return };
        let Some((spec, task)) = state.each_task().nth(index) else { return };
        let task_ref = TaskRef { allocation: uid, index, run: task.run };
        let (has_image, is_init) = (spec.image.is_some(), spec.init);
        let can_pull = spec.pull_secret.as_ref().is_none_or(|name| state.order.secrets.contains_key(name));
        let can_start = !self.paused && state.has_turn(index) && state.missing_secret(spec).is_none();
        let is_halting = matches!(aim, Aim::Halt | Aim::Remove);
        if spec.csi_plugin.is_some() && task.known && task.is_running() && !is_halting {
            self.supervise(task_ref, now);
        }

        let Some(task) = self.allocations.get_mut(&uid).and_then(|state| state.tasks.get_mut(index)) else { return };
        if is_halting && task.doing.take_if(|doing| *doing == Doing::Pull).is_some() {
            task.run = task.run.wrapping_add(1);
            self.next.actions.push(Action::CancelPull(task_ref));
            self.woken.insert(subject);
            return;
        }
        let mut reached = |at: Option<Timestamp>| at.is_none_or(|at| self.timers.reached(subject, at, now));
        if task.doing.is_some() || !reached(task.stuck.as_ref().map(|stuck| stuck.retry_at)) {
            return;
        }
        let (doing, action) = if !task.known {
            (Doing::Inspect, Action::Inspect(task_ref))
        } else if task.lingers {
            (Doing::Stop, Action::Stop(task_ref))
        } else if task.is_running() && (is_halting || task.condemned || task.entry.interrupted) {
            task.entry.interrupted |= !task.condemned;
            task.entry.status.ready = false;
            (Doing::Stop, Action::Stop(task_ref))
        } else if task.is_running() {
            let status = &mut task.entry.status;
            if status.failures > 0 && status.ready && !is_init && reached(task.seen_running_at.map(|at| at + STEADY)) {
                status.failures = 0;
            }
            if !std::mem::replace(&mut task.watched, true) {
                self.next.actions.push(Action::Watch(task_ref));
            }
            return;
        } else if matches!(aim, Aim::Remove) && !task.removed {
            (Doing::Remove, Action::Remove(task_ref))
        } else if is_halting
            || task.entry.succeeded.is_some()
            || !reached(task.trouble.as_ref().and_then(|trouble| trouble.retry_at))
        {
            return;
        } else if has_image && !task.pulled {
            if !can_pull {
                return;
            }
            (Doing::Pull, Action::Pull(task_ref))
        } else if let (Aim::Run(attachments), true) = (aim, can_start) {
            // After a power cut, the node must know what it ran.
            self.next.sync |= self.has_unsynced_order;
            (Doing::Start, Action::Start { task: task_ref, attachments: attachments.clone() })
        } else {
            return;
        };
        task.doing = Some(doing);
        self.next.actions.push(action);
    }
}
