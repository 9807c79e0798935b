"use strict";
// The page's state, and keeping the page up to date. What the reader has chosen is in the address.

const POLL_MS = 1000;
const MOST_DRAWN = 40;
const SPLITS = ["test", "validation"];
const source = byId("data") ? new ReportSource(JSON.parse(byId("data").textContent)) : new LiveSource();
const state = { runs: [], looks: new Map(), span: null, steps: new Map(), drawn: {} };
const scalarCharts = new Charts(byId("scalars"), zoom);
const machineCharts = new Charts(byId("machine").lastElementChild);
const mistakes = new SampleBrowser("mistakes", "Mistakes");
const mislabels = new SampleBrowser("mislabels", "Likely mislabels",
  "These training images had the highest mean loss. Hard ones come up too, so look before you change a label.");

function readAddress() {
  const query = new URLSearchParams(location.hash.slice(1));
  Object.assign(state, { chosen: query.get("run"), hidden: new Set(query.getAll("hide")), split: query.get("split") });
  state.axis = AXES.find((axis) => axis === query.get("axis"));
  byId("filter").value = query.get("find") ?? "";
}

function writeAddress() {
  const { chosen: run, axis, split } = state;
  const pairs = [...Object.entries({ run, axis, split, find: byId("filter").value }), ...[...state.hidden].map((name) => ["hide", name])];
  const hash = `#${new URLSearchParams(pairs.filter(([, value]) => value))}`;
  if (hash.length > 1 && hash !== location.hash) history.replaceState(null, "", hash);
}

function change(changes) {
  Object.assign(state, changes);
  draw();
  update();
}

function zoom(span) {
  change({ span: span?.map((x) => x * scalarCharts.size) ?? null });
}

const chosenRun = () => state.runs.find(({ name }) => name === state.chosen);
const listedRuns = () => state.runs.filter((run) => matches(run, byId("filter").value));
const axisNow = () => state.axis ?? (chosenRun()?.progress.is_by_epoch ? "epoch" : "step");
const actions = {
  choose: (chosen) => change({ chosen }),
  toggle: (name) => change(state.hidden.delete(name) || void state.hidden.add(name)),
};

// A run keeps its look for as long as it is drawn, whichever others come and go.
function drawnRuns() {
  const inOrder = sorted(listedRuns(), runColumns(state.runs, state, actions), orders.get("runs"));
  const runs = inOrder.filter(({ name }) => !state.hidden.has(name)).slice(0, MOST_DRAWN);
  const numbers = new Map(runs.map(({ name }) => [name, state.looks.get(name)?.number]));
  for (const { name } of runs.toSorted((a, b) => a.began - b.began)) {
    for (let n = 0; numbers.get(name) === undefined; n++) if (![...numbers.values()].includes(n)) numbers.set(name, n);
  }
  state.looks = new Map([...numbers].map(([name, number]) => [name, { ...lookOf(number), number, width: name === state.chosen ? 3 : 1.6 }]));
  return runs;
}

// Runs `paint` only if something that it shows has changed.
function once(part, inputs, paint) {
  const key = JSON.stringify(inputs);
  if (state.drawn[part] !== key) paint();
  state.drawn[part] = key;
}

function drawDetails(run) {
  const details = run?.details ?? [];
  const splits = SPLITS.filter((split) => details.some(([event]) => event.split === split));
  const shown = splits.includes(state.split) ? state.split : splits[0];
  const of = (kind, split = shown) => details.filter(([event]) => event.kind === kind && (event.split ?? split) === split);
  const [listing, suspects] = [shown, "training"].map((split) => of("samples", split)[0]?.[0]);
  mistakes.load(source, run?.name, listing);
  mislabels.load(source, run?.name, suspects);
  once("details", [run?.name, run?.detailsKey, shown], () => {
    const open = listing && ((cell) => mistakes.open(cell));
    const galleries = of("images").filter(([{ name, split }]) => !(listing && split && name === "worst mistakes"));
    const cards = {
      results: [
        of("scores").map((own) => scoresCard(own, open)), of("confusion").map((own) => [pairsCard(own, open), confusionCard(own, open)]),
        of("plots").map(plotCards), galleries.map((own) => galleryCard(own, state.steps)), of("text").map(textCard),
      ],
      inside: [of("model").map(modelCard), of("statistics").map((own) => [statisticsCard(own), gradientsCard(own)])],
      reading: of("data").map(([{ text }]) => card("data", "How the data was read", "", el("pre.scroll", { "data-key": "data" }, text))),
    };
    refill(byId("splits"), splits.length > 1 && choices("Split", splits.toReversed(), shown, (split) => change({ split })));
    for (const [id, own] of Object.entries(cards)) {
      refill(byId(id).querySelector(".panels"), own);
      byId(id).hidden = !byId(id).querySelector(".card:not([hidden])");
    }
  });
}

function drawNotice(run) {
  const { trouble } = source;
  const text = trouble === "silent" ? "The monitor does not answer, so this page shows what it last knew. Start it again with plait monitor, and the page goes on."
    : trouble || run || !state.folders ? ""
    : state.chosen ? `The run ${state.chosen} is not there now. It shows again if it comes back${state.runs.length ? "; or choose another" : ""}.`
    : `There is no run in ${state.folders} yet. One shows here as soon as it starts.`;
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
  byId("token").hidden = trouble !== "token";
}

function draw() {
  state.chosen ??= state.runs[0]?.name;
  const [run, runs, axis, { made, span }] = [chosenRun(), drawnRuns(), axisNow(), state];
  const looks = [...state.looks];
  writeAddress();
  drawNotice(run);
  document.title = run ? `${run.name} · Plait` : "Plait";
  byId("made").textContent = made ? `Report made on ${date(made)}` : "";
  byId("runs").hidden = state.runs.length < 2 && runs.length === state.runs.length && runs[0] === run;
  once("runs", [state.index, looks, state.chosen, [...state.hidden], byId("filter").value], () => {
    const [listed, rowClass] = [listedRuns(), ({ name }) => (name === state.chosen ? "chosen" : "")];
    byId("listed").textContent = `${count(listed.length)} of ${plural(state.runs.length, "run")}; ${count(runs.length)} drawn`;
    refill(byId("table"), table("runs", runColumns(state.runs, state, actions), listed, { rowClass, onSort: () => change() }));
  });
  byId("progress").hidden = !run && Boolean(state.folders);
  if (run) once("progress", [run.name, run.progress, run.figures, run.options], () => refill(byId("progress"), progressCard(run, made)));
  byId("curves").hidden = !state.runs.some(({ curves }) => curves?.scalars.length);
  byId("unzoom").disabled = !span;
  const options = { axis, span, chosen: state.chosen, smoothing: +byId("smoothing").value, isLog: byId("log").checked };
  once("curves", [options, looks, runs.map(({ curvesKey }) => curvesKey)], () => {
    refill(byId("axes"), choices("Curves by", AXES, axis, (own) => change({ axis: own, span: null })));
    drawCurves(scalarCharts, runs, { ...options, looks: state.looks });
  });
  drawDetails(run);
  once("machine", [run?.name, run?.curvesKey], () => drawMachine(machineCharts, run?.curves?.machine ?? []));
}

// Asks for a part of a run, unless the page has it as of `key`.
async function refresh(run, part, key, ask) {
  const found = run[`${part}Key`] === String(key) ? null : await ask();
  if (found) Object.assign(run, { [part]: found, [`${part}Key`]: String(key) });
}

// Redrawing would take an element from under a reader who is pressing it.
let isPressing = false;
addEventListener("pointerdown", (event) => (isPressing = !event.button), true);
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (isPressing = false), true);

async function fetchAll() {
  const index = await source.index();
  if (index) {
    const known = new Map(state.runs.map((run) => [run.name, run]));
    Object.assign(state, index, { index: JSON.stringify(index.runs.map(({ name, progress, figures, options, began }) => [name, progress, figures, options, began])) });
    state.runs = index.runs.map((run) => ({ ...known.get(run.name), ...run }));
    state.chosen ??= state.runs[0]?.name;
    const run = chosenRun();
    const curves = [...new Set([...drawnRuns(), ...(run ? [run] : [])])].map((own) => {
      const steps = stepsIn(state.span, axisNow(), own.curves?.axes);
      return refresh(own, "curves", [own.revision, steps], () => source.curves(own.name, steps));
    });
    await Promise.all([...curves, run && refresh(run, "details", run.version, () => source.details(run.name))]);
  }
  if (!isPressing) draw();
}

// One at a time, so that a late answer never replaces a newer one.
let updating = Promise.resolve();
const update = () => (updating = updating.then(fetchAll).catch(reportError));

async function poll() {
  if (!document.hidden || !state.folders) await update();
  if (source instanceof LiveSource) setTimeout(poll, POLL_MS);
}

byId("results").append(mistakes.card);
byId("reading").append(mislabels.card);
byId("smoothing").oninput = byId("log").onchange = draw;
byId("filter").oninput = () => change();
byId("unzoom").onclick = () => zoom(null);
byId("large").onclick = () => getSelection().isCollapsed && byId("large").close();
byId("all").onclick = () => change({ hidden: new Set() });
byId("only").onclick = () => change({ hidden: new Set(state.runs.map(({ name }) => name).filter((name) => name !== state.chosen)) });
byId("token").onsubmit = async (event) => {
  event.preventDefault();
  const given = event.target.token.value.trim();
  const token = new URLSearchParams(given.split("?")[1]).get("token") ?? given;
  await source.ask(".", { token });
  byId("refused").hidden = source.trouble !== "token";
  update();
};
addEventListener("hashchange", () => change(readAddress()));
readAddress();
poll();
