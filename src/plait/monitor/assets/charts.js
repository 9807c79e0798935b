"use strict";
// Line charts. A curve is {label, colour, dash, outline}, with an outline from the server. Its
// `keys`, if it has any, stand for it in the legend.

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const colourOf = (n) => themed(`--c${n % 8}`);

// Plotly reads some HTML in names.
const plain = (text) => text.replace(/[&<>]/g, (c) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[c]);

// The mean over a window around each point, so that the curve does not lag.
function smoothed(y, amount) {
  const reach = Math.round((y.length / 15) * amount ** 2);
  if (!reach) return y;
  return y.map((_, n) => {
    const own = Math.min(reach, Math.max(n, 1));
    const near = y.slice(Math.max(n - own, 0), n + own + 1);
    return near.reduce((sum, x) => sum + x / near.length, 0);
  });
}

function traces({ label, colour, dash, outline }, smoothing) {
  const { x, y, low, high, bad } = outline;
  const shown = smoothed(y, y.length > 60 ? smoothing : 0);
  const faint = { mode: "lines", hoverinfo: "skip", opacity: 0.22, line: { color: colour, width: 1 } };
  const found = [];
  if (low) {
    const around = { x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()] };
    found.push({ ...faint, ...around, fill: "toself", fillcolor: colour, line: { width: 0 }, opacity: 0.16 });
  } else if (shown !== y) found.push({ ...faint, x, y });
  found.push({
    x, y: shown, name: plain(label), mode: y.length > 40 ? "lines" : "lines+markers",
    line: { color: colour, width: 2, dash }, marker: { size: 5 },
  });
  if (bad.length) {
    found.push({
      x: bad, y: bad.map(() => 0.95), yaxis: "y2", mode: "markers", hovertemplate: "NaN or ∞<extra></extra>",
      marker: { color: themed("--bad"), symbol: "x", size: 9 },
    });
  }
  return found;
}

// Plotly takes seconds to start on a slow machine. Until then, the curves stand without axes.
function sketch(curves, smoothing) {
  const lines = curves.map(({ colour, outline: { x, y } }) => ({ colour, x, y: smoothed(y, y.length > 60 ? smoothing : 0) }));
  const [across, up] = ["x", "y"].map((axis) => {
    const values = lines.flatMap((line) => line[axis]).sort((a, b) => a - b);
    return (value) => (100 * (value - values[0])) / (values.at(-1) - values[0]) || 0;
  });
  const shapes = lines.map(({ colour, x, y }) => `<polyline stroke="${colour}" points="${x.map((own, n) => [across(own), 100 - up(y[n])])}"/>`);
  return `<svg class="sketch" viewBox="0 0 100 100" preserveAspectRatio="none">${shapes.join("")}</svg>`;
}

class Chart {
  constructor(title, onZoom) {
    this.legend = el("div.legend");
    this.plot = el("div.plot", { role: "img", "aria-label": `Chart of ${title}` });
    this.card = el("div.card", { "data-chart": title }, el("div.heading", {}, el("h3", {}, title), this.legend), this.plot);
    this.onZoom = onZoom;
  }

  draw(curves, { smoothing = 0, log = false, span = null, unit, share = false, fromZero = false }) {
    const entries = curves.flatMap(({ label, colour, dash, keys }) => keys ?? [[label, colour, dash]]);
    const distinct = [...new Map(entries.map((entry) => [JSON.stringify(entry), entry])).values()];
    const keys = distinct.filter(([label]) => label).sort((a, b) => !a[1] - !b[1]).map(([label, colour, dash]) => {
      const line = { solid: "solid", dot: "dotted" }[dash] ?? "dashed";
      return el("span", {}, el("i", { style: `color: ${colour || "inherit"}; border-top-style: ${line}` }), label);
    });
    const hasBad = curves.some((curve) => curve.outline.bad.length);
    this.legend.replaceChildren(...keys, ...(hasBad ? [el("span.bad", {}, "✕ NaN or ∞")] : []));
    if (!window.Plotly) return void (this.plot.innerHTML = sketch(curves, smoothing));
    const axis = { gridcolor: themed("--line"), zeroline: false, automargin: true, exponentformat: "e", minexponent: 5, separatethousands: true, ticklabelstandoff: 5 };
    const layout = {
      margin: { l: 52, r: 10, t: 6, b: 34 }, showlegend: false, hovermode: "x unified",
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: themed("--quiet"), size: 11, family: getComputedStyle(document.body).fontFamily },
      hoverlabel: { bgcolor: themed("--card"), bordercolor: themed("--line"), font: { color: themed("--text") }, namelength: 40 },
      xaxis: {
        ...axis, exponentformat: "SI", minexponent: 3, showgrid: false, title: { text: unit, standoff: 4, font: { size: 11 } },
        range: span ? [...span] : undefined, autorange: !span, fixedrange: !this.onZoom, hoverformat: ",.0f",
      },
      yaxis: {
        ...axis, fixedrange: true, type: log ? "log" : "linear", rangemode: fromZero ? "tozero" : "normal",
        tickformat: share ? ".3~%" : log ? ".3~g" : "", hoverformat: share ? ".2%" : ".4~g",
      },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
    const isNew = !this.plot.data;
    if (isNew) this.plot.replaceChildren();
    const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" };
    Plotly.react(this.plot, curves.flatMap((curve) => traces(curve, smoothing)), layout, config);
    if (isNew && this.onZoom) {
      this.plot.on("plotly_relayout", (change) => {
        if ("xaxis.range[0]" in change) this.onZoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
        else if (change["xaxis.autorange"]) this.onZoom(null);
      });
    }
  }
}

// The charts of one section, kept from one update to the next.
class Charts {
  constructor(parent, onZoom) {
    Object.assign(this, { parent, onZoom, charts: new Map() });
  }

  // `groups` maps each title to its curves.
  draw(groups, optionsOf) {
    if ([...groups.keys()].join("\n") !== [...this.charts.keys()].join("\n")) {
      for (const [title, chart] of this.charts) if (!groups.has(title)) window.Plotly?.purge(chart.plot);
      this.charts = new Map([...groups.keys()].map((title) => [title, this.charts.get(title) ?? new Chart(title, this.onZoom)]));
      for (const [title, chart] of this.charts) chart.card.classList.toggle("tall", Boolean(optionsOf(title).tall));
      this.parent.replaceChildren(...[...this.charts.values()].map((chart) => chart.card));
    }
    for (const [title, curves] of groups) this.charts.get(title).draw(curves, optionsOf(title));
  }
}
