
// The flame graph, with callers above. D3's partition layout recurses, which a deep tree would not
// survive; here a row always follows its parent, so one loop places them all.
/* global tableOf, formatTime, formatCell, addTip, addChoices, addSearch, addHint */
/* exported drawFlameGraph */

const FRAME_HEIGHT = 18;
const MIN_FRAME_SHARE = 0.001;

function placeFrames(records, field) {
  const all = { name: "all", value: 0, x: 0, used: 0, depth: 0, parent: null };
  const frames = [];
  for (const record of records) {
    const parent = frames[record.parent] || all;
    const value = record[field];
    const place = { x: parent.x + parent.used, depth: parent.depth + 1 };
    frames.push({ name: record.name, record, value, used: 0, parent, ...place });
    parent.used += value;
  }
  all.value = all.used;
  return [all, ...frames];
}

function frameColor(name) {
  if (name.endsWith("(gradient)")) return "#c9b6e8";
  let hash = 0;
  for (const letter of name.split(/:\d+ /)[0]) hash = (hash * 31 + letter.charCodeAt(0)) % 997;
  return d3.hsl(18 + (hash % 32), 0.85, 0.72 + (hash % 5) * 0.02);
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
      background: (frame) => (above.has(frame) ? "#dde2e9" : frameColor(frame.name)),
    })
    .text((frame) => formatCell(frame.name, unit))
    .on("click", zoom);
  addTip(boxes, ({ name, value, record }) =>
    `${name}\n${formatTime(value)}, ${formatCell(value / frames[0].value, "share")} of all` +
    (record ? `\ncount ${formatCell(record.count, "count")}` : ""));
}

function drawFlameGraph(section) {
  const choices = [["code", "Python"], ["scopes", "Scopes"]]
    .flatMap(([key, tree]) => [["total", "host"], ["device", "GPU"]].map(([field, side]) => ({
      label: `${tree}, ${side} time`,
      frames: placeFrames(tableOf(key).records, field),
      unit: tableOf(key).columns[0].unit,
    })))
    .filter((choice) => choice.frames[0].value > 0);
  if (choices.length === 0) return addHint(section, tableOf("scopes").why_empty);

  const controls = section.append("div").attr("class", "controls");
  const plot = section.append("div").attr("class", "flames");
  const state = { search: "" };
  const update = (change) =>
    drawFrames(plot, Object.assign(state, change), (focus) => update({ focus }));
  addChoices(controls, choices, (choice) => update({ ...choice, focus: choice.frames[0] }))();
  addSearch(controls, "Highlight", (search) => update({ search }));
  addHint(section, "Summed over all threads and processes. Click a frame to zoom in, and one " +
    "above it to zoom out. Backward work is purple, beside the forward call that caused it.");
}
