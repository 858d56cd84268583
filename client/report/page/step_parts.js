
// Where a step goes, as a stacked bar for each job.
/* global tableOf, formatTime, formatCell, addTip, addLegend */
/* exported drawStepParts */

const PART_COLORS = {
  loading: "loading",
  forward: "work",
  backward: "backward",
  optimizer: "optimizer",
  "exposed communication": "wait",
};

const colorOfPart = (part) => `var(--${PART_COLORS[part] || "rest"})`;

function drawStepBar(section, parts) {
  const whole = d3.sum(parts, (row) => row.time);
  const describe = ({ part, time }) =>
    `${part} ${formatTime(time)}, ${formatCell(time / whole, "share")}`;
  const pieces = section.append("div").attr("class", "stack").selectAll("div").data(parts).enter()
    .append("div")
    .style({ flex: (row) => row.time / whole, background: (row) => colorOfPart(row.part) });
  addTip(pieces, describe);
  addLegend(section.append("div").attr("class", "controls"),
    parts.map((row) => [describe(row), colorOfPart(row.part)]));
}

function drawStepParts(section) {
  const rows = tableOf("step_parts").records.filter((row) => row.time > 0);
  const jobs = d3.nest().key((row) => row.job).entries(rows);
  if (jobs.length === 0) return section.remove();
  for (const { key, values } of jobs) {
    if (jobs.length > 1) section.append("h4").text(key);
    drawStepBar(section, values);
  }
}
