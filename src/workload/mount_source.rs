//! What a mount shows to its task.

use std::os::fd::OwnedFd;
use std::path::Path;

use super::{Context, Result};
use crate::file_tree::{handle, make_beneath};

/// Opens what a mount shows to its task: the volume at `source`, or `sub_path` inside it.
pub fn open_source(source: &Path, sub_path: Option<&Path>) -> Result<OwnedFd> {
    let volume = handle(source).context(|| format!("cannot open {source:?} to mount it"))?;
    match sub_path {
        Some(path) => make_beneath(&volume, path, true).context(|| format!("cannot use subPath {path:?}")),
        None => Ok(volume),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_sub_path_is_made_inside_the_volume_and_never_leaves_it() {
        let dir = tempfile::tempdir().unwrap();
        let volume = dir.path().join("volume");
        fs::create_dir_all(volume.join("real")).unwrap();
        symlink("real", volume.join("inside")).unwrap();
        symlink("..", volume.join("up")).unwrap();
        symlink(dir.path(), volume.join("absolute")).unwrap();
        symlink("../new", volume.join("dangling")).unwrap();

        open_source(&volume, Some("inside/a/b".as_ref())).unwrap();
        assert!(volume.join("real/a/b").is_dir());

        for path in ["up", "up/new", "absolute/new", "dangling", "../new", "real/../../new", "/new"] {
            let error = open_source(&volume, Some(path.as_ref())).unwrap_err();
            assert!(error.to_string().starts_with("cannot use subPath"), "{error}");
        }
        assert!(!dir.path().join("new").exists());
    }
}
