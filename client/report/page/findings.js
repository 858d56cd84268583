
// The findings as cards, each with the pictures that it has the data for.
/* global report, addList, drawTimeline, drawWaitGraph, drawComparisons */
/* exported drawFindings */

const CAUSES = {
  code: "code",
  loader: "data loader",
  gc: "garbage collection",
  gil: "the GIL",
  cpu_contention: "CPU contention",
  io: "I/O",
  compile: "compilation",
  memory: "memory",
  gpu: "GPU",
  network: "network",
};
const GRAVE_KINDS = ["died", "absent", "mismatch", "deadlock", "stalled"];

function badgesOf({ kind, cause, gain, stage }) {
  return [
    ["kind", kind.replaceAll("_", " ")],
    stage !== undefined && ["stage", `stage ${stage}`],
    cause !== "unknown" && ["cause", `cause: ${CAUSES[cause] || cause}`],
    gain && ["gain", gain],
  ].filter(Boolean);
}

/** Returns the functions that draw its pictures, which need the card's width. */
function drawCard(section, finding) {
  const card = section.append("article").attr("class", "finding")
    .classed("about-rank", "process" in finding || GRAVE_KINDS.includes(finding.kind));
  card.append("h3").text(finding.summary);
  card.append("p").attr("class", "badges").selectAll("span").data(badgesOf(finding)).enter()
    .append("span").attr("class", ([kind]) => kind).text(([, text]) => text);
  addList(card, finding.evidence);
  card.selectAll("li").classed("indented", (line) => line.startsWith(" ")); // As in a traceback.
  if (finding.advice) {
    const advice = card.append("p").attr("class", "advice");
    advice.append("b").text("Advice ");
    advice.append("span").text(finding.advice);
  }
  const { timeline, wait_graph: waits, flames } = finding;
  return [
    ["timeline", "Ranks against time", drawTimeline, timeline],
    ["waits", "Who waits for whom", drawWaitGraph, waits],
    ["comparison", "Where the time differs", drawComparisons, flames?.length && flames],
  ].filter(([, , , data]) => data).map(([kind, title, draw, data]) => {
    const figure = card.append("figure").attr("class", kind);
    figure.append("figcaption").text(title);
    const body = figure.append("div");
    return () => draw(body.text(""), data);
  });
}

/** Returns the functions that draw the pictures. */
function drawFindings(section) {
  if (report.gate) {
    const { verdict, lines: [summary, ...evidence] } = report.gate;
    drawCard(section, { kind: `gate: ${verdict}`, cause: "unknown", summary, evidence });
  }
  const isEmpty = report.findings.length === 0;
  if (isEmpty) section.append("p").attr("id", "verdict").text(report.verdict);
  const pictures = report.findings.flatMap((finding) => drawCard(section, finding));
  const checks = section.append("div").attr("class", "pair");
  for (const [id, title] of [["checked", "Checked"], ["not_checked", "Not checked"]]) {
    if (report[id].length === 0) continue;
    const box = checks.append("div").attr({ id, class: "checks" });
    box.append("h4").text(title);
    addList(box, report[id]);
  }
  return pictures;
}
