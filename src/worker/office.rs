//! A worker's dealings with the leader, as blocking calls.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::failure::{Doing, Failure, Result};
use crate::api::{Wait, WorkReport, backoff};
use crate::link::PASS_VARIABLE;
use crate::link::desk::{Desk, Meeting};

/// Each report is a write to the store, so mere progress is sent no more often than this.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
const RECORDS_STALL: Duration = Duration::from_secs(60);
/// A line's socket holds this much, so that neither of its ends has to wake for every small piece.
const SOCKET_BYTES: usize = 1 << 20;

pub struct Office {
    runtime: Runtime,
    desk: Arc<Desk>,
    report: watch::Sender<WorkReport>,
    /// Turns true once a final report is stored.
    concluded: watch::Receiver<bool>,
}

impl Office {
    pub fn open() -> Result<Self> {
        let pass = std::env::var(PASS_VARIABLE).ok().and_then(|pass| serde_json::from_str(&pass).ok());
        let pass = pass.ok_or_else(|| Failure::new("the agent has given this worker no way to reach the leader"))?;
        let desk = Arc::new(Desk::new(pass).doing("reach the leader")?);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .doing("start a thread")?;
        let (report, reports) = watch::channel(WorkReport::default());
        let (conclude, concluded) = watch::channel(false);
        let reporter = desk.clone();
        runtime.spawn(async move {
            if keep_reporting(&reporter, reports).await.is_some() {
                conclude.send_replace(true);
            }
        });
        Ok(Self { runtime, desk, report, concluded })
    }

    /// Says what the worker is doing now, in its log too. `doing` follows "is".
    pub fn begin(&self, doing: &str) {
        println!("{doing}");
        self.progress(doing.to_owned());
    }

    pub fn progress(&self, doing: String) {
        self.report.send_if_modified(|report| std::mem::replace(&mut report.progress, doing) != report.progress);
    }

    pub fn amend(&self, change: impl FnOnce(&mut WorkReport)) {
        self.report.send_modify(change);
    }

    /// Returns once the leader has stored the outcome, however long that takes.
    pub fn conclude(&self, outcome: &Result<()>) {
        self.amend(|report| {
            report.is_final = true;
            report.progress = "done".into();
            report.failure = outcome.clone().err().map(|failure| Wait::new(failure.reason, failure.message));
        });
        let _ = self.runtime.block_on(self.concluded.clone().wait_for(|concluded| *concluded));
    }

    /// Waits for the other end of the Transfer. With `only_if_live_is`, it gives up if that end does not come soon.
    pub fn meet(&self, ask: &[u8], only_if_live_is: Option<bool>) -> io::Result<Meeting> {
        self.runtime.block_on(async {
            let mut failures = 0;
            loop {
                match self.desk.meet(ask, only_if_live_is).await {
                    Ok(Some(meeting)) => return Ok(meeting),
                    Ok(None) if only_if_live_is.is_some() => return Err(io::Error::other("the sender has gone")),
                    Ok(None) => failures = 0,
                    Err(error) if only_if_live_is.is_some() => return Err(error),
                    Err(error) => pause_after(&error, &mut failures).await,
                }
            }
        })
    }

    /// The meeting's line, as a socket.
    pub fn socket_for(&self, meeting: Meeting) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        for end in [&ours, &theirs] {
            rustix::net::sockopt::set_socket_send_buffer_size(end, SOCKET_BYTES)?;
        }
        theirs.set_nonblocking(true)?;
        let _context = self.runtime.enter();
        let (input, output) = tokio::net::UnixStream::from_std(theirs)?.into_split();
        self.runtime.spawn(async move {
            let _ = meeting.line.carry(input, output).await;
        });
        Ok(ours)
    }

    /// Joins the meeting's line to this process's standard input and output, until the line closes.
    pub fn carry_standard_streams(&self, meeting: Meeting) -> io::Result<()> {
        use tokio::net::unix::pipe::{Receiver, Sender};
        let [input, output] = [rustix::stdio::stdin(), rustix::stdio::stdout()].map(|stream| {
            rustix::io::ioctl_fionbio(stream, true)?;
            // It may be a pipe, which has no such setting.
            let _ = rustix::net::sockopt::set_socket_send_buffer_size(stream, SOCKET_BYTES);
            stream.try_clone_to_owned()
        });
        let carrying = self.runtime.spawn(async {
            meeting
                .line
                .carry(Receiver::from_owned_fd_unchecked(input?)?, Sender::from_owned_fd_unchecked(output?)?)
                .await
        });
        self.runtime.block_on(carrying)?
    }

    pub fn fetch_records(&self, to: &mut impl Write) -> io::Result<()> {
        self.runtime.block_on(async {
            let mut body = self.desk.records().await?;
            while let Some(frame) = timeout(RECORDS_STALL, body.frame()).await? {
                to.write_all(&frame.map_err(io::Error::other)?.into_data().unwrap_or_default())?;
            }
            Ok(())
        })
    }
}

/// Returns once a final report is stored.
async fn keep_reporting(desk: &Desk, mut reports: watch::Receiver<WorkReport>) -> Option<()> {
    loop {
        reports.changed().await.ok()?;
        let mut failures = 0;
        let sent = loop {
            let report = reports.borrow_and_update().clone();
            match desk.report(&report).await {
                Ok(()) => break report,
                Err(error) => pause_after(&error, &mut failures).await,
            }
        };
        if sent.is_final {
            return Some(());
        }
        let mut urgent = reports.clone();
        let _ =
            timeout(PROGRESS_INTERVAL, urgent.wait_for(|next| next.is_final || next.caught_up != sent.caught_up)).await;
    }
}

async fn pause_after(error: &io::Error, failures: &mut u32) {
    *failures += 1;
    if *failures == 4 {
        eprintln!("cannot reach the leader, and going on trying: {error}");
    }
    sleep(backoff(*failures, FIRST_RETRY, LONGEST_RETRY)).await;
}
