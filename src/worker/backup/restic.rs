//! Runs restic, keeps its secrets out of the log, and reads from its complaints what has gone wrong.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::label::Listed;
use crate::api::{Reason, RepositoryAccess, Span};
use crate::link::PASS_VARIABLE;
use crate::redact::Redactor;
use crate::worker::failure::{Doing, Failure, Result};

const PROGRAM: &str = "restic";
/// restic tries for a quarter of an hour. Where it cannot open the repository or finds it full, this many are enough.
const MOST_RETRIES: usize = 4;
const COMPLAINTS_KEPT: usize = 12;
const COMPLAINTS_LOGGED: usize = 200;
/// The variables of a Secret that say where something is, and whose values would garble a message if they were hidden.
const NOT_SECRET: [&str; 4] = ["AWS_DEFAULT_REGION", "AWS_REGION", "RESTIC_COMPRESSION", "RESTIC_PACK_SIZE"];

/// What a complaint says, the first match counting. The case is lower.
const CAUSES: [(Reason, &[&str]); 5] = [
    (
        Reason::WrongPassword,
        &["wrong password", "empty password", "unable to read password", "resolving password failed"],
    ),
    (
        Reason::NoSpace,
        &["no space left", "quota", "insufficient storage", "storagefull", "minimum free drive", "no free volumes"],
    ),
    (Reason::RepositoryLocked, &["already locked"]),
    (
        Reason::RepositoryUnreachable,
        &[
            "<config/",
            "unable to open config",
            "unable to open repo",
            "create repository at",
            "connection refused",
            "no such host",
            "i/o timeout",
            "network is unreachable",
            "access denied",
        ],
    ),
    (
        Reason::BackupDamaged,
        &[
            "ciphertext verification failed",
            "invalid data returned",
            "not found in repository",
            "not found in index",
            "no matching id",
            "failed to find snapshot",
            "unexpected content",
            "wrong data returned",
            "hash does not match",
            "is too short",
            "load(<data/",
        ],
    ),
];

pub struct Restic<'a> {
    pub repository: &'a RepositoryAccess,
    redactor: Redactor,
    cache: PathBuf,
}

/// How one run has ended.
pub struct Ended<T> {
    pub code: Option<i32>,
    pub output: io::Result<T>,
    /// The last lines of its standard error.
    pub complaints: VecDeque<String>,
    /// Some file that exists could not be read.
    pub has_unread_file: bool,
}

impl<'a> Restic<'a> {
    pub fn new(repository: &'a RepositoryAccess) -> Result<Self> {
        let mut redactor = Redactor::default();
        for name in repository.secrets.iter().filter(|name| !NOT_SECRET.contains(&name.as_str())) {
            redactor.add(&std::env::var(name).unwrap_or_default());
        }
        let cache = std::env::current_dir().doing("find the working folder")?.join(".restic-cache");
        Ok(Self { repository, redactor, cache })
    }

    /// The location and the credentials are in the environment, where other users cannot read them.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(words).stdin(Stdio::null()).env_remove(PASS_VARIABLE).env_remove("RESTIC_REPOSITORY_FILE");
        command.env("RESTIC_REPOSITORY", &self.repository.url).env("RESTIC_CACHE_DIR", &self.cache);
        command
    }

    /// Runs it, and copies what it prints to the log.
    pub fn run(&self, words: &[&str]) -> Result<()> {
        self.start(&mut self.command(words), None, |output| self.log(output))?.success()
    }

    pub fn log(&self, output: impl Read) -> io::Result<()> {
        BufReader::new(output)
            .split(b'\n')
            .try_for_each(|line| line.map(|line| self.say(&String::from_utf8_lossy(&line))))
    }

    pub fn say(&self, line: &str) {
        println!("{}", self.redactor.redact(line));
    }

    pub fn text(&self, words: &[&str], within: Option<Duration>) -> Result<String> {
        self.start(&mut self.command(words), within, io::read_to_string)?.success()
    }

    /// The snapshots that `words` select. Each is passed to `each` as it is read, since there may be very many.
    pub fn snapshots(&self, words: &[&str], each: impl FnMut(Listed)) -> Result<()> {
        let mut command = self.command(&["snapshots", "--json", "--no-lock"]);
        let read = |output| {
            let mut list = serde_json::Deserializer::from_reader(BufReader::new(output));
            Ok(serde::Deserializer::deserialize_any(&mut list, Each(each))?)
        };
        self.start(command.args(words), None, read)?.success()
    }

    /// Whether this restic is at least version 0.`minor`.
    pub fn is_at_least(&self, minor: u32) -> Result<bool> {
        let version = self.text(&["version"], None)?;
        let mut numbers = version.split([' ', '.']).skip(1).map(|number| number.parse::<u32>().unwrap_or(0));
        Ok((numbers.next(), numbers.next()) >= (Some(0), Some(minor)))
    }

    pub fn start<T>(
        &self,
        command: &mut Command,
        within: Option<Duration>,
        read: impl FnOnce(ChildStdout) -> io::Result<T>,
    ) -> Result<Ended<T>> {
        let spawned = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| Failure::to_start(PROGRAM, error))?;
        let (output, errors) =
            child.stdout.take().zip(child.stderr.take()).ok_or_else(|| Failure::new("restic has no output"))?;
        // The child is not waited for until these threads have ended, so its id is not reused under them.
        let id = Pid::from_child(&child);
        let kill = move || _ = rustix::process::kill_process(id, Signal::KILL);
        let (output, (mut complaints, has_unread_file), is_late) = std::thread::scope(|threads| {
            let (running, ended) = mpsc::channel::<()>();
            let timer = threads.spawn(move || {
                within
                    .is_some_and(|limit| ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout))
                    .then(kill)
                    .is_some()
            });
            let complaints = threads.spawn(move || self.follow_complaints(errors, kill));
            let output = read(output);
            let complaints = complaints.join().unwrap_or_default();
            drop(running);
            (output, complaints, timer.join().unwrap_or_default())
        });
        if let Some(limit) = within.filter(|_| is_late) {
            complaints.push_back(format!("unable to open repository: no answer within {}", Span(limit)));
        }
        Ok(Ended { code: child.wait().doing("wait for restic")?.code(), output, complaints, has_unread_file })
    }

    fn follow_complaints(&self, errors: impl Read, kill: impl Fn()) -> (VecDeque<String>, bool) {
        let mut kept = VecDeque::new();
        let (mut retries, mut has_unread_file) = (0, false);
        for (count, line) in BufReader::new(errors).split(b'\n').map_while(io::Result::ok).enumerate() {
            let line = self.redactor.redact(&in_words(&String::from_utf8_lossy(&line)));
            if count < COMPLAINTS_LOGGED {
                eprintln!("{line}");
            }
            has_unread_file |= line.starts_with(UNREAD) && !line.contains("no such file") && !line.contains("Err\":2}");
            let is_hopeless = line.contains("<config/") || cause_of(&line) == Some(Reason::NoSpace);
            retries += usize::from(is_hopeless && line.contains("retrying"));
            if retries == MOST_RETRIES {
                kill();
            }
            if kept.len() == COMPLAINTS_KEPT {
                // The first lines often name the cause, and the last only the count.
                kept.remove(COMPLAINTS_KEPT / 2);
            }
            kept.extend(Some(line).filter(|line| !line.trim().is_empty()));
        }
        (kept, has_unread_file)
    }
}

impl Drop for Restic<'_> {
    fn drop(&mut self) {
        // The task's folder is kept for its log, and the cache may be large.
        let _ = crate::file_tree::remove_tree(&self.cache);
    }
}

const UNREAD: &str = "error with ";

/// With `--json`, some complaints are JSON.
fn in_words(line: &str) -> String {
    let Ok(json @ serde_json::Value::Object(_)) = serde_json::from_str(line) else {
        return line.replace("\x1b[2K", "");
    };
    let said = json["message"]
        .as_str()
        .or(json["error"]["message"].as_str())
        .map_or_else(|| json["error"].to_string(), String::from);
    match json["item"].as_str() {
        Some(item) => format!("{UNREAD}{item}: {said}"),
        None => said.replace('\n', " "),
    }
}

fn cause_of(line: &str) -> Option<Reason> {
    let line = line.to_lowercase();
    CAUSES.iter().find(|(_, signs)| signs.iter().any(|sign| line.contains(sign))).map(|(reason, _)| *reason)
}

impl<T> Ended<T> {
    pub fn success(self) -> Result<T> {
        match self.code {
            Some(0) => self.output.doing("read what restic has printed"),
            _ => Err(self.failure()),
        }
    }

    pub fn failure(&self) -> Failure {
        let telling = CAUSES.iter().find_map(|(reason, _)| {
            Some((*reason, self.complaints.iter().rfind(|line| cause_of(line) == Some(*reason))?))
        });
        let last = || self.complaints.iter().rfind(|line| line.contains("Fatal")).or(self.complaints.back());
        match (telling.or_else(|| Some((Reason::WorkFailed, last()?))), self.code) {
            (Some((reason, line)), _) => {
                Failure::because(reason, format!("restic says: {}", line.trim_start_matches("Fatal: ")))
            }
            (None, Some(code)) => Failure::new(format!("restic has exited with code {code}")),
            (None, None) => Failure::new("restic was killed, perhaps for lack of memory"),
        }
    }
}

/// Reads a JSON list, or `null`, one item at a time.
struct Each<F>(F);

impl<'de, F: FnMut(Listed)> serde::de::Visitor<'de> for Each<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a list of snapshots")
    }

    fn visit_unit<E>(self) -> std::result::Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(mut self, mut items: A) -> std::result::Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            self.0(item);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason(said: &str) -> Reason {
        Ended {
            code: Some(1),
            output: Ok(()),
            complaints: said.lines().map(in_words).collect(),
            has_unread_file: false,
        }
        .failure()
        .reason
    }

    #[test]
    fn the_complaints_of_restic_14_and_18_give_their_causes() {
        assert_eq!(reason("Fatal: wrong password or no key found"), Reason::WrongPassword);
        assert_eq!(
            reason(r#"{"message_type":"exit_error","code":12,"message":"Fatal: wrong password or no key found"}"#),
            Reason::WrongPassword
        );
        assert_eq!(
            reason("Stat(<config/>) returned error, retrying after 2.3s: connection refused"),
            Reason::RepositoryUnreachable
        );
        assert_eq!(
            reason("Load(<data/4f2a>, 0, 0) failed: dial tcp: connection refused"),
            Reason::RepositoryUnreachable
        );
        assert_eq!(
            reason("Load(<data/4f2a>, 0, 0) failed: no such file or directory\nFatal: There were 1 errors"),
            Reason::BackupDamaged
        );
        assert_eq!(reason("Fatal: something else"), Reason::WorkFailed);
    }
}
