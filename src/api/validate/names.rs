//! Names, labels and paths. A name that passes is safe to use as part of a file path or a store key.

use super::{Faults, Verdict, at_most};
use crate::api::{API_VERSION, Kind, Labels, Metadata, limits};

/// Checks the name of a record of `kind`. A job's name becomes one label of its DNS name, so it may have no dots.
pub fn check_name(kind: Kind, name: &str) -> Result<(), String> {
    if kind == Kind::Job { dns_label(name) } else { dns_name(name) }
}

pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    qualified(key)?;
    if value.is_empty() || is_label_word(value) { Ok(()) } else { Err(format!("the value {value:?} {LABEL_WORD}")) }
}

pub(super) fn metadata(faults: &mut Faults, kind: Kind, metadata: &Metadata) {
    faults.check("metadata.name", check_name(kind, &metadata.name));
    if !metadata.namespace.is_empty() {
        faults.check("metadata.namespace", dns_label(&metadata.namespace));
    }
    labels(faults, "metadata.labels", &metadata.labels);
    for key in metadata.annotations.keys() {
        faults.check(format_args!("metadata.annotations.{key}"), qualified(key));
    }
    faults.check("metadata.finalizers", at_most(metadata.finalizers.len(), limits::REFERENCES, "entries"));
    for (index, finalizer) in metadata.finalizers.iter().enumerate() {
        faults.check(format_args!("metadata.finalizers[{index}]"), qualified(finalizer));
    }
    faults.check("metadata.ownerReferences", at_most(metadata.owner_references.len(), limits::REFERENCES, "entries"));
    for (index, owner) in metadata.owner_references.iter().enumerate() {
        let at = format_args!("metadata.ownerReferences[{index}]");
        faults.check(format_args!("{at}.name"), check_name(owner.kind, &owner.name));
        let is_ours = owner.api_version == API_VERSION;
        faults.unless(is_ours, format_args!("{at}.apiVersion"), format_args!("must be {API_VERSION}"));
        faults.unless(
            kind.is_namespaced() || !owner.kind.is_namespaced(),
            format_args!("{at}.kind"),
            format_args!("a {kind} has no namespace, so a {} cannot own it", owner.kind),
        );
    }
}

pub(super) fn labels(faults: &mut Faults, at: &str, labels: &Labels) {
    faults.check(at, at_most(labels.len(), limits::LABELS, "labels"));
    for (key, value) in labels {
        faults.check(format_args!("{at}.{key}"), check_label(key, value));
    }
}

pub(super) fn dns_label(name: &str) -> Verdict {
    spelled(name, 63, is_dns_word(name), "lower-case letters, digits and '-'")
}

pub(super) fn dns_name(name: &str) -> Verdict {
    spelled(name, 253, name.split('.').all(is_dns_word), "lower-case letters, digits, '-' and '.'")
}

fn spelled(name: &str, longest: usize, is_valid: bool, alphabet: &str) -> Verdict {
    if name.is_empty() {
        return Err("is required".into());
    }
    at_most(name.len(), longest, "characters")?;
    if !is_valid {
        return Err(format!("{name:?} is not a valid name; use {alphabet}, with a letter or digit at each end"));
    }
    Ok(())
}

fn is_dns_word(word: &str) -> bool {
    has_plain_ends(word) && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

fn has_plain_ends(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric()) && word.ends_with(|c: char| c.is_ascii_alphanumeric())
}

fn is_key_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

const LABEL_WORD: &str = "must be up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

fn is_label_word(word: &str) -> bool {
    word.len() <= 63 && has_plain_ends(word) && word.chars().all(is_key_character)
}

/// The key of a label or annotation: `name`, or `example.com/name`.
pub(super) fn qualified(key: &str) -> Verdict {
    match key.split_once('/') {
        Some((prefix, _)) if dns_name(prefix).is_err() => Err(format!("{key:?} must have a domain before its '/'")),
        Some((_, name)) if is_label_word(name) => Ok(()),
        None if is_label_word(key) => Ok(()),
        _ => Err(format!("the key {key:?} {LABEL_WORD}")),
    }
}

pub(super) fn secret_key(key: &str) -> Verdict {
    if key.is_empty() || key.len() > 253 || !key.chars().all(is_key_character) || key == "." || key == ".." {
        return Err(format!("the key {key:?} must be from 1 to 253 letters, digits, '-', '_' and '.'"));
    }
    Ok(())
}

/// `name`, or `namespace/name`.
pub(super) fn secret_reference(reference: &str) -> Verdict {
    match reference.split_once('/') {
        Some((namespace, name)) => dns_label(namespace).and(dns_name(name)),
        None => dns_name(reference),
    }
}

/// Text that is passed on as one word.
pub(super) fn word(text: &str, longest: usize) -> Verdict {
    if text.contains(char::is_whitespace) { Err("must not contain spaces".into()) } else { line(text, longest) }
}

pub(super) fn line(text: &str, longest: usize) -> Verdict {
    if text.is_empty() {
        return Err("must not be empty".into());
    }
    if text.contains(char::is_control) {
        return Err("must not contain control characters".into());
    }
    at_most(text.len(), longest, "bytes")
}

/// The parts of a path, such that two spellings of one place compare equal.
pub(super) fn parts(path: &str) -> Vec<&str> {
    let root = path.starts_with('/').then_some("/");
    root.into_iter().chain(path.split('/').filter(|part| !matches!(*part, "" | "."))).collect()
}

fn path(path: &str) -> Verdict {
    line(path, limits::PATH_BYTES)?;
    if parts(path).contains(&"..") { Err(format!("{path:?} must not contain \"..\"")) } else { Ok(()) }
}

/// Checks a path at which a file or mount is put for a task. It must lie below the task's working folder or below the
/// root, and may not be either of those itself.
pub(super) fn target_path(target: &str) -> Verdict {
    path(target)?;
    match parts(target)[..] {
        [] | ["/"] => Err(format!("{target:?} would cover all else; name something below it")),
        _ => Ok(()),
    }
}

pub(super) fn absolute_path(absolute: &str) -> Verdict {
    path(absolute)?;
    if absolute.starts_with('/') { Ok(()) } else { Err(format!("{absolute:?} must start with '/'")) }
}

pub(super) fn sub_path(relative: &str) -> Verdict {
    if relative.starts_with('/') {
        return Err(format!("{relative:?} must be relative to the volume; leave out the leading '/'"));
    }
    path(relative)
}
