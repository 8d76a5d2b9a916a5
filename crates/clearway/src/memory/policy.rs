//! Every size and threshold that the allocator's choices depend on.

use super::Class;

pub(super) const MIB: u64 = 1 << 20;

/// Blocks up to this size have a heap of their own, so that they do not pin large pages.
pub(super) const SMALL_BYTES: u64 = MIB;

/// The smallest page, and the unit of segments.
pub(super) const GRANULE: u64 = 2 * MIB;

/// Mapping costs the driver the same for a page of any size, but only a wholly idle page can be used
/// elsewhere or released.
pub(super) const LARGEST_PAGE: u64 = 32 * MIB;

/// From this much new memory on, the driver is asked for its free memory first, so that a request
/// which cannot fit does not take the whole device on its way to failing.
pub(super) const ASK_FIRST_BYTES: u64 = 512 * MIB;

/// The first page of a gap: the largest power of two that fits.
pub(super) fn page_bytes(gap: u64, granule: u64) -> u64 {
    granule << (gap.min(LARGEST_PAGE) / granule).max(1).ilog2()
}

/// The plain allocation to make for a block. Blocks of a few MiB share one, to save driver calls.
pub(super) fn segment_bytes(class: Class, bytes: u64) -> u64 {
    if class == Class::Large && bytes < 10 * MIB { 20 * MIB } else { bytes.next_multiple_of(GRANULE) }
}

/// The addresses to reserve when a heap that has `held` has no room for `bytes`. A heap of large
/// blocks gets enough for the whole device, until the device's heaps have terabytes between them.
pub(super) fn address_bytes(class: Class, bytes: u64, held: u64, held_by_all: u64, capacity: u64) -> u64 {
    let ample = if class == Class::Large && held_by_all < 4 << 40 { capacity.min(256 << 30) } else { 0 };
    ample.max(held).max(1 << 30).max(bytes + bytes / 4 + 4 * LARGEST_PAGE)
}

/// How many old mappings a device with this many pages may have.
pub(super) fn old_mapping_cap(pages: u64) -> usize {
    (4 * pages as usize).max(4096)
}

/// Limits how often a heap takes back memory that it lost, so that a loop settles by growing, not by
/// passing the same pages back and forth. Its clock is the device's allocations, so that it repeats.
#[derive(Debug, Default)]
pub(super) struct Allowance {
    paid_until: u64,
}

impl Allowance {
    const PRICE: u64 = 512;
    const BURST: u64 = 8 * Self::PRICE;

    /// The time after these allocations. A large block counts for many, since the work on it dwarfs
    /// the cost of finding it.
    pub(super) fn clock(allocations: u64, bytes: u64) -> u64 {
        allocations + bytes / (4 * MIB)
    }

    pub(super) fn spend(&mut self, now: u64) -> bool {
        let allowed = self.paid_until <= now + Self::BURST;
        if allowed {
            self.paid_until = self.paid_until.max(now) + Self::PRICE;
        }
        allowed
    }
}
