use clap::Parser;
use serde_json::{Value, json};

use super::*;
use crate::api::{
    AttachmentPhase, ConditionType, DEFAULT_NAMESPACE, FINALIZER, JobSpec, Key, Kind, Name, Object, Reason, Ref,
    Timestamp, Uid, digest,
};
use crate::cli::arguments::Arguments;
use crate::cli::manual;
use crate::why::advice::advice;
use crate::why::answer::answer;
use crate::why::question::Question;
use crate::why::scene::fill;

fn named(text: &str) -> Ref {
    let (kind, name) = text.split_once('/').unwrap();
    let kind = Kind::from_name(kind).unwrap();
    Ref::new(kind, &Key::new(if kind.is_namespaced() { DEFAULT_NAMESPACE } else { "" }, "").resolve(&name.into()))
}

fn ready() -> Value {
    json!({"type": "Ready", "status": "True", "reason": "AsWanted", "lastTransitionTime": Timestamp::default()})
}

fn waits(reason: Reason, message: &str, on: Option<&str>) -> Value {
    let mut condition = ready();
    json_patch::merge(
        &mut condition,
        &json!({"status": "False", "reason": reason, "message": message, "waitingFor": on.map(named)}),
    );
    condition
}

fn of_type(r#type: ConditionType, mut condition: Value) -> Value {
    condition["type"] = json!(r#type);
    condition
}

/// A plausible record, with `changes` merged in.
fn record(name: &str, conditions: &[Value], changes: Value) -> Object {
    let Ref { kind, namespace, name } = named(name);
    let spec = match kind {
        Kind::Allocation => json!({
            "job": name.split('-').next(), "index": 0, "node": "n1", "type": "Service", "version": "v", "tasks": [],
            "volumes": [{"name": "data", "plugin": "disks"}],
        }),
        Kind::Attachment => json!({
            "volume": "data", "node": "n1", "volumeUid": Uid::default(), "plugin": "disks", "externalId": "d1",
            "storageNode": "i1", "attach": true, "shape": {"accessMode": "SingleNodeWriter", "mode": "Filesystem"},
        }),
        Kind::Volume => json!({"plugin": "disks"}),
        _ => json!({}),
    };
    let metadata = json!({"name": name, "namespace": namespace, "uid": Uid::from_random(digest(&name)), "finalizers": [FINALIZER]});
    let mut record = json!({"metadata": metadata, "spec": spec, "status": {"conditions": conditions}});
    json_patch::merge(&mut record, &changes);
    Object::deserialize_as(kind, record).unwrap()
}

fn plain(name: &str, condition: Value) -> Object {
    record(name, &[condition], json!({}))
}

fn claimed_by(allocation: &str, phase: AttachmentPhase) -> Value {
    json!({"status": {"phase": phase, "claims": [{"allocation": allocation, "uid": Uid::from_random(digest(&allocation))}]}})
}

fn answers(object: &Object, question: &Question) -> bool {
    match (question, object) {
        (Question::Record(record), object) => object.reference() == *record,
        (Question::AllocationsOf(job), Object::Allocation(allocation)) => {
            allocation.key().sibling(&allocation.spec.job) == *job
        }
        (Question::AllocationsOn(node), Object::Allocation(allocation)) => allocation.spec.node == *node,
        (Question::AttachmentsOn(node), Object::Attachment(attachment)) => attachment.spec.node == *node,
        (Question::VersionsOf(job), Object::JobVersion(version)) => version.spec.job == job.name,
        (Question::Nodes, Object::Node(_)) => true,
        _ => false,
    }
}

fn ask(name: &str, cluster: &[Object]) -> Option<Answer> {
    let home = Name::new(DEFAULT_NAMESPACE);
    answer(&named(name), &home, &mut |question| cluster.iter().filter(|it| answers(it, &question)).cloned().collect())
}

/// Asks about `name` and expects one chain. Returns the chain's records, its reason, and the printed text.
fn why(name: &str, cluster: &[Object]) -> (String, Option<Reason>, String) {
    let answer = ask(name, cluster).unwrap();
    let [chain] = answer.chains.as_slice() else { panic!("{} chains", answer.chains.len()) };
    let path: Vec<_> = chain.steps.iter().map(|step| step.record.to_string()).collect();
    (path.join(" "), chain.reason, lines(&answer).iter().map(|line| line.render(false) + "\n").collect())
}

#[test]
fn a_failing_attach_is_traced_from_the_job_and_its_error_is_printed_once() {
    let error = "ControllerPublishVolume failed: Internal: quota\nexceeded";
    let mut failing = waits(Reason::CallFailed, error, None);
    failing["retryAt"] = "2100-01-01T00:00:00Z".into();
    let unattached = format!("attachment/data-n1 is not attached yet: {error}");
    let unready = format!("allocation/db-0 is not ready: {unattached}");
    let cluster = [
        plain("job/db", waits(Reason::AllocationNotReady, &unready, Some("allocation/db-0"))),
        plain("allocation/db-0", waits(Reason::WaitingForAttachment, &unattached, Some("attachment/data-n1"))),
        record(
            "attachment/data-n1",
            &[failing],
            json!({"status": {"attempts": 3, "lastError": "Internal: quota\nexceeded"}}),
        ),
    ];
    let (path, reason, text) = why("job/db", &cluster);
    assert_eq!((path.as_str(), reason), ("job/db allocation/db-0 attachment/data-n1", Some(Reason::CallFailed)));
    assert_eq!(text.matches("Internal: quota exceeded").count(), 1, "{text}");
    for expected in ["3 attempts", "next try: in ", "2100-01-01T00:00:00Z", "berth describe plugin/disks"] {
        assert!(text.contains(expected), "{text}");
    }
    assert!(!text.contains("abandon"), "{text}");
}

#[test]
fn the_last_error_is_shown_while_the_wait_is_for_something_else() {
    let status = json!({"status": {"phase": "Detaching", "lastError": "no answer in 2m"}});
    let cluster = [record("attachment/data-n1", &[waits(Reason::Settling, "it may still land", None)], status)];
    assert!(why("attachment/data-n1", &cluster).2.contains("the plugin's last error: no answer in 2m"));
}

#[test]
fn the_allocation_that_has_the_volume_ends_the_chain_even_if_it_is_unhealthy() {
    for condition_of_old in [ready(), waits(Reason::CrashLoop, "exited with 1", None)] {
        let cluster = [
            plain("allocation/new-0", waits(Reason::VolumeInUse, "held", Some("allocation/old-0"))),
            plain("allocation/old-0", condition_of_old),
        ];
        let (path, reason, text) = why("allocation/new-0", &cluster);
        assert_eq!((path.as_str(), reason), ("allocation/new-0 allocation/old-0", Some(Reason::VolumeInUse)));
        assert!(text.contains("berth scale job/old --replicas 0"), "{text}");
    }
}

#[test]
fn a_lost_node_is_explained_by_its_volumes_and_their_plugins_policy() {
    let cluster = |policy: &str| {
        [
            record(
                "allocation/db-0",
                &[waits(Reason::NodeLost, "silent", Some("node/n1"))],
                json!({"status": {"phase": "Lost"}}),
            ),
            plain("allocation/new-0", waits(Reason::VolumeInUse, "held", Some("allocation/db-0"))),
            plain("node/n1", waits(Reason::NodeLost, "silent", None)),
            record("attachment/data-n1", &[ready()], claimed_by("db-0", AttachmentPhase::Attached)),
            record("plugin/disks", &[ready()], json!({"spec": {"onNodeLoss": policy}})),
        ]
    };
    let (path, _, text) = why("allocation/new-0", &cluster("Wait"));
    assert_eq!(path, "allocation/new-0 allocation/db-0 node/n1");
    for expected in ["holds volume/data for allocation/db-0", "berth fence n1", "`onNodeLoss: Detach`", "second writer"]
    {
        assert!(text.contains(expected), "{text}");
    }
    assert!(why("node/n1", &cluster("Detach")).2.contains("taken after 30s of silence"));
}

#[test]
fn an_unavailable_node_plugin_leads_to_its_instance_on_that_node() {
    let instance = |name: &str, node: &str| {
        let tasks = json!([{"name": "p", "csiPlugin": {"name": "disks", "type": "Node"}}]);
        record(name, &[waits(Reason::CrashLoop, "exited", None)], json!({"spec": {"node": node, "tasks": tasks}}))
    };
    let mut cluster = vec![
        plain("allocation/db-0", waits(Reason::NodePluginUnavailable, "no healthy plugin", Some("node/n1"))),
        plain("node/n1", ready()),
        instance("allocation/csi-0", "n0"),
        instance("allocation/csi-1", "n1"),
    ];
    assert!(why("allocation/db-0", &cluster).2.contains("berth logs allocation/csi-1"));
    cluster.pop();
    let (path, reason, _) = why("allocation/db-0", &cluster);
    assert_eq!((path.as_str(), reason), ("allocation/db-0 node/n1", Some(Reason::NodePluginUnavailable)));
}

#[test]
fn a_deleted_job_is_explained_by_the_allocation_that_lingers() {
    let cluster = [
        plain("allocation/db-0", waits(Reason::Stopping, "told to stop", None)),
        plain("allocation/db-1", waits(Reason::StillNeeded, "being taken", Some("attachment/data-n1"))),
        record(
            "attachment/data-n1",
            &[waits(Reason::CallFailed, "no", None)],
            claimed_by("db-1", AttachmentPhase::Detaching),
        ),
    ];
    let (path, _, text) = why("job/db", &cluster);
    assert_eq!(path, "job/db allocation/db-1 attachment/data-n1");
    assert!(text.contains("berth abandon attachment/data-n1"), "{text}");
    assert!(ask("job/other", &cluster).is_none());
}

#[test]
fn a_drain_that_is_held_back_leads_to_the_allocation_that_uses_up_the_budget() {
    let draining = of_type(ConditionType::Drained, waits(Reason::Draining, "1 remains", Some("allocation/db-0")));
    let cluster = [
        record("node/n1", &[ready(), draining], json!({})),
        plain("allocation/db-0", ready()),
        plain("job/db", waits(Reason::AllocationNotReady, "not ready", Some("allocation/db-1"))),
        plain("allocation/db-1", waits(Reason::CheckFailing, "refused", None)),
    ];
    assert_eq!(why("node/n1", &cluster).0, "node/n1 allocation/db-0 job/db allocation/db-1");
}

#[test]
fn each_different_cause_gets_a_chain() {
    let offline = of_type(ConditionType::Resized, waits(Reason::GrowsOffline, "attached", Some("attachment/data-n1")));
    let stranger = of_type(ConditionType::InSync, waits(Reason::UnknownAttachment, "i9", None));
    let cluster = [
        record("volume/data", &[ready(), offline, stranger], json!({})),
        record("attachment/data-n1", &[ready()], claimed_by("db-0", AttachmentPhase::Attached)),
        plain("allocation/db-0", ready()),
    ];
    let Answer { chains } = ask("volume/data", &cluster).unwrap();
    assert_eq!(
        chains.iter().flat_map(|chain| chain.reason).collect::<Vec<_>>(),
        [Reason::GrowsOffline, Reason::UnknownAttachment]
    );
    assert_eq!(chains[0].remedies[0].command.as_deref(), Some("berth rollout restart job/db"));
}

#[test]
fn a_missing_record_ends_the_chain_and_commands_name_its_namespace() {
    let cluster = [plain("volume/data", waits(Reason::SecretMissing, "no secret", Some("secret/storage/keys")))];
    let (_, _, text) = why("volume/data", &cluster);
    assert!(text.contains("secret/keys  does not exist"), "{text}");
    assert!(text.contains("berth create secret keys --from-file KEY=PATH --overwrite -n storage"), "{text}");
}

fn commands(name: &str, cluster: &[Object]) -> Vec<String> {
    let chains = ask(name, cluster).unwrap().chains;
    chains.into_iter().flat_map(|chain| chain.remedies).filter_map(|remedy| remedy.command).collect()
}

/// A job whose task was `{name: main, image: v1}` and now has `change`, with the version before.
fn changed_job(change: Value, conditions: &[Value]) -> (Vec<Object>, Name) {
    let old = json!({"name": "main", "image": "v1"});
    let mut new = old.clone();
    json_patch::merge(&mut new, &change);
    let spec = json!({"tasks": [new]});
    let version = serde_json::from_value::<JobSpec>(spec.clone()).unwrap().version();
    let job = record("job/db", conditions, json!({"spec": spec, "status": {"revision": 2}}));
    let owner = json!({"apiVersion": "berth.dev/v1", "kind": "Job", "name": "db", "uid": job.metadata().uid});
    let before = json!({
        "metadata": {"name": "db-old", "namespace": DEFAULT_NAMESPACE, "ownerReferences": [owner]},
        "spec": {"job": "db", "revision": 1, "version": "old", "tasks": [old]},
    });
    (vec![job, Object::deserialize_as(Kind::JobVersion, before).unwrap()], version)
}

#[test]
fn going_back_comes_first_if_the_change_may_be_the_cause_and_is_left_out_if_not() {
    let (image, env) = (json!({"image": "v2"}), json!({"env": {"A": "b"}}));
    let rolled_out = [of_type(ConditionType::Updated, ready())];
    for (reason, change, is_new_copy, conditions, is_offered) in [
        (Reason::CrashLoop, &env, true, &[][..], true),
        (Reason::CrashLoop, &env, false, &[], false),
        (Reason::CrashLoop, &env, true, &rolled_out, false),
        (Reason::CrashLoop, &json!({}), true, &[], false),
        (Reason::ImagePullFailed, &image, true, &[], true),
        (Reason::ImagePullFailed, &env, true, &[], false),
    ] {
        let (mut cluster, version) = changed_job(change.clone(), conditions);
        let version = if is_new_copy { version } else { "old".into() };
        cluster.push(record("allocation/db-0", &[waits(reason, "so", None)], json!({"spec": {"version": version}})));
        let place = commands("allocation/db-0", &cluster).iter().position(|it| it == "berth rollout undo job/db");
        assert_eq!(place, is_offered.then_some(0), "{reason} {change} {is_new_copy}");
    }
}

#[test]
fn a_rollout_without_a_node_is_undone_only_if_the_change_bears_on_placement() {
    let stalled = [waits(Reason::RolloutStalled, "no node can take copy 0", None)];
    for (change, is_offered) in [(json!({"resources": {"memory": "1Ti"}}), true), (json!({"image": "v2"}), false)] {
        let (cluster, _) = changed_job(change, &stalled);
        assert_eq!(why("job/db", &cluster).2.contains("rollout undo"), is_offered);
    }
}

fn node_in(name: &str, zone: &str, condition: Value) -> Object {
    let plugin = json!({"name": "disks", "healthy": true, "id": name, "topology": {"zone": zone}});
    record(name, &[condition], json!({"status": {"plugins": [plugin]}}))
}

fn disk_in(zone: &str, condition: Value, metadata: Value) -> Object {
    let status = json!({"externalId": "d1", "topology": [{"zone": zone}]});
    record("volume/data", &[condition], json!({"metadata": metadata, "status": status}))
}

#[test]
fn a_fence_is_offered_only_if_another_node_reaches_the_disk() {
    for (zone_of_other, is_offered) in [("x", true), ("y", false)] {
        let cluster = [
            disk_in("x", waits(Reason::Unreachable, "out of service", Some("node/n1")), json!({})),
            node_in("node/n1", "x", waits(Reason::NodeLost, "silent", None)),
            node_in("node/n2", zone_of_other, ready()),
        ];
        assert_eq!(commands("volume/data", &cluster) == ["berth fence n1"], is_offered);
    }
}

#[test]
fn only_a_record_that_is_being_undone_is_offered_for_abandoning() {
    let out_of_reach = |metadata| {
        let volume = disk_in("x", waits(Reason::NoController, "none", Some("plugin/disks")), metadata);
        why("volume/data", &[volume, plain("plugin/disks", ready())]).2
    };
    assert!(!out_of_reach(json!({})).contains("abandon"));
    let deleted = json!({"deletionTimestamp": Timestamp::default()});
    assert!(out_of_reach(deleted.clone()).contains("berth abandon volume/data"));

    let status = json!({"method": "CreateVolume", "lastError": "Internal: no such type"});
    let never_made = json!({"metadata": deleted, "status": status});
    let text = why("volume/data", &[record("volume/data", &[waits(Reason::CallFailed, "no", None)], never_made)]).2;
    assert!(text.contains("goes by itself") && !text.contains("abandon"), "{text}");
}

#[test]
fn a_bad_mount_leads_from_the_volume_to_the_job_that_has_it() {
    let fault = |on| waits(Reason::MountReadOnly, "read-only", on);
    let conditions = [fault(None), of_type(ConditionType::Mounted, fault(None))];
    let mut cluster = vec![
        plain("volume/data", fault(Some("attachment/data-n1"))),
        record("attachment/data-n1", &conditions, claimed_by("db-0", AttachmentPhase::Attached)),
        plain("allocation/db-0", fault(None)),
    ];
    assert_eq!(why("attachment/data-n1", &cluster).0, "attachment/data-n1 allocation/db-0");
    assert_eq!(commands("volume/data", &cluster), ["berth rollout restart job/db", "berth delete allocation/db-0"]);

    let doomed = of_type(ConditionType::VolumesKept, waits(Reason::VolumeBeingDeleted, "goes", Some("volume/data")));
    cluster.push(record(
        "job/db",
        &[waits(Reason::AllocationNotReady, "no", Some("allocation/db-0")), doomed],
        json!({}),
    ));
    assert_eq!(commands("job/db", &cluster), ["berth undelete volume/data"]);
}

#[test]
fn a_circle_of_waits_is_named() {
    let cluster = [
        plain("volume/a", waits(Reason::SourceNotReady, "b", Some("volume/b"))),
        plain("volume/b", waits(Reason::SourceNotReady, "a", Some("volume/a"))),
    ];
    assert!(why("volume/a", &cluster).2.contains("volume/b waits in turn for volume/a"));
}

#[test]
fn a_ready_record_is_one_line_unless_its_latest_change_is_unseen() {
    assert_eq!(why("job/db", &[plain("job/db", ready())]).2, "job/db  Ready  (0/0 ready)\n");
    let changed = record("job/db", &[ready()], json!({"metadata": {"generation": 2}}));
    assert!(why("job/db", &[changed]).2.contains("has not yet looked at the latest change"));
}

#[test]
fn every_reason_gets_a_remedy_on_the_kind_of_record_that_reports_it() {
    use Reason::{
        AllocationNotReady, Draining, Fenced, MassSilence, NeverJoined, NodeLost, NotRunYet, RollingOut, RunFailed,
        RunInProgress, VolumeNotReady,
    };
    for reason in Reason::ALL.iter().copied() {
        let name = match reason {
            NeverJoined | NodeLost | MassSilence | Fenced | Draining => "node/n1",
            AllocationNotReady | RollingOut | RunInProgress | RunFailed | NotRunYet => "job/db",
            Reason::Disarmed => "fencepolicy/all",
            _ => "allocation/db-0",
        };
        let on = (reason == VolumeNotReady).then_some("volume/data");
        let Answer { chains } = ask(name, &[plain(name, waits(reason, "so", on))]).unwrap();
        assert!(chains[0].cause.is_some() && !chains[0].remedies.is_empty(), "{reason}");
    }
}

fn in_general(template: &str) -> String {
    let spell = |word: &str, is_bare| match word {
        "record" | "other" | "undone" | "worked" => Some("KIND/NAME".into()),
        _ if is_bare => Kind::from_name(word).map(|_| word.to_uppercase()),
        _ => Kind::from_name(word).map(|_| format!("{word}/NAME")),
    };
    fill(template, spell).unwrap_or_else(|| panic!("{template} names no kind"))
}

#[test]
fn every_command_in_the_advice_parses() {
    for command in Reason::ALL.iter().flat_map(|reason| advice(*reason)).filter_map(|advice| advice.command) {
        let command = in_general(command).replace("NODE", "node-1");
        Arguments::try_parse_from(command.split(' ')).map(drop).unwrap_or_else(|error| panic!("{command}: {error}"));
    }
}

#[test]
fn the_troubleshooting_page_has_every_reason() {
    let mut reasons: Vec<_> = Reason::ALL.iter().copied().filter(|reason| *reason != Reason::AsWanted).collect();
    reasons.sort_by_key(ToString::to_string);
    let section = |reason: Reason| {
        let items = advice(reason).into_iter().map(|advice| match advice.command {
            Some(command) => format!("- {} `{}`\n", advice.text, in_general(command)),
            None => format!("- {}\n", advice.text),
        });
        format!("### {reason}\n\n{}\n\n{}", reason.meaning(), items.collect::<String>())
    };
    manual::check_part("troubleshooting.md", &reasons.into_iter().map(section).collect::<Vec<_>>().join("\n"));
}
