// Fetches pages with the token, keeps them current, and posts their actions. The server renders all the rest.

import { drawCharts } from "./charts.js";

/** Between two refreshes we wait this many times what one costs the server, and at least the shortest pause. */
const PAUSE_FACTOR = 180;
const SHORTEST_PAUSE = 2000;

/** After this long without an answer we say so, and wait on. */
const PATIENCE = 8000;

const outage = element("outage");
const notice = element("notice");

/** What the last refreshes have cost, in ms. A new backend's first is dear, so the least of them counts. */
let costs = /** @type {number[]} */ ([]);
/** When the page was last answered without an error. */
let shownAt = /** @type {Date | undefined} */ (undefined);
/** The page that was last asked for. */
let wanted = "";
let loading = new AbortController();
let timer = 0;

/** @param {string} id */
function element(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string | URL} address @param {RequestInit} options */
function request(address, options) {
  return fetch(address, { ...options, headers: { Authorization: `Bearer ${localStorage.getItem("token")}` } });
}

/** Shows the current address. `isRefresh` changes the page in place, so that focus and what is unfolded stay. */
async function load(isRefresh = false) {
  wanted = location.pathname + location.search;
  clearTimeout(timer);
  loading.abort();
  loading = new AbortController();
  const { signal } = loading;
  const slow = setTimeout(() => isRefresh && reportOutage("The server is slow to answer."), PATIENCE);
  document.body.classList.toggle("busy", !isRefresh);
  try {
    const response = await request(location.href, { signal });
    const answer = new DOMParser().parseFromString(await response.text(), "text/html");
    const page = answer.getElementById("page");
    if (page && !(response.status === 503 && isRefresh && shownAt)) {
      show(page, isRefresh);
      document.title = answer.title;
      settle(response.ok);
    } else {
      const cause = answer.querySelector("#failure p")?.textContent ?? `The answer was ${response.status}.`;
      reportOutage(`Lost the server. ${cause}`);
      refreshIn(SHORTEST_PAUSE);
    }
  } catch {
    if (!signal.aborted) {
      reportOutage("Lost pgcdc monitor, which may have been stopped.");
      refreshIn(SHORTEST_PAUSE);
    }
  } finally {
    clearTimeout(slow);
    document.body.classList.toggle("busy", signal.aborted && !isRefresh);
  }
}

/** @param {HTMLElement} page @param {boolean} isRefresh */
function show(page, isRefresh) {
  if (!isRefresh) {
    costs = [];
    element("page").replaceWith(page);
    element("content").focus({ preventScroll: true });
    return;
  }
  /** @param {Node} old @param {Node} fresh */
  const beforeNodeMorphed = (old, fresh) => {
    if (old instanceof HTMLElement && fresh instanceof HTMLElement && old.dataset.chart && fresh.dataset.chart) {
      old.dataset.chart = fresh.dataset.chart;
      return false;
    }
    return true;
  };
  Idiomorph.morph(element("page"), page, {
    callbacks: { beforeNodeMorphed, beforeAttributeUpdated: (name) => name !== "open" && name !== "aria-busy" },
  });
}

/** Takes up the page that is now there. @param {boolean} isWell */
function settle(isWell) {
  shownAt = isWell ? new Date() : undefined;
  outage.replaceChildren();
  document.body.classList.add("settled");
  drawCharts();
  const { cost } = element("page").dataset;
  if (cost !== undefined) {
    costs = [...costs.slice(-2), Number(cost)];
    refreshIn(costs.length < 2 ? 0 : PAUSE_FACTOR * Math.min(...costs));
  }
}

/** A page that nobody sees costs nothing. @param {number} pause */
function refreshIn(pause) {
  timer = setTimeout(() => (document.hidden ? refreshIn(0) : load(true)), Math.max(pause, SHORTEST_PAUSE));
}

/** @param {string} cause */
function reportOutage(cause) {
  const age = shownAt ? ` This page is as of ${shownAt.toLocaleTimeString()}.` : "";
  const words = `${cause}${age} Trying again…`;
  if (outage.textContent !== words) outage.textContent = words;
}

/** A live page that only turns to another span or list keeps its place. @param {URL} address */
async function visit(address) {
  const staysPut = "cost" in element("page").dataset && address.pathname === location.pathname;
  if (address.href !== location.href) {
    history.replaceState({ scrolled: scrollY }, "");
    history.pushState(null, "", address);
  }
  await load(staysPut);
  if (!staysPut) scrollTo(0, 0);
}

/** What went well fades, and an error stays until it is closed. @param {string[]} lines @param {boolean} isError */
function tell(lines, isError) {
  const box = Object.assign(document.createElement("div"), { className: isError ? "finding error" : "finding good" });
  box.append(...lines.map((textContent) => Object.assign(document.createElement("p"), { textContent })));
  if (isError) {
    box.append(Object.assign(document.createElement("button"), { textContent: "Close", onclick: () => box.remove() }));
  } else {
    setTimeout(() => box.remove(), 6000);
  }
  notice.replaceChildren(box);
}

/** @param {HTMLFormElement} form @param {URLSearchParams} fields */
async function act(form, fields) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    const response = await request(form.action, { method: "POST", body: fields });
    /** @type {{message: string, hint?: string, next?: string}} */
    const { message, hint, next } = await response.json();
    tell(hint ? [message, hint] : [message], !response.ok);
    if (next && form.isConnected) {
      // The next page takes the place of a question, so that Back does not ask it again.
      const isLive = "cost" in element("page").dataset;
      if (!isLive) history.replaceState(null, "", next);
      await load(isLive);
      if (!isLive) scrollTo(0, 0);
    }
  } catch {
    tell(["No answer came, so it may or may not have been done."], true);
  } finally {
    form.ariaBusy = null;
  }
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  const filled = [...new FormData(form)].filter(([, value]) => value !== "");
  const fields = new URLSearchParams(filled.map(([name, value]) => [name, String(value)]));
  const token = fields.get("token");
  if (token) {
    localStorage.setItem("token", token.match(/([\w-]*)\s*$/)?.[1] ?? "");
    load().then(() => document.getElementById("locked") && tell(["That is not this monitor's token."], true));
  } else if (form.method === "post") {
    act(form, fields);
  } else {
    visit(Object.assign(new URL(form.action), { search: fields.toString() }));
  }
});

document.addEventListener("click", (event) => {
  const link = event.target instanceof Element ? event.target.closest("a") : null;
  if (link && !link.hash && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    notice.replaceChildren();
    visit(new URL(link.href));
  }
});

addEventListener("popstate", async ({ state }) => {
  if (location.pathname + location.search === wanted) return;
  await load();
  scrollTo(0, state?.scrolled ?? 0);
});

// The token leaves the address, so that the address can be shared. A wrong one must not replace the one that we have.
const opened = new URL(location.href);
const [token, isLocked] = [opened.searchParams.get("token"), document.getElementById("locked") !== null];
if (token !== null) {
  if (!isLocked) localStorage.setItem("token", token);
  opened.searchParams.delete("token");
  history.replaceState(null, "", opened);
}
wanted = location.pathname + location.search;
if (isLocked && localStorage.getItem("token")) {
  load();
} else {
  settle(!document.getElementById("failure"));
}
