//! The ports of a task on the host's network, which nothing else checks.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, UdpSocket};

use super::{Error, Launch, Result};

/// Fails if another program has one of the task's ports. Otherwise the task would fail with an error of its own, and
/// meanwhile the other program would pass the task's readiness check.
pub fn check_free(launch: &Launch) -> Result<()> {
    for port in &launch.container.ports {
        let address = SocketAddr::new(launch.address, port.task);
        let refusal = if port.udp { UdpSocket::bind(address).err() } else { TcpListener::bind(address).err() };
        if refusal.is_some_and(|error| error.kind() == ErrorKind::AddrInUse) {
            return Err(Error::Failed(format!(
                "{address} is in use by another program; stop that, or choose another port"
            )));
        }
    }
    Ok(())
}
