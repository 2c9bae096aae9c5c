//! Which call to the node plugin a volume needs next, what stands in its way, and what its outcome means.

use std::time::Duration;

use super::action::Action;
use super::entry::{Landing, MountPoint, MountState, Setup, context_digest};
use super::index;
use super::index::Subject;
use super::mount_step::{CallFailure, Findings, MountStep, VolumeCall};
use super::node_state::NodeState;
use super::plugin_state::Instance;
use super::volume_state::{StepRetry, VolumeState};
use crate::api::{
    AllocationId, AttachmentId, CallError, Capability, Claim, Code, CsiAccessMode, CsiMethod, EventType, Key, Kind,
    LaterCapability, Name, Proof, Reason, Ref, Shape, Timestamp, Wait, backoff, landing_window,
};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// The pause before repeating a call that is unlikely to succeed until something changes.
const SLOW_RETRY: Duration = Duration::from_secs(300);
/// A mount that has failed this often, which takes three seconds, makes its volume not ready.
const LASTING_FAILURES: u32 = 5;
/// This many failures take about a minute.
const LONG_OUTAGE: u32 = 8;
const FIRST_MEASURE: Duration = Duration::from_secs(1);
const MEASURE_INTERVAL: Duration = Duration::from_secs(30);
/// The pause after the first failed measurement. A second failure is shown.
const SECOND_MEASURE: Duration = Duration::from_secs(5);

impl NodeState {
    /// The calls that would bring the volume nearer to its orders, the most urgent first.
    pub(super) fn wanted_steps(&self, volume: &VolumeState) -> Vec<MountStep> {
        let entry = &volume.entry;
        let is_staying = |allocation: &AllocationId| {
            !self.winding_down
                && !self.is_held_by_lease(*allocation)
                && self.allocations.get(allocation).is_some_and(|state| !state.stopping)
        };
        let owed = || entry.targets.iter().filter(|(_, target)| target.owes_undo()).map(|(allocation, _)| *allocation);
        let leaving = owed().filter(|allocation| volume.is_taken_from(*allocation) || !is_staying(allocation));
        let mut steps: Vec<_> =
            leaving.filter(|allocation| !self.is_in_use_by(*allocation)).map(MountStep::Unpublish).collect();
        if volume.is_leaving() || entry.remount || self.winding_down || self.is_unmounted_by_lease(volume) {
            steps.extend((entry.stage.owes_undo() && owed().next().is_none()).then_some(MountStep::Unstage));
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
            steps.extend(unmounted.first().map(|_| MountStep::Stage));
        } else {
            steps.extend(unmounted.iter().map(|claim| MountStep::Publish(claim.uid)));
        }
        if let Some(through) = mounted.iter().min_by_key(|claim| claim.read_only) {
            let size = order.grow_to.filter(|size| volume.grown_to < Some(*size));
            steps.extend(size.map(|size| MountStep::Grow(through.uid, size)));
            steps.push(MountStep::Measure(through.uid));
        }
        steps
    }

    /// Returns the instance that can take the step now, or else the wait. Its `retry_at` is when it may end by itself.
    pub(super) fn permit(
        &self,
        uid: AttachmentId,
        volume: &VolumeState,
        step: MountStep,
        now: Timestamp,
    ) -> Result<Instance<'_>, Wait> {
        let entry = &volume.entry;
        let spec = &volume.entry.spec;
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
            MountStep::Stage | MountStep::Unstage => entry.stage.landing,
            MountStep::Publish(allocation) | MountStep::Unpublish(allocation) => {
                entry.targets.get(&allocation).and_then(|target| target.landing)
            }
            MountStep::Grow(..) | MountStep::Measure(_) => None,
        };
        if let Some(landing) = landing.filter(|landing| landing.is_undo != step.is_undo() && now < landing.until) {
            return settling(landing.until);
        }
        if matches!(step, MountStep::Stage | MountStep::Publish(_)) && !entry.owes_undo() {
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
        let secret = volume.order.as_ref().and_then(|order| order.node_secret.as_ref()).or(spec.secret.as_ref());
        if let (Some(secret), MountStep::Stage | MountStep::Publish(_) | MountStep::Grow(..)) = (secret, step)
            && volume.order.as_ref().is_none_or(|order| order.secret.is_none())
        {
            let message = format!("volume/{} needs the secret {secret}, which does not exist", spec.volume);
            return Err(Wait::new(Reason::SecretMissing, message).on(Ref::new(Kind::Secret, secret)));
        }
        if matches!(step, MountStep::Grow(..)) && !instance.can(Capability::NodeGrow) {
            let message = format!("plugin/{} cannot grow a file system on the node", spec.plugin);
            return Err(Wait::new(Reason::Refused, message));
        }
        match volume.retries.get(&step) {
            Some(retry) if retry.needs_change || retry.wait.retry_at > Some(now) => Err(retry.wait.clone()),
            _ => Ok(instance),
        }
    }

    /// Why the step has not succeeded yet.
    pub(super) fn why_not(&self, uid: AttachmentId, step: MountStep, now: Timestamp) -> Wait {
        let Some(volume) = self.volumes.get(&uid) else { return Wait::new(Reason::Mounting, "") };
        let under_way = || {
            let verb = if step.is_undo() { "unmounting" } else { "mounting" };
            Wait::new(Reason::Mounting, format!("{verb} volume/{}", volume.entry.spec.volume))
        };
        let last_failure = || volume.retries.get(&step).map(|retry| retry.wait.clone());
        self.permit(uid, volume, step, now).err().or_else(last_failure).unwrap_or_else(under_way)
    }

    pub(super) fn make_next_call(&mut self, uid: AttachmentId, now: Timestamp) {
        let Some(volume) = self.volumes.get(&uid) else { return };
        if self.volumes_in(&index::disk(&volume.entry)).any(|(_, sibling)| sibling.calling.is_some()) {
            return;
        }
        let mut chosen = None;
        let mut due = Vec::new();
        for step in self.wanted_steps(volume) {
            match (self.permit(uid, volume, step, now), step) {
                (Err(wait), _) => due.extend(wait.retry_at),
                (Ok(instance), MountStep::Measure(_)) if !instance.can(Capability::Usage) => {}
                (Ok(_), MountStep::Measure(_)) if volume.measure_at > Some(now) => due.extend(volume.measure_at),
                (Ok(instance), _) => {
                    chosen = Some(self.build_call(uid, volume, step, &instance, now));
                    break;
                }
            }
        }
        let plugin = volume.entry.spec.plugin.clone();
        let job = self.job_behind(volume);
        due.into_iter().for_each(|at| self.timers.set(Subject::Volume(uid), at));
        let Some((call, setup)) = chosen else { return };
        let has_slot = self.has_slot(&plugin);
        let slots = self.slots.entry(plugin).or_default();
        if has_slot {
            slots.taken += 1;
            self.begin(call, setup, now);
        } else {
            slots.queue.push(job, uid);
        }
    }

    /// The job whose turn in the queue the volume's calls take.
    fn job_behind(&self, volume: &VolumeState) -> Key {
        let user = self.allocations_in(&index::Group::Volume(volume.volume_key())).next();
        user.map(|(_, state)| state.order.key.sibling(&state.order.spec.job)).unwrap_or_default()
    }

    fn has_slot(&self, plugin: &Name) -> bool {
        let limit = self.instance(plugin).map_or(u32::MAX, |instance| instance.settings.max_concurrent_calls.max(1));
        self.slots.get(plugin).is_none_or(|slots| slots.taken < limit)
    }

    /// Takes the next queued volume of a plugin that has a free call slot.
    pub(super) fn next_in_queue(&mut self) -> Option<Subject> {
        let (plugin, _) = self.slots.iter().find(|(plugin, slots)| !slots.queue.is_empty() && self.has_slot(plugin))?;
        self.slots.get_mut(&plugin.clone())?.queue.pop().map(Subject::Volume)
    }

    fn build_call(
        &self,
        uid: AttachmentId,
        volume: &VolumeState,
        step: MountStep,
        instance: &Instance,
        now: Timestamp,
    ) -> (VolumeCall, Setup) {
        use CsiAccessMode::{
            MultiNodeReaderOnly, SingleNodeMultiWriter, SingleNodeReaderOnly, SingleNodeSingleWriter, SingleNodeWriter,
        };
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
            context: volume.order.as_ref().map(|order| context_digest(&order.context)).unwrap_or_default(),
        });
        let is_reader = |allocation| {
            let used = self.order(allocation).and_then(|order| order.spec.volume(&spec.volume));
            used.is_some_and(|used| used.read_only) || volume.claim(allocation).is_some_and(|claim| claim.read_only)
        };
        let order = volume.order.as_ref();
        let call = VolumeCall {
            attachment: uid,
            step,
            instance: instance.run.0,
            timeout: step.method().timeout(&instance.settings.timeouts),
            planned_at: now,
            plugin: spec.plugin.clone(),
            disk: spec.external_id.clone(),
            shape: Shape { access_mode: setup.access_mode, ..spec.shape.clone() },
            has_stage: setup.has_stage,
            is_stage_visible: volume.entry.stage.is_visible,
            read_only: matches!(setup.access_mode, SingleNodeReaderOnly | MultiNodeReaderOnly)
                || matches!(step, MountStep::Publish(allocation) if is_reader(allocation)),
            can_see_undo: match step {
                MountStep::Unpublish(allocation) => {
                    volume.entry.targets.get(&allocation).is_none_or(|it| !it.is_hidden)
                }
                _ => !volume.entry.stage.is_hidden,
            },
            applies_group: instance.fingerprint.later_capabilities.contains(&LaterCapability::MountGroup),
            owner: order.and_then(|order| order.owner.clone()),
            mount_flags: volume
                .mount_flags
                .as_ref()
                .or(order.map(|order| &order.mount_flags))
                .cloned()
                .unwrap_or_default(),
            secret: order.and_then(|order| order.secret.clone()).unwrap_or_default(),
            context: volume.context.as_ref().or(order.map(|order| &order.context)).cloned().unwrap_or_default(),
            publish_context: order.map(|order| order.publish_context.clone()).unwrap_or_default(),
        };
        (call, setup)
    }

    /// Records the call before it is made, in a form that stays true if the agent dies before the answer.
    fn begin(&mut self, call: VolumeCall, setup: Setup, now: Timestamp) {
        let uid = call.attachment;
        let step = call.step;
        let is_mount = matches!(step, MountStep::Stage | MountStep::Publish(_));
        if let Some(volume) = self.volumes.get(&uid).filter(|_| is_mount) {
            // An old attachment of this disk is no longer undone, because a late success could take
            // the disk away from the new mount.
            let lapsed = self.volumes_in(&index::disk(&volume.entry)).filter(|(_, old)| old.lapsed);
            for old in lapsed.map(|(old, _)| old).collect::<Vec<_>>() {
                self.write_off(old);
            }
        }
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        volume.entry.setup = Some(setup);
        if is_mount {
            volume.mount_flags = Some(call.mount_flags.clone());
            volume.context = Some(call.context.clone());
        }
        if let MountStep::Publish(allocation) = step {
            volume.publishes = volume.publishes.wrapping_add(1);
            volume.last_publish.retain(|user, _| volume.entry.targets.contains_key(user));
            volume.last_publish.insert(allocation, volume.publishes);
        }
        for claim in volume.order.iter().flat_map(|order| &order.claims).filter(|_| step == MountStep::Stage) {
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

    pub fn observe_call(&mut self, uid: AttachmentId, result: Result<Findings, CallFailure>, now: Timestamp) {
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        let Some((step, earlier)) = volume.calling.take() else { return };
        self.slots.entry(volume.entry.spec.plugin.clone()).and_modify(|slots| {
            slots.taken -= 1;
            if step.is_undo() && result.is_ok() {
                slots.last_undo = Some(now);
            }
        });
        let unpublished =
            if let (MountStep::Unpublish(allocation), Ok(_)) = (step, &result) { Some(allocation) } else { None };
        let mut mounted_nothing = false;
        if let Some(point) = step.point(&mut volume.entry) {
            match (&result, &mut point.landing) {
                (Err(CallFailure::Plugin { error, may_land_until }), Some(landing))
                    if step.method().proof(error) == Proof::MayStillLand =>
                {
                    landing.until = landing.until.max(*may_land_until);
                }
                _ => point.landing = earlier,
            }
            if let Ok(findings) = &result {
                point.state = if step.is_undo() { MountState::Absent } else { MountState::Mounted };
                let was_visible = std::mem::replace(&mut point.is_visible, findings.is_visible);
                point.is_hidden = !findings.is_visible && !step.is_undo();
                mounted_nothing = was_visible && !findings.is_visible && !step.is_undo();
            }
        }
        // A plugin may answer a repeated call from its own records and mount nothing. The volume is then unmounted
        // completely and mounted again.
        volume.entry.remount |= mounted_nothing;
        if result == Err(CallFailure::StageLost) {
            volume.entry.stage.state = MountState::Unsure;
        }
        match (step, result) {
            (MountStep::Measure(_), Ok(findings)) => {
                volume.usage = findings.usage.or(volume.usage);
                volume.abnormal = findings.abnormal;
                volume.measure_error = None;
                volume.measure_at = Some(now + MEASURE_INTERVAL);
            }
            (MountStep::Measure(_), Err(failure)) => {
                let (count, _) = volume.measure_error.get_or_insert((0, failure.to_string()));
                *count = count.saturating_add(1);
                volume.measure_at = Some(now + if *count == 1 { SECOND_MEASURE } else { MEASURE_INTERVAL });
            }
            (_, Ok(_)) => {
                volume.retries.remove(&step);
                match step {
                    MountStep::Grow(_, size) => {
                        volume.grown_to = Some(size);
                        volume.measure_at = None;
                    }
                    MountStep::Publish(_) => volume.measure_at = Some(now + FIRST_MEASURE),
                    MountStep::Unpublish(allocation) => drop(volume.retries.remove(&MountStep::Publish(allocation))),
                    _ => {}
                }
            }
            (_, Err(failure)) => {
                let retry = retry(volume, step, failure, now);
                let note = (EventType::Warning, "MountFailed", retry.wait.message.clone());
                volume.retries.insert(step, retry);
                let allocations: Vec<_> = match step {
                    MountStep::Publish(allocation) | MountStep::Unpublish(allocation) => vec![allocation],
                    MountStep::Stage => volume.entry.targets.keys().copied().collect(),
                    _ => Vec::new(),
                };
                allocations.into_iter().for_each(|allocation| self.note(allocation, Some(note.clone())));
            }
        }
        let needs_fresh_stage = |(leaver, volume)| self.needs_fresh_stage(volume, leaver);
        if unpublished.zip(self.volumes.get(&uid)).is_some_and(needs_fresh_stage) {
            self.volumes.entry(uid).and_modify(|volume| volume.entry.remount = true);
        }
        self.touch(Subject::Volume(uid));
    }
}

fn retry(volume: &VolumeState, step: MountStep, failure: CallFailure, now: Timestamp) -> StepRetry {
    let failures = volume.retries.get(&step).map_or(0, |retry| retry.failures).saturating_add(1);
    // The plugin cannot grow a volume that is in use, or cannot grow one at all.
    let needs_change = matches!(step, MountStep::Grow(..))
        && matches!(
            failure,
            CallFailure::Plugin { error: CallError::Answered(Code::FailedPrecondition | Code::Unimplemented, _), .. }
        );
    let is_refusal = needs_change || matches!(&failure, CallFailure::Plugin { error, .. } if error.is_refusal());
    let strikes = match &failure {
        CallFailure::Plugin { error: CallError::NoAnswer(_), .. } => 3,
        // The request is at fault, or the storage as a whole, so another node would do no better. If the storage stays
        // away for minutes, it may be only this node that cannot reach it.
        CallFailure::Plugin { error: CallError::Answered(Code::Unavailable, _), .. } => {
            u32::from(failures > LONG_OUTAGE)
        }
        CallFailure::Plugin { error: CallError::Answered(code, _), .. } if !is_refusal && !code.is_about_access() => 1,
        _ => 0,
    };
    let strikes = volume.retries.get(&step).map_or(0, |retry| retry.strikes).saturating_add(strikes);
    let pause = if is_refusal || volume.lapsed { SLOW_RETRY } else { backoff(failures, FIRST_RETRY, LONGEST_RETRY) };
    let reason = match step {
        MountStep::Grow(..) if is_refusal => Reason::Refused,
        MountStep::Grow(..) => Reason::CallFailed,
        _ => Reason::MountFailed,
    };
    let message = format!("{} of volume/{} failed: {failure}", step.method(), volume.entry.spec.volume);
    let wait = Wait::new(reason, message);
    StepRetry {
        failures,
        strikes,
        is_lasting: is_refusal || failures >= LASTING_FAILURES,
        wait: if needs_change { wait } else { wait.until(now + pause) },
        needs_change,
    }
}
