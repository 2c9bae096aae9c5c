// The rows that the page has been told of, indexed as the views need them, and the address of what is shown.

/** @typedef {"good" | "resting" | "waiting" | "bad"} Mood */
/** @typedef {[number, number]} Ratio */
/** @typedef {{name: string, free: string}} Pool The name is empty if the pool is the whole storage. */

/**
 * @typedef {object} Row
 * @property {string} id `Kind/namespace/name`
 * @property {Kind} kind
 * @property {string} namespace
 * @property {string} name
 * @property {Mood} mood
 * @property {string} state
 * @property {string} message
 * @property {number} time
 * @property {string[]} parents
 */

/**
 * @typedef {object} Kinds
 * @property {Row & {type: string, ready: number, desired: number, runs: string}} Job
 * @property {Row & {job: string, node: string, phase: string, tasks: string, restarts: number, plugin?: string,
 *   role?: string}} Allocation
 * @property {Row & {provider: string, controllers: Ratio, nodes: Ratio, pools: Pool[]}} Plugin
 * @property {Row & {plugin: string, disk?: string, where?: string, size?: string, usage?: Ratio,
 *   backedUp?: number}} Volume
 * @property {Row & {volume: string, node: string, phase: string, claims: string[]}} Attachment
 * @property {Row & {volume?: string, disk?: string, size?: string}} Snapshot
 * @property {Row & {volume: string, from: string, to: string, phase: string, previous?: string}} Transfer
 * @property {Row & {volume: string, repository: string, taken?: number, verified?: number, size?: string}} Backup
 * @property {Row & {url: string, records?: number}} Repository
 * @property {Row & {address: string, size: string, labels: string}} Node
 * @property {Row & {count: number}} Event
 */

/**
 * @typedef {"Job" | "Allocation" | "Plugin" | "Volume" | "Attachment" | "Snapshot" | "Transfer" | "Backup"
 *   | "Repository" | "Node" | "Event"} Kind
 */
/** @typedef {{whole: boolean, put: Row[], gone: string[], trouble: string | null}} Message */

/** Rows in order, sorted again only after one has come, gone or moved. */
class Shelf {
  constructor() {
    /** @type {Map<string, {order: string, row: Row}>} */
    this.entries = new Map();
    /** @type {{order: string, row: Row}[] | null} */
    this.sorted = null;
  }

  /**
   * @param {Row} row
   * @param {string} order
   */
  put(row, order) {
    const entry = this.entries.get(row.id);
    if (entry && entry.order === order) {
      entry.row = row;
    } else {
      this.entries.set(row.id, { order, row });
      this.sorted = null;
    }
  }

  /** @param {string} id */
  remove(id) {
    if (this.entries.delete(id)) this.sorted = null;
  }

  rows() {
    this.sorted = this.sorted || [...this.entries.values()].sort((a, b) => (a.order < b.order ? -1 : 1));
    return this.sorted.map((entry) => entry.row);
  }
}

/** @type {Map<string, Row>} */
const rows = new Map();
/** @type {Map<string, Shelf>} By kind, and by kind and parent. */
const shelves = new Map();

/** @param {Row} row */
function shelvesOf(row) {
  return ["", ...row.parents].map((parent) => `${row.kind} ${parent}`);
}

/**
 * Events newest first, and all else by name, with `db-2` before `db-10`.
 * @param {Row} row
 */
function orderOf(row) {
  if (row.kind === "Event") return `${2e15 - row.time} ${row.id}`;
  return `${row.namespace} ${row.name.replace(/\d+/g, (digits) => digits.padStart(10, "0"))}`;
}

/**
 * @param {string} id
 * @param {string[]} kept Shelves on which it stays.
 */
function forget(id, kept = []) {
  const row = rows.get(id);
  if (!row) return;
  rows.delete(id);
  for (const name of shelvesOf(row).filter((name) => !kept.includes(name))) {
    const shelf = shelves.get(name);
    if (shelf) shelf.remove(id);
    if (shelf && !shelf.entries.size) shelves.delete(name);
  }
}

/** @param {Message} message */
export function take(message) {
  if (message.whole) [rows, shelves].forEach((map) => map.clear());
  message.gone.forEach((id) => forget(id));
  for (const row of message.put) {
    const names = shelvesOf(row);
    const order = orderOf(row);
    forget(row.id, names);
    rows.set(row.id, row);
    for (const name of names) {
      const shelf = shelves.get(name) || new Shelf();
      shelves.set(name, shelf);
      shelf.put(row, order);
    }
  }
}

/** @param {string} id */
export function find(id) {
  return rows.get(id);
}

/**
 * @template {Kind} K
 * @param {K} kind
 * @param {string} parent Only those listed under this id.
 */
export function all(kind, parent = "") {
  const shelf = shelves.get(`${kind} ${parent}`);
  return /** @type {Kinds[K][]} */ (shelf ? shelf.rows() : []);
}

/** @param {Row} row */
export function isWaiting(row) {
  return row.mood === "waiting" || row.mood === "bad";
}

/**
 * @param {string} kind
 * @param {string | undefined} namespace
 * @param {string} name
 */
export function idOf(kind, namespace, name) {
  return `${kind}/${namespace || ""}/${name}`;
}

/** @param {string} kind */
export function plural(kind) {
  return kind === "Repository" ? "Repositories" : `${kind}s`;
}

/**
 * As commands spell it: `job/db`.
 * @param {string} id
 */
export function spelled(id) {
  const [kind, , name] = id.split("/");
  return `${kind.toLowerCase()}/${name}`;
}

/** What is shown lives in the address, so that Back and reloading work. */
export function place() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return { view: parameters.get("view") || "overview", open: parameters.get("open") || "" };
}

/** @param {{view?: string, open?: string}} changes */
export function addressOf(changes) {
  const entries = Object.entries({ ...place(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`.replace(/%2F/g, "/");
}
