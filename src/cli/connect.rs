//! The flags that say which cluster and namespace a command is about.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::api::Name;
use crate::client::{self, Client, Config};
use crate::manifest::Namespace;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Cluster {
    /// The cluster's kubeconfig [default: that of `berth dev`]
    #[arg(long, global = true, env = "BERTH_CONFIG", value_name = "FILE", help_heading = "Cluster")]
    pub kubeconfig: Option<PathBuf>,
    /// The namespace [default: the kubeconfig's, else "default"]
    #[arg(short, long, global = true, help_heading = "Cluster")]
    pub namespace: Option<Name>,
    #[arg(skip)]
    loaded: OnceLock<Config>,
}

pub struct Session {
    pub client: Client,
    pub namespace: Name,
}

impl Cluster {
    /// The kubeconfig. It is read only once, because its path may be a pipe.
    pub fn config(&self) -> client::Result<&Config> {
        match self.loaded.get() {
            Some(config) => Ok(config),
            None => Config::find(self.kubeconfig.as_deref()).map(|config| self.loaded.get_or_init(|| config)),
        }
    }

    pub fn client(&self) -> client::Result<Client> {
        Ok(Client::new(self.config()?)?.with_warnings(warn_once))
    }

    pub fn session(&self) -> client::Result<Session> {
        Ok(Session { client: self.client()?, namespace: self.for_manifests().name })
    }

    /// The namespace for manifests that name none. This works without a kubeconfig, so that a fault in a manifest is
    /// reported before a missing kubeconfig is.
    pub fn for_manifests(&self) -> Namespace {
        Namespace::new(self.namespace.clone(), self.config().ok().and_then(|config| config.namespace.clone()))
    }
}

/// Prints each warning only once, because a repeated call, such as a write after its dry run, gets the same one again.
pub fn warn_once(warning: &str) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if GIVEN.lock().insert(warning.into()) {
        crate::cli::terminal::out::warn(warning);
    }
}
