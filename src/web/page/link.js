// All that the page asks of `berth ui`.

/** @typedef {import("./model.js").Message} Message */
/** @typedef {"connecting" | "live" | "ended" | "refused"} Status */

/** Storage is kept apart by port, and the key is worthless once `berth ui` has ended. */
const KEY = "berth-key";

/**
 * @param {string} path
 * @param {RequestInit} options
 */
function ask(path, options = {}, secret = localStorage.getItem(KEY)) {
  return fetch(path, { ...options, headers: { authorization: `Bearer ${secret}` } });
}

/** Trades the ticket in the address, if there is one, for the key. */
export async function enter() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
  if (!ticket) return;
  history.replaceState(null, "", "/");
  const response = await ask("/key", { method: "POST" }, ticket).catch(() => null);
  if (response && response.ok) localStorage.setItem(KEY, await response.text());
}

/**
 * @param {ReadableStream<Uint8Array>} body
 * @param {(message: Message) => void} hear
 */
async function readLines(body, hear) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const [first, ...others] = chunk.value.split("\n");
    unfinished += first;
    for (const next of others) {
      hear(JSON.parse(unfinished));
      unfinished = next;
    }
  }
}

/**
 * Follows the feed for as long as the page is visible. A browser has few connections, and a hidden tab needs none.
 * @param {(message: Message) => void} hear
 * @param {(status: Status) => void} report
 * @returns {() => void} Connects afresh.
 */
export function follow(hear, report) {
  let current = new AbortController();
  async function connect() {
    current.abort();
    current = new AbortController();
    const { signal } = current;
    while (!document.hidden && !signal.aborted) {
      try {
        const response = await ask("/feed", { signal });
        if (response.status === 401) return report("refused");
        if (response.ok && response.body) await readLines(response.body, hear);
      } catch (error) {
        if (!signal.aborted) report("ended");
      }
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  }
  document.addEventListener("visibilitychange", connect);
  connect();
  return connect;
}

/**
 * @typedef {object} Step
 * @property {{kind: string, namespace?: string, name: string}} record
 * @property {import("./model.js").Mood} mood
 * @property {string} state
 * @property {string[]} facts
 * @property {string | null} message
 * @property {string | null} lastError
 * @property {string | null} since
 * @property {string | null} retryAt
 */

/** @typedef {{text: string, command: string | null}} Remedy */
/** @typedef {{steps: Step[], cause: string | null, notes: string[], remedies: Remedy[]}} Chain */

/**
 * What `berth why` would say, or the reason that it cannot.
 * @param {string} id
 * @returns {Promise<Chain[] | string>}
 */
export async function why(id) {
  const [kind, namespace, name] = id.split("/");
  try {
    const response = await ask(`/why?${new URLSearchParams({ kind, namespace, name })}`);
    if (!response.ok) return await response.text();
    const answer = await response.json();
    return answer ? answer.chains : "There is no such record any more.";
  } catch (error) {
    return "berth ui does not answer.";
  }
}

/** @typedef {{title: string, text: string}} Titled */
/** @typedef {{usage: Titled[], logs: Titled[], notes: string[]}} Readings */

/**
 * What a record uses now, and the end of its tasks' logs.
 * @param {string} id
 * @returns {Promise<Readings | null>}
 */
export async function readings(id) {
  const [kind, namespace, name] = id.split("/");
  const response = await ask(`/readings?${new URLSearchParams({ kind, namespace, name })}`).catch(() => null);
  return response && response.ok ? response.json().catch(() => null) : null;
}
