//! Decides who may read the page's data: a browser that has traded a one-time ticket for the key, and only from the
//! page's own origin.
//!
//! The key travels in a header. A cookie would also be sent to every other port of this machine, whoever listens there.

use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::{HeaderMap, HeaderName};
use tokio::sync::watch;

use crate::credentials::{Digest, random};

pub struct BrowserAccess {
    ticket: watch::Sender<Digest>,
    key: Digest,
}

impl BrowserAccess {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { ticket: watch::Sender::new(Digest(random()?)), key: Digest(random()?) })
    }

    /// The ticket that is valid now, and each that replaces it.
    pub fn tickets(&self) -> watch::Receiver<Digest> {
        self.ticket.subscribe()
    }

    pub fn redeem(&self, headers: &HeaderMap) -> Option<Digest> {
        let next = Digest(random().ok()?);
        let replace = |ticket: &mut Digest| shows(headers, *ticket).then(|| *ticket = next).is_some();
        self.ticket.send_if_modified(replace).then_some(self.key)
    }

    pub fn admits(&self, headers: &HeaderMap) -> bool {
        shows(headers, self.key)
    }
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// Whether the request carries `secret`. Hashes are compared, so that the time taken reveals nothing of the secret.
fn shows(headers: &HeaderMap, secret: Digest) -> bool {
    let shown = text(headers, AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    shown.is_some_and(|shown| Digest::of(shown) == Digest::of(secret.to_string()))
}

/// Refuses other sites, even one whose name resolves to this machine. Any port will do, as a tunnel may change it.
pub fn is_own_origin(headers: &HeaderMap) -> bool {
    let Some(host) = text(headers, HOST) else { return false };
    let (name, port) = host.rsplit_once(':').unwrap_or((host, "80"));
    let is_loopback = matches!(name, "127.0.0.1" | "localhost") && port.parse::<u16>().is_ok();
    is_loopback && headers.get(ORIGIN).is_none_or(|origin| *origin == format!("http://{host}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(HeaderName, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.clone(), value.parse().unwrap())).collect()
    }

    #[test]
    fn a_ticket_buys_the_key_once_and_is_no_key_itself() {
        let access = BrowserAccess::new().unwrap();
        let showing = |secret: Digest| headers(&[(AUTHORIZATION, &format!("Bearer {secret}"))]);
        let ticket = showing(*access.tickets().borrow());
        assert!(!access.admits(&ticket) && !access.admits(&HeaderMap::new()));
        assert!(access.redeem(&showing(Digest::of("guess"))).is_none());
        assert!(access.admits(&showing(access.redeem(&ticket).unwrap())));
        assert!(access.redeem(&ticket).is_none());
    }

    #[test]
    fn only_the_pages_own_origin_is_served() {
        assert!(is_own_origin(&headers(&[(HOST, "localhost:80")])));
        assert!(is_own_origin(&headers(&[(HOST, "127.0.0.1:7480"), (ORIGIN, "http://127.0.0.1:7480")])));
        for host in ["example.test:7480", "localhost.example.test", "localhost:1@example.test"] {
            assert!(!is_own_origin(&headers(&[(HOST, host)])), "{host}");
        }
        for origin in ["http://127.0.0.1:7481", "https://example.test", "null"] {
            assert!(!is_own_origin(&headers(&[(HOST, "127.0.0.1:7480"), (ORIGIN, origin)])), "{origin}");
        }
    }
}
