//! Giving address ranges to a heap, and taking them away.

use crate::node::{NONE, NodeId, State};
use crate::{Heap, Range};

/// The edge nodes of a span.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Edges {
    pub first: NodeId,
    pub last: NodeId,
}

/// A run of addresses within which holes merge.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    /// Where it lies.
    pub range: Range,
    /// The length of the hole at its start, or 0.
    pub free_at_start: u64,
    /// The length of the hole at its end, or 0.
    pub free_at_end: u64,
}

impl<T: Copy + Default> Heap<T> {
    /// The spans, in address order.
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        let free = |id: NodeId| {
            Some(&self.nodes[id]).filter(|node| node.state == State::Hole).map_or(0, |n| n.bytes)
        };
        self.spans.values().map(move |edges| {
            let (first, last) = (&self.nodes[edges.first], &self.nodes[edges.last]);
            Span {
                range: first.address..last.address,
                free_at_start: free(first.after),
                free_at_end: free(last.before),
            }
        })
    }

    /// Adds a free range as a span of its own: no block will reach across its ends.
    pub fn add_apart(&mut self, range: Range) {
        let id = self.add_span(range);
        self.make_hole(id);
    }

    /// Adds a free range, and joins it to the spans that it touches.
    pub fn add(&mut self, range: Range) {
        let id = self.add_span(range.clone());
        self.join_at(range.end);
        self.join_at(range.start);
        self.make_hole(id);
    }

    fn add_span(&mut self, range: Range) -> NodeId {
        let first = self.nodes.insert(State::Edge, range.start..range.start, NONE, NONE);
        let last = self.nodes.insert(State::Edge, range.end..range.end, first, NONE);
        self.spans.insert(range.start, Edges { first, last });
        self.total_bytes += range.end - range.start;
        self.nodes.insert(State::Block, range, first, last)
    }

    /// Joins the span that ends at `address` to the one that starts there, if both exist.
    fn join_at(&mut self, address: u64) {
        let Some(&right) = self.spans.get(&address) else { return };
        let Some((_, left)) = self.spans.range_mut(..address).next_back() else { return };
        if self.nodes[left.last].address != address {
            return;
        }
        let seam = std::mem::replace(&mut left.last, right.last);
        self.spans.remove(&address);
        self.nodes[seam].after = right.first;
        self.nodes[right.first].before = seam;
        self.nodes.remove(seam);
        self.nodes.remove(right.first);
    }

    /// Takes free ranges out of the heap, splitting their spans. They do not overlap, and each lies
    /// within one hole: a range that does not is left alone, and makes the result `false`.
    #[must_use]
    pub fn take(&mut self, ranges: &mut [Range]) -> bool {
        let Some(shortest) = ranges.iter().map(|range| range.end - range.start).min() else { return true };
        let mut holes: Vec<_> = self.bins.at_least(&self.nodes, shortest).collect();
        holes.sort_unstable_by_key(|&id| self.nodes[id].address);
        // From the top down, since what is left of a hole below a cut keeps the hole's id.
        ranges.sort_unstable_by_key(|range| std::cmp::Reverse(range.start));
        let mut all_taken = true;
        for range in ranges {
            while holes.pop_if(|id| self.nodes[*id].address > range.start).is_some() {}
            match holes.last() {
                Some(&hole) if range.end <= self.nodes[hole].range().end => {
                    holes.pop_if(|id| self.nodes[*id].address == range.start);
                    self.cut(hole, range.clone());
                }
                _ => all_taken = false,
            }
        }
        all_taken
    }

    fn cut(&mut self, hole: NodeId, range: Range) {
        let Some((&start, &edges)) = self.spans.range(..=range.start).next_back() else { return };
        let (whole, after) = (self.nodes[hole].range(), self.nodes[hole].after);
        let end_of_left = self.nodes.insert(State::Edge, range.start..range.start, hole, NONE);
        let start_of_right = self.nodes.insert(State::Edge, range.end..range.end, NONE, after);
        if range.end < whole.end {
            let rest = self.nodes.insert(State::Hole, range.end..whole.end, start_of_right, after);
            self.bins.insert(&mut self.nodes, rest);
            self.hole_count += 1;
        }
        if whole.start < range.start {
            self.nodes[hole].bytes = range.start - whole.start;
            self.bins.resized(&mut self.nodes, hole);
        } else {
            self.bins.remove(&mut self.nodes, hole);
            self.nodes.remove(hole);
            self.hole_count -= 1;
        }
        self.spans.remove(&start);
        self.keep_unless_empty(Edges { first: edges.first, last: end_of_left });
        self.keep_unless_empty(Edges { first: start_of_right, last: edges.last });
        self.total_bytes -= range.end - range.start;
        self.free_bytes -= range.end - range.start;
    }

    fn keep_unless_empty(&mut self, edges: Edges) {
        if self.nodes[edges.first].after == edges.last {
            self.nodes.remove(edges.first);
            self.nodes.remove(edges.last);
        } else {
            self.spans.insert(self.nodes[edges.first].address, edges);
        }
    }
}
