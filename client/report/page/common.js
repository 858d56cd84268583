"use strict";
// Names come from the job: they reach the page only through text(), never as markup.
// The scripts are joined into one, so each says what it takes from the others and gives them.
/* exported report, blamed, tableOf, formatTime, formatCell, estimateMark */
/* exported addTip, addChoices, addSearch, addHint, addList, addLegend, fitText, LETTER_WIDTH */

const report = JSON.parse(document.getElementById("data").textContent);
const blamed = findBlamed();
const LETTER_WIDTH = 6.6; // Of the text in a picture, on average.

/** The table of that key, with each row as an object by column name. It may be empty. */
function tableOf(key) {
  const table = report.tables.find((candidate) => candidate.key === key) ||
    { columns: [], rows: [] };
  if (table.records) return table;
  table.records = table.rows.map((cells, id) => ({
    ...Object.fromEntries(table.columns.map((column, i) => [column.name, cells[i]])),
    id,
    parent: table.parents ? table.parents[id] : -1,
  }));
  return table;
}

/** The labels of the processes that a finding puts the fault on. */
function findBlamed() {
  const ranks = new Set(report.findings.flatMap(
    ({ job = "", ranks: list }) => list.map((rank) => `${rank} ${job}`)));
  const processes = tableOf("processes").records.filter(
    ({ rank, job, role }) => role === "rank" && ranks.has(`${rank} ${job}`));
  return new Set([...report.findings, ...processes].map(({ process }) => process));
}

/** As much of the text as fits into that many pixels. */
function fitText(text, width) {
  const letters = Math.round(width / LETTER_WIDTH);
  return text.length <= letters ? text : letters < 5 ? "" : `${text.slice(0, letters - 1)}…`;
}

function formatTime(ns) {
  if (ns === 0) return "0";
  const units = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]];
  const [scale, unit] = units.find(([size]) => Math.abs(ns) >= size * 0.9995) || [1, "ns"];
  return `${Number((ns / scale).toPrecision(3))} ${unit}`;
}

function formatCell(value, unit) {
  if (value === null) return "–";
  switch (unit) {
    case "frame":
      return value.replace(/^[^<]*?([^/]+\/__init__\.py|[^/]+)(:\d+ )/, "$1$2");
    case "bytes":
    case "count":
      return d3.format(",")(value);
    case "time":
      return formatTime(value);
    case "time_change":
      return (value > 0 ? "+" : "") + formatTime(value);
    case "share":
      return d3.format(".1%")(value);
    case "byte_rate":
      return `${d3.format(".3s")(value).replace(/[a-z]?$/i, " $&")}B/s`;
    case "time_parts":
      return Object.entries(value).sort(([, a], [, b]) => b - a).slice(0, 4)
        .map(([name, ns]) => `${name}: ${formatTime(ns)}`).join(", ");
    default:
      return String(value);
  }
}

/** "~" if some of the row's time is estimated from samples. */
const estimateMark = (record) => (["samples", "both"].includes(record.source) ? "~" : "");

/** Shows `describe(datum)` beside the pointer. */
function addTip(selection, describe) {
  const tip = document.getElementById("tip");
  selection
    .on("mousemove", function (datum) {
      const { clientX: x, clientY: y } = d3.event;
      tip.textContent = describe.call(this, datum);
      tip.hidden = false;
      tip.style.left = `${Math.max(0, Math.min(x + 14, innerWidth - tip.offsetWidth - 20))}px`;
      tip.style.top = `${Math.min(y + 16, innerHeight - tip.offsetHeight)}px`;
    })
    .on("mouseleave", () => (tip.hidden = true));
}

/** A row of buttons for `choices`, which have a label. The first is chosen at once. */
function addChoices(parent, choices, choose) {
  const buttons = parent.append("div").attr("class", "choices").selectAll("button").data(choices);
  const press = (choice) => {
    buttons.attr("aria-pressed", (other) => other === choice);
    choose(choice);
  };
  buttons.enter().append("button").text((choice) => choice.label).on("click", press);
  return () => press(choices[0]);
}

function addSearch(parent, label, search) {
  parent
    .append("input")
    .attr({ type: "search", placeholder: label, "aria-label": label })
    .on("input", function () {
      search(this.value.toLowerCase());
    });
}

function addHint(parent, text) {
  return parent.append("p").attr("class", "hint").text(text);
}

/** `keys` are pairs of a label and a colour. */
function addLegend(parent, keys) {
  const spans = parent.selectAll("span").data(keys).enter().append("span").attr("class", "legend");
  spans.append("i").style("background", ([, color]) => color);
  spans.append("span").text(([label]) => label);
}

function addList(parent, lines) {
  parent.append("ul").selectAll("li").data(lines).enter().append("li").text(String);
}
