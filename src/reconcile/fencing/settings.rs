//! Which policies are used for a node, and what its fence agent is given.

use crate::api::{
    FencePolicy, Kind, Name, Node, Power, Reason, Ref, SecretData, Sensitive, Strings, Wait, Watchdog,
    check_fence_option, limits, short_digest, variables,
};
use crate::view::View;

/// Each method comes from the first policy by name that selects the node and has that method.
#[derive(Default)]
pub struct Methods<'a> {
    pub power: Option<(&'a FencePolicy, &'a Power)>,
    pub watchdog: Option<(&'a FencePolicy, &'a Watchdog)>,
}

impl<'a> Methods<'a> {
    pub fn of(view: &'a View, node: &Node) -> Self {
        if node.status.identity.is_empty() {
            return Self::default();
        }
        let selects = |policy: &&FencePolicy| !policy.is_deleting() && policy.spec.selects(&node.metadata.labels);
        let policies = || view.fence_policies.iter().map(AsRef::as_ref).filter(selects);
        Self {
            power: policies().find_map(|policy| Some((policy, policy.spec.power.as_ref()?))),
            watchdog: policies().find_map(|policy| Some((policy, policy.spec.watchdog.as_ref()?))),
        }
    }

    pub fn policies(&self) -> impl Iterator<Item = &'a FencePolicy> {
        self.power.map(|(policy, _)| policy).into_iter().chain(self.watchdog.map(|(policy, _)| policy))
    }
}

/// How to reach one node's switch.
pub struct Switch<'a> {
    pub policy: &'a FencePolicy,
    pub power: &'a Power,
    pub options: Strings,
    pub secret: SecretData,
    /// Changes with any of the above. A Secret counts by its version, since anyone may read this digest.
    pub digest: Name,
}

impl<'a> Switch<'a> {
    pub fn of(view: &View, node: &Node, (policy, power): (&'a FencePolicy, &'a Power)) -> Result<Self, Wait> {
        let unusable = |why: String| Wait::new(Reason::SwitchFailed, format!("{}: {why}", policy.reference()));
        let options = options(node, power).map_err(unusable)?;
        let mut secret = SecretData::new();
        let mut version = None;
        if let Some(key) = power.secret() {
            let Some(stored) = view.secrets.get(&key) else {
                let message = format!("{} needs the secret {key}, which does not exist", policy.reference());
                return Err(Wait::new(Reason::SecretMissing, message).on(Ref::new(Kind::Secret, &key)));
            };
            secret = lines_of(&stored.spec.data).map_err(|why| unusable(format!("in the secret {key}, {why}")))?;
            version = Some((stored.uid(), stored.metadata.generation));
        }
        let digest = short_digest(&(&power.command, &options, power.timeout, version), 12);
        Ok(Self { policy, power, options, secret, digest })
    }

    /// Fails if another node has the very same switch. Switching one of them off would then prove nothing of the other.
    pub fn check_own(&self, view: &View, node: &Node) -> Result<(), String> {
        let has_same = |other: &Node| {
            Methods::of(view, other).power.is_some_and(|(_, power)| {
                (&power.command, power.secret()) == (&self.power.command, self.power.secret())
                    && options(other, power).is_ok_and(|options| options == self.options)
            })
        };
        match view.nodes.iter().find(|other| other.name() != node.name() && has_same(other)) {
            Some(other) => Err(format!(
                "node {} would get the same options; tell them apart with $(BERTH_NODE) or a label's variable",
                other.name()
            )),
            None => Ok(()),
        }
    }
}

fn options(node: &Node, power: &Power) -> Result<Strings, String> {
    let labels = node.metadata.labels.iter().filter(|(_, value)| !value.is_empty());
    let mut known: Strings = labels.map(|(label, value)| (variables::of_label(label), value.to_string())).collect();
    known.insert("BERTH_NODE".into(), node.name().to_string());
    let expand = |(name, value): (&String, &String)| {
        if let Some(missing) = variables::references(value).find(|variable| !known.contains_key(*variable)) {
            return Err(format!("the option {name} needs $({missing}), and node {} has no such label", node.name()));
        }
        let value = variables::expand(value, &known)?;
        check_fence_option(name, &value).map(|()| (name.clone(), value))
    };
    power.options.iter().map(expand).collect()
}

/// A value that was read from a file ends with that file's line break, and may begin with its byte order mark.
fn lines_of(data: &SecretData) -> Result<SecretData, String> {
    if data.len() > limits::FENCE_OPTIONS {
        return Err(format!("there are more than {} keys", limits::FENCE_OPTIONS));
    }
    let line = |(name, value): (&String, &Sensitive)| {
        let value = value.expose().trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        check_fence_option(name, value).map(|()| (name.clone(), Sensitive::new(value)))
    };
    data.iter().map(line).collect()
}
