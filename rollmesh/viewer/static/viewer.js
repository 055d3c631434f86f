// What every page does: follow a live run, keys, and a few conveniences. The server has escaped all that it sends.
"use strict";

const POLL_MS = 4000;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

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
  if (!event.target.closest("a") && getSelection().isCollapsed) event.target.closest("tr")?.querySelector("a.row")?.click();
});

document.addEventListener("change", (event) => {
  if (event.target.matches(".filters select")) event.target.form.requestSubmit();
});

document.getElementById("zoom")?.addEventListener("input", (event) => {
  document.body.style.setProperty("--zoom", 2 ** event.target.value);
});

showAges();
if (document.body.dataset.watch) setTimeout(watch, POLL_MS);
for (const link of all("a[data-go-on]")) location.replace(link.href); // a search that has found nothing so far
