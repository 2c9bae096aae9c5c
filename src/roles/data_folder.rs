//! A controller's data folder.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use crate::store::Location;

const STORE_FILE: &str = "store.redb";
const LOCK_FILE: &str = "controller.lock";

pub fn embedded_store(folder: &Path) -> Location {
    Location::Embedded(store_file(folder))
}

pub fn store_file(folder: &Path) -> PathBuf {
    folder.join(STORE_FILE)
}

/// Locks the folder for this process until the returned file is dropped. It makes the folder if that is missing.
pub fn lock(folder: &Path) -> anyhow::Result<File> {
    let unusable = || format!("cannot use the data folder {}", folder.display());
    DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(unusable)?;
    let file = File::options().create(true).append(true).open(folder.join(LOCK_FILE)).with_context(unusable)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
        Err(TryLockError::WouldBlock) => {
            bail!("the data folder {} is in use; stop the berth that has it, or choose another", folder.display())
        }
    }
}
