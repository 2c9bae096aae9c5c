use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use tempfile::TempDir;
use tokio::task::unconstrained;

use super::*;
use crate::store::contract::{contract, delete, everything, fenced, put, set, soon, unguarded, value, write};
use crate::store::{Event, Guard};

fn scratch() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.redb");
    (folder, path)
}

async fn fresh() -> (TempDir, Arc<Embedded>) {
    let (folder, path) = scratch();
    (folder, Arc::new(Embedded::open(&path).await.unwrap()))
}

contract!(fresh().await);

/// This variable is set in a test's child process, and holds the path of the child's store.
const CHILD: &str = "BERTH_TEST_STORE";

fn child_arguments(test: &str) -> Vec<String> {
    let binary = std::env::current_exe().unwrap().display().to_string();
    let test = format!("store::embedded::tests::{test}");
    [&binary, &test, "--exact", "--include-ignored", "--nocapture"].map(String::from).into()
}

/// Runs a test again in a process of its own, after a shell has prepared that process.
fn run_in_child(mut shell: Command, preparation: &str, test: &str) {
    let (folder, path) = scratch();
    shell.args(["-c", &format!("{preparation} && exec \"$@\"")]).arg(folder.path());
    let output = shell.args(child_arguments(test)).env(CHILD, path).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(text.contains("1 passed"), "{text}");
}

#[tokio::test]
async fn entries_revisions_and_terms_outlive_the_process() {
    let (_folder, path) = scratch();
    let store = Embedded::open(&path).await.unwrap();
    let old = store.campaign("a").await.unwrap().fence();
    let revision = put(&store, "k", "v").await;
    drop(store);

    let store = Embedded::open(&path).await.unwrap();
    assert_eq!(store.get("k").await.unwrap().unwrap().revision, revision);
    assert_eq!(store.watch("", revision - 1).next().await, Some(Err(StoreError::Compacted)));
    let leader = store.campaign("a").await.unwrap();
    assert!(leader.term() > old.term);
    assert_eq!(fenced(&store, old).await, Outcome::Deposed);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_watcher_gets_the_very_bytes_that_were_committed() {
    let (_folder, store) = fresh().await;
    let mut watch = store.watch("", 1);
    let value = Bytes::from(vec![1; 100]);
    put(&*store, "k", value.clone()).await;
    let events = watch.next().await.unwrap().unwrap().events;
    assert!(matches!(&events[..], [Event::Put(entry)] if entry.value.as_ptr() == value.as_ptr()));
}

#[tokio::test]
async fn transactions_that_share_an_fsync_act_as_if_made_one_by_one() {
    let (_folder, store) = fresh().await;
    let model = crate::store::Memory::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut txns = Vec::new();
    let mut expected = Vec::new();
    for n in 0..2000 {
        let [guarded, key] = [(); 2].map(|()| random.u8(..4).to_string());
        let guard = match random.bool() {
            true => Guard::Absent { key: guarded },
            false => Guard::Unchanged { key: guarded, revision: model.revision() },
        };
        let write = if random.bool() { set(&key, n.to_string()) } else { delete(&key) };
        let txn = Txn { guards: vec![guard; random.usize(..2)], writes: vec![write] };
        expected.push(model.commit(txn.clone()).await);
        txns.push(txn);
    }
    // Without tokio's budget, each commit joins the queue at its first poll, so they are queued in order.
    let mut commits: Vec<_> = txns.into_iter().map(|txn| unconstrained(store.commit(txn))).collect();
    for commit in &mut commits {
        if let Some(outcome) = (&mut *commit).now_or_never() {
            *commit = unconstrained(std::future::ready(outcome).boxed());
        }
    }
    assert_eq!(futures::future::join_all(commits).await, expected);
    assert_eq!(everything(&*store).await, everything(&model).await);
}

#[tokio::test]
async fn rewriting_the_same_keys_reuses_space() {
    let (folder, store) = fresh().await;
    for round in 0..100 {
        write(&*store, (0..10).map(|n| set(&n.to_string(), vec![round; 20_000]))).await;
    }
    let size = folder.path().join("store.redb").metadata().unwrap().len();
    assert!(size < 4 << 20, "20 MB of rewrites left {size} bytes");
}

#[tokio::test]
async fn a_file_in_use_is_refused() {
    let (folder, _store) = fresh().await;
    let error = Embedded::open(&folder.path().join("store.redb")).await.err().unwrap();
    assert!(error.to_string().contains("in use by another process"), "{error}");
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let (_folder, path) = scratch();
    let store = Embedded::open(&path).await.unwrap();
    let transaction = store.disk.begin_write().unwrap();
    transaction.open_table(disk::META).unwrap().insert(disk::FORMAT_KEY, 2).unwrap();
    transaction.commit().unwrap();
    drop(store);
    assert!(matches!(Embedded::open(&path).await, Err(StoreError::NewerFormat(_))));
}

#[tokio::test]
async fn a_damaged_file_is_refused() {
    let (_folder, path) = scratch();
    put(&Embedded::open(&path).await.unwrap(), "k", "precious").await;
    let whole = std::fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.windows(8).position(|window| window == b"precious").unwrap()] ^= 1;
    let cut = |length| whole[..length].to_vec();
    for damaged in [flipped, cut(0), cut(100), cut(4096), cut(whole.len() / 2), vec![b'x'; 9000]] {
        std::fs::write(&path, &damaged).unwrap();
        let error = Embedded::open(&path).await.err();
        assert!(matches!(error, Some(StoreError::Corrupt(_))), "{}: {error:?}", damaged.len());
    }
}

/// Each lane counts upwards in two keys at once, and prints each count that was acknowledged.
async fn count_until_killed(path: &Path) {
    let store = &Embedded::open(path).await.unwrap();
    let lanes = (0..LANES).map(|lane| async move {
        for count in counted(store, lane).await + 1.. {
            let padded = format!("{count:<2000}");
            write(store, ["a", "b"].map(|side| set(&format!("{side}{lane}"), padded.clone()))).await;
            println!("\nacknowledged {lane} {count}");
        }
    });
    soon(futures::future::join_all(lanes)).await;
}

const LANES: usize = 4;

async fn counted(store: &Embedded, lane: usize) -> u64 {
    let count = value(store, &format!("a{lane}")).await;
    assert_eq!(count, value(store, &format!("b{lane}")).await, "half a transaction");
    count.map_or(0, |count| str::from_utf8(&count).unwrap().trim().parse().unwrap())
}

#[tokio::test]
async fn no_acknowledged_write_is_lost_in_200_kills() {
    if let Some(path) = std::env::var_os(CHILD) {
        return count_until_killed(path.as_ref()).await;
    }
    let (_folder, path) = scratch();
    let arguments = child_arguments("no_acknowledged_write_is_lost_in_200_kills");
    let mut random = fastrand::Rng::with_seed(1);
    let mut acknowledged = [0; LANES];
    for round in 0..200 {
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]).env(CHILD, &path).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut counts = lines.filter_map(|line| {
            let (lane, count) = line.strip_prefix("acknowledged ")?.split_once(' ')?;
            Some((lane.parse::<usize>().unwrap(), count.parse::<u64>().unwrap()))
        });
        let mut heard: Vec<_> = counts.by_ref().take(random.usize(1..8)).collect();
        // This sleep waits for nothing. It moves the kill to another point of the commit.
        std::thread::sleep(Duration::from_micros(random.u64(..2000)));
        child.kill().unwrap();
        child.wait().unwrap();
        heard.extend(counts);
        assert!(!heard.is_empty(), "the child failed in round {round}");
        for (lane, count) in heard {
            // A child counts on from what it finds, so a lost write shows as a repeated count.
            assert!(count > acknowledged[lane], "lane {lane} lost {count} in round {round}");
            acknowledged[lane] = count;
        }
    }
    let store = Embedded::open(&path).await.unwrap();
    for (lane, count) in acknowledged.into_iter().enumerate() {
        assert!(counted(&store, lane).await >= count);
    }
}

/// Writes until the store is full, and says how many entries were acknowledged.
async fn write_until_full(store: &Embedded) -> usize {
    for count in 0..1000 {
        match store.commit(unguarded([set(&format!("{count:04}"), vec![1; 50_000])])).await {
            Ok(_) => {}
            Err(StoreError::Full(_)) if count > 0 => return count,
            Err(error) => panic!("{error}"),
        }
    }
    panic!("the store never filled up");
}

#[tokio::test]
async fn a_write_that_the_kernel_refuses_loses_nothing_and_needs_no_restart() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let Some(path) = std::env::var_os(CHILD) else {
        let test = "a_write_that_the_kernel_refuses_loses_nothing_and_needs_no_restart";
        return run_in_child(Command::new("sh"), "trap '' XFSZ", test);
    };
    let store = Embedded::open(path.as_ref()).await.unwrap();
    let mut watch = store.watch("", 1);
    let usual = getrlimit(Resource::Fsize);
    setrlimit(Resource::Fsize, Rlimit { current: Some(2 << 20), ..usual }).unwrap();
    let count = write_until_full(&store).await;
    assert_eq!(everything(&store).await.len(), count);

    setrlimit(Resource::Fsize, usual).unwrap();
    let revision = put(&store, "after", vec![1; 4 << 20]).await;
    assert_eq!(everything(&store).await.len(), count + 1);
    assert_eq!(soon(watch.by_ref().skip(count).next()).await.unwrap().unwrap().revision, revision);
}

#[tokio::test]
#[ignore = "needs root"]
async fn needs_root_a_full_disk_loses_nothing_and_needs_no_restart() {
    let Some(path) = std::env::var_os(CHILD).map(PathBuf::from) else {
        let mut shell = Command::new("unshare");
        shell.args(["--mount", "sh"]);
        let test = "needs_root_a_full_disk_loses_nothing_and_needs_no_restart";
        return run_in_child(shell, "mount -t tmpfs -o size=16m tmpfs \"$0\"", test);
    };
    let ballast = path.with_file_name("ballast");
    let rest = path.with_file_name("rest");
    std::fs::write(&ballast, vec![1; 10 << 20]).unwrap();
    let store = Embedded::open(&path).await.unwrap();
    let count = write_until_full(&store).await;
    write(&store, [delete("0000")]).await;

    // Something else takes the last byte, so that even a deletion may fail.
    std::fs::write(rest, vec![1; 4 << 20]).unwrap_err();
    let deletion = store.commit(unguarded((1..count).step_by(2).map(|n| delete(&format!("{n:04}"))))).await;
    assert!(matches!(deletion, Ok(_) | Err(StoreError::Full(_))), "{deletion:?}");
    assert!(matches!(store.commit(unguarded([set("k", "")])).await, Err(StoreError::Full(_))));

    std::fs::remove_file(ballast).unwrap();
    put(&store, "after", vec![1; 1 << 20]).await;
    for n in (2..count).step_by(2) {
        assert_eq!(value(&store, &format!("{n:04}")).await.unwrap().len(), 50_000);
    }
}
