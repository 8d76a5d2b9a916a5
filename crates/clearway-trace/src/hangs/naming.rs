//! Finds the rank in the path of a flight-recorder dump, which does not hold it.
//!
//! A path may hold other numbers: a job's id, a date, a node, a process. So each place where a number may
//! stand is tried on all the paths together. The best is the one that tells most dumps apart, and agrees
//! with most of their lists of members, since a rank lists only groups that it belongs to.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::model::{Dump, as_rank};

/// The file's name, and the folders above it that are searched.
const MAX_COMPONENTS: usize = 4;
const MAX_NUMBERS: usize = 12;

struct Number {
    value: Option<u32>,
    follows_rank: bool,
    /// It is in the file's own name, or is a folder's whole name.
    stands_out: bool,
}

#[derive(Clone, Copy)]
enum RankPosition {
    AfterRank,
    FromEnd(usize),
    /// The one rank that belongs to all the dump's groups.
    Content,
}

struct Clues {
    /// The last first.
    numbers: Vec<Number>,
    /// The ranks that belong to all its groups, if it lists any.
    possible: Option<HashSet<u32>>,
}

impl Clues {
    fn of(dump: &Dump) -> Self {
        let mut numbers = Vec::new();
        for (depth, component) in dump.path.iter().rev().take(MAX_COMPONENTS).enumerate() {
            let name = component.to_string_lossy().to_ascii_lowercase();
            let mut rest = &*name;
            while let Some(end) = rest.rfind(|character: char| character.is_ascii_digit()) {
                let before = rest[..=end].trim_end_matches(|character: char| character.is_ascii_digit());
                let word = before.trim_end_matches(['_', '-', '=', '.', ' ']).strip_suffix("rank");
                let is_local = |word: &str| {
                    ["local", "node"].iter().any(|kind| word.trim_end_matches(['_', '-']).ends_with(kind))
                };
                numbers.push(Number {
                    value: rest[before.len()..=end].parse().ok().and_then(as_rank),
                    follows_rank: word.is_some_and(|word| !is_local(word)),
                    stands_out: depth == 0 || (before.is_empty() && end + 1 == name.len()),
                });
                rest = before;
            }
        }
        let named = dump.record.group_views.iter().filter(|group_view| !group_view.name.is_empty());
        let mut lists: Vec<_> = named.filter_map(|group_view| group_view.members.as_deref()).collect();
        lists.retain(|members| !members.is_empty());
        lists.sort_by_key(|members| members.len());
        let possible = lists.split_first().map(|(shortest, others)| {
            let narrow = |possible: HashSet<u32>, members: &&[u32]| match possible.len() {
                1 => possible,
                _ => members.iter().copied().filter(|rank| possible.contains(rank)).collect(),
            };
            others.iter().fold(shortest.iter().copied().collect(), narrow)
        });
        Self { numbers, possible: possible.filter(|possible| !possible.is_empty()) }
    }

    fn at(&self, place: RankPosition) -> Option<u32> {
        match place {
            RankPosition::AfterRank => self.numbers.iter().find(|number| number.follows_rank)?.value,
            RankPosition::FromEnd(index) => self.numbers.get(index)?.value,
            RankPosition::Content => {
                self.possible.as_ref().filter(|all| all.len() == 1)?.iter().copied().next()
            }
        }
    }

    fn allows(&self, rank: u32) -> bool {
        self.possible.as_ref().is_none_or(|possible| possible.contains(&rank))
    }
}

/// The rank of each dump, where one can be told.
pub(super) fn ranks(dumps: &[&Dump]) -> Vec<Option<u32>> {
    let clues: Vec<_> = dumps.iter().map(|dump| Clues::of(dump)).collect();
    let score = |&place: &RankPosition| {
        let found = || clues.iter().filter_map(move |clues| Some((clues, clues.at(place)?)));
        let distinct = found().map(|(_, rank)| rank).collect::<HashSet<_>>().len();
        let allowed = found().filter(|&(clues, rank)| clues.allows(rank)).map(|(_, rank)| rank);
        // A number that never varies, such as that of a folder far above, needs more to speak for it.
        let is_telling = match place {
            RankPosition::FromEnd(index) => {
                distinct > 1 || found().all(|(clues, _)| clues.numbers[index].stands_out)
            }
            _ => true,
        };
        let kind = match place {
            RankPosition::AfterRank => 2,
            RankPosition::FromEnd(_) => 1,
            RankPosition::Content => 0,
        };
        // Ranks count from 0, and so do few other things.
        let highest = found().map(|(_, rank)| rank).max()?;
        let smallness = Reverse(if distinct > 1 { highest } else { highest.max(1023) });
        is_telling.then(|| (allowed.collect::<HashSet<_>>().len(), distinct, kind, smallness))
    };
    let labelled: Option<HashSet<_>> = clues.iter().map(|clues| clues.at(RankPosition::AfterRank)).collect();
    let unlabelled = if labelled.is_some_and(|ranks| ranks.len() > 1) { 0 } else { MAX_NUMBERS };
    let places = (0..unlabelled)
        .rev()
        .map(RankPosition::FromEnd)
        .chain([RankPosition::AfterRank, RankPosition::Content]);
    let best = places.filter_map(|place| Some((score(&place)?, place))).max_by_key(|&(score, _)| score);
    let rank = |clues: &Clues| {
        let found = best.and_then(|(_, place)| clues.at(place));
        found.or_else(|| clues.at(RankPosition::AfterRank)).or_else(|| clues.at(RankPosition::Content))
    };
    clues.iter().map(rank).collect()
}
