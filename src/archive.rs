//! A file or a folder as one stream, for `berth cp`: one byte that says which it is, and then a tar archive.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const FOLDER: u8 = b'd';
const FILE: u8 = b'f';

/// `path` itself may be reached through links. Those within a folder are kept as links.
pub fn pack(path: &Path, mut to: impl Write) -> io::Result<()> {
    let found = fs::metadata(path)?;
    if !found.is_dir() && !found.is_file() {
        return Err(io::Error::other("it is neither a file nor a folder"));
    }
    to.write_all(&[if found.is_dir() { FOLDER } else { FILE }])?;
    // A builder that is dropped ends its archive, which would pass a failed one off as whole.
    let mut builder = std::mem::ManuallyDrop::new(tar::Builder::new(&mut to));
    builder.follow_symlinks(false);
    if found.is_dir() {
        builder.append_dir_all(".", path.canonicalize()?)?;
    } else {
        builder.append_file("file", &mut fs::File::open(path)?)?;
    }
    builder.finish()?;
    to.flush()
}

/// Where a copy of something called `name` goes when it is sent to `path`, as with `cp -r`.
pub fn destination(path: &Path, name: Option<&OsStr>) -> io::Result<PathBuf> {
    match name {
        Some(name) if path.is_dir() => Ok(path.join(name)),
        _ if !path.is_dir() && path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            Err(io::Error::other("there is no such folder"))
        }
        _ => Ok(path.to_owned()),
    }
}

/// Nothing in the archive can lead outside `to`. A single file replaces the old one only once it is whole.
pub fn unpack(mut from: impl Read, to: &Path) -> io::Result<()> {
    let mut sort = [0];
    from.read_exact(&mut sort)?;
    let mut archive = tar::Archive::new(&mut from);
    if sort == [FOLDER] {
        if !to.is_dir() {
            fs::create_dir(to)?;
        }
        archive.unpack(to)?;
    } else {
        let mut file = archive.entries()?.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        if !matches!(file.header().entry_type(), tar::EntryType::Regular | tar::EntryType::GNUSparse) {
            return Err(io::Error::other("what was sent is not a file"));
        }
        let draft = to.with_file_name(format!(".berth-cp-{}", std::process::id()));
        let written =
            file.unpack(&draft).and_then(|_| fs::File::open(&draft)?.sync_all()).and_then(|()| fs::rename(&draft, to));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    }
    // The second of the two empty blocks at the end shows that the sender got that far.
    match io::copy(&mut from, &mut io::sink())? {
        512.. => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// An error with its causes, which the `tar` crate keeps out of its own messages.
pub fn describe(error: io::Error) -> String {
    format!("{:#}", anyhow::Error::from(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(path: &Path) -> Vec<u8> {
        let mut bytes = Vec::new();
        pack(path, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_stream_that_is_cut_short_replaces_nothing_and_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let [new, old] = ["new", "old"].map(|name| folder.path().join(name));
        fs::write(&new, vec![7; 4096]).unwrap();
        fs::write(&old, "kept").unwrap();
        assert!(unpack(&packed(&new)[..2000], &old).is_err());
        assert_eq!(fs::read_to_string(&old).unwrap(), "kept");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);

        let whole = packed(folder.path());
        let copy = tempfile::tempdir().unwrap();
        assert!(unpack(&whole[..whole.len() - 1024], copy.path()).is_err());
        unpack(&whole[..], copy.path()).unwrap();
        assert_eq!(fs::read(copy.path().join("new")).unwrap(), vec![7; 4096]);
    }

    #[test]
    fn a_link_in_the_archive_does_not_lead_a_later_file_outside() {
        let [outside, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut builder = tar::Builder::new(vec![FOLDER]);
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_entry_type(tar::EntryType::Symlink);
        builder.append_link(&mut header, "way", outside.path()).unwrap();
        header.set_entry_type(tar::EntryType::Regular);
        builder.append_data(&mut header, "way/file", io::empty()).unwrap();
        assert!(unpack(&builder.into_inner().unwrap()[..], to.path()).is_err());
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
