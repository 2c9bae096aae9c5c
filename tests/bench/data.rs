//! Moves and backs up a volume between real agents, in turn with plain rsync and plain restic on the same files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::rig::{Process, Rig};
use crate::trial::Figures;

const PASSWORD: &str = "bench";

const ONE_GIB: &str = "for i in $(seq 15); do head -c 64M /dev/urandom > large-$i; done
    mkdir small; head -c 64M /dev/urandom | split -a 4 -b 32k - small/";
const MANY_FILES: &str = "for i in $(seq 100); do mkdir $i; head -c 1000k /dev/urandom | split -a 3 -b 1k - $i/; done";

/// Writes to the volume about a hundred times a second, and notes outside it when it did.
const WRITER: &str =
    "echo $$ > $BENCH/pid; while true; do date +%s.%N | tee -a data/hot >> $BENCH/beats; sleep 0.01; done";

pub struct Case {
    pub name: &'static str,
    backing: &'static str,
    plugin_flags: &'static [&'static str],
    fill: &'static str,
    rounds: usize,
}

pub const CASES: [Case; 4] = [
    Case { name: "folders", backing: "folder", plugin_flags: &[], fill: ONE_GIB, rounds: 3 },
    Case { name: "images", backing: "image", plugin_flags: &[], fill: ONE_GIB, rounds: 3 },
    Case { name: "XFS pool", backing: "image", plugin_flags: &["--pool-image", "8Gi"], fill: ONE_GIB, rounds: 3 },
    Case { name: "many files", backing: "folder", plugin_flags: &[], fill: MANY_FILES, rounds: 1 },
];

struct Bench {
    berth: PathBuf,
    _agents: Vec<Process>,
    rig: Rig,
}

pub async fn run(berth: &Path, case: &Case) -> anyhow::Result<Figures> {
    let bench = Bench::start(berth, case).await?;
    let is_over = AtomicBool::new(false);
    let (rounds, memory) = std::thread::scope(|threads| {
        let memory = threads.spawn(|| largest_process(&bench.berth, &is_over));
        let rounds: anyhow::Result<Vec<_>> = (0..case.rounds).map(|round| bench.round(case, round)).collect();
        is_over.store(true, Ordering::Relaxed);
        (rounds, memory.join().unwrap_or_default())
    });
    bench.shell(
        "berth delete job/writer; berth delete volumes --all --yes; berth delete job/disks; umount -l pool-a pool-b || true",
    )?;

    let rounds = rounds?;
    let median = |at: usize| {
        let mut values: Vec<_> = rounds.iter().map(|round| round[at].1).collect();
        values.sort_by(f64::total_cmp);
        (rounds[0][at].0, values[case.rounds / 2])
    };
    Ok((0..rounds[0].len()).map(median).chain([("Own memory of Berth's largest process, MiB", memory)]).collect())
}

impl Bench {
    async fn start(berth: &Path, case: &Case) -> anyhow::Result<Self> {
        let berth = berth.canonicalize()?;
        let (rig, _) = Rig::start(&berth, false).await?;
        let folder = rig.folder.path().to_owned();
        let agent = |node: &str| {
            let mut agent = Command::new(&berth);
            agent.args(["agent", "--name", node, "--server", &rig.server, "--address", "127.0.0.1", "--dns", "off"]);
            agent.arg("--token-file").arg(rig.data().join("join-token")).arg("--data-dir").arg(folder.join(node));
            Process::start(&mut agent, &folder.join(format!("{node}.log")))
        };
        let bench = Self { _agents: vec![agent("a")?, agent("b")?], berth, rig };
        bench.shell("berth wait --for=condition=Ready node/a node/b")?;

        let pool = format!("{}/pool-$(BERTH_NODE)", folder.display());
        let command = [&["berth", "csi-local", "--per-node", "--pool", &pool], case.plugin_flags].concat();
        let plugin = json!({"name": "plugin", "command": command, "csiPlugin": {"name": "disks", "type": "Monolith"}});
        bench.apply("Job", "disks", json!({"type": "System", "tasks": [plugin]}))?;
        let place = json!([{"local.csi.berth.dev/node": "a"}]);
        let parameters = json!({"backing": case.backing});
        bench.apply("Volume", "data", json!({"plugin": "disks", "capacity": "2Gi", "reclaim": "Delete", "parameters": parameters, "topology": place}))?;
        let mounts = json!([{"volume": "data", "path": "data"}]);
        let writer =
            json!({"name": "main", "command": ["sh", "-c", WRITER], "env": {"BENCH": folder}, "mounts": mounts});
        bench.apply("Job", "writer", json!({"tasks": [writer], "update": {"minReady": "0s"}}))?;
        bench.apply("Secret", "keys", json!({"data": {"RESTIC_PASSWORD": PASSWORD}}))?;
        bench.shell(&format!("cd /proc/$(cat pid)/cwd/data; {}; sync", case.fill))?;
        Ok(bench)
    }

    /// Returns the seconds that the script took.
    fn shell(&self, script: &str) -> anyhow::Result<f64> {
        let search = format!("{}:{}", self.berth.parent().unwrap_or(&self.berth).display(), std::env::var("PATH")?);
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.rig.folder.path()).env("PATH", search);
        shell.env("BERTH_CONFIG", self.rig.data().join("kubeconfig")).env("RESTIC_PASSWORD", PASSWORD);
        let began = Instant::now();
        let output = shell.env("RESTIC_CACHE_DIR", self.rig.folder.path().join("cache")).output()?;
        ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(began.elapsed().as_secs_f64())
    }

    fn apply(&self, kind: &str, name: &str, spec: Value) -> anyhow::Result<()> {
        let record = json!({"apiVersion": "berth.dev/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        fs::write(self.rig.folder.path().join("manifest.json"), record.to_string())?;
        self.shell("berth apply -f manifest.json --wait").map(drop)
    }

    /// Returns the seconds that the script took, and the longest time for which the job did not write meanwhile.
    fn watching_the_job(&self, script: &str) -> anyhow::Result<(f64, f64)> {
        self.shell("sync; : > beats; sleep 0.2")?;
        let seconds = self.shell(script)?;
        self.shell("sleep 0.2")?;
        let beats = fs::read_to_string(self.rig.folder.path().join("beats"))?;
        let beats: Vec<f64> = beats.lines().filter_map(|line| line.parse().ok()).collect();
        let longest = beats.windows(2).map(|pair| pair[1] - pair[0]).max_by(f64::total_cmp);
        Ok((seconds, longest.context("the job has not written")?))
    }

    /// Every copy finds the files in the page cache, and every backup goes to an empty repository.
    fn round(&self, case: &Case, round: usize) -> anyhow::Result<Figures> {
        let data = "/proc/$(cat pid)/cwd/data";
        self.shell(&format!("tar c -C {data} --exclude hot . | cat > /dev/null; restic init --repo plain; sync"))?;
        let rsync = self.shell(&format!("rsync -aHAX {data}/ copy/"))?;
        let synced = rsync + self.shell("sync -f copy")?;
        let restic = self.shell(&format!("repository=$PWD/plain; cd {data}; restic backup --repo $repository ."))?;
        self.shell("rm -r copy plain")?;

        let url = self.rig.folder.path().join(format!("repository-{round}"));
        self.apply("Repository", "offsite", json!({"url": url, "secret": "default/keys"}))?;
        // csi-local takes no snapshot of a folder that is being written to.
        let method = if case.backing == "folder" { "--live" } else { "" };
        let (backup, pause) = self.watching_the_job(&format!("berth backup data --to offsite {method}"))?;
        self.shell("berth delete repository/offsite; rm -r repository-*")?;

        let (moved, stop) = self.watching_the_job(&format!("berth move data --to-node {}", ["b", "a"][round % 2]))?;
        self.shell("berth delete $(berth get volumes -o name | grep before)")?;
        let figures = [
            ("Move, s", moved),
            ("Longest stop of the job in it, s", stop),
            ("Plain rsync, s", rsync),
            ("Plain rsync and then sync, s", synced),
            ("Rate of the move, over plain rsync's", rsync / moved),
            ("Rate of the move, over that of rsync and sync", synced / moved),
            ("Backup, s", backup),
            ("Longest pause of the job in it, s", pause),
            ("Plain restic, s", restic),
            ("Time of the backup, over plain restic's", backup / restic),
        ];
        Ok(figures.into())
    }
}

/// The most anonymous memory, in MiB, that any process of this program was seen to have.
fn largest_process(berth: &Path, is_over: &AtomicBool) -> f64 {
    let of = |process: PathBuf| {
        fs::read_link(process.join("exe")).ok().filter(|program| program == berth)?;
        let status = fs::read_to_string(process.join("status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<f64>().ok())
    };
    let mut most = 0.0;
    while !is_over.load(Ordering::Relaxed) {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        most = processes.filter_map(|entry| of(entry.path())).fold(most, f64::max);
        std::thread::sleep(Duration::from_millis(200));
    }
    most / 1024.0
}
