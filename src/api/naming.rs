//! What commands and discovery call each kind.

use super::Kind;

impl Kind {
    pub fn short_names(self) -> &'static [&'static str] {
        match self {
            Self::Allocation => &["alloc", "allocs"],
            Self::Volume => &["vol", "vols"],
            Self::Attachment => &["att"],
            Self::Snapshot => &["snap", "snaps"],
            Self::Node => &["no"],
            Self::Event => &["ev"],
            Self::Repository => &["repo", "repos"],
            _ => &[],
        }
    }

    /// The kind that the API serves under this singular, plural or short name, in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let is_named =
            |kind: &Self| [kind.singular(), kind.plural()].iter().chain(kind.short_names()).any(|n| *n == name);
        Self::ALL.iter().copied().filter(|kind| *kind != Self::Epoch).find(is_named)
    }
}
