// Who holds the job up, why, and what mending it would gain.

const MOST_CELLS = 4096;
const MOST_ROWS = 16;
const lateRanks = new Set([...report.stragglers, ...report.late_arrivals].map(({ rank }) => rank));

// An axis is a list of { noun, label, isCulprit }, and `cellAt` takes an item of each.
function heatMap(columns, rows, cellAt, width) {
  const pitch = Math.min(72, (width - LEFT) / columns.length);
  const rowHeight = 16;
  const height = rowHeight * (rows.length + 1) + 4;
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  chart.setAttribute("aria-label", "Time lost by rank and step");
  const label = (item, attributes, text) =>
    chart.append(svg("text", { ...attributes, class: item.isCulprit ? "culprit" : "" }, text));
  rows.forEach((row, line) => {
    const y = line * rowHeight;
    label(row, { x: LEFT - 6, y: y + 12, "text-anchor": "end" }, `${row.noun} ${row.label}`);
    columns.forEach((column, place) => {
      const cell = cellAt(column, row);
      if (cell) {
        const shape = { x: LEFT + place * pitch, y, width: 0.92 * pitch, height: rowHeight - 1 };
        const fill = `color-mix(in srgb, var(--waiting) ${cell.percent}%, var(--rule))`;
        const node = svg("rect", { ...shape, class: "cell", style: `fill: ${fill}` });
        chart.append(withTip(node, () => cell.tip));
      }
    });
  });
  const room = 7 * largest(columns.map((column) => column.label.length)) + 8;
  columns.forEach((column, place) => {
    if (place % labelEvery(pitch, room) === 0) {
      const at = { x: LEFT + (place + 0.46) * pitch, y: height - 6, "text-anchor": "middle" };
      label(column, at, pitch > 60 ? `${column.noun} ${column.label}` : column.label);
    }
  });
  chart.append(svg("text", { x: 0, y: height - 6 }, pitch > 60 ? "" : `${columns[0].noun}s`));
  return chart;
}

function showLostTime(section) {
  section.hidden = !report.ranks.some((rank) => rank.lost_ns.some((time) => time > 0));
  if (section.hidden) {
    return;
  }
  const ranks = report.ranks.map(({ rank, steps, lost_ns }) => ({
    noun: "rank",
    label: `${rank}`,
    isCulprit: lateRanks.has(rank),
    byStep: new Map(steps.map((step, index) => [step.step, { step, lost: lost_ns[index] }])),
  }));
  const keys = [...new Set(ranks.flatMap(({ byStep }) => [...byStep.keys()]))];
  keys.sort((a, b) => a - b || 0);
  const steps = keys.map((key) => ({ noun: "step", label: shorten(key, 5), key }));
  // Half a step gives the full colour, so the small losses of a healthy job stay pale.
  const cellOf = (rank, { key }) => {
    const { step, lost } = rank.byStep.get(key) ?? {};
    const percent = step && Math.round(Math.min(100, (200 * lost) / (step.step_ns || 1)));
    const tip = `Rank ${rank.label}, step ${shorten(key, 80)}: lost ${timeText(lost ?? 0)}`;
    return step && { percent, tip };
  };
  const text = "The time that each rank lost against the others. Full red is half a step or more.";
  const controls = html("div", { class: "controls" }, note(text));
  const holder = html("div");
  section.append(controls, holder);
  const hasRanksAcross = ranks.length > MOST_ROWS;
  const perPage = hasRanksAcross ? Math.min(MOST_ROWS, Math.ceil(MOST_CELLS / ranks.length)) : 128;
  paginate(controls, steps, perPage, "steps", ({ key }) => key, (page) => {
    const width = Math.max(holder.clientWidth, 480);
    holder.replaceChildren(
      hasRanksAcross
        ? heatMap(ranks, page, cellOf, width)
        : heatMap(page, ranks, (step, rank) => cellOf(rank, step), width),
    );
  });
}

function activityText({ name, kind }) {
  if (kind === "gap") {
    return name ? `the gap before ${shorten(name, 80)}` : "the gap at the end of the step";
  }
  return (kind === "annotation" ? "the untraced time in " : "") + shorten(name, 80);
}

function showReasons(section) {
  const rowsOf = (list, stepsOf) =>
    list.flatMap((each) =>
      each.reasons.map((reason) => ({ rank: each.rank, steps: stepsOf(each), ...reason })),
    );
  const rows = [
    ...rowsOf(report.stragglers, (straggler) => listText(straggler.late_steps)),
    ...rowsOf(report.late_arrivals, (late) => `only ${shorten(late.step, 20)}`),
  ];
  showTable(section, rows, [
    ["rank", (row) => row.rank],
    ["late in steps", (row) => row.steps, "text"],
    ["what", activityText, "text"],
    ["a step", (row) => timeText(row.time_ns)],
    ["elsewhere", (row) => timeText(row.usual_ns)],
  ]);
}

function showWhatIf(section) {
  const times = report.what_if;
  const rows = [
    ["as recorded", times.step_ns],
    ["without the late ranks", lateRanks.size > 0 ? times.without_stragglers_ns : null],
    ["with all ranks even", times.even_ranks_ns],
    ["without the slow links", report.slow_links.length > 0 ? times.without_slow_links_ns : null],
    ["with communication free", times.free_communication_ns],
  ].filter(([, time]) => time !== null);
  const longest = largest(rows.map(([, time]) => time)) || 1;
  showTable(section, rows.length > 1 ? rows : [], [
    ["", ([name]) => name, "text"],
    ["mean step", ([, time]) => timeText(time)],
    ["", ([, time]) => html("div", { style: `width: ${(100 * time) / longest}%` }), "meter"],
  ]);
  if (times.startup_step !== null) {
    section.append(note("The first step holds the job's start, and is not counted."));
  }
}

showLostTime(byId("lost"));
showReasons(byId("reasons"));
showWhatIf(byId("what-if"));
if (byId("reasons").hidden !== byId("what-if").hidden) {
  [byId("reasons"), byId("what-if")].forEach((section) => section.classList.add("wide"));
}
showTable(byId("links"), report.slow_links, [
  ["from rank", (link) => link.from],
  ["to rank", (link) => link.to],
  ["GB/s", (link) => threeDigits(link.gb_per_s)],
  ["other links' GB/s", (link) => threeDigits(link.others_gb_per_s)],
  ["extra time", (link) => timeText(link.delay_ns)],
]);
