//! The reserve and the pool's promises, as far as they can be tried without a file system to fill.

use anyhow::Result;

use super::*;
use crate::csi_local::host::Space;

#[test]
fn the_default_reserve_is_a_twentieth_up_to_a_gibibyte() {
    let reserve = |total| Room::default().reserve(&Space { total, ..Space::default() });
    assert_eq!([reserve(300 << 20), reserve(1 << 40)], [15 << 20, 1 << 30]);
}

#[test]
fn inside_its_reserve_a_pool_takes_nothing_new_but_serves_what_it_has() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED).reserving(0);
    let id = node.create("db", MIB)?;
    let snapshot = node.snapshot(&id, "before")?;

    let node = node.reserving(i64::MAX);
    assert_eq!(node.capacity()?.available_capacity, 0);
    let refused = [
        code(node.create("new", MIB)),
        code(node.grow(&id, 2 * MIB)),
        code(node.snapshot(&id, "after")),
        code(node.clone_of("clone", MIB, &id)),
        code(node.restore("restored", MIB, snapshot.clone())),
    ];
    assert_eq!(refused, [Code::ResourceExhausted; 5]);
    assert_eq!(fs::read_dir(site.path("pool/volumes"))?.count(), 1);

    assert_eq!((node.create("db", MIB)?, node.snapshot(&id, "before")?), (id.clone(), snapshot));
    node.grow(&id, MIB)?;
    assert!(node.warning(&id, &node.bring_up(&id)?)?.contains("nearly full"));
    node.take_down(&id)?;
    Ok(node.delete(&id)?)
}

#[test]
fn two_calls_do_not_count_on_the_same_space() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED).reserving(0);
    let most = node.capacity()?.available_capacity.unsigned_abs() / 3 * 2;
    let first = node.driver.claim(most)?;
    assert_eq!(code(node.driver.claim(most)), Code::Aborted);
    drop(first);
    assert_eq!(code(node.driver.claim(most)), Code::Ok);
    Ok(())
}

#[test]
fn a_damaged_record_does_not_silence_the_warning() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED).reserving(0);
    let whole = node.capacity()?.maximum_volume_size.expect("a size");
    let [id, _, damaged] = ["a", "b", "c"].map(|name| node.create(name, whole).expect("a volume"));
    fs::write(site.path(&format!("pool/volumes/{damaged}/record.json")), "")?;
    node.driver.survey_room()?;
    assert!(node.warning(&id, &node.bring_up(&id)?)?.contains("promised more"));
    Ok(())
}

#[test]
fn only_an_image_can_be_allocated_in_full() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", UNPRIVILEGED);
    let folder = node.create("folder", MIB)?;
    let node = node.with("allocation", "full");
    assert_eq!(code(node.create("db", MIB)), Code::InvalidArgument);
    assert_eq!(code(node.clone_of("db", MIB, &folder)), Code::InvalidArgument);
    assert_eq!(node.capacity()?.available_capacity, 0);
    assert_eq!(code(node.with("allocation", "thick").create("db", MIB)), Code::InvalidArgument);
    Ok(())
}
