//! The rules of a FencePolicy.

use super::{Faults, Verdict, at_least, at_most, names};
use crate::api::{FencePolicySpec, Power, Span, check_fence_option, limits, variables};

pub(super) fn spec(faults: &mut Faults, spec: &FencePolicySpec) {
    names::labels(faults, "spec.nodeSelector", &spec.node_selector);
    faults.unless(spec.power.is_some() || spec.watchdog.is_some(), "spec", "needs `power` or `watchdog`");
    if let Some(settings) = &spec.power {
        power(faults, settings);
    }
    if let Some(watchdog) = &spec.watchdog {
        faults.check("spec.watchdog.device", names::absolute_path(&watchdog.device));
        faults.check("spec.watchdog.lease", from_to(watchdog.lease, 8, 600));
    }
}

fn power(faults: &mut Faults, power: &Power) {
    faults.check("spec.power.command", command(&power.command));
    faults.check("spec.power.options", at_most(power.options.len(), limits::FENCE_OPTIONS, "options"));
    for (name, value) in &power.options {
        faults.check(format_args!("spec.power.options.{name}"), option(name, value));
    }
    faults.check_set("spec.power.secret", &power.secret, names::secret_reference);
    faults.check("spec.power.timeout", from_to(power.timeout, 1, 600));
}

fn command(words: &[String]) -> Verdict {
    let Some((_, before_last)) = words.split_last() else { return Err("is required".into()) };
    words.iter().try_for_each(|word| names::line(word, limits::PATH_BYTES))?;
    let is_fence_agent = |word: &&String| word.rsplit('/').next().is_some_and(|file| file.starts_with("fence_"));
    match before_last.iter().find(is_fence_agent) {
        Some(agent) => Err(format!(
            "must end with {agent}: with an argument it ignores the action that Berth gives, and reboots the machine; \
             put the arguments in `options`"
        )),
        None => Ok(()),
    }
}

fn option(name: &str, value: &str) -> Verdict {
    check_fence_option(name, value)?;
    at_most(value.len(), limits::PATH_BYTES, "bytes")?;
    if ["password", "passwd"].contains(&name) {
        return Err("could be read with any token; make it a key of the Secret that `secret` names".into());
    }
    let is_known = |variable: &str| {
        variable == "BERTH_NODE"
            || variable.strip_prefix("BERTH_LABEL_").is_some_and(|label| variables::of_label(label) == variable)
    };
    match variables::references(value).find(|variable| !is_known(variable)) {
        Some(unknown) => {
            Err(format!("$({unknown}) is not known; use $(BERTH_NODE), or $(BERTH_LABEL_BMC) for the label bmc"))
        }
        None => Ok(()),
    }
}

fn from_to(span: Span, least_seconds: u64, most_seconds: u64) -> Verdict {
    at_least(span, least_seconds * 1000)?;
    let most = Span::seconds(most_seconds);
    if span > most { Err(format!("must be at most {most}")) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::api::{Kind, parse, validate};

    fn fault(spec: Value) -> String {
        let record =
            json!({"apiVersion": "berth.dev/v1", "kind": "FencePolicy", "metadata": {"name": "all"}, "spec": spec});
        let checked = parse(Kind::FencePolicy, record).and_then(|policy| validate(&policy));
        checked.err().map(|faults| faults[0].to_string()).unwrap_or_default()
    }

    #[test]
    fn what_could_make_a_fence_agent_do_something_else_is_refused() {
        let with = |options: Value| fault(json!({"power": {"command": ["sudo", "fence_x"], "options": options}}));
        assert_eq!(with(json!({"ip": "$(BERTH_LABEL_BMC)", "plug": "vm-$(BERTH_NODE)"})), "");
        for (options, says) in [
            (json!({"ip": "a\naction=reboot"}), "must be one line"),
            (json!({"ip": "a\raction=reboot"}), "must be one line"),
            (json!({"ip=a\naction": "reboot"}), "is not an option's name"),
            (json!({"action": "reboot"}), "is chosen by Berth"),
            (json!({"password": "hunter2"}), "a key of the Secret"),
            (json!({"ip": "$(BERTH_LABEL_bmc)"}), "is not known"),
        ] {
            assert!(with(options.clone()).contains(says), "{options}: {}", with(options.clone()));
        }
        assert!(
            fault(json!({"power": {"command": ["/usr/sbin/fence_ipmilan", "-P"]}})).contains("reboots the machine")
        );
        assert!(fault(json!({"watchdog": {"lease": "2s"}})).contains("at least 8s"));
        assert!(fault(json!({})).contains("needs `power` or `watchdog`"));
    }
}
