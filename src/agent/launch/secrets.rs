//! Keeps the secrets that went into a launch out of the error that it ends in.

use secrecy::ExposeSecret;

use crate::api::{Sensitive, Task};
use crate::redact::Redactor;
use crate::workload::{Error, Launch};

#[derive(Default)]
pub(in crate::agent) struct LaunchSecrets {
    /// Each word of the command that holds a secret, as it was run and as it was typed, both in quotes.
    words: Vec<(Sensitive, String)>,
    values: Redactor,
}

impl LaunchSecrets {
    /// Secret files are left out: neither an engine nor a supervisor is told what is in them.
    pub fn of(task: &Task, launch: &Launch) -> Self {
        let mut secrets = Self::default();
        let is_from_whole_secret =
            |name: &String| !task.env_from.is_empty() && !task.env.contains_key(name) && !name.starts_with("BERTH_");
        let secret_variables =
            launch.env.iter().filter(|(name, _)| task.secret_env.contains_key(*name) || is_from_whole_secret(name));
        let values: Vec<&String> = secret_variables.map(|(_, value)| value).collect();
        for value in &values {
            secrets.values.add(value);
        }
        if let Some(credentials) = launch.image.as_ref().and_then(|image| image.credentials.as_ref()) {
            secrets.values.add(credentials.password.expose_secret());
        }
        let typed_words = task.command.iter().chain(&task.args);
        for (typed, run) in typed_words.zip(launch.command.iter().chain(&launch.args)) {
            if typed != run && values.iter().any(|value| run.contains(value.as_str())) {
                secrets.words.push((Sensitive::new(format!("{run:?}")), format!("{typed:?}")));
            }
        }
        secrets
    }

    pub fn redact(&self, error: Error) -> Error {
        let redact = |mut text: String| {
            for (run, typed) in &self.words {
                text = text.replace(run.expose(), typed);
            }
            self.values.redact(&text)
        };
        match error {
            Error::Engine(text) => Error::Engine(redact(text)),
            Error::Image(text) => Error::Image(redact(text)),
            Error::Failed(text) => Error::Failed(redact(text)),
            // It names a file of the node, and nothing of the launch.
            unreadable @ Error::Unreadable(_) => unreadable,
        }
    }
}
