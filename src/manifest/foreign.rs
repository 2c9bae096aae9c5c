//! Recognises the files of other systems, for `berth apply` to name and for `berth import` to read.

use std::fmt;

use crate::yaml::Element;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Foreign {
    NomadJob,
    NomadVolume,
    Compose,
    Kubernetes,
}

impl Foreign {
    /// Goes by the fields at the top of a document.
    pub fn of(document: &Element) -> Option<Self> {
        let has = |names: &[&str]| names.iter().any(|name| document.get(name).is_some());
        match document.get("apiVersion").and_then(Element::text) {
            Some(version) if version.starts_with(crate::api::GROUP) => None,
            Some(_) => has(&["kind"]).then_some(Self::Kubernetes),
            None if has(&["kind"]) => None,
            None if has(&["job", "Job", "TaskGroups"]) => Some(Self::NomadJob),
            None if has(&["plugin_id", "PluginID"]) => Some(Self::NomadVolume),
            None => has(&["services"]).then_some(Self::Compose),
        }
    }

    /// Goes by how a line begins, so that a file with a mistake in it is recognised too.
    pub fn of_hcl(text: &str) -> Option<Self> {
        text.lines().find_map(|line| {
            let follows = |word, sign| {
                line.strip_prefix(word).is_some_and(|rest: &str| rest.trim_start().starts_with::<char>(sign))
            };
            let is_job = follows("job", '"') || line.starts_with("job ") && line.trim_end().ends_with('{');
            is_job.then_some(Self::NomadJob).or(follows("plugin_id", '=').then_some(Self::NomadVolume))
        })
    }
}

impl fmt::Display for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::NomadJob => "a Nomad job",
            Self::NomadVolume => "a Nomad volume",
            Self::Compose => "a Compose file",
            Self::Kubernetes => "a Kubernetes manifest",
        })
    }
}
