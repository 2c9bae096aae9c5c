//! Tests what tables and metrics say of pools, idle disks, schedules and conditions beside `Ready`.

use serde_json::{Value, json};

use super::{Api, sample};
use crate::api::{Kind, Object, SCHEDULE_LABEL, Timestamp};

fn record(kind: Kind, name: &str, more: Value) -> Object {
    let mut record = json!(sample(kind, name));
    json_patch::merge(&mut record, &more);
    Object::deserialize_as(kind, record).unwrap()
}

fn condition(r#type: &str, reason: &str) -> Value {
    let status = if reason == "AsWanted" { "True" } else { "False" };
    json!({"type": r#type, "status": status, "reason": reason, "lastTransitionTime": "2026-01-01T00:00:00Z"})
}

/// The position and the text of a cell that is shown without `-o wide`.
async fn cell(api: &Api, path: &str, heading: &str) -> (usize, String) {
    let table = api.tables().get(path).await.ok();
    let mut columns = table["columnDefinitions"].as_array().unwrap().iter();
    let at = columns.position(|column| column["name"] == heading && column["priority"] == 0).unwrap();
    (at, table["rows"][0]["cells"][at].as_str().unwrap().into())
}

async fn samples(api: &Api, metric: &str) -> Vec<String> {
    let metrics = api.get("/metrics").await.ok();
    metrics.as_str().unwrap().lines().filter_map(|line| line.strip_prefix(metric)).map(String::from).collect()
}

#[tokio::test]
async fn a_disks_place_comes_after_the_released_columns() {
    let api = Api::new().await;
    let cases = [
        (json!({"externalId": "a", "topology": [{"region": "eu", "zone": "a"}, {"zone": "b"}]}), "eu/a,b".to_owned()),
        (json!({"externalId": "b", "topology": [{"zone": "é".repeat(99)}]}), "é".repeat(40) + "..."),
        (json!({"externalId": "c"}), "anywhere".into()),
        (json!({}), "<none>".into()),
    ];
    for (n, (status, shown)) in cases.into_iter().enumerate() {
        api.plant([record(Kind::Volume, &format!("v{n}"), json!({"status": status}))]).await;
        assert_eq!(cell(&api, &format!("volumes/v{n}"), "Where").await, (14, shown));
    }
}

#[tokio::test]
async fn a_warning_is_shown_beside_ready_and_counted() {
    let api = Api::new().await;
    let with =
        |ready| json!({"status": {"conditions": [condition("Ready", ready), condition("Healthy", "DriverWarns")]}});
    api.plant([record(Kind::Volume, "up", with("AsWanted")), record(Kind::Volume, "down", with("MountDead"))]).await;
    assert_eq!(cell(&api, "volumes/up", "Status").await.1, "Ready,DriverWarns");
    assert_eq!(cell(&api, "volumes/down", "Status").await.1, "MountDead");
    assert_eq!(
        samples(&api, "berth_conditions_false").await,
        [r#"{kind="Volume",condition="Healthy",reason="DriverWarns"} 2"#]
    );
}

#[tokio::test]
async fn each_pool_is_one_series_whatever_it_is_called() {
    let api = Api::new().await;
    let pools = json!([
        {"topology": {"zone": "a"}, "free": "2Ki"},
        {"topology": {"zone": "a"}, "free": "2Ki"},
        {"topology": {"zone": "\"\\\n"}, "free": "3Ki"},
        {"parameters": {"a": "b", "c": "d"}, "free": "1Ki"},
        {"parameters": {"a": "b,c=d"}, "free": "4Ki"},
    ]);
    api.plant([record(Kind::Plugin, "p", json!({"metadata": {"namespace": null}, "status": {"pools": pools}}))]).await;
    assert_eq!(
        samples(&api, "berth_pool_free_bytes").await,
        [
            r#"{name="p",topology="",parameters="a=b%2Cc%3Dd"} 4096"#,
            r#"{name="p",topology="",parameters="a=b,c=d"} 1024"#,
            r#"{name="p",topology="zone=\"\\\n",parameters=""} 3072"#,
            r#"{name="p",topology="zone=a",parameters=""} 2048"#,
        ]
    );
    assert_eq!(cell(&api, "plugins/p", "Free").await, (9, "1Ki,a=2Ki,\"\\ =3Ki".into()));
}

#[tokio::test]
async fn a_snapshots_deadline_follows_its_schedule() {
    const DEADLINE: &str = "berth_volume_snapshot_deadline_timestamp_seconds";
    let at = |time: &str| {
        let seconds = format!("2026-01-{time}:00:00Z").parse::<Timestamp>().unwrap().millis() / 1000;
        [format!(r#"{{namespace="default",name="data"}} {seconds}"#)]
    };
    let scheduled = async |cron: &str, last: Option<&str>| {
        let api = Api::new().await;
        let status = json!({"nextSnapshotTime": "2026-01-18T00:00:00Z", "lastSnapshotTime": last});
        let more = json!({"spec": {"snapshots": {"cron": cron, "keep": 1}}, "status": status});
        api.plant([record(Kind::Volume, "data", more)]).await;
        api
    };
    let hourly = scheduled("0 * * * *", Some("2026-01-04T00:00:00Z")).await;
    assert_eq!(samples(&hourly, "berth_volume_last_snapshot_timestamp_seconds").await, at("04T00"));
    assert_eq!(samples(&hourly, DEADLINE).await, at("04T02"));
    let weekly = scheduled("0 0 * * SUN", Some("2026-01-04T00:00:00Z")).await;
    assert_eq!(samples(&weekly, DEADLINE).await, at("11T12"));

    // A new schedule on an old volume is not late, and one whose first snapshot is stuck does not move its deadline on.
    let never = scheduled("0 * * * *", None).await;
    assert_eq!(samples(&never, DEADLINE).await, at("18T01"));
    let uid = never.get("volumes/data").await.ok()["metadata"]["uid"].take();
    never.plant([record(Kind::Snapshot, "stuck", json!({"metadata": {"labels": {SCHEDULE_LABEL: uid}}}))]).await;
    assert_eq!(samples(&never, DEADLINE).await, at("01T01"));
}
