// One record: why it is as it is, its facts, what belongs to it, and its events.

import { badge, factsOf, link, nameLink, path, relative } from "./columns.js";
import { box, element } from "./dom.js";
import { addressOf, all, find, idOf, isWaiting, spelled } from "./model.js";

/** @typedef {import("./model.js").Row} Row */
/** @typedef {import("./link.js").Chain} Chain */
/** @typedef {import("./dom.js").Child} Child */

const MOST_LISTED = 20;

/**
 * Advice marks field names and commands with backticks.
 * @param {string} text
 */
function prose(text) {
  return text.split("`").map((part, at) => (at % 2 ? box("code", part) : part));
}

/** @param {import("./link.js").Step} step */
function stepOf({ record, mood, state, facts, message, lastError, since, retryAt }) {
  const id = idOf(record.kind, record.namespace, record.name);
  const context = since ? [...facts, `since ${relative(Date.parse(since))}`] : facts;
  const name = find(id) ? link(id, ".name", spelled(id)) : box("span.name", spelled(id));
  return box(
    `li.${mood}`,
    box("div.spread", name, badge({ mood, state })),
    context.length > 0 && box("p.faint", context.join(" · ")),
    message && box("p", message),
    lastError && box("p", box("span.faint", "The plugin's last error: "), lastError),
    retryAt && box("p", box("span.faint", "Next try: "), relative(Date.parse(retryAt))),
  );
}

/** @param {import("./link.js").Remedy} remedy */
function remedyOf({ text, command }) {
  const copy = element("button", { type: "button", "data-copies": command || false }, "Copy");
  return box("li", box("p", prose(text)), command && box("div.command", box("code", command), copy));
}

/** @param {Chain} chain */
function chainOf({ steps, cause, notes, remedies }) {
  const findings = [...(cause ? [box("strong", prose(cause))] : []), ...notes.map((note) => box("p", note))];
  return box(
    "div.chain",
    box("ol.steps", steps.map(stepOf)),
    findings.length > 0 && box("div.cause", findings),
    remedies.length > 0 && [box("h3", "What to do"), box("ul.remedies", remedies.map(remedyOf))],
  );
}

/**
 * @template R
 * @param {string} title
 * @param {R[]} rows
 * @param {(row: R) => Child[]} item
 */
function section(title, rows, item, most = MOST_LISTED) {
  const more = rows.length - most;
  const items = rows.slice(0, most).map((row) => box("li", item(row)));
  if (more > 0) items.push(box("li.faint", `${more} more`));
  return rows.length > 0 && box("section", box("h3", title), box("ul.items", items));
}

/**
 * @param {"Allocation" | "Volume" | "Attachment" | "Snapshot" | "Transfer" | "Backup"} kind
 * @param {string} id
 */
function children(kind, id) {
  const rows = all(kind, id);
  const waitingFirst = [...rows.filter(isWaiting), ...rows.filter((row) => !isWaiting(row))];
  return section(`${kind}s`, waitingFirst, (row) => [box("div.spread", nameLink(row), badge(row))]);
}

/**
 * All are listed, as a pool has no page of its own.
 * @param {Row} plugin
 */
function poolsOf(plugin) {
  const { pools } = /** @type {import("./model.js").Kinds["Plugin"]} */ (plugin);
  const item = (/** @type {import("./model.js").Pool} */ { name, free }) => [
    box("div.spread", box("span.clip", name || "The whole storage"), box("span.faint", `${free} free`)),
  ];
  return section("Pools", pools, item, pools.length);
}

/** @param {import("./link.js").Readings} readings */
function readingsOf({ usage, logs, notes }) {
  return [
    section("Using now", usage, ({ title, text }) => [box("p", title), box("p.faint", text)]),
    ...logs.map(({ title, text }) => box("section", box("h3", `Log of ${title}`), box("pre.log", box("span", text)))),
    section("Not measured", notes, (note) => [box("p.faint", note)]),
  ];
}

/**
 * @param {string} id
 * @param {Chain[] | string} answer
 * @param {import("./link.js").Readings | null} readings
 */
export function detail(id, answer, readings) {
  const [kind, namespace, name] = id.split("/");
  const row = find(id);
  const volume = /** @type {import("./model.js").Kinds["Volume"]} */ (row);
  const fact = (/** @type {Row} */ row) =>
    factsOf(row.kind).flatMap((column) => [box("dt", column.title), box("dd", column.cell(row))]);
  const parts = [
    box(
      "div.heading",
      box("div", box("p.faint", namespace ? `${kind} in ${namespace}` : kind), box("h2", name)),
      element("a.close", { href: addressOf({ open: "" }), "aria-label": "Close", title: "Close (Esc)" }, "×"),
    ),
    box("section.why", box("h3", "Why"), typeof answer === "string" ? box("p.faint", answer) : answer.map(chainOf)),
    row && box("section", box("h3", "Facts"), box("dl", fact(row))),
    ...(readings ? readingsOf(readings) : []),
    row && kind === "Plugin" && poolsOf(row),
    row && kind === "Volume"
      ? section("Disk → node → task", all("Attachment", id), (attachment) => [path(volume, attachment)])
      : children("Attachment", id),
    children("Allocation", id),
    children("Volume", id),
    children("Snapshot", id),
    children("Transfer", id),
    children("Backup", id),
    section("Events", all("Event", id), (event) => [
      box("div.spread", badge(event), box("span.faint", event.count > 1 && `×${event.count} · `, relative(event.time))),
      box("p", event.message),
    ]),
  ];
  return parts.filter(/** @returns {part is HTMLElement} */ (part) => Boolean(part));
}
