//! Runs fence agents for the leader.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::context::Context;
use crate::api::{Sensitive, SwitchAction, SwitchAnswer, SwitchOrder, Up, whole_millis};
use crate::redact::Redactor;

/// Beyond this, an order gets no answer, and the leader asks another node.
const MOST_AT_ONCE: usize = 128;
/// A fence agent says last what has gone wrong.
const OUTPUT_BYTES: usize = 500;

/// The runs that the present link has asked for.
#[derive(Default)]
pub(super) struct Switches(JoinSet<()>);

impl Switches {
    pub fn tell_clock(&mut self, context: &Context, up: mpsc::Sender<Up>, id: u64) {
        let millis = whole_millis(context.parts.fencing.lease_clock());
        self.answer(up, async move { Up::Clock { id, millis } });
    }

    pub fn run(&mut self, context: &Context, up: mpsc::Sender<Up>, id: u64, order: SwitchOrder) {
        let context = context.clone();
        self.answer(up, async move { Up::Switched { id, answer: run(&context, &order).await.into() } });
    }

    /// Kills the fence agents. The leader that wanted them may have been replaced, and the node may be back.
    pub fn cancel(&mut self) {
        self.0.abort_all();
    }

    fn answer(&mut self, up: mpsc::Sender<Up>, answer: impl Future<Output = Up> + Send + 'static) {
        while self.0.try_join_next().is_some() {}
        if self.0.len() < MOST_AT_ONCE {
            self.0.spawn(async move { drop(up.send(answer.await).await) });
        }
    }
}

async fn run(context: &Context, order: &SwitchOrder) -> SwitchAnswer {
    let until = Duration::from_millis(order.until_millis);
    let mut answer = SwitchAnswer { action: SwitchAction::Status, code: None, output: "nothing was asked".into() };
    for &action in &order.actions {
        let (code, output) =
            match context.parts.fencing.run_fence_agent(&order.command, input(order, action), until).await {
                Ok(run) => (Some(run.code), run.output),
                Err(error) => (None, error.to_string()),
            };
        answer = SwitchAnswer { action, code, output: quotable(order, &output) };
        if code != Some(0) {
            break;
        }
    }
    answer
}

/// Of two lines for one option the later wins. The Secret comes first, so that it cannot point every node at one switch.
fn input(order: &SwitchOrder, action: SwitchAction) -> Sensitive {
    let plain = order.options.iter().map(|(name, value)| (name, value.as_str()));
    let options = order.secret.iter().map(|(name, value)| (name, value.expose())).chain(plain);
    let lines: String = options.map(|(name, value)| format!("{name}={value}\n")).collect();
    Sensitive::new(format!("{lines}action={action}\n"))
}

/// ClusterLabs' agents print any line of their input that they do not understand.
fn quotable(order: &SwitchOrder, output: &str) -> String {
    let mut redactor = Redactor::default();
    order.secret.values().for_each(|value| redactor.add(value.expose()));
    let redacted = redactor.redact(output).replace(char::is_control, " ");
    let line = redacted.split_whitespace().collect::<Vec<_>>().join(" ");
    line[line.ceil_char_boundary(line.len().saturating_sub(OUTPUT_BYTES))..].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_own_options_win_over_the_secrets_and_the_action_over_both() {
        let order = SwitchOrder {
            command: Vec::new(),
            options: [("ip".into(), "own".into())].into(),
            secret: [("ipaddr".into(), Sensitive::new("shared"))].into(),
            actions: Vec::new(),
            until_millis: 0,
        };
        assert_eq!(input(&order, SwitchAction::Off).expose(), "ipaddr=shared\nip=own\naction=off\n");
    }
}
