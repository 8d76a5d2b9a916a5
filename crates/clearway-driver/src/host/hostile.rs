//! The seeded order: legal, repeatable, and chosen to break code that lacks a wait.
//!
//! Code that lacks a wait assumes that work runs in the order it was queued. So the plan serves
//! later work first, running for each piece only what that piece really depends on, and leaves the
//! oldest work to the very end. The seed decides among the rest.

use std::collections::{HashSet, VecDeque};

use super::graph::{Graph, OpId};

pub(super) struct HostileOrder {
    random: fastrand::Rng,
    /// Unstarted work in the order to run it, or `None` if work was queued since it was made.
    plan: Option<VecDeque<OpId>>,
    /// Queries that found work unfinished, since work was last queued.
    failed_polls: usize,
}

impl HostileOrder {
    pub(super) fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), plan: None, failed_polls: 0 }
    }

    pub(super) fn note_new_work(&mut self) {
        self.plan = None;
        self.failed_polls = 0;
    }

    /// How many pieces of work a query may run. A single query achieves little, so code that asks
    /// once and carries on is caught, while a polling loop gains speed.
    pub(super) fn steps_for_poll(&mut self) -> usize {
        self.failed_polls += 1;
        self.random.usize(0..=self.failed_polls)
    }

    /// The work to run next, unless all that is left waits for a blocked host function.
    pub(super) fn next(&mut self, graph: &Graph) -> Option<OpId> {
        let plan = self.plan.get_or_insert_with(|| make_plan(graph, &mut self.random));
        plan.remove(plan.iter().position(|&id| graph.is_ready(id))?)
    }
}

fn make_plan(graph: &Graph, random: &mut fastrand::Rng) -> VecDeque<OpId> {
    let mut targets: Vec<_> = graph.unstarted().collect();
    let unstarted: HashSet<OpId> = targets.iter().map(|&(id, _)| id).collect();
    let oldest_stream = targets.first().map(|&(_, stream)| stream);
    let leading = targets.iter().take_while(|&&(_, stream)| Some(stream) == oldest_stream).count();
    // Of work queued on streams A, B and A again, B can overtake or be overtaken, but not both.
    match random.u8(..3) {
        0 => {}
        1 => random.shuffle(&mut targets[leading..]),
        _ => targets.sort_by_key(|&(_, stream)| Some(stream) != oldest_stream),
    }

    // A depth-first walk from the last target to the first. Chains can be too long to recurse on.
    let mut plan = VecDeque::with_capacity(targets.len());
    let mut seen = HashSet::new();
    let mut stack: Vec<(OpId, bool)> = targets.into_iter().map(|(id, _)| (id, false)).collect();
    while let Some((id, expanded)) = stack.pop() {
        if expanded {
            plan.extend(unstarted.get(&id));
        } else if seen.insert(id) {
            stack.push((id, true));
            stack.extend(graph.waits_for(id).iter().map(|&earlier| (earlier, false)));
        }
    }
    plan
}
