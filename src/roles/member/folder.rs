//! A member's files: etcd's data, its certificates, and a note of how it is run.
//!
//! A new member is prepared in a draft folder, and exists once that has been renamed.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::credentials::write_private;
use crate::server::access::{MemberCredentials, Peer};
use crate::store::EtcdOptions;

const FORMAT: u64 = 1;
pub const HOW_TO_REPLACE: &str = "if its files are damaged or lost, run `berth delete controller/NAME` through another \
    controller, and start this one with --join and an empty data folder; if there is no other, restore a backup";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    #[serde(flatten)]
    pub peer: Peer,
    /// Where it listens for its controller.
    pub client: SocketAddr,
    /// Where it listens for other members.
    pub listen: SocketAddr,
    /// The members when it was made, as etcd's `--initial-cluster`. etcd ignores this once it has data.
    pub members: String,
    /// Makes the id of the cluster that it has begun unique. etcd ignores this in a member that joins or has data.
    pub cluster: String,
}

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn of(data_dir: &Path) -> Self {
        Self(data_dir.join("etcd-member"))
    }

    /// Makes an empty draft, in place of any that a crash has left.
    pub fn draft(data_dir: &Path) -> anyhow::Result<Self> {
        let draft = Self(data_dir.join("etcd-member.draft"));
        let made = match fs::remove_dir_all(&draft.0) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => DirBuilder::new().mode(0o700).create(&draft.0),
        };
        made.with_context(|| format!("cannot make {}", draft.0.display()))?;
        Ok(draft)
    }

    /// Makes the draft the data folder's member.
    pub fn commit(self, data_dir: &Path) -> anyhow::Result<()> {
        let folder = Self::of(data_dir);
        let renamed = fs::rename(&self.0, &folder.0).and_then(|()| File::open(data_dir)?.sync_all());
        renamed.with_context(|| format!("cannot make {}", folder.0.display()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    /// etcd too goes by its log.
    pub fn has_data(&self) -> bool {
        self.data().join("member/wal").exists()
    }

    pub fn authority(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// The certificate and its key are one file, so that they are replaced together.
    pub fn identity(&self) -> PathBuf {
        self.0.join("member.pem")
    }

    pub fn recovery_mark(&self) -> PathBuf {
        self.0.join("recovering")
    }

    fn note(&self) -> PathBuf {
        self.0.join("member.json")
    }

    pub fn read_note(&self) -> anyhow::Result<Note> {
        let read = || parse(&fs::read(self.note())?);
        read().with_context(|| format!("cannot read {} ({HOW_TO_REPLACE})", self.note().display()))
    }

    pub async fn write_note(&self, note: &Note) -> anyhow::Result<()> {
        let mut stored = json!(note);
        stored["format"] = FORMAT.into();
        write(&self.note(), format!("{stored}\n")).await
    }

    pub async fn write_credentials(&self, credentials: &MemberCredentials) -> anyhow::Result<()> {
        // The CAs come last, since they show whether this has been done.
        write(&self.identity(), credentials.identity.expose().into()).await?;
        write(&self.authority(), credentials.authority.clone()).await
    }

    pub fn connection(&self, note: &Note) -> EtcdOptions {
        EtcdOptions {
            ca_file: Some(self.authority()),
            cert_file: Some(self.identity()),
            key_file: Some(self.identity()),
            ..EtcdOptions::new(vec![format!("https://{}", note.client)])
        }
    }
}

pub async fn write(path: &Path, content: String) -> anyhow::Result<()> {
    write_private(path, content).await.with_context(|| format!("cannot write {}", path.display()))
}

fn parse(bytes: &[u8]) -> anyhow::Result<Note> {
    let stored: Value = serde_json::from_slice(bytes)?;
    ensure!(
        stored["format"] == FORMAT,
        "it has format {}, and this berth reads {FORMAT}; use a newer berth",
        stored["format"]
    );
    Ok(serde_json::from_value(stored)?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_note_of_format_1_is_read_and_a_later_one_is_refused() {
        let stored = r#"{"format":1,"name":"a","address":"10.0.0.1:7443","peerUrl":"https://10.0.0.1:7445",
            "client":"127.0.0.1:7444","listen":"0.0.0.0:7445","members":"a=https://10.0.0.1:7445","cluster":"5e1f"}"#;
        assert_eq!(super::parse(stored.as_bytes()).unwrap().peer.host().unwrap(), "10.0.0.1");
        let later = super::parse(stored.replace(":1,", ":2,").as_bytes());
        assert!(later.unwrap_err().to_string().contains("use a newer berth"));
    }
}
