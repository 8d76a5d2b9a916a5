//! Chooses the dumps that describe one moment of one job, out of what a folder has gathered.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::model::{CLOCK_SLACK_NS, Context, Dump};
use super::naming;
use crate::diagnosis::{Diagnosis, Finding};
use crate::rank_list;

const MAX_NAMED_FILES: usize = 3;

/// Gives each flight-recorder dump its rank, and leaves out those that are of no use.
pub(super) fn select(mut dumps: Vec<Dump>, context: &mut Context, diagnosis: &mut Diagnosis) -> Vec<Dump> {
    let ranks = naming::ranks(&dumps.iter().filter(|dump| dump.process.is_none()).collect::<Vec<_>>());
    for (dump, rank) in dumps.iter_mut().filter(|dump| dump.process.is_none()).zip(ranks) {
        dump.ranks.extend(rank);
        rank.into_iter().for_each(|rank| dump.record.assign(rank));
    }
    if let Some(files) = remove(&mut dumps, |_, dump| dump.process.is_none() && dump.ranks.is_empty()) {
        context.is_partial = true;
        diagnosis.unknowns.push(format!(
            "The flight recorder does not write its rank, and none shows in the name of {files}. \
             Name each file like rank-3."
        ));
    }

    let ranked = dumps.iter().filter(|dump| !dump.ranks.is_empty());
    let started_ns = ranked.filter_map(|dump| dump.process.as_ref()?.started_ns).max().unwrap_or(0);
    let is_earlier =
        |dump: &Dump| dump.time_ns > 0 && dump.time_ns < started_ns.saturating_sub(CLOCK_SLACK_NS);
    if let Some(files) = remove(&mut dumps, |_, dump| is_earlier(dump)) {
        diagnosis.warnings.push(format!("Left out {files}, from before the latest run began."));
    }

    let superseded = superseded(&dumps);
    if let Some(files) = remove(&mut dumps, |index, _| superseded.contains(&index)) {
        diagnosis.warnings.push(format!(
            "Some ranks have several dumps, and the newest were used. Left out {files}. \
             If they are of different jobs, check one job at a time."
        ));
    }

    let has_resumed = |dump: &mut Dump| dump.process.as_ref().is_some_and(|process| process.resumed);
    let resumed: Vec<_> = dumps.extract_if(.., has_resumed).collect();
    note_resumed(&resumed, diagnosis);
    context.is_partial |= !resumed.is_empty();
    if dumps.is_empty() && !resumed.is_empty() {
        diagnosis
            .unknowns
            .push("Every stall in these dumps ended, and they do not show what came after.".into());
    }
    dumps
}

/// Whether one of `others` is named like the dumps, so that it may be a rank's dump that is cut off or empty.
pub(super) fn has_namesake(dumps: &[Dump], others: &[&Path]) -> bool {
    let pattern =
        |path: &Path| path.to_string_lossy().replace(|character: char| character.is_ascii_digit(), "");
    let patterns: HashSet<_> = dumps.iter().map(|dump| pattern(&dump.path)).collect();
    others.iter().any(|path| patterns.contains(&pattern(path)))
}

/// Removes the dumps that `unwanted` picks, and names them.
fn remove(dumps: &mut Vec<Dump>, unwanted: impl Fn(usize, &Dump) -> bool) -> Option<String> {
    let mut indices = 0..;
    let removed = dumps.extract_if(.., |dump| indices.next().is_some_and(|index| unwanted(index, dump)));
    let names: Vec<_> = removed.map(|dump| dump.path.display().to_string()).collect();
    match names.len() {
        0 => None,
        1..=MAX_NAMED_FILES => Some(names.join(", ")),
        count => {
            Some(format!("{} and {} more", names[..MAX_NAMED_FILES].join(", "), count - MAX_NAMED_FILES))
        }
    }
}

/// The dumps of which there is a newer one from the same rank and source.
fn superseded(dumps: &[Dump]) -> HashSet<usize> {
    let mut by_source = BTreeMap::<_, Vec<usize>>::new();
    for (index, dump) in dumps.iter().enumerate() {
        // A rank has one recorder for the host's groups and one for its device's.
        let on_host = dump.process.is_none()
            && dump.record.group_views.iter().any(|group_view| group_view.on_host == Some(true));
        for &rank in &dump.ranks {
            by_source.entry((rank, dump.process.is_some(), on_host)).or_default().push(index);
        }
    }
    let (mut older, mut old_folders, mut new_folders) = (HashSet::new(), HashSet::new(), HashSet::new());
    let folder = |index: usize| (dumps[index].path.parent(), dumps[index].process.is_some());
    for indices in by_source.values().filter(|indices| indices.len() > 1) {
        let newest = indices.iter().copied().max_by_key(|&index| dumps[index].time_ns).unwrap_or_default();
        new_folders.insert(folder(newest));
        for &index in indices.iter().filter(|&&index| index != newest) {
            older.insert(index);
            old_folders.extend((dumps[index].time_ns < dumps[newest].time_ns).then(|| folder(index)));
        }
    }
    // The rest of an earlier attempt's folder must not stand in for ranks that wrote nothing this time.
    let is_old =
        |&index: &usize| old_folders.contains(&folder(index)) && !new_folders.contains(&folder(index));
    older.extend((0..dumps.len()).filter(is_old));
    older
}

fn note_resumed(dumps: &[Dump], diagnosis: &mut Diagnosis) {
    let mut by_place = BTreeMap::<_, Vec<u32>>::new();
    for wait in dumps.iter().flat_map(|dump| &dump.record.waits).filter(|wait| wait.host.stuck) {
        by_place.entry(super::words::place(&wait.host)).or_default().extend(&wait.ranks);
    }
    for (place, mut ranks) in by_place {
        ranks.sort_unstable();
        ranks.dedup();
        let who = if ranks.is_empty() { "a process".into() } else { rank_list(&ranks) };
        diagnosis.notes.push(Finding::new(
            "stall-ended",
            ranks,
            format!("A long wait of {who} ended, and the job went on: {place}."),
            "If such waits are normal for the job, give --watch a longer time.",
        ));
    }
}
