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
  if (size && (size < 1e-3 || size >= 1e9)) return x.toExponential(1);
  return size >= 10 ** (digits - 1) ? count(x) : size ? x.toPrecision(digits) : "0";
}

const percent = (x) => (Number.isFinite(numeric(x)) ? `${(100 * x).toFixed(1)}%` : figure(x));

function duration(seconds) {
  const [s, m, h] = [1, 60, 3600].map((unit) => Math.floor(seconds / unit));
  if (h >= 48) return `${Math.floor(h / 24)} d ${h % 24} h`;
  return h ? `${h} h ${m % 60} min` : m ? `${m} min ${s % 60} s` : `${s} s`;
}
