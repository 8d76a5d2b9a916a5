use std::collections::BTreeSet;

use clearway_order::{Access, Clocks, Shadow, Slot, Stamp, StreamKind};

const PAGE: u64 = 8;
const PAGES: usize = 3;
const PLACES: usize = 6;

struct Stream {
    slot: Slot,
    device: usize,
    kind: StreamKind,
    last: Option<usize>,
    is_open: bool,
}

/// Runs a program, and keeps it as a graph in which each step is a node with edges to earlier ones.
#[derive(Default)]
struct Program {
    clocks: Clocks,
    shadow: Shadow<usize>,
    streams: Vec<Stream>,
    events: Vec<(Stamp, usize)>,
    edges: Vec<Vec<usize>>,
    /// The nodes that the host has waited for.
    awaited: Vec<usize>,
    /// Each access's node, whether it writes, and its bytes of physical memory.
    accesses: Vec<(usize, bool, BTreeSet<u64>)>,
    /// The page that is mapped at each place, and where each page is used.
    mapped: [Option<usize>; PLACES],
    homes: [usize; PAGES],
}

impl Program {
    fn open(&mut self, device: usize, kind: StreamKind) {
        let slot = self.clocks.open(device, kind);
        self.streams.push(Stream { slot, device, kind, last: None, is_open: true });
    }

    /// The last nodes of a stream, and of those that the default stream's rules tie it to.
    fn frontier(&self, at: usize) -> Vec<usize> {
        use StreamKind::{Blocking, Default};
        let stream = &self.streams[at];
        let is_tied = |other: &Stream| {
            other.device == stream.device
                && matches!((stream.kind, other.kind), (Default, Blocking) | (Blocking, Default))
        };
        self.streams.iter().filter(|other| is_tied(other)).chain([stream]).filter_map(|s| s.last).collect()
    }

    fn node(&mut self, stream: usize, after: Option<usize>) -> usize {
        self.edges.push([self.frontier(stream), self.awaited.clone(), Vec::from_iter(after)].concat());
        *self.streams[stream].last.insert(self.edges.len() - 1)
    }

    fn reachable(&self, mut open: Vec<usize>) -> BTreeSet<usize> {
        let mut seen = BTreeSet::new();
        while let Some(node) = open.pop() {
            if seen.insert(node) {
                open.extend(&self.edges[node]);
            }
        }
        seen
    }

    /// Makes a random access, from the host if there is no stream, and returns whether it races.
    fn access(&mut self, rng: &mut fastrand::Rng, stream: Option<usize>) -> bool {
        let (start, writes) = (rng.u64(..PAGE * PLACES as u64), rng.u8(..3) == 0);
        let physical = |at: u64| Some((*self.mapped.get((at / PAGE) as usize)?)? as u64 * PAGE + at % PAGE);
        let bytes: Vec<_> = (start..start + rng.u64(..12)).map_while(physical).collect();
        let (range, bytes) = (start..start + bytes.len() as u64, BTreeSet::from_iter(bytes));

        let node = stream.map(|stream| self.node(stream, None));
        let before = self.reachable(node.map_or(self.awaited.clone(), |node| vec![node]));
        let conflicts =
            self.accesses.iter().filter(|(_, w, theirs)| (writes || *w) && !theirs.is_disjoint(&bytes));
        let expected: BTreeSet<_> =
            conflicts.map(|access| access.0).filter(|n| !before.contains(n)).collect();

        let mut found = BTreeSet::new();
        let race = |earlier: &Access<usize>| _ = found.insert(earlier.label);
        if let (Some(stream), Some(node)) = (stream, node) {
            let access = Access::new(self.clocks.work(self.streams[stream].slot), writes, node);
            self.shadow.access(range, access, &self.clocks, race);
            self.accesses.push((node, writes, bytes));
        } else {
            self.shadow.access_on_host(range, writes, &self.clocks, race);
        }
        assert!(found.is_subset(&expected), "false: {found:?} are not all in {expected:?}");
        assert_eq!(found.is_empty(), expected.is_empty(), "missed: {expected:?}");
        !found.is_empty()
    }

    fn move_page(&mut self, page: usize, to: usize) {
        let (from, at) = (self.homes[page], |place| place as u64 * PAGE);
        match self.mapped[to] {
            Some(other) if other != page && self.homes[other] != to => {
                self.shadow.unmap(at(to));
                self.mapped[to] = None;
            }
            other if other.is_none_or(|other| other == page) && from != to => {
                self.shadow.move_page(page as u128, at(from)..at(from + 1), at(to));
                (self.mapped[to], self.homes[page]) = (Some(page), to);
            }
            _ => {}
        }
    }

    fn step(&mut self, rng: &mut fastrand::Rng) -> Option<bool> {
        let open: Vec<_> = (0..self.streams.len()).filter(|&at| self.streams[at].is_open).collect();
        let at = rng.choice(open)?;
        let Stream { slot, device, kind, .. } = self.streams[at];
        let event = rng.choice(self.events.iter().rev().take(3)).cloned();
        match (rng.u8(..40), event) {
            (0..7, _) => {
                let event = (self.clocks.record(slot), self.node(at, None));
                self.events.push(event);
            }
            (7..14, Some((stamp, node))) => {
                self.clocks.wait(slot, &stamp);
                self.node(at, Some(node));
            }
            (14, Some((stamp, node))) => {
                self.clocks.observe(&stamp);
                self.awaited.push(node);
            }
            (15, Some((stamp, _))) => self.clocks.note_end(&stamp),
            (16, _) => {
                self.clocks.observe(&self.clocks.peek(slot));
                self.awaited.extend(self.frontier(at));
            }
            (17, _) if rng.bool() => {
                self.clocks.observe(&self.clocks.peek_device(device));
                self.awaited
                    .extend(self.streams.iter().filter(|s| s.device == device).filter_map(|s| s.last));
            }
            (18, _) if kind != StreamKind::Default => {
                self.clocks.close(slot);
                self.streams[at].is_open = false;
                self.open(
                    rng.usize(..2),
                    if rng.bool() { StreamKind::Blocking } else { StreamKind::NonBlocking },
                );
            }
            (19 | 20, _) => self.move_page(rng.usize(..PAGES), rng.usize(..PLACES)),
            (21, _) => return Some(self.access(rng, None)),
            _ => return Some(self.access(rng, Some(at))),
        }
        None
    }
}

#[test]
fn random_programs_race_exactly_where_reachability_says() {
    let mut verdicts = [0; 2];
    for seed in 0..1500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mapped = std::array::from_fn(|place| (place < PAGES).then_some(place));
        let mut program = Program { mapped, homes: [0, 1, 2], ..Program::default() };
        program.open(0, StreamKind::Default);
        for _ in 0..rng.usize(1..5) {
            let kind = if rng.bool() { StreamKind::Blocking } else { StreamKind::NonBlocking };
            program.open(rng.usize(..4) / 3, kind);
        }
        (0..150).filter_map(|_| program.step(&mut rng)).for_each(|races| verdicts[usize::from(races)] += 1);
    }
    println!("{} accesses in order, {} racing", verdicts[0], verdicts[1]);
    assert!(verdicts.iter().all(|&count| count > 10_000), "{verdicts:?}");
}

#[test]
fn an_allocation_clears_only_the_accesses_that_have_ended() {
    let (mut clocks, mut shadow) = (Clocks::default(), Shadow::default());
    let [ended, running, next] = [(); 3].map(|()| clocks.open(0, StreamKind::NonBlocking));
    for (slot, label) in [(ended, "ended"), (running, "running")] {
        shadow
            .access(0..100, Access::new(clocks.work(slot), false, label), &clocks, |_| panic!("reads race"));
    }
    clocks.note_end(&clocks.peek(ended));
    shadow.allocate(10..20, &clocks);
    let mut write = |range| {
        let (access, mut found) = (Access::new(clocks.work(next), true, ""), Vec::new());
        shadow.access(range, access, &clocks, |earlier| found.push((earlier.label, earlier.is_reused)));
        found
    };
    assert_eq!(write(10..20), [("running", true)]);
    assert_eq!(write(20..30), [("ended", false), ("running", false)]);
}

#[test]
fn state_stays_bounded_while_streams_and_addresses_come_and_go() {
    for waits in [true, false] {
        let (mut clocks, mut shadow) = (Clocks::default(), Shadow::with_limit(2000));
        for step in 0..20_000 {
            let slot = clocks.open(0, StreamKind::NonBlocking);
            for at in (4 * step..4 * step + 4).map(|at| at * 16) {
                shadow.access(at..at + 8, Access::new(clocks.work(slot), true, ()), &clocks, |_| {
                    panic!("a race")
                });
            }
            if waits {
                clocks.observe(&clocks.peek(slot));
            }
            clocks.close(slot);
            assert!(shadow.ranges() <= 2000 && clocks.width() <= if waits { 1 } else { 65 });
        }
        assert_eq!(shadow.forgotten(), 0);
    }
}

#[test]
fn ranges_that_are_dropped_at_the_limit_are_counted() {
    let (mut clocks, mut shadow) = (Clocks::default(), Shadow::with_limit(100));
    let slot = clocks.open(0, StreamKind::NonBlocking);
    for at in 0..1000 {
        shadow.access(at..at + 1, Access::new(clocks.work(slot), true, ()), &clocks, |_| panic!("a race"));
        assert!(shadow.ranges() <= 100);
    }
    assert_eq!(shadow.forgotten() + shadow.ranges() as u64, 1000);
}

#[test]
fn allocations_that_cut_up_one_access_stay_within_the_limit() {
    let (mut clocks, mut shadow) = (Clocks::default(), Shadow::with_limit(100));
    let slot = clocks.open(0, StreamKind::NonBlocking);
    shadow.access(0..2000, Access::new(clocks.work(slot), true, ()), &clocks, |_| panic!("a race"));
    clocks.note_end(&clocks.peek(slot));
    for at in 0..1000 {
        shadow.allocate(2 * at..2 * at + 1, &clocks);
        assert!(shadow.ranges() <= 100);
    }
}
