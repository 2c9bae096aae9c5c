//! `berth check`: puts a plugin through a volume's whole life, and judges it by the data that real tasks read back.
//!
//! It uses `client`, so it can do only what a user can, and stays away from printing.

mod cases;
mod outcome;
mod rig;
mod scope;
mod survey;
mod task;

use std::collections::BTreeMap;
use std::time::Instant;

use futures::StreamExt;
pub use outcome::{Report, Step, Verdict};
pub use survey::Settings;
use tokio_util::sync::CancellationToken;

use self::cases::Case;
use self::outcome::{Outcome, Stop, skip};
use self::rig::Rig;
use self::scope::Scope;
use self::survey::Survey;
use crate::api::Name;
use crate::client::Client;

/// A check that is ready to run. Nothing has been made yet.
pub struct Check {
    survey: Survey,
    scope: Scope,
    /// Cancelled once a controller or a node has failed. The remaining cases would only blame the driver for that.
    outage: CancellationToken,
}

impl Check {
    /// Fails if the plugin is in no state to be checked, or the token may not write.
    pub async fn prepare(client: &Client, settings: Settings) -> anyhow::Result<Self> {
        let scope = Scope::new(client, settings.step_timeout)?;
        let survey = Survey::take(client, settings).await?;
        Rig::new(&scope, &survey, "trial").check_may_write().await?;
        Ok(Self { survey, scope, outage: CancellationToken::new() })
    }

    pub fn has_met_an_outage(&self) -> bool {
        self.outage.is_cancelled()
    }

    /// The namespace that holds all that the check makes.
    pub fn namespace(&self) -> &Name {
        &self.scope.namespace
    }

    /// Whether the removal at the end has not got through.
    pub fn has_left_records(&self) -> bool {
        !self.scope.is_empty.get()
    }

    /// Runs the cases until `interrupt`, and then removes what is left. `tell` hears of each step as it ends.
    pub async fn run(&self, interrupt: &CancellationToken, tell: impl Fn(&Step)) -> anyhow::Result<Report> {
        let began = Instant::now();
        let steps = async {
            let mut steps = vec![self.run_case(Case::Write, interrupt, &tell).await];
            let is_sound = steps.iter().all(|step| step.verdict == Verdict::Passed);
            for (cases, at_once) in [(Case::QUIET, self.survey.cases_at_once()), (Case::DISRUPTIVE, 1)] {
                let running = futures::stream::iter(cases).enumerate().map(async |(position, case)| match is_sound {
                    true => (position, self.run_case(*case, interrupt, &tell).await),
                    false => (position, Step::new(case.name(), Instant::now(), skip("the first case did not pass"))),
                });
                let in_order: BTreeMap<_, _> = running.buffer_unordered(at_once).collect().await;
                steps.extend(in_order.into_values());
            }
            let began = Instant::now();
            let clean_up = Step::new("clean-up", began, self.scope.close().await);
            tell(&clean_up);
            steps.push(clean_up);
            steps
        };
        let steps = self.scope.watching(steps).await?;
        Ok(Report::new(&self.survey, began.elapsed(), steps))
    }

    async fn run_case(&self, case: Case, interrupt: &CancellationToken, tell: impl Fn(&Step)) -> Step {
        let began = Instant::now();
        let rig = Rig::new(&self.scope, &self.survey, case.name());
        let whole = async {
            let outcome = case.run(&rig).await;
            match self.unless_outage(outcome).await {
                outage @ Err(Stop::Outage(_)) => outage,
                outcome => self.unless_outage(first_failure(outcome, rig.clear().await)).await,
            }
        };
        let outcome = match interrupt.run_until_cancelled(self.outage.run_until_cancelled(Box::pin(whole))).await {
            Some(Some(outcome)) => outcome,
            Some(None) => return Step::new(case.name(), Instant::now(), skip("a controller or a node has failed")),
            None => return Step::new(case.name(), Instant::now(), skip("the check was interrupted")),
        };
        if let Err(Stop::Outage(_)) = outcome {
            self.outage.cancel();
        }
        let step = Step::new(case.name(), began, outcome);
        tell(&step);
        step
    }

    /// A failure is put down to the driver only if the cluster is still sound.
    async fn unless_outage(&self, outcome: Outcome) -> Outcome {
        if let Err(Stop::Failed(_)) = outcome {
            self.survey.confirm(&self.scope.client).await?;
        }
        outcome
    }
}

/// A case fails too if what it made cannot be deleted.
fn first_failure(case: Outcome, removal: outcome::Result<()>) -> Outcome {
    match (Verdict::of(&case), removal) {
        (Verdict::Failed, _) | (_, Ok(())) => case,
        (_, Err(stop)) => Err(stop),
    }
}
