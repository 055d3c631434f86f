// Runs in each page before the page's own scripts.
"use strict";

window.rollmesh = (() => {
  // The page's clock moves only in `advance`, so nothing on it depends on how long a reply takes.
  const START = Date.UTC(2017, 0, 15, 12);
  const FRAME_MS = 16;
  const RealDate = Date;
  const timers = new Map();
  let now = 0;
  let lastId = 0;

  function schedule(callback, delay, args, repeats) {
    delay = Math.max(+delay || 0, 1);
    timers.set(++lastId, { callback, args, due: now + delay, every: repeats && delay });
    return lastId;
  }
  window.setTimeout = (callback, delay, ...args) => schedule(callback, delay, args, false);
  window.setInterval = (callback, delay, ...args) => schedule(callback, delay, args, true);
  window.requestAnimationFrame = (callback) => schedule(() => callback(now), FRAME_MS, [], false);
  window.clearTimeout = window.clearInterval = window.cancelAnimationFrame = (id) => timers.delete(id);
  performance.now = () => now;
  window.Date = class extends RealDate {
    constructor(...args) {
      super(...(args.length ? args : [START + now]));
    }
    static now = () => START + now;
  };

  function advance(milliseconds) {
    const until = now + milliseconds;
    for (;;) {
      const [id, timer] = [...timers].sort((a, b) => a[1].due - b[1].due)[0] ?? [];
      if (!timer || timer.due > until) break;
      now = timer.due;
      if (timer.every) timer.due += timer.every;
      else timers.delete(id);
      try {
        timer.callback(...timer.args);
      } catch (error) {
        reportError(error); // as a real timer would
      }
    }
    now = until;
  }

  const FURNITURE = "#query, #reward-display, #sync-task-cover, #click-canvas, .ui-resizable-handle";
  const CONTROLS = "a, button, input, select, textarea, .alink";
  const words = (text) => text.replace(/\s+/g, " ").trim();
  let targets = [];

  function isShown(element) {
    const style = getComputedStyle(element);
    return style.display !== "none" && style.visibility !== "hidden" && !element.matches(FURNITURE);
  }

  function control(element) {
    const tag = element.localName;
    const label = words(element.closest("label")?.textContent ?? "");
    if (tag === "select") {
      const options = [...element.options].map((option) => words(option.text));
      return { kind: "select", text: "", options, value: [...element.selectedOptions].map((one) => one.text).join(", ") };
    }
    if (element.type === "checkbox" || element.type === "radio") return { kind: element.type, text: label, checked: element.checked };
    if (tag === "button" || element.type === "submit" || element.type === "button") {
      return { kind: "button", text: words(element.textContent || element.value) };
    }
    if (tag === "input" || tag === "textarea") return { kind: "input", text: label || element.placeholder, value: element.value };
    return { kind: "link", text: words(element.textContent) };
  }

  // Controls, and other elements that have no children, can be clicked. The rest is plain text.
  function walk(node, parts) {
    if (node.nodeType === Node.TEXT_NODE && words(node.data)) parts.push({ text: words(node.data) });
    if (node.nodeType !== Node.ELEMENT_NODE || !isShown(node)) return;
    const box = node.getBoundingClientRect();
    const isControl = node.matches(CONTROLS);
    const labelled = node.localName === "label" && node.querySelector("input");
    if (labelled) return walk(labelled, parts);
    if (!isControl && (node.children.length || node.localName === "label")) return node.childNodes.forEach((child) => walk(child, parts));
    if (!(box.width && box.height)) return;
    const text = words(node.textContent);
    const name = node.id || node.classList[0] || node.localName;
    parts.push({ number: targets.push(node), ...(isControl ? control(node) : { kind: text ? "text" : name, text }) });
  }

  function state() {
    const [parts, asked] = [[], core.getUtterance()];
    targets = [];
    if (!WOB_DONE_GLOBAL) walk(document.body, parts);
    return { instruction: asked.utterance ?? asked, parts, done: WOB_DONE_GLOBAL, reward: WOB_RAW_REWARD_GLOBAL };
  }

  function start(seed, pause) {
    Math.seedrandom(seed);
    core.EPISODE_MAX_TIME = 1e9;
    core.setDataMode("train");
    core.startEpisodeReal();
    return after(pause);
  }

  function after(pause) {
    advance(pause);
    return state();
  }

  // As the package's own CLICK_ELEMENT does it.
  function click(number) {
    core.previousDOMInfo = { target: targets[number - 1] };
    core.elementClick("target");
  }

  function choose(number, text) {
    const select = targets[number - 1];
    const option = [...select.options].find((one) => words(one.text) === text);
    option.selected = !(select.multiple && option.selected);
    select.dispatchEvent(new Event("change", { bubbles: true }));
  }

  return { start, after, click, choose };
})();
