//! What `describe` says of FencePolicies, and of a Node's fence, switch and watchdog.

use super::sheet::Sheet;
use crate::api::{FencePolicy, Node};
use crate::cli::terminal::time::from_now;
use crate::words::pairs;

pub fn policy(sheet: &mut Sheet, policy: &FencePolicy) {
    let spec = &policy.spec;
    sheet.field("Node selector", pairs(&spec.node_selector));
    sheet.field("Nodes", policy.status.nodes);
    sheet.optional("Marked", spec.disarmed.then_some("disarmed"));
    if let Some(power) = &spec.power {
        sheet.field("Fence agent", power.command.join(" "));
        sheet.field("Options", pairs(&power.options));
        sheet.optional("Secret", power.secret());
        sheet.field("Timeout", power.timeout);
        sheet.field("Powers on again", power.power_on);
    }
    if let Some(watchdog) = &spec.watchdog {
        sheet.field("Watchdog", format_args!("{}, with a lease of {}", watchdog.device, watchdog.lease));
        sheet.field("Armed nodes", policy.status.armed);
    }
}

pub fn node(sheet: &mut Sheet, node: &Node) {
    let status = &node.status;
    sheet.field("Boot", &status.boot);
    if let Some(fence) = &status.fence {
        sheet.field("Fenced", format_args!("{}, {}", from_now(fence.at), fence.how()));
        sheet.field("Fenced boot", &fence.boot);
    }
    let watchdog = match status.armed {
        Some(promise) => Some(format!("armed, with a lease of {} and a timeout of {}", promise.lease, promise.timeout)),
        None => status.watchdog.settings.as_ref().map(|_| "not armed".into()),
    };
    sheet.optional("Watchdog", watchdog);
}
