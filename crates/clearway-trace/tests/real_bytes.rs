//! No block's data changes while a recording runs on a seeded host device, with pages moving.
//!
//! A recording passes terabytes through its blocks. So its sizes are scaled down, and each block gets
//! marks at addresses chosen so that any two blocks that overlap, or share a page, share a mark.

mod support;

use std::collections::HashMap;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use clearway::{Backend, Buffer, Device, MemoryMode, Runtime, Stream};
use clearway_trace::{Action, Snapshot};
use support::MIB;
use support::files::{in_repository, shared};

const SCALED_PEAK_BYTES: u64 = 512 * MIB;
const PATIENCE: Duration = Duration::from_secs(120);
/// How far the host runs ahead of the device, in events.
const LEAD_EVENTS: usize = 3000;

const WORD_BYTES: u64 = size_of::<u64>() as u64;
/// Every block starts at a multiple of this.
const GRAIN_BYTES: u64 = 512;
const STRIDE_BYTES: u64 = 32 << 10;
/// The size classes have heaps of their own, so a small block meets a large one only in a shared page.
const SMALL_BYTES: u64 = MIB;

/// The indices of a block's marked words: each grain of its first and last stride, which catches short
/// overlaps at its ends, and each multiple of the stride in between. A small block has every grain marked.
fn marks(address: u64, words: usize) -> impl Iterator<Item = usize> {
    let end = address + words as u64 * WORD_BYTES;
    let is_dense = move |at: u64| {
        end - address <= SMALL_BYTES || at < address + STRIDE_BYTES || at + STRIDE_BYTES >= end
    };
    let last_stride = end.saturating_sub(STRIDE_BYTES).next_multiple_of(GRAIN_BYTES);
    let next = move |&at: &u64| {
        Some(if is_dense(at) {
            at + GRAIN_BYTES
        } else {
            (at + 1).next_multiple_of(STRIDE_BYTES).min(last_stride)
        })
    };
    std::iter::successors(Some(address), next)
        .take_while(move |&at| at < end)
        .map(move |at| ((at - address) / WORD_BYTES) as usize)
}

struct Block {
    buffer: Buffer<u64>,
    tag: u64,
    stream: Stream,
}

impl Block {
    fn write(stream: &Stream, bytes: u64, tag: u64) -> Self {
        // SAFETY: only the marked words are read, after the work below has written them.
        let mut buffer = unsafe { stream.uninit::<u64>(bytes.div_ceil(WORD_BYTES).max(1) as usize) }.unwrap();
        let address = buffer.address();
        let write = move |words: &mut [u64]| {
            marks(address, words.len()).for_each(|at| words[at] = tag << 32 | at as u64)
        };
        stream.run(&mut buffer, write).unwrap();
        Self { buffer, tag, stream: stream.clone() }
    }

    /// Queues a check on `stream`, and frees the block before the check has run.
    fn verify_and_free(self, stream: &Stream, verdicts: &Sender<Result<(), String>>) {
        let (address, tag, verdicts) = (self.buffer.address(), self.tag, verdicts.clone());
        let verify = move |words: &[u64]| {
            let wrong = marks(address, words.len()).find(|&at| words[at] != tag << 32 | at as u64);
            let describe =
                |at: usize| format!("word {at} of block {tag:#x} at {address:#x} is {:#x}", words[at]);
            _ = verdicts.send(wrong.map(describe).map_or(Ok(()), Err));
        };
        stream.run(&self.buffer, verify).unwrap();
    }
}

/// Returns the number of streams that allocated.
fn assert_intact(path: &Path, seed: u64) -> usize {
    let snapshot = Snapshot::open(path).unwrap();
    let timeline = &snapshot.devices()[0];
    let divisor = timeline.peak_requested_bytes().div_ceil(SCALED_PEAK_BYTES);
    let settings = Runtime::builder().backend(Backend::Host).memory_mode(MemoryMode::Mapped).host_seed(seed);
    let device: Device =
        settings.host_capacity(SCALED_PEAK_BYTES * 5 / 4).build().unwrap().device(0).unwrap();
    let side = device.new_stream().unwrap();

    let (sender, verdicts) = mpsc::channel();
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut streams, mut live, mut blocks) = (HashMap::new(), HashMap::new(), 0);
    let events = timeline.events();
    for (index, event) in events.iter().enumerate() {
        if event.action == Action::Alloc {
            let stream = streams.entry(event.stream).or_insert_with(|| device.new_stream().unwrap());
            blocks += 1;
            live.insert(event.address, Block::write(stream, event.size_bytes / divisor, blocks));
        } else if event.action == Action::FreeRequested {
            let block: Block = live.remove(&event.address).unwrap();
            // A history shows that a free waited for another stream, but not for which. A few other blocks
            // get such a reader too, so that a recording of one stream leaves the scheduler a choice.
            let waited = events.get(index + 1).is_none_or(|next| next.action != Action::FreeCompleted);
            let reader = if waited || rng.u8(..64) == 0 { side.clone() } else { block.stream.clone() };
            block.verify_and_free(&reader, &sender);
        }
        if index % LEAD_EVENTS == 0 {
            device.synchronize_timeout(PATIENCE).unwrap();
        }
    }
    live.into_values().for_each(|block| block.verify_and_free(&side, &sender));
    device.synchronize_timeout(PATIENCE).unwrap();

    let verdicts: Vec<_> = verdicts.try_iter().collect();
    assert_eq!(verdicts.iter().find(|verdict| verdict.is_err()), None);
    assert_eq!(verdicts.len() as u64, blocks);
    let stats = device.stats();
    let moves = stats.mappings_made - stats.pages.all.added;
    assert!(moves >= 10, "only {moves} pages moved");
    device.check_invariants().unwrap();
    streams.len()
}

#[test]
fn sample_keeps_every_block_intact_while_pages_move() {
    assert_eq!(assert_intact(&in_repository("samples/llama_lora_checkpointed.pickle.gz"), 1), 1);
}

#[test]
#[ignore = "reads ../shared, which is no part of the repository"]
fn recording_of_several_streams_keeps_every_block_intact_while_pages_move() {
    let folder = shared("recordings");
    assert!(assert_intact(&folder.join("vit_prefetch_streams.pickle.gz"), 2) > 1);
}
