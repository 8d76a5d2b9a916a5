//! The few questions that the analysis asks of a graph, whose nodes it knows by their numbers.

use petgraph::algo::{astar, kosaraju_scc};
use petgraph::graph::{DiGraph, NodeIndex, node_index};
use petgraph::visit::{Dfs, EdgeRef};

#[derive(Clone, Default)]
pub(super) struct Digraph(DiGraph<(), ()>);

/// A graph's strongly connected components, each ahead of those that it leads to.
pub(super) struct Components {
    pub(super) of_node: Vec<usize>,
    pub(super) members: Vec<Vec<usize>>,
    /// Whether no edge leaves the component.
    pub(super) is_sink: Vec<bool>,
}

impl Digraph {
    pub(super) fn add_node(&mut self) -> usize {
        self.0.add_node(()).index()
    }

    pub(super) fn add_edge(&mut self, from: usize, to: usize) {
        self.0.add_edge(node_index(from), node_index(to), ());
    }

    /// The latest edge comes first.
    pub(super) fn next(&self, node: usize) -> impl Iterator<Item = usize> {
        self.0.neighbors(node_index(node)).map(NodeIndex::index)
    }

    pub(super) fn is_dead_end(&self, node: usize) -> bool {
        self.next(node).next().is_none()
    }

    /// The same nodes, with only the edges that `keep` accepts.
    pub(super) fn filtered(&self, keep: impl Fn(usize, usize) -> bool) -> Self {
        let is_kept = |(from, to): (NodeIndex, NodeIndex)| keep(from.index(), to.index()).then_some(());
        Self(self.0.filter_map(|_, ()| Some(()), |edge, ()| self.0.edge_endpoints(edge).and_then(is_kept)))
    }

    pub(super) fn reversed(&self) -> Self {
        let mut graph = self.0.clone();
        graph.reverse();
        Self(graph)
    }

    /// Whether each node is one of `starts`, or can be reached from one.
    pub(super) fn reached(&self, starts: impl IntoIterator<Item = usize>) -> Vec<bool> {
        let mut search = Dfs::empty(&self.0);
        search.stack.extend(starts.into_iter().map(NodeIndex::new));
        while search.next(&self.0).is_some() {}
        (0..self.0.node_count()).map(|node| search.discovered[node]).collect()
    }

    pub(super) fn components(&self) -> Components {
        let (mut of_node, mut members) = (vec![0; self.0.node_count()], Vec::<Vec<_>>::new());
        for mut nodes in kosaraju_scc(&self.0).into_iter().rev() {
            nodes.sort_unstable();
            nodes.iter().for_each(|node| of_node[node.index()] = members.len());
            members.push(nodes.into_iter().map(NodeIndex::index).collect());
        }
        let stays = |&node: &usize| self.next(node).all(|to| of_node[to] == of_node[node]);
        let is_sink = members.iter().map(|nodes| nodes.iter().all(stays)).collect();
        Components { of_node, members, is_sink }
    }

    /// A shortest cycle through `start`, which comes first. It is empty if there is none.
    pub(super) fn cycle_through(&self, start: usize) -> Vec<usize> {
        let closes = |node| self.next(NodeIndex::index(node)).any(|to| to == start);
        // Of paths with as many steps, it takes the one through the lowest nodes.
        let cost = |edge: petgraph::graph::EdgeReference<'_, ()>| (1 << 40) + edge.target().index() as u64;
        let path = astar(&self.0, node_index(start), closes, cost, |_| 0).map(|(_, path)| path);
        path.into_iter().flatten().map(NodeIndex::index).collect()
    }
}
