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
    /// The one namespace that the token is for.
    pub namespace: Option<Name>,
}

impl Caller {
    /// A caller for the whole cluster.
    #[cfg(test)]
    pub fn new(token: impl Into<Name>, role: Role) -> Self {
        Self { token: token.into(), role, namespace: None }
    }

    pub fn of(extensions: &Extensions) -> Result<&Self> {
        extensions.get().ok_or_else(|| ApiError::unauthorized("this needs a token"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Get, list or watch records, or read a document that says what the API serves.
    Read,
    ReadMetrics,
    ReadAudit,
    /// Create or change a record.
    Write,
    Delete,
    WriteStatus,
    /// Read a record with its mount flags. Nobody reads a Secret's values.
    ReadMountFlags,
    ReadLogs,
    /// Run a command in a task or a volume, or connect to a task's port.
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
        match *method {
            Method::GET => Self::Read,
            Method::DELETE => Self::Delete,
            _ => Self::Write,
        }
    }
}

/// What a request is about.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// The cluster as a whole, and no record in it.
    Cluster,
    /// Records of one kind. There is no namespace for a cluster-wide kind, or for a list across all namespaces.
    Records { kind: Kind, namespace: Option<&'a str> },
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

fn refusal(caller: &Caller, verb: Verb, target: Target) -> Option<String> {
    let outside = || caller.namespace.as_ref().and_then(|own| refusal_outside(own, verb, target));
    refusal_of_role(caller.role, verb, target).map(String::from).or_else(outside)
}

fn refusal_of_role(role: Role, verb: Verb, target: Target) -> Option<&'static str> {
    let kind = match target {
        Target::Records { kind, .. } => Some(kind),
        Target::Cluster => None,
    };
    match (role, verb) {
        (Role::Controller, Verb::AddController) => None,
        (Role::Controller, _) => Some("this token only lets a controller join"),
        (_, Verb::AddController) => {
            Some("a controller joins with a token from `berth token create NAME --role controller`")
        }
        (Role::Join, Verb::Join) => None,
        (Role::Join, _) => Some("a join token only lets an agent join; use a kubeconfig"),
        (_, Verb::Join) => Some("an agent needs a join token"),
        (Role::Admin, _) => None,
        (_, Verb::Read) if kind == Some(Kind::Token) => Some("only an admin token may see tokens"),
        (_, Verb::Read | Verb::ReadLogs | Verb::ReadMetrics) => None,
        (Role::ReadOnly, Verb::Write | Verb::Delete | Verb::WriteStatus) => Some("this token is read-only"),
        (Role::ReadOnly, Verb::Exec) => Some("a read-only token may not run a command in a task, or connect to it"),
        (Role::Editor, Verb::Write | Verb::Delete) if kind.is_some_and(|kind| EDITED.contains(&kind)) => None,
        (Role::Editor, Verb::Delete | Verb::Exec) if kind == Some(Kind::Allocation) => None,
        (Role::Editor, Verb::Write | Verb::Delete) => {
            Some("an editor may change only jobs, volumes, snapshots, backups, transfers and secrets")
        }
        (Role::Editor, Verb::Exec) => Some(
            "a command in a volume runs on the host, so it needs an admin token; run it in a task that mounts the volume",
        ),
        (_, Verb::WriteStatus) => Some("only an admin token may write a status"),
        (_, Verb::ReadAudit) => Some("only an admin token may read the audit trail"),
        (_, Verb::ReadMountFlags) => Some("only an admin token may see mount flags"),
        (_, Verb::IssueToken) => Some("only an admin token may create tokens"),
        (_, Verb::RotateJoinToken) => Some("only an admin token may rotate the join token"),
        (_, Verb::BackUp) => Some("only an admin token may take a backup"),
    }
}

/// The kinds that an editor may write. `admission::editors` says which of their fields.
const EDITED: [Kind; 6] = [Kind::Job, Kind::Volume, Kind::Snapshot, Kind::Backup, Kind::Transfer, Kind::Secret];
/// The cluster-wide kinds that a namespace's records wait for, and that its tokens may therefore read.
const SEEN_FROM_A_NAMESPACE: [Kind; 3] = [Kind::Node, Kind::Plugin, Kind::Repository];

fn refusal_outside(own: &str, verb: Verb, target: Target) -> Option<String> {
    let is_within = match target {
        Target::Records { kind, namespace } if kind.is_namespaced() => namespace == Some(own),
        Target::Records { kind, .. } => verb == Verb::Read && SEEN_FROM_A_NAMESPACE.contains(&kind),
        Target::Cluster => verb == Verb::Read,
    };
    (!is_within).then(|| format!("this token is only for the namespace {own}"))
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
        let caller = Caller::new("any", role);
        VERBS.into_iter().filter(|verb| is_allowed(&caller, *verb, Target::Records { kind, namespace: None })).collect()
    }

    #[test]
    fn each_role_has_its_own_verbs() {
        assert_eq!(allowed(Role::Admin, Kind::Token), VERBS[..8]);
        assert_eq!(allowed(Role::ReadOnly, Kind::Allocation), [Verb::Read, Verb::ReadLogs]);
        assert!(!allowed(Role::ReadOnly, Kind::Token).contains(&Verb::Read));
        assert_eq!(allowed(Role::Join, Kind::Node), [Verb::Join]);
    }

    #[test]
    fn a_token_for_a_namespace_reaches_nothing_of_another() {
        let editor = Caller { namespace: Some("own".into()), ..Caller::new("any", Role::Editor) };
        for kind in Kind::ALL.iter().copied() {
            for namespace in [None, Some("other")] {
                let allowed = VERBS
                    .into_iter()
                    .chain([Verb::Delete])
                    .filter(|verb| is_allowed(&editor, *verb, Target::Records { kind, namespace }));
                assert_eq!(allowed.count(), usize::from(SEEN_FROM_A_NAMESPACE.contains(&kind)), "{kind}");
            }
        }
        assert!(!is_allowed(&editor, Verb::ReadMetrics, Target::Cluster));
    }
}
