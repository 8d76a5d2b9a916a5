//! Sums up one file's stalls by their cause, and feeds the job's timelines.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::findings::{Site, SiteKey};
use super::longest::Longest;
use super::names::UNNAMED;
use super::stack::Place;
use super::store::Span;
use super::survey::Survey;
use super::sweep::{Cause, Detail, Observer};
use super::trace::Trace;
use crate::check::{CallTotal, CollectiveSpan, Stall, StallKind};

/// Past this many causes in a file, further ones are summed without their place.
const MAX_CAUSES: usize = 10_000;

/// The longest stalls and collectives of the job, each with its member's index and its start.
#[derive(Default)]
pub(super) struct Timelines {
    pub(super) stalls: Longest<(usize, i64, Stall)>,
    pub(super) collectives: Longest<(usize, i64, CollectiveSpan)>,
}

struct Sum {
    calls: CallTotal,
    busy_ns: u64,
    label: Arc<str>,
    /// The thread and the particulars of the longest.
    longest: (u32, Detail),
}

/// What one process of the file did.
#[derive(Clone, Default)]
pub(super) struct Counts {
    pub(super) stalls: u64,
    pub(super) collectives: u64,
    pub(super) frees_in_empty_cache: u64,
    pub(super) collective_time: Option<Range<i64>>,
}

pub(super) struct Tally<'a> {
    trace: &'a Trace,
    survey: &'a Survey,
    /// Each process's index among the job's members.
    members: &'a [Option<usize>],
    timelines: &'a mut Timelines,
    sums: HashMap<Cause, Sum>,
    counts: Vec<Counts>,
}

impl<'a> Tally<'a> {
    pub(super) fn new(
        trace: &'a Trace,
        survey: &'a Survey,
        members: &'a [Option<usize>],
        timelines: &'a mut Timelines,
    ) -> Self {
        Self {
            trace,
            survey,
            members,
            timelines,
            sums: HashMap::default(),
            counts: vec![Counts::default(); members.len()],
        }
    }

    /// The counts of each process, and each cause with its process.
    pub(super) fn finish(self) -> (Vec<Counts>, Vec<(usize, SiteKey, Site)>) {
        let Self { trace, survey, .. } = self;
        let sites = self.sums.into_iter().map(|(cause, sum)| {
            let (track, detail) = sum.longest;
            let collective = |kind: u32| trace.collectives[kind as usize].label.clone();
            let site = Site {
                calls: sum.calls,
                busy_ns: sum.busy_ns,
                thread: trace.tracks[track as usize].tid.clone(),
                device: detail.device.and_then(|device| survey.devices[device].ordinal),
                collective: detail.collective.map(collective),
                rival: detail.rival.map(collective),
                subject: (detail.subject != UNNAMED).then(|| trace.names.get(detail.subject).into()),
                ..Site::default()
            };
            (cause.process, site_key(trace, cause), site)
        });
        (self.counts, sites.collect())
    }
}

fn site_key(trace: &Trace, cause: Cause) -> SiteKey {
    SiteKey {
        kind: cause.kind,
        call: trace.names.get(cause.call).into(),
        operator: cause.place.operator(&trace.names),
        python: cause.place.python(&trace.names),
        concern: cause.concern,
    }
}

impl Observer for Tally<'_> {
    fn stall(&mut self, track: u32, time: Range<i64>, mut cause: Cause, detail: Detail) {
        let Some(member) = self.members[cause.process] else { return };
        let counts = &mut self.counts[cause.process];
        counts.stalls += 1;
        counts.frees_in_empty_cache += u64::from(cause.kind == StallKind::Free && detail.in_empty_cache);

        if self.sums.len() >= MAX_CAUSES && !self.sums.contains_key(&cause) {
            cause.place = Place::default();
            cause.call = if cause.kind == StallKind::StartUp { UNNAMED } else { cause.call };
        }
        let sum = self.sums.entry(cause).or_insert_with(|| {
            let by = if cause.kind == StallKind::HeldUp { "held up by " } else { "" };
            let label = format!("{by}{}", site_key(self.trace, cause)).into();
            Sum { calls: CallTotal::default(), busy_ns: 0, label, longest: (track, detail) }
        });
        let duration_ns = time.end.abs_diff(time.start);
        if duration_ns > sum.calls.max_ns {
            sum.longest = (track, detail);
        }
        sum.calls.add_one(duration_ns);
        sum.busy_ns = sum.busy_ns.saturating_add_signed(detail.busy_ns);

        self.timelines.stalls.offer(duration_ns, || {
            let stall = Stall {
                start_ns: 0,
                duration_ns,
                thread: self.trace.tracks[track as usize].tid.clone(),
                device: detail.device.and_then(|device| self.survey.devices[device].ordinal),
                kind: cause.kind,
                label: sum.label.clone(),
            };
            (member, self.trace.base_ns + time.start, stall)
        });
    }

    fn collective(&mut self, process: usize, device: usize, work: Span) {
        let Some(member) = self.members[process] else { return };
        let counts = &mut self.counts[process];
        counts.collectives += 1;
        let time = counts.collective_time.get_or_insert(work.start..work.end);
        time.end = time.end.max(work.end);

        let duration_ns = work.duration().cast_unsigned();
        self.timelines.collectives.offer(duration_ns, || {
            let label = self.trace.collectives[work.name as usize].label.clone();
            let device = self.survey.devices[device].ordinal;
            (
                member,
                self.trace.base_ns + work.start,
                CollectiveSpan { start_ns: 0, duration_ns, device, label },
            )
        });
    }
}
