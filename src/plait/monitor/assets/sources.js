"use strict";
// Where the page gets its data. A live page asks the server, and a report has everything inside.

class LiveSource {
  // `trouble` is "", "token" or "silent", as of the last question.
  async ask(path, query = {}) {
    const response = await fetch(`${path}?${new URLSearchParams(query)}`).catch(() => null);
    this.trouble = !response ? "silent" : response.status === 401 ? "token" : "";
    return response?.ok ? response.json().catch(() => null) : null;
  }

  index() {
    return this.ask("runs.json");
  }

  curves(run, steps) {
    return this.ask("curves.json", steps ? { run, from: steps[0], to: steps[1] } : { run });
  }

  details(run) {
    return this.ask("details.json", { run });
  }

  samples(run, split) {
    return this.ask("samples.json", { run, split });
  }

  // `at` only keeps the browser from showing an earlier epoch's picture.
  picture(run, { split, time }, sample, isLarge) {
    return `picture?${new URLSearchParams({ run, split, sample, large: +isLarge, at: time })}`;
  }
}

class ReportSource {
  constructor(content) {
    this.index = () => content;
    this.curves = (run) => this.of(run).whole.curves;
    this.details = (run) => this.of(run).whole.details;
    this.samples = (run, split) => this.of(run).whole.samples[split];
    this.picture = (run, { pictures }, sample) => pictures[sample];
    this.of = (run) => content.runs.find(({ name }) => name === run);
  }
}
