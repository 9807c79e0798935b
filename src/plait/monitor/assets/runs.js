"use strict";
// The table of all runs, and the card at the top for the chosen one.

const titleOf = ({ split, name }) => `${capital(split)} ${name}`;

// In a report, a run is as it was when that was made.
function stateOf({ state, stopped_early: isEarly }, made) {
  const words = state === "running" && made ? "was running" : state === "finished" && isEarly ? "stopped early" : state;
  return el(`span.state.${state}`, {}, words);
}

function differing(runs) {
  const names = [...new Set(runs.flatMap(({ options }) => Object.keys(options)))];
  // A log of one's own has no options at all, which is no difference between those that do.
  const known = runs.filter(({ options }) => Object.keys(options).length > 1);
  const differs = (name) => new Set(known.map(({ options }) => options[name])).size > 1;
  return names.filter((name) => differs(name) && !(name === "data checksum" && differs("data")));
}

// A word such as "seed=1" must match an option whole. Any other may be part of any text.
function matches({ name, options, progress }, filter) {
  const lower = (text) => String(text).toLowerCase();
  const pairs = Object.entries(options).map(([key, value]) => [lower(key).replaceAll(" ", "-"), value]);
  const text = lower([name, progress.state, ...pairs.filter(([key]) => key !== "data-checksum").map(([, value]) => value)].join(" "));
  return lower(filter).split(/\s+/).every((word) => {
    const [key, wanted] = word.split("=");
    if (!wanted || lower(name).includes(word)) return text.includes(wanted ? word : key);
    return pairs.some(([own, value]) => own === key.replaceAll("_", "-") && (lower(value) === wanted || value === +wanted));
  });
}

function runColumns(runs, { chosen, hidden, looks, made }, { choose, toggle }) {
  const results = (run) => run.figures.filter(({ is_result: isResult }) => isResult);
  const scores = new Map(runs.flatMap(results).map((own) => [titleOf(own), own.name]));
  const valueOf = (title) => (run) => results(run).find((own) => titleOf(own) === title)?.value;
  const named = ({ name }) => [
    el("input", { type: "checkbox", checked: !hidden.has(name) && "", "aria-label": `Draw ${name}`, "data-key": `draw ${name}`, onchange: () => toggle(name) }),
    swatch(looks.get(name) ?? { colour: "transparent" }),
    el("button.link", { type: "button", "aria-pressed": String(name === chosen), "data-key": `run ${name}`, onclick: () => choose(name) }, name),
  ];
  return [
    { title: "Run", kind: "left", value: ({ name }) => name, show: named },
    { title: "State", kind: "left", value: ({ progress }) => progress.state, show: ({ progress }) => stateOf(progress, made) },
    ...differing(runs).map((name) => ({ title: name, kind: "left", value: ({ options }) => options[name], show: ({ options }) => String(options[name] ?? "") })),
    ...[...scores].map(([title, name]) => ({
      title, kind: "wrapped", falling: !/loss|error/.test(name),
      value: (run) => numeric(valueOf(title)(run)), show: (run) => valueOf(title)(run) && score(name, valueOf(title)(run)),
    })),
    { title: "At", value: (run) => [...new Set(results(run).map(({ when }) => when))].join("; ") },
    { title: "Time", value: ({ progress }) => progress.seconds, show: ({ progress }) => progress.seconds > 0 && duration(progress.seconds) },
    { title: "Started", falling: true, value: ({ began }) => began, show: ({ began }) => began > 0 && date(began) },
  ];
}

function progressCard({ name, progress, figures, options }, made) {
  const { state, step, steps, epoch, epochs, seconds, seconds_left: left, speed, facts, message, damaged } = progress;
  const tile = (label, value, rest) =>
    el("div", {}, el("span.quiet", {}, label), el(`b.${/NaN|∞/.test(value) ? "bad" : ""}`, {}, value, rest && el("small", {}, rest)));
  const pace = [
    epoch ? tile("Epoch", count(epoch), epochs && ` of ${count(epochs)}`) : tile("Step", count(step), steps && ` of ${count(steps)}`),
    speed && tile("Samples/s", figure(speed)),
    seconds > 0 && tile("Time taken", duration(seconds)),
    left !== undefined && !made && tile("Time left", duration(left)),
  ];
  const groups = [...new Set(figures.map(({ when }) => when))].map((when) => {
    const own = figures.filter((x) => x.when === when);
    return el("div.group", {}, el("h3", {}, when), el("div.figures", {}, own.map((x) => tile(titleOf(x), score(x.name, x.value)))));
  });
  const done = Math.min((100 * step) / steps, 100);
  const note = {
    empty: "Nothing has been logged here yet.",
    running: made ? `This is the run as it was on ${date(made)}.` : !step && "Planning and compiling the first step.",
    stopped: progress.is_by_epoch ? "This run has a log of its epochs only." : "The log ends without a last word: the run was killed, or is paused.",
    finished: progress.stopped_early && `It stopped early, after epoch ${count(epoch)}, since its score had stopped improving.`,
  }[state];
  const listed = Object.entries(options).map(([key, value]) => el("span", {}, el("span.quiet", {}, key), ` ${value}`));
  return [
    el("div.title", {}, el("h1", {}, name), stateOf(progress, made), el("span.quiet", {}, (facts ?? []).join(" · "))),
    steps && el("div.bar", { role: "progressbar", "aria-valuenow": Math.floor(done) }, el("div", { style: `width: ${done}%` })),
    step > 0 && el("div.groups", {}, el("div.group", {}, el("h3", {}, "progress"), el("div.figures", {}, pace)), groups),
    message ? el("p.message.bad", {}, message) : note && el("p.message.quiet", {}, note),
    damaged && el("p.message.quiet", {}, `${plural(damaged, "damaged line")} ${damaged > 1 ? "were" : "was"} skipped.`),
    listed.length > 1 && el("p.message.options", {}, listed),
  ];
}
