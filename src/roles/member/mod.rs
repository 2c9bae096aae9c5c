//! A controller's own etcd member: made by `--cluster-init` or `--join`, and run for as long as the controller is.

mod creation;
mod folder;
mod join;
mod process;
mod recovery;
mod upkeep;

use self::folder::HOW_TO_REPLACE;
use crate::credentials::random;
use crate::roles::data_folder;
use crate::roles::sealing;
use crate::server::access::{Authority, MemberCredentials};
use crate::store::Location;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use self::folder::{Folder, Note};
pub use self::process::Etcd;
use self::process::{Program, Start};
pub use self::recovery::recover;
pub use self::upkeep::Upkeep;
use crate::api::{Kind, check_name};
use crate::server::access::Peer;
use crate::store::{EtcdOptions, Key};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where the member comes from, if the data folder has none yet.
    pub origin: Option<Origin>,
    /// The default is `etcd` on the PATH.
    pub program: Option<PathBuf>,
    /// The default is made from the advertised address.
    pub name: Option<String>,
    /// By default they are the two after the controller's.
    pub client_port: Option<u16>,
    pub peer_port: Option<u16>,
}

#[derive(Clone, Debug)]
pub enum Origin {
    /// It is the first member, and takes over what the embedded store holds.
    Init,
    Join {
        server: String,
        token_file: PathBuf,
    },
}

/// Where the controller is.
pub struct Place<'a> {
    pub data_dir: &'a Path,
    pub listen: SocketAddr,
    pub advertise: &'a str,
}

pub struct Member {
    pub etcd: Etcd,
    pub connection: EtcdOptions,
    pub upkeep: Upkeep,
}

pub fn exists_in(data_dir: &Path) -> bool {
    Folder::of(data_dir).exists()
}

/// Starts the member of this data folder, and first makes it if there is none. Returns none if the controller has none,
/// and is not asked to make one.
pub async fn start(options: &Options, place: &Place<'_>, secrets_key: Option<&Key>) -> anyhow::Result<Option<Member>> {
    let folder = Folder::of(place.data_dir);
    // A controller that has lost its member must not begin an empty cluster in place of the one that it belongs to.
    let mark = place.data_dir.join("has-etcd-member");
    let has_records = folder.exists() || data_folder::store_file(place.data_dir).exists();
    ensure!(
        has_records || !mark.exists() || matches!(options.origin, Some(Origin::Join { .. })),
        "{} is missing; {HOW_TO_REPLACE}",
        folder.path().display()
    );
    if options.origin.is_none() && !folder.exists() {
        return Ok(None);
    }
    let program = Program::find(options.program.as_deref()).await?;
    let stored = folder.exists().then(|| folder.read_note()).transpose()?;
    let mut note = note(options, place, stored.as_ref())?;
    process::await_ports(&note).await?;
    match (&options.origin, &stored) {
        (Some(Origin::Init), None) => creation::create(&program, place.data_dir, &note, secrets_key).await?,
        (Some(Origin::Join { server, token_file }), _) if !folder.has_data() => {
            note.members = join::join(server, token_file, place.data_dir, &note, secrets_key).await?;
        }
        _ => ensure!(
            folder.has_data(),
            "{} has lost etcd's data; run `berth delete controller/{}`, and start this controller with --join",
            folder.path().display(),
            note.peer.name
        ),
    }
    ensure!(
        !folder.recovery_mark().exists(),
        "a recovery in this data folder has not finished; run `berth store recover` again"
    );
    folder.write_note(&note).await?;
    folder::write(&mark, String::new()).await?;
    creation::retire_embedded_store(place.data_dir)?;
    let connection = folder.connection(&note);
    let upkeep = Upkeep::new(connection.members()?, folder.clone(), note.peer.clone());
    let mut etcd = Etcd::run(&program, &folder, &note, Start::Existing);
    if etcd.during(follow_authority(&folder, &note, secrets_key)).await? {
        // etcd reads which CAs to trust only when it starts.
        etcd.stop().await;
        etcd = Etcd::run(&program, &folder, &note, Start::Existing);
    }
    Ok(Some(Member { etcd, connection, upkeep }))
}

/// Gives the member new certificates if the CA is being replaced, and returns whether it has.
async fn follow_authority(folder: &Folder, note: &Note, secrets_key: Option<&Key>) -> anyhow::Result<bool> {
    let store = Location::Etcd(folder.connection(note)).open().await?;
    let authority = Authority::open(&sealing::open(store, secrets_key.cloned()).await?).await?;
    if std::fs::read(folder.authority()).is_ok_and(|trusted| trusted == authority.pem.as_bytes()) {
        return Ok(false);
    }
    folder.write_credentials(&MemberCredentials::issue(&authority, note.peer.host().as_slice())?).await?;
    Ok(true)
}

fn note(options: &Options, place: &Place, stored: Option<&Note>) -> anyhow::Result<Note> {
    let port = |given: Option<u16>, step| {
        given.or(place.listen.port().checked_add(step)).context("give --etcd-client-port and --etcd-peer-port")
    };
    let (client_port, peer_port) = (port(options.client_port, 1)?, port(options.peer_port, 2)?);
    let (host, own_port) = place.advertise.rsplit_once(':').unwrap_or((place.advertise, ""));
    let name = match (stored.map(|stored| &stored.peer.name), &options.name) {
        (Some(stored), Some(given)) if stored != given => {
            bail!("this data folder belongs to controller/{stored}; leave out --name")
        }
        (Some(name), _) | (None, Some(name)) => name.clone(),
        (None, None) => default_name(host, own_port),
    };
    check_name(Kind::Node, &name)
        .map_err(|why| anyhow::anyhow!("the controller's name {why}; give one with --name"))?;
    let peer = Peer { name, address: place.advertise.into(), peer_url: format!("https://{host}:{peer_port}") };
    Ok(Note {
        members: stored.map_or_else(|| format!("{}={}", peer.name, peer.peer_url), |stored| stored.members.clone()),
        cluster: match stored {
            Some(stored) => stored.cluster.clone(),
            None => format!("{:x}", u64::from_le_bytes(random()?)),
        },
        client: SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), client_port),
        listen: SocketAddr::new(place.listen.ip(), peer_port),
        peer,
    })
}

fn default_name(host: &str, port: &str) -> String {
    let host = host.to_ascii_lowercase().replace([':', '_'], "-");
    let host = host.trim_matches(['[', ']', '-', '.']);
    if port == "7443" { host.into() } else { format!("{host}-{port}") }
}
