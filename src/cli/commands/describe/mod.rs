//! `berth describe`: a record, what it is tied to, its conditions and its events.
//!
//! It only reads from the API. `work`, `storage` and `data` choose what to show of each kind, and `sheet` lays it out.

mod data;
mod fencing;
mod secret;
mod sheet;
mod storage;
mod work;

use sheet::Sheet;

use super::events;
use crate::api::{Condition, ConditionStatus, Event, FINALIZER, Kind, LAST_APPLIED, Metadata, Object};
use crate::cli::select::Selection;
use crate::cli::terminal::exit;
use crate::cli::terminal::out::{self, Line, Tone, note, say};
use crate::cli::terminal::time::from_now;
use crate::client::{self, Client, Query};
use crate::words::{listed, pairs};

/// Show records in detail, with what they are tied to and their events
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth describe job/db
  berth describe volume db-data-0
  berth describe plugins")]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.selection.cluster.session()?;
    let (found, missing) = options.selection.targets(&session)?.fetch(&session).await?;
    if found.is_empty() && missing.is_empty() {
        note!("No records found.");
    }
    for (index, object) in found.iter().enumerate().take_while(|_| !out::is_closed()) {
        if index > 0 {
            say!("\n");
        }
        describe(&session.client, object).await?.print();
    }
    exit::all_found(missing)
}

async fn describe(client: &Client, object: &Object) -> client::Result<Sheet> {
    let mut sheet = Sheet::default();
    identity(&mut sheet, object.metadata());
    match object {
        Object::Job(job) => work::job(&mut sheet, job, client.list(&Query::allocations_of(&job.key())).await?),
        Object::JobVersion(version) => work::version(&mut sheet, &version.spec),
        Object::Allocation(allocation) => work::allocation(&mut sheet, allocation),
        Object::Node(node) => {
            let here = |kind| Query::all(kind).field("spec.node", node.name());
            fencing::node(&mut sheet, node);
            work::node(&mut sheet, node, client.list(&here(Kind::Allocation)).await?);
            storage::attachments(&mut sheet, client.list(&here(Kind::Attachment)).await?);
        }
        Object::Plugin(plugin) => {
            let instances = Query::all(Kind::Allocation).field("spec.plugin", plugin.name());
            storage::plugin(&mut sheet, plugin, client.list(&instances).await?);
        }
        Object::Volume(volume) => {
            storage::volume(&mut sheet, volume);
            let query =
                Query::all(Kind::Attachment).within(&volume.metadata.namespace).field("spec.volume", volume.name());
            storage::attachments(&mut sheet, client.list(&query).await?);
        }
        Object::Attachment(attachment) => storage::attachment(&mut sheet, attachment),
        Object::Snapshot(snapshot) => storage::snapshot(&mut sheet, snapshot),
        Object::Transfer(transfer) => data::transfer(&mut sheet, transfer),
        Object::Backup(backup) => data::backup(&mut sheet, backup),
        Object::Repository(repository) => {
            let query = Query::all(Kind::Backup).field("spec.repository", repository.name());
            data::repository(&mut sheet, repository, client.list(&query).await?);
        }
        Object::FencePolicy(policy) => fencing::policy(&mut sheet, policy),
        Object::Secret(stored) => secret::describe(&mut sheet, client, stored).await?,
        Object::Token(token) => {
            sheet.field("Role", token.spec.role);
            sheet.optional("For namespace", token.spec.namespace.as_ref());
            sheet.optional("Expires", token.spec.expires.map(from_now));
        }
        Object::Event(event) => {
            sheet.field("About", &event.spec.about);
            sheet.table("Event", EVENT_HEADINGS, [events::cells(event)]);
            return Ok(sheet);
        }
        Object::Epoch(epoch) => sheet.field("Number", epoch.spec.number),
    }
    if matches!(object.kind(), Kind::Transfer | Kind::Backup | Kind::Repository) {
        data::workers(&mut sheet, client.list(&Query::workers_of(&object.reference())).await?);
    }
    sheet.table(
        "Conditions",
        ["TYPE", "STATUS", "SINCE", "REASON", "MESSAGE"],
        object.conditions().iter().map(condition),
    );

    let mut events: Vec<Event> = client.list(&Query::events_of(&object.reference())).await?;
    events.retain(|event| event.spec.about_uid == object.metadata().uid);
    events.sort_by_key(events::in_order);
    sheet.table("Events", EVENT_HEADINGS, events.iter().map(events::cells));
    Ok(sheet)
}

const EVENT_HEADINGS: [&str; 4] = ["LAST SEEN", "TYPE", "REASON", "MESSAGE"];

fn identity(sheet: &mut Sheet, metadata: &Metadata) {
    sheet.field("Name", &metadata.name);
    sheet.field("Namespace", &metadata.namespace);
    sheet.field("Labels", pairs(&*metadata.labels));
    sheet.field("Annotations", pairs(metadata.annotations.iter().filter(|(key, _)| *key != LAST_APPLIED)));
    sheet.optional("Created", metadata.creation_timestamp.map(from_now));
    sheet.optional("Deletion asked", metadata.deletion_timestamp.map(from_now));
    sheet.field("Finalizers", listed(metadata.finalizers.iter().filter(|finalizer| *finalizer != FINALIZER)));
    sheet.field("Goes with", listed(metadata.owner_references.iter().map(|owner| owner.target(&metadata.namespace))));
}

fn condition(condition: &Condition) -> [Line; 5] {
    let is_true = condition.status == ConditionStatus::True;
    let retry = condition.retry_at.map(|time| format!(" (next try {})", from_now(time))).unwrap_or_default();
    [
        condition.r#type.to_string().into(),
        Line::new(if is_true { Tone::Good } else { Tone::Waiting }, condition.status),
        from_now(condition.last_transition_time).into(),
        if is_true { Line::default() } else { condition.reason.to_string().into() },
        format!("{}{retry}", condition.message).into(),
    ]
}
