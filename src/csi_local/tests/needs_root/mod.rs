mod full_disk;

use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Result;

use super::*;
use crate::csi_local::host::ext4;
use crate::csi_local::host::loop_device::LoopDevice;

fn failure<T>(outcome: std::io::Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn image(site: &Site, id: &str) -> PathBuf {
    site.path(&format!("pool/volumes/{id}/disk.img"))
}

#[test]
#[ignore = "needs root"]
fn capacity_is_enforced_and_can_be_raised() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 16 * MIB)?;
    let data = node.bring_up(&id)?;
    assert_eq!(fs::read_dir(&data)?.count(), 0);
    fs::write(data.join("row"), "kept")?;
    let big = vec![1; 24 << 20];
    assert_eq!(failure(fs::write(data.join("big"), &big)), Some(ErrorKind::StorageFull));

    if !node.driver.grows_online() {
        assert_eq!(code(node.grow(&id, 64 * MIB)), Code::FailedPrecondition);
        node.take_down(&id)?;
    }
    node.grow(&id, 64 * MIB)?;
    node.grow_on_node(&id, &node.bring_up(&id)?)?;
    fs::write(data.join("big"), &big)?;
    assert_eq!(fs::read_to_string(data.join("row"))?, "kept");
    assert!(node.bytes(&id, &data)?.total > 48 * MIB);
    Ok(node.take_down(&id)?)
}

#[test]
#[ignore = "needs root"]
fn a_reader_cannot_write_beside_a_writer() -> Result<()> {
    let site = Site::new();
    for (name, mode) in [("image", Mode::SingleNodeMultiWriter), ("folder", Mode::MultiNodeMultiWriter)] {
        let node = site.node("a", Powers::detect()).using(filesystem(mode, &["noexec"]));
        let id = node.create(name, 16 * MIB)?;
        let writer = node.bring_up(&id)?;
        let reader = node.publish(&id, "reader", true)?;
        fs::write(writer.join("row"), name)?;
        assert_eq!(fs::read_to_string(reader.join("row"))?, name);
        assert_eq!(failure(fs::write(reader.join("row"), "")), Some(ErrorKind::ReadOnlyFilesystem));
        assert!(rustix::fs::statvfs(&writer)?.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC));
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_block_volume_is_a_device_that_grows_and_can_be_copied() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect()).using(block(Mode::SingleNodeMultiWriter));
    let id = node.create("raw", MIB)?;
    let target = node.bring_up(&id)?;
    let write_at = |path: &Path, at| fs::File::options().write(true).open(path)?.write_all_at(b"row", at);
    assert_eq!(failure(write_at(&target, 1 << 20)), Some(ErrorKind::StorageFull));
    node.grow(&id, 2 * MIB)?;
    node.grow_on_node(&id, &target)?;
    write_at(&target, 1 << 20)?;
    assert!(write_at(&node.publish(&id, "reader", true)?, 0).is_err());

    let source = content::Type::Volume(content::VolumeSource { volume_id: id.clone() });
    let clone = node.create_from("clone", 0, Some(source))?;
    assert_eq!(&fs::read(node.bring_up(&clone)?)?[1 << 20..][..3], b"row");

    node.unpublish(&id, "reader")?;
    node.take_down(&id)?;
    assert!(crate::csi_local::capture::claim_image(&image(&site, &id))?.is_some(), "a device still holds the image");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_snapshot_of_a_busy_image_is_of_one_instant() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 32 * MIB)?;
    let data = node.bring_up(&id)?;
    let first = fs::File::create(data.join("first"))?;
    let second = fs::File::create(data.join("second"))?;
    let stop = AtomicBool::new(false);
    let rounds = AtomicU64::new(0);
    let (acknowledged, snapshot) = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                let round = (rounds.load(Ordering::Acquire) + 1).to_be_bytes();
                first.write_all_at(&round, 0).and_then(|()| second.write_all_at(&round, 0)).expect("a write");
                rounds.fetch_add(1, Ordering::Release);
            }
        });
        while rounds.load(Ordering::Acquire) == 0 && !writer.is_finished() {
            std::thread::yield_now();
        }
        let taken = (rounds.load(Ordering::Acquire), node.snapshot(&id, "live"));
        stop.store(true, Ordering::Relaxed);
        taken
    });
    drop((first, second));

    let restored = node.restore("restored", 64 * MIB, snapshot?)?;
    let data = node.bring_up(&restored)?;
    let read = |name| fs::read(data.join(name)).map(|bytes| u64::from_be_bytes(bytes.try_into().expect("8 bytes")));
    let first = read("first")?;
    let second = read("second")?;
    assert!(second >= acknowledged && (second..=second + 1).contains(&first), "{acknowledged} {first} {second}");
    assert!(node.bytes(&restored, &data)?.total > 48 * MIB);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_freeze_left_by_a_killed_instance_is_undone() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 16 * MIB)?;
    let mount = fs::File::open(node.bring_up(&id)?)?;
    std::os::unix::fs::symlink(node.mount_point(&id, "staging"), node.driver.pool.frozen().join(&id))?;
    ext4::freeze(&mount)?;
    node.driver.thaw_abandoned();
    // A second freeze fails if the file system is still frozen, whereas a test write would hang.
    let was_thawed = ext4::freeze(&mount).is_ok();
    ext4::thaw(&mount)?;
    assert!(was_thawed);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn after_a_reboot_nothing_is_published_until_it_is_staged_again() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 16 * MIB)?;
    let data = node.bring_up(&id)?;
    fs::write(data.join("row"), "kept")?;
    mount::unmount(&data)?;
    mount::unmount(&node.mount_point(&id, "staging"))?;

    assert_eq!(code(node.publish(&id, "task", false)), Code::FailedPrecondition);
    assert_eq!(code(node.bytes(&id, &data)), Code::NotFound);
    node.stage(&id)?;
    assert_eq!(fs::read_to_string(node.publish(&id, "successor", false)?.join("row"))?, "kept");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn an_image_that_another_machine_holds_is_not_mounted() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 16 * MIB)?;
    let elsewhere = fs::File::open(image(&site, &id))?;
    elsewhere.lock()?;
    assert_eq!(code(node.bring_up(&id)), Code::FailedPrecondition);
    assert!(LoopDevice::all_of(&image(&site, &id))?.is_empty());

    drop(elsewhere);
    node.bring_up(&id)?;
    assert!(fs::File::open(image(&site, &id))?.try_lock().is_err(), "the mount does not hold the image");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn root_mounts_a_folder_made_without_root_and_never_deletes_through_a_mount() -> Result<()> {
    let site = Site::new();
    let before = site.node("a", UNPRIVILEGED);
    let id = before.create("db", MIB)?;
    fs::write(before.bring_up(&id)?.join("row"), "kept")?;

    let node = site.node("a", Powers::detect());
    let data = node.bring_up(&id)?;
    assert!(mount::is_mount(&data)? && data.join("row").exists());
    node.take_down(&id)?;

    let outside = site.path("outside");
    let inside = site.path(&format!("pool/volumes/{id}/data/inside"));
    fs::create_dir(&outside)?;
    fs::write(outside.join("precious"), "")?;
    mount::bind(&outside, &inside, &mount::Flags::parse(&[]), false)?;
    let refused = code(node.delete(&id));
    mount::unmount(&inside)?;
    assert_eq!(refused, Code::FailedPrecondition);
    node.delete(&id)?;
    assert!(outside.join("precious").exists() && !inside.exists());
    Ok(())
}
