//! A task that cannot start gives away none of its secrets.

use std::fs;

use serde_json::{Value, json};

use crate::support::cluster::CONTROLLER;
use crate::support::records::{assert_says, with};
use crate::support::site::{Site, until};

/// Every secret here has this in it.
const MARK: &str = "Zq";

fn failed_starts_show_no_secret(task: Value) {
    let site = Site::cluster(&["a"]);
    let data = json!({"plain": "Zq-marker", "quoted": "Zq\"a\\b\nZq", "short": "Zq", "nul": "Zq\u{0}Zq"});
    site.apply("Secret", "db", json!({"data": data}));
    let cases = [
        ("plain", "psql $(KEY)"),
        ("quoted", "/opt/$(KEY)/psql"),
        ("short", "psql $(KEY)"),
        ("nul", "psql"),
        ("plain", "psql $(URL)"),
    ];
    for (number, (key, program)) in cases.into_iter().enumerate() {
        let own = json!({
            "name": "main", "command": [program], "env": {"URL": "db://$(KEY)@host"},
            "secretEnv": {"KEY": {"secret": "db", "key": key}},
        });
        site.job(&format!("app{number}"), with(task.clone(), own), json!({}));
    }
    let messages: Vec<_> =
        (0..cases.len()).map(|number| site.copy_waits(&format!("app{number}"), "StartFailed")).collect();
    until("the failure is an event", || site.run("events").contains("could not be started"));

    let shown = [site.run("get jobs,allocations,events -o yaml"), site.run("describe job/app0")];
    let stored = [site.log("a"), site.log(CONTROLLER), fs::read_to_string(site.path("a/journal")).unwrap()];
    for text in messages.iter().chain(&shown).chain(&stored) {
        assert!(!text.contains(MARK), "{text}");
    }
    assert_says(&messages[0], &["psql $(KEY)"]);
}

#[test]
fn a_process_that_cannot_start_shows_no_secret() {
    failed_starts_show_no_secret(json!({}));
}

mod needs_docker {
    use super::*;
    use crate::support::image::Image;

    #[test]
    #[ignore = "needs docker"]
    fn a_container_that_cannot_start_shows_no_secret() {
        let image = Image::busybox();
        failed_starts_show_no_secret(json!({"image": image.name, "pullPolicy": "Never"}));
    }
}
