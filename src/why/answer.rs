//! Puts a trail into words: an explanation of each hop, the cause, and the advice with real names filled in.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::advice::{Advice, When, advice};
use super::question::{Question, Records};
use super::walk::{Hop, Trail, trails};
use crate::api::{
    Allocation, AllocationId, AllocationSpec, Attachment, AttachmentPhase, AttachmentSpec, Attempts, Condition,
    ConditionType, DEFAULT_NAMESPACE, FINALIZER, JobSpec, JobType, Key, Kind, Name, Object, OnNodeLoss, Plugin,
    PluginSpec, Reason, Record, Ref, Span, Spec, Timestamp,
};
use crate::words::{counted, listed, quoted};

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
            NotRunYet | WaitingForFirstUse | Finished | Fenced => Self::Resting,
            _ if reason.is_failure() => Self::Bad,
            RolloutStalled | RunFailed | VolumeNameTaken | OwnPluginVolume | PluginUnhealthy | DiskTaken
            | CallFailed | Refused | UnknownAttachment | NodeLost | MassSilence | ClonedAgent => Self::Bad,
            Reason::AgentFailing
            | Reason::Unreachable
            | Reason::WrongPlace
            | Reason::TaskBlocked
            | Reason::SnapshotsOverdue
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
    if let Some(unseen) = trail.hops.iter().filter_map(|hop| hop.object.as_ref()).find(|object| is_unseen(object)) {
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
    let has_status = object.kind().needs_cleanup() || object.kind() == Kind::Job;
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
    let repeated = next.and_then(|next| next.wait.as_ref()).map(|next| next.message.as_str());
    let message = wait.map(|wait| {
        let own = repeated.and_then(|repeated| wait.message.strip_suffix(repeated));
        own.map_or(wait.message.as_str(), |own| own.trim_end_matches(": ")).to_owned()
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

/// A volume on a lost node.
struct Held {
    attachment: Arc<Attachment>,
    /// How long the node must be silent before the volume is detached without a fence, if its Plugin allows that.
    detach_after: Option<Span>,
}

impl Held {
    fn describe(&self) -> String {
        let Record { spec: AttachmentSpec { volume, node, plugin, attach, .. }, status, .. } = &*self.attachment;
        let allocations = listed(status.claims.iter().map(|claim| format!("allocation/{}", claim.allocation)));
        let allocations = if allocations.is_empty() { allocations } else { format!(" for {allocations}") };
        let fate = match self.detach_after {
            Some(silence) => {
                format!("Plugin {plugin} says onNodeLoss: Detach, so it is taken after {silence} of silence")
            }
            None if *attach => {
                format!("Plugin {plugin} says onNodeLoss: Wait, so it stays until the node returns or is fenced")
            }
            None => format!("Plugin {plugin} has no attach step, so it stays until the node returns or is fenced"),
        };
        format!("Node {node} holds volume/{volume}{allocations}. {fate}.")
    }
}

/// The records and facts that decide which advice applies, and that fill in its placeholders.
struct Scene<'a> {
    cause: &'a Hop,
    /// The record for each placeholder. For a kind, it is the record of that kind that is nearest to the cause.
    names: BTreeMap<&'static str, Ref>,
    is_batch: bool,
    has_changed: bool,
    held: Vec<Held>,
}

impl<'a> Scene<'a> {
    fn of(trail: &'a Trail, cause: &'a Hop, records: &mut Records) -> Self {
        let mut scene = Self { cause, names: BTreeMap::new(), is_batch: false, has_changed: false, held: Vec::new() };
        for hop in &trail.hops {
            scene.meet(hop);
        }
        scene.names.insert("record", cause.record.clone());
        let other = trail.hops.last().filter(|last| last.record != cause.record && last.object.is_some());
        scene.names.extend(other.map(|other| ("other", other.record.clone())));

        let job = scene.names.get("job").and_then(|job| records.get::<JobSpec>(&job.key()));
        scene.has_changed = job.is_some_and(|job| job.status.revision > 1);
        let node = scene.names.get("node").map(|node| node.name.clone());
        if let (Some(Reason::NodeLost), Some(node)) = (cause.reason(), node) {
            scene.held = held_on(node, trail, records);
        }
        // Advice to stop a job must name the job that is in the way, and never the job that waits.
        if matches!(
            cause.reason(),
            Some(Reason::VolumeInUse | Reason::StillNeeded | Reason::Retiring | Reason::GrowsOffline)
        ) {
            scene.names.remove("job");
            let blocker = other.and_then(|other| blocking_allocation(other.object.as_ref()?, records));
            let is_scalable = |allocation: &Arc<Allocation>| {
                allocation.spec.r#type != JobType::System || cause.reason() == Some(Reason::GrowsOffline)
            };
            scene.names.extend(blocker.filter(is_scalable).map(|allocation| ("job", job_of(&allocation))));
        }
        scene
    }

    fn meet(&mut self, hop: &Hop) {
        let global = |kind, name: &Name| Ref::new(kind, &Key::global(name.clone()));
        let mut met = vec![hop.record.clone()];
        match &hop.object {
            Some(Object::Allocation(allocation)) => {
                let plugin = allocation.spec.plugin().map(|role| &role.name).or(allocation
                    .spec
                    .volumes
                    .first()
                    .map(|used| &used.plugin));
                met.extend([job_of(allocation), global(Kind::Node, &allocation.spec.node)]);
                met.extend(plugin.map(|plugin| global(Kind::Plugin, plugin)));
                self.is_batch = allocation.spec.r#type == JobType::Batch;
            }
            Some(Object::Attachment(it)) => met.extend([
                Ref::new(Kind::Volume, &it.volume_key()),
                global(Kind::Node, &it.spec.node),
                global(Kind::Plugin, &it.spec.plugin),
            ]),
            Some(Object::Volume(volume)) => met.push(global(Kind::Plugin, &volume.spec.plugin)),
            Some(Object::Snapshot(snapshot)) => {
                met.extend(snapshot.plugin().map(|plugin| global(Kind::Plugin, plugin)))
            }
            _ => {}
        }
        self.names.extend(met.into_iter().map(|record| (record.kind.singular(), record)));
    }

    fn holds(&self, when: When) -> bool {
        let object = self.cause.object.as_ref();
        match when {
            When::Always => true,
            When::Undoing => match object {
                Some(Object::Attachment(attachment)) => attachment.status.phase == AttachmentPhase::Detaching,
                Some(it @ (Object::Volume(_) | Object::Snapshot(_))) => it.metadata().is_deleting(),
                _ => false,
            },
            When::Batch => self.is_batch,
            When::Changed => self.has_changed,
            When::OutOfMemory => object
                .and_then(AllocationSpec::find_in)
                .is_some_and(|allocation| allocation.status.tasks.iter().any(|task| task.oom_killed)),
            When::Finalizers => object.is_some_and(|it| !it.metadata().finalizers.iter().any(|name| name == FINALIZER)),
            When::CouldDetach => {
                self.held.iter().any(|held| held.attachment.spec.attach && held.detach_after.is_none())
            }
            When::HoldsVolumes => !self.held.is_empty(),
        }
    }

    fn apply(&self, advice: &Advice, home: &Name) -> Option<Remedy> {
        if !self.holds(advice.when) {
            return None;
        }
        let command = match advice.command {
            Some(template) => Some(self.command(template, home)?),
            None => None,
        };
        Some(Remedy { text: advice.text.into(), command })
    }

    fn command(&self, template: &str, home: &Name) -> Option<String> {
        let lists_namespaced = template.strip_prefix("berth get ").and_then(|kinds| kinds.split([',', ' ']).next());
        let lists_namespaced = lists_namespaced.and_then(Kind::from_name).is_some_and(Kind::is_namespaced);
        let mut namespace = if lists_namespaced { self.cause.record.namespace.clone() } else { Name::default() };
        let command = fill(template, |word, is_bare| {
            let record = self.names.get(word)?;
            namespace = record.namespace.clone();
            Some(quoted(&if is_bare { record.name.to_string() } else { record.to_string() }))
        })?;
        Some(if namespace.is_empty() || namespace == *home {
            command
        } else {
            format!("{command} -n {}", quoted(&namespace))
        })
    }
}

/// Replaces each `{word}` and `{word-name}` with what `spell` returns. `spell` is given the word, and whether the
/// placeholder ended in `-name`.
pub fn fill(template: &str, mut spell: impl FnMut(&str, bool) -> Option<String>) -> Option<String> {
    let words = template.split(' ').map(|word| match word.strip_prefix('{').and_then(|word| word.strip_suffix('}')) {
        Some(word) => spell(word.trim_end_matches("-name"), word.ends_with("-name")),
        None => Some(word.to_owned()),
    });
    Some(words.collect::<Option<Vec<_>>>()?.join(" "))
}

fn job_of(allocation: &Allocation) -> Ref {
    Ref::new(Kind::Job, &allocation.key().sibling(&allocation.spec.job))
}

fn blocking_allocation(object: &Object, records: &mut Records) -> Option<Arc<Allocation>> {
    match object {
        Object::Allocation(allocation) => Some(allocation.clone()),
        Object::Attachment(it) => records.get(&it.key().sibling(&it.status.claims.first()?.allocation)),
        _ => None,
    }
}

/// The volumes on a lost node. Those that the trail passes through come first.
fn held_on(node: Name, trail: &Trail, records: &mut Records) -> Vec<Held> {
    let mut attachments = records.all::<AttachmentSpec>(Question::AttachmentsOn(node));
    let is_involved = |attachment: &Attachment| {
        trail.hops.iter().filter_map(|hop| hop.object.as_ref()).any(|object| {
            object.metadata().uid == attachment.uid()
                || attachment.is_claimed_by(AllocationId::new(object.metadata().uid))
        })
    };
    attachments.sort_by_key(|attachment| !is_involved(attachment));
    let held = |attachment: Arc<Attachment>| {
        let plugin = records.get::<PluginSpec>(&Key::global(attachment.spec.plugin.clone()));
        let detaches = |plugin: &Arc<Plugin>| plugin.spec.on_node_loss == OnNodeLoss::Detach && attachment.spec.attach;
        Held { detach_after: plugin.filter(detaches).map(|plugin| plugin.spec.detach_after), attachment }
    };
    attachments.into_iter().map(held).collect()
}
