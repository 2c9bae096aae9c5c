//! Runs rsync at both ends of a line.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use super::{Round, Setback};
use crate::api::{Reason, Size};
use crate::worker::failure::{Doing, Failure, Result};
use crate::worker::office::Office;

const PROGRAM: &str = "rsync";
/// Owners, modes, times, links, extended attributes and ACLs. A security label belongs to its mount, and the kernel keeps
/// ACLs as attributes under `system`.
const KEEP: [&str; 9] = [
    "--archive",
    "--hard-links",
    "--acls",
    "--xattrs",
    "--numeric-ids",
    "--inplace",
    "--force",
    "--filter=-x security.selinux",
    "--filter=-x system.*",
];
/// The long options that a receiver's rsync passes on.
const SERVED_OPTIONS: [&str; 16] = [
    "--server",
    "--sender",
    "--numeric-ids",
    "--inplace",
    "--force",
    "--delete",
    "--delete-during",
    "--delete-before",
    "--from0",
    "--files-from=-",
    "--ignore-missing-args",
    "--log-format=%i",
    "--log-format=X",
    "--no-r",
    "--info=PROGRESS2",
    "--info=progress2",
];
const VANISHED: i32 = 24;
/// The exit codes with which rsync says that its line has failed.
const OF_THE_LINE: [i32; 6] = [5, 10, 12, 20, 30, 255];
const COMPLAINTS_LOGGED: usize = 50;

pub enum Pass<'a> {
    BySizeAndTime,
    ByContent,
    /// The files in this list, by content.
    Listed(&'a Path),
    /// Changes nothing, and fails if there is anything to change.
    Verify,
}

pub struct Rsync<'a> {
    pub office: &'a Office,
    pub to: &'a Path,
    pub is_live: bool,
    /// Looking for holes slows rsync down, so it is done only where there are any.
    pub keeps_holes: bool,
}

pub fn check_installed() -> Result<()> {
    Command::new(PROGRAM).arg("--version").output().map(drop).map_err(|error| Failure::to_start(PROGRAM, error))
}

impl Rsync<'_> {
    pub fn run(&self, pass: Pass) -> Round<()> {
        let mut command = Command::new(PROGRAM);
        command.args(KEEP).args(self.keeps_holes.then_some("--sparse"));
        if matches!(pass, Pass::ByContent | Pass::Listed(_)) {
            // Otherwise a folder or link whose time is right to the second keeps its wrong fraction. The passes that
            // judge by time go without this, since a disk with coarser times would never match.
            command.arg("--modify-window=-1");
        }
        match pass {
            Pass::BySizeAndTime => command.args(["--delete", "--info=progress2"]),
            Pass::ByContent => command.args(["--delete", "--checksum"]),
            Pass::Listed(list) => {
                command.args(["--ignore-times", "--ignore-missing-args", "--from0", "--files-from"]).arg(list)
            }
            Pass::Verify => command.args(["--delete", "--dry-run", "--itemize-changes"]),
        };
        command.arg(format!("--rsh=berth worker {}", self.is_live)).arg("sender:./").arg(self.to.join(""));
        command.env("LC_ALL", "C").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| Failure::to_start(PROGRAM, error))?;
        let (Some(output), Some(errors)) = (child.stdout.take(), child.stderr.take()) else { return Ok(()) };

        let mut first_difference = None;
        let complaint = std::thread::scope(|threads| {
            let complaint = threads.spawn(|| weightiest(BufReader::new(errors)));
            let separator = if matches!(pass, Pass::Verify) { b'\n' } else { b'\r' };
            for line in BufReader::new(output).split(separator).map_while(std::result::Result::ok) {
                let line = String::from_utf8_lossy(&line);
                match pass {
                    Pass::Verify => drop(first_difference.get_or_insert(line.into_owned())),
                    _ => self.show_progress(&line),
                }
            }
            complaint.join().unwrap_or_default()
        });
        match (child.wait().doing("wait for rsync")?.code(), first_difference) {
            (Some(0), Some(difference)) => Err(Failure::new(format!(
                "the new disk does not keep the files as they are; rsync finds {difference:?}"
            ))
            .into()),
            (Some(0), None) => Ok(()),
            (Some(VANISHED), _) if self.is_live => Ok(()),
            _ if is_about_space(&complaint) => {
                Err(Failure::because(Reason::NoSpace, format!("the new disk is full: {complaint}")).into())
            }
            (Some(code), _) if !OF_THE_LINE.contains(&code) && !complaint.contains("cannot reach the sender") => {
                Err(Failure::new(format!("rsync has exited with code {code}: {complaint}")).into())
            }
            _ => Err(Setback::Broken(complaint)),
        }
    }

    fn show_progress(&self, line: &str) {
        if let Some(Ok(bytes)) = line.split_whitespace().next().map(|bytes| bytes.replace(',', "").parse::<u64>())
            && bytes >= 1 << 20
        {
            self.office.progress(format!("copying, {} so far", Size::from_bytes(bytes).rounded()));
        }
    }
}

fn is_about_space(complaint: &str) -> bool {
    complaint.contains("No space left") || complaint.contains("uota exceeded")
}

/// Logs rsync's complaints, and returns the one that says most. The first names a cause, and the last only a code.
fn weightiest(errors: impl BufRead) -> String {
    let mut chosen = String::new();
    for (count, line) in errors.split(b'\n').map_while(std::result::Result::ok).enumerate() {
        let line = String::from_utf8_lossy(&line);
        if count < COMPLAINTS_LOGGED {
            eprintln!("{line}");
        }
        if !line.starts_with("file has vanished")
            && (chosen.is_empty() || is_about_space(&line) && !is_about_space(&chosen))
        {
            chosen = line.into_owned();
        }
    }
    chosen
}

/// The options of a sending rsync that follows no links, or the first word that does not belong to one.
fn options_to_serve(arguments: &[String]) -> std::result::Result<&[String], &str> {
    let [options @ .., _, _] = arguments else { return Err("") };
    let is_served = |option: &&String| match option.strip_prefix('-').filter(|letters| !letters.starts_with('-')) {
        // What follows `e` only says what the other end can do.
        Some(letters) => {
            letters.split('e').next().unwrap_or_default().chars().all(|it| "lHogDtpAXrcInSRdv".contains(it))
        }
        None => SERVED_OPTIONS.contains(&option.as_str()),
    };
    match options.iter().find(|option| !is_served(option)) {
        Some(other) => Err(other),
        None if options.starts_with(&["--server".into(), "--sender".into()]) => Ok(options),
        None => Err("--server"),
    }
}

/// Runs the sending rsync. The receiver's node chooses neither its paths nor whether it writes.
pub fn serve(from: &Path, arguments: &[String], line: UnixStream) -> Round<()> {
    let options = options_to_serve(arguments)
        .map_err(|word| Failure::new(format!("the receiver's rsync asks for {word:?}, which is not served")))?;
    let mut command = Command::new(PROGRAM);
    command.args(options).args([".", "./"]).current_dir(from).env("LC_ALL", "C");
    command.stdin(OwnedFd::from(line.try_clone()?)).stdout(OwnedFd::from(line));
    // Its errors reach the receiver's rsync, which judges them.
    Ok(command.status().map(drop).map_err(|error| Failure::to_start(PROGRAM, error))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_neither_writes_nor_follows_links_for_its_receiver() {
        let refusal = |words: &str| {
            options_to_serve(&words.split(' ').map(String::from).collect::<Vec<_>>()).err().map(String::from)
        };
        assert_eq!(refusal("--server --sender -lHogDtpAXre.iLsfxCIvu --numeric-ids . /etc"), None);
        assert_eq!(refusal("--server -lre.iLs . ./").unwrap(), "--server");
        assert_eq!(refusal("--server --sender -Lre.iLs . ./").unwrap(), "-Lre.iLs");
        assert_eq!(refusal("--server --sender --remove-source-files . ./").unwrap(), "--remove-source-files");
        assert_eq!(refusal("--server --sender . /etc . ./").unwrap(), ".");
    }
}
