//! Changes to etcd's membership, and the care of one member's file.

use std::time::Duration;

use async_trait::async_trait;
use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Compare, CompareOp, MemberAddOptions, PutOptions, StatusResponse, Txn, TxnOp,
};
use tokio::time::timeout;

use super::connection::Connection;
use crate::store::{EtcdOptions, Member, Members, Result, StoreError};

/// Less free space than this is not worth the pause of a defragmentation.
const WORTH_FREEING: i64 = 32 << 20;
/// A member serves nothing while it is defragmented, so the others wait this long for their turns.
const TURN_SECONDS: i64 = 120;

pub struct EtcdMembers {
    connection: Connection,
    turn_key: String,
}

impl EtcdMembers {
    /// The only endpoint must be the local member's.
    pub fn new(options: &EtcdOptions) -> Result<Self> {
        let turn_key = format!("{}/defragmenting", options.prefix);
        Ok(Self { connection: Connection::new(options, turn_key.clone())?, turn_key })
    }

    async fn status(&self) -> Result<StatusResponse> {
        self.connection.repeatable(|mut member| async move { member.maintenance.status().await }).await
    }

    async fn take_turn(&self) -> Result<bool> {
        let key = self.turn_key.as_str();
        let taken = self.connection.write(|mut member| async move {
            let lease = member.lease.grant(TURN_SECONDS, None).await?.id();
            let is_free = Compare::create_revision(key, CompareOp::Equal, 0);
            let take = TxnOp::put(key, "", Some(PutOptions::new().with_lease(lease)));
            member.kv.txn(Txn::new().when([is_free]).and_then([take])).await
        });
        match taken.await {
            // Past its quota etcd takes no write, so there is no service to spare.
            Err(StoreError::Full(_)) => Ok(true),
            taken => Ok(taken?.succeeded()),
        }
    }
}

#[async_trait]
impl Members for EtcdMembers {
    async fn list(&self) -> Result<Vec<Member>> {
        let listed = self.connection.repeatable(|mut member| async move { member.cluster.member_list().await }).await?;
        let member = |it: &etcd_client::Member| Member {
            id: it.id(),
            name: it.name().into(),
            peer_url: it.peer_urls().first().cloned().unwrap_or_default(),
            votes: !it.is_learner(),
        };
        Ok(listed.members().iter().map(member).collect())
    }

    async fn add_learner(&self, peer_url: &str) -> Result<()> {
        let added = self.connection.write(|mut member| async move {
            member.cluster.member_add([peer_url.to_owned()], Some(MemberAddOptions::new().with_is_learner())).await
        });
        added.await.map(drop)
    }

    async fn promote(&self, id: u64) -> Result<()> {
        self.connection.write(|mut member| async move { member.cluster.member_promote(id).await }).await.map(drop)
    }

    async fn remove(&self, id: u64) -> Result<()> {
        self.connection.write(|mut member| async move { member.cluster.member_remove(id).await }).await.map(drop)
    }

    async fn set_peer_url(&self, id: u64, peer_url: &str) -> Result<()> {
        let updated = self
            .connection
            .write(|mut member| async move { member.cluster.member_update(id, [peer_url.to_owned()]).await });
        updated.await.map(drop)
    }

    async fn defragment(&self) -> Result<u64> {
        let before = self.status().await?;
        let free = before.db_size() - before.raft_used_db_size();
        if free < WORTH_FREEING.max(before.db_size() / 2) || !self.take_turn().await? {
            return Ok(0);
        }
        let mut maintenance = self.connection.member().await?.maintenance;
        let failed = |why: String| StoreError::Unavailable(format!("cannot defragment etcd: {why}"));
        let done = timeout(Duration::from_secs(TURN_SECONDS.unsigned_abs()), maintenance.defragment()).await;
        done.map_err(|_| failed("no answer in time".into()))?.map_err(|error| failed(error.to_string()))?;
        // etcd refuses writes after a member has passed its quota, until that member's alarm is cleared.
        let mut own_alarm = AlarmOptions::new();
        own_alarm.with_member(before.header().map_or(0, |header| header.member_id()));
        let cleared = self.connection.repeatable(|mut member| {
            let own_alarm = own_alarm.clone();
            async move { member.maintenance.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(own_alarm)).await }
        });
        cleared.await?;
        Ok((before.db_size() - self.status().await?.db_size()).max(0).unsigned_abs())
    }
}
