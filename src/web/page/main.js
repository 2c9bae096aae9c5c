// Wires the feed, the keyboard and the address to the views. Every change redraws what is in sight, once a frame.

import { detail } from "./detail.js";
import { box, byId, patch } from "./dom.js";
import { enter, follow, readings, why } from "./link.js";
import { addressOf, isWaiting, place, plural, take } from "./model.js";
import { LISTED, ROW_HEIGHT, list, overview, subjectOf, tabs, viewOf } from "./views.js";

/** @typedef {import("./model.js").Row} Row */

const VIEWS = ["overview", ...LISTED.map(viewOf)];
/** In milliseconds: how often an open explanation is asked for again while the cluster changes. */
const WHY_PACE = 400;
const READINGS_PACE = 3000;
/** In pixels: below this, lists drop their lesser columns. */
const NARROW = 1000;
const NOTICES = {
  connecting: "",
  live: "",
  ended: "berth ui has ended, so this page is out of date. Start it again, and open the link that it prints.",
  refused: "This link is used up, or belongs to an earlier run. Open the newest link that berth ui has printed.",
};

const view = byId("view");
const aside = byId("detail");
const filter = /** @type {HTMLInputElement} */ (byId("filter"));

const state = {
  /** @type {import("./link.js").Status} */
  status: "connecting",
  /** @type {string | null} Why `berth ui` cannot vouch for the rows. */
  trouble: null,
  onlyWaiting: false,
  cursor: "",
  /** @type {Row[]} */
  rows: [],
  /** @type {{id: string, answer: import("./link.js").Chain[] | string}} */
  explained: { id: "", answer: "" },
  /** @type {{id: string, readings: import("./link.js").Readings | null}} */
  measured: { id: "", readings: null },
  shown: place(),
};

/** Every word must appear in the row's name, state or message, or in the name of something that it belongs to. */
function keeper() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length && !state.onlyWaiting) return null;
  return (/** @type {Row} */ row) => {
    const text = `${row.id} ${row.state} ${row.message} ${row.parents}`.toLowerCase();
    return (!state.onlyWaiting || isWaiting(row)) && words.every((word) => text.includes(word));
  };
}

function draw() {
  const { open } = state.shown;
  const notice = NOTICES[state.status] || (state.trouble ? `This may be out of date: ${state.trouble}` : "");
  const link = state.status === "live" ? box("span.badge.good", "Live") : box("span.badge.waiting", "Connecting");
  const sieve = state.onlyWaiting ? [box("span.badge.waiting", "Only what waits")] : [];
  patch(byId("pulse"), [...sieve, notice ? box("span.badge.bad", "Not live") : link]);
  patch(byId("notice"), [new Text(notice)]);
  byId("notice").hidden = !notice;
  document.body.classList.toggle("stale", Boolean(notice));
  if (state.status === "connecting" || state.status === "refused") return;

  aside.hidden = !open;
  const kind = LISTED.find((kind) => viewOf(kind) === state.shown.view);
  const look = { keeps: keeper(), cursor: state.cursor, isNarrow: view.clientWidth < NARROW };
  const { nodes, rows } = kind ? list(kind, look, { top: view.scrollTop, height: view.clientHeight }) : overview(look);
  state.rows = rows;
  patch(byId("tabs"), tabs());
  patch(view, nodes);
  const answer = state.explained.id === open ? state.explained.answer : "…";
  patch(aside, open ? detail(open, answer, state.measured.id === open ? state.measured.readings : null) : []);
  document.title = kind ? `${plural(kind)} · Berth` : "Berth";
}

let frame = 0;

function redraw() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

const explaining = { isBusy: false, isOutdated: false };

/** One question at a time, and another after it if anything has changed meanwhile. */
async function explain() {
  explaining.isOutdated = true;
  if (explaining.isBusy) return;
  explaining.isBusy = true;
  while (explaining.isOutdated && state.shown.open) {
    explaining.isOutdated = false;
    const id = state.shown.open;
    Object.assign(state, { explained: { id, answer: await why(id) } });
    redraw();
    if (id === state.shown.open) await new Promise((resolve) => setTimeout(resolve, WHY_PACE));
  }
  Object.assign(explaining, { isBusy: false });
}

/** Readings cost the nodes something, so they are taken only of the open record, and only while the page is visible. */
async function measure() {
  for (let due = 0; ; await new Promise((resolve) => setTimeout(resolve, WHY_PACE))) {
    const id = state.shown.open;
    if (id && !document.hidden && (id !== state.measured.id || performance.now() > due)) {
      Object.assign(state, { measured: { id, readings: await readings(id) } });
      due = performance.now() + READINGS_PACE;
      redraw();
    }
  }
}

function arrive() {
  const [before, now] = [state.shown, place()];
  state.shown = now;
  if (now.view !== before.view) {
    state.cursor = "";
    view.scrollTop = 0;
  }
  if (now.open !== before.open) aside.scrollTop = 0;
  if (!now.open && aside.contains(document.activeElement)) view.focus();
  explain();
  draw();
}

/**
 * @param {{view?: string, open?: string}} changes
 * @param {boolean} isPassing It does not deserve an entry in the history.
 */
function go(changes, isPassing = false) {
  history[isPassing ? "replaceState" : "pushState"](null, "", addressOf(changes));
  arrive();
}

/** @param {number} by */
function move(by) {
  const { rows } = state;
  const from = rows.findIndex((row) => row.id === state.cursor);
  const at = Math.max(0, Math.min(from + by, rows.length - 1));
  if (!rows[at]) return;
  state.cursor = rows[at].id;
  // A row that is out of sight is not drawn yet.
  if (state.shown.view !== "overview" && Math.abs(at * ROW_HEIGHT - view.scrollTop) > view.clientHeight) {
    view.scrollTop = at * ROW_HEIGHT;
  }
  if (state.shown.open) go({ open: subjectOf(rows[at]) }, true);
  else draw();
  const line = view.querySelector(".row[aria-current]");
  if (!line) return;
  line.scrollIntoView({ block: "nearest" });
  (line.querySelector("a") || view).focus({ preventScroll: true });
}

/** @param {string | null} theme */
function setTheme(theme) {
  if (!theme) return;
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("berth-theme", theme);
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark");
}

function back() {
  if (state.shown.open && document.activeElement !== filter) return go({ open: "" });
  filter.value = "";
  state.onlyWaiting = false;
  view.focus();
  redraw();
}

function pageOfRows() {
  return Math.floor(view.clientHeight / ROW_HEIGHT) - 2;
}

/** @type {Map<string, () => void>} */
const KEYS = new Map(Object.entries({
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  j: () => move(1),
  k: () => move(-1),
  PageDown: () => move(pageOfRows()),
  PageUp: () => move(-pageOfRows()),
  Home: () => move(-Infinity),
  End: () => move(Infinity),
  Escape: back,
  "/": () => filter.select(),
  t: switchTheme,
  w: () => {
    state.onlyWaiting = !state.onlyWaiting;
    redraw();
  },
}));
VIEWS.forEach((name, at) => KEYS.set(String(at + 1), () => go({ view: name, open: "" })));

document.addEventListener("keydown", (event) => {
  const isTyping = event.target === filter;
  const action = KEYS.get(isTyping && event.key === "Enter" ? "ArrowDown" : event.key);
  const isForFilter = isTyping && !["Enter", "ArrowDown", "Escape"].includes(event.key);
  const isForDetails = aside.contains(document.activeElement) && /^(Arrow|Page|Home|End)/.test(event.key);
  if (!action || isForFilter || isForDetails || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});

document.addEventListener("click", (event) => {
  if (!(event.target instanceof HTMLElement)) return;
  const { copies } = event.target.dataset;
  if (copies) navigator.clipboard.writeText(copies);
  const line = event.target.closest(".row");
  if (!(line instanceof HTMLElement)) return;
  state.cursor = line.dataset.row || "";
  if (!event.target.closest("a") && !String(getSelection())) go({ open: line.dataset.opens });
});

byId("theme").addEventListener("click", switchTheme);
filter.addEventListener("input", () => {
  view.scrollTop = 0;
  redraw();
});
view.addEventListener("scroll", redraw);
addEventListener("resize", redraw);
// Ages move on by themselves.
setInterval(redraw, 1000);
setTheme(localStorage.getItem("berth-theme"));

enter().then(() => {
  const reconnect = follow(
    (message) => {
      take(message);
      Object.assign(state, { status: "live", trouble: message.trouble });
      explain();
      redraw();
    },
    (status) => {
      state.status = status;
      redraw();
    },
  );
  addEventListener("hashchange", () => {
    if (location.hash.startsWith("#ticket=")) enter().then(reconnect).then(arrive);
    else arrive();
  });
  arrive();
});
measure();
