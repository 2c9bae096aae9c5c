//! The flags that say which cluster and namespace a command is about.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::api::{DEFAULT_NAMESPACE, Name};
use crate::client::{self, Client, Config};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Cluster {
    /// The cluster's kubeconfig [default: that of `berth dev`]
    #[arg(long, global = true, env = "BERTH_CONFIG", value_name = "FILE", help_heading = "Cluster")]
    pub kubeconfig: Option<PathBuf>,
    /// The namespace [default: the kubeconfig's, else "default"]
    #[arg(short, long, global = true, help_heading = "Cluster")]
    pub namespace: Option<Name>,
}

pub struct Session {
    pub client: Client,
    pub namespace: Name,
}

impl Cluster {
    pub fn config(&self) -> client::Result<Config> {
        Config::find(self.kubeconfig.as_deref())
    }

    pub fn client(&self) -> client::Result<Client> {
        Client::new(&self.config()?)
    }

    pub fn session(&self) -> client::Result<Session> {
        let config = self.config()?;
        let named =
            [self.namespace.clone(), config.namespace.clone()].into_iter().flatten().find(|name| !name.is_empty());
        Ok(Session { client: Client::new(&config)?, namespace: named.unwrap_or(Name::new_static(DEFAULT_NAMESPACE)) })
    }
}

/// As with kubectl, these flags may stand before the command's name. Only the commands that call a cluster declare them.
pub fn after_command(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let mut at = 1;
    while let Some(flag) = arguments.get(at).map(|flag| flag.to_string_lossy()) {
        match flag.split_once('=').map_or((&*flag, 2), |(flag, _)| (flag, 1)) {
            ("--kubeconfig" | "--namespace" | "-n" | "--log-level" | "--log-format", words) => at += words,
            _ => {
                arguments[1..=at].rotate_right(1);
                break;
            }
        }
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cluster_flags_may_come_before_the_command() {
        let moved = |line: &str| after_command(line.split(' ').map(OsString::from).collect()).join(" ".as_ref());
        assert_eq!(moved("berth -n a --kubeconfig=k get jobs"), "berth get -n a --kubeconfig=k jobs");
        assert_eq!(moved("berth get -n a"), "berth get -n a");
        assert_eq!(moved("berth -n"), "berth -n");
    }
}
