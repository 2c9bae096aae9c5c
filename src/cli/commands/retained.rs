//! Disks and snapshots that outlive their records: their list, and the manifests that adopt them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::bail;
use serde_json::Value;

use crate::api::{Event, Key, Kind, Name, Object, RETAINED_LABEL, Reclaim, Ref, Retained, Size};
use crate::cli::terminal::out::{self, Table, note};
use crate::cli::terminal::time::now;
use crate::client::{self, Client, Query};
use crate::words::{counted, roughly};

/// What `berth get` calls them.
pub const WORD: &str = "retained";
/// How many manifests one `berth delete` prints.
const MOST_HINTS: usize = 3;

pub struct Entry {
    /// Deleting it forgets the entry.
    pub event: Event,
    retained: Retained,
}

/// An empty namespace means all. `names` are those of Events or of the former records, and none means all.
pub async fn list(client: &Client, namespace: &Name, names: &[&str], must_exist: bool) -> anyhow::Result<Vec<Entry>> {
    let query = Query::all(Kind::Event).within(namespace).labelled(RETAINED_LABEL.to_owned());
    let mut events: Vec<Event> = client.list(&query).await?;
    let is_called = |event: &Event, name: &str| event.name() == name || event.spec.about.name == name;
    let missing = names.iter().find(|name| !events.iter().any(|event| is_called(event, name)));
    if let Some(name) = missing.filter(|_| must_exist) {
        bail!("nothing called {name:?} is retained; `berth get retained -A` lists what is");
    }
    events.retain(|event| names.is_empty() || names.iter().any(|name| is_called(event, name)));
    events.sort_by_key(|event| (event.key().namespace, event.spec.about.clone(), Reverse(event.spec.last_seen)));
    Ok(events.into_iter().filter_map(|event| Some(Entry { retained: Retained::of_event(&event)?, event })).collect())
}

pub fn print_table(entries: &[Entry], has_namespace: bool, has_headings: bool) {
    if entries.is_empty() {
        return note!("No retained disks or snapshots found.");
    }
    let skipped = usize::from(!has_namespace);
    let headings = ["NAMESPACE", "NAME", "WAS", "PLUGIN", "ID", "SIZE", "AGE"].into_iter().skip(skipped);
    let mut table = if has_headings { Table::new(headings) } else { Table::default() };
    for Entry { event, retained } in entries {
        let cells = [
            event.metadata.namespace.to_string(),
            event.reference().to_string(),
            event.spec.about.to_string(),
            retained.plugin().into(),
            retained.id().into(),
            retained.size.map_or("<none>".into(), Size::rounded),
            roughly(now().since(event.spec.last_seen)),
        ];
        table.row(cells.into_iter().skip(skipped));
    }
    table.print();
}

/// The manifests that adopt the entries. A template uses a name again, so one whose name is taken gets another.
pub async fn manifests(client: &Client, namespace: &Name, entries: Vec<Entry>) -> client::Result<Vec<Value>> {
    let mut taken = BTreeSet::new();
    for kind in entries.iter().map(|entry| entry.event.spec.about.kind).collect::<BTreeSet<_>>() {
        taken.extend(client.objects(&Query::all(kind).within(namespace)).await?.iter().map(Object::reference));
    }
    let mut renamed = Vec::new();
    let mut manifests = Vec::new();
    for Entry { event, mut retained } in entries {
        let former = event.spec.about;
        if !taken.insert(former.clone()) {
            let other = other_name(&former, &retained);
            if let Some(name) = retained.manifest.pointer_mut("/metadata/name") {
                *name = other.name.as_str().into();
            }
            renamed.push(format!("{} was {former}, and is called {other}", retained.id()));
        }
        manifests.push(retained.manifest);
    }
    if !renamed.is_empty() {
        out::warn(format_args!("these manifests have new names, as the old ones are taken:{}", out::indented(renamed)));
    }
    Ok(manifests)
}

fn other_name(former: &Ref, retained: &Retained) -> Ref {
    let stem: String = former.name.chars().take(200).collect();
    let suffix: String = retained.mark().chars().take(6).collect();
    let name = format!("{}-{suffix}", stem.trim_end_matches(['-', '.']));
    Ref::new(former.kind, &Key::new(former.namespace.clone(), name))
}

/// Says how to adopt what the `deleted` records leave in the storage. It is empty if they leave nothing.
pub fn hints(deleted: &[Object]) -> Vec<String> {
    let kept = deleted.iter().filter_map(|object| match object {
        Object::Volume(volume) if volume.spec.reclaim == Reclaim::Retain => {
            Some((object.reference(), Retained::of_volume(volume)?, !volume.spec.mount_flags.is_empty()))
        }
        Object::Snapshot(snapshot) if snapshot.spec.reclaim == Reclaim::Retain => {
            Some((object.reference(), Retained::of_snapshot(snapshot)?, false))
        }
        _ => None,
    });
    let kept: Vec<_> = kept.collect();
    let hint = |(record, retained, _): &(Ref, Retained, bool)| {
        format!("---\n# This adopts what is kept of {record}.\n{}", crate::yaml::write(&retained.manifest).trim_end())
    };
    let mut hints: Vec<_> = kept.iter().take(MOST_HINTS).map(hint).collect();
    if kept.len() > MOST_HINTS {
        hints
            .push(format!("# `berth get retained -o yaml` also prints {}.", counted(kept.len() - MOST_HINTS, "other")));
    }
    let with_flags: Vec<_> = kept.iter().filter(|(.., had_flags)| *had_flags).map(|(record, ..)| record).collect();
    if !with_flags.is_empty() {
        let records = out::indented(with_flags).replace('\n', "\n#");
        hints.push(format!("# mountFlags are left out, as they may hold passwords. Add them again for:{records}"));
    }
    hints
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::api::Volume;

    fn volume(name: &str, spec: Value) -> Object {
        let mut volume = Volume::new(&Key::new("default", name), from_value(spec).unwrap());
        volume.status.external_id = from_value(json!("disk-1")).unwrap();
        volume.into()
    }

    #[test]
    fn a_hint_is_a_manifest_that_says_what_it_lacks() {
        let hint = hints(&[volume("data", json!({"plugin": "p", "mountFlags": ["password=hunter2"]}))]).join("\n");
        let manifest = crate::yaml::to_json(hint.as_bytes()).unwrap();
        assert_eq!((&manifest["kind"], &manifest["spec"]["externalId"]), (&json!("Volume"), &json!("disk-1")));
        assert!(hint.contains("mountFlags are left out") && !hint.contains("hunter2"), "{hint}");
        assert!(!hints(&[volume("data", json!({"plugin": "p"}))]).concat().contains("mountFlags"));
        assert!(hints(&[volume("data", json!({"plugin": "p", "reclaim": "Delete"}))]).is_empty());
    }

    #[test]
    fn many_deletions_give_few_hints() {
        let volumes: Vec<_> = (0..100).map(|n| volume(&format!("v{n}"), json!({"plugin": "p"}))).collect();
        let hints = hints(&volumes);
        assert!(hints.len() == 4 && hints[3].contains("97 others"), "{hints:?}");
    }
}
