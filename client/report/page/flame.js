
// The flame graph, with callers above. D3's partition layout recurses, which a deep tree would not
// survive; here a row always follows its parent, so one loop places them all.
/* global tableOf, formatTime, formatCell, estimateMark */
/* global addTip, addChoices, addSearch, addHint */
/* exported drawFlameGraph, placeFrames, FRAME_HEIGHT */

const FRAME_HEIGHT = 18;
const MIN_FRAME_SHARE = 0.001;
const FRAMES_IN_VIEW = 24;
const PASSED_ON_SHARE = 0.95;
const STATES = [["running", "running"], ["waiting_for_gil", "waiting for the GIL"],
  ["waiting_for_core", "waiting for a core"], ["blocked", "blocked"]];
const DETAILS = [["lines", "lines"], ["native", "in"], ["system_calls", "blocked in"],
  ["gil_holders", "GIL held by"]];

/** The ids of library frames that hand nearly all their time to one callee. */
function findWrappers(records, field) {
  const wrappers = new Set();
  for (const record of records) {
    const caller = records[record.parent];
    // The innermost Python frame says what its native callee is for.
    if (caller && caller.origin && caller.origin !== "job" &&
        (record.origin === "native") === (caller.origin === "native") &&
        record[field] >= PASSED_ON_SHARE * caller[field]) {
      wrappers.add(caller.id);
    }
  }
  return wrappers;
}

function placeFrames(records, field, hidden = new Set()) {
  const all = { name: "all", value: 0, x: 0, used: 0, depth: 0, parent: null };
  const frames = [];
  for (const record of records) {
    const parent = frames[record.parent] || all;
    if (hidden.has(record.id)) {
      frames.push(parent);
      continue;
    }
    const value = record[field];
    const place = { x: parent.x + parent.used, depth: parent.depth + 1 };
    frames.push({ name: record.name, record, value, used: 0, parent, ...place });
    parent.used += value;
  }
  all.value = all.used;
  return [...new Set([all, ...frames])];
}

function frameColor({ name, record }) {
  if (name.endsWith("(gradient)")) return "#c9b6e8";
  let hash = 0;
  for (const letter of name.split(/:\d+ /)[0]) hash = (hash * 31 + letter.charCodeAt(0)) % 997;
  const lightness = 0.72 + (hash % 5) * 0.02;
  if (record.origin === "native") return d3.hsl(190 + (hash % 24), 0.5, lightness);
  const isLibrary = "origin" in record && record.origin !== "job";
  return isLibrary ? d3.hsl(40 + (hash % 12), 0.55, lightness + 0.08)
    : d3.hsl(18 + (hash % 16), 0.9, lightness - 0.04);
}

function describeFrame({ name, value, record = {} }, all) {
  const share = formatCell(value / all.value, "share");
  const lines = [name, `${estimateMark(record)}${formatTime(value)}, ${share} of all`];
  if (record.count) {
    lines.push(`count ${formatCell(record.count, "count")}, max ${formatTime(record.max)}`);
  }
  if (record.ranks) {
    const top = `, ${formatCell(record.top_rank_share, "share")} on rank ${record.top_rank}`;
    lines.push(/[-,]/.test(record.ranks) ? `ranks ${record.ranks}${top}` : `rank ${record.ranks}`);
  }
  if (record.samples) {
    const sampled = d3.sum(STATES, ([key]) => record[key]);
    const states = STATES.filter(([key]) => record[key] > 0)
      .map(([key, label]) => `${label} ${formatCell(record[key] / sampled, "share")}`);
    lines.push(`${formatCell(record.samples, "count")} samples: ${states.join(", ")}`);
  }
  for (const [key, label] of DETAILS) {
    if (record[key]) lines.push(`${label} ${formatCell(record[key], "time_parts")}`);
  }
  return lines.join("\n");
}

function drawFrames(plot, { frames, unit, focus, search }, zoom) {
  const above = new Set();
  for (let frame = focus; frame; frame = frame.parent) above.add(frame);
  const below = new Set([focus]);
  for (const frame of frames) {
    if (below.has(frame.parent) && frame.value >= focus.value * MIN_FRAME_SHARE) below.add(frame);
  }
  const shown = [...new Set([...above, ...below])];
  const x = d3.scale.linear().domain([focus.x, focus.x + focus.value]).range([0, 100]).clamp(true);
  const boxes = plot.text("").append("div")
    .style("height", `${(d3.max(shown, (frame) => frame.depth) + 1) * FRAME_HEIGHT}px`)
    .selectAll("div").data(shown).enter().append("div").attr("class", "frame")
    .classed("dimmed", (frame) => !frame.name.toLowerCase().includes(search))
    .style({
      left: (frame) => `${x(frame.x)}%`,
      width: (frame) => `${x(frame.x + frame.value) - x(frame.x)}%`,
      top: (frame) => `${frame.depth * FRAME_HEIGHT}px`,
      background: (frame) => (above.has(frame) ? "#dde2e9" : frameColor(frame)),
    })
    .text((frame) => formatCell(frame.name, unit))
    .on("click", zoom);
  addTip(boxes, (frame) => describeFrame(frame, frames[0]));
}

function drawFlameGraph(section) {
  const code = tableOf("code").records;
  const isSampled = code.some(estimateMark);
  const isTimed = code.some((record) => record.count);
  const choices = [["code", isTimed ? "Python" : "Samples"], ["scopes", "Scopes"]]
    .flatMap(([key, tree]) => [["total", "host"], ["device", "GPU"]].map(([field, side]) => ({
      label: `${tree}, ${side} time`,
      records: tableOf(key).records,
      field,
      unit: tableOf(key).columns[0].unit,
    })))
    .filter((choice) => choice.records.some((record) => record[choice.field] > 0));
  if (choices.length === 0) return addHint(section, tableOf("code").why_empty);

  const controls = section.append("div").attr("class", "controls");
  const plot = section.append("div").attr("class", "flames");
  const state = { search: "" };
  const update = (change) =>
    drawFrames(plot, Object.assign(state, change), (focus) => update({ focus }));
  const place = (choice) => {
    const { records, field } = Object.assign(state, choice);
    const hidden = hidesWrappers.property("checked") ? findWrappers(records, field) : undefined;
    const frames = placeFrames(records, field, hidden);
    update({ frames, focus: frames[0] });
  };
  const start = addChoices(controls, choices, place);
  const label = controls.append("label").property("hidden", code.length === 0);
  const hidesWrappers = label.append("input").attr("type", "checkbox").on("change", () => place({}))
    .property("checked", placeFrames(code, "total").some(({ depth }) => depth > FRAMES_IN_VIEW));
  label.append("span").text(" Hide library frames that only pass a call on");
  start();
  addSearch(controls, "Highlight", (search) => update({ search }));
  addHint(section, [
    "Summed over threads and processes. Click a frame to zoom in, and one above it to zoom out.",
    code.length > 0 && "The job's own code is orange, libraries are pale and native code is blue.",
    code.some((record) => record.gradient) &&
      "Backward work is purple, beside the forward call that caused it.",
    isSampled && "Times marked ~ are estimated from samples.",
  ].filter(Boolean).join(" "));
}
