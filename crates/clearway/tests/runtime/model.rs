//! Random programs against a simple model, with real bytes, under the host's hostile scheduler.
//!
//! Each block is stamped when it is made and checked by every use. Memory that is reused or moved
//! before its last use has ended shows as a wrong stamp.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clearway::{Buffer, Error, MemoryMode, Stream};
use clearway_testkit::PATIENCE;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::rig::{Driver, MIB, Rig};

#[derive(Debug, Clone)]
enum Step {
    Allocate { stream: Index, words: usize, raw: bool },
    Use { block: Index, stream: Index },
    Free { block: Index },
    ReplaceStream { stream: Index },
    Synchronize { stream: Index },
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let index = any::<Index>;
    let words = (0..22u32, any::<usize>()).prop_map(|(octave, rest)| (1 << octave) + rest % (1 << octave));
    let words = prop_oneof![words, 200_000..3_000_000usize];
    prop_oneof![
        10 => (index(), words, any::<bool>()).prop_map(|(stream, words, raw)| Step::Allocate { stream, words, raw }),
        6 => (index(), index()).prop_map(|(block, stream)| Step::Use { block, stream }),
        9 => index().prop_map(|block| Step::Free { block }),
        1 => index().prop_map(|stream| Step::ReplaceStream { stream }),
        1 => index().prop_map(|stream| Step::Synchronize { stream }),
        1 => Just(Step::Trim),
    ]
}

enum Handle {
    Buffer(Buffer<u64>),
    /// With the event after its stamp, as a framework would keep it.
    Raw(clearway::Event),
}

struct Block {
    handle: Handle,
    words: usize,
    stamp: u64,
}

/// The words that carry a stamp: both ends, and every 64 KiB of the page beneath.
fn stamped(address: u64, words: usize) -> impl Iterator<Item = usize> {
    let first = (address.next_multiple_of(1 << 16) - address) as usize / 8;
    (first..words).step_by(1 << 13).chain([0, words - 1])
}

struct Program<'a> {
    rig: &'a Rig,
    streams: [Stream; 3],
    live: BTreeMap<u64, Block>,
    wrong_stamps: Arc<AtomicU64>,
    stamps: u64,
    peak_bytes: u64,
}

impl Program<'_> {
    fn allocate(&mut self, stream: &Stream, words: usize, raw: bool) -> clearway::Result<()> {
        self.stamps += 1;
        let stamp = self.stamps;
        let write =
            move |data: &mut [u64]| stamped(data.as_ptr() as u64, words).for_each(|at| data[at] = stamp);
        let (address, handle) = if raw {
            let address = stream.alloc_raw(8 * words as u64)?;
            // SAFETY: the block is host memory, and this is its first use, on its own stream.
            let first_use = move |()| write(unsafe { std::slice::from_raw_parts_mut(address as _, words) });
            stream.run((), first_use)?;
            (address, Handle::Raw(stream.record()?))
        } else {
            // SAFETY: only the words that are written here are ever read.
            let mut buffer = unsafe { stream.uninit::<u64>(words) }?;
            stream.run(&mut buffer, write)?;
            (buffer.address(), Handle::Buffer(buffer))
        };
        let end = address + 8 * words as u64;
        let before = self.live.range(..end).next_back();
        assert!(
            before.is_none_or(|(start, block)| start + 8 * block.words as u64 <= address),
            "two blocks overlap"
        );
        self.live.insert(address, Block { handle, words, stamp });
        Ok(())
    }

    fn verify(&self, address: u64, stream: &Stream) {
        let (&Block { ref handle, words, stamp }, wrong) = (&self.live[&address], self.wrong_stamps.clone());
        let check = move |data: &[u64]| {
            wrong.fetch_add(stamped(address, words).filter(|&at| data[at] != stamp).count() as u64, Relaxed);
        };
        match handle {
            Handle::Buffer(buffer) => stream.run(buffer, check).unwrap(),
            Handle::Raw(stamped) => {
                stream.wait_for(stamped).unwrap();
                self.rig.runtime.record_stream(address, stream).unwrap();
                // SAFETY: the block is host memory. This follows its only write, on a recorded stream.
                stream
                    .run((), move |()| check(unsafe { std::slice::from_raw_parts(address as _, words) }))
                    .unwrap();
            }
        }
    }

    fn apply(&mut self, step: Step) {
        let pick = |index: Index| self.live.keys().nth(index.index(self.live.len().max(1))).copied();
        let device = self.rig.device(0);
        match step {
            Step::Allocate { stream, words, raw } => {
                match self.allocate(&stream.get(&self.streams).clone(), words, raw) {
                    Ok(()) => {}
                    Err(Error::OutOfMemory(error)) => assert!(error.waited < PATIENCE, "{error}"),
                    Err(error) => panic!("{error}"),
                }
            }
            Step::Use { block, stream } => {
                pick(block).iter().for_each(|&at| self.verify(at, stream.get(&self.streams)))
            }
            Step::Free { block } => {
                if let Some((address, block)) =
                    pick(block).and_then(|address| self.live.remove_entry(&address))
                    && matches!(block.handle, Handle::Raw(_))
                {
                    self.rig.free(address);
                }
            }
            Step::ReplaceStream { stream } => {
                *stream.get_mut(&mut self.streams) = device.new_stream().unwrap()
            }
            Step::Synchronize { stream } => stream.get(&self.streams).synchronize().unwrap(),
            Step::Trim => _ = device.trim().unwrap(),
        }
        assert_eq!(device.check_invariants(), Ok(()));
        let bytes = self.live.values().map(|block| (8 * block.words as u64).next_multiple_of(512)).sum();
        self.peak_bytes = self.peak_bytes.max(bytes);
        let stats = device.stats();
        assert_eq!(
            (stats.allocated_bytes.all.current, stats.allocated_bytes.all.peak),
            (bytes, self.peak_bytes)
        );
        assert_eq!(stats.allocations.all.current, self.live.len() as u64);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 160,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 100,
        ..Default::default()
    })]

    #[test]
    fn no_block_overlaps_another_or_is_reused_before_its_last_use_ends(
        steps in prop::collection::vec(step(), 40..160),
        seed: u64,
        mode in prop_oneof![Just(MemoryMode::Mapped), Just(MemoryMode::Segment)],
        capacity in prop_oneof![Just(96 * MIB), Just(4096 * MIB)],
        context_events: bool,
    ) {
        Rig::new(Driver::host(capacity, Some(seed)), mode, |builder| builder.context_events(context_events)).run_with_device_waits(|rig| {
            let (live, wrong_stamps) = Default::default();
            let mut program = Program { rig, streams: rig.streams(), live, wrong_stamps, stamps: 0, peak_bytes: 0 };
            steps.into_iter().for_each(|step| program.apply(step));
            program.live.keys().for_each(|&address| program.verify(address, &program.streams[0]));
            rig.device(0).synchronize_timeout(PATIENCE).unwrap();
            assert_eq!(program.wrong_stamps.load(Relaxed), 0);
            rig.device(0).trim_timeout(PATIENCE).unwrap();
            assert_eq!(rig.reserved(0), rig.seen(0).bytes);
        });
    }
}
