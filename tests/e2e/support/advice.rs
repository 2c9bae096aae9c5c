//! Asks `berth why`, and does what it says.

use berth::api::Reason;
use serde_json::Value;

use super::site::{Site, found};

impl Site {
    /// What `berth why` prints, once the first cause that it gives is this one.
    #[track_caller]
    pub fn explained(&self, record: &str, cause: Reason) -> String {
        let is_it = |text: &String| text.lines().find_map(|line| line.strip_prefix("Cause: ")) == Some(cause.meaning());
        found(&format!("why {record} gives {cause}"), || self.attempt(&["why", record]).ok().filter(is_it))
    }

    /// Waits for the cause, and runs the first command of the advice as it is printed.
    #[track_caller]
    pub fn follow_advice(&self, record: &str, cause: Reason) {
        let answer = self.explained(record, cause);
        // A test that fails shows what it was told.
        eprintln!("{answer}");
        self.run(answer.lines().find_map(|line| line.strip_prefix("    berth ")).expect("a command is advised"));
    }

    /// Waits until the record is ready, and has no other condition that is false.
    #[track_caller]
    pub fn waits_for_nothing(&self, record: &str) {
        self.ready(record);
        let is_true = |condition: &Value| condition["status"] == "True";
        self.once(record, "waits for nothing", |it| {
            it["status"]["conditions"].as_array().is_some_and(|all| all.iter().all(is_true))
        });
    }
}
