//! One of each message of the link, as release 1 wrote it and as this release does.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::{Down, Hello, Up};
use crate::link::encoding::encode;

/// Reads a message, and gives it as this release writes it.
type Rewrite = fn(&str) -> String;

const FILES: [(&str, Rewrite); 3] =
    [("hello.jsonl", rewritten::<Hello>), ("up.jsonl", rewritten::<Up>), ("down.jsonl", rewritten::<Down>)];

fn path(folder: &str, file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/link/golden").join(folder).join(file)
}

pub(super) fn golden(folder: &str, file: &str) -> String {
    std::fs::read_to_string(path(folder, file)).unwrap()
}

fn rewritten<Message: Serialize + DeserializeOwned>(line: &str) -> String {
    let read = serde_json::from_str::<Message>(line).map_err(|error| format!("cannot read {line}: {error}"));
    String::from_utf8(encode(&read.unwrap())).unwrap()
}

/// Whether `new` is `old`, with nothing changed but that its maps may have more fields.
fn only_adds_fields(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            old.iter().all(|(field, old)| new.get(field).is_some_and(|new| only_adds_fields(old, new)))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| only_adds_fields(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn every_message_of_release_1_is_read_whole_and_written_so_that_release_1_reads_it() {
    for (file, rewrite) in FILES {
        for old in golden("release-1", file).lines() {
            let new = rewrite(old);
            let is_kept = only_adds_fields(&serde_json::from_str(old).unwrap(), &serde_json::from_str(&new).unwrap());
            assert!(is_kept, "a field has been lost, renamed or respelt:\n{old}\n{new}");
        }
    }
}

#[test]
fn messages_are_written_as_their_golden_files_say() {
    for (file, rewrite) in FILES {
        let stored = golden("current", file);
        let written: Vec<_> = stored.lines().map(rewrite).collect();
        if std::env::var_os("UPDATE_GOLDEN").is_some() {
            std::fs::write(path("current", file), written.join("\n") + "\n").unwrap();
            continue;
        }
        for (stored, written) in stored.lines().zip(written) {
            assert_eq!(stored, written, "if that is meant, run: UPDATE_GOLDEN=1 cargo test --lib link::golden");
        }
    }
}
