//! `berth csi-local`, the built-in CSI plugin, which keeps volumes in a folder called the pool.
//!
//! It may touch the generated CSI types, `Size` and the file system. It stays away from the rest of Berth, to which it
//! is a driver like any other.
//!
//! `rpc` hands each call to a blocking method of [`Driver`], found in `provision`, `attach`, `snapshots` or `node`.
//! Those keep their records in `pool` and act on the machine through `host`. `room` guards the pool's free space,
//! and `repair` checks a file system before it is mounted.

mod attach;
mod capture;
mod error;
mod host;
mod node;
mod pool;
mod pool_image;
mod provision;
mod repair;
mod request;
mod room;
mod rpc;
mod snapshots;
#[cfg(test)]
mod tests;

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use host::Powers;
use pool::Pool;
use room::Room;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::api::Size;

/// Runs the built-in CSI plugin. Start it as the task of a Job that has a `csiPlugin`.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Folder that holds the volumes [default: $BERTH_DATA_DIR/pool, or pool-NODE with --per-node]
    #[arg(long, value_name = "DIR")]
    pub pool: Option<PathBuf>,

    /// Each node has a pool of its own, and a volume stays on its node; otherwise all nodes must share one pool
    #[arg(long)]
    pub per_node: bool,

    /// Free space that new volumes, growth and snapshots must leave in the pool [default: 5% of its file system, at
    /// most 1Gi]
    #[arg(long, value_name = "SIZE")]
    pub reserve: Option<Size>,

    /// Keep the pool inside one preallocated XFS image of this size, POOL.xfs, so that a snapshot pauses its volume for
    /// only a moment on any host. It can be raised later
    #[arg(long, value_name = "SIZE")]
    pub pool_image: Option<Size>,
    /// Socket to serve on; Berth sets this for plugin tasks
    #[arg(long, env = "CSI_ENDPOINT", value_name = "unix://PATH")]
    pub endpoint: String,

    /// Name of this node; Berth sets this for every task
    #[arg(long, env = "BERTH_NODE", value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub node: String,
}

impl Options {
    fn pool_dir(&self) -> anyhow::Result<PathBuf> {
        if let Some(pool) = &self.pool {
            return Ok(pool.clone());
        }
        let data =
            std::env::var_os("BERTH_DATA_DIR").context("BERTH_DATA_DIR is not set; name a folder with --pool")?;
        if !self.per_node {
            return Ok(Path::new(&data).join("pool"));
        }
        if self.node.contains('/') {
            bail!("the node name {:?} cannot be part of a folder's name; name a folder with --pool", self.node);
        }
        Ok(Path::new(&data).join(format!("pool-{}", self.node)))
    }
}

/// One instance of the plugin. All of its lasting state is in the pool, so any number may share one.
struct Driver {
    pool: Pool,
    node: String,
    powers: Powers,
    room: Room,
}

/// Serves CSI until SIGTERM or SIGINT, then finishes the work in hand. Mounts stay as they are.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let dir = options.pool_dir()?;
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .context("cannot read the boot id; is /proc mounted?")?;
    let powers = Powers::detect();
    pool_image::mount(&dir, options.pool_image, &powers)
        .with_context(|| format!("cannot use an image for the pool {}", dir.display()))?;
    let pool = Pool::open(&dir, &options.node, boot.trim(), options.per_node)
        .with_context(|| format!("cannot open the pool {}", dir.display()))?;
    let room = Room::new(options.reserve.map(Size::bytes));
    let driver = Arc::new(Driver { pool, node: options.node, powers, room });
    driver.thaw_abandoned();
    match &driver.powers.images {
        Ok(()) => tracing::info!(pool = %dir.display(), "new volumes are disk images with enforced capacity"),
        Err(why) => tracing::warn!(pool = %dir.display(), "new volumes are folders without a size limit, as {why}"),
    }

    let watcher = driver.clone();
    std::thread::Builder::new()
        .name("room".into())
        .spawn(move || watcher.watch_room())
        .context("cannot start the thread that watches the pool's space")?;

    let listener = listen(&options.endpoint).with_context(|| format!("cannot listen on {}", options.endpoint))?;
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    rpc::serve(driver, listener, stop).await.context("the gRPC server failed")
}

fn listen(endpoint: &str) -> anyhow::Result<UnixListener> {
    let path = endpoint.strip_prefix("unix://").context("the endpoint must read unix:///PATH")?;
    if std::fs::symlink_metadata(path).is_ok_and(|left| left.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    Ok(UnixListener::bind(path)?)
}
