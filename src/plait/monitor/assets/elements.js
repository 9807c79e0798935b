"use strict";
// Building elements and wording figures. Text from a log only ever becomes a text node.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child));
  return node;
}

// "td.left" is a td of the class left.
function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter((name) => name));
  return filled(node, attributes, children);
}

function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// NaN and the infinities arrive as text.
const numeric = (x) => (x === "inf" ? Infinity : x === "-inf" ? -Infinity : Number(x));
const count = (x) => Math.round(x).toLocaleString("en");

function figure(given, digits = 3) {
  const x = numeric(given);
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "∞" : "−∞";
  const size = Math.abs(x);
  if (size && (size < 1e-3 || size >= 1e9)) return x.toExponential(Math.min(digits - 1, 2));
  return size >= 10 ** (digits - 1) ? count(x) : size ? x.toPrecision(digits) : "0";
}

const percent = (x) => (Number.isFinite(numeric(x)) ? `${(100 * x).toFixed(1)}%` : figure(x));

function duration(seconds) {
  const [s, m, h] = [1, 60, 3600].map((unit) => Math.floor(seconds / unit));
  if (h >= 48) return `${Math.floor(h / 24)} d ${h % 24} h`;
  return h ? `${h} h ${m % 60} min` : m ? `${m} min ${s % 60} s` : `${s} s`;
}

const date = (seconds) => new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const plural = (n, word) => `${count(n)} ${word}${n === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

// The tasks' scores that are shares. Any other figure is shown as a plain number.
const SHARES = ["mean IoU", "mean average precision", "relative error", "balanced accuracy", "accuracy"];
// A log of one's own may have them in per cent already.
const isShareOf = (name, most) => SHARES.includes(name) && (!(most > 1.001) || name === "relative error");
const score = (name, x) => (isShareOf(name, x) ? percent(x) : figure(x, 4));

function card(kind, title, note, ...body) {
  return el("div.card", { "data-panel": kind }, el("div.heading", {}, el("h3", {}, title), el("span.quiet", {}, note)), body);
}

// Replaces children, but an element with the same `data-key` keeps the focus and its scrolling.
function refill(parent, ...children) {
  const keyed = () => [...parent.querySelectorAll("[data-key]")];
  const before = new Map(keyed().map((node) => [node.dataset.key, [node === document.activeElement, node.scrollLeft, node.scrollTop]]));
  parent.replaceChildren();
  filled(parent, {}, children);
  for (const node of keyed()) {
    const [hadFocus, left, top] = before.get(node.dataset.key) ?? [];
    if (hadFocus) node.focus({ preventScroll: true });
    if (left || top) node.scrollTo(left, top);
  }
}

// A row of buttons, of which one is pressed.
function choices(label, names, chosen, choose) {
  const buttons = names.map((name) =>
    el("button", { type: "button", "aria-pressed": String(name === chosen), "data-key": name, onclick: () => choose(name) }, capital(name)));
  return el("span.choices", { role: "group", "aria-label": label }, buttons);
}
