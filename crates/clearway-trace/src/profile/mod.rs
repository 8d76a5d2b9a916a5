//! Profiler traces: where a job waits and what that costs, and whether its ranks keep in step.
//!
//! A file is read once, into spans that are packed and sorted by time. Two passes over these follow:
//! [`survey`] ties calls to their work, and [`sweep`] finds the stalls. Then only sums are kept, with
//! the order of the collectives, so a job takes little more memory than its largest file.

mod activity;
mod class;
mod convoy;
mod cost;
mod coverage;
mod event;
mod findings;
mod lateness;
mod longest;
mod matching;
mod member;
mod merged;
mod names;
mod order;
mod read;
mod runs;
mod stack;
mod store;
mod survey;
mod sweep;
mod tally;
mod trace;
mod wording;

use std::collections::BTreeMap;
use std::path::Path;

use foldhash::HashMap;

use self::coverage::Coverage;
use self::findings::{Lateness, Site, SiteKey, Threshold};
use self::matching::{RankCollective, Sequence};
use self::member::Member;
use self::stack::CallSite;
use self::store::Span;
use self::survey::{Process, Survey};
use self::sweep::Concern;
use self::tally::{Sums, Tally, Timelines};
use self::trace::Trace;
use crate::ReadError;
use crate::diagnosis::{CallTotal, Diagnosis, LongestCall, StallKind};
use crate::input::Input;

/// A call that does not wait takes microseconds, and a busy host adds up to some hundreds.
const NOTICEABLE_NS: i64 = 1_000_000;

/// The profiles of one job.
#[derive(Default)]
pub(crate) struct Profiles {
    members: Vec<Member>,
    member_of_rank: HashMap<u32, usize>,
    /// The path of each file by its rank and fingerprint.
    files: HashMap<(Option<u32>, u64), String>,
    sites: BTreeMap<SiteKey, Site>,
    timelines: Timelines,
    coverage: Coverage,
    /// With whether it is a driver call, and so goes before any operator.
    longest_call: Option<(bool, LongestCall)>,
}

impl Profiles {
    /// Reads and analyses one file. A copy of an earlier one only costs a warning.
    pub(crate) fn read(
        &mut self,
        path: &Path,
        input: Input<'_>,
        diagnosis: &mut Diagnosis,
    ) -> Result<(), ReadError> {
        let (trace, flaw) = read::read(input)?;
        let file = path.display().to_string();
        let rank = trace.rank.or_else(|| event::rank_in(path.file_name()?.as_encoded_bytes()));
        let identity = (rank, names::digest((trace.fingerprint, trace.counts.events, trace.base_ns)));
        if let Some(original) = self.files.get(&identity) {
            diagnosis
                .warnings
                .push(format!("{file} holds the same events as {original}, and is not counted again."));
            return Ok(());
        }
        diagnosis.calls.add(trace.calls);
        diagnosis.profiles.get_or_insert_default().add(trace.counts);

        let survey = Survey::of(&trace);
        self.coverage.note_file(&file, &trace, &survey, flaw, diagnosis);
        let members = self.enrol(&file, rank, &survey);
        self.analyse(&trace, &survey, &members);
        self.files.insert(identity, file);
        Ok(())
    }

    /// The member that each process of a file is. Helpers that never touch a device are none.
    fn enrol(&mut self, file: &str, file_rank: Option<u32>, survey: &Survey) -> Vec<Option<usize>> {
        let drives = |process: &Process| process.makes_calls || !process.devices.is_empty();
        let drivers = survey.processes.iter().filter(|process| drives(process)).count();
        let is_merged = drivers > 1 || drivers == 0 && survey.processes.len() > 1;
        let mut enrol = |process: &Process| {
            // A merged file may keep the header of its first part.
            let rank = process.rank.or(file_rank.filter(|_| !is_merged));
            if let Some(&known) = rank.and_then(|rank| self.member_of_rank.get(&rank)) {
                return known;
            }
            let name = match rank {
                Some(rank) => format!("rank {rank}"),
                None if process.pid.is_empty() => file.into(),
                None => format!("process {}", process.pid),
            };
            self.member_of_rank.extend(rank.map(|rank| (rank, self.members.len())));
            self.members.push(Member::new(rank, name));
            self.members.len() - 1
        };
        survey
            .processes
            .iter()
            .map(|process| (drivers == 0 || drives(process)).then(|| enrol(process)))
            .collect()
    }

    fn analyse(&mut self, trace: &Trace, survey: &Survey, members: &[Option<usize>]) {
        let mut tally = Tally::new(trace, survey, members, &mut self.timelines);
        let activities = sweep::sweep(trace, survey, &mut tally);
        let Sums { counts, work, mut sites, longest_call } = tally.finish();
        sites.sort_unstable_by(|first, second| (first.0, &first.1).cmp(&(second.0, &second.1)));

        let mut lost = HashMap::<_, CallTotal>::default();
        for (process, key, site) in sites.iter().filter(|(_, key, _)| key.concern <= Concern::Time) {
            lost.entry((*process, key.kind)).or_default().add(site.cost);
        }
        for (index, key, mut site) in sites {
            let process = &survey.processes[index];
            let process_ns = process.whole_time.as_ref().map_or(0, |time| time.end.abs_diff(time.start));
            site.ranks.extend(members[index].and_then(|member| self.members[member].rank));
            site.costs.extend(members[index].map(|member| (member, site.cost.total_ns)));
            site.is_costly = lost
                .get(&(index, key.kind))
                .is_some_and(|&lost| Threshold::of(&key).is_reached(lost, process_ns));
            site.is_uncached = key.kind == StallKind::Free
                && findings::frees_as_it_goes(process)
                && 2 * counts[index].frees_in_empty_cache < process.frees;
            self.sites.entry(key).or_default().absorb(site);
        }

        for ((process, counts), member) in survey.processes.iter().zip(counts).zip(members) {
            if let Some(member) = *member {
                self.members[member].add_file(trace, process, counts);
            }
        }
        for ((device, activity), work) in survey.devices.iter().zip(activities).zip(work) {
            if let (Some(process), Some(work)) = (device.process, work)
                && let (Some(member), Some(time)) = (members[process], &survey.processes[process].whole_time)
            {
                let spent = activity.time(time.end.abs_diff(time.start));
                self.members[member].add_gpu(device.ordinal, trace.base_ns + time.start, spent, work);
            }
        }
        if let Some((span, place)) = longest_call {
            let member = members[survey.lanes[span.track as usize].owner];
            self.note_call(trace, span, place, member.and_then(|member| self.members[member].rank));
        }
    }

    fn note_call(&mut self, trace: &Trace, span: Span, place: CallSite, rank: Option<u32>) {
        let (is_call, duration_ns) = (span.class.is_call(), span.duration().cast_unsigned());
        if self
            .longest_call
            .as_ref()
            .is_none_or(|(was, longest)| (is_call, duration_ns) > (*was, longest.duration_ns))
        {
            let (call, python) = (trace.names.get(span.name).into(), place.python(&trace.names));
            let operator = place.operator(&trace.names).filter(|_| is_call);
            self.longest_call = Some((is_call, LongestCall { call, operator, python, rank, duration_ns }));
        }
    }

    pub(crate) fn finish(mut self, diagnosis: &mut Diagnosis) {
        if self.files.is_empty() {
            return;
        }
        let mut by_rank: Vec<_> = (0..self.members.len()).collect();
        by_rank.sort_by_key(|&member| self.members[member].rank.map_or(u64::MAX, u64::from));
        let ranks: Vec<_> = by_rank.iter().filter_map(|&member| self.members[member].rank).collect();
        let mut overview = member::overview(&self.members);
        overview.longest_call = self.longest_call.map(|(_, call)| call);

        let mut late = Lateness::default();
        let compares_ranks = self.coverage.is_one_job() && self.members.len() > 1;
        if compares_ranks {
            let (issues, kernels): (Vec<_>, Vec<_>) = self.members.iter_mut().map(Member::take_steps).unzip();
            order::compare(&sequences(&self.members, &issues, by_rank.iter().copied()), diagnosis);
            let (stragglers, loss) =
                lateness::measure(&sequences(&self.members, &kernels, 0..kernels.len()), diagnosis);
            late = Lateness::judge(stragglers, loss, self.members.len(), overview.length_ns);
        }
        for straggler in late.shown() {
            self.members[straggler.sequence].add_delays(straggler, &mut self.timelines);
        }
        diagnosis.covers.extend(wording::covers(compares_ranks));
        findings::report(self.sites, &late, &self.members, diagnosis);
        self.coverage.finish(&ranks, self.members.len(), diagnosis);
        diagnosis.overview = Some(overview);
        diagnosis.timelines = member::timelines(self.members, self.timelines);
    }
}

/// The steps of each member, in the order of `indices`.
fn sequences<'a>(
    members: &'a [Member],
    steps: &'a [Vec<RankCollective>],
    indices: impl Iterator<Item = usize>,
) -> Vec<Sequence<'a>> {
    indices
        .map(|at| Sequence { rank: members[at].rank, name: &members[at].name, steps: &steps[at] })
        .collect()
}
