//! Seeded random programs: those with unordered work against brute force, and those of the safe API.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use clearway::check::Use;
use clearway::{Buffer, Builder, Event, Graph, Guard, MemoryMode, Stream, StreamOptions};
use clearway_testkit::{Gate, PATIENCE};
use fastrand::Rng;

use crate::rig::{Driver, GIB, MIB, MODES, Rig, any_size, everywhere_with};

struct Lane {
    stream: Option<Stream>,
    id: u64,
    device: usize,
    is_default: bool,
    is_blocking: bool,
    last: Option<usize>,
}

struct Access {
    node: usize,
    stream: u64,
    range: Range<u64>,
    writes: bool,
}

/// Runs a program, and keeps it as a graph in which each step is a node with edges to earlier ones.
struct Program<'a> {
    rig: &'a Rig,
    rng: Rng,
    /// With one, no work ends. The host never waits, and raw blocks are freed and reused.
    gate: Option<Gate>,
    lanes: Vec<Lane>,
    events: Vec<(Event, usize)>,
    /// Each with the nodes that the safe API orders a write after: the last write, and the reads since.
    buffers: Vec<(Buffer<u8>, Option<usize>, Vec<usize>)>,
    blocks: Vec<u64>,
    edges: Vec<Vec<usize>>,
    awaited: Vec<usize>,
    accesses: Vec<Access>,
}

const BYTES: u64 = 16;

impl<'a> Program<'a> {
    fn new(rig: &'a Rig, seed: u64, is_held: bool) -> Self {
        let home = rig.device(0).default_stream();
        let buffers = (0..2).map(|_| (home.zeros(BYTES as usize).unwrap(), None, Vec::new())).collect();
        let blocks = (0..2).map(|_| home.alloc_raw(BYTES).unwrap()).collect();
        home.synchronize().unwrap();
        let (lanes, events, edges, awaited, accesses) = Default::default();
        let (rng, gate) = (Rng::with_seed(seed), is_held.then(Gate::new));
        let mut program = Self { rig, rng, gate, lanes, events, buffers, blocks, edges, awaited, accesses };
        program.add(home, true);
        (0..program.rng.usize(1..5)).for_each(|_| program.open());
        program
    }

    fn add(&mut self, stream: Stream, is_default: bool) {
        let (id, device, is_blocking) = (stream.id(), stream.device().ordinal(), stream.is_blocking());
        self.lanes.push(Lane {
            stream: Some(stream.clone()),
            id,
            device,
            is_default,
            is_blocking,
            last: None,
        });
        if let Some(wait) = self.gate.as_ref().map(Gate::host_function) {
            stream.run((), |()| wait()).unwrap();
            self.node(self.lanes.len() - 1, Vec::new());
        }
    }

    fn open(&mut self) {
        let (device, options) = (self.rig.device(self.rng.usize(..5) / 4), StreamOptions::new());
        let stream = device.new_stream_with(options.blocking(self.rng.u8(..3) == 0)).unwrap();
        self.add(stream, false);
    }

    fn frontier(&self, at: usize) -> Vec<usize> {
        let lane = &self.lanes[at];
        let is_tied = |other: &&Lane| {
            other.id == lane.id
                || other.device == lane.device
                    && other.is_blocking
                    && lane.is_blocking
                    && (other.is_default || lane.is_default)
        };
        self.lanes.iter().filter(is_tied).filter_map(|lane| lane.last).collect()
    }

    fn node(&mut self, at: usize, after: Vec<usize>) -> usize {
        self.edges.push([self.frontier(at), self.awaited.clone(), after].concat());
        *self.lanes[at].last.insert(self.edges.len() - 1)
    }

    /// Compares the reports for the latest access with a search of the whole graph.
    fn judge(&mut self, access: Access) -> bool {
        let (mut before, mut open) = (BTreeSet::new(), vec![access.node]);
        while let Some(node) = open.pop() {
            if before.insert(node) {
                open.extend(&self.edges[node]);
            }
        }
        let races = |other: &&Access| {
            let overlaps = other.range.start < access.range.end && access.range.start < other.range.end;
            overlaps && (other.writes || access.writes) && !before.contains(&other.node)
        };
        let expected: Vec<_> =
            self.accesses.iter().filter(races).map(|a| (a.stream, a.range.clone(), a.writes)).collect();
        let found = self.rig.runtime.checker().take_races();
        for race @ clearway::check::Race { earlier, later, .. } in &found {
            let earlier =
                (earlier.stream.unwrap(), earlier.address..earlier.address + earlier.bytes, earlier.writes);
            assert!(expected.contains(&earlier) && later.stream == Some(access.stream), "false: {race}");
        }
        assert_eq!(found.is_empty(), expected.is_empty(), "missed: {expected:?}");
        self.accesses.push(access);
        !found.is_empty()
    }

    fn unordered(&mut self, at: usize, stream: &Stream) -> bool {
        let starts = self.buffers.iter().map(|buffer| buffer.0.address()).chain(self.blocks.iter().copied());
        let (start, offset) = (self.rng.choice(Vec::from_iter(starts)).unwrap(), self.rng.u64(..BYTES));
        let (address, bytes, writes) =
            (start + offset, self.rng.u64(1..=BYTES - offset), self.rng.u8(..3) == 0);
        let used = if writes { Use::write_range(address, bytes) } else { Use::read_range(address, bytes) };
        crate::races::declare(stream, "unordered", used);
        let node = self.node(at, Vec::new());
        self.judge(Access { node, stream: stream.id(), range: address..address + bytes, writes })
    }

    fn ordered(&mut self, at: usize, stream: &Stream) -> bool {
        let (index, writes) = (self.rng.usize(..2), self.rng.bool());
        let (buffer, writer, readers) = &mut self.buffers[index];
        let range = buffer.address()..buffer.address() + BYTES;
        // SAFETY: it queues nothing.
        unsafe { if writes { stream.launch(buffer, |_, _| ()) } else { stream.launch(&*buffer, |_, _| ()) } }
            .unwrap();
        let after =
            writer.iter().copied().chain(if writes { std::mem::take(readers) } else { Vec::new() }).collect();
        let node = self.node(at, after);
        let (_, writer, readers) = &mut self.buffers[index];
        if writes {
            *writer = Some(node)
        } else {
            readers.push(node)
        }
        self.judge(Access { node, stream: stream.id(), range, writes })
    }

    /// Takes a step, and if that is an access, returns whether it races.
    fn step(&mut self) -> Option<bool> {
        let at = self.rng.usize(..self.lanes.len());
        let (stream, may_wait) = (self.lanes[at].stream.clone()?, self.gate.is_none());
        let event = self.rng.choice(self.events.iter().rev().take(3)).cloned();
        match (self.rng.u8(..48), event) {
            (0..7, _) => {
                let event = (stream.record().unwrap(), self.node(at, Vec::new()));
                self.events.push(event);
            }
            (7..14, Some((event, node))) => {
                stream.wait_for(&event).unwrap();
                self.node(at, vec![node]);
            }
            (14, Some((event, node))) => self.awaited.extend(event.is_done().unwrap().then_some(node)),
            (15, _) if stream.is_idle().unwrap() => self.awaited.extend(self.frontier(at)),
            (16, Some((event, node))) if may_wait => self.awaited.push(event.wait().map(|()| node).unwrap()),
            (17, _) if may_wait => {
                let node = stream.synchronize().map(|()| self.node(at, Vec::new())).unwrap();
                self.awaited.push(node);
            }
            (18, _) if may_wait => {
                stream.device().synchronize_timeout(PATIENCE).unwrap();
                let lanes = self.lanes.iter().filter(|lane| lane.device == stream.device().ordinal());
                self.awaited.extend(lanes.filter_map(|lane| lane.last));
            }
            (16..19, _) => {
                let index = self.rng.usize(..2);
                self.rig.free(self.blocks[index]);
                self.blocks[index] = self.lanes[0].stream.as_ref()?.alloc_raw(BYTES).unwrap();
            }
            (19, _) if at > 0 => {
                self.lanes[at].stream = None;
                self.open();
            }
            (20..30, _) => return Some(self.ordered(at, &stream)),
            _ => return Some(self.unordered(at, &stream)),
        }
        None
    }
}

/// Keeps the reports, of which there are thousands, off standard error.
pub(crate) fn quietly<T>(work: impl FnOnce() -> T) -> T {
    tracing::subscriber::with_default(crate::waits::Listener::default(), work)
}

#[test]
fn random_programs_race_exactly_where_reachability_says() {
    let verdicts = std::cell::RefCell::new([0; 2]);
    let run = |rig: &Rig, seeds: Range<u64>| {
        for seed in seeds {
            let mut program = Program::new(rig, seed, seed % 4 == 3);
            for races in quietly(|| (0..120).filter_map(|_| program.step()).collect::<Vec<_>>()) {
                verdicts.borrow_mut()[usize::from(races)] += 1;
            }
            std::mem::take(&mut program.blocks).into_iter().for_each(|block| rig.free(block));
            drop(program);
            (0..2).for_each(|device| rig.device(device).synchronize_timeout(PATIENCE).unwrap());
        }
    };
    let first = std::cell::Cell::new(0);
    everywhere_with(
        GIB,
        |builder| builder.check(true),
        |rig| run(rig, first.replace(first.get() + 100)..first.get()),
    );
    let [in_order, racing] = verdicts.into_inner();
    println!("{} programs: {in_order} accesses in order, {racing} racing", first.get());
    assert!(in_order > 5000 && racing > 5000);
}

/// One thread's random use of the safe API, on streams that others use too.
fn use_safely(streams: &[Stream], seed: u64, captures: bool) {
    let (mut rng, mut streams) = (Rng::with_seed(seed), streams.to_vec());
    let (mut buffers, mut graphs) = (HashMap::<u8, Buffer<u8>>::new(), Vec::<Graph>::new());
    for _ in 0..120 {
        let (at, key) = (rng.usize(..streams.len()), rng.u8(..5));
        let (stream, taken) = (streams[at].clone(), buffers.remove(&key));
        let device = stream.device();
        let mut buffer = taken.unwrap_or_else(|| {
            // SAFETY: nothing looks at the contents.
            unsafe { stream.uninit(any_size(&mut rng, 9 * MIB, 6) as usize) }.unwrap()
        });
        match (rng.u8(..20), buffers.get(&rng.u8(..5))) {
            (0..6, _) => {
                stream.run(&mut buffer, |_| ()).unwrap();
                continue;
            }
            (6..9, Some(input)) => stream.run((input, &mut buffer), |_| ()).unwrap(),
            (9 | 10, _) => streams.iter().for_each(|stream| stream.run(&buffer, |_| ()).unwrap()),
            (11, _) => {
                let mut small = stream.upload(&[1u8; 8]).unwrap();
                streams[0].staged(&mut small, |_| ()).and(stream.download(&small)).unwrap();
            }
            (12, _) => {
                streams[at] = device.new_stream_with(StreamOptions::new().blocking(rng.bool())).unwrap()
            }
            (13, _) => _ = device.trim().unwrap(),
            // SAFETY: it queues nothing.
            (14, _) => unsafe { stream.guarded(&Guard::new("nothing"), &mut buffer, |_| ()) }.unwrap(),
            (15, _) if captures => {
                let record = |capture: &Stream| {
                    let mut output = capture.zeros::<u8>(64)?;
                    capture.run_repeating((&buffer, &mut output), |_| ()).map(|()| output)
                };
                let (graph, output) = match graphs.pop() {
                    Some(last) => {
                        last.pool().capture(record).inspect(|_| graphs.extend(rng.bool().then_some(last)))
                    }
                    None => device.capture(record),
                }
                .unwrap();
                graph.launch(&stream).unwrap();
                graphs = graphs.pop().into_iter().chain([graph]).collect();
                buffers.insert(rng.u8(..5), output);
            }
            (16 | 17, _) => graphs.iter().for_each(|graph| graph.launch(&stream).unwrap()),
            (18, _) => _ = stream.is_idle().unwrap(),
            _ => stream.run(&mut buffer, |_| ()).unwrap(),
        }
        buffers.insert(key, buffer);
    }
}

#[test]
fn programs_of_the_safe_api_never_race_while_memory_is_reused_and_moved() {
    let moves = std::cell::Cell::new(0);
    let run = |rig: &Rig, seed: u64, threads: u64| {
        let streams = [rig.streams::<3>().to_vec(), vec![rig.device(0).default_stream()]].concat();
        std::thread::scope(|scope| {
            for thread in 0..threads {
                let streams = &streams;
                scope.spawn(move || use_safely(streams, 10 * seed + thread, threads == 1));
            }
        });
        assert_eq!(rig.runtime.checker().races(), [], "seed {seed}");
        moves.set(moves.get() + rig.seen(0).maps.saturating_sub(rig.seen(0).made));
    };
    for seed in 0..48 {
        let set_up =
            |builder: Builder| builder.check(true).deterministic(seed % 5 == 4).context_events(seed % 7 != 6);
        let (threads, mode) = (1 + seed % 3 / 2, if seed % 4 == 3 { MODES[1] } else { MemoryMode::Mapped });
        Rig::new(Driver::host(160 * MIB * threads, Some(seed)), mode, set_up)
            .run(|rig| run(rig, seed, threads));
    }
    everywhere_with(256 * MIB, |builder| builder.check(true), |rig| run(rig, 100, 1));
    assert!(moves.get() > 100, "only {} pages moved", moves.get());
}
