// The page of `clearway check`.

const VERDICTS = {
  problems: { tone: "red", title: "Problems" },
  clean: { tone: "green", title: "Clean" },
  "cannot-tell": { tone: "yellow", title: "Cannot tell" },
};
const [SHOWN_FINDINGS, SHOWN_WAITS] = [200, 30];

function findingsPanel(title, findings, tone) {
  const one = ({ kind, ranks, message, advice }) =>
    el("div", { class: "finding accent", tone },
      row(el("h3", {}, kind), ranks.length > 0 && el("span", { class: "muted" }, rankList(ranks))),
      el("p", {}, message), advice && el("p", { class: "muted" }, advice));
  const more = findings.length > SHOWN_FINDINGS && hint(`--json lists all ${count(findings.length)}.`);
  return findings.length > 0 && panel(title, [], findings.slice(0, SHOWN_FINDINGS).map(one), more);
}

function waitsPanel(waits) {
  const longest = waits.reduce((most, wait) => Math.max(most, wait.total_ns), 0);
  const rows = waits.slice(0, SHOWN_WAITS).map(({ kind, call, operator, python, ranks, count: calls, total_ns: total, max_ns: most }) => [
    key(stallKind(kind).tone, call),
    [operator, python].map((text) => text && el("div", { class: "mono" }, text)),
    ranks.length > 0 && rankList(ranks).replace(/^\w+ /, ""),
    count(calls), duration(most), duration(total), bar([[stallKind(kind).tone, total / longest]]),
  ]);
  const columns = [["Call"], ["Behind it"], ["Ranks"], ["Calls", "number"], ["Longest", "number"], ["Time lost", "number"], [""]];
  const more = waits.length > SHOWN_WAITS && hint(`These are the first ${SHOWN_WAITS} of ${count(waits.length)}.`);
  return panel("Waits for a whole device", [], table(columns, rows), more);
}

{
  const { verdict, suspect_ranks: suspects, calls, findings, notes, unknowns, warnings, inputs, profiles, waits, hang } = DATA.diagnosis;
  const { tone, title } = VERDICTS[verdict];
  const callCard = (label, total) => card(label, duration(total.total_ns), counted(total.count, "call"));
  const listPanel = (heading, items) => items.length > 0 && panel(heading, [], list(items));
  const missing = hang?.nodes.filter(({ state }) => state === "missing").length;
  showPage(`What stalled and who hung, from ${counted(inputs.length, "file")}`, [],
    el("div", { class: "cards" },
      card("Verdict", el("span", { class: "toned", tone }, title), counted(findings.length, "finding")),
      suspects.length > 0 && card("Suspect", rankList(suspects)),
      hang && card("Ranks", count(hang.nodes.length), missing > 0 && `${count(missing)} without a dump`),
      profiles && [
        callCard("Device-wide syncs", calls.device_sync), callCard("Frees", calls.free),
        card("Events", count(profiles.events), `${counted(profiles.kernels, "kernel")}, ${counted(profiles.collectives, "collective")}`),
      ]),
    findingsPanel("Findings", findings, "red"),
    hang && graphPanel(hang),
    DATA.lanes.length > 0 && stallsPanel(DATA.lanes),
    waits.length > 0 && waitsPanel(waits),
    findingsPanel("No problem, but worth knowing", notes, "grey"),
    listPanel("What the files cannot show", unknowns),
    listPanel("Warnings", warnings),
    el("details", { class: "panel" }, el("summary", {}, "Files"),
      table([["Path", "mono"], ["Kind", "short"]], inputs.map(({ path, kind }) => [path, kind]))));
}
