//! What the names under `.berth` mean. Pure.

use crate::api::{Name, Protocol};
use hickory_proto::rr::rdata::SRV;
use std::net::IpAddr;

use hickory_proto::op::{Message, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};

use crate::api::{Endpoint, Key};

/// The TTL is short, because an allocation may move at any moment and asking again is cheap.
const TTL_SECONDS: u32 = 1;

#[derive(Debug, PartialEq)]
pub(super) enum Question {
    /// The name is not under `.berth`.
    Elsewhere,
    /// The answer is this code alone.
    Settled(ResponseCode),
    /// `JOB.NAMESPACE.berth`, or with `JOB-INDEX.` before it.
    Job { job: Key, index: Option<u32> },
    /// `_PORT._tcp.JOB.NAMESPACE.berth`, or with `_udp`.
    Port { job: Key, port: Name, protocol: Protocol },
}

pub(super) fn question(query: &Message) -> Question {
    let ([asked], OpCode::Query) = (query.queries.as_slice(), query.metadata.op_code) else {
        return Question::Settled(ResponseCode::NotImp);
    };
    let labels: Vec<_> = asked.name.iter().map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
    let labels: Vec<_> = labels.iter().map(String::as_str).collect();
    match labels[..] {
        // Names exist beneath these. A resolver that got NXDOMAIN here would not ask for them.
        ["berth"] | [_, "berth"] | ["_tcp" | "_udp", _, _, "berth"] => Question::Settled(ResponseCode::NoError),
        [job, namespace, "berth"] => Question::Job { job: Key::new(namespace, job), index: None },
        [label, job, namespace, "berth"] => {
            match label.strip_prefix(job).and_then(|rest| rest.strip_prefix('-')?.parse().ok()) {
                Some(index) => Question::Job { job: Key::new(namespace, job), index: Some(index) },
                None => Question::Settled(ResponseCode::NXDomain),
            }
        }
        [port, protocol @ ("_tcp" | "_udp"), job, namespace, "berth"] if port.starts_with('_') => {
            let protocol = if protocol == "_tcp" { Protocol::Tcp } else { Protocol::Udp };
            Question::Port { job: Key::new(namespace, job), port: port[1..].into(), protocol }
        }
        [.., "berth"] => Question::Settled(ResponseCode::NXDomain),
        _ => Question::Elsewhere,
    }
}

pub(super) fn reply(query: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&query.metadata);
    reply.metadata.response_code = code;
    reply.metadata.recursion_available = true;
    reply.metadata.authoritative = matches!(code, ResponseCode::NoError | ResponseCode::NXDomain);
    reply.queries.extend(query.queries.first().cloned());
    reply
}

pub(super) fn answer(query: &Message, index: Option<u32>, endpoints: Option<Vec<Endpoint>>) -> Message {
    let (Some(mut endpoints), Some(asked)) = (endpoints, query.queries.first()) else {
        return reply(query, ResponseCode::ServFail);
    };
    endpoints.retain(|endpoint| index.is_none_or(|wanted| endpoint.index == wanted));
    if endpoints.is_empty() {
        return reply(query, ResponseCode::NXDomain);
    }
    // While an allocation is being replaced, two may have the same index. The name then means the ready one.
    if index.is_none() || endpoints.iter().any(|endpoint| endpoint.ready) {
        endpoints.retain(|endpoint| endpoint.ready);
    }
    let mut addresses: Vec<IpAddr> = endpoints.iter().filter_map(|endpoint| endpoint.address.parse().ok()).collect();
    addresses.sort_unstable();
    addresses.dedup();
    // Most clients use the first address and choose their query's id at random, so rotating by the id spreads the load.
    let turn = usize::from(query.metadata.id).checked_rem(addresses.len()).unwrap_or(0);
    addresses.rotate_left(turn);

    let records = addresses.into_iter().filter_map(|address| match (address, asked.query_type) {
        (IpAddr::V4(address), RecordType::A | RecordType::ANY) => Some(RData::A(address.into())),
        (IpAddr::V6(address), RecordType::AAAA | RecordType::ANY) => Some(RData::AAAA(address.into())),
        _ => None,
    });
    let mut reply = reply(query, ResponseCode::NoError);
    reply.answers.extend(records.map(|data| Record::from_rdata(asked.name.clone(), TTL_SECONDS, data)));
    reply
}

/// An SRV record for each ready allocation that has the port.
pub(super) fn answer_port(
    query: &Message,
    job: &Key,
    name: &Name,
    protocol: Protocol,
    endpoints: Option<Vec<Endpoint>>,
) -> Message {
    let (Some(endpoints), Some(asked)) = (endpoints, query.queries.first()) else {
        return reply(query, ResponseCode::ServFail);
    };
    let number_in = |endpoint: &Endpoint| {
        Some(endpoint.ports.iter().find(|port| port.name == *name && port.protocol == protocol)?.on_node)
    };
    if endpoints.iter().all(|endpoint| number_in(endpoint).is_none()) {
        return reply(query, ResponseCode::NXDomain);
    }
    let record = |endpoint: &Endpoint| {
        let Key { namespace, name: job } = job;
        let target =
            hickory_proto::rr::Name::from_ascii(format!("{job}-{}.{job}.{namespace}.berth.", endpoint.index)).ok()?;
        Some(Record::from_rdata(
            asked.name.clone(),
            TTL_SECONDS,
            RData::SRV(SRV::new(0, 1, number_in(endpoint)?, target)),
        ))
    };
    let is_asked_for = matches!(asked.query_type, RecordType::SRV | RecordType::ANY);
    let mut reply = reply(query, ResponseCode::NoError);
    reply.answers.extend(endpoints.iter().filter(|endpoint| endpoint.ready && is_asked_for).filter_map(record));
    reply
}

/// Leaves out the records that do not fit, and marks the reply as truncated.
pub(super) fn encode(mut reply: Message, room: usize) -> Option<Vec<u8>> {
    loop {
        let bytes = reply.to_vec().ok()?;
        if bytes.len() <= room || reply.answers.is_empty() {
            return Some(bytes);
        }
        reply.answers.truncate(reply.answers.len() / 2);
        reply.metadata.truncation = true;
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::{MessageType, Query};

    use super::*;

    fn query(name: &str, r#type: RecordType) -> Message {
        let mut query = Message::new(0, MessageType::Query, OpCode::Query);
        query.add_query(Query::query(hickory_proto::rr::Name::from_ascii(name).unwrap(), r#type));
        query
    }

    fn endpoint(index: u32, ready: bool) -> Endpoint {
        Endpoint {
            index,
            address: format!("10.0.0.{index}").into(),
            ready,
            ports: vec![crate::api::EndpointPort {
                name: "sql".into(),
                protocol: Protocol::Tcp,
                on_node: 20_000 + index as u16,
            }],
        }
    }

    #[test]
    fn names_are_read_whatever_their_case() {
        let job = |index| Question::Job { job: Key::new("default", "my-db"), index };
        for (name, meaning) in [
            ("my-db.default.berth.", job(None)),
            ("My-DB-12.my-db.Default.BERTH.", job(Some(12))),
            ("example.com.default.berth.", Question::Settled(ResponseCode::NXDomain)),
            ("default.berth.", Question::Settled(ResponseCode::NoError)),
            ("berth.example.", Question::Elsewhere),
        ] {
            assert_eq!(question(&query(name, RecordType::A)), meaning, "{name}");
        }
    }

    #[test]
    fn a_job_means_its_ready_allocations_and_an_index_means_that_allocation() {
        let ask = |r#type, index, endpoints| {
            let reply = answer(&query("db.default.berth.", r#type), index, endpoints);
            (
                reply.metadata.response_code,
                reply.answers.iter().map(|record| record.data.to_string()).collect::<Vec<_>>(),
            )
        };
        let endpoints = || Some(vec![endpoint(0, false), endpoint(1, true)]);
        assert_eq!(ask(RecordType::A, None, endpoints()), (ResponseCode::NoError, vec!["10.0.0.1".into()]));
        assert_eq!(ask(RecordType::A, Some(0), endpoints()), (ResponseCode::NoError, vec!["10.0.0.0".into()]));
        assert_eq!(ask(RecordType::AAAA, None, endpoints()), (ResponseCode::NoError, vec![]));
        assert_eq!(ask(RecordType::A, Some(2), endpoints()), (ResponseCode::NXDomain, vec![]));
        assert_eq!(ask(RecordType::A, None, None), (ResponseCode::ServFail, vec![]));
    }

    #[test]
    fn an_answer_too_long_for_a_datagram_says_that_it_is_cut() {
        let endpoints = (0..200).map(|index| endpoint(index, true)).collect();
        let bytes = encode(answer(&query("db.default.berth.", RecordType::A), None, Some(endpoints)), 512).unwrap();
        let reply = Message::from_vec(&bytes).unwrap();
        assert!(bytes.len() <= 512 && reply.metadata.truncation && !reply.answers.is_empty());
    }

    #[test]
    fn a_named_port_has_a_record_for_each_ready_allocation() {
        let ask = |name| {
            let query = query(name, RecordType::SRV);
            let Question::Port { job, port, protocol } = question(&query) else { panic!("{name}") };
            let reply = answer_port(&query, &job, &port, protocol, Some(vec![endpoint(0, false), endpoint(1, true)]));
            (
                reply.metadata.response_code,
                reply.answers.iter().map(|record| record.data.to_string()).collect::<Vec<_>>(),
            )
        };
        assert_eq!(
            ask("_sql._tcp.db.default.berth."),
            (ResponseCode::NoError, vec!["0 1 20001 db-1.db.default.berth.".into()])
        );
        assert_eq!(ask("_sql._udp.db.default.berth."), (ResponseCode::NXDomain, vec![]));
    }
}
