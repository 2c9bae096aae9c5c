//! Random bytes that are fit for keys and tokens.

use std::io;

use ring::rand::{SecureRandom, SystemRandom};

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("the kernel gives no random bytes"))?;
    Ok(bytes)
}
