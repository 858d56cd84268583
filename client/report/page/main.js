
/* global report, tableOf, formatTime, addList */
/* global drawFindings, drawStepParts, drawHeatMap, drawTimeSplit, drawFlameGraph, drawTables */

function drawHeader() {
  document.title = `${report.name} – planetrace report`;
  d3.select("#name").text(report.name + (report.baseline ? ` against ${report.baseline}` : ""));
  const step = tableOf("step_time").records[0];
  const stepTime = step && step.count
    ? `. Step time: mean ${formatTime(step.mean)}, p50 ${formatTime(step.p50)}, ` +
      `p99 ${formatTime(step.p99)}.`
    : ".";
  d3.select("#headline").text(report.headline + stepTime);
}

function drawCharts() {
  for (const draw of pictures) draw();
  d3.selectAll("#heat > :not(h2), #split > :not(h2)").remove();
  drawHeatMap(d3.select("#heat"));
  drawTimeSplit(d3.select("#split"));
}

drawHeader();
for (const key of ["missing", "notes"]) {
  d3.select(`#${key}`).property("hidden", report[key].length === 0).call(addList, report[key]);
}
drawStepParts(d3.select("#step"));
const pictures = drawFindings(d3.select("#findings"));
drawFlameGraph(d3.select("#flame"));
drawTables(d3.select("#tables"));
drawCharts();
addEventListener("resize", drawCharts);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
