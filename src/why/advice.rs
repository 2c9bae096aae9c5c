//! What ends each wait. `berth why`, the live page and the troubleshooting page all read this.

use crate::api::Reason;

/// One piece of advice. In its command, `{job}` stands for a record written as `job/db`, and `{job-name}` for its name
/// alone. A placeholder is a kind, `record` (the record that waits) or `other` (the record that it waits for). Advice
/// is left out if no record is known for one of its placeholders.
#[derive(Clone, Copy)]
pub struct Advice {
    pub when: When,
    pub text: &'static str,
    pub command: Option<&'static str>,
}

/// When a piece of advice applies. The manual prints all advice regardless, so each text must state its own condition.
#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Always,
    /// The record that waits is being deleted or detached.
    Undoing,
    /// The cause lies in a Batch job's allocation.
    Batch,
    /// The job has an earlier version.
    Changed,
    /// A task last exited for lack of memory.
    OutOfMemory,
    /// Only a finalizer that is not Berth's keeps the record from being removed.
    Finalizers,
    /// The node's attachments include one whose plugin has an attach step, and says `onNodeLoss: Wait`.
    CouldDetach,
    /// The node has attachments.
    HoldsVolumes,
}

const fn say(text: &'static str) -> Advice {
    Advice { when: When::Always, text, command: None }
}

const fn run(text: &'static str, command: &'static str) -> Advice {
    Advice { command: Some(command), ..say(text) }
}

impl Advice {
    const fn when(self, when: When) -> Self {
        Self { when, ..self }
    }
}

const TASK_LOGS: Advice = run("Read what the task has written:", "berth logs {allocation} --tail 50");
const INSTANCE_LOGS: Advice = run("Read what the plugin has written:", "berth logs {allocation} --tail 50");
const PLUGIN_LOGS: Advice = run("Find the plugin's instances, whose logs say more:", "berth describe {plugin}");
const EVENTS: Advice = run("See what has happened to it:", "berth describe {record}");
const UNDO_ROLLOUT: Advice =
    run("If a change to the job caused it, go back to the version before:", "berth rollout undo {job}")
        .when(When::Changed);
const ABANDON: Advice =
    run("If the undo can never succeed, check the storage by hand and give it up:", "berth abandon {record}")
        .when(When::Undoing);
const FENCE: Advice = run(
    "If the machine is off, or cut off from its storage, say so. Its work then moves, with each volume that another node can reach:",
    "berth fence {node-name}",
);

pub fn advice(reason: Reason) -> Vec<Advice> {
    use Reason::{
        AllocationNotReady, AsWanted, CallFailed, CallInProgress, CheckFailing, ClonedAgent, CrashLoop, DiskTaken,
        Draining, Fenced, FencedButHeard, Finished, GrowsOffline, GrowsOnNode, IdentityMismatch, ImagePullFailed,
        MassSilence, MountFailed, Mounting, NeverJoined, NoController, NodeLost, NodePluginUnavailable, NotRunYet,
        OrderUnreadable, OwnPluginVolume, PeerTooOld, PluginMissing, PluginStarting, PluginUnhealthy, PullingImage,
        Recovering, Refused, Retiring, RollingOut, RolloutStalled, RunFailed, RunInProgress, SecretMissing, Settling,
        SharedFolder, SnapshotPending, SourceNotReady, StartFailed, Starting, StillNeeded, Stopping,
        TaskRecordUnreadable, UnknownAttachment, Unplaceable, Unrecognized, VolumeInUse, VolumeMissing,
        VolumeNameTaken, VolumeNotReady, WaitingForAgent, WaitingForAttachment, WaitingForFirstUse,
        WaitingForPredecessor, WaitingForUnmount,
    };
    match reason {
        AsWanted => vec![say("There is nothing to do.")],
        Recovering => vec![
            run("Start the agent on each node that is not ready:", "berth get nodes"),
            say("Declare each machine that is gone for good with `berth fence`."),
        ],
        StillNeeded => vec![
            say("The deletion is accepted, and completes by itself once nothing needs the record."),
            run("If a job holds it, take the mount out of that job, or stop the job:", "berth scale {job} --replicas 0"),
            run("See what still needs it:", "berth describe {other}"),
            say("Whoever added an entry to `metadata.finalizers` must remove it.").when(When::Finalizers),
        ],
        Unplaceable => vec![
            run("The message counts the nodes by what rules them out. Compare them with the job:", "berth get nodes -o wide --show-labels"),
            say("Bring a node back with `berth uncordon` or `berth unfence`, add one, or relax the job's `nodeSelector`, `spread`, `resources` or `ports`. A volume that is local to one node can be used only when that node is back in service."),
            run("If it names a plugin, that plugin's job must run on the node too:", "berth describe {plugin}"),
        ],
        AllocationNotReady => vec![run("See how far each copy has come:", "berth describe {job}")],
        RollingOut => vec![run("It goes on by itself, `maxUnavailable` copies at a time:", "berth rollout status {job}")],
        RolloutStalled => vec![say("Correct the job and apply it again."), UNDO_ROLLOUT],
        VolumeNameTaken => vec![say(
            "Rename this job or its volume template, so that `JOB-TEMPLATE` differs from the other's, and apply it again.",
        )],
        OwnPluginVolume => vec![say("Take the mount out of the plugin's job. Use `hostMounts`, or another plugin's volume.")],
        RunInProgress => vec![run("It ends by itself. Follow it:", "berth logs {job} -f")],
        RunFailed => vec![
            run("Read what the tries have written:", "berth logs {job} --tail 50"),
            run("Mend the cause, and start another run:", "berth run {job}"),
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
            say("The error is the plugin's own, and the call is repeated. Check the volume's `fsType`, `mountFlags` and `secret`, and what the driver needs on the node."),
            PLUGIN_LOGS,
            run("If an unmount can never succeed, check the node by hand and give it up:", "berth abandon {attachment}")
                .when(When::Undoing),
        ],
        NodePluginUnavailable => vec![
            say("A job with `csiPlugin.type` Node or Monolith must run on this node. Check its `nodeSelector`, and that the node is within the volume's topology."),
            PLUGIN_LOGS,
        ],
        WaitingForPredecessor => vec![run("It starts once the other has exited, within that one's `stopTimeout`:", "berth describe {other}"), EVENTS],
        PullingImage => vec![run("It ends by itself. The events show the progress:", "berth describe {allocation}")],
        ImagePullFailed => vec![
            say("Check the task's `image`, and that the node reaches the registry. A private registry needs a `pullSecret`."),
            UNDO_ROLLOUT,
        ],
        SecretMissing => vec![
            run("Create the Secret, or add the key to it:", "berth create secret {secret-name} --from-file KEY=PATH --overwrite"),
            say("Or correct its name where it is used."),
        ],
        Starting => vec![say("It ends once the init tasks have finished and the readiness checks pass."), TASK_LOGS],
        StartFailed => vec![
            say("Correct what the message names, such as the task's `command`, `user` or `ports`, and apply the job again."),
            UNDO_ROLLOUT,
        ],
        CrashLoop => vec![
            TASK_LOGS,
            run("If it is running again just now, read the run before:", "berth logs {allocation} --previous --tail 50"),
            say("If it ran out of memory, raise `resources.memory`.").when(When::OutOfMemory),
            UNDO_ROLLOUT,
        ],
        CheckFailing => vec![TASK_LOGS, say("Check that the task's `readiness` and `liveness` name the right port, path or command."), UNDO_ROLLOUT],
        Finished => vec![TASK_LOGS, run("To run a Batch job again:", "berth run {job}").when(When::Batch)],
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
            INSTANCE_LOGS,
            run("It is restarted after `timeouts.start` of its Plugin. To replace it now:", "berth delete {allocation}"),
        ],
        NoController => vec![
            run("Run or scale up a job with `csiPlugin.type` Controller. The work then goes on by itself:", "berth describe {plugin}"),
            say("If the disk is local to one node, bring that node back into service. If it is gone for good, `berth abandon` the attachment."),
            say("If the driver is meant to run without a controller, set `attachRequired: false` in its Plugin."),
        ],
        WaitingForFirstUse => vec![say("Nothing is wrong. Apply a job that mounts it, or set `createOn: Apply` to make the disk now.")],
        SourceNotReady => vec![
            say("Create the Snapshot or Volume that `spec.source` names, in the same namespace, or correct the name."),
            run("See which there are:", "berth get snapshots,volumes"),
        ],
        DiskTaken => vec![
            say("Correct `spec.externalId`, or use the record that has it."),
            run("To move the disk here, make sure that the other says `reclaim: Retain`, and then delete that one:", "berth describe {other}"),
        ],
        CallInProgress => vec![say("It ends when the plugin answers, or at the deadline in `timeouts` of its Plugin."), PLUGIN_LOGS],
        CallFailed => vec![
            say("The error is the plugin's own. Mend what it names; a change to the record, its Secret or its Plugin brings the next try forward. If the storage is only slow, raise `timeouts` of the Plugin."),
            PLUGIN_LOGS,
            ABANDON,
        ],
        Refused => vec![
            say("Change the field that the message names, and apply again. If that field cannot change, delete the record and make another."),
            run("See what the plugin can do:", "berth describe {plugin}"),
            ABANDON,
        ],
        Settling => vec![say("It ends by itself at the time of the next try. Shorter `timeouts` in the Plugin make such waits shorter.")],
        WaitingForUnmount => vec![
            run("It ends once the node's tasks have exited and its plugin has unmounted. If it lasts, read the agent's log, and see:", "berth describe {node}"),
            ABANDON,
        ],
        GrowsOffline => vec![
            run("Restart the job that uses the volume. The disk grows between the stop and the start:", "berth rollout restart {job}"),
            say("If several jobs share it, stop them all for a moment."),
        ],
        GrowsOnNode => vec![say("It ends by itself on the node that has the volume mounted, or when a job next mounts it.")],
        SnapshotPending => vec![say("It ends by itself when the storage has finished. Berth asks again at the time of the next try.")],
        UnknownAttachment => vec![say(
            "Find out what uses the disk on that machine, and detach it with the storage's own tools. Berth never detaches what it did not attach.",
        )],
        NeverJoined => vec![
            run("Start an agent under this name:", "berth agent --name {node-name} --server URL --token-file FILE --data-dir DIR"),
            run("If there is no such machine, remove the record:", "berth delete {node}"),
        ],
        NodeLost => vec![
            say("Bring the machine or its agent back, and it carries on where it was."),
            FENCE,
            say("Never fence a machine that may still be writing: its volumes would get a second writer.").when(When::HoldsVolumes),
            say("If this storage's detach really cuts a node off, `onNodeLoss: Detach` in the Plugin moves volumes without a fence, after `detachAfter`.")
                .when(When::CouldDetach),
        ],
        MassSilence => vec![
            run("Check the network between the controllers and the nodes. All goes on when they return:", "berth get nodes"),
            FENCE,
        ],
        Fenced => vec![
            run("When the machine is back, let it take work again:", "berth unfence {node-name}"),
            run("If it is gone for good, remove the record:", "berth delete {node}"),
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
        Reason::AgentFailing | Reason::Unreachable | Reason::WrongPlace | Reason::MountDead | Reason::MountHung | Reason::MountReadOnly | Reason::TaskBlocked | Reason::DriverWarns | Reason::StatsFailing | Reason::SnapshotsOverdue | Reason::RunsSkipped | Reason::VolumeBeingDeleted | Reason::WaitingForConsumers => vec![EVENTS],
SharedFolder => vec![
            say("Set the Volume's `reclaim` to `Retain`. The record then goes and the folder stays; remove by hand the files that nobody needs."),
            say("If the message names retained data that you no longer need, remove the Volume's annotation `berth.dev/shares-folder-with` instead."),
        ],
    }
}
