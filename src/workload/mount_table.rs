//! The mounts that this process sees.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use super::{Context, Result};

#[derive(Debug, PartialEq, Eq)]
pub struct MountEntry {
    /// The folder of the file system that appears at `point`.
    pub root: PathBuf,
    pub point: PathBuf,
    pub shared: bool,
    pub kind: String,
    pub options: String,
}

/// In the order in which they were mounted.
pub fn read() -> Result<Vec<MountEntry>> {
    let table = std::fs::read("/proc/self/mountinfo").context(|| "cannot read the mount table".into())?;
    Ok(parse(&table))
}

/// Every path at which this process sees a mount.
pub fn mount_points() -> Result<Vec<PathBuf>> {
    Ok(read()?.into_iter().map(|entry| entry.point).collect())
}

pub fn parse(table: &[u8]) -> Vec<MountEntry> {
    let entry = |line: &[u8]| {
        let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
        let dash = 6 + fields.get(6..)?.iter().position(|field| *field == b"-")?;
        Some(MountEntry {
            root: unescape(fields[3]),
            point: unescape(fields[4]),
            shared: fields[6..dash].iter().any(|tag| tag.starts_with(b"shared:")),
            kind: String::from_utf8_lossy(fields.get(dash + 1)?).into(),
            options: String::from_utf8_lossy(fields.get(dash + 3)?).into(),
        })
    };
    table.split(|byte| *byte == b'\n').filter_map(entry).collect()
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_paths_and_propagation_are_read() {
        let table =
            parse(b"50 32 254:0 /a /my\\040disk\\134x rw master:2 shared:1 - ext4 /dev/vda rw,discard\nshort\n");
        let root = "/a".into();
        let point = "/my disk\\x".into();
        assert_eq!(
            table,
            [MountEntry { root, point, shared: true, kind: "ext4".into(), options: "rw,discard".into() }]
        );
    }
}
