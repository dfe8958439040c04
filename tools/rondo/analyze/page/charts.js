// Where the time went.

const PARTS = [
  {
    label: "computation alone",
    colour: "var(--computation)",
    of: (step) => step.computation_ns - step.overlap_ns,
  },
  { label: "overlap", colour: "var(--overlap)", of: (step) => step.overlap_ns },
  {
    label: "exposed communication",
    colour: "var(--communication)",
    of: (step) => step.communication_ns - step.overlap_ns,
  },
  { label: "copies", colour: "var(--copies)", of: (step) => step.copies_ns },
  { label: "waiting for the host", colour: "var(--host)", of: (step) => step.host_wait_ns },
  { label: "idle", colour: "var(--others)", of: (step) => step.idle_ns },
];
const SERIES_COLOURS = ["#3b7dd8", "#f0a030", "#2fa88c", "#d1453b", "#8e63ce", "#8a6d4b"];
const MOST_BARS = 128;

function showHeader() {
  const formats = [...new Set(report.ranks.map((rank) => rank.format))].join(", ");
  const steps = largest(report.ranks.map((rank) => rank.steps.length));
  const facts = [plural(report.ranks.length, "rank"), plural(steps, "step"), formats];
  byId("summary").append(facts.join(", "));
  byId("findings").append(...report.findings.map((text) => html("li", {}, text)));
  const warnings = byId("warnings");
  warnings.hidden = report.warnings.length === 0;
  warnings.querySelector("summary").append(plural(report.warnings.length, "warning"));
  report.warnings.forEach((text) => warnings.querySelector("ul").append(html("li", {}, text)));
}

// A chart with a labelled grid from 0 up. `y` maps a value to its height.
function chartFrame(width, height, top, textOf, label) {
  const floor = height - 36;
  const y = (value) => floor - (value / top) * (floor - 10);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });
  for (const value of ticks(0, top, 5)) {
    chart.append(
      svg("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, textOf(value)),
    );
  }
  const caption = (x, line, text) =>
    chart.append(svg("text", { x, y: floor + 15 * line, "text-anchor": "middle" }, text));
  return { chart, y, caption };
}

function stackedBar({ rank, step }, x, width, y) {
  const bar = svg("g", { class: "bar" });
  let below = 0;
  for (const part of PARTS) {
    const above = below + part.of(step);
    const shape = { x, width, y: y(above), height: y(below) - y(above), fill: part.colour };
    bar.append(svg("rect", shape));
    below = above;
  }
  const title = `Rank ${rank}, step ${shorten(step.step, 80)}: ${timeText(step.step_ns)}`;
  const lines = PARTS.map((part) => `${part.label}: ${timeText(part.of(step))}`);
  return withTip(bar, () => [title, ...lines].join("\n"));
}

function stepChart(groups, width) {
  const top = largest(groups.flatMap(({ bars }) => bars.map(({ step }) => step.step_ns))) || 1;
  const { chart, y, caption } = chartFrame(width, 230, top, timeText, "Time by step and rank");
  const groupWidth = (width - LEFT) / groups.length;
  const captionEvery = Math.ceil(80 / groupWidth);
  groups.forEach(({ label, bars }, index) => {
    const pitch = Math.min(64, (0.85 * groupWidth) / bars.length);
    const middle = LEFT + (index + 0.5) * groupWidth;
    bars.forEach((bar, position) => {
      const x = middle + (position - bars.length / 2) * pitch;
      chart.append(stackedBar(bar, x + 0.06 * pitch, 0.88 * pitch, y));
      if (position % labelEvery(pitch, 22) === 0 && groupWidth > 22 * Math.min(bars.length, 4)) {
        caption(x + pitch / 2, 1, pitch > 48 ? `rank ${bar.rank}` : `${bar.rank}`);
      }
    });
    if (index % captionEvery === 0) {
      caption(middle, 2, `step ${shorten(label, 10)}`);
    }
  });
  return chart;
}

function showSteps(section) {
  const barsByLabel = new Map();
  for (const { rank, steps } of report.ranks) {
    for (const step of steps) {
      barsByLabel.set(step.step, barsByLabel.get(step.step) ?? []);
      barsByLabel.get(step.step).push({ rank, step });
    }
  }
  const groups = [...barsByLabel].map(([label, bars]) => ({ label, bars }));
  groups.sort((a, b) => a.label - b.label || 0);
  const controls = legend(PARTS);
  const holder = html("div");
  section.append(controls, holder);
  const perPage = Math.ceil(MOST_BARS / report.ranks.length);
  paginate(controls, groups, perPage, "steps", ({ label }) => label, (page) =>
    holder.replaceChildren(stepChart(page, Math.max(holder.clientWidth, 480))),
  );
}

// The ranks with the highest scores, in their own order.
function leading(ranks, count, scoreOf) {
  const best = [...ranks].sort((a, b) => scoreOf(b) - scoreOf(a)).slice(0, count);
  return best.sort((a, b) => a.rank - b.rank);
}

function showWaits(section) {
  const matched = report.ranks.filter((rank) => rank.matched_calls > 0);
  if (matched.length === 0) {
    section.append(note("This takes the same collectives in the traces of two or more ranks."));
    return;
  }
  const blamed = new Set(matched.flatMap((waiter) => waiter.waits_for.map(({ rank }) => rank)));
  const awaited = matched.filter(({ rank }) => blamed.has(rank));
  const culprits = leading(awaited, 6, (rank) => rank.delay_ns);
  const waitOf = (waiter, culprit) =>
    waiter.waits_for.find(({ rank }) => rank === culprit.rank)?.wait_ns ?? 0;
  const shownWait = (waiter) => largest(culprits.map((culprit) => waitOf(waiter, culprit)));
  const waiters = leading(matched, 16, shownWait);
  const longest = largest(waiters.flatMap((one) => culprits.map((other) => waitOf(one, other))));
  const cell = (waiter, culprit) => {
    const wait = waitOf(waiter, culprit);
    const style = `background: rgb(209 69 59 / ${wait && (0.7 * wait) / longest})`;
    return html("td", { style }, wait ? timeText(wait) : "");
  };
  const row = (heading, cells) => html("tr", {}, html("th", {}, heading), ...cells);
  const table = html(
    "table",
    { class: "matrix" },
    row("waits for", culprits.map(({ rank }) => html("th", {}, `rank ${rank}`))),
    ...waiters.map((one) => row(`rank ${one.rank}`, culprits.map((other) => cell(one, other)))),
  );
  section.append(note("How long each row's rank waited for the column's rank to arrive."), table);
  if (waiters.length < matched.length || culprits.length < blamed.size) {
    section.append(note("Shown are the ranks that waited most, and those that delayed most."));
  }
}

function showBandwidth(section) {
  const hasBus = report.collectives.some((row) => row.busbw_gb_per_s);
  const valueOf = (row) => (hasBus ? row.busbw_gb_per_s : row.algbw_gb_per_s);
  const rows = report.collectives.filter(valueOf);
  if (rows.length === 0) {
    section.append(note("The trace has no sizes. PyTorch adds them with record_shapes=True."));
    return;
  }
  const labelOf = (row) => row.kind + (row.group_size ? `, ${plural(row.group_size, "rank")}` : "");
  const series = [...new Set(rows.map(labelOf))].map((label, index) => ({
    label,
    colour: SERIES_COLOURS[index % SERIES_COLOURS.length],
  }));
  const powers = rows.map((row) => Math.log2(row.bytes));
  const [least, most] = [Math.floor(smallest(powers) - 0.2), Math.ceil(largest(powers) + 0.2)];
  const width = 560;
  const x = (power) => LEFT + 16 + ((power - least) / (most - least)) * (width - LEFT - 46);
  const title = `${hasBus ? "Bus" : "Algorithm"} bandwidth in GB/s, without waiting`;
  const top = 1.1 * largest(rows.map(valueOf));
  const { chart, y, caption } = chartFrame(width, 200, top, threeDigits, title);
  for (let power = least; power <= most; power += Math.ceil((most - least) / 7)) {
    caption(x(power), 1, sizeText(2 ** power));
  }
  for (const { label, colour } of series) {
    const own = rows.filter((row) => labelOf(row) === label);
    const places = own.map((row) => [x(Math.log2(row.bytes)), y(valueOf(row))]);
    chart.append(svg("polyline", { points: places.join(" "), fill: "none", stroke: colour }));
    own.forEach((row, index) => {
      const dot = svg("circle", { cx: places[index][0], cy: places[index][1], r: 4, fill: colour });
      const facts = `${sizeText(row.bytes)}, ${plural(row.calls, "call")}`;
      chart.append(withTip(dot, () => `${label}\n${facts}\n${threeDigits(valueOf(row))} GB/s`));
    });
  }
  section.append(note(`${title}.`), legend(series), chart);
}

function showTables() {
  const known = (value, textOf) => (value === null ? "–" : textOf(value));
  const mostExposedFirst = (a, b) => b.exposed_ns - a.exposed_ns;
  showTable(byId("ranks"), report.ranks, [
    ["rank", ({ rank }) => rank],
    ["steps", ({ all }) => timeText(all.step_ns)],
    ["communication", ({ all }) => timeText(all.communication_ns)],
    ["computation", ({ all }) => timeText(all.computation_ns)],
    ["overlap", ({ all }) => timeText(all.overlap_ns)],
    ["copies", ({ all }) => timeText(all.copies_ns)],
    ["host wait", ({ all }) => timeText(all.host_wait_ns)],
    ["idle", ({ all }) => timeText(all.idle_ns)],
    ["transferring", (rank) => (rank.matched_calls ? timeText(rank.transfer_ns) : "–")],
    ["waiting", (rank) => (rank.matched_calls ? timeText(rank.wait_ns) : "–")],
    ["delay", (rank) => (rank.matched_calls ? timeText(rank.delay_ns) : "–")],
    ["source", ({ source }) => source, "text"],
  ]);
  const exposures = report.groups.flatMap((group) => group.kinds.map((row) => ({ group, ...row })));
  showTable(byId("groups"), exposures.sort(mostExposedFirst), [
    ["group", ({ group }) => shorten(group.name ?? "unnamed", 60), "text"],
    ["ranks", ({ group }) => listText(group.ranks), "text"],
    ["kind", (row) => row.kind, "text"],
    ["calls", (row) => row.calls],
    ["time", (row) => timeText(row.time_ns)],
    ["waiting", (row) => timeText(row.wait_ns)],
    ["exposed", (row) => timeText(row.exposed_ns)],
  ]);
  showTable(byId("collectives"), [...report.collectives].sort(mostExposedFirst), [
    ["kind", (row) => row.kind, "text"],
    ["size", (row) => known(row.bytes, sizeText)],
    ["ranks", (row) => known(row.group_size, String)],
    ["calls", (row) => row.calls],
    ["time", (row) => timeText(row.time_ns)],
    ["transferring", (row) => timeText(row.transfer_ns)],
    ["exposed", (row) => timeText(row.exposed_ns)],
    ["algorithm GB/s", (row) => known(row.algbw_gb_per_s, threeDigits)],
    ["bus GB/s", (row) => known(row.busbw_gb_per_s, threeDigits)],
  ]);
  const phases = report.ranks.flatMap(({ rank, phases }) =>
    phases.map((phase) => ({ rank, ...phase })),
  );
  showTable(byId("phases"), phases, [
    ["rank", (row) => row.rank],
    ["phase", (row) => shorten(row.name, 80), "text"],
    ["spans", (row) => row.spans],
    ["busy", (row) => timeText(row.busy_ns)],
    ["added up", (row) => timeText(row.total_ns)],
  ]);
}

showHeader();
showSteps(byId("steps"));
showWaits(byId("waits"));
showBandwidth(byId("bandwidth"));
showTables();

