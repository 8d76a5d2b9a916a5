//! Profiler traces: where a job waits for whole devices, and whether its ranks agree on an order.
//!
//! A file is read once, into spans that are packed and sorted by time. Two passes over these follow:
//! [`survey`] ties calls to their work, and [`sweep`] finds the stalls. Then only sums are kept, with
//! the order of the collectives, so a job takes little more memory than its largest file.

mod activity;
mod class;
mod convoy;
mod coverage;
mod event;
mod findings;
mod longest;
mod merged;
mod names;
mod order;
mod read;
mod stack;
mod store;
mod survey;
mod sweep;
mod tally;
mod trace;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use foldhash::HashMap;

use self::coverage::Coverage;
use self::findings::{Site, SiteKey};
use self::order::{Sequence, Step};
use self::survey::{Process, Survey};
use self::sweep::Concern;
use self::tally::{Tally, Timelines};
use self::trace::Trace;
use crate::ReadError;
use crate::check::{CallTotal, Diagnosis, ProcessTimeline, StallKind};
use crate::input::Input;

/// A call that does not wait takes microseconds, and a busy host adds up to some hundreds.
const NOTICEABLE_NS: i64 = 1_000_000;

/// A process of the job, over all the files that show it.
#[derive(Default)]
struct Member {
    rank: Option<u32>,
    name: String,
    time: Option<Range<i64>>,
    stalls: u64,
    collectives: u64,
    /// The named groups' collectives in each of its files, with the time at which the file begins.
    windows: Vec<(i64, Vec<Step>)>,
}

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
            self.members.push(Member { rank, name, ..Member::default() });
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
        sweep::sweep(trace, survey, &mut tally);
        let (counts, mut sites) = tally.finish();
        sites.sort_unstable_by(|first, second| (first.0, &first.1).cmp(&(second.0, &second.1)));

        let mut lost = HashMap::<_, CallTotal>::default();
        for (process, key, site) in sites.iter().filter(|(_, key, _)| key.concern <= Concern::Time) {
            lost.entry((*process, key.kind)).or_default().add(site.calls);
        }
        for (index, key, mut site) in sites {
            let process = &survey.processes[index];
            let process_ns = process.time.as_ref().map_or(0, |time| time.end.abs_diff(time.start));
            site.ranks.extend(members[index].and_then(|member| self.members[member].rank));
            site.is_costly =
                lost.get(&(index, key.kind)).is_some_and(|&lost| findings::is_costly(lost, process_ns));
            site.is_uncached = key.kind == StallKind::Free
                && findings::frees_as_it_goes(process)
                && 2 * counts[index].frees_in_empty_cache < process.frees;
            self.sites.entry(key).or_default().absorb(site);
        }

        for ((process, counts), member) in survey.processes.iter().zip(counts).zip(members) {
            let Some(member) = member.map(|member| &mut self.members[member]) else { continue };
            member.stalls += counts.stalls;
            member.collectives += counts.collectives;
            // A kernel that the profiler could not time is dated zero, so the host's times are preferred.
            let Some(time) = process.time.clone().or(counts.collective_time) else { continue };
            let time = trace.base_ns + time.start..trace.base_ns + time.end;
            let whole = member.time.get_or_insert(time.clone());
            *whole = whole.start.min(time.start)..whole.end.max(time.end);
            let steps = process.issues.iter().filter_map(|issue| {
                let kind = &trace.collectives[issue.kind as usize];
                let group = trace.group_of(issue.kind).identity.filter(|_| kind.is_joint)?;
                let (start, end) = (trace.base_ns + issue.start, trace.base_ns + issue.end);
                Some(Step { group, start, end, label: kind.label.clone() })
            });
            member.windows.push((time.start, steps.collect()));
        }
    }

    pub(crate) fn finish(mut self, diagnosis: &mut Diagnosis) {
        if self.files.is_empty() {
            return;
        }
        let mut by_rank: Vec<_> = (0..self.members.len()).collect();
        by_rank.sort_by_key(|&member| self.members[member].rank.map_or(u64::MAX, u64::from));
        let ranks: Vec<_> = by_rank.iter().filter_map(|&member| self.members[member].rank).collect();

        if self.coverage.is_one_job() && self.members.len() > 1 {
            let steps: Vec<Vec<_>> = self
                .members
                .iter_mut()
                .map(|member| {
                    member.windows.sort_by_key(|&(start, _)| start);
                    member.windows.drain(..).flat_map(|(_, steps)| steps).collect()
                })
                .collect();
            let sequences = by_rank.iter().map(|&index| {
                let member = &self.members[index];
                Sequence { rank: member.rank, name: &member.name, steps: &steps[index] }
            });
            order::compare(&sequences.collect::<Vec<_>>(), diagnosis);
        }
        findings::report(self.sites, ranks.len(), diagnosis);
        self.coverage.finish(&ranks, self.members.len(), diagnosis);
        diagnosis.timelines = timelines(self.members, self.timelines);
        diagnosis.timelines.sort_by_key(|timeline| timeline.rank.map_or(u64::MAX, u64::from));
    }
}

fn timelines(members: Vec<Member>, longest: Timelines) -> Vec<ProcessTimeline> {
    let origin = members.iter().filter_map(|member| Some(member.time.as_ref()?.start)).min().unwrap_or(0);
    let since_origin = |time: i64| time.max(origin).abs_diff(origin);
    let timeline = |member: Member| {
        let time = member.time.unwrap_or(origin..origin);
        ProcessTimeline {
            rank: member.rank,
            name: member.name,
            start_ns: since_origin(time.start),
            end_ns: since_origin(time.end),
            stalls: Vec::new(),
            stalls_omitted: member.stalls,
            collectives: Vec::new(),
            collectives_omitted: member.collectives,
        }
    };
    let mut timelines: Vec<_> = members.into_iter().map(timeline).collect();
    for (member, start, mut stall) in longest.stalls.into_items() {
        stall.start_ns = since_origin(start);
        timelines[member].stalls.push(stall);
        timelines[member].stalls_omitted -= 1;
    }
    for (member, start, mut collective) in longest.collectives.into_items() {
        let timeline = &mut timelines[member];
        collective.start_ns = since_origin(start);
        timeline.end_ns = timeline.end_ns.max(collective.start_ns.saturating_add(collective.duration_ns));
        timeline.collectives.push(collective);
        timeline.collectives_omitted -= 1;
    }
    for timeline in &mut timelines {
        timeline.stalls.sort_by_key(|stall| stall.start_ns);
        timeline.collectives.sort_by_key(|collective| collective.start_ns);
    }
    timelines
}
