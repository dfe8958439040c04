// The zoomable timeline. A track is a flat list of start, length and name, sorted by start and end.

const TRACKS = [
  { label: "step", variable: "--others", top: 0, height: 14 },
  { label: "computation", variable: "--computation", top: 16, height: 16 },
  { label: "communication", variable: "--communication", top: 34, height: 16 },
  { label: "waiting for the last rank", variable: "--waiting", top: 46, height: 4 },
];
const RANK_HEIGHT = 60;
const AXIS_HEIGHT = 22;
const NARROWEST_VIEW = 100;

class Timeline {
  constructor(section, data) {
    this.names = data.names;
    this.readout = html("span", { id: "view", class: "note" });
    this.canvas = html("canvas", { tabindex: 0, role: "img", "aria-label": "Timeline" });
    const tracks = data.ranks.flat().filter((track) => track.length > 0);
    this.first = tracks.length ? smallest(tracks.map((track) => track[0])) : 0;
    const last = largest(tracks.map((track) => track.at(-3) + track.at(-2)));
    this.whole = Math.max(last - this.first, NARROWEST_VIEW);
    this.from = this.first;
    this.length = this.whole;

    const entries = TRACKS.map(({ label, variable }) => ({ label, colour: `var(${variable})` }));
    const controls = legend(entries);
    const button = (id, label, action) => {
      const node = html("button", { id }, label);
      node.addEventListener("click", action);
      return node;
    };
    controls.append(
      button("zoom-in", "Zoom in", () => this.zoom(0.5, 0.5)),
      button("zoom-out", "Zoom out", () => this.zoom(2, 0.5)),
      button("zoom-reset", "Show all", () => this.view(this.first, this.whole)),
      this.readout,
    );
    const help = note("Scroll to zoom, and drag to move; or use the arrow keys.");
    section.append(controls, this.canvas, help);
    const ranks = data.ranks.map((own, index) => ({ rank: report.ranks[index].rank, tracks: own }));
    const worst = ranks.findIndex(({ rank }) => rank === report.stragglers[0]?.rank);
    const show = (page) => {
      this.ranks = page;
      this.view(this.from, this.length);
    };
    paginate(controls, ranks, 16, "ranks", ({ rank }) => rank, show, Math.max(worst, 0));
    this.listen();
  }

  get width() {
    return Math.max(this.canvas.clientWidth - LEFT, 1);
  }

  x(time) {
    return LEFT + ((time - this.from) / this.length) * this.width;
  }

  fractionAt(event) {
    return (event.clientX - this.canvas.getBoundingClientRect().left - LEFT) / this.width;
  }

  view(from, length) {
    this.length = length;
    this.from = Math.max(this.first, Math.min(from, this.first + this.whole - length));
    this.readout.textContent = `${timeText(length)} from ${timeText(this.from - this.first)}`;
    this.draw();
  }

  // Keeps the time at `fraction` of the width in its place.
  zoom(factor, fraction) {
    const length = Math.max(NARROWEST_VIEW, Math.min(this.length * factor, this.whole));
    this.view(this.from + fraction * (this.length - length), length);
  }

  pan(fraction) {
    this.view(this.from + fraction * this.length, this.length);
  }

  listen() {
    const { canvas } = this;
    let dragged = null;
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.pan(event.deltaX / this.width);
      this.zoom(2 ** (event.deltaY / 250), this.fractionAt(event));
    }, { passive: false });
    canvas.addEventListener("pointerdown", (event) => (dragged = event.clientX));
    addEventListener("pointermove", (event) => {
      dragged = event.buttons ? dragged : null;
      if (dragged !== null) {
        this.pan((dragged - event.clientX) / this.width);
        dragged = event.clientX;
      }
    });
    canvas.addEventListener("keydown", (event) => {
      const action = {
        ArrowLeft: () => this.pan(-0.2),
        ArrowRight: () => this.pan(0.2),
        ArrowUp: () => this.zoom(0.5, 0.5),
        ArrowDown: () => this.zoom(2, 0.5),
      }[event.key];
      if (action) {
        event.preventDefault();
        action();
      }
    });
    addEventListener("resize", () => this.draw());
    withTip(canvas, (event) => this.describe(event));
  }

  // The position in the track of the first bar that ends after `time`.
  static firstAfter(track, time) {
    let [low, high] = [0, track.length / 3];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (track[3 * middle] + track[3 * middle + 1] < time) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return 3 * low;
  }

  nameOf(number) {
    return number < 0 ? "several, joined to keep the page small" : shorten(this.names[number], 300);
  }

  describe(event) {
    const y = event.clientY - this.canvas.getBoundingClientRect().top - AXIS_HEIGHT;
    const row = this.ranks[Math.floor(y / RANK_HEIGHT)];
    const time = this.from + this.fractionAt(event) * this.length;
    const pixel = this.length / this.width;
    const lines = TRACKS.flatMap(({ label, top, height }, index) => {
      const track = row?.tracks[index] ?? [];
      const at = Timeline.firstAfter(track, time - pixel);
      const depth = (y % RANK_HEIGHT) - top;
      const isHit = depth >= 0 && depth < height && track[at] <= time + pixel;
      return isHit ? [`${label}, ${timeText(track[at + 1])}: ${this.nameOf(track[at + 2])}`] : [];
    });
    return lines.join("\n");
  }

  drawTrack(context, track, { variable, top, height }, y, colourOf) {
    const right = LEFT + this.width;
    const colour = colourOf(variable);
    const ink = variable === "--others" ? colourOf("--ink") : "#10151d";
    let painted = LEFT;
    const until = this.from + this.length;
    for (let at = Timeline.firstAfter(track, this.from); track[at] < until; at += 3) {
      const start = Math.max(this.x(track[at]), painted);
      const end = Math.min(this.x(track[at] + track[at + 1]), right);
      if (end < painted) {
        continue;
      }
      const width = end - start > 4 ? end - start - 1 : Math.max(end - start, 0.5);
      painted = Math.max(end, start + width);
      context.fillStyle = colour;
      context.fillRect(start, y + top, width, height);
      if (width > 36 && height > 10) {
        const text = (variable === "--others" ? "step " : "") + this.nameOf(track[at + 2]);
        context.fillStyle = ink;
        const fitting = shorten(text, Math.floor(width / 7) - 1);
        context.fillText(fitting, start + 3, y + top + 11, width - 4);
      }
    }
  }

  draw() {
    const { canvas } = this;
    const style = getComputedStyle(canvas);
    const colourOf = (variable) => style.getPropertyValue(variable);
    const height = AXIS_HEIGHT + this.ranks.length * RANK_HEIGHT;
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui, sans-serif";

    const shown = this.from - this.first;
    const decimals = Math.max(0, 7 - Math.floor(Math.log10(this.length)));
    for (const time of ticks(shown, shown + this.length, Math.max(this.width / 110, 1))) {
      const x = this.x(this.first + time);
      context.fillStyle = colourOf("--rule");
      context.fillRect(x, 0, 1, height);
      context.fillStyle = colourOf("--faint");
      context.fillText(`${(time / 1e6).toFixed(decimals)} ms`, x + 4, 12);
    }
    this.ranks.forEach(({ rank, tracks }, row) => {
      const y = AXIS_HEIGHT + row * RANK_HEIGHT;
      context.fillStyle = colourOf("--ink");
      context.fillText(`rank ${rank}`, 0, y + 28);
      TRACKS.forEach((look, index) => this.drawTrack(context, tracks[index], look, y, colourOf));
    });
  }
}

new Timeline(byId("timeline"), JSON.parse(byId("timeline-data").textContent));
