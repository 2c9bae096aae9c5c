//! Runs the tools that make, check and grow file systems.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub fn locate(tool: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    dirs.map(|dir| dir.join(tool)).find(|candidate| candidate.is_absolute() && candidate.is_file())
}

/// Runs a tool of `package` on `device`.
pub fn run(tool: &str, package: &str, args: &[&str], device: &Path, worst_good_status: i32) -> io::Result<()> {
    let program = locate(tool).ok_or_else(|| io::Error::other(format!("{tool} is missing; install {package}")))?;
    let output = Command::new(program).args(args).arg(device).stdin(Stdio::null()).output()?;
    if output.status.code().is_some_and(|code| code <= worst_good_status) {
        return Ok(());
    }
    let said = [output.stderr, output.stdout].join(&b' ');
    let said = String::from_utf8_lossy(&said).split_whitespace().take(100).collect::<Vec<_>>().join(" ");
    Err(io::Error::other(format!("{tool} ended with {}: {said}", output.status)))
}
