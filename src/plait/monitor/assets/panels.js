"use strict";
// The cards that are not line charts. Each takes the history of one kind of event.

// The tasks' scores.
const SHARES = ["mean IoU", "mean average precision", "relative error", "balanced accuracy", "accuracy"];
const AMOUNTS = ["mean absolute error"];

function card(kind, title, note, ...body) {
  return el("div.card", { "data-panel": kind }, el("div.heading", {}, el("h3", {}, title), el("span.quiet", {}, note)), body);
}

function progressCard({ name, progress, scalars }) {
  const { state, step, steps, epochs, unit, seconds, seconds_left: left, facts, message, damaged } = progress;
  const last = new Map(scalars.map(([name, outline]) => [name, name.includes(":") ? outline.last : outline.recent]));
  const tile = (label, value, rest) =>
    el("div", {}, el("span.quiet", {}, label), el(`b.${/NaN|∞/.test(value) ? "bad" : ""}`, {}, value, rest && el("small", {}, rest)));
  const logged = (name, label, format) => last.has(name) && tile(label, format(last.get(name)));
  // For masks, the share of right pixels would flatter a model that finds nothing.
  const scores = (split, label) =>
    (last.has(`mean IoU: ${split}`) ? ["mean IoU"] : [...AMOUNTS, ...SHARES.toReversed()])
      .map((name) => logged(`${name}: ${split}`, `${label} ${name}`, AMOUNTS.includes(name) ? figure : percent));
  const tiles = [
    steps && epochs
      ? tile("Epoch", count(Math.ceil((step * epochs) / steps)), ` of ${count(epochs)}`)
      : tile(unit === "epoch" ? "Epoch" : "Step", count(step), steps && ` of ${count(steps)}`),
    logged("loss", "Training loss", figure),
    logged("loss: validation", "Validation loss", figure),
    ...scores("validation", "Validation"),
    ...scores("test", "Test"),
    logged("samples/s", "Samples/s", figure),
    seconds > 0 && tile("Time taken", duration(seconds)),
    left !== undefined && tile("Time left", duration(left)),
  ];
  const done = Math.min((100 * step) / steps, 100);
  const notes = {
    empty: "Nothing has been logged here yet.",
    running: step ? "" : "Planning and compiling the first step.",
    stopped: unit === "epoch" ? "This run has a log of its epochs only." : "The log ends without a last word: the run was killed, or is paused.",
  };
  return [
    el("div.title", {}, el("h1", {}, name), el(`span.state.${state}`, {}, state), el("span.quiet", {}, (facts ?? []).join(" · "))),
    steps && el("div.bar", { role: "progressbar", "aria-valuenow": Math.floor(done) }, el("div", { style: `width: ${done}%` })),
    scalars.length && el("div.figures", {}, tiles),
    message ? el("p.message.bad", {}, message) : notes[state] && el("p.message.quiet", {}, notes[state]),
    damaged && el("p.message.quiet", {}, `${count(damaged)} damaged line${damaged > 1 ? "s were" : " was"} skipped.`),
  ].filter((part) => part);
}

// `chosen` remembers the step that the reader has gone back to in each gallery.
function galleryCard(history, chosen) {
  const { name } = history[0];
  const [grid, label] = [el("div.gallery"), el("span")];
  const shown = ({ data, caption, wrong }) => {
    const onload = ({ target }) => target.classList.toggle("smooth", target.naturalWidth > 64);
    return el(`figure.${wrong ? "wrong" : ""}`, {}, el("img", { src: data, alt: caption, onload }), caption && el("figcaption", {}, caption));
  };
  const show = ({ step, note, images }) => {
    const columns = new Map();
    images.forEach((image, n) => columns.set(image.group ?? -n - 1, [...(columns.get(image.group ?? -n - 1) ?? []), shown(image)]));
    grid.style.setProperty("--side", `${columns.size < 3 ? 240 : columns.size < 7 ? 110 : columns.size < 25 ? 64 : 44}px`);
    grid.replaceChildren(...[...columns.values()].map((column) => el("div", {}, column)));
    if (!images.length) grid.append(el("p.quiet", {}, "None."));
    label.textContent = ` ${note ?? `step ${count(step)}`}`;
  };
  const remembered = history.findIndex(({ step }) => step === chosen.get(name));
  const value = remembered < 0 ? history.length - 1 : remembered;
  const oninput = ({ target }) => {
    chosen.set(name, +target.value === history.length - 1 ? null : history[target.value].step);
    show(history[target.value]);
  };
  show(history[value]);
  const slider = el("input", { type: "range", min: 0, max: history.length - 1, value, "aria-label": `Step of ${name}`, oninput });
  return card("images", name, [history.length > 1 && slider, label], grid);
}

function textCard(history) {
  const entries = [...history].reverse().map(({ step, text }) => [el("p.quiet", {}, `step ${count(step)}`), el("pre", {}, text)]);
  return card("text", history[0].name, "", el("div.texts", {}, entries));
}

function confusionCard([{ step, note, classes, counts, totals, left_out: leftOut }]) {
  const name = (text) => el("th", { title: text }, el("span", {}, text));
  const rows = classes.map((truth, r) => {
    const cells = classes.map((guess, c) => {
      const n = counts[r]?.[c] ?? 0;
      const share = n / (totals[r] || 1);
      const style = `--share: ${(r === c ? 55 * share : 65 * Math.sqrt(share)).toFixed(1)}%`;
      const text = n >= 1e4 ? `${Math.round(n / 1e3)}k` : n && String(n);
      return el(`td.${r === c ? "right" : ""}`, { style, title: `${truth} taken for ${guess}: ${count(n)}, ${percent(share)}` }, text);
    });
    return el("tr", {}, name(truth), cells);
  });
  const table = el("table", {}, el("thead", {}, el("tr", {}, el("th"), classes.map(name))), el("tbody", {}, rows));
  const some = leftOut ? `; the ${classes.length} most confused classes` : "";
  return card("confusion", "Confusion matrix", `a row for each true class${some} · ${note ?? `step ${count(step)}`}`, el("div.scroll.matrix", {}, table));
}

// `columns` maps each title to its class. Only a wide screen has room for the class "wide".
function rowsTable(columns, rows) {
  const head = Object.entries(columns).map(([title, kind]) => el(`th.${kind}`, {}, title));
  return el("div.scroll", {}, el("table.rows", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, rows)));
}

// The layers are dots on a vertical line. A skip connection curves round on the left.
function wires(layers) {
  const [height, lane] = [24, 7];
  const edges = layers.flatMap(({ inputs }, to) => inputs.filter((from) => from >= 0 && from < to).map((from) => ({ from, to, depth: 0 })));
  const skips = edges.filter(({ from, to }) => to - from > 1).sort((a, b) => a.to - a.from - (b.to - b.from));
  for (const edge of skips) {
    const taken = skips.filter((other) => other.from < edge.to && edge.from < other.to).map(({ depth }) => depth);
    for (edge.depth = 1; taken.includes(edge.depth) && edge.depth < 8; ) edge.depth++;
  }
  const x = lane * Math.max(0, ...skips.map(({ depth }) => depth)) + 10;
  const y = (n) => (n + 0.5) * height;
  const paths = edges.map(({ from, to, depth }) => {
    const out = x - 4 - lane * depth;
    const d = depth ? `M${x} ${y(from)}Q${out} ${y(from)} ${out} ${y(from) + 12}V${y(to) - 12}Q${out} ${y(to)} ${x} ${y(to)}` : `M${x} ${y(from)}V${y(to)}`;
    return svg("path", { d, class: depth ? "skip" : "" });
  });
  const dots = layers.map(({ parameters }, n) => svg("circle", { cx: x, cy: y(n), r: 3.5, class: parameters ? "learns" : "" }));
  return svg("svg", { width: x + 6, height: layers.length * height, role: "img", "aria-label": "The model's graph" }, paths, dots);
}

function modelCard([{ step, layers, other_seconds: other }]) {
  const all = [...layers, { name: "", kind: "loss and the rest", shape: [], seconds: other }];
  const longest = Math.max(...all.map(({ seconds }) => seconds)) || 1;
  const rows = all.map(({ name, kind, shape, parameters, seconds }, n) =>
    el("tr", {},
      !n && el("td.wires", { rowspan: all.length }, wires(layers)),
      el("td.left", { title: name }, kind, " ", el("span.quiet", {}, name)),
      el("td", {}, shape.join("×")),
      el("td.wide", {}, parameters && count(parameters)),
      el("td.share", { style: `--share: ${(100 * seconds) / longest}%` }, seconds && (1e3 * seconds).toFixed(2))));
  const total = all.reduce((sum, { seconds }) => sum + seconds, 0);
  const table = rowsTable({ "": "", Layer: "left", Output: "", Parameters: "wide", "Time, ms": "" }, rows);
  const fused = el("p.quiet", {}, "Forward, backward and update. A layer without a time is fused into another.");
  return card("model", "Graph and time per layer", `${figure(1e3 * total)} ms in step ${count(step)}`, table, fused);
}

function sparkline(values) {
  const logs = values.map((x) => Math.log(numeric(x))).filter(Number.isFinite);
  if (logs.length < 2) return null;
  const [low, high] = [Math.min(...logs) - 0.5, Math.max(...logs) + 0.5];
  const points = logs.map((x, n) => `${(50 * n) / (logs.length - 1)} ${(18 * (high - x)) / (high - low)}`);
  return svg("svg", { class: "spark", width: 50, height: 18 }, svg("path", { d: `M${points.join("L")}` }));
}

function statisticsCard(history) {
  const { step, parameters } = history.at(-1);
  const earlier = history.map((event) => new Map(event.parameters.map((row) => [row.name, row])));
  const cell = (x, all = [], kind = "") => {
    const [mean, , least, most, zeros] = all;
    const title = all.length > 4 && `mean ${figure(mean)}, from ${figure(least)} to ${figure(most)}, ${percent(zeros)} zeros`;
    return x == null ? el(`td.${kind}`) : el(`td.${kind}.${Number.isFinite(numeric(x)) ? "" : "bad"}`, { title }, figure(x, 2));
  };
  const rows = parameters.map(({ name, weights, gradients, update }) =>
    el("tr", {},
      el("td.left", { title: name }, name),
      cell(weights[0], weights, "wide"), cell(weights[1], weights), cell(gradients?.[1], gradients ?? []),
      el("td.wide", {}, sparkline(earlier.map((found) => found.get(name)?.gradients?.[1]))),
      cell(update)));
  const columns = { Parameter: "left", Mean: "wide", Deviation: "", Gradient: "", Trend: "wide", Update: "" };
  const legend = el("p.quiet", {}, "Gradient is its deviation. Update is the step's size over the weights'. Hover for more.");
  return card("statistics", "Weights and gradients", `step ${count(step)}`, rowsTable(columns, rows), legend);
}
