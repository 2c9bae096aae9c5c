//! A Podman service with images and containers of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use tempfile::TempDir;

use super::remains;
use super::site::until;

/// Podman's own default asks for more open files than a sandbox allows.
const SETTINGS: &str = "[containers]\ndefault_ulimits = ['nofile=1024:1024', 'nproc=1024:1024']\n\
                        [engine]\nevents_logger = 'file'\ncgroup_manager = 'cgroupfs'\n\
                        [network]\nnetwork_backend = 'netavark'\n";

pub struct Podman {
    service: Child,
    folder: TempDir,
}

impl Podman {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("containers.conf"), SETTINGS).unwrap();
        let log = fs::File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new("podman");
        command.arg("--log-level=info");
        for part in ["root", "runroot", "tmpdir"] {
            command.arg(format!("--{part}")).arg(folder.path().join(part));
        }
        command.args(["system", "service", "--time=0", &format!("unix://{}", socket(folder.path()).display())]);
        command.env("CONTAINERS_CONF", folder.path().join("containers.conf")).current_dir(&folder);
        let podman = Self { service: command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(), folder };
        until("Podman listens", || socket(podman.folder.path()).exists());
        podman
    }

    /// The value for `DOCKER_HOST`.
    pub fn host(&self) -> String {
        format!("unix://{}", socket(self.folder.path()).display())
    }

    /// The requests that the service has been sent, one to a line.
    pub fn requests(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

fn socket(folder: &Path) -> PathBuf {
    folder.join("podman.sock")
}

impl Drop for Podman {
    fn drop(&mut self) {
        let _ = self.service.kill();
        let _ = self.service.wait();
        remains::end_all(self.folder.path());
    }
}
