//! Checks a mount within a deadline. A check that hangs keeps its thread, so each mount gets only one at a time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::decide::MountCheck;
use super::host::Host;

const DEADLINE: Duration = Duration::from_secs(10);
/// A quarter of the runtime's blocking threads. While this many checks hang, no further mount is checked.
const MOST_HUNG: usize = 128;

#[derive(Default)]
pub(super) struct Examiner {
    hung: Mutex<BTreeMap<PathBuf, BoxFuture<'static, MountCheck>>>,
}

impl Examiner {
    pub async fn examine(&self, host: &Arc<dyn Host>, path: &Path) -> MountCheck {
        {
            let mut hung = self.hung.lock();
            hung.retain(|_, check| tokio::task::unconstrained(check).now_or_never().is_none());
            if hung.contains_key(path) {
                return MountCheck::Hung;
            }
            if hung.len() >= MOST_HUNG {
                return MountCheck::Unknown;
            }
        }
        let (host, own_path) = (host.clone(), path.to_owned());
        let mut check = async move { host.examine(&own_path).await }.boxed();
        if let Ok(found) = timeout(DEADLINE, &mut check).await {
            return found;
        }
        self.hung.lock().insert(path.to_owned(), check);
        MountCheck::Hung
    }
}
