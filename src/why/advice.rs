//! What ends each wait. `berth why`, the live page and the troubleshooting page all read this.
//!
//! A command that ends the wait comes before those that only show more. If it is not always safe, its text says when it
//! is.

use crate::api::Reason;

/// One piece of advice. In its command, `{job}` stands for a record written as `job/db`, and `{job-name}` for its name
/// alone. A placeholder is a kind, `record` (the record that waits), `other` (the record that it waits for), `undone`
/// (the nearest record that could be abandoned) or `worked` (the nearest that has workers). Advice is left out if no
/// record is known for one of its placeholders.
#[derive(Clone, Copy)]
pub struct Advice {
    pub when: When,
    pub unless: &'static [When],
    pub text: &'static str,
    pub command: Option<&'static str>,
}

/// When a piece of advice applies. The manual prints all advice regardless, so each text must state its own condition.
#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Always,
    /// The record that waits is being deleted or detached.
    Leaving,
    /// The record that waits is held up by an undo that `berth abandon` would give up.
    Undoing,
    /// The record that waits is a Volume or Snapshot for which the storage has yet to make anything.
    Creating,
    /// It is being deleted, and must first learn what its failing creation has made.
    GivingUp,
    /// The driver is being asked to confirm a disk to adopt.
    Validating,
    /// The wait is for a volume to grow.
    Growing,
    /// The wait is for a volume to be attached.
    Attaching,
    /// The record that waits is a Volume whose deletion can still be taken back.
    CanUndelete,
    /// The job has a volume that is deleted as soon as its copy stops.
    LosesVolume,
    /// The cause lies in a Batch job's allocation.
    Batch,
    /// The allocation has run to its end without a fault.
    Succeeded,
    /// The job's latest change is not rolled out yet, and touches what fails.
    Changed,
    /// No node can take a copy of the job.
    Unplaced,
    /// A node that could end the wait is cordoned or drained. It is the `{node}`.
    Cordoned,
    /// A node that could end the wait is fenced. It is the `{node}`.
    Fenced,
    /// The node's machine is going down.
    ShuttingDown,
    /// What waits can be served only by the lost node.
    NowhereElse,
    /// The disk can be reached only from some nodes, and none of them is in service.
    Stranded,
    /// A task last exited for lack of memory.
    OutOfMemory,
    /// Only a finalizer that is not Berth's keeps the record from being removed.
    Finalizers,
    /// The node's attachments include one whose plugin has an attach step, and says `onNodeLoss: Wait`.
    CouldDetach,
    /// The record that waits is a Transfer or a Backup.
    Ended,
    /// The record that waits is a Volume that a Transfer or a Backup has made for its own use.
    Temporary,
    /// A Transfer is among the records that wait.
    ForTransfer,
    /// The node has attachments.
    HoldsVolumes,
    /// A FencePolicy has tried to check or switch the node.
    HasFencePolicy,
    /// Berth has set the node's fence.
    FencedByPolicy,
}

const fn say(text: &'static str) -> Advice {
    Advice { when: When::Always, unless: &[], text, command: None }
}

const fn run(text: &'static str, command: &'static str) -> Advice {
    Advice { command: Some(command), ..say(text) }
}

impl Advice {
    const fn when(self, when: When) -> Self {
        Self { when, ..self }
    }

    const fn unless(self, unless: &'static [When]) -> Self {
        Self { unless, ..self }
    }
}

/// A restart does not replace a Batch job's copy, and it would let a volume that is being deleted go.
const fn restart(text: &'static str) -> Advice {
    run(text, "berth rollout restart {job}").unless(&[When::Batch, When::LosesVolume])
}

const TASK_LOGS: Advice = run("Read what the task has written:", "berth logs {allocation} --tail 50");
const INSTANCE_LOGS: Advice = run("Read what the plugin has written:", "berth logs {allocation} --tail 50");
const PLUGIN_LOGS: Advice = run("Find the plugin's instances, whose logs say more:", "berth describe {plugin}");
const EVENTS: Advice = run("See what has happened to it:", "berth describe {record}");
const UNDO_ROLLOUT: Advice =
    run("If the job's latest change caused it, go back to the version before:", "berth rollout undo {job}")
        .when(When::Changed)
        .unless(&[When::Stranded]);
const ABANDON: Advice =
    run("If the undo can never succeed, check the storage by hand and give it up:", "berth abandon {record}")
        .when(When::Undoing);
const FENCE: Advice = run(
    "If the machine is off, or cut off from its storage, say so. Its work then moves, with each volume that another node can reach:",
    "berth fence {node-name}",
)
.unless(&[When::NowhereElse]);
const UNCORDON: Advice =
    run("If the node that it needs is cordoned or drained, and may take work again:", "berth uncordon {node-name}")
        .when(When::Cordoned);
const UNFENCE: Advice =
    run("If the node that it needs is fenced, and the machine is back:", "berth unfence {node-name}")
        .when(When::Fenced);
const COMPARE_NODES: Advice = run(
    "If no node can take a copy, the message counts the nodes by what rules them out. Compare them with the job:",
    "berth get nodes -o wide --show-labels",
)
.when(When::Unplaced);
const REPLACE_COPY: Advice = run("To mount it afresh for one copy, replace that copy:", "berth delete {allocation}")
    .unless(&[When::LosesVolume]);
const KEEP_VOLUME_FIRST: Advice =
    say("If a volume of the job is being deleted, a restart lets it go. Take that back first, with `berth undelete`.")
        .when(When::LosesVolume);
const CORRECT_CREATION: Advice =
    say("If a new disk or snapshot was asked for wrongly, correct the record and apply it again, or delete it.")
        .when(When::Creating)
        .unless(&[When::Leaving]);
const AWAIT_GIVING_UP: Advice = say(
    "If it was deleted while its creation fails, it goes by itself after about 16 s of errors. A `MayRemain` warning names what the storage may have kept.",
)
.when(When::GivingUp);
const TAKE_BACK_GROWTH: Advice =
    say("To take back a growth that fails, lower `spec.capacity` as far as `status.capacity`, and apply again.")
        .when(When::Growing);
const SKIP_VALIDATION: Advice = say(
    "If the disk to adopt exists and the driver wrongly denies it, set the Volume's annotation `berth.dev/skip-validation` to `\"true\"`.",
)
.when(When::Validating);
const MOVED_SERVER: Advice =
    say("If the storage's server has moved, put its new address in the Volume's `spec.context`, and apply again.")
        .unless(&[When::Leaving]);

const ASK_OTHERWISE: Advice = run(
    "If a Transfer names a node or a source that is mistyped or gone, delete it, and ask again:",
    "berth delete {transfer}",
)
.when(When::ForTransfer);
const REFRESH: Advice = run("Once the cause is mended, try the repository at once:", "berth refresh {repository}");
const WORKER_LOGS: Advice = run("Read what the worker has written:", "berth logs {worked} --tail 50");
const ASK_AGAIN: Advice =
    say("A Transfer or a Backup that has failed has changed nothing, and is not repeated. Delete it, and ask again.")
        .when(When::Ended);

pub fn advice(reason: Reason) -> Vec<Advice> {
    use Reason::{
        AgentFailing, AllocationNotReady, AsWanted, CallFailed, CallInProgress, CheckFailing, ClonedAgent, CrashLoop,
        DiskTaken, Draining, DriverWarns, Fenced, FencedButHeard, Finished, GrowsOffline, GrowsOnNode,
        IdentityMismatch, ImagePullFailed, MassSilence, MountDead, MountFailed, MountHung, MountReadOnly, Mounting,
        NeverJoined, NoController, NodeLost, NodePluginUnavailable, NotRunYet, OrderUnreadable, OwnPluginVolume,
        PeerTooOld, PluginMissing, PluginStarting, PluginUnhealthy, PullingImage, Recovering, Refused, Retiring,
        RollingOut, RolloutStalled, RunFailed, RunInProgress, RunsSkipped, SecretMissing, Settling, SharedFolder,
        SnapshotPending, SnapshotsOverdue, SourceNotReady, StartFailed, Starting, StatsFailing, StillNeeded, Stopping,
        TaskBlocked, TaskRecordUnreadable, UnknownAttachment, Unplaceable, Unreachable, Unrecognized,
        VolumeBeingDeleted, VolumeInUse, VolumeMissing, VolumeNameTaken, VolumeNotReady, WaitingForAgent,
        WaitingForAttachment, WaitingForConsumers, WaitingForFirstUse, WaitingForPredecessor, WaitingForUnmount,
        WrongPlace,
    };
    match reason {
        AsWanted => vec![say("There is nothing to do.")],
        Recovering => vec![
            run("Start the agent on each node that is not ready:", "berth get nodes"),
            say("Declare each machine that is gone for good with `berth fence`."),
        ],
        StillNeeded => vec![
            say("The deletion is accepted, and completes by itself once nothing needs the record.").unless(&[When::Finalizers]),
            run("If a volume was deleted by mistake, take that back:", "berth undelete {record}").when(When::CanUndelete),
            run("If the record is meant to go and a job holds it, take the mount out of that job, or stop the job:", "berth scale {job} --replicas 0"),
            run("See what still needs it:", "berth describe {other}"),
            say("Whoever added an entry to `metadata.finalizers` must remove it.").when(When::Finalizers),
        ],
        Unplaceable => vec![
            ASK_OTHERWISE,
            UNCORDON,
            UNFENCE,
            UNDO_ROLLOUT,
            COMPARE_NODES,
            say("Add a node, or relax the job's `nodeSelector`, `spread`, `resources` or `ports`.").unless(&[When::Stranded]),
            say("A volume that is local to one node can be used only when that node is back in service. If the node is gone for good, `berth restore` with `--from backup/NAME` and `--to-node` brings the volume back elsewhere.").when(When::Stranded),
            run("If it names a plugin, that plugin's job must run on the node too:", "berth describe {plugin}"),
        ],
        AllocationNotReady => vec![run("See how far each copy has come:", "berth describe {job}")],
        RollingOut => vec![run("It goes on by itself, `maxUnavailable` copies at a time:", "berth rollout status {job}")],
        RolloutStalled => vec![
            UNCORDON,
            UNFENCE,
            UNDO_ROLLOUT,
            COMPARE_NODES,
            TASK_LOGS,
            say("It goes on by itself once the new copies can run. If the fault is in the job, correct it and apply it again."),
        ],
        VolumeNameTaken => vec![say(
            "Rename this job or its volume template, so that `JOB-TEMPLATE` differs from the other's, and apply it again.",
        )],
        OwnPluginVolume => vec![say("Take the mount out of the plugin's job. Use `hostMounts`, or another plugin's volume.")],
        RunInProgress => vec![run("It ends by itself. Follow it:", "berth logs {job} -f")],
        RunFailed => vec![
            run("Once the cause is mended, start another run:", "berth run {job}"),
            run("Read what the tries have written:", "berth logs {job} --tail 50"),
            run("After a deadline, read their last lines:", "berth logs {job} --stopped"),
        ],
        NotRunYet => vec![run("Wait for the schedule, or start a run now:", "berth run {job}")],
        WaitingForAgent => vec![
            say("It ends in moments. If it lasts, read the log of the node's agent."),
            run("See whether the node is heard:", "berth describe {node}"),
        ],
        VolumeMissing => vec![
            say("Apply a Volume of that name in the same namespace, or correct the name."),
            run("See which volumes there are:", "berth get volumes"),
        ],
        VolumeNotReady => vec![run("It goes on once the volume is ready. See how far that has come:", "berth describe {volume}")],
        VolumeInUse => vec![
            run("It goes on once the holder lets go. To stop the holder's job:", "berth scale {job} --replicas 0"),
            say("Copies that each need a disk should use `volumeTemplates`. To share one disk, it needs another `accessMode`."),
        ],
        WaitingForAttachment => vec![run("It goes on once the plugin has attached the volume:", "berth get attachments")],
        Mounting => vec![
            say("It ends when the plugin answers, or after `timeouts.default` of its Plugin. Formatting a large disk can take minutes."),
            PLUGIN_LOGS,
        ],
        MountFailed => vec![
            say("The error is the plugin's own. Mend what it names, and the call is repeated by itself."),
            say("If it names no cause, check the volume's `fsType`, `mountFlags`, `secret` and `nodeSecret`, and what the driver needs on the node.").unless(&[When::Leaving]),
            MOVED_SERVER,
            PLUGIN_LOGS,
            run("If an unmount can never succeed, check the node by hand and give it up:", "berth abandon {attachment}")
                .when(When::Undoing),
        ],
        NodePluginUnavailable => vec![
            ASK_OTHERWISE,
            say("A job with `csiPlugin.type` Node or Monolith must run on this node. Check its `nodeSelector`, and that the node is within the volume's topology."),
            PLUGIN_LOGS,
        ],
        WaitingForPredecessor => vec![run("It starts once the other has exited, within that one's `stopTimeout`:", "berth describe {other}"), EVENTS],
        PullingImage => vec![run("It ends by itself. The events show the progress:", "berth describe {allocation}")],
        ImagePullFailed => vec![
            UNDO_ROLLOUT,
            say("Check the task's `image`, and that the node reaches the registry. A private registry needs a `pullSecret`."),
        ],
        SecretMissing => vec![
            run("Create the Secret, or add the key to it:", "berth create secret {secret-name} --from-file KEY=PATH --overwrite"),
            say("Or correct its name where it is used."),
            UNDO_ROLLOUT,
        ],
        Starting => vec![say("It ends once the init tasks have finished and the readiness checks pass."), TASK_LOGS],
        StartFailed => vec![
            UNDO_ROLLOUT,
            say("If the message names a mistake in the task, correct it and apply the job again. If it names a fault of the node or of a volume, mend that, and the start is repeated."),
        ],
        CrashLoop => vec![
            UNDO_ROLLOUT,
            TASK_LOGS,
            run("If it is running again just now, read the run before:", "berth logs {allocation} --previous --tail 50"),
            say("If it ran out of memory, raise `resources.memory`.").when(When::OutOfMemory),
        ],
        CheckFailing => vec![
            UNDO_ROLLOUT,
            TASK_LOGS,
            say("Check that the task's `readiness` and `liveness` name the right port, path or command."),
        ],
        Finished => vec![
            run("If a Batch job's run has failed, mend the cause, and start another:", "berth run {job}")
                .when(When::Batch)
                .unless(&[When::Succeeded]),
            TASK_LOGS,
        ],
        Stopping => vec![
            say("A task gets its `stopSignal`, and is killed after its `stopTimeout`. Its volumes come off after that."),
            TASK_LOGS,
        ],
        Retiring => vec![
            say("It exits by itself once its volumes are off and its disks are deleted, or another instance can take over."),
            run("To take a volume off, stop the job that uses it:", "berth scale {job} --replicas 0"),
            run("See what depends on it:", "berth describe {other}"),
        ],
        PluginMissing => vec![
            say("Apply a Job with a task whose `csiPlugin.name` is this plugin, and whose `count` or `nodeSelector` gives it a copy. Or correct the Volume's `plugin`."),
            run("See which plugins there are:", "berth get plugins"),
        ],
        PluginStarting => vec![say("The driver must listen on the socket in `$CSI_ENDPOINT`, and answer Probe."), INSTANCE_LOGS],
        PluginUnhealthy => vec![
            run("It is restarted after `timeouts.start` of its Plugin. If it hangs, replace it now:", "berth delete {allocation}")
                .unless(&[When::Leaving]),
            INSTANCE_LOGS,
        ],
        NoController => vec![
            UNCORDON,
            UNFENCE,
            say("If the disk is yet to be made, and no node is in the place that the message names, correct `spec.topology`.").when(When::Creating),
            say("If the disk is local to one node, bring that node back into service, with the plugin running on it.").when(When::Stranded),
            run("If that node is gone for good, give up on what is owed there:", "berth abandon {undone}").when(When::Stranded),
            run("Run or scale up a job with `csiPlugin.type` Controller. The work then goes on by itself:", "berth describe {plugin}")
                .unless(&[When::Stranded]),
            say("If the driver is meant to run without a controller, set `attachRequired: false` in its Plugin.").unless(&[When::Stranded]),
        ],
        WaitingForFirstUse => vec![say("Nothing is wrong. Apply a job that mounts it, or set `createOn: Apply` to make the disk now.")],
        SourceNotReady => vec![
            ASK_OTHERWISE,
            say("Create the Snapshot, Backup or Volume that `spec.source` names, in the same namespace, or correct the name."),
            run("See which there are:", "berth get snapshots,backups,volumes"),
        ],
        DiskTaken => vec![
            say("Correct `spec.externalId`, or use the record that has it."),
            run("To move the disk here, make sure that the other says `reclaim: Retain`, and then delete that one:", "berth describe {other}"),
        ],
        CallInProgress => vec![say("It ends when the plugin answers, or at the deadline in `timeouts` of its Plugin."), PLUGIN_LOGS],
        CallFailed => vec![
            say("The error is the plugin's own. Mend what it names; a change to the record, its Secret or its Plugin brings the next try forward. If the storage is only slow, raise `timeouts` of the Plugin."),
            CORRECT_CREATION,
            AWAIT_GIVING_UP,
            TAKE_BACK_GROWTH,
            SKIP_VALIDATION,
            MOVED_SERVER.when(When::Attaching),
            PLUGIN_LOGS,
            ABANDON,
        ],
        Refused => vec![
            say("Change the field that the message names, and apply again."),
            say("If that field cannot change, delete the record and make another.").unless(&[When::Leaving, When::Creating, When::Growing, When::Validating, When::Attaching]),
            TAKE_BACK_GROWTH,
            SKIP_VALIDATION,
            run("See what the plugin can do:", "berth describe {plugin}"),
            ABANDON,
        ],
        Settling => vec![say("It ends by itself at the time of the next try. Shorter `timeouts` in the Plugin make such waits shorter.")],
        WaitingForUnmount => vec![
            run("It ends once the node's tasks have exited and its plugin has unmounted. If it lasts, read the agent's log, and see:", "berth describe {node}"),
            ABANDON,
        ],
        GrowsOffline => vec![
            KEEP_VOLUME_FIRST,
            restart("Restart the job that uses the volume. The disk grows between the stop and the start:"),
            say("If a Batch job has it, it grows once that run has ended.").when(When::Batch),
            say("If several jobs share it, stop them all for a moment."),
        ],
        GrowsOnNode => vec![say("It ends by itself on the node that has the volume mounted, or when a job next mounts it.")],
        SnapshotPending => vec![say("It ends by itself when the storage has finished. Berth asks again at the time of the next try.")],
        UnknownAttachment => vec![say(
            "Find out what uses the disk on that machine, and detach it with the storage's own tools. Berth never detaches what it did not attach.",
        )],
        NeverJoined => vec![
            ASK_OTHERWISE,
            run("Start an agent under this name:", "berth agent --name {node-name} --server URL --token-file FILE --data-dir DIR"),
            run("If there is no such machine, remove the record:", "berth delete {node}").unless(&[When::ForTransfer]),
        ],
        NodeLost => vec![
            say("Bring the machine or its agent back, and it carries on where it was."),
            run("If the message says that it cannot be switched off, mend what it names. That is tried again by itself:", "berth get fencepolicies -o wide").when(When::HasFencePolicy),
            run("If it says that the policy is disarmed, and the maintenance is over:", "berth arm").when(When::HasFencePolicy),
            FENCE,
            say("If no other node matches the job and reaches its disks, a fence moves nothing.").when(When::NowhereElse),
            say("Never fence a machine that may still be writing: its volumes would get a second writer.").when(When::HoldsVolumes),
            say("If this storage's detach really cuts a node off, `onNodeLoss: Detach` in the Plugin moves volumes without a fence, after `detachAfter`.")
                .when(When::CouldDetach)
                .unless(&[When::NowhereElse]),
        ],
        MassSilence => vec![
            run("Check the network between the controllers and the nodes. All goes on when they return:", "berth get nodes"),
            FENCE,
        ],
        Fenced => vec![
            say("If a FencePolicy has fenced it, turn the machine on or mend its network. The fence is then lifted by itself.").when(When::FencedByPolicy),
            run("When the machine is back, let it take work again:", "berth unfence {node-name}").unless(&[When::FencedByPolicy]),
            run("If it is gone for good, remove the record:", "berth delete {node}").unless(&[When::Leaving]),
        ],
        Draining => vec![
            say("It goes on by itself: each job's copies within its `maxUnavailable`, then their volumes, then the plugins."),
            run("A Batch job's copy is left to finish. To stop it instead:", "berth delete {allocation}").when(When::Batch),
            run("To call the drain off:", "berth uncordon {node-name}"),
        ],
        FencedButHeard => vec![
            say("Each volume moves once the node has let go of it. The node reads `Fenced` once it is turned off."),
            run("If the fence was a mistake, lift it:", "berth unfence {node-name}"),
        ],
        ClonedAgent => vec![
            say("If it is a copy, stop its agent and its tasks, and start it with an empty data folder and a `--name` of its own."),
            run("If the data folder was moved, and no task of the node runs anywhere, wait until the node is lost, and let it take the name:", "berth fence {node-name}"),
        ],
        TaskRecordUnreadable => vec![
            say("The task may still run, so it is not started again and its volumes stay mounted."),
            say("On the node, remove the cause that the message names. The agent then finds the run by itself."),
            say("If the record cannot be mended, delete that file. The agent rebuilds it from the running task."),
        ],
        OrderUnreadable => vec![run("Upgrade the node's agent. See which release each node runs:", "berth get nodes -o wide")],
        PeerTooOld => vec![say("Upgrade the agent or controller that the message names. The work then goes on by itself.")],
        Unrecognized => vec![say("Follow the message, or ask again with a `berth` as new as the controllers.")],
        IdentityMismatch => vec![
            say("If it is another driver, put the right one back, and give the other a `csiPlugin.name` of its own."),
            UNDO_ROLLOUT,
            say("If the same driver, with the same disks, was only renamed, set the annotation `berth.dev/provider` of its Plugin to the new name."),
            say("If two nodes have one id, correct the driver's arguments, for instance with `$(BERTH_NODE)`. If a node's id has changed, restart the jobs whose volumes were attached under the old one."),
            PLUGIN_LOGS,
        ],
        AgentFailing => vec![
            say("If the machine is shutting down, let it finish. Its work starts again after the boot.").when(When::ShuttingDown),
            say("On the node, mend what the message names. If the disk of the agent's data folder is full, free some space there. The node then takes work again by itself.")
                .unless(&[When::ShuttingDown]),
            say("If it cannot be mended, turn the machine off. Once the node reads `NodeLost`, it can be fenced.")
                .unless(&[When::ShuttingDown]),
        ],
        Unreachable => vec![
            UNCORDON,
            UNFENCE,
            say("It ends by itself once a node that can reach it is in service, and runs the plugin."),
            run("See which nodes there are:", "berth get nodes -o wide"),
            run("If that node is gone for good with its disks, fence it, and bring the volume back from a backup:", "berth restore {volume} --from backup/BACKUP --to-node NODE").unless(&[When::Cordoned, When::Temporary]),
            say("If it is a Transfer's new disk, delete the Transfer, and ask again with `--to-node` and a node that is in service.").when(When::Temporary),
        ],
        WrongPlace => vec![
            say("To keep the disk where it is, change the Volume's `topology` to the place that the message names, and apply again."),
            run("If it must be elsewhere, move it. Some drivers make a copy only beside its source:", "berth move {volume} --to-node NODE"),
        ],
        MountDead => vec![
            say("It ends by itself: the tasks are stopped, the volume is mounted afresh, and they start again."),
            say("If it happens whenever the plugin restarts, set `restartConsumers: true` in its Plugin."),
            PLUGIN_LOGS,
        ],
        MountHung => vec![
            say("Bring the storage back, or the network to it. The mount then goes on by itself."),
            MOVED_SERVER,
            KEEP_VOLUME_FIRST,
            restart("If the storage answers and the mount still hangs, mount it afresh:"),
            REPLACE_COPY,
            PLUGIN_LOGS,
        ],
        MountReadOnly => vec![
            say("Find the cause in the node's kernel log. It is often a full pool, or storage that was out of reach."),
            KEEP_VOLUME_FIRST,
            restart("Once the cause is gone, mount the volume afresh:"),
            REPLACE_COPY,
        ],
        TaskBlocked => vec![
            say("No signal ends such a task. It exits once the storage answers, so bring that back, or abort the mount on the node with `umount -f`."),
            say("If something has frozen the file system, thaw it with `fsfreeze --unfreeze`."),
            say("If none of that helps, reboot the machine. The task's volumes stay there until then, since it may still write."),
        ],
        DriverWarns => vec![
            say("Mend what the driver names. The warning goes at the next measurement that finds nothing wrong."),
            KEEP_VOLUME_FIRST,
            restart("If the fault is in the mount, mount the volume afresh:"),
            PLUGIN_LOGS,
        ],
        StatsFailing => vec![
            say("The volume may work all the same. The warning goes at the next measurement that succeeds."),
            KEEP_VOLUME_FIRST,
            restart("If the driver has lost track of the mount, mount the volume afresh:"),
            PLUGIN_LOGS,
        ],
        SnapshotsOverdue => vec![
            run("If the storage will never finish the snapshot, delete it. The next is then taken on time:", "berth delete {snapshot}"),
            say("If snapshots only take longer than the schedule allows, make `snapshots.cron` less frequent."),
            run("See which are unfinished:", "berth get snapshots"),
        ],
        RunsSkipped => vec![
            run("If the run's copy hangs, replace it. The schedule goes on once the run has ended:", "berth delete {allocation}")
                .unless(&[When::LosesVolume]),
            TASK_LOGS,
            say("If runs only take longer than the schedule allows, make `schedule.cron` less frequent."),
        ],
        VolumeBeingDeleted => vec![
            run("To keep the volume and its data, take the deletion back:", "berth undelete {volume}"),
            say("If it is meant to go, stop the job or take the mount out of it. The deletion then completes."),
        ],
        WaitingForConsumers => vec![
            say("It goes on by itself once the job that the message names can spare a copy. A higher `update.maxUnavailable` in that job lets it spare more.").unless(&[When::Batch]),
            say("A Batch job's copy is left to finish, and the upgrade then goes on by itself.").when(When::Batch),
            run("See how far that copy has come:", "berth describe {allocation}"),
        ],
        Reason::Working => vec![
            run("It goes on by itself. Follow the worker:", "berth logs {allocation} -f"),
            run("To cancel a Transfer, delete it before its switch. The job then runs on as it was:", "berth delete {transfer}"),
            EVENTS,
        ],
        Reason::Transferring => vec![
say("Nothing need be done. A Transfer holds back a volume's users only for its last round and its switch."),
            run("See how far it has come:", "berth describe {transfer}"),
            run("To cancel the Transfer, and go on with the old disk:", "berth delete {transfer}"),
        ],
        Reason::RepositoryNotReady => vec![
            say("If the Repository does not exist, apply it or correct its name. Otherwise it goes on once the Repository's upkeep has ended."),
            run("See which repositories there are:", "berth get repositories"),
        ],
        Reason::RepositoryUnreachable => vec![
            say("Check the Repository's `url`, the keys in its Secret, and that every node reaches it. A folder must be the same one on every node."),
            REFRESH,
            WORKER_LOGS,
            ASK_AGAIN,
        ],
        Reason::RepositoryLocked => vec![
            say("If the message names a lost node, leave the lock alone. Bring the node back, or fence it once it is off."),
            say("Otherwise, let the program that the message names finish. If it is dead, run `restic unlock --remove-all` while nothing else uses the repository."),
            REFRESH,
            ASK_AGAIN,
        ],
        Reason::WrongPassword => vec![
            say("Put the repository's password in the key `RESTIC_PASSWORD` of the Repository's Secret. It is then tried at once."),
            run("See which Secret that is:", "berth describe {repository}"),
            ASK_AGAIN,
        ],
        Reason::ProgramMissing => vec![
            say("Install the program on the node that the message names, in the PATH of its agent. For restic, an `image` in the Repository does too."),
            REFRESH,
            ASK_AGAIN,
        ],
        Reason::NoSpace => vec![
            say("If the new disk is too small, ask for a larger `capacity`, or for a node whose pool has room."),
            say("If the repository is full, enlarge it, or delete backups with `berth delete --with-data`."),
            ASK_AGAIN,
        ],
        Reason::BackupDamaged => vec![
            run("Use another backup, and take a new one if the volume is well:", "berth get backups"),
            say("Run `restic check --read-data` on the repository, since backups share data. restic's manual says how to repair it."),
            WORKER_LOGS,
        ],
        Reason::WorkFailed => vec![WORKER_LOGS, ASK_AGAIN, EVENTS],
        Reason::BackupsOverdue => vec![
            run("If the backup will never finish, delete it. The next is then taken on time:", "berth delete {backup}"),
            say("If backups only take longer than the schedule allows, make `backups.cron` less frequent."),
        ],
        Reason::Pausing => vec![say("It ends once the task's `quiesce` commands have run, or after their `timeout`.")],
        Reason::NotPaused => vec![
            say("The data is as after a power cut, which most databases recover from. Mend the task's `quiesce.before`, or raise its `timeout`, and take another."),
        ],
        Reason::SwitchFailed => vec![
            say("Mend what the message names: the policy's `options`, its Secret, a node's label, or the device. A change to a record is tried at once, and anything else within a minute."),
            say("The fence agent runs on the other nodes, so install it on each, and let each reach the device."),
            run("See the policies:", "berth get fencepolicies -o wide"),
        ],
        Reason::SwitchReadsOff => vec![
            say("The policy's `options` probably name another machine's plug. Correct them, or the label that they use. The switch is believed again once it reads on."),
        ],
        Reason::WatchdogUnusable => vec![
            say("On the node, mend what the message names. `modprobe softdog` gives any machine a watchdog. The agent looks again within 10 s."),
            say("If the node cannot have one, leave it out with the policy's `nodeSelector`."),
        ],
        Reason::NoNodes => vec![run("Compare the policy's `nodeSelector` with the nodes:", "berth get nodes --show-labels")],
        Reason::Disarmed => vec![run("Once the maintenance is over, let it fence nodes again:", "berth arm {fencepolicy-name}")],
        Reason::LeaseLapsed => vec![
            say("It ends by itself once the node has renewed its lease. If it lasts, the controllers cannot write to their store."),
            run("See whether they have a quorum:", "berth get controllers"),
        ],
        Reason::VolumeNotLocal => vec![
            say("The job runs as usual, but waits for a leader after a reboot. Take `startOffline` out, or give the job volumes that are local to its node."),
        ],
        SharedFolder => vec![
            say("Set the Volume's `reclaim` to `Retain`. The record then goes and the folder stays; remove by hand the files that nobody needs."),
            say("If the message names retained data that you no longer need, remove the Volume's annotation `berth.dev/shares-folder-with` instead."),
        ],
    }
}
