//! Sums up one file's stalls by their cause, notes its longest call, and feeds the job's timelines.

use std::sync::Arc;

use foldhash::HashMap;

use super::class::Class;
use super::findings::{Site, SiteKey};
use super::longest::Longest;
use super::matching::RankCollective;
use super::names::UNNAMED;
use super::runs::Runs;
use super::stack::CallSite;
use super::store::Span;
use super::survey::{MAX_LISTED, Survey};
use super::sweep::{Cause, Detail, Observer, Wait};
use super::trace::Trace;
use crate::diagnosis::{CallTotal, CollectiveSpan, Stall, StallKind};

/// Past this many causes in a file, further ones are summed without their place.
const MAX_CAUSES: usize = 10_000;
/// Stands for the group of collectives that name none, which is taken to be the same on all ranks.
const UNNAMED_GROUP: u64 = 0;

/// The longest stalls and collectives of the job, each with its member's index and its start.
#[derive(Default)]
pub(super) struct Timelines {
    pub(super) stalls: Longest<(usize, i64, Stall)>,
    pub(super) collectives: Longest<(usize, i64, CollectiveSpan)>,
    /// How many devices have a lane.
    devices: usize,
}

struct Sum {
    calls: CallTotal,
    cost: CallTotal,
    busy_ns: u64,
    label: Arc<str>,
    /// The thread and the particulars of the longest.
    longest: (u32, Detail),
}

/// What one process of the file did.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) stalls: u64,
    pub(super) collectives: u64,
    pub(super) frees_in_empty_cache: u64,
    /// The kernels of its joint collectives, on the first device that ran one, each with its group's index.
    kernels: Vec<(u32, RankCollective)>,
    kernels_device: Option<usize>,
}

impl Counts {
    /// The kernels that can be matched with other ranks', by start. Those of several unnamed groups cannot.
    pub(super) fn matchable_kernels(&mut self) -> Vec<RankCollective> {
        let mut unnamed = self.kernels.iter().filter(|(_, step)| step.group == UNNAMED_GROUP);
        let is_ambiguous = unnamed.next().is_some_and(|first| unnamed.any(|other| other.0 != first.0));
        let mut steps: Vec<_> = std::mem::take(&mut self.kernels).into_iter().map(|(_, step)| step).collect();
        steps.retain(|step| !is_ambiguous || step.group != UNNAMED_GROUP);
        steps.sort_by_key(|step| step.start);
        steps
    }
}

/// A device's kernels, and its copies to and from the host.
pub(super) type Work = [Runs; 2];

/// All that a file adds to the job.
pub(super) struct Sums {
    /// For each process.
    pub(super) counts: Vec<Counts>,
    /// For each device that has a process.
    pub(super) work: Vec<Option<Work>>,
    /// Each cause, with its process.
    pub(super) sites: Vec<(usize, SiteKey, Site)>,
    pub(super) longest_call: Option<(Span, CallSite)>,
}

pub(super) struct Tally<'a> {
    trace: &'a Trace,
    survey: &'a Survey,
    /// Each process's index among the job's members.
    members: &'a [Option<usize>],
    timelines: &'a mut Timelines,
    sums: HashMap<Cause, Sum>,
    counts: Vec<Counts>,
    work: Vec<Option<Work>>,
    longest_call: Option<(Span, CallSite)>,
    listed_kernels: usize,
}

impl<'a> Tally<'a> {
    pub(super) fn new(
        trace: &'a Trace,
        survey: &'a Survey,
        members: &'a [Option<usize>],
        timelines: &'a mut Timelines,
    ) -> Self {
        let work = survey.devices.iter().map(|device| {
            let runs = Runs::new(survey.processes[device.process?].whole_time.as_ref()?, timelines.devices);
            timelines.devices += 1;
            Some([runs.clone(), runs])
        });
        let work = work.collect();
        Self {
            trace,
            survey,
            members,
            timelines,
            sums: HashMap::default(),
            counts: members.iter().map(|_| Counts::default()).collect(),
            work,
            longest_call: None,
            listed_kernels: 0,
        }
    }

    pub(super) fn finish(self) -> Sums {
        let Self { trace, survey, .. } = self;
        let sites = self.sums.into_iter().map(|(cause, sum)| {
            let (track, detail) = sum.longest;
            let collective = |kind: u32| trace.collectives[kind as usize].label.clone();
            let site = Site {
                calls: sum.calls,
                cost: sum.cost,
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
        Sums { counts: self.counts, work: self.work, sites: sites.collect(), longest_call: self.longest_call }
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
    #[inline]
    fn call(&mut self, span: Span, place: CallSite) {
        let weight = |span: Span| (span.class.is_call(), span.duration());
        if self.longest_call.is_none_or(|(longest, _)| weight(span) > weight(longest)) {
            self.longest_call = Some((span, place));
        }
    }

    fn work(&mut self, device: usize, work: Span) {
        let Some([kernels, copies]) = &mut self.work[device] else { return };
        match work.class {
            Class::Collective => {}
            Class::HostCopy => copies.add(work.start..work.end),
            _ => kernels.add(work.start..work.end),
        }
    }

    fn stall(&mut self, Wait { track, time, mut cause, detail }: Wait) {
        let Some(member) = self.members[cause.process] else { return };
        let counts = &mut self.counts[cause.process];
        counts.stalls += 1;
        counts.frees_in_empty_cache += u64::from(cause.kind == StallKind::Free && detail.in_empty_cache);

        if self.sums.len() >= MAX_CAUSES && !self.sums.contains_key(&cause) {
            cause.place = CallSite::default();
            cause.call = if cause.kind == StallKind::StartUp { UNNAMED } else { cause.call };
        }
        let sum = self.sums.entry(cause).or_insert_with(|| {
            let by = if cause.kind == StallKind::HeldUp { "held up by " } else { "" };
            let label = format!("{by}{}", site_key(self.trace, cause)).into();
            Sum {
                calls: CallTotal::default(),
                cost: CallTotal::default(),
                busy_ns: 0,
                label,
                longest: (track, detail),
            }
        });
        let duration_ns = time.end.abs_diff(time.start);
        if duration_ns > sum.calls.max_ns {
            sum.longest = (track, detail);
        }
        let cost_ns = detail.cost_ns.cast_unsigned();
        sum.calls.add_one(duration_ns);
        sum.cost.add_one(cost_ns);
        sum.busy_ns = sum.busy_ns.saturating_add_signed(detail.busy_ns);

        self.timelines.stalls.offer(duration_ns, || {
            let stall = Stall {
                start_ns: 0,
                duration_ns,
                cost_ns,
                thread: self.trace.tracks[track as usize].tid.clone(),
                device: detail.device.and_then(|device| self.survey.devices[device].ordinal),
                kind: cause.kind,
                label: sum.label.clone(),
            };
            (member, self.trace.base_ns + time.start, stall)
        });
    }

    fn collective(&mut self, device: usize, work: Span, exposed_ns: i64) {
        let Some(process) = self.survey.devices[device].process else { return };
        let Some(member) = self.members[process] else { return };
        let (counts, kind) = (&mut self.counts[process], &self.trace.collectives[work.name as usize]);
        counts.collectives += 1;
        if kind.is_joint
            && *counts.kernels_device.get_or_insert(device) == device
            && self.listed_kernels < MAX_LISTED
        {
            self.listed_kernels += 1;
            let group = self.trace.group_of(work.name).identity.unwrap_or(UNNAMED_GROUP);
            let (start, end) = (self.trace.base_ns + work.start, self.trace.base_ns + work.end);
            counts.kernels.push((
                kind.group,
                RankCollective { group, start, end, exposed_ns, label: kind.label.clone() },
            ));
        }

        let duration_ns = work.duration().cast_unsigned();
        self.timelines.collectives.offer(duration_ns, || {
            let label = kind.label.clone();
            let device = self.survey.devices[device].ordinal;
            (
                member,
                self.trace.base_ns + work.start,
                CollectiveSpan { start_ns: 0, duration_ns, device, label },
            )
        });
    }
}
