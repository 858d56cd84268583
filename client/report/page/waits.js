
// Who waits for whom. A chain that fits runs from left to right. Anything else lies on a ring.
/* global formatTime, formatCell, addTip, addHint, fitText, LETTER_WIDTH */
/* exported drawWaitGraph */

const NODE_HEIGHT = 30;
const MAX_NODE_LETTERS = 26;
const NODE_PITCH = 90;
const LABEL_PLACES = [0.5, 0.35, 0.65, 0.22, 0.78]; // Along its arrow, the best first.
const MIN_ARROW_LENGTH = 170;
const MAX_LABEL_WIDTH = 360;
const ARROW_BEND = 46;

/** Each node's distance from the end of its chain, or null if some arrow would skip a column. */
function columnsOf({ nodes, arrows }) {
  const columns = nodes.map(() => 0);
  for (let round = 0; round < nodes.length; ++round) {
    for (const { from, to } of arrows) columns[from] = Math.max(columns[from], columns[to] + 1);
  }
  return arrows.every(({ from, to }) => columns[from] === columns[to] + 1) ? columns : null;
}

/** Sets each node's centre, and returns the height. */
function placeInColumns(nodes, columns, width) {
  const last = d3.max(columns);
  const margin = d3.max(nodes, (node) => node.width) / 2 + 2;
  const pitch = Math.min(480, (width - 2 * margin) / last);
  const stacks = d3.range(last + 1).map((column) => nodes.filter((_, i) => columns[i] === column));
  const height = NODE_PITCH * (d3.max(stacks, (stack) => stack.length) - 0.5);
  stacks.forEach((stack, column) => stack.forEach((node, row) => Object.assign(node, {
    x: margin + (last - column) * pitch,
    y: height / 2 + (row - (stack.length - 1) / 2) * NODE_PITCH,
  })));
  return height;
}

/** The same. Following the arrows puts the members of a circle side by side. */
function placeOnRing(nodes, arrows, width) {
  const order = new Set();
  const visit = (i) => {
    if (order.has(i)) return;
    order.add(i);
    for (const arrow of arrows) if (arrow.from === i) visit(arrow.to);
  };
  nodes.forEach((_, i) => visit(i));
  const margin = d3.max(nodes, (node) => node.width) / 2 + 2;
  const across = Math.min(130 + 55 * nodes.length, width / 2 - margin);
  const down = nodes.length === 2 ? 24 : 40 + 20 * nodes.length;
  [...order].forEach((i, place) => {
    const angle = (2 * Math.PI * place) / nodes.length;
    nodes[i].x = margin + across * (1 - Math.cos(angle));
    nodes[i].y = NODE_HEIGHT + down * (1 - Math.sin(angle));
  });
  return 2 * (down + NODE_HEIGHT);
}

/** Where a line from the node's centre to `point` leaves its box. */
function edgeOf(node, point) {
  const [dx, dy] = [point.x - node.x, point.y - node.y];
  const share = Math.min((node.width / 2 + 4) / Math.abs(dx), (NODE_HEIGHT / 2 + 4) / Math.abs(dy));
  return { x: node.x + dx * share, y: node.y + dy * share };
}

/** The first place on the curve where a label covers none of the `taken` boxes, if there is one. */
function placeLabel([start, via, end], width, taken) {
  const along = (axis, t) =>
    (1 - t) ** 2 * start[axis] + 2 * t * (1 - t) * via[axis] + t ** 2 * end[axis];
  const isFree = (box) => taken.every((other) => Math.abs(box.y - other.y) > NODE_HEIGHT + 2 ||
    Math.abs(box.x - other.x) > (box.width + other.width) / 2);
  return LABEL_PLACES.map((t) => ({ x: along("x", t), y: along("y", t), width })).find(isFree);
}

function drawArrow(svg, arrow, [from, to], bend, taken) {
  const length = Math.hypot(to.x - from.x, to.y - from.y);
  const via = {
    x: (from.x + to.x) / 2 + (bend * (to.y - from.y)) / length,
    y: (from.y + to.y) / 2 - (bend * (to.x - from.x)) / length,
  };
  const [start, end] = [edgeOf(from, via), edgeOf(to, via)];
  const turn = (Math.atan2(end.y - via.y, end.x - via.x) * 180) / Math.PI;
  const group = svg.append("g").attr("class", "arrow")
    .classed("blamed", Boolean(from.is_at_fault && to.is_at_fault));
  group.append("path").attr("d", `M${start.x},${start.y}Q${via.x},${via.y} ${end.x},${end.y}`);
  group.append("path").attr({ class: "head", d: "M0,0l-10,-4.5v9z" })
    .attr("transform", `translate(${end.x},${end.y})rotate(${turn})`);
  const more = arrow.waits > 1 ? ` and ${formatCell(arrow.waits - 1, "count")} more` : "";
  const time = arrow.time > 0 ? formatTime(arrow.time) : "";
  const room = Math.max(MIN_ARROW_LENGTH, Math.abs(end.x - start.x)) - 24;
  const text = fitText(arrow.where + more, Math.min(room, MAX_LABEL_WIDTH));
  const label = placeLabel([start, via, end], text.length * LETTER_WIDTH, taken);
  if (label) {
    taken.push(label);
    group.append("text").attr({ x: label.x, y: label.y - 6 }).text(text);
    group.append("text").attr({ x: label.x, y: label.y + 14 }).text(time);
  }
  const verb = from.processes > 1 ? "wait" : "waits";
  addTip(group, () => `${from.label} ${verb} for ${to.label}\n${arrow.where}${more}\n${time}`);
}

function drawWaitGraph(parent, graph) {
  const nodes = graph.nodes.map((node) => {
    const count = node.processes > 8 ? ` (${formatCell(node.processes, "count")})` : "";
    const text = fitText(node.label, MAX_NODE_LETTERS * LETTER_WIDTH) + count;
    return { ...node, text, width: 28 + LETTER_WIDTH * text.length };
  });
  const width = Math.max(480, parent.node().clientWidth);
  const columns = columnsOf(graph);
  const widest = d3.max(nodes, (node) => node.width);
  const isChain = columns && d3.max(columns) * (MIN_ARROW_LENGTH + widest) + widest <= width;
  const height = isChain ? placeInColumns(nodes, columns, width)
    : placeOnRing(nodes, graph.arrows, width);
  const svg = parent.append("svg").attr({ width, height });
  const taken = [...nodes];
  for (const arrow of graph.arrows) {
    const isMutual = graph.arrows.some(({ from, to }) => from === arrow.to && to === arrow.from);
    const bend = isMutual ? ARROW_BEND * 1.4 : isChain ? 0 : ARROW_BEND / 2;
    drawArrow(svg, arrow, [nodes[arrow.from], nodes[arrow.to]], bend, taken);
  }
  const groups = svg.selectAll(".node").data(nodes).enter().append("g").attr("class", "node")
    .classed("blamed", (node) => node.is_at_fault)
    .attr("transform", ({ x, y }) => `translate(${x},${y})`);
  groups.append("rect").attr({ y: -NODE_HEIGHT / 2, height: NODE_HEIGHT, rx: NODE_HEIGHT / 2 })
    .attr({ x: (node) => -node.width / 2, width: (node) => node.width });
  groups.append("text").attr("dy", "0.35em").text((node) => node.text);
  addTip(groups, (node) => node.label);
  addHint(parent, "An arrow points from those who wait to those they wait for." +
    (nodes.some((node) => node.is_at_fault) ? " Those at fault are red." : ""));
}
