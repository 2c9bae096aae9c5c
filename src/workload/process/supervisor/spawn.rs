//! Detaches the supervisor from the agent, and starts processes with the task's user, environment and limits.

use crate::workload::Ulimit;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{mem, ptr};

use rustix::fs::FileType;
use rustix::process::{Gid, Pid, Uid};

use crate::workload::process::user::User;
use crate::workload::{Context, Error, Result};

/// Leaves the agent's session and sheds what was inherited from it. Returns a file that is readable when a child ends.
pub fn detach() -> io::Result<File> {
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    // Without a name, the process would be listed as `exe`.
    rustix::thread::set_name(&std::ffi::CString::new(super::PROCESS_NAME)?)?;
    // SAFETY: this runs first in a process of one thread, which owns no descriptor above the standard three and
    // relies on no signal handler. A zeroed signal set is valid, and the new descriptor has no other owner.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        let mut signals = mem::zeroed();
        libc::sigfillset(&mut signals);
        libc::sigprocmask(libc::SIG_SETMASK, &signals, ptr::null_mut());
        // A signal that the agent's shell ignored would stay ignored in the task.
        for signal in 1..=libc::SIGRTMAX() {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        match libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(File::from_raw_fd(fd)),
        }
    }
}

/// Whether this process has been sent SIGTERM, which it blocks. The agent never sends it, so it came from something
/// that ends every process, such as a shutdown, and the task has had it too.
pub fn was_told_to_end() -> bool {
    // SAFETY: a zeroed signal set is valid, and the calls touch nothing else.
    unsafe {
        let mut pending = mem::zeroed();
        libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGTERM) == 1
    }
}

pub struct Spawner {
    pub env: BTreeMap<String, String>,
    pub user: Option<User>,
    pub work: PathBuf,
    pub cgroups: Vec<File>,
    pub ulimits: Vec<Ulimit>,
}

impl Spawner {
    /// Starts `words` in a session of its own. With `tty`, standard input is that session's terminal.
    pub fn spawn(&self, words: &[String], stdio: [OwnedFd; 3], tty: bool) -> Result<Pid> {
        let (program, args) = words.split_first().ok_or_else(|| Error::Failed("the command is empty".into()))?;
        let failed = || format!("cannot run {program:?}");
        self.hand_over(&stdio, tty).context(failed)?;
        let [stdin, stdout, stderr] = stdio;
        let mut command = Command::new(program);
        command.args(args).env_clear().envs(&self.env).current_dir(&self.work);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        if tty && !self.env.contains_key("TERM") {
            command.env("TERM", "xterm");
        }
        let cgroups = self.cgroups.iter().map(File::try_clone).collect::<io::Result<Vec<_>>>().context(failed)?;
        let (user, ulimits) = (self.user.clone(), self.ulimits.clone());
        // SAFETY: the supervisor has one thread, so no lock can be held at the fork.
        unsafe { command.pre_exec(move || prepare_child(&cgroups, &ulimits, user.as_ref(), tty)) };
        match command.spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Error::Failed(format!("{}: it, or its interpreter, was not found on this node", failed())))
            }
            spawned => Ok(Pid::from_child(&spawned.context(failed)?)),
        }
    }

    /// Programs open `/dev/stdout` and the like, which only the owner of the pipe or terminal may do.
    fn hand_over(&self, stdio: &[OwnedFd], tty: bool) -> io::Result<()> {
        let Some(user) = &self.user else { return Ok(()) };
        for fd in stdio {
            if tty || FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_fifo() {
                std::os::unix::fs::fchown(fd, Some(user.uid), None)?;
            }
        }
        Ok(())
    }
}

/// Runs in the new process, before the program does.
fn prepare_child(cgroups: &[File], ulimits: &[Ulimit], user: Option<&User>, tty: bool) -> io::Result<()> {
    rustix::process::setsid()?;
    if tty {
        rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
    }
    // Berth's allocator bans huge pages for its process, and the task would inherit that. It gets the machine's setting.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    for mut cgroup in cgroups {
        cgroup.write_all(b"0")?;
    }
    for limit in ulimits {
        setrlimit(resource(&limit.name)?, Rlimit { current: limit.soft, maximum: limit.hard })?;
    }
    if let Some(user) = user {
        let groups: Vec<_> = user.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(Gid::from_raw(user.gid))?;
        rustix::thread::set_thread_uid(Uid::from_raw(user.uid))?;
    }
    // SAFETY: a zeroed signal set is valid, and empty.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()) };
    Ok(())
}

/// Raises the supervisor's own hard limit to the task's. A refusal in the new process could not say what was refused.
pub fn make_room_for(limit: &Ulimit) -> Result<()> {
    let raise = || {
        let resource = resource(&limit.name)?;
        let own = getrlimit(resource);
        let maximum = own.maximum.zip(limit.hard).map(|(own, wanted)| own.max(wanted));
        io::Result::Ok(setrlimit(resource, Rlimit { maximum, ..own })?)
    };
    raise().context(|| {
        format!("cannot raise the ulimit {} above the agent's; lower it, or raise that of the agent's unit", limit.name)
    })
}

fn resource(name: &str) -> io::Result<Resource> {
    Ok(match name {
        "core" => Resource::Core,
        "cpu" => Resource::Cpu,
        "data" => Resource::Data,
        "fsize" => Resource::Fsize,
        "locks" => Resource::Locks,
        "memlock" => Resource::Memlock,
        "msgqueue" => Resource::Msgqueue,
        "nice" => Resource::Nice,
        "nofile" => Resource::Nofile,
        "nproc" => Resource::Nproc,
        "rss" => Resource::Rss,
        "rtprio" => Resource::Rtprio,
        "sigpending" => Resource::Sigpending,
        "stack" => Resource::Stack,
        _ => return Err(io::ErrorKind::Unsupported.into()),
    })
}
