//! Finding and reading a kubeconfig.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::{Error, Result};
use crate::api::{Name, Sensitive};
use crate::{credentials, yaml};

/// Where a cluster is, and how to prove who is calling.
#[derive(Clone, Debug)]
pub struct Config {
    /// Controllers as `host:port`, in the order to try them.
    pub servers: Vec<String>,
    /// The cluster's CA certificates, in PEM.
    pub authority: Vec<u8>,
    /// The name to expect in a controller's certificate.
    pub server_name: String,
    pub token: Sensitive,
    /// The context's namespace.
    pub namespace: Option<Name>,
}

/// Where `berth dev` keeps its cluster unless told otherwise.
pub fn default_data_dir() -> Option<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(absolute("XDG_DATA_HOME").or_else(|| Some(absolute("HOME")?.join(".local/share")))?.join("berth/dev"))
}

impl Config {
    /// Reads `path`, or else the kubeconfig of `berth dev`.
    pub fn find(path: Option<&Path>) -> Result<Self> {
        let of_dev = || default_data_dir().map(|folder| folder.join("kubeconfig")).filter(|path| path.exists());
        let path = path.map(Path::to_path_buf).or_else(of_dev).ok_or_else(|| {
            Error::Config("no cluster is known: pass --kubeconfig, set BERTH_CONFIG, or start `berth dev`".into())
        })?;
        Self::load(&path)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let document = read(path).and_then(|bytes| yaml::to_json(&bytes).map_err(|error| error.to_string()));
        document
            .and_then(|document| Self::from_document(&document, path))
            .map_err(|fault| Error::Config(format!("cannot use the kubeconfig {}: {fault}", path.display())))
    }

    fn from_document(document: &Value, path: &Path) -> Result<Self, String> {
        let context = named(document, "context", &document["current-context"]).unwrap_or(&Value::Null);
        let cluster = named(document, "cluster", &context["cluster"]).ok_or("it has no cluster for its context")?;
        let user = named(document, "user", &context["user"]).ok_or("it has no user for its context")?;
        let beside = |file: &str| read(&path.with_file_name("").join(file)).map_err(|error| format!("{file}: {error}"));
        let authority =
            match (cluster["certificate-authority-data"].as_str(), cluster["certificate-authority"].as_str()) {
                (Some(data), _) => {
                    BASE64_STANDARD.decode(data).map_err(|_| "certificate-authority-data is not base64")?
                }
                (None, Some(file)) => beside(file)?,
                (None, None) => return Err("its cluster has no certificate-authority-data".into()),
            };
        let token = match (user["token"].as_str(), user["tokenFile"].as_str()) {
            (Some(token), _) => Sensitive::new(token),
            (None, Some(file)) => Sensitive::new(String::from_utf8_lossy(&beside(file)?).trim()),
            (None, None) => return Err("its user has no token".into()),
        };
        let mut servers = vec![address(&cluster["server"])?];
        let mut extensions = cluster["extensions"].as_array().into_iter().flatten();
        let peers = extensions.find(|extension| extension["name"] == "berth.dev/controllers");
        for peer in peers.and_then(|peers| peers["extension"]["servers"].as_array()).into_iter().flatten() {
            servers.extend(Some(address(peer)?).filter(|peer| !servers.contains(peer)));
        }
        let server_name = cluster["tls-server-name"].as_str().unwrap_or(credentials::SERVER_NAME).into();
        Ok(Self { servers, authority, server_name, token, namespace: context["namespace"].as_str().map(Name::from) })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    use std::io::Read;
    const MAX_BYTES: u64 = 16 << 20;
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path);
    file.and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)).map_err(|error| error.to_string())?;
    Ok(bytes)
}

/// The entry of `clusters`, `users` or `contexts` that has this name, or the first if none is asked for.
fn named<'a>(document: &'a Value, what: &str, name: &Value) -> Option<&'a Value> {
    let is_any = name.is_null() || name == "";
    document[format!("{what}s")].as_array()?.iter().find(|entry| is_any || entry["name"] == *name)?.get(what)
}

fn address(url: &Value) -> Result<String, String> {
    let url = url.as_str().unwrap_or_default();
    let uri = url.parse::<http::Uri>().ok().filter(|uri| uri.scheme_str().is_none_or(|scheme| scheme == "https"));
    let address = uri.and_then(|uri| Some(format!("{}:{}", uri.host()?, uri.port_u16().unwrap_or(443))));
    address.ok_or_else(|| format!("the server {url:?} is not like https://host:7443"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_CLUSTERS: &str = "
        current-context: b
        contexts: [{name: a, context: {cluster: a, user: a}}, {name: b, context: {cluster: b, user: b, namespace: n}}]
        users: [{name: a, user: {token: one}}, {name: b, user: {token: two}}]
        clusters:
          - {name: a, cluster: {server: 'https://a:1', certificate-authority-data: YQ==}}
          - name: b
            cluster:
              server: https://b/
              certificate-authority-data: Yg==
              extensions: [{name: berth.dev/controllers, extension: {servers: ['https://[::1]:3', 'https://b:443']}}]";

    #[test]
    fn the_current_context_comes_first_and_then_its_other_controllers() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config"), TWO_CLUSTERS).unwrap();
        let config = Config::load(&folder.path().join("config")).unwrap();
        assert_eq!(config.servers, ["b:443", "[::1]:3"]);
        assert_eq!((config.token.expose(), config.namespace.as_deref()), ("two", Some("n")));
    }

    #[test]
    fn a_token_is_never_sent_in_the_clear() {
        assert!(address(&"http://b:1".into()).is_err());
    }
}
