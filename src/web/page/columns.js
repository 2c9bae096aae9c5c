// What is shown of each kind: the columns of its list, which are also the facts in its details.

import { box, element } from "./dom.js";
import { addressOf, all, find, idOf, isWaiting, spelled } from "./model.js";

/** @typedef {import("./model.js").Row} Row */
/** @typedef {import("./model.js").Kinds} Kinds */
/** @typedef {import("./model.js").Kind} Kind */
/** @typedef {import("./dom.js").Child} Child */

/**
 * A brief column also appears on the overview, and beside the details.
 * @template R
 * @typedef {{title: string, width: string, brief?: boolean, cell: (row: R) => Child | Child[]}} Column
 */

/** More than this many records in one cell are drawn as dots, and more than that many dots are counted. */
const CHIPS = 4;
const DOTS = 24;

/** @param {number} time */
export function relative(time) {
  const seconds = Math.round((Date.now() - time) / 1000);
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "m"]];
  const [size, unit] = units.find(([size]) => Math.abs(seconds) >= 2 * size) || [1, "s"];
  const length = `${Math.floor(Math.abs(seconds) / size)}${unit}`;
  return seconds < 0 ? `in ${length}` : `${length} ago`;
}

/** @param {{mood: string, state: string, message?: string | null}} row */
export function badge({ mood, state, message }) {
  return element(`span.badge.${mood}`, { title: message || false }, state);
}

/**
 * @param {string} id
 * @param {string} classes
 * @param {(Child | Child[])[]} label
 */
export function link(id, classes, ...label) {
  const row = find(id);
  const title = row ? `${spelled(id)}: ${row.state}` : false;
  return element(`a${classes}`, { href: addressOf({ open: id }), title }, ...label);
}

/**
 * A link in the colour of its record.
 * @param {string} id
 * @param {(Child | Child[])[]} label
 */
function chip(id, ...label) {
  const row = find(id);
  return link(id, `.chip.${row ? row.mood : "resting"}`, box("span.clip", ...label));
}

/** @param {{node: string}} row */
function nodeChip(row) {
  return chip(idOf("Node", "", row.node), row.node);
}

/**
 * Those that wait come first, so that they are never the ones left out.
 * @template {Row} R
 * @param {R[]} rows
 * @param {(row: R) => Child} label
 */
function chips(rows, label) {
  if (rows.length <= CHIPS) return rows.map((row) => chip(row.id, label(row)));
  const shown = [...rows.filter(isWaiting), ...rows.filter((row) => !isWaiting(row))].slice(0, DOTS);
  const dot = (/** @type {R} */ row) =>
    element(`a.dot.${row.mood}`, {
      href: addressOf({ open: row.id }),
      title: `${label(row)}: ${row.state}`,
      tabindex: -1,
    });
  return [box("span.dots", shown.map(dot)), rows.length > DOTS && box("span.faint", `+${rows.length - DOTS}`)];
}

/**
 * @param {number} share From 0 to 1.
 * @param {string} mood
 */
function bar(share, mood) {
  return element(`span.bar.${mood}`, { style: `--share: ${Math.min(share, 1)};` });
}

/** @param {import("./model.js").Ratio} ratio */
function meter([have, want]) {
  if (!want) return box("span.ratio.faint", `${have}/0`);
  return [box("span.ratio", `${have}/${want}`), bar(have / want, have >= want ? "good" : "waiting")];
}

/** @param {Kinds["Volume"]} volume */
function usage({ size, usage }) {
  if (!usage || !usage[1]) return box("span.ratio", size);
  const share = usage[0] / usage[1];
  const mood = share > 0.95 ? "bad" : share > 0.8 ? "waiting" : "accent";
  return [box("span.ratio", size), bar(share, mood), box("span.faint", `${Math.round(share * 100)}%`)];
}

/**
 * Disk, then node, then task, with each wire in the state of what it stands for.
 * @param {Kinds["Volume"]} volume
 * @param {Kinds["Attachment"] | undefined} attachment
 */
export function path(volume, attachment) {
  const disk = element("span.chip.disk", { title: volume.disk }, box("span.clip", volume.disk || "no disk yet"));
  const idle = volume.where ? `not attached, in ${volume.where}` : "not attached";
  if (!attachment) return box("span.path", disk, box("span.wire.resting"), faint(idle));
  const holder = idOf("Allocation", volume.namespace, attachment.claims[0]);
  const user = /** @type {Kinds["Allocation"] | undefined} */ (find(holder));
  const others = attachment.claims.length - 1;
  const task = user && chip(holder, user.name, box("span.faint", ` ${user.tasks}`), others > 0 && ` +${others}`);
  return box(
    "span.path",
    disk,
    link(attachment.id, `.wire.${attachment.mood}`, box("span.unseen", attachment.phase)),
    nodeChip(attachment),
    box(`span.wire.${user ? user.mood : "resting"}`),
    task || box("span.faint", "no task"),
  );
}

/** @param {Kinds["Volume"]} volume */
function firstPath(volume) {
  const [first, ...others] = all("Attachment", volume.id);
  return [path(volume, first), others.length > 0 && box("span.faint", `+${others.length}`)];
}

/** @param {Row} row */
function liveCopies(row) {
  return all("Allocation", row.id).filter((copy) => copy.mood !== "resting");
}

/** @param {string | number | undefined} text */
function faint(text) {
  return element("span.clip.faint", { title: text }, text);
}

/** @param {number | undefined} time */
function age(time) {
  return faint(time ? relative(time) : undefined);
}

/**
 * A worker has no job, and belongs to the record that it works for.
 * @param {Kinds["Allocation"]} allocation
 */
function owner({ parents: [id], job }) {
  return chip(id, id.startsWith("Job/") ? job : spelled(id));
}

/** @param {Row} row */
function volumeChip(row, name = "") {
  return name && chip(idOf("Volume", row.namespace, name), name);
}

/** @param {Row} row */
export function nameLink(row, name = row.name) {
  const prefix = !["", "default"].includes(row.namespace) && box("span.faint", `${row.namespace}/`);
  return link(row.id, ".name.clip", prefix, name);
}

/** @param {Kinds["Plugin"]} plugin */
function instances(plugin) {
  return chips(liveCopies(plugin), ({ role, node }) => (role === "Controller" ? `${node} (controller)` : node));
}

/** @param {Kinds["Plugin"]} plugin */
function freeSpace({ pools }) {
  const shown = pools.slice(0, CHIPS).map(({ name, free }) => (name ? `${free} in ${name}` : free));
  return [faint(shown.join(" · ")), pools.length > CHIPS && box("span.faint", `+${pools.length - CHIPS}`)];
}

/** @param {Kinds["Node"]} node */
function pluginsOn(node) {
  return chips(liveCopies(node).filter((copy) => copy.plugin), (copy) => copy.plugin);
}

/** @param {Kinds["Event"]} event */
function about({ parents: [id] }) {
  return link(id, ".name.clip", spelled(id));
}

/** @param {Row & {count?: number}} row */
function message({ message, count = 1 }) {
  return [element("span.clip", { title: message }, message), count > 1 && box("span.faint", `×${count}`)];
}

/** @type {Column<Row>} */
const NAME = { title: "Name", width: "var(--name)", brief: true, cell: nameLink };
/** @type {Column<Row>} */
const STATE = { title: "State", width: "clamp(7rem, 18cqw, 12rem)", brief: true, cell: badge };
/** @type {Column<Row>} */
const CREATED = { title: "Created", width: "5.5rem", cell: (row) => faint(relative(row.time)) };
/** @type {Column<Row>} */
const MESSAGE = { title: "Waits for", width: "2fr", cell: (row) => faint(row.message) };

/** @type {{[K in Kind]: Column<Kinds[K]>[]}} */
const COLUMNS = {
  Plugin: [
    NAME,
    STATE,
    { title: "Controllers", width: "7.5rem", brief: true, cell: (row) => meter(row.controllers) },
    { title: "Nodes", width: "7.5rem", brief: true, cell: (row) => meter(row.nodes) },
    { title: "Instances", width: "2.6fr", brief: true, cell: instances },
    { title: "Free", width: "1.5fr", brief: true, cell: freeSpace },
    { title: "Driver", width: "1.3fr", cell: (row) => faint(row.provider) },
  ],
  Volume: [
    NAME,
    STATE,
    { title: "Size", width: "clamp(8rem, 13cqw, 10rem)", brief: true, cell: usage },
    { title: "Disk → node → task", width: "3.6fr", brief: true, cell: firstPath },
    { title: "Last backup", width: "6.5rem", cell: (row) => age(row.backedUp) },
    { title: "Plugin", width: "0.7fr", cell: (row) => chip(idOf("Plugin", "", row.plugin), row.plugin) },
    { title: "Disk", width: "1fr", cell: (row) => faint(row.disk) },
    { title: "Where", width: "0.6fr", cell: (row) => faint(row.where) },
  ],
  Job: [
    NAME,
    STATE,
    { title: "Ready", width: "7.5rem", brief: true, cell: (row) => meter([row.ready, row.desired]) },
    { title: "Type", width: "minmax(3.5rem, 0.4fr)", brief: true, cell: (row) => faint(row.type) },
    { title: "Copies", width: "2fr", cell: (row) => chips(liveCopies(row), (copy) => copy.node) },
    { title: "Runs", width: "1fr", cell: (row) => faint(row.runs) },
    CREATED,
  ],
  Node: [
    NAME,
    STATE,
    { title: "Allocations", width: "6rem", brief: true, cell: (row) => liveCopies(row).length },
    { title: "Volumes", width: "5rem", brief: true, cell: (row) => all("Attachment", row.id).length },
    { title: "Plugins", width: "1.5fr", cell: pluginsOn },
    { title: "Address", width: "1fr", cell: (row) => faint(row.address) },
    { title: "Capacity", width: "1fr", cell: (row) => faint(row.size) },
    { title: "Labels", width: "1.3fr", cell: (row) => faint(row.labels) },
  ],
  Allocation: [
    NAME,
    STATE,
    { title: "Phase", width: "6rem", brief: true, cell: (row) => faint(row.phase) },
    { title: "Node", width: "0.8fr", brief: true, cell: nodeChip },
    { title: "Job", width: "0.8fr", cell: owner },
    { title: "Restarts", width: "5rem", cell: (row) => row.restarts },
    MESSAGE,
    CREATED,
  ],
  Attachment: [
    { title: "Volume", width: "1fr", cell: (row) => volumeChip(row, row.volume) },
    { title: "Node", width: "1fr", cell: nodeChip },
    { title: "Phase", width: "1fr", cell: (row) => faint(row.phase) },
    CREATED,
  ],
  Snapshot: [
    NAME,
    STATE,
    { title: "Volume", width: "1fr", brief: true, cell: (row) => volumeChip(row, row.volume) },
    { title: "Size", width: "6rem", brief: true, cell: (row) => row.size },
    { title: "Id", width: "1.5fr", cell: (row) => faint(row.disk) },
    CREATED,
  ],
  Transfer: [
    NAME,
    STATE,
    { title: "Volume", width: "1fr", brief: true, cell: (row) => volumeChip(row, row.volume) },
    { title: "Phase", width: "6rem", brief: true, cell: (row) => faint(row.phase) },
    { title: "From", width: "1fr", cell: (row) => faint(row.from) },
    { title: "To", width: "1fr", cell: (row) => faint(row.to) },
    { title: "Old disk", width: "1fr", cell: (row) => volumeChip(row, row.previous) },
    CREATED,
  ],
  Backup: [
    NAME,
    STATE,
    { title: "Volume", width: "1fr", brief: true, cell: (row) => volumeChip(row, row.volume) },
    { title: "Taken", width: "6rem", brief: true, cell: (row) => age(row.taken) },
    { title: "Size", width: "6rem", cell: (row) => row.size },
    { title: "Repository", width: "1fr", cell: (row) => chip(idOf("Repository", "", row.repository), row.repository) },
    { title: "Verified", width: "6rem", cell: (row) => age(row.verified) },
  ],
  Repository: [
    NAME,
    STATE,
    { title: "Backups", width: "5rem", brief: true, cell: (row) => all("Backup", row.id).length },
    { title: "Location", width: "2fr", cell: (row) => faint(row.url) },
    { title: "Records saved", width: "8rem", cell: (row) => age(row.records) },
  ],
  Event: [
    { ...NAME, title: "Record", cell: about },
    { ...STATE, title: "Reason" },
    { title: "Message", width: "3fr", brief: true, cell: message },
    { ...CREATED, title: "When", brief: true },
  ],
};

/**
 * @param {Kind} kind
 * @param {boolean} isBrief
 */
export function columnsOf(kind, isBrief) {
  return /** @type {Column<Row>[]} */ (COLUMNS[kind]).filter((column) => column.brief || !isBrief);
}

/**
 * The columns that the details do not show in another way.
 * @param {Kind} kind
 */
export function factsOf(kind) {
  const elsewhere = [NAME.cell, STATE.cell, MESSAGE.cell, firstPath, freeSpace];
  return columnsOf(kind, false).filter((column) => !elsewhere.includes(column.cell));
}

/** @type {Column<Row>[]} For a list of several kinds. */
export const MIXED = [
  { ...NAME, title: "Record", cell: (row) => nameLink(row, spelled(row.id)) },
  STATE,
  { title: "Waits for", width: "3.6fr", cell: message },
];
