//! `berth events`.

use std::collections::BTreeMap;

use crate::api::{Event, EventSpec, EventType, Kind, Revision, Timestamp, Uid};
use crate::cli::connect::Cluster;
use crate::cli::select;
use crate::cli::terminal::out::{self, Line, Table, Tone, note};
use crate::cli::terminal::time::from_now;
use crate::client::{Mirror, Query};

/// List what has happened, oldest first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth events --for node/node-1
  berth events -A -w --types Warning")]
pub struct Options {
    /// Only the events of this record
    #[arg(long = "for", value_name = "KIND/NAME", conflicts_with = "all_namespaces")]
    record: Option<String>,
    /// Only events of these types
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = ["Normal", "Warning"])]
    types: Vec<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Go on to print each new event
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.cluster.session()?;
    let query = match &options.record {
        Some(record) => Query::events_of(&select::one(std::slice::from_ref(record), &[], &session.namespace)?),
        None if options.all_namespaces => Query::all(Kind::Event),
        None => Query::all(Kind::Event).within(&session.namespace),
    };
    let is_wanted = |event: &&Event| {
        options.types.is_empty()
            || options.types.iter().any(|name| name.eq_ignore_ascii_case(&event.spec.r#type.to_string()))
    };
    let mut mirror = Mirror::open(&session.client, &[query]).await?;
    let skipped = usize::from(!options.all_namespaces);
    let mut table =
        Table::new(["NAMESPACE", "LAST SEEN", "TYPE", "REASON", "RECORD", "MESSAGE"].into_iter().skip(skipped));
    let mut feed = Feed::default();
    loop {
        let events: Vec<_> = feed.news(&mirror).into_iter().filter(is_wanted).collect();
        if events.is_empty() && !options.watch {
            note!("No events found.");
            return Ok(());
        }
        for event in events {
            let [seen, r#type, reason, message] = cells(event);
            let namespace = event.spec.about.namespace.as_str().into();
            let record = event.spec.about.to_string().into();
            table.row([namespace, seen, r#type, reason, record, message].into_iter().skip(skipped));
        }
        table.print();
        if !options.watch || out::unless_closed(mirror.changed()).await.transpose()?.is_none() {
            return Ok(());
        }
    }
}

/// The cells of an event's row: when it was last seen, its type, its reason and its message.
pub fn cells(event: &Event) -> [Line; 4] {
    let EventSpec { r#type, reason, message, count, last_seen, .. } = &event.spec;
    let times = if *count > 1 { format!(" (x{count})") } else { String::new() };
    let tone = if *r#type == EventType::Warning { Tone::Waiting } else { Tone::Plain };
    [(from_now(*last_seen) + &times).into(), Line::new(tone, r#type), reason.into(), message.into()]
}

pub fn in_order(event: &Event) -> (Timestamp, Revision) {
    (event.spec.last_seen, event.metadata.resource_version)
}

/// Picks out of a mirror the events that are new or have happened again.
#[derive(Default)]
pub struct Feed(BTreeMap<Uid, Revision>);

impl Feed {
    pub fn news<'a>(&mut self, mirror: &'a Mirror) -> Vec<&'a Event> {
        let version = |event: &Event| (event.uid(), event.metadata.resource_version);
        let known = std::mem::replace(&mut self.0, mirror.all().map(version).collect());
        let is_new = |event: &&Event| known.get(&event.uid()) != Some(&event.metadata.resource_version);
        let mut news: Vec<_> = mirror.all().filter(is_new).collect();
        news.sort_by_key(|event| in_order(event));
        news
    }
}
