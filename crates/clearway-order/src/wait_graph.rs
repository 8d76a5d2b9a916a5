//! Who waits for whom, and whether that can ever end.

use std::collections::VecDeque;

/// How many of the things that a node waits for must go on before it can.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// Each of them.
    All,
    /// Any one of them.
    Any,
}

/// A node of a [`WaitGraph`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Node(usize);

#[derive(Debug)]
struct Entry<E> {
    needs: Needs,
    edges: Vec<(Node, E)>,
}

/// Waits, each with a label `E` that says why. A node that waits for nothing can go on.
#[derive(Debug)]
pub struct WaitGraph<E>(Vec<Entry<E>>);

impl<E> Default for WaitGraph<E> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<E> WaitGraph<E> {
    /// Adds a node that waits for nothing yet.
    pub fn add(&mut self, needs: Needs) -> Node {
        self.0.push(Entry { needs, edges: Vec::new() });
        Node(self.0.len() - 1)
    }

    /// Notes that `waiter` waits for `awaited`.
    pub fn wait(&mut self, waiter: Node, awaited: Node, why: E) {
        self.0[waiter.0].edges.push((awaited, why));
    }

    /// For each node, whether it can never go on. It takes linear time.
    fn stuck(&self) -> Vec<bool> {
        let mut waiters = vec![Vec::new(); self.0.len()];
        for (at, entry) in self.0.iter().enumerate() {
            entry.edges.iter().for_each(|(awaited, _)| waiters[awaited.0].push(at));
        }
        let needed = |entry: &Entry<E>| match entry.needs {
            Needs::All => entry.edges.len(),
            Needs::Any => entry.edges.len().min(1),
        };
        let mut missing: Vec<_> = self.0.iter().map(needed).collect();
        let mut free: Vec<_> = (0..self.0.len()).filter(|&at| missing[at] == 0).collect();
        while let Some(at) = free.pop() {
            for &waiter in &waiters[at] {
                if missing[waiter] == 1 {
                    free.push(waiter);
                }
                missing[waiter] = missing[waiter].saturating_sub(1);
            }
        }
        missing.into_iter().map(|missing| missing > 0).collect()
    }

    /// The labels along a cycle that keeps `node` from ever going on, in their order. `None` if it can.
    ///
    /// It is the shortest cycle through `node`. If there is none, `node` waits behind the one returned.
    pub fn cycle(&self, node: Node) -> Option<Vec<&E>> {
        let stuck = self.stuck();
        if !stuck[node.0] {
            return None;
        }
        self.cycle_through(node, &stuck).or_else(|| {
            // A stuck node waits for another that is, so this walk comes round.
            let (mut seen, mut at) = (vec![false; self.0.len()], node);
            while !std::mem::replace(&mut seen[at.0], true) {
                at = self.0[at.0].edges.iter().find(|(next, _)| stuck[next.0])?.0;
            }
            self.cycle_through(at, &stuck)
        })
    }

    fn cycle_through(&self, start: Node, stuck: &[bool]) -> Option<Vec<&E>> {
        let mut reached_by: Vec<Option<(Node, &E)>> = vec![None; self.0.len()];
        let mut queue = VecDeque::from([start]);
        while reached_by[start.0].is_none() {
            let at = queue.pop_front()?;
            for (next, why) in self.0[at.0].edges.iter().filter(|(next, _)| stuck[next.0]) {
                if reached_by[next.0].is_none() {
                    reached_by[next.0] = Some((at, why));
                    queue.push_back(*next);
                }
            }
        }
        let (mut labels, mut at) = (Vec::new(), start);
        while labels.is_empty() || at != start {
            let (before, why) = reached_by[at.0]?;
            labels.push(why);
            at = before;
        }
        labels.reverse();
        Some(labels)
    }
}
