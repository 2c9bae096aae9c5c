//! Sorting etcd's errors by what they mean for the caller.
//!
//! One gRPC code covers unrelated errors, and codes differ between releases, so errors are sorted by their messages.
//! etcd keeps those stable, because its own client also matches on them.

use std::error::Error;

use crate::store::StoreError;

#[derive(Debug)]
pub enum Fault {
    /// Any member would give this answer.
    Final(StoreError),
    /// The request had no effect, and another member or a new login may do better.
    Undelivered(String),
    /// The request may have had its effect.
    Unanswered(String),
}

impl Fault {
    pub fn silence() -> Self {
        Fault::Unanswered("no answer in time".into())
    }
}

impl From<etcd_client::Error> for Fault {
    fn from(error: etcd_client::Error) -> Self {
        use etcd_client::Error::{GRpcStatus, InvalidArgs, InvalidUri, TransportError};

        let status = match &error {
            GRpcStatus(status) => status,
            InvalidArgs(_) | InvalidUri(_) | TransportError(_) => {
                let cause = match &error {
                    TransportError(error) => root_cause(error),
                    other => other.to_string(),
                };
                return Fault::Final(StoreError::Invalid(format!(
                    "cannot use these etcd settings: {cause}; check the URLs and the PEM files"
                )));
            }
            other => return Fault::Unanswered(other.to_string()),
        };
        let text = status.source().map_or_else(|| status.message().to_owned(), root_cause);
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        let never_sent = causes(status).any(|cause| cause.is::<tonic::ConnectError>());
        Fault::Final(if says(&["has been compacted", "is a future revision"]) {
            StoreError::Compacted
        } else if says(&["database space exceeded"]) {
            StoreError::Full(
                "etcd is past its quota; run `etcdctl compact`, `etcdctl defrag --cluster` and \
                 `etcdctl alarm disarm`, or raise --quota-backend-bytes"
                    .into(),
            )
        } else if says(&["too large", "larger than max", "too many operations"]) {
            StoreError::TooLarge(format!(
                "{text}; Berth needs etcd's --max-request-bytes and --max-txn-ops at their defaults or above"
            ))
        } else if says(&["authentication failed", "authentication is not enabled", "user name is empty"]) {
            StoreError::Invalid(format!("{text}; check the etcd user and password"))
        } else if says(&["permission denied"]) {
            StoreError::Invalid(format!("{text}; let the etcd user read and write under the prefix"))
        } else if says(&["invalid peer certificate", "received fatal alert"]) {
            StoreError::Invalid(format!("TLS with etcd failed: {text}; check the CA and the client certificate"))
        } else if says(&["too many requests"]) {
            StoreError::Unavailable(format!("{text}; etcd is overloaded"))
        } else if says(&["unhealthy cluster", "not enough started members"]) {
            StoreError::Unavailable(format!("{text}: a controller is down, or has only just started"))
        } else if says(&["too many learner members"]) {
            StoreError::Unavailable("another controller is still joining".into())
        } else if says(&["can only promote a learner member"]) {
            StoreError::Unavailable(text)
        } else if never_sent || says(&["no leader", "invalid auth token", "auth store is old"]) {
            return Fault::Undelivered(text);
        } else {
            return Fault::Unanswered(text);
        })
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    use super::*;

    fn fault(status: Status) -> Fault {
        etcd_client::Error::GRpcStatus(status).into()
    }

    #[test]
    fn only_a_request_that_was_surely_dropped_counts_as_undelivered() {
        let unavailable = |text| fault(Status::unavailable(text));
        assert!(matches!(unavailable("etcdserver: no leader"), Fault::Undelivered(_)));
        for text in ["etcdserver: request timed out", "etcdserver: leader changed", "new trouble"] {
            assert!(matches!(unavailable(text), Fault::Unanswered(_)), "{text}");
        }
    }

    #[test]
    fn an_oversized_reply_is_not_mistaken_for_compaction() {
        let oversized = fault(Status::out_of_range("Error, decoded message length too large"));
        assert!(matches!(oversized, Fault::Final(StoreError::TooLarge(_))));
    }
}
