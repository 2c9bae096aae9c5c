//! Lets a container that SELinux confines use its volumes and files.

use std::path::Path;

use bollard::models::{HostConfig, Mount};

use super::request::Bind;
use crate::workload::mount_table::MountEntry;

/// Has the engine relabel what may be relabelled. Only the older form of a mount, a line of text, can ask for that.
/// The label is the one that all containers share, because each run is a new container and tasks share volumes.
pub fn relabel(config: &mut HostConfig, binds: &[Bind], mounted: &[MountEntry]) {
    let line = |mount: &Mount| {
        let (source, target) = (mount.source.as_deref()?, mount.target.as_deref()?);
        let may_relabel = binds.iter().any(|bind| bind.may_relabel && bind.source.as_os_str() == source);
        let may_relabel = may_relabel && takes_labels(Path::new(source), mounted);
        // A read-only mount cannot be relabelled, and the line has no way to quote a colon.
        let is_possible = mount.read_only != Some(true) && !source.contains(':') && !target.contains(':');
        (may_relabel && is_possible).then(|| format!("{source}:{target}:z"))
    };
    let mounts = config.mounts.get_or_insert_default();
    config.binds = Some(mounts.iter().filter_map(line).collect());
    mounts.retain(|mount| line(mount).is_none());
}

/// NFS, SMB and a mount with `context=` take none, and Podman 4 does not start a container that asks for one there.
fn takes_labels(path: &Path, mounted: &[MountEntry]) -> bool {
    let enclosing = mounted.iter().filter(|entry| path.starts_with(&entry.point)).max_by_key(|entry| &entry.point);
    enclosing.is_some_and(|entry| entry.options.split(',').any(|option| option == "seclabel"))
}

#[cfg(test)]
mod tests {
    use super::super::engine::Brand;
    use super::super::request::{Setting, build};
    use super::*;
    use crate::workload::{Launch, Propagation, TaskId, mount_table};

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
            brand: Brand::Podman,
            name: "n",
            full_id: "i",
            image: "m",
            image_signal: None,
            working_dir,
            binds,
        };
        let mut config = build(&Launch::new(TaskId::new("a", "b")), &setting).host_config.unwrap();
        let mounted =
            b"1 0 8:1 / / rw - ext4 /dev/sda rw,seclabel\n2 1 0:9 / /volumes/nfs rw - nfs4 host:/ rw,vers=4.2";
        relabel(&mut config, binds, &mount_table::parse(mounted));
        assert_eq!(config.binds.unwrap(), ["/volumes/a:/work/data:z"]);
        let others: Vec<_> = config.mounts.unwrap().into_iter().filter_map(|mount| mount.source).collect();
        assert_eq!(others, ["/volumes/b", "/volumes/c", "/etc", "/volumes/nfs/folder"]);
    }
}
