//! `berth ui`: who may read the page, and what a browser then shows.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use crate::support::browser::Browser;
use crate::support::cluster::CONTROLLER;
use crate::support::site::{Site, found, until};

/// Starts `berth ui`, and gives the link that it prints.
fn serve(site: &mut Site) -> String {
    site.spawn("ui", &mut site.command(&["ui", "--no-open"]));
    found("berth ui prints a link", || {
        let log = site.log("ui");
        log.split_inclusive('\n')
            .find_map(|line| Some(line.strip_suffix('\n')?.to_owned()).filter(|_| line.starts_with("http")))
    })
}

fn request(address: &str, line: &str, headers: &[&str]) -> (u16, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    let names_host = headers.iter().any(|header| header.starts_with("Host:"));
    let host = if names_host { String::new() } else { format!("Host: {address}\r\n") };
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    stream.write_all(format!("{line} HTTP/1.1\r\n{host}{headers}Connection: close\r\n\r\n").as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response)
}

#[test]
fn only_the_holder_of_the_link_can_read_and_nobody_can_write() {
    let mut site = Site::cluster(&["a"]);
    site.run("create secret keys --from-literal password=hunter2");
    let link = serve(&mut site);
    let (address, ticket) = link.trim_start_matches("http://").split_once("/#ticket=").unwrap();
    assert!(address.starts_with("127.0.0.1:"), "{link}");
    let status = |line: &str, headers: &[&str]| request(address, line, headers).0;
    let why = "GET /why?kind=Node&name=a";
    let ticket = format!("Authorization: Bearer {ticket}");

    assert_eq!([status("GET /feed", &[]), status(why, &[]), status(why, &[&ticket])], [401; 3]);
    assert_eq!(status("POST /key", &[&ticket, "Origin: http://example.test"]), 403);
    let (code, response) = request(address, "POST /key", &[&ticket]);
    assert_eq!(code, 200);
    assert_eq!(status("POST /key", &[&ticket]), 401);

    let key = format!("Authorization: Bearer {}", response.rsplit('\n').next().unwrap());
    assert!(request(address, why, &[&key]).1.contains(r#""state":"Ready""#));
    assert_eq!(status(why, &[&key, "Host: example.test"]), 403);
    assert_eq!(status("GET /why?kind=Secret&namespace=default&name=keys", &[&key]), 400);
    assert_eq!(status("GET /apis/berth.dev/v1/nodes", &[&key]), 404);
    assert_eq!(status("DELETE /apis/berth.dev/v1/nodes/a", &[&key]), 405);
    assert!(request(address, "GET /", &[]).1.contains("content-security-policy: default-src 'none'"));
    assert!(site.end("ui", Signal::TERM).success());
}

mod needs_browser {
    use super::*;

    fn open(site: &mut Site) -> (Browser, String) {
        let link = serve(site);
        let mut browser = Browser::start();
        browser.open(&link);
        browser.shows("#pulse", "Live");
        (browser, link)
    }

    fn row(id: &str) -> String {
        format!("[data-row='{id}']")
    }

    #[test]
    #[ignore = "needs browser"]
    fn a_drain_shows_as_it_happens_and_so_does_an_outage() {
        let mut site = Site::cluster(&["a", "b", "n"]);
        site.run_plugin(&[]);
        site.apply_writer(None);
        site.ready("job/writer");
        let (node, _) = site.writers().remove(0);
        let (mut browser, _) = open(&mut site);
        let (plugin, path) = (row("Plugin//disks"), row("Volume/default/data") + " .path");
        browser.shows(&plugin, "Ready 3/3 3/3 a b n");
        browser.shows(&path, &format!("{} Attached {node} writer-0-", site.cloud.disks()[0].id));

        site.berth(&["drain", &node]);
        browser.shows(&plugin, "Ready 2/2 2/2");
        browser.shows(&row(&format!("Node//{node}")), "Drained");
        browser.shows(
            &path,
            &format!("Attached {} writer-0-", site.allocations("writer")[0]["spec"]["node"].as_str().unwrap()),
        );
        site.berth(&["uncordon", &node]);
        browser.shows(&plugin, "Ready 3/3 3/3");

        site.end(CONTROLLER, Signal::KILL);
        browser.shows("#notice", "may be out of date");
        site.start_again(CONTROLLER);
        site.await_port(CONTROLLER);
        site.berth(&["cordon", "a"]);
        browser.shows(&row("Node//a"), "Cordoned");
        browser.shows("#pulse", "Live");
        site.end("ui", Signal::TERM);
        browser.shows("#notice", "berth ui has ended");
        assert_eq!(browser.complaints, [""; 0]);
    }

    #[test]
    #[ignore = "needs browser"]
    fn the_keyboard_reaches_the_cause_and_markup_in_it_stays_text() {
        const MARKUP: &str = "<img src=x onerror=document.title=1><b>";
        let mut site = Site::cluster(&["a"]);
        site.apply("Job", "odd", json!({"tasks": [{"name": "main", "command": [MARKUP]}]}));
        let (mut browser, link) = open(&mut site);
        browser.press("4");
        browser.shows(&format!(".list {}", row("Job/default/odd")), MARKUP);
        ["j", "Enter"].into_iter().for_each(|key| browser.press(key));
        browser.shows("#detail .steps li:last-child", "StartFailed");
        browser.shows("#detail .steps", MARKUP);
        browser.shows("#detail .remedies", "apply the job again");
        assert_eq!(browser.evaluate("document.querySelectorAll('#body img, #body b').length"), 0);
        browser.press("Escape");
        assert_eq!(browser.evaluate("document.getElementById('detail').hidden"), true);

        let background = |browser: &mut Browser| browser.evaluate("getComputedStyle(document.body).backgroundColor");
        let before = background(&mut browser);
        browser.press("t");
        assert_ne!(background(&mut browser), before);
        assert_eq!(browser.complaints, [""; 0]);

        let mut other = Browser::start();
        other.open(&link);
        other.shows("#notice", "used up");
        assert!(!other.text("body").contains("odd"));
    }

    #[test]
    #[ignore = "needs browser"]
    fn a_red_badge_counts_faults_and_an_idle_disk_says_where_it_is() {
        let mut site = Site::with_disks(&["a"], &["--zone", "east", "--no-growth"]);
        ["one", "two", "three"].iter().for_each(|name| site.volume(name, json!({})));
        site.ready("volume/three");
        site.volume("three", json!({"capacity": "2Mi"}));
        site.volume("four", json!({"createOn": "FirstUse"}));
        let (mut browser, _) = open(&mut site);
        browser.shows(&(row("Volume/default/one") + " .path"), "not attached, in east");
        browser.shows(".tile[href*=volumes]", "2 of 4 ready");
        browser.shows(".tile[href*=volumes] .bad", "1 failing");
        assert_eq!(browser.text(".tile[href*=volumes] .bad"), "1 failing");
        assert_eq!(["good", "bad"].map(|mood| browser.text(&format!("nav [href*=volumes] .{mood}"))), ["4", "1"]);
        assert_eq!(browser.complaints, [""; 0]);
    }

    #[test]
    #[ignore = "needs browser"]
    fn a_plugin_shows_its_pools() {
        let mut site = Site::cluster(&["a"]);
        let command = json!([env!("CARGO_BIN_EXE_berth"), "csi-local"]);
        let task = json!({"name": "plugin", "command": command, "csiPlugin": {"name": "local", "type": "Monolith"}});
        site.apply("Job", "local", json!({"type": "System", "tasks": [task]}));
        site.wait("plugin/local", "jsonpath={.status.pools[0].free}");
        let (mut browser, _) = open(&mut site);
        ["2", "j", "Enter"].into_iter().for_each(|key| browser.press(key));
        browser.shows("#detail .items", "i free");
        assert_eq!(browser.complaints, [""; 0]);
    }

    #[test]
    #[ignore = "needs browser"]
    fn of_five_thousand_rows_only_those_in_sight_are_drawn() {
        let mut site = Site::cluster(&["a"]);
        let volume = |index| format!("kind: Volume\nmetadata: {{name: v-{index}}}\nspec: {{plugin: absent}}");
        site.apply_yaml(&(1..=5000).map(volume).collect::<Vec<_>>().join("\n---\n"));
        let (mut browser, _) = open(&mut site);
        browser.press("3");
        browser.shows("nav [aria-current]", "Volumes 5000");
        browser.press("End");
        browser.shows(".row[aria-current]", "v-5000");
        let drawn = |browser: &mut Browser| browser.evaluate("document.querySelectorAll('.row').length").as_u64();
        assert!(drawn(&mut browser).unwrap() < 60);
        "/v-4321".split_terminator("").skip(1).for_each(|key| browser.press(key));
        until("one row matches", || drawn(&mut browser) == Some(1));
        assert_eq!(browser.complaints, [""; 0]);
    }

    #[test]
    #[ignore = "needs chromium"]
    fn an_allocation_shows_what_it_uses_and_its_log_as_text() {
        let mut site = Site::cluster(&["a"]);
        site.job("web", crate::support::records::shell("echo '<b>hello</b>'; exec sleep 600"), json!({}));
        site.ready("job/web");
        let name = site.allocations("web")[0]["metadata"]["name"].as_str().unwrap().to_owned();
        let (mut browser, _) = open(&mut site);
        browser.evaluate(&format!("location.hash = 'open=Allocation/default/{name}'"));
        browser.shows("#detail .log", "<b>hello</b>");
        browser.shows("#detail", "m CPU, ");
    }
}
