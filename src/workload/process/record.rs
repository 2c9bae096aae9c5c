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
use super::pids::{self, Identity, Process, unless_gone};
use crate::workload::folder::{Stored, TaskFolder};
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
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut_short: bool,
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
    /// The open file still refers to this run's record after the next run has replaced the path.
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
    pub fn read(folder: &TaskFolder) -> Result<Stored<Self>> {
        let path = folder.process_record();
        let mut text = Vec::new();
        let opened = OpenOptions::new().read(true).append(true).open(&path);
        let file = match opened.and_then(|mut file| file.read_to_end(&mut text).map(|_| file)) {
            Ok(file) => file,
            Err(error) => return Stored::from_failure(&path, error),
        };
        let first = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let header = Stored::parse(&path, first)?;
        Ok(header.map(|header| Self { header, started: None, ended: None, file, path, text }))
    }

    pub fn load(folder: &TaskFolder) -> Result<Option<Self>> {
        Self::read(folder)?.unless_damaged()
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
            // The scan is made twice, since it can miss a process that forks and exits meanwhile.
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
            // A failure is harmless. The entry only saves the next inspection a scan, and keeps the end time fixed.
            let _ = Entry::Ended(unseen).append_to(&self.file);
            unseen
        });
        let Ended { code, signal, out_of_memory, cut_short, at_micros } = ended;
        let finished = Timestamp::from_microsecond(at_micros).unwrap_or_default();
        Ok(Remains::Nothing(Exit { code, signal, out_of_memory, cut_short, started: self.since(), finished }))
    }

    pub fn main(&mut self) -> io::Result<Option<Process>> {
        self.catch_up()?;
        let main = match self.started {
            Some(started) => Some(started.main),
            // The line that names the main process has been lost, or is about to be written.
            None if self.open(self.header.supervisor)?.is_some() => pids::oldest_child(self.header.supervisor)?,
            None => None,
        };
        main.map_or(Ok(None), |main| self.open(main))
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
        let confined = cgroups.members()?;
        pids::try_family(|process| {
            let Identity { pid, ticks } = process;
            if ticks < supervisor.ticks {
                return Ok(false);
            }
            let is_known = process == *supervisor || self.started.is_some_and(|started| started.main == process);
            if is_known || confined.contains(&pid) {
                return Ok(true);
            }
            for fd in [1, 2] {
                if pipe.is_some() && unless_gone(fs::read_link(format!("/proc/{pid}/fd/{fd}")))? == pipe {
                    return Ok(true);
                }
            }
            let environment = unless_gone(fs::read(format!("/proc/{pid}/environ")))?.unwrap_or_default();
            Ok(environment.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_record_of_format_1_still_says_how_its_run_ended() {
        let dir = tempfile::tempdir().unwrap();
        let folder = TaskFolder(dir.path().into());
        fs::write(folder.process_record(), include_bytes!("format-1.record")).unwrap();

        let mut record = Record::load(&folder).unwrap().unwrap();
        let State::Exited(exit) = record.state().unwrap() else { panic!("the run is over") };
        assert_eq!(exit.code, Some(0));
        assert!(exit.started < exit.finished);
        assert!(record.started.is_some());
        assert_eq!(record.header.run, 1);
        assert_eq!(record.header.stop_signal, libc::SIGINT);
        assert!(record.header.marker.ends_with(&format!(".p.{}", exit.started.as_microsecond())));
    }
}
