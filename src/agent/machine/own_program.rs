//! Finds the files that this process runs from.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use crate::agent::host::OwnProgram;

pub fn find() -> io::Result<OwnProgram> {
    // A file that an upgrade has replaced is marked so, and its successor has the same path.
    let on_disk = |path: &str| PathBuf::from(path.trim_end_matches(" (deleted)"));
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let mapped = maps.lines().filter_map(|line| Some(on_disk(&line[line.find(" /")? + 1..])));
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let libraries: BTreeSet<_> = mapped.filter(|path| name(path).contains(".so")).collect();
    let folders: BTreeSet<_> = libraries.iter().filter_map(|library| library.parent()).map(PathBuf::from).collect();
    Ok(OwnProgram {
        path: on_disk(&std::env::current_exe()?.to_string_lossy()),
        loader: libraries.iter().find(|library| name(library).starts_with("ld-")).cloned(),
        library_folders: folders.into_iter().collect(),
        search_path: std::env::var("PATH").ok(),
    })
}
