
// A culprit's flame graph beside its peers', on one scale, coloured by how much they differ.
/* global formatTime, formatCell, addTip, addChoices, addHint, placeFrames, FRAME_HEIGHT */
/* exported drawComparisons */

// A difference of this share of the whole can have the full colour, and a smaller one is paler.
const TELLING_SHARE = 0.1;

function describeDifference(comparison, frame) {
  const time = (ns) => (comparison.is_sampled && ns > 0 ? "~" : "") + formatTime(ns);
  return [
    frame.name,
    `${comparison.own}: ${time(frame.own)}`,
    `${comparison.usual}: ${time(frame.usual)}`,
    `difference: ${formatCell(frame.own - frame.usual, "time_change")}`,
  ].join("\n");
}

function drawSide(parent, comparison, side, frames, whole) {
  const other = side === "own" ? "usual" : "own";
  const excess = ({ record }) => Math.max(0, record[side] - record[other]);
  const strength = (frame) =>
    (excess(frame) / frame.value) * Math.min(1, excess(frame) / (TELLING_SHARE * whole));
  const shown = frames.filter((frame) => frame.record && frame.value > 0);
  const box = parent.append("div").attr("class", side);
  box.append("h4").text(comparison[side]);
  if (shown.length === 0) return addHint(box, "No time at all.");
  const boxes = box.append("div").attr("class", "flames").append("div")
    .style("height", `${d3.max(shown, (frame) => frame.depth) * FRAME_HEIGHT}px`)
    .selectAll("div").data(shown).enter().append("div").attr("class", "compared")
    .classed("excess", (frame) => strength(frame) > 0.5)
    .style({
      left: (frame) => `${(100 * frame.x) / whole}%`,
      width: (frame) => `${(100 * frame.value) / whole}%`,
      top: (frame) => `${(frame.depth - 1) * FRAME_HEIGHT}px`,
      background: (frame) =>
        d3.interpolateRgb("#e3e7ec", side === "own" ? "#f2705f" : "#8db7ea")(strength(frame)),
    })
    .text((frame) => formatCell(frame.name, "frame") +
      (side === "own" && strength(frame) > 0.5 ? ` +${formatTime(excess(frame))}` : ""));
  addTip(boxes, (frame) => describeDifference(comparison, frame.record));
}

function drawComparison(parent, comparison) {
  const records = comparison.frames.map((frame, id) => ({ ...frame, id }));
  const sides = ["own", "usual"].map((side) => [side, placeFrames(records, side)]);
  const whole = d3.max(sides, ([, [all]]) => all.value);
  const pair = parent.text("").append("div").attr("class", "pair");
  for (const [side, frames] of sides) drawSide(pair, comparison, side, frames, whole);
  addHint(parent, [
    `Red is where ${comparison.own} spends more, and blue where it spends less.`,
    "Library frames that only pass a call on are left out.",
    comparison.has_running_lines && "Each line is the one that was running.",
    comparison.is_sampled && "Times are estimated from samples.",
  ].filter(Boolean).join(" "));
}

function drawComparisons(parent, comparisons) {
  const controls = parent.append("div").attr("class", "controls");
  const body = parent.append("div");
  addChoices(controls, comparisons, (comparison) => drawComparison(body, comparison))();
}
