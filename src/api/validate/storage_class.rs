//! Warnings about keys that were copied from a Kubernetes StorageClass into `parameters`. There, Kubernetes itself
//! reads them. Here they reach the driver, which ignores them.

use super::FieldError;
use crate::api::{Object, Strings, VolumeSpec};

const SIDECAR_PREFIX: &str = "csi.storage.k8s.io/";

/// What the record sets in vain. It is accepted all the same.
pub fn warnings(object: &Object) -> Vec<FieldError> {
    let mut maps: Vec<(String, &Strings)> = Vec::new();
    match object {
        Object::Volume(volume) => maps.extend(of_volume("spec", &volume.spec)),
        Object::Snapshot(snapshot) => maps.push(("spec".into(), &snapshot.spec.parameters)),
        Object::Plugin(plugin) => {
            maps.push(("spec.volumeDefaults".into(), &plugin.spec.volume_defaults.parameters));
            maps.push(("spec.snapshotDefaults".into(), &plugin.spec.snapshot_defaults.parameters));
        }
        Object::Job(job) => {
            for (index, template) in job.spec.volume_templates.iter().enumerate() {
                maps.extend(of_volume(&format!("spec.volumeTemplates[{index}].spec"), &template.spec));
            }
        }
        _ => {}
    }
    let warning = |at: &String, key: &String| {
        let message = format!("is read by Kubernetes and does nothing here; {}", remedy(key)?);
        Some(FieldError::new(format_args!("{at}.parameters.{key}"), message))
    };
    maps.iter().flat_map(|(at, map)| map.keys().filter_map(move |key| warning(at, key))).collect()
}

fn of_volume<'a>(at: &str, spec: &'a VolumeSpec) -> impl Iterator<Item = (String, &'a Strings)> + use<'a> {
    let of_schedule = spec.snapshots.as_ref().map(|schedule| (format!("{at}.snapshots"), &schedule.parameters));
    [(at.to_owned(), &spec.parameters)].into_iter().chain(of_schedule)
}

fn remedy(key: &str) -> Option<&'static str> {
    let Some(own) = key.strip_prefix(SIDECAR_PREFIX) else {
        return match key {
            "reclaimPolicy" | "deletionPolicy" => Some("set `reclaim` on the Volume or Snapshot"),
            "volumeBindingMode" => Some("set `createOn` on the Volume"),
            "allowedTopologies" => Some("set `topology` on the Volume"),
            "allowVolumeExpansion" => Some("leave it out, and raise `capacity` to grow a Volume"),
            _ => None,
        };
    };
    if own.eq_ignore_ascii_case("fstype") {
        return Some("set `fsType` on the Volume, or in the Plugin's `volumeDefaults`");
    }
    let call = own.strip_suffix("-secret-name").or(own.strip_suffix("-secret-namespace"))?;
    Some(match call {
        _ if call.starts_with("node-") => {
            "set `nodeSecret: NAMESPACE/NAME` on the Volume, or in the Plugin's `volumeDefaults`"
        }
        _ if call.starts_with("snapshotter") => {
            "set `secret: NAMESPACE/NAME` on the Snapshot, or in the Plugin's `snapshotDefaults`"
        }
        _ => "set `secret: NAMESPACE/NAME` on the Volume, or in the Plugin's `volumeDefaults`",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_names_its_field_and_a_drivers_own_keys_pass() {
        for (key, field) in [
            ("csi.storage.k8s.io/fstype", "`fsType`"),
            ("csi.storage.k8s.io/provisioner-secret-name", "`secret:"),
            ("csi.storage.k8s.io/controller-expand-secret-namespace", "`secret:"),
            ("csi.storage.k8s.io/node-stage-secret-name", "`nodeSecret:"),
            ("csi.storage.k8s.io/snapshotter-list-secret-name", "`snapshotDefaults`"),
            ("reclaimPolicy", "`reclaim`"),
        ] {
            assert!(remedy(key).unwrap().contains(field), "{key}");
        }
        for key in ["csi.storage.k8s.io/pvc/name", "pool", "mountOptions", "my-secret-name"] {
            assert_eq!(remedy(key), None, "{key}");
        }
    }
}
