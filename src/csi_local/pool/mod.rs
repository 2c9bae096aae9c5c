//! The pool on disk, and the locks that let several instances share it. It knows nothing of mounts.
//!
//! ```text
//! pool.json                  the format's version, and the node that owns a per-node pool
//! locks                      see `lock`
//! spare                      space that is given up when a record cannot be written otherwise
//! nodes/<hash>               a node that has opened this pool
//! frozen/<hash>/<id>         a link to a file system that this node froze and has yet to thaw
//! volumes/<id>/record.json   likewise under snapshots/
//! volumes/<id>/data/         or disk.img
//! volumes/<id>/used          there once the volume may hold a user's data
//! ```
//!
//! A volume exists exactly while its record does. The record is written after the data and removed before it, so a
//! crash leaves at worst a folder without a record, which the repeated call clears. A folder that is marked as used but
//! has no record has lost its record. Every call on it fails, so that its data is not mistaken for a leftover.

mod id;
mod lock;
mod record;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
pub use id::{Id, Kind};
pub use lock::patiently;
use lock::{Lock, Sharing};
pub use record::{Attachment, Backing, Record, Snapshot, Target, Volume};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use tonic::{Code, Status};

use super::error::{Doing, Result};
use crate::file_tree::{if_present, remove_tree};

const FORMAT: u32 = 1;
const HEADER: &str = "pool.json";
const RECORD: &str = "record.json";
const USED: &str = "used";
const SPARE: &str = "spare";
const SPARE_BYTES: u64 = 256 << 10;
const SPARE_STEP: u64 = 16 << 10;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    #[serde(default)]
    node: Option<String>,
}

pub struct Pool {
    root: PathBuf,
    node: u64,
    per_node: bool,
    boot: String,
    _presence: Lock,
}

/// The sole right to change one volume or snapshot, whether or not it exists.
pub struct Held {
    pub id: Id,
    pub dir: PathBuf,
    _lock: Lock,
}

impl Pool {
    /// `boot` distinguishes this machine, since its last start, from any other that has had the node's name.
    pub fn open(root: &Path, node: &str, boot: &str, per_node: bool) -> anyhow::Result<Pool> {
        make_dir(root)?;
        let root = root.canonicalize()?;
        let locks = root.join("locks");
        let take = |key: &str, sharing| {
            patiently(|| Lock::attempt(&locks, key, sharing))?.context("another instance is keeping it locked")
        };
        let header = root.join(HEADER);
        let owner = per_node.then(|| node.to_owned());
        if !header.try_exists()? {
            create_header(&header, &Header { format: FORMAT, node: owner.clone() }, node)?;
        }
        let found: Header = serde_json::from_slice(&fs::read(&header)?).context("pool.json is damaged")?;
        if found.format > FORMAT {
            bail!("it has format {}, and this version reads up to {FORMAT}; run a newer berth", found.format);
        }
        match found.node {
            same if same == owner => {}
            Some(other) => bail!("it is the --per-node pool of node {other:?}; give this instance another --pool"),
            None => bail!("it is shared by all nodes; drop --per-node, or give this instance another --pool"),
        }

        let presence = take(&presence_key(node, boot), Sharing::Shared)?;
        let pool = Pool { root, node: id::hash(node), per_node, boot: boot.into(), _presence: presence };
        for dir in [pool.kind_dir(Kind::Volume), pool.kind_dir(Kind::Snapshot), pool.root.join("nodes"), pool.frozen()]
        {
            make_dir(&dir)?;
        }
        // An instance has to start on a full pool too.
        if !pool.node_file(node).try_exists()? {
            fs::write(pool.node_file(node), node)?;
        }
        Ok(pool)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether its file system can share blocks between files.
    pub fn shares_blocks(&self) -> bool {
        let unnamed = || rustix::fs::open(&self.root, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR);
        unnamed().and_then(|from| rustix::fs::ioctl_ficlone(unnamed()?, from)).is_ok()
    }

    pub fn check_is_there(&self) -> Result<()> {
        check_header(&self.root)
    }

    /// Sets a little space aside, so that volumes can be unmounted, detached and deleted in a pool that has none left.
    pub fn keep_spare(&self) {
        let path = self.root.join(SPARE);
        if !fs::metadata(&path).is_ok_and(|spare| spare.len() == SPARE_BYTES) {
            // If this fails, the next survey tries again.
            let _ = fs::write(&path, vec![0xff; SPARE_BYTES as usize]);
        }
    }

    pub fn is_per_node(&self) -> bool {
        self.per_node
    }

    /// Where this node notes the file systems that it has frozen.
    pub fn frozen(&self) -> PathBuf {
        self.root.join(format!("frozen/{:016x}", self.node))
    }

    pub fn was_opened_by(&self, node: &str) -> Result<bool> {
        self.node_file(node).try_exists().doing("read the pool's list of nodes")
    }

    pub fn boot(&self) -> &str {
        &self.boot
    }

    /// Whether an instance on `node` is running right now, in that boot.
    pub fn is_open_on(&self, node: &str, boot: &str) -> Result<bool> {
        let free = Lock::attempt(&self.root.join("locks"), &presence_key(node, boot), Sharing::Exclusive);
        Ok(free.doing("test a lock in the pool")?.is_none())
    }

    pub fn id_for(&self, kind: Kind, name: &str) -> Id {
        Id { kind, name: id::hash(name), home: self.per_node.then_some(self.node) }
    }

    /// Returns `None` if no pool could hold such an id. An id from another node's pool is an error, because answering
    /// "already gone" for it would leak the volume.
    pub fn parse(&self, kind: Kind, text: &str) -> Result<Option<Id>> {
        match Id::parse(kind, text) {
            Some(id) if id.home.is_some_and(|home| !self.per_node || home != self.node) => {
                Err(Status::failed_precondition(format!("{kind} {id} is in the pool of another node")))
            }
            id => Ok(id),
        }
    }

    pub fn hold(&self, id: Id) -> Result<Held> {
        let lock = patiently(|| Lock::attempt(&self.root.join("locks"), &id.to_string(), Sharing::Exclusive))
            .doing(format_args!("lock {id}"))?
            .ok_or_else(|| Status::aborted(format!("another call is still working on {id}")))?;
        Ok(Held { id, dir: self.dir(id), _lock: lock })
    }

    /// Locks and reads a volume or snapshot, and fails if it does not exist.
    pub fn hold_existing<R: Record>(&self, text: &str) -> Result<(Held, R)> {
        let held = self.hold(self.parse(R::KIND, text)?.ok_or_else(|| not_found(R::KIND, text))?)?;
        let record = held.read()?.ok_or_else(|| not_found(R::KIND, text))?;
        Ok((held, record))
    }

    /// Reads a volume or snapshot, and fails if it does not exist. Records are replaced whole, so
    /// reading needs no lock.
    pub fn get<R: Record>(&self, text: &str) -> Result<(Id, R)> {
        let id = self.parse(R::KIND, text)?.ok_or_else(|| not_found(R::KIND, text))?;
        Ok((id, read_record(&self.dir(id))?.ok_or_else(|| not_found(R::KIND, text))?))
    }

    /// Up to `limit` records (0 for all) that `wanted` accepts, from the id `token` on, and the next page's token.
    pub fn page<R: Record>(
        &self,
        token: &str,
        limit: i32,
        wanted: impl Fn(Id, &R) -> bool,
    ) -> Result<(Vec<(Id, R)>, String)> {
        let limit = usize::try_from(limit).map_err(|_| Status::invalid_argument("max_entries is negative"))?;
        let start = Id::parse(R::KIND, token);
        if start.is_none() && !token.is_empty() {
            return Err(Status::aborted("starting_token is not one that this plugin gave out"));
        }
        let mut page = Vec::new();
        for id in self.ids(R::KIND)?.into_iter().filter(|id| Some(*id) >= start) {
            let Some(record) = read_record(&self.dir(id))?.filter(|record| wanted(id, record)) else { continue };
            if limit > 0 && page.len() == limit {
                return Ok((page, id.to_string()));
            }
            page.push((id, record));
        }
        Ok((page, String::new()))
    }

    /// The ids that have a folder, in order. Some may have no record.
    pub fn ids(&self, kind: Kind) -> Result<Vec<Id>> {
        let mut ids = Vec::new();
        for entry in fs::read_dir(self.kind_dir(kind)).doing("list the pool")? {
            ids.extend(Id::parse(kind, &entry.doing("list the pool")?.file_name().to_string_lossy()));
        }
        ids.sort();
        Ok(ids)
    }

    pub fn dir(&self, id: Id) -> PathBuf {
        self.kind_dir(id.kind).join(id.to_string())
    }

    fn kind_dir(&self, kind: Kind) -> PathBuf {
        self.root.join(format!("{kind}s"))
    }

    fn node_file(&self, node: &str) -> PathBuf {
        self.root.join(format!("nodes/{:016x}", id::hash(node)))
    }
}

impl Backing {
    /// The folder or image within the folder of a volume or snapshot.
    pub fn data_in(self, dir: &Path) -> PathBuf {
        dir.join(if self == Backing::Folder { "data" } else { "disk.img" })
    }
}

impl Held {
    pub fn read<R: Record>(&self) -> Result<Option<R>> {
        read_record(&self.dir)
    }

    /// Changes the record, and marks the volume as used. No volume reaches a task without a change to its record.
    pub fn write(&self, record: &impl Record) -> Result<()> {
        loop {
            let marked = File::create(self.dir.join(USED)).doing(format_args!("mark {} as used", self.id));
            match marked.and_then(|_| self.replace_record(record)) {
                Err(status) if status.code() == Code::ResourceExhausted && self.spend_spare().unwrap_or(false) => {}
                outcome => return outcome,
            }
        }
    }

    /// Gives up part of the spare space, as a task's writes may take it first. Returns false if none is left.
    fn spend_spare(&self) -> io::Result<bool> {
        let spare = File::options().write(true).open(root_of(&self.dir).join(SPARE))?;
        let length = spare.metadata()?.len();
        spare.set_len(length.saturating_sub(SPARE_STEP))?;
        // A journalling file system frees the blocks only once it has committed.
        spare.sync_all().map(|()| length > 0)
    }

    fn replace_record(&self, record: &impl Record) -> Result<()> {
        let draft = self.dir.join("record.new");
        write_synced(&draft, record)
            .and_then(|()| fs::rename(&draft, self.dir.join(RECORD)))
            .and_then(|()| sync(&self.dir))
            .doing(format_args!("write the record of {}", self.id))
    }

    /// Has `fill` put durable data in an empty folder, then writes the record. Call it only when there is no record.
    pub fn create<R: Record>(&self, fill: impl FnOnce() -> Result<R>) -> Result<R> {
        self.clear()?;
        make_dir(&self.dir).doing(format_args!("create {}", self.dir.display()))?;
        let record = fill().inspect_err(|_| {
            // Gives the space back at once; if this fails too, the repeated call reports it.
            let _ = self.clear();
        })?;
        self.replace_record(&record)?;
        self.dir.parent().map_or(Ok(()), sync).doing("sync the pool")?;
        Ok(record)
    }

    pub fn delete(&self) -> Result<()> {
        let action = format_args!("delete {}", self.id);
        check_header(root_of(&self.dir))?;
        for file in [USED, RECORD] {
            if if_present(fs::remove_file(self.dir.join(file))).doing(action)?.is_some() {
                sync(&self.dir).doing(action)?;
            }
        }
        self.clear()
    }

    fn clear(&self) -> Result<()> {
        remove_tree(&self.dir).doing(format_args!("remove {}", self.dir.display()))
    }
}

fn not_found(kind: Kind, text: &str) -> Status {
    Status::not_found(format!("the pool has no {kind} {text:?}"))
}

fn presence_key(node: &str, boot: &str) -> String {
    format!("node {node} {boot}")
}

/// Other users may pass through the folder but not list it. A task that runs as another user must pass through to
/// follow the link to its volume.
pub fn make_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o711).create(path)
}

/// If several instances start together, the first to hard-link its draft wins.
fn create_header(path: &Path, header: &Header, node: &str) -> io::Result<()> {
    let draft = path.with_extension(format!("{:016x}-{}", id::hash(node), std::process::id()));
    write_synced(&draft, header)?;
    let linked = fs::hard_link(&draft, path);
    fs::remove_file(&draft)?;
    match linked {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

fn read_record<R: Record>(dir: &Path) -> Result<Option<R>> {
    let path = dir.join(RECORD);
    let action = format_args!("read {}", path.display());
    if let Some(bytes) = if_present(fs::read(&path)).doing(action)? {
        return serde_json::from_slice(&bytes).doing(action).map(Some);
    }
    check_header(root_of(dir))?;
    if dir.join(USED).try_exists().doing(action)? {
        return Err(Status::internal(format!(
            "{} is missing, and its volume has been used; put the file back, or move the data that you need out of \
             that folder and delete the folder",
            path.display()
        )));
    }
    Ok(None)
}

fn root_of(dir: &Path) -> &Path {
    dir.ancestors().nth(2).unwrap_or(dir)
}

/// Checks for the pool's header. If the pool's file system were unmounted, every volume would seem
/// to have been deleted.
fn check_header(root: &Path) -> Result<()> {
    let header = root.join(HEADER);
    match fs::metadata(&header) {
        Ok(_) => Ok(()),
        Err(error) => Err(Status::internal(format!("cannot read {}: {error}; is the pool mounted?", header.display()))),
    }
}

fn write_synced(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(&serde_json::to_vec_pretty(value)?)?;
    file.sync_all()
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
