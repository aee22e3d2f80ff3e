"use strict";
const { nodes, tables, diff } = JSON.parse(document.getElementById("data").textContent);
const VERDICTS = { a_better: "A is better", b_better: "B is better" };
const SVG = new Set(["svg", "g", "rect", "path", "text", "line", "circle", "title"]);

// Strings become text nodes, so nothing from the data is ever parsed as markup.
function make(tag, attributes, ...children) {
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(2)) if (child != null && child !== false) element.append(child);
  return element;
}
const digits = (value) => (value == null ? "" : String(Number(value.toPrecision(4))));
const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(1);
const clipped = (text, most) => (text.length > most ? "…" + text.slice(1 - most) : text);
function size(bytes) {
  const unit = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return bytes == null ? "" : `${digits(bytes / 1024 ** unit)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}
function table(headings, rows) {
  return make("div", { class: "scroll" }, make("table", {}, make("tr", {}, headings.map((text) => make("th", {}, text))), rows));
}
const cells = (values) => values.map((value) => make("td", {}, String(value ?? "")));

// Each element that stands for a record, so that selecting one can light up its inputs.
const marks = nodes.map(() => []);
let selected = null;
function select(index) {
  selected = index === selected ? null : index;
  const lit = new Set(selected == null ? [] : [selected]);
  for (const at of lit) nodes[at].inputs.forEach((input) => lit.add(input));
  marks.forEach((elements, at) => elements.forEach((element) => element.classList.toggle("lit", lit.has(at))));
  document.body.classList.toggle("selected", selected != null);
}
function standsFor(index, element) {
  if (index == null) return element;
  marks[index].push(element);
  element.setAttribute("tabindex", 0);
  element.addEventListener("click", () => select(index));
  element.addEventListener("keydown", (event) => event.key === "Enter" && element.tagName !== "SUMMARY" && select(index));
  return element;
}

function lineage() {
  const [width, height, across, down] = [190, 34, 236, 42];
  const isShown = (node) => !["verify", "review", "complete", "golden_check", "waive"].includes(node.operation);
  const [places, heights] = [[], []];
  // Records come before their inputs, so going backwards places every input first.
  for (let at = nodes.length - 1; at >= 0; at--) {
    if (!isShown(nodes[at])) continue;
    const inputs = nodes[at].inputs.map((input) => places[input]).filter(Boolean);
    const column = Math.max(-1, ...inputs.map((place) => place.column)) + 1;
    const row = Math.max(heights[column] ?? 0, inputs.length ? Math.min(...inputs.map((place) => place.row)) : 0);
    [places[at], heights[column]] = [{ column, row, x: 10 + column * across, y: 10 + row * down }, row + 1];
  }
  // A battery that scored hundreds of builds would bury the graph, so its edges show only when lit.
  const [edges, boxes, uses, mostUses] = [[], [], nodes.map(() => 0), 40];
  places.forEach((_, at) => nodes[at].inputs.forEach((input) => uses[input]++));
  places.forEach(({ x, y }, at) => {
    const node = nodes[at];
    for (const input of node.inputs.filter((input) => places[input] && !(node.duel && node.subjects.includes(input)))) {
      const [fromX, fromY, toY] = [places[input].x + width, places[input].y + height / 2, y + height / 2];
      const isCrowded = uses[input] > mostUses && input !== node.inputs[0];
      edges.push(make("path", { class: isCrowded ? "edge crowded" : "edge", d: `M${fromX} ${fromY}C${x - 20} ${fromY} ${x - 26} ${toY} ${x} ${toY}` }));
      marks[at].push(edges.at(-1));
    }
    const label = node.duel ? VERDICTS[node.duel.verdict] ?? node.duel.verdict : clipped(node.name, 24);
    const box = make(
      "g",
      { class: ["FAIL", "QUARANTINE"].includes(node.status) ? "node bad" : "node", transform: `translate(${x} ${y})` },
      make("title", {}, node.headline),
      make("rect", { width, height, rx: node.subjects.length ? 16 : 4 }),
      make("text", { x: 11, y: 15 }, label),
      make("text", { x: 11, y: 28, class: "faint" }, `${node.operation} ${node.id.slice(0, 8)}`),
    );
    boxes.push(standsFor(at, box));
  });
  const frame = { width: heights.length * across, height: 12 + Math.max(0, ...heights) * down };
  return make("div", { class: "scroll graph" }, make("svg", frame, edges, boxes));
}

function chart(rows) {
  const isText = rows[0].row.n == null;
  const hasKld = rows[0].row.kld != null;
  const score = (row) => (isText ? (hasKld ? row.kld : row.ppl) : (100 * row.passed) / row.n);
  const shown = rows.filter(({ row }) => row.size != null && row.tier != null && (!isText || score(row) > 1e-7));
  if (shown.length < 2) return null;
  const [height, unheight] = isText ? [Math.log10, (value) => 10 ** value] : [(value) => value, (value) => value];
  function axis(values, from, to) {
    const [least, most] = [Math.min(...values), Math.max(...values)];
    const margin = (most - least || Math.abs(most) || 1) * 0.08;
    const place = (value) => from + ((to - from) * (value - least + margin)) / (most - least + 2 * margin);
    return { place, ticks: [...new Set([0, 1, 2, 3, 4].map((step) => least + ((most - least) * step) / 4))] };
  }
  const x = axis(shown.map(({ row }) => row.size), 64, 690);
  const y = axis(shown.flatMap(({ row }) => row.interval ?? [height(score(row))]), 226, 20);
  const at = (row) => [x.place(row.size), y.place(height(score(row)))];
  const frontier = shown.filter(({ row }) => row.frontier).map(({ row }) => at(row)).sort((a, b) => a[0] - b[0]);
  function point({ row, node }) {
    const [cx, cy] = at(row);
    const whisker = row.interval && shown.length <= 100 && make("line", { x1: cx, x2: cx, y1: y.place(row.interval[0]), y2: y.place(row.interval[1]) });
    const title = make("title", {}, `${row.name}: ${digits(score(row))}, ${size(row.size)}`);
    return standsFor(node, make("g", { class: row.frontier ? "point best" : "point" }, title, whisker, make("circle", { cx, cy, r: shown.length > 100 ? 2.5 : 4 })));
  }
  const name = isText ? `${hasKld ? "KLD" : "PPL"}, on a log scale` : "Tasks passed, in percent";
  return make(
    "svg",
    { class: "chart", viewBox: "0 0 700 252", role: "img", "aria-label": `${name}, against size` },
    make("text", { x: 0, y: 11, class: "faint" }, `${name}, against size. The dashed line is the frontier.`),
    y.ticks.map((tick) => [
      make("line", { class: "grid", x1: 64, x2: 690, y1: y.place(tick), y2: y.place(tick) }),
      make("text", { class: "faint", x: 58, y: y.place(tick) + 4, "text-anchor": "end" }, String(Number(unheight(tick).toPrecision(3)))),
    ]),
    x.ticks.map((tick) => make("text", { class: "faint", x: x.place(tick), y: 246, "text-anchor": "middle" }, size(tick))),
    make("path", { class: "frontier", d: frontier.map(([cx, cy], step) => (step ? `H${cx}V${cy}` : `M${cx} ${cy}`)).join("") }),
    shown.map(point),
  );
}

function standings({ title, rows }) {
  const columns = [
    ["tier", (row) => row.tier ?? "not ranked"],
    ["build", (row) => row.name],
    ["size", (row) => size(row.size) + (row.frontier ? " ★" : "")],
    ["passed", (row) => row.n && `${digits(row.passed)} of ${row.n}`],
    ["95% interval", (row) => row.interval?.map((end) => end.toFixed(1) + "%").join(" to ")],
    ["strict", (row) => digits(row.strict)],
    ["PPL", (row) => digits(row.ppl)],
    ["KLD", (row) => digits(row.kld)],
    ["status", (row) => row.status],
    ["identity", (row) => row.identity],
  ].filter(([, value]) => rows.some(({ row }) => value(row)));
  const line = ({ row, node }, at) =>
    standsFor(node, make("tr", { class: rows[at - 1]?.row.tier === row.tier ? "" : "tier" }, cells(columns.map(([, value]) => value(row)))));
  return [make("h3", {}, title), table(columns.map(([heading]) => heading), rows.map(line)), chart(rows)];
}

function duel(node, index) {
  const { columns, signals, flips } = node.duel;
  const [a, b] = node.subjects.map((at) => nodes[at].name);
  const range = (ends, show) => ends?.map(show).join(" to ");
  const rows = [
    ...signals.map((signal) => [signal.name.toUpperCase(), digits(signal.a), digits(signal.b), range(signal.interval, digits), "", ""]),
    ...columns.map((it) => [it.name, `${digits(it.a)} of ${it.n}`, `${digits(it.b)} of ${it.n}`, range(it.interval, signed) + " points", digits(it.p_adjusted), Math.ceil(it.mde) + " tasks"]),
  ];
  const flip = ({ task, winner, completions }) =>
    completions.some((text) => text != null)
      ? make("details", {}, make("summary", {}, `${task}: only ${"AB"[winner]}`), make("div", { class: "answers" }, completions.map((text) => make("pre", {}, text ?? ""))))
      : null;
  const won = (side) => (flips ?? []).filter(({ winner }) => winner === side).map(({ task }) => task);
  const list = (side, total) => total > 0 && make("p", {}, `${"AB"[side]} did better on ${total}: ${won(side).join(", ")}${total > won(side).length ? " …" : ""}`);
  return make(
    "details",
    { class: "duel" },
    standsFor(index, make("summary", {}, node.headline)),
    table(["", `A: ${a}`, `B: ${b}`, "95% interval for A less B", "p", "detectable gap"], rows.map((row) => make("tr", {}, cells(row)))),
    list(0, columns[0].only_a),
    list(1, columns[0].only_b),
    (flips ?? []).map(flip),
  );
}

// A grid with a row for each kind of tensor and a column for each layer.
function tensorMap(kinds, colour, describe) {
  const [left, side, entries] = [210, 20, Object.entries(kinds)];
  const layers = [...new Set(entries.flatMap(([, values]) => Object.keys(values)))].sort((a, b) => (a === "-" ? -1 : b === "-" ? 1 : a - b));
  const columns = new Map(layers.map((layer, at) => [layer, left + at * side]));
  const row = ([kind, values], at) => [
    make("text", { x: left - 8, y: 34 + at * side, "text-anchor": "end" }, clipped(kind, 32)),
    ...Object.entries(values).map(([layer, value]) =>
      make("rect", { x: columns.get(layer), y: 20 + at * side, width: side - 2, height: side - 2, rx: 2, fill: colour(value) }, make("title", {}, `${kind} ${layer}: ${describe(value)}`)),
    ),
  ];
  const headings = layers.map((layer) => make("text", { class: "faint", x: columns.get(layer) + side / 2 - 1, y: 13, "text-anchor": "middle" }, layer));
  return make("div", { class: "scroll" }, make("svg", { width: left + layers.length * side, height: 22 + entries.length * side }, headings, entries.map(row)));
}
const shade = (share) => `oklch(${0.9 - 0.5 * share} 0.14 ${100 + 190 * share})`;
const legend = (entries) => make("div", { class: "legend" }, entries.map(([name, colour]) => make("span", {}, make("i", { style: `background:${colour}` }), name)));

function types(builds) {
  const order = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS IQ4_NL Q4_0 Q4_K Q4_1 Q5_0 Q5_K Q5_1 Q6_K Q8_0 F16 BF16 F32".split(" ");
  const [choice, holder] = [make("select", { "aria-label": "Build" }, builds.map((node) => make("option", {}, node.name))), make("div", {})];
  function draw() {
    const kinds = builds[choice.selectedIndex].types;
    const present = new Set(Object.values(kinds).flatMap(Object.values));
    const used = order.filter((type) => present.has(type));
    const colour = (type) => shade(used.indexOf(type) / Math.max(1, used.length - 1));
    holder.replaceChildren(tensorMap(kinds, colour, String), legend(used.map((type) => [type, colour(type)])));
  }
  choice.addEventListener("change", draw);
  draw();
  return [choice, holder];
}

function heatMap({ a, b, changes }) {
  const most = Object.values(changes).flatMap(Object.values).reduce((most, value) => Math.max(most, value ?? 0), 1e-12);
  const colour = (value) => shade(Math.sqrt((value ?? 0) / most));
  const steps = [0, 0.06, 0.25, 0.56, 1].map((share) => [digits(share * most), colour(share * most)]);
  return [make("p", {}, `How far each tensor of ${b} lies from that of ${a}, relative to its norm.`), tensorMap(changes, colour, digits), legend(steps)];
}

const duels = nodes.map((node, at) => node.duel && duel(node, at)).filter(Boolean);
const builds = nodes.filter((node) => node.types).sort((a, b) => a.name.localeCompare(b.name));
const section = (title, note, content) => make("section", {}, make("h2", {}, title), note && make("p", {}, note), content || make("p", {}, "There are none yet."));
document.body.append(
  make("h1", {}, "Model builds"),
  make("p", {}, "Select a verdict, a score or a build to light up all that it rests on."),
  section("Lineage", null, nodes.length > 0 && lineage()),
  section("Duels", "Only tasks decide a duel. PPL and KLD are shown beside them.", duels.length > 0 && duels),
  section("Standings", "An order is not a verdict. No build in a tier is significantly worse than its first, and ★ marks those that nothing smaller matches.", tables.length > 0 && tables.map(standings)),
  section("Types", null, builds.length > 0 && types(builds)),
  section("Difference", null, diff && heatMap(diff)),
);
