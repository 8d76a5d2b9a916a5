// What every report shares: elements, units, the tooltip and the theme.
//
// Text from the input reaches the page only as text nodes and on canvases. Nothing here parses markup.

const DATA = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "tone") node.style.setProperty("--tone", `var(--${value})`);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const key = (tone, label) => el("span", { class: "key", tone }, label);
const row = (...children) => el("div", { class: "row" }, children);
const hint = (text) => el("p", { class: "hint" }, text);
const list = (items) => el("ul", {}, items.map((item) => el("li", {}, item)));
const card = (label, figure, ...details) =>
  el("div", { class: "card" }, label, el("strong", {}, figure),
    details.map((detail) => detail && el("div", { class: "muted" }, detail)));
const panel = (title, tools, ...children) =>
  el("section", { class: "panel" }, row(el("h2", { class: "grow" }, title), tools), children);
const select = (label, options, onChoice) =>
  el("select", { "aria-label": label, onchange: (event) => onChoice(event.target.selectedIndex) },
    options.map((option) => el("option", {}, option)));

/** `columns` are pairs of a heading and a class. `attributes` gives those of the row at an index. */
function table(columns, rows, attributes = () => ({})) {
  const cells = (tag, values) => values.map((value, at) => el(tag, { class: columns[at][1] ?? "" }, value));
  return el("div", { class: "scroll" }, el("table", {},
    el("thead", {}, el("tr", {}, cells("th", columns.map(([heading]) => heading)))),
    el("tbody", {}, rows.map((values, at) => el("tr", attributes(at), cells("td", values))))));
}

/** `parts` are pairs of a tone and a share of the whole width. */
const bar = (parts) =>
  el("div", { class: "bar" }, parts.map(([tone, share]) => {
    const part = el("span", { tone });
    part.style.width = `${100 * (share || 0)}%`;
    return part;
  }));

const SIZE_UNITS = [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]];
const TIME_UNITS = [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];
const unitOf = (units, value) => units.find(([, scale]) => value >= scale) ?? units.at(-1);
const count = (number) => Math.round(number).toLocaleString("en-US");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function amount(units, value) {
  const [unit, scale] = unitOf(units, value);
  return `${(value / scale).toFixed(scale === 1 ? 0 : 2)} ${unit}`;
}

const size = (bytes) => amount(SIZE_UNITS, bytes);
const duration = (nanoseconds) => amount(TIME_UNITS, nanoseconds);

function rankList(ranks) {
  const runs = [];
  for (const rank of ranks) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  const shown = runs.slice(0, 12).map(([first, last]) => (first === last ? first : `${first}–${last}`));
  return `${ranks.length === 1 ? "rank" : "ranks"} ${shown.join(", ")}${runs.length > 12 ? ", …" : ""}`;
}

/** How many of the ascending `values` are at most `limit`. */
function countUpTo(values, limit) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (values[middle] <= limit) low = middle + 1;
    else high = middle;
  }
  return low;
}

const tip = el("div", { id: "tip", role: "tooltip", hidden: "" });

/** A line is a pair of a label and a figure, or anything else across the whole width. No lines hide it. */
function showTip(event, lines) {
  tip.hidden = !lines?.length;
  if (tip.hidden) return;
  const cells = (line) => Array.isArray(line)
    ? [el("div", {}, line[0]), el("div", { class: "number" }, line[1])]
    : el("div", { class: "wide" }, line);
  tip.replaceChildren(...lines.filter(Boolean).flatMap(cells));
  tip.style.left = "0";
  const beside = (at, length, room) => Math.max(4, at + length + 24 < room ? at + 16 : at - length - 16);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

const palette = new Map();

/** A colour of the theme, in a form that a canvas takes. */
function colour(tone) {
  if (!palette.has(tone)) {
    const probe = document.body.appendChild(el("span", { class: "toned", tone }));
    palette.set(tone, getComputedStyle(probe).color);
    probe.remove();
  }
  return palette.get(tone);
}

function repaint() {
  palette.clear();
  for (const canvas of document.querySelectorAll("canvas")) canvas.dispatchEvent(new Event("repaint"));
}

function showPage(subtitle, tools, ...content) {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.addEventListener("change", repaint);
  const switchTheme = () => {
    const { dataset } = document.documentElement;
    dataset.theme = (dataset.theme ? dataset.theme === "dark" : prefersDark.matches) ? "light" : "dark";
    repaint();
  };
  document.title = `${DATA.subject} · clearway ${DATA.command}`;
  const heading = el("div", { class: "grow" }, el("h1", {}, DATA.subject), el("p", { class: "muted" }, subtitle));
  const header = el("header", { class: "row" }, heading, tools, el("button", { onclick: switchTheme }, "Light / dark"));
  const footer = el("footer", { class: "hint" }, `Written by clearway ${DATA.command}, version ${DATA.version}.`);
  document.body.append(el("main", { class: "stack" }, header, content, footer), tip);
}
