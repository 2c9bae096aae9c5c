use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};

use anyhow::Result;

use super::*;

#[test]
fn data_follows_a_volume_to_another_node() -> Result<()> {
    let site = Site::new();
    let a = site.node("a", UNPRIVILEGED);
    let b = site.node("b", UNPRIVILEGED);
    let id = a.create("db", MIB)?;
    let target = a.bring_up(&id)?;
    fs::write(target.join("row"), [7; 100_000])?;
    let usage = a.bytes(&id, &target)?;
    assert!(usage.used >= 100_000 && usage.total == MIB, "{usage:?}");

    assert_eq!(code(b.attach(&id)), Code::FailedPrecondition);
    a.take_down(&id)?;
    assert!(!target.is_symlink());
    assert_eq!(fs::read(b.bring_up(&id)?.join("row"))?, [7; 100_000]);
    Ok(())
}

#[test]
fn a_step_out_of_order_is_refused() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let id = node.create("db", MIB)?;
    assert_eq!(code(node.stage(&id)), Code::FailedPrecondition);
    node.attach(&id)?;
    assert_eq!(code(node.publish(&id, "task", false)), Code::FailedPrecondition);
    node.bring_up(&id)?;
    assert_eq!(code(node.publish(&id, "second", false)), Code::FailedPrecondition);
    assert_eq!(code(node.publish(&id, "task", true)), Code::AlreadyExists);
    assert_eq!(code(node.unstage(&id)), Code::FailedPrecondition);
    assert_eq!(code(node.detach_from(&id, "a")), Code::FailedPrecondition);
    assert_eq!(code(node.delete(&id)), Code::FailedPrecondition);
    node.take_down(&id)?;
    node.take_down(&id)?;
    node.delete(&id)?;
    assert_eq!(fs::read_dir(site.path("pool/volumes"))?.count(), 0);
    Ok(())
}

#[test]
fn a_dead_node_can_be_detached_and_cleans_up_when_it_returns() -> Result<()> {
    let site = Site::new();
    let b = site.node("b", UNPRIVILEGED);
    let id = b.create("db", MIB)?;
    let stale = site.node("a", UNPRIVILEGED).bring_up(&id)?;
    b.detach_from(&id, "a")?;
    fs::write(b.bring_up(&id)?.join("row"), "kept")?;

    site.node("a", UNPRIVILEGED).take_down(&id)?;
    assert!(!stale.is_symlink());
    assert_eq!(fs::read_to_string(b.mount_point(&id, "task").join("row"))?, "kept");
    assert_eq!(code(b.delete(&id)), Code::FailedPrecondition);
    Ok(())
}

#[test]
fn a_machine_that_takes_over_a_name_is_not_held_to_what_the_last_one_staged() -> Result<()> {
    let site = Site::new();
    let old = site.node("a", UNPRIVILEGED);
    let other = site.node("b", UNPRIVILEGED);
    let id = old.create("data", MIB)?;
    old.bring_up(&id)?;
    let new = site.node_in_boot("a", "second", UNPRIVILEGED);
    assert_eq!(code(other.detach_from(&id, "a")), Code::FailedPrecondition);
    drop(old);
    other.detach_from(&id, "a")?;

    new.attach(&id)?;
    new.stage(&id)?;
    assert_eq!(code(new.detach_from(&id, "a")), Code::FailedPrecondition);
    // As for an agent that has been given a new data folder.
    fs::remove_dir_all(site.path("mounts")).expect("the staging folder goes");
    Ok(new.detach_from(&id, "a")?)
}

#[test]
fn of_nodes_that_race_to_attach_exactly_one_wins() -> Result<()> {
    let site = Site::new();
    let start = std::sync::Barrier::new(8);
    let race = |name: String| {
        start.wait();
        let node = site.node(&name, UNPRIVILEGED);
        loop {
            match code(node.create("db", MIB).and_then(|id| node.attach(&id))) {
                Code::Aborted => {}
                outcome => return outcome,
            }
        }
    };
    let mut outcomes: Vec<_> = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..8).map(|n| scope.spawn(move || race(format!("node-{n}")))).collect();
        racers.into_iter().map(|racer| racer.join().expect("no panic")).collect()
    });
    outcomes.retain(|outcome| *outcome != Code::FailedPrecondition);
    assert_eq!(outcomes, [Code::Ok]);
    Ok(())
}

#[test]
fn multi_node_single_writer_admits_readers_but_no_second_writer() -> Result<()> {
    let site = Site::new();
    let [a, b] = ["a", "b"].map(|n| site.node(n, UNPRIVILEGED).using(filesystem(Mode::MultiNodeSingleWriter, &[])));
    let id = a.create("db", MIB)?;
    fs::write(a.bring_up(&id)?.join("row"), "shared")?;
    assert_eq!(code(b.bring_up(&id)), Code::FailedPrecondition);
    assert_eq!(fs::read_to_string(b.publish(&id, "reader", true)?.join("row"))?, "shared");

    let listed = a.driver.list_volumes(Default::default())?.entries.remove(0);
    assert_eq!(listed.status.expect("a status").published_node_ids, ["a", "b"]);
    Ok(())
}

#[test]
fn a_snapshot_keeps_links_holes_and_modes_and_outlives_its_volume() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let id = node.create("db", MIB)?;
    let data = node.bring_up(&id)?;
    fs::create_dir_all(site.path("outside"))?;
    fs::write(site.path("outside/precious"), "")?;
    fs::create_dir(data.join("sealed"))?;
    fs::File::create(data.join("sealed/sparse"))?.write_all_at(b"end", 64 << 20)?;
    fs::hard_link(data.join("sealed/sparse"), data.join("twin"))?;
    symlink(site.path("outside"), data.join("escape"))?;
    fs::set_permissions(data.join("sealed"), fs::Permissions::from_mode(0o500))?;
    let original = fs::metadata(data.join("twin"))?;

    let snapshot = node.snapshot(&id, "nightly")?;
    node.take_down(&id)?;
    node.delete(&id)?;
    assert!(site.path("outside/precious").exists());

    let id = node.restore("again", MIB, snapshot.clone())?;
    let data = node.bring_up(&id)?;
    let copy = fs::metadata(data.join("sealed/sparse"))?;
    assert_eq!((copy.len(), copy.nlink(), copy.modified()?), (original.len(), 2, original.modified()?));
    assert!(copy.blocks() < 2048 && fs::read(data.join("twin"))?.ends_with(b"\0end"));
    assert_eq!(fs::metadata(data.join("sealed"))?.mode() & 0o777, 0o500);
    assert_eq!(fs::read_link(data.join("escape"))?, site.path("outside"));

    node.take_down(&id)?;
    node.delete(&id)?;
    node.driver.delete_snapshot(csi::DeleteSnapshotRequest { snapshot_id: snapshot, ..Default::default() })?;
    Ok(())
}

#[test]
fn a_create_that_was_cut_short_starts_over() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let id = node.create("db", MIB)?;
    let dir = site.path("pool/volumes").join(&id);
    fs::write(dir.join("data/half-copied"), "")?;
    fs::remove_file(dir.join("record.json"))?;

    assert_eq!(code(node.attach(&id)), Code::NotFound);
    assert_eq!(node.create("db", MIB)?, id);
    assert_eq!(fs::read_dir(node.bring_up(&id)?)?.count(), 0);
    Ok(())
}

#[test]
fn a_damaged_record_is_an_error_and_costs_no_data() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let id = node.create("db", MIB)?;
    let dir = site.path("pool/volumes").join(&id);
    fs::write(dir.join("data/row"), "")?;
    fs::write(dir.join("record.json"), "{")?;
    assert_eq!((code(node.create("db", MIB)), code(node.delete(&id))), (Code::Internal, Code::Internal));
    assert!(dir.join("data/row").exists());
    Ok(())
}

#[test]
fn a_used_volume_that_has_lost_its_record_is_not_taken_for_a_leftover() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let id = node.create("db", MIB)?;
    fs::write(node.bring_up(&id)?.join("row"), "")?;
    let dir = site.path("pool/volumes").join(&id);
    fs::rename(dir.join("record.json"), site.path("record.json"))?;

    assert_eq!(code(node.create("db", MIB)), Code::Internal);
    assert_eq!(code(node.detach_from(&id, "a")), Code::Internal);
    assert_eq!(code(node.delete(&id)), Code::Internal);
    assert!(dir.join("data/row").exists());

    fs::rename(site.path("record.json"), dir.join("record.json"))?;
    node.take_down(&id)?;
    node.delete(&id)?;
    assert!(!dir.exists());
    Ok(())
}

#[test]
fn a_pool_that_has_been_unmounted_does_not_call_its_volumes_deleted() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let id = node.create("db", MIB)?;
    fs::rename(site.path("pool"), site.path("elsewhere"))?;
    fs::create_dir(site.path("pool"))?;
    assert_eq!(code(node.delete(&id)), Code::Internal);
    assert_eq!(code(node.detach_from(&id, "a")), Code::Internal);
    Ok(())
}

#[test]
fn a_target_that_holds_files_is_neither_replaced_nor_removed() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let id = node.create("db", MIB)?;
    let target = node.mount_point(&id, "task");
    fs::create_dir(&target)?;
    fs::write(target.join("row"), "")?;
    assert!(node.bring_up(&id).is_err() && node.unpublish(&id, "task").is_err());
    assert!(target.join("row").exists());
    Ok(())
}

#[test]
fn what_cannot_be_served_is_refused_at_creation() {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    assert_eq!(code(node.create("huge", i64::MAX)), Code::OutOfRange);
    let node = node.using(block(Mode::SingleNodeWriter));
    assert!(node.create("raw", MIB).is_err_and(|status| status.message().contains("it is not root")));
    let node = node.using(filesystem(Mode::SingleNodeWriter, &["password=hunter2"]));
    assert!(node.create("flags", MIB).is_err_and(|status| !status.message().contains("hunter2")));
}

#[test]
fn a_per_node_pool_does_not_answer_for_another() -> Result<()> {
    let site = Site::new();
    let own_pool = |name: &str| -> Result<Node<'_>> {
        let mut node = site.node(name, UNPRIVILEGED);
        node.driver.pool = Pool::open(&site.path(name), name, "first", true)?;
        Ok(node)
    };
    let a = own_pool("a")?;
    let b = own_pool("b")?;
    let id = a.create("db", MIB)?;
    assert_eq!(code(b.delete(&id)), Code::FailedPrecondition);
    assert_eq!(code(b.using(filesystem(Mode::MultiNodeMultiWriter, &[])).create("x", MIB)), Code::InvalidArgument);
    assert!(
        Pool::open(&site.path("a"), "b", "first", true).is_err()
            && Pool::open(&site.path("a"), "a", "first", false).is_err()
    );
    Ok(())
}

#[test]
fn a_pool_in_a_newer_format_is_refused() -> Result<()> {
    let site = Site::new();
    fs::write(site.path("pool.json"), r#"{"format": 2}"#)?;
    let refusal = Pool::open(&site.path(""), "a", "first", false).err().expect("a refusal");
    assert!(refusal.to_string().contains("newer berth"), "{refusal}");
    Ok(())
}
