//! Finding a job by its name.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::support::cluster::CONTROLLER;
use crate::support::records::{on, with};
use crate::support::site::{Site, until};

const NO_SUCH_NAME: u8 = 3;
/// What follows the name in a question: its end, the type A and the class IN.
const QUESTION_END: [u8; 5] = [0, 0, 1, 0, 1];

/// The response code and the addresses, if there is an answer in time.
fn look_up(server: &str, name: &str) -> Option<(u8, Vec<Ipv4Addr>)> {
    let labels = name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
    let query: Vec<u8> = [7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0].into_iter().chain(labels).chain(QUESTION_END).collect();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
    socket.send_to(&query, server).unwrap();
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply).ok()?;
    let message = hickory_proto::op::Message::from_vec(&reply[..length]).unwrap();
    let mut addresses: Vec<Ipv4Addr> = message.answers.iter().map(|it| it.data.to_string().parse().unwrap()).collect();
    addresses.sort();
    Some((reply[3] & 0xf, addresses))
}

/// Nodes `a` and `b`, at 127.0.0.1 and 127.0.0.2. Gives the address of the name server of `a`, and its upstream.
fn two_nodes() -> (Site, String, UdpSocket) {
    let mut site = Site::without_docker();
    let upstream = UdpSocket::bind("127.0.0.1:0").unwrap();
    // An address of its own, as the port is reserved only for TCP.
    let server = format!("127.0.7.1:{}", site.port("names"));
    site.agent_with(
        "a",
        CONTROLLER,
        &["--dns", &server, "--dns-upstream", &upstream.local_addr().unwrap().to_string()],
    );
    site.agent_with("b", CONTROLLER, &["--address", "127.0.0.2"]);
    (site, server, upstream)
}

#[track_caller]
fn resolves(server: &str, name: &str, last_bytes: &[u8]) {
    let expected: Vec<_> = last_bytes.iter().map(|last| Ipv4Addr::new(127, 0, 0, *last)).collect();
    until(&format!("{name} is {expected:?}"), || look_up(server, name).is_some_and(|(_, found)| found == expected));
}

#[test]
fn a_jobs_name_gives_its_ready_copies_and_a_copys_name_gives_it_ready_or_not() {
    let (site, server, _) = two_nodes();
    assert_eq!(look_up(&server, "db.default.berth"), Some((NO_SUCH_NAME, vec![])));
    let check = json!({"command": ["sh", "-c", "test -e $SITE/ready-$BERTH_NODE"], "interval": "100ms"});
    site.job("db", with(site.idler(""), json!({"readiness": check})), json!({"count": 2}));
    site.start_number("db", 2);
    site.touch("ready-a");
    resolves(&server, "db.default.berth", &[1]);
    let on_b = site.alive("db").into_iter().find(|copy| copy.node == "b").unwrap();
    resolves(&server, &format!("db-{}.db.default.berth", on_b.index), &[2]);

    site.touch("ready-b");
    resolves(&server, "DB.Default.berth", &[1, 2]);
    site.run("drain b --timeout 60s");
    resolves(&server, &format!("db-{}.db.default.berth", on_b.index), &[1]);
    site.run("delete job/db");
    resolves(&server, "db.default.berth", &[]);
}

#[test]
fn a_node_that_is_cut_off_answers_from_what_it_last_knew() {
    let (mut site, server, _) = two_nodes();
    site.job("db", site.idler(""), on("b"));
    resolves(&server, "db.default.berth", &[2]);
    site.let_things_happen();
    site.end(CONTROLLER, Signal::KILL);
    resolves(&server, "db.default.berth", &[2]);
    site.restart("a");
    resolves(&server, "db.default.berth", &[2]);
}

#[test]
fn other_names_are_forwarded() {
    let (_site, server, upstream) = two_nodes();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, peer)) = upstream.recv_from(&mut query) {
            let mut reply = [&query[..length], &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 127, 0, 0, 99]].concat();
            reply[2] = 0x81;
            reply[7] = 1;
            upstream.send_to(&reply, peer).unwrap();
        }
    });
    resolves(&server, "elsewhere.test", &[99]);
}
