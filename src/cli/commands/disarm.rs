//! `berth disarm` and `berth arm`.

use serde_json::json;

use crate::api::{ConditionType, FencePolicy, FencePolicySpec, Kind, Object, Reason, Span};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::{note, say};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::client::{Client, Mirror, Query};

#[derive(clap::Args)]
pub struct Policies {
    /// Only these FencePolicies [default: all]
    #[arg(value_name = "POLICY")]
    names: Vec<String>,
    #[command(flatten)]
    cluster: Cluster,
}

impl Policies {
    /// Fetches every policy before any is changed, so that a misspelt name changes none.
    async fn set(&self, disarmed: bool) -> anyhow::Result<(Client, Vec<FencePolicy>)> {
        let Session { client, namespace } = self.cluster.session()?;
        let mut policies = match self.names.is_empty() {
            true => client.list::<FencePolicySpec>(&Query::all(Kind::FencePolicy)).await?,
            false => Vec::new(),
        };
        for name in self.names.chunks(1) {
            policies.push(client.get(&select::one(name, &[Kind::FencePolicy], &namespace)?.key()).await?);
        }
        if policies.is_empty() {
            note!("There is no FencePolicy, so nothing is fenced by itself.");
        }
        for policy in &mut policies {
            *policy = client.patch(&policy.key(), &json!({"spec": {"disarmed": disarmed}})).await?;
        }
        Ok((client, policies))
    }
}

/// Stop fencing nodes automatically, for maintenance of the controllers or the network
///
/// It returns once every node that is heard has disarmed its watchdog. Until `berth arm`, nothing is switched off, losing
/// the controllers stops no task, and a lost node waits for `berth fence`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth disarm
  berth disarm rack-a")]
pub struct Disarm {
    #[command(flatten)]
    policies: Policies,
    /// How long to wait; 0 is no limit
    #[arg(long, default_value = "2m", value_name = "DURATION")]
    timeout: Span,
}

pub async fn disarm(options: Disarm) -> anyhow::Result<()> {
    let (client, policies) = options.policies.set(true).await?;
    let written: Vec<_> = policies.into_iter().map(Object::from).collect();
    let mut mirror = Mirror::open(&client, &[Query::all(Kind::FencePolicy)]).await?;
    let judge =
        |mirror: &Mirror| written.iter().map(|policy| progress::after_write(mirror, policy, standing)).collect();
    Progress::new(options.timeout).follow(&mut mirror, judge).await
}

fn standing(policy: &Object) -> Standing {
    match progress::staleness(policy) {
        Some(why) => Standing::Waiting(why),
        None if policy.conditions().reason() == Some(Reason::Disarmed) => Standing::Done("is disarmed".into()),
        None => Standing::Waiting(progress::unmet(policy, ConditionType::Ready).unwrap_or("it was armed again".into())),
    }
}

pub async fn arm(policies: Policies) -> anyhow::Result<()> {
    policies.set(false).await?.1.iter().for_each(|policy| say!("{} armed", policy.reference()));
    Ok(())
}
