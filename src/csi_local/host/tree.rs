//! Measures a tree of files.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::file_walk::{Entry, Visit, walk};

#[derive(Default, PartialEq, Eq)]
pub struct Survey {
    pub bytes: u64,
    pub inodes: u64,
    /// Differs between two surveys if anything was written, added or removed between them.
    pub fingerprint: u64,
}

pub fn survey(root: &Path) -> io::Result<Survey> {
    let mut survey = Survey::default();
    walk(root, &mut |visit, Entry { metadata, path, .. }| {
        if visit != Visit::Leave {
            let names = if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
            survey.bytes += metadata.blocks() * 512 / names;
            survey.inodes += 1;
            let mut hasher = DefaultHasher::new();
            (path, metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()).hash(&mut hasher);
            survey.fingerprint ^= hasher.finish();
        }
        Ok(())
    })?;
    Ok(survey)
}
