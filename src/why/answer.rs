//! Puts a trail into words: an explanation of each hop, the cause, and the advice with real names filled in.

use serde::Serialize;

use super::advice::advice;
use super::held::Held;
use super::question::{Question, Records};
use super::scene::Scene;
use super::walk::{Hop, Trail, trails};
use crate::api::{Attempts, Condition, ConditionType, DEFAULT_NAMESPACE, Kind, Name, Object, Reason, Ref, Timestamp};
use crate::words::counted;

/// How many of a lost node's volumes are named.
const VOLUMES_NAMED: usize = 8;

#[derive(Serialize)]
pub struct Answer {
    /// One for each different cause.
    pub chains: Vec<Chain>,
}

#[derive(Serialize)]
pub struct Chain {
    pub steps: Vec<ExplainedHop>,
    pub reason: Option<Reason>,
    pub cause: Option<String>,
    pub notes: Vec<String>,
    pub remedies: Vec<Remedy>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExplainedHop {
    pub record: Ref,
    #[serde(rename = "mood")]
    pub severity: Severity,
    /// The reason of the wait, or a few words on the record's state if it has no wait.
    pub state: String,
    pub facts: Vec<String>,
    pub message: Option<String>,
    /// The last error of a call to the plugin, unless `message` already quotes it.
    pub last_error: Option<String>,
    pub since: Option<Timestamp>,
    pub retry_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Good,
    /// The record is not ready, and that is intended.
    Resting,
    Waiting,
    Bad,
}

impl Severity {
    pub fn of(reason: Reason) -> Self {
        use Reason::{
            AsWanted, CallFailed, ClonedAgent, DiskTaken, Fenced, Finished, MassSilence, NodeLost, NotRunYet,
            OwnPluginVolume, PluginUnhealthy, Refused, RolloutStalled, RunFailed, UnknownAttachment, VolumeNameTaken,
            WaitingForFirstUse,
        };
        match reason {
            AsWanted => Self::Good,
            NotRunYet | WaitingForFirstUse | Finished | Fenced | Reason::Disarmed => Self::Resting,
            _ if reason.is_failure() || reason.is_failure_of_work() => Self::Bad,
            RolloutStalled | RunFailed | VolumeNameTaken | OwnPluginVolume | PluginUnhealthy | DiskTaken
            | CallFailed | Refused | UnknownAttachment | NodeLost | MassSilence | ClonedAgent => Self::Bad,
            Reason::AgentFailing
            | Reason::Unreachable
            | Reason::WrongPlace
            | Reason::TaskBlocked
            | Reason::SwitchFailed
            | Reason::SwitchReadsOff
            | Reason::WatchdogUnusable
            | Reason::SnapshotsOverdue
            | Reason::BackupsOverdue
            | Reason::RunsSkipped
            | Reason::VolumeBeingDeleted => Self::Bad,
            _ => Self::Waiting,
        }
    }
}

#[derive(Serialize)]
pub struct Remedy {
    pub text: String,
    pub command: Option<String>,
}

/// Explains what `record` waits for, or returns `None` if there is no such record. `home` is the namespace that advised
/// commands need not name.
pub fn answer(record: &Ref, home: &Name, ask: &mut dyn FnMut(Question) -> Vec<Object>) -> Option<Answer> {
    let records = &mut Records(ask);
    let chains: Vec<_> = trails(record, records).iter().map(|trail| chain(trail, home, records)).collect();
    (!chains.is_empty()).then_some(Answer { chains })
}

fn chain(trail: &Trail, home: &Name, records: &mut Records) -> Chain {
    let steps = trail.hops.iter().enumerate().map(|(at, hop)| explain_hop(hop, trail.hops.get(at + 1))).collect();
    let mut chain = Chain { steps, reason: None, cause: None, notes: Vec::new(), remedies: Vec::new() };
    if let Some(unseen) = trail.objects().find(|object| is_unseen(object)) {
        chain.notes.push(format!(
            "The leader has not yet looked at the latest change to {}. If that lasts, read the controllers' logs.",
            unseen.reference()
        ));
    }
    if let Some((first, last)) = trail.circles_to.as_ref().zip(trail.hops.last()) {
        chain
            .notes
            .push(format!("{} waits in turn for {first}. If that lasts, one of them must give way.", last.record));
    }
    let Some((cause, mut reason)) = trail.cause().and_then(|hop| Some((hop, hop.reason()?))) else { return chain };
    let scene = Scene::of(trail, cause, records);
    if trail.hops.last().is_some_and(|last| last.record.kind == Kind::Plugin && last.object.is_none()) {
        reason = Reason::PluginMissing;
    }
    chain.notes.extend(scene.held.iter().take(VOLUMES_NAMED).map(Held::describe));
    if let Some(more) = scene.held.len().checked_sub(VOLUMES_NAMED).filter(|more| *more > 0) {
        chain.notes.push(format!("It holds {} besides.", counted(more, "volume")));
    }
    chain.remedies = advice(reason).iter().filter_map(|advice| scene.apply(advice, home)).collect();
    chain.reason = Some(reason);
    chain.cause = Some(reason.meaning().into());
    chain
}

fn is_unseen(object: &Object) -> bool {
    let has_status = object.kind().needs_cleanup() || matches!(object.kind(), Kind::Job | Kind::FencePolicy);
    has_status && object.observed_generation() < object.metadata().generation
}

fn explain_hop(hop: &Hop, next: Option<&Hop>) -> ExplainedHop {
    let (severity, state) = match (&hop.object, &hop.wait) {
        (_, Some(wait)) if wait.r#type == ConditionType::Ready => (Severity::of(wait.reason), wait.reason.to_string()),
        (_, Some(wait)) => (Severity::of(wait.reason), format!("not {}: {}", wait.r#type, wait.reason)),
        (None, _) if next.is_some() => (Severity::Waiting, "deleted, and its allocations are winding down".into()),
        (None, _) => (Severity::Bad, "does not exist".into()),
        (Some(object), _) => match object.conditions().reason() {
            Some(Reason::AsWanted) => (Severity::Good, "Ready".into()),
            Some(reason) => (Severity::of(reason), reason.to_string()),
            None if is_unseen(object) => (Severity::Waiting, "new".into()),
            None => (Severity::Good, "waits for nothing".into()),
        },
    };
    let wait = hop.wait.as_ref();
    // A message ends with the message of the record that it waits for. That one is printed next, so it is cut off here.
    let repeated = next.and_then(|next| next.wait.as_ref()).map(|next| &*next.message);
    let message = wait.map(|wait| {
        let own = repeated.and_then(|repeated| wait.message.strip_suffix(repeated));
        own.map_or(&*wait.message, |own| own.trim_end_matches(": ")).to_owned()
    });
    let attempts = hop.object.as_ref().and_then(Object::attempts).zip(wait);
    ExplainedHop {
        record: hop.record.clone(),
        severity,
        state,
        facts: hop.object.iter().flat_map(facts).collect(),
        message: message.filter(|message| !message.is_empty()),
        last_error: attempts.and_then(|(call, wait)| last_error_unless_shown(call, wait)),
        since: wait.map(|wait| wait.last_transition_time),
        retry_at: wait.and_then(|wait| wait.retry_at),
    }
}

/// The message usually quotes the error already, and it should not be printed twice.
fn last_error_unless_shown(call: &Attempts, wait: &Condition) -> Option<String> {
    let error = &call.retry.last_error.as_ref()?.text;
    (!wait.message.contains(error)).then(|| error.clone())
}

fn facts(object: &Object) -> Vec<String> {
    let mut facts = match object {
        Object::Job(job) => vec![format!("{}/{} ready", job.status.ready, job.status.desired)],
        Object::Allocation(allocation) => vec![format!("{} on {}", allocation.status.phase, allocation.spec.node)],
        Object::Attachment(it) => vec![format!("{}, volume {} on {}", it.status.phase, it.spec.volume, it.spec.node)],
        Object::Volume(volume) => vec![format!("plugin {}", volume.spec.plugin)],
        Object::Plugin(plugin) => vec![
            format!("controllers {}/{}", plugin.status.controllers_healthy, plugin.status.controllers_expected),
            format!("nodes {}/{}", plugin.status.nodes_healthy, plugin.status.nodes_expected),
        ],
        Object::Node(node) if node.spec.unschedulable && !node.is_draining() => vec!["cordoned".into()],
        Object::Node(node) if node.status.conditions.is_true(ConditionType::Drained) => vec!["drained".into()],
        _ => Vec::new(),
    };
    if !matches!(object.metadata().namespace.as_str(), "" | DEFAULT_NAMESPACE) {
        facts.insert(0, format!("namespace {}", object.metadata().namespace));
    }
    facts.extend(
        object.attempts().filter(|call| call.retry.count > 1).map(|call| counted(call.retry.count as usize, "attempt")),
    );
    facts.extend(object.metadata().is_deleting().then(|| "being deleted".into()));
    facts
}
