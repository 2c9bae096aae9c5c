//! Files that only their owner may read, and that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// A file being written beside its final path. Dropping it leaves nothing behind.
pub struct PrivateFile {
    file: File,
    draft: PathBuf,
    path: PathBuf,
}

impl PrivateFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let draft = path.with_added_extension(format!("{:08x}.partial", u32::from_ne_bytes(super::random()?)));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        Ok(Self { file, draft, path: path.to_owned() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    /// Where what was appended can be read until it is committed.
    pub fn draft(&self) -> &Path {
        &self.draft
    }

    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.draft, &self.path)?;
        let folder = self.path.parent().filter(|folder| !folder.as_os_str().is_empty());
        File::open(folder.unwrap_or(Path::new(".")))?.sync_all()
    }
}

impl Drop for PrivateFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
    }
}

/// Writes a private file, unless it already has this content.
pub async fn write_private(path: &Path, content: String) -> io::Result<()> {
    let path = path.to_owned();
    let write = move || {
        if fs::read(&path).is_ok_and(|old| old == content.as_bytes()) {
            return Ok(());
        }
        let mut file = PrivateFile::create(&path)?;
        file.append(content.as_bytes())?;
        file.commit()
    };
    tokio::task::spawn_blocking(write).await?
}
