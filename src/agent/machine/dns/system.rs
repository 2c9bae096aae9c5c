//! How this machine itself resolves names.

use std::net::{IpAddr, Ipv4Addr};

const SETTINGS: &str = "/etc/resolv.conf";
/// Where systemd-resolved lists the servers that it asks.
const BEHIND_RESOLVED: &str = "/run/systemd/resolve/resolv.conf";
const RESOLVED_STUBS: [Ipv4Addr; 2] = [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::new(127, 0, 0, 54)];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Settings {
    pub servers: Vec<IpAddr>,
    pub search: Vec<String>,
}

impl Settings {
    /// They are read each time, since a DHCP lease or a VPN may change them.
    pub fn read() -> Self {
        Self::from_files(|path| std::fs::read_to_string(path).unwrap_or_default())
    }

    /// systemd-resolved is passed over for its own servers. It may have the agent among those, and the two would then
    /// hand a query back and forth. Nor can a container reach it.
    fn from_files(read: impl Fn(&str) -> String) -> Self {
        let mut settings = Self::parse(&read(SETTINGS));
        let is_stub = |server: &IpAddr| RESOLVED_STUBS.iter().any(|stub| server == stub);
        if settings.servers.iter().any(is_stub) {
            let behind = Self::parse(&read(BEHIND_RESOLVED)).servers;
            // In a container, the stub may be the host's, whose list cannot be seen.
            if !behind.is_empty() {
                settings.servers = behind;
            }
        }
        settings
    }

    fn parse(text: &str) -> Self {
        let mut settings = Self::default();
        for line in text.lines() {
            let mut words = line.split_whitespace().take_while(|word| !word.starts_with(['#', ';']));
            match words.next() {
                Some("nameserver") => settings.servers.extend(words.next().and_then(|it| it.parse::<IpAddr>().ok())),
                Some("search" | "domain") => settings.search = words.filter(|it| *it != ".").map(Into::into).collect(),
                _ => {}
            }
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(own: &str, behind: &str) -> (Vec<String>, Vec<String>) {
        let found = Settings::from_files(|path| if path == SETTINGS { own } else { behind }.into());
        (found.servers.iter().map(ToString::to_string).collect(), found.search)
    }

    #[test]
    fn the_stub_of_systemd_resolved_is_never_asked() {
        let stub = "# Generated\nnameserver 127.0.0.53\noptions edns0\nsearch .\n";
        let (servers, search) = settings(stub, "nameserver 127.0.0.153\nnameserver 192.0.2.1\n");
        assert_eq!((servers, search), (vec!["127.0.0.153".to_owned(), "192.0.2.1".into()], vec![]));
    }

    #[test]
    fn other_servers_and_the_last_search_line_are_taken_as_they_are() {
        let (servers, search) =
            settings("domain old\r\nnameserver\t192.0.2.7 # router\r\nsearch lan corp ; note\r\n", "nameserver ::1");
        assert_eq!((servers, search), (vec!["192.0.2.7".to_owned()], vec!["lan".to_owned(), "corp".into()]));
    }
}
