//! Makes a cluster's first member, from what the embedded store holds.
//!
//! The embedded store stays the truth until the draft, with every entry in it, is renamed. No controller serves in
//! between, so a crash at any point loses nothing, and the next start does the work again.

use std::fs;
use std::path::Path;

use anyhow::Context;
use futures::TryStreamExt;

use super::folder::{Folder, Note};
use super::process::{Etcd, Program, Start};
use crate::cache::Clock;
use crate::roles::restore::{Records, next_epoch};
use crate::roles::{data_folder, sealing};
use crate::server::access::{Authority, MemberCredentials};
use crate::store::{Key, Location, backup};

pub async fn create(program: &Program, data_dir: &Path, note: &Note, secrets_key: Option<&Key>) -> anyhow::Result<()> {
    let embedded = data_folder::embedded_store(data_dir).open().await?;
    let authority = Authority::open(&sealing::open(embedded.clone(), secrets_key.cloned()).await?).await?;
    let pages: Vec<_> = embedded.list("").try_collect().await?;
    let entries =
        || pages.iter().flat_map(|page| &page.entries).map(|entry| Ok((entry.key.clone(), entry.value.clone())));
    // etcd counts its terms afresh, and agents refuse a leader whose term is not above the last.
    let epoch = next_epoch(entries(), &Clock::system(), Records::Current)?;

    let draft = Folder::draft(data_dir)?;
    draft.write_credentials(&MemberCredentials::issue(&authority, note.peer.host().as_slice())?).await?;
    draft.write_note(note).await?;
    let mut etcd = Etcd::run(program, &draft, note, Start::New);
    let copied = etcd.during(async {
        let store = Location::Etcd(draft.connection(note)).open_for_restore().await?;
        Ok(backup::restore(&*store, entries().chain([Ok(epoch)])).await?)
    });
    let copied = copied.await;
    etcd.stop().await;
    copied.context("cannot move the records into etcd; the embedded store is as it was")?;
    draft.commit(data_dir)?;
    tracing::info!("moved {} entries from the embedded store into etcd", entries().count());
    Ok(())
}

/// The file is kept, under a name that no controller opens.
pub fn retire_embedded_store(data_dir: &Path) -> anyhow::Result<()> {
    let file = data_folder::store_file(data_dir);
    let retired = file.with_added_extension("before-etcd");
    if file.exists() && !retired.exists() {
        fs::rename(&file, &retired).with_context(|| format!("cannot rename {}", file.display()))?;
    }
    Ok(())
}
