"use strict";
// Charts, in SVG. A curve is {label, look, x, y}, where a `look` is {colour, dash, width}. It may
// also have: `raw`, its y before smoothing; `low` and `high`, a band; `bad`, the x at which it is not
// finite; `marks`, as [x, text]; `names` for its points; and `isLoose`, for points without a line.

const COLOURS = 10;
const DASHES = ["", "7 4", "2 3", "9 3 2 3"];
const lookOf = (n) => ({ colour: `var(--c${n % COLOURS})`, dash: DASHES[Math.floor(n / COLOURS) % DASHES.length], width: 2 });
const stroke = ({ colour, dash, width }) => ({ stroke: colour, "stroke-dasharray": dash, "stroke-width": width });
const swatch = (look) => svg("svg", { class: "swatch", width: 24, height: 8 }, svg("path", { d: "M0 4H24", ...stroke(look) }));
const legendOf = (curves) => curves.filter(({ label }) => label).map(({ label, look }) => el("span", {}, swatch(look), label));

const MARGIN = { top: 10, right: 14, bottom: 36 };
const LETTER_WIDTH = 6.6;
const MOST_TOLD = 6;

class Chart {
  // `onZoom` gets a range of x, or null for all of it.
  constructor(title, onZoom) {
    this.onZoom = onZoom;
    this.legend = el("div.legend");
    this.tip = el("div.tip", { hidden: "" });
    this.picture = svg("svg", { role: "img", "aria-label": `Chart of ${title}` });
    this.plot = el("div.plot", {
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.point(event),
      onpointerup: (event) => this.release(event),
      onpointerleave: (event) => event.pointerType === "mouse" && this.leave(),
      onpointercancel: () => this.leave(),
      ondblclick: () => onZoom?.(null),
    }, this.picture, this.tip);
    this.plot.chart = this;
    this.card = el("div.card", { "data-chart": title }, el("div.heading", {}, el("h3", {}, title), this.legend), this.plot);
    new ResizeObserver(() => this.plot.clientWidth !== this.width && this.paint()).observe(this.plot);
  }

  // `across` and `up` are the options of each scale, with its `title`, and its `range` if that is fixed.
  draw(curves, { across = {}, up = {}, hasLegend = true, hasDiagonal = false, note }) {
    Object.assign(this, { curves, across, up, hasDiagonal });
    const hasBad = curves.some(({ bad }) => bad?.length);
    refill(this.legend, hasLegend && legendOf(curves), hasBad && el("span.bad", {}, "✕ NaN or ∞"), note && el("span", {}, note));
    this.paint();
    return this.card;
  }

  paint() {
    const { curves, across, up, plot } = this;
    if (!(this.width = plot.clientWidth) || !curves) return;
    const height = plot.clientHeight - MARGIN.top - MARGIN.bottom;
    const heights = up.range ?? extent(curves.flatMap(({ y, raw, low, high }) => [y, raw, low, high]), up.isLog);
    const ys = scale(heights, Math.max(Math.floor(height / 28), 3), { room: 0.04, ...up });
    const left = 12 + LETTER_WIDTH * Math.max(5, ...ys.ticks.map(([, text]) => text.length)) + (up.title ? 14 : 0);
    const width = this.width - left - MARGIN.right;
    const xs = scale(across.range ?? extent(curves.flatMap(({ x, bad }) => [x, bad])), Math.max(Math.floor(width / 60), 3), { room: 0.01, ...across });
    const [px, py] = [(x) => width * xs.at(x), (y) => height * (1 - ys.at(y))];
    Object.assign(this, { left, px, py, valueAt: (place) => xs.valueAt(place / width) });

    const text = (kind, x, y, words, more) => svg("text", { class: kind, x, y, ...more }, words);
    const same = [xs.valueAt(0), xs.valueAt(1)];
    this.shapes = curves.map((curve) => svg("g", { class: "curve" }, this.shapesOf(curve, width)));
    this.cursor = svg("rect", { class: "cursor", height });
    this.picture.replaceChildren(svg("g", { transform: `translate(${left} ${MARGIN.top})` },
      ys.ticks.map(([y, words]) => [svg("path", { class: "grid", d: `M0 ${py(y)}H${width}` }), text("up", -6, py(y) + 4, words)]),
      xs.ticks.map(([x, words]) => text("across", px(x), height + 16, words)),
      text("title", width / 2, height + 31, across.title),
      up.title && text("title", -height / 2, 12 - left, up.title, { transform: "rotate(-90)" }),
      svg("svg", { width, height, overflow: across.range ? "hidden" : "visible" }, this.hasDiagonal && svg("path", { class: "diagonal", d: this.path(same, same) }), this.shapes, this.cursor)));
  }

  // A value that a log scale lacks leaves a gap.
  path(x, y) {
    let command = "M";
    return x.map((own, n) => {
      const place = [this.px(own), this.py(y[n])];
      if (!place.every(Number.isFinite)) return ((command = "M"), "");
      const piece = command + place.map((z) => z.toFixed(1));
      return ((command = "L"), piece);
    }).join("");
  }

  shapesOf({ look, x, y, raw, low, high, bad = [], marks = [], isLoose }, width) {
    const { px, py } = this;
    const dots = () => x.map((own, n) => this.path([own], [y[n]])).filter((start) => start).map((start) => `${start}h0`).join("");
    const band = () => this.path([...x, ...x.toReversed()], [...high, ...low.toReversed()]).replace(/(?!^)M/g, "L");
    const mark = ([at, words]) => {
      const [cx, cy] = [px(at), py(y[x.indexOf(at)])];
      const label = words && svg("text", { x: cx + (cx > width / 2 ? -9 : 9), y: cy + (cy < 24 ? 16 : -8), class: cx > width / 2 ? "up" : "" }, words);
      return Number.isFinite(cy) && svg("g", { class: "mark" }, svg("circle", { cx, cy, r: 6, stroke: look.colour }), label);
    };
    return [
      low ? svg("path", { class: "band", d: band(), fill: look.colour }) : raw && svg("path", { class: "raw", d: this.path(x, raw), stroke: look.colour }),
      !isLoose && svg("path", { class: "line", d: this.path(x, y), ...stroke(look) }),
      (isLoose || (x.length <= 40 && !this.up.range)) && svg("path", { class: isLoose ? "dots loose" : "dots", d: dots(), stroke: look.colour }),
      bad.map((at) => svg("path", { class: "cross", d: `M${px(at) - 4} 3l8 8m0 -8l-8 8` })),
      marks.map(mark),
    ];
  }

  placeOf({ clientX, clientY }) {
    const box = this.plot.getBoundingClientRect();
    return [clientX - box.left - this.left, clientY - box.top - MARGIN.top];
  }

  // Only a mouse zooms. A finger scrolls the page, or taps for the values.
  press(event) {
    if (event.pointerType === "mouse" && !event.button && this.onZoom) {
      this.start = this.placeOf(event)[0];
      this.plot.setPointerCapture(event.pointerId);
    }
    this.point(event);
  }

  release(event) {
    const ends = [this.start, this.placeOf(event)[0]].sort((a, b) => a - b);
    const isDrag = this.start !== undefined && ends[1] - ends[0] > 5;
    this.start = undefined;
    if (isDrag) (this.leave(), this.onZoom(ends.map(this.valueAt)));
  }

  leave() {
    this.tip.hidden = true;
    this.cursor?.removeAttribute("width");
    for (const shape of this.shapes ?? []) shape.classList.remove("faint");
  }

  // Tells the values of the nearest curves, and fades all but the very nearest.
  point(event) {
    if (!this.cursor) return;
    const [across, down] = this.placeOf(event);
    const isPlane = Boolean(this.up.title);
    const nearest = this.curves.flatMap((curve, place) => {
      const gaps = (n) => [this.px(curve.x[n]) - across, this.py(curve.y[n]) - down];
      const distances = curve.x.map((_, n) => (isPlane ? Math.hypot(...gaps(n)) : Math.abs(gaps(n)[0])));
      const n = distances.indexOf(Math.min(...distances));
      return n < 0 ? [] : { curve, place, n, distance: Math.hypot(...gaps(n)) || 0 };
    }).sort((a, b) => a.distance - b.distance);
    if (!nearest.length) return;
    const told = (x, { isShare, isWhole }) => (isShare ? percent(x) : isWhole && Number.isInteger(x) ? count(x) : figure(x, 4));
    const rows = nearest.slice(0, isPlane ? 1 : MOST_TOLD).map(({ curve: { label, look, x, y, names }, n }) =>
      el("div", {}, swatch(look), label, " ", el("b", {}, `${this.up.title ?? ""} ${told(y[n], this.up)}`), " ",
        el("span.quiet", {}, names?.[n] ?? `${this.across.title} ${told(x[n], this.across)}`)));
    refill(this.tip, rows);
    this.tip.hidden = false;
    this.tip.classList.toggle("on-left", across > this.width / 2 - this.left);
    const from = this.start ?? this.px(nearest[0].curve.x[nearest[0].n]);
    filled(this.cursor, this.start === undefined ? { x: from, width: 1 } : { x: Math.min(from, across), width: Math.abs(across - from) }, []);
    this.shapes.forEach((shape, place) => shape.classList.toggle("faint", this.shapes.length > 3 && place !== nearest[0].place));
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
      this.charts = new Map([...groups.keys()].map((title) => [title, this.charts.get(title) ?? new Chart(title, this.onZoom)]));
      [...this.charts.values()].forEach((chart, n) => chart.card.classList.toggle("tall", Boolean(this.onZoom) && n < 2));
      this.parent.replaceChildren(...[...this.charts.values()].map((chart) => chart.card));
    }
    for (const [title, curves] of groups) this.charts.get(title).draw(curves, optionsOf(title));
  }
}
