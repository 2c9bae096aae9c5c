//! The members of an etcd cluster that Berth runs itself.

use async_trait::async_trait;

use super::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub id: u64,
    /// Empty until the member has first started.
    pub name: String,
    pub peer_url: String,
    /// A member that does not vote is a learner: it gets a copy of the data, and counts towards no quorum.
    pub votes: bool,
}

/// etcd refuses a change that it finds unsafe just now with [`super::StoreError::Unavailable`].
#[async_trait]
pub trait Members: Send + Sync {
    async fn list(&self) -> Result<Vec<Member>>;

    async fn add_learner(&self, peer_url: &str) -> Result<()>;

    /// Fails until the learner has caught up.
    async fn promote(&self, id: u64) -> Result<()>;

    async fn remove(&self, id: u64) -> Result<()>;

    async fn set_peer_url(&self, id: u64, peer_url: &str) -> Result<()>;

    /// Gives the free space in the local member's file back, if there is much of it, and returns how many bytes that was.
    async fn defragment(&self) -> Result<u64>;
}
