
// Ranks against time: a lane for each rank, or for several that are alike.
/* global formatTime, formatCell, addTip, addHint, addLegend, fitText, LETTER_WIDTH */
/* exported drawTimeline */

const TIMELINE_TOP = 16;
const TIMELINE_AXIS = 22;
const MIN_STEP_WIDTH = 6;
const MIN_PAUSE_SHARE = 0.1;
const PAUSES = [["loading", "loading"], ["gc", "garbage collection"]];

/** How much of a pause is drawn. Every step has a little, which would only be clutter. */
const drawnTime = (step, key) =>
  (step[key] >= MIN_PAUSE_SHARE * (step.end - step.start) ? step[key] : 0);
const hasPause = (lanes, key) =>
  lanes.some((lane) => lane.steps.some((step) => drawnTime(step, key) > 0));

function unpackLane(lane, names) {
  const steps = lane.steps.map(([start, end, first, last, work, loading, gc, compile]) =>
    ({ start, end, first, last, work, loading, gc, compile }));
  const unpack = (spans) => spans.map(([start, end, covered, count, name]) =>
    ({ start, end, covered, count, name: names[name] }));
  return { ...lane, steps, waits: unpack(lane.waits), compilations: unpack(lane.compilations) };
}

const describeOpen = ({ name, start, end }) =>
  `${name}, unfinished after ${formatTime(end - start)}`;

function describeMoment(lane, time, slack) {
  const holds = ({ start, end }) => start <= time && time <= end;
  const lines = [`${lane.process} on ${lane.host}`];
  if (lane.processes > 1) {
    lines.push(`It stands for ${formatCell(lane.processes, "count")}: ${lane.label}`,
      `Here they are ${formatTime(lane.least_waited)} to ${formatTime(lane.most_waited)} ` +
      "in collectives");
  }
  const step = lane.steps.find(holds);
  if (step) {
    const name = step.first === step.last ? `step ${step.first}`
      : `steps ${step.first} to ${step.last}`;
    const parts = [["work", "work"], ...PAUSES, ["compile", "compilation"]]
      .filter(([key]) => step[key] > 0).map(([key, label]) => `${label} ${formatTime(step[key])}`);
    lines.push([`${name}: ${formatTime(step.end - step.start)}`, ...parts].join(", "));
  }
  for (const [verb, spans] of [["", lane.waits], ["compiling ", lane.compilations]]) {
    const span = spans.find(holds);
    if (!span) continue;
    const more = span.count > 1 ? ` and ${formatCell(span.count - 1, "count")} more` : "";
    lines.push(`${verb}${span.name}${more}: ${formatTime(span.covered)}`);
  }
  if (lane.open && holds(lane.open)) {
    lines.push(describeOpen(lane.open));
  }
  if (lane.ending && time >= lane.ending.time - slack) lines.push(`It ${lane.ending.text}`);
  return lines.join("\n");
}

function drawLane(group, lane, x, height) {
  const width = x.range()[1];
  const addBars = (kind, spans, y = 0) => group.append("g").attr("class", kind).selectAll("rect")
    .data(spans.filter(({ start, end }) => x(end) > x(start))).enter().append("rect")
    .attr({ x: ({ start }) => x(start), y, height: height - y })
    .attr("width", ({ start, end }) => x(end) - x(start));
  const addLabel = (text, room, place) => group.append("text")
    .attr({ y: height / 2, dy: "0.35em", ...place }).text(fitText(text, room));

  const lastSeen = lane.ending ? lane.ending.time : lane.seen.end;
  addBars("work", [{ start: lane.seen.start, end: lastSeen }]);
  // Spans that are drawn as one are paler by the share of the gaps between them.
  const opacity = ({ start, end, covered }) => covered / (end - start);
  addBars("wait", lane.waits).attr("opacity", opacity);
  addBars("compile", lane.compilations).attr("opacity", opacity);
  let used = lane.steps.map(({ start }) => start);
  for (const [key] of PAUSES) {
    const spans = lane.steps.map((step, i) =>
      ({ start: used[i], end: Math.min(step.end, used[i] + drawnTime(step, key)) }));
    addBars(key, spans, 0.7 * height);
    used = spans.map(({ end }) => end);
  }
  // Boundaries of steps that are drawn as one, or lie too close, would only be a grey haze.
  const boundaries = lane.steps.filter((step) => step.first === step.last &&
    x(step.end) - x(step.start) >= MIN_STEP_WIDTH).flatMap(({ start, end }) => [start, end]);
  group.append("path").attr("class", "boundaries").attr("d", boundaries.map(x)
    .filter((at) => at > 0 && at < width).map((at) => `M${at},0v${height}`).join(""));
  if (lane.open) {
    addBars("open", [lane.open]);
    const [start, end] = [x(lane.open.start), x(lane.open.end)];
    const [text, room] = [describeOpen(lane.open), end - start - 12];
    addLabel(fitText(text, room) === text ? text : lane.open.name, room,
      { class: "on-bar", x: start + 6 });
  }
  if (lane.ending) {
    const at = x(lane.ending.time);
    group.append("path").attr({ class: "ending", transform: `translate(${at},${height / 2})` })
      .attr("d", "M-5,-5L5,5M5,-5L-5,5");
    addLabel(lane.ending.text, width - at - 10, { class: "ending-text", x: at + 10 });
  }
}

function legendOfLanes(lanes) {
  const has = (test) => lanes.some(test);
  return [
    ["work", "outside collectives"],
    has((lane) => lane.waits.length > 0) && ["wait", "in a collective"],
    has((lane) => lane.open) && ["open", "in one that never finished"],
    has((lane) => lane.compilations.length > 0) && ["compile", "compiling"],
    ...PAUSES.filter(([key]) => hasPause(lanes, key)),
  ].filter(Boolean).map(([key, label]) => [label, `var(--${key})`]);
}

function drawTimeline(parent, timeline) {
  const { from, length, incident } = timeline;
  const lanes = timeline.lanes.map((lane) => unpackLane(lane, timeline.names));
  const pitch = Math.max(15, Math.min(28, Math.floor(360 / lanes.length)));
  const labels = lanes.map((lane) => {
    const count = lane.processes > 1 ? ` (${formatCell(lane.processes, "count")})` : "";
    return fitText(lane.label, 24 * LETTER_WIDTH) + count;
  });
  const left = 16 + LETTER_WIDTH * d3.max(labels, (label) => label.length);
  const width = Math.max(100, parent.node().clientWidth - left - 24);
  const top = incident ? TIMELINE_TOP : 2;
  const height = pitch * lanes.length;
  const x = d3.scale.linear().domain([0, length]).range([0, width]).clamp(true);

  addLegend(parent.append("div").attr("class", "controls"), legendOfLanes(lanes));
  const plot = parent.append("svg")
    .attr({ width: left + width + 24, height: top + height + TIMELINE_AXIS })
    .append("g").attr("transform", `translate(${left},${top})`);
  const groups = plot.selectAll("g").data(lanes).enter().append("g").attr("class", "lane")
    .attr("transform", (_, i) => `translate(0,${i * pitch})`)
    .each(function (lane) {
      drawLane(d3.select(this), lane, x, pitch - 3);
    });
  groups.append("text").attr({ class: "label", x: -8, y: (pitch - 3) / 2, dy: "0.35em" })
    .classed("blamed", (lane) => lane.is_at_fault).text((_, i) => labels[i]);
  const areas = groups.append("rect").attr({ class: "area", width, height: pitch - 3 })
    .classed("blamed", (lane) => lane.is_at_fault);
  addTip(areas, function (lane) {
    return describeMoment(lane, x.invert(d3.mouse(this)[0]), x.invert(8));
  });

  if (incident) {
    const [start, end] = [x(incident.start), x(incident.end)];
    plot.append("path").attr({ class: "incident", d: `M${start},-2v-6H${end}v6` });
  }
  // A short window far into a capture needs more digits than a length of time does.
  const [scale, unit] = from + length >= 1e9 ? [1e9, "s"] : [1e6, "ms"];
  const clock = d3.scale.linear().domain([from / scale, (from + length) / scale]).range([0, width]);
  const count = Math.max(2, Math.floor(width / 130));
  plot.append("g").attr({ class: "axis", transform: `translate(0,${height})` }).call(d3.svg.axis()
    .scale(clock).ticks(count).tickFormat((tick) => `${clock.tickFormat(count)(tick)} ${unit}`));
  addHint(parent, [
    incident ? "The red mark above is the incident." : "A stretch of typical length.",
    lanes.some((lane) => lane.steps.length > 0) && "Upright lines part the steps.",
    lanes.some((lane) => lane.ending) && "A cross is where a process ended.",
    lanes.some((lane) => lane.processes > 1) &&
      "Ranks that are alike share a lane, which shows their median.",
    PAUSES.some(([key]) => hasPause(lanes, key)) &&
      "A thin bar gives a step's total, drawn from its start.",
  ].filter(Boolean).join(" "));
}
