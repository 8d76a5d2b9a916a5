//! What the profiles of a job cannot show.

use std::collections::{BTreeMap, BTreeSet};

use super::survey::{Device, Process, Survey};
use super::trace::Trace;
use crate::diagnosis::Diagnosis;
use crate::rank_list;

/// A header may claim any size, and the missing ranks are listed.
const MAX_WORLD_SIZE: u32 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Gap {
    Incomplete,
    NoGpu,
    NoCalls,
    NoWork,
    HiddenGraphs,
    UnownedDevice,
    UnnamedGroups,
    TooManyCollectives,
}

impl Gap {
    fn text(self) -> &'static str {
        match self {
            Self::Incomplete => "Events are lost, and a stall may be among them. Copy or record it again.",
            Self::NoGpu => {
                "There is no driver call and no kernel, so no wait for a GPU can show. Profile with ProfilerActivity.CUDA."
            }
            Self::NoCalls => {
                "There are kernels but no driver calls, so no wait can show. Pass the trace as the profiler wrote it."
            }
            Self::NoWork => {
                "There are driver calls but no kernels, so a wait cannot be told from start-up. Profile steps that run on the GPU."
            }
            Self::HiddenGraphs => {
                "Graphs are launched but their kernels are not recorded, so the GPU looks idler than it was, and \
                 what waits cost cannot show. Profile with a newer PyTorch, or without graphs."
            }
            Self::UnownedDevice => {
                "Nothing says which of the merged processes uses which device. Pass a file for each rank."
            }
            Self::UnnamedGroups => {
                "Collectives run on several streams but name no group, so their order cannot be compared between \
                 ranks. Profile with a newer PyTorch and record_shapes=True."
            }
            Self::TooManyCollectives => {
                "There are too many collectives to compare the order of all. Profile fewer steps."
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Coverage {
    /// The first file with each gap, and how many have it.
    gaps: BTreeMap<Gap, (String, usize)>,
    world_sizes: BTreeSet<u32>,
    largest_group: u32,
    has_collectives: bool,
    /// Some rank comes from a file's content, and not only from its name.
    has_recorded_rank: bool,
}

impl Coverage {
    pub(super) fn note_file(
        &mut self,
        file: &str,
        trace: &Trace,
        survey: &Survey,
        flaw: Option<String>,
        diagnosis: &mut Diagnosis,
    ) {
        self.world_sizes.extend(trace.world_size);
        self.largest_group = self.largest_group.max(trace.largest_group);
        self.has_collectives |= trace.counts.collectives > 0;
        self.has_recorded_rank |=
            trace.rank.is_some() || survey.processes.iter().any(|one| one.rank.is_some());

        if let Some(flaw) = &flaw {
            diagnosis
                .warnings
                .push(format!("{file} {flaw}. The {} events before that were read.", trace.counts.events));
        }
        if trace.unusable_events > 0 {
            let count = trace.unusable_events;
            diagnosis.warnings.push(format!(
                "{file}: {count} of its events are malformed or have no usable time, and were skipped."
            ));
        }
        if trace.names.overflowed {
            diagnosis.warnings.push(format!(
                "{file} has too many different names to keep, so some waits may lack their place."
            ));
        }

        let has_calls = survey.processes.iter().any(|process| process.makes_calls);
        let has_work = !survey.devices.is_empty();
        let has_unnamed_groups = survey.processes.iter().any(|process| {
            let groups: BTreeSet<_> =
                process.issues.iter().map(|issue| trace.collectives[issue.kind as usize].group).collect();
            groups.len() > 1 && groups.iter().all(|&group| trace.groups[group as usize].identity.is_none())
        });
        let gaps = [
            (Gap::Incomplete, flaw.is_some() || trace.unusable_events > 0),
            (Gap::NoGpu, !has_calls && !has_work && flaw.is_none()),
            (Gap::NoCalls, !has_calls && has_work),
            (Gap::NoWork, has_calls && !has_work),
            (Gap::HiddenGraphs, has_work && survey.processes.iter().any(Process::hides_graphs)),
            (Gap::UnownedDevice, survey.devices.iter().any(Device::is_disputed)),
            (Gap::UnnamedGroups, has_unnamed_groups),
            (Gap::TooManyCollectives, survey.too_many_collectives),
        ];
        for (gap, _) in gaps.into_iter().filter(|&(_, applies)| applies) {
            self.gaps.entry(gap).or_insert_with(|| (file.into(), 0)).1 += 1;
        }
    }

    pub(super) fn is_one_job(&self) -> bool {
        self.world_sizes.len() <= 1
    }

    /// `ranks` ascend. `processes` counts those whose rank is unknown too.
    pub(super) fn finish(self, ranks: &[u32], processes: usize, diagnosis: &mut Diagnosis) {
        for (gap, (file, count)) in &self.gaps {
            let others = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            diagnosis.unknowns.push(format!("{file}{others}: {}", gap.text()));
        }
        if !self.is_one_job() {
            let sizes = self.world_sizes.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
            return diagnosis.unknowns.push(format!(
                "The profiles are of different jobs, with world sizes {sizes}, so their ranks were not compared. \
                 Check one job at a time."
            ));
        }
        // Without a header, a collective at least shows that there is a peer.
        let at_least = if self.largest_group == 0 && self.has_collectives { 2 } else { self.largest_group };
        // A name such as `lora_rank_8.json` is no sign of a job by itself.
        let last = ranks.last().filter(|_| self.has_recorded_rank || at_least > 1 || processes > 1);
        let at_least = at_least.max(last.map_or(0, |last| last.saturating_add(1)));
        let world_size = self.world_sizes.first().copied().unwrap_or(at_least).min(MAX_WORLD_SIZE);
        if processes < world_size as usize && !self.gaps.keys().eq([&Gap::NoGpu]) {
            let missing: Vec<_> = (0..world_size).filter(|rank| ranks.binary_search(rank).is_err()).collect();
            let who =
                if ranks.len() == processes { rank_list(&missing) } else { "some of the job's ranks".into() };
            diagnosis.unknowns.push(format!(
                "There is no profile of {who}. A stall there, or a different order of groups, would not show. \
                 Pass the profiles of all ranks."
            ));
        }
    }
}
