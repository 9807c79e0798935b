"use strict";
// Going through a split's images by name, worst first. Pictures are asked for by sample number.

const PAGE = 24;

class SampleBrowser {
  constructor(kind, title, advice) {
    Object.assign(this, { advice, limit: PAGE, cell: null });
    const again = () => this.show(PAGE);
    this.search = el("input", { type: "search", placeholder: "File or label", "aria-label": `Search the ${title.toLowerCase()}`, oninput: again });
    this.all = el("input", { type: "checkbox", onchange: again });
    this.allLabel = el("label", {}, this.all, " Right ones too");
    [this.when, this.chip, this.grid, this.foot] = [el("span"), el("span"), el("div.samples"), el("div.controls.foot")];
    this.card = card(kind, title, this.when, el("div.controls", {}, this.search, this.allLabel, this.chip), this.grid, this.foot);
    this.card.hidden = true;
  }

  // The reader's place is kept while the same run and split go on.
  async load(source, run, event) {
    this.card.hidden = !event;
    const key = JSON.stringify([run, event?.split]);
    const stamp = JSON.stringify([key, event?.time]);
    if (stamp === this.stamp) return;
    if (key !== this.key) Object.assign(this, { key, limit: PAGE, cell: null, listing: null }).show();
    this.stamp = stamp;
    const listing = event && (await source.samples(run, event.split));
    if (stamp !== this.stamp) return;
    if (!listing) return void (this.stamp = null);
    this.listing = listing;
    this.pictureOf = (sample, isLarge) => source.picture(run, { ...listing, time: event.time }, sample, isLarge);
    this.show();
  }

  open(cell) {
    this.cell = cell;
    this.search.value = "";
    this.show(PAGE);
    this.card.scrollIntoView({ block: "nearest" });
  }

  wanted() {
    const [truth, guess] = this.cell ?? [];
    const words = this.search.value.trim().toLowerCase();
    const isIn = ({ cells, wrong }) =>
      this.cell ? cells.some(([a, b]) => a === truth && (guess === null ? b !== a : b === guess)) : wrong || this.all.checked || words;
    return this.listing.rows.filter((row) => isIn(row) && `${row.name}\n${row.told}\n${row.said}`.toLowerCase().includes(words));
  }

  picture({ sample, name }, isLarge) {
    const [src, none] = [this.pictureOf(sample, isLarge), el("div.no-picture", {}, "no picture")];
    return src ? el("img", { src, alt: name, loading: "lazy", onload: pixelated, onerror: ({ target }) => target.replaceWith(none) }) : none;
  }

  tile(row, isLarge = false) {
    const { name, told, said, wrong } = row;
    const onclick = () => (refill(byId("large"), this.tile(row, true)), byId("large").showModal());
    const picture = this.picture(row, isLarge);
    return el("figure", {},
      isLarge ? picture : el("button.link", { type: "button", "aria-label": `Enlarge ${name}`, onclick }, picture),
      el("figcaption", {}, el("div.file", {}, name.split(/(?<=\/)/).map((part) => [part, el("wbr")])), told && el("div", {}, told), el(`div.${wrong ? "bad" : ""}`, {}, said)));
  }

  show(limit = this.limit) {
    this.limit = limit;
    if (!this.listing) return [this.when, this.chip, this.grid, this.foot].forEach((part) => refill(part));
    const { rows, total, problem, maps } = this.listing;
    const wanted = this.wanted();
    const more = (text, n) => wanted.length > limit && el("button", { type: "button", "data-key": text, onclick: () => this.show(n) }, text);
    const notes = [
      `${count(Math.min(limit, wanted.length))} of ${count(wanted.length)}.`, this.advice,
      maps && "The worst have the true mask and the predicted one beside the image.",
      total > rows.length && !this.advice && `Only the worst ${count(rows.length)} of the split's ${count(total)} images are listed.`, problem,
    ];
    this.when.textContent = whenOf(this.listing);
    this.allLabel.hidden = Boolean(this.cell) || rows.every(({ wrong }) => wrong);
    this.grid.classList.toggle("maps", Boolean(maps));
    refill(this.chip, this.cell && el("button", { type: "button", title: "Show all again", onclick: () => this.open(null) }, `${this.cell[2]} ✕`));
    refill(this.grid, wanted.slice(0, limit).map((row) => this.tile(row)));
    refill(this.foot, more("Show more", 2 * limit), wanted.length <= 5000 && more("Show all", Infinity), el("span.quiet", {}, notes.filter((x) => x).join(" ")));
  }
}
