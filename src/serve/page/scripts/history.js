// Turns the running totals of `/stats` into recent work and speeds.

/** How many polls the chart shows. */
export const CHART_POLLS = 60;
/** How many of the last polls that saw any work the figures are taken over. */
const RECENT_POLLS = 5;

/** The totals in `/stats` that grow as the model works. */
const TOTALS = ["prefill", "decode", "experts"];

/** What one model has done lately. */
export class WorkHistory {
  /** The work between each two polls, if there was any. The first is all since the model loaded. */
  recent = [];
  /** The tokens decoded per second between each two polls. */
  rates = [];
  /** The last speed of each phase, which stays on show while the phase does not run. */
  speeds = { prefill: null, decode: null };
  last = null;

  /** Returns whether `model` follows on from the last poll, and was not loaded anew. */
  continuesWith(model) {
    const last = this.last?.model;
    return last?.names[0] === model.names[0] && last.prefill.seconds <= model.prefill.seconds;
  }

  add(model) {
    const now = performance.now();
    const work = this.last ? combine(model, this.last.model, -1) : model;
    if (this.last) this.rates.push((1000 * work.decode.tokens) / (now - this.last.time));
    if (work.prefill.seconds + work.decode.seconds > 0) this.recent.push(work);
    this.rates = this.rates.slice(-CHART_POLLS);
    this.recent = this.recent.slice(-RECENT_POLLS);
    this.last = { model, time: now };
    for (const phase of Object.keys(this.speeds)) {
      const { tokens, seconds } = this.work?.[phase] ?? {};
      if (work[phase].seconds > 0 && tokens > 0) this.speeds[phase] = tokens / seconds;
    }
  }

  /** The sum of the recent work, or null before the first request. */
  get work() {
    return this.recent.length > 0 ? this.recent.reduce((a, b) => combine(a, b, 1)) : null;
  }
}

/** Returns the totals of `a` plus `sign` times those of `b`. */
function combine(a, b, sign) {
  const group = (name) => {
    const entries = Object.entries(a[name]).map(([key, value]) => [
      key,
      value + sign * b[name][key],
    ]);
    return [name, Object.fromEntries(entries)];
  };
  return Object.fromEntries(TOTALS.filter((name) => a[name]).map(group));
}
