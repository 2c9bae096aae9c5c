//! The agent's one loop: take in what has happened, plan, write the journal, act, report.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Barrier, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{error, info, warn};

use super::calls::{self, Calls};
use super::clock::SteadyClock;
use super::context::{Config, Context, Parts, Shared};
use super::decide::{Action, CallFailure, Entry, Hook, Lease, NodeState, TaskNews};
use super::inputs::{Inbox, Input};
use super::journal::{self, Journal, JournalError};
use super::names::Directory;
use super::offline::Offline;
use super::resolver::Resolver;
use super::switches::Switches;
use super::tasks::{STRAY_RETRY, Tasks};
use super::watchdog::Watchdog;
use super::{disk_watch, hooks, mount_watch, tunnel, uplink};
use crate::api::{self, Down, EventType, Feature, Features, Hello, Machine, Term, Up};
use crate::workload::{Drivers, TaskId};

const INPUT_QUEUE: usize = 256;
/// While there is no link, the oldest events beyond this number are dropped.
const MAX_EVENTS: usize = 512;
const JOURNAL_RETRY: Duration = Duration::from_secs(1);
/// How long an agent that leaves its tasks behind waits for the starts and calls under way.
const LEAVE_WITHIN: Duration = Duration::from_secs(2);
/// How often an agent without a container engine looks for one. It must poll, as nothing announces a new engine.
const ENGINE_SEARCH: Duration = Duration::from_secs(15);
const GOING_DOWN: &str = "the machine is shutting down, and takes work again after its boot";

#[derive(Clone, Debug)]
pub enum Shutdown {
    /// Leave every task running and every volume mounted, for the next agent to adopt.
    Leave,
    /// Stop the ordinary allocations, unmount, then stop the plugins. No allocation is marked finished, so the next
    /// start brings them all back. The node stops its plugins only after it and all of its `peers` have unmounted.
    WindDown { within: Duration, peers: Arc<tokio::sync::Barrier> },
    /// Wind down alone, because the machine is going down. It takes as long as the tasks may, up to `at_most`.
    WithMachine { at_most: Duration },
}

/// Whether this agent may act as its node.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Acting,
    /// The data folder has been copied or moved. The tasks in its journal may be another agent's, so it touches none.
    AwaitingWelcome,
    /// The leader has given the node to another machine, so this one stops its tasks.
    StoodDown,
}

pub(super) struct EventLoop {
    context: Context,
    inputs: mpsc::Receiver<Input>,
    jobs: JoinSet<()>,
    node: NodeState,
    standing: Standing,
    directory: Directory,
    tasks: Tasks,
    calls: Calls,
    tunnels: tunnel::Tunnels,
    switches: Switches,
    watchdog: Watchdog,
    offline: Offline,
    journal: Journal,
    /// Why the journal is behind, and when to try it again.
    journal_fault: Option<(String, Instant)>,
    /// Why the data folder takes no writes.
    disk_fault: Option<String>,
    stored_term: Option<Term>,
    drivers: Drivers,
    /// The description of the machine that the leader was last sent.
    told_machine: Machine,
    up: Option<mpsc::Sender<Up>>,
    events: VecDeque<Up>,
    /// The tasks that the runtime had at the start. They are kept until complete orders show which
    /// belong to no allocation.
    found: Vec<TaskId>,
    is_winding_down: bool,
    is_machine_going_down: bool,
    /// When the plugins are told to stop even if a task or a volume is stuck. One that still has mounts goes on running.
    plugins_due: Option<Instant>,
    /// The barrier shared with the nodes that wind down together. It is taken once this node starts to wait at it.
    peers: Option<Arc<Barrier>>,
}

impl EventLoop {
    pub async fn open(config: Config, parts: Parts) -> Result<Self, JournalError> {
        let entries = journal::parse(&parts.host.read_journal().await?, &parts.host.boot_id())?;
        let directory = Directory::from_journal(&entries);
        let mut node = NodeState::from_journal(entries, &parts.host.boot_id());
        let clock = SteadyClock::starting_at(parts.clock.now());
        node.resume_waits(parts.host.uptime().map(|uptime| clock.at_boot(uptime)), clock.now());
        let standing = if node.is_from_elsewhere(&config.place) {
            warn!(node = %config.name, "the data folder has been copied or moved; nothing runs until the leader agrees");
            Standing::AwaitingWelcome
        } else {
            node.settle_in(&config.place, &config.layout.volumes.to_string_lossy());
            Standing::Acting
        };
        let drivers = parts.runtime.drivers().await;
        let (sender, inputs) = mpsc::channel(INPUT_QUEUE);
        let context = Context::new(Shared {
            config,
            parts,
            clock,
            inbox: Inbox(sender),
            examiner: Default::default(),
            disk_in_doubt: Default::default(),
            longest_heartbeat: Default::default(),
            last_logs: Default::default(),
            grace_after_lapse: Default::default(),
        });
        Ok(Self {
            tasks: Tasks::new(context.clone()),
            calls: Calls::new(context.clone()),
            tunnels: tunnel::Tunnels::new(context.clone()),
            switches: Switches::default(),
            watchdog: Watchdog::new(context.clone(), &node),
            offline: Offline::open(context.clone()).await,
            context,
            inputs,
            jobs: JoinSet::new(),
            node,
            standing,
            directory,
            journal: Journal::default(),
            journal_fault: None,
            disk_fault: None,
            stored_term: None,
            drivers,
            told_machine: Machine::default(),
            up: None,
            events: VecDeque::new(),
            found: Vec::new(),
            is_winding_down: false,
            is_machine_going_down: false,
            plugins_due: None,
            peers: None,
        })
    }

    pub async fn run(mut self, shutdown: impl Future<Output = Shutdown>) -> Vec<String> {
        self.jobs.spawn(list_tasks(self.context.clone()));
        self.jobs.spawn(uplink::keep_linked(self.context.clone()));
        self.jobs.spawn(mount_watch::run(self.context.clone()));
        self.jobs.spawn(disk_watch::run(self.context.clone()));
        self.jobs.spawn(self.watchdog.feeder());
        let context = self.context.clone();
        self.jobs.spawn(async move { context.parts.host.serve_names(Resolver(context.inbox.clone())).await });
        if self.drivers.container_engine.is_none() {
            self.jobs.spawn(search_for_engine(self.context.clone()));
        }
        let mut shutdown = std::pin::pin!(shutdown);
        let mut deadline = None;
        // An agent that leaves its tasks behind first gets rid of its watchdog, or that would reset the machine.
        let mut disarm_by = None;
        loop {
            if self.plugins_due.take_if(|due| Instant::now() >= *due).is_some() {
                self.node.release_plugins();
            }
            self.step().await;
            if disarm_by.take_if(|by| !self.watchdog.would_reset() || Instant::now() >= *by).is_some() {
                deadline = Some(self.begin_shutdown(Shutdown::Leave));
                continue;
            }
            if let Some(deadline) = deadline
                && let Some(remaining) = self.continue_shutdown(deadline).await
            {
                return remaining;
            }
            let due = [self.next_due(), deadline, disarm_by].into_iter().flatten().min();
            let blocked = self.send();
            tokio::select! {
                biased;
                mode = &mut shutdown, if deadline.is_none() && disarm_by.is_none() => match mode {
                    Shutdown::Leave => disarm_by = Some(Instant::now() + self.watchdog.leave(&self.node)),
                    mode => deadline = Some(self.begin_shutdown(mode)),
                },
                Some(input) = self.inputs.recv() => self.take(input).await,
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
                Some(_) = async { blocked?.reserve().await.map(drop).ok() } => {}
                Some(_) = self.jobs.join_next() => {}
            }
            // Other queued inputs are taken too, so that they share one plan and one journal write.
            for _ in 0..INPUT_QUEUE {
                let Ok(input) = self.inputs.try_recv() else { break };
                self.take(input).await;
            }
            while self.jobs.try_join_next().is_some() {}
        }
    }

    fn next_due(&self) -> Option<Instant> {
        let is_linked = self.up.is_some();
        let planned = self.node.next_due().map(|at| self.context.clock.instant_of(at));
        let of_steps = [planned, self.watchdog.next_due(&self.node, is_linked), self.offline.next_due(is_linked)];
        let of_steps = of_steps.into_iter().filter(|_| self.standing != Standing::AwaitingWelcome);
        let retry = self.journal_fault.as_ref().map(|(_, at)| *at);
        of_steps.chain([retry, self.plugins_due]).flatten().min()
    }

    /// Returns `None` until it is time to end, and then the names of what is still running or mounted.
    async fn continue_shutdown(&mut self, deadline: Instant) -> Option<Vec<String>> {
        if let Some(peers) = self.peers.take_if(|_| self.node.has_only_plugins_left()) {
            let context = self.context.clone();
            // A peer that is stuck must leave this node some time to stop its own plugins.
            let patience = deadline.saturating_duration_since(Instant::now()) * 3 / 4;
            self.jobs.spawn(async move {
                let _ = timeout(patience, peers.wait()).await;
                context.inbox.tell(Input::PeersUnmounted).await;
            });
        }
        if self.standing == Standing::AwaitingWelcome {
            return Some(Vec::new());
        }
        let remaining = if self.is_winding_down { self.node.remaining() } else { Vec::new() };
        if (!remaining.is_empty() || self.node.is_busy()) && Instant::now() < deadline {
            return None;
        }
        if self.is_winding_down {
            let _ = timeout(LEAVE_WITHIN, self.send_last_reports()).await;
        }
        Some(remaining)
    }

    async fn send_last_reports(&mut self) -> Option<()> {
        let up = self.up.take()?;
        // Some of those that were sent before may have been lost with a link.
        self.node.report_all_again();
        while let Some(reports) = self.node.take_wind_down_reports(self.journal_fault.is_none()) {
            up.send(reports).await.ok()?;
        }
        // Once the channel's whole capacity is free again, the link has taken all the reports.
        up.reserve_many(up.max_capacity()).await.ok().map(drop)
    }

    /// Returns the deadline.
    fn begin_shutdown(&mut self, mode: Shutdown) -> Instant {
        match mode {
            Shutdown::Leave => {
                self.node.pause();
                Instant::now() + LEAVE_WITHIN
            }
            Shutdown::WindDown { within, peers } => {
                self.is_winding_down = true;
                self.peers = Some(peers);
                self.node.wind_down();
                Instant::now() + within
            }
            Shutdown::WithMachine { at_most } => {
                let within = self.node.time_to_wind_down().min(at_most);
                self.is_machine_going_down = true;
                self.plugins_due = Some(Instant::now() + within.saturating_sub(self.node.time_to_stop_plugins()));
                self.begin_shutdown(Shutdown::WindDown { within, peers: Arc::new(Barrier::new(1)) })
            }
        }
    }

    async fn take(&mut self, input: Input) {
        let now = self.context.clock.now();
        match input {
            Input::Hello(reply) => {
                self.told_machine = self.machine();
                let Config { name, key, .. } = self.context.config.clone();
                let held = self.node.held();
                let allocations = self.node.allocations().collect();
                let boot = api::short_digest(&self.context.parts.host.boot_id(), 16);
                let displaced = self.standing == Standing::AwaitingWelcome;
                let volumes_folder = self.context.config.layout.volumes.to_string_lossy();
                let replaced_in_place = displaced && self.node.is_from_same_path_and_boot(&volumes_folder);
                let _ = reply.send(Hello {
                    node: name,
                    key,
                    boot,
                    displaced,
                    replaced_in_place,
                    machine: self.machine(),
                    promise: self.node.lease().and_then(Lease::promise),
                    held,
                    allocations,
                    keeps_specs: self.node.keeps_specs(),
                });
            }
            Input::Welcome { term, features, up, verdict } => {
                drop(verdict.send(self.welcome(term, &features, up).await))
            }
            Input::Refused => self.offline.note_leader(),
            Input::Unlinked => {
                self.up = None;
                self.calls.drop_answers();
                self.switches.cancel();
                self.offline.note_leader();
                self.directory.set_linked(false);
            }
            Input::StandDown => {
                if self.standing == Standing::Acting {
                    self.standing = Standing::StoodDown;
                    self.node.wind_down();
                }
            }
            Input::Down(Down::Orders(mut orders), _) => {
                self.directory.learn(std::mem::take(&mut orders.endpoints), orders.complete);
                if orders.complete || orders.watchdog.is_some() {
                    self.watchdog.obey(orders.watchdog.take().unwrap_or_default());
                }
                if orders.bear_on_records() {
                    self.offline.note_orders();
                }
                self.node.obey(*orders);
                self.remove_strays();
            }
            Input::Down(Down::Call { id, mut call }, arrived) => {
                match calls::time_left(call.timeout, arrived.elapsed()) {
                    Some(left) => call.timeout = left,
                    None => return self.calls.refuse(id, "has held up the call for too long, as on a slow disk"),
                }
                let plugin = self.node.controller_instance(call.instance).cloned();
                if plugin.as_ref().is_some_and(|plugin| self.node.is_still_used_offline(plugin, &call.request)) {
                    return self.calls.refuse(id, "has the disk mounted for tasks that it started without a leader");
                }
                let instance = plugin.zip(self.tasks.connection(call.instance));
                self.calls.call_controller(&mut self.jobs, &mut self.node, id, *call, instance);
            }
            Input::Down(Down::Renewed(renewal), _) => self.watchdog.take_grant(&mut self.node, renewal),
            Input::Down(Down::ReadClock { id }, _) => {
                if let Some(up) = self.up.clone() {
                    self.switches.tell_clock(&self.context, up, id);
                }
            }
            Input::Down(Down::Switch { id, order }, _) => {
                if let Some(up) = self.up.clone() {
                    self.switches.run(&self.context, up, id, *order);
                }
            }
            Input::Down(Down::UnreadableCall { id }, _) => self.calls.refuse(id, "cannot read the call; upgrade it"),
            Input::Down(Down::Tunnel { id, request }, _) => {
                self.tunnels.open(&mut self.jobs, id, self.node.order(request.allocation), *request);
            }
            Input::Down(
                Down::Welcome { .. } | Down::Refused(_) | Down::StandDown(_) | Down::Heartbeat | Down::Controllers(_),
                _,
            ) => {}
            Input::Task(task, news) => self.node.observe_task(task, news, now),
            Input::PullProgress(uid, message) => {
                if let Some(allocation) = self.node.order(uid).map(|order| order.key.clone()) {
                    self.event(allocation, EventType::Normal, api::PULLING, message);
                }
            }
            Input::Hook(uid, result) => self.node.observe_hook(uid, result),
            Input::VolumeCall(attachment, result) => self.node.observe_call(attachment, result, now),
            Input::ControllerCall(ticket, result) => self.calls.answer(&mut self.node, ticket, result),
            Input::MountsToCheck(reply) => drop(reply.send(self.node.mounts_to_check())),
            Input::MountsChecked(findings) => {
                for (target, found) in findings {
                    self.node.observe_mount(&target, found);
                }
            }
            Input::DiskFault(fault) => {
                match &fault {
                    Some(fault) => error!(node = %self.context.config.name, "{fault}"),
                    None => info!(node = %self.context.config.name, "the data folder takes writes again"),
                }
                self.disk_fault = fault;
            }
            Input::PeersUnmounted => self.node.release_plugins(),
            Input::Listed(found) => {
                self.found = found;
                self.remove_strays();
            }
            Input::Drivers(drivers) => self.drivers = drivers,
            Input::Lookup(lookup) => self.directory.look_up(lookup),
        }
    }

    fn remove_strays(&mut self) {
        if self.node.has_heard() {
            self.tasks.remove_strays(&mut self.jobs, std::mem::take(&mut self.found), &self.node);
        }
    }

    async fn welcome(&mut self, term: Term, features: &Features, up: mpsc::Sender<Up>) -> Result<(), String> {
        if !self.node.welcome(term) {
            return Err(format!("this leader's {term:?} is older than {:?}, which was seen before", self.node.term()));
        }
        self.watchdog.note_link(features.has(Feature::Fencing));
        self.offline.note_leader();
        match std::mem::replace(&mut self.standing, Standing::Acting) {
            Standing::AwaitingWelcome => {
                let config = &self.context.config;
                self.node.settle_in(&config.place, &config.layout.volumes.to_string_lossy());
            }
            Standing::StoodDown if !self.is_winding_down => self.node.resume(),
            Standing::StoodDown | Standing::Acting => {}
        }
        self.step().await;
        if let Some((fault, _)) = self.journal_fault.as_ref().filter(|_| self.stored_term != Some(term)) {
            return Err(fault.clone());
        }
        self.up = Some(up);
        self.directory.set_linked(true);
        Ok(())
    }

    async fn step(&mut self) {
        if self.standing == Standing::AwaitingWelcome {
            return;
        }
        self.offline.tend(&mut self.node, self.up.is_some()).await;
        self.watchdog.tend(&mut self.node, self.up.is_some()).await;
        let mut plan = self.node.plan(self.context.clock.now());
        plan.entries.extend(self.directory.take_changes());
        let is_due = match &self.journal_fault {
            Some((_, retry_at)) => Instant::now() >= *retry_at,
            None => plan.sync || !plan.entries.is_empty() || self.stored_term.is_none(),
        };
        if is_due {
            self.write(&plan.entries, plan.sync).await;
        }
        self.watchdog.note_journal(self.journal_fault.is_none());
        for action in plan.actions {
            self.perform(action);
        }
    }

    async fn write(&mut self, changes: &[Entry], sync: bool) {
        let node = &self.node;
        let directory = &self.directory;
        let name = &self.context.config.name;
        let everything = || node.entries().into_iter().chain(directory.entries()).collect();
        match self.journal.write(&self.context.parts.host, changes, sync, everything).await {
            Ok(()) => {
                self.stored_term = Some(self.node.term());
                if self.journal_fault.take().is_some() {
                    info!(node = %name, "the journal can be written again");
                    self.node.report_all_again();
                }
            }
            Err(why) => {
                let fault = format!("the agent cannot write its journal: {why}");
                if self.journal_fault.replace((fault.clone(), Instant::now() + JOURNAL_RETRY)).is_none() {
                    error!(node = %name, "{fault}; nothing starts or is mounted until it can");
                }
            }
        }
    }

    fn perform(&mut self, action: Action) {
        let jobs = &mut self.jobs;
        let now = self.context.clock.now();
        match (action, self.journal_fault.as_ref().map(|(fault, _)| fault.clone())) {
            // A step that is not in the journal is not taken. It fails, and so gets a reason and a back-off.
            (Action::Start { task, .. }, Some(fault)) => self.node.observe_task(task, TaskNews::Failed(fault), now),
            (Action::Call(call), Some(fault)) => {
                self.node.observe_call(call.attachment, Err(CallFailure::Host(fault)), now)
            }
            (Action::Hook(uid, Hook::Before(_)), Some(fault)) => self.node.observe_hook(uid, Err(fault)),
            (Action::Hook(uid, hook), _) => {
                if let Some(order) = self.node.order(uid) {
                    hooks::run(&self.context, jobs, uid, order, hook);
                }
            }
            (Action::Start { task, attachments }, None) => self.tasks.start(jobs, &self.node, task, &attachments),
            (Action::Call(call), None) => self.calls.call_node(jobs, self.tasks.connection(call.instance), *call),
            (Action::Inspect(task), _) => self.tasks.inspect(jobs, &self.node, task),
            (Action::Pull(task), _) => self.tasks.pull(jobs, &self.node, task),
            (Action::CancelPull(task), _) => self.tasks.cancel(task),
            (Action::InterruptStart(task), _) => self.tasks.interrupt_start(&self.node, task),
            (Action::Watch(task), _) => self.tasks.watch(jobs, &self.node, task),
            (Action::Stop(task), _) => self.tasks.stop(jobs, &self.node, task),
            (Action::Remove(task), _) => self.tasks.remove(jobs, &self.node, task),
            (Action::Retune(instance), _) => self.tasks.retune(&self.node, instance),
            (Action::Event { allocation, r#type, reason, message }, _) => {
                self.event(allocation, r#type, reason, message)
            }
        }
    }

    fn event(&mut self, allocation: api::Key, r#type: EventType, reason: &'static str, message: String) {
        let node = &self.context.config.name;
        match r#type {
            EventType::Normal => info!(%node, %allocation, "{message}"),
            EventType::Warning => warn!(%node, %allocation, "{message}"),
        }
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(Up::Event { allocation: Box::new(allocation), r#type, reason: reason.into(), message });
    }

    /// Sends the pending messages. If the link's queue fills up, it returns the sender, and the other messages wait.
    fn send(&mut self) -> Option<mpsc::Sender<Up>> {
        let up = self.up.clone()?;
        loop {
            match up.try_reserve() {
                Ok(room) => room.send(self.next_message()?),
                Err(mpsc::error::TrySendError::Full(())) => return Some(up.clone()),
                Err(mpsc::error::TrySendError::Closed(())) => return None,
            }
        }
    }

    fn next_message(&mut self) -> Option<Up> {
        let now = self.context.clock.now();
        (self.watchdog.take_renewal(&self.node))
            .or_else(|| self.calls.take_answer())
            .or_else(|| {
                let mut reports = self.node.take_reports(self.journal_fault.is_none(), now)?;
                self.context.clock.translate(&mut reports, self.context.parts.clock.now());
                Some(reports)
            })
            .or_else(|| {
                if self.is_winding_down { self.node.take_wind_down_reports(self.journal_fault.is_none()) } else { None }
            })
            .or_else(|| self.directory.take_request())
            .or_else(|| self.events.pop_front())
            .or_else(|| {
                let machine = self.machine();
                (machine != std::mem::replace(&mut self.told_machine, machine.clone()))
                    .then_some(Up::Machine(machine.into()))
            })
    }

    fn machine(&self) -> Machine {
        let config = &self.context.config;
        let drivers = &self.drivers;
        let unprivileged = "the agent is not root, so process tasks cannot have a user or absolute mount paths";
        let fault = self.journal_fault.as_ref().map(|(fault, _)| fault.clone()).or(self.disk_fault.clone());
        let fault = self.is_machine_going_down.then(|| GOING_DOWN.to_owned()).or(fault);
        let limitations = [
            (!drivers.root).then(|| unprivileged.to_owned()),
            drivers.cpu_unenforced.clone(),
            drivers.memory_unenforced.clone(),
            // A leader of release 1 shows only these.
            fault.clone(),
        ];
        let container = drivers.container_engine.as_ref().map(|_| api::Driver::Container);
        Machine {
            address: config.address.to_string().into(),
            capacity: config.capacity.clone(),
            drivers: [api::Driver::Process].into_iter().chain(container).collect(),
            limitations: limitations.into_iter().flatten().collect(),
            fault,
            shutting_down: self.is_machine_going_down,
            watchdog_check: self.watchdog.check(),
            agent_labels: config.labels.clone(),
            agent_version: env!("CARGO_PKG_VERSION").into(),
            place: config.place.clone(),
            features: api::Features::ours(),
        }
    }
}

async fn list_tasks(context: Context) {
    loop {
        match context.parts.runtime.list().await {
            Ok(found) => return context.inbox.tell(Input::Listed(found)).await,
            Err(error) => warn!("cannot look for tasks that belong to no allocation: {error}; trying again"),
        }
        sleep(STRAY_RETRY).await;
    }
}

async fn search_for_engine(context: Context) {
    loop {
        sleep(ENGINE_SEARCH).await;
        let drivers = context.parts.runtime.drivers().await;
        if drivers.container_engine.is_some() {
            return context.inbox.tell(Input::Drivers(drivers)).await;
        }
    }
}
