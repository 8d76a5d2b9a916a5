//! What is kept of each process of the job, over all the files that show it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::lateness::Straggler;
use super::matching::RankCollective;
use super::survey::Process;
use super::tally::{Counts, Timelines, Work};
use super::trace::Trace;
use crate::diagnosis::{BusySpan, GpuTime, GpuTimeline, Overview, ProcessTimeline, Stall, StallKind};

/// A member's collectives in one file.
struct Window {
    start: i64,
    /// Those of named groups as they were issued, and those that can be matched as they ran.
    issues: Vec<RankCollective>,
    kernels: Vec<RankCollective>,
}

#[derive(Default)]
struct Gpu {
    time: GpuTime,
    /// Its work in each file, with the time at which the file begins.
    work: Vec<(i64, Work)>,
}

#[derive(Default)]
pub(super) struct Member {
    pub(super) rank: Option<u32>,
    pub(super) name: String,
    /// The lengths of its traces together.
    pub(super) length_ns: u64,
    time: Option<Range<i64>>,
    stalls: u64,
    collectives: u64,
    windows: Vec<Window>,
    gpus: BTreeMap<Option<u32>, Gpu>,
}

impl Member {
    pub(super) fn new(rank: Option<u32>, name: String) -> Self {
        Self { rank, name, ..Self::default() }
    }

    pub(super) fn add_file(&mut self, trace: &Trace, process: &Process, mut counts: Counts) {
        self.stalls += counts.stalls;
        self.collectives += counts.collectives;
        let Some(time) = &process.whole_time else { return };
        self.length_ns = self.length_ns.saturating_add(time.end.abs_diff(time.start));
        let time = trace.base_ns + time.start..trace.base_ns + time.end;
        let whole = self.time.get_or_insert(time.clone());
        *whole = whole.start.min(time.start)..whole.end.max(time.end);
        let issues = process.issues.iter().filter_map(|issue| {
            let kind = &trace.collectives[issue.kind as usize];
            let group = trace.group_of(issue.kind).identity.filter(|_| kind.is_joint)?;
            let (start, end) = (trace.base_ns + issue.start, trace.base_ns + issue.end);
            Some(RankCollective { group, start, end, exposed_ns: 0, label: kind.label.clone() })
        });
        self.windows.push(Window {
            start: time.start,
            issues: issues.collect(),
            kernels: counts.matchable_kernels(),
        });
    }

    pub(super) fn add_gpu(&mut self, device: Option<u32>, start: i64, time: GpuTime, work: Work) {
        let gpu = self.gpus.entry(device).or_default();
        (gpu.time.rank, gpu.time.device) = (self.rank, device);
        gpu.time.add(time);
        gpu.work.push((start, work));
    }

    /// Puts the times for which it was late on its timeline.
    pub(super) fn add_delays(&mut self, straggler: &Straggler, timelines: &mut Timelines) {
        self.stalls += straggler.delays.len() as u64;
        for delay in &straggler.delays {
            let duration_ns = delay.time.end.abs_diff(delay.time.start);
            timelines.stalls.offer(duration_ns, || {
                let stall = Stall {
                    start_ns: 0,
                    duration_ns,
                    cost_ns: delay.cost_ns.cast_unsigned(),
                    thread: "".into(),
                    device: None,
                    kind: StallKind::LateRank,
                    label: format!("late to {}", delay.label).into(),
                };
                (straggler.sequence, delay.time.start, stall)
            });
        }
    }

    /// Its collectives over all files: as they were issued, and as they ran.
    pub(super) fn take_steps(&mut self) -> (Vec<RankCollective>, Vec<RankCollective>) {
        self.windows.sort_by_key(|window| window.start);
        let (mut issues, mut kernels) = (Vec::new(), Vec::new());
        for window in self.windows.drain(..) {
            issues.extend(window.issues);
            kernels.extend(window.kernels);
        }
        (issues, kernels)
    }
}

pub(super) fn overview(members: &[Member]) -> Overview {
    let mut gpus: Vec<_> =
        members.iter().flat_map(|member| member.gpus.values()).map(|gpu| gpu.time).collect();
    gpus.sort_by_key(|gpu| gpu.rank.map_or(u64::MAX, u64::from));
    let mut all = GpuTime::default();
    gpus.iter().for_each(|&gpu| all.add(gpu));
    Overview {
        length_ns: members.iter().map(|member| member.length_ns).max().unwrap_or(0),
        gpu_idle_share: (all.length_ns > 0).then(|| all.idle_ns as f64 / all.length_ns as f64),
        longest_call: None,
        gpus,
    }
}

/// The timelines by rank, on a clock that starts with the first of them.
pub(super) fn timelines(members: Vec<Member>, longest: Timelines) -> Vec<ProcessTimeline> {
    let origin = members.iter().filter_map(|member| Some(member.time.as_ref()?.start)).min().unwrap_or(0);
    let since_origin = |time: i64| time.max(origin).abs_diff(origin);
    let gpu_timeline = |(device, gpu): (Option<u32>, Gpu)| {
        let [kernels, copies] = [0, 1].map(|lane| {
            let files = gpu.work.iter().map(|(start, work)| (since_origin(*start), &work[lane].spans));
            let mut spans: Vec<_> =
                files.flat_map(|(by_ns, spans)| spans.iter().map(move |span| shifted(span, by_ns))).collect();
            spans.sort_by_key(|span| span.start_ns);
            spans
        });
        GpuTimeline { device, kernels, copies }
    };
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
            gpus: member.gpus.into_iter().map(gpu_timeline).collect(),
        }
    };
    let mut timelines: Vec<_> = members.into_iter().map(timeline).collect();
    for (member, start, mut stall) in longest.stalls.into_items() {
        stall.start_ns = since_origin(start);
        // A rank may be late from before any trace begins.
        stall.duration_ns = stall.duration_ns.saturating_sub(start.min(origin).abs_diff(origin));
        timelines[member].stalls.push(stall);
        timelines[member].stalls_omitted -= 1;
    }
    for (member, start, mut collective) in longest.collectives.into_items() {
        collective.start_ns = since_origin(start);
        timelines[member].collectives.push(collective);
        timelines[member].collectives_omitted -= 1;
    }
    for timeline in &mut timelines {
        timeline.stalls.sort_by_key(|stall| stall.start_ns);
        timeline.collectives.sort_by_key(|collective| collective.start_ns);
    }
    timelines.sort_by_key(|timeline| timeline.rank.map_or(u64::MAX, u64::from));
    timelines
}

fn shifted(span: &BusySpan, by_ns: u64) -> BusySpan {
    BusySpan {
        start_ns: span.start_ns.saturating_add(by_ns),
        end_ns: span.end_ns.saturating_add(by_ns),
        ..*span
    }
}
