//! Sends moved pages back, so that a repeated step repeats its addresses too.
//!
//! Where a block goes depends on where the idle pages are. Left where their last move put them, they
//! would differ at the start of each step, and so would the moves that the step needs: it would map
//! for ever. So each page has an *anchor*, the place where it joined its stream. As the use of memory
//! falls after a move, idle pages return there, which takes no driver call. Each step then starts from
//! the same layout, meets the same misses, and finds the mappings that the last one made.
//!
//! A page that a step had to add would change that layout. It gets no anchor, and is parked instead.

use clearway_heap::{PageId, Place};

use super::Class;
use super::policy;
use super::shard::Local;
use super::store::Store;

impl Store {
    /// Notes that a tenant is about to claim a window, which moves its own pages if `moves`.
    pub(super) fn note_claim(&mut self, index: usize, local: &mut Local, moves: bool) {
        let tenant = &mut self.tenants[index];
        if policy::has_outgrown(self.peak_demand, tenant.laid_out_for) {
            (tenant.laid_out_for, tenant.is_laid_out) = (self.peak_demand, false);
            for page in tenant.strays.clone() {
                if self.table.payload(page).anchor.is_none() {
                    self.table.payload_mut(page).anchor = self.table.home(page);
                }
            }
        }
        if moves {
            local.rewind_below = policy::rewind_below(local.large_bytes_in_use());
        }
    }

    /// Notes that a page has come to `place` in a tenant's heaps.
    pub(super) fn note_arrival(&mut self, index: usize, page: PageId, place: Place) {
        let tenant = &mut self.tenants[index];
        let anchor = &mut self.table.payload_mut(page).anchor;
        if !anchor.is_some_and(|anchor| tenant.spaces.contains(&anchor.space)) {
            *anchor = (!tenant.is_laid_out).then_some(place);
        }
        if *anchor != Some(place) {
            tenant.strays.insert(page);
        }
    }

    pub(super) fn rewind(&mut self, index: usize, local: &mut Local) {
        let (table, tenant) = (&self.table, &mut self.tenants[index]);
        let spaces = tenant.spaces;
        let class_of =
            |place: Place| Class::BOTH.into_iter().find(|&class| spaces[class as usize] == place.space);
        let holes = local.heaps.each_ref().map(|heap| {
            let mut holes: Vec<_> = heap.holes(policy::GRANULE).collect();
            holes.sort_unstable_by_key(|hole| hole.start);
            holes
        });
        let (mut returning, mut parking) = (Vec::new(), Vec::new());
        tenant.strays.retain(|&page| {
            let Some((home, class)) = table.home(page).and_then(|home| Some((home, class_of(home)?))) else {
                return false;
            };
            let (holes, anchor) = (&holes[class as usize], table.payload(page).anchor);
            let hole = holes[..holes.partition_point(|hole| hole.start <= home.address)].last();
            let is_idle = hole.is_some_and(|hole| home.address + table.bytes(page) <= hole.end);
            match anchor {
                Some(anchor) if anchor == home || !table.can_return(page, anchor) => return false,
                Some(anchor) if is_idle => {
                    returning.extend(class_of(anchor).map(|class| (page, anchor, class)))
                }
                None if is_idle => parking.push(page),
                _ => {}
            }
            !is_idle
        });
        tenant.is_laid_out = true;
        local.rewind_below = if tenant.strays.is_empty() { 0 } else { local.large_bytes_in_use() };

        self.park_from(local, &parking);
        self.evict(local, &returning.iter().map(|&(page, ..)| page).collect::<Vec<_>>());
        for (page, anchor, class) in returning {
            self.table.remove_old_mapping(page, anchor);
            self.table.settle(page, anchor);
            self.show(page, anchor.address, class, local.stream());
            local.heaps[class as usize].add(anchor.address..anchor.address + self.table.bytes(page));
        }
    }
}
