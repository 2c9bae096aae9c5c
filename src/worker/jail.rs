//! Shuts this process in with a volume, so that no path and no link leads to anything else that can be written or that is
//! private.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::fs::StatVfsMountFlags;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{CapabilitySet, UnshareFlags};

/// Where the volume is, inside.
pub const VOLUME: &str = "/volume";
/// What programs need in order to run.
const SYSTEM: [&str; 11] = [
    "usr",
    "bin",
    "sbin",
    "lib",
    "lib32",
    "lib64",
    "etc/alternatives",
    "etc/ld.so.cache",
    "etc/passwd",
    "etc/group",
    "etc/localtime",
];
const DEVICES: [&str; 5] = ["dev/null", "dev/zero", "dev/random", "dev/urandom", "dev/tty"];
/// Enough to manage any file in the volume. The others could undo the walls.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETFCAP);

/// Afterwards the root has [`VOLUME`], an empty `/tmp`, and the node's programs, which cannot be written. The process
/// must have one thread.
pub fn enter(volume: &Path) -> io::Result<()> {
    let volume = volume.canonicalize()?;
    let root = std::env::current_dir()?.join("root");
    fs::create_dir_all(&root)?;
    let is_root = rustix::process::geteuid().is_root();
    let show = |source: &Path, target: &Path, flags| show(source, target, flags, is_root);
    leave_the_nodes_mounts()?;
    rustix::mount::mount("jail", &root, "tmpfs", MountFlags::NOSUID, c"mode=755,size=64m")?;
    for path in SYSTEM {
        show(&Path::new("/").join(path), &root.join(path), MountFlags::RDONLY)?;
    }
    for path in DEVICES {
        show(&Path::new("/").join(path), &root.join(path), MountFlags::empty())?;
    }
    // A device file in the volume could lead to any disk.
    let flags = if volume.is_dir() { MountFlags::NODEV } else { MountFlags::empty() };
    show(&volume, &root.join(&VOLUME[1..]), flags)?;
    fs::create_dir(root.join("tmp"))?;

    std::env::set_current_dir(&root)?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}

fn leave_the_nodes_mounts() -> io::Result<()> {
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
    let flags = if user.is_root() { UnshareFlags::NEWNS } else { UnshareFlags::NEWNS | UnshareFlags::NEWUSER };
    // SAFETY: the table of file descriptors is not unshared.
    unsafe { rustix::thread::unshare_unsafe(flags) }?;
    if !user.is_root() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", user.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", group.as_raw()))?;
    }
    Ok(rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Makes `source` appear at `target`, if it exists.
fn show(source: &Path, target: &Path, flags: MountFlags, is_root: bool) -> io::Result<()> {
    if !source.try_exists()? {
        return Ok(());
    }
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    if source.is_dir() { fs::create_dir(target) } else { File::create_new(target).map(drop) }?;
    if is_root {
        // The remount below would not reach the mounts within it, so those are left out.
        rustix::mount::mount_bind(source, target)?;
    } else {
        // A user may not uncover what a mount hides, and can write there only what that user could anyway.
        rustix::mount::mount_bind_recursive(source, target)?;
    }
    if !flags.is_empty() {
        // A remount replaces all flags, and must not shed any restriction.
        let restrictions = StatVfsMountFlags::RDONLY
            | StatVfsMountFlags::NOSUID
            | StatVfsMountFlags::NODEV
            | StatVfsMountFlags::NOEXEC;
        let kept = MountFlags::from_bits_retain((rustix::fs::statvfs(target)?.f_flag & restrictions).bits() as _);
        rustix::mount::mount_remount(target, MountFlags::BIND | flags | kept, "")?;
    }
    Ok(())
}

/// Keeps the programs that this process runs from changing mounts or opening files by their handles.
pub fn give_up_powers() -> io::Result<()> {
    for capability in CapabilitySet::all().difference(KEPT).iter() {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // The kernel is older than the capability.
            Err(rustix::io::Errno::INVAL) => {}
            other => other?,
        }
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}
