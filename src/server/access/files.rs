//! The kubeconfig and the join token in a controller's data folder.

use crate::api::Name;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use tokio::sync::{Mutex, watch};

use super::Tokens;
use crate::credentials::{Bearer, JoinToken, write_private};

pub struct CredentialFiles {
    pub kubeconfig: PathBuf,
    pub join_token: PathBuf,
    /// Where the kubeconfig's user reaches this controller, as `host:port`.
    server: String,
    tokens: Arc<Tokens>,
    controllers: watch::Receiver<Vec<String>>,
    /// Keeps an older token from being written over a newer one.
    writing: Mutex<()>,
}

impl CredentialFiles {
    pub fn new(folder: &Path, server: String, tokens: Arc<Tokens>, controllers: watch::Receiver<Vec<String>>) -> Self {
        let kubeconfig = folder.join("kubeconfig");
        let join_token = folder.join("join-token");
        Self { kubeconfig, join_token, server, tokens, controllers, writing: Mutex::default() }
    }

    /// Brings both files up to date.
    pub async fn write(&self) -> anyhow::Result<JoinToken> {
        let _writing = self.writing.lock().await;
        let (admin, join) = self.tokens.standing().await?;
        let write = async |path: &Path, content| {
            write_private(path, content).await.with_context(|| format!("cannot write {}", path.display()))
        };
        let config = self.kubeconfig_for(&admin, None);
        let token = join.expose() + "\n";
        tokio::try_join!(write(&self.kubeconfig, config), write(&self.join_token, token))?;
        Ok(join)
    }

    /// Writes them again whenever a token or the list of controllers changes. It never returns.
    pub async fn keep_current(&self) {
        let mut tokens = self.tokens.changes();
        let mut controllers = self.controllers.clone();
        loop {
            if let Err(error) = self.write().await {
                tracing::error!("{error:#}; mend that, and restart the controller to have its credentials written");
            }
            tokio::select! {
                Ok(()) = tokens.changed() => {}
                Ok(()) = controllers.changed() => {}
                else => std::future::pending().await,
            }
        }
    }

    pub(super) fn kubeconfig_for(&self, bearer: &Bearer, namespace: Option<&Name>) -> String {
        // Values are written as JSON, which is valid YAML and quotes any character that an address may hold.
        let url = |address: &String| format!("https://{address}");
        let controllers = self.controllers.borrow();
        let others: BTreeSet<_> = controllers.iter().filter(|other| **other != self.server).map(url).collect();
        let server = json!(url(&self.server));
        let others = json!(others);
        let authority = BASE64_STANDARD.encode(&self.tokens.authority().pem);
        let user = json!(bearer.name());
        let namespace = namespace.map(|name| format!("\n    namespace: {}", json!(name))).unwrap_or_default();
        let token = bearer.expose();
        format!(
            "apiVersion: v1
kind: Config
current-context: berth
contexts:
- name: berth
  context:
    cluster: berth
    user: {user}{namespace}
clusters:
- name: berth
  cluster:
    server: {server}
    certificate-authority-data: {authority}
    extensions:
    - name: berth.dev/controllers
      extension:
        servers: {others}
users:
- name: {user}
  user:
    token: {token}
"
        )
    }
}
