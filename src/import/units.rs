//! Spellings that Nomad, Compose and Kubernetes have in common.

use serde_json::{Value, json};

use super::field::Field;
use crate::api::Size;

pub const ALWAYS_SCHEDULED: &str = "a schedule cannot be switched off, so this job will run once it is applied";

/// A name that any of Berth's records can have.
pub fn name(text: &str) -> String {
    let plain = text.to_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    format!("{:.63}", plain.trim_matches('-')).trim_end_matches('-').into()
}

/// A size as Docker and Nomad write it. To Docker `1g` and `1GB` are a GiB, and to Nomad a thousand million bytes.
pub fn size(field: Field, kilo: f64) -> Option<String> {
    field.parsed("a size", |text| {
        let text = text.to_lowercase();
        let (number, unit) =
            text.split_at(text.find(|letter: char| letter.is_ascii_alphabetic()).unwrap_or(text.len()));
        let unit = unit.trim_end_matches('b');
        let (unit, kilo) = unit.strip_suffix('i').map_or((unit, kilo), |unit| (unit, 1024.0));
        let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit)?;
        Some(Size::from_bytes((number.trim().parse::<f64>().ok()? * kilo.powi(power as i32)) as u64).to_string())
    })
}

pub fn capabilities(field: Field) -> Vec<String> {
    field.texts().iter().map(|name| name.to_uppercase().trim_start_matches("CAP_").into()).collect()
}

/// Docker's `SOURCE:TARGET[:OPTIONS]`, as the source, the target and whether it is read-only.
pub fn bind<'a>(field: Field, text: &'a str) -> (Option<&'a str>, &'a str, bool) {
    let mut parts = text.splitn(3, ':');
    let (first, second, options) = (parts.next().unwrap_or_default(), parts.next(), parts.next().unwrap_or("rw"));
    if options.split(',').any(|option| !["ro", "rw", "cached", "delegated", "consistent"].contains(&option)) {
        field.lose(format!("of the mount options {options}, only ro is kept"));
    }
    (second.map(|_| first), second.unwrap_or(first), options.split(',').any(|option| option == "ro"))
}

/// A device can appear only under its own path.
pub fn device<'a>(field: Field, on_host: &'a str, in_task: Option<&str>) -> &'a str {
    if in_task.is_some_and(|path| path != on_host) {
        field.lose(format!("the device {on_host} keeps its own path in the container"));
    }
    on_host
}

/// Adds an item to a list that may not exist yet.
pub fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}

/// Replaces each `${NAME}` by what `replace` makes of `NAME`.
pub fn substitute(text: &str, mut replace: impl FnMut(&str) -> Option<String>) -> String {
    let (mut done, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${")
        && let Some((name, after)) = after.split_once('}')
    {
        done += before;
        done += &replace(name).unwrap_or_else(|| format!("${{{name}}}"));
        rest = after;
    }
    done + rest
}
