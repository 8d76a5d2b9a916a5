//! Replays each device of a snapshot under the three policies, and fills in the report.

use std::panic::resume_unwind;
use std::thread;

use clearway::Builder;
use clearway_trace::{
    Action, Breakdown, Cause, History, Layout, OriginId, Policy, PyTorchOptions, Recorder, ReplayError,
    Snapshot, Timeline, Workload,
};

use super::report::{
    Allocator, Callers, Device, Fit, Growth, Holder, LabelTotal, Model, OutOfMemory, Parts, Pinned, Pool,
    Refusal, Replayed, Report, Steps, Stranded,
};
use super::words::NO_STACK;
use super::{notes, verdict};
use crate::output::size;

const ALLOCATORS: [Allocator; 3] = [Allocator::PyTorch, Allocator::Expandable, Allocator::Clearway];
const MAX_HOLDERS: usize = 50;
/// Of a holder's labels, and of its callers.
const MAX_SHARES: usize = 8;
/// A program that searches for a batch size fails many times. The latest failures matter most.
const MAX_FAILURES: usize = 8;

pub(crate) struct Question {
    pub(crate) settings: Builder,
    pub(crate) options: PyTorchOptions,
    pub(crate) capacity_bytes: Option<u64>,
    pub(crate) fit: bool,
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
            private_pool_bytes: parts.private_bytes(),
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
    pub(crate) fn new(snapshot: &Snapshot, question: &Question) -> Result<Self, (usize, ReplayError)> {
        let recorded_with = match snapshot.recorder() {
            Recorder::Clearway => Allocator::Clearway,
            Recorder::PyTorchExpandable => Allocator::Expandable,
            _ => Allocator::PyTorch,
        };
        let (mut devices, mut notes) = (Vec::new(), notes::Notes::default());
        for timeline in snapshot.devices() {
            let failed = |error| (timeline.device(), error);
            let workload = &Workload::new(timeline).map_err(failed)?;
            devices.push(
                Analyst { snapshot, timeline, workload, question }.device(recorded_with).map_err(failed)?,
            );
            notes.add(timeline, workload);
        }
        let mut report = Self {
            schema: 1,
            judgement: Default::default(),
            comparison: None,
            recorded_with,
            alloc_conf: question.options.to_string(),
            capacity_bytes: question.capacity_bytes,
            devices,
            pinned: snapshot.pinned().map(pinned),
            notes: notes.finish(snapshot),
        };
        verdict::judge(&mut report, &question.options);
        Ok(report)
    }
}

fn site(timeline: &Timeline, origin: Option<OriginId>) -> Option<String> {
    timeline.origin(origin).map(|origin| origin.name.to_string())
}

/// A line of the program's own with one caller needs no more words.
fn holder(timeline: &Timeline, holder: clearway_trace::Holder) -> Holder {
    let is_in_library = timeline.origin(holder.origin).is_some_and(|origin| origin.stack.is_in_library);
    let shown_callers = if is_in_library || holder.callers.len() > 1 { MAX_SHARES } else { 0 };
    let labels = holder.labels.iter().take(MAX_SHARES);
    let callers = holder.callers.iter().take(shown_callers).map(|(frames, bytes)| Callers {
        frames: frames.iter().map(ToString::to_string).collect(),
        requested_bytes: *bytes,
    });
    Holder {
        site: site(timeline, holder.origin),
        count: holder.count,
        requested_bytes: holder.requested_bytes,
        largest_bytes: holder.largest_bytes,
        labels: labels
            .map(|(label, bytes)| LabelTotal { label: label.to_string(), requested_bytes: *bytes })
            .collect(),
        callers: callers.collect(),
        origin: holder.origin,
    }
}

fn holders(timeline: &Timeline) -> Vec<Holder> {
    timeline.holders_at_peak().into_iter().take(MAX_HOLDERS).map(|each| holder(timeline, each)).collect()
}

fn growth(timeline: &Timeline, loops: &[clearway_trace::Steps]) -> Vec<Growth> {
    let lines = timeline.growth(loops).into_iter().take(MAX_HOLDERS);
    let growth = |line: clearway_trace::Growth| Growth {
        site: site(timeline, line.holder.origin).unwrap_or_else(|| NO_STACK.into()),
        bytes_per_step: line.bytes_per_step,
        steps: line.steps,
        total_bytes: line.total_bytes,
        is_marked: line.is_marked,
        added: holder(timeline, line.holder),
    };
    lines.map(growth).collect()
}

fn pinned(timeline: &Timeline) -> Pinned {
    // The host's events alone do not tell steps from a loop that makes a buffer for each weight.
    let mut loops = timeline.loops();
    loops.retain(|steps| steps.marker.is_some());
    Pinned {
        judgement: Default::default(),
        peak_requested_bytes: timeline.peak_requested_bytes(),
        peak_reserved_bytes: timeline.recorded_peak_reserved_bytes(),
        rounding_bytes: timeline.pinned_rounding_bytes(),
        unrounded_bytes: timeline.unrounded_cache_bytes(),
        largest_at_peak: holders(timeline),
        growth: growth(timeline, &loops),
    }
}

struct Analyst<'a> {
    snapshot: &'a Snapshot,
    timeline: &'a Timeline,
    workload: &'a Workload<'a>,
    question: &'a Question,
}

impl Analyst<'_> {
    fn policy(&self, name: Allocator, options: &PyTorchOptions) -> Policy {
        match name {
            Allocator::PyTorch => Policy::PyTorch(options.clone()),
            Allocator::Expandable => Policy::PyTorchExpandable(options.clone()),
            Allocator::Clearway => Policy::Clearway(Box::new(self.question.settings.clone())),
        }
    }

    fn device(&self, recorded_with: Allocator) -> Result<Device, ReplayError> {
        let timeline = self.timeline;
        let mut device = thread::scope(|scope| {
            let replays = ALLOCATORS.map(|name| scope.spawn(move || self.replay(name)));
            let (recorded_layout, loops) = (timeline.recorded_layout(), timeline.loops());
            let model = self.model(recorded_with)?;
            let replays =
                replays.into_iter().map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
            Ok::<_, ReplayError>(Device {
                device: timeline.device(),
                judgement: Default::default(),
                history: timeline.history().as_str(),
                events: timeline.events().len(),
                requests: self.workload.request_count(),
                peak_requested_bytes: timeline.peak_requested_bytes(),
                recorded_peak_reserved_bytes: timeline.recorded_peak_reserved_bytes(),
                recorded_breakdown: Parts::of(&recorded_layout),
                model,
                largest_at_peak: holders(timeline),
                growth: growth(timeline, &loops),
                steps: loops.into_iter().next().map(|it| Steps {
                    count: it.starts.len(),
                    are_enough: it.are_enough(),
                    marker: it.marker,
                    starts: it.starts,
                }),
                pools: self.pools(&recorded_layout),
                out_of_memory_count: timeline.out_of_memory_count(),
                out_of_memory: self.failures()?,
                policies: replays.collect::<Result<_, _>>()?,
                most_waiting: site(timeline, recorded_layout.most_waiting()),
                how_to_record: notes::how_to_record(timeline),
                recorded_layout,
            })
        })?;
        for name in ALLOCATORS {
            if let Some(capacity_bytes) = self.question.capacity_bytes
                && device.policy(name).refusal.is_none()
                && let Some((fits, reason)) = self.doubt(&device, name, capacity_bytes)?
            {
                let policy = &mut device.policies[name as usize];
                (policy.fits, policy.reason) = (Some(fits), Some(reason));
            }
            let found_bytes = device.policy(name).fit.iter().flatten().map(|fit| fit.capacity_bytes).next();
            let doubt = found_bytes.map(|bytes| self.doubt(&device, name, bytes)).transpose()?.flatten();
            if let Some(Some(fit)) = &mut device.policies[name as usize].fit {
                fit.doubt = doubt.map(|(_, reason)| reason);
            }
        }
        Ok(device)
    }

    fn model(&self, policy: Allocator) -> Result<Model, ReplayError> {
        let retraced = self.workload.retrace(&self.policy(policy, self.snapshot.options()))?;
        let (peak_reserved_bytes, recorded_bytes) =
            (retraced.map(|it| it.0), self.timeline.recorded_peak_reserved_bytes());
        // A history that begins mid-run begins with a cache, and Clearway releases in the background.
        let shortfall_bytes = match retraced {
            Some((_, bytes))
                if self.timeline.history() == History::Complete && policy != Allocator::Clearway =>
            {
                bytes
            }
            _ => recorded_bytes.saturating_sub(peak_reserved_bytes.unwrap_or(0)),
        };
        let is_close =
            |bytes: u64| bytes.abs_diff(recorded_bytes).max(shortfall_bytes) <= recorded_bytes / 100;
        Ok(Model {
            policy,
            peak_reserved_bytes,
            shortfall_bytes,
            reproduces: peak_reserved_bytes.is_some_and(is_close),
        })
    }

    fn replay(&self, name: Allocator) -> Result<Replayed, ReplayError> {
        let (policy, capacity_bytes) =
            (&self.policy(name, &self.question.options), self.question.capacity_bytes);
        let outcome = self.workload.replay(policy, capacity_bytes)?;
        let fit = self.question.fit.then(|| self.workload.fit(policy)).transpose()?;
        let was_limited = capacity_bytes.is_some() || outcome.refusal.is_some();
        let unlimited_bytes = if was_limited {
            self.workload.peak_bytes(policy, None)?
        } else {
            Some(outcome.peak_reserved_bytes)
        };
        let worst_case = self.workload.worst_case(policy).map(|worst| self.workload.peak_bytes(&worst, None));
        let worst_case_bytes =
            worst_case.transpose()?.flatten().map(|it| it.max(unlimited_bytes.unwrap_or(0)));
        Ok(Replayed {
            name,
            peak_reserved_bytes: outcome.peak_reserved_bytes,
            worst_case_bytes,
            need_bytes: worst_case_bytes.or(unlimited_bytes),
            fits: was_limited.then_some(Some(outcome.refusal.is_none())),
            reason: None,
            refusal: outcome.refusal.map(|refusal| Refusal {
                event: refusal.event,
                request: refusal.request,
                requested_bytes: refusal.requested_bytes,
                stream: refusal.stream,
                site: site(self.timeline, refusal.origin),
            }),
            fit: fit.map(|found| {
                found.map(|fit| Fit {
                    capacity_bytes: fit.capacity_bytes,
                    lower_bound_bytes: fit.lower_bound_bytes,
                    larger_failure_bytes: fit.larger_failure_bytes,
                    doubt: None,
                })
            }),
            breakdown: Parts::of(&outcome.layout),
            reserved: outcome.reserved,
            layout: outcome.layout,
        })
    }

    /// Why the run may not fit although its replay did, with `Some(false)` if it surely does not.
    fn doubt(
        &self,
        device: &Device,
        name: Allocator,
        capacity_bytes: u64,
    ) -> Result<Option<(Option<bool>, String)>, ReplayError> {
        let policy = &self.policy(name, &self.question.options);
        let fails =
            |policy: &Policy, bytes| self.workload.peak_bytes(policy, Some(bytes)).map(|it| it.is_none());
        if let Some(failure) = device.final_failure() {
            let request =
                format!("the request for {} that failed in the recording", size(failure.requested_bytes));
            return Ok(Some(match self.workload.grants(policy, capacity_bytes, failure.event)? {
                true => (None, format!("it grants {request}, but the run ends there")),
                false => (Some(false), format!("it refuses {request}")),
            }));
        }
        let start_bytes = self.timeline.levels().next().map_or(0, |level| level.reserved_bytes);
        // What a partial history's cache adds is the recorded allocator's alone.
        let is_affected = self.timeline.history() == History::Complete || name == device.model.policy;
        let is_tight = is_affected && device.recorded_peak_reserved_bytes > capacity_bytes;
        let unexplained_bytes = if is_tight { device.unexplained_bytes() } else { 0 };
        let reason = if start_bytes > capacity_bytes {
            format!(
                "the run had reserved {} before the history begins, for work that it lacks",
                size(start_bytes)
            )
        } else if self.workload.worst_case(policy).map_or(Ok(false), |worst| fails(&worst, capacity_bytes))? {
            "it fits if the streams were as idle as they seem, and fails if they were always busy".into()
        } else if unexplained_bytes > 0 && fails(policy, capacity_bytes.saturating_sub(unexplained_bytes))? {
            format!("its margin is less than the {} that the model does not explain", size(unexplained_bytes))
        } else {
            return Ok(None);
        };
        Ok(Some((None, reason)))
    }

    fn failures(&self) -> Result<Vec<OutOfMemory>, ReplayError> {
        let mut failures = Vec::new();
        for failure in self.timeline.out_of_memory().rev().take(MAX_FAILURES) {
            let grants = |name| {
                let policy = self.policy(name, &self.question.options);
                Ok::<_, ReplayError>((
                    name,
                    self.workload.grants(&policy, failure.capacity_bytes(), failure.event)?,
                ))
            };
            // Under a limit, the file does not say how much the allocator could have had.
            let is_asked = failures.is_empty() && failure.cause != Cause::Limit;
            let mut later = self.timeline.events()[failure.event..].iter();
            failures.push(OutOfMemory {
                event: failure.event,
                cause: failure.cause.as_str(),
                requested_bytes: failure.requested_bytes,
                site: site(self.timeline, failure.origin),
                is_final: failures.is_empty() && !later.any(|event| event.action == Action::Alloc),
                waiting_site: site(self.timeline, failure.waiting),
                device_free_bytes: failure.device_free_bytes,
                breakdown: Parts::new(failure.event, failure.stream, &failure.breakdown),
                granted: is_asked.then(|| ALLOCATORS.into_iter().map(grants).collect()).transpose()?,
                verdict: failure.cause,
            });
        }
        failures.reverse();
        Ok(failures)
    }

    /// The private pools that this device used, the largest first.
    fn pools(&self, at_peak: &Layout) -> Vec<Pool> {
        let failure = self.timeline.out_of_memory().next_back();
        let idle = failure.map_or_else(|| at_peak.breakdown(), |failure| failure.breakdown).pools;
        let mut pools: Vec<_> =
            (0..).zip(self.timeline.pools()).filter(|(_, it)| it.peak_reserved_bytes > 0).collect();
        pools.sort_by_key(|(_, pool)| std::cmp::Reverse(pool.peak_reserved_bytes));
        let pool = |(number, pool): (u32, clearway_trace::PoolUse)| Pool {
            id: pool.id,
            graphs: self.workload.capture_count(number),
            device_peak_bytes: pool.device_peak_bytes,
            site: site(self.timeline, pool.origin),
            peak_requested_bytes: pool.peak_requested_bytes,
            peak_reserved_bytes: pool.peak_reserved_bytes,
            idle_bytes: idle.iter().find(|each| each.0 == number).map_or(0, |each| each.1),
        };
        pools.into_iter().take(MAX_HOLDERS).map(pool).collect()
    }
}
