//! What a device has been doing, up to the time that a pass has reached.

use super::store::Span;

/// How far the host's and the device's clocks may disagree.
pub(super) const CLOCK_SLACK_NS: i64 = 100_000;
const MAX_GROUPS: usize = 32;

pub(super) struct Activity {
    /// The time covered by all the work that has started.
    covered_ns: i64,
    busy_until: i64,
    /// When the device last fell idle before the work that ends at `busy_until`.
    fell_idle: i64,
    /// The collective that ends last, for each group that has had one lately.
    collectives: Vec<(u32, Span)>,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self { covered_ns: 0, busy_until: i64::MIN, fell_idle: i64::MIN, collectives: Vec::new() }
    }

    /// Work must be added by its start, and a question be asked before any work that starts after its time.
    pub(super) fn add(&mut self, work: Span) {
        if work.start > self.busy_until {
            self.fell_idle = self.busy_until;
        }
        self.covered_ns += (work.end - work.start.max(self.busy_until)).max(0);
        self.busy_until = self.busy_until.max(work.end);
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
        self.busy_until > i64::MIN
    }

    /// How long the device has been busy in all, by `time`.
    pub(super) fn busy_ns(&self, time: i64) -> i64 {
        self.covered_ns - (self.busy_until.max(time) - time)
    }

    pub(super) fn is_idle_after(&self, call: Span) -> bool {
        self.busy_until <= call.end + CLOCK_SLACK_NS
    }

    /// Whether the device ran out of work in the last quarter of a call, as if that let the call return.
    pub(super) fn drained_during(&self, call: Span) -> bool {
        let idle_from = if self.is_idle_after(call) { self.busy_until } else { self.fell_idle };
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
