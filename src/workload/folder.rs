//! The folder that holds all that the node keeps about one task.

use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::de::DeserializeOwned;

use super::{ConfigFile, Context, Error, Result};
use crate::file_tree::{ignore_missing, remove_tree};

/// The format version of the records in a task's folder.
pub const FORMAT: u32 = 1;

/// A run's log is kept in this many segments of this size. The oldest is deleted to make room for a new one.
pub const LOG_SEGMENTS: u64 = 4;
pub const LOG_SEGMENT_BYTES: u64 = 4 << 20;

/// A user id and a group id.
pub type Owner = (u32, u32);

#[derive(Clone, Debug)]
pub struct TaskFolder(pub PathBuf);

impl TaskFolder {
    pub fn process_record(&self) -> PathBuf {
        self.0.join("process")
    }

    pub fn container_record(&self) -> PathBuf {
        self.0.join("container")
    }

    pub fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    /// Goes first on a process's `PATH`.
    pub fn bin(&self) -> PathBuf {
        self.0.join("bin")
    }

    pub fn exec_socket(&self) -> PathBuf {
        self.0.join("exec.sock")
    }

    pub fn log_segment(&self, run: u64, segment: u64) -> PathBuf {
        self.0.join(format!("log.{run}.{segment}"))
    }

    /// The run and number of every log segment, in order.
    pub fn log_segments(&self) -> io::Result<Vec<(u64, u64)>> {
        let parse = |name: &str| {
            let (run, segment) = name.strip_prefix("log.")?.split_once('.')?;
            Some((run.parse().ok()?, segment.parse().ok()?))
        };
        let mut segments = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            segments.extend(entry?.file_name().to_str().and_then(parse));
        }
        segments.sort_unstable();
        Ok(segments)
    }

    pub fn create(&self) -> Result<()> {
        make_folder(&self.0, 0o711, None)
    }

    /// Writes the config files where only `owner` and root reach them, and returns the path of each.
    pub fn write_files(&self, files: &[ConfigFile], owner: Option<Owner>) -> Result<Vec<PathBuf>> {
        self.remove_part("files")?;
        self.remove_secrets()?;
        let write = |(index, file): (usize, &ConfigFile)| {
            let folder = self.0.join(if file.secret { "secrets" } else { "files" });
            make_folder(&folder, 0o700, owner)?;
            let path = folder.join(index.to_string());
            write_file(&path, file, owner).context(|| format!("cannot write the file for {:?}", file.path))?;
            Ok(path)
        };
        files.iter().enumerate().map(write).collect()
    }

    pub fn remove_secrets(&self) -> Result<()> {
        self.remove_part("secrets")
    }

    fn remove_part(&self, name: &str) -> Result<()> {
        let path = self.0.join(name);
        remove_tree(&path).context(|| format!("cannot delete {path:?}"))
    }

    pub fn remove(&self) -> Result<()> {
        remove_tree(&self.0).context(|| format!("cannot delete {:?}", self.0))
    }
}

fn write_file(path: &Path, file: &ConfigFile, owner: Option<Owner>) -> io::Result<()> {
    let mut new = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    new.write_all(&file.content)?;
    if let Some((uid, gid)) = owner {
        std::os::unix::fs::fchown(&new, Some(uid), Some(gid))?;
    }
    new.set_permissions(Permissions::from_mode(file.mode & 0o777))
}

/// Makes the folder if it is missing, with `mode` whatever the umask, and hands it to `owner`.
pub fn make_folder(path: &Path, mode: u32, owner: Option<Owner>) -> Result<()> {
    let make = || {
        if !path.is_dir() {
            DirBuilder::new().recursive(true).create(path.parent().unwrap_or(path))?;
            DirBuilder::new().recursive(true).mode(mode).create(path)?;
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        owner.map_or(Ok(()), |(uid, gid)| std::os::unix::fs::lchown(path, Some(uid), Some(gid)))
    };
    make().context(|| format!("cannot make the folder {path:?}"))
}

/// Readers see the old content or the new, never a mix. With `sync`, that holds after a loss of power too.
pub fn replace_file(path: &Path, content: &[u8], sync: bool) -> Result<()> {
    let draft = path.with_extension("new");
    let replace = || {
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(content)?;
        if sync {
            file.sync_data()?;
        }
        fs::rename(&draft, path)
    };
    replace().context(|| format!("cannot write {path:?}"))
}

/// What reading a record has found.
pub enum Stored<T> {
    Missing,
    /// Holds a sentence that names the file and the fault.
    Damaged(String),
    Intact(T),
}

impl<T> Stored<T> {
    /// An error that comes from the file itself counts as damage. An error of the machine, such as too many open files,
    /// says nothing about the file.
    pub fn from_failure(path: &Path, error: io::Error) -> Result<Self> {
        let fault = format!("cannot read {path:?}: {error}");
        match Errno::from_io_error(&error) {
            Some(Errno::NOENT) => Ok(Self::Missing),
            Some(Errno::IO | Errno::ACCESS | Errno::ISDIR | Errno::LOOP | Errno::BADMSG | Errno::UCLEAN) => {
                Ok(Self::Damaged(fault))
            }
            _ => Err(Error::Unreadable(fault)),
        }
    }

    /// Refuses a record that a newer Berth wrote.
    pub fn parse(path: &Path, json: &[u8]) -> Result<Self>
    where
        T: DeserializeOwned,
    {
        #[derive(serde::Deserialize)]
        struct Stamp {
            format: u32,
        }
        if let Ok(Stamp { format }) = serde_json::from_slice(json)
            && format > FORMAT
        {
            return Err(Error::Unreadable(format!(
                "{path:?} has format {format}, and this Berth reads up to {FORMAT}; run the newer Berth that wrote it"
            )));
        }
        Ok(match serde_json::from_slice(json) {
            Ok(record) => Self::Intact(record),
            Err(error) => Self::Damaged(format!("{path:?} is damaged ({error})")),
        })
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Stored<U> {
        match self {
            Self::Missing => Stored::Missing,
            Self::Damaged(fault) => Stored::Damaged(fault),
            Self::Intact(record) => Stored::Intact(change(record)),
        }
    }

    pub fn unless_damaged(self) -> Result<Option<T>> {
        match self {
            Self::Missing => Ok(None),
            Self::Damaged(fault) => Err(Error::Unreadable(fault)),
            Self::Intact(record) => Ok(Some(record)),
        }
    }
}

/// Moves a record that cannot be believed out of the way, if it is there, and keeps it for a person to look at.
pub fn set_aside(path: &Path) -> Result<()> {
    let kept = path.with_extension("damaged");
    let moved = || {
        path.symlink_metadata()?;
        remove_tree(&kept)?;
        fs::rename(path, &kept)
    };
    ignore_missing(moved()).context(|| format!("cannot move {path:?} aside"))
}
