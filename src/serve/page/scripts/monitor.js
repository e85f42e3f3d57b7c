// The live view of the chosen model. It polls `/stats` while the tab is in front, even if its
// panel is closed, so that a phone's user can open it and see the last reply.

import { readStats } from "./api.js";
import { bottleneck, timeParts } from "./bottleneck.js";
import { figure, meter, sparkline, sum } from "./charts.js";
import { byId, element, patchChildren } from "./dom.js";
import { bytes, percent, rounded } from "./format.js";
import { CHART_POLLS, WorkHistory } from "./history.js";
import { chosenModel } from "./models.js";

const POLL_MS = 1000;

let workHistory = new WorkHistory();

export async function runMonitor() {
  for (;;) {
    if (!document.hidden) await poll();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

async function poll() {
  try {
    const { models, ram } = await readStats();
    const model = models.find(({ names }) => names.includes(chosenModel()));
    if (!model)
      return show("", [card("Model", element("p", {}, "This model is not loaded for chat."))]);
    if (!workHistory.continuesWith(model)) workHistory = new WorkHistory();
    workHistory.add(model);
    const { work } = workHistory;
    const cards = [
      speedCard(),
      limitCard(work, model),
      memoryCard(model, ram),
      expertCard(work, model),
    ];
    show(activityOf(model.replies), cards);
  } catch (error) {
    show("", [element("p", { className: "error" }, error.message)]);
  }
}

function show(activity, cards) {
  byId("activity").textContent = activity;
  patchChildren(byId("cards"), cards);
}

function activityOf({ running, waiting }) {
  if (waiting > 0) return `${running} running, ${waiting} waiting`;
  return running > 0 ? `${running} running` : "idle";
}

function card(title, ...content) {
  return element(
    "section",
    { className: "card", ariaLabel: title },
    element("h3", {}, title),
    ...content,
  );
}

function speedCard() {
  const speed = (phase) => {
    const value = workHistory.speeds[phase];
    return figure(value === null ? "–" : rounded(value), `${phase} tokens/s`);
  };
  return card(
    "Speed",
    element("div", { className: "figures" }, speed("decode"), speed("prefill")),
    sparkline(workHistory.rates, CHART_POLLS),
    element("p", {}, "Tokens decoded, second by second"),
  );
}

function limitCard(work, model) {
  const title = "What limits the speed";
  if (!work) return card(title, element("p", {}, "Send a message to find out."));
  const [verdict, advice] = bottleneck(work, model.replies);
  return card(
    title,
    element("p", { className: "verdict" }, verdict),
    element("p", {}, advice),
    meter({ title: "Time", parts: timeParts(work), format: percent }),
  );
}

function memoryCard({ memory, kv_pages: pages, devices }, ram) {
  const model = [
    ["Weights", memory.weights],
    ["KV", memory.kv],
    ["Scratch", memory.scratch],
  ];
  const held = [
    ["In use", pages.in_use],
    ["Kept for reuse", pages.cached],
  ];
  const pools = [...devices.filter((device) => !device.is_cpu), { name: "RAM", ...ram }];
  return card(
    "Memory",
    meter({ title: "Model", summary: bytes(sum(model)), parts: model, format: bytes }),
    meter({
      title: "KV cache",
      summary: `${rounded(sum(held))} of ${rounded(pages.total)} pages`,
      parts: held,
      total: pages.total,
      format: percent,
    }),
    pools.filter(({ total, free }) => total && free !== null).map(poolMeter),
  );
}

function poolMeter({ name, total, free }) {
  const used = Math.max(total - free, 0);
  const summary = `${bytes(used)} of ${bytes(total)}`;
  return meter({ title: name, summary, parts: [["Used", used]], total });
}

function expertCard(work, model) {
  const title = "Expert cache";
  if (!model.experts) return card(title, element("p", {}, "This model runs without one."));
  if (!work) return card(title, element("p", {}, "No expert has been chosen yet."));
  const { hits, over_bus, on_cpu, bus_bytes } = work.experts;
  const parts = [
    ["Cached", hits],
    ["Streamed", over_bus],
    ["On the CPU", on_cpu],
  ];
  const perSecond = bus_bytes / (work.prefill.seconds + work.decode.seconds);
  const figures = [
    figure(percent(hits, sum(parts)), "hits"),
    figure(bytes(perSecond), "streamed a second"),
  ];
  return card(
    title,
    element("div", { className: "figures" }, figures),
    meter({ title: "Where experts ran", parts, format: percent }),
  );
}
