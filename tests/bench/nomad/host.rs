//! What the benchmark needs of this machine, and what it makes there that no namespace takes away.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::cluster::{Container, until};

pub fn find(name: &str) -> anyhow::Result<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let found = std::env::split_paths(&search).map(|folder| folder.join(name)).find(is_program);
    Ok(found.with_context(|| format!("--nomad needs {name}, which is not on PATH"))?.canonicalize()?)
}

/// It is the only file in Nomad's chroot and in the image, and its shell tells the tasks the time.
pub fn find_busybox() -> anyhow::Result<PathBuf> {
    let busybox = find("busybox")?;
    let is_static = output(Command::new("ldd").arg(&busybox)).is_err();
    let has_clock = !output(Command::new(&busybox).args(["sh", "-c", "echo $EPOCHREALTIME"]))?.is_empty();
    ensure!(
        is_static && has_clock,
        "--nomad needs a static busybox with $EPOCHREALTIME, such as Debian's busybox-static"
    );
    Ok(busybox)
}

/// Such as `Nomad 1.11.3`.
pub fn nomad_version(nomad: &Path) -> anyhow::Result<String> {
    let text = output(Command::new(nomad).arg("version"))?;
    Ok(text.lines().next().unwrap_or("Nomad").replace(" v", " "))
}

pub fn output(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot start {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", complaint.lines().next().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// Dropping it removes the image.
pub struct Image {
    pub container: Container,
}

impl Image {
    pub fn import(busybox: &Path) -> anyhow::Result<Self> {
        find("docker")?;
        let mut inspect = Command::new("docker");
        let engine = output(inspect.args(["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]))?;
        ensure!(engine.starts_with("unix://"), "the row container needs a local Docker engine, and not {engine}");
        output(Command::new("docker").arg("version"))
            .context("the row container needs a Docker engine that answers")?;

        let mut archive = tar::Builder::new(Vec::new());
        archive.append_path_with_name(busybox, "busybox")?;
        // Nomad would pull an image whose tag is `latest`.
        let image = format!("berth-bench:{}", std::process::id());
        let mut import = Command::new("docker");
        let mut import = import.args(["import", "-", &image]).stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        let sent = std::io::copy(&mut &archive.into_inner()?[..], import.stdin.as_mut().context("no pipe to docker")?);
        ensure!(import.wait()?.success() && sent.is_ok(), "docker could not import the image");
        Ok(Self { container: Container { engine, image } })
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        if let Err(error) = output(Command::new("docker").args(["rmi", &self.container.image])) {
            eprintln!("hack/bench: the image {} is left: {error}", self.container.image);
        }
    }
}

/// They are the engine's children, so they outlive the sandbox.
pub fn remove_containers(image: &str) -> anyhow::Result<()> {
    let ids =
        output(Command::new("docker").args(["ps", "--all", "--quiet", "--filter", &format!("ancestor={image}")]))?;
    if !ids.is_empty() {
        output(Command::new("docker").args(["rm", "--force"]).args(ids.lines()))?;
    }
    Ok(())
}

/// Nomad keeps its groups in `nomad.slice` on cgroup v2, and in each controller's `nomad` on v1.
pub fn nomad_cgroups() -> BTreeSet<PathBuf> {
    let root = Path::new("/sys/fs/cgroup");
    let mut unread: Vec<_> = folders_in(root).map(|controller| controller.join("nomad")).collect();
    unread.push(root.join("nomad.slice"));
    let mut groups = BTreeSet::new();
    while let Some(group) = unread.pop() {
        unread.extend(folders_in(&group));
        groups.extend(group.is_dir().then_some(group));
    }
    groups
}

/// Removes the groups that are new, children first. One that stays busy is another Nomad's, and is left.
pub async fn remove_nomad_cgroups(earlier: &BTreeSet<PathBuf>) {
    let remove = async || {
        let groups = nomad_cgroups();
        let busy = groups.iter().rev().filter(|group| !earlier.contains(*group) && fs::remove_dir(group).is_err());
        Ok((busy.count() == 0).then_some(()))
    };
    let _ = until("the groups are empty", Duration::from_secs(5), remove).await;
}

fn folders_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}
