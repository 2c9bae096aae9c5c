//! Which files a command line means, and their bytes.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Fault;

const MAX_FILE_BYTES: u64 = 16 << 20;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn name(path: &Path) -> Arc<str> {
    if is_stdin(path) { "<stdin>".into() } else { path.to_string_lossy().into() }
}

/// Replaces each folder by its manifests in the order of their names. A file that is reached twice is read once.
pub fn expand(paths: &[PathBuf], is_recursive: bool, faults: &mut Vec<Fault>) -> Vec<PathBuf> {
    let mut pending: Vec<_> = paths.iter().rev().cloned().collect();
    let mut files = Vec::new();
    let mut seen = BTreeSet::new();
    while let Some(path) = pending.pop() {
        if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
            continue;
        }
        if is_stdin(&path) || !path.is_dir() {
            files.push(path);
            continue;
        }
        match children(&path, is_recursive) {
            Ok(children) if children.is_empty() && paths.contains(&path) => {
                faults
                    .push(Fault::of_file(&name(&path), "has no .yaml, .yml or .json file; -R looks in its subfolders"));
            }
            Ok(children) => pending.extend(children.into_iter().rev()),
            Err(error) => faults.push(Fault::of_file(&name(&path), error)),
        }
    }
    files
}

fn children(folder: &Path, with_folders: bool) -> io::Result<BTreeSet<PathBuf>> {
    let mut children = BTreeSet::new();
    for entry in folder.read_dir()? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let is_manifest =
            EXTENSIONS.iter().any(|known| path.extension().is_some_and(|e| e.eq_ignore_ascii_case(known)));
        // Editors and macOS leave hidden files with the same extension.
        if !name.as_encoded_bytes().starts_with(b".") && if path.is_dir() { with_folders } else { is_manifest } {
            children.insert(path);
        }
    }
    Ok(children)
}

pub fn load(path: &Path) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
    let length = if is_stdin(path) {
        read(&mut io::stdin())
    } else {
        std::fs::File::open(path).and_then(|mut file| read(&mut file))
    };
    let message = match length {
        Ok(length) if length as u64 <= MAX_FILE_BYTES => return Ok(bytes),
        Ok(_) => format!("is larger than the limit of {} MiB; split it", MAX_FILE_BYTES >> 20),
        Err(_) if path.to_string_lossy().contains("://") => "is a URL; download it, or pipe it to `-f -`".into(),
        Err(error) => format!("cannot be read: {error}"),
    };
    Err(Fault::of_file(&name(path), message))
}
