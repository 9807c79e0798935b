"use strict";
// The page's state. A live page asks the server for it; a report has it inside.

const POLL_MS = 1000;
const FIRST = ["loss", ...AMOUNTS, ...SHARES, "learning rate", "samples/s"];
const embedded = byId("data");
const state = { runs: [], chosen: 0, hidden: new Set(), span: null, shownDetails: "", shownNames: "", steps: new Map() };
const scalarCharts = new Charts(byId("scalars"), zoom);
const machineCharts = new Charts(byId("machine").lastElementChild);

// "loss: validation" is the curve "validation" in the chart "loss".
function split(name) {
  const colon = name.indexOf(":");
  return colon < 0 ? [name, ""] : [name.slice(0, colon), name.slice(colon + 1).trim()];
}

function within(outline, span) {
  if (!span) return outline;
  const first = Math.max(outline.x.findLastIndex((x) => x < span[0]), 0);
  const end = outline.x.findIndex((x) => x > span[1]) + 1 || outline.x.length;
  const cut = (values) => values?.slice(first, end);
  return { ...outline, x: cut(outline.x), y: cut(outline.y), low: cut(outline.low), high: cut(outline.high) };
}

// With one run, each curve has a colour. With several, each run has a colour and each curve a dash.
function drawCurves() {
  const shown = state.runs.map((run, n) => ({ run, n })).filter(({ n }) => !state.hidden.has(n));
  const groups = new Map(FIRST.map((title) => [title, []]));
  for (const { run, n } of shown) {
    // The scores on the test split are among the figures at the top.
    const named = run.scalars.filter(([name]) => ![...SHARES, ...AMOUNTS].some((title) => name === `${title}: test`)).map(([name, outline]) => [...split(name), outline]);
    for (const [title, part, outline] of named.sort((a, b) => a[1].localeCompare(b[1]))) {
      const curves = groups.get(title) ?? [];
      const own = part || (["loss", "accuracy"].includes(title) ? "training" : "");
      const place = [...new Set([...curves.map((curve) => curve.own), own])].indexOf(own);
      const dash = ["solid", "dot", "dash", "dashdot"][place % 4];
      const style = state.runs.length > 1
        ? { label: `${run.name} ${own}`.trim(), colour: colourOf(n), dash, keys: [[run.name, colourOf(n), "solid"], [own, "", dash]] }
        : { label: own, colour: colourOf(place), dash: "solid" };
      groups.set(title, [...curves, { ...style, own, outline: within(outline, state.span) }]);
    }
  }
  for (const [title, curves] of groups) if (!curves.length) groups.delete(title);
  byId("curves").hidden = !state.runs.some((run) => run.scalars.length);
  byId("unzoom").disabled = !state.span;
  const unit = [...new Set(shown.map(({ run }) => run.progress.unit))].join(" or ");
  scalarCharts.draw(groups, (title) => ({
    unit, span: state.span, share: SHARES.includes(title), tall: title === "loss" || title === SHARES.find((share) => groups.has(share)), fromZero: title === "samples/s",
    smoothing: title === "learning rate" ? 0 : +byId("smoothing").value,
    log: byId("log").checked && ![...SHARES, "samples/s"].includes(title),
  }));
}

function drawMachine({ machine }) {
  const groups = new Map();
  const start = Math.min(...machine.map(([, { x }]) => x[0] ?? Infinity));
  const seconds = Math.max(...machine.map(([, { x }]) => x.at(-1) ?? -Infinity)) - start;
  const [unit, size] = seconds > 3 * 3600 ? ["hours", 3600] : seconds > 300 ? ["minutes", 60] : ["seconds", 1];
  for (const [name, outline] of machine) {
    const [title, label] = split(name);
    const curves = groups.get(title) ?? [];
    const moved = { ...outline, x: outline.x.map((x) => (x - start) / size), bad: [] };
    groups.set(title, [...curves, { label, colour: colourOf(curves.length), dash: "solid", outline: moved }]);
  }
  byId("machine").hidden = !groups.size;
  machineCharts.draw(groups, () => ({ unit, fromZero: true }));
}

function drawDetails({ details, version }) {
  if (state.shownDetails === `${state.chosen} ${version}`) return;
  state.shownDetails = `${state.chosen} ${version}`;
  const of = (kind) => details.filter((history) => history[0].kind === kind);
  const scrolled = [...document.querySelectorAll(".scroll")].map((box) => [box.parentElement.dataset.panel, box.scrollTop]);
  const pictures = of("images").map((history) => galleryCard(history, state.steps));
  const others = [...of("confusion").map(confusionCard), ...of("text").map(textCard)];
  const results = others.length && pictures.length ? [pictures, others].map((cards) => el("div.column", {}, cards)) : [...pictures, ...others];
  for (const [id, cards] of [["results", results], ["inside", [...of("model").map(modelCard), ...of("statistics").map(statisticsCard)]]]) {
    byId(id).hidden = !cards.length;
    byId(id).lastElementChild.replaceChildren(...cards);
  }
  for (const [kind, top] of scrolled) document.querySelector(`[data-panel=${kind}] .scroll`)?.scrollTo({ top });
}

function drawRuns() {
  const names = JSON.stringify([state.chosen, state.runs.map(({ name }) => name)]);
  if (state.shownNames === names) return;
  state.shownNames = names;
  const chips = state.runs.map(({ name }, n) => {
    const onchange = () => (state.hidden.delete(n) || state.hidden.add(n)) && drawCurves();
    const onclick = () => draw((state.chosen = n));
    return el(`span.run.${n === state.chosen ? "chosen" : ""}`, { style: `--colour: var(--c${n % 8})` },
      el("input", { type: "checkbox", checked: !state.hidden.has(n) && "", "aria-label": `Draw ${name}`, onchange }),
      el("button", { type: "button", "aria-pressed": String(n === state.chosen), onclick }, name));
  });
  byId("runs").replaceChildren(...(chips.length > 1 ? chips : []));
}

function draw() {
  const run = state.runs[state.chosen];
  if (!run) return;
  document.title = `${run.name} · Plait`;
  drawRuns();
  byId("progress").replaceChildren(...progressCard(run));
  drawCurves();
  drawDetails(run);
  drawMachine(run);
}

// Loads Plotly once the rest of the page is painted. A report holds Plotly's source as text.
function loadPlotly() {
  const script = el("script", embedded ? {} : { src: "plotly.js", onload: draw }, byId("plotly")?.textContent ?? "");
  const load = () => (document.body.append(script), embedded && draw());
  if (document.hidden) load();
  else requestAnimationFrame(() => setTimeout(load));
}

// Redrawing would take the chart from under a reader who is dragging across it.
let isDragging = false;
let lastAnswer = "";
addEventListener("pointerdown", () => (isDragging = true), true);
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (isDragging = false), true);

async function update() {
  const { span } = state;
  const query = new URLSearchParams(state.runs.map(({ version }) => ["known", version]));
  if (span) ["from", "to"].forEach((name, n) => query.set(name, span[n]));
  const answer = await fetch(`runs.json?${query}`).then((response) => (response.ok ? response.text() : null), () => null);
  byId("notice").hidden = answer !== null;
  byId("notice").textContent = "The monitor does not answer, so this page shows what it last knew.";
  if (answer === null || answer === lastAnswer || span !== state.span || isDragging) return;
  lastAnswer = answer;
  state.runs = JSON.parse(answer).map((run, n) => ({ details: state.runs[n]?.details ?? [], ...run }));
  state.chosen = Math.min(state.chosen, state.runs.length - 1);
  draw();
}

function zoom(span) {
  state.span = span;
  drawCurves();
  if (!embedded) update();
}

async function poll() {
  try {
    if (!document.hidden || !state.runs.length) await update();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("smoothing").oninput = byId("log").onchange = drawCurves;
byId("unzoom").onclick = () => zoom(null);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
if (embedded) {
  state.runs = JSON.parse(embedded.textContent);
  draw();
  loadPlotly();
} else poll().finally(loadPlotly);
