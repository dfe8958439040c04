// What the charts share. Strings enter the page only as text nodes, never as markup.

const LEFT = 62; // the room for the labels of a chart
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report-data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const smallest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity);
const shorten = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);
const plural = (count, word) => `${count} ${word}${count === 1 ? "" : "s"}`;
const note = (text) => html("p", { class: "note" }, text);
const threeDigits = (value) => String(Number(value.toPrecision(3)));

// Labels of this width fit on every so many items, which is a power of two.
const labelEvery = (pitch, width) => 2 ** Math.max(0, Math.ceil(Math.log2(width / pitch)));

// As "0, 1, 4–7", cut short if it is long.
function listText(items) {
  const runs = [];
  for (const item of items) {
    if (runs.length > 0 && Number(item) === Number(runs.at(-1).at(-1)) + 1) {
      runs.at(-1)[1] = item;
    } else {
      runs.push([item]);
    }
  }
  return shorten(runs.map((run) => run.join("–")).join(", "), 60);
}

function inUnits(value, units, ratio) {
  let unit = 0;
  for (; value >= ratio && unit < units.length - 1; unit++) {
    value /= ratio;
  }
  return `${threeDigits(value)} ${units[unit]}`;
}

const timeText = (nanoseconds) => inUnits(nanoseconds, ["ns", "µs", "ms", "s"], 1000);
const sizeText = (bytes) => inUnits(bytes, ["B", "KiB", "MiB", "GiB", "TiB"], 1024);

// Round values that cut a range into about `count` parts.
function ticks(from, to, count) {
  const rough = (to - from) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const spacing = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(from / spacing);
  const length = Math.floor(to / spacing) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * spacing);
}

function showTip(event, text) {
  const tip = byId("tip");
  tip.hidden = !text;
  tip.textContent = text;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

function withTip(node, textAt) {
  node.addEventListener("pointermove", (event) => showTip(event, textAt(event)));
  node.addEventListener("pointerleave", (event) => showTip(event, ""));
  return node;
}

function legend(entries) {
  const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });
  const items = entries.map(({ label, colour }) => html("span", {}, swatch(colour), label));
  return html("div", { class: "controls" }, ...items);
}

// Calls show with a page of the items. Where there are several, adds a menu of them to `controls`.
// It starts with the page that holds the item at `shown`.
function paginate(controls, items, perPage, noun, labelOf, show, shown = 0) {
  const first = shown - (shown % perPage);
  const page = (start) => items.slice(start, start + perPage);
  if (items.length > perPage) {
    const menu = html("select", { "aria-label": noun });
    for (let start = 0; start < items.length; start += perPage) {
      const ends = [0, -1].map((index) => shorten(`${labelOf(page(start).at(index))}`, 20));
      menu.append(html("option", { value: start }, `${noun} ${[...new Set(ends)].join(" to ")}`));
    }
    menu.value = first;
    menu.addEventListener("change", () => show(page(Number(menu.value))));
    controls.append(menu);
  }
  show(page(first));
}

// A column is [heading, function of a row, optional class].
function showTable(section, rows, columns) {
  const controls = html("div", { class: "controls" });
  const table = html("table");
  const line = (tag, textOf) => {
    const cells = columns.map((column) => html(tag, { class: column[2] ?? "" }, textOf(column)));
    return html("tr", {}, ...cells);
  };
  const numbered = rows.map((row, index) => ({ row, number: index + 1 }));
  paginate(controls, numbered, 16, "rows", ({ number }) => number, (page) => {
    const lines = page.map(({ row }) => line("td", (column) => column[1](row)));
    table.replaceChildren(line("th", (column) => column[0]), ...lines);
  });
  section.hidden = rows.length === 0;
  section.append(controls, table);
}

