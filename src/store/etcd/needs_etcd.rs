//! Against real etcd processes on loopback.

use std::path::PathBuf;

use futures::{FutureExt, StreamExt};

use super::cluster::Cluster;
use super::*;
use crate::store::contract::{
    candidates_become, contract, delete, everything, fenced, fill, put, set, soon, unguarded, value, write,
};

async fn fresh() -> (Cluster, Arc<Etcd>) {
    let cluster = Cluster::start(1, &[]).await;
    let store = Arc::new(open(&cluster.options()).await);
    (cluster, store)
}

contract!(fresh().await, #[ignore = "needs etcd"]);

async fn open(options: &EtcdOptions) -> Etcd {
    soon(Etcd::open(options)).await.unwrap()
}

async fn refusal(options: &EtcdOptions) -> String {
    soon(Etcd::open(options)).await.err().unwrap().to_string()
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
}

/// Makes sure that `key` is written exactly once, as a caller does through an outage.
async fn create(store: &Etcd, key: &str) {
    let txn = Txn { guards: vec![Guard::Absent { key: key.into() }], writes: vec![set(key, "")] };
    until(async || match store.commit(txn.clone()).await {
        Ok(_) => true,
        Err(StoreError::Unknown(_) | StoreError::Unavailable(_)) => false,
        Err(error) => panic!("{error}"),
    })
    .await;
}

async fn next_key(watch: &mut BoxStream<'static, Result<Batch>>) -> String {
    soon(watch.next()).await.unwrap().unwrap().events[0].key().to_owned()
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn opening_waits_for_an_etcd_that_is_not_up_yet() {
    let mut cluster = Cluster::start(1, &[]).await;
    // An etcd killed before it first serves may never start again.
    cluster.client(0).await;
    cluster.kill(0);
    let options = cluster.options();
    let mut opening = Box::pin(Etcd::open(&options));
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut opening).await.is_err());
    cluster.launch(0);
    put(&soon(opening).await.unwrap(), "k", "v").await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn prefixes_keep_clusters_apart_and_each_has_a_format() {
    let (cluster, store) = fresh().await;
    put(&*store, "k", "v").await;
    let other = EtcdOptions { prefix: "/berth2/".into(), ..cluster.options() };
    assert_eq!(everything(&open(&other).await).await, []);
    cluster.client(0).await.put("/berth2/format", "2", None).await.unwrap();
    assert!(refusal(&other).await.contains("has format 2"));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_listing_too_large_for_one_reply_comes_in_shorter_pages() {
    let (_cluster, store) = fresh().await;
    for n in 0..26 {
        put(&*store, &n.to_string(), vec![n; 1_400_000]).await;
    }
    assert_eq!(everything(&*store).await.len(), 26);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn the_leader_compacts_and_late_readers_are_told() {
    let cluster = Cluster::start(1, &[]).await;
    let compact_every = Some(Duration::from_millis(50));
    let store = open(&EtcdOptions { compact_every, ..cluster.options() }).await;
    // There are three pages, because the second is fetched ahead.
    let old = fill(&store, "", 16_100).await;
    let mut listing = store.list("");
    assert!(listing.next().await.unwrap().unwrap().more);
    put(&store, "k", "v").await;
    let _leader = store.campaign("a").await.unwrap();
    until(async || store.watch("", old).next().await == Some(Err(StoreError::Compacted))).await;
    assert_eq!(listing.collect::<Vec<_>>().await.pop().and_then(Result::err), Some(StoreError::Compacted));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn calls_and_watches_move_on_from_a_frozen_or_dead_member() {
    let mut cluster = Cluster::start(3, &[]).await;
    for (round, fail) in [Cluster::freeze, Cluster::kill].into_iter().enumerate() {
        let store = open(&cluster.options()).await;
        let reply = store.connection.range("any", None).await.unwrap();
        let used = cluster.index_of(reply.header().unwrap().member_id()).await;
        let watch = &mut store.watch(&format!("{round}/"), 1);
        create(&store, &format!("{round}/before")).await;
        assert_eq!(next_key(watch).await, format!("{round}/before"));

        fail(&mut cluster, used);
        create(&store, &format!("{round}/after")).await;
        assert_eq!(next_key(watch).await, format!("{round}/after"));
        cluster.kill(used);
        cluster.launch(used);
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn without_a_quorum_the_leader_stands_down_and_with_one_all_resumes() {
    let mut cluster = Cluster::start(3, &[]).await;
    let store = Arc::new(open(&cluster.options()).await);
    let leader = soon(store.campaign("a")).await.unwrap();
    let rival = store.clone();
    let waiting = tokio::spawn(async move { rival.campaign("b").await });
    until(async || store.candidates().borrow().contains(&"b".to_owned())).await;
    let mut watch = store.watch("kept", 1);
    assert!(watch.next().now_or_never().is_none());

    cluster.kill(0);
    cluster.kill(1);
    let (write, read, ()) =
        soon(async { tokio::join!(store.commit(unguarded([set("maybe", "")])), store.get("k"), leader.lost()) }).await;
    assert!(matches!(write, Err(StoreError::Unknown(_) | StoreError::Unavailable(_))), "{write:?}");
    assert!(matches!(read, Err(StoreError::Unavailable(_))), "{read:?}");

    cluster.launch(0);
    let successor = soon(waiting).await.unwrap().unwrap();
    assert!(successor.term() > leader.term());
    create(&store, "kept").await;
    assert_eq!(next_key(&mut watch).await, "kept");
    assert_eq!(fenced(&*store, leader.fence()).await, Outcome::Deposed);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_write_that_gets_no_answer_is_unknown() {
    let (mut cluster, store) = fresh().await;
    cluster.freeze(0);
    // The first poll picks the member, before any other call can find it frozen.
    let outcome = soon(store.commit(unguarded([set("k", "v")]))).await;
    assert!(matches!(outcome, Err(StoreError::Unknown(_))), "{outcome:?}");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_leader_that_dies_without_a_word_is_replaced() {
    let (cluster, store) = fresh().await;
    let options = cluster.options();
    let die_leading = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        // Ending the runtime leaves nothing to renew or revoke the lease.
        runtime.block_on(async { open(&options).await.campaign("dead").await.unwrap().fence() })
    };
    let dead = tokio::task::spawn_blocking(die_leading).await.unwrap();
    let successor = soon(store.campaign("b")).await.unwrap();
    assert!(successor.term() > dead.term);
    assert_eq!(fenced(&*store, dead).await, Outcome::Deposed);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_revoked_leader_is_told_and_a_revoked_candidate_stands_again() {
    let (cluster, store) = fresh().await;
    let leader = store.campaign("a").await.unwrap();
    let rival = store.clone();
    let waiting = tokio::spawn(async move { rival.campaign("b").await });
    candidates_become(&*store, &["a", "b"]).await;
    let mut client = cluster.client(0).await;
    let mut leases: Vec<i64> = client.leases().await.unwrap().leases().iter().map(|lease| lease.id()).collect();
    leases.sort_by_key(|id| id.cast_unsigned() == leader.fence().seat);
    for &id in &leases {
        client.lease_revoke(id).await.unwrap();
    }
    soon(leader.lost()).await;
    let successor = soon(waiting).await.unwrap().unwrap();
    assert!(!leases.contains(&successor.fence().seat.cast_signed()));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn past_its_quota_etcd_refuses_puts_until_the_operator_makes_room() {
    let cluster = Cluster::start(1, &["--quota-backend-bytes=4000000"]).await;
    let store = open(&cluster.options()).await;
    put(&store, "kept", "v").await;
    let large = unguarded([set("large", vec![0; 300_000])]);
    until(async || matches!(store.commit(large.clone()).await, Err(StoreError::Full(_)))).await;
    assert_eq!(value(&open(&cluster.options()).await, "kept").await.unwrap(), "v");
    let revision = write(&store, [delete("large")]).await;

    let mut client = cluster.client(0).await;
    let physical = etcd_client::CompactionOptions::new().with_physical();
    client.compact(revision.cast_signed(), Some(physical)).await.unwrap();
    client.defragment().await.unwrap();
    let mut member = etcd_client::AlarmOptions::new();
    member.with_member(client.status().await.unwrap().header().unwrap().member_id());
    let action = etcd_client::AlarmAction::Deactivate;
    let alarm = etcd_client::AlarmType::Nospace;
    client.alarm(action, alarm, Some(member)).await.unwrap();
    put(&store, "after", "v").await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_user_confined_to_the_prefix_works_and_logs_in_again_by_itself() {
    let mut cluster = Cluster::start(1, &["--bcrypt-cost=4"]).await;
    let mut client = cluster.client(0).await;
    for name in ["root", "berth"] {
        client.user_add(name, "secret", None).await.unwrap();
        client.role_add(name).await.unwrap();
        client.user_grant_role(name, name).await.unwrap();
    }
    let permission = etcd_client::Permission::read_write("/berth/").with_prefix();
    client.role_grant_permission("berth", permission).await.unwrap();
    client.auth_enable().await.unwrap();
    let login = |password: &str| EtcdOptions { login: Some(("berth".into(), password.into())), ..cluster.options() };
    assert!(refusal(&cluster.options()).await.contains("user and password"));
    assert!(refusal(&login("wrong")).await.contains("user and password"));
    let elsewhere = EtcdOptions { prefix: "/other".into(), ..login("secret") };
    assert!(refusal(&elsewhere).await.contains("under the prefix"));

    let store = open(&login("secret")).await;
    // Whether such a user may compact depends on etcd's release.
    client.update_user(Some(("berth".into(), "secret".into()))).await.unwrap();
    let is_refused = client.compact(1, None).await.is_err_and(|error| error.to_string().contains("permission denied"));
    until(async || store.warning().is_some() == is_refused).await;

    // Setting a password ends the user's tokens, as expiry does.
    client.update_user(Some(("root".into(), "secret".into()))).await.unwrap();
    client.user_change_password("berth", "secret").await.unwrap();
    put(&store, "a", "").await;
    client.user_change_password("berth", "secret").await.unwrap();
    let mut watch = store.watch("", 1);
    assert_eq!(next_key(&mut watch).await, "a");
    soon(store.campaign("a")).await.unwrap().resign().await;

    cluster.kill(0);
    cluster.launch(0);
    create(&store, "b").await;
    assert_eq!(next_key(&mut watch).await, "b");
}

/// Writes a new authority, and a certificate and key for 127.0.0.1 that it has signed.
fn certificates(folder: &tempfile::TempDir) -> [PathBuf; 3] {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    [("ca", authority.pem()), ("cert", leaf.pem()), ("key", key.serialize_pem())].map(|(name, pem)| {
        std::fs::write(folder.path().join(name), pem).unwrap();
        folder.path().join(name)
    })
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn tls_checks_both_ends() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let ([ca, cert, key], [other_ca, ..]) = (certificates(&folders[0]), certificates(&folders[1]));
    let cluster = Cluster::start_with_tls(&ca, &cert, &key).await;
    let anonymous = EtcdOptions { ca_file: Some(ca), ..cluster.options() };
    let good = EtcdOptions { cert_file: Some(cert), key_file: Some(key), ..anonymous.clone() };
    put(&open(&good).await, "k", "v").await;
    for (options, complaint) in [
        (anonymous, "TLS with etcd failed"),
        (EtcdOptions { ca_file: Some(other_ca), ..good.clone() }, "TLS with etcd failed"),
        (EtcdOptions { ca_file: None, ..good.clone() }, "need the file of the CA"),
        (EtcdOptions { key_file: good.ca_file.clone(), ..good.clone() }, "PEM files"),
    ] {
        let error = refusal(&options).await;
        assert!(error.contains(complaint), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_member_is_defragmented_once_most_of_its_file_is_free() {
    use crate::store::Members;

    let (cluster, store) = fresh().await;
    let members = super::members::EtcdMembers::new(&cluster.options()).unwrap();
    for _ in 0..80 {
        put(&*store, "large", "x".repeat(512 << 10)).await;
    }
    put(&*store, "large", "small").await;
    assert_eq!(members.defragment().await.unwrap(), 0, "the history is still in use");

    let mut client = cluster.client(0).await;
    let revision = client.get("any", None).await.unwrap().header().unwrap().revision();
    client.compact(revision, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    // etcd counts pages as free only at a later commit.
    until(async || {
        put(&*store, "later", "").await;
        members.defragment().await.unwrap() > 32 << 20
    })
    .await;
    assert_eq!(store.get("large").await.unwrap().unwrap().value, "small");
}
