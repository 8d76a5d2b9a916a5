//! The heap and the page table against simple models, with the self-check after every step.

use std::collections::BTreeMap;

use clearway_heap::{Claim, GRAIN, Heap, Offer, PageId, PageTable, Part, Source, SpaceId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Sizes spread evenly over the octaves.
fn size(octaves: u32) -> impl Strategy<Value = u64> {
    (0..octaves, 0..u64::MAX).prop_map(|(octave, rest)| GRAIN * ((1 << octave) + rest % (1 << octave)))
}

/// The holes between the live blocks of one span, as length and address.
fn holes(live: &BTreeMap<u64, u64>, span: std::ops::Range<u64>) -> Vec<(u64, u64)> {
    let starts = std::iter::once(span.start).chain(live.iter().map(|(address, bytes)| address + bytes));
    let ends = live.keys().copied().chain([span.end]);
    starts.zip(ends).filter(|(start, end)| start < end).map(|(start, end)| (end - start, start)).collect()
}

fn free(heap: &mut Heap<u64>, address: u64) -> (u64, u64) {
    let block = heap.block(address).expect("a live block is found");
    let (id, found) = (block.id, (block.bytes, *block.tag));
    heap.free(id);
    assert!(heap.block(address).is_none());
    found
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_block_goes_to_the_smallest_and_then_lowest_hole_that_fits(
        steps in prop::collection::vec((size(16), any::<Option<prop::sample::Index>>()), 1..120),
    ) {
        let span = 1 << 30..(1 << 30) + (96 << 20);
        let (mut heap, mut live) = (Heap::<u64>::default(), BTreeMap::<u64, u64>::new());
        heap.add(span.clone());
        for (bytes, victim) in steps {
            if let Some(victim) = victim.filter(|_| !live.is_empty()) {
                let address = *live.keys().nth(victim.index(live.len())).unwrap();
                let bytes = live.remove(&address).unwrap();
                prop_assert_eq!(free(&mut heap, address), (bytes, !bytes));
            } else {
                let best = holes(&live, span.clone()).into_iter().filter(|hole| hole.0 >= bytes).min();
                prop_assert_eq!(heap.allocate(bytes, !bytes), best.map(|hole| hole.1));
                live.extend(best.map(|hole| (hole.1, bytes)));
            }
            prop_assert_eq!(heap.check(), Ok(()));
            let largest = holes(&live, span.clone()).into_iter().map(|hole| hole.0).max();
            prop_assert_eq!(heap.largest_hole(), largest.unwrap_or(0));
        }
    }

    #[test]
    fn no_two_blocks_share_memory_however_pages_move(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut device = Device::new();
        for _ in 0..150 {
            let tenant = rng.usize(..2);
            match rng.u8(..10) {
                0..4 => device.request(tenant, GRAIN * rng.u64(1..80), rng.bool()),
                4..8 => device.free_one(tenant, &mut rng),
                8 => device.finish_a_claim(&mut rng),
                _ => device.tidy_one(&mut rng),
            }
            device.check();
        }
    }
}

#[test]
fn a_request_fails_only_if_no_hole_fits_however_crowded_its_size_class_is() {
    let mut heap = Heap::<u64>::default();
    let (short, long) = (4096 * GRAIN, 4097 * GRAIN);
    heap.add_apart(0..long);
    (1..100).for_each(|index| heap.add_apart(index << 30..(index << 30) + short));
    assert_eq!((heap.allocate(long, 0), heap.allocate(long, 0)), (Some(0), None));
}

#[test]
fn blocks_never_reach_across_spans_that_were_added_apart() {
    let mut heap = Heap::<u64>::default();
    heap.add_apart(0..4096);
    heap.add_apart(4096..8192);
    assert_eq!(heap.allocate(8192, 0), None);
    assert_eq!(heap.spans().count(), 2);
}

#[test]
fn a_range_that_a_block_touches_cannot_be_taken() {
    let mut heap = Heap::<u64>::default();
    heap.add(0..8192);
    heap.allocate(512, 0);
    assert!(!heap.take(&mut [0..4096, 4096..8192]));
    assert_eq!((heap.total_bytes(), heap.check()), (4096, Ok(())));
}

#[test]
fn every_block_is_found_again_after_the_index_has_grown() {
    let mut heap = Heap::<u64>::default();
    heap.add(0..1 << 40);
    let blocks: Vec<_> = (0..20_000).map(|tag| (heap.allocate(4096, tag).unwrap(), tag)).collect();
    assert_eq!(heap.check(), Ok(()));
    assert!(blocks.into_iter().all(|(address, tag)| free(&mut heap, address) == (4096, tag)));
    assert_eq!((heap.largest_hole(), heap.hole_count()), (1 << 40, 1));
}

#[test]
fn a_block_can_be_put_back_at_its_address_only_while_that_is_free() {
    let mut heap = Heap::<u64>::default();
    heap.add(0..8192);
    assert_eq!(
        [1024..2048, 1536..2560, 0..1024].map(|range| heap.allocate_at(range, 1)),
        [true, false, true]
    );
    assert!(heap.allocate_at(4096..8192, 2));
    assert_eq!(heap.blocks().collect::<Vec<_>>(), [(0..1024, 1), (1024..2048, 1), (4096..8192, 2)]);
    assert_eq!((heap.runs(|&tag| tag == 2).pop(), heap.check()), (Some(2048..8192), Ok(())));
}

const GRANULE: u64 = 4 * GRAIN;

struct Tenant {
    space: SpaceId,
    heap: Heap<u64>,
    live: BTreeMap<u64, u64>,
}

/// Two heaps that share pages, and the driver's own record of what is mapped where.
struct Device {
    table: PageTable<()>,
    tenants: Vec<Tenant>,
    parked: Vec<PageId>,
    claims: Vec<(usize, Claim, u64)>,
    mapped: BTreeMap<u64, PageId>,
    next_address: u64,
}

impl Device {
    fn new() -> Self {
        let mut table = PageTable::default();
        let tenant = |_| Tenant { space: table.add_space(), heap: Heap::default(), live: BTreeMap::new() };
        let tenants = (0..2).map(tenant).collect();
        Self {
            table,
            tenants,
            parked: vec![],
            claims: vec![],
            mapped: BTreeMap::new(),
            next_address: 1 << 20,
        }
    }

    fn request(&mut self, index: usize, bytes: u64, open: bool) {
        let tenant = &mut self.tenants[index];
        if let Some(address) = tenant.heap.allocate(bytes, 0) {
            tenant.live.insert(address, bytes);
            return;
        }
        let parked = self.parked.iter().map(|&page| Offer { page, bytes: self.table.bytes(page) });
        let idle =
            self.tenants.iter().flat_map(|tenant| self.table.idle_pages(tenant.space, &tenant.heap, GRANULE));
        let mut offers: Vec<_> = parked.chain(idle).collect();
        let Tenant { space, heap, .. } = &self.tenants[index];
        let window = match open {
            true => self.table.open_window(*space, heap, bytes, GRANULE, 8 * GRANULE),
            false => {
                self.table.window(*space, heap, bytes, GRANULE, |page| offers.iter().any(|o| o.page == page))
            }
        };
        let Some(mut window) = window else {
            self.table.add_addresses(*space, self.next_address..self.next_address + 100 * GRANULE);
            self.next_address += 101 * GRANULE;
            return;
        };
        window.fill(&self.table, &mut offers, u64::MAX);
        assert!(window.range().end - window.range().start >= bytes);
        assert!(!open || window.gap_bytes() == 0 || offers.is_empty(), "new memory while pages are idle");
        let pages: Vec<_> = window.parts().iter().filter_map(Part::page).collect();
        for Tenant { space, heap, .. } in &mut self.tenants {
            let here = |page: &PageId| self.table.home(*page).is_some_and(|home| home.space == *space);
            self.table.evict(heap, pages.iter().copied().filter(here).collect::<Vec<_>>());
        }
        self.parked.retain(|page| !pages.contains(page));
        let page_bytes = |gap: u64| GRANULE << (gap / GRANULE).min(8).ilog2();
        self.claims.push((index, self.table.claim(&mut self.tenants[index].heap, window, page_bytes), bytes));
    }

    fn finish_a_claim(&mut self, rng: &mut fastrand::Rng) {
        while !self.claims.is_empty() && rng.u8(..8) > 0 {
            let (index, mut claim, bytes) = self.claims.swap_remove(rng.usize(..self.claims.len()));
            let fails_at = (rng.u8(..6) == 0).then(|| claim.parts[rng.usize(..claim.parts.len())].address);
            for part in &mut claim.parts {
                if part.source == Source::Gap {
                    part.source = Source::Move(self.table.insert(part.bytes, ()));
                }
                match part.source {
                    Source::Move(page) if fails_at.is_none_or(|address| part.address < address) => {
                        let before = self.mapped.range(..part.range().end).next_back();
                        assert!(before.is_none_or(|(at, page)| at + self.table.bytes(*page) <= part.address));
                        self.mapped.insert(part.address, page);
                    }
                    Source::Return(page) => assert_eq!(self.mapped.get(&part.address), Some(&page)),
                    _ => {}
                }
            }
            let tenant = &mut self.tenants[index];
            if let Some(mapped_until) = fails_at {
                self.parked.extend(claim.parts.iter().filter_map(Part::page));
                self.table.abandon(&mut tenant.heap, claim, mapped_until);
            } else {
                self.table.finish(&mut tenant.heap, claim);
                tenant
                    .live
                    .insert(tenant.heap.allocate(bytes, 0).expect("the window fits the request"), bytes);
            }
        }
    }

    fn free_one(&mut self, index: usize, rng: &mut fastrand::Rng) {
        self.finish_a_claim(rng);
        let tenant = &mut self.tenants[index];
        if let Some(address) = rng.choice(tenant.live.keys().copied()) {
            assert_eq!(Some(free(&mut tenant.heap, address).0), tenant.live.remove(&address));
        }
    }

    fn tidy_one(&mut self, rng: &mut fastrand::Rng) {
        let old =
            self.table.pages().flat_map(|page| self.table.old_places(page).iter().map(move |&at| (page, at)));
        if let Some((page, place)) = rng.choice(old.collect::<Vec<_>>()) {
            assert_eq!(self.mapped.remove(&place.address), Some(page));
            self.table.remove_old_mapping(page, place);
        }
    }

    fn check(&self) {
        let mut used = std::collections::BTreeSet::new();
        for Tenant { space, heap, live } in &self.tenants {
            assert_eq!(self.table.check(*space, heap), Ok(()));
            for grain in
                live.iter().flat_map(|(&address, bytes)| (address..address + bytes).step_by(GRAIN as usize))
            {
                let (start, &page) = self.mapped.range(..=grain).next_back().expect("a mapping");
                assert!(grain < start + self.table.bytes(page), "{grain:#x} is not mapped");
                assert!(used.insert((page, grain - start)), "{grain:#x} shares memory with another block");
            }
        }
    }
}
