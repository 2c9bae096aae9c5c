//! `berth csi-local` as a process, by itself.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use berth::proto::csi::ProbeRequest;
use berth::proto::csi::identity_client::IdentityClient;
use rustix::process::{Pid, Signal};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::lone_plugin::LonePlugin;

const BERTH: &str = env!("CARGO_BIN_EXE_berth");

fn csi_local(program: &Path, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("csi-local").env("BERTH_DATA_DIR", dir);
    command
}

#[tokio::test]
async fn it_stops_on_sigterm_with_a_client_connected_and_starts_again_on_the_same_socket() -> Result<()> {
    let dir = TempDir::new()?;
    for _ in 0..2 {
        let mut plugin = LonePlugin::start(&mut csi_local(BERTH.as_ref(), dir.path()), dir.path(), "n1").await?;
        let probed = IdentityClient::new(plugin.channel.clone()).probe(ProbeRequest {}).await?;
        assert_eq!(probed.into_inner().ready, Some(true));
        let pid = plugin.process.id().and_then(|pid| Pid::from_raw(pid as i32)).context("it is running")?;
        rustix::process::kill_process(pid, Signal::TERM)?;
        assert!(tokio::time::timeout(std::time::Duration::from_secs(60), plugin.process.wait()).await??.success());
    }
    assert!(dir.path().join("pool/pool.json").exists());
    Ok(())
}

#[tokio::test]
async fn a_pool_that_cannot_be_opened_is_named_in_one_line() -> Result<()> {
    let dir = TempDir::new()?;
    std::fs::write(dir.path().join("pool"), "")?;
    let mut command = csi_local(BERTH.as_ref(), dir.path());
    let output = command.args(["--node", "n1", "--endpoint", "unix:///nonexistent/csi.sock"]).output().await?;
    let said = String::from_utf8(output.stderr)?;
    assert!(!output.status.success() && said.lines().count() == 1 && said.contains("cannot open the pool"), "{said}");
    Ok(())
}

mod needs_drivers {
    use super::*;

    const NOBODY: u32 = 65534;

    #[derive(PartialEq)]
    enum As {
        Root,
        User,
    }

    async fn passes_csi_sanity(who: As, plugin_flags: &[&str], access_type: &str) -> Result<()> {
        let sanity = std::env::var_os("CSI_SANITY").context("CSI_SANITY must be the path of csi-sanity")?;
        let is_root = rustix::process::geteuid().is_root();
        anyhow::ensure!(is_root || who == As::User, "this test needs root too");
        let dir = TempDir::new()?;
        let mut plugin = csi_local(BERTH.as_ref(), dir.path());
        let mut suite = Command::new(&sanity);
        if is_root && who == As::User {
            // Where the programs were built may be closed to other users.
            let [berth, sanity] = [Path::new(BERTH), Path::new(&sanity)].map(|program| {
                let near = dir.path().join(program.file_name().unwrap());
                assert!(std::process::Command::new("cp").arg(program).arg(&near).status().unwrap().success());
                near
            });
            std::os::unix::fs::chown(dir.path(), Some(NOBODY), Some(NOBODY))?;
            plugin = csi_local(&berth, dir.path());
            suite = Command::new(sanity);
            plugin.uid(NOBODY).gid(NOBODY);
            suite.uid(NOBODY).gid(NOBODY).current_dir(dir.path());
        }
        let pool = dir.path().join("pool");
        let plugin = plugin.arg("--pool").arg(&pool).args(plugin_flags).args(["--log-level", "error"]);
        let plugin = LonePlugin::start(plugin, dir.path(), "n1").await?;
        assert_eq!(pool.metadata()?.uid() == 0, who == As::Root);

        suite.args([
            format!("-csi.endpoint={}", plugin.endpoint),
            format!("-csi.mountdir={}/target", dir.path().display()),
            format!("-csi.stagingdir={}/staging", dir.path().display()),
            format!("-csi.testvolumeaccesstype={access_type}"),
            format!("-csi.testvolumesize={}", 64 << 20),
            "-ginkgo.no-color".into(),
        ]);
        let output = suite.kill_on_drop(true).output().await?;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
        println!("{}", report.lines().last().unwrap_or_default());
        assert_eq!(pool.join("volumes").read_dir()?.chain(pool.join("snapshots").read_dir()?).count(), 0);
        Ok(())
    }

    #[tokio::test]
    #[ignore = "needs drivers"]
    async fn folders_pass_csi_sanity() -> Result<()> {
        passes_csi_sanity(As::User, &[], "mount").await
    }

    #[tokio::test]
    #[ignore = "needs drivers"]
    async fn a_per_node_pool_passes_csi_sanity() -> Result<()> {
        passes_csi_sanity(As::User, &["--per-node"], "mount").await
    }

    #[tokio::test]
    #[ignore = "needs drivers"]
    async fn images_pass_csi_sanity_as_root() -> Result<()> {
        passes_csi_sanity(As::Root, &[], "mount").await
    }

    #[tokio::test]
    #[ignore = "needs drivers"]
    async fn block_volumes_pass_csi_sanity_as_root() -> Result<()> {
        passes_csi_sanity(As::Root, &[], "block").await
    }
}
