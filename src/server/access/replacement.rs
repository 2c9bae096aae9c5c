//! Takes the replacement of the CA one step further, once everyone who must has taken the last.

use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use serde::Deserialize;

use super::authority::{Authority, Stage};
use crate::api::{Feature, Need};
use crate::server::ApiError;
use crate::server::admission::check_needs;
use crate::server::audit::{Action, Subject, Witness};
use crate::server::authorise::{Caller, Target, Verb, authorise};
use crate::server::streams::Streams;
use crate::store::{Store, StoreError, Txn, Write};
use crate::words::listed;

pub const AUTHORITY_PATH: &str = "/berth/v1/authority";
/// Followed by a controller's address: the CAs that it has started with.
const IN_USE: &str = "authority-in-use/";

pub fn routes(streams: Arc<Streams>) -> Router {
    Router::new().route(AUTHORITY_PATH, post(advance)).with_state(streams)
}

/// Notes which step this controller has taken.
pub async fn note_start(store: &dyn Store, address: &str, authority: &Authority) -> Result<(), StoreError> {
    if authority.stage != Stage::OneAuthority {
        let writes = vec![Write::Put { key: format!("{IN_USE}{address}"), value: authority.spelled_pins().into() }];
        // With no guard, it cannot conflict.
        let _ = store.commit(Txn { guards: Vec::new(), writes }).await?;
    }
    Ok(())
}

#[derive(Deserialize)]
struct Asked {
    #[serde(default)]
    force: bool,
}

async fn advance(
    State(streams): State<Arc<Streams>>,
    Extension(caller): Extension<Caller>,
    Extension(witness): Extension<Witness>,
    Query(asked): Query<Asked>,
    request: Request,
) -> Result<Response, ApiError> {
    authorise(&caller, Verb::Write, Target::Cluster)?;
    // Only the leader knows which nodes have linked.
    if let Some(leader) = streams.hub.leader_elsewhere().await {
        return streams.forward(&leader, request).await;
    }
    let store = streams.cluster.store().as_ref();
    let need = Need { feature: Feature::SecondAuthority, action: "replacing the CA".into() };
    check_needs(store, vec![need.clone()]).await?;
    let authority = Authority::open(store).await?;
    if authority.stage != Stage::OneAuthority {
        check_controllers(store, &authority, asked.force).await?;
    }
    if authority.stage == Stage::NextIsTrusted && !asked.force {
        check_nodes(&streams, &need)?;
    }
    let stage =
        authority.advance(store).await?.ok_or_else(|| ApiError::conflict("someone else has just taken this step"))?;
    witness.note(Action::Update, &Subject::named("ca")).await;
    Ok(Json(stage).into_response())
}

async fn check_controllers(store: &dyn Store, authority: &Authority, may_be_down: bool) -> Result<(), ApiError> {
    let mut addresses = store.candidates().borrow().clone();
    // One with an etcd member of its own could not rejoin if it missed a step.
    if !may_be_down {
        addresses.extend(super::controllers::Peer::registered(store).await?.into_iter().map(|peer| peer.address));
    }
    for address in addresses {
        if store.get(&format!("{IN_USE}{address}")).await?.is_none_or(|entry| entry.value != authority.spelled_pins()) {
            return Err(ApiError::conflict(format_args!(
                "the controller at {address} has not been restarted since the last step; do that, or pass --force if it is gone"
            )));
        }
    }
    Ok(())
}

/// A node learns of the next CA when it links, and the leader's restart has ended every earlier link.
fn check_nodes(streams: &Streams, need: &Need) -> Result<(), ApiError> {
    let view = streams.cluster.view();
    let joined = view.nodes.iter().filter(|node| !node.status.identity.is_empty());
    let behind: Vec<_> = joined
        .filter(|node| !streams.hub.is_linked(node.name()) || need.check_agent(node).is_err())
        .map(|node| node.reference())
        .take(20)
        .collect();
    match behind.is_empty() {
        true => Ok(()),
        false => Err(ApiError::conflict(format_args!(
            "{} may not know the next CA, being away or of an older release; mend that, or pass --force and let them join again",
            listed(behind)
        ))),
    }
}
