
// Sortable tables. A tree is sorted among siblings, so that it stays a tree.
/* global report, tableOf, formatCell, estimateMark, addChoices, addSearch, addHint */
/* exported drawTables */

const ROWS_AT_FIRST = 100;
const MAX_INDENT = 30;
const VIEWS = ["stragglers", "steps", "collectives", "kernels", "ops", "scopes", "code"];
const TABLES_SHOWN_ELSEWHERE = ["step_time", "gpu_time"];

const isName = (column) => column.unit === "name" || column.unit === "frame";
const isText = (column) => column.unit === "text" || isName(column);
const isParts = (column) => column.unit === "time_parts";
const amountOf = (cell) =>
  cell === null ? -Infinity : typeof cell === "object" ? d3.max(Object.values(cell)) : cell;

function cellText(record, column) {
  const value = record[column.name];
  const canBeSampled = value && ["total", "self"].includes(column.name);
  return (canBeSampled ? estimateMark(record) : "") + formatCell(value, column.unit);
}

function orderRows(records, { column, descending }) {
  const sorted = [...records];
  if (column) {
    const compare = isText(column)
      ? (a, b) => a.localeCompare(b, "en", { numeric: true })
      : (a, b) => d3.ascending(amountOf(a), amountOf(b));
    sorted.sort((a, b) => compare(a[column.name], b[column.name]) * (descending ? -1 : 1));
  }
  const children = d3.nest().key((record) => record.parent).map(sorted.reverse(), d3.map);
  const rows = [];
  const pending = (children.get(-1) || []).map((record) => ({ record, depth: 0 }));
  while (pending.length > 0) {
    const row = pending.pop();
    rows.push(row);
    for (const record of children.get(row.record.id) || []) {
      pending.push({ record, depth: row.depth + 1 });
    }
  }
  return rows;
}

function drawTable(parent, state, update) {
  const { table, search, limit } = state;
  parent.text("");
  const isUsed = (column) => table.records.some((record) => record[column.name]);
  const columns = table.columns.filter((column) => isUsed(column) || column.name === "rank");
  const rows = orderRows(table.records, state).filter(({ record }) => !search || columns.some(
    (column) => isText(column) && record[column.name].toLowerCase().includes(search)));
  const classOf = (column) =>
    (isName(column) ? "name" : isText(column) || isParts(column) ? "text" : null);

  const element = parent.append("div").attr("class", "scroll").append("table");
  element.append("thead").append("tr").selectAll("th").data(columns).enter().append("th")
    .attr("class", classOf)
    .attr("aria-sort", (column) =>
      column !== state.column ? null : state.descending ? "descending" : "ascending")
    .append("button")
    .text((column) => column.name.replaceAll("_", " "))
    .on("click", (column) => update({
      column,
      descending: column === state.column ? !state.descending : !isText(column),
    }));
  element.append("tbody").selectAll("tr").data(rows.slice(0, limit)).enter().append("tr")
    .selectAll("td").data((row) => columns.map((column) => ({ ...row, column })))
    .enter().append("td")
    .attr("class", ({ column }) => classOf(column))
    .attr("title", ({ record, column }) => (isName(column) ? record[column.name] : null))
    .style("padding-left", ({ column, depth }) =>
      isName(column) ? `${8 + 9 * Math.min(depth, MAX_INDENT)}px` : null)
    .text(({ record, column }) => cellText(record, column));

  if (rows.length > limit) {
    parent.append("button").attr("class", "more")
      .text(`Show all ${formatCell(rows.length, "count")} rows`)
      .on("click", () => update({ limit: Infinity }));
  }
  if (table.omitted > 0) {
    const flags = VIEWS.includes(table.key) ? `--view ${table.key} --format csv`
      : "--format json --top 0";
    addHint(parent, `${formatCell(table.omitted, "count")} lesser rows are not in this page: ` +
      `planetrace report ${flags} has them all.`);
  }
}

function drawTables(section) {
  const keys = new Set([...VIEWS, ...report.tables.map((table) => table.key)]);
  const choices = [...keys].filter((key) => !TABLES_SHOWN_ELSEWHERE.includes(key))
    .map((key) => ({ label: key.replaceAll("_", " "), table: tableOf(key) }))
    .filter(({ table }) => table.rows.length > 0);
  if (choices.length === 0) return;
  const controls = section.append("div").attr("class", "controls");
  const title = section.append("h3");
  const body = section.append("div");
  const state = { search: "" };
  const update = (change) => drawTable(body, Object.assign(state, change), update);
  addChoices(controls, choices, ({ table }) => {
    title.text(table.title);
    update({ table, column: null, limit: ROWS_AT_FIRST });
  })();
  addSearch(controls, "Filter rows", (search) => update({ search }));
}
