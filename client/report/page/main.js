
/* global report, tableOf, formatTime, addList */
/* global drawHeatMap, drawTimeSplit, drawFlameGraph, drawTables */

function drawFindings(section) {
  if (report.findings.length === 0) {
    section.append("p").attr("id", "verdict").text(report.verdict);
    for (const [id, title] of [["checked", "Checked"], ["not_checked", "Not checked"]]) {
      if (report[id].length === 0) continue;
      const box = section.append("div").attr({ id, class: "checks" });
      box.append("h3").text(title);
      addList(box, report[id]);
    }
  }
  for (const finding of report.findings) {
    const box = section.append("div").attr("class", "finding");
    box.classed("about-rank", "process" in finding).append("h3").text(finding.summary);
    addList(box, finding.evidence);
  }
}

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
  d3.selectAll("#heat > :not(h2), #split > :not(h2)").remove();
  drawHeatMap(d3.select("#heat"));
  drawTimeSplit(d3.select("#split"));
}

drawHeader();
for (const key of ["missing", "notes"]) {
  d3.select(`#${key}`).property("hidden", report[key].length === 0).call(addList, report[key]);
}
drawFindings(d3.select("#findings"));
drawFlameGraph(d3.select("#flame"));
drawTables(d3.select("#tables"));
drawCharts();
addEventListener("resize", drawCharts);
