//! `berth get`. The server chooses the columns, so they are the same as kubectl's.

use std::collections::BTreeMap;

use futures::{FutureExt, StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::Value;

use super::jsonpath::Template;
use super::{controllers, retained};
use crate::api::{Kind, Name};
use crate::cli::connect::Session;
use crate::cli::select::{Selection, Targets};
use crate::cli::terminal::exit::{self, bad_input};
use crate::cli::terminal::out::{self, Line, Notation, Table, Tone, note, say};
use crate::client::{self, Call, Query, Update, path_of};

/// List records, or watch them change
///
/// `get retained` lists the disks and snapshots that were kept when their records were deleted. With -o yaml it prints
/// the manifests that adopt them. Deleting the event that it names forgets one, and leaves it in the storage.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth get all
  berth get plugins,volumes -w
  berth get allocs -l berth.dev/job=db -o wide
  berth get controllers
  berth get retained -A
  berth get retained data -o yaml | berth apply -f -
  berth get volume/data -o jsonpath='{.status.externalId}'")]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// wide, yaml, json, name or jsonpath=TEMPLATE
    #[arg(short, long, value_name = "FORMAT", value_parser = format)]
    output: Option<Format>,
    /// Go on to print each change
    #[arg(short, long)]
    watch: bool,
    /// Only records with these fields, such as spec.node=node-1
    #[arg(long, value_name = "SELECTOR")]
    field_selector: Option<String>,
    /// Leave out the row of headings
    #[arg(long)]
    no_headers: bool,
    /// Add a column of labels
    #[arg(long)]
    show_labels: bool,
    /// A name that has no record is no error
    #[arg(long)]
    ignore_not_found: bool,
}

#[derive(Clone, PartialEq)]
enum Format {
    Wide,
    Name,
    Document(Notation),
    Path(Template),
}

fn format(text: &str) -> Result<Format, String> {
    match text {
        "wide" => Ok(Format::Wide),
        "name" => Ok(Format::Name),
        "yaml" => Ok(Format::Document(Notation::Yaml)),
        "json" => Ok(Format::Document(Notation::Json)),
        _ => match text.strip_prefix("jsonpath=") {
            Some(template) => template.parse().map(Format::Path),
            None => Err("write wide, yaml, json, name or jsonpath=TEMPLATE".into()),
        },
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.selection.cluster.session()?;
    if let Some(names) = options.selection.names_after(retained::WORD) {
        return get_retained(&options, &session, &names).await;
    }
    if let Some(names) = controllers::named_by(&options.selection) {
        return get_controllers(&options, &session, &names).await;
    }
    let (is_named, calls): (_, Vec<_>) = match options.selection.targets(&session)? {
        Targets::Matching(queries) => {
            let narrowed = |query: Query| options.field_selector.iter().cloned().fold(query, Query::fields);
            (false, queries.into_iter().map(|query| (query.kind, narrowed(query).call())).collect())
        }
        Targets::Named(_) if options.field_selector.is_some() => {
            return Err(bad_input("give names or a selector, not both"));
        }
        Targets::Named(records) => {
            let call = |record| if options.watch { Query::one(record).call() } else { Call::get(path_of(record)) };
            (true, records.iter().map(|record| (record.kind, call(record))).collect())
        }
    };
    let is_table = matches!(options.output, None | Some(Format::Wide));
    let calls: Vec<_> =
        calls.into_iter().map(|(kind, call)| (kind, if is_table { call.as_table() } else { call })).collect();
    let has_several_kinds = calls.iter().any(|(kind, _)| *kind != calls[0].0);
    let mut printer = Printer { options: &options, has_several_kinds, tables: BTreeMap::new(), last_kind: None };
    if options.watch {
        return watch(&session, calls, &mut printer).await;
    }

    let is_single = is_named && calls.len() == 1;
    let mut answers = futures::stream::iter(calls)
        .map(|(kind, call)| session.client.json::<Value>(call).map(move |answer| (kind, answer)))
        .buffered(crate::cli::select::PARALLEL_CALLS);
    let mut found = Vec::new();
    let mut missing = Vec::new();
    while let Some((kind, answer)) = answers.next().await {
        match answer {
            Err(error) if is_named && error.is_not_found() => {
                missing.extend((!options.ignore_not_found).then_some(error))
            }
            answer if is_table || is_named => found.push((kind, answer?)),
            answer => found.extend(client::items(answer?).into_iter().map(|item| (kind, item))),
        }
    }
    match &options.output {
        Some(Format::Document(notation)) if !is_single => {
            notation.print_list(found.into_iter().map(|item| item.1).collect())
        }
        Some(Format::Path(template)) if !is_single => {
            out::fragment(&template.fill(&out::list(found.into_iter().map(|item| item.1).collect())));
        }
        _ => {
            for (kind, answer) in found {
                printer.add(kind, answer, false)?;
            }
            printer.flush();
            if is_table && printer.last_kind.is_none() && !is_named {
                note!("No records found.");
            }
        }
    }
    exit::all_found(missing)
}

async fn get_controllers(options: &Options, session: &Session, names: &[&str]) -> anyhow::Result<()> {
    if options.watch || options.show_labels || options.field_selector.is_some() || options.selection.has_selector() {
        return Err(bad_input("`get controllers` cannot watch, select or show labels"));
    }
    let all = controllers::list(&session.client, names).await?;
    let documents = || all.iter().map(|it| serde_json::json!(it)).collect();
    match &options.output {
        None | Some(Format::Wide) => controllers::print_table(&all, !options.no_headers, names.is_empty()),
        Some(Format::Name) => all.iter().for_each(|it| say!("controller/{}", it.peer.name)),
        Some(Format::Document(notation)) => notation.print_list(documents()),
        Some(Format::Path(template)) => out::fragment(&template.fill(&out::list(documents()))),
    }
    Ok(())
}

async fn get_retained(options: &Options, session: &Session, names: &[&str]) -> anyhow::Result<()> {
    let selection = &options.selection;
    if options.watch || options.show_labels || options.field_selector.is_some() || selection.has_selector() {
        return Err(bad_input("`get retained` cannot watch, select or show labels; narrow it with names or -n"));
    }
    let namespace = if selection.all_namespaces { Name::default() } else { session.namespace.clone() };
    let entries = retained::list(&session.client, &namespace, names, !options.ignore_not_found).await?;
    match &options.output {
        None | Some(Format::Wide) => retained::print_table(&entries, selection.all_namespaces, !options.no_headers),
        Some(Format::Name) => entries.iter().for_each(|entry| say!("{}", entry.event.reference())),
        Some(Format::Document(notation)) => {
            notation.print_list(retained::manifests(&session.client, &namespace, entries).await?)
        }
        Some(Format::Path(template)) => {
            out::fragment(&template.fill(&out::list(retained::manifests(&session.client, &namespace, entries).await?)))
        }
    }
    Ok(())
}

async fn watch(session: &Session, calls: Vec<(Kind, Call)>, printer: &mut Printer<'_>) -> anyhow::Result<()> {
    const MAX_WATCHES: usize = 100;
    if calls.len() > MAX_WATCHES {
        return Err(bad_input(format!(
            "at most {MAX_WATCHES} names can be watched; watch their kind, or use a selector"
        )));
    }
    let watches = calls.into_iter().map(|(kind, call)| session.client.watch(call).map_ok(move |update| (kind, update)));
    let mut updates = futures::stream::select_all(watches);
    while let Some((kind, update)) = out::unless_closed(updates.try_next()).await.transpose()?.flatten() {
        match update {
            Update::Listed(list) if list["kind"] != "Table" => {
                client::items(list).into_iter().try_for_each(|item| printer.add(kind, item, false))?;
            }
            Update::Listed(answer) | Update::Changed(answer) => printer.add(kind, answer, false)?,
            Update::Deleted(answer) => printer.add(kind, answer, true)?,
        }
        printer.flush();
    }
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ServedTable {
    column_definitions: Vec<Column>,
    rows: Vec<Row>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Column {
    name: String,
    format: String,
    priority: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Row {
    cells: Vec<Value>,
    object: Value,
}

struct Printer<'a> {
    options: &'a Options,
    has_several_kinds: bool,
    tables: BTreeMap<Kind, (Vec<Column>, Table)>,
    /// The kind of the rows that were added last.
    last_kind: Option<Kind>,
}

impl Printer<'_> {
    /// Prints `answer`, which is either one record or a table of records. Rows are held until `flush`.
    fn add(&mut self, kind: Kind, answer: Value, is_deleted: bool) -> client::Result<()> {
        match &self.options.output {
            None | Some(Format::Wide) => self.add_rows(kind, ServedTable::deserialize(answer)?, is_deleted),
            Some(Format::Name) => say!("{}/{}", kind.singular(), text(&answer["metadata"]["name"])),
            Some(Format::Path(template)) => out::fragment(&template.fill(&answer)),
            Some(Format::Document(notation)) => {
                if *notation == Notation::Yaml && self.last_kind.replace(kind).is_some() {
                    say!("---");
                }
                notation.print(&answer);
            }
        }
        Ok(())
    }

    fn add_rows(&mut self, kind: Kind, served: ServedTable, is_deleted: bool) {
        let options = self.options;
        let is_new_section = !served.rows.is_empty() && self.last_kind != Some(kind);
        if is_new_section && self.last_kind.is_some() {
            self.flush();
            if !options.no_headers {
                say!("");
            }
        }
        // In a watch, only the first table is sure to name its columns.
        let (columns, table) = self.tables.entry(kind).or_insert((served.column_definitions, Table::default()));
        let is_shown = |column: &Column| column.priority == 0 || options.output == Some(Format::Wide);
        let has_namespace = options.selection.all_namespaces && kind.is_namespaced();
        let framed = |namespace: Line, cells: Vec<Line>, labels: Line| {
            has_namespace.then_some(namespace).into_iter().chain(cells).chain(options.show_labels.then_some(labels))
        };
        if is_new_section {
            self.last_kind = Some(kind);
        }
        if is_new_section && !options.no_headers {
            let heading = |name: &str| Line::new(Tone::Strong, name.to_uppercase());
            let headings = columns.iter().filter(|column| is_shown(column)).map(|column| heading(&column.name));
            table.row(framed(heading("namespace"), headings.collect(), heading("labels")));
        }
        for Row { cells, object } in served.rows {
            let cell = |(column, cell): (&Column, &Value)| match column.format.as_str() {
                "name" if self.has_several_kinds => format!("{}/{}", kind.singular(), text(cell)).into(),
                _ => Line::from(text(cell)),
            };
            let cells = columns.iter().zip(&cells).filter(|(column, _)| is_shown(column)).map(cell).collect();
            let labels = BTreeMap::<Name, Name>::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
            let labels = crate::words::pairs(labels).replace(", ", ",");
            let row = framed(text(&object["metadata"]["namespace"]).into(), cells, labels.into());
            table.row(row.chain(is_deleted.then(|| Line::new(Tone::Faint, "(deleted)"))));
        }
    }

    fn flush(&mut self) {
        if let Some((_, table)) = self.last_kind.and_then(|kind| self.tables.get_mut(&kind)) {
            table.print();
        }
    }
}

fn text(cell: &Value) -> String {
    match cell {
        Value::String(text) => text.clone(),
        Value::Null => "<none>".into(),
        other => other.to_string(),
    }
}
