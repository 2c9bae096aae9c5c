// The overview, and the list of one kind.

import { MIXED, columnsOf } from "./columns.js";
import { box, element } from "./dom.js";
import { addressOf, all, find, isWaiting, place, plural } from "./model.js";

/** @typedef {import("./model.js").Row} Row */
/** @typedef {import("./model.js").Kind} Kind */
/** @typedef {import("./columns.js").Column<Row>} Column */

/** In pixels. Every row is this high, so a list can draw just those in sight. */
export const ROW_HEIGHT = 40;
const SPARE_ROWS = 8;
const ROWS_IN_A_CARD = 6;

/** @type {Kind[]} In the order of the tabs. */
export const LISTED = [
  "Plugin", "Volume", "Job", "Node", "Allocation", "Snapshot", "Transfer", "Backup", "Repository", "Event",
];

/** @param {Kind} kind */
export function viewOf(kind) {
  return plural(kind).toLowerCase();
}

/**
 * The record that choosing a row opens.
 * @param {Row} row
 */
export function subjectOf(row) {
  return row.kind === "Event" ? row.parents[0] : row.id;
}

/**
 * How many rows are in each mood other than good, worst first. A badge counts only the rows of its own colour.
 * @param {Row[]} rows
 */
function tally(rows) {
  const words = Object.entries({ bad: "failing", waiting: "waiting", resting: "idle" });
  const counts = words.map(([mood, word]) => ({ mood, word, count: rows.filter((row) => row.mood === mood).length }));
  return counts.filter(({ count }) => count > 0);
}

export function tabs() {
  const tab = (/** @type {string} */ view, /** @type {import("./dom.js").Child[]} */ ...label) =>
    element("a", { href: addressOf({ view, open: "" }), "aria-current": place().view === view && "page" }, label);
  const ofKind = (/** @type {Kind} */ kind) => {
    const rows = kind === "Event" ? [] : all(kind);
    const worst = tally(rows).find(({ mood }) => mood !== "resting");
    return tab(
      viewOf(kind),
      plural(kind),
      rows.length > 0 && box("span.count.good", rows.length),
      worst && element(`span.count.${worst.mood}`, { title: `${worst.count} ${worst.word}` }, worst.count),
    );
  };
  return [tab("overview", "Overview"), ...LISTED.map(ofKind)];
}

/**
 * @param {Column[]} columns
 * @param {Row[]} rows Those to draw.
 * @param {{label: string, cursor: string, first: number, total: number}} list
 */
function table(columns, rows, { label, cursor, first, total }) {
  const line = (/** @type {Row} */ row, /** @type {number} */ at) =>
    element(
      "div.row",
      {
        role: "row",
        "aria-rowindex": first + at + 2,
        "aria-current": row.id === cursor && "true",
        "data-row": row.id,
        "data-opens": subjectOf(row),
      },
      columns.map((column) => element("div.cell", { role: "cell" }, column.cell(row))),
    );
  const widths = columns.map(({ width }) => (/^[\d.]+fr$/.test(width) ? `minmax(0, ${width})` : width)).join(" ");
  const style = `--columns: ${widths}; --row: ${ROW_HEIGHT}px;`;
  const headings = columns.map((column) => element("div.cell", { role: "columnheader" }, column.title));
  return element(
    "div.table",
    { role: "table", "aria-label": label, "aria-rowcount": total + 1, style },
    element("div.head", { role: "row" }, headings),
    element(
      "div.rows",
      { role: "rowgroup", style: `height: ${total * ROW_HEIGHT}px; padding-top: ${first * ROW_HEIGHT}px;` },
      rows.map(line),
    ),
  );
}

/** @typedef {{keeps: ((row: Row) => boolean) | null, cursor: string, isNarrow: boolean}} Look */
/** @typedef {{nodes: HTMLElement[], rows: Row[]}} Drawing `rows` are those that the cursor moves through. */

/**
 * @template {Kind} K
 * @param {K} kind
 * @param {Look} look
 */
function matching(kind, { keeps }) {
  return keeps ? all(kind).filter(keeps) : all(kind);
}

/**
 * @param {Kind} kind
 * @param {Look} look
 */
function nothing(kind, look) {
  return box("p.empty", look.keeps ? `No ${viewOf(kind)} match.` : `There are no ${viewOf(kind)}.`);
}

/**
 * @param {Kind} kind
 * @param {Look} look
 * @param {{top: number, height: number}} sight
 * @returns {Drawing}
 */
export function list(kind, look, sight) {
  const rows = matching(kind, look);
  const room = Math.ceil(sight.height / ROW_HEIGHT) + 2 * SPARE_ROWS;
  const first = Math.max(0, Math.min(Math.floor(sight.top / ROW_HEIGHT) - SPARE_ROWS, rows.length - room));
  const shape = { label: plural(kind), cursor: look.cursor, first, total: rows.length };
  const columns = columnsOf(kind, look.isNarrow);
  const content = rows.length ? table(columns, rows.slice(first, first + room), shape) : nothing(kind, look);
  return { nodes: [box("section.card.list", content)], rows };
}

/** @param {Kind} kind */
function tile(kind) {
  const rows = all(kind);
  const notes = tally(rows).map(({ mood, word, count }) => box(`span.badge.${mood}`, `${count} ${word}`));
  const allWell = rows.length ? box("span.badge.good", "all well") : box("span.badge.resting", "none");
  return element(
    "a.tile",
    { href: addressOf({ view: viewOf(kind), open: "" }) },
    box("span.faint", plural(kind)),
    box("strong", rows.filter((row) => row.mood === "good").length, box("span.faint", ` of ${rows.length} ready`)),
    box("span.notes", notes.length ? notes : allWell),
  );
}

/**
 * @param {Look} look
 * @returns {Drawing}
 */
export function overview(look) {
  /** @type {Row[]} */
  const drawn = [];
  /**
   * @param {string} title
   * @param {Column[]} columns
   * @param {Row[]} rows
   * @param {Kind} [kind]
   */
  function card(title, columns, rows, kind) {
    const shown = rows.slice(0, ROWS_IN_A_CARD);
    const more = rows.length - shown.length;
    // A record that waits is listed twice, and the cursor stops where it first meets it.
    const fresh = shown.filter((row) => !drawn.includes(row));
    const cursor = fresh.some((row) => row.id === look.cursor) ? look.cursor : "";
    drawn.push(...fresh);
    const href = kind && addressOf({ view: viewOf(kind), open: "" });
    const shape = { label: title, cursor, first: 0, total: shown.length };
    return box(
      `section.card${kind === "Job" || kind === "Node" ? ".half" : ""}`,
      box("div.title", box("h2", title), more > 0 && element(href ? "a" : "span.faint", { href }, `${more} more`)),
      kind && !rows.length ? nothing(kind, look) : table(columns, shown, shape),
    );
  }
  const ofKind = (/** @type {Kind} */ kind) => card(plural(kind), columnsOf(kind, true), matching(kind, look), kind);

  /** @type {Kind[]} */
  const main = ["Plugin", "Volume", "Job", "Node"];
  const waiting = [
    ...main.flatMap((kind) => matching(kind, look)),
    ...matching("Snapshot", look),
    ...matching("Transfer", look),
    ...matching("Backup", look),
    ...matching("Repository", look),
    // No other record speaks for what a deleted job has left behind.
    ...matching("Allocation", look).filter((row) => !find(row.parents[0])),
    ...matching("Attachment", look).filter((row) => row.phase === "Detaching"),
  ].filter(isWaiting);
  const worstFirst = [...waiting.filter((row) => row.mood === "bad"), ...waiting.filter((row) => row.mood !== "bad")];
  const cards = [waiting.length > 0 && card("Waiting", MIXED, worstFirst), ...main.map(ofKind), ofKind("Event")];
  return { nodes: [box("div.tiles", main.map(tile)), box("div.cards", cards)], rows: drawn };
}
