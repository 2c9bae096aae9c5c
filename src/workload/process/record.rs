//! The record of a task's latest run, and what it means given the processes that are alive.
//!
//! It is a file of JSON lines. The agent writes the first before the supervisor may do anything, so no run goes
//! unrecorded; the supervisor appends the rest. Nothing is synced, as no process outlives a loss of power.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroups;
use super::pids::{self, Identity, Process};
use crate::workload::folder::{TaskFolder, check_format};
use crate::workload::{Context, Exit, Result, State};

/// Holds [`Header::marker`] in the environment of every process of a run.
pub const MARKER_VARIABLE: &str = "BERTH_RUN";

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    /// Counts the task's runs.
    pub run: u64,
    pub boot: String,
    pub marker: String,
    pub supervisor: Identity,
    pub started_micros: i64,
    pub stop_signal: i32,
    pub address: std::net::IpAddr,
    pub cgroups: Cgroups,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Started {
    pub main: Identity,
    /// The inode of the pipe that carries its output.
    pub pipe: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ended {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub out_of_memory: bool,
    pub at_micros: i64,
}

#[derive(Serialize, Deserialize)]
pub enum Entry {
    Started(Started),
    Ended(Ended),
}

impl Entry {
    pub fn append_to(&self, mut file: &File) -> io::Result<()> {
        // The leading newline closes any line that a full disk cut short.
        file.write_all(format!("\n{}", serde_json::to_string(self)?).as_bytes())
    }
}

pub struct Record {
    pub header: Header,
    started: Option<Started>,
    ended: Option<Ended>,
    /// Stays on this run's record even if the next run has replaced it.
    file: File,
    path: PathBuf,
    pub text: Vec<u8>,
}

/// What is left of a run.
pub enum Remains {
    /// The supervisor, which outlives every other process; or the main process, if the supervisor was killed.
    Leader(Process),
    /// One of the processes that outlived both.
    Stray(Process),
    Nothing(Exit),
}

impl Record {
    /// A record with no readable first line was cut short by a loss of power, and counts as none.
    pub fn load(folder: &TaskFolder) -> Result<Option<Self>> {
        let path = folder.process_record();
        let mut file = match OpenOptions::new().read(true).append(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.context(|| format!("cannot open {path:?}"))?,
        };
        let mut text = Vec::new();
        file.read_to_end(&mut text).context(|| format!("cannot read {path:?}"))?;
        let first = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
        check_format(&path, first)?;
        let Ok(header) = serde_json::from_slice(first) else { return Ok(None) };
        Ok(Some(Self { header, started: None, ended: None, file, path, text }))
    }

    fn catch_up(&mut self) -> io::Result<()> {
        self.file.read_to_end(&mut self.text)?;
        for line in self.text.split(|byte| *byte == b'\n').skip(1) {
            match serde_json::from_slice(line) {
                Ok(Entry::Started(started)) => self.started = Some(started),
                Ok(Entry::Ended(ended)) => self.ended = self.ended.or(Some(ended)),
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub fn since(&self) -> Timestamp {
        Timestamp::from_microsecond(self.header.started_micros).unwrap_or_default()
    }

    pub fn state(&mut self) -> Result<State> {
        Ok(match self.remains()? {
            Remains::Nothing(exit) => State::Exited(exit),
            _ => State::Running { since: self.since() },
        })
    }

    pub fn remains(&mut self) -> Result<Remains> {
        self.find_remains().context(|| format!("cannot tell whether the task of {:?} is alive", self.path))
    }

    fn find_remains(&mut self) -> io::Result<Remains> {
        if let Some(supervisor) = self.open(self.header.supervisor)? {
            return Ok(Remains::Leader(supervisor));
        }
        self.catch_up()?;
        if self.ended.is_none() {
            if let Some(main) = self.main()? {
                return Ok(Remains::Leader(main));
            }
            // Twice, since a process that forks and exits during a scan can slip through it.
            for _ in 0..2 {
                for member in self.members()? {
                    if let Some(stray) = member.open()? {
                        return Ok(Remains::Stray(stray));
                    }
                }
            }
        }
        let ended = *self.ended.get_or_insert_with(|| {
            let unseen = Ended { at_micros: Timestamp::now().as_microsecond(), ..Ended::default() };
            // Only spares the next look a scan, and keeps the time steady.
            let _ = Entry::Ended(unseen).append_to(&self.file);
            unseen
        });
        let Ended { code, signal, out_of_memory, at_micros } = ended;
        let finished = Timestamp::from_microsecond(at_micros).unwrap_or_default();
        Ok(Remains::Nothing(Exit { code, signal, out_of_memory, started: self.since(), finished }))
    }

    pub fn main(&mut self) -> io::Result<Option<Process>> {
        self.catch_up()?;
        self.started.map_or(Ok(None), |started| self.open(started.main))
    }

    fn open(&self, process: Identity) -> io::Result<Option<Process>> {
        if self.is_of_this_boot()? { process.open() } else { Ok(None) }
    }

    fn is_of_this_boot(&self) -> io::Result<bool> {
        Ok(self.header.boot == pids::boot_id()?)
    }

    /// Every process of the run, found without the supervisor's help by what it inherited or who its parent is.
    pub fn members(&self) -> io::Result<Vec<Identity>> {
        if !self.is_of_this_boot()? {
            return Ok(Vec::new());
        }
        let Header { marker, supervisor, cgroups, .. } = &self.header;
        let variable = format!("{MARKER_VARIABLE}={marker}");
        let pipe = self.started.map(|started| PathBuf::from(format!("pipe:[{}]", started.pipe)));
        let confined = cgroups.members();
        pids::family(|process| {
            let Identity { pid, ticks } = process;
            let writes_log = |fd| pipe.is_some() && fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok() == pipe;
            let is_marked = || {
                let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
                environment.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes())
            };
            let is_known = process == *supervisor || self.started.is_some_and(|started| started.main == process);
            ticks >= supervisor.ticks
                && (is_known || confined.contains(&pid) || writes_log(1) || writes_log(2) || is_marked())
        })
    }
}
