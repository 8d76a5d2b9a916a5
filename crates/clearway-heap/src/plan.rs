//! Plans how to back a range that is long enough for a request that no hole fits.
//!
//! The range, a [`Window`], is a run of parts: holes at the edges of spans, old mappings whose page
//! can return, and gaps. Only gaps cost driver calls, so the window with the least of them wins.

use std::collections::BTreeSet;

use crate::pages::Unused;
use crate::{Address, Heap, PageId, PageTable, Place, Range, SpaceId};

/// A page that could be put to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offer {
    /// The page.
    pub page: PageId,
    /// Its length.
    pub bytes: u64,
}

/// What stands behind one part of a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// A hole of the heap.
    Hole,
    /// A page that returns to its old mapping.
    Return(PageId),
    /// A page that must be mapped here.
    Move(PageId),
    /// Nothing yet: a page must be made and mapped.
    Gap,
}

/// One part of a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Part {
    /// Its first address.
    pub address: Address,
    /// Its length.
    pub bytes: u64,
    /// What stands behind it.
    pub source: Source,
}

impl Part {
    /// Where it lies.
    pub fn range(&self) -> Range {
        self.address..self.address + self.bytes
    }

    /// The existing page that it needs.
    pub fn page(&self) -> Option<PageId> {
        match self.source {
            Source::Return(page) | Source::Move(page) => Some(page),
            Source::Hole | Source::Gap => None,
        }
    }

    fn gap_bytes(&self) -> u64 {
        if self.source == Source::Gap { self.bytes } else { 0 }
    }
}

/// A run of adjacent parts that is long enough for a request.
#[derive(Debug, Clone)]
pub struct Window {
    space: SpaceId,
    parts: Vec<Part>,
    /// How far the last part may be stretched, if it is a gap.
    limit: Address,
}

/// A window whose addresses and pages nobody else can use until it is finished or abandoned.
#[derive(Debug)]
#[must_use]
pub struct Claim {
    /// Whose addresses.
    pub space: SpaceId,
    /// In address order. The owner turns each gap into a move of a new page.
    pub parts: Vec<Part>,
}

impl Claim {
    /// Where it lies.
    pub fn range(&self) -> Range {
        extent(&self.parts)
    }
}

/// Takes from `offers` pages that add up to `bytes`: the longest that still fit, and among equals the
/// earliest. If those fall short, one more that overshoots by at most `spare` bytes ends the list.
fn pick(offers: &mut Vec<Offer>, mut bytes: u64, spare: u64) -> Vec<Offer> {
    offers.sort_by_key(|offer| std::cmp::Reverse(offer.bytes));
    let mut fits = |offer: &mut Offer| bytes.checked_sub(offer.bytes).map(|rest| bytes = rest).is_some();
    let mut picked: Vec<_> = offers.extract_if(.., &mut fits).collect();
    if let Some(shortest) = offers.last().map(|offer| offer.bytes)
        && bytes > 0
        && shortest - bytes <= spare
    {
        picked.push(offers.remove(offers.partition_point(|offer| offer.bytes > shortest)));
    }
    picked
}

impl Window {
    /// Where it lies.
    pub fn range(&self) -> Range {
        extent(&self.parts)
    }

    /// Its parts, in address order.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// How much new memory it needs.
    pub fn gap_bytes(&self) -> u64 {
        self.parts.iter().map(Part::gap_bytes).sum()
    }

    /// How much of it needs driver calls.
    pub fn bytes_to_map(&self) -> u64 {
        let parts = self.parts.iter().filter(|part| matches!(part.source, Source::Gap | Source::Move(_)));
        parts.map(|part| part.bytes).sum()
    }

    /// Fills the gaps with offered pages as far as they go, and removes those from `offers`, along
    /// with the pages that the window already counts on. The last may reach `overshoot` past its end.
    pub fn fill<P>(&mut self, table: &PageTable<P>, offers: &mut Vec<Offer>, overshoot: u64) {
        if self.gap_bytes() == 0 {
            return;
        }
        let range = self.range();
        let mut used: Vec<_> = self.parts.iter().filter_map(Part::page).collect();
        used.sort_unstable();
        offers.retain(|offer| {
            used.binary_search(&offer.page).is_err() && !table.is_at_home_in(offer.page, self.space, &range)
        });
        for part in std::mem::take(&mut self.parts) {
            let mut rest = part.range();
            if part.source == Source::Gap {
                let spare = if rest.end == range.end { overshoot.min(self.limit - rest.end) } else { 0 };
                for Offer { page, bytes } in pick(offers, part.bytes, spare) {
                    self.parts.push(Part { address: rest.start, bytes, source: Source::Move(page) });
                    rest.start += bytes;
                }
            }
            if rest.start < rest.end {
                self.parts.push(Part { address: rest.start, bytes: rest.end - rest.start, ..part });
            }
        }
    }
}

fn extent(parts: &[Part]) -> Range {
    parts.first().map_or(0, |part| part.address)..parts.last().map_or(0, |part| part.range().end)
}

impl<P> PageTable<P> {
    fn is_at_home_in(&self, page: PageId, space: SpaceId, range: &Range) -> bool {
        self.home(page).is_some_and(|home| {
            home.space == space && home.address < range.end && range.start < home.address + self.bytes(page)
        })
    }

    /// Everything in a space that could be part of a window, in address order.
    fn parts<T: Copy + Default>(
        &self,
        space: SpaceId,
        heap: &Heap<T>,
        can_return: impl Fn(PageId) -> bool,
    ) -> Vec<Part> {
        let space = self.space(space);
        let mut spans = heap.spans().peekable();
        let mut unused = space.unused.iter().peekable();
        let mut parts = Vec::new();
        let mut push = |range: Range, source| {
            if range.start < range.end {
                parts.push(Part { address: range.start, bytes: range.end - range.start, source });
            }
        };
        for reservation in &space.reservations {
            let mut at = reservation.start;
            while at < reservation.end {
                if let Some(span) = spans.next_if(|span| span.range.start == at) {
                    push(at..at + span.free_at_start, Source::Hole);
                    if at + span.free_at_start < span.range.end {
                        push(span.range.end - span.free_at_end..span.range.end, Source::Hole);
                    }
                    at = span.range.end;
                } else if let Some((_, old)) = unused.next_if(|(address, _)| **address == at) {
                    if let Some(page) = old.page.filter(|&page| can_return(page)) {
                        push(at..at + old.bytes, Source::Return(page));
                    }
                    at += old.bytes;
                } else {
                    let next = [spans.peek().map(|span| span.range.start), unused.peek().map(|old| *old.0)];
                    let end = next.into_iter().flatten().fold(reservation.end, Address::min);
                    push(at..end, Source::Gap);
                    at = end;
                }
            }
        }
        parts
    }

    /// The window of at least `bytes` that needs the least mapping, and among those the lowest, so
    /// that later mappings do not change the choice. It is `None` if the space needs more addresses.
    pub fn window<T: Copy + Default>(
        &self,
        space: SpaceId,
        heap: &Heap<T>,
        bytes: u64,
        granule: u64,
        can_return: impl Fn(PageId) -> bool,
    ) -> Option<Window> {
        let parts = self.parts(space, heap, can_return);
        let mut best: Option<((u64, u64), std::ops::Range<usize>)> = None;
        // A page can serve at one place only, so a window ends before its second.
        let mut returning = BTreeSet::new();
        let (mut end, mut length, mut gaps) = (0, 0, 0);
        for (start, first) in parts.iter().enumerate() {
            while let Some(next) = parts.get(end)
                && length < bytes
                && next.address == first.address + length
                && next.page().is_none_or(|page| !returning.contains(&page))
            {
                returning.extend(next.page());
                (end, length, gaps) = (end + 1, length + next.bytes, gaps + next.gap_bytes());
            }
            if length >= bytes {
                let excess = (length - bytes).min(parts[end - 1].gap_bytes()) / granule * granule;
                let cost = (gaps - excess, length - excess);
                let range = first.address..first.address + length - excess;
                if best.as_ref().is_none_or(|(least, _)| cost.0 < least.0)
                    && !returning.iter().any(|&page| self.is_at_home_in(page, space, &range))
                {
                    best = Some((cost, start..end));
                }
            }
            if best.as_ref().is_some_and(|((gaps, _), _)| *gaps == 0) {
                break;
            }
            first.page().map(|page| returning.remove(&page));
            (length, gaps) = (length - first.bytes, gaps - first.gap_bytes());
        }
        let ((_, length), chosen) = best?;
        let mut parts = parts[chosen].to_vec();
        let whole = extent(&parts);
        parts.last_mut()?.bytes -= whole.end - whole.start - length;
        Some(Window { space, parts, limit: whole.end })
    }

    /// A window of `bytes` whose only gap comes last and has `spare` addresses after it, so that pages
    /// of up to that length can fill it in any mix.
    pub fn open_window<T: Copy + Default>(
        &self,
        space: SpaceId,
        heap: &Heap<T>,
        bytes: u64,
        granule: u64,
        spare: u64,
    ) -> Option<Window> {
        let all = self.parts(space, heap, |_| false);
        let at = all.iter().rposition(|part| part.gap_bytes() >= bytes + granule + spare)?;
        let gap = all[at];
        let hole = all[..at].last().filter(|part| part.range().end == gap.address && part.bytes < bytes);
        let missing = (bytes - hole.map_or(0, |hole| hole.bytes)).next_multiple_of(granule);
        let parts = hole.copied().into_iter().chain([Part { bytes: missing, ..gap }]).collect();
        Some(Window { space, parts, limit: gap.range().end })
    }

    /// Sets a window aside. The pages that it needs have left their homes. Each gap is cut into the
    /// pages to make, whose lengths `page_bytes` chooses from what is left of the gap.
    pub fn claim<T: Copy + Default>(
        &mut self,
        heap: &mut Heap<T>,
        window: Window,
        page_bytes: impl Fn(u64) -> u64,
    ) -> Claim {
        let (space, range) = (window.space, window.range());
        let (mut parts, mut holes) = (Vec::new(), Vec::new());
        for mut part in window.parts {
            debug_assert!(part.page().is_none_or(|page| self.home(page).is_none()));
            match part.source {
                Source::Hole => holes.push(part.range()),
                Source::Return(page) => self.remove_old_mapping(page, Place { space, address: part.address }),
                Source::Move(_) => {}
                Source::Gap => {
                    while let bytes = page_bytes(part.bytes)
                        && bytes < part.bytes
                    {
                        parts.push(Part { bytes, ..part });
                        (part.address, part.bytes) = (part.address + bytes, part.bytes - bytes);
                    }
                }
            }
            parts.push(part);
        }
        // Handing out the same addresses twice would corrupt the user's data.
        assert!(heap.take(&mut holes), "the heap changed between the plan and the claim");
        let unused = Unused { bytes: range.end - range.start, page: None };
        self.space_mut(space).unused.insert(range.start, unused);
        Claim { space, parts }
    }

    /// Gives the heap a claim in which every part is now backed and mapped, as one hole.
    pub fn finish<T: Copy + Default>(&mut self, heap: &mut Heap<T>, Claim { space, parts }: Claim) {
        let range = extent(&parts);
        self.space_mut(space).unused.remove(&range.start);
        for part in parts {
            debug_assert_ne!(part.source, Source::Gap);
            if let Some(page) = part.page() {
                self.settle(page, Place { space, address: part.address });
            }
        }
        heap.add(range);
    }

    /// Undoes a claim, but for its pages, which stay without a home. The moves below `mapped_until`
    /// were mapped, and become old mappings that cannot be used.
    pub fn abandon<T: Copy + Default>(&mut self, heap: &mut Heap<T>, claim: Claim, mapped_until: Address) {
        self.space_mut(claim.space).unused.remove(&extent(&claim.parts).start);
        for part in claim.parts {
            let place = Place { space: claim.space, address: part.address };
            match part.source {
                Source::Hole => heap.add(part.range()),
                Source::Return(page) => self.add_old_mapping(page, place, true),
                Source::Move(page) if part.address < mapped_until => self.add_old_mapping(page, place, false),
                Source::Move(_) | Source::Gap => {}
            }
        }
    }
}
