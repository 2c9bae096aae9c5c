//! Ids of volumes and snapshots. Only a parsed [`Id`] ever becomes part of a path.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Volume,
    Snapshot,
}

impl Kind {
    fn prefix(self) -> &'static str {
        match self {
            Kind::Volume => "vol",
            Kind::Snapshot => "snap",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Kind::Volume => "volume",
            Kind::Snapshot => "snapshot",
        })
    }
}

/// `vol-<name's hash>`, followed in a per-node pool by `-<node's hash>`.
///
/// Deriving it from the name makes a repeated create find its earlier result without an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub kind: Kind,
    pub name: u64,
    pub home: Option<u64>,
}

impl Id {
    pub fn parse(kind: Kind, text: &str) -> Option<Id> {
        let mut parts = text.split('-').skip(1).map(|part| u64::from_str_radix(part, 16).ok());
        let id = Id { kind, name: parts.next()??, home: parts.next().flatten() };
        (id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.kind.prefix(), self.name)?;
        self.home.map_or(Ok(()), |home| write!(f, "-{home:016x}"))
    }
}

/// The first 64 bits of the SHA-256. Part of the pool's format.
pub fn hash(text: &str) -> u64 {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().take(8).fold(0, |hash, byte| hash << 8 | u64::from(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_spelling_is_an_id() {
        let id = Id { kind: Kind::Volume, name: hash("abc"), home: None };
        assert_eq!(Id::parse(Kind::Volume, "vol-ba7816bf8f01cfea"), Some(id));
        let homed = Id { home: Some(7), ..id };
        assert_eq!(Id::parse(Kind::Volume, &homed.to_string()), Some(homed));
        for text in ["", "..", "vol-1", "../vol-ba7816bf8f01cfea", "vol-ba7816bf8f01cfea-/..", "snap-ba7816bf8f01cfea"]
        {
            assert_eq!(Id::parse(Kind::Volume, text), None, "{text}");
        }
    }
}
