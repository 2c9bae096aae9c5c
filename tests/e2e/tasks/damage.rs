//! What an agent does when the files in its data folder are damaged or lost.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::text;
use crate::support::records::{assert_says, is_alive, mounting, send, with};
use crate::support::site::{Site, found, until};

/// The folder of the task of the job's first copy, on node `a`.
fn task_folder(site: &Site, job: &str) -> PathBuf {
    let uid = text(&site.allocations(job)[0]["metadata"]["uid"]);
    site.path(&format!("a/tasks/{uid}.main")).into()
}

fn task_status(site: &Site, job: &str) -> Value {
    site.allocations(job)[0]["status"]["tasks"][0].clone()
}

fn parent_of(pid: u32) -> u32 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim().parse().unwrap()
}

fn rewrite(record: &Path, change: impl FnOnce(String) -> String) {
    fs::write(record, change(fs::read_to_string(record).unwrap())).unwrap();
}

type Damage = fn(&Path);

const DAMAGES: [(&str, Damage); 8] = [
    ("empty", |record| fs::write(record, "").unwrap()),
    ("cut", |record| rewrite(record, |text| text[..40].to_owned())),
    ("garbage", |record| fs::write(record, [0xff, 0, b'\n', 7]).unwrap()),
    ("null", |record| fs::write(record, "null").unwrap()),
    ("deleted", |record| fs::remove_file(record).unwrap()),
    ("no-folder", |record| fs::remove_dir_all(record.parent().unwrap()).unwrap()),
    ("not-a-file", |record| {
        fs::remove_file(record).unwrap();
        fs::create_dir(record).unwrap();
    }),
    ("other-boot", |record| rewrite(record, |text| text.replace(r#""boot":""#, r#""boot":"x"#))),
];

#[test]
fn a_run_is_found_again_whatever_became_of_its_record_and_stops_as_it_asked_to() {
    let mut site = Site::cluster(&["a"]);
    let task = site.traced("trap 'touch $SITE/$BERTH_JOB.stopped; exit' USR1", "sleep 600 & wait");
    for (job, _) in DAMAGES {
        site.job(job, with(task.clone(), json!({"stopSignal": "SIGUSR1"})), json!({}));
    }
    let pids = DAMAGES.map(|(job, _)| site.running(job, 1)[0].pid);
    site.end("a", Signal::KILL);
    for (job, damage) in DAMAGES {
        damage(&task_folder(&site, job).join("process"));
    }
    site.start_again("a");
    site.let_things_happen();

    for ((job, _), pid) in DAMAGES.into_iter().zip(pids) {
        assert!(is_alive(pid), "{job}");
        assert_eq!(site.starts(job).len(), 1, "{job}");
        site.run(&format!("delete job/{job}"));
        site.await_file(&format!("{job}.stopped"));
        until(&format!("{job} has ended"), || !is_alive(pid));
    }
}

#[test]
fn a_run_that_has_lost_its_supervisor_too_is_found_and_keeps_its_volume_until_it_ends() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.job("db", with(site.lingerer(), mounting("data")), json!({}));
    let pid = site.running("db", 1)[0].pid;
    site.end("a", Signal::KILL);
    send(parent_of(pid), Signal::KILL);
    fs::write(task_folder(&site, "db").join("process"), "").unwrap();
    site.start_again("a");
    site.let_things_happen();
    assert_eq!(site.starts("db").len(), 1);

    site.run("delete job/db --wait=false");
    site.await_file("stopping");
    assert_eq!(site.list("attachments").len(), 1);
    site.touch("may-stop");
    until("the volume is released", || site.list("attachments").is_empty());
    assert!(!is_alive(pid));
}

#[test]
fn the_exit_code_of_a_run_outlasts_damage_to_its_record() {
    let mut site = Site::cluster(&["a"]);
    site.job("db", site.traced("", "until rm $SITE/go; do sleep 0.05; done 2>/dev/null; exit 7"), json!({}));
    site.running("db", 1);
    site.end("a", Signal::KILL);
    fs::write(task_folder(&site, "db").join("process"), "").unwrap();
    site.start_again("a");
    site.let_things_happen();
    assert_eq!(site.starts("db").len(), 1);
    site.touch("go");
    until("its exit code is reported", || site.run("events").contains("exited with code 7"));
}

#[test]
fn a_record_of_a_newer_format_holds_only_its_own_task_until_it_is_deleted() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let pid = site.running("db", 1)[0].pid;
    let record = task_folder(&site, "db").join("process");
    site.end("a", Signal::KILL);
    rewrite(&record, |text| text.replace(r#""format":1"#, r#""format":2"#));
    site.run("delete job/db --wait=false");
    site.start_again("a");
    assert_says(&site.copy_waits("db", "TaskRecordUnreadable"), &[record.to_str().unwrap(), "newer Berth"]);

    site.volume("logs", json!({}));
    site.user("other", "logs", json!({}));
    site.running("other", 1);
    assert!(is_alive(pid));
    assert_eq!(site.list("attachments").len(), 2);

    fs::remove_file(record).unwrap();
    until("its volume is released", || site.list("attachments").len() == 1);
    assert!(!is_alive(pid));
}

#[test]
fn a_damaged_record_of_a_run_that_is_over_lets_the_task_start_again() {
    let mut site = Site::cluster(&["a"]);
    site.job("db", site.idler(""), json!({}));
    site.running("db", 1);
    site.power_off("a");
    fs::write(task_folder(&site, "db").join("process"), "").unwrap();
    site.start_again("a");
    site.start_number("db", 2);
    until("the restart is counted", || task_status(&site, "db")["restarts"] == 1);
}

#[test]
fn an_agent_that_has_lost_its_journal_under_a_volume_in_use_starts_only_after_a_reboot() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    site.running("db", 1);
    site.end("a", Signal::KILL);
    fs::write(site.path("a/journal"), "").unwrap();
    site.start_again("a");
    assert!(!site.exit("a").success());
    assert_says(&site.log("a"), &["journal is missing or empty", "restart the machine"]);

    crate::support::remains::end_all(Path::new(&site.path("a")));
    site.cloud.reboot("a");
    site.start_again("a");
    site.start_number("db", 2);
}

#[test]
fn a_key_that_was_cut_short_is_refused_by_name() {
    let mut site = Site::cluster(&["a"]);
    site.end("a", Signal::KILL);
    rewrite(Path::new(&site.path("a/identity")), |text| text[..20].to_owned());
    site.start_again("a");
    assert!(!site.exit("a").success());
    assert_says(&site.log("a"), &["identity is damaged"]);
}

mod needs_docker {
    use std::process::Command;

    use super::*;
    use crate::support::image::Image;
    use crate::support::records::shell;
    use crate::workload_fixture::run;

    fn containers(image: &Image) -> Vec<String> {
        let list = run(Command::new("docker").args(["ps", "--quiet", "--filter", &format!("ancestor={}", image.name)]));
        let mut ids: Vec<_> = list.lines().map(String::from).collect();
        ids.sort();
        ids
    }

    fn sleeper(image: &Image) -> Value {
        with(shell("exec sleep 600"), json!({"image": image.name, "pullPolicy": "Never", "stopTimeout": "0s"}))
    }

    #[test]
    #[ignore = "needs docker"]
    fn a_container_is_found_again_whatever_became_of_its_record() {
        let image = Image::busybox();
        let mut site = Site::cluster(&["a"]);
        let damages = &DAMAGES[..7];
        for (job, _) in damages {
            site.job(job, sleeper(&image), json!({}));
        }
        for (job, _) in damages {
            site.ready(&format!("job/{job}"));
        }
        let before = containers(&image);
        site.end("a", Signal::KILL);
        for (job, damage) in damages {
            damage(&task_folder(&site, job).join("container"));
        }
        site.start_again("a");
        for (job, _) in damages {
            found("the agent reaches it", || site.attempt(&["exec", &format!("job/{job}"), "--", "true"]).ok());
        }
        assert_eq!(containers(&image), before);

        site.run("delete jobs --all");
        until("they have stopped", || containers(&image).is_empty());
    }

    #[test]
    #[ignore = "needs docker"]
    fn an_engine_that_never_had_the_container_cannot_say_that_it_is_gone() {
        let image = Image::busybox();
        let mut site = Site::cluster(&["a"]);
        site.job("db", sleeper(&image), json!({}));
        site.ready("job/db");
        let before = containers(&image);
        let record = task_folder(&site, "db").join("container");
        site.end("a", Signal::KILL);
        rewrite(&record, |text| {
            let mut fields: Value = serde_json::from_str(&text).unwrap();
            fields["name"] = "berth-elsewhere".into();
            fields["engine"] = "unix:///another.sock".into();
            fields.to_string()
        });
        site.start_again("a");
        assert_says(&site.copy_waits("db", "TaskRecordUnreadable"), &["DOCKER_HOST=unix:///another.sock"]);

        fs::remove_file(record).unwrap();
        site.ready("job/db");
        assert_eq!(containers(&image), before);
    }
}
