//! The one place that decides what a caller may do. `access` says who the caller is, and every route asks here.

use http::{Extensions, Method};

use super::error::{ApiError, Result};
use crate::api::{Kind, Name, Ref, Role};

/// Who makes a request. The gate puts it among the request's extensions.
#[derive(Clone, Debug)]
pub struct Caller {
    /// The name of the token that was shown.
    pub token: Name,
    pub role: Role,
}

impl Caller {
    pub fn of(extensions: &Extensions) -> Result<&Self> {
        extensions.get().ok_or_else(|| ApiError::unauthorized("this needs an admin or read-only token"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Get, list or watch records, or read a document about the cluster, such as its metrics.
    Read,
    /// Create, change or delete a record.
    Write,
    /// Read a record with its mount flags. Nobody reads a Secret's values.
    ReadMountFlags,
    ReadLogs,
    Exec,
    IssueToken,
    RotateJoinToken,
    BackUp,
    /// Link an agent that the cluster does not know yet.
    Join,
    /// Add a controller with its etcd member.
    AddController,
}

impl Verb {
    pub fn of(method: &Method) -> Self {
        if method == Method::GET { Self::Read } else { Self::Write }
    }
}

/// What a request is about.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// The cluster as a whole, and no record in it.
    Cluster,
    /// Records of one kind. There is no namespace for a cluster-wide kind, or for a list across all namespaces.
    Records {
        kind: Kind,
        #[expect(dead_code, reason = "every role applies to all namespaces alike")]
        namespace: Option<&'a str>,
    },
}

impl<'a> Target<'a> {
    pub fn record(record: &'a Ref) -> Self {
        Self::Records { kind: record.kind, namespace: record.kind.is_namespaced().then_some(&record.namespace) }
    }
}

/// Succeeds if `caller` may do `verb` to `target`.
pub fn authorise(caller: &Caller, verb: Verb, target: Target) -> Result<()> {
    refusal(caller, verb, target).map_or(Ok(()), |refusal| Err(ApiError::forbidden(refusal)))
}

pub fn is_allowed(caller: &Caller, verb: Verb, target: Target) -> bool {
    refusal(caller, verb, target).is_none()
}

/// Succeeds if the caller may use the API at all. One that may not is refused before it counts against any limit.
pub fn check_api_user(caller: &Caller) -> Result<()> {
    authorise(caller, Verb::Read, Target::Cluster)
}

fn refusal(caller: &Caller, verb: Verb, target: Target) -> Option<&'static str> {
    match (caller.role, verb) {
        (Role::Controller, Verb::AddController) => None,
        (Role::Controller, _) => Some("this token only lets a controller join"),
        (Role::Admin | Role::ReadOnly | Role::Join, Verb::AddController) => {
            Some("a controller joins with a token from `berth token create NAME --role controller`")
        }
        (Role::Join, Verb::Join) => None,
        (Role::Join, _) => Some("a join token only lets an agent join; use a kubeconfig"),
        (Role::Admin | Role::ReadOnly, Verb::Join) => Some("an agent needs a join token"),
        (Role::Admin, _) => None,
        (Role::ReadOnly, Verb::Read) => match target {
            Target::Records { kind: Kind::Token, .. } => Some("only an admin token may see tokens"),
            Target::Records { .. } | Target::Cluster => None,
        },
        (Role::ReadOnly, Verb::ReadLogs) => None,
        (Role::ReadOnly, Verb::Write) => Some("this token is read-only"),
        (Role::ReadOnly, Verb::ReadMountFlags) => Some("only an admin token may see mount flags"),
        (Role::ReadOnly, Verb::Exec) => Some("only an admin token may run a command in a task"),
        (Role::ReadOnly, Verb::IssueToken) => Some("only an admin token may create tokens"),
        (Role::ReadOnly, Verb::RotateJoinToken) => Some("only an admin token may rotate the join token"),
        (Role::ReadOnly, Verb::BackUp) => Some("only an admin token may take a backup"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERBS: [Verb; 9] = [
        Verb::Read,
        Verb::Write,
        Verb::ReadMountFlags,
        Verb::ReadLogs,
        Verb::Exec,
        Verb::IssueToken,
        Verb::RotateJoinToken,
        Verb::BackUp,
        Verb::Join,
    ];

    fn allowed(role: Role, kind: Kind) -> Vec<Verb> {
        let caller = Caller { token: "any".into(), role };
        VERBS.into_iter().filter(|verb| is_allowed(&caller, *verb, Target::Records { kind, namespace: None })).collect()
    }

    #[test]
    fn each_role_has_its_own_verbs() {
        assert_eq!(allowed(Role::Admin, Kind::Token), VERBS[..8]);
        assert_eq!(allowed(Role::ReadOnly, Kind::Allocation), [Verb::Read, Verb::ReadLogs]);
        assert!(!allowed(Role::ReadOnly, Kind::Token).contains(&Verb::Read));
        assert_eq!(allowed(Role::Join, Kind::Node), [Verb::Join]);
    }
}
