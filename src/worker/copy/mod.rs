//! The two ends of a Transfer. The receiver asks, and the sender answers one question on each line.
//!
//! The receiver works in rounds, each of which leaves its volume as the sender's was when the round began. A round with
//! a sender that is not live is the last, and ends with a comparison.

mod blocks;
mod changes;
mod files;
mod rsync;

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Volume;
use super::failure::{Doing, Failure, Result};
use super::office::Office;
use crate::api::{Reason, VolumeMode, backoff};

/// The job may be stopped once a round has been this short, or after this many rounds however long they are.
const SHORT_ROUND: Duration = Duration::from_secs(1);
const MOST_EARLY_ROUNDS: u32 = 4;
/// The least pause between rounds, once the copy has caught up.
const REST: Duration = Duration::from_secs(5);
/// A round can fail because the job has changed a file under it, so only this many failures in a row count.
const MOST_FAILURES: u32 = 4;
/// Lines break whenever a sender or a leader is replaced. This many breaks in a row have another cause.
const MOST_BREAKS: u32 = 50;

#[derive(Serialize, Deserialize)]
enum Ask {
    /// Hold the line open until the receiver closes it. It breaks when the sender is stopped.
    Wait,
    Survey {
        has_earlier: bool,
    },
    Rsync(Vec<String>),
    Digests,
    Chunks,
}

/// Why a round has not reached its end.
enum Setback {
    Broken(String),
    Failed(Failure),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// For errors of the line. Those of a volume go through [`Doing`].
impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

type Round<T> = std::result::Result<T, Setback>;

/// A line to the sender, and whether that sender is live.
fn ask(office: &Office, question: &Ask, only_if_live_is: Option<bool>) -> io::Result<(UnixStream, bool)> {
    let meeting = office.meet(&serde_json::to_vec(question)?, only_if_live_is)?;
    let is_live = meeting.is_live;
    Ok((office.socket_for(meeting)?, is_live))
}

pub fn send(office: &Office, volume: Volume, is_live: bool) -> Result<()> {
    if volume.mode == VolumeMode::Filesystem {
        rsync::check_installed()?;
    }
    office.begin(if is_live { "serving the volume while it may be in use" } else { "serving the volume" });
    loop {
        let meeting = office.meet(&[], None).doing("reach the receiver")?;
        let question =
            serde_json::from_slice(&meeting.ask).doing("understand the receiver; is it of a newer release?")?;
        let mut line = office.socket_for(meeting).doing("open a line")?;
        let answered = match question {
            Ask::Wait => io::copy(&mut line, &mut io::sink()).map(drop).map_err(Setback::from),
            Ask::Survey { has_earlier } => changes::answer(volume, is_live, has_earlier, &line),
            Ask::Rsync(arguments) => rsync::serve(volume.path, &arguments, line),
            Ask::Digests => blocks::send_digests(volume.path, &line),
            Ask::Chunks => blocks::send_chunks(volume.path, &line),
        };
        match answered {
            Ok(()) => {}
            Err(Setback::Broken(why)) => eprintln!("the line to the receiver broke: {why}"),
            Err(Setback::Failed(failure)) => return Err(failure),
        }
    }
}

pub fn receive(office: &Office, volume: Volume) -> Result<()> {
    let mut files = files::Receiver::default();
    if volume.mode == VolumeMode::Filesystem {
        rsync::check_installed()?;
    }
    office.begin("waiting for its sender");
    let (mut rounds, mut failures, mut breaks) = (0, 0, 0);
    let mut has_caught_up = false;
    loop {
        let began = Instant::now();
        let round = match volume.mode {
            VolumeMode::Filesystem => files.round(office, volume),
            VolumeMode::Block => blocks::round(office, volume),
        };
        match round {
            Ok(Sender::Still) => return Ok(()),
            Ok(Sender::Live) => {
                (rounds, failures, breaks) = (rounds + 1, 0, 0);
                // Every round of a device reads all of it, so a second one would not shorten the last.
                has_caught_up |=
                    began.elapsed() < SHORT_ROUND || rounds >= MOST_EARLY_ROUNDS || volume.mode == VolumeMode::Block;
                if has_caught_up {
                    office.amend(|report| report.caught_up = true);
                    office.progress("keeping up with the volume".into());
                    rest(office, REST.max(began.elapsed() * 4));
                }
            }
            Err(Setback::Failed(failure)) if failure.reason != Reason::WorkFailed || failures + 1 == MOST_FAILURES => {
                return Err(failure);
            }
            Err(Setback::Failed(failure)) => {
                failures += 1;
                eprintln!("beginning the round again: {}", failure.message);
            }
            Err(Setback::Broken(why)) if breaks == MOST_BREAKS => {
                return Err(Failure::new(format!("the line to the sender keeps breaking: {why}")));
            }
            Err(Setback::Broken(why)) => {
                breaks += 1;
                eprintln!("the line to the sender broke, so the round begins again: {why}");
                std::thread::sleep(backoff(breaks, Duration::from_millis(10), Duration::from_secs(5)));
            }
        }
    }
}

/// The kind of sender that a whole round was done with.
#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Live,
    Still,
}

/// Ends early when the live sender goes, since the job is down from then on.
fn rest(office: &Office, length: Duration) {
    if let Ok((mut line, true)) = ask(office, &Ask::Wait, None) {
        let _ = line.set_read_timeout(Some(length)).and_then(|()| line.read(&mut [0]));
    }
}

/// What rsync runs in place of ssh. The words are whether the sender must be live, a host's name, and rsync's command.
pub fn act_as_remote_shell(office: &Office, words: &[OsString]) -> Result<()> {
    let words: Vec<_> = words.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let [is_live, _host, _program, arguments @ ..] = words.as_slice() else {
        return Err(Failure::new("only rsync runs this command"));
    };
    let carry = || {
        let question = serde_json::to_vec(&Ask::Rsync(arguments.to_vec()))?;
        office.carry_standard_streams(office.meet(&question, Some(is_live == "true"))?)
    };
    carry().doing("reach the sender")
}
