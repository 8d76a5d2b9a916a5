//! What a leak would show in.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clearway_driver::host::{Counters, Host};

/// Each gauge's name, and the growth that is too small to tell from noise.
const GAUGES: [(&str, u64); 7] = [
    ("heap KiB", 4096),
    ("address GiB", 16),
    ("events", 512),
    ("streams", 32),
    ("graphs", 32),
    ("mappings", 512),
    ("threads", 32),
];

/// Old mappings grow up to the allocator's cap, which a short run does not reach. This is that cap, with a
/// mapping for each page, on all devices.
const MAPPINGS_BY_DESIGN: u64 = crate::DEVICES as u64 * (4096 + (crate::CAPACITY >> 21));

static HEAP_BYTES: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size() as u64, Relaxed);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub(crate) struct Reading([u64; GAUGES.len()]);

fn from_status(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("the process's status");
    let value =
        status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    value.expect("a field of the status")
}

impl Reading {
    pub(crate) fn take(host: &Host, devices: usize) -> Self {
        let sum = |count: fn(Counters) -> u64| (0..devices).map(|device| count(host.counters(device))).sum();
        Self([
            HEAP_BYTES.load(Relaxed) >> 10,
            from_status("VmSize:") >> 20,
            sum(|counters| counters.live_events),
            sum(|counters| counters.live_streams),
            sum(|counters| counters.live_graphs),
            sum(|counters| counters.live_mappings),
            from_status("Threads:"),
        ])
    }

    pub(crate) fn heading() -> String {
        GAUGES.map(|(name, _)| format!("{name:>12}")).concat()
    }
}

impl std::fmt::Display for Reading {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|value| write!(f, "{value:>12}"))
    }
}

/// Those that stay, all through the last quarter, a quarter above their peak in the first half. Steady
/// growth from nothing would put them two thirds above it.
pub(crate) fn still_growing(readings: &[Reading]) -> Vec<&'static str> {
    let (early, late) = (&readings[..readings.len() / 2], &readings[readings.len() * 3 / 4..]);
    let grows = |at: usize, (name, noise): (&str, u64)| {
        let allowed = if name == "mappings" { MAPPINGS_BY_DESIGN } else { 0 };
        let peak = early.iter().map(|reading| reading.0[at]).max().unwrap_or(0);
        late.iter().all(|reading| reading.0[at] > (peak + peak / 4).max(allowed) + noise)
    };
    GAUGES.iter().enumerate().filter(|&(at, &gauge)| grows(at, gauge)).map(|(_, gauge)| gauge.0).collect()
}
