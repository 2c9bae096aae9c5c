//! What the machine says of itself.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use tracing::warn;

use crate::api::{Cpu, Name, Resources, Size, short_digest};
use crate::credentials;

const ADDRESS_RETRY: Duration = Duration::from_secs(1);

pub(super) fn capacity(given: Resources) -> Resources {
    let cores = std::thread::available_parallelism().ok().and_then(|cores| u32::try_from(cores.get()).ok());
    let info = rustix::system::sysinfo();
    let memory = u64::try_from(u128::from(info.totalram) * u128::from(info.mem_unit)).unwrap_or(u64::MAX);
    Resources {
        cpu: given.cpu.or(cores.map(|cores| Cpu(cores.saturating_mul(1000)))),
        memory: given.memory.or(Some(Size::from_bytes(memory >> 20 << 20))),
    }
}

/// An agent in a container loses its mounts when the container restarts, although the kernel's boot id stays the same.
/// The start time of the first process is therefore part of the id.
pub(super) fn boot_id() -> io::Result<String> {
    const START_TIME_AFTER_NAME: usize = 19;
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let first = match fs::read("/proc/1/stat") {
        Ok(stat) => String::from_utf8_lossy(&stat).into_owned(),
        // The process is hidden from this user. Ignoring any other failure would make it look like a reboot.
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
            String::new()
        }
        Err(error) => return Err(error),
    };
    let started = first.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(START_TIME_AFTER_NAME));
    Ok(format!("{} {}", kernel.trim(), started.unwrap_or_default()))
}

/// Identifies the data folder by its creation time and the machine's firmware id. A copy of a folder is created later
/// than the original, and a cloned virtual machine gets a firmware id of its own. Neither changes with a restart or a
/// rename, as inode numbers and `/etc/machine-id` do on some systems.
pub(super) fn place(data_dir: &Path) -> io::Result<Name> {
    // Some file systems keep no creation time. Not every machine has a firmware id, and only root can read it.
    let born = data_dir.metadata()?.created().ok();
    let firmware_id = match fs::read_to_string("/sys/class/dmi/id/product_uuid") {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
            String::new()
        }
        read => read?,
    };
    Ok(short_digest(&(born, firmware_id.trim().to_lowercase()), 16))
}

/// Any local address of the same family as `peer`.
pub(super) fn any_address_for(peer: SocketAddr) -> SocketAddr {
    SocketAddr::new(if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }, 0)
}

/// Asks the routing table, and sends nothing.
pub(super) fn source_for(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind(any_address_for(peer))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// Finds this machine's address on the route to the controllers. The last address found is kept in `note`, so that a
/// machine that starts without its network still starts its tasks.
pub(super) async fn address_towards(servers: &[String], note: &Path) -> IpAddr {
    let mut has_warned = false;
    loop {
        for server in servers {
            let Ok(uri) = server.parse::<http::Uri>() else { continue };
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            let mut peers: Vec<_> = tokio::net::lookup_host((host, 1)).await.into_iter().flatten().collect();
            peers.sort_by_key(SocketAddr::is_ipv6);
            if let Some(address) = peers.into_iter().find_map(|peer| source_for(peer).ok()) {
                // If the note cannot be written, the worst result is that a later start waits for the network.
                let _ = credentials::write_private(note, format!("{address}\n")).await;
                return address;
            }
        }
        if let Some(address) = fs::read_to_string(note).ok().and_then(|text| text.trim().parse().ok()) {
            return address;
        }
        if !std::mem::replace(&mut has_warned, true) {
            warn!("waiting for a route to {}, to learn this node's address; or give --address", servers.join(" or "));
        }
        tokio::time::sleep(ADDRESS_RETRY).await;
    }
}
