"use strict";
// Inside the model: its layers with their times, and its weights with their gradients.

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

function modelCard([{ step, layers, other_seconds: other, samples = 1 }]) {
  const all = [...layers, { name: "", kind: "loss and the rest", shape: [], seconds: other }];
  const longest = extent([all.map(({ seconds }) => seconds)])[1];
  const columns = [
    { title: "Layer", kind: "left", value: ({ kind, name }) => `${kind} ${name}`, show: ({ kind, name }) => [kind, " ", el("span.quiet", {}, name)] },
    { title: "Output", kind: "wide", falling: true, value: ({ shape }) => shape.reduce((a, b) => a * b, 1), show: ({ shape }) => shape.join("×") },
    { title: "Parameters", kind: "wide", falling: true, value: ({ parameters }) => parameters, show: ({ parameters }) => parameters && count(parameters) },
    { title: "Time, ms", falling: true, value: ({ seconds }) => seconds, show: ({ seconds }) => seconds && bar(seconds / longest, (1e3 * seconds).toFixed(2)) },
  ];
  const total = all.reduce((sum, { seconds }) => sum + seconds, 0);
  const source = samples > 1 ? `the median of ${samples} steps up to step ${count(step)}` : `step ${count(step)} alone`;
  const fused = el("p.quiet", {}, "Forward, backward and update. A layer without a time is fused into another.");
  return card("model", "Graph and time per layer", `${figure(1e3 * total)} ms · ${source}`, table("model", columns, all, { beside: () => wires(layers) }), fused);
}

// The root mean square, from a mean and a deviation.
const sizeOf = (figures) => figures && Math.hypot(numeric(figures[0]), numeric(figures[1]));

function gradientsCard(history) {
  const known = history.filter(({ parameters }) => parameters.some(({ gradients }) => gradients));
  if (!known.length) return null;
  const curves = [...new Set([known.at(-1), known[0]])].map(({ step, parameters }, n) => {
    const points = parameters.map(({ name, gradients }, place) => [place + 1, sizeOf(gradients), name]);
    const column = (k, isKept) => points.filter(([, size]) => size !== undefined && isKept(size)).map((point) => point[k]);
    const [x, y, names] = [0, 1, 2].map((k) => column(k, Number.isFinite));
    return { label: `step ${count(step)}`, look: lookOf(n), x, y, names, bad: column(0, (size) => !Number.isFinite(size)) };
  });
  const zeros = curves[0].y.filter((size) => !size).length;
  const chart = new Chart("gradient size, on a log scale");
  chart.card.classList.add("tall");
  const note = zeros > 0 && `${count(zeros)} at exactly 0, which this scale lacks`;
  return chart.draw(curves, { across: { title: "parameter, in the model's order", isWhole: true }, up: { isLog: true }, note });
}

function statisticsCard(history) {
  const { step, parameters } = history.at(-1);
  const [low, high] = extent([parameters.map(({ gradients }) => sizeOf(gradients)).filter(Number.isFinite)], true).map(Math.log10);
  const cell = (x, [mean, deviation, least, most, zeros] = []) => {
    const title = zeros !== undefined && `mean ${figure(mean)}, deviation ${figure(deviation)}, from ${figure(least)} to ${figure(most)}, ${percent(zeros)} zeros`;
    return x != null && el(`span.${Number.isFinite(numeric(x)) ? "" : "bad"}`, { title }, figure(x, 2));
  };
  const gradient = ({ gradients }) => gradients && bar((Math.log10(sizeOf(gradients)) - low + 1) / (high - low + 1), cell(sizeOf(gradients), gradients));
  const columns = [
    { title: "Parameter", kind: "left", value: ({ name }) => name },
    { title: "Weights", falling: true, value: ({ weights }) => sizeOf(weights), show: ({ weights }) => cell(sizeOf(weights), weights) },
    { title: "Gradient", value: ({ gradients }) => sizeOf(gradients), show: gradient },
    { title: "Update", kind: "wide", value: ({ update }) => numeric(update), show: ({ update }) => cell(update) },
  ];
  const legend = "Sizes are root mean squares, and the bars have a log scale. Update is the step's size over the weights'. Hover for more.";
  return card("statistics", "Weights and gradients", `step ${count(step)}`, table("statistics", columns, parameters), el("p.quiet", {}, legend));
}
