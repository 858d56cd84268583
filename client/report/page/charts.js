
// The heat map and the time split: both have a strip for each process.
/* global report, blamed, tableOf, formatTime, formatCell, addTip, addChoices, addHint */
/* global addLegend */
/* exported drawHeatMap, drawTimeSplit */

const AXIS_HEIGHT = 22;
const LABEL_HEIGHT = 12;
const MAX_STRIPS = 256;
const MAX_BLAMED_STRIPS = 16;

/** Cuts items that have a `process` into runs, one for each strip. The blamed stay alone. */
function foldStrips(items) {
  const alone = new Set(
    items.filter(({ process }) => blamed.has(process)).slice(0, MAX_BLAMED_STRIPS));
  const size = Math.ceil(items.length / MAX_STRIPS);
  const runs = [];
  for (const item of items) {
    const last = runs.at(-1);
    if (last && last.length < size && !alone.has(item) && !alone.has(last[0])) last.push(item);
    else runs.push([item]);
  }
  return runs;
}

const nameOfRun = (run) => run[0].process + (run.length > 1 ? ` to ${run.at(-1).process}` : "");

/** Draws the labels. Where strips are too thin for all, those that a finding names come first. */
function addStrips(parent, processes) {
  const stripHeight = Math.max(2, Math.min(26, Math.floor(520 / processes.length)));
  const height = stripHeight * processes.length;
  const left = Math.min(150, 14 + 7 * d3.max(processes, (process) => process.length));
  const width = parent.node().clientWidth - left - 20;
  const svg = parent.append("svg").attr({ width: left + width + 20, height: height + AXIS_HEIGHT });
  const apart = Math.ceil(LABEL_HEIGHT / stripHeight);
  const labelled = [];
  const tryLabel = (i) => labelled.every((j) => Math.abs(i - j) >= apart) && labelled.push(i);
  const all = d3.range(processes.length);
  all.filter((i) => blamed.has(processes[i])).forEach(tryLabel);
  all.filter((i) => i % 2 ** Math.ceil(Math.log2(apart)) === 0).forEach(tryLabel);
  svg.style("overflow", "visible").selectAll("text").data(labelled).enter().append("text")
    .attr({ x: left - 6, y: (i) => (i + 0.5) * stripHeight, dy: "0.35em", "text-anchor": "end" })
    .classed("blamed", (i) => blamed.has(processes[i]))
    .text((i) => (processes[i].length > 20 ? `…${processes[i].slice(-19)}` : processes[i]));
  const addAxis = (axis) =>
    svg.append("g").attr({ class: "axis", transform: `translate(${left},${height})` }).call(axis);
  return { svg, left, width, height, stripHeight, addAxis };
}

function drawHeatCells(plot, legend, field) {
  const { first_steps: first, last_steps: last } = report;
  const strips = foldStrips(report.strips).map((run) => {
    const longest = (key) => first.map((_, i) => d3.max(run, (strip) => strip[key][i]) ?? null);
    const [step, work] = ["step", "work"].map(longest);
    return { process: run[0].process, name: nameOfRun(run), step, work };
  });
  const values = strips.flatMap((strip) => strip[field]).filter((value) => value !== null);
  values.sort(d3.ascending);
  // One outlier must not wash out the rest, nor must small differences look large.
  const median = d3.quantile(values, 0.5);
  const low = values[0];
  const high = Math.max(Math.min(values.at(-1), 4 * median), 1.3 * median, 1);
  const style = getComputedStyle(document.body);
  const shades = ["--cold", "--warm", "--hot"].map((name) => style.getPropertyValue(name).trim());
  const color = d3.scale.linear().domain([low, (low + high) / 2, high]).range(shades).clamp(true);
  legend.text(formatTime(low));
  legend.append("i").attr("class", "ramp").style("background", `linear-gradient(90deg,${shades})`);
  legend.append("span").text(formatTime(high) + (values.at(-1) > high ? " or more" : ""));

  const frame = addStrips(plot.text(""), strips.map((strip) => strip.process));
  const canvas = plot.append("canvas").attr({ width: first.length, height: strips.length })
    .style({ left: `${frame.left}px`, width: `${frame.width}px`, height: `${frame.height}px` });
  const context = canvas.node().getContext("2d");
  strips.forEach((strip, y) => strip[field].forEach((value, column) => {
    if (value === null) return;
    context.fillStyle = color(value);
    context.fillRect(column, y, 1, 1);
  }));
  const x = d3.scale.linear().domain([-0.5, first.length - 0.5]).range([0, frame.width]);
  const ticks = x.ticks(8).filter((tick) => first[tick] !== undefined);
  frame.addAxis(d3.svg.axis().scale(x).tickValues(ticks).tickFormat((tick) => first[tick]));
  addTip(canvas, function () {
    const [left, top] = d3.mouse(this);
    const within = (index, list) => Math.max(0, Math.min(list.length - 1, index));
    const i = within(Math.round(x.invert(left)), first);
    const strip = strips[within(Math.floor(top / frame.stripHeight), strips)];
    const steps = first[i] === last[i] ? `step ${first[i]}` : `steps ${first[i]} to ${last[i]}`;
    const [step, work] = [strip.step[i], strip.work[i]].map((ns) => formatCell(ns, "time"));
    return `${strip.name}, ${steps}\nstep time ${step}\nwork ${work}`;
  });
}

function drawHeatMap(section) {
  if (report.strips.length === 0) return addHint(section, tableOf("steps").why_empty);
  const controls = section.append("div").attr("class", "controls");
  const plot = section.append("div").attr("class", "plot");
  const choices = [{ label: "Work", field: "work" }, { label: "Step time", field: "step" }];
  const start = addChoices(controls, choices, ({ field }) => drawHeatCells(plot, legend, field));
  const legend = controls.append("span").attr("class", "legend");
  const isBinned = report.first_steps.some((first, i) => first !== report.last_steps[i]);
  addHint(section, "Work is the part of a step outside collectives, so a slow rank stands out. " +
    (isBinned ? "A column shows the longest of its steps. " : "") +
    (report.strips.length > MAX_STRIPS ? "A row shows the longest of its ranks." : ""));
  start();
}

function partsOfTime() {
  const withGpus = tableOf("processes").records.filter((process) => process.gpus > 0);
  if (withGpus.length > 0) {
    return {
      records: withGpus,
      hint: "GPU time. Communication and copies count only where compute does not hide them.",
      parts: [
        ["gpu_compute", "compute", "var(--work)"],
        ["gpu_communication", "communication", "var(--wait)"],
        ["gpu_copy", "copies", "var(--loading)"],
        ["gpu_idle", "idle", "var(--rest)"],
      ],
    };
  }
  const records = tableOf("steps").records.filter((process) => process.count > 0);
  if (records.length > 0 && records.every((process) => process.mean_other !== null)) {
    return {
      records,
      hint: "The mean step of each process, by phase. A phase includes its waits for other ranks.",
      parts: [
        ["mean_loading", "loading", "var(--loading)"],
        ["mean_forward", "forward", "var(--work)"],
        ["mean_backward", "backward", "var(--backward)"],
        ["mean_optimizer", "optimizer", "var(--optimizer)"],
        ["mean_other", "other", "var(--rest)"],
      ],
    };
  }
  return {
    records,
    hint: "The mean step of each process. No GPU work was recorded.",
    parts: [
      ["mean_work", "work", "var(--work)"],
      ["mean_in_collectives", "in collectives", "var(--wait)"],
    ],
  };
}

function drawTimeSplit(section) {
  const { records: all, parts, hint } = partsOfTime();
  if (all.length === 0) return addHint(section, "Neither GPU work nor steps were recorded.");
  addLegend(section.append("div").attr("class", "controls"), parts.map(([, ...key]) => key));
  const records = foldStrips(all).map((run) => ({
    process: run[0].process,
    name: run.length > 1 ? `the mean of ${nameOfRun(run)}` : `${run[0].process} on ${run[0].host}`,
    ...Object.fromEntries(parts.map(([field]) => [field, d3.mean(run, (one) => one[field]) ?? 0])),
  }));

  const frame = addStrips(section.append("div"), records.map((record) => record.process));
  const layers = d3.layout.stack()(
    parts.map(([field]) => records.map((record, i) => ({ x: i, y: record[field], record }))));
  const longest = d3.max(layers.at(-1), (bar) => bar.y0 + bar.y);
  const x = d3.scale.linear().domain([0, longest || 1]).range([0, frame.width]);
  const bars = frame.svg.selectAll("g").data(layers).enter().append("g")
    .style("fill", (_, i) => parts[i][2])
    .selectAll("rect").data((layer) => layer).enter().append("rect")
    .attr({
      x: (bar) => frame.left + x(bar.y0),
      y: (bar) => bar.x * frame.stripHeight,
      width: (bar) => x(bar.y),
      height: frame.stripHeight - (frame.stripHeight > 6 ? 2 : 0),
    });
  addTip(bars, ({ record }) => [record.name,
    ...parts.map(([field, label]) => `${label} ${formatTime(record[field])}`)].join("\n"));
  frame.addAxis(d3.svg.axis().scale(x).ticks(4).tickFormat(formatTime));
  addHint(section, hint);
}
