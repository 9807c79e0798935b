"use strict";
// Tables that sort. A column is {title, value, show, kind, falling}: `value` gives what a row is
// sorted by, `show` its cell, and `kind` the cell's class. Only a wide screen shows "wide".

const orders = new Map(); // By a table's key: the column that the reader chose, and its direction.
const collator = new Intl.Collator("en", { numeric: true });

function sorted(rows, columns, { title, isFalling } = {}) {
  const value = columns.find((column) => column.title === title)?.value;
  if (!value) return rows;
  const lacks = (x) => x == null || Number.isNaN(x);
  return rows.toSorted((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (lacks(a) || lacks(b)) return lacks(a) - lacks(b);
    const order = typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
    return isFalling ? -order : order;
  });
}

// `usual` is the order until the reader picks one; a third click on a title goes back to it.
// `beside` gives a drawing to stand left of the rows while they are in their own order.
function table(key, columns, rows, { usual, beside, rowClass = () => "", onSort } = {}) {
  const box = el("div.scroll", { "data-key": key, tabindex: 0 });

  const heading = ({ title, value, kind = "", falling = false }, order) => {
    const isSorted = order?.title === title;
    const onclick = () => {
      if (!isSorted) orders.set(key, { title, isFalling: falling });
      else if (order === usual || order.isFalling === falling) orders.set(key, { title, isFalling: !order.isFalling });
      else orders.delete(key);
      draw();
      onSort?.();
    };
    const label = value ? el("button.link", { type: "button", "data-key": `${key} ${title}`, onclick }, title) : title;
    return el(`th.${kind}`, { "aria-sort": isSorted && (order.isFalling ? "descending" : "ascending") }, label);
  };

  function draw() {
    const order = orders.get(key) ?? usual;
    const drawing = !order && beside?.();
    const lines = sorted(rows, columns, order).map((row, n) =>
      el(`tr.${rowClass(row)}`, {},
        drawing && !n && el("td.wires", { rowspan: rows.length }, drawing),
        columns.map(({ value, show = value, kind = "" }) => el(`td.${kind}`, {}, show(row)))));
    const head = el("tr", {}, drawing && el("th"), columns.map((column) => heading(column, order)));
    refill(box, el("table.rows", {}, el("thead", {}, head), el("tbody", {}, lines)));
  }

  draw();
  return box;
}

const bar = (share, text) => el("div.share", { style: `--share: ${100 * Math.min(Math.max(share, 0), 1) || 0}%` }, text);
