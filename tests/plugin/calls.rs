//! What every call goes through: the log, the rules that hold for all of them, and injected faults.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use berth::proto::csi::VolumeCapability;
use berth::proto::csi::volume_capability::AccessType;
use berth::proto::csi::volume_capability::access_mode::Mode;
use tokio::time::sleep;
use tonic::{Code, Request, Response, Status};

use crate::cloud::{Call, Capability, Effect, Rpc};
use crate::node::NODE_ID_PREFIX;
use crate::{POLL, Plugin, Result, Role};

/// How long a call that its caller has abandoned may take to notice.
const CANCEL_GRACE: Duration = Duration::from_secs(2);

/// The fields of a request that are logged. Those that it has are required, secrets apart.
#[derive(Default)]
pub struct Facts {
    pub volume: Option<String>,
    pub node_id: Option<String>,
    pub capability: Option<Option<VolumeCapability>>,
    pub secrets: BTreeMap<String, String>,
}

pub fn mode_of(capability: &Option<VolumeCapability>) -> Mode {
    capability.as_ref().and_then(|capability| capability.access_mode).unwrap_or_default().mode()
}

pub fn is_multi_node(mode: Mode) -> bool {
    matches!(mode, Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter)
}

/// Logs the end of a call, also when the caller's leaving drops it.
struct Logged<'a> {
    plugin: &'a Plugin,
    number: u64,
    call: Call,
    code: Code,
}

impl Drop for Logged<'_> {
    fn drop(&mut self) {
        self.call.ended = Some((SystemTime::now(), self.code.into()));
        self.plugin.cloud.append("calls", &(self.number, &self.call));
    }
}

impl Plugin {
    pub async fn call<Q: Send + 'static, A: Send + 'static>(
        self: &Arc<Self>,
        rpc: Rpc,
        facts: Facts,
        request: Request<Q>,
        work: fn(&Plugin, Q) -> Result<A>,
    ) -> Result<Response<A>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let node = facts.node_id.as_deref().map_or(&*self.options.node, |id| id.trim_start_matches(NODE_ID_PREFIX));
        let call = Call {
            rpc,
            volume: facts.volume.clone().unwrap_or_default(),
            node: node.into(),
            served_by: self.instance.clone(),
            deadline: request.metadata().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?)),
            secrets: facts.secrets.clone(),
            capability: facts.capability.as_ref().map(describe),
            began: SystemTime::now(),
            ended: None,
        };
        let mut logged =
            Logged { plugin: self, number: NEXT.fetch_add(1, Ordering::Relaxed), call, code: Code::Cancelled };
        self.cloud.append("calls", &(logged.number, &logged.call));

        let plugin = self.clone();
        let request = request.into_inner();
        let work = move || {
            // A probe must not wait for an instance that a test has frozen with the lock in hand.
            let _lock = turn_scope(rpc).map(|_| plugin.cloud.lock());
            work(&plugin, request)
        };
        let outcome = async {
            self.vet(&logged.call, &facts)?;
            let turn = self.take_turn(&logged.call).await?;
            let outcome = self.suffer_fault(&logged.call, work).await;
            turn.iter().for_each(Turn::mark_answered);
            outcome
        }
        .await;
        logged.code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
        outcome.map(Response::new)
    }

    fn vet(&self, call: &Call, facts: &Facts) -> Result<()> {
        let Call { rpc, volume, .. } = call;
        if call.deadline.is_none() {
            self.foul(Code::InvalidArgument, format!("{rpc:?} came without a deadline"));
        }
        if !self.offers(*rpc) {
            let what = format!("{rpc:?} is not offered by the instance on {}", self.options.node);
            let only_asking =
                matches!(rpc, Rpc::ControllerGetCapabilities | Rpc::NodeGetCapabilities | Rpc::NodeGetInfo);
            return Err(if only_asking { Status::unimplemented(what) } else { self.foul(Code::Unimplemented, what) });
        }
        let invalid = Code::InvalidArgument;
        if facts.volume.is_some() {
            self.demand(!volume.is_empty(), invalid, format_args!("{rpc:?} names no volume"))?;
            if volume.contains('/') || volume.starts_with('.') {
                return Err(Status::invalid_argument(format!("{volume:?} is no id")));
            }
        }
        if let Some(id) = &facts.node_id {
            let from_node_info = id.starts_with(NODE_ID_PREFIX);
            self.demand(from_node_info, invalid, format_args!("{rpc:?} names {id:?}, which no NodeGetInfo gave"))?;
        }
        if let Some(capability) = &facts.capability {
            let mode = mode_of(capability);
            let whole = mode != Mode::Unknown && capability.as_ref().is_some_and(|it| it.access_type.is_some());
            self.demand(whole, invalid, format_args!("{rpc:?} of {volume} lacks an access mode or type"))?;
            let newer = matches!(mode, Mode::SingleNodeSingleWriter | Mode::SingleNodeMultiWriter);
            let offered = !(newer && self.options.no_single_node_modes);
            self.demand(offered, invalid, format_args!("{rpc:?} of {volume} uses {mode:?}, which is not offered"))?;
        }
        let has_group = call.capability.as_ref().is_some_and(|capability| capability.mount_group.is_some());
        let what = format_args!("{rpc:?} of {volume} has a mount group, which is not offered");
        self.demand(!has_group || self.options.mount_group, invalid, what)?;
        if self.options.local_disks && facts.volume.is_some() {
            let zone = self.cloud.disk(volume).and_then(|disk| disk.zone);
            let near = zone.is_none() || zone == self.options.zone;
            self.demand(near, Code::NotFound, format_args!("{rpc:?} of {volume} went to another zone's instance"))?;
        }
        Ok(())
    }

    fn offers(&self, rpc: Rpc) -> bool {
        let options = &self.options;
        let controller = options.role != Role::Node && !options.no_controller;
        let node = options.role != Role::Controller;
        match rpc {
            Rpc::GetPluginInfo | Rpc::GetPluginCapabilities | Rpc::Probe => true,
            Rpc::ControllerGetCapabilities
            | Rpc::CreateVolume
            | Rpc::DeleteVolume
            | Rpc::ValidateVolumeCapabilities => controller,
            Rpc::ControllerPublishVolume | Rpc::ControllerUnpublishVolume => controller && !options.no_attach,
            Rpc::ListVolumes => controller && options.list_published,
            Rpc::GetCapacity => controller && options.pools,
            Rpc::CreateSnapshot | Rpc::DeleteSnapshot | Rpc::ListSnapshots => controller && !options.no_snapshots,
            Rpc::ControllerExpandVolume => controller && !options.no_growth,
            Rpc::ControllerModifyVolume => controller && options.modify,
            Rpc::NodeGetCapabilities
            | Rpc::NodeGetInfo
            | Rpc::NodePublishVolume
            | Rpc::NodeUnpublishVolume
            | Rpc::NodeGetVolumeStats => node,
            Rpc::NodeStageVolume | Rpc::NodeUnstageVolume => node && !options.no_stage,
            Rpc::NodeExpandVolume => node && !options.no_growth,
        }
    }

    /// Two calls overlap if the caller was still waiting for the first when the second came. That shows in the first
    /// going on to answer, or lingering; one that was abandoned soon drops its turn unanswered.
    async fn take_turn(&self, call: &Call) -> Result<Option<Turn>> {
        let Some(scope) = turn_scope(call.rpc) else { return Ok(None) };
        let place = if scope == Role::Node { &self.options.node } else { "" };
        let path = self.cloud.dir().join("busy").join(format!("{}@{place}", call.volume));
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        if file.try_lock().is_err() {
            let earlier_deadline = file.metadata()?.modified()?;
            let waiting = Instant::now();
            while file.try_lock().is_err() && waiting.elapsed() < CANCEL_GRACE {
                sleep(POLL).await;
            }
            if file.try_lock().is_err() || fs::metadata(&path)?.len() > 0 {
                let what = format!("{:?} of {} overlapped another call", call.rpc, call.volume);
                return Err(if call.began < earlier_deadline {
                    self.foul(Code::Aborted, what)
                } else {
                    Status::aborted(what)
                });
            }
        }
        file.set_len(0)?;
        file.set_modified(call.began + call.deadline.unwrap_or(Duration::from_secs(3600)))?;
        Ok(Some(Turn(file)))
    }

    async fn suffer_fault<A: Send + 'static>(
        &self,
        call: &Call,
        work: impl FnOnce() -> Result<A> + Send + 'static,
    ) -> Result<A> {
        let injected = |code: i32| Status::new(code.into(), "injected fault");
        match self.take_fault(call) {
            None => work(),
            Some(Effect::Hang) => pending().await,
            Some(Effect::HangAfter) => {
                work()?;
                pending().await
            }
            Some(Effect::LandLate(delay)) => {
                tokio::spawn(async move {
                    sleep(delay).await;
                    work()
                });
                pending().await
            }
            Some(Effect::Hold) => {
                while self.cloud.script().faults.iter().any(|it| it.effect == Effect::Hold && it.matches(call)) {
                    sleep(POLL).await;
                }
                work()
            }
            Some(Effect::Delay(delay)) => {
                sleep(delay).await;
                work()
            }
            Some(Effect::Fail(code)) => Err(injected(code)),
            Some(Effect::FailAfter(code)) => work().and(Err(injected(code))),
        }
    }

    fn take_fault(&self, call: &Call) -> Option<Effect> {
        self.cloud.script().faults.iter().find(|fault| fault.matches(call))?;
        self.cloud.edit_script(|script| {
            let fault = script.faults.iter_mut().find(|fault| fault.matches(call) && fault.remaining != Some(0))?;
            fault.remaining = fault.remaining.map(|count| count - 1);
            Some(fault.effect)
        })
    }
}

/// A locked file, whose time is the call's deadline and which is empty until the call is answered.
struct Turn(File);

impl Turn {
    fn mark_answered(&self) {
        self.0.set_len(1).expect("the cloud can be written");
    }
}

/// For calls that change something: whether they take turns across the controllers or within a node.
fn turn_scope(rpc: Rpc) -> Option<Role> {
    match rpc {
        Rpc::CreateVolume
        | Rpc::DeleteVolume
        | Rpc::ControllerPublishVolume
        | Rpc::ControllerUnpublishVolume
        | Rpc::ControllerExpandVolume
        | Rpc::ControllerModifyVolume
        | Rpc::CreateSnapshot
        | Rpc::DeleteSnapshot => Some(Role::Controller),
        Rpc::NodeStageVolume
        | Rpc::NodeUnstageVolume
        | Rpc::NodePublishVolume
        | Rpc::NodeUnpublishVolume
        | Rpc::NodeExpandVolume => Some(Role::Node),
        _ => None,
    }
}

fn describe(capability: &Option<VolumeCapability>) -> Capability {
    let mode = mode_of(capability).as_str_name().into();
    match capability.clone().and_then(|capability| capability.access_type) {
        Some(AccessType::Mount(it)) => {
            let mount_group = Some(it.volume_mount_group).filter(|group| !group.is_empty());
            Capability { mode, block: false, fs_type: it.fs_type, mount_flags: it.mount_flags, mount_group }
        }
        other => Capability { mode, block: other.is_some(), ..Capability::default() },
    }
}

fn parse_timeout(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count.parse::<u32>().ok()?)
}
