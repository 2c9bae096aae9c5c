//! Makes one member a cluster by itself, after most of the others are lost for good.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use tokio::time::timeout;

use super::folder::{self, Folder};
use super::process::{self, Etcd, Program, Start};
use crate::api::Kind;
use crate::cache::{self, Clock};
use crate::roles::data_folder;
use crate::roles::restore::{Records, next_epoch};
use crate::store::{Location, Txn, Write};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// The member may lack the last writes that the others took, so its records are treated as a restored backup's are.
pub async fn recover(data_dir: &Path, program: Option<&Path>) -> anyhow::Result<()> {
    let folder = Folder::of(data_dir);
    ensure!(
        folder.has_data(),
        "{} has no etcd member; give the --data-dir of a controller that is left",
        data_dir.display()
    );
    let _lock = data_folder::lock(data_dir)?;
    let (program, note) = (Program::find(program).await?, folder.read_note()?);
    process::await_ports(&note).await?;
    // Until this is removed, no controller starts on records that are not yet marked as out of date.
    folder::write(&folder.recovery_mark(), String::new()).await?;
    let mut etcd = Etcd::run(&program, &folder, &note, Start::Alone);
    let marked = etcd.during(async {
        let store = Location::Etcd(folder.connection(&note)).open().await?;
        let pages: Vec<_> = store.list(&cache::prefix_of(Kind::Epoch)).try_collect().await?;
        let epochs = pages.into_iter().flat_map(|page| page.entries).map(|entry| Ok((entry.key, entry.value)));
        let (key, value) = next_epoch(epochs, &Clock::system(), Records::OutOfDate)?;
        Ok(store.commit(Txn { guards: Vec::new(), writes: vec![Write::Put { key, value }] }).await?)
    });
    let marked = timeout(TIME_LIMIT, marked).await;
    etcd.stop().await;
    // With no guard, it cannot conflict.
    let _ = marked.context("etcd does not answer; try again, or restore a backup")??;
    fs::remove_file(folder.recovery_mark()).with_context(|| format!("cannot finish in {}", folder.path().display()))
}
