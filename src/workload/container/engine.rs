//! The connection to Docker or Podman, made when first needed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::errors::Error as ApiError;
use bollard::{API_DEFAULT_VERSION, Docker};
use tokio::sync::OnceCell;

use crate::workload::{Error, Result};

/// The timeout for calls that only read.
pub const QUICK: Duration = Duration::from_secs(20);
/// The timeout for calls that create, start, kill or delete, which wait on the engine's disk.
pub const SLOW: Duration = Duration::from_secs(120);
/// The timeout for a ping. An agent waits for one as it starts.
const GREETING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Engine {
    /// Overrides `DOCKER_HOST`.
    pub host: Option<String>,
    connection: OnceCell<Connection>,
}

struct Connection {
    client: Docker,
    /// Where the engine answered.
    address: String,
    brand: Brand,
    version: String,
}

/// Podman serves Docker's API, but not quite as Docker does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Brand {
    Docker,
    Podman,
}

impl Engine {
    async fn connection(&self) -> Result<&Connection> {
        self.connection.get_or_try_init(|| self.connect()).await
    }

    pub async fn client(&self) -> Result<&Docker> {
        Ok(&self.connection().await?.client)
    }

    pub async fn brand(&self) -> Result<Brand> {
        Ok(self.connection().await?.brand)
    }

    /// Whether the engine confines containers with SELinux.
    pub async fn uses_selinux(&self) -> Result<bool> {
        // The engine's answer is slow to come, so it is asked only on a machine that has SELinux.
        if !Path::new("/sys/fs/selinux/enforce").exists() {
            return Ok(false);
        }
        // Podman uses SELinux wherever there is one, and version 4.3 does not say so.
        if self.brand().await? == Brand::Podman {
            return Ok(true);
        }
        let about = call(QUICK, self.client().await?.info()).await;
        let options = about.map_err(|failure| failure.during("ask about SELinux"))?.security_options;
        Ok(options.iter().flatten().any(|option| option.starts_with("name=selinux")))
    }

    /// The engine's address, which is known once it has answered.
    pub fn address(&self) -> Option<&str> {
        self.connection.get().map(|connection| connection.address.as_str())
    }

    async fn connect(&self) -> Result<Connection> {
        let host = self.host.clone().or_else(|| std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()));
        let host = host.unwrap_or_else(usual_socket);
        let absent = |cause: String| {
            Error::Engine(format!(
                "no container engine answers at {host}: {cause}; start Docker or Podman, or set DOCKER_HOST"
            ))
        };
        let client = match host.split_once("://") {
            Some(("unix", _)) => Docker::connect_with_unix(&host, SLOW.as_secs(), API_DEFAULT_VERSION),
            Some(("tcp", _)) if std::env::var_os("DOCKER_TLS_VERIFY").is_none() => {
                Docker::connect_with_http(&host, SLOW.as_secs(), API_DEFAULT_VERSION)
            }
            _ => return Err(absent("only unix:// and tcp:// without TLS are supported".into())),
        };
        let client = client.map_err(|error| absent(causes(&error)))?;
        call(GREETING, client.ping()).await.map_err(|failure| absent(failure.message))?;
        // Podman asks the package manager about each of its helpers before it gives its version, which can take seconds.
        let client = call(QUICK, client.negotiate_version()).await.map_err(|failure| absent(failure.message))?;
        let about = call(QUICK, client.version()).await.map_err(|failure| absent(failure.message))?;
        let is_podman = about.components.iter().flatten().any(|component| component.name.contains("Podman"));
        let brand = if is_podman { Brand::Podman } else { Brand::Docker };
        Ok(Connection { client, address: host, brand, version: about.version.unwrap_or_default() })
    }

    /// The engine's name and version, if it answers now.
    pub async fn describe(&self) -> Option<String> {
        let Connection { client, brand, version, .. } = self.connection().await.ok()?;
        call(GREETING, client.ping()).await.ok()?;
        Some(format!("{brand:?} {version}"))
    }
}

fn usual_socket() -> String {
    let docker = PathBuf::from("/var/run/docker.sock");
    let own = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let rootless = own.iter().flat_map(|folder| [folder.join("docker.sock"), folder.join("podman/podman.sock")]);
    let mut sockets = rootless.chain([docker.clone(), "/run/podman/podman.sock".into()]);
    let usable = sockets.find(|socket| rustix::fs::access(socket, rustix::fs::Access::WRITE_OK).is_ok());
    format!("unix://{}", usable.unwrap_or(docker).display())
}

pub struct Failure {
    /// The engine's HTTP status. Without one it gave no answer, and the call may have taken effect.
    pub status: Option<u16>,
    pub message: String,
}

impl Failure {
    pub fn during(self, attempt: &str) -> Error {
        match self.status {
            Some(_) => Error::Failed(format!("cannot {attempt}: {}", self.message)),
            None => Error::Engine(format!("cannot {attempt}: the container engine did not answer: {}", self.message)),
        }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        match error {
            ApiError::DockerResponseServerError { status_code, message } => Self { status: Some(status_code), message },
            ApiError::DockerStreamError { error } => Self { status: Some(200), message: error },
            other => Self { status: None, message: causes(&other) },
        }
    }
}

fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

pub type Answer<T> = std::result::Result<T, Failure>;

pub async fn call<T>(limit: Duration, request: impl Future<Output = std::result::Result<T, ApiError>>) -> Answer<T> {
    let late = |_| Failure { status: None, message: format!("{} passed", humantime::format_duration(limit)) };
    Ok(tokio::time::timeout(limit, request).await.map_err(late)??)
}

/// Reads "no such thing" as `None`.
pub fn found<T>(answer: Answer<T>) -> Answer<Option<T>> {
    match answer {
        Err(Failure { status: Some(404), .. }) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn an_engine_that_is_slow_to_give_its_version_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("engine.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        std::thread::spawn(move || {
            let mut delay = GREETING + Duration::from_millis(500);
            for mut stream in listener.incoming().flatten() {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map_while(|it| it.ok().filter(|it| !it.is_empty())).collect();
                if head[0].contains("/version") {
                    std::thread::sleep(std::mem::take(&mut delay));
                }
                let body = r#"{"Version": "4.3.1", "ApiVersion": "1.41", "Components": [{"Name": "Podman Engine", "Version": ""}]}"#;
                let _ = write!(stream, "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            }
        });
        let engine = Engine { host: Some(format!("unix://{}", socket.display())), ..Engine::default() };
        assert_eq!(engine.describe().await.as_deref(), Some("Podman 4.3.1"));
    }
}
