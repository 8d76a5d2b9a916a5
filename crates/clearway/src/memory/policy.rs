//! Every size and threshold that the allocator's choices depend on.

use super::Class;

pub(super) const MIB: u64 = 1 << 20;

/// Blocks up to this size have a heap of their own, so that they do not pin large pages.
pub(super) const SMALL_BYTES: u64 = MIB;

/// Freed blocks up to this size are kept whole, and this many of each size. Together they fill about one page:
/// more would push other blocks into pages that could have stayed idle.
pub(super) const SPARE_BYTES: u64 = 16 << 10;
pub(super) const SPARES_PER_SIZE: usize = 8;

/// The smallest page, and the unit of segments.
pub(super) const GRANULE: u64 = 2 * MIB;

pub(super) const LARGEST_PAGE: u64 = 32 * MIB;

/// From this much new memory on, the driver is asked for its free memory first, so that a request
/// which cannot fit does not take the whole device on its way to failing.
pub(super) const ASK_FIRST_BYTES: u64 = 512 * MIB;

/// How long new pages may be. A mapping costs the driver the same for any length, but each hole strands
/// up to a page at either end, so pages are a small part of the `demand`. A heap that has so far freed
/// little is loading a model, and such blocks leave no holes. No page is a large part of the `capacity`.
pub(super) fn longest_page(demand: u64, capacity: u64, freed: u64, in_use: u64) -> u64 {
    let wanted = if freed < in_use / 4 {
        LARGEST_PAGE
    } else {
        (demand / 1024).max((demand / 400).clamp(4 * MIB, 8 * MIB))
    };
    wanted.min(LARGEST_PAGE).min(capacity / 256)
}

/// The first page of a gap: the largest power of two that fits.
pub(super) fn page_bytes(gap: u64, granule: u64, longest: u64) -> u64 {
    granule << (gap.min(longest) / granule).max(1).ilog2()
}

/// How far past a request an existing page may reach while the device has room, so that a small heap
/// does not pin a large page.
pub(super) fn overshoot_bytes(request: u64, heap: u64) -> u64 {
    request.max(heap / 8)
}

/// The reserve beyond which a heap moves its own idle pages before it grows, for a peak `demand`.
pub(super) fn move_above(demand: u64) -> u64 {
    demand + demand / 1000 * 12 + 32 * MIB
}

/// The reserve beyond which it also takes those of its stream's other heap.
pub(super) fn borrow_above(demand: u64) -> u64 {
    demand + demand / 1000 * 18 + 48 * MIB
}

/// The level of use below which pages that have moved at the level `in_use` start to go back.
pub(super) fn rewind_below(in_use: u64) -> u64 {
    in_use - in_use / 1000 * 40
}

/// Whether the demand has outgrown the layout that was made for `earlier`.
pub(super) fn has_outgrown(demand: u64, earlier: u64) -> bool {
    demand > earlier + earlier / 32
}

/// The plain allocation to make for a block. Blocks of a few MiB share one, to save driver calls.
pub(super) fn segment_bytes(class: Class, bytes: u64) -> u64 {
    if class == Class::Large && bytes < 10 * MIB { 20 * MIB } else { bytes.next_multiple_of(GRANULE) }
}

/// The reserve of pinned memory beyond which a miss has the idle segments released.
pub(super) fn most_pinned(demand: u64) -> u64 {
    2 * demand + 64 * MIB
}

/// What the copies of one stream, and those of all, may hold of pinned memory before the next upload waits.
pub(super) const MOST_STAGED_BYTES: [u64; 2] = [256 * MIB, 2048 * MIB];

/// The addresses to reserve when a heap that has `held` has no room for `bytes`. A heap of large
/// blocks gets enough for the whole device, until the device's heaps have terabytes between them.
/// Under a `limit` on the process's addresses, which all else in it needs too, heaps grow in small steps.
pub(super) fn address_bytes(
    class: Class,
    bytes: u64,
    held: u64,
    held_by_all: u64,
    capacity: u64,
    limit: Option<u64>,
) -> u64 {
    let ample =
        if class == Class::Large && held_by_all < 4 << 40 { (2 * capacity).min(256 << 30) } else { 0 };
    let ample = ample.max(held).max(1 << 30);
    let is_scarce = limit.is_some_and(|limit| held_by_all + ample > limit / 32);
    (if is_scarce { held / 4 } else { ample }).max(least_address_bytes(bytes) + bytes / 4 + 2 * LARGEST_PAGE)
}

/// The shortest reservation in which pages of any length can back `bytes`.
pub(super) fn least_address_bytes(bytes: u64) -> u64 {
    bytes + 2 * LARGEST_PAGE
}

/// How many old mappings a device with this many pages may have. NVIDIA's driver has 2^19 mappings for the
/// whole machine, and counts each once for every device with access.
pub(super) fn old_mapping_cap(pages: u64, peers: usize) -> usize {
    (16 * pages).clamp(4096, 32768).max(4 * pages) as usize / (1 + peers)
}

/// Limits how often a heap moves pages, so that a loop which keeps moving them settles by growing.
/// Its clock counts allocations, so that it repeats from run to run.
#[derive(Debug)]
pub(super) struct Allowance {
    paid_until: u64,
    price: u64,
    burst: u64,
    /// How long it refuses once it has run out.
    pause: u64,
}

impl Allowance {
    /// For taking back what other streams took.
    pub(super) fn to_take() -> Self {
        Self { paid_until: 0, price: 1024, burst: 8, pause: 1 << 16 }
    }

    /// For moving a stream's own pages. Its burst grows with the heap: see [`Self::widen`].
    pub(super) fn to_move() -> Self {
        Self { paid_until: 0, price: 1024, burst: 48, pause: 1 << 18 }
    }

    /// The time after these allocations. A large block counts for many, since the work on it dwarfs
    /// the cost of finding it.
    pub(super) fn clock(allocations: u64, bytes: u64) -> u64 {
        allocations + bytes / (4 * MIB)
    }

    /// A larger heap has more holes to join in one step, and its pages cost more to make in any case.
    pub(super) fn widen(&mut self, heap_bytes: u64) -> &mut Self {
        self.burst = self.burst.max(heap_bytes / (20 * MIB));
        self
    }

    pub(super) fn allows(&self, now: u64) -> bool {
        self.paid_until <= now + self.burst * self.price
    }

    pub(super) fn spend(&mut self, now: u64) -> bool {
        let allowed = self.allows(now);
        if allowed {
            self.paid_until = self.paid_until.max(now) + self.price;
            self.paid_until += if self.allows(now) { 0 } else { self.pause };
        }
        allowed
    }
}
