//! What a controller does for its member while it runs. Compaction is the leader's work, as with any etcd.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::folder::Folder;
use crate::api::Size;
use crate::server::access::{Authority, MemberCredentials, Peer};
use crate::store::{Members, Store};

const LOOK_FOR_LEARNERS: Duration = Duration::from_secs(1);
const CONSIDER_DEFRAGMENTING: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

pub struct Upkeep {
    pub members: Arc<dyn Members>,
    folder: Folder,
    peer: Peer,
}

impl Upkeep {
    pub(super) fn new(members: Arc<dyn Members>, folder: Folder, peer: Peer) -> Self {
        Self { members, folder, peer }
    }

    /// Never returns.
    pub async fn run(self, store: Arc<dyn Store>, authority: Arc<Authority>) {
        while let Err(error) = self.announce(&*store, &authority).await {
            warn!("cannot tell the other controllers where this one is: {error:#}; trying again");
            sleep(RETRY).await;
        }
        tokio::join!(self.promote_learners(), self.defragment());
    }

    /// The controller may have been started with another address.
    async fn announce(&self, store: &dyn Store, authority: &Authority) -> anyhow::Result<()> {
        self.peer.register(store).await?;
        let members = self.members.list().await?;
        if let Some(own) = members.iter().find(|it| it.name == self.peer.name && it.peer_url != self.peer.peer_url) {
            self.folder.write_credentials(&MemberCredentials::issue(authority, self.peer.host().as_slice())?).await?;
            self.members.set_peer_url(own.id, &self.peer.peer_url).await?;
            info!("the etcd member has moved from {} to {}", own.peer_url, self.peer.peer_url);
        }
        Ok(())
    }

    /// Every controller tries, so a join goes on whichever of them is up. etcd refuses until the learner has caught up.
    async fn promote_learners(&self) {
        loop {
            let members = self.members.list().await.unwrap_or_default();
            for learner in members.iter().filter(|member| !member.votes && !member.name.is_empty()) {
                if self.members.promote(learner.id).await.is_ok() {
                    info!("the member of controller/{} has caught up, and now votes", learner.name);
                }
            }
            sleep(LOOK_FOR_LEARNERS).await;
        }
    }

    async fn defragment(&self) {
        loop {
            sleep(CONSIDER_DEFRAGMENTING).await;
            match self.members.defragment().await {
                Ok(0) => {}
                Ok(freed) => info!("defragmented etcd, which has freed {}", Size::from_bytes(freed).rounded()),
                Err(error) => warn!("{error}"),
            }
        }
    }
}
