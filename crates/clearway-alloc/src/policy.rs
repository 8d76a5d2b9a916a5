//! Every size and threshold that the allocator's choices depend on.

use crate::Class;

const MIB: u64 = 1 << 20;

/// Blocks up to this size have a heap of their own, so that they do not pin large pages.
pub(crate) const SMALL_BYTES: u64 = MIB;

/// Freed blocks up to this size are kept whole, and this many of each size. Together they fill about one page:
/// more would push other blocks into pages that could have stayed idle.
pub(crate) const SPARE_BYTES: u64 = 16 << 10;
pub(crate) const SPARES_PER_SIZE: usize = 8;

/// The smallest page, and the unit of segments.
pub(crate) const GRANULE: u64 = 2 * MIB;

/// That of PyTorch's expandable segments.
pub(crate) const LARGEST_PAGE: u64 = 20 * MIB;

/// From this much new memory on, the driver is asked for its free memory first, so that a request
/// which cannot fit does not take the whole device on its way to failing.
pub(crate) const ASK_FIRST_BYTES: u64 = 512 * MIB;

/// While the device has room, a miss looks at this many of its own holes for pieces, and of another heap's for pages.
pub(crate) const PIECES_TRIED: usize = 64;
pub(crate) const HOLES_TRIED: usize = 32;
pub(crate) const SHORTEST_PIECE: u64 = MIB;

/// While the device has room, a miss looks at this many sleeping caches.
pub(crate) const DONORS_TRIED: usize = 16;

/// A new stream looks at this many caches for one that is vacant.
pub(crate) const VACANCIES_TRIED: usize = 16;

/// A cache falls asleep when this many looks at the device's figures have found it unchanged.
pub(crate) const LOOKS_BEFORE_SLEEP: u32 = 32;

/// How often one request may be refused addresses or mappings, free the workspaces, steal, and fail where it
/// should have fitted.
pub(crate) const MOST_REFUSALS: u32 = 2;
pub(crate) const MOST_CLEARINGS: u32 = 4;
pub(crate) const MOST_THEFTS: u32 = 4;
pub(crate) const MOST_SURPRISES: u32 = 3;

/// What the copies of one stream, and those of all, may hold of pinned memory before the next one waits.
pub(crate) const MOST_STAGED_BYTES: [u64; 2] = [256 * MIB, 2048 * MIB];

/// The grid on which new pages are cut. It is PyTorch's or finer, so that no block strands more than it would there.
/// No page is a large part of the `capacity`.
pub(crate) fn page_bytes(class: Class, capacity: u64, granule: u64) -> u64 {
    let suits =
        |&bytes: &u64| class == Class::Large && bytes <= capacity / 128 && bytes.is_multiple_of(granule);
    [LARGEST_PAGE, 10 * MIB, 4 * MIB].into_iter().find(suits).unwrap_or(granule)
}

/// The longest idle page that a heap of this length takes while the device has room. A few small blocks must not pin a
/// large one.
pub(crate) fn longest_idle_page(class: Class, heap_bytes: u64, granule: u64) -> u64 {
    if class == Class::Large { u64::MAX } else { granule.max(heap_bytes / 4) }
}

/// How much more than it `lacks` a heap may grow by, so that small steps do not each make a page.
pub(crate) fn overshoot_bytes(lacks: u64, reserved: u64) -> u64 {
    if lacks < LARGEST_PAGE { reserved / 512 } else { 0 }
}

/// The reserve beyond which idle memory is used before new, for a peak `demand`. It rises once the `old` mappings have
/// passed their usual budget, until misses are too rare to make more. So a job that never repeats itself settles.
pub(crate) fn target(demand: u64, old: usize, budget: MappingBudget) -> u64 {
    let excess = old.saturating_sub(budget.usual) * 150 / (3 * budget.usual).min(budget.most - budget.usual);
    demand + demand / 1000 * (15 + excess as u64) + 8 * MIB
}

/// How far beyond that a heap also takes pages of the other class, if it is long enough for any page. A few
/// small blocks are not worth a cut in a large hole.
pub(crate) const BEFORE_OTHER_CLASS: u64 = 32 * MIB;

/// A heap that has made too many windows of late grows instead, but never by more than this at once. A block that it
/// has stitched may sit where a hole would have been, so a long step could take it far beyond PyTorch's reserve.
pub(crate) const SMALL_STEP: u64 = 32 * MIB;

/// Whether to map all of a block of `bytes` again, to spare so much new memory.
pub(crate) fn is_worth_a_window(bytes: u64, spared: u64) -> bool {
    spared >= bytes / 24
}

/// What to park for a heap that `lacks` memory, when so much is `waiting` for a fence already. It doubles with what the
/// heap has `grown` meanwhile, so that a busy device sees few fences.
pub(crate) fn bytes_to_steal(lacks: u64, grown: u64, waiting: u64) -> u64 {
    if waiting < lacks + grown { lacks + 2 * grown - waiting } else { 0 }
}

/// The plain allocation to make for a block. Blocks of a few MiB share one, to save driver calls.
pub(crate) fn segment_bytes(class: Class, bytes: u64) -> u64 {
    if class == Class::Large && bytes < 10 * MIB { 20 * MIB } else { bytes.next_multiple_of(GRANULE) }
}

/// The longest pinned segment that a block may reuse: what PyTorch would pin for it.
pub(crate) fn longest_pinned(bytes: u64, granule: u64) -> u64 {
    bytes.checked_next_power_of_two().map_or(u64::MAX, |bytes| bytes.next_multiple_of(granule))
}

/// The reserve of pinned memory beyond which a miss has the idle segments released.
pub(crate) fn most_pinned(demand: u64) -> u64 {
    2 * demand + 64 * MIB
}

/// The addresses to reserve when a space that has `held` has no gap of `bytes`. It gets twice the `ample`, until the
/// device's spaces have terabytes between them. Under a `limit` on the process's addresses, which all else in it
/// needs too, spaces grow in small steps.
pub(crate) fn address_bytes(bytes: u64, ample: u64, held: u64, held_by_all: u64, limit: Option<u64>) -> u64 {
    let ample = if held_by_all < 4 << 40 { (2 * ample).min(256 << 30) } else { 0 };
    let ample = ample.max(held).max(1 << 30);
    let is_scarce = limit.is_some_and(|limit| held_by_all + ample > limit / 32);
    (if is_scarce { held / 4 } else { ample }).max(least_address_bytes(bytes) + bytes / 4 + 2 * LARGEST_PAGE)
}

/// The shortest reservation in which pages of any length can back `bytes`.
pub(crate) fn least_address_bytes(bytes: u64) -> u64 {
    bytes + 2 * LARGEST_PAGE
}

/// How many old mappings a device may have.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MappingBudget {
    /// Up to this, they cost no memory.
    pub usual: usize,
    /// At this, they are all dropped.
    pub before_tidying: usize,
    /// At this, a heap grows, or on a full device waits for that.
    pub most: usize,
}

impl MappingBudget {
    /// NVIDIA's driver has 2^19 mappings for the whole machine, and counts each once for every device with access. A
    /// device keeps to a sixteenth of that, with those of its `pages`, as far as each of those can have one more.
    pub(crate) fn new(pages: usize, peers: usize) -> Self {
        let most = (32768 / (1 + peers)).saturating_sub(pages).max(pages).max(64);
        let usual = (10 * pages).max(2048).min(most / 2);
        Self { usual, before_tidying: most / 4 * 3, most }
    }
}

/// Limits how often a heap does what costs far more than a hit, so that a loop which keeps at it settles by growing. Its
/// clock counts allocations, so that it repeats from run to run.
#[derive(Debug, Default)]
pub(crate) struct RateLimit {
    paid_until: u64,
}

/// What one use costs on the clock, how many may come at once, and for how long none may after that.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rate {
    price: u64,
    burst: u64,
    pause: u64,
}

impl Rate {
    /// For taking pages back from other heaps.
    pub(crate) const THEFTS: Self = Self { price: 1024, burst: 8, pause: 1 << 16 };

    /// For new windows while the peak is not rising. A larger heap has more holes to join in one step.
    pub(crate) fn of_windows(pages: u64) -> Self {
        Self { price: 2048, burst: (pages / 10).max(8), pause: 1 << 16 }
    }
}

impl RateLimit {
    /// The time after these allocations. A large block counts for many, since the work on it dwarfs
    /// the cost of finding it.
    pub(crate) fn clock(allocations: u64, bytes: u64) -> u64 {
        allocations + bytes / (4 * MIB)
    }

    pub(crate) fn allows(&self, now: u64, rate: Rate) -> bool {
        self.paid_until <= now + rate.burst * rate.price
    }

    pub(crate) fn spend(&mut self, now: u64, rate: Rate) -> bool {
        let is_allowed = self.allows(now, rate);
        if is_allowed {
            self.paid_until = self.paid_until.max(now) + rate.price;
            self.paid_until += if self.allows(now, rate) { 0 } else { rate.pause };
        }
        is_allowed
    }
}

/// The least time between two misses' looks for an idle device, which then take at most 0.5% of the time.
pub(crate) const BETWEEN_IDLE_LOOKS: std::time::Duration = std::time::Duration::from_millis(20);
