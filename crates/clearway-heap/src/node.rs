//! The records of a heap, kept apart from the memory that they describe.

use std::ops::{Index, IndexMut};

use crate::{Address, Range};

pub(crate) type NodeId = u32;

/// The end of a list.
pub(crate) const NONE: NodeId = NodeId::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Hole,
    Block,
    /// The empty node at either end of a span, which spares merging a special case.
    Edge,
    Unused,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Node<T> {
    pub address: Address,
    pub bytes: u64,
    /// The neighbours in address order.
    pub before: NodeId,
    pub after: NodeId,
    /// The previous hole in the same bin.
    pub previous: NodeId,
    /// The next hole in the same bin, block in the same bucket, or unused node.
    pub next: NodeId,
    pub bin: u16,
    pub state: State,
    pub tag: T,
}

impl<T> Node<T> {
    pub(crate) fn range(&self) -> Range {
        self.address..self.address + self.bytes
    }
}

#[derive(Debug)]
pub(crate) struct Nodes<T> {
    all: Vec<Node<T>>,
    unused: NodeId,
}

impl<T: Copy + Default> Nodes<T> {
    pub(crate) fn new() -> Self {
        Self { all: Vec::new(), unused: NONE }
    }

    /// Makes a node and links it between two neighbours, either of which may be [`NONE`].
    #[inline(always)]
    pub(crate) fn insert(&mut self, state: State, range: Range, before: NodeId, after: NodeId) -> NodeId {
        if self.unused == NONE {
            self.grow();
        }
        let id = self.unused;
        let node = &mut self.all[id as usize];
        self.unused = node.next;
        (node.address, node.bytes) = (range.start, range.end - range.start);
        (node.before, node.after, node.state) = (before, after, state);
        self.link(before, id, id, after);
        id
    }

    /// Drops a node and joins its neighbours.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: NodeId) {
        let node = &mut self.all[id as usize];
        node.state = State::Unused;
        node.next = std::mem::replace(&mut self.unused, id);
        let (before, after) = (node.before, node.after);
        self.link(before, after, before, after);
    }

    #[inline(always)]
    fn link(&mut self, left: NodeId, after_left: NodeId, before_right: NodeId, right: NodeId) {
        if let Some(node) = self.all.get_mut(left as usize) {
            node.after = after_left;
        }
        if let Some(node) = self.all.get_mut(right as usize) {
            node.before = before_right;
        }
    }

    #[cold]
    fn grow(&mut self) {
        // Blocks are at least 512 bytes long, so the ids last for a terabyte of the smallest.
        self.unused = self.all.len() as NodeId;
        self.all.push(Node {
            address: 0,
            bytes: 0,
            before: NONE,
            after: NONE,
            previous: NONE,
            next: NONE,
            bin: 0,
            state: State::Unused,
            tag: T::default(),
        });
    }
}

impl<T> Nodes<T> {
    /// The node, or `None` for [`NONE`].
    #[inline(always)]
    pub(crate) fn get(&self, id: NodeId) -> Option<&Node<T>> {
        self.all.get(id as usize)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: NodeId) -> Option<&mut Node<T>> {
        self.all.get_mut(id as usize)
    }

    /// The nodes of the list that starts at `first` and runs through `next`.
    pub(crate) fn list(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        let some = |id| (id != NONE).then_some(id);
        std::iter::successors(some(first), move |&id| some(self[id].next))
    }

    pub(crate) fn in_use(&self) -> usize {
        self.all.len() - self.list(self.unused).count()
    }
}

impl<T> Index<NodeId> for Nodes<T> {
    type Output = Node<T>;

    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node<T> {
        &self.all[id as usize]
    }
}

impl<T> IndexMut<NodeId> for Nodes<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: NodeId) -> &mut Node<T> {
        &mut self.all[id as usize]
    }
}
