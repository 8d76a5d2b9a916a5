//! Finds a block by its address. The chains run through the nodes, so an entry allocates nothing.

use crate::Address;
use crate::node::{Links, NONE, Node, NodeId};

#[derive(Debug)]
pub(crate) struct Index {
    /// A power of two of them, and at least twice as many as there are entries.
    buckets: Vec<NodeId>,
    shift: u32,
    len: usize,
}

impl Index {
    pub(crate) fn new() -> Self {
        Self::with_buckets(1024)
    }

    fn with_buckets(count: usize) -> Self {
        Self { buckets: vec![NONE; count], shift: 64 - count.ilog2(), len: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn bucket(&self, address: Address) -> usize {
        // Fibonacci hashing, which spreads the evenly spaced addresses of equal blocks.
        ((address / crate::GRAIN).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> self.shift) as usize
    }

    #[inline(always)]
    pub(crate) fn insert<T>(&mut self, nodes: &mut [Node<T>], id: NodeId) {
        if self.len * 2 >= self.buckets.len() {
            self.grow(nodes);
        }
        let node = &mut nodes[id];
        let bucket = self.bucket(node.address);
        node.next = std::mem::replace(&mut self.buckets[bucket], id);
        self.len += 1;
    }

    #[cold]
    #[inline(never)]
    fn grow<T>(&mut self, nodes: &mut [Node<T>]) {
        let old = std::mem::replace(self, Self::with_buckets(self.buckets.len() * 2));
        for mut id in old.buckets {
            while let Some(next) = nodes.node(id).map(|node| node.next) {
                self.insert(nodes, id);
                id = next;
            }
        }
    }

    #[inline(always)]
    pub(crate) fn find<T>(&self, nodes: &[Node<T>], address: Address) -> Option<NodeId> {
        let mut id = self.buckets[self.bucket(address)];
        loop {
            let node = nodes.node(id)?;
            if node.address == address {
                return Some(id);
            }
            id = node.next;
        }
    }

    #[inline(always)]
    pub(crate) fn remove<T>(&mut self, nodes: &mut [Node<T>], id: NodeId) {
        let (bucket, next) = (self.bucket(nodes[id].address), nodes[id].next);
        let mut link = &mut self.buckets[bucket];
        while *link != id {
            let earlier = *link;
            link = &mut nodes[earlier].next;
        }
        *link = next;
        self.len -= 1;
    }
}
