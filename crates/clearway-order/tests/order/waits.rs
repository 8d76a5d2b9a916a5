use clearway_order::{Needs, WaitGraph};

#[test]
fn a_cycle_is_found_exactly_for_the_nodes_that_can_never_go_on() {
    let (mut stuck, mut free) = (0, 0);
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = rng.usize(1..10);
        let needs: Vec<_> = (0..count).map(|_| if rng.bool() { Needs::All } else { Needs::Any }).collect();
        let edges: Vec<_> =
            (0..rng.usize(..2 * count)).map(|_| (rng.usize(..count), rng.usize(..count))).collect();
        let mut graph = WaitGraph::default();
        let nodes: Vec<_> = needs.iter().map(|&needs| graph.add(needs)).collect();
        edges.iter().for_each(|&(from, to)| graph.wait(nodes[from], nodes[to], (from, to)));

        let mut goes_on = vec![false; count];
        for at in (0..count).cycle().take(count * count) {
            let awaited: Vec<_> =
                edges.iter().filter(|edge| edge.0 == at).map(|edge| goes_on[edge.1]).collect();
            goes_on[at] = !awaited.contains(&false) || needs[at] == Needs::Any && awaited.contains(&true);
        }
        for at in 0..count {
            let cycle = graph.cycle(nodes[at]);
            assert_eq!(cycle.is_none(), goes_on[at], "seed {seed}, node {at}");
            *(if goes_on[at] { &mut free } else { &mut stuck }) += 1;
            let cycle = cycle.unwrap_or_default();
            for (step, (from, to)) in cycle.iter().enumerate() {
                assert!(
                    !goes_on[*from] && *to == cycle[(step + 1) % cycle.len()].0,
                    "seed {seed}: {cycle:?}"
                );
            }
        }
    }
    assert!(stuck > 1000 && free > 1000, "{stuck} stuck, {free} free");
}

#[test]
fn the_cycle_through_a_node_is_the_shortest() {
    let mut graph = WaitGraph::default();
    let [a, b, c] = [(); 3].map(|()| graph.add(Needs::All));
    for (from, to, why) in [(a, b, "ab"), (b, c, "bc"), (c, a, "ca"), (a, c, "ac")] {
        graph.wait(from, to, why);
    }
    assert_eq!(graph.cycle(a), Some(vec![&"ac", &"ca"]));
}
