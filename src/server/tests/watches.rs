use std::time::Duration;

use super::*;
use crate::api::{Key, Kind, REDACTED, Secret, SecretSpec, Sensitive, limits};

struct Watch(Body, Vec<u8>);

impl Watch {
    async fn open(api: &Api, path: &str) -> Self {
        let response = api.open("GET", &format!("{path}&watch=true"), "", Body::empty()).await;
        assert_eq!(response.status(), 200);
        Self(response.into_body(), Vec::new())
    }

    /// The events so far. The clock is paused, so it moves on only once nothing else can.
    async fn events(&mut self) -> Vec<Value> {
        while let Ok(Some(frame)) = tokio::time::timeout(Duration::from_millis(1), self.0.frame()).await {
            self.1.extend(frame.unwrap().into_data().unwrap());
        }
        let text = String::from_utf8(std::mem::take(&mut self.1)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    async fn summary(&mut self) -> String {
        let word = |event: &Value| {
            let name = event["object"]["metadata"]["name"].as_str().unwrap_or_default();
            format!("{} {name}", event["type"].as_str().unwrap()).trim().to_owned()
        };
        self.events().await.iter().map(word).collect::<Vec<_>>().join(", ")
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_after_any_version_that_it_gave() {
    let api = Api::new().await;
    api.create("jobs", "old", job()).await.ok();
    let list = api.get("jobs").await.ok();
    api.create("jobs", "db", job()).await.ok();
    api.create("nodes", "other", json!({})).await.ok();
    api.merge("jobs/db", json!({"spec": {"count": 2}})).await.ok();
    api.delete("jobs/db").await.ok();
    let resume = async |from: &Value| Watch::open(&api, &format!("jobs?resourceVersion={}", version(from))).await;
    assert_eq!(resume(&list).await.summary().await, "ADDED db, MODIFIED db, DELETED db");
    let events = resume(&list).await.events().await;
    for (seen, event) in events.iter().enumerate() {
        assert_eq!(resume(&event["object"]).await.events().await, events[seen + 1..]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_break_inside_a_revision_loses_nothing_and_a_list_repeats_nothing() {
    let api = Api::new().await;
    api.plant(["a", "b"].map(|name| sample(Kind::Node, name))).await;
    let record = api.get("nodes/a").await.ok();
    let list = api.get("nodes").await.ok();
    let resume =
        async |from| Watch::open(&api, &format!("nodes?resourceVersion={}", version(from))).await.summary().await;
    assert_eq!(resume(&record).await, "ADDED a, ADDED b");
    assert_eq!(resume(&list).await, "");
}

#[tokio::test(start_paused = true)]
async fn records_enter_and_leave_a_selector() {
    let api = Api::new().await;
    api.plant(["a", "b"].map(|name| sample(Kind::Node, name))).await;
    let mut by_label = Watch::open(&api, "nodes?labelSelector=rack=1").await;
    let mut by_name = Watch::open(&api, "nodes?fieldSelector=metadata.name=b&resourceVersion=0").await;
    for (node, rack) in [("a", "1"), ("b", "2"), ("a", "2")] {
        api.merge(&format!("nodes/{node}"), json!({"metadata": {"labels": {"rack": rack}}})).await.ok();
    }
    assert_eq!(by_label.summary().await, "ADDED a, DELETED a");
    assert_eq!(by_name.summary().await, "ADDED b, MODIFIED b");
}

#[tokio::test(start_paused = true)]
async fn bookmarks_end_the_initial_records_and_the_watch() {
    let api = Api::new().await;
    api.plant([sample(Kind::Node, "a")]).await;
    let mut watch = Watch::open(&api, "nodes?sendInitialEvents=true&allowWatchBookmarks=true&timeoutSeconds=5").await;
    let events = watch.events().await;
    assert_eq!(events[0]["type"], "ADDED");
    assert_eq!(events[1]["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"], "true");
    api.create("jobs", "other", job()).await.ok();
    tokio::time::advance(Duration::from_secs(5)).await;
    assert_eq!(version(&watch.events().await[0]["object"]).parse(), Ok(api.revision()));
    assert!(watch.0.frame().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_watcher_that_stops_reading_is_dropped_and_the_others_go_on() {
    let api = Api::new().await;
    let list = api.get("secrets").await.ok();
    let mut quiet = Watch::open(&api, "secrets?fieldSelector=metadata.name=quiet").await;
    let mut stalled = Vec::new();
    for n in 1..limits::OPEN_WATCHES {
        stalled.push(Watch::open(&api.with_token(["one", "other"][n % 2]), "secrets?").await);
    }
    api.get("secrets?watch=true").await.refused(429, "watches");
    let spec = SecretSpec { data: [("key".into(), Sensitive::new("x".repeat(1 << 19)))].into() };
    for n in 0..(limits::WATCH_HISTORY_BYTES >> 19) + 1 {
        api.plant([Secret::new(&Key::new("default", format!("s{n}")), spec.clone()).into()]).await;
    }
    stalled.pop();
    let mut late = Watch::open(&api, &format!("secrets?resourceVersion={}", version(&list))).await;
    for watch in [&mut late, &mut stalled[0]] {
        let events = watch.events().await;
        assert!(events.len() == 1 && events[0]["type"] == "ERROR" && events[0]["object"]["code"] == 410, "{events:?}");
    }
    api.create("secrets", "quiet", json!({})).await.ok();
    assert_eq!(quiet.summary().await, "ADDED quiet");
}

#[tokio::test(start_paused = true)]
async fn a_version_from_the_future_asks_for_a_new_list() {
    let api = Api::new().await;
    assert_eq!(Watch::open(&api, "jobs?resourceVersion=999").await.summary().await, "ERROR");
}

#[tokio::test(start_paused = true)]
async fn what_one_role_was_sent_is_not_reused_for_another() {
    let api = Api::new().await;
    let mut admin = Watch::open(&api, "volumes?").await;
    let mut reader = Watch::open(&api.read_only(), "volumes?").await;
    api.create("volumes", "a", json!({"plugin": "p", "mountFlags": ["password=x"]})).await.ok();
    assert_eq!(admin.events().await[0]["object"]["spec"]["mountFlags"], json!(["password=x"]));
    assert_eq!(reader.events().await[0]["object"]["spec"]["mountFlags"], json!([REDACTED]));
}
