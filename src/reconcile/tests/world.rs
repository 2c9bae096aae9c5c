//! Runs the reconcilers to a standstill over a view, with agents that obey at once and no store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::transcript::Transcript;
use crate::api::{
    Allocation, AllocationPhase, AllocationReport, AttachmentPhase, CallError, Capability, Code, ConditionType,
    ControllerCall, Cpu, Creation, DEFAULT_NAMESPACE, DiskId, Driver, Features, FieldError, Fingerprint, Hello, Job,
    JobType, Key, Kind, LaterCapability, Machine, Metadata, Method, Name, Object, PluginHealth, Reason, Record, Ref,
    Reply, Request, Resources, Sensitive, Size, SnapshotId, Spec, Status, StorageNode, StorageNodeId, Strings,
    Timestamp, Txn, Uid, VolumeReport, Wait, Write, digest, validate, validate_update,
};
use crate::reconcile::tests::VolumeSpec;
use crate::reconcile::{self, CallState, Facts, Presence};
use crate::view::{View, global};

pub struct World {
    pub view: View,
    pub facts: Facts,
    pub now: Timestamp,
    /// Tasks with one of these commands never become ready.
    pub broken: BTreeSet<String>,
    /// Every call, as `method node`.
    pub calls: Vec<String>,
    /// What every instance of a plugin advertises.
    pub capabilities: BTreeSet<Capability>,
    pub max_volumes: u64,
    /// How each call of a method fails.
    pub failures: Vec<(Method, CallError)>,
    /// The arguments of every CreateVolume.
    pub creations: Vec<Creation>,
    /// Every call that was made, with its arguments.
    pub requests: Vec<ControllerCall>,
    /// Calls for these nodes or zones fail so, whatever `failures` says.
    pub refusals: BTreeMap<String, (Method, CallError)>,
    /// The free space of each zone, if the driver reports it.
    pub free: BTreeMap<String, Size>,
    /// The driver makes every disk in this zone, wherever it was asked for.
    pub makes_disks_in: Option<String>,
    /// Every event, as `reason: message`.
    pub events: Vec<String>,
    /// The storage's ids for nodes, where they are not the nodes' names.
    pub node_ids: BTreeMap<Name, Name>,
    /// The id of every new snapshot, in place of its name.
    pub snapshot_id: Option<Name>,
    pub transcript: Transcript,
    uids: u128,
}

pub fn key(name: &str) -> Key {
    Key::new(DEFAULT_NAMESPACE, name)
}

impl World {
    /// Nodes as `name` or `name:rack`, each with 4 cores. A node's rack is also its storage zone.
    pub fn with_nodes(nodes: &[&str]) -> Self {
        let mut world = Self {
            view: View::default(),
            facts: Facts::default(),
            now: "2026-01-01T00:00:30Z".parse().unwrap(),
            broken: BTreeSet::new(),
            calls: Vec::new(),
            capabilities: [Capability::ControllerService, Capability::CreateDelete, Capability::Attach].into(),
            max_volumes: 0,
            failures: Vec::new(),
            creations: Vec::new(),
            requests: Vec::new(),
            refusals: BTreeMap::new(),
            free: BTreeMap::new(),
            makes_disks_in: None,
            events: Vec::new(),
            node_ids: BTreeMap::new(),
            snapshot_id: None,
            transcript: Transcript::default(),
            uids: 0,
        };
        for (name, rack) in nodes.iter().map(|node| node.split_once(':').unwrap_or((node, "r"))) {
            let machine = Machine {
                capacity: Resources { cpu: Some(Cpu(4000)), memory: None },
                drivers: vec![Driver::Process],
                features: Features::ours(),
                agent_labels: [("rack".into(), rack.into())].into(),
                ..Machine::default()
            };
            let hello = Hello {
                node: name.into(),
                key: Sensitive::new(name),
                boot: "1".into(),
                displaced: false,
                replaced_in_place: false,
                keeps_specs: false,
                promise: None,
                machine,
                held: vec![],
                allocations: vec![],
            };
            let uid = world.uid();
            let presence = Presence { linked: true, machine: Some(hello.machine.clone()), ..Presence::default() };
            let node = reconcile::admit(&world.view, &hello, None, true, world.now, uid).unwrap().unwrap();
            world.facts.nodes.insert(name.into(), presence);
            world.put(node.into());
        }
        world.settle();
        world
    }

    fn uid(&mut self) -> Uid {
        self.uids += 1;
        Uid::from_random(digest(&self.uids))
    }

    pub fn put(&mut self, object: Object) {
        let mut txn = Txn::default();
        txn.put(object);
        self.commit(txn);
    }

    pub fn commit(&mut self, txn: Txn) {
        let revision = self.view.revision() + 1;
        for (target, expected) in &txn.guards {
            assert_eq!(
                self.view.object(target).map_or(0, |found| found.metadata().resource_version),
                *expected,
                "{target}"
            );
        }
        for write in txn.writes {
            let change = match write {
                Write::Put(mut object) => {
                    object.metadata_mut().resource_version = revision;
                    self.view.apply(&object.reference(), Some(object))
                }
                Write::Delete(target) => self.view.apply(&target, None),
            };
            self.facts.loads.observe(&change);
            self.facts.moments.observe(&change, self.facts.uptime);
        }
        self.view.advance_to(revision);
    }

    /// Creates the record or replaces its spec, and settles.
    pub fn apply(&mut self, kind: Kind, name: &str, spec: &str) {
        let namespace = if kind.is_namespaced() { DEFAULT_NAMESPACE } else { "" };
        let text = format!("{{metadata: {{name: {name}, namespace: '{namespace}'}}, spec: {{{spec}}}}}");
        self.apply_object(Object::deserialize_as(kind, crate::yaml::to_json(text.as_bytes()).unwrap()).unwrap());
    }

    pub fn apply_object(&mut self, mut object: Object) {
        validate(&object).unwrap();
        match self.view.object(&object.reference()) {
            Some(old) => {
                object.take_status_of(Some(&old));
                *object.metadata_mut() =
                    Metadata { generation: old.metadata().generation + 1, ..old.metadata().clone() };
            }
            None => object.stamp(self.uid(), self.now),
        }
        self.put(object);
        self.settle();
    }

    /// Changes a stored record in any way, as a user or an earlier release could have, and settles.
    pub fn edit<S: Spec>(&mut self, name: &str, change: impl FnOnce(&mut Record<S>)) {
        let mut record = self.record::<S>(name).unwrap();
        change(&mut record);
        self.put(record.into());
        self.settle();
    }

    pub fn delete<S: Spec>(&mut self, name: &str) {
        let time = self.view.deletion_time(&self.record::<S>(name).unwrap().reference(), self.now);
        self.edit::<S>(name, |record| record.metadata.deletion_timestamp = Some(time));
    }

    pub fn record<S: Spec>(&self, name: &str) -> Option<Record<S>> {
        let key = if S::KIND.is_namespaced() { key(name) } else { Key::global(name) };
        let object = self.view.object(&Ref::new(S::KIND, &key))?;
        S::find_in(&object).map(|record| Record::clone(record))
    }

    /// The reason of a record's `Ready` condition, or none if the record is gone.
    pub fn reason_of<S: Spec>(&self, name: &str) -> Option<Reason> {
        self.record::<S>(name)?.status.conditions().reason()
    }

    /// Changes a Volume's spec as admission does, if it accepts the change.
    pub fn correct(&mut self, name: &str, change: impl FnOnce(&mut VolumeSpec)) -> Result<(), Vec<FieldError>> {
        let old = self.record::<VolumeSpec>(name).unwrap();
        let mut new = old.clone();
        change(&mut new.spec);
        validate_update(&old.clone().into(), &new.clone().into())?;
        new.follow_edit(&old.spec);
        new.metadata.generation += 1;
        self.put(new.into());
        self.settle();
        Ok(())
    }

    /// The reason of a condition that is present and false.
    pub fn unmet<S: Spec>(&self, name: &str, r#type: ConditionType) -> Option<Reason> {
        self.record::<S>(name)?.status.conditions().unmet(r#type).map(|wait| wait.reason)
    }

    pub fn count_calls(&self, method: Method) -> usize {
        self.calls.iter().filter(|call| call.split(' ').next() == Some(&method.to_string())).count()
    }

    /// Sets the wall clock forward or back.
    pub fn step_clock(&mut self, hours: i64) {
        self.now = Timestamp::from_millis(self.now.millis() + hours * 3_600_000);
    }

    pub fn run_plugin(&mut self) {
        self.apply(
            Kind::Job,
            "csi",
            "type: System, tasks: [{name: p, command: [p], csiPlugin: {name: disks, type: Monolith}}]",
        );
    }

    /// Lets time pass, with every linked node heard throughout.
    pub fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now = self.now + Duration::from_secs(1);
            self.facts.uptime += Duration::from_secs(1);
            self.facts.nodes.values_mut().filter(|node| node.linked).for_each(|node| node.heard = self.facts.uptime);
            for (node, verdict) in reconcile::judge(&self.view, &self.facts, Duration::from_secs(10)).0 {
                self.facts.nodes.get_mut(&node).unwrap().verdict = verdict;
            }
            self.settle();
        }
    }

    pub fn unplug(&mut self, node: &str) {
        self.facts.nodes.get_mut(node).unwrap().linked = false;
    }

    /// Ends when a whole pass writes nothing, so every test also shows that the reconcilers stop writing.
    pub fn settle(&mut self) {
        for _ in 0..200 {
            let before = self.view.revision();
            let mut subjects = BTreeSet::new();
            reconcile::everything(&self.view, &mut subjects);
            subjects.iter().for_each(|subject| self.step(subject));
            if self.view.revision() == before && !self.report() {
                return;
            }
        }
        panic!("the reconcilers do not fall silent");
    }

    fn step(&mut self, subject: &Ref) {
        let seed = self.uid();
        let step = reconcile::plan(&self.view, &self.facts, subject, self.now, seed);
        if !step.leaves_outcome {
            self.facts.calls.remove(subject);
        }
        self.transcript.add_step(&self.view, self.facts.uptime, &step);
        self.events.extend(step.notices.iter().map(|notice| format!("{}: {}", notice.reason, notice.message)));
        if !step.txn.is_empty() {
            self.commit(step.txn);
        }
        if let Some(call) = &step.switch {
            self.facts.switches.begin(call);
        }
        let Some(call) = step.call else { return };
        let (reply, place) = match &call.call.request {
            Request::CreateVolume(creation @ Creation { name, capacity, requisite, .. }) => {
                self.creations.push(creation.clone());
                let own_choice = self.makes_disks_in.clone().map(|zone| [("zone".to_owned(), zone)].into());
                let topology = own_choice.or(requisite.first().cloned()).into_iter().collect();
                (
                    Reply::Volume {
                        disk: DiskId::new(name),
                        capacity: *capacity,
                        context: Strings::new(),
                        topology,
                        has_source: false,
                    },
                    "",
                )
            }
            Request::Attach { storage_node, .. } => {
                (Reply::Attached { publish_context: Strings::new() }, &**storage_node)
            }
            Request::Detach { storage_node, .. } => (Reply::Done, &**storage_node),
            Request::CreateSnapshot { name, .. } => {
                let snapshot = SnapshotId::new(self.snapshot_id.clone().unwrap_or(name.into()));
                (Reply::Snapshot { snapshot, size: None, ready: true }, "")
            }
            Request::FreeSpace { place, .. } => {
                (Reply::FreeSpace { free: self.free[&place["zone"]], largest: None }, "")
            }
            _ => (Reply::Done, ""),
        };
        self.calls.push(format!("{} {place}", call.call.request.method()).trim().into());
        self.requests.push(call.call.clone());
        let zone = match &call.call.request {
            Request::CreateVolume(creation) => creation.requisite.first().map_or("", |place| &place["zone"]),
            _ => place,
        };
        let mut failures = self.refusals.get(zone).into_iter().chain(&self.failures);
        let result = match failures.find(|(method, _)| *method == call.method()) {
            Some((_, error)) => Err(error.clone()),
            None => Ok(reply),
        };
        self.facts.pools.take_in(&call, &result, self.facts.uptime);
        if call.method() == Method::GetCapacity {
            return self.step(subject);
        }
        self.facts.calls.insert(subject.clone(), CallState { call, result: Some(result) });
    }

    /// Has every linked agent report, and returns whether any report has changed.
    fn report(&mut self) -> bool {
        let linked = |node: &Name| self.facts.is_linked(node);
        let reports: Vec<_> =
            self.view.allocations.iter().filter(|a| linked(&a.spec.node)).map(|a| self.report_on(a)).collect();
        let leaving = self
            .view
            .attachments
            .iter()
            .filter(|a| linked(&a.spec.node) && a.status.phase == AttachmentPhase::Detaching);
        let unmounts: Vec<_> = leaving
            .map(|a| VolumeReport { uid: a.id(), key: a.key(), unmounted: true, ..Default::default() })
            .collect();
        let news = reports
            .into_iter()
            .filter(|new| self.facts.allocations.insert(new.uid, new.clone().into()) != Some(new.clone().into()));
        news.count()
            + unmounts.into_iter().filter(|new| self.facts.volumes.insert(new.uid, new.clone()).is_none()).count()
            > 0
    }

    fn report_on(&self, allocation: &Allocation) -> AllocationReport {
        let is_broken = self.broken.contains(&allocation.spec.tasks[0].command[0]);
        let on_node = self.view.attachments_on_node(&global(&allocation.spec.node)).iter();
        let mounted =
            on_node.filter(|a| a.status.phase == AttachmentPhase::Attached && a.is_claimed_by(allocation.id()));
        let (phase, waiting) = match allocation.spec.r#type {
            _ if allocation.status.phase.is_finished() => (allocation.status.phase, None),
            _ if allocation.must_stop() => (AllocationPhase::Succeeded, None),
            _ if mounted.count() < allocation.spec.volumes.len() => {
                (AllocationPhase::Pending, Some(Reason::WaitingForAttachment))
            }
            JobType::Batch => (if is_broken { AllocationPhase::Failed } else { AllocationPhase::Succeeded }, None),
            _ if is_broken => (AllocationPhase::Starting, Some(Reason::StartFailed)),
            _ => (AllocationPhase::Running, None),
        };
        let rack = &self.view.node(&allocation.spec.node).unwrap().metadata.labels["rack"];
        let zoned = self.capabilities.contains(&Capability::Topology);
        let topology = zoned.then(|| ("zone".to_owned(), rack.to_string())).into_iter().collect();
        let id = self.node_ids.get(&allocation.spec.node).unwrap_or(&allocation.spec.node).clone();
        let node = Some(StorageNode { id: StorageNodeId::new(id), topology, max_volumes: self.max_volumes });
        // A driver's name is its task's command.
        let provider = allocation.spec.tasks[0].command[0].as_str().into();
        let fingerprint = Some(Fingerprint {
            provider,
            capabilities: self.capabilities.clone(),
            later_capabilities: (!self.free.is_empty()).then_some(LaterCapability::FreeSpace).into_iter().collect(),
            node,
            ..Fingerprint::default()
        });
        let health =
            PluginHealth { healthy: phase == AllocationPhase::Running, fingerprint, ..PluginHealth::default() };
        let plugin = allocation.spec.plugin().map(|_| Box::new(health));
        let waiting = waiting.map(|reason| Box::new(Wait::new(reason, "it does not start")));
        let uid = allocation.id();
        let key = allocation.key();
        AllocationReport {
            uid,
            key,
            phase,
            waiting,
            tasks: Default::default(),
            prepared: plugin.is_some() && !is_broken,
            plugin,
            mount_refused: false,
            pause: None,
        }
    }

    pub fn job(&self, name: &str) -> &Job {
        self.view.jobs.get(&key(name)).unwrap()
    }

    /// The allocations that are neither stopping nor finished, by index.
    pub fn allocations(&self, job: &str) -> Vec<Arc<Allocation>> {
        let mut allocations: Vec<_> = self
            .view
            .allocations_of_job(&key(job))
            .iter()
            .filter(|allocation| allocation.is_wanted())
            .cloned()
            .collect();
        allocations.sort_by_key(|allocation| allocation.spec.index);
        allocations
    }

    pub fn nodes_of(&self, job: &str) -> Vec<String> {
        self.allocations(job).iter().map(|allocation| allocation.spec.node.to_string()).collect()
    }

    /// Why the job is not ready.
    pub fn wait_of(&self, job: &str) -> Wait {
        self.job(job).status.conditions.verdict(ConditionType::Ready).unwrap_err()
    }
}

impl reconcile::Wakes for BTreeSet<Ref> {
    fn plan(&mut self, subject: Ref) {
        self.insert(subject);
    }

    fn hurry(&mut self, subject: Ref) {
        self.insert(subject);
    }

    fn publish(&mut self, _: reconcile::Topic) {}
}

pub fn answer(code: Code) -> CallError {
    CallError::Answered(code, "no".into())
}
