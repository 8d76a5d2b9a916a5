//! What a device has been doing, up to the time that a pass has reached.

use super::class::Class;
use super::store::Span;
use crate::diagnosis::GpuTime;

/// How far the host's and the device's clocks may disagree.
pub(super) const CLOCK_SLACK_NS: i64 = 100_000;
const MAX_GROUPS: usize = 32;

/// The time that some work covers.
struct Cover {
    /// By all of it that has started.
    covered_ns: i64,
    until: i64,
}

impl Cover {
    const EMPTY: Self = Self { covered_ns: 0, until: i64::MIN };

    fn add(&mut self, work: Span) {
        self.covered_ns += (work.end - work.start.max(self.until)).max(0);
        self.until = self.until.max(work.end);
    }

    fn by(&self, time: i64) -> i64 {
        self.covered_ns - (self.until.max(time) - time)
    }
}

pub(super) struct Activity {
    /// All work, and that less the copies to and from the host.
    busy: Cover,
    occupied: Cover,
    /// All work but the sends and receives in the background.
    working: Cover,
    /// The kernels that are not in the background, and those that are no collectives.
    running: Cover,
    computing: Cover,
    /// The collectives beside which kernels are yet to start, each from when the last of those does.
    background: Vec<Span>,
    /// When the device last fell idle before its latest work.
    fell_idle: i64,
    /// The collective that ends last, for each group that has had one lately.
    collectives: Vec<(u32, Span)>,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self {
            busy: Cover::EMPTY,
            occupied: Cover::EMPTY,
            working: Cover::EMPTY,
            running: Cover::EMPTY,
            background: Vec::new(),
            computing: Cover::EMPTY,
            fell_idle: i64::MIN,
            collectives: Vec::new(),
        }
    }

    /// Work must be added by its start, and a question be asked before any work that starts after its time.
    /// It is in the background until `needed_from`. `run` hears of kernels as they come out of that.
    #[inline]
    pub(super) fn add(&mut self, work: Span, is_joint: bool, needed_from: i64, mut run: impl FnMut(Span)) {
        if work.start > self.busy.until {
            self.fell_idle = self.busy.until;
        }
        self.busy.add(work);
        if work.class != Class::HostCopy {
            self.occupied.add(work);
        }
        if work.class.computes() {
            self.computing.add(work);
        }
        if needed_from > work.start {
            // Overlapping with kernels is how a joint collective does its work, so the device is not called idle.
            if is_joint {
                self.working.add(work);
            }
            return self.background.push(Span { start: needed_from, ..work });
        }
        for needed in self.background.extract_if(.., |later| later.start <= work.start).chain([work]) {
            self.working.add(needed);
            if needed.class != Class::HostCopy {
                self.running.add(needed);
                run(needed);
            }
        }
    }

    pub(super) fn add_collective(&mut self, group: u32, work: Span) {
        if let Some((_, latest)) = self.collectives.iter_mut().find(|(known, _)| *known == group) {
            if work.end > latest.end {
                *latest = work;
            }
        } else if self.collectives.len() < MAX_GROUPS {
            self.collectives.push((group, work));
        } else if let Some(oldest) = self.collectives.iter_mut().min_by_key(|(_, span)| span.end) {
            *oldest = (group, work);
        }
    }

    pub(super) fn has_worked(&self) -> bool {
        self.busy.until > i64::MIN
    }

    pub(super) fn has_run_kernels(&self) -> bool {
        self.running.until > i64::MIN
    }

    /// How long the device has been busy in all, by `time`.
    pub(super) fn busy_ns(&self, time: i64) -> i64 {
        self.busy.by(time)
    }

    /// How long the device has run collectives and no other kernel, by `time`: any, and those not in the background.
    pub(super) fn communicating_ns(&self, time: i64) -> [i64; 2] {
        [&self.occupied, &self.running].map(|kernels| kernels.by(time) - self.computing.by(time))
    }

    /// The same for a wait that has just ended, from the figures at its start. It may have waited for any
    /// collective but one that is still in the background.
    pub(super) fn communicated_ns(&self, before: [i64; 2], end: i64) -> i64 {
        let which = usize::from(!self.background.is_empty());
        self.communicating_ns(end)[which] - before[which]
    }

    /// For how long the device had computed nothing, when a collective that has just ended did so.
    pub(super) fn exposed_ns(&self, collective: Span) -> i64 {
        (collective.end - self.computing.until.max(collective.start)).max(0)
    }

    /// How the device spent a trace that holds all its work.
    pub(super) fn time(&self, length_ns: u64) -> GpuTime {
        let copying_ns = self.busy.covered_ns.abs_diff(self.occupied.covered_ns);
        GpuTime {
            length_ns,
            idle_ns: length_ns.saturating_sub(self.working.covered_ns.cast_unsigned()),
            copying_ns,
            communicating_ns: self
                .working
                .covered_ns
                .abs_diff(self.computing.covered_ns)
                .saturating_sub(copying_ns),
            ..GpuTime::default()
        }
    }

    pub(super) fn is_idle_after(&self, call: Span) -> bool {
        self.busy.until <= call.end + CLOCK_SLACK_NS
    }

    /// Whether the device ran out of work in the last quarter of a call, as if that let the call return.
    pub(super) fn drained_during(&self, call: Span) -> bool {
        let idle_from = if self.is_idle_after(call) { self.busy.until } else { self.fell_idle };
        idle_from >= call.end - call.duration() / 4
    }

    /// A collective of each group that was on the device during a call that has just ended.
    pub(super) fn collectives_during(&self, call: Span) -> impl Iterator<Item = Span> {
        self.collectives
            .iter()
            .map(|&(_, span)| span)
            .filter(move |span| span.end > call.start && span.start < call.end)
    }
}
