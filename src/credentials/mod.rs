//! What proves who is who: TLS to a controller, tokens, random bytes, and the private files that keep them.

mod private_file;
mod random;
mod read_ahead;
mod tls;
mod token;

pub use private_file::{PrivateFile, write_private};
pub use random::random;
pub use read_ahead::ReadAhead;
pub use tls::{
    Connection, Connector, DialError, FRAME_BYTES, HTTP2, PLAIN_LINK, SERVER_NAME, crypto_provider, http2_client,
    tune_socket,
};
pub use token::{Bearer, Digest, JoinToken};
