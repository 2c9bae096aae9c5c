//! What a client of the API sees across a controller's restart.

use rustix::process::Signal;
use serde_json::json;

use crate::support::https::{request, token_of};
use crate::support::site::Site;

#[test]
fn a_watch_from_before_a_restart_is_told_to_list_again_rather_than_miss_a_change() {
    let mut site = Site::new();
    site.controller("control", &[]);
    site.apply("Secret", "first", json!({}));
    let seen = site.get("secret/first")["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    site.apply("Secret", "second", json!({}));
    let watch = |site: &Site| {
        let line = format!("GET /apis/berth.dev/v1/secrets?watch=true&timeoutSeconds=1&resourceVersion={seen}");
        let answer = request(&site.kubeconfig, Some(&token_of(&site.kubeconfig)), &line);
        assert_eq!(answer.status, 200);
        answer.text()
    };
    let events = watch(&site);
    assert!(events.contains(r#""type":"ADDED""#) && events.contains("second"), "{events}");

    site.end("control", Signal::KILL);
    site.controller("control", &[]);
    let events = watch(&site);
    assert!(events.contains(r#""type":"ERROR""#) && events.contains(r#""code":410"#), "{events}");
}
