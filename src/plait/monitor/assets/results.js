"use strict";
// The cards of a run's results. Each takes the history of one kind of event, oldest first. Where a
// card has `open`, that shows the images of a cell: [true class, predicted class, what to call it].

function whenOf({ step, split, epoch, note }) {
  return [split && `${split} split`, epoch ? `epoch ${count(epoch)}` : `step ${count(step)}`, note].filter((part) => part).join(", ");
}

const opener = (open, cell, text) => (open ? el("button.link", { type: "button", onclick: () => open(cell) }, text) : text);
const pixelated = ({ target }) => target.classList.toggle("smooth", target.naturalWidth > 64);

// `chosen` remembers the step that the reader has gone back to in each gallery.
function galleryCard(history, chosen) {
  const { name } = history[0];
  const [grid, label] = [el("div.gallery"), el("span")];
  const shown = ({ data, caption, wrong }) =>
    el(`figure.${wrong ? "wrong" : ""}`, {}, el("img", { src: data, alt: caption, onload: pixelated }), caption && el("figcaption", {}, caption));
  const show = (event) => {
    const columns = new Map();
    event.images.forEach((image, n) => columns.set(image.group ?? -n - 1, [...(columns.get(image.group ?? -n - 1) ?? []), shown(image)]));
    grid.style.setProperty("--side", `${columns.size < 3 ? 240 : columns.size < 7 ? 110 : columns.size < 25 ? 64 : 44}px`);
    refill(grid, [...columns.values()].map((column) => el("div", {}, column)), !columns.size && el("p.quiet", {}, "None."));
    label.textContent = ` ${whenOf(event)}`;
  };
  const remembered = history.findIndex(({ step }) => step === chosen.get(name));
  const value = remembered < 0 ? history.length - 1 : remembered;
  const oninput = ({ target }) => {
    chosen.set(name, +target.value === history.length - 1 ? null : history[target.value].step);
    show(history[target.value]);
  };
  show(history[value]);
  const slider = el("input", { type: "range", min: 0, max: history.length - 1, value, "aria-label": `Step of ${name}`, "data-key": name, oninput });
  return card("images", name, [history.length > 1 && slider, label], grid);
}

function textCard(history) {
  const entries = history.toReversed().map(({ step, text }) => [el("p.quiet", {}, `step ${count(step)}`), el("pre", {}, text)]);
  return card("text", history[0].name, "", el("div.texts", { "data-key": `text ${history[0].name}` }, entries));
}

// Names wrap and are never cut, so that those which begin alike stay distinct.
function confusionCard([event], open) {
  const { classes, numbers, counts, totals, left_out: leftOut } = event;
  const name = (text) => el("th", {}, el("span", {}, text));
  const rows = classes.map((truth, r) => {
    const cells = classes.map((guess, c) => {
      const n = counts[r]?.[c] ?? 0;
      const share = n / (totals[r] || 1);
      const style = `--share: ${(r === c ? 55 * share : 65 * Math.sqrt(share)).toFixed(1)}%`;
      const words = `${truth} taken for ${guess}`;
      const text = n >= 1e7 ? `${Math.round(n / 1e6)}M` : n >= 1e4 ? `${Math.round(n / 1e3)}k` : String(n);
      return el(`td.${r === c ? "right" : ""}`, { style, title: `${words}: ${count(n)}, ${percent(share)}` },
        n && opener(numbers && open, [numbers?.[r], numbers?.[c], words], text));
    });
    return el("tr", {}, name(truth), cells);
  });
  const matrix = el("table", {}, el("thead", {}, el("tr", {}, el("th"), classes.map(name))), el("tbody", {}, rows));
  const notes = ["A row for each true class.", leftOut && `These are the most confused ${classes.length} of ${count(classes.length + leftOut)}.`, numbers && open && "A cell opens its images."];
  return card("confusion", "Confusion matrix", whenOf(event), el("div.scroll.matrix", { "data-key": "matrix" }, matrix), el("p.quiet", {}, notes.filter((x) => x).join(" ")));
}

function pairsCard([event], open) {
  if (!event.left_out || !event.pairs?.length) return null;
  const columns = [
    { title: "True class", kind: "name", value: ({ names }) => names[0] },
    { title: "Taken for", kind: "name", value: ({ names }) => names[1] },
    { title: "Times", falling: true, value: (row) => row.count, show: (row) => opener(open, [...row.numbers, row.names.join(" taken for ")], count(row.count)) },
    { title: "Of the class", falling: true, value: ({ share }) => share, show: ({ share }) => bar(share, percent(share)) },
  ];
  return card("pairs", "Most confused pairs", whenOf(event), table("pairs", columns, event.pairs, { usual: { title: "Times", isFalling: true } }));
}

function scoresCard([event], open) {
  const { row: kind, columns: titles, by, rows, left_out: leftOut } = event;
  const isValues = kind === "value";
  const cell = (title, x) =>
    x == null ? "–" : title === "support" ? count(x) : isValues || title === "threshold" ? figure(x) : title === by ? bar(x, percent(x)) : percent(x);
  const columns = [
    { title: capital(kind), kind: "name", value: ({ name }) => name, show: ({ name, number }) => opener(!isValues && open, [number, null, `${name}, missed`], name) },
    ...titles.map((title, n) => ({ title, kind: "wrapped", value: ({ figures }) => figures[n], show: ({ figures }) => cell(title, figures[n]) })),
  ];
  const heading = isValues ? "Errors by value" : `Weakest ${kind === "class" ? "classes" : `${kind}s`}`;
  const more = leftOut > 0 && el("p.quiet", {}, `${count(leftOut)} stronger ones are left out.`);
  return card("scores", heading, whenOf(event), table("scores", columns, rows, { usual: { title: by, isFalling: false } }), more);
}

function plotCards([event]) {
  return event.plots.map(({ title, across, up, curves, of_shares: isShare, diagonal }) => {
    const chart = new Chart(title);
    const range = isShare ? [0, 1] : extent(curves.flatMap(({ x, y }) => [x, y]));
    const own = curves.map(({ name, x, y }, n) => ({ label: name, look: lookOf(n), x: x.slice(0, y.length), y, isLoose: !isShare }));
    chart.card.classList.add("tall");
    return chart.draw(own, { across: { title: across, range, isShare, room: 0.02 }, up: { title: up, range, isShare }, hasDiagonal: diagonal, note: whenOf(event) });
  });
}
