//! Controller calls: when one may be made, by whom, and what its outcome leaves behind.

use std::time::Duration;

use super::draft::{Draft, tally};
use super::route::{Route, is_node_local, route};
use super::{CallState, Topic, deadline};
use crate::api::*;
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
    /// The window of earlier attempts, which is all that remains once this one is known to be over.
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

/// A call that a planner wants made.
pub struct Wish<'a> {
    pub subject: Uid,
    pub plugin: &'a Name,
    pub request: Request,
    pub secret: Option<Key>,
    pub mount_flags: &'a [Sensitive],
    pub route: Route<'a>,
    pub is_replay: bool,
}

/// Whether the wish became this step's call. Either way there is something to wait for.
pub enum Attempt {
    Made(Wait),
    Postponed(Wait),
}

impl Attempt {
    pub fn wait(self) -> Wait {
        let (Self::Made(wait) | Self::Postponed(wait)) = self;
        wait
    }
}

/// Plans the call if it may be made now, and notes the intent in `attempts`.
pub fn attempt(draft: &mut Draft, attempts: &mut Attempts, wish: Wish) -> Attempt {
    let method = wish.request.method();
    match prepare(draft, attempts, wish) {
        Ok(call) => {
            *draft.planned_call() = Some(call);
            Attempt::Made(in_progress(attempts, method))
        }
        Err(wait) => {
            draft.follow(&Err::<(), _>(wait.clone()));
            Attempt::Postponed(wait)
        }
    }
}

fn prepare(draft: &mut Draft, attempts: &mut Attempts, wish: Wish) -> Result<Call, Wait> {
    let (method, now) = (wish.request.method(), draft.now);
    let is_new = attempts.method != Some(method);
    if is_busy(draft) {
        return Err(in_progress(attempts, method));
    }
    if is_new && method.is_undo() {
        await_window(
            draft,
            attempts.window(),
            &format!("an earlier call got no answer and may still land, so {method} waits"),
        )?;
    }
    let plugin = plugin(draft, wish.plugin)?;
    let secret = wish.secret.as_ref().map(|key| secret(draft, key)).transpose()?;
    let spread = wish.route.spread.wrapping_add(turn(draft, attempts, &wish).into());
    let instance = route(draft, wish.plugin, &Route { spread, ..wish.route })?;

    let secret_revision = secret.map(|secret| secret.metadata.generation);
    let starts: Vec<_> = instance.status.tasks.iter().map(|task| task.restarts).collect();
    let inputs = (&wish.request, secret_revision, plugin.metadata.generation, instance.uid(), starts);
    // Mount flags are hashed with the record's uid, so that the digest cannot be looked up in a table.
    let inputs = short_digest(&(inputs, wish.subject, wish.mount_flags), 12);
    let is_repeat = !is_new && attempts.inputs == inputs;
    if let Some(retry) = back_off(draft, attempts).filter(|_| is_repeat) {
        deadline::wake_after(draft, retry);
        draft.watch(Topic::Controllers(wish.plugin.clone()));
        draft.watch(Topic::Record(plugin.reference()));
        secret.inspect(|secret| draft.watch(Topic::Record(secret.reference())));
        return Err(backing_off(attempts, &wish.request));
    }
    if let Some(other) = wish.request.disk().and_then(|disk| draft.facts.busy_disks.get(&disk_key(wish.plugin, disk))) {
        draft.watch(Topic::Disk(other.clone()));
        return Err(
            Wait::new(Reason::CallInProgress, format!("{method} waits for a call on the same disk")).on(other.clone())
        );
    }
    if draft.facts.call_slots.get(wish.plugin).is_some_and(|slots| slots.free(plugin.spec.max_concurrent_calls) == 0) {
        draft.watch(Topic::CallSlot(wish.plugin.clone()));
        return Err(in_progress(attempts, method));
    }

    let timeout = method.timeout(&plugin.spec.timeouts);
    if let Effect::Makes { .. } = method.effect() {
        // The instance must learn of the undo that this may owe before it decides whether it can exit.
        draft.rest_on(instance);
    }
    let earlier_window = attempts.window().filter(|window| deadline::is_ahead(draft, *window));
    let own_window = (method.effect() != Effect::Reads).then(|| deadline::after(draft, landing_window(timeout)));
    *attempts = Attempts {
        method: Some(method),
        attempts: if is_new { 1 } else { attempts.attempts.saturating_add(1) },
        last_error: attempts.last_error.take().filter(|_| !is_new),
        refused: attempts.refused && !is_new,
        inputs,
        ..Attempts::default()
    };
    attempts.set_window(deadline::later(draft, own_window, earlier_window));
    let call = ControllerCall {
        instance: instance.uid(),
        request: wish.request,
        secret: secret.map(|secret| secret.spec.data.clone()).unwrap_or_default(),
        mount_flags: wish.mount_flags.to_vec(),
        timeout,
    };
    Ok(Call {
        subject: wish.subject,
        plugin: wish.plugin.clone(),
        node: instance.spec.node.clone(),
        call,
        max_concurrent_calls: plugin.spec.max_concurrent_calls,
        deadline: now + timeout.0,
        deadline_uptime: draft.facts.uptime + timeout.0,
        planned_at: draft.view.revision(),
        earlier_window,
        is_replay: wish.is_replay,
    })
}

/// The end of the back-off, while it lasts.
fn back_off(draft: &Draft, attempts: &Attempts) -> Option<Deadline> {
    attempts.retry().filter(|retry| deadline::is_ahead(draft, *retry))
}

/// Succeeds once no call can land in `window` any more.
pub fn await_window(draft: &mut Draft, window: Option<Deadline>, message: &str) -> Result<(), Wait> {
    let Some(window) = window.filter(|window| deadline::is_ahead(draft, *window)) else { return Ok(()) };
    deadline::wake_after(draft, window);
    Err(Wait::new(Reason::Settling, message).until(window.at))
}

/// Keeps the window of a record's calls to `plugin` on this leader's clock, and drops it when it has closed.
pub fn follow_window(draft: &mut Draft, attempts: &mut Attempts, plugin: &Name) {
    let window = attempts.window().and_then(|window| deadline::carry_on(draft, window, plugin));
    attempts.set_window(window);
    if let Some(window) = window {
        deadline::wake_after(draft, window);
    }
}

/// A disk or snapshot to adopt may be on any node of a plugin whose disks are local, so each instance is asked in turn.
/// Between rounds, and after a refusal, the turn stays with the last one, and so the back-off holds.
fn turn(draft: &Draft, attempts: &Attempts, wish: &Wish) -> u32 {
    let is_search =
        is_adopting(&wish.request) && wish.route.topology.is_empty() && is_node_local(draft.view, wish.plugin);
    if !is_search || attempts.method != Some(wish.request.method()) {
        return 0;
    }
    let instances = tally(draft.view.controllers_of_plugin(&global(wish.plugin)).len());
    let is_resting =
        (attempts.refused || attempts.attempts.is_multiple_of(instances)) && back_off(draft, attempts).is_some();
    attempts.attempts.saturating_sub(is_resting.into())
}

fn is_adopting(request: &Request) -> bool {
    matches!(request, Request::ValidateVolume { .. } | Request::FindSnapshot { .. })
}

/// Whether the record being planned has a call in flight or in this step. Its end plans the record again.
pub fn is_busy(draft: &mut Draft) -> bool {
    draft.planned_call().is_some() || draft.facts.calls.get(draft.subject).is_some_and(|state| state.result.is_none())
}

/// Takes in the outcome of `subject`'s call, if one has ended: `attempts` gets its back-off, the caller the rest.
pub fn outcome<'a>(
    draft: &Draft<'a>,
    subject: Uid,
    attempts: &mut Attempts,
) -> Option<(&'a Call, Result<&'a Reply, &'a CallError>)> {
    let CallState { call, result } = draft.facts.calls.get(draft.subject)?;
    let result = result.as_ref()?.as_ref();
    if call.subject != subject || attempts.method != Some(call.call.request.method()) {
        return None;
    }
    let may_still_land = result.is_err_and(|error| call.method().proof(error) == Proof::MayStillLand);
    if !may_still_land {
        attempts.set_window(call.earlier_window);
    }
    match result {
        Ok(Reply::Snapshot { ready: false, .. }) => {
            attempts.last_error = None;
            attempts.refused = false;
            attempts.set_retry(deadline::after(draft, retry_delay(attempts)));
        }
        Ok(_) => {
            let window = attempts.window();
            *attempts = Attempts { method: attempts.method, ..Attempts::default() };
            attempts.set_window(window);
        }
        Err(error) => fail(draft, attempts, error),
    }
    Some((call, result))
}

pub fn fail(draft: &Draft, attempts: &mut Attempts, error: &CallError) {
    attempts.last_error = Some(error.to_string());
    attempts.refused = error.is_refusal();
    attempts.set_retry(deadline::after(draft, retry_delay(attempts)));
}

fn retry_delay(attempts: &Attempts) -> Duration {
    if attempts.refused {
        backoff(attempts.attempts, Duration::from_secs(10), Duration::from_secs(600))
    } else {
        backoff(attempts.attempts, Duration::from_millis(250), Duration::from_secs(30))
    }
}

/// Whether a failed CreateVolume or CreateSnapshot shows that no attempt has made anything, or can yet.
pub fn made_nothing(call: &Call, error: &CallError) -> bool {
    match call.method().proof(error) {
        Proof::NoAttemptActed => call.earlier_window.is_none(),
        Proof::ThisAttemptDidNothing => !call.is_replay,
        Proof::MayHaveActed | Proof::MayStillLand => false,
    }
}

/// A refusal ends a creation even after an attempt whose outcome is unknown. Only the driver vouches for that, so the
/// name to look for is kept in an event.
pub fn warn_of_earlier_attempt<S: Spec>(draft: &mut Draft, about: &Record<S>, call: &Call, name: &str) {
    if call.is_replay {
        let method = call.method();
        let message =
            format!("{method} was refused after an attempt whose outcome is unknown; {name} may remain in the storage");
        draft.warn(about, "MayRemain", message);
    }
}

fn in_progress(attempts: &Attempts, method: Method) -> Wait {
    match attempts.last_error.as_ref().filter(|_| attempts.method == Some(method)) {
        Some(error) => Wait::new(failure_reason(attempts), format!("{method} is being tried again after {error}")),
        None => Wait::new(Reason::CallInProgress, format!("{method} is under way")),
    }
}

fn failure_reason(attempts: &Attempts) -> Reason {
    if attempts.refused { Reason::Refused } else { Reason::CallFailed }
}

fn backing_off(attempts: &Attempts, request: &Request) -> Wait {
    let method = request.method();
    let wait = match &attempts.last_error {
        None => Wait::new(Reason::SnapshotPending, "the storage is still processing the snapshot"),
        Some(error) if attempts.refused => Wait::new(
            Reason::Refused,
            format!("the plugin refused {method}: {error}; check {}", suspects(request, error)),
        ),
        Some(error) if is_adopting(request) && error.starts_with(&Code::NotFound.to_string()) => {
            Wait::new(Reason::CallFailed, format!("{method} failed: {error}; check spec.externalId"))
        }
        Some(error) => Wait::new(Reason::CallFailed, format!("{method} failed: {error}")),
    };
    Wait { retry_at: attempts.retry_at, ..wait }
}

/// The fields that a refused request was made from.
fn suspects(request: &Request, error: &str) -> &'static str {
    match request {
        Request::Grow { .. } => "spec.capacity",
        Request::CreateVolume(_) if error.starts_with(&Code::OutOfRange.to_string()) => "spec.capacity",
        Request::CreateVolume(_) => {
            "spec.accessMode, spec.mode, spec.fsType, spec.capacity, spec.parameters and spec.source"
        }
        Request::CreateSnapshot { .. } => "spec.volume and spec.parameters",
        Request::ValidateVolume { .. } | Request::Attach { .. } => {
            "spec.accessMode, spec.mode, spec.fsType and spec.externalId"
        }
        _ => "spec.externalId and spec.secret",
    }
}

pub fn plugin<'a>(draft: &Draft<'a>, name: &Name) -> Result<&'a Plugin, Wait> {
    draft.view.plugin(name).map(AsRef::as_ref).ok_or_else(|| {
        Wait::new(Reason::PluginMissing, format!("no job runs plugin {name}"))
            .on(Ref::new(Kind::Plugin, &Key::global(name.clone())))
    })
}

pub fn secret<'a>(draft: &Draft<'a>, key: &Key) -> Result<&'a Secret, Wait> {
    let missing =
        || Wait::new(Reason::SecretMissing, format!("secret {key} does not exist")).on(Ref::new(Kind::Secret, key));
    draft.view.secrets.get(key).map(AsRef::as_ref).ok_or_else(missing)
}

/// A wait for the plugin to say what it can do. A missing fact means wait, never skip.
pub fn unheard(plugin: &Plugin) -> Wait {
    match plugin.status.controller_required {
        Some(true) => {
            Wait::new(Reason::NoController, format!("no controller of plugin {} has answered yet", plugin.name()))
        }
        _ => Wait::new(Reason::PluginStarting, format!("plugin {} has not answered yet", plugin.name())),
    }
    .on(plugin.reference())
}

/// Succeeds if the plugin's controller advertises `capability`, which `field` needs in order to do `what`.
pub fn require(plugin: &Plugin, capability: Capability, field: &str, what: &str) -> Result<(), Wait> {
    if plugin.can(capability) {
        return Ok(());
    }
    if plugin.status.attach_required.is_none() {
        return Err(unheard(plugin));
    }
    let (name, provider) = (plugin.name(), &plugin.status.provider);
    Err(Wait::new(Reason::Refused, format!("{field}: plugin {name} ({provider}) cannot {what}")).on(plugin.reference()))
}

/// Turns a failed call into an event on the record that users look at.
pub fn warn_of_failure<S: Spec>(draft: &mut Draft, about: &Record<S>, call: &Call, error: &CallError) {
    if !matches!(error, CallError::NotSent(_)) {
        draft.warn(about, "CallFailed", format!("{} failed: {error}", call.call.request.method()));
    }
}
