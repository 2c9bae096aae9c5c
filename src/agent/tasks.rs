//! Carries out the plan's actions on tasks.

use super::checks::run_command;
use super::last_logs;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::checks;
use super::context::Context;
use super::decide::{Exit, MountCheck, NodeState, Seen, TaskNews, TaskRef};
use super::inputs::Input;
use super::launch::{Blueprint, LaunchSecrets, worker};
use super::layout::task_id;
use super::monitor::{self, Instance};
use crate::api::{AllocationId, AttachmentId, Name, Size, Task, Timestamp};
use crate::csi::Plugin;
use crate::workload::{self, Expected, PullProgress, Runtime, State, TaskId, TaskKind};

/// The shortest time between two events about one pull.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// The grace period for a task that is not in the journal, and so has no known `stopTimeout`.
const STRAY_GRACE: Duration = Duration::from_secs(30);
pub(super) const STRAY_RETRY: Duration = Duration::from_secs(30);

pub(super) struct Tasks {
    context: Context,
    /// Each task's latest pull or watch.
    pulls_and_watches: BTreeMap<(AllocationId, usize), AbortHandle>,
    instances: BTreeMap<AllocationId, Instance>,
}

fn find(node: &NodeState, task: TaskRef) -> Option<(TaskId, &Task)> {
    let spec = node.order(task.allocation)?.spec.tasks.get(task.index)?;
    Some((task_id(task.allocation, &spec.name), spec))
}

impl Tasks {
    pub fn new(context: Context) -> Self {
        Self { context, pulls_and_watches: BTreeMap::new(), instances: BTreeMap::new() }
    }

    pub fn connection(&self, instance: AllocationId) -> Option<Arc<dyn Plugin>> {
        self.instances.get(&instance)?.connection()
    }

    pub fn retune(&self, node: &NodeState, uid: AllocationId) {
        if let (Some(instance), Some(order)) = (self.instances.get(&uid), node.order(uid)) {
            instance.retune(order);
        }
    }

    fn spawn<Work>(&self, jobs: &mut JoinSet<()>, task: TaskRef, work: impl FnOnce(Context) -> Work) -> AbortHandle
    where
        Work: Future<Output = workload::Result<TaskNews>> + Send + 'static,
    {
        let context = self.context.clone();
        let work = work(self.context.clone());
        jobs.spawn(async move {
            let news = match work.await {
                Ok(news) => news,
                Err(workload::Error::Unreadable(why)) => TaskNews::Unreadable(why),
                Err(error) => TaskNews::Failed(error.to_string()),
            };
            context.inbox.tell(Input::Task(task, news)).await;
        })
    }

    pub fn cancel(&mut self, task: TaskRef) {
        if let Some(job) = self.pulls_and_watches.remove(&(task.allocation, task.index)) {
            job.abort();
        }
    }

    fn track(&mut self, task: TaskRef, job: AbortHandle) {
        self.cancel(task);
        self.pulls_and_watches.insert((task.allocation, task.index), job);
    }

    pub fn inspect(&self, jobs: &mut JoinSet<()>, node: &NodeState, task: TaskRef) {
        let Some((id, spec)) = find(node, task) else { return };
        let expected = Expected {
            kind: if spec.image.is_some() { TaskKind::Container } else { TaskKind::Process },
            has_started: node.has_started(task),
            stop_signal: spec.stop_signal.clone(),
            address: self.context.config.address,
        };
        self.context.parts.runtime.expect(&id, expected);
        self.spawn(jobs, task, |context| async move { context.parts.runtime.inspect(&id).await.map(found) });
    }

    pub fn stop(&self, jobs: &mut JoinSet<()>, node: &NodeState, task: TaskRef) {
        let Some((id, spec)) = find(node, task) else { return };
        let (grace, pre_stop) = (spec.stop_timeout().0, spec.pre_stop.clone());
        let is_bound_by_lease = node.is_bound_by_lease(task.allocation);
        self.spawn(jobs, task, move |context| async move {
            // The lease may lapse at any time during the stop, and a task that outlives it gets the machine reset.
            let kill_after_lapse = async {
                let shorter =
                    context.grace_after_lapse.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| *it);
                tokio::time::sleep(shorter.unwrap_or(grace)).await;
                context.parts.runtime.stop(&id, Duration::ZERO).await
            };
            tokio::select! {
                biased;
                stopped = stop_gently(&context, &id, &pre_stop, grace) => stopped.map(found),
                killed = kill_after_lapse, if is_bound_by_lease => killed.map(found),
            }
        });
    }

    pub fn pull(&mut self, jobs: &mut JoinSet<()>, node: &NodeState, task: TaskRef) {
        let Some(blueprint) = Blueprint::of(&self.context.config, node, task) else { return };
        let launch = blueprint.for_pull();
        let image = blueprint.task.image.clone().unwrap_or_default();
        let secrets = launch.as_ref().map(|launch| LaunchSecrets::of(blueprint.task, launch)).unwrap_or_default();
        let job = self.spawn(jobs, task, |context| async move {
            let last_told = Mutex::new(None::<Instant>);
            let tell = |progress: PullProgress| {
                let mut last_told = last_told.lock();
                if last_told.is_none_or(|at| at.elapsed() >= PROGRESS_INTERVAL) {
                    *last_told = Some(Instant::now());
                    // Progress that finds the queue full is not worth waiting for.
                    let _ = context.inbox.0.try_send(Input::PullProgress(task.allocation, describe(&image, progress)));
                }
            };
            context.parts.runtime.prepare(&launch?, &tell).await.map_err(|error| secrets.redact(error))?;
            if last_told.into_inner().is_some() {
                context.inbox.tell(Input::PullProgress(task.allocation, format!("pulled {image}"))).await;
            }
            Ok(TaskNews::Pulled)
        });
        self.track(task, job);
    }

    pub fn start(
        &self,
        jobs: &mut JoinSet<()>,
        node: &NodeState,
        task: TaskRef,
        attachments: &BTreeMap<Name, AttachmentId>,
    ) {
        let Some(blueprint) = Blueprint::of(&self.context.config, node, task) else { return };
        let launch = blueprint.for_start(attachments);
        let namespace = blueprint.order.key.namespace.clone();
        let is_plugin = blueprint.task.csi_plugin.is_some();
        let secrets = launch.as_ref().map(|launch| LaunchSecrets::of(blueprint.task, launch)).unwrap_or_default();
        let mount = |(volume, attachment): (&Name, &AttachmentId)| {
            let published_for = blueprint.order.spec.borrowed().map_or(task.allocation, |borrowed| borrowed.from);
            Some((volume.clone(), node.visible_mount(*attachment, published_for)?))
        };
        let mounts: Vec<_> = attachments.iter().filter_map(mount).collect();
        let (key, work) = (blueprint.order.key.clone(), blueprint.order.spec.work.clone());
        self.spawn(jobs, task, |context| async move {
            let mut launch = launch?;
            let host = &context.parts.host;
            for (volume, target) in mounts {
                // A start on a hung mount would hang too, where nothing could end it.
                let found = context.examiner.examine(host, &context.config.layout, &target).await;
                let is_usable = !matches!(found, MountCheck::Dead(_) | MountCheck::Hung);
                let path = context.config.layout.target(&target.plugin, target.attachment, target.allocation);
                if found == MountCheck::Gone || found == MountCheck::Unknown && !host.is_mounted(&path).await {
                    return Ok(TaskNews::Unmounted(target.attachment, volume));
                }
                context.inbox.tell(Input::MountsChecked(vec![(target, found)])).await;
                if !is_usable {
                    return Err(workload::Error::Failed(format!("the mount of volume/{volume} does not work")));
                }
            }
            if let Some(plugin) = &launch.plugin {
                let failed = |error| workload::Error::Failed(format!("cannot prepare the plugin's folders: {error}"));
                for folder in plugin.staging_tree.iter().chain([&plugin.socket_dir]) {
                    host.make_folder(folder).await.map_err(failed)?;
                }
                if is_plugin {
                    // Not every driver clears away the socket of its last run.
                    host.remove(&context.config.layout.socket(task.allocation)).await.map_err(failed)?;
                }
            }
            if let Some(work) = work {
                let own = host
                    .own_program()
                    .map_err(|error| workload::Error::Failed(format!("cannot find this program: {error}")))?;
                worker::equip(&mut launch, &work, context.parts.dialer.pass(key, task.allocation), &own)?;
            }
            if launch.image.is_some() {
                launch.container.dns = host.container_dns(&namespace, launch.container.host_network).await;
            }
            let since = context.parts.runtime.start(&launch).await.map_err(|error| {
                context.disk_in_doubt.notify_one();
                secrets.redact(error)
            })?;
            Ok(found(State::Running { since }))
        });
    }

    pub fn interrupt_start(&self, node: &NodeState, task: TaskRef) {
        if let Some((id, _)) = find(node, task) {
            self.context.parts.runtime.interrupt_start(&id);
        }
    }

    pub fn watch(&mut self, jobs: &mut JoinSet<()>, node: &NodeState, task: TaskRef) {
        let (Some((id, spec)), Some(order)) = (find(node, task), node.order(task.allocation)) else { return };
        let monitor = spec.csi_plugin.as_ref().map(|plugin| {
            let (instance, monitor) = monitor::new(self.context.clone(), task, plugin.r#type, order);
            self.instances.insert(task.allocation, instance);
            Box::pin(monitor.run())
        });
        let has_checks = !spec.init && (spec.readiness.is_some() || spec.liveness.is_some());
        let checks = has_checks.then(|| Box::pin(checks::run(self.context.clone(), task, spec.clone())));
        let job = self.spawn(jobs, task, |context| async move {
            use futures::future::OptionFuture;
            let observe = async {
                futures::join!(OptionFuture::from(monitor), OptionFuture::from(checks));
                std::future::pending().await
            };
            tokio::select! {
                biased;
                state = context.parts.runtime.wait(&id) => Ok(TaskNews::Ended(state.ok().map(seen))),
                never = observe => never,
            }
        });
        self.track(task, job);
    }

    pub fn remove(&mut self, jobs: &mut JoinSet<()>, node: &NodeState, task: TaskRef) {
        let Some((id, is_plugin)) = find(node, task).map(|(id, spec)| (id, spec.csi_plugin.is_some())) else { return };
        self.cancel(task);
        if is_plugin {
            self.instances.remove(&task.allocation);
        }
        let heading = node
            .order(task.allocation)
            .and_then(|order| last_logs::heading(order, task.index, self.context.parts.clock.now()));
        self.spawn(jobs, task, |context| async move {
            if let Some(heading) = heading {
                last_logs::keep(&context.last_logs, &*context.parts.runtime, &id, heading).await;
            }
            context.parts.runtime.remove(&id).await?;
            let layout = &context.config.layout;
            if is_plugin {
                for path in [layout.socket(task.allocation), layout.socket_folder(task.allocation)] {
                    // If the plugin has put other files in the folder, the removal fails and they stay.
                    let _ = context.parts.host.remove(&path).await;
                }
            }
            Ok(TaskNews::Removed)
        });
    }

    /// Stops and removes the tasks in `found` that belong to no allocation, as happens when the journal was lost.
    pub fn remove_strays(&self, jobs: &mut JoinSet<()>, mut found: Vec<TaskId>, node: &NodeState) {
        let owner = |id: &TaskId| id.as_str().split_once('.').and_then(|(uid, _)| uid.parse().ok());
        found.retain(|id| owner(id).is_none_or(|uid| !node.knows_of(AllocationId::new(uid))));
        for id in found {
            let runtime = self.context.parts.runtime.clone();
            jobs.spawn(async move {
                while let Err(error) = stop_and_remove(&*runtime, &id).await {
                    warn!("task {id} belongs to no allocation, and cannot be removed: {error}; trying again");
                    sleep(STRAY_RETRY).await;
                }
            });
        }
    }
}

/// Runs `pre_stop` if the task is running, and gives it what is then left of `grace`.
async fn stop_gently(
    context: &Context,
    id: &TaskId,
    pre_stop: &[String],
    grace: Duration,
) -> workload::Result<workload::State> {
    /// So that a `preStop` that hangs does not cost the task its chance to end in order.
    const LEAST_GRACE: Duration = Duration::from_secs(2);
    let (runtime, began) = (&context.parts.runtime, Instant::now());
    if pre_stop.is_empty() || !matches!(runtime.inspect(id).await, Ok(workload::State::Running { .. })) {
        return runtime.stop(id, grace).await;
    }
    let ran = tokio::time::timeout(grace, run_command(context, id, pre_stop)).await;
    if let Err(why) = ran.unwrap_or(Err("it did not end within stopTimeout".into())) {
        warn!(node = %context.config.name, "the preStop of task {id} has failed: {why}");
    }
    runtime.stop(id, grace.saturating_sub(began.elapsed()).max(LEAST_GRACE.min(grace))).await
}

async fn stop_and_remove(runtime: &dyn Runtime, id: &TaskId) -> workload::Result<()> {
    runtime.stop(id, STRAY_GRACE).await?;
    runtime.remove(id).await
}

fn describe(image: &str, progress: PullProgress) -> String {
    if progress.bytes_total == 0 {
        return format!("pulling {image}");
    }
    let [done, total] = [progress.bytes_done, progress.bytes_total].map(|bytes| Size::from_bytes(bytes).rounded());
    format!("pulling {image}: {done} of {total}, {} of {} layers", progress.layers_done, progress.layers_total)
}

fn found(state: State) -> TaskNews {
    TaskNews::Found(seen(state))
}

fn seen(state: State) -> Seen {
    let time = |time: jiff::Timestamp| Timestamp::from_millis(time.as_millisecond());
    match state {
        State::Absent => Seen::Absent,
        State::Running { since } => Seen::Running { since: time(since) },
        State::Exited(workload::Exit { code, signal, out_of_memory, cut_short, started, finished }) => {
            Seen::Exited(Exit {
                code,
                signal,
                out_of_memory,
                cut_short,
                started: time(started),
                finished: time(finished),
            })
        }
    }
}
