use super::*;
use crate::api::{Allocation, AllocationSpec, Key, Kind, Object};

fn allocation(name: &str, job: &str, node: &str) -> Object {
    let spec = AllocationSpec { job: job.into(), node: node.into(), ..Default::default() };
    Allocation::new(&Key::new("default", name), spec).into()
}

#[tokio::test]
async fn chunks_return_each_match_once_whichever_index_serves_them() {
    let api = Api::new().await;
    let all: Vec<_> = (0..30).map(|n| (format!("a{n:02}"), format!("j{}", n % 2), format!("n{}", n % 3))).collect();
    api.plant(all.iter().map(|(name, job, node)| allocation(name, job, node))).await;
    let cases: [(_, fn(_) -> _); 6] = [
        ("", |_: usize| true),
        ("spec.job=j1", |n| n % 2 == 1),
        ("spec.node=n0,spec.job=j0", |n| n % 6 == 0),
        ("spec.node!=n0,status.phase=Pending", |n| n % 3 != 0),
        ("metadata.name=a07", |n| n == 7),
        ("spec.plugin=p", |_| false),
    ];
    for (selector, selects) in cases {
        let mut found = Vec::new();
        let mut token = Some(String::new());
        while let Some(next) = token {
            let chunk = api.get(&format!("allocations?&limit=4&fieldSelector={selector}&continue={next}")).await.ok();
            found.extend(names(&chunk).into_iter().map(String::from));
            token = chunk["metadata"]["continue"].as_str().map(String::from);
        }
        assert_eq!(found, (0..30).filter(|n| selects(*n)).map(|n| all[n].0.clone()).collect::<Vec<_>>(), "{selector}");
    }
    api.get("allocations?fieldSelector=spec.nod=a").await.refused(400, "spec.node");
    api.get("allocations?continue=x").await.refused(400, "continue");
}

#[tokio::test]
async fn a_list_longer_than_one_piece_arrives_whole() {
    let api = Api::new().await;
    for batch in 0..10 {
        api.plant((0..50).map(|n| sample(Kind::Allocation, &format!("a{batch}-{n}")))).await;
    }
    assert_eq!(names(&api.get("/apis/berth.dev/v1/allocations").await.ok()).len(), 500);
}

#[tokio::test]
async fn every_kinds_table_has_a_cell_for_each_column() {
    let api = Api::new().await;
    api.plant(Kind::ALL.iter().map(|kind| sample(*kind, "a"))).await;
    for kind in Kind::ALL.iter().filter(|kind| **kind != Kind::Epoch) {
        let table = api.tables().get(kind.plural()).await.ok();
        let columns = table["columnDefinitions"].as_array().unwrap();
        let cells = &table["rows"][0]["cells"];
        assert_eq!(columns.len(), cells.as_array().unwrap().len(), "{kind}");
        assert_eq!(cells[columns.iter().position(|column| column["format"] == "name").unwrap()], "a", "{kind}");
        assert!(!cells.to_string().contains("\\u001b"), "{cells}");
    }
}

#[tokio::test]
async fn a_volumes_row_and_metrics_show_its_usage_and_its_wait() {
    let api = Api::new().await;
    let wait = json!({"type": "Ready", "status": "False", "reason": "NoController", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let status =
        json!({"capacity": "4Gi", "usage": {"usedBytes": 1 << 30, "totalBytes": 4u64 << 30}, "conditions": [wait]});
    let mut volume = json!(sample(Kind::Volume, "data"));
    volume["status"] = status;
    api.plant([Object::deserialize_as(Kind::Volume, volume).unwrap()]).await;
    let cells = api.tables().get("volumes/data").await.ok()["rows"][0]["cells"].take();
    assert_eq!(cells.as_array().unwrap()[..6], ["data", "p", "4Gi", "1Gi (25%)", "<none>", "NoController"]);
    let metrics = api.read_only().get("/metrics").await.ok();
    let lines: Vec<_> = metrics.as_str().unwrap().lines().collect();
    assert!(lines.contains(&r#"berth_volume_used_bytes{namespace="default",name="data"} 1073741824"#), "{lines:?}");
    assert!(lines.contains(&r#"berth_records_not_ready{kind="Volume",reason="NoController"} 1"#), "{lines:?}");
}

#[tokio::test]
async fn the_alert_rules_use_only_metrics_that_exist() {
    let api = Api::new().await;
    api.create("jobs", "db", job()).await.ok();
    crate::metrics::csi_call("p", "Probe", "OK", std::time::Duration::ZERO);
    let metrics = api.get("/metrics").await.ok();
    let rules = include_str!("../../../hack/package/alerts.yaml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used: Vec<_> = words.filter(|word| word.starts_with("berth_")).collect();
    assert!(!used.is_empty());
    for name in used {
        assert!(metrics.as_str().unwrap().contains(&format!("# TYPE {} ", name.trim_end_matches("_count"))), "{name}");
    }
}

#[tokio::test]
async fn events_are_found_by_the_record_that_they_are_about() {
    let api = Api::new().await;
    api.plant([sample(Kind::Event, "e")]).await;
    for selector in ["involvedObject.kind=Node", "involvedObject.namespace=", "involvedObject.apiVersion=berth.dev/v1"]
    {
        let events = api.get(&format!("events?fieldSelector=involvedObject.name=n,{selector}")).await.ok();
        assert_eq!((names(&events), &events["items"][0]["apiVersion"]), (vec!["e"], &json!("v1")), "{selector}");
    }
    assert!(
        names(&api.get("events?fieldSelector=involvedObject.kind=Job,involvedObject.name=n").await.ok()).is_empty()
    );
}

#[tokio::test]
async fn only_health_answers_without_a_role() {
    let api = Api { role: None, ..Api::new().await };
    for (path, code) in [("/healthz", 200), ("/readyz", 200), ("/metrics", 401), ("/version", 401), ("/nothing", 401)] {
        assert_eq!(api.get(path).await.code, code, "{path}");
    }
}
