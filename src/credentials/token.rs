//! How tokens are spelled.

use std::fmt;
use std::str::FromStr;

use crate::api::Name;

/// Lets secret scanners recognise a token, and gives the version of the token's format.
const PREFIX: &str = "berth1_";

/// 32 bytes, spelled in lower-case hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// SHA-256.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut digest = [0; 32];
        digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()).as_ref());
        Self(digest)
    }

    pub fn parse(text: &str) -> Option<Self> {
        if text.bytes().any(|digit| digit.is_ascii_uppercase()) {
            return None;
        }
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).ok()?;
        Some(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// `berth1_NAME_SECRET`, where `NAME` is that of its Token record.
#[derive(Clone, PartialEq, Eq)]
pub struct Bearer {
    name: Name,
    secret: Digest,
}

impl Bearer {
    /// `None` unless the name is a DNS label.
    pub fn new(name: &str, secret: Digest) -> Option<Self> {
        let allowed = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        let valid = allowed && (1..=63).contains(&name.len()) && name.trim_matches('-') == name;
        valid.then(|| Self { name: name.into(), secret })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (name, secret) = text.strip_prefix(PREFIX)?.split_once('_')?;
        Self::new(name, Digest::parse(secret)?)
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn expose(&self) -> String {
        format!("{PREFIX}{}_{}", self.name, self.secret)
    }

    /// The hash that the Token record stores.
    pub fn hash(&self) -> Digest {
        Digest::of(self.expose())
    }
}

impl fmt::Debug for Bearer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "token/{}", self.name)
    }
}

/// `berth1_NAME_SECRET_PIN`: with it, an agent and a cluster that have never met can trust each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinToken {
    pub bearer: Bearer,
    /// The digest of the cluster's CA certificate.
    pub pin: Digest,
}

impl JoinToken {
    pub fn expose(&self) -> String {
        format!("{}_{}", self.bearer.expose(), self.pin)
    }
}

impl FromStr for JoinToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(bearer, pin)| Some(Self { bearer: Bearer::parse(bearer)?, pin: Digest::parse(pin)? });
        let token = text.trim().rsplit_once('_').and_then(parse);
        token.ok_or("it does not hold a join token; copy the file join-token from a controller's data folder")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tokens() -> impl Strategy<Value = JoinToken> {
        ("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", any::<[u8; 32]>(), any::<[u8; 32]>()).prop_map(|(name, secret, pin)| {
            JoinToken { bearer: Bearer::new(&name, Digest(secret)).unwrap(), pin: Digest(pin) }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn tokens_read_back_and_neither_kind_passes_for_the_other(token in tokens()) {
            prop_assert_eq!(format!(" {}\r\n", token.expose()).parse(), Ok(token.clone()));
            prop_assert_eq!(Bearer::parse(&token.bearer.expose()), Some(token.bearer.clone()));
            prop_assert_eq!(Bearer::parse(&token.expose()), None);
            prop_assert!(token.bearer.expose().parse::<JoinToken>().is_err());
            let shown = format!("{token:?}");
            prop_assert!(!shown.contains(&token.bearer.secret.to_string()));
        }

        #[test]
        fn a_token_has_one_spelling(token in tokens(), at in 0..150usize, cut in 0..3usize, with in "[A-Fa-f0-9_/+.é-]{0,2}") {
            let mut text = token.expose();
            let at = at.min(text.len() - cut);
            text.replace_range(at..at + cut, &with);
            if let Ok(parsed) = text.parse::<JoinToken>() {
                prop_assert_eq!(parsed.expose(), text);
                prop_assert!(!parsed.bearer.name().contains(['/', '.', '_']));
            }
        }

        #[test]
        fn other_text_is_refused(text in "(berth1_)?\\PC{0,140}") {
            prop_assert!(text.parse::<JoinToken>().is_err() && Bearer::parse(&text).is_none());
        }
    }
}
