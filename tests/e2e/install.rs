//! The packages, unpacked outside the checkout, run the demo.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use crate::support::site::{Site, until};

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap().trim_end().into()
}

fn package(site: &Site, format: &str) -> String {
    let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/hack/package/build"));
    output(build.args(["--binary", env!("CARGO_BIN_EXE_berth"), "--out", &site.path("out"), format]))
}

fn runs_the_demo(site: &mut Site, prefix: &Path) {
    for file in
        ["man/man1/berth-why.1.gz", "bash-completion/completions/berth", "berth/alerts.yaml", "doc/berth/jobs.md"]
    {
        assert!(fs::metadata(prefix.join("share").join(file)).is_ok_and(|file| file.len() > 0), "{file}");
    }
    let mut dev = Command::new(prefix.join("bin/berth"));
    dev.args(["dev", "--listen", "127.0.0.1:0", "--data-dir", &site.path("dev"), "-f"]);
    dev.arg(prefix.join("share/berth/manifests/demo")).current_dir(site.path(""));
    site.spawn("dev", dev.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"));
    site.kubeconfig = site.path("dev/kubeconfig").into();
    until("the demo writes", || site.attempt(&["logs", "job/writer"]).is_ok_and(|log| log.contains("line 1,")));
    assert!(site.end("dev", Signal::TERM).success());
}

#[test]
fn the_tarball_runs_the_demo() {
    let mut site = Site::new();
    let prefix = site.path("prefix");
    fs::create_dir(&prefix).unwrap();
    output(Command::new("tar").args(["-xzf", &package(&site, "tar"), "-C", &prefix, "--strip-components=1"]));
    runs_the_demo(&mut site, Path::new(&prefix));
}

#[test]
#[ignore = "needs dpkg"]
fn needs_dpkg_the_deb_runs_the_demo_and_its_units_are_sound() {
    let mut site = Site::new();
    let root = site.path("root");
    output(Command::new("dpkg-deb").args(["--raw-extract", &package(&site, "deb"), &root]));
    for conffile in fs::read_to_string(format!("{root}/DEBIAN/conffiles")).unwrap().lines() {
        assert!(Path::new(&format!("{root}{conffile}")).is_file(), "{conffile}");
    }
    for role in ["controller", "agent"] {
        let path = format!("{root}/usr/lib/systemd/system/berth-{role}.service");
        let unit = fs::read_to_string(&path).unwrap();
        assert_eq!(unit.contains("\nKillMode=process\n"), role == "agent");
        assert!(unit.contains("\nType=notify\n"));
        fs::write(&path, unit.replace("=/usr/bin/", &format!("={root}/usr/bin/"))).unwrap();
        let verdict = output(Command::new("systemd-analyze").args(["verify", "--man=no", &path]));
        assert!(!verdict.contains("berth"), "{verdict}");
    }
    for unit in ["berth-tasks.service", "docker-.scope.d/berth.conf", "libpod-.scope.d/berth.conf"] {
        assert!(Path::new(&format!("{root}/usr/lib/systemd/system/{unit}")).is_file(), "{unit}");
    }
    runs_the_demo(&mut site, &Path::new(&root).join("usr"));
}
