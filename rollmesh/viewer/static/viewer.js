// What every page does: follow a live run, keys, and a few conveniences. The server has escaped all that it sends.
"use strict";

const POLL_MS = 4000;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const zoom = document.getElementById("zoom");
const recall = (name) => new URLSearchParams(location.search).get(name);

// The address holds how a page is set, so that Back, a reload and a shared link all show the same.
function remember(name, value) {
  const address = new URL(location);
  if (value) address.searchParams.set(name, value);
  else address.searchParams.delete(name);
  history.replaceState(null, "", address);
}

function showAges() {
  for (const node of all("time[data-moment]")) {
    const moment = new Date(1000 * node.dataset.moment);
    const seconds = Math.max(0, (Date.now() - moment) / 1000);
    const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([one]) => seconds >= one) ?? [1, "s"];
    node.textContent = `${Math.floor(seconds / length)} ${unit} ago`;
    node.title = moment.toLocaleString();
  }
}

async function get(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(30000) });
  if (!response.ok) throw new Error(`${address}: ${response.status}`);
  return response;
}

// Replaces the parts that are marked live, and keeps what the reader has ticked or scrolled to.
async function refresh() {
  const page = new DOMParser().parseFromString(await (await get(location.href)).text(), "text/html");
  const ticked = new Set(all("input:checked").map((box) => box.value));
  const scrolled = all(".scroll").map((node) => node.scrollLeft);
  for (const part of all("[data-live]")) part.replaceWith(page.getElementById(part.id) ?? part);
  for (const box of all("[type=checkbox]")) box.checked = ticked.has(box.value);
  all(".scroll").forEach((node, index) => (node.scrollLeft = scrolled[index] ?? 0));
  document.body.dataset.pulse = page.body.dataset.pulse;
  document.dispatchEvent(new Event("refreshed"));
}

async function watch() {
  const state = document.body.dataset;
  let news = "";
  try {
    if (!document.hidden && (await (await get(state.watch)).text()) !== state.pulse) {
      if ("follows" in state) await refresh();
      else news = "The run has moved on: reload";
    }
  } catch {
    news = "The viewer does not answer";
  }
  Object.assign(document.getElementById("news"), { textContent: news, hidden: !news });
  showAges();
  setTimeout(watch, POLL_MS);
}

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.altKey || event.ctrlKey || event.metaKey) return;
  const selector = { ArrowLeft: "a[rel=prev][href]", ArrowRight: "a[rel=next][href]", "/": "[type=search]" }[event.key];
  const target = selector && document.querySelector(selector);
  if (!target) return;
  event.preventDefault();
  if (target.href) target.click();
  else target.focus();
});

document.addEventListener("click", (event) => {
  const arrow = event.target.closest("a[rel][href]");
  if (arrow && +zoom?.value) arrow.search = new URLSearchParams({ ...Object.fromEntries(new URLSearchParams(arrow.search)), zoom: zoom.value });
  if (!event.target.closest("a") && getSelection().isCollapsed) event.target.closest("tr")?.querySelector("a.row")?.click();
});

document.addEventListener("change", (event) => {
  if (event.target.matches(".filters select")) event.target.form.requestSubmit();
});

function applyZoom() {
  document.body.style.setProperty("--zoom", 2 ** zoom.value);
}

function restoreZoom() {
  if (!zoom) return;
  zoom.value = +recall("zoom") || 0;
  applyZoom();
}

zoom?.addEventListener("input", applyZoom);
zoom?.addEventListener("change", () => remember("zoom", +zoom.value));

// Back can bring a page out of the browser's memory, with its form as it was when it asked for another page.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  for (const form of all("form[autocomplete=off]")) form.reset();
  restoreZoom();
});

// The server says which step it chose, where the address left that open.
for (const [name, value] of new URLSearchParams(document.body.dataset.pinned)) remember(name, value);
if (recall("seek")) remember("seek", null);
restoreZoom();
showAges();
if (document.body.dataset.watch) setTimeout(watch, POLL_MS);
for (const link of all("[data-go-on] a[href]")) location.replace(link.href); // a search that has found nothing so far
