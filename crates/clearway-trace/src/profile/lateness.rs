//! Which ranks come late to collectives, and for how long that holds the others up.
//!
//! A collective's kernel starts when its rank arrives, and ends on all ranks together. So the ends show how
//! far the ranks' clocks are apart, and the starts then show who came last.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::activity::CLOCK_SLACK_NS;
use super::matching::{self, RankCollective, Sequence};
use crate::diagnosis::{CallTotal, Diagnosis};

/// One rank's lateness to one collective.
pub(super) struct Delay {
    /// From when the others had arrived, on the late rank's clock.
    pub(super) time: Range<i64>,
    pub(super) label: Arc<str>,
    /// The sequences that waited.
    pub(super) early: Rc<[usize]>,
    /// For how long their devices had nothing else to run, on average.
    pub(super) cost_ns: i64,
}

/// A rank that was late by its own doing.
pub(super) struct Straggler {
    pub(super) sequence: usize,
    /// How many collectives it took part in.
    pub(super) collectives: usize,
    pub(super) delays: Vec<Delay>,
    pub(super) cost: CallTotal,
}

/// What lateness cost the job, whoever was late.
pub(super) struct Loss {
    /// The most that one rank's collectives were held up by a minority, be that the same each time or not.
    pub(super) to_stragglers: CallTotal,
    /// The most that one rank stood idle until the last had come, and that rank.
    pub(super) to_spread: CallTotal,
    pub(super) idlest: usize,
    /// The ranks that are later than that one by a third of the cost or more, the latest first.
    pub(super) laggards: Vec<Straggler>,
}

impl Loss {
    pub(super) fn cost_ns(&self) -> u64 {
        self.to_stragglers.total_ns.max(self.to_spread.total_ns)
    }
}

/// A rank at a collective. Times are on the clock of the group's first rank.
struct Arrival {
    number: i64,
    start: i64,
    end: i64,
    sequence: usize,
    step: usize,
}

impl Arrival {
    /// The root of a broadcast may leave before a rank comes that is `late_ns` late.
    fn stays_for(&self, late: &Self, late_ns: i64) -> bool {
        self.end >= late.start.saturating_sub(late_ns / 10)
    }
}

/// One rank's part in one collective.
#[derive(Clone, Copy, Default)]
struct RankDelay {
    /// For how long it waited for the last rank, and what the stragglers among those after it cost.
    waited_ns: i64,
    held_up_ns: i64,
    /// How long after the first it came, and for how much of that the first had nothing else to run.
    behind_ns: i64,
    behind_cost_ns: i64,
    /// For how long other groups have kept it waiting since this one's last collective.
    excused_ns: i64,
}

/// What happened to one rank, by the index of the step.
struct Record {
    delays: BTreeMap<usize, Delay>,
    parts: Vec<RankDelay>,
}

pub(super) fn measure(
    sequences: &[Sequence<'_>],
    diagnosis: &mut Diagnosis,
) -> (Vec<Straggler>, Option<Loss>) {
    let record = |sequence: &Sequence<'_>| Record {
        delays: BTreeMap::new(),
        parts: vec![RankDelay::default(); sequence.steps.len()],
    };
    let mut records: Vec<_> = sequences.iter().map(record).collect();
    let mut all_matched = true;
    for members in matching::members(sequences).values().filter(|members| members.len() > 1) {
        let (arrivals, matched) = arrivals(sequences, members);
        all_matched &= matched;
        for collective in arrivals.chunk_by(|first, second| first.number == second.number) {
            note_spread(sequences, collective, &mut records);
            note_stragglers(sequences, collective, &mut records);
        }
    }
    if !all_matched {
        diagnosis.unknowns.push(
            "Some ranks' collectives could not be matched with the others', so a late rank might not show. \
             Profile the same steps on every rank."
                .into(),
        );
    }
    let mut stragglers = Vec::new();
    for (index, (sequence, record)) in sequences.iter().zip(&mut records).enumerate() {
        excuse(sequence, &mut record.parts);
        let delays = std::mem::take(&mut record.delays);
        stragglers.push(blame(index, &record.parts, delays.into_iter()));
    }
    let loss = loss(sequences, &records, &stragglers);
    stragglers.retain(|straggler| straggler.cost.total_ns > 0);
    (stragglers, loss)
}

/// A group's arrivals by collective and time, and whether all its ranks are among them.
fn arrivals(sequences: &[Sequence<'_>], members: &BTreeMap<usize, Vec<u32>>) -> (Vec<Arrival>, bool) {
    let (mut arrivals, mut all_matched) = (Vec::new(), true);
    let mut reference = None;
    for (&sequence, indices) in members {
        let steps = sequences[sequence].pick(indices);
        let reference = reference.get_or_insert_with(|| steps.clone());
        let Some(offset) = matching::offset(reference, &steps) else {
            all_matched = false;
            continue;
        };
        let skew_at = |(number, step): (i64, &&RankCollective)| {
            Some(step.end.saturating_sub(reference.get(usize::try_from(number).ok()?)?.end))
        };
        let mut skews: Vec<_> = (offset..).zip(&steps).filter_map(skew_at).collect();
        skews.sort_unstable();
        let skew = skews.get(skews.len() / 2).copied().unwrap_or(0);
        arrivals.extend((offset..).zip(steps).zip(indices).map(|((number, step), &index)| Arrival {
            number,
            start: step.start.saturating_sub(skew),
            end: step.end.saturating_sub(skew),
            sequence,
            step: index as usize,
        }));
    }
    arrivals.sort_unstable_by_key(|arrival| (arrival.number, arrival.start, arrival.sequence));
    (arrivals, all_matched)
}

/// Each rank waits from its own arrival to the last.
fn note_spread(sequences: &[Sequence<'_>], arrivals: &[Arrival], records: &mut [Record]) {
    let Some(last) = arrivals.last() else { return };
    let mut first = None;
    for one in arrivals {
        let (part, waited_ns) =
            (&mut records[one.sequence].parts[one.step], last.start.saturating_sub(one.start));
        if waited_ns >= CLOCK_SLACK_NS && one.stays_for(last, waited_ns) {
            part.waited_ns = waited_ns;
            first.get_or_insert(one);
        }
        if let Some(first) = first {
            part.behind_ns = one.start.saturating_sub(first.start);
            part.behind_cost_ns = sequences[first.sequence].steps[first.step].exposed_ns.min(part.behind_ns);
        }
    }
}

/// The stragglers are those after the longest pause between arrivals. They are at most half of all.
fn note_stragglers(sequences: &[Sequence<'_>], arrivals: &[Arrival], records: &mut [Record]) {
    let pause_before = |at: usize| arrivals[at].start.saturating_sub(arrivals[at - 1].start);
    let splits = arrivals.len().div_ceil(2)..arrivals.len();
    let Some(split) = splits.max_by_key(|&at| pause_before(at)) else { return };
    let ((early, late), late_ns) = (arrivals.split_at(split), pause_before(split));
    if late_ns < CLOCK_SLACK_NS {
        return;
    }
    let step = |arrival: &Arrival| &sequences[arrival.sequence].steps[arrival.step];
    let waiting: Vec<_> = early.iter().filter(|one| one.stays_for(&late[0], late_ns)).collect();
    let cost_ns = waiting.iter().map(|one| step(one).exposed_ns.min(late_ns) / waiting.len() as i64).sum();
    for one in &waiting {
        records[one.sequence].parts[one.step].held_up_ns = cost_ns;
    }
    let early: Rc<[usize]> = waiting.iter().map(|one| one.sequence).collect();
    for one in late.iter().filter(|_| !early.is_empty()) {
        let (start, label) = (step(one).start, step(one).label.clone());
        let delay =
            Delay { time: start.saturating_sub(late_ns)..start, label, early: early.clone(), cost_ns };
        records[one.sequence].delays.insert(one.step, delay);
    }
}

/// A rank that was kept waiting in one group is late to the next through no fault of its own.
fn excuse(sequence: &Sequence<'_>, parts: &mut [RankDelay]) {
    let (mut waited_ns, mut waited_by_last_step) = (0_i64, HashMap::default());
    for (step, part) in sequence.steps.iter().zip(parts) {
        let by_last_step = waited_by_last_step.entry(step.group).or_insert(0);
        part.excused_ns = waited_ns - *by_last_step;
        waited_ns = waited_ns.saturating_add(part.waited_ns);
        *by_last_step = waited_ns;
    }
}

/// Keeps those of a rank's delays, each with its step, that are its own doing.
fn blame(sequence: usize, parts: &[RankDelay], all: impl Iterator<Item = (usize, Delay)>) -> Straggler {
    let (mut delays, mut cost) = (Vec::new(), CallTotal::default());
    for (at, delay) in all {
        let own_ns = (delay.time.end - delay.time.start) - parts[at].excused_ns;
        if own_ns >= CLOCK_SLACK_NS {
            cost.add_one(delay.cost_ns.min(own_ns).cast_unsigned());
            delays.push(delay);
        }
    }
    Straggler { sequence, collectives: parts.len(), delays, cost }
}

/// Ranks and groups run side by side, so the job loses what its worst rank does. `stragglers` has every rank.
fn loss(sequences: &[Sequence<'_>], records: &[Record], stragglers: &[Straggler]) -> Option<Loss> {
    let idle = |index: usize, wait_ns: fn(&RankCollective, &RankDelay) -> i64| {
        let (mut cost, mut charged_until) = (CallTotal::default(), i64::MIN);
        for (step, part) in sequences[index].steps.iter().zip(&records[index].parts) {
            // Collectives on several streams may wait at once.
            let idle_ns = wait_ns(step, part).min(step.end.saturating_sub(charged_until));
            if idle_ns > 0 {
                cost.add_one(idle_ns.cast_unsigned());
                charged_until = step.end;
            }
        }
        cost
    };
    let held_up = stragglers.iter().map(|one| {
        let mut cost = idle(one.sequence, |_, part| part.held_up_ns);
        cost.add(one.cost);
        cost
    });
    let to_stragglers = held_up.max_by_key(|cost| cost.total_ns)?;
    let spreads = (0..sequences.len())
        .map(|index| (index, idle(index, |step, part| step.exposed_ns.min(part.waited_ns))));
    let (idlest, to_spread) = spreads.min_by_key(|(_, cost)| Reverse(cost.total_ns))?;

    let early: Rc<[usize]> = Rc::new([idlest]);
    let lag = |index: usize| {
        let parts = &records[index].parts;
        let delays = sequences[index].steps.iter().zip(parts).map(|(step, part)| Delay {
            time: step.start.saturating_sub(part.behind_ns)..step.start,
            label: step.label.clone(),
            early: early.clone(),
            cost_ns: part.behind_cost_ns,
        });
        blame(index, parts, delays.enumerate())
    };
    let mut loss = Loss { to_stragglers, to_spread, idlest, laggards: Vec::new() };
    let least_ns = lag(idlest).cost.total_ns.saturating_add(loss.cost_ns() / 3);
    loss.laggards.extend((0..sequences.len()).map(lag).filter(|one| one.cost.total_ns > least_ns));
    loss.laggards.sort_by_key(|one| Reverse(one.cost.total_ns));
    Some(loss)
}
