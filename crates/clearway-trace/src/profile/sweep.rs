//! The second pass over a trace: finds each stall, what it waited for, what it cost, and the place behind it.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashSet;

use super::NOTICEABLE_NS;
use super::activity::{Activity, CLOCK_SLACK_NS};
use super::class::Class;
use super::convoy::{Flush, Flushes};
use super::cost::{Costs, Role};
use super::findings::frees_as_it_goes;
use super::names::UNNAMED;
use super::stack::{CallSite, Context, Frame, Stack};
use super::store::Span;
use super::survey::{FirstLaunch, MAX_LISTED, Process, Survey};
use super::trace::Trace;
use crate::diagnosis::StallKind;

/// Ordinary calls reach a few milliseconds when the host is busy, and start-up takes far longer.
const START_UP_NS: i64 = 10_000_000;
/// A device runs a few collectives at once, but a damaged trace may claim any number.
const MAX_IN_FLIGHT: usize = 4096;
/// These read a value from the device, or have a result whose shape depends on one.
const READERS: [&str; 9] = [
    "aten::item",
    "aten::is_nonzero",
    "aten::equal",
    "aten::nonzero",
    "aten::masked_select",
    "aten::_unique2",
    "aten::unique_dim",
    "aten::unique_consecutive",
    "aten::repeat_interleave",
];

/// Why a stall matters, the gravest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Concern {
    /// It waited for a collective, on a rank that was busy with another group too.
    OtherGroup,
    Collective,
    /// A free waited for a device that its thread does not use.
    OtherDevice,
    /// It only cost its time.
    Time,
    /// PyTorch waits and empties its cache before it captures a graph.
    BeforeCapture,
    /// It kept nothing waiting that the program could have done.
    Harmless,
}

/// What stalls have in common if they are reported together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Cause {
    pub(super) process: usize,
    pub(super) kind: StallKind,
    pub(super) concern: Concern,
    pub(super) call: u32,
    pub(super) place: CallSite,
}

/// The particulars of one stall.
#[derive(Clone, Copy, Default)]
pub(super) struct Detail {
    /// The device's index in the survey.
    pub(super) device: Option<usize>,
    /// For how much of the stall that device was at work.
    pub(super) busy_ns: i64,
    /// For how long it left a device without a kernel, or held other work up.
    pub(super) cost_ns: i64,
    /// The kinds of the collective that it waited for, and of one of another group.
    pub(super) collective: Option<u32>,
    pub(super) rival: Option<u32>,
    /// The kernel that was launched, or the call or operator that was held up.
    pub(super) subject: u32,
    pub(super) in_empty_cache: bool,
}

/// One stall of a thread.
pub(super) struct Wait {
    pub(super) track: u32,
    pub(super) time: Range<i64>,
    pub(super) cause: Cause,
    pub(super) detail: Detail,
}

/// Hears of calls and work by their starts, and of stalls and collectives in no order.
pub(super) trait Observer {
    /// A driver call or an operator, with the place around it.
    fn call(&mut self, span: Span, place: CallSite);
    fn work(&mut self, device: usize, work: Span);
    fn stall(&mut self, wait: Wait);
    /// For the last `exposed_ns` of its time, the device computed nothing.
    fn collective(&mut self, device: usize, work: Span, exposed_ns: i64);
}

/// A call that may have waited, until the pass reaches its end.
struct OpenCall {
    span: Span,
    context: Context,
    is_first_of_its_name: bool,
    first_launch: Option<FirstLaunch>,
    /// How long each device of the process had been busy when it began, and how long in collectives alone.
    before: Vec<(i64, [i64; 2])>,
}

struct Sweep<'a, O> {
    trace: &'a Trace,
    survey: &'a Survey,
    observer: &'a mut O,
    /// For each device.
    devices: Vec<Activity>,
    costs: Vec<Costs>,
    /// The collectives on devices by end and number.
    in_flight: BTreeMap<(i64, usize), Span>,
    collectives: usize,
    /// For each track.
    stacks: Vec<Stack>,
    latest_flushes: Vec<Option<Flush>>,
    /// For each process.
    flushes: Vec<Flushes>,
    /// The link of the latest copy that kept its thread waiting.
    blocked_copies: Vec<u64>,
    /// By end and thread. A thread is in one at most.
    open: BTreeMap<(i64, u32), OpenCall>,
    /// The operators and calls that each process has run, and the places where it has freed on an idle device.
    seen: HashSet<(u32, u32)>,
    seen_idle_frees: HashSet<(usize, CallSite)>,
    /// For each name.
    empties_cache: Vec<bool>,
}

/// Returns what each device did.
pub(super) fn sweep(trace: &Trace, survey: &Survey, observer: &mut impl Observer) -> Vec<Activity> {
    let mut sweep = Sweep {
        trace,
        survey,
        observer,
        devices: survey.devices.iter().map(|_| Activity::new()).collect(),
        costs: survey.devices.iter().map(|_| Costs::new()).collect(),
        in_flight: BTreeMap::new(),
        collectives: 0,
        blocked_copies: vec![0; survey.processes.len()],
        stacks: survey.lanes.iter().map(|_| Stack::default()).collect(),
        latest_flushes: vec![None; survey.lanes.len()],
        flushes: survey.processes.iter().map(|_| Flushes::default()).collect(),
        open: BTreeMap::new(),
        seen: HashSet::default(),
        seen_idle_frees: HashSet::default(),
        empties_cache: trace
            .names
            .iter()
            .map(|name| name.contains("empty_cache") || name.contains("emptyCache"))
            .collect(),
    };
    for span in trace.spans.by_time() {
        sweep.close_calls(span.start);
        if span.class.is_work() { sweep.work(span) } else { sweep.host(span) }
    }
    sweep.close_calls(i64::MAX);
    (0..survey.lanes.len() as u32).for_each(|track| sweep.advance(track, None));
    sweep.close_collectives(i64::MAX);
    sweep.costs.into_iter().flat_map(Costs::finish).for_each(|wait| sweep.observer.stall(wait));
    sweep.devices
}

impl<'a, O: Observer> Sweep<'a, O> {
    fn process(&self, track: u32) -> (usize, &'a Process) {
        let index = self.survey.lanes[track as usize].owner;
        (index, &self.survey.processes[index])
    }

    fn work(&mut self, mut span: Span) {
        self.close_collectives(span.start);
        let device = self.survey.lanes[span.track as usize].owner;
        if let Some(process) = self.survey.devices[device].process {
            // ROCm makes some copies with a kernel.
            if span.link != 0 && span.link == self.blocked_copies[process] && span.class == Class::Kernel {
                span.class = Class::HostCopy;
            }
            if let Some(time) = &self.survey.processes[process].whole_time {
                (span.start, span.end) = (span.start.max(time.start), span.end.max(time.start));
            }
        }
        let activity = &mut self.devices[device];
        let is_collective = span.class == Class::Collective;
        let is_joint = is_collective && self.trace.collectives[span.name as usize].is_joint;
        let needed_from = self.survey.needed_from.get(self.collectives).filter(|_| is_collective);
        activity.add(span, is_joint, needed_from.copied().unwrap_or(span.start), |kernel| {
            self.costs[device].add_kernel(kernel);
        });
        if is_collective {
            activity.add_collective(self.trace.collectives[span.name as usize].group, span);
            self.collectives += 1;
            self.in_flight.insert((span.end, self.collectives), span);
        }
        self.observer.work(device, span);
    }

    #[inline]
    fn close_collectives(&mut self, time: i64) {
        while let Some((&(end, _), &span)) = self.in_flight.first_key_value()
            && (end <= time || self.in_flight.len() > MAX_IN_FLIGHT)
        {
            self.in_flight.pop_first();
            let device = self.survey.lanes[span.track as usize].owner;
            self.observer.collective(device, span, self.devices[device].exposed_ns(span));
        }
    }

    fn host(&mut self, span: Span) {
        let (track, (index, process)) = (span.track as usize, self.process(span.track));
        self.advance(span.track, Some(span.start));
        let is_in_call =
            self.stacks[track].top().is_some_and(|frame| frame.class.is_call() && span.end <= frame.end);
        let is_first = (span.class == Class::Operator || span.class.is_call())
            && self.seen.len() < MAX_LISTED
            && self.seen.insert((index as u32, span.name));
        let empties_cache = span.class != Class::Issue && self.empties_cache[span.name as usize];
        let context = self.stacks[track].push(span, is_first, empties_cache);
        if span.class == Class::Operator || span.class.is_call() {
            self.observer.call(span, context.place);
        }
        // The runtime's call already covers the driver's call inside it.
        if !span.class.is_call() || is_in_call {
            return;
        }

        if span.class.queues_work() {
            self.latest_flushes[track] = None;
        } else if matches!(span.class, Class::Free | Class::Pin) && process.threads > 1 {
            let flush = Flush::extend(self.latest_flushes[track], span, context.place);
            self.latest_flushes[track] = Some(flush);
            self.flushes[index].add(flush);
        }
        if span.may_have_waited() {
            if matches!(span.class, Class::Transfer | Class::BlockingCopy) {
                self.blocked_copies[index] = span.link;
            }
            let call = OpenCall {
                span,
                context,
                is_first_of_its_name: is_first,
                first_launch: self.survey.first_launches.get(&(span.track, span.start)).copied(),
                before: process
                    .devices
                    .iter()
                    .map(|&device| &self.devices[device])
                    .map(|device| (device.busy_ns(span.start), device.communicating_ns(span.start)))
                    .collect(),
            };
            self.open.insert((span.end, span.track), call);
            // Calls of one thread overlap only in a damaged trace, which must not fill the memory.
            if self.open.len() > 2 * self.survey.lanes.len() {
                self.open.pop_last();
            }
        }
    }

    /// Moves a thread on, and reports the times for which another held it up.
    fn advance(&mut self, track: u32, time: Option<i64>) {
        let lane = &self.survey.lanes[track as usize];
        self.stacks[track as usize].advance(time, |silence, frame: Option<&Frame>| {
            if silence.end - silence.start < NOTICEABLE_NS {
                return;
            }
            let subject =
                frame.filter(|frame| frame.class != Class::Issue).map_or(UNNAMED, |frame| frame.name);
            let allocates = self.trace.names.get(subject).starts_with("aten::empty");
            let flushes = &self.flushes[lane.owner];
            if let Some(flush) = flushes.blame(track, &silence, frame, allocates, !lane.devices.is_empty()) {
                let (kind, concern) = (StallKind::HeldUp, Concern::Time);
                let cause =
                    Cause { process: lane.owner, kind, concern, call: flush.call, place: flush.place };
                let (time, device) =
                    (silence.start.max(flush.start)..silence.end, lane.devices.first().copied());
                let detail = Detail { device, subject, cost_ns: time.end - time.start, ..Detail::default() };
                self.observer.stall(Wait { track, time, cause, detail });
            }
        });
    }

    #[inline]
    fn close_calls(&mut self, time: i64) {
        while let Some(first) = self.open.first_entry().filter(|first| first.key().0 <= time) {
            let call = first.remove();
            self.close(&call);
        }
    }

    fn close(&mut self, call: &OpenCall) {
        let OpenCall { span, context, .. } = *call;
        let (device, busy_ns) = self.awaited_device(call).unzip();
        let mut detail = Detail {
            device,
            busy_ns: busy_ns.unwrap_or(0),
            subject: call.first_launch.map_or(UNNAMED, |first| first.kernel),
            in_empty_cache: context.in_empty_cache,
            ..Detail::default()
        };
        let Some(kind) = self.kind(call, &detail) else { return };
        let concern = self.concern(call, kind, &mut detail);
        let cause = Cause {
            process: self.process(span.track).0,
            kind,
            concern,
            call: span.name,
            place: context.place,
        };
        let wait = Wait { track: span.track, time: span.start..span.end, cause, detail };
        if let Some(wait) = self.price(call, wait) {
            self.observer.stall(wait);
        }
    }

    /// Gives back a stall whose cost is known: this one, or an earlier one.
    fn price(&mut self, call: &OpenCall, mut wait: Wait) -> Option<Wait> {
        let (span, Cause { kind, concern, .. }) = (call.span, wait.cause);
        let (lane, process) = (&self.survey.lanes[span.track as usize], self.process(span.track).1);
        // These were held up by work that is none of theirs, however busy that kept its device.
        let holds_kernel_back =
            kind == StallKind::LazyLoad && call.first_launch.is_some_and(|first| first.stream_was_free);
        if concern == Concern::OtherDevice || concern <= Concern::Time && holds_kernel_back {
            wait.detail.cost_ns = span.duration();
            return Some(wait);
        }
        let device = lane.next_device(span.end).or(wait.detail.device);
        let Some(device) = device.filter(|_| concern <= Concern::Time && !process.hides_graphs()) else {
            return Some(wait);
        };
        let awaits_work = matches!(kind, StallKind::DeviceSync | StallKind::StreamSync | StallKind::Item);
        let awaited =
            process.devices.iter().zip(&call.before).find(|&(&one, _)| Some(one) == wait.detail.device);
        let role = Role {
            communicating_ns: awaited
                .map_or(0, |(&one, &(_, before))| self.devices[one].communicated_ns(before, span.end)),
            backlogs: self.survey.devices[device].backlogs_after(span.end),
            call: span.class,
            hides_work: awaits_work
                && !process.devices.iter().any(|&one| self.devices[one].has_run_kernels()),
            is_bystander: process.launches_kernels && !lane.launches_kernels,
            kernels_follow: self.survey.devices[device].last_kernel >= Some(span.end),
        };
        self.costs[device].add_wait(wait, role)
    }

    /// The device that a call waited for, and how long that was busy meanwhile.
    ///
    /// The trace names none. A free waits for the device that owns the memory, and a sync can be asked of
    /// any, so another thread's device is taken if it explains the call and the thread's own does not.
    fn awaited_device(&self, call: &OpenCall) -> Option<(usize, i64)> {
        let span = call.span;
        let own = &self.survey.lanes[span.track as usize].devices;
        let busy = self.process(span.track).1.devices.iter().zip(&call.before);
        busy.map(|(&device, (before, _))| (device, self.devices[device].busy_ns(span.end) - before))
            .filter(|&(device, _)| call.first_launch.is_none_or(|first| first.device == device))
            .max_by_key(|&(device, busy_ns)| {
                let explains = span.duration() >= NOTICEABLE_NS
                    && 2 * busy_ns >= span.duration()
                    && self.devices[device].drained_during(span);
                (explains, own.contains(&device), busy_ns)
            })
    }

    fn kind(&mut self, call: &OpenCall, detail: &Detail) -> Option<StallKind> {
        let OpenCall { span, context, .. } = *call;
        let activity = detail.device.map(|device| &self.devices[device]);
        // A launch that waits for its own kernel, as all do under CUDA_LAUNCH_BLOCKING, loads nothing.
        let own_ns = call.first_launch.map_or(0, |first| (span.end - first.kernel_start).max(0));
        let was_busy = detail.busy_ns.saturating_sub(own_ns) >= (span.duration() + 1) / 2;
        let was_idle = detail.busy_ns <= span.duration() / 10;
        let is_start_up = match span.class {
            Class::DeviceSync if self.is_profilers(call) => return Some(StallKind::ProfilerSync),
            Class::DeviceSync => return Some(StallKind::DeviceSync),
            Class::Free => {
                let (index, process) = self.process(span.track);
                // Libraries free as they start: early on, once, and waiting for nothing.
                let is_start_up = was_idle
                    && span.duration() >= NOTICEABLE_NS
                    && !context.in_empty_cache
                    && !frees_as_it_goes(process)
                    && if context.in_operator {
                        let seen = &mut self.seen_idle_frees;
                        seen.len() < MAX_LISTED && seen.insert((index, context.place)) || context.in_first_run
                    } else {
                        activity.is_some_and(|activity| !activity.has_worked())
                    };
                return Some(if is_start_up { StallKind::StartUp } else { StallKind::Free });
            }
            Class::NullFree => true,
            Class::Launch => {
                // A launch also blocks while the queue is full, but then its kernel has long to wait.
                let delay_ns = call.first_launch?.kernel_start - span.end;
                if was_busy
                    && delay_ns <= (span.duration() / 10).max(NOTICEABLE_NS)
                    && activity?.drained_during(span)
                {
                    return Some(StallKind::LazyLoad);
                }
                was_idle && span.duration() >= START_UP_NS
            }
            Class::Load if was_busy && activity?.is_idle_after(span) && activity?.drained_during(span) => {
                return Some(StallKind::LazyLoad);
            }
            Class::Load | Class::Malloc | Class::OtherCall => {
                let is_first = call.is_first_of_its_name || context.in_first_run;
                if !is_first {
                    return Some(StallKind::SlowCall);
                }
                was_idle && span.duration() >= START_UP_NS
            }
            Class::Pin if activity.is_some_and(Activity::has_worked) || !call.is_first_of_its_name => {
                return Some(StallKind::PinnedAlloc);
            }
            Class::Pin => span.duration() >= START_UP_NS,
            Class::Transfer if self.trace.names.get(span.name).contains("Memset") => false,
            Class::Transfer | Class::BlockingCopy | Class::StreamSync => {
                return Some(match context.place.operator_name(&self.trace.names) {
                    operator if READERS.contains(&operator) => StallKind::Item,
                    "aten::copy_" | "aten::_to_copy" | "aten::to" => StallKind::BlockingCopy,
                    _ if span.class == Class::StreamSync => StallKind::StreamSync,
                    _ => StallKind::BlockingCopy,
                });
            }
            _ => false,
        };
        is_start_up.then_some(StallKind::StartUp)
    }

    /// Without Python stacks, the profiler's sync is known by its place: last, and in no operator.
    fn is_profilers(&self, call: &OpenCall) -> bool {
        let OpenCall { span, context, .. } = *call;
        let process = self.process(span.track).1;
        // Other threads may go on launching while the profiler stops.
        let ends_trace = self.survey.lanes[span.track as usize].last_call == span.start
            && process.time.as_ref().is_some_and(|time| time.end - span.end <= NOTICEABLE_NS)
            && !process.has_unlaunched_work_after(span.end + NOTICEABLE_NS);
        let is_last = process.last_sync == Some(span.start) && !process.queues_after(span);
        context.in_profiler || !context.in_operator && (is_last || ends_trace)
    }

    fn concern(&self, call: &OpenCall, kind: StallKind, detail: &mut Detail) -> Concern {
        let OpenCall { span, context, .. } = *call;
        let (lane, process) = (&self.survey.lanes[span.track as usize], self.process(span.track).1);
        // Programs often wait for their last work, and then free what it used, before they stop the profiler.
        let is_teardown = kind == StallKind::Free
            && detail.busy_ns == 0
            && detail.device.is_some_and(|device| self.devices[device].has_worked());
        let is_final = (kind == StallKind::DeviceSync || is_teardown)
            && !context.in_operator
            && !process.queues_after(span);
        if is_final || matches!(kind, StallKind::StartUp | StallKind::ProfilerSync) {
            return Concern::Harmless;
        }
        let is_device_wide = matches!(kind, StallKind::DeviceSync | StallKind::Free | StallKind::LazyLoad);
        if let Some(device) = detail.device.filter(|_| is_device_wide) {
            self.find_collectives(call, &self.devices[device], detail);
        }
        let capture = lane.before_captures.partition_point(|time| time.end <= span.start);
        let is_foreign =
            !lane.devices.is_empty() && detail.device.is_some_and(|device| !lane.devices.contains(&device));
        match (detail.collective, detail.rival) {
            (Some(_), Some(_)) => Concern::OtherGroup,
            (Some(_), None) => Concern::Collective,
            _ if kind == StallKind::Free && is_foreign => Concern::OtherDevice,
            _ if lane.before_captures.get(capture).is_some_and(|time| time.contains(&span.start)) => {
                Concern::BeforeCapture
            }
            _ => Concern::Time,
        }
    }

    /// A rival is another group with a collective in flight too, or whose collective is the one that the
    /// rank is issuing, issued last or issues next.
    fn find_collectives(&self, call: &OpenCall, activity: &Activity, detail: &mut Detail) {
        let span = call.span;
        // A free that returns at once, with the collective still running, freed nothing.
        let may_have_waited = span.class == Class::DeviceSync || span.duration() >= CLOCK_SLACK_NS;
        let in_flight =
            || activity.collectives_during(span).filter(|work| may_have_waited || work.end <= span.end);
        let Some(awaited) = in_flight().max_by_key(|work| work.end) else { return };
        let issues = &self.process(span.track).1.issues;
        let next = issues.partition_point(|issue| issue.issued < span.start);
        let nearby = issues.iter().take(next + 1).skip(next.saturating_sub(1)).rev().map(|issue| issue.kind);
        let mut others =
            call.context.issuing.into_iter().chain(in_flight().map(|work| work.name)).chain(nearby);
        detail.collective = Some(awaited.name);
        detail.rival = others.find(|&other| self.trace.groups_differ(awaited.name, other));
    }
}
