//! Whether the ranks issue their groups' collectives in orders that agree.
//!
//! They agree if the job would run to its end even though each rank finished a collective before
//! starting its next. So that run is simulated. Where it sticks, some ranks wait for each other.

use foldhash::HashMap;

use super::matching::{self, Members, RankCollective, Sequence};
use crate::diagnosis::{Diagnosis, Finding};
use crate::rank_list;

/// A collective of the job: its group, and its number there.
type Instance = (u64, i64);
/// The number of a sequence's first collective of a group.
type Offsets = HashMap<(usize, u64), i64>;

pub(super) fn compare(sequences: &[Sequence<'_>], diagnosis: &mut Diagnosis) {
    let members = matching::members(sequences);
    if members.len() < 2 || cycle(sequences, &Offsets::default()).is_none() {
        return;
    }
    // Profiles that began at different moments also disagree when their collectives are simply counted.
    let Some(offsets) = align(sequences, &members) else {
        return diagnosis.unknowns.push(
            "The ranks' profiles cover different collectives, and their clocks do not match them up, so the \
             order of groups could not be compared. Profile the same steps on every rank."
                .into(),
        );
    };
    if let Some(sides) = cycle(sequences, &offsets) {
        report(sequences, &sides, diagnosis);
    }
}

/// Numbers each rank's collectives as the group's first rank does.
fn align(sequences: &[Sequence<'_>], members: &Members) -> Option<Offsets> {
    let mut offsets = Offsets::default();
    for (&group, members) in members {
        let (&first, reference) = members.first_key_value()?;
        let reference = sequences[first].pick(reference);
        for (&index, steps) in members.iter().skip(1) {
            offsets.insert((index, group), matching::offset(&reference, &sequences[index].pick(steps))?);
        }
    }
    Some(offsets)
}

/// Ranks that all issue one collective ahead of the one that the previous side issues first.
struct Side {
    sequences: Vec<usize>,
    /// Where the first of them issues it.
    step: usize,
}

fn cycle(sequences: &[Sequence<'_>], offsets: &Offsets) -> Option<Vec<Side>> {
    let mut numbers = Vec::new();
    let mut ranges = HashMap::<u64, Vec<(usize, std::ops::Range<i64>)>>::default();
    let mut absent = HashMap::<Instance, u32>::default();
    for (index, sequence) in sequences.iter().enumerate() {
        let mut own = HashMap::default();
        let number = |step: &RankCollective| {
            let first = offsets.get(&(index, step.group)).copied().unwrap_or(0);
            let range = own.entry(step.group).or_insert(first..first);
            range.end += 1;
            *absent.entry((step.group, range.end - 1)).or_default() += 1;
            range.end - 1
        };
        numbers.push(sequence.steps.iter().map(number).collect::<Vec<_>>());
        own.into_iter().for_each(|(group, range)| ranges.entry(group).or_default().push((index, range)));
    }

    let mut heads = vec![0; sequences.len()];
    let instance =
        |index: usize, at: usize| Some((sequences[index].steps.get(at)?.group, numbers[index][at]));
    let mut arrived = HashMap::<Instance, Vec<usize>>::default();
    let mut running: Vec<_> = (0..sequences.len()).collect();
    while let Some(index) = running.pop() {
        let Some(next) = instance(index, heads[index]) else { continue };
        arrived.entry(next).or_default().push(index);
        let absent = absent.get_mut(&next)?;
        *absent -= 1;
        if *absent == 0 {
            let released = arrived.remove(&next)?;
            released.iter().for_each(|&index| heads[index] += 1);
            running.extend(released);
        }
    }

    // Every rank that a stuck collective lacks is stuck at another, so following them must close a loop.
    let head = |index: usize| instance(index, heads[index]);
    let mut path = vec![(0..sequences.len()).find_map(head)?];
    let mut sides = Vec::new();
    loop {
        let (group, number) = *path.last()?;
        let holders =
            ranges[&group].iter().filter(|(_, range)| range.contains(&number)).map(|&(index, _)| index);
        let mut late: Vec<_> = holders.filter(|&index| head(index) != Some((group, number))).collect();
        let next = head(*late.first()?)?;
        late.retain(|&index| head(index) == Some(next));
        sides.push(Side { step: heads[late[0]], sequences: late });
        if let Some(start) = path.iter().position(|&seen| seen == next) {
            return Some(sides.split_off(start));
        }
        path.push(next);
    }
}

fn report(sequences: &[Sequence<'_>], sides: &[Side], diagnosis: &mut Diagnosis) {
    const MAX_SIDES_SHOWN: usize = 8;
    let ranks =
        |side: &Side| side.sequences.iter().filter_map(|&index| sequences[index].rank).collect::<Vec<_>>();
    let label = |side: &Side| &sequences[side.sequences[0]].steps[side.step].label;
    let clauses = sides.iter().zip(sides.iter().cycle().skip(sides.len() - 1)).map(|(side, previous)| {
        let who = match &ranks(side)[..] {
            [] => sequences[side.sequences[0]].name.into(),
            ranks => rank_list(ranks),
        };
        format!("on {who}, {} comes before {}", label(side), label(previous))
    });
    diagnosis.findings.push(Finding::new(
        "group-order",
        sides.iter().flat_map(ranks),
        format!(
            "Ranks issue their groups' collectives in different orders: {}. The job hangs as soon as these \
             cannot run side by side.",
            clauses.take(MAX_SIDES_SHOWN).collect::<Vec<_>>().join("; ")
        ),
        "Issue collectives in one order on all ranks. Look for a branch that depends on the rank or the data, \
         and for collectives issued from hooks or from several threads.",
    ));
    // The few are suspected, and not the many. With sides of one size there is no telling who is wrong.
    let most = sides.iter().map(|side| side.sequences.len()).max().unwrap_or(0);
    diagnosis.suspect_ranks.extend(sides.iter().filter(|side| side.sequences.len() < most).flat_map(ranks));
}
