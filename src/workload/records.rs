//! Makes sure that a task's record can be believed before a driver acts on it.
//!
//! A record that is damaged, or missing though the task may have started, is never taken to mean that nothing runs.
//! It is rebuilt from the machine's processes or the engine's containers. Where that cannot be done, the task's state
//! is [`Error::Unreadable`].

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::container::{self, ContainerDriver};
use super::folder::{Stored, TaskFolder, set_aside};
use super::{Error, Expected, Result, TaskId, TaskKind, blocking, process};

#[derive(Default)]
pub struct Records {
    expected: Mutex<BTreeMap<TaskId, Expected>>,
    locks: Mutex<BTreeMap<TaskId, Weak<tokio::sync::Mutex<()>>>>,
}

/// The sole right to write one task's record. A rebuild must not overlap a start or a removal.
pub struct RecordLock {
    _guard: OwnedMutexGuard<()>,
}

/// What a task's folder holds.
enum Contents {
    NoFolder,
    NoRecord,
    Damaged(TaskKind, String),
    Intact(TaskKind),
}

impl Records {
    pub fn expect(&self, id: &TaskId, expected: Expected) {
        let mut all = self.expected.lock();
        let has_started = expected.has_started || all.get(id).is_some_and(|earlier| earlier.has_started);
        all.insert(id.clone(), Expected { has_started, ..expected });
    }

    pub fn forget(&self, id: &TaskId) {
        self.expected.lock().remove(id);
    }

    pub async fn lock(&self, id: &TaskId) -> RecordLock {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.clone(), Arc::downgrade(&lock));
            lock
        };
        RecordLock { _guard: lock.lock_owned().await }
    }

    /// Returns whether the task is a process or a container. A task that has never started counts as a process, and the
    /// process driver finds it absent.
    pub async fn kind(&self, id: &TaskId, folder: &TaskFolder, containers: &ContainerDriver) -> Result<TaskKind> {
        match contents(folder).await? {
            Contents::Intact(kind) => Ok(kind),
            _ => self.mend(id, folder, containers, &self.lock(id).await).await,
        }
    }

    /// As [`Records::kind`], for a caller that already holds the lock.
    pub async fn mend(
        &self,
        id: &TaskId,
        folder: &TaskFolder,
        containers: &ContainerDriver,
        _lock: &RecordLock,
    ) -> Result<TaskKind> {
        let expected = self.expected.lock().get(id).cloned();
        let has_started = expected.as_ref().is_some_and(|expected| expected.has_started);
        let (kind, fault) = match contents(folder).await? {
            Contents::Intact(kind) => return Ok(kind),
            Contents::NoFolder if !has_started => return Ok(TaskKind::Process),
            Contents::Damaged(kind, fault) => (Some(kind), fault),
            Contents::NoFolder | Contents::NoRecord => {
                (expected.as_ref().map(|expected| expected.kind), format!("the record in {:?} is missing", folder.0))
            }
        };
        let rebuilt = match kind {
            Some(TaskKind::Process) => rebuild_process(id, folder, expected).await,
            Some(TaskKind::Container) => rebuild_container(id, folder, expected, containers).await,
            // No allocation names the task, so it may be of either kind.
            None => match containers.rebuild(id, folder, None).await {
                Ok(true) => Ok(TaskKind::Container),
                Ok(false) | Err(Error::Engine(_)) => rebuild_process(id, folder, None).await,
                Err(error) => Err(error),
            },
        };
        rebuilt.map_err(|error| Error::Unreadable(format!("{fault}, and {error}")))
    }
}

async fn rebuild_process(id: &TaskId, folder: &TaskFolder, expected: Option<Expected>) -> Result<TaskKind> {
    let id = id.clone();
    let folder = folder.clone();
    blocking(move || process::rebuild(&id, &folder, expected.as_ref())).await?;
    Ok(TaskKind::Process)
}

async fn rebuild_container(
    id: &TaskId,
    folder: &TaskFolder,
    expected: Option<Expected>,
    containers: &ContainerDriver,
) -> Result<TaskKind> {
    if !containers.rebuild(id, folder, expected.as_ref()).await? {
        let path = folder.container_record();
        blocking(move || set_aside(&path)).await?;
    }
    Ok(TaskKind::Container)
}

async fn contents(folder: &TaskFolder) -> Result<Contents> {
    let folder = folder.clone();
    blocking(move || {
        match container::read_record(&folder)? {
            Stored::Intact(()) => return Ok(Contents::Intact(TaskKind::Container)),
            Stored::Damaged(fault) => return Ok(Contents::Damaged(TaskKind::Container, fault)),
            Stored::Missing => {}
        }
        match process::read_record(&folder)? {
            Stored::Intact(()) => return Ok(Contents::Intact(TaskKind::Process)),
            Stored::Damaged(fault) => return Ok(Contents::Damaged(TaskKind::Process, fault)),
            Stored::Missing => {}
        }
        match folder.0.try_exists() {
            Ok(true) => Ok(Contents::NoRecord),
            Ok(false) => Ok(Contents::NoFolder),
            Err(error) => Err(Error::Unreadable(format!("cannot open {:?}: {error}", folder.0))),
        }
    })
    .await
}
