//! Keeps one link to the leader. It dials, sends heartbeats, and hangs up on a leader that is silent or deposed.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::context::Context;
use super::inputs::Input;
use crate::api::{Down, Rhythm, Up, backoff};
use crate::link::Link;

const FIRST_REDIAL: Duration = Duration::from_millis(10);
const LONGEST_REDIAL: Duration = Duration::from_millis(500);
/// A new leader may have to load its records before it answers.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(5);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);

pub(super) async fn keep_linked(context: Context) {
    let node = &context.config.name;
    let mut failures = 0;
    let mut last_complaint = String::new();
    loop {
        let began = Instant::now();
        let complaint = match open(&context).await {
            Ok((link, heartbeat)) => {
                info!(%node, "linked to the leader");
                last_complaint.clear();
                let Link { up, down } = link;
                let why = tokio::select! {
                    biased;
                    why = listen(&context, down, heartbeat) => why,
                    why = send_heartbeats(&context, up, heartbeat) => why,
                };
                context.inbox.tell(Input::Unlinked).await;
                if began.elapsed() > LONGEST_REDIAL {
                    failures = 0;
                }
                format!("lost the leader: {why}")
            }
            Err(why) => why,
        };
        if complaint != last_complaint {
            warn!(%node, "{complaint}; trying again");
            last_complaint = complaint;
        }
        failures += u32::from(failures < u32::MAX);
        sleep_until(began + backoff(failures, FIRST_REDIAL, LONGEST_REDIAL)).await;
    }
}

async fn open(context: &Context) -> Result<(Link, Rhythm), String> {
    let leaving = || "the agent is stopping".to_owned();
    let hello = context.inbox.ask(Input::Hello).await.ok_or_else(leaving)?;
    let mut link = context.parts.dialer.dial(hello).await.map_err(|why| format!("cannot reach the leader: {why}"))?;
    match timeout(WELCOME_TIMEOUT, link.down.recv()).await {
        Ok(Some(Down::Welcome { term, heartbeat, tick, features })) => {
            let lacking = features.lacking();
            if !lacking.is_empty() {
                info!(node = %context.config.name, ?lacking, "the leader is of an older release");
            }
            let up = link.up.clone();
            context.inbox.ask(|verdict| Input::Welcome { term, features, up, verdict }).await.ok_or_else(leaving)??;
            Ok((link, Rhythm { interval: heartbeat.0.max(SHORTEST_HEARTBEAT), tick: tick.0 }))
        }
        Ok(Some(Down::Refused(why))) => {
            context.inbox.tell(Input::Refused).await;
            Err(format!("the leader refuses this node: {why}"))
        }
        Ok(Some(Down::StandDown(why))) => {
            context.inbox.tell(Input::StandDown).await;
            Err(format!("the leader refuses this node, so its tasks are stopped: {why}"))
        }
        Ok(_) | Err(_) => Err("the leader did not answer the hello".into()),
    }
}

async fn listen(context: &Context, mut down: mpsc::Receiver<Down>, heartbeat: Rhythm) -> &'static str {
    // While the inbox is full, what is behind it on the link has been waiting too.
    let mut backed_up_since = None;
    loop {
        backed_up_since.take_if(|_| down.is_empty());
        match timeout(quickened(context, heartbeat).interval * 2, down.recv()).await {
            Ok(Some(Down::Heartbeat)) => {}
            Ok(Some(message)) => {
                if context.inbox.0.capacity() == 0 {
                    backed_up_since.get_or_insert_with(Instant::now);
                }
                context.inbox.tell(Input::Down(message, backed_up_since.unwrap_or_else(Instant::now))).await;
            }
            Ok(None) => return "the link closed",
            Err(_) => return "it fell silent",
        }
    }
}

/// A watchdog's lease may need quicker heartbeats than the leader has asked for.
fn quickened(context: &Context, asked: Rhythm) -> Rhythm {
    Rhythm { interval: asked.interval.min(context.longest_heartbeat.lock().unwrap_or(Duration::MAX)), ..asked }
}

async fn send_heartbeats(context: &Context, up: mpsc::Sender<Up>, heartbeat: Rhythm) -> &'static str {
    loop {
        sleep(quickened(context, heartbeat).pause(context.parts.clock.now())).await;
        if up.send(Up::Heartbeat).await.is_err() {
            return "the link closed";
        }
    }
}
