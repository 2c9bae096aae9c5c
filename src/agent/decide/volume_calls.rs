//! Which call to the node plugin a volume needs next, what stands in its way, and what its outcome means.

use std::time::Duration;

use super::plugin::Instance;
use super::*;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// For a call that is pointless until something changes.
const SLOW_RETRY: Duration = Duration::from_secs(300);
const FIRST_MEASURE: Duration = Duration::from_secs(1);
const MEASURE_INTERVAL: Duration = Duration::from_secs(30);
/// An unmount may be waiting behind the measuring, which is not worth that.
const LONGEST_MEASURE: Span = Span::seconds(10);

/// The uids are allocations'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Stage,
    Publish(Uid),
    Unpublish(Uid),
    Unstage,
    /// Through that allocation's mount.
    Grow(Uid, Size),
    Measure(Uid),
}

impl Step {
    pub fn method(self) -> &'static str {
        match self {
            Self::Stage => "NodeStageVolume",
            Self::Publish(_) => "NodePublishVolume",
            Self::Unpublish(_) => "NodeUnpublishVolume",
            Self::Unstage => "NodeUnstageVolume",
            Self::Grow(..) => "NodeExpandVolume",
            Self::Measure(_) => "NodeGetVolumeStats",
        }
    }

    pub(super) fn is_undo(self) -> bool {
        matches!(self, Self::Unpublish(_) | Self::Unstage)
    }

    fn point(self, entry: &mut VolumeEntry) -> Option<&mut MountPoint> {
        match self {
            Self::Stage | Self::Unstage => Some(&mut entry.stage),
            Self::Publish(user) | Self::Unpublish(user) => Some(entry.targets.entry(user).or_default()),
            Self::Grow(..) | Self::Measure(_) => None,
        }
    }
}

/// A step with all that is needed to take it.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeCall {
    pub attachment: Uid,
    pub step: Step,
    /// The plugin's allocation.
    pub instance: Uid,
    pub timeout: Span,
    /// The window that the journal holds for the call is counted from this.
    pub planned_at: Timestamp,
    pub plugin: Name,
    pub disk: Name,
    pub shape: Shape,
    pub has_stage: bool,
    /// The stage could be seen, and so must still be there for a publish.
    pub is_stage_visible: bool,
    pub read_only: bool,
    pub owner: Option<Name>,
    pub mount_flags: MountFlags,
    pub secret: SecretData,
    pub context: Strings,
    pub publish_context: Strings,
}

/// What a successful step has found.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Findings {
    pub usage: Option<Usage>,
    /// A stage or publish has left a mount, link or device at its path.
    pub is_visible: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallFailure {
    Plugin {
        error: CallError,
        may_land_until: Timestamp,
    },
    /// The agent's own part of the step has failed: a folder, an owner, the journal.
    Host(String),
    /// A publish was not tried, since it would hand out the empty folder that the stage's mount has left.
    StageLost,
}

pub(super) struct Retry {
    failures: u32,
    pub wait: Wait,
    /// CSI forbids a repeat, so there is none until the order or the plugin changes, or the volume is mounted afresh.
    pub needs_change: bool,
}

/// Whether the plugin may still be at work on a call that ended so. Any other answer says that the call is over,
/// though not that it did nothing.
fn may_still_land(error: &CallError) -> bool {
    use Code::{Aborted, Cancelled, DeadlineExceeded, ResourceExhausted, Unavailable};
    match error {
        CallError::NotSent(_) => false,
        CallError::NoAnswer(_) => true,
        CallError::Answered(code, _) => {
            matches!(code, Cancelled | DeadlineExceeded | Unavailable | Aborted | ResourceExhausted)
        }
    }
}

impl Node {
    /// The calls that would bring the volume nearer to its orders, the most urgent first.
    pub(super) fn wanted_steps(&self, volume: &VolumeState) -> Vec<Step> {
        let entry = &volume.entry;
        let is_staying =
            |user: &Uid| !self.winding_down && self.allocations.get(user).is_some_and(|state| !state.stopping);
        let owed = || entry.targets.iter().filter(|(_, target)| target.owes_undo()).map(|(user, _)| *user);
        let leavers = owed().filter(|user| volume.is_taken_from(*user) || !is_staying(user));
        let mut steps: Vec<_> = leavers.filter(|user| !self.is_in_use_by(*user)).map(Step::Unpublish).collect();
        if volume.is_leaving() || entry.remount || self.winding_down {
            steps.extend((entry.stage.owes_undo() && owed().next().is_none()).then_some(Step::Unstage));
            return steps;
        }
        let Some(order) = volume.order.as_ref().filter(|_| volume.is_attached()) else { return steps };

        let is_mounted = |claim: &&Claim| entry.targets.get(&claim.uid).is_some_and(MountPoint::is_mounted);
        let mounts_it =
            |claim: &&Claim| self.order(claim.uid).is_some_and(|own| own.spec.volume(&entry.spec.volume).is_some());
        let claims = order.claims.iter().filter(|claim| is_staying(&claim.uid)).filter(mounts_it);
        let (mounted, unmounted): (Vec<_>, Vec<_>) = claims.partition(is_mounted);
        let has_stage = match &entry.setup {
            Some(setup) => setup.has_stage,
            None => self.instance(&entry.spec.plugin).is_none_or(|instance| instance.can(Capability::Stage)),
        };
        if has_stage && !entry.stage.is_mounted() {
            steps.extend(unmounted.first().map(|_| Step::Stage));
        } else {
            steps.extend(unmounted.iter().map(|claim| Step::Publish(claim.uid)));
        }
        if let Some(through) = mounted.iter().min_by_key(|claim| claim.read_only) {
            let size = order.grow_to.filter(|size| volume.grown_to < Some(*size));
            steps.extend(size.map(|size| Step::Grow(through.uid, size)));
            steps.push(Step::Measure(through.uid));
        }
        steps
    }

    /// The instance that can take the step now. A wait's `retry_at` is when that may change by itself.
    pub(super) fn permit(
        &self,
        uid: Uid,
        volume: &VolumeState,
        step: Step,
        now: Timestamp,
    ) -> Result<Instance<'_>, Wait> {
        let (entry, spec) = (&volume.entry, &volume.entry.spec);
        let unavailable = |what: &str| {
            let message = format!("volume/{} waits for plugin/{}, which {what} on this node", spec.volume, spec.plugin);
            Wait::new(Reason::NodePluginUnavailable, message)
                .on(Ref::new(Kind::Plugin, &Key::global(spec.plugin.clone())))
        };
        let instance = self.instance(&spec.plugin).ok_or_else(|| unavailable("has no healthy instance"))?;
        if let Some(order) = &volume.order {
            instance.check_identity(order, step.is_undo())?;
        }
        if instance.retiring && !step.is_undo() {
            return Err(unavailable("is retiring"));
        }
        let settling = |until| {
            let message = format!(
                "a call for volume/{} got no answer and may still land, so {} waits",
                spec.volume,
                step.method()
            );
            Err(Wait::new(Reason::Settling, message).until(until))
        };
        let landing = match step {
            Step::Stage | Step::Unstage => entry.stage.landing,
            Step::Publish(user) | Step::Unpublish(user) => entry.targets.get(&user).and_then(|target| target.landing),
            Step::Grow(..) | Step::Measure(_) => None,
        };
        if let Some(landing) = landing.filter(|landing| landing.is_undo != step.is_undo() && now < landing.until) {
            return settling(landing.until);
        }
        if matches!(step, Step::Stage | Step::Publish(_)) && !entry.owes_undo() {
            for (_, old) in self.volumes_in(&index::disk(entry)).filter(|(other, _)| *other != uid) {
                if old.holds_on() {
                    let why = old.retries.values().next().map(|retry| format!(": {}", retry.wait.message));
                    let message = format!("an earlier attachment of volume/{} is being unmounted", spec.volume);
                    return Err(Wait::new(Reason::WaitingForUnmount, message + &why.unwrap_or_default()));
                }
                let landings = old.entry.points().filter_map(|point| point.landing);
                if let Some(until) = landings.map(|landing| landing.until).max().filter(|until| now < *until) {
                    return settling(until);
                }
            }
        }
        if let (Some(secret), Step::Stage | Step::Publish(_) | Step::Grow(..)) = (&spec.secret, step)
            && volume.order.as_ref().is_none_or(|order| order.secret.is_none())
        {
            let message = format!("volume/{} needs the secret {secret}, which does not exist", spec.volume);
            return Err(Wait::new(Reason::SecretMissing, message).on(Ref::new(Kind::Secret, secret)));
        }
        if matches!(step, Step::Grow(..)) && !instance.can(Capability::NodeGrow) {
            let message = format!("plugin/{} cannot grow a file system on the node", spec.plugin);
            return Err(Wait::new(Reason::Refused, message));
        }
        match volume.retries.get(&step) {
            Some(retry) if retry.needs_change || retry.wait.retry_at > Some(now) => Err(retry.wait.clone()),
            _ => Ok(instance),
        }
    }

    /// Why the step has not succeeded yet.
    pub(super) fn why_not(&self, uid: Uid, step: Step, now: Timestamp) -> Wait {
        let Some(volume) = self.volumes.get(&uid) else { return Wait::new(Reason::Mounting, "") };
        let under_way = || {
            let verb = if step.is_undo() { "unmounting" } else { "mounting" };
            Wait::new(Reason::Mounting, format!("{verb} volume/{}", volume.entry.spec.volume))
        };
        let last_failure = || volume.retries.get(&step).map(|retry| retry.wait.clone());
        self.permit(uid, volume, step, now).err().or_else(last_failure).unwrap_or_else(under_way)
    }

    pub(super) fn make_next_call(&mut self, uid: Uid, now: Timestamp) {
        let Some(volume) = self.volumes.get(&uid) else { return };
        if self.volumes_in(&index::disk(&volume.entry)).any(|(_, sibling)| sibling.calling.is_some()) {
            return;
        }
        let (mut chosen, mut due) = (None, Vec::new());
        for step in self.wanted_steps(volume) {
            match (self.permit(uid, volume, step, now), step) {
                (Err(wait), _) => due.extend(wait.retry_at),
                (Ok(instance), Step::Measure(_)) if !instance.can(Capability::Usage) => {}
                (Ok(_), Step::Measure(_)) if volume.measure_at > Some(now) => due.extend(volume.measure_at),
                (Ok(instance), _) => {
                    chosen = Some(self.compose(uid, volume, step, &instance, now));
                    break;
                }
            }
        }
        let plugin = volume.entry.spec.plugin.clone();
        due.into_iter().for_each(|at| self.timers.set(Subject::Volume(uid), at));
        let Some((call, setup)) = chosen else { return };
        let has_slot = self.has_slot(&plugin);
        let slots = self.slots.entry(plugin).or_default();
        if has_slot {
            slots.taken += 1;
            self.begin(call, setup, now);
        } else {
            slots.queue.insert(uid);
        }
    }

    fn has_slot(&self, plugin: &Name) -> bool {
        let limit = self.instance(plugin).map_or(u32::MAX, |instance| instance.settings.max_concurrent_calls.max(1));
        self.slots.get(plugin).is_none_or(|slots| slots.taken < limit)
    }

    /// A volume that waits for a call slot, where one is free.
    pub(super) fn next_in_queue(&mut self) -> Option<Subject> {
        let (plugin, _) = self.slots.iter().find(|(plugin, slots)| !slots.queue.is_empty() && self.has_slot(plugin))?;
        self.slots.get_mut(&plugin.clone())?.queue.pop_first().map(Subject::Volume)
    }

    fn compose(
        &self,
        uid: Uid,
        volume: &VolumeState,
        step: Step,
        instance: &Instance,
        now: Timestamp,
    ) -> (VolumeCall, Setup) {
        use CsiAccessMode::*;
        let spec = &volume.entry.spec;
        let setup = volume.entry.setup.clone().unwrap_or_else(|| Setup {
            has_stage: instance.can(Capability::Stage),
            access_mode: match spec.shape.access_mode {
                SingleNodeSingleWriter | SingleNodeMultiWriter if !instance.can(Capability::NodeMultiWriter) => {
                    SingleNodeWriter
                }
                mode => mode,
            },
            run: instance.run,
        });
        let is_reader = |user| {
            let used = self.order(user).and_then(|order| order.spec.volume(&spec.volume));
            used.is_some_and(|used| used.read_only) || volume.claim(user).is_some_and(|claim| claim.read_only)
        };
        let timeout = instance.settings.timeouts.default;
        let order = volume.order.as_ref();
        let call = VolumeCall {
            attachment: uid,
            step,
            instance: instance.run.0,
            timeout: if matches!(step, Step::Measure(_)) { timeout.min(LONGEST_MEASURE) } else { timeout },
            planned_at: now,
            plugin: spec.plugin.clone(),
            disk: spec.external_id.clone(),
            shape: Shape { access_mode: setup.access_mode, ..spec.shape.clone() },
            has_stage: setup.has_stage,
            is_stage_visible: volume.entry.stage.is_visible,
            read_only: matches!(setup.access_mode, SingleNodeReaderOnly | MultiNodeReaderOnly)
                || matches!(step, Step::Publish(user) if is_reader(user)),
            owner: order.and_then(|order| order.owner.clone()),
            mount_flags: volume
                .mount_flags
                .as_ref()
                .or(order.map(|order| &order.mount_flags))
                .cloned()
                .unwrap_or_default(),
            secret: order.and_then(|order| order.secret.clone()).unwrap_or_default(),
            context: order.map(|order| order.context.clone()).unwrap_or_default(),
            publish_context: order.map(|order| order.publish_context.clone()).unwrap_or_default(),
        };
        (call, setup)
    }

    /// Notes the intent, in the form that stays true if the agent dies before the answer.
    fn begin(&mut self, call: VolumeCall, setup: Setup, now: Timestamp) {
        let (uid, step) = (call.attachment, call.step);
        let is_mount = matches!(step, Step::Stage | Step::Publish(_));
        if let Some(volume) = self.volumes.get(&uid).filter(|_| is_mount) {
            // Were its undo to succeed later, it could take the disk from under the new mount.
            let lapsed = self.volumes_in(&index::disk(&volume.entry)).filter(|(_, old)| old.lapsed);
            for old in lapsed.map(|(old, _)| old).collect::<Vec<_>>() {
                self.write_off(old);
            }
        }
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        volume.entry.setup = Some(setup);
        if is_mount {
            volume.mount_flags = Some(call.mount_flags.clone());
        }
        for claim in volume.order.iter().flat_map(|order| &order.claims).filter(|_| step == Step::Stage) {
            volume
                .entry
                .targets
                .entry(claim.uid)
                .or_insert(MountPoint { state: MountState::Planned, ..MountPoint::default() });
        }
        let earlier = step.point(&mut volume.entry).and_then(|point| {
            let until = (now + landing_window(call.timeout)).max(point.landing.map_or(now, |earlier| earlier.until));
            point.state = MountState::Unsure;
            point.landing.replace(Landing { is_undo: step.is_undo(), until })
        });
        volume.calling = Some((step, earlier));
        self.next.actions.push(Action::Call(call.into()));
    }

    pub fn observe_call(&mut self, uid: Uid, result: Result<Findings, CallFailure>, now: Timestamp) {
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        let Some((step, earlier)) = volume.calling.take() else { return };
        self.slots.entry(volume.entry.spec.plugin.clone()).and_modify(|slots| slots.taken -= 1);
        let mut is_hollow = false;
        if let Some(point) = step.point(&mut volume.entry) {
            match (&result, &mut point.landing) {
                (Err(CallFailure::Plugin { error, may_land_until }), Some(landing)) if may_still_land(error) => {
                    landing.until = landing.until.max(*may_land_until);
                }
                _ => point.landing = earlier,
            }
            if let Ok(findings) = &result {
                point.state = if step.is_undo() { MountState::Absent } else { MountState::Mounted };
                let was_visible = std::mem::replace(&mut point.is_visible, findings.is_visible);
                is_hollow = was_visible && !findings.is_visible && !step.is_undo();
            }
        }
        // A plugin that answers a repeat from its own records, and mounts nothing, must be taken through the undo.
        volume.entry.remount |= is_hollow;
        if result == Err(CallFailure::StageLost) {
            volume.entry.stage.state = MountState::Unsure;
        }
        match (step, result) {
            (Step::Measure(_), result) => {
                volume.usage = result.ok().and_then(|findings| findings.usage).or(volume.usage);
                volume.measure_at = Some(now + MEASURE_INTERVAL);
            }
            (_, Ok(_)) => {
                volume.retries.remove(&step);
                match step {
                    Step::Grow(_, size) => (volume.grown_to, volume.measure_at) = (Some(size), None),
                    Step::Publish(_) => volume.measure_at = Some(now + FIRST_MEASURE),
                    Step::Unpublish(user) => drop(volume.retries.remove(&Step::Publish(user))),
                    _ => {}
                }
            }
            (_, Err(failure)) => {
                let retry = retry(volume, step, failure, now);
                let note = (EventType::Warning, "MountFailed", retry.wait.message.clone());
                volume.retries.insert(step, retry);
                let users: Vec<_> = match step {
                    Step::Publish(user) | Step::Unpublish(user) => vec![user],
                    Step::Stage => volume.entry.targets.keys().copied().collect(),
                    _ => Vec::new(),
                };
                users.into_iter().for_each(|user| self.note(user, Some(note.clone())));
            }
        }
        self.touch(Subject::Volume(uid));
    }
}

fn retry(volume: &VolumeState, step: Step, failure: CallFailure, now: Timestamp) -> Retry {
    let failures = volume.retries.get(&step).map_or(0, |retry| retry.failures).saturating_add(1);
    // The plugin cannot grow a volume that is in use, or cannot grow one at all.
    let needs_change = matches!(step, Step::Grow(..))
        && matches!(
            failure,
            CallFailure::Plugin { error: CallError::Answered(Code::FailedPrecondition | Code::Unimplemented, _), .. }
        );
    let (is_refusal, error) = match failure {
        CallFailure::Plugin { error, .. } => (needs_change || error.is_refusal(), error.to_string()),
        CallFailure::Host(error) => (false, error),
        CallFailure::StageLost => (false, "it had lost its staging mount, and is staged again".into()),
    };
    let pause = if is_refusal || volume.lapsed { SLOW_RETRY } else { backoff(failures, FIRST_RETRY, LONGEST_RETRY) };
    let reason = match step {
        Step::Grow(..) if is_refusal => Reason::Refused,
        Step::Grow(..) => Reason::CallFailed,
        _ => Reason::MountFailed,
    };
    let message = format!("{} of volume/{} failed: {error}", step.method(), volume.entry.spec.volume);
    let wait = Wait::new(reason, message);
    Retry { failures, wait: if needs_change { wait } else { wait.until(now + pause) }, needs_change }
}
