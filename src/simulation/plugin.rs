//! The connection to a plugin instance, on which calls fail, hang, and land after their caller has given up.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::faults::Fault;
use super::other_driver;
use super::process::Process;
use super::storage::{Reach, refusal};
use super::world::{Milestone, World};
use crate::api::{
    CallError, Capability, Code, ControllerCall, Creation, DiskId, Fingerprint, LaterCapability, Name, PluginType,
    Reply, Request, Service, Span, StorageNode, StorageNodeId,
};
use crate::csi::{self, Connection, Connector, NodeCall, NodeRequest};

/// How long after its timeout a call may land in the plugin. This is the plugin's share of the five seconds of grace.
const MOST_LATENESS_MILLIS: u64 = 2500;

/// What becomes of one call.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    /// It takes effect after this long, and is answered if the caller still waits.
    Lands(Duration),
    LandsUnanswered,
    LandsAndFails,
    Fails,
    Hangs,
}

impl World {
    fn fate(&mut self, node: &str, method: &str, timeout: Span) -> Fate {
        if let Some(at) = self.script.iter().position(|(scripted, _)| *scripted == method) {
            return self.script.remove(at).1;
        }
        let faults = [
            (Fault::CallFails, Fate::Fails),
            (Fault::CallFailsAfterLanding, Fate::LandsAndFails),
            (Fault::CallHangs, Fate::Hangs),
            (Fault::CallReplyLost, Fate::LandsUnanswered),
            (Fault::CallIsSlow, Fate::Lands(timeout.0.mul_f64(self.dice.f64()))),
            (Fault::CallLandsLate, Fate::Lands(timeout.0 + self.millis(1..=MOST_LATENESS_MILLIS))),
        ];
        let struck = faults.into_iter().find(|(fault, _)| self.strikes(*fault, node));
        struck.map_or_else(|| Fate::Lands(self.millis(1..=40)), |(_, fate)| fate)
    }
}

#[async_trait]
impl Connector for Process {
    async fn connect(&self, socket: &Path) -> Connection {
        let started = self.world.lock().machine(&self.name).task_started.clone();
        loop {
            self.wait().await;
            let another_start = started.notified();
            let listener = self.world.lock().machine(&self.name).running().find_map(|task| {
                task.plugin.as_ref().filter(|paths| socket.starts_with(&paths.socket_dir))?;
                Some((task.ended.clone(), task.version == other_driver::VERSION))
            });
            if let Some((ended, is_other_driver)) = listener {
                let closed = Box::pin(ended.clone().cancelled_owned());
                return Connection {
                    plugin: Arc::new(Instance { agent: self.clone(), ended, is_other_driver }),
                    closed,
                };
            }
            another_start.await;
        }
    }
}

struct Instance {
    agent: Process,
    ended: CancellationToken,
    is_other_driver: bool,
}

impl Instance {
    /// Makes one call. Its effect runs in a separate tokio task, because it can outlive both the caller and the
    /// instance.
    async fn call<T: Send + 'static>(
        &self,
        method: &str,
        about: String,
        limit: Span,
        effect: impl FnOnce(&mut World, &Name) -> csi::Result<T> + Send + 'static,
    ) -> csi::Result<T> {
        self.agent.step().await;
        if self.ended.is_cancelled() {
            return Err(CallError::NotSent("the connection has dropped".into()));
        }
        let Process { world, name, .. } = self.agent.clone();
        let fate = world.lock().fate(&name, method, limit);
        let label = format!("{method} {about}");
        let delay = if let Fate::Lands(delay) = fate { delay } else { Duration::from_millis(5) };
        {
            let mut world = world.lock();
            world.note(&name, format_args!("> {label}: {fate:?}"));
            world.storage.quiet_at = world.storage.quiet_at.max(Instant::now() + delay);
        }
        let (reply, answer) = oneshot::channel();
        tokio::spawn(async move {
            sleep(delay).await;
            let mut world = world.lock();
            let failure = || Err(refusal(Code::Internal, "the plugin has failed"));
            let result = match fate {
                Fate::Hangs => return,
                Fate::Fails => failure(),
                _ => {
                    world.note(&name, format_args!("< {label}"));
                    effect(&mut world, &name).inspect_err(|error| world.note(&name, error))
                }
            };
            match fate {
                Fate::LandsUnanswered => {}
                Fate::LandsAndFails => drop(reply.send(failure())),
                _ => drop(reply.send(result)),
            }
        });
        let answer = async { if let Ok(result) = answer.await { result } else { pending().await } };
        let result = self.ended.run_until_cancelled(timeout(limit.0, answer)).await;
        self.agent.step().await;
        result.and_then(Result::ok).unwrap_or_else(|| Err(CallError::NoAnswer("timed out or cut off".into())))
    }
}

#[async_trait]
impl csi::Plugin for Instance {
    async fn probe(&self, _: Span) -> csi::Result<bool> {
        let fails = self.agent.world.lock().strikes(Fault::ProbeFails, &self.agent.name);
        if fails { Err(refusal(Code::FailedPrecondition, "unwell")) } else { Ok(true) }
    }

    async fn fingerprint(&self, role: PluginType, _: Span) -> csi::Result<Fingerprint> {
        use Capability::{
            Attach, Clone, ControllerGrow, ControllerMultiWriter, ControllerService, CreateDelete, GrowOffline,
            GrowOnline, ListPublishedNodes, NodeGrow, NodeMultiWriter, Snapshot, Stage, Topology,
        };
        self.agent.wait().await;
        let traits = self.agent.world.lock().storage.traits;
        let node = &self.agent.name;
        let optional = [
            (Topology, traits.reach != Reach::Anywhere),
            (GrowOnline, !traits.grows_offline),
            (GrowOffline, traits.grows_offline),
            (Attach, traits.attaches),
            (ListPublishedNodes, traits.attaches),
            (Stage, traits.stages),
            (NodeGrow, traits.stages),
        ];
        let capabilities = (optional.into_iter().filter_map(|(capability, has)| has.then_some(capability)))
            .chain([ControllerService, CreateDelete, Snapshot, Clone, ControllerGrow])
            .chain([ControllerMultiWriter, NodeMultiWriter])
            .filter(|it| {
                (role.serves_controller() || it.service() != Service::Controller)
                    && (role.serves_node() || it.service() != Service::Node)
            });
        if self.is_other_driver {
            self.agent.world.lock().count(node, Milestone::OtherDriverAnswered);
        }
        let measures = role.serves_controller() && traits.reach != Reach::Anywhere && traits.stages;
        Ok(Fingerprint {
            provider: if self.is_other_driver { other_driver::PROVIDER } else { "simulated" }.into(),
            version: "1".into(),
            snapshot_cost: String::new(),
            capabilities: capabilities.collect(),
            later_capabilities: [
                (LaterCapability::FreeSpace, measures),
                (LaterCapability::Modify, role.serves_controller()),
            ]
            .into_iter()
            .filter_map(|(capability, has)| has.then_some(capability))
            .collect(),
            node: role.serves_node().then(|| StorageNode {
                id: StorageNodeId::new(node.clone()),
                topology: traits.place_of(node),
                max_volumes: 0,
            }),
        })
    }

    async fn controller(&self, call: &ControllerCall) -> csi::Result<Reply> {
        let about = match &call.request {
            Request::Attach { disk, storage_node, .. } | Request::Detach { disk, storage_node } => {
                format!("{disk} {storage_node}")
            }
            Request::CreateVolume(Creation { name, .. }) => format!("{name:.11}"),
            Request::DeleteSnapshot { snapshot } => snapshot.to_string(),
            request => request.disk().map(DiskId::to_string).unwrap_or_default(),
        };
        let method = call.request.method().to_string();
        let call = call.clone();
        if self.is_other_driver {
            let about = format!("{about} (the other driver)");
            return self
                .call(&method, about, call.timeout, move |_, _| other_driver::serve_controller(&call.request))
                .await;
        }
        self.call(&method, about, call.timeout, move |world, node| world.serve_controller(node, &call)).await
    }

    async fn node(&self, call: &NodeCall) -> csi::Result<csi::Stats> {
        let (method, path) = match &call.request {
            NodeRequest::Stage => ("NodeStageVolume", None),
            NodeRequest::Unstage => ("NodeUnstageVolume", None),
            NodeRequest::Publish { target, .. } => ("NodePublishVolume", Some(target)),
            NodeRequest::Unpublish { target } => ("NodeUnpublishVolume", Some(target)),
            NodeRequest::Grow { path, .. } => ("NodeExpandVolume", Some(path)),
            NodeRequest::Stats { path } => ("NodeGetVolumeStats", Some(path)),
        };
        // The trace shows the start of the allocation's uid, which is also the end of the allocation's name.
        let allocation = path.and_then(|path| path.file_name()?.to_str()).unwrap_or_default();
        let about = format!("{} {allocation:.5}", call.disk);
        let limit = call.timeout;
        let call = call.clone();
        if self.is_other_driver {
            let about = format!("{about} (the other driver)");
            return self.call(method, about, limit, move |_, _| other_driver::serve_node(&call.request)).await;
        }
        let power = self.agent.world.lock().machine(&self.agent.name).power.clone();
        let effect = move |world: &mut World, node: &Name| match power {
            Some(power) if !power.is_cancelled() => world.serve_node(node, &call),
            _ => Err(refusal(Code::Unavailable, "the machine went off first")),
        };
        self.call(method, about, limit, effect).await
    }
}
