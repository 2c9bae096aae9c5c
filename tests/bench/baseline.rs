//! What etcd alone sustains for the same records, with no controller, watch or link beside it.

use berth::api::Object;
use berth::store::{EtcdOptions, Guard, Location, Outcome, Store, Txn, Write};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::rig::{Etcd, Scratch};
use crate::trial::{COPIES_PER_JOB, Figures, Scale};

const AT_ONCE: usize = 128;

/// Each unit of work is the transactions that Berth needs for it, one after another.
async fn rate(store: &dyn Store, units: Vec<Vec<Vec<(String, Bytes)>>>, things: usize) -> anyhow::Result<f64> {
    let began = Instant::now();
    let commit_all = async |transactions: Vec<Vec<(String, Bytes)>>| {
        for records in transactions {
            let guards = records.iter().map(|(key, _)| Guard::Absent { key: format!("{key}/none") }).collect();
            let writes = records.into_iter().map(|(key, value)| Write::Put { key, value }).collect();
            anyhow::ensure!(matches!(store.commit(Txn { guards, writes }).await?, Outcome::Committed(_)), "a conflict");
        }
        Ok(())
    };
    stream::iter(units).map(commit_all).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    Ok(things as f64 / began.elapsed().as_secs_f64())
}

pub async fn run(scale: Scale, samples: &[Object]) -> anyhow::Result<Figures> {
    let sizes: Vec<Bytes> =
        samples.iter().map(|sample| serde_json::to_vec(sample).map(Bytes::from)).collect::<Result<_, _>>()?;
    let [allocation, volume, attachment] = sizes.as_slice() else { anyhow::bail!("a sample record is missing") };
    let folder = Scratch::new()?;
    let etcd = Etcd::start(folder.path())?;
    let store = Location::Etcd(EtcdOptions::new(vec![etcd.url.clone()])).open().await?;
    let record = |kind: &str, number: usize, value: &Bytes| (format!("{kind}/{number}"), value.clone());

    let count = scale.allocations - scale.volumes - scale.nodes;
    let copies = |job: usize| {
        (0..COPIES_PER_JOB).map(move |copy| record("allocations", job * COPIES_PER_JOB + copy, allocation))
    };
    let placed =
        rate(&*store, (0..count / COPIES_PER_JOB).map(|job| vec![copies(job).collect()]).collect(), count).await?;

    let life = |number| {
        let user = record("users", number, allocation);
        let disk = record("volumes", number, volume);
        let link = record("attachments", number, attachment);
        // Placed; about to be created; created and about to be attached; attached; running.
        vec![vec![user.clone(), disk.clone()], vec![disk.clone()], vec![disk, link.clone()], vec![link], vec![user]]
    };
    let attached = rate(&*store, (0..scale.volumes).map(life).collect(), scale.volumes).await?;
    Ok(vec![
        ("etcd alone: allocations stored, per s", placed),
        ("etcd alone: volumes' writes, volumes per s", attached),
    ])
}
