//! Asks the driver what its vendor does not say. Any answer passes: the point is to learn which it gives.

mod busy;
mod captures;
pub(crate) mod neighbours;
mod raw;
mod timings;
mod waits;

use std::time::{Duration, Instant};

use clearway_conformance::{Case, Rig};
use clearway_driver::{Address, Backend, Result};

/// Every probe's name starts with it.
pub(crate) const PREFIX: &str = "probe_";

pub(crate) const PROBES: [&[Case]; 3] = [captures::PROBES, waits::PROBES, timings::PROBES];

/// A call whose arguments are ready, so that a probe sees that call alone.
type Call = Box<dyn FnOnce() -> Result<()> + Send>;

type Prepare = fn(&'static Rig) -> Call;

/// A probe may leave its device in any state, so nothing is given back before the process ends.
fn open(backend: &dyn Backend, ordinal: usize) -> &'static Rig {
    Box::leak(Box::new(Rig::open(backend, ordinal)))
}

fn timed<R>(action: impl FnOnce() -> R) -> (R, Duration) {
    let start = Instant::now();
    (action(), start.elapsed())
}

fn smallest_page(rig: &Rig) -> u64 {
    rig.granule().max(2 << 20)
}

fn create(rig: &'static Rig) -> Call {
    Box::new(|| rig.device.create_page(smallest_page(rig)).map(drop))
}

fn release(rig: &'static Rig) -> Call {
    let page = rig.device.create_page(smallest_page(rig)).unwrap();
    // SAFETY: it is ours, and was never mapped.
    Box::new(move || unsafe { rig.device.release_page(page) })
}

fn map_at(rig: &'static Rig) -> (Address, Call) {
    let bytes = smallest_page(rig);
    let (base, page) = (rig.device.reserve_addresses(bytes).unwrap(), rig.device.create_page(bytes).unwrap());
    // SAFETY: both were just made.
    (base, Box::new(move || unsafe { rig.device.map(base, bytes, page) }))
}

fn map(rig: &'static Rig) -> Call {
    map_at(rig).1
}

fn set_access_at(rig: &'static Rig) -> (Address, Call) {
    let (base, map) = map_at(rig);
    map().unwrap();
    // SAFETY: it is one whole mapping of ours.
    (base, Box::new(move || unsafe { rig.device.set_access(base, smallest_page(rig), &[]) }))
}

fn set_access(rig: &'static Rig) -> Call {
    set_access_at(rig).1
}

fn unmap(rig: &'static Rig) -> Call {
    let (base, set_access) = set_access_at(rig);
    set_access().unwrap();
    // SAFETY: it is one whole mapping of ours, which no work uses.
    Box::new(move || unsafe { rig.device.unmap(base, smallest_page(rig)) })
}

fn free(rig: &'static Rig) -> Call {
    // Large enough to be an allocation of its own, and not a part of one that the driver keeps.
    let address = rig.device.allocate(64 << 20).unwrap();
    // SAFETY: it is ours, and no work uses it.
    Box::new(move || unsafe { rig.device.free(address) })
}

fn allocate(rig: &'static Rig) -> Call {
    Box::new(|| rig.device.allocate(64 << 20).map(drop))
}

fn allocate_pinned(rig: &'static Rig) -> Call {
    Box::new(|| rig.device.allocate_pinned(8 << 20).map(drop))
}

fn free_pinned(rig: &'static Rig) -> Call {
    let address = rig.device.allocate_pinned(8 << 20).unwrap();
    // SAFETY: it is ours, and no work uses it.
    Box::new(move || unsafe { rig.device.free_pinned(address) })
}

fn context_event(rig: &'static Rig) -> Call {
    // A first call may set things up, and wait for that reason.
    let event = rig.event(false).record_device();
    event.finish();
    // SAFETY: the event is the rig's.
    Box::new(move || unsafe { rig.device.record_device_event(event.raw()) })
}

fn synchronize(rig: &'static Rig) -> Call {
    Box::new(|| rig.device.synchronize())
}
