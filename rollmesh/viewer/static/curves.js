// A chart for each metric, with a line for each run. Only those in sight are drawn.
"use strict";

const board = document.getElementById("curves");
const [filter, smoothing, against] = ["metric", "smoothing", "across"].map((id) => document.getElementById(id));
// A chart goes in the first section that takes it. A component's name is a user's text, so no pattern may see it.
const SECTIONS = [
  ["Results", (metric) => named(metric, /^train\/(reward_mean|success_rate)$|^eval\/.*\/(success_rate|reward_mean|pass@\d+)$/s)],
  ["Reward components", (metric) => owners.get(metric)?.component],
  ["Training by task", (metric) => metric.startsWith("train/") && owners.has(metric)],
  ["Learning", (metric) => metric.startsWith("train/")],
  ["Episodes", (metric) => metric.startsWith("rollout/")],
  ["Time", (metric) => metric.startsWith("time/")],
  ["Other", () => true],
];
const LOGARITHMIC = /logprob_gap$/;
const SHARE = /(success_rate|valid_actions|cut_replies|pass@\d+)$/;
const DOUBLE_CLICK_MS = 500; // what most systems allow
const charts = new Map(); // by metric
const inSight = new Set();
const stale = new Set();
let plotly; // the promise that plotly.js has run
let runs = [];
let owners = new Map(); // by metric, where that is one task's: the task, and whether it is a component

const named = (metric, pattern) => !owners.get(metric)?.component && pattern.test(metric);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const seriesColour = (index) => colour(`series-${index % 10}`);
// Plotly reads a few tags in its labels, links among them.
const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, roundingMode: "halfEven" }); // as the server rounds
const short = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential(1) : digits.format(value));
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// An exponential moving average, corrected so that it does not start from zero.
function smooth(values, weight) {
  let sum = 0;
  let mass = 0;
  return values.map((value) => (sum = weight * sum + value) / (mass = weight * mass + 1));
}

function tracesOf(metric) {
  return runs.flatMap((run, index) => {
    if (!Object.hasOwn(run.curves, metric)) return [];
    const [steps, y] = run.curves[metric];
    const x = against.value ? steps.map((step) => run.spent[against.value][step]) : steps;
    const weight = metric.startsWith("eval/") ? 0 : +smoothing.value;
    const line = { color: seriesColour(index), width: 2, dash: ["solid", "dash", "dot"][Math.floor(index / 10) % 3] };
    const settings = run.point.split(" ").filter(Boolean);
    const lines = runs.length > 1 ? [run.name.slice(-32), ...settings.map((one) => one.slice(0, 32))] : [];
    const value = `step %{text}: %{customdata:.4~g}${weight ? " (smoothed %{y:.4~g})" : ""}<extra></extra>`;
    const hovertemplate = [value, ...lines.map(plain)].join("<br>");
    const main = { x, y: smooth(y, weight), customdata: y, text: steps, line, hovertemplate, meta: index, marker: { size: 5 } };
    main.mode = x.length > 40 ? "lines" : "lines+markers";
    const raw = { x, y, mode: "lines", line: { ...line, width: 1 }, opacity: 0.25, hoverinfo: "skip" };
    return weight ? [raw, main] : [main];
  });
}

// Until a browser has cached it, plotly.js takes it seconds to compile. Meanwhile each chart shows its bare lines.
function sketch(chart) {
  const svg = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const pair of Object.entries(attributes)) node.setAttribute(...pair);
    return node;
  };
  const traces = tracesOf(chart.dataset.metric);
  const [across, up] = ["x", "y"].map((axis) => {
    const values = traces.flatMap((trace) => trace[axis]);
    const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
    return (value) => (high > low ? (value - low) / (high - low) : 0.5);
  });
  const picture = svg("svg", { class: "sketch", viewBox: "0 0 1 1", preserveAspectRatio: "none" });
  for (const { x, y, line, opacity = 1 } of traces) {
    const points = x.map((step, index) => `${across(step)},${1 - up(y[index])}`).join(" ");
    picture.append(svg("polyline", { points, stroke: line.color, opacity }));
  }
  chart.replaceChildren(picture);
}

async function startPlotly() {
  const seen = [...charts.values()].filter((chart) => chart.offsetParent && chart.getBoundingClientRect().top < innerHeight);
  seen.forEach(sketch);
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  performance.mark("sketched");
  await new Promise((onload) => document.head.append(make("script", { src: "static/plotly.min.js", onload })));
}

const zoomKey = (axis, metric) => `${axis}${axis === "x" ? against.value : ""}.${metric}`;

// The range of a chart's axis that the reader has zoomed to, if any.
function zoomed(axis, metric) {
  const range = recall(zoomKey(axis, metric))?.split("_").map(Number);
  return range?.length === 2 && range.every(Number.isFinite) ? range : undefined;
}

async function draw(chart) {
  const metric = chart.dataset.metric;
  const traces = tracesOf(metric);
  const axis = { gridcolor: colour("line"), zeroline: false };
  const steps = zoomed("x", metric) ?? traces.flatMap((trace) => [trace.x[0], trace.x.at(-1)]);
  const logarithmic = named(metric, LOGARITHMIC) && traces.every((trace) => trace.y.every((value) => value > 0));
  const yaxis = { ...axis, type: logarithmic ? "log" : "linear", exponentformat: "e", nticks: 6 };
  if (named(metric, SHARE)) Object.assign(yaxis, { range: [-0.04, 1.04], tickformat: ".0%" });
  if (zoomed("y", metric)) yaxis.range = zoomed("y", metric);
  const layout = {
    margin: { l: 48, r: 12, t: 6, b: 26 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("faint"), size: 11, family: getComputedStyle(document.body).fontFamily },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("ink"), size: 11 } },
    hovermode: "closest",
    hoverdistance: 60,
    showlegend: false,
    xaxis: { ...axis, showgrid: false, range: zoomed("x", metric), dtick: !against.value && Math.max(...steps) - Math.min(...steps) < 8 ? 1 : undefined },
    yaxis,
  };
  const fresh = !chart.data;
  if (fresh) chart.replaceChildren();
  await Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
  if (fresh) listen(chart, metric);
}

// A drag zooms, a click opens a step's episodes, and a double click resets the zoom.
// The browser says which click is a second one: plotly.js reports that as a click too, and misses a slow one.
function listen(chart, metric) {
  let opening;
  let double = false;
  const drawAgain = () => {
    stale.add(chart);
    drawNext();
  };
  const reset = () => {
    for (const axis of "xy") remember(zoomKey(axis, metric), null);
    drawAgain();
  };
  const pressed = (event) => {
    clearTimeout(opening);
    double = event.detail > 1;
    if (double) addEventListener("mouseup", () => setTimeout(reset), { once: true, capture: true });
  };
  chart.addEventListener("mousedown", pressed, { capture: true });
  chart.on("plotly_relayout", (changes) => {
    const axes = [..."xy"].filter((axis) => Object.keys(changes).some((key) => key.startsWith(`${axis}axis.range`)));
    for (const axis of axes) remember(zoomKey(axis, metric), chart.layout[`${axis}axis`].range.map((end) => +end.toPrecision(7)).join("_"));
    if (axes.length) drawAgain(); // for whole steps as ticks
  });
  chart.on("plotly_click", ({ points: [point] }) => {
    if (double) return;
    const side = metric.startsWith("eval/") ? "eval" : "train";
    const step = point.data.text[point.pointIndex];
    const query = new URLSearchParams({ run: runs[point.data.meta].name, side, first: step, last: step });
    if (owners.has(metric)) query.set("task", owners.get(metric).task);
    opening = setTimeout(() => location.assign(`episodes?${query}`), DOUBLE_CLICK_MS);
  });
}

// One chart at a time, so that the page stays responsive.
function drawNext() {
  const chart = [...inSight].find((one) => stale.has(one));
  if (!(chart && window.Plotly)) return;
  stale.delete(chart);
  draw(chart).finally(() => setTimeout(drawNext));
}

function redraw() {
  for (const chart of charts.values()) stale.add(chart);
  drawNext();
}

const sight = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) inSight[isIntersecting ? "add" : "delete"](target);
  drawNext();
});

const grids = SECTIONS.map(([name]) => {
  const section = board.appendChild(make("section"));
  section.append(make("h3", { textContent: name }));
  return section.appendChild(make("div", { className: "charts" }));
});

function add(metric) {
  const chart = make("div", { className: "chart" });
  chart.dataset.metric = metric;
  const caption = make("figcaption");
  caption.append(make("span", { textContent: metric }), make("b"));
  const figure = make("figure", { className: "card" });
  figure.append(caption, chart);
  grids[SECTIONS.findIndex(([, takes]) => takes(metric))].append(figure);
  charts.set(metric, chart);
  sight.observe(chart);
}

function narrow() {
  for (const [metric, chart] of charts) chart.parentNode.hidden = !metric.toLowerCase().includes(filter.value.toLowerCase());
}

// The scores of a run's only task would repeat those of the run.
function metricsOf(run) {
  const scores = Object.keys(run.tasks).filter((metric) => metric.startsWith("train/") && !run.tasks[metric].component);
  const alone = new Set(scores.map((metric) => run.tasks[metric].task)).size === 1;
  return Object.keys(run.curves).filter((metric) => !(alone && scores.includes(metric)));
}

async function load() {
  runs = await (await get(board.dataset.source)).json();
  owners = new Map(runs.flatMap((run) => Object.entries(run.tasks)));
  const metrics = [...new Set(runs.flatMap(metricsOf))];
  const trainingFirst = (a, b) => a.startsWith("eval/") - b.startsWith("eval/");
  for (const metric of metrics.sort(trainingFirst)) if (!charts.has(metric)) add(metric);
  for (const [metric, chart] of charts) {
    const last = runs.length === 1 ? runs[0].curves[metric]?.[1].at(-1) : undefined;
    const text = last === undefined ? "" : named(metric, SHARE) ? `${Math.round(100 * last)}%` : short(last);
    chart.previousSibling.lastChild.textContent = text;
  }
  for (const swatch of all("[data-series]")) swatch.style.background = seriesColour(swatch.dataset.series);
  narrow();
  await (plotly ??= startPlotly());
  redraw();
}

filter.value = recall("metric") ?? "";
smoothing.value = recall("smoothing") ?? localStorage.getItem("smoothing") ?? 0;
if (+smoothing.value) remember("smoothing", smoothing.value);
against.value = recall("across") ?? "";
against.addEventListener("change", () => {
  remember("across", against.value);
  redraw();
});
smoothing.addEventListener("input", redraw);
smoothing.addEventListener("change", () => {
  localStorage.setItem("smoothing", smoothing.value);
  remember("smoothing", smoothing.value);
});
filter.addEventListener("input", () => {
  remember("metric", filter.value);
  narrow();
});
document.addEventListener("refreshed", load);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", load);
load();
