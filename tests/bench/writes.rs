//! What one write through the API costs: as an editor with the audit trail, beside an admin without it.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::ensure;
use berth::api::{Key, Kind, Ref};
use berth::client::{Call, Client, Config, Query, path_of};
use serde_json::{Value, json};

use crate::rig::Rig;
use crate::trial::Figures;

/// Only a build with the feature `bench` reads this.
const UNAUDITED: (&str, &str) = ("BERTH_BENCH_UNAUDITED", "1");
/// Many short rounds, since the machine's speed drifts within seconds.
const ROUNDS: usize = 151;
const WRITES_PER_WRITER: usize = 16;
const MOST_WRITERS: usize = 32;

pub async fn run(berth: &Path, other: Option<&Path>, on_etcd: bool) -> anyhow::Result<Figures> {
    let (own_rig, admin) = Rig::start(berth, on_etcd).await?;
    let (_other_rig, of_other) = Rig::start_with(other.unwrap_or(berth), on_etcd, &[UNAUDITED]).await?;
    let kubeconfig = own_rig.data().join("editor");
    let mut create = Command::new(berth);
    create
        .args(["token", "create", "editor", "--role", "editor", "-n", "default", "--write-kubeconfig"])
        .arg(&kubeconfig);
    ensure!(
        create.env("BERTH_CONFIG", own_rig.data().join("kubeconfig")).output()?.status.success(),
        "cannot make a token"
    );
    let clients = [of_other, admin, Client::new(&Config::load(&kubeconfig)?)?];
    for (client, writer) in clients[..2].iter().flat_map(|client| (0..MOST_WRITERS).map(move |writer| (client, writer)))
    {
        let spec = json!({"count": 0, "tasks": [{"name": "main", "image": "postgres:17", "ports": [{"port": 5432}]}]});
        let jobs = Query::all(Kind::Job).within(&"default".into()).path();
        client
            .json::<Value>(Call::post(jobs).body(&json!({"metadata": {"name": format!("j{writer}")}, "spec": spec})))
            .await?;
    }
    let mut figures = Figures::new();
    // The many writers go first and fill the trail, since an entry costs more in a long one.
    for (writers, [time, by_admin, by_editor]) in [
        (
            MOST_WRITERS,
            [
                "32 writers: without the trail, µs a write",
                "32 writers: an admin, ratio",
                "32 writers: an editor, ratio",
            ],
        ),
        (1, ["1 writer: without the trail, µs a write", "1 writer: an admin, ratio", "1 writer: an editor, ratio"]),
    ] {
        let mut rounds = Vec::new();
        for first in 0..ROUNDS {
            // Each client is first, second and third equally often.
            let mut times = [0.0; 3];
            for client in (first..first + 3).map(|turn| turn % 3) {
                times[client] = round(&clients[client], writers).await?;
            }
            rounds.push(times);
        }
        let median = |figure: fn(&[f64; 3]) -> f64| {
            let mut all: Vec<_> = rounds.iter().map(figure).collect();
            all.sort_by(f64::total_cmp);
            all[ROUNDS / 2]
        };
        figures.push((time, median(|times| times[0] * 1e6)));
        figures.push((by_admin, median(|times| times[1] / times[0])));
        figures.push((by_editor, median(|times| times[2] / times[0])));
    }
    Ok(figures)
}

/// Each writer changes a label of its own Job. Returns the seconds for each write.
async fn round(client: &Client, writers: usize) -> anyhow::Result<f64> {
    let began = Instant::now();
    let write = async |writer| {
        let job = path_of(&Ref::new(Kind::Job, &Key::new("default", format!("j{writer}"))));
        for number in 0..WRITES_PER_WRITER {
            client
                .json::<Value>(Call::merge_patch(&job, &json!({"metadata": {"labels": {"n": number.to_string()}}})))
                .await?;
        }
        anyhow::Ok(())
    };
    futures::future::try_join_all((0..writers).map(write)).await?;
    Ok(began.elapsed().as_secs_f64() / (writers * WRITES_PER_WRITER) as f64)
}
