//! Runs `berth` as a user does, against a `berth dev` of the test's own.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};

pub const BERTH: &str = env!("CARGO_BIN_EXE_berth");
const PATIENCE: Duration = Duration::from_secs(90);

/// `line` is split at spaces.
pub fn command(program: impl AsRef<Path>, home: &Path, line: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.args(line.split(' ')).current_dir(home).env_clear().env("HOME", home).env("PATH", "/usr/bin:/bin");
    command
}

pub fn manifest(kind: &str, name: &str, spec: Value) -> String {
    format!("{:#}\n", json!({"apiVersion": "berth.dev/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}))
}

/// A job whose one task runs `script`, with `more` merged into its spec.
pub fn job(name: &str, script: &str, more: Value) -> String {
    let mut spec =
        json!({"update": {"minReady": "0s"}, "tasks": [{"name": "main", "command": ["/bin/sh", "-c", script]}]});
    json_patch::merge(&mut spec, &more);
    manifest("Job", name, spec)
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.out
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) -> Self {
        assert!(self.code == code && self.err.contains(cause), "expected {code} and {cause:?}: {self:#?}");
        self
    }
}

#[derive(Default)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<std::thread::JoinHandle<()>>,
}

impl Capture {
    fn of(mut source: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let (sink, mut chunk) = (bytes.clone(), [0; 4096]);
        let reader = std::thread::spawn(move || {
            while let Ok(length @ 1..) = source.read(&mut chunk) {
                sink.lock().extend(&chunk[..length]);
            }
        });
        Self { bytes, reader: Some(reader) }
    }

    fn so_far(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into()
    }

    fn whole(&mut self) -> String {
        self.reader.take().into_iter().for_each(|reader| reader.join().unwrap());
        self.so_far()
    }
}

/// A command that is under way. Dropping it ends it as SIGTERM does.
pub struct Running {
    child: Child,
    out: Capture,
    err: Capture,
    input: Option<Box<dyn Write>>,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let out = Capture::of(child.stdout.take().unwrap());
        let err = Capture::of(child.stderr.take().unwrap());
        Self { input: Some(Box::new(child.stdin.take().unwrap())), child, out, err }
    }

    /// Its output goes where the test has sent it.
    pub fn unheard(mut command: Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        Self { err: Capture::of(child.stderr.take().unwrap()), child, out: Capture::default(), input: None }
    }

    /// All three streams are a terminal of 30 rows and 100 columns.
    pub fn on_terminal(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&ours).unwrap();
        let size = rustix::termios::Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
        rustix::termios::tcsetwinsize(&ours, size).unwrap();
        let theirs = || pty::ioctl_tiocgptpeer(&ours, flags).unwrap();
        let child = command.stdin(theirs()).stdout(theirs()).stderr(theirs()).spawn().unwrap();
        Self {
            child,
            out: Capture::of(ours.try_clone().unwrap()),
            err: Capture::default(),
            input: Some(Box::new(ours)),
        }
    }

    pub fn write(&mut self, text: &str) {
        self.input.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    fn until(&mut self, what: &str, holds: impl Fn(&Self, bool) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let has_ended = self.child.try_wait().unwrap().is_some();
            if has_ended {
                let _ = (self.out.whole(), self.err.whole());
            }
            if holds(self, has_ended) {
                return;
            }
            assert!(
                !has_ended && Instant::now() < deadline,
                "never {what}:\n{}\n{}",
                self.out.so_far(),
                self.err.so_far()
            );
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits until it has printed `text` to either stream, and gives its output so far.
    #[track_caller]
    pub fn prints(&mut self, text: &str) -> String {
        self.until(&format!("printed {text:?}"), |this, _| {
            this.out.so_far().contains(text) || this.err.so_far().contains(text)
        });
        self.out.so_far()
    }

    #[track_caller]
    pub fn finish(&mut self) -> Ran {
        self.input = None;
        self.until("ended", |_, has_ended| has_ended);
        Ran { code: self.child.wait().unwrap().code().unwrap_or(-1), out: self.out.whole(), err: self.err.whole() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(Signal::TERM);
            self.child.wait().unwrap();
        }
    }
}

#[track_caller]
pub fn run(command: Command, input: &str) -> Ran {
    let mut running = Running::start(command);
    running.write(input);
    running.finish()
}

/// A home folder with a copy of the demo in `demo`, and a user who is not root to run `berth` in it.
pub struct Home {
    folder: tempfile::TempDir,
    program: PathBuf,
}

impl Home {
    const NOBODY: u32 = 65534;

    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let copy = |from: &Path| {
            assert!(Command::new("cp").arg("-R").arg(from).arg(folder.path()).status().unwrap().success())
        };
        copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests/demo"));
        let mut program = PathBuf::from(BERTH);
        if rustix::process::geteuid().is_root() {
            // The build folder may be closed to other users.
            program = folder.path().join("berth");
            std::fs::hard_link(BERTH, &program).unwrap_or_else(|_| copy(BERTH.as_ref()));
            std::os::unix::fs::chown(folder.path(), Some(Self::NOBODY), Some(Self::NOBODY)).unwrap();
        }
        Self { folder, program }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = command(&self.program, self.folder.path(), line);
        if rustix::process::geteuid().is_root() {
            command.uid(Self::NOBODY).gid(Self::NOBODY);
        }
        command
    }

    #[track_caller]
    pub fn berth(&self, line: &str) -> Ran {
        run(self.command(line), "")
    }

    /// `line` is given `-f -`.
    #[track_caller]
    pub fn feed(&self, line: &str, manifests: &str) -> Ran {
        run(self.command(&format!("{line} -f -")), manifests)
    }

    pub fn start(&self, line: &str) -> Running {
        Running::start(self.command(line))
    }

    /// `path` is in kubectl's JSONPath, without its braces.
    #[track_caller]
    pub fn field(&self, records: &str, path: &str) -> String {
        self.berth(&format!("get {records} -o jsonpath={{{path}}}")).ok()
    }

    /// Returns once the cluster is ready.
    #[track_caller]
    pub fn dev(&self, flags: &str) -> Running {
        let mut dev = self.start(&format!("dev --listen 127.0.0.1:0 {flags}"));
        dev.prints("Ready in");
        dev
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        crate::support::remains::end_all(&self.path(".local/share/berth/dev"));
    }
}
