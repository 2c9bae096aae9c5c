//! Makes the calls to plugins: the node's own, with the folders around them, and those that the leader sends.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tracing::{debug, warn};

use super::context::Context;
use super::decide::{CallFailure, Findings, MountStep, NodeState, VolumeCall};
use super::inputs::Input;
use crate::api::{
    AllocationId, CallError, Code, ControllerCall, DiskId, Name, Reply, Request, Span, Up, VolumeMode, landing_window,
};
use crate::csi::{NodeCall, NodeRequest, Plugin, Stats};

/// This is far above what a leader sends, which each plugin's `maxConcurrentCalls` limits.
const MAX_CONTROLLER_CALLS: usize = 4096;

/// A node call that is sent later than this after it was planned could outlast the landing window in the journal.
const LATEST_SEND: Duration = Duration::from_secs(5);

/// The grace of a landing window covers a wait in the agent that is as short as this.
const UNCOUNTED_WAIT: Duration = Duration::from_millis(250);

/// A plugin, and the id or the name of a disk or snapshot.
type Object = (Name, Name);

pub(super) struct Calls {
    context: Context,
    last_ticket: u64,
    /// The calls in flight, by ticket.
    in_flight: BTreeMap<u64, InFlight>,
    busy: BTreeSet<Object>,
    answers: VecDeque<Up>,
}

struct InFlight {
    /// The leader's id for the call. It is cleared when the link closes, because it means nothing on another link.
    id: Option<u64>,
    instance: AllocationId,
    object: Option<Object>,
}

impl Calls {
    pub fn new(context: Context) -> Self {
        Self { context, last_ticket: 0, in_flight: BTreeMap::new(), busy: BTreeSet::new(), answers: VecDeque::new() }
    }

    /// `instance` is the plugin's name and connection, if the instance is healthy.
    pub fn call_controller(
        &mut self,
        jobs: &mut JoinSet<()>,
        node: &mut NodeState,
        id: u64,
        call: ControllerCall,
        instance: Option<(Name, Arc<dyn Plugin>)>,
    ) {
        let mut refuse =
            |why: &str| self.answers.push_back(Up::Answer { id, result: Err(CallError::NotSent(why.into())).into() });
        let Some((name, plugin)) = instance else { return refuse("the plugin instance is not healthy") };
        let object = object_of(&call.request).map(|object| (name, object));
        if self.in_flight.len() >= MAX_CONTROLLER_CALLS {
            return refuse("the node has too many calls under way");
        }
        if object.as_ref().is_some_and(|object| !self.busy.insert(object.clone())) {
            return refuse("an earlier call for the same disk or snapshot is still under way");
        }
        self.last_ticket += 1;
        self.in_flight.insert(self.last_ticket, InFlight { id: Some(id), instance: call.instance, object });
        node.begin_controller_call(call.instance);
        let context = self.context.clone();
        let ticket = self.last_ticket;
        jobs.spawn(
            async move { context.inbox.tell(Input::ControllerCall(ticket, plugin.controller(&call).await)).await },
        );
    }

    /// Answers that the call was not sent. `why` completes "the agent of node/NAME ...".
    pub fn refuse(&mut self, id: u64, why: &str) {
        let why = format!("the agent of node/{} {why}", self.context.config.name);
        self.answers.push_back(Up::Answer { id, result: Box::new(Err(CallError::NotSent(why))) });
    }

    pub fn answer(&mut self, node: &mut NodeState, ticket: u64, result: Result<Reply, CallError>) {
        let Some(InFlight { id, instance, object }) = self.in_flight.remove(&ticket) else { return };
        node.end_controller_call(instance);
        if let Some(object) = object {
            self.busy.remove(&object);
        }
        self.answers.extend(id.map(|id| Up::Answer { id, result: result.into() }));
    }

    pub fn take_answer(&mut self) -> Option<Up> {
        self.answers.pop_front()
    }

    pub fn drop_answers(&mut self) {
        self.answers.clear();
        self.in_flight.values_mut().for_each(|call| call.id = None);
    }

    pub fn call_node(&self, jobs: &mut JoinSet<()>, plugin: Option<Arc<dyn Plugin>>, call: VolumeCall) {
        let context = self.context.clone();
        jobs.spawn(async move {
            let attachment = call.attachment;
            let disk = call.disk.clone();
            let method = call.step.method();
            let result = take_step(&context, plugin, call).await;
            debug!(node = %context.config.name, %disk, ?result, "{method}");
            context.inbox.tell(Input::VolumeCall(attachment, result)).await;
        });
    }
}

/// The timeout of a call from the leader that has waited in this agent. The leader's landing window began when the call
/// was sent, so the wait comes out of the timeout. A call with less than half of it left is not worth making.
pub(super) fn time_left(timeout: Span, waited: Duration) -> Option<Span> {
    match waited {
        _ if waited < UNCOUNTED_WAIT => Some(timeout),
        _ if waited > timeout.0 / 2 => None,
        _ => Some(Span(timeout.0 - Duration::from_millis(waited.as_millis() as u64))),
    }
}

fn object_of(request: &Request) -> Option<Name> {
    match request {
        Request::CreateVolume(creation) => Some(creation.name.as_str().into()),
        Request::DeleteSnapshot { snapshot } => Some(snapshot.as_name().clone()),
        request => request.disk().map(DiskId::as_name).cloned(),
    }
}

async fn take_step(
    context: &Context,
    plugin: Option<Arc<dyn Plugin>>,
    call: VolumeCall,
) -> Result<Findings, CallFailure> {
    let VolumeCall { attachment, step, disk, shape, mount_flags, secret, publish_context, timeout, planned_at, .. } =
        call;
    let host = &context.parts.host;
    let layout = &context.config.layout;
    let folder = layout.attachment(&call.plugin, attachment);
    let staging = layout.staging(&call.plugin, attachment);
    let target = |allocation| layout.target(&call.plugin, attachment, allocation);
    let failed = |what: &str, error: io::Error| CallFailure::Host(format!("{what}: {error}"));
    let plugin = plugin.ok_or_else(|| CallFailure::Host("the connection to the plugin has dropped".into()))?;

    let (request, folder_to_make, path_to_remove) = match step {
        MountStep::Stage => (NodeRequest::Stage, Some(&staging), None),
        MountStep::Publish(allocation) => {
            // The folder holds the staging mount, so it exists if the check below finds that.
            let missing = Some(&folder).filter(|_| !call.is_stage_visible);
            (NodeRequest::Publish { target: target(allocation), read_only: call.read_only }, missing, None)
        }
        MountStep::Unpublish(allocation) => {
            (NodeRequest::Unpublish { target: target(allocation) }, None, Some(target(allocation)))
        }
        MountStep::Unstage => (NodeRequest::Unstage, None, Some(staging.clone())),
        MountStep::Grow(allocation, capacity) => (NodeRequest::Grow { path: target(allocation), capacity }, None, None),
        MountStep::Measure(allocation) => (NodeRequest::Stats { path: target(allocation) }, None, None),
    };
    if matches!(step, MountStep::Publish(_)) && call.is_stage_visible && !host.is_mounted(&staging).await {
        return Err(CallFailure::StageLost);
    }
    if let Some(folder) = folder_to_make {
        host.make_folder(folder).await.map_err(|error| failed("cannot make the folder to mount on", error))?;
    }
    let owner = call.owner.filter(|_| !call.read_only && shape.mode == VolumeMode::Filesystem);
    let owner = owner.as_deref().map(parse_owner).transpose();
    let owner = owner.map_err(|error| failed("cannot read the volume's owner", io::Error::other(error)))?;
    let mount_group = owner.and_then(|(_, group)| group).filter(|_| call.applies_group);
    let can_see_undo = call.can_see_undo;
    let staging = call.has_stage.then_some(staging);
    let call = NodeCall {
        request,
        disk,
        staging,
        shape,
        mount_flags,
        mount_group,
        secret,
        context: call.context,
        publish_context,
        timeout,
    };
    let now = context.clock.now();
    if now.since(planned_at) > LATEST_SEND {
        return Err(CallFailure::Host("the node's disk held up the call for too long, so it is made afresh".into()));
    }
    let may_land_until = now + landing_window(timeout);
    let stats = match (plugin.node(&call).await, &path_to_remove) {
        (Ok(stats), _) => stats,
        // Some drivers answer so for a path that has nothing mounted. That counts only where the agent sees it too.
        (Err(CallError::Answered(Code::NotFound, _)), Some(path)) if can_see_undo && !host.is_mounted(path).await => {
            Stats::default()
        }
        (Err(error), _) => return Err(CallFailure::Plugin { error, may_land_until }),
    };
    if let (NodeRequest::Publish { target, .. }, Some((user, group))) = (&call.request, owner) {
        // The first access to a new mount can hang, and the volume's undo would wait behind it.
        let changed = tokio::time::timeout(timeout.0, host.set_owner(target, user, group)).await;
        // Where the driver applies the group, the storage often has no owners that could be changed.
        if let Err(error) = changed.unwrap_or_else(|late| Err(late.into()))
            && mount_group.is_none()
        {
            return Err(failed("cannot give the volume its owner", error));
        }
    }
    if let Some(path) = path_to_remove {
        match host.remove(&path).await {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                return Err(failed("the plugin reported success, but left the path mounted", error));
            }
            Err(error) => warn!("leaving {}, which cannot be removed: {error}", path.display()),
            // This fails until the attachment's last mount has gone.
            Ok(()) => drop(host.remove(&folder).await),
        }
    }
    let is_visible = match (&call.request, &call.staging) {
        (NodeRequest::Publish { target: path, .. }, _) | (NodeRequest::Stage, Some(path)) => {
            host.is_mounted(path).await
        }
        _ => false,
    };
    Ok(Findings { usage: stats.usage, abnormal: stats.abnormal, is_visible })
}

fn parse_owner(owner: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    let (user, group) = owner.split_once(':').map_or((owner, None), |(user, group)| (user, Some(group)));
    Ok((user.parse()?, group.map(str::parse).transpose()?))
}
