//! Controller calls: when one may be made, by whom, and what its outcome leaves behind.

use std::time::Duration;

use super::draft::{Draft, as_count};
use super::route::{Route, is_node_local, route};
use super::{CallState, Topic, call_wait, deadline, needs};
use crate::api::{
    Allocation, Attempts, CallError, ControllerCall, CsiMethod, Deadline, Effect, Key, LastCall, Method, Name, Plugin,
    Proof, Reason, Record, Reply, Request, Revision, Secret, Sensitive, Shared, Spec, Timestamp, Uid, Wait, backoff,
    landing_window, short_digest,
};
use crate::view::{disk_key, global};

/// A call that is to be made once its intent is stored.
#[derive(Clone, Debug)]
pub struct Call {
    /// The Volume, Attachment or Snapshot whose `Attempts` it belongs to.
    pub subject: Uid,
    pub plugin: Name,
    /// Where the serving instance runs.
    pub node: Name,
    pub call: ControllerCall,
    pub max_concurrent_calls: u32,
    /// Fixed when the intent is written, so that the stored `mayLandUntil` holds however late the call is sent.
    pub deadline: Timestamp,
    /// The same moment, as the leader's uptime.
    pub deadline_uptime: Duration,
    /// The view's revision when the call was planned.
    pub planned_at: Revision,
    /// The landing window of earlier attempts. It becomes the record's window again once this attempt is known to be
    /// over.
    pub earlier_window: Option<Deadline>,
    /// An earlier attempt may already have taken effect.
    pub is_replay: bool,
}

impl Call {
    pub fn method(&self) -> Method {
        self.call.request.method()
    }

    pub fn disk(&self) -> Option<Key> {
        self.call.request.disk().map(|disk| disk_key(&self.plugin, disk))
    }
}

/// A call that a reconciler wants made.
pub struct WantedCall<'a> {
    /// The Volume, Attachment, Snapshot or Plugin that the call is for.
    pub subject: Uid,
    pub plugin: &'a Name,
    pub request: Request,
    pub secret: Option<Key>,
    pub mount_flags: &'a [Sensitive],
    pub route: Route<'a>,
    /// An earlier attempt may already have taken effect.
    pub is_replay: bool,
}

/// Whether a wanted call became this step's call. Either way there is something to wait for.
pub enum Attempt {
    Made(Wait),
    /// Nothing is wrong, and it waits for its turn.
    Queued(Wait),
    /// Something is missing, or an earlier attempt has failed.
    Postponed(Wait),
}

impl From<Wait> for Attempt {
    fn from(wait: Wait) -> Self {
        Self::Postponed(wait)
    }
}

impl Attempt {
    pub fn wait(self) -> Wait {
        let (Self::Made(wait) | Self::Queued(wait) | Self::Postponed(wait)) = self;
        wait
    }
}

/// Plans the call if it may be made now, and notes the intent in `attempts`.
///
/// Every call that the leader makes comes through here. The caller stores `attempts` in the same step, and the leader
/// sends the call only once that is committed, so no crash can leave an effect that no record knows of.
pub fn attempt(draft: &mut Draft, attempts: &mut Attempts, wanted: WantedCall) -> Attempt {
    attempt_after(draft, attempts, wanted, |_| Ok(()))
}

/// As [`attempt`], for a call that needs `last_step` to have succeeded. That is tried only when nothing else is in the way.
pub fn attempt_after(
    draft: &mut Draft,
    attempts: &mut Attempts,
    wanted: WantedCall,
    last_step: impl FnOnce(&mut Draft) -> Result<(), Wait>,
) -> Attempt {
    let method = wanted.request.method();
    match prepare(draft, attempts, wanted, last_step) {
        Ok(call) => {
            draft.set_call(call);
            Attempt::Made(call_wait::in_progress(attempts, method))
        }
        Err(attempt) => {
            let (Attempt::Made(wait) | Attempt::Queued(wait) | Attempt::Postponed(wait)) = &attempt;
            draft.follow_wait(wait);
            attempt
        }
    }
}

fn prepare(
    draft: &mut Draft,
    attempts: &mut Attempts,
    wanted: WantedCall,
    last_step: impl FnOnce(&mut Draft) -> Result<(), Wait>,
) -> Result<Call, Attempt> {
    let method = wanted.request.method();
    let is_retry = attempts.last.is_of(method);
    if is_busy(draft) {
        return Err(queued(attempts, method));
    }
    if method.is_undo() && !is_retry {
        // If the call that is being undone landed after its undo, its effect would stay and no record would say so.
        let message = format!("an earlier call got no answer and may still land, so {method} waits");
        await_window(draft, *attempts.window, &message)?;
    }
    let plugin = needs::plugin(draft, wanted.plugin)?;
    let secret = wanted.secret.as_ref().map(|key| needs::secret(draft, key)).transpose()?;
    let spread = wanted.route.spread.wrapping_add(instances_asked(draft, attempts, &wanted).into());
    let instance = route(draft, wanted.plugin, &Route { spread, ..wanted.route })?;

    // A change to the controller instances or to the Secret can end any of the waits below.
    draft.watch(Topic::Controllers(wanted.plugin.clone()));
    if let Some(secret) = secret {
        draft.watch(Topic::Record(secret.reference()));
    }
    if wanted.request.modifies() {
        needs::modification(draft, plugin, instance)?;
    }
    let inputs = digest_of_inputs(&wanted, plugin, secret, instance);
    if is_retry
        && attempts.retry.inputs == inputs
        && let Some(retry_at) = back_off(draft, attempts)
    {
        deadline::wake_after(draft, retry_at);
        draft.watch(Topic::Record(plugin.reference()));
        return Err(call_wait::backing_off(attempts, &wanted.request).into());
    }
    await_free_disk(draft, &wanted).map_err(Attempt::Queued)?;
    if draft.facts.call_slots.get(wanted.plugin).is_some_and(|slots| slots.free(plugin.spec.max_concurrent_calls) == 0)
    {
        draft.watch(Topic::CallSlot(wanted.plugin.clone()));
        return Err(queued(attempts, method));
    }

    last_step(draft).map_err(Attempt::Queued)?;
    if let Effect::Makes { .. } = method.effect() {
        // The call may leave an undo owed. The guard ensures that the instance is not allowed to exit without that undo
        // being taken into account.
        draft.rest_on(instance);
    }
    let timeout = method.timeout(&plugin.spec.timeouts);
    let earlier_window = attempts.window.filter(|window| deadline::is_ahead(draft, *window));
    let own_window = (method.effect() != Effect::Reads).then(|| deadline::after(draft, landing_window(timeout)));
    attempts.window = deadline::later(draft, own_window, earlier_window).into();
    note_attempt(attempts, method, inputs);
    let call = ControllerCall {
        instance: instance.id(),
        request: wanted.request,
        secret: secret.map(|secret| secret.spec.data.clone()).unwrap_or_default(),
        mount_flags: wanted.mount_flags.to_vec(),
        timeout,
    };
    Ok(Call {
        subject: wanted.subject,
        plugin: wanted.plugin.clone(),
        node: instance.spec.node.clone(),
        call,
        max_concurrent_calls: plugin.spec.max_concurrent_calls,
        deadline: draft.now + timeout.0,
        deadline_uptime: draft.facts.uptime + timeout.0,
        planned_at: draft.view.revision(),
        earlier_window,
        is_replay: wanted.is_replay,
    })
}

fn queued(attempts: &Attempts, method: Method) -> Attempt {
    let wait = call_wait::in_progress(attempts, method);
    let has_failed = attempts.last.is_of(method) && attempts.retry.last_error.is_some();
    if has_failed { Attempt::Postponed(wait) } else { Attempt::Queued(wait) }
}

/// A digest of everything that could make a failed call succeed: its arguments, its secret, the Plugin's settings, and
/// the instance that serves it.
fn digest_of_inputs(wanted: &WantedCall, plugin: &Plugin, secret: Option<&Secret>, instance: &Allocation) -> Name {
    let secret_generation = secret.map(|secret| secret.metadata.generation);
    let restarts: Vec<_> = instance.status.tasks.iter().map(|task| task.restarts).collect();
    let inputs = (&wanted.request, secret_generation, plugin.metadata.generation, instance.uid(), restarts);
    // Mount flags are hashed with the record's uid, so that the digest cannot be looked up in a table.
    short_digest(&(inputs, wanted.subject, wanted.mount_flags), 12)
}

fn note_attempt(attempts: &mut Attempts, method: Method, inputs: Name) {
    if !attempts.last.is_of(method) {
        attempts.retry = Shared::default();
    }
    // A refusal stands until the driver answers otherwise.
    if attempts.last != LastCall::Refused(method) {
        attempts.last = LastCall::Unconfirmed(method);
    }
    if attempts.retry.inputs != inputs {
        attempts.retry.errors_in_a_row = 0;
    }
    attempts.retry.count = attempts.retry.count.saturating_add(1);
    attempts.retry.at = None;
    attempts.retry.inputs = inputs;
}

/// Succeeds unless another record has a call in flight for the same disk.
fn await_free_disk(draft: &mut Draft, wanted: &WantedCall) -> Result<(), Wait> {
    let disk = wanted.request.disk().map(|disk| disk_key(wanted.plugin, disk));
    let Some(other) = disk.and_then(|disk| draft.facts.busy_disks.get(&disk)) else { return Ok(()) };
    draft.watch(Topic::Disk(other.clone()));
    let message = format!("{} waits for a call on the same disk", wanted.request.method());
    Err(Wait::new(Reason::CallInProgress, message).on(other.clone()))
}

/// The end of the back-off, while it lasts. A back-off that release 1 has stored has no timer. It counts as over, since
/// trying early does no harm.
fn back_off(draft: &Draft, attempts: &Attempts) -> Option<Deadline> {
    attempts.retry.at.filter(|retry| retry.timer.is_some() && deadline::is_ahead(draft, *retry))
}

/// Succeeds once no call can land in `window` any more.
pub fn await_window(draft: &mut Draft, window: Option<Deadline>, message: &str) -> Result<(), Wait> {
    let Some(window) = window.filter(|window| deadline::is_ahead(draft, *window)) else { return Ok(()) };
    deadline::wake_after(draft, window);
    Err(Wait::new(Reason::Settling, message).until(window.at))
}

/// Keeps the window of a record's calls to `plugin` on this leader's clock, and drops it when it has closed.
pub fn follow_window(draft: &mut Draft, attempts: &mut Attempts, plugin: &Name) {
    attempts.window = attempts.window.and_then(|window| deadline::carry_on(draft, window, plugin)).into();
    if let Some(window) = *attempts.window {
        deadline::wake_after(draft, window);
    }
}

/// How many instances to pass over. A disk or snapshot to adopt may be on any node of a plugin whose disks are local,
/// so each attempt asks the next instance. During a back-off after a whole round or a refusal, the choice stays with
/// the last instance, because a change of instance would end the back-off.
fn instances_asked(draft: &Draft, attempts: &Attempts, wanted: &WantedCall) -> u32 {
    let is_search =
        wanted.request.is_adoption() && wanted.route.topology.is_empty() && is_node_local(draft.view, wanted.plugin);
    if !is_search || !attempts.last.is_of(wanted.request.method()) {
        return 0;
    }
    let asked = attempts.retry.count;
    let instances = as_count(draft.view.controllers_of_plugin(&global(wanted.plugin)).len());
    let has_ended_round = attempts.last.is_refused() || asked.is_multiple_of(instances);
    if has_ended_round && back_off(draft, attempts).is_some() { asked.saturating_sub(1) } else { asked }
}

/// Whether the record being planned has a call in flight or in this step. The record is planned again when the call
/// ends.
pub fn is_busy(draft: &mut Draft) -> bool {
    draft.call().is_some() || draft.facts.calls.get(draft.subject).is_some_and(|state| state.result.is_none())
}

/// Returns the outcome of `subject`'s call, if one has ended, and updates `attempts` with it. The caller updates the
/// rest of the record.
pub fn outcome<'a>(
    draft: &Draft<'a>,
    subject: Uid,
    attempts: &mut Attempts,
) -> Option<(&'a Call, Result<&'a Reply, &'a CallError>)> {
    let CallState { call, result } = draft.facts.calls.get(draft.subject)?;
    let result = result.as_ref()?.as_ref();
    let method = call.method();
    if call.subject != subject || !attempts.last.is_of(method) {
        return None;
    }
    let may_still_land = result.is_err_and(|error| method.proof(error) == Proof::MayStillLand);
    if !may_still_land {
        attempts.window = call.earlier_window.into();
    }
    match result {
        Ok(Reply::Snapshot { ready: false, .. }) => {
            attempts.last = LastCall::Unconfirmed(method);
            attempts.retry.last_error = None;
            start_back_off(draft, attempts);
        }
        Ok(_) => {
            attempts.last = LastCall::Done(method);
            attempts.retry = Shared::default();
        }
        Err(error) => fail(draft, attempts, method, error),
    }
    Some((call, result))
}

pub fn fail(draft: &Draft, attempts: &mut Attempts, method: Method, error: &CallError) {
    attempts.last = if error.is_refusal() { LastCall::Refused(method) } else { LastCall::Unconfirmed(method) };
    attempts.retry.errors_in_a_row = match error {
        CallError::Answered(code, _) if !code.is_about_access() => attempts.retry.errors_in_a_row.saturating_add(1),
        CallError::Answered(..) | CallError::NoAnswer(_) => 0,
        CallError::NotSent(_) => attempts.retry.errors_in_a_row,
    };
    attempts.retry.last_error = Some(error.into());
    start_back_off(draft, attempts);
}

fn start_back_off(draft: &Draft, attempts: &mut Attempts) {
    let pause = if attempts.last.is_refused() {
        backoff(attempts.retry.count, Duration::from_secs(10), Duration::from_secs(600))
    } else {
        backoff(attempts.retry.count, Duration::from_millis(250), Duration::from_secs(30))
    };
    attempts.retry.at = Some(deadline::after(draft, pause));
}

/// Whether a failed CreateVolume or CreateSnapshot shows that no attempt has made anything, or can yet.
pub fn made_nothing(call: &Call, error: &CallError) -> bool {
    match call.method().proof(error) {
        Proof::NoAttemptActed => call.earlier_window.is_none(),
        Proof::ThisAttemptDidNothing => !call.is_replay,
        Proof::MayHaveActed | Proof::MayStillLand => false,
    }
}

/// Turns a failed call into an event on the record that users look at.
pub fn warn_of_failure<S: Spec>(draft: &mut Draft, about: &Record<S>, call: &Call, error: &CallError) {
    if !matches!(error, CallError::NotSent(_)) {
        draft.warn(about, "CallFailed", format!("{} failed: {error}", call.call.request.method()));
    }
}
