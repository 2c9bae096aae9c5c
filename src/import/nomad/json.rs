//! Renames the JSON of Nomad's API, as `nomad job inspect` prints it, to what the same job is in HCL.

use std::time::Duration;

use crate::api::Span;
use crate::import::field::LABEL;
use crate::manifest::Foreign;
use crate::yaml::{Content, Element, Entry};

/// The names that are not the API's own in snake case.
const RENAMED: &str = "task_groups=group tasks=task constraints=constraint networks=network services=service checks=check \
    volumes=volume volume_mounts=volume_mount templates=template reserved_ports=port dynamic_ports=port \
    csiplugin_config=csi_plugin memory_mb=memory memory_max_mb=memory_max embedded_tmpl=data dest_path=destination \
    envvars=env ltarget=attribute rtarget=value operand=operator spec=cron specs=crons port_label=port \
    restart_policy=restart reschedule_policy=reschedule log_config=logs spreads=spread left_delim=left_delimiter \
    right_delim=right_delimiter task_name=task fstype=fs_type requested_capacity_min=capacity_min \
    requested_capacity_max=capacity_max requested_capabilities=capability";
/// What Nomad's servers add, and the defaults that they fill in.
const ADDED_BY_SERVERS: &str = "create_index modify_index job_modify_index submit_time version status stable spec_type \
    splay on_update address_mode cluster";
/// Maps whose keys are the user's or a driver's.
const VERBATIM: [&str; 6] = ["config", "env", "meta", "parameters", "context", "secrets"];
/// The API gives these in nanoseconds.
const DURATIONS: [&str; 4] = ["kill_timeout", "min_healthy_time", "interval", "timeout"];

/// Leaves any other document as it is.
pub fn as_in_hcl(document: Element) -> Element {
    let is_of_api = ["Job", "TaskGroups", "PluginID"].iter().any(|key| document.get(key).is_some());
    if !is_of_api || Foreign::of(&document) == Some(Foreign::Kubernetes) {
        return document;
    }
    let place = document.place;
    match document.get("TaskGroups") {
        Some(_) => Element {
            place,
            content: Content::Map(vec![Entry { key: "job".into(), place, value: renamed(document, "job") }]),
        },
        None => renamed(document, ""),
    }
}

fn renamed(element: Element, parent: &str) -> Element {
    let content = match element.content {
        Content::List(items) => Content::List(items.into_iter().map(|item| renamed(item, parent)).collect()),
        Content::Map(entries) => {
            Content::Map(entries.into_iter().filter_map(|entry| renamed_entry(entry, parent)).collect())
        }
        Content::Plain(text) if DURATIONS.contains(&parent) => {
            Content::Plain(text.parse().map_or(text, |nanos| Span(Duration::from_nanos(nanos)).to_string()))
        }
        scalar => scalar,
    };
    Element { content, ..element }
}

fn renamed_entry(Entry { key, place, mut value }: Entry, parent: &str) -> Option<Entry> {
    let plain = snake_case(&key);
    let key = match (parent, plain.as_str()) {
        ("job", "id") | ("group" | "task" | "volume", "name") | ("port", "label") => LABEL,
        ("port", "value") => "static",
        ("port", "host_network") if value.text() == Some("default") => return None,
        (_, name) => RENAMED.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).unwrap_or(name),
    };
    // The API writes every field out, with a zero for one that is not set.
    let is_unset = matches!(value.text(), Some("" | "0" | "false")) && !["count", "enabled"].contains(&key)
        || value.content == Content::Map(Vec::new());
    if is_unset || ADDED_BY_SERVERS.split(' ').any(|name| name == key) {
        return None;
    }
    if let (Content::Map(by_name), "volumes") = (&mut value.content, plain.as_str()) {
        value.content = Content::List(by_name.drain(..).map(|entry| entry.value).collect());
    }
    Some(Entry { key: key.into(), place, value: if VERBATIM.contains(&key) { value } else { renamed(value, key) } })
}

/// `MemoryMB` becomes `memory_mb`.
fn snake_case(name: &str) -> String {
    let before = std::iter::once('_').chain(name.chars());
    let parts =
        name.chars().zip(before).map(|(letter, before)| (letter.is_uppercase() && before.is_lowercase(), letter));
    parts
        .flat_map(|(begins_word, letter)| begins_word.then_some('_').into_iter().chain(letter.to_lowercase()))
        .collect()
}
