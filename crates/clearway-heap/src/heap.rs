//! Best fit with splitting and merging, in constant time.

use std::collections::BTreeMap;
use std::hint::select_unpredictable;

use crate::bins::Bins;
use crate::index::Index;
use crate::node::{Links, Node, NodeId, Nodes, State};
use crate::spans::Edges;
use crate::{Address, Range};

/// The size of every block, and its offset in its span, is a multiple of this.
pub const GRAIN: u64 = 512;

/// Names a block until it is freed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockId(NodeId);

/// A live block.
#[derive(Debug)]
pub struct Block<'a, T> {
    /// What [`Heap::free`] takes.
    pub id: BlockId,
    /// Its length.
    pub bytes: u64,
    /// What its owner keeps with it.
    pub tag: &'a mut T,
}

/// Blocks and holes in a set of spans. Each block carries a `T` for the heap's owner.
///
/// Allocating and freeing take constant time, and need host memory only when the heap holds more
/// blocks and holes than ever before.
#[derive(Debug)]
pub struct Heap<T> {
    pub(crate) nodes: Nodes<T>,
    pub(crate) bins: Bins,
    pub(crate) index: Index,
    /// By first address.
    pub(crate) spans: BTreeMap<Address, Edges>,
    pub(crate) total_bytes: u64,
    pub(crate) free_bytes: u64,
    pub(crate) hole_count: u64,
}

impl<T: Copy + Default> Default for Heap<T> {
    fn default() -> Self {
        Self {
            nodes: Nodes::new(),
            bins: Bins::new(),
            index: Index::new(),
            spans: BTreeMap::new(),
            total_bytes: 0,
            free_bytes: 0,
            hole_count: 0,
        }
    }
}

impl<T: Copy + Default> Heap<T> {
    /// Places a block at the start of the hole that fits best, if any does.
    /// `bytes` is a multiple of [`GRAIN`], and not zero.
    #[inline(always)]
    pub fn allocate(&mut self, bytes: u64, tag: T) -> Option<Address> {
        debug_assert!(bytes > 0 && bytes.is_multiple_of(GRAIN));
        let nodes = &mut *self.nodes;
        let hole = self.bins.best_fit(nodes, bytes)?;
        let node = &mut nodes[hole];
        let address = node.address;
        let block = if node.bytes == bytes {
            node.state = State::Block;
            self.bins.remove(nodes, hole);
            self.hole_count -= 1;
            hole
        } else {
            node.address += bytes;
            node.bytes -= bytes;
            let before = node.before;
            self.bins.resized(nodes, hole);
            self.nodes.insert(State::Block, address..address + bytes, before, hole)
        };
        let nodes = &mut *self.nodes;
        nodes[block].tag = tag;
        self.index.insert(nodes, block);
        self.free_bytes -= bytes;
        Some(address)
    }

    /// Places a block at `range`, if that lies within one hole and on its grain. It searches the holes.
    #[must_use]
    pub fn allocate_at(&mut self, range: Range, tag: T) -> bool {
        let holds = |id: &NodeId| {
            let hole = self.nodes[*id].range();
            hole.start <= range.start
                && range.end <= hole.end
                && (range.start - hole.start).is_multiple_of(GRAIN)
        };
        let Some(id) = self.bins.at_least(&self.nodes, range.end - range.start).find(holds) else {
            return false;
        };
        self.bins.remove(&mut self.nodes, id);
        let node = &mut self.nodes[id];
        let (whole, before, after) = (node.range(), node.before, node.after);
        (node.address, node.bytes, node.state, node.tag) =
            (range.start, range.end - range.start, State::Block, tag);
        self.index.insert(&mut self.nodes, id);
        self.free_bytes -= whole.end - whole.start;
        self.hole_count -= 1;
        for (rest, before, after) in
            [(whole.start..range.start, before, id), (range.end..whole.end, id, after)]
        {
            if !rest.is_empty() {
                let rest = self.nodes.insert(State::Block, rest, before, after);
                self.make_hole(rest);
            }
        }
        true
    }

    /// Every node, edges included, in address order.
    fn walk(&self) -> impl Iterator<Item = &Node<T>> {
        let first = self.spans.values().map(|edges| self.nodes.node(edges.first));
        first.flat_map(|first| std::iter::successors(first, |node| self.nodes.node(node.after)))
    }

    /// The live blocks, in address order.
    pub fn blocks(&self) -> impl Iterator<Item = (Range, T)> {
        self.walk().filter(|node| node.state == State::Block).map(|node| (node.range(), node.tag))
    }

    /// The holes that there would be if the blocks for which `is_leaving` holds were freed.
    pub fn runs(&self, is_leaving: impl Fn(&T) -> bool) -> Vec<Range> {
        let (mut runs, mut start) = (Vec::new(), None);
        for node in self.walk() {
            if node.state == State::Hole || (node.state == State::Block && is_leaving(&node.tag)) {
                start.get_or_insert(node.address);
            } else {
                runs.extend(start.take().map(|start| start..node.address));
            }
        }
        runs
    }

    /// The live block that starts at `address`.
    #[inline(always)]
    pub fn block(&mut self, address: Address) -> Option<Block<'_, T>> {
        let id = self.index.find(&self.nodes, address)?;
        let node = &mut self.nodes[id];
        Some(Block { id: BlockId(id), bytes: node.bytes, tag: &mut node.tag })
    }

    /// Replaces what its owner keeps with a live block, and returns its address.
    #[inline(always)]
    pub fn retag(&mut self, BlockId(id): BlockId, tag: T) -> Address {
        let node = &mut self.nodes[id];
        node.tag = tag;
        node.address
    }

    /// Turns a block into a hole, merged with the holes on either side.
    #[inline(always)]
    pub fn free(&mut self, BlockId(id): BlockId) {
        debug_assert_eq!(self.nodes[id].state, State::Block);
        self.index.remove(&mut self.nodes, id);
        self.make_hole(id);
    }

    /// Frees a node that is in no bin and not in the index.
    #[inline(always)]
    pub(crate) fn make_hole(&mut self, id: NodeId) {
        let nodes = &mut *self.nodes;
        let node = &nodes[id];
        let (address, mut bytes, before, after) = (node.address, node.bytes, node.before, node.after);
        self.free_bytes += bytes;
        let (hole_before, hole_after) =
            (nodes[before].state == State::Hole, nodes[after].state == State::Hole);
        if !(hole_before | hole_after) {
            nodes[id].state = State::Hole;
            self.bins.insert(nodes, id);
            self.hole_count += 1;
            return;
        }
        let hole = select_unpredictable(hole_before, before, after);
        if hole_before & hole_after {
            bytes += nodes[after].bytes;
            self.bins.remove(nodes, after);
            self.nodes.remove(after);
            self.hole_count -= 1;
        }
        self.nodes.remove(id);
        let nodes = &mut *self.nodes;
        let node = &mut nodes[hole];
        (node.address, node.bytes) = (node.address.min(address), node.bytes + bytes);
        self.bins.resized(nodes, hole);
    }

    /// The holes of at least `bytes`, roughly from the smallest up.
    pub fn holes(&self, bytes: u64) -> impl Iterator<Item = Range> {
        self.bins.at_least(&self.nodes, bytes).map(|id| self.nodes[id].range())
    }

    /// The longest block that could be placed now.
    pub fn largest_hole(&self) -> u64 {
        self.bins.largest(&self.nodes)
    }

    /// The length of all spans.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// The length of all holes.
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// How many holes there are.
    pub fn hole_count(&self) -> u64 {
        self.hole_count
    }
}
