//! Repository: a restic repository that keeps backups.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, DEFAULT_NAMESPACE, Keep, Key, Name, Repository, Timestamp, Wait, is_default};

/// One restic repository. It is initialised if it is empty, and the backups found in it appear as Backups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RepositorySpec {
    /// Any location that restic takes, such as `s3:https://HOST/BUCKET`. A path is a folder that every node sees.
    pub url: String,
    /// `namespace/name` of a Secret whose keys become restic's environment, such as `RESTIC_PASSWORD`.
    pub secret: Name,
    /// A container image that has restic. Without it, restic comes from the PATH of each node's agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Write nothing to it, as suits a second cluster that only restores.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Keep the cluster's own records there too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub records: Option<RecordsSchedule>,
    /// Changing it has the repository listed again, as `berth refresh` does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refreshed_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RecordsSchedule {
    /// Five cron fields, such as `30 3 * * *`, or six with seconds first.
    pub cron: String,
    /// An IANA name such as `Europe/Berlin`. The default is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    /// Which of them stay. Without it, all do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<Keep>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RepositoryStatus {
    pub observed_generation: u64,
    /// The last `url` at which a repository was found. Berth does not initialise another one there.
    #[serde(skip_serializing_if = "is_default")]
    pub opened: String,
    /// A digest of the settings under which it was last listed to its end.
    #[serde(skip_serializing_if = "is_default")]
    pub listed: Name,
    /// The last id of the part that has been listed, while a listing is under way.
    #[serde(skip_serializing_if = "is_default")]
    pub cursor: Name,
    /// How many rounds of upkeep have begun. A round lists, prunes and saves the records, as far as each is due.
    #[serde(skip_serializing_if = "is_default")]
    pub rounds: u64,
    /// A round is under way, so no backup or restore begins.
    #[serde(skip_serializing_if = "is_default")]
    pub in_upkeep: bool,
    /// A digest of the settings of the last round.
    #[serde(skip_serializing_if = "is_default")]
    pub tried: Name,
    /// Why the last round has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<super::Opaque>")]
    pub failure: Option<Wait>,
    /// How many rounds in a row have failed.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    /// A backup has filled it, and what that has left is removed in the next round.
    #[serde(skip_serializing_if = "is_default")]
    pub prune_due: bool,
    /// The records are to be saved in the next round.
    #[serde(skip_serializing_if = "is_default")]
    pub records_due: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_records_time: Option<Timestamp>,
    /// When the cluster's records were last saved there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_records_time: Option<Timestamp>,
    pub conditions: Conditions,
}

impl Repository {
    pub fn secret(&self) -> Key {
        Key::new(DEFAULT_NAMESPACE, "").resolve(&self.spec.secret)
    }
}

/// The folder that a repository's `url` names, if it is one.
pub fn folder_of_url(url: &str) -> Option<&str> {
    Some(url.strip_prefix("local:").unwrap_or(url)).filter(|path| path.starts_with('/'))
}
