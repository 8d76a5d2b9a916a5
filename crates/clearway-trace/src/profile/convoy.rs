//! Finds the threads that another thread's frees or pinned allocations held up.
//!
//! A trace does not record locks. What it shows of one is a thread that falls silent while another is
//! freeing, and comes back just as the frees end.

use std::collections::BTreeMap;
use std::ops::Range;

use super::NOTICEABLE_NS;
use super::activity::CLOCK_SLACK_NS;
use super::class::Class;
use super::stack::{CallSite, Frame};
use super::store::Span;

/// A silence is seen at its thread's next event, which comes long before this many more frees.
const MAX_REMEMBERED: usize = 1024;
/// How many frees that end about the same time are tried.
const MAX_TRIED: usize = 8;
/// The longest that a thread may take to wake once the lock is free.
const MAX_LAG_NS: i64 = 20_000_000;

/// Frees, or pinned allocations, that one thread made back to back, up to one of them.
#[derive(Clone, Copy)]
pub(super) struct Flush {
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) track: u32,
    pub(super) call: u32,
    pub(super) place: CallSite,
}

impl Flush {
    /// The flush that ends with `free`, given the one that its thread has made since it last queued work.
    pub(super) fn extend(previous: Option<Self>, free: Span, place: CallSite) -> Self {
        let previous = previous.filter(|previous| free.start - previous.end < NOTICEABLE_NS);
        let start = previous.map_or(free.start, |previous| previous.start);
        Self { start, end: free.end, track: free.track, call: free.name, place }
    }
}

/// The recent flushes of one process that lasted, by their ends.
#[derive(Default)]
pub(super) struct Flushes(BTreeMap<(i64, u32), Flush>);

impl Flushes {
    pub(super) fn add(&mut self, flush: Flush) {
        if flush.end - flush.start >= NOTICEABLE_NS {
            self.0.insert((flush.end, flush.track), flush);
        }
        if self.0.len() > MAX_REMEMBERED {
            self.0.pop_first();
        }
    }

    /// The flush that explains why a thread was silent inside `frame`. `needs_allocator` says that the frame
    /// allocates, and `drives_device` that the thread queues work at some time.
    pub(super) fn blame(
        &self,
        track: u32,
        silence: &Range<i64>,
        frame: Option<&Frame>,
        needs_allocator: bool,
        drives_device: bool,
    ) -> Option<Flush> {
        let is_direct = match frame.map(|frame| frame.class) {
            // These wait by themselves, and may well end together with a free that waited for the same work.
            Some(Class::DeviceSync | Class::Free | Class::StreamSync) => return None,
            Some(Class::Transfer | Class::BlockingCopy | Class::Graph) => return None,
            class => needs_allocator || class.is_some_and(Class::is_call),
        };
        let ends = (silence.end - MAX_LAG_NS, 0)..=(silence.end + CLOCK_SLACK_NS, u32::MAX);
        self.0.range(ends).rev().take(MAX_TRIED).map(|(_, &flush)| flush).find(|flush| {
            let held_ns = flush.end.min(silence.end) - flush.start.max(silence.start);
            let slack_ns = (held_ns / 10).max(2 * CLOCK_SLACK_NS);
            // Anywhere else a silence has many other causes, so it must match most of the flush.
            let is_likely = is_direct || (drives_device && held_ns >= (flush.end - flush.start) / 2);
            flush.track != track
                && held_ns >= NOTICEABLE_NS
                && silence.end - flush.end <= slack_ns
                && flush.start - silence.start <= slack_ns
                && is_likely
        })
    }
}
