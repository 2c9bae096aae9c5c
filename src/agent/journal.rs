//! The journal's file: a line that names the format, then one line for each write.
//!
//! A line is a checksum, `S` if the write was synced or `-`, and a JSON list of entries. A crash can damage only the
//! lines after the last sync, and no step that matters after a power cut depends on those. While the machine stays up
//! nothing that was written is lost, so then only the last line can be cut short.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::decide::Entry;
use super::host::Host;

const HEADER: &str = "berth agent journal, format ";
const FORMAT: u32 = 1;
const CHECKSUM_DIGITS: usize = 16;
/// The file is written afresh once it has doubled and grown by this much.
const SLACK_BYTES: usize = 256 << 10;
/// A disk that takes longer than this for one write counts as hung.
pub(super) const WRITE_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("cannot read the agent's journal: {0}")]
    Unreadable(#[from] io::Error),
    #[error("the agent's journal has format {0}, and this version reads only {FORMAT}; run a newer berth")]
    Newer(u32),
    #[error(
        "the agent's journal is damaged at line {0}, so the agent cannot know what is mounted; \
         restart the machine, then move the file `journal` out of the data folder"
    )]
    Damaged(usize),
}

#[derive(Default)]
pub(super) struct Journal {
    /// How many bytes may be appended before the file is rewritten. It is zero at first and after a failure, because
    /// the end of the file cannot be trusted then.
    room: usize,
    /// A write that has passed its deadline. No other begins until it has ended, since it could land on top of that one.
    overdue: Option<BoxFuture<'static, io::Result<()>>>,
}

impl Journal {
    /// Appends the changes, or rewrites the file from `everything`, which must include them.
    pub async fn write(
        &mut self,
        host: &Arc<dyn Host>,
        changes: &[Entry],
        sync: bool,
        everything: impl FnOnce() -> Vec<Entry>,
    ) -> io::Result<()> {
        let hung = || io::Error::other(format!("the disk has not answered for {} s", WRITE_DEADLINE.as_secs()));
        if self.overdue.as_mut().is_some_and(|write| write.now_or_never().is_none()) {
            return Err(hung());
        }
        self.overdue = None;
        let change = line(changes, sync)?;
        let host = host.clone();
        let (room, mut write) = match std::mem::take(&mut self.room).checked_sub(change.len()) {
            Some(room) => (room, async move { host.append_journal(change, sync).await }.boxed()),
            None => {
                let file = [format!("{HEADER}{FORMAT}\n").into_bytes(), line(&everything(), true)?].concat();
                (file.len() + SLACK_BYTES, async move { host.replace_journal(file).await }.boxed())
            }
        };
        let Ok(written) = tokio::time::timeout(WRITE_DEADLINE, &mut write).await else {
            self.overdue = Some(write);
            return Err(hung());
        };
        written?;
        self.room = room;
        Ok(())
    }
}

fn line(entries: &[Entry], sync: bool) -> io::Result<Vec<u8>> {
    let rest = format!(" {} {}", if sync { 'S' } else { '-' }, serde_json::to_string(entries)?);
    Ok(format!("{}{rest}\n", checksum(rest.as_bytes())).into_bytes())
}

fn checksum(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    hex::encode(&hash.as_ref()[..CHECKSUM_DIGITS / 2])
}

/// Whether the line was synced, and its JSON.
fn intact(line: &[u8]) -> Option<(bool, &[u8])> {
    let (sum, rest) = line.split_at_checked(CHECKSUM_DIGITS)?;
    let (mark, json) = rest.split_at_checked(3)?;
    (sum == checksum(rest).as_bytes()).then_some((mark == b" S ", json))
}

/// `boot` is the id of the machine's current boot.
pub(super) fn parse(file: &[u8], boot: &str) -> Result<Vec<Entry>, JournalError> {
    if file.is_empty() {
        return Ok(Vec::new());
    }
    let lines: Vec<_> = file.trim_ascii_end().split(|byte| *byte == b'\n').collect();
    let format = lines.first().and_then(|line| str::from_utf8(line).ok()?.strip_prefix(HEADER)?.parse().ok());
    match format {
        Some(FORMAT) if lines.len() > 1 => {}
        Some(format) if format > FORMAT => return Err(JournalError::Newer(format)),
        _ => return Err(JournalError::Damaged(1)),
    }
    let mut entries = Vec::new();
    for (index, line) in lines.iter().enumerate().skip(1) {
        let damaged = JournalError::Damaged(index + 1);
        let Some((_, json)) = intact(line) else {
            // A line was safely on disk if it is the first, which is written atomically, or if a later sync had
            // returned. A sync is known to have returned when another line follows it.
            let mut later = lines.iter().take(lines.len() - 1).skip(index);
            let was_on_disk = index == 1 || later.any(|line| intact(line).is_some_and(|(synced, _)| synced));
            let was_written_whole = index + 1 < lines.len() || file.ends_with(b"\n");
            let is_of_this_boot = entries.iter().any(|entry| matches!(entry, Entry::Node(node) if node.boot == boot));
            return if was_on_disk || was_written_whole && is_of_this_boot { Err(damaged) } else { Ok(entries) };
        };
        entries.extend(crate::link::encoding::decode::<Vec<Entry>>(json).map_err(|_| damaged)?);
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{AttachmentId, Uid};

    fn parse(file: &[u8]) -> Result<Vec<Entry>, JournalError> {
        super::parse(file, "another boot")
    }

    fn entry(number: u128) -> Entry {
        Entry::ForgetVolume(AttachmentId::new(Uid::from_random(number)))
    }

    fn file(syncs: &[bool]) -> Vec<u8> {
        let lines = syncs.iter().zip(0..).flat_map(|(sync, number)| line(&[entry(number)], *sync).unwrap());
        format!("{HEADER}{FORMAT}\n").into_bytes().into_iter().chain(lines).collect()
    }

    #[test]
    fn a_write_that_was_cut_short_is_dropped_whole() {
        let before = file(&[true, false]);
        let after = file(&[true, false, true]);
        for length in before.len()..after.len() - 1 {
            assert_eq!(parse(&after[..length]).unwrap(), [entry(0), entry(1)], "cut at {length}");
        }
        assert_eq!(parse(&after).unwrap().len(), 3);
    }

    #[test]
    fn damage_is_refused_only_where_the_disk_had_promised_the_line() {
        let damage_third_line = |syncs| {
            let mut bytes = file(syncs);
            bytes[file(&[true]).len() + 30] ^= 1;
            parse(&bytes)
        };
        assert_eq!(damage_third_line(&[true, false, false, true]).unwrap(), [entry(0)]);
        assert!(matches!(damage_third_line(&[true, false, true, false]), Err(JournalError::Damaged(3))));
        assert!(matches!(parse(b"something else\n"), Err(JournalError::Damaged(1))));
    }

    #[test]
    fn a_stored_journal_of_format_1_still_says_what_runs_and_is_mounted() {
        let entries = parse(include_bytes!("format-1.journal")).unwrap();
        let node = crate::agent::decide::NodeState::from_journal(entries, "another boot");
        let mut jobs: Vec<_> = node.allocations().map(|uid| node.order(uid).unwrap().spec.job.as_str()).collect();
        jobs.sort_unstable();
        assert_eq!(jobs, ["db", "disks"]);
        assert_eq!(node.remaining().last().unwrap(), "volume default/db-data-0");
    }

    #[test]
    fn without_a_restart_of_the_machine_only_a_write_that_was_cut_short_is_excused() {
        let start = line(&crate::agent::decide::NodeState::from_journal([], "this boot").entries(), true).unwrap();
        let lines = [start, line(&[entry(1)], false).unwrap(), line(&[entry(2)], false).unwrap()];
        let whole = [format!("{HEADER}{FORMAT}\n").into_bytes(), lines.concat()].concat();
        for (from_end, number) in [(10, 4), (lines[2].len() + 10, 3)] {
            let mut damaged = whole.clone();
            damaged[whole.len() - from_end] ^= 1;
            assert!(matches!(super::parse(&damaged, "this boot"), Err(JournalError::Damaged(at)) if at == number));
            assert_eq!(super::parse(&damaged, "the next boot").unwrap().len(), number - 2);
        }
        assert_eq!(super::parse(&whole[..whole.len() - 10], "this boot").unwrap().len(), 2);
    }

    #[test]
    fn a_newer_format_is_refused() {
        let error = parse(format!("{HEADER}2\nwhatever").as_bytes()).unwrap_err();
        assert!(error.to_string().contains("run a newer berth"), "{error}");
    }
}
