//! Lists, whole or in chunks.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::json;

use super::error::{ApiError, Result};
use super::filter::Filter;
use super::present::{Form, JSON, LIST_END};
use super::request::Call;
use super::watch::Position;
use crate::api::{Key, Object, Revision, Timestamp};
use crate::cache::Cluster;

/// A long answer is serialised this much at a time, as its reader takes it.
pub const PIECE_BYTES: usize = 64 << 10;

/// A later chunk shows its records as they are then, and carries the first chunk's version. A watch from that version
/// therefore misses nothing, and a `continue` token never expires.
pub async fn serve(cluster: &Cluster, filter: Filter, call: &Call) -> Result<Response> {
    let resumed =
        Some(&call.query.r#continue).filter(|token| !token.is_empty()).map(|token| read_token(token)).transpose()?;
    // As in Kubernetes, version 0 accepts a stale answer, so such a list works while the store is unreachable.
    if call.query.resource_version != "0" {
        cluster.catch_up().await?;
    }
    let limit = if call.query.limit == 0 { usize::MAX } else { call.query.limit };
    let (revision, objects, has_more) = {
        let view = cluster.view();
        let mut matching = filter.select(&view, resumed.as_ref().map(|(_, after)| after));
        let objects: Vec<_> = matching.by_ref().take(limit).collect();
        (resumed.as_ref().map_or(view.revision(), |(first, _)| *first), objects, matching.next().is_some())
    };
    let mut metadata = json!({"resourceVersion": Position::After(revision).to_string()});
    if let Some(last) = objects.last().filter(|_| has_more) {
        metadata["continue"] = BASE64_URL_SAFE_NO_PAD.encode(format!("{revision} {}", last.metadata().key())).into();
    }
    let form = Form::of(call, filter.target());
    let mut opening = Vec::new();
    form.open_list(filter.kind, &metadata, &mut opening);
    let mut pieces = Pieces { form, now: cluster.clock().now(), objects: objects.into_iter(), next: Some(opening) };
    let first = pieces.next().unwrap_or_default();
    let body = match pieces.next {
        None => Body::from(first),
        Some(_) => Body::from_stream(futures::stream::iter([first].into_iter().chain(pieces).map(Ok::<_, Infallible>))),
    };
    Ok((JSON, body).into_response())
}

fn read_token(token: &str) -> Result<(Revision, Key)> {
    let read = || {
        let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
        let (revision, key) = text.split_once(' ')?;
        Some((revision.parse().ok()?, key.parse().ok()?))
    };
    read().ok_or_else(|| ApiError::bad_request("`continue` is not a token that a list returned"))
}

struct Pieces {
    form: Form,
    now: Timestamp,
    objects: std::vec::IntoIter<Object>,
    /// How the next piece begins; none once the list is closed.
    next: Option<Vec<u8>>,
}

impl Iterator for Pieces {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        let mut piece = self.next.take()?;
        while let Some(object) = self.objects.next() {
            self.form.item(&object, self.now, &mut piece);
            if self.objects.len() > 0 {
                piece.push(b',');
            }
            if piece.len() >= PIECE_BYTES {
                self.next = Some(Vec::new());
                return Some(piece);
            }
        }
        piece.extend(LIST_END);
        Some(piece)
    }
}
