//! Checks a mount within a deadline. A check that hangs keeps its thread, so each mount gets only one at a time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::decide::{MountCheck, Target};
use super::host::Host;
use super::layout::Layout;

const DEADLINE: Duration = Duration::from_secs(10);
/// A dead mount gets its tasks stopped, so one error is not enough.
const SECOND_LOOK_AFTER: Duration = Duration::from_secs(1);
/// A quarter of the runtime's blocking threads. While this many checks hang, no further mount is checked.
const MOST_HUNG: usize = 128;

#[derive(Default)]
pub(super) struct Examiner {
    /// By path and [`Target::publish`], since a check of a mount that has been replaced may hang on.
    hung: Mutex<BTreeMap<(PathBuf, u32), BoxFuture<'static, MountCheck>>>,
}

impl Examiner {
    pub async fn examine(&self, host: &Arc<dyn Host>, layout: &Layout, target: &Target) -> MountCheck {
        let path = layout.target(&target.plugin, target.attachment, target.allocation);
        let found = self.look(host, &path, target.publish).await;
        if !matches!(found, MountCheck::Dead(_) | MountCheck::Gone) {
            return found;
        }
        sleep(SECOND_LOOK_AFTER).await;
        self.look(host, &path, target.publish).await
    }

    async fn look(&self, host: &Arc<dyn Host>, path: &Path, publish: u32) -> MountCheck {
        let key = (path.to_owned(), publish);
        {
            let mut hung = self.hung.lock();
            hung.retain(|_, check| tokio::task::unconstrained(check).now_or_never().is_none());
            if hung.contains_key(&key) {
                return MountCheck::Hung;
            }
            if hung.len() >= MOST_HUNG {
                let has_hung = hung.keys().any(|(other, _)| other == path);
                return if has_hung { MountCheck::Hung } else { MountCheck::Unknown };
            }
        }
        let (host, own_path) = (host.clone(), path.to_owned());
        let mut check = async move { host.examine(&own_path).await }.boxed();
        if let Ok(found) = timeout(DEADLINE, &mut check).await {
            return found;
        }
        self.hung.lock().insert(key, check);
        MountCheck::Hung
    }
}
