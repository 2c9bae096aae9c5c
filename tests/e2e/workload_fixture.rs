//! A runtime on a folder of its own, for the tests of both drivers.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use berth::workload::{
    ConfigFile, Exec, ExecOutput, ExecRequest, Exit, HostRuntime, Image, Launch, LogOptions, Mount, PullPolicy,
    Runtime, State, TaskId,
};
use futures::TryStreamExt;
use tempfile::TempDir;

use crate::support::podman::Podman;

pub const DEADLINE: Duration = Duration::from_secs(120);
pub const FOLLOW: LogOptions = LogOptions { follow: true, tail: None, previous: false };

/// Stops and removes its tasks, mounts and image when dropped.
pub struct Fixture {
    pub runtime: HostRuntime,
    /// The image of its tasks; without one they are processes.
    pub image: Option<String>,
    dir: TempDir,
    /// The engine, unless that is the machine's own.
    pub podman: Option<Podman>,
}

impl Fixture {
    pub fn for_processes() -> Self {
        let dir = tempfile::tempdir().unwrap();
        // As an agent's data folder is.
        std::fs::set_permissions(dir.path(), std::fs::Permissions::from_mode(0o700)).unwrap();
        Self { runtime: open(dir.path(), None), image: None, dir, podman: None }
    }

    pub fn for_containers() -> Self {
        Self::on_engine(None)
    }

    pub fn for_podman() -> Self {
        Self::on_engine(Some(Podman::start()))
    }

    /// Its tasks run in an image of busybox that has an entrypoint, a working folder and a user named `app`.
    fn on_engine(podman: Option<Podman>) -> Self {
        let mut fixture = Self::for_processes();
        fixture.podman = podman;
        fixture.runtime = fixture.reopen();
        let image = fixture.image.insert(format!("berth-test:{:x}", fastrand::u64(..))).clone();
        let import = r#"
            set -e; mkdir -p "$1"; cd "$1"; mkdir bin etc work; cp "$(command -v busybox)" bin
            for applet in $(busybox --list); do [ -e "bin/$applet" ] || ln -s busybox "bin/$applet"; done
            printf 'root:x:0:0::/:/bin/sh\napp:x:1234:1235::/:/bin/sh\n' > etc/passwd
            tar c . | docker import -c 'ENTRYPOINT ["echo", "entry"]' -c 'CMD ["default"]' -c 'WORKDIR /work' - "$2"
            rm -r bin etc"#;
        run(fixture.command("sh").args(["-c", import, "sh"]).arg(fixture.path("image")).arg(image));
        fixture
    }

    /// What the agent has after a restart.
    pub fn reopen(&self) -> HostRuntime {
        open(self.dir.path(), self.podman.as_ref())
    }

    /// A program whose `docker` commands go to this fixture's engine.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.envs(self.podman.iter().map(|podman| ("DOCKER_HOST", podman.host())));
        command
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    pub fn volume(&self, name: &str) -> PathBuf {
        let path = self.path("volumes").join(name);
        std::fs::create_dir_all(&path).unwrap();
        path
    }

    pub fn script(&self, task: &str, script: &str) -> Launch {
        let mut launch = Launch::new(TaskId::new("uid", task));
        launch.image =
            self.image.clone().map(|reference| Image { reference, pull: PullPolicy::Never, credentials: None });
        launch.command = vec!["sh".into(), "-c".into()];
        launch.args = vec![script.into()];
        launch
    }

    pub async fn exit(&self, id: &TaskId) -> Exit {
        exited(within_deadline(self.runtime.wait(id)).await.unwrap())
    }

    /// Runs the task to a successful end, and returns its log.
    pub async fn output(&self, launch: &Launch) -> String {
        self.runtime.start(launch).await.unwrap();
        let exit = self.exit(&launch.id).await;
        let log = self.log(&launch.id, LogOptions::default()).await;
        assert_eq!(exit.code, Some(0), "{log}");
        log
    }

    /// Starts the task, and returns the first line that it writes.
    pub async fn first_line(&self, launch: &Launch) -> String {
        self.runtime.start(launch).await.unwrap();
        let mut log = self.runtime.logs(&launch.id, FOLLOW).await.unwrap();
        let mut text = String::new();
        while !text.contains('\n') {
            let chunk = within_deadline(log.try_next()).await.unwrap().expect("the task ended without a line");
            text += str::from_utf8(&chunk).unwrap();
        }
        text.lines().next().unwrap().into()
    }

    pub async fn refusal(&self, launch: &Launch) -> String {
        self.runtime.start(launch).await.unwrap_err().to_string()
    }

    pub async fn log(&self, id: &TaskId, options: LogOptions) -> String {
        let chunks: Vec<_> =
            within_deadline(self.runtime.logs(id, options).await.unwrap().try_collect()).await.unwrap();
        String::from_utf8(chunks.concat()).unwrap()
    }

    /// The command's output and exit code.
    pub async fn exec(&self, id: &TaskId, script: &str) -> (String, i32) {
        let (stdout, stderr, code) = finish(self.runtime.exec(id, shell(script)).await.unwrap()).await;
        (stdout + &stderr, code)
    }
}

fn open(dir: &Path, podman: Option<&Podman>) -> HostRuntime {
    let runtime = HostRuntime::open(dir.join("tasks"), dir.join("volumes")).unwrap();
    podman
        .map(Podman::host)
        .into_iter()
        .fold(runtime.with_binary(env!("CARGO_BIN_EXE_berth")), HostRuntime::with_engine)
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let runtime = self.reopen();
        let stop_all = async {
            for id in runtime.list().await.unwrap_or_default() {
                let _ = runtime.stop(&id, Duration::ZERO).await;
                let _ = runtime.remove(&id).await;
            }
        };
        let executor = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| executor().block_on(stop_all))));
        for point in mount_points("self").iter().rev().filter(|point| point.starts_with(self.dir.path())) {
            let _ = rustix::mount::unmount(point, rustix::mount::UnmountFlags::DETACH);
        }
        if let Some(image) = &self.image {
            let _ = self.command("docker").args(["rmi", image]).output();
        }
    }
}

/// Returns the standard output of a command that must succeed.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn mount_points(pid: &str) -> Vec<PathBuf> {
    let table = std::fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap();
    table.lines().map(|line| line.split(' ').nth(4).unwrap().into()).collect()
}

/// A volume that is a file system of its own, which takes root.
pub fn mounted_volume(fixture: &Fixture, name: &str) -> PathBuf {
    let path = fixture.volume(name);
    rustix::mount::mount("test", &path, "tmpfs", rustix::mount::MountFlags::empty(), None).unwrap();
    path
}

pub fn mount(source: &Path, target: &str) -> Mount {
    Mount { source: source.into(), target: target.into(), read_only: false, sub_path: None }
}

pub fn file(path: &str, content: &str, secret: bool) -> ConfigFile {
    ConfigFile { path: path.into(), content: content.into(), mode: if secret { 0o400 } else { 0o644 }, secret }
}

pub fn shell(script: &str) -> ExecRequest {
    ExecRequest { command: vec!["sh".into(), "-c".into(), script.into()], ..ExecRequest::default() }
}

/// Standard output, standard error and the exit code.
pub async fn finish(mut exec: Exec) -> (String, String, i32) {
    let mut stdout = String::new();
    let mut stderr = String::new();
    while let Some(output) = within_deadline(exec.output.try_next()).await.unwrap() {
        match output {
            ExecOutput::Stdout(chunk) => stdout += str::from_utf8(&chunk).unwrap(),
            ExecOutput::Stderr(chunk) => stderr += str::from_utf8(&chunk).unwrap(),
        }
    }
    (stdout, stderr, within_deadline(exec.control.wait()).await.unwrap())
}

pub fn exited(state: State) -> Exit {
    match state {
        State::Exited(exit) => exit,
        other => panic!("expected an exit, found {other:?}"),
    }
}

pub async fn within_deadline<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, work).await.expect("the deadline passed")
}

pub async fn until(condition: impl AsyncFn() -> bool) {
    within_deadline(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// Whether any file below `folder` holds `text`.
pub fn is_on_disk(folder: &Path, text: &str) -> bool {
    Command::new("grep").args(["-rqsF", "--devices=skip", text]).arg(folder).status().unwrap().success()
}

/// Makes two tests of each function that takes a [`Fixture`].
macro_rules! on_both_engines {
    ($($behaviour:ident),* $(,)?) => {
        mod needs_docker {
            $(#[tokio::test]
            #[ignore = "needs docker"]
            async fn $behaviour() {
                super::$behaviour(super::Fixture::for_containers()).await;
            })*
        }

        mod needs_podman {
            $(#[tokio::test]
            #[ignore = "needs podman"]
            async fn $behaviour() {
                super::$behaviour(super::Fixture::for_podman()).await;
            })*
        }
    };
}
pub(crate) use on_both_engines;
