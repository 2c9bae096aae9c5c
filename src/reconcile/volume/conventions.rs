//! What drivers that were written for Kubernetes expect of a disk's name and parameters, beyond CSI.

use crate::api::{EXTRA_METADATA_ANNOTATION, Plugin, Reason, Strings, Uid, Volume, Wait};

const CLAIM_NAME: &str = "csi.storage.k8s.io/pvc/name";
const CLAIM_NAMESPACE: &str = "csi.storage.k8s.io/pvc/namespace";
const DISK_NAME: &str = "csi.storage.k8s.io/pv/name";
/// Each placeholder that drivers know, and the parameter from which they fill it.
const PLACEHOLDERS: [(&str, &str); 3] = [
    ("${pvc.metadata.name}", CLAIM_NAME),
    ("${pvc.metadata.namespace}", CLAIM_NAMESPACE),
    ("${pv.metadata.name}", DISK_NAME),
];
const DISK_PREFIX: &str = "pvc-";
const JUICEFS: &str = "csi.juicefs.com";

/// The name under which a new disk is asked for. JuiceFS deletes a disk only if it is named so.
pub fn disk_name(volume: &Volume) -> String {
    format!("{DISK_PREFIX}{}", volume.disk_uid())
}

/// Whether the driver answers a delete of this disk with OK, and keeps the disk.
pub fn ignores_delete(provider: &str, disk: &str) -> bool {
    let has_uid = |rest: &str| rest.get(..36).is_some_and(|uid| uid.parse::<Uid>().is_ok());
    provider == JUICEFS && !disk.split(DISK_PREFIX).skip(1).any(has_uid)
}

/// The parameters for CreateVolume. Some drivers refuse any that they do not know, so the volume's names are added
/// only where a placeholder needs them or the Plugin asks for them.
pub fn creation_parameters(volume: &Volume, plugin: &Plugin) -> Result<Strings, Wait> {
    let own = volume.parameters();
    let is_asked_for = plugin.metadata.annotations.get(EXTRA_METADATA_ANNOTATION).is_some_and(|value| value == "true");
    let parameters = if is_asked_for || unfilled(&own).is_some() { with_names(volume) } else { own };
    match sub_dir(&parameters) {
        Some(folder) if folder.contains("${") => {
            let known = PLACEHOLDERS.map(|(placeholder, _)| placeholder).join(", ");
            let message = format!(
                "spec.parameters: subDir {folder:?} has a placeholder that nothing fills, so volumes would share one \
                 folder; the known ones are {known}"
            );
            Err(Wait::new(Reason::Refused, message))
        }
        _ => Ok(parameters),
    }
}

/// Whether these are the parameters that [`with_names`] gives.
pub fn has_names(parameters: &Strings) -> bool {
    PLACEHOLDERS.iter().all(|(_, key)| parameters.contains_key(*key))
}

/// The parameters that the volume's disk was made with.
pub fn sent_parameters(volume: &Volume) -> Strings {
    if volume.status.names_sent { with_names(volume) } else { volume.parameters() }
}

/// A name that the user gave by hand wins.
fn with_names(volume: &Volume) -> Strings {
    let mut parameters = volume.parameters();
    parameters.entry(CLAIM_NAME.into()).or_insert_with(|| volume.name().to_string());
    parameters.entry(CLAIM_NAMESPACE.into()).or_insert_with(|| volume.metadata.namespace.to_string());
    parameters.entry(DISK_NAME.into()).or_insert_with(|| disk_name(volume));
    parameters
}

/// A placeholder that is used in `parameters`, which lack the entry that fills it.
pub fn unfilled(parameters: &Strings) -> Option<&'static str> {
    let is_used = |placeholder: &str| parameters.values().any(|value| value.contains(placeholder));
    let found = PLACEHOLDERS.iter().find(|(placeholder, key)| is_used(placeholder) && !parameters.contains_key(*key));
    found.map(|(placeholder, _)| *placeholder)
}

/// The folder that the NFS and SMB drivers use for a volume with these parameters, if the parameters name one.
pub fn sub_dir(parameters: &Strings) -> Option<String> {
    let mut folder = setting(parameters, "subDir")?.to_owned();
    for (placeholder, key) in PLACEHOLDERS {
        if let Some(value) = parameters.get(key) {
            folder = folder.replace(placeholder, value);
        }
    }
    Some(folder)
}

/// Whether volumes of two namespaces that are made with these parameters could get the same folder.
pub fn mixes_namespaces(parameters: &Strings) -> bool {
    let [_, (namespace, _), (disk, _)] = PLACEHOLDERS;
    setting(parameters, "subDir")
        .is_some_and(|folder| !folder.contains(disk) && !folder.split('/').any(|part| part == namespace))
}

/// Those drivers ignore the case of keys.
pub fn setting<'a>(parameters: &'a Strings, key: &str) -> Option<&'a str> {
    let found = parameters.iter().find(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_empty());
    found.map(|(_, value)| value.as_str())
}
