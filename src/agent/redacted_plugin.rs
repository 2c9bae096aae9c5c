//! A connection to a plugin whose errors quote no secret that the plugin has been given.
//!
//! A plugin may quote more than the failed call carried: its own variables and files, or what an earlier call brought,
//! as when an unmount names the options of the mount.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::api::{CallError, ControllerCall, Fingerprint, MountFlags, PluginType, Reply, SecretData, Span};
use crate::csi::{NodeCall, Plugin, Stats};
use crate::redact::Redactor;

pub(super) struct RedactedPlugin {
    pub plugin: Arc<dyn Plugin>,
    pub secrets: Arc<PluginSecrets>,
}

/// What one run of a plugin has been given.
pub(super) struct PluginSecrets {
    own: Redactor,
    from_calls: Mutex<Redactor>,
}

impl PluginSecrets {
    pub fn new(own: Redactor) -> Self {
        Self { own, from_calls: Mutex::default() }
    }

    fn remember(&self, secret: &SecretData, mount_flags: &MountFlags) {
        let mut redactor = self.from_calls.lock();
        for value in secret.values() {
            redactor.add(value.expose());
        }
        redactor.add_mount_flags(mount_flags);
    }

    fn redact_text(&self, text: &str) -> String {
        self.from_calls.lock().redact(&self.own.redact(text))
    }

    fn redact(&self, error: CallError) -> CallError {
        let redact = |text: String| self.redact_text(&text);
        match error {
            CallError::Answered(code, text) => CallError::Answered(code, redact(text)),
            CallError::NoAnswer(text) => CallError::NoAnswer(redact(text)),
            not_sent @ CallError::NotSent(_) => not_sent,
        }
    }
}

#[async_trait]
impl Plugin for RedactedPlugin {
    async fn probe(&self, timeout: Span) -> Result<bool, CallError> {
        self.plugin.probe(timeout).await.map_err(|error| self.secrets.redact(error))
    }

    async fn fingerprint(&self, role: PluginType, timeout: Span) -> Result<Fingerprint, CallError> {
        self.plugin.fingerprint(role, timeout).await.map_err(|error| self.secrets.redact(error))
    }

    async fn controller(&self, call: &ControllerCall) -> Result<Reply, CallError> {
        self.secrets.remember(&call.secret, &call.mount_flags);
        self.plugin.controller(call).await.map_err(|error| self.secrets.redact(error))
    }

    async fn node(&self, call: &NodeCall) -> Result<Stats, CallError> {
        self.secrets.remember(&call.secret, &call.mount_flags);
        let stats = self.plugin.node(call).await.map_err(|error| self.secrets.redact(error))?;
        Ok(Stats { abnormal: stats.abnormal.map(|text| self.secrets.redact_text(&text)), ..stats })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Code, CsiAccessMode, DiskId, Sensitive, Shape, Strings, VolumeMode};
    use crate::csi::{NodeRequest, Stats};

    struct Talkative;

    fn failure<T>() -> Result<T, CallError> {
        Err(CallError::Answered(Code::Internal, "token own-token, key first-key, -o p%40ss".into()))
    }

    #[async_trait]
    impl Plugin for Talkative {
        async fn probe(&self, _: Span) -> Result<bool, CallError> {
            failure()
        }

        async fn fingerprint(&self, _: PluginType, _: Span) -> Result<Fingerprint, CallError> {
            failure()
        }

        async fn controller(&self, _: &ControllerCall) -> Result<Reply, CallError> {
            failure()
        }

        async fn node(&self, _: &NodeCall) -> Result<Stats, CallError> {
            failure()
        }
    }

    #[tokio::test]
    async fn an_error_quotes_neither_the_plugins_own_secrets_nor_those_of_an_earlier_call() {
        let mut own = Redactor::default();
        own.add("own-token");
        let plugin = RedactedPlugin { plugin: Arc::new(Talkative), secrets: Arc::new(PluginSecrets::new(own)) };
        let mut call = NodeCall {
            mount_group: None,
            request: NodeRequest::Stage,
            disk: DiskId::new("disk"),
            staging: None,
            shape: Shape { access_mode: CsiAccessMode::SingleNodeWriter, mode: VolumeMode::Filesystem, fs_type: None },
            mount_flags: vec![Sensitive::new("ro,password=p@ss")],
            secret: [("key".to_owned(), Sensitive::new("first-key"))].into(),
            context: Strings::new(),
            publish_context: Strings::new(),
            timeout: Span::seconds(1),
        };
        let clean = "Internal: token <redacted>, key <redacted>, -o <redacted>";
        assert_eq!(plugin.node(&call).await.unwrap_err().to_string(), clean);

        call.request = NodeRequest::Unstage;
        call.mount_flags.clear();
        call.secret.clear();
        assert_eq!(plugin.node(&call).await.unwrap_err().to_string(), clean);
        assert_eq!(plugin.probe(call.timeout).await.unwrap_err().to_string(), clean);
    }
}
