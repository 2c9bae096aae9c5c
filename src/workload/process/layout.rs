//! Decides how a process gets its mounts and files, or why it cannot.

use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;

use super::orders::{Layout, Placement, Source};
use crate::file_tree;
use crate::workload::{Context, Error, Launch, Propagation, Result};

pub struct Circumstances<'a> {
    pub root: bool,
    /// The task runs as a user other than the agent's.
    pub other_user: bool,
    /// Where each of the task's config files was written.
    pub files: Vec<PathBuf>,
    pub volumes: &'a Path,
}

pub fn choose(launch: &Launch, circumstances: Circumstances) -> Result<Layout> {
    let placements = placements(launch, circumstances.files)?;
    let shared = launch.host_mounts.iter().find(|mount| mount.propagation == Propagation::Bidirectional);
    let forbidden = match (&launch.plugin, shared) {
        (Some(_), _) => {
            Some("a plugin that runs as a process shares the host's mounts; use a relative path or an image")
        }
        (_, Some(_)) => Some("a Bidirectional host mount rules that out; give the task an image"),
        _ if !circumstances.root => Some("the agent is not root; run it as root, or give the task an image"),
        _ => None,
    };
    let needed = placements.iter().find_map(|placement| Some((placement, why_no_link(placement, &placements)?)));
    // Another user may be unable to follow a link, and a link to a subPath could be redirected after it was checked.
    let preferred = circumstances.other_user || launch.mounts.iter().any(|mount| mount.sub_path.is_some());
    match (needed, forbidden) {
        (Some((Placement { target, .. }, reason)), Some(obstacle)) => {
            Err(Error::Failed(format!("{target:?} {reason}, which takes a private mount namespace, but {obstacle}")))
        }
        (needed, None) if needed.is_some() || preferred => {
            Ok(Layout::Namespace { placements, volumes: circumstances.volumes.into() })
        }
        _ => Ok(Layout::Links(placements)),
    }
}

fn placements(launch: &Launch, files: Vec<PathBuf>) -> Result<Vec<Placement>> {
    let path = |path: &PathBuf, sub_path, read_only| Source::Path { path: path.clone(), sub_path, read_only };
    let volumes = launch.mounts.iter().map(|m| (path(&m.source, m.sub_path.clone(), m.read_only), &m.target));
    let files = launch.files.iter().zip(&files).map(|(file, written)| (path(written, None, false), &file.path));
    let moved = launch.host_mounts.iter().filter(|mount| mount.source != mount.target || mount.read_only);
    let host = moved.map(|mount| (path(&mount.source, None, mount.read_only), &mount.target));
    let tmpfs = launch.tmpfs.iter().map(|tmpfs| (Source::Tmpfs { size_bytes: tmpfs.size_bytes }, &tmpfs.target));

    let mut placements: Vec<Placement> = Vec::new();
    for (source, written) in volumes.chain(files).chain(host).chain(tmpfs) {
        let names = file_tree::names(written).context(|| format!("cannot use the path {written:?}"))?;
        let mut target = PathBuf::from(if written.is_absolute() { "/" } else { "" });
        target.extend(&names);
        if names.is_empty() || placements.iter().any(|earlier| earlier.target == target) {
            return Err(Error::Failed(format!("the path {written:?} is taken; give each mount and file its own")));
        }
        placements.push(Placement { source, target });
    }
    Ok(placements)
}

fn why_no_link(placement: &Placement, all: &[Placement]) -> Option<&'static str> {
    let Placement { source, target } = placement;
    let is_read_only = |path| rustix::fs::statvfs(path).is_ok_and(|fs| fs.f_flag.contains(StatVfsMountFlags::RDONLY));
    match source {
        _ if target.is_absolute() => Some("is an absolute path"),
        Source::Tmpfs { .. } => Some("is a tmpfs"),
        Source::Path { path, read_only: true, .. } if !is_read_only(path) => Some("is read-only"),
        _ if all.iter().any(|other| other.target != *target && target.starts_with(&other.target)) => {
            Some("lies inside another mount")
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::{Mount, PluginPaths, TaskId};

    fn outcome(targets: &[&str], root: bool, change: impl Fn(&mut Launch)) -> String {
        let mut launch = Launch::new(TaskId::new("a", "b"));
        let source = std::env::temp_dir();
        let mount =
            |target: &&str| Mount { source: source.clone(), target: target.into(), read_only: false, sub_path: None };
        launch.mounts = targets.iter().map(mount).collect();
        change(&mut launch);
        match choose(&launch, Circumstances { root, other_user: false, files: vec![], volumes: "/v".as_ref() }) {
            Ok(Layout::Links(_)) => "links".into(),
            Ok(Layout::Namespace { .. }) => "namespace".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_namespace_is_used_only_where_a_link_will_not_do() {
        assert_eq!(outcome(&["data", "./deep/er"], false, |_| ()), "links");
        assert_eq!(outcome(&["data"], true, |_| ()), "links");
        assert_eq!(outcome(&["/data"], true, |_| ()), "namespace");
        assert_eq!(outcome(&["data", "data/wal"], true, |_| ()), "namespace");
        assert_eq!(outcome(&["data"], true, |launch| launch.mounts[0].read_only = true), "namespace");
    }

    #[test]
    fn what_cannot_be_done_is_refused_with_its_cause() {
        let plugin = PluginPaths { socket_dir: "/s".into(), staging_tree: None };
        assert!(outcome(&["/data"], false, |_| ()).contains("the agent is not root"));
        assert!(outcome(&["data"], false, |launch| launch.mounts[0].read_only = true).contains("is read-only"));
        assert!(outcome(&["/data"], true, |launch| launch.plugin = Some(plugin.clone())).contains("a plugin"));
        assert!(outcome(&["../data"], true, |_| ()).contains("`..` is not allowed"));
        for targets in [&["/"][..], &["."], &["a", "./a"]] {
            assert!(outcome(targets, true, |_| ()).contains("is taken"), "{targets:?}");
        }
    }
}
