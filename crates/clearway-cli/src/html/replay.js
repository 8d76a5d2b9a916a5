// The page of `clearway replay`.

const TONES = { pytorch: "orange", "pytorch-expandable": "violet", clearway: "green" };
const SHOWN_HOLDERS = 12;

function allocatorCard(device, { title, tone, peak_reserved_bytes: peak, fits, fails_at: refusal, fit }) {
  const ratio = device.peak_requested_bytes > 0 && `${(peak / device.peak_requested_bytes).toFixed(2)}× the peak requested`;
  const smallest = fit && `Smallest found: ${count(fit.capacity_bytes / 2 ** 20)} MiB`;
  return refusal
    ? card(key(tone, title), el("span", { class: "toned", tone: "red" }, "Does not fit"), `At request ${count(refusal.request)}`, smallest)
    : card(key(tone, title), size(peak), ratio, fits && `Fits ${size(DATA.report.capacity_bytes)}`, smallest);
}

function holdersPanel(device, pick) {
  const holders = device.largest_at_peak;
  const name = ({ site, largest_bytes: bytes }) =>
    el("span", { class: site ? "mono" : "muted" }, site ?? `Blocks of ${size(bytes)}, with no stack recorded`);
  const rows = holders.map((holder) => [
    name(holder), count(holder.count), size(holder.largest_bytes), size(holder.requested_bytes),
    bar([["blue", holder.requested_bytes / device.peak_requested_bytes]]),
  ]);
  const columns = [["Source line"], ["Blocks", "number"], ["Largest", "number"], ["Total", "number"], ["Share"]];
  const node = table(columns, rows, (at) =>
    ({ onpointerenter: () => pick(holders[at]), onpointerleave: () => pick(null), ...(at >= SHOWN_HOLDERS && { hidden: "" }) }));
  const showAll = ({ target }) => {
    for (const hidden of node.querySelectorAll("[hidden]")) hidden.hidden = false;
    target.remove();
  };
  const more = holders.length > SHOWN_HOLDERS && el("button", { onclick: showAll }, `Show ${holders.length}`);
  const title = device.history === "none" ? "Largest live allocations" : "Largest allocations at the peak requested";
  return panel(title, more, node, hint("Point at a row to find its blocks in the address map."));
}

function deviceView(index) {
  const device = { ...DATA.report.devices[index], ...DATA.devices[index] };
  const recorded = { peak_reserved_bytes: device.recorded_peak_reserved_bytes, breakdown: device.recorded_breakdown };
  const allocators = device.allocators.map((each) => {
    const figures = device.policies[each.name] ?? recorded;
    return { ...each, ...figures, tone: TONES[each.name] ?? "ink", failure: figures.fails_at ? figures.fails_at.event ?? 0 : null };
  });
  const [map, pick] = mapPanel(device, allocators);
  const history = device.history === "none" ? "No history" : `${counted(device.requests, "request")}, ${device.history}`;
  return [
    el("div", { class: "cards" },
      card(key("grey", "Peak requested"), size(device.peak_requested_bytes), history),
      allocators.map((each) => allocatorCard(device, each))),
    device.findings.length > 0 && panel("Findings", [], list(device.findings)),
    device.events > 0 && memoryPanel(device, allocators),
    map,
    device.largest_at_peak.length > 0 && holdersPanel(device, pick),
  ].filter(Boolean);
}

{
  const { devices, recorded_with: recorder } = DATA.report;
  const view = el("div", { class: "stack" });
  const choose = (index) => view.replaceChildren(...deviceView(index));
  // A device that ran out of memory, or that some policy does not fit, is the one to look at first.
  const isTroubled = (each) => each.out_of_memory_count > 0 || Object.values(each.policies).some(({ fails_at }) => fails_at);
  const first = Math.max(devices.findIndex(isTroubled), 0);
  const chooser = devices.length > 1 && select("Device", devices.map(({ device }) => `Device ${device}`), choose);
  if (chooser) chooser.selectedIndex = first;
  const allocator = { pytorch: "PyTorch's native allocator", clearway: "Clearway" }[recorder] ?? "PyTorch's expandable segments";
  showPage(`Memory reserved under each allocator, for a run recorded with ${allocator}`, chooser, view,
    DATA.notes.length > 0 && panel("How to read this", [], list(DATA.notes)));
  if (devices.length > 0) choose(first);
}
