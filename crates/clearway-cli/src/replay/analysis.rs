//! Replays each device of a snapshot under the three policies, and fills in the report.

use std::panic::resume_unwind;
use std::thread;

use clearway::Builder;
use clearway_trace::{
    Breakdown, History, Layout, Policy, PyTorchOptions, Recorder, ReplayError, SiteId, Snapshot, Timeline,
    Workload,
};

use super::report::{Device, Fit, Holder, OutOfMemory, Parts, Refusal, Replayed, Report, Stranded};

const MAX_HOLDERS: usize = 50;
/// A program that searches for a batch size fails many times. The latest failures matter most.
const MAX_FAILURES: usize = 8;

pub(super) struct Question {
    pub(super) settings: Builder,
    pub(super) options: PyTorchOptions,
    pub(super) capacity_bytes: Option<u64>,
    pub(super) fit: bool,
}

impl Parts {
    fn new(events_done: usize, stream: u64, parts: &Breakdown) -> Self {
        Self {
            events_done,
            stream,
            reserved_bytes: parts.reserved_bytes,
            in_use_bytes: parts.in_use_bytes,
            waiting_bytes: parts.waiting_bytes,
            rounding_bytes: parts.rounding_bytes,
            fragmentation_bytes: parts.fragmentation_bytes,
            stranded_bytes: parts.stranded_bytes(),
            private_pool_bytes: parts.private_bytes,
            largest_piece_bytes: parts.largest_piece_bytes,
            stranded: parts.stranded.iter().map(|&(stream, bytes)| Stranded { stream, bytes }).collect(),
        }
    }

    fn of(layout: &Layout) -> Self {
        Self::new(layout.events_done, layout.stream, &layout.breakdown())
    }
}

impl Report {
    /// An error comes with the ordinal of its device.
    pub(super) fn new(snapshot: &Snapshot, question: &Question) -> Result<Self, (usize, ReplayError)> {
        let (mut devices, mut applies) = (Vec::new(), [false; NOTES.len()]);
        for timeline in snapshot.devices() {
            let failed = |error| (timeline.device(), error);
            let workload = Workload::new(timeline).map_err(failed)?;
            devices.push(
                Analyst { snapshot, timeline, workload: &workload, question }.device().map_err(failed)?,
            );
            for (applies, (condition, _)) in applies.iter_mut().zip(NOTES) {
                *applies |= condition(timeline, &workload);
            }
        }
        Ok(Self {
            schema: 1,
            recorded_with: match snapshot.recorder() {
                Recorder::Clearway => "clearway",
                Recorder::PyTorchExpandable => "pytorch-expandable",
                _ => "pytorch",
            },
            alloc_conf: question.options.to_string(),
            capacity_bytes: question.capacity_bytes,
            devices,
            notes: NOTES
                .iter()
                .zip(applies)
                .filter(|&(_, applies)| applies)
                .map(|(note, _)| note.1)
                .collect(),
        })
    }
}

type Condition = fn(&Timeline, &Workload<'_>) -> bool;

/// Where a replay differs from the run, the reader must know.
const NOTES: [(Condition, &str); 6] = [
    (
        |timeline, _| timeline.history() == History::Partial,
        "partial: the events begin mid-run. The recorded figure includes what was cached by then, while the \
         replays start from the live blocks alone. To see the whole run, call \
         torch.cuda.memory._record_memory_history() before the first allocation.",
    ),
    (
        |timeline, _| timeline.history() == History::None,
        "none: the file has no events, so the recorded figures are those of its final state, the replays show \
         only how its live blocks pack, and the run's peak is unknown. Call \
         torch.cuda.memory._record_memory_history() before the first allocation.",
    ),
    (
        |_, workload| workload.empty_cache_count() > 0,
        "PyTorch gave memory back during this run, as empty_cache() does. Each replay empties its cache at \
         the same points.",
    ),
    (
        |_, workload| workload.device_full_count() > 0,
        "The recorded device seems to have been full at times, so that PyTorch released its cache. Each \
         replay does the same there, except under --capacity and --fit, where it meets a full device itself.",
    ),
    (
        |timeline, _| timeline.out_of_memory_count() > 0,
        "Requests that failed in the recording count in no peak and no capacity. The run needs more than these.",
    ),
    (
        |_, workload| workload.has_private_pools(),
        "The run has private pools, as CUDA graphs do. The models of PyTorch keep them apart, while Clearway's \
         replay treats their requests as ordinary ones, which favours it.",
    ),
];

struct Analyst<'a> {
    snapshot: &'a Snapshot,
    timeline: &'a Timeline,
    workload: &'a Workload<'a>,
    question: &'a Question,
}

impl Analyst<'_> {
    fn device(&self) -> Result<Device, ReplayError> {
        let Question { settings, options, .. } = self.question;
        let policies = [
            ("pytorch", Policy::PyTorch(options.clone())),
            ("pytorch-expandable", Policy::PyTorchExpandable(options.clone())),
            ("clearway", Policy::Clearway(Box::new(settings.clone()))),
        ];
        thread::scope(|scope| {
            let replays =
                policies.each_ref().map(|(name, policy)| scope.spawn(move || self.replay(name, policy)));
            let recorded_layout = self.timeline.recorded_layout();
            let holders =
                self.timeline.holders_at_peak().into_iter().take(MAX_HOLDERS).map(|holder| Holder {
                    site: self.site(holder.site),
                    count: holder.count,
                    requested_bytes: holder.requested_bytes,
                    largest_bytes: holder.largest_bytes,
                });
            let replays =
                replays.into_iter().map(|replay| replay.join().unwrap_or_else(|panic| resume_unwind(panic)));
            Ok(Device {
                device: self.timeline.device(),
                history: self.timeline.history().as_str(),
                events: self.timeline.events().len(),
                requests: self.workload.request_count(),
                peak_requested_bytes: self.timeline.peak_requested_bytes(),
                recorded_peak_reserved_bytes: self.timeline.recorded_peak_reserved_bytes(),
                recorded_breakdown: Parts::of(&recorded_layout),
                largest_at_peak: holders.collect(),
                out_of_memory_count: self.timeline.out_of_memory_count(),
                out_of_memory: self.failures(&policies)?,
                policies: replays.collect::<Result<_, _>>()?,
                recorded_layout,
            })
        })
    }

    fn site(&self, site: Option<SiteId>) -> Option<String> {
        site.map(|site| self.snapshot.sites()[site.index()].to_string())
    }

    fn replay(&self, name: &'static str, policy: &Policy) -> Result<Replayed, ReplayError> {
        let outcome = self.workload.replay(policy, self.question.capacity_bytes)?;
        let fit = self.question.fit.then(|| self.workload.fit(policy)).transpose()?;
        let was_limited = self.question.capacity_bytes.is_some() || outcome.refusal.is_some();
        Ok(Replayed {
            name,
            peak_reserved_bytes: outcome.peak_reserved_bytes,
            fits: was_limited.then_some(outcome.refusal.is_none()),
            refusal: outcome.refusal.map(|refusal| Refusal {
                event: refusal.event,
                request: refusal.request,
                requested_bytes: refusal.requested_bytes,
                stream: refusal.stream,
                site: self.site(refusal.site),
            }),
            fit: fit.map(|found| {
                found.map(|fit| Fit {
                    capacity_bytes: fit.capacity_bytes,
                    lower_bound_bytes: fit.lower_bound_bytes,
                    larger_failure_bytes: fit.larger_failure_bytes,
                })
            }),
            breakdown: Parts::of(&outcome.layout),
            reserved: outcome.reserved,
            layout: outcome.layout,
        })
    }

    fn failures(&self, policies: &[(&'static str, Policy)]) -> Result<Vec<OutOfMemory>, ReplayError> {
        let mut failures = Vec::new();
        for failure in self.timeline.out_of_memory().rev().take(MAX_FAILURES) {
            let grants = |(name, policy): &(_, Policy)| {
                self.workload.grants(policy, failure.capacity_bytes(), failure.event).map(|yes| (*name, yes))
            };
            // Under a limit, the file does not say how much the allocator could have had.
            let is_asked = failures.is_empty() && failure.cause != clearway_trace::Cause::Limit;
            failures.push(OutOfMemory {
                event: failure.event,
                cause: failure.cause.as_str(),
                requested_bytes: failure.requested_bytes,
                site: self.site(failure.site),
                device_free_bytes: failure.device_free_bytes,
                breakdown: Parts::new(failure.event, failure.stream, &failure.breakdown),
                granted: is_asked.then(|| policies.iter().map(grants).collect()).transpose()?,
                verdict: failure.cause,
            });
        }
        failures.reverse();
        Ok(failures)
    }
}
