//! Lists the controllers, and adds and removes those that run their own etcd members.

use crate::server::audit::{Action, Subject, Witness};
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::routing::{delete, get};
use axum::{Extension, Json, Router};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::Authority;
use super::certificate::MemberCredentials;
use super::routes::{SMALL_BODY_BYTES, small_body};
use crate::api::{Kind, check_name};
use crate::cache::Cluster;
use crate::server::ApiError;
use crate::server::authorise::{Caller, Target, Verb, authorise};
use crate::store::{Member, Members, Store, StoreError, Txn, Write};

pub const CONTROLLERS_PATH: &str = "/berth/v1/controllers";
/// etcd does not know which controller a member belongs to, so that is kept here, under the member's peer URL.
const REGISTER: &str = "controllers/";
/// More voters make writes slower, and etcd is not tested with more.
const MOST_MEMBERS: usize = 7;

/// A controller with its member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub name: String,
    /// Where agents reach the controller, as `host:port`.
    pub address: String,
    /// Where other members reach its member. Empty if Berth does not run the etcd.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub peer_url: String,
}

impl Peer {
    pub fn host(&self) -> Option<String> {
        let url = self.peer_url.parse::<http::Uri>().ok().filter(|url| url.scheme_str() == Some("https"))?;
        let is_plain = url.port().is_some() && self.peer_url == format!("https://{}", url.authority()?);
        Some(url.host().filter(|_| is_plain)?.trim_matches(['[', ']']).to_owned())
    }

    /// It may include one whose join has failed.
    pub(super) async fn registered(store: &dyn Store) -> Result<Vec<Self>, StoreError> {
        let pages: Vec<_> = store.list(REGISTER).try_collect().await?;
        Ok(pages
            .iter()
            .flat_map(|page| &page.entries)
            .filter_map(|entry| serde_json::from_slice(&entry.value).ok())
            .collect())
    }

    pub async fn register(&self, store: &dyn Store) -> Result<(), StoreError> {
        let (key, value) = (format!("{REGISTER}{}", self.peer_url), serde_json::to_vec(self).unwrap_or_default());
        if store.get(&key).await?.is_none_or(|stored| stored.value != value) {
            let writes = vec![Write::Put { key, value: value.into() }];
            // With no guard, it cannot conflict.
            let _ = store.commit(Txn { guards: Vec::new(), writes }).await?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerStatus {
    /// It serves, and its member votes.
    Ready,
    /// Its member has not caught up yet.
    Joining,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    #[serde(flatten)]
    pub peer: Peer,
    pub status: PeerStatus,
    pub leads: bool,
    #[serde(skip)]
    member: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// The addresses of those that serve, the leader first.
    pub controllers: Vec<String>,
    /// Absent from the answer of release 1.
    #[serde(default)]
    pub items: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Application {
    #[serde(flatten)]
    pub peer: Peer,
    /// The fingerprint of its `--secrets-key-file`, if it has one.
    pub secrets_key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Acceptance {
    pub credentials: MemberCredentials,
    /// etcd's `--initial-cluster`.
    pub members: String,
}

#[derive(Clone)]
pub struct Controllers {
    pub cluster: Arc<Cluster>,
    pub authority: Arc<Authority>,
    /// Absent unless this controller runs an etcd member.
    pub members: Option<Arc<dyn Members>>,
    pub secrets_key: Option<String>,
}

impl Controllers {
    pub fn routes(self) -> Router {
        Router::new()
            .route(CONTROLLERS_PATH, get(list).post(add).layer(DefaultBodyLimit::max(SMALL_BODY_BYTES)))
            .route(&format!("{CONTROLLERS_PATH}/{{name}}"), delete(remove))
            .with_state(self)
    }

    fn own_members(&self) -> Result<&dyn Members, ApiError> {
        self.members.as_deref().ok_or_else(|| {
            ApiError::unprocessable(match self.cluster.store().shared() {
                true => "this cluster uses an etcd of your own; start or stop a controller with the same --etcd",
                false => {
                    "this cluster has one controller on the embedded store; restart that with --cluster-init first"
                }
            })
        })
    }

    async fn listing(&self) -> Result<Listing, StoreError> {
        let store = self.cluster.store();
        let controllers = store.candidates().borrow().clone();
        let listed = |peer: Peer, member: Option<&Member>| Listed {
            status: match member {
                Some(member) if !member.votes => PeerStatus::Joining,
                _ if controllers.contains(&peer.address) => PeerStatus::Ready,
                _ => PeerStatus::Down,
            },
            leads: controllers.first() == Some(&peer.address),
            member: member.map_or(0, |member| member.id),
            peer,
        };
        let mut items: Vec<_> = match &self.members {
            None => {
                let peer =
                    |address: &String| Peer { name: address.clone(), address: address.clone(), ..Peer::default() };
                controllers.iter().map(|address| listed(peer(address), None)).collect()
            }
            Some(members) => {
                let known = Peer::registered(store.as_ref()).await?;
                let peer = |member: &Member| {
                    let unknown = || Peer {
                        name: format!("{:x}", member.id),
                        peer_url: member.peer_url.clone(),
                        ..Peer::default()
                    };
                    known.iter().find(|peer| peer.peer_url == member.peer_url).cloned().unwrap_or_else(unknown)
                };
                members.list().await?.iter().map(|member| listed(peer(member), Some(member))).collect()
            }
        };
        items.sort_by(|a, b| a.peer.name.cmp(&b.peer.name));
        Ok(Listing { controllers, items })
    }
}

async fn list(
    State(shared): State<Controllers>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Listing>, ApiError> {
    authorise(&caller, Verb::Read, Target::Cluster)?;
    Ok(Json(shared.listing().await?))
}

/// Adds a learner, which does not count towards the quorum until it has caught up. Asking again does no harm.
async fn add(
    State(shared): State<Controllers>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
    request: Request,
) -> Result<Json<Acceptance>, ApiError> {
    authorise(&caller, Verb::AddController, Target::Cluster)?;
    let Application { peer, secrets_key } = small_body(request).await?;
    let members = shared.own_members()?;
    check_name(Kind::Node, &peer.name).map_err(ApiError::bad_request)?;
    let host = peer.host().ok_or_else(|| ApiError::bad_request("peerUrl must be like https://HOST:PORT"))?;
    // Once its member votes, a controller that cannot read the store would count against the quorum.
    if secrets_key != shared.secrets_key {
        return Err(ApiError::unprocessable(
            "every controller needs the same --secrets-key-file, or none may have one",
        ));
    }
    let credentials = MemberCredentials::issue(&shared.authority, &[host]).map_err(ApiError::bad_request)?;
    let listing = shared.listing().await?;
    let is_added = check_addition(&listing.items, &members.list().await?, &peer).map_err(ApiError::conflict)?;
    peer.register(shared.cluster.store().as_ref()).await?;
    if !is_added {
        members.add_learner(&peer.peer_url).await?;
        tracing::info!("controller/{} at {} is joining", peer.name, peer.address);
        witness.note(Action::Create, &Subject::named(format!("controller/{}", peer.name))).await;
    }
    let entry = |it: &Listed| format!("{}={}", it.peer.name, it.peer.peer_url);
    let members: Vec<_> = shared.listing().await?.items.iter().map(entry).collect();
    Ok(Json(Acceptance { credentials, members: members.join(",") }))
}

/// Returns whether the member has been added already, and has yet to start.
fn check_addition(listed: &[Listed], members: &[Member], new: &Peer) -> Result<bool, String> {
    let is_in_the_way =
        |it: &&Listed| it.peer.name == new.name || it.peer.peer_url == new.peer_url || it.peer.address == new.address;
    let is_unstarted = |it: &Listed| members.iter().any(|member| member.id == it.member && member.name.is_empty());
    match listed.iter().find(is_in_the_way) {
        Some(old) if old.peer == *new && is_unstarted(old) => Ok(true),
        Some(Listed { peer: Peer { name, address, .. }, .. }) => Err(format!(
            "controller/{name} at {address} has the same name or address; to replace it, first run \
             `berth delete controller/{name}`"
        )),
        None if listed.len() >= MOST_MEMBERS => Err(format!("a cluster has at most {MOST_MEMBERS} controllers")),
        None => Ok(false),
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Removal {
    dry_run: Option<String>,
}

async fn remove(
    State(shared): State<Controllers>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
    Path(name): Path<String>,
    axum::extract::Query(removal): axum::extract::Query<Removal>,
) -> Result<Json<Listed>, ApiError> {
    authorise(&caller, Verb::Write, Target::Cluster)?;
    let members = shared.own_members()?;
    let items = shared.listing().await?.items;
    let leaving = items.iter().find(|it| it.peer.name == name);
    let leaving = leaving.ok_or_else(|| ApiError::missing(format_args!("controller {name:?} not found")))?;
    let has_watchdogs = shared.cluster.view().fence_policies.iter().any(|policy| policy.spec.arms_watchdogs());
    check_removal(&items, leaving, has_watchdogs)
        .map_err(|why| ApiError::conflict(format_args!("controller/{name} was not removed: {why}")))?;
    if removal.dry_run.is_none() {
        // This controller may be the one that goes, so the entry is made first.
        witness.note(Action::Delete, &Subject::named(format!("controller/{name}"))).await;
        members.remove(leaving.member).await?;
        // This fails if the member was this controller's own. An entry that stays only names a controller that is gone.
        let writes = vec![Write::Delete { key: format!("{REGISTER}{}", leaving.peer.peer_url) }];
        let forgotten = shared.cluster.store().commit(Txn { guards: Vec::new(), writes });
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), forgotten).await;
    }
    Ok(Json(leaving.clone()))
}

fn check_removal(all: &[Listed], leaving: &Listed, has_watchdogs: bool) -> Result<(), String> {
    let others = || all.iter().filter(|it| it.member != leaving.member);
    let voters = others().filter(|it| it.status != PeerStatus::Joining).count();
    let ready = others().filter(|it| it.status == PeerStatus::Ready).count();
    match leaving.status {
        PeerStatus::Joining => Ok(()),
        _ if voters == 0 => Err("it is the last one".into()),
        _ if ready * 2 <= voters => Err(format!(
            "only {ready} of the other {voters} serve, so the quorum would be lost; first remove or start those that are down"
        )),
        _ if voters == 1 && has_watchdogs => {
            Err("watchdogs would depend on a single controller; first run `berth disarm`".into())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::PeerStatus::{Down, Joining, Ready};
    use super::*;

    #[test]
    fn a_removal_must_leave_a_quorum_that_serves() {
        let first_may_go = |statuses: &[PeerStatus], has_watchdogs| {
            let listed = |(status, member): (&PeerStatus, u64)| Listed {
                peer: Peer::default(),
                status: *status,
                leads: false,
                member,
            };
            let all: Vec<_> = statuses.iter().zip(1..).map(listed).collect();
            check_removal(&all, &all[0], has_watchdogs).is_ok()
        };
        for allowed in [&[Ready, Ready, Ready][..], &[Down, Ready, Ready], &[Ready, Ready], &[Joining, Ready]] {
            assert!(first_may_go(allowed, false), "{allowed:?}");
        }
        for refused in [&[Ready][..], &[Ready, Ready, Down], &[Ready, Joining], &[Ready, Ready, Ready, Down, Down]] {
            assert!(!first_may_go(refused, false), "{refused:?}");
        }
        assert!(!first_may_go(&[Ready, Ready], true) && first_may_go(&[Down, Ready, Ready], true));
    }
}
