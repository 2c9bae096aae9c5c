//! Mounts in their older form, a line of text. Only that form can ask for an SELinux label, and Podman 4 brings along
//! what is mounted below the source only for that form. Without those mounts, a restarted plugin cannot unmount.

use std::path::Path;

use bollard::models::{HostConfig, Mount};

use super::engine::Brand;
use super::request::Bind;
use crate::workload::mount_table::MountEntry;
use crate::workload::{Error, Propagation, Result};

/// Turns the mounts that need it into lines. `mounted` is the host's mount table if the engine uses SELinux, and
/// otherwise empty. The label is the one that all containers share, because each run is a new container and tasks share
/// volumes.
pub fn restate(config: &mut HostConfig, binds: &[Bind], brand: Brand, mounted: &[MountEntry]) -> Result<()> {
    let (mut lines, mut others) = (Vec::new(), Vec::new());
    for (bind, mount) in binds.iter().zip(config.mounts.take().unwrap_or_default()) {
        let options = options(bind, brand, mounted);
        match line(&mount, &options) {
            Some(line) if !options.is_empty() => lines.push(line),
            None if brand == Brand::Podman && bind.propagation == Propagation::Bidirectional => {
                return Err(Error::Engine(format!("Podman cannot share {:?}; use paths without a colon", bind.source)));
            }
            _ => others.push(mount),
        }
    }
    config.binds = Some(lines);
    config.mounts = Some(others);
    Ok(())
}

/// They are empty if the newer form will do.
fn options(bind: &Bind, brand: Brand, mounted: &[MountEntry]) -> Vec<&'static str> {
    let mut options = Vec::new();
    // A read-only mount cannot be relabelled.
    if bind.may_relabel && !bind.read_only && takes_labels(&bind.source, mounted) {
        options.push("z");
    }
    if brand == Brand::Podman {
        options.extend(["rbind", if bind.read_only { "ro" } else { "rw" }]);
        options.extend(match bind.propagation {
            Propagation::None => None,
            Propagation::HostToTask => Some("rslave"),
            Propagation::Bidirectional => Some("rshared"),
        });
    }
    options
}

/// A line has no way to quote a colon.
fn line(mount: &Mount, options: &[&str]) -> Option<String> {
    let (source, target) = (mount.source.as_deref()?, mount.target.as_deref()?);
    (!source.contains(':') && !target.contains(':')).then(|| format!("{source}:{target}:{}", options.join(",")))
}

/// NFS, SMB and a mount with `context=` take none, and Podman 4 does not start a container that asks for one there.
fn takes_labels(path: &Path, mounted: &[MountEntry]) -> bool {
    let enclosing = mounted.iter().filter(|entry| path.starts_with(&entry.point)).max_by_key(|entry| &entry.point);
    enclosing.is_some_and(|entry| entry.options.split(',').any(|option| option == "seclabel"))
}

#[cfg(test)]
mod tests {
    use super::super::request::{Setting, build};
    use super::*;
    use crate::workload::{Launch, TaskId, mount_table};

    #[test]
    fn volumes_are_relabelled_and_the_hosts_own_paths_are_not() {
        let bind = |source: &str, target: &str, may_relabel, read_only| Bind {
            source: source.into(),
            target: target.into(),
            read_only,
            propagation: Propagation::None,
            device: None,
            may_relabel,
        };
        let binds = &[
            bind("/volumes/a", "data", true, false),
            bind("/volumes/b", "/read", true, true),
            bind("/volumes/c", "/odd:rw", true, false),
            bind("/etc", "/host", false, false),
            bind("/volumes/nfs/folder", "/shared", true, false),
        ];
        let working_dir = "/work".as_ref();
        let setting = Setting {
            brand: Brand::Docker,
            name: "n",
            full_id: "i",
            image: "m",
            image_signal: None,
            image_path: None,
            working_dir,
            binds,
        };
        let mut config = build(&Launch::new(TaskId::new("a", "b")), &setting).host_config.unwrap();
        let mounted =
            b"1 0 8:1 / / rw - ext4 /dev/sda rw,seclabel\n2 1 0:9 / /volumes/nfs rw - nfs4 host:/ rw,vers=4.2";
        restate(&mut config, binds, Brand::Docker, &mount_table::parse(mounted)).unwrap();
        assert_eq!(config.binds.unwrap(), ["/volumes/a:/work/data:z"]);
        let others: Vec<_> = config.mounts.unwrap().into_iter().filter_map(|mount| mount.source).collect();
        assert_eq!(others, ["/volumes/b", "/volumes/c", "/etc", "/volumes/nfs/folder"]);
    }
}
