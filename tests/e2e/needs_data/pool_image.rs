//! csi-local with its pool inside one XFS image.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::support::records::{mounting, with};
use crate::support::site::Site;

#[test]
#[ignore = "needs data"]
fn snapshots_share_their_blocks_and_the_pool_returns_after_a_reboot_without_its_flag() {
    let mut site = Site::without_docker();
    site.agent_with_programs("a");
    let pool = site.path("pool");
    site.local_plugin("disks", &["--per-node", "--pool", &pool, "--pool-image", "400Mi"]);
    let image = fs::metadata(site.path("pool.xfs")).unwrap();
    assert!(image.blocks() * 512 >= 400 << 20, "the image is allocated in full");

    site.volume_on("data", "a", json!({"capacity": "200Mi"}));
    site.job("db", with(site.idler(""), mounting("data")), json!({}));
    site.running("db", 1);
    let digest = site.inside("job/db", "head -c 120M /dev/urandom > data/large; sync data/large; sha256sum data/large");
    // Four whole copies would not fit.
    for name in ["one", "two", "three", "four"] {
        site.apply("Snapshot", name, json!({"volume": "data"}));
        site.ready(&format!("snapshot/{name}"));
    }

    site.local_plugin("disks", &["--per-node", "--pool", &pool]);
    site.reboot("a");
    site.start_number("db", 2);
    site.running("db", 1);
    assert_eq!(site.inside("job/db", "sha256sum data/large"), digest);
}

#[test]
#[ignore = "needs data"]
fn a_schedule_is_told_the_cost_of_a_pool_that_cannot_share_blocks() {
    let mut site = Site::without_docker();
    site.agent_with_programs("a");
    let make = "truncate -s 64M host.img; mkfs.ext4 -q host.img; mkdir host; mount -o loop host.img host";
    assert!(
        std::process::Command::new("sh").args(["-ec", make]).current_dir(site.path("")).status().unwrap().success()
    );
    site.local_plugin("copies", &["--per-node", "--pool", &site.path("host/pool")]);
    site.local_plugin("shares", &["--per-node", "--pool", &site.path("pool"), "--pool-image", "320Mi"]);

    for (plugin, is_told) in [("copies", true), ("shares", false)] {
        let manifest = site.write_manifest(&format!(
            "kind: Volume\nmetadata: {{name: {plugin}}}\n\
             spec: {{plugin: {plugin}, capacity: 16Mi, backups: {{repository: offsite, cron: '0 3 * * *'}}}}"
        ));
        let applied = site.command(&["apply", "-f", manifest]).output().unwrap();
        let said = String::from_utf8_lossy(&applied.stderr);
        assert!(applied.status.success() && said.contains("--pool-image") == is_told, "{plugin}: {said}");
    }
}
