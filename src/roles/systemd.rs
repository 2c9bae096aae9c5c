//! What a role tells systemd and asks of it. Outside a unit of `Type=notify`, none of this does anything.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

const ASK_TIMEOUT: Duration = Duration::from_secs(20);
/// How far ahead the stop timeout is kept.
const EXTENSION_MICROS: u32 = 60_000_000;

pub fn say_ready() {
    notify(NotifyState::Ready);
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Whether systemd is shutting the machine down. It sends the same signal when it only restarts the unit.
pub async fn is_machine_going_down() -> bool {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return false;
    }
    let asked =
        Command::new("systemctl").arg("is-system-running").env_remove("NOTIFY_SOCKET").kill_on_drop(true).output();
    match timeout(ASK_TIMEOUT, asked).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(answer) => answer.stdout.trim_ascii() == b"stopping",
        Err(error) => {
            tracing::warn!("cannot ask systemctl whether the machine is going down, so tasks keep running: {error}");
            false
        }
    }
}

/// Keeps the unit's stop timeout from running out during `work`, which must have a time limit of its own.
pub async fn with_more_time<T>(work: impl Future<Output = T>) -> T {
    let extend = async {
        loop {
            notify(NotifyState::ExtendTimeoutUsec(EXTENSION_MICROS));
            sleep(Duration::from_micros(EXTENSION_MICROS.into()) / 4).await;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = extend => never,
    }
}
