//! The real [`Fencing`]: the machine's watchdog, and fence agents as processes.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::watchdog;
use crate::agent::host::{FenceAgentRun, Fencing};
use crate::api::{Sensitive, Span};

const OUTPUT_BYTES: u64 = 256 << 10;
/// How long output is still read after the exit. A helper that the fence agent has left behind may hold the pipe open.
const LAST_OUTPUT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct LocalFencing(Arc<watchdog::Device>);

impl LocalFencing {
    /// A watchdog in a BMC can take seconds to answer.
    async fn with_device<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&watchdog::Device, &str) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (device, path) = (self.0.clone(), path.to_owned());
        spawn_blocking(move || work(&device, &path)).await?
    }
}

fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

#[async_trait]
impl Fencing for LocalFencing {
    fn lease_clock(&self) -> Duration {
        now()
    }

    async fn check_watchdog(&self, device: &str) -> io::Result<()> {
        watchdog::check(device)
    }

    async fn arm_watchdog(&self, device: &str, timeout: Span) -> io::Result<Span> {
        self.with_device(device, move |device, path| device.arm(path, timeout)).await
    }

    async fn feed_watchdog(&self) -> io::Result<()> {
        // This takes no blocking thread, since mounts that hang may have taken them all.
        self.0.feed()
    }

    async fn disarm_watchdog(&self, device: &str) -> io::Result<()> {
        self.with_device(device, watchdog::Device::disarm).await
    }

    async fn run_fence_agent(
        &self,
        command: &[String],
        input: Sensitive,
        until: Duration,
    ) -> io::Result<FenceAgentRun> {
        let (writer, mut reader) = pipe::pipe()?;
        let spawned = prepare(command, &input, writer, until)?.spawn();
        let mut child = spawned.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other("it is not installed; Debian's package is fence-agents"),
            io::ErrorKind::TimedOut => io::Error::other("its time was up before it could start"),
            _ => error,
        })?;
        let _group = KillOnDrop(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
        let mut output = Vec::new();
        let ended = {
            let mut reading = std::pin::pin!(futures::future::maybe_done(async {
                (&mut reader).take(OUTPUT_BYTES).read_to_end(&mut output).await?;
                tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
            }));
            let exit = async {
                tokio::select! {
                    status = child.wait() => status,
                    () = &mut reading => child.wait().await,
                }
            };
            let ended = timeout(until.saturating_sub(now()), exit).await;
            let _ = timeout(LAST_OUTPUT, reading).await;
            ended.ok().transpose()?
        };
        let output = String::from_utf8_lossy(&output).into_owned();
        let said = if output.trim().is_empty() { String::new() } else { format!("{output}, and then ") };
        match ended.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => Ok(FenceAgentRun { code, output }),
            None | Some((_, Some(libc::SIGALRM))) => {
                Err(io::Error::other(format!("{said}it did not end within the timeout")))
            }
            Some((None, signal)) => {
                Err(io::Error::other(format!("{said}it was ended by signal {}", signal.unwrap_or(0))))
            }
        }
    }
}

fn prepare(words: &[String], input: &Sensitive, output: pipe::Sender, until: Duration) -> io::Result<Command> {
    // The input is whole before the fence agent starts. With only a part of it, its action would be `reboot`.
    let mut stdin = File::from(memfd_create("options", MemfdFlags::CLOEXEC)?);
    stdin.write_all(input.expose().as_bytes())?;
    stdin.rewind()?;
    let output = output.into_blocking_fd()?;
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments).env_remove("NOTIFY_SOCKET").process_group(0);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin:/bin".into())));
    command.stdin(stdin).stdout(Stdio::from(output.try_clone()?)).stderr(Stdio::from(output));
    // SAFETY: `end_at` only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(move || end_at(until)) };
    Ok(command)
}

/// Sets a timer that outlasts `exec`, so that the fence agent ends on time whatever becomes of this process.
fn end_at(until: Duration) -> io::Result<()> {
    let left = until.checked_sub(now()).filter(|left| left.as_millis() > 0);
    let left = left.ok_or(io::Error::from_raw_os_error(libc::ETIMEDOUT))?;
    let timer = libc::itimerval {
        it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 },
        it_value: libc::timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() },
    };
    // SAFETY: the pointer is to a valid timer, and the old one is not asked for.
    let failed = unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) } < 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Ends the fence agent's helpers with it, such as ipmitool.
struct KillOnDrop(Option<Pid>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run(script: &str, until: Duration) -> io::Result<FenceAgentRun> {
        let command = ["sh", "-c", script].map(String::from);
        LocalFencing::default().run_fence_agent(&command, Sensitive::new("action=off\n"), until).await
    }

    #[tokio::test]
    async fn a_fence_agent_gets_its_input_and_is_heard_out() {
        let ran = run("cat; echo no >&2; exit 2", now() + Duration::from_secs(60)).await.unwrap();
        assert_eq!((ran.code, ran.output.as_str()), (2, "action=off\nno\n"));
    }

    #[tokio::test]
    async fn an_order_that_arrives_after_its_deadline_runs_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let error = run(&format!("touch {}/ran", folder.path().display()), now()).await.err().unwrap();
        assert!(error.to_string().contains("before it could start"), "{error}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[tokio::test]
    async fn a_fence_agent_ends_at_its_deadline_with_nobody_to_kill_it() {
        let (writer, _reader) = pipe::pipe().unwrap();
        let command = ["sleep", "60"].map(String::from);
        let mut command = prepare(&command, &Sensitive::default(), writer, now() + Duration::from_secs(2)).unwrap();
        assert_eq!(command.spawn().unwrap().wait().await.unwrap().signal(), Some(libc::SIGALRM));
    }

    #[test]
    fn only_a_watchdog_is_taken_for_one() {
        for (path, says) in
            [("/dev/null", "not a watchdog"), ("/proc/version", "not a watchdog"), ("/dev/none", "no such")]
        {
            assert!(watchdog::check(path).unwrap_err().to_string().contains(says), "{path}");
        }
    }
}
