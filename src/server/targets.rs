//! Where jobs' ports are, in the formats of Prometheus' HTTP service discovery and of Traefik's HTTP provider.

use std::net::SocketAddr;

use serde_json::{Map, Value, json};

use super::filter::Filter;
use crate::api::{Allocation, AllocationSpec, Name, Port, Protocol, Spec};
use crate::view::View;

/// On a Job, followed by a port's name: the rule of a Traefik router for that port.
const ROUTE_ANNOTATION: &str = "berth.dev/route-";

struct Target<'a> {
    allocation: &'a Allocation,
    task: &'a Name,
    port: &'a Port,
    address: SocketAddr,
}

impl Target<'_> {
    /// The port's name, or else its number.
    fn port_name(&self) -> String {
        if self.port.name.is_empty() { self.port.port.to_string() } else { self.port.name.to_string() }
    }
}

/// Visits each TCP port that other machines can reach, of the allocations that `filter` selects.
fn each_target(view: &View, filter: &Filter, mut visit: impl FnMut(Target)) {
    for object in filter.select(view, None) {
        let Some(allocation) = AllocationSpec::find_in(&object).filter(|it| it.is_wanted()) else { continue };
        let Some(Ok(of_node)) = view.node(&allocation.spec.node).map(|node| node.status.machine.address.parse()) else {
            continue;
        };
        for task in allocation.spec.tasks.iter().filter(|task| !task.init) {
            for port in task.ports.iter().filter(|port| port.protocol == Protocol::Tcp) {
                let ip = port.host_ip.filter(|ip| !ip.is_unspecified()).unwrap_or(of_node);
                if let Some(number) = port.on_node().filter(|_| ip == of_node || !ip.is_loopback()) {
                    visit(Target { allocation, task: &task.name, port, address: SocketAddr::new(ip, number) });
                }
            }
        }
    }
}

/// Allocations that are not ready are listed too, so that Prometheus sees them as down.
pub fn for_prometheus(view: &View, filter: &Filter, only_port: Option<&str>) -> Value {
    let mut groups = Vec::new();
    each_target(view, filter, |target| {
        if only_port.is_some_and(|wanted| wanted != target.port_name()) {
            return;
        }
        let Allocation { metadata, spec, .. } = target.allocation;
        let own = [
            ("namespace", metadata.namespace.to_string()),
            ("job", spec.job.to_string()),
            ("allocation", metadata.name.to_string()),
            ("index", spec.index.to_string()),
            ("node", spec.node.to_string()),
            ("task", target.task.to_string()),
            ("port", target.port_name()),
            ("ready", target.allocation.is_ready().to_string()),
        ];
        let plain = |key: &str| key.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let labels = metadata.labels.iter().map(|(key, value)| (format!("label_{}", plain(key)), value.to_string()));
        let all = own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(labels);
        let all: Map<_, _> = all.map(|(name, value)| (format!("__meta_berth_{name}"), value.into())).collect();
        groups.push(json!({"targets": [target.address], "labels": all}));
    });
    groups.into()
}

/// Traefik refuses a configuration that has an empty section, so each is made only when it gets an entry.
pub fn for_traefik(view: &View, filter: &Filter) -> Value {
    let mut config = json!({});
    let push = |list: &mut Value, item: Value| match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    };
    each_target(view, filter, |target| {
        let Target { allocation, address, .. } = target;
        // No name of a record has an underscore, so two services cannot get the same.
        let name = format!("{}_{}_{}", allocation.metadata.namespace, allocation.spec.job, target.port_name());
        let balancer = &mut config["http"]["services"][&name]["loadBalancer"];
        balancer["passHostHeader"] = true.into();
        if allocation.is_ready() {
            push(&mut balancer["servers"], json!({"url": format!("http://{address}")}));
            push(&mut config["tcp"]["services"][&name]["loadBalancer"]["servers"], json!({"address": address}));
        }
        let job = view.jobs.get(&allocation.key().sibling(&allocation.spec.job));
        if let Some(rule) =
            job.and_then(|job| job.metadata.annotations.get(&format!("{ROUTE_ANNOTATION}{}", target.port_name())))
        {
            config["http"]["routers"][&name] = json!({"rule": rule, "service": name});
        }
    });
    config
}
