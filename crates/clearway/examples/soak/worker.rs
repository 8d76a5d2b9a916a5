//! One thread's share of the load. Every block is stamped when it is made, and checked before it is freed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clearway::tune::{Candidate, Operation};
use clearway::{Buffer, Device, Error, Event, Result, Runtime, Stream};

use crate::PATIENCE;

/// How many steps a thread lives for, at most.
const SHIFT: usize = 2000;

#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// Allocations, frees and pieces of queued work.
    pub operations: AtomicU64,
    pub checked_blocks: AtomicU64,
    pub wrong_words: AtomicU64,
    pub out_of_memory: AtomicU64,
    pub captures: AtomicU64,
    pub tunings: AtomicU64,
    pub trims: AtomicU64,
    pub new_streams: AtomicU64,
}

/// A block of host memory, as queued work sees it.
#[derive(Clone, Copy)]
struct Stamped {
    address: u64,
    bytes: u64,
    stamp: u64,
}

impl Stamped {
    /// Both ends, and each MiB of the pages beneath.
    fn words(self) -> impl Iterator<Item = *mut u64> {
        let end = self.address + self.bytes;
        let within = (self.address.next_multiple_of(1 << 20)..end).step_by(1 << 20);
        within.chain([self.address, end - 8]).map(|address| address as *mut u64)
    }

    /// # Safety
    /// The caller is work that is ordered with all other uses of the block.
    unsafe fn write(self) {
        // SAFETY: the words are in the block.
        self.words().for_each(|word| unsafe { word.write_volatile(self.stamp) });
    }

    /// # Safety
    /// As for [`Self::write`].
    unsafe fn check(self, tally: &Tally) {
        // SAFETY: the words are in the block.
        let wrong = self.words().filter(|word| unsafe { word.read_volatile() } != self.stamp).count();
        tally.wrong_words.fetch_add(wrong as u64, Relaxed);
        tally.checked_blocks.fetch_add(1, Relaxed);
    }
}

enum Held {
    Buffer(Buffer<u8>, Stamped),
    /// Raw blocks of one stream, and the event after their stamps.
    Raw(Vec<Stamped>, Event),
}

struct Place {
    streams: [Stream; 2],
    held: Vec<Held>,
    bytes: u64,
}

pub(crate) struct Worker {
    runtime: Runtime,
    random: fastrand::Rng,
    places: Vec<Place>,
    /// What it keeps live on each device.
    share: u64,
    tally: Arc<Tally>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Fill(usize);

impl Operation for Fill {
    const NAME: &str = "fill";
    type Algorithm = usize;
    type Scratch = Buffer<u8>;
    type Error = Error;

    fn describe(&self) -> String {
        self.0.to_string()
    }

    fn library(&self, _: &Device) -> Result<String> {
        Ok("soak".to_owned())
    }

    fn candidates(&self, _: &Stream) -> Result<Vec<Candidate<usize>>> {
        Ok([0, 3 << 20].map(|bytes| Candidate::new(bytes.to_string(), bytes).workspace(bytes as u64)).into())
    }

    fn scratch(&self, stream: &Stream) -> Result<Buffer<u8>> {
        stream.zeros(self.0)
    }

    fn trial(&self, stream: &Stream, &bytes: &usize, scratch: &mut Buffer<u8>) -> Result<()> {
        stream.with_workspace(bytes as u64, |_| stream.fill_bytes(scratch, 1))?
    }
}

impl Worker {
    pub(crate) fn new(runtime: &Runtime, seed: u64, share: u64, tally: Arc<Tally>) -> Result<Self> {
        let place = |ordinal| {
            let device = runtime.device(ordinal)?;
            Ok(Place { streams: [device.new_stream()?, device.new_stream()?], held: Vec::new(), bytes: 0 })
        };
        let places = (0..runtime.device_count()).map(place).collect::<Result<_>>()?;
        Ok(Self { runtime: runtime.clone(), random: fastrand::Rng::with_seed(seed), places, share, tally })
    }

    fn count(&self, operations: usize) {
        self.tally.operations.fetch_add(operations as u64, Relaxed);
    }

    /// Most are small, and one in a hundred has up to 16 MiB.
    fn size(&mut self) -> u64 {
        let octave =
            if self.random.u32(..100) == 0 { self.random.u32(17..21) } else { self.random.u32(3..14) };
        8 * self.random.u64(1 << octave..2 << octave)
    }

    fn stamped(&mut self, address: u64, bytes: u64) -> Stamped {
        Stamped { address, bytes, stamp: self.random.u64(..) }
    }

    fn add_buffer(&mut self, at: usize, stream: &Stream) -> Result<()> {
        let bytes = self.size();
        // SAFETY: only the words that are stamped are read.
        let mut buffer = unsafe { stream.uninit::<u8>(bytes as usize) }?;
        let block = self.stamped(buffer.address(), bytes);
        // SAFETY: the buffer is declared, and on the host its address is its contents'.
        stream.run(&mut buffer, move |_| unsafe { block.write() })?;
        self.places[at].held.push(Held::Buffer(buffer, block));
        self.places[at].bytes += bytes;
        self.count(2);
        Ok(())
    }

    fn add_raw(&mut self, at: usize, stream: &Stream) -> Result<()> {
        let mut blocks = Vec::new();
        let outcome = (0..self.random.usize(1..64)).try_for_each(|_| {
            let bytes = self.size();
            stream.alloc_raw(bytes).map(|address| blocks.push(self.stamped(address, bytes)))
        });
        self.count(blocks.len() + 1);
        self.places[at].bytes += blocks.iter().map(|block| block.bytes).sum::<u64>();
        let copy = blocks.clone();
        // SAFETY: this is each block's first use, on its own stream.
        stream.run((), move |()| copy.into_iter().for_each(|block| unsafe { block.write() }))?;
        self.places[at].held.push(Held::Raw(blocks, stream.record()?));
        outcome
    }

    /// Frees blocks while the work that checks them is still queued.
    fn remove(&mut self, at: usize, stream: &Stream) -> Result<()> {
        let (place, tally) = (&mut self.places[at], self.tally.clone());
        match place.held.swap_remove(self.random.usize(..place.held.len())) {
            Held::Buffer(buffer, block) => {
                place.bytes -= block.bytes;
                self.count(2);
                // SAFETY: as in `add_buffer`.
                stream.run(&buffer, move |_| unsafe { block.check(&tally) })
            }
            Held::Raw(blocks, stamped) => {
                place.bytes -= blocks.iter().map(|block| block.bytes).sum::<u64>();
                self.count(blocks.len() + 1);
                stream.wait_for(&stamped)?;
                let copy = blocks.clone();
                // SAFETY: this follows the stamps, on a stream that is recorded below.
                let check = move |block: Stamped| unsafe { block.check(&tally) };
                stream.run((), move |()| copy.into_iter().for_each(check))?;
                blocks.into_iter().try_for_each(|block| {
                    self.runtime.record_stream(block.address, stream)?;
                    // SAFETY: its last use is queued on a recorded stream.
                    unsafe { self.runtime.free_raw(block.address) }
                })
            }
        }
    }

    fn capture(&mut self, stream: &Stream) -> Result<()> {
        let value = self.random.u32(..1000);
        let input = stream.upload(&[value; 100])?;
        let (graph, sum) = stream.device().capture(|stream| {
            let mut sum = stream.zeros::<u32>(1)?;
            stream.run_repeating((&input, &mut sum), |(input, sum)| sum[0] += input.iter().sum::<u32>())?;
            Ok(sum)
        })?;
        (0..2).try_for_each(|_| graph.launch(stream))?;
        drop((graph, input));
        self.tally.wrong_words.fetch_add(u64::from(stream.download(&sum)? != [100 * value]), Relaxed);
        self.tally.captures.fetch_add(1, Relaxed);
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let (at, which) = (self.random.usize(..self.places.len()), usize::from(self.random.u32(..8) == 0));
        let (stream, tally) = (self.places[at].streams[which].clone(), self.tally.clone());
        let count = |counter: &AtomicU64| _ = counter.fetch_add(1, Relaxed);
        match self.random.u32(..4000) {
            0..2 => stream.device().trim().map(|_| count(&tally.trims)),
            2..6 => self.capture(&stream),
            6..8 => stream.tune(&Fill(self.random.usize(1..128))).map(|_| count(&tally.tunings)),
            8..16 => {
                self.places[at].streams[which] = stream.device().new_stream()?;
                count(&tally.new_streams);
                Ok(())
            }
            16..100 => stream.synchronize_timeout(PATIENCE),
            _ if self.places[at].bytes > self.share => self.remove(at, &stream),
            100..1400 => self.add_buffer(at, &stream),
            _ => self.add_raw(at, &stream),
        }
    }

    /// Works for a while, or until all workers together have done `until` operations.
    pub(crate) fn shift(&mut self, until: u64) -> Result<()> {
        for _ in 0..SHIFT {
            match self.step() {
                Err(Error::OutOfMemory(error)) if error.waited < PATIENCE => {
                    self.tally.out_of_memory.fetch_add(1, Relaxed);
                    self.shed(1)?;
                }
                other => other?,
            }
            if self.tally.operations.load(Relaxed) >= until {
                break;
            }
        }
        Ok(())
    }

    fn shed(&mut self, most: usize) -> Result<()> {
        for at in 0..self.places.len() {
            let stream = self.places[at].streams[0].clone();
            (0..most.min(self.places[at].held.len())).try_for_each(|_| self.remove(at, &stream))?;
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        self.shed(usize::MAX)
    }
}
