//! What the watchdog's lines mean: makes of them what each rank's dump would have said.
//!
//! A log says less than a dump. It gives each group's counts and the operation that timed out, but neither a
//! group's members nor the peer of a send. Most lines give a rank's place in its group, and not its rank.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::log_lines::{Line, Log, Message, Timeout};
use super::model::{Call, Counters, Dump, Family, GroupView, Pending, Record, as_rank};
use crate::diagnosis::Diagnosis;

/// The name of the group in lines that give none, as before PyTorch 2.3.
const UNNAMED: &str = "?";
/// After one operation has timed out, so may those that were queued behind it.
const MAX_QUEUED: u64 = 64;

/// What one rank says of one group.
#[derive(Default)]
struct View<'a> {
    place: u32,
    counters: Option<Counters>,
    /// The numbers of the operations that failed, in the order of the log.
    failed: Vec<u64>,
    /// The earliest operation that timed out.
    timeout: Option<&'a Timeout>,
}

impl View<'_> {
    fn completed(&self) -> Option<u64> {
        // One release leaves it uninitialized until something has completed.
        self.counters.and_then(|Counters { enqueued, completed }| completed.filter(|_| completed <= enqueued))
    }

    /// The oldest operation that has not completed.
    fn oldest(&self) -> Option<u64> {
        let next = self.completed().map_or(1, |completed| completed + 1);
        let is_enqueued = self.counters.is_some_and(|counters| counters.enqueued >= Some(next));
        self.failed.iter().copied().min().or(is_enqueued.then_some(next))
    }

    fn has_failed(&self) -> bool {
        self.timeout.is_some() || !self.failed.is_empty()
    }

    fn operation(&self) -> Option<&str> {
        self.timeout?.operation.as_deref()
    }
}

#[derive(Default)]
struct Group<'a> {
    description: Option<Arc<str>>,
    views: BTreeMap<u32, View<'a>>,
}

impl Group<'_> {
    /// Whether a number means the same operation on all these ranks.
    fn is_comparable(&self) -> bool {
        let views = || self.views.values();
        let is_level = views().filter_map(View::oldest).collect::<HashSet<_>>().len() <= 1;
        let counts_collectives = |view: &View<'_>| match view.operation() {
            // Each rank counts its own sends and receives, and a batch may be of those.
            Some("coalesced") => is_level,
            Some(name) => Family::of(name) != Family::Transfer && view.oldest().is_some(),
            None => view.timeout.is_none(),
        };
        let is_one_run =
            |view: &View<'_>| view.failed.is_sorted_by(|one, next| one.abs_diff(*next) <= MAX_QUEUED);
        self.is_one_group() && views().all(|view| counts_collectives(view) && is_one_run(view))
    }

    /// Different groups may share a name, and then two ranks have the same place.
    fn is_one_group(&self) -> bool {
        self.views.values().map(|view| view.place).collect::<HashSet<_>>().len() == self.views.len()
    }

    /// If the ranks are evenly spaced, as in a mesh, and are the whole job or leave a few places vacant.
    fn members(&self, world_size: u32) -> Option<Arc<[u32]>> {
        let seen: Vec<_> = self.views.iter().map(|(&rank, view)| (rank, view.place)).collect();
        let &[(first, first_place), .., (last, last_place)] = &seen[..] else { return None };
        let stride = u64::from((last - first).checked_div(last_place.checked_sub(first_place)?)?);
        let base = u64::from(first).checked_sub(u64::from(first_place) * stride)?;
        let rank_at = |place: u32| as_rank(base + u64::from(place) * stride);
        let has_vacancy = (seen.len()..=2 * seen.len()).contains(&(last_place as usize));
        let is_whole_job = seen.len() == world_size as usize;
        let fits =
            (has_vacancy || is_whole_job) && seen.iter().all(|&(rank, place)| rank_at(place) == Some(rank));
        fits.then(|| (0..=last_place).filter_map(rank_at).collect())
    }
}

/// A dump for each rank that has a line, and whether any rank's lines may have been lost.
pub(super) fn interpret(log: &Log, diagnosis: &mut Diagnosis) -> (Vec<Dump>, bool) {
    let (mut lines, mut is_partial) = ranked(&log.lines, diagnosis);
    keep_last_run(&mut lines, diagnosis);
    if log.is_deduplicated {
        is_partial = true;
        diagnosis.unknowns.push(
            "Ray has folded the lines of several ranks into one. Pass the workers' own logs, or run with \
             RAY_DEDUP_LOGS=0."
                .into(),
        );
    }
    let world_size = lines.iter().map(|(rank, _)| rank + 1).fold(log.world_size, u32::max);
    let mut records = BTreeMap::<u32, Record>::new();
    for (name, group) in groups(&lines) {
        add_group(name, &group, world_size, &mut records);
    }
    let dump =
        |(rank, record)| Dump { ranks: vec![rank], world_size: Some(world_size), record, ..Dump::default() };
    (records.into_iter().map(dump).collect(), is_partial)
}

/// The lines whose rank in the job is known, and whether others were lost for want of one.
fn ranked<'a>(lines: &'a [Line], diagnosis: &mut Diagnosis) -> (Vec<(u32, &'a Line)>, bool) {
    let is_default =
        |line: &Line| line.group.as_deref() == Some("0") || line.description.as_deref() == Some("default_pg");
    let are_local = labels_are_local(lines);
    // Among labelled lines, those with no label only repeat them.
    let has_labels = !are_local && lines.iter().any(|line| line.rank.is_some());
    // A place has one label in a group, even if that label is local.
    let mut labels = HashMap::new();
    let has_one_group = lines.iter().filter_map(|line| line.group.as_ref()).collect::<HashSet<_>>().len()
        <= 1
        && lines
            .iter()
            .filter(|line| line.rank.is_some())
            .all(|line| *labels.entry(line.place).or_insert(line.rank) == line.rank);
    if are_local && !has_one_group && !lines.iter().any(is_default) {
        diagnosis.unknowns.push(
            "The labels such as [rank3]: count within a node, and the lines are of several groups, so the job's \
             ranks are unknown. Each rank here stands for all with that label. Pass the flight recorder's dumps."
                .into(),
        );
        return (lines.iter().filter_map(|line| Some((line.rank?, line))).collect(), true);
    }
    let rank = |line: &Line| {
        if is_default(line) || (has_one_group && !has_labels) {
            Some(line.place)
        } else {
            line.rank.filter(|_| has_labels)
        }
    };
    let ranked: Vec<_> = lines.iter().filter_map(|line| Some((rank(line)?, line))).collect();
    let is_partial = !has_labels && ranked.len() < lines.len();
    let lack = if are_local { "labels that count within a node" } else { "no label such as [rank3]:" };
    if is_partial {
        let remedy = if are_local {
            "Their labels count within a node. Pass the flight recorder's dumps."
        } else {
            "Keep PyTorch's label, such as [rank3]:, at the start of each line."
        };
        diagnosis.unknowns.push(format!(
            "{} of the watchdog's lines give only a rank's place in a group, and were left out. {remedy}",
            lines.len() - ranked.len()
        ));
    } else if !has_labels && !lines.is_empty() && !lines.iter().any(is_default) {
        diagnosis.warnings.push(format!(
            "The watchdog's lines have {lack}, so ranks are counted within the group that timed out. If that is \
             not the whole job, they differ from the job's."
        ));
    }
    (ranked, is_partial)
}

/// torchrun can label lines as PyTorch does, but with the rank within a node. A place above its label shows
/// that, unless the group lists its ranks out of order. So it must be above every label, or be the label's
/// second place in its group.
fn labels_are_local(lines: &[Line]) -> bool {
    let mut places = HashMap::new();
    for line in lines {
        let Some(label) = line.rank else { continue };
        let (least, most) = places.entry((label, &line.group)).or_insert((line.place, line.place));
        (*least, *most) = (line.place.min(*least), line.place.max(*most));
    }
    let highest = lines.iter().filter_map(|line| line.rank).max();
    places
        .into_iter()
        .any(|((label, _), (least, most))| most > label && (Some(most) > highest || least < most))
}

/// A rank whose watchdog spoke before it issued an operation that timed out has been restarted in between.
fn keep_last_run(lines: &mut Vec<(u32, &Line)>, diagnosis: &mut Diagnosis) {
    let mut first_s = HashMap::new();
    let mut timeouts_s = HashMap::new();
    for &(rank, line) in &*lines {
        let Some(time_s) = line.time_s else { continue };
        let keep_least = |least: &mut u64| *least = time_s.min(*least);
        keep_least(first_s.entry(rank).or_insert(time_s));
        if let Message::Timeout(Timeout { sequence, waited_ms: Some(waited_ms), .. }) = line.message {
            // The same timeout is logged again as the process ends.
            keep_least(timeouts_s.entry((rank, sequence, waited_ms)).or_insert(time_s));
        }
    }
    let restarted = timeouts_s.into_iter().filter_map(|((rank, _, waited_ms), time_s)| {
        time_s.checked_sub(waited_ms.div_ceil(1000) + 1).filter(|&issued_s| first_s[&rank] < issued_s)
    });
    let Some(start_s) = restarted.max() else { return };
    let count = lines.len();
    lines.retain(|(_, line)| line.time_s.is_none_or(|time_s| time_s >= start_s));
    diagnosis.warnings.push(format!(
        "The job failed more than once, and the last failure was used. Left out {} earlier lines of the watchdog.",
        count - lines.len()
    ));
}

fn groups<'a>(lines: &[(u32, &'a Line)]) -> BTreeMap<&'a str, Group<'a>> {
    // A timeout's first line names no group. Another line does, by the operation's number.
    let (mut own, mut anyones) = (HashMap::new(), HashMap::new());
    for &(rank, line) in lines {
        let (sequence, is_sure) = match line.message {
            Message::Timeout(Timeout { sequence: failed, .. })
            | Message::Status { failed: failed @ Some(_), .. } => (failed, true),
            Message::Status { counters, .. } => {
                (View { counters: Some(counters), ..View::default() }.oldest(), false)
            }
        };
        if let Some((name, sequence)) = line.group.as_deref().zip(sequence) {
            let best = own.entry((rank, sequence)).or_insert((is_sure, name));
            *best = (is_sure, name).max(*best);
            anyones.entry(sequence).or_insert(name);
        }
    }
    let mut groups = BTreeMap::<_, Group<'_>>::new();
    for &(rank, line) in lines {
        let by_number = || {
            let Message::Timeout(Timeout { sequence: Some(sequence), .. }) = line.message else {
                return None;
            };
            own.get(&(rank, sequence)).map(|&(_, name)| name).or_else(|| anyones.get(&sequence).copied())
        };
        let group = groups.entry(line.group.as_deref().or_else(by_number).unwrap_or(UNNAMED)).or_default();
        group.description = line.description.clone().or(group.description.take());
        let view = group.views.entry(rank).or_default();
        view.place = line.place;
        match &line.message {
            Message::Status { counters, failed } => {
                // Once an operation has failed, the counts go on to call it completed.
                if view.counters.is_none() || !view.has_failed() {
                    view.counters = Some(*counters);
                }
                view.failed.extend(failed);
            }
            Message::Timeout(timeout) => {
                view.failed.extend(timeout.sequence);
                view.timeout = view.timeout.into_iter().chain([timeout]).min_by_key(|one| one.sequence);
            }
        }
    }
    groups
}

fn add_group(name: &str, group: &Group<'_>, world_size: u32, records: &mut BTreeMap<u32, Record>) {
    let (is_comparable, members) = (group.is_comparable(), group.members(world_size));
    let description = group.description.clone().or_else(|| (name == UNNAMED).then(|| "not logged".into()));
    let names: HashMap<_, _> =
        group.views.values().filter_map(|view| Some((view.timeout?.sequence?, view.operation()?))).collect();
    let name = Arc::<str>::from(name);
    for (&rank, view) in &group.views {
        let record = records.entry(rank).or_default();
        let mut group_view = GroupView {
            rank: Some(rank),
            name: name.clone(),
            description: description.clone(),
            members: members.clone(),
            ..GroupView::default()
        };
        let oldest = view.oldest().filter(|_| is_comparable);
        if is_comparable {
            let enqueued = view.counters.and_then(|counters| counters.enqueued);
            group_view.issued = enqueued.max(oldest).or(Some(0));
            group_view.finished = oldest.map_or(enqueued, |oldest| oldest.checked_sub(1));
        }
        if view.oldest().is_some() || view.has_failed() {
            let operation = view.operation().or_else(|| names.get(&oldest?).copied());
            let operation = operation.unwrap_or(if is_comparable { "collective" } else { "an operation" });
            // As in a dump, what every member must agree on is the gathered whole, and otherwise what goes in.
            let side = usize::from(Family::of(operation) == Family::AllGather);
            let elements = view.timeout.and_then(|timeout| timeout.elements[side]).filter(|_| is_comparable);
            let call = Arc::new(Call::new(operation, elements, None));
            group_view
                .history
                .extend(oldest.filter(|_| view.timeout.is_some()).map(|oldest| (oldest, call.clone())));
            let timeout_ms = view.timeout.and_then(|timeout| timeout.timeout_ms.or(timeout.waited_ms));
            record.pending.push(Pending {
                timed_out: view.timeout.is_some(),
                timeout_ns: timeout_ms.and_then(|timeout_ms| timeout_ms.checked_mul(1_000_000)),
                ..Pending::new(record.group_views.len(), oldest.unwrap_or(Pending::UNNUMBERED), call)
            });
        }
        record.group_views.push(group_view);
    }
}

/// Marks in real dumps what the logs say has timed out. Returns the ranks that the logs show to be waiting.
pub(super) fn confirm(logged: &[Dump], dumps: &mut [Dump]) -> BTreeSet<u32> {
    let key = |group_views: &[GroupView], one: &Pending| {
        (group_views[one.group_view].rank, group_views[one.group_view].name.clone())
    };
    let mut timeouts = HashMap::new();
    for Record { group_views, pending, .. } in logged.iter().map(|dump| &dump.record) {
        timeouts.extend(
            pending.iter().filter(|one| one.timed_out).map(|one| (key(group_views, one), one.sequence)),
        );
    }
    for Record { group_views, pending, .. } in dumps.iter_mut().map(|dump| &mut dump.record) {
        for one in pending.iter_mut().filter(|one| !one.overtaken) {
            let logged = timeouts.remove(&key(group_views, one));
            one.timed_out |=
                logged.is_some_and(|number| [Pending::UNNUMBERED, one.sequence].contains(&number));
        }
    }
    logged
        .iter()
        .filter(|dump| !dump.record.pending.is_empty())
        .flat_map(|dump| &dump.ranks)
        .copied()
        .collect()
}
