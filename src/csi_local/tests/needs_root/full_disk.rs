//! Pools on a small file system of their own, which the tests fill.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Result, ensure};

use super::*;

fn shell(script: &str) -> Result<()> {
    let output = Command::new("sh").arg("-c").arg(format!("PATH=$PATH:/usr/sbin:/sbin; {script}")).output()?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn site_on(mkfs: &str) -> Result<Site> {
    let site = Site::new();
    let [disk, pool] = ["disk", "pool"].map(|name| text(&site.path(name)));
    shell(&format!("truncate -s 300M {disk} && {mkfs} {disk} && mkdir {pool} && mount -o loop {disk} {pool}"))?;
    Ok(site)
}

fn small_site() -> Result<Site> {
    site_on("mkfs.ext4 -q -m0 -b4096")
}

fn fill(site: &Site) -> Result<PathBuf> {
    let path = site.path("pool/filler");
    let filler = fs::File::create(&path)?;
    for size in [1 << 20, 4096, 4096] {
        while rustix::fs::fallocate(&filler, rustix::fs::FallocateFlags::empty(), filler.metadata()?.len(), size)
            .is_ok()
        {}
        rustix::fs::syncfs(&filler)?;
    }
    Ok(path)
}

fn write(path: &Path, mebibytes: usize) -> std::io::Result<()> {
    let mut file = fs::File::create(path)?;
    file.write_all(&vec![1; mebibytes << 20])?;
    file.sync_all()
}

fn allocated(site: &Site, id: &str) -> i64 {
    fs::metadata(image(site, id)).expect("an image").blocks() as i64 * 512
}

fn debugfs(site: &Site, id: &str, command: &str) -> Result<()> {
    shell(&format!("debugfs -w -R '{command}' {}", text(&image(site, id))))
}

#[test]
#[ignore = "needs root"]
fn an_image_that_a_full_pool_broke_says_so_and_is_mended() -> Result<()> {
    let site = small_site()?;
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 128 * MIB)?;
    let data = node.bring_up(&id)?;
    write(&data.join("row"), 1)?;
    node.driver.survey_room()?;
    assert_eq!(node.warning(&id, &data)?, "");

    let filler = fill(&site)?;
    assert!(node.warning(&id, &data)?.contains("nearly full"));
    for round in 0..40 {
        let dir = data.join(round.to_string());
        let _ = fs::create_dir(&dir).and_then(|()| write(&dir.join("file"), 1));
        let _ = rustix::fs::syncfs(fs::File::open(&data)?);
    }
    // The kernel counts errors a moment after it meets them.
    crate::csi_local::pool::patiently(|| Ok(node.warning(&id, &data).ok().filter(|said| said.contains("errors"))))?
        .expect("a warning of errors");

    node.take_down(&id)?;
    assert!(node.bring_up(&id).is_err_and(|status| status.message().contains("too full")));
    fs::remove_file(filler)?;
    node.bring_up(&id)?;
    assert_eq!(node.warning(&id, &data)?, "");
    assert_eq!(fs::read(data.join("row"))?, vec![1; 1 << 20]);
    Ok(write(&data.join("more"), 8)?)
}

#[test]
#[ignore = "needs root"]
fn a_volume_can_be_deleted_from_a_pool_that_has_no_space_at_all() -> Result<()> {
    let site = small_site()?;
    let node = site.node("a", Powers::detect()).with("backing", "folder");
    let id = node.create("db", MIB)?;
    node.bring_up(&id)?;
    node.driver.survey_room()?;
    fill(&site)?;
    let restarted = site.node("a", Powers::detect());
    restarted.take_down(&id)?;
    Ok(restarted.delete(&id)?)
}

#[test]
#[ignore = "needs root"]
fn a_pool_that_is_promised_too_much_warns_in_the_same_words_until_it_is_not() -> Result<()> {
    for backing in ["image", "folder"] {
        let site = small_site()?;
        let node = site.node("a", Powers::detect()).with("backing", backing);
        let id = node.create("db", 160 * MIB)?;
        let data = node.bring_up(&id)?;
        let surveyed = || node.driver.survey_room().and_then(|()| node.warning(&id, &data));
        // What a volume has written is no longer owed to it.
        write(&data.join("rows"), 120)?;
        assert_eq!(surveyed()?, "");

        let other = node.create("other", 200 * MIB)?;
        assert_eq!(node.warning(&id, &data)?, "", "the call itself surveyed the pool");
        let warning = surveyed()?;
        assert!(warning.contains("promised more"), "{warning}");
        write(&data.join("more"), 5)?;
        assert_eq!(surveyed()?, warning);
        node.delete(&other)?;
        assert_eq!(surveyed()?, "");
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn copies_and_allocations_stop_short_of_the_reserve() -> Result<()> {
    let site = small_site()?;
    let node = site.node("a", Powers::detect()).reserving(150 * MIB);
    let id = node.create("db", 128 * MIB)?;
    write(&node.bring_up(&id)?.join("rows"), 60)?;
    let free = node.capacity()?.available_capacity;
    assert_eq!(free, node.driver.space()?.available as i64 - 150 * MIB);
    assert_eq!(code(node.snapshot(&id, "snapshot")), Code::ResourceExhausted);
    assert_eq!(code(node.clone_of("clone", 0, &id)), Code::ResourceExhausted);

    let node = node.with("allocation", "full");
    assert!(node.capacity()?.maximum_volume_size <= Some(free));
    assert_eq!(code(node.create("full", free + MIB)), Code::ResourceExhausted);
    let full = node.create("full", 16 * MIB)?;
    assert_eq!(code(node.grow(&full, free + MIB)), Code::ResourceExhausted);
    assert!((free - 17 * MIB..=free - 16 * MIB).contains(&node.capacity()?.available_capacity));
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn an_image_stays_allocated_in_full_through_discards_growth_and_copies() -> Result<()> {
    let site = small_site()?;
    let plain = site.node("a", Powers::detect()).using(filesystem(Mode::SingleNodeWriter, &["discard"]));
    let id = site.node("a", Powers::detect()).with("allocation", "full").create("db", 32 * MIB)?;
    assert!(allocated(&site, &id) >= 32 * MIB);
    let data = plain.bring_up(&id)?;
    write(&data.join("rows"), 8)?;
    fs::remove_file(data.join("rows"))?;
    shell(&format!("sync -f {0}; fstrim {0}; sync -f {0}", text(&data)))?;
    assert!(allocated(&site, &id) >= 32 * MIB);
    plain.take_down(&id)?;

    plain.grow(&id, 48 * MIB)?;
    assert!(allocated(&site, &id) >= 48 * MIB);
    let clone = plain.clone_of("clone", 0, &id)?;
    let snapshot = plain.snapshot(&id, "snapshot")?;
    let restored = plain.restore("restored", 64 * MIB, snapshot.clone())?;
    assert!(allocated(&site, &clone) >= 48 * MIB && allocated(&site, &restored) >= 64 * MIB);
    let sparse = site.node("a", Powers::detect()).with("allocation", "sparse");
    assert!(allocated(&site, &sparse.restore("sparse", 200 * MIB, snapshot)?) < 48 * MIB);
    assert_eq!(code(sparse.create("db", 0)), Code::AlreadyExists);

    shell(&format!("fallocate --punch-hole -o 48M -l 16M {}", text(&image(&site, &restored))))?;
    let data = plain.bring_up(&restored)?;
    assert!(allocated(&site, &restored) >= 64 * MIB);
    plain.driver.survey_room()?;
    assert_eq!(plain.warning(&restored, &data)?, "", "the promises to others are no danger to it");
    fill(&site)?;
    write(&data.join("rows"), 48)?;
    Ok(plain.take_down(&restored)?)
}

#[test]
#[ignore = "needs root"]
fn a_block_volume_that_is_allocated_in_full_outlasts_its_users_mkfs() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect()).using(block(Mode::SingleNodeWriter)).with("allocation", "full");
    let id = node.create("raw", 32 * MIB)?;
    shell(&format!("mkfs.ext4 -q {}", text(&node.bring_up(&id)?)))?;
    assert!(allocated(&site, &id) >= 32 * MIB);
    Ok(node.take_down(&id)?)
}

#[test]
#[ignore = "needs root"]
fn only_sparse_images_share_blocks_with_their_copies() -> Result<()> {
    if shell("command -v mkfs.xfs").is_err() {
        eprintln!("skipped, as xfsprogs is not installed");
        return Ok(());
    }
    let site = site_on("mkfs.xfs -q -m reflink=1")?;
    let node = site.node("a", Powers::detect());
    let sparse = node.create("sparse", 64 * MIB)?;
    write(&node.bring_up(&sparse)?.join("rows"), 40)?;
    let reserve = node.driver.space()?.available as i64 - 20 * MIB;
    site.node("a", Powers::detect()).reserving(reserve).snapshot(&sparse, "shared")?;

    let node = node.with("allocation", "full");
    let full = node.clone_of("full", 0, &sparse)?;
    let data = node.bring_up(&full)?;
    node.snapshot(&full, "apart")?;
    node.driver.pool.keep_spare();
    fill(&site)?;
    let rows = fs::File::options().write(true).open(data.join("rows"))?;
    rows.write_all_at(&vec![2; 40 << 20], 0).and_then(|()| rows.sync_all())?;
    drop(rows);
    fs::remove_file(site.path("pool/filler"))?;
    Ok(node.take_down(&full)?)
}

#[test]
#[ignore = "needs root"]
fn errors_are_repaired_for_a_writer_but_not_for_a_reader_nor_under_a_mount() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect()).reserving(0);
    let id = node.create("db", 16 * MIB)?;
    debugfs(&site, &id, "ssv state 3")?;
    debugfs(&site, &id, "ssv error_count 1")?;

    let reader = site.node("a", Powers::detect()).using(filesystem(Mode::SingleNodeReaderOnly, &[]));
    let data = reader.bring_up(&id)?;
    node.stage(&id)?;
    assert!(reader.warning(&id, &data)?.contains("has errors"));
    let leak = site.path("mounts/leak");
    mount::bind(&data, &leak, &mount::Flags::parse(&[]), false)?;
    reader.take_down(&id)?;
    assert!(node.bring_up(&id).is_err_and(|status| status.message().contains("mounted elsewhere")));
    mount::unmount(&leak)?;
    assert_eq!(node.warning(&id, &node.bring_up(&id)?)?, "");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn damage_beyond_a_safe_repair_fails_the_stage_with_a_command_that_mends_it() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 16 * MIB)?;
    fs::write(node.bring_up(&id)?.join("row"), "kept")?;
    node.take_down(&id)?;
    for command in ["mkdir lost", "unlink lost", "ssv state 3"] {
        debugfs(&site, &id, command)?;
    }
    let refusal = node.bring_up(&id).expect_err("it is damaged");
    assert_eq!(refusal.code(), Code::FailedPrecondition);
    assert_eq!(node.stage(&id).expect_err("it still is").message(), refusal.message());

    let command = refusal.message().split('`').nth(1).expect("a command");
    shell(&format!("{command} -y; test $? = 1"))?;
    assert_eq!(fs::read_to_string(node.bring_up(&id)?.join("row"))?, "kept");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn an_image_that_lost_power_is_mounted_with_its_data() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 16 * MIB)?;
    let crashed = node.create("crashed", 16 * MIB)?;
    write(&node.bring_up(&id)?.join("row"), 1)?;
    fs::copy(image(&site, &id), image(&site, &crashed))?;
    assert_eq!(ext4::state(&image(&site, &crashed))?, ext4::State::Interrupted);
    assert_eq!(fs::read(node.bring_up(&crashed)?.join("row"))?, vec![1; 1 << 20]);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn an_image_without_a_superblock_is_not_formatted() -> Result<()> {
    let site = Site::new();
    let node = site.node("a", Powers::detect());
    let id = node.create("db", 16 * MIB)?;
    fs::File::options().write(true).open(image(&site, &id))?.write_all_at(&[7; 4096], 0)?;
    let before = fs::read(image(&site, &id))?;
    assert!(node.bring_up(&id).is_err_and(|status| status.message().contains(&text(&image(&site, &id)))));
    assert!(fs::read(image(&site, &id))? == before);
    Ok(())
}
