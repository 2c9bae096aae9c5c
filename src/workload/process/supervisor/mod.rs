//! The supervisor of one task. It has one thread, which sleeps in `poll` until there is output, a command to run or a
//! child that has ended.
//!
//! It has no async runtime and no logging, and answers to no signal but SIGKILL, so that it stays small and stays up.

mod commands;
mod links;
mod log;
mod namespace;
mod spawn;

use std::fs::{self, File, OpenOptions};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};

use self::commands::Commands;
use self::log::Log;
pub use self::namespace::mark_volumes_folder;
use self::spawn::Spawner;
use super::orders::{self, Layout, Orders, Reply};
use super::pids::{self, Identity};
use super::record::{Ended, Entry, Started};
use crate::file_tree;
use crate::workload::folder::TaskFolder;
use crate::workload::{Context, Result};

/// The name under which the binary acts as a supervisor.
pub const PROCESS_NAME: &str = "berth-task";

/// Becomes a task's supervisor, never to return, if this process was started as one. `main` calls this first of all.
pub fn run_helper_if_asked() {
    if std::env::args_os().next().is_some_and(|name| name == PROCESS_NAME) {
        std::process::exit(i32::from(supervise().is_err()));
    }
}

fn supervise() -> io::Result<()> {
    let child_signals = spawn::detach()?;
    let agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(io::stdout())?;
    let orders: Orders = orders::receive(&agent)?;
    // Reached through a handle, since the task's mounts may cover its path.
    let handle = file_tree::handle(&orders.folder)?;
    let folder = TaskFolder(file_tree::path_of(&handle));
    let record = OpenOptions::new().append(true).open(folder.process_record())?;
    let cgroups = orders.cgroups.clone();

    let started = Supervisor::start(orders, &folder, &record, child_signals);
    if started.is_err() {
        kill_descendants(|_, _| ());
        cgroups.remove();
    }
    // The task goes on even if the agent has died meanwhile.
    let _ = orders::send(&agent, &(started.as_ref().map(drop).map_err(ToString::to_string) as Reply));
    drop(agent);
    let status = started.map_err(io::Error::other)?.run();

    let code = exit_code(status);
    let out_of_memory = code != 0 && cgroups.ran_out_of_memory();
    cgroups.remove();
    // The agent tries again when it stops or removes the task.
    let _ = folder.remove_secrets();
    let at_micros = jiff::Timestamp::now().as_microsecond();
    let signal = status.terminating_signal();
    let cut_short = spawn::was_told_to_end();
    Entry::Ended(Ended { code: Some(code), signal, out_of_memory, cut_short, at_micros }).append_to(&record)
}

fn exit_code(status: WaitStatus) -> i32 {
    status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or_default())
}

struct Supervisor {
    main: Pid,
    child_signals: File,
    /// `None` once every process has closed its end.
    output: Option<PipeReader>,
    log: Log,
    commands: Commands,
    spawner: Spawner,
}

impl Supervisor {
    fn start(orders: Orders, folder: &TaskFolder, record: &File, child_signals: File) -> Result<Self> {
        let Orders { folder: path, run, command, env, user, working_dir, ulimits, cgroups, layout } = orders;
        let visible = TaskFolder(path);
        let commands = Commands::listen(folder).context(|| "cannot listen for commands".into())?;
        let cgroups = cgroups.create()?;
        let binary = links::offer_binary(&visible, user.is_some())?;
        match layout {
            Layout::Links(placements) => links::make(&visible, placements)?,
            Layout::Namespace { placements, volumes } => {
                namespace::enter(&visible, placements, binary, &volumes, user.as_ref())?;
            }
        }
        let work = working_dir.map_or(visible.work(), |folder| visible.work().join(folder));
        if !work.is_dir() {
            return Err(crate::workload::Error::Failed(format!("the workingDir {} is not a folder", work.display())));
        }
        ulimits.iter().try_for_each(spawn::make_room_for)?;
        let spawner = Spawner { env, user, work, cgroups, ulimits };

        let open_output = || {
            let (output, writer) = io::pipe()?;
            rustix::io::ioctl_fionbio(&output, true)?;
            let inode = rustix::fs::fstat(&output)?.st_ino;
            io::Result::Ok((
                output,
                inode,
                [File::open("/dev/null")?.into(), writer.try_clone()?.into(), writer.into()],
            ))
        };
        let (output, pipe, stdio) = open_output().context(|| "cannot make a pipe for the task's output".into())?;
        let main = spawner.spawn(&command, stdio, false)?;
        let identity = Identity::of(main.as_raw_pid().unsigned_abs());
        let recorded = identity.and_then(|main| Entry::Started(Started { main, pipe }).append_to(record));
        recorded.context(|| "cannot record the task's start".into())?;
        Ok(Self { main, child_signals, output: Some(output), log: Log::new(folder.clone(), run), commands, spawner })
    }

    /// Returns how the main process ended, once no other is left.
    fn run(mut self) -> WaitStatus {
        let status = loop {
            self.sleep();
            self.copy_output();
            if let Some(status) = self.reap() {
                break status;
            }
            self.commands.serve(&self.spawner);
        };
        kill_descendants(|pid, status| self.commands.ended(pid, exit_code(status)));
        // The loop is bounded, since the pipe may have been passed to a process outside the task. No pipe holds more
        // than these reads take.
        for _ in 0..64 {
            if !self.copy_output() {
                break;
            }
        }
        status
    }

    fn sleep(&self) {
        let output = self.output.iter().map(AsFd::as_fd);
        let sources = output.chain([self.child_signals.as_fd()]).chain(self.commands.sockets());
        let mut sources: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // Nothing that follows blocks, so waking for no reason is harmless.
        let _ = rustix::event::poll(&mut sources, None);
    }

    /// Copies one chunk of output to the log, and returns whether there was any.
    fn copy_output(&mut self) -> bool {
        let mut buffer = [0; 32 << 10];
        match self.output.as_mut().map(|output| output.read(&mut buffer)) {
            Some(Ok(0)) => self.output = None,
            Some(Ok(length)) => {
                self.log.write(&buffer[..length]);
                return true;
            }
            _ => {}
        }
        false
    }

    /// Collects the children that have ended, up to the main process.
    fn reap(&mut self) -> Option<WaitStatus> {
        self.child_signals.read_exact(&mut [0; size_of::<libc::signalfd_siginfo>()]).ok()?;
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if pid == self.main {
                return Some(status);
            }
            self.commands.ended(pid, exit_code(status));
        }
        None
    }
}

/// The orphans of each killed child become children of this process, so killing children until
/// there are none leaves no descendant.
fn kill_descendants(mut ended: impl FnMut(Pid, WaitStatus)) {
    let mut options = WaitOptions::NOHANG;
    loop {
        match rustix::process::wait(options) {
            Err(Errno::CHILD) => return,
            Ok(Some((pid, status))) => {
                ended(pid, status);
                options = WaitOptions::NOHANG;
            }
            _ => {
                // A child's pid stays its own until it is waited for.
                for child in children().into_iter().filter_map(pids::as_pid) {
                    let _ = rustix::process::kill_process(child, Signal::KILL);
                }
                options = WaitOptions::empty();
            }
        }
    }
}

fn children() -> Vec<u32> {
    match fs::read_to_string("/proc/thread-self/children") {
        Ok(list) => list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect(),
        // Not every kernel is built with that file.
        Err(_) => {
            let all = pids::all().unwrap_or_default().into_iter();
            all.filter(|stat| stat.parent == std::process::id()).map(|stat| stat.identity.pid).collect()
        }
    }
}
