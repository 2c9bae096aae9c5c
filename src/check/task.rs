//! A running task of the check, in which commands write data and read it back.

use tokio::time::timeout;

use super::outcome::{Result, Stop, fail};
use super::scope::Scope;
use crate::api::{Allocation, Size};
use crate::client::{Call, path_of};
use crate::link::Frame;

/// The commands print a line or two, unless something is wrong.
const MAX_OUTPUT_BYTES: usize = 1024;
/// Makes a file of 1 MiB, prints its checksum, and copies it to `$1`.
const WRITE: &str = r#"
    dd if=/dev/urandom of=piece bs=4096 count=256 2>/dev/null
    cksum <piece
    errors=$(dd if=piece of="$1" bs=65536 conv=fsync 2>&1) || { echo "$errors" | head -n 1 >&2; exit 1; }"#;
const READ: &str = r#"exec <"$1"; head -c 1048576 | cksum"#;

pub struct Task<'a> {
    pub scope: &'a Scope,
    pub allocation: Allocation,
}

/// Data that has been written, known by its checksum.
pub struct Piece(String);

impl Task<'_> {
    /// Runs a shell script with `$1` set. Gives what it printed if it succeeds, and its errors if not.
    pub async fn attempt(&self, script: &str, argument: &str) -> Result<std::result::Result<String, String>> {
        let words = ["sh", "-ec", script, "sh", argument];
        let call = Call::post(path_of(&self.allocation.reference()) + "/exec");
        let call = words.iter().fold(call, |call, word| call.with("command", word));
        let exchange = async {
            let (_input, mut answer) = self.scope.client.tunnel(call).await?;
            let (mut output, mut errors) = (Vec::new(), Vec::new());
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
            loop {
                match answer.frame().await.map_err(|error| Stop::Outage(error.to_string()))? {
                    Some(Frame::Stdout(bytes)) => output.extend(bytes),
                    Some(Frame::Stderr(bytes)) => errors.extend(bytes),
                    Some(Frame::Exit(0)) => return Ok(Ok(text(&output))),
                    Some(Frame::Exit(_)) => return Ok(Err(text(&errors))),
                    Some(Frame::Error(message)) => return fail(message),
                    Some(_) => {}
                    None => return Err(Stop::Outage("the connection closed before a command had ended".into())),
                }
                output.truncate(MAX_OUTPUT_BYTES);
                errors.truncate(MAX_OUTPUT_BYTES);
            }
        };
        let limit = self.scope.step_timeout;
        let hung =
            |_| fail(format!("a command on {} has hung for {limit}, as on a hung mount", self.allocation.spec.node));
        timeout(limit.0, exchange).await.unwrap_or_else(hung)
    }

    /// As [`Self::attempt`], for a script that must succeed. `what` says what it does.
    pub async fn run(&self, what: &str, script: &str, argument: &str) -> Result<String> {
        let node = &self.allocation.spec.node;
        self.attempt(script, argument).await?.or_else(|errors| fail(format!("cannot {what} on {node}: {errors}")))
    }

    pub async fn write(&self, path: &str) -> Result<Piece> {
        Ok(Piece(self.run("write to the volume", WRITE, path).await?))
    }

    /// Fails, with `otherwise` as its first words, unless the path holds the piece.
    pub async fn expect(&self, path: &str, piece: &Piece, otherwise: &str) -> Result<()> {
        match self.attempt(READ, path).await? {
            Ok(checksum) if checksum == piece.0 => Ok(()),
            Ok(_) => fail(format!("{otherwise}: {path} has other content on {}", self.allocation.spec.node)),
            Err(errors) => fail(format!("{otherwise}: {errors}")),
        }
    }

    pub async fn holds(&self, test: &str, argument: &str) -> Result<bool> {
        Ok(self.attempt(test, argument).await?.is_ok())
    }

    pub async fn has(&self, path: &str) -> Result<bool> {
        self.holds(r#"test -e "$1""#, path).await
    }

    pub async fn is_root(&self) -> Result<bool> {
        self.holds(r#"test "$(id -u)" = 0"#, "").await
    }

    /// The size of the file system at the path.
    pub async fn size_of(&self, path: &str) -> Result<Size> {
        let table = self.run("measure the volume", r#"stat -f -c '%b %S' "$1/.""#, path).await?;
        let mut numbers = table.split(' ').map(|number| number.parse::<u64>().ok());
        match numbers.try_fold(1, |product: u64, number| product.checked_mul(number?)) {
            Some(bytes) => Ok(Size::from_bytes(bytes)),
            None => fail(format!("cannot read the volume's size from {table:?}")),
        }
    }
}
