//! Reachability and strongly connected components, with no recursion.

use std::collections::VecDeque;

/// A directed graph over the nodes `0..len`.
#[derive(Clone, Default)]
pub(super) struct Digraph {
    next: Vec<Vec<usize>>,
}

/// A graph's strongly connected components.
pub(super) struct Components {
    pub(super) of_node: Vec<usize>,
    pub(super) members: Vec<Vec<usize>>,
    /// Whether no edge leaves the component.
    pub(super) is_sink: Vec<bool>,
}

impl Digraph {
    pub(super) fn len(&self) -> usize {
        self.next.len()
    }

    pub(super) fn add_node(&mut self) -> usize {
        self.next.push(Vec::new());
        self.next.len() - 1
    }

    pub(super) fn add_edge(&mut self, from: usize, to: usize) {
        self.next[from].push(to);
    }

    pub(super) fn next(&self, node: usize) -> &[usize] {
        &self.next[node]
    }

    /// The same nodes, with only the edges that `keep` accepts.
    pub(super) fn filtered(&self, keep: impl Fn(usize, usize) -> bool) -> Self {
        let kept =
            |(from, next): (usize, &Vec<usize>)| next.iter().copied().filter(|&to| keep(from, to)).collect();
        Self { next: self.next.iter().enumerate().map(kept).collect() }
    }

    pub(super) fn reversed(&self) -> Self {
        let mut reversed = Self { next: vec![Vec::new(); self.len()] };
        for (from, next) in self.next.iter().enumerate() {
            next.iter().for_each(|&to| reversed.add_edge(to, from));
        }
        reversed
    }

    /// Whether each node is one of `starts`, or can be reached from one.
    pub(super) fn reached(&self, starts: impl IntoIterator<Item = usize>) -> Vec<bool> {
        let mut seen = vec![false; self.len()];
        self.flood(starts, &mut seen, |_| {});
        seen
    }

    fn flood(
        &self,
        starts: impl IntoIterator<Item = usize>,
        seen: &mut [bool],
        mut visit: impl FnMut(usize),
    ) {
        let mut stack = Vec::from_iter(starts);
        while let Some(node) = stack.pop() {
            if !std::mem::replace(&mut seen[node], true) {
                visit(node);
                stack.extend(self.next[node].iter().filter(|&&to| !seen[to]));
            }
        }
    }

    /// By Kosaraju's two passes.
    pub(super) fn components(&self) -> Components {
        let (mut seen, mut finished) = (vec![false; self.len()], Vec::with_capacity(self.len()));
        let mut stack = Vec::new();
        for start in 0..self.len() {
            if !std::mem::replace(&mut seen[start], true) {
                stack.push((start, self.next[start].iter()));
            }
            while let Some((node, rest)) = stack.last_mut() {
                match rest.find(|&&to| !std::mem::replace(&mut seen[to], true)) {
                    Some(&to) => stack.push((to, self.next[to].iter())),
                    None => {
                        finished.push(*node);
                        stack.pop();
                    }
                }
            }
        }
        let (reversed, mut seen) = (self.reversed(), vec![false; self.len()]);
        let (mut of_node, mut members) = (vec![0; self.len()], Vec::new());
        for start in finished.into_iter().rev() {
            let mut found = Vec::new();
            reversed.flood([start], &mut seen, |node| found.push(node));
            found.sort_unstable();
            found.iter().for_each(|&node| of_node[node] = members.len());
            members.extend((!found.is_empty()).then_some(found));
        }
        let stays = |&node: &usize| self.next[node].iter().all(|&to| of_node[to] == of_node[node]);
        let is_sink = members.iter().map(|nodes: &Vec<usize>| nodes.iter().all(stays)).collect();
        Components { of_node, members, is_sink }
    }

    /// A shortest cycle through `start`, which comes first. It is empty if there is none.
    pub(super) fn cycle_through(&self, start: usize) -> Vec<usize> {
        let mut came_from = std::collections::HashMap::new();
        let mut queue = VecDeque::from([start]);
        while let Some(node) = queue.pop_front() {
            for &to in &self.next[node] {
                if to == start {
                    let back = std::iter::successors(Some(node), |node| came_from.get(node).copied());
                    return back.collect::<Vec<_>>().into_iter().rev().collect();
                }
                came_from.entry(to).or_insert_with(|| {
                    queue.push_back(to);
                    node
                });
            }
        }
        Vec::new()
    }
}
