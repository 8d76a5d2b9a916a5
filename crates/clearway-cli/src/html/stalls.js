// Stalls on a timeline: a lane for each rank, with its host's stalls above its collectives.

const STALLS = {
  "device-sync": { tone: "red", title: "Device-wide sync" },
  free: { tone: "orange", title: "Waiting free" },
  "held-up": { tone: "violet", title: "Held up by a flush" },
  "lazy-load": { tone: "yellow", title: "First launch" },
  "start-up": { tone: "green", title: "Start-up" },
  "profiler-sync": { tone: "grey", title: "Profiler's own sync" },
  collective: { tone: "blue", title: "Collective" },
};
const stallKind = (kind) => STALLS[kind] ?? { tone: "grey", title: kind };
const [LANE_PITCH, STALL_HEIGHT, COLLECTIVE_HEIGHT, LANES_PER_PAGE] = [34, 19, 7, 16];

/** A span is its start, its length, and the index of its look: its kind, label, thread and device. */
function eachSpan(numbers, from, to, visit) {
  for (let at = 0; at < numbers.length && numbers[at] <= to; at += 3) {
    if (numbers[at] + numbers[at + 1] >= from) visit(numbers[at], numbers[at + 1], DATA.looks[numbers[at + 2]]);
  }
}

function drawSpans(context, plot, numbers, top, height) {
  const { from, to, left, width } = plot;
  let [lastKind, lastRight] = [null, 0];
  eachSpan(numbers, from, to, (start, length, { kind, label }) => {
    const x = Math.floor(Math.max(plot.x(start), left));
    const right = Math.min(Math.max(Math.round(plot.x(start + length)), x + 2), left + width + 2);
    // Thousands of spans may share a pixel, and painting it once is enough.
    if (kind === lastKind && right <= lastRight) return;
    [lastKind, lastRight] = [kind, right];
    context.fillStyle = colour(stallKind(kind).tone);
    context.fillRect(x, top, right - x, height);
    if (height === STALL_HEIGHT && right - x > 60) {
      context.save();
      context.beginPath();
      context.rect(x, top, right - x - 4, height);
      context.clip();
      context.fillStyle = colour("panel");
      context.fillText(label, x + 5, top + height / 2 + 0.5);
      context.restore();
    }
  });
}

/** The spans under the pointer, the longest first. */
function describeSpans(lane, numbers, value, reach) {
  const found = [];
  eachSpan(numbers, value - reach, value + reach, (start, length, look) => found.push({ start, length, ...look }));
  found.sort((first, second) => second.length - first.length);
  const lines = found.slice(0, 3).flatMap(({ start, length, kind, label, thread, device }) => [
    [key(stallKind(kind).tone, stallKind(kind).title), duration(length)],
    el("span", { class: "mono" }, label),
    el("span", { class: "muted" },
      [`At ${duration(start)}`, thread && `thread ${thread}`, device !== null && `device ${device}`].filter(Boolean).join(", ")),
  ]);
  return found.length > 0 && [el("h3", {}, lane.name), ...lines, found.length > 3 && `and ${count(found.length - 3)} more here`];
}

/** Profiles that were taken at other times would be slivers on one clock, so each is moved to start at zero. */
function alignIfApart(lanes) {
  const most = (read) => lanes.reduce((found, lane) => Math.max(found, read(lane)), 0);
  if (most((lane) => lane.end_ns) <= 10 * most((lane) => lane.end_ns - lane.start_ns)) return false;
  for (const lane of lanes) {
    const moved = (numbers) => numbers.map((number, at) => (at % 3 ? number : Math.max(number - lane.start_ns, 0)));
    const [stalls, collectives] = [moved(lane.stalls), moved(lane.collectives)];
    Object.assign(lane, { stalls, collectives, start_ns: 0, end_ns: lane.end_ns - lane.start_ns });
  }
  return true;
}

function stallsPanel(lanes) {
  const apart = alignIfApart(lanes) && hint("These profiles lie far apart in time, so each lane counts from its own start.");
  let shown = lanes.slice(0, LANES_PER_PAGE);
  const draw = (context) => shown.forEach((lane, at) => {
    const top = at * LANE_PITCH + 2;
    const isSuspect = DATA.diagnosis.suspect_ranks.includes(lane.rank);
    plot.label(context, lane.name, top + 14, isSuspect ? "red" : "ink");
    const [left, right] = [lane.start_ns, lane.end_ns].map((ns) => plot.x(Math.min(Math.max(ns, plot.from), plot.to)));
    context.fillStyle = colour("grey");
    context.globalAlpha = 0.14;
    context.fillRect(left, top, right - left, STALL_HEIGHT + 1 + COLLECTIVE_HEIGHT);
    context.globalAlpha = 1;
    drawSpans(context, plot, lane.stalls, top, STALL_HEIGHT);
    drawSpans(context, plot, lane.collectives, top + STALL_HEIGHT + 1, COLLECTIVE_HEIGHT);
  });
  const describe = (value, y) => {
    const lane = shown[Math.floor(y / LANE_PITCH)];
    return lane && describeSpans(lane, y % LANE_PITCH > STALL_HEIGHT + 2 ? lane.collectives : lane.stalls, value, 3 * plot.perPixel);
  };
  const end = lanes.reduce((latest, lane) => Math.max(latest, lane.end_ns), 0);
  const height = shown.length * LANE_PITCH;
  const plot = new Plot({ name: "Stalls by rank", left: 100, height, end, units: TIME_UNITS, draw, describe });

  const pages = [];
  for (let at = 0; at < lanes.length; at += LANES_PER_PAGE) pages.push(lanes.slice(at, at + LANES_PER_PAGE));
  const pager = pages.length > 1 && select("Ranks", pages.map((page) => `${page[0].name} to ${page.at(-1).name}`), (choice) => {
    shown = pages[choice];
    plot.paint();
  });
  const kinds = [...new Set(DATA.looks.map(({ kind }) => kind))].map(stallKind);
  const omitted = lanes.reduce((sum, lane) => sum + lane.omitted, 0);
  return panel("Stalls by rank", [kinds.map(({ tone, title }) => key(tone, title)), pager, plot.resetButton], plot.node, apart,
    hint(ZOOM_HINT + (omitted > 0 ? ` The ${count(omitted)} shortest spans are left out.` : "")));
}
