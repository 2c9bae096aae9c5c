//! Takes each message through the link's encoding, as this release writes it or as a later one might.

use std::fmt::Debug;

use serde_json::{Value, json};

use super::world::{Check, Milestone, World};
use crate::api::{Down, Hello, Up};
use crate::link::encoding::{decode_down, decode_up, encode};

impl World {
    pub fn transmit_hello(&mut self, machine: &str, sent: Hello) -> Option<Hello> {
        let received = serde_json::from_slice(&encode(&sent)).ok();
        self.expect_unchanged(machine, &sent, received)
    }

    pub fn transmit_up(&mut self, machine: &str, sent: Up) -> Option<Up> {
        let received = decode_up(&encode(&sent)).into_iter().next();
        self.expect_unchanged(machine, &sent, received)
    }

    pub fn transmit_down(&mut self, machine: &str, sent: Down) -> Option<Down> {
        if matches!(&sent, Down::Orders(orders) if !orders.bare.is_empty()) {
            self.count(machine, Milestone::OrderAbridged);
        }
        if !self.machines[machine].agent_is_outdated || !matches!(sent, Down::Orders(_)) {
            let received = decode_down(&encode(&sent));
            return self.expect_unchanged(machine, &sent, received);
        }
        let mut message = json!(sent);
        for list in ["allocations", "volumes"] {
            let entries = message["Orders"].get_mut(list).and_then(Value::as_array_mut);
            // An entry is a uid and its order, which is null if it is withdrawn.
            for spec in entries.into_iter().flatten().filter_map(|entry| entry[1].get_mut("spec")) {
                spec["fieldOfALaterRelease"] = true.into();
                self.count(machine, Milestone::OrderFromLaterRelease);
            }
        }
        let received = decode_down(&encode(&message));
        if received.is_none() {
            self.violate(Check::MessagesAreRead, format_args!("{machine} loses all its orders to one unknown field"));
        }
        received
    }

    fn expect_unchanged<T: Debug + PartialEq>(&mut self, machine: &str, sent: &T, received: Option<T>) -> Option<T> {
        if received.as_ref() != Some(sent) {
            self.violate(Check::MessagesAreRead, format_args!("on the link of {machine}, {sent:?} is {received:?}"));
        }
        received
    }
}
