//! Checks each declared access against the earlier ones.

use clearway_order::{Clocks, Shadow, Slot};
use clearway_queue::{Call, Owner, Queue, QueueId};

use super::monitor::MOST_FINDINGS;
use super::trace::TraceRow;
use super::{Access, Monitor, Overlap, Race, WarningKind};

/// Memory that [unordered work](crate::Stream::launch_unordered) reads or writes. It borrows nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Use {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    pub(crate) writes: bool,
}

impl Use {
    /// The work reads a range of addresses: a raw block, pinned memory, part of a buffer, or memory that
    /// is not Clearway's.
    pub fn read_range(address: u64, bytes: u64) -> Self {
        Self { address, bytes, writes: false }
    }

    /// The work writes a range of addresses, and may read it.
    pub fn write_range(address: u64, bytes: u64) -> Self {
        Self { address, bytes, writes: true }
    }

    #[inline]
    fn range(self) -> std::ops::Range<u64> {
        self.address..self.address.saturating_add(self.bytes)
    }
}

/// All that a report says of one access.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct AccessLabel {
    address: u64,
    bytes: u64,
    /// [`QueueId::NONE`] for the host.
    stream: QueueId,
    device: u32,
    is_default: bool,
    call: Call,
}

/// The order of one runtime's work, and who has touched its memory.
#[derive(Debug, Default)]
pub(crate) struct HappensBefore {
    pub clocks: Clocks,
    pub shadow: Shadow<AccessLabel>,
    has_warned_of_forgetting: bool,
}

/// An earlier access, and the later one with whether it writes.
type Pair = (clearway_order::Access<AccessLabel>, AccessLabel, bool);

fn overlap((earlier, later, _): &Pair) -> Overlap {
    let first = earlier.label;
    if first.address >= later.address.saturating_add(later.bytes)
        || later.address >= first.address.saturating_add(first.bytes)
    {
        Overlap::MovedPage
    } else if earlier.is_reused {
        Overlap::Reused
    } else {
        Overlap::Same
    }
}

/// Keeps one pair for each report, so that the list stays short however many ranges an access covers.
#[cold]
fn add(pairs: &mut Vec<Pair>, pair: Pair) {
    let report = |pair: &Pair| (pair.0.label.call, pair.0.writes, pair.2, overlap(pair));
    if !pairs.iter().any(|known| report(known) == report(&pair)) {
        pairs.push(pair);
    }
}

/// A queue's place in the clocks, if the checker is on.
#[inline]
pub(crate) fn slot_of(queue: &Queue) -> Option<Slot> {
    queue.note.as_deref()?.downcast_ref().copied()
}

impl Monitor {
    /// Notes work that is about to be queued, after the waits that it was given.
    #[inline]
    pub(crate) fn work(&self, queue: &Queue, call: Call, uses: impl Iterator<Item = Use>) {
        let device = || queue.driver.info().ordinal;
        self.trace.add("launch", call, None, || TraceRow::Stream(queue.id.0, device()));
        let Some(slot) = slot_of(queue) else { return };
        let (stream, device, is_default) = (queue.id, device() as u32, queue.owner == Owner::Device);
        let mut pairs = Vec::new();
        let starts_forgetting =
            self.with_order(|HappensBefore { clocks, shadow, has_warned_of_forgetting }| {
                let moment = clocks.work(slot);
                for used @ Use { address, bytes, writes } in uses {
                    let label = AccessLabel { address, bytes, stream, device, is_default, call };
                    let access = clearway_order::Access::new(moment, writes, label);
                    shadow.access(used.range(), access, clocks, |earlier| {
                        add(&mut pairs, (*earlier, label, writes))
                    });
                }
                shadow.forgotten() > 0 && !std::mem::replace(has_warned_of_forgetting, true)
            });
        pairs.into_iter().for_each(|pair| self.report(pair));
        if starts_forgetting == Some(true) {
            let message = format_args!(
                "work that nobody has waited for touches more ranges than the checker keeps, so it may miss \
                 a race: declare larger ranges, or wait for an event now and then"
            );
            self.warn(WarningKind::Forgetting, String::new(), call, message);
        }
    }

    /// Notes that this thread is about to use pinned memory of a device.
    pub(crate) fn host_access(&self, device: usize, call: Call, used: Use) {
        let Use { address, bytes, writes } = used;
        let label = AccessLabel {
            address,
            bytes,
            stream: QueueId::NONE,
            device: device as u32,
            is_default: false,
            call,
        };
        let mut pairs = Vec::new();
        self.with_order(|HappensBefore { clocks, shadow, .. }| {
            shadow.access_on_host(used.range(), writes, clocks, |earlier| {
                add(&mut pairs, (*earlier, label, writes))
            });
        });
        pairs.into_iter().for_each(|pair| self.report(pair));
    }

    /// Notes that memory has been given out, perhaps again.
    pub(crate) fn allocate(&self, address: u64, bytes: u64) {
        self.with_order(|order| order.shadow.allocate(address..address.saturating_add(bytes), &order.clocks));
    }

    #[cold]
    fn report(&self, pair @ (earlier, later, writes): Pair) {
        let (first, overlap) = (earlier.label, overlap(&pair));
        let is_from = |access: &Access, label: AccessLabel, writes: bool| {
            (access.site, access.call, access.writes) == (label.call.site, label.call.name, writes)
        };
        let is_same = |race: &&mut Race| {
            race.overlap == overlap
                && is_from(&race.earlier, first, earlier.writes)
                && is_from(&race.later, later, writes)
        };
        let mut findings = self.findings.lock();
        if let Some(race) = findings.races.iter_mut().find(is_same) {
            race.count += 1;
        } else if findings.races.len() < MOST_FINDINGS {
            let race = Race {
                earlier: self.describe(first, earlier.writes),
                later: self.describe(later, writes),
                overlap,
                count: 1,
            };
            findings.races.push(race.clone());
            drop(findings);
            self.announce("race", later.call, &race);
        }
    }

    fn describe(
        &self,
        AccessLabel { address, bytes, stream, device, is_default, call }: AccessLabel,
        writes: bool,
    ) -> Access {
        Access {
            call: call.name,
            site: call.site,
            device: format!("{}:{device}", self.backend),
            stream: (stream != QueueId::NONE).then_some(stream.0),
            is_on_default_stream: is_default,
            address,
            bytes,
            writes,
        }
    }
}
