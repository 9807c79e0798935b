"use strict";
// The curves of the runs that are drawn, and those of the chosen run's machine.

const AXES = ["step", "epoch", "time"];
const FIRST = ["loss", "mean absolute error", ...SHARES];
const LAST = ["learning rate", "samples/s"];

// "loss: validation" is the curve "validation" in the chart "loss".
function split(name) {
  const colon = name.indexOf(":");
  return colon < 0 ? [name, ""] : [name.slice(0, colon), name.slice(colon + 1).trim()];
}

// Reads a value off a rising line through these points, which goes on past its ends.
function along(from, to, x) {
  const after = from.findIndex((own) => own >= x);
  const n = after < 0 ? from.length - 1 : Math.max(after, 1);
  return x === from[n] ? to[n] : to[n - 1] + ((x - from[n - 1]) * (to[n] - to[n - 1])) / (from[n] - from[n - 1] || 1);
}

const timeUnit = (seconds) => (seconds > 3 * 3600 ? ["hours", 3600] : seconds > 300 ? ["minutes", 60] : ["seconds", 1]);

// A run's steps that a zoomed range covers, for asking the server.
function stepsIn(span, axis, axes) {
  return span && axes?.[axis] && span.map((x) => along(axes[axis][1], axes[axis][0], x));
}

// The mean over a window around each point, so that the curve does not lag.
function smoothed(y, amount) {
  const reach = Math.round((y.length / 15) * amount ** 2);
  if (!reach || y.length <= 60) return y;
  return y.map((_, n) => {
    const own = Math.min(reach, Math.max(n, 1));
    let mean = 0;
    const [first, end] = [Math.max(n - own, 0), Math.min(n + own + 1, y.length)];
    for (let k = first; k < end; k++) mean += y[k] / (end - first);
    return mean;
  });
}

function within(curve, span) {
  if (!span) return curve;
  const first = Math.max(curve.x.findLastIndex((x) => x < span[0]), 0);
  const end = curve.x.findIndex((x) => x > span[1]) + 1 || curve.x.length;
  return { ...curve, ...Object.fromEntries(["x", "y", "low", "high"].map((key) => [key, curve[key]?.slice(first, end)])) };
}

// One run's curves along the axis, each with the `title` of its chart and its `part` in it.
function curvesOf({ progress, curves: { scalars, axes } }, { axis, span, smoothing }, size) {
  const placed = (step) => along(...axes[axis], step) / size;
  return scalars.map(([name, outline]) => {
    const [title, given] = split(name);
    const part = given || (["loss", "accuracy"].includes(title) ? "training" : "");
    const curve = within({ ...outline, x: outline.x.map(placed), bad: outline.bad.map(placed) }, span?.map((x) => x / size));
    const y = outline.is_per_step ? smoothed(curve.y, smoothing) : curve.y;
    const events = [[progress.best_step, "best"], [progress.stopped_early && progress.step, "stopped early"]];
    const marks = part === "validation" ? events.filter(([step]) => step).map(([step, words]) => [placed(step), words]) : [];
    return { ...curve, title, part, y, raw: y === curve.y ? null : curve.y, marks };
  });
}

// The chosen run alone has a colour for each curve. Others have a look for each run, and so a chart for each curve.
function drawCurves(charts, runs, options) {
  const { axis, span, isLog, looks, chosen } = options;
  const shown = runs.filter(({ curves }) => curves?.axes[axis]);
  const [unit, size] = axis === "time" ? timeUnit(Math.max(...shown.map(({ curves }) => curves.axes.time[1].at(-1)))) : [axis, 1];
  const rank = ({ title }) => (FIRST.includes(title) ? FIRST.indexOf(title) - FIRST.length : LAST.indexOf(title) + 1);
  const isSeveral = runs.some(({ name }) => name !== chosen);
  const every = shown.flatMap((run) => curvesOf(run, options, size).map((curve) => ({ ...curve, run })));
  const order = ({ part }) => ["training", "validation"].indexOf(part) + 1 || 3;
  const isLeading = ({ part }) => isSeveral && part === "validation";
  const groups = new Map();
  for (const curve of every.sort((a, b) => isLeading(b) - isLeading(a) || rank(a) - rank(b) || order(a) - order(b))) {
    const title = isSeveral && curve.part ? `${curve.title}: ${curve.part}` : curve.title;
    const curves = groups.get(title) ?? [];
    const own = isSeveral
      ? { label: curve.run.name, look: looks.get(curve.run.name), raw: null, low: null, high: null, marks: curve.marks.slice(0, 1).map(([x]) => [x]) }
      : { label: curve.part, look: lookOf(curve.part === "validation" ? 1 : curves.length && Math.max(curves.length, 2)) };
    groups.set(title, [...curves, { ...curve, ...own }]);
  }
  charts.size = size;
  charts.draw(groups, (title) => {
    const isShare = isShareOf(split(title)[0], extent(groups.get(title).map(({ y }) => y))[1]);
    return {
      across: { title: unit, range: span?.map((x) => x / size), isWhole: axis === "step" || (axis === "epoch" && !span) },
      up: { isShare, fromZero: title === "samples/s", isLog: isLog && !isShare && title !== "samples/s" },
      hasLegend: !isSeveral,
    };
  });
  const lacking = runs.filter(({ curves }) => curves?.scalars.length && !curves.axes[axis]).map(({ name }) => name);
  refill(byId("key"),
    isSeveral && legendOf(shown.map(({ name }) => ({ label: name, look: looks.get(name) }))),
    isSeveral && shown.some(({ progress }) => progress.best_step) && el("span", {}, "○ best epoch"),
    lacking.length > 0 && el("span", {}, `Not drawn, since the log has no ${axis}s: ${lacking.join(", ")}`));
}

function drawMachine(charts, machine) {
  const [start, end] = extent(machine.map(([, { x }]) => x));
  const [unit, size] = timeUnit(end - start);
  const groups = new Map();
  for (const [name, outline] of machine) {
    const [title, label] = split(name);
    const curves = groups.get(title) ?? [];
    groups.set(title, [...curves, { ...outline, label, look: lookOf(curves.length), x: outline.x.map((x) => (x - start) / size), bad: [] }]);
  }
  byId("machine").hidden = !groups.size;
  charts.draw(groups, () => ({ across: { title: unit, range: [0, (end - start) / size || 1] }, up: { fromZero: true } }));
}
