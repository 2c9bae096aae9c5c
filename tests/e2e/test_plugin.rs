//! Other tests pass by finding no violations, so these show that the test plugin does find them.

use std::time::Duration;

use anyhow::Result;
use berth::proto::csi::controller_client::ControllerClient;
use berth::proto::csi::node_client::NodeClient;
use berth::proto::csi::volume_capability::access_mode::Mode;
use berth::proto::csi::volume_capability::{AccessMode, AccessType};
use berth::proto::csi::{
    ControllerPublishVolumeRequest, ControllerPublishVolumeResponse, ControllerUnpublishVolumeRequest,
    DeleteVolumeRequest, NodeStageVolumeRequest, VolumeCapability,
};
use tempfile::TempDir;
use tonic::{Code, Request, Status};

use crate::support::cloud::{Cloud, Effect, Fault, Rpc};
use crate::support::lone_plugin::LonePlugin;

const DISK: &str = "disk-a";
const LONG: Duration = Duration::from_secs(60);

struct Fixture {
    plugin: LonePlugin,
    cloud: Cloud,
    dir: TempDir,
}

fn within<T>(deadline: Duration, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(deadline);
    request
}

fn writer() -> Option<VolumeCapability> {
    let access_mode = Some(AccessMode { mode: Mode::SingleNodeWriter.into() });
    Some(VolumeCapability { access_mode, access_type: Some(AccessType::Mount(Default::default())) })
}

impl Fixture {
    async fn start() -> Result<Fixture> {
        let dir = TempDir::new()?;
        let cloud = Cloud::open(&dir.path().join("cloud"));
        cloud.add_disk(DISK, 1 << 20);
        let line = cloud.plugin_command(&[]);
        let plugin =
            LonePlugin::start(tokio::process::Command::new(&line[0]).args(&line[1..]), dir.path(), "n1").await?;
        Ok(Fixture { plugin, cloud, dir })
    }

    fn controller(&self) -> ControllerClient<tonic::transport::Channel> {
        ControllerClient::new(self.plugin.channel.clone())
    }

    async fn attach(&self, node: &str) -> Result<ControllerPublishVolumeResponse, Status> {
        let volume_id = DISK.into();
        let node_id = format!("machine:{node}");
        let request =
            ControllerPublishVolumeRequest { volume_id, node_id, volume_capability: writer(), ..Default::default() };
        Ok(self.controller().controller_publish_volume(within(LONG, request)).await?.into_inner())
    }

    async fn detach(&self) -> Result<(), Status> {
        let volume_id = DISK.into();
        let node_id = "machine:n1".into();
        let request = ControllerUnpublishVolumeRequest { volume_id, node_id, ..Default::default() };
        self.controller().controller_unpublish_volume(within(LONG, request)).await.map(drop)
    }

    async fn stage(&self, attached: ControllerPublishVolumeResponse) -> Result<(), Status> {
        let request = NodeStageVolumeRequest {
            volume_id: DISK.into(),
            staging_target_path: self.dir.path().display().to_string(),
            volume_capability: writer(),
            publish_context: attached.publish_context,
            ..Default::default()
        };
        NodeClient::new(self.plugin.channel.clone()).node_stage_volume(within(LONG, request)).await.map(drop)
    }

    async fn until(&self, holds: impl Fn(&Cloud) -> bool) {
        let wait = async {
            while !holds(&self.cloud) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(LONG, wait).await.expect("the condition comes true");
    }
}

#[tokio::test]
async fn each_broken_rule_is_recorded() -> Result<()> {
    let fixture = Fixture::start().await?;
    assert!(fixture.stage(Default::default()).await.is_err());
    fixture.stage(fixture.attach("n1").await?).await?;
    assert!(fixture.attach("n2").await.is_err());
    let delete = DeleteVolumeRequest { volume_id: DISK.into(), ..Default::default() };
    assert!(fixture.controller().delete_volume(delete).await.is_err());
    fixture.detach().await?;

    let expected = [
        "disk-a was mounted on n1 without being attached",
        "disk-a was attached to n2 beside {\"n1\"}",
        "DeleteVolume came without a deadline",
        "disk-a was deleted while in use",
        "disk-a was detached from n1 while mounted",
    ];
    assert_eq!(fixture.cloud.violations(), expected);
    assert_eq!(fixture.cloud.instances().len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_call_overlaps_one_that_is_awaited_but_not_one_that_was_abandoned() -> Result<()> {
    let fixture = Fixture::start().await?;
    fixture.cloud.inject(Fault::new(Rpc::ControllerPublishVolume, Effect::HangAfter).times(1));
    let interfere = async {
        fixture.until(|cloud| cloud.disk(DISK).is_some_and(|disk| disk.attached.contains("n1"))).await;
        fixture.detach().await
    };
    tokio::select! {
        answer = fixture.attach("n1") => panic!("the hung call answered {answer:?}"),
        refused = interfere => assert_eq!(refused.err().map(|status| status.code()), Some(Code::Aborted)),
    }
    fixture.until(|cloud| cloud.calls()[0].code() == Some(Code::Cancelled)).await;
    fixture.attach("n1").await?;
    assert_eq!(fixture.cloud.violations(), ["ControllerUnpublishVolume of disk-a overlapped another call"]);
    Ok(())
}
