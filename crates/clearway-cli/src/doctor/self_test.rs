//! Writes and verifies data while memory changes streams, pages move and a trim releases their neighbours.
//!
//! One stream lays out a row of blocks, of which every second one stays live throughout. The others are
//! freed, and the memory limit leaves the allocator no way to serve later requests but to reuse them.

use std::time::Duration;

use clearway::{Buffer, Builder, Device, MemoryMode, Stream};

use super::report::Evidence;

const BLOCK_BYTES: u64 = 8 << 20;
const BLOCK_WORDS: usize = BLOCK_BYTES as usize / size_of::<u64>();
/// The blocks that are freed, each between two that stay.
const GAPS: usize = 2;
/// The most device memory that a test holds.
pub(super) const DEVICE_BYTES: u64 = (2 * GAPS as u64 + 1) * BLOCK_BYTES;
/// For each wait.
const DEADLINE: Duration = Duration::from_secs(20);

/// Tests one device on a runtime of its own. A failure says in which step it came.
pub(super) fn run(settings: Builder, ordinal: usize) -> Result<Evidence, String> {
    let mut test = Test::open(settings, ordinal).map_err(|Fault(cause)| format!("at the start, {cause}"))?;
    let steps: [(&str, Check); 6] = [
        ("in new memory", Test::lay_out),
        ("after memory went to another stream", |test| test.pass_gaps_to(1)),
        ("after memory came back to its first stream", |test| test.pass_gaps_to(0)),
        ("after a trim next to live data", Test::trim_gaps),
        ("in memory obtained after a trim", |test| test.fill_gaps(0)),
        ("at the end", Test::release_all),
    ];
    for (when, step) in steps {
        step(&mut test).and_then(|()| test.verify()).map_err(|Fault(cause)| format!("{when}, {cause}"))?;
    }
    Ok(test.evidence)
}

type Check = fn(&mut Test) -> Result<(), Fault>;

struct Fault(String);

impl From<clearway::Error> for Fault {
    fn from(error: clearway::Error) -> Self {
        Self(error.to_string())
    }
}

/// A buffer in which each word holds the block's tag and its own index. No tag is 0.
struct TaggedBuffer {
    buffer: Buffer<u64>,
    tag: u64,
    /// The stream that did not write it.
    reader: Stream,
}

fn word(tag: u64, index: usize) -> u64 {
    tag << 32 | index as u64
}

struct Test {
    device: Device,
    streams: [Stream; 2],
    kept: Vec<TaggedBuffer>,
    gaps: Vec<TaggedBuffer>,
    last_tag: u64,
    evidence: Evidence,
}

impl Test {
    fn open(settings: Builder, ordinal: usize) -> Result<Self, Fault> {
        // These settings would keep memory from being reused, or from being had at all.
        let device = settings.caching(true).keep_free(0).oom_wait(DEADLINE).build()?.device(ordinal)?;
        let streams = [device.new_stream()?, device.new_stream()?];
        Ok(Self { device, streams, kept: vec![], gaps: vec![], last_tag: 0, evidence: Evidence::default() })
    }

    fn lay_out(&mut self) -> Result<(), Fault> {
        for index in 0..=2 * GAPS {
            // With room for one block at a time, no page or segment is shared by two.
            self.device.set_memory_limit(Some((index as u64 + 1) * BLOCK_BYTES));
            let block = self.write(0, self.streams[0].zeros(BLOCK_WORDS)?)?;
            if index % 2 == 0 { &mut self.kept } else { &mut self.gaps }.push(block);
        }
        Ok(())
    }

    fn fill_gaps(&mut self, stream: usize) -> Result<(), Fault> {
        for _ in 0..GAPS {
            let block = self.write(stream, self.streams[stream].zeros(BLOCK_WORDS)?)?;
            self.gaps.push(block);
        }
        Ok(())
    }

    /// Frees the gaps, and takes as much on `stream` with the device at its limit.
    fn pass_gaps_to(&mut self, stream: usize) -> Result<(), Fault> {
        let old_tags: Vec<_> = self.gaps.drain(..).map(|block| block.tag).collect();
        self.device.synchronize_timeout(DEADLINE)?;
        if self.device.memory_mode() != MemoryMode::Mapped {
            return self.fill_gaps(stream);
        }

        let before = self.device.stats();
        // SAFETY: it is read only if the statistics below show that it has no new page. Each of its words
        // has then been written, as a word of an earlier block, since the blocks filled all that is reserved.
        let buffer = unsafe { self.streams[stream].uninit::<u64>(GAPS * BLOCK_WORDS) }?;
        let after = self.device.stats();
        // It is longer than any hole, so old pages can back it only at new addresses.
        let moved = after.mappings_made - before.mappings_made;
        let made = after.pages.all.added - before.pages.all.added;
        if moved == 0 || made > 0 {
            return Err(Fault(format!(
                "the allocator made {made} new pages, where it should have moved old ones"
            )));
        }
        self.evidence.pages_moved += moved;

        // Only data from before the move can show that both mappings lead to the same memory.
        let words = self.streams[stream].download_timeout(&buffer, DEADLINE)?;
        compare(&buffer, &words, "what their pages held before they moved", |_, found| {
            old_tags.contains(&(found >> 32))
        })?;
        let block = self.write(stream, buffer)?;
        self.gaps.push(block);
        Ok(())
    }

    fn trim_gaps(&mut self) -> Result<(), Fault> {
        self.gaps.clear();
        self.trim_to(self.kept.len() as u64 * BLOCK_BYTES)
    }

    fn release_all(&mut self) -> Result<(), Fault> {
        self.kept.clear();
        self.trim_gaps()
    }

    fn trim_to(&mut self, live_bytes: u64) -> Result<(), Fault> {
        let reserved_bytes = || self.device.stats().reserved_bytes.all.current;
        let before = reserved_bytes();
        self.device.synchronize_timeout(DEADLINE)?;
        self.device.trim_timeout(DEADLINE)?;
        let after = reserved_bytes();
        if after != live_bytes {
            return Err(Fault(format!("a trim left {after} bytes reserved for {live_bytes} live ones")));
        }
        self.evidence.released_bytes += before - after;
        Ok(())
    }

    fn write(&mut self, stream: usize, mut buffer: Buffer<u64>) -> Result<TaggedBuffer, Fault> {
        self.last_tag += 1;
        let tag = self.last_tag;
        let words: Vec<_> = (0..buffer.len()).map(|index| word(tag, index)).collect();
        self.streams[stream].write(&mut buffer, &words)?;
        Ok(TaggedBuffer { buffer, tag, reader: self.streams[1 - stream].clone() })
    }

    /// Reads every live block, the newest first, so that a read can overtake a write that it fails to wait for.
    fn verify(&mut self) -> Result<(), Fault> {
        for TaggedBuffer { buffer, tag, reader } in self.gaps.iter().rev().chain(&self.kept) {
            let words = reader.download_timeout(buffer, DEADLINE)?;
            compare(buffer, &words, "what was written", |index, found| found == word(*tag, index))?;
            self.evidence.verified_bytes += size_of_val(&words[..]) as u64;
        }
        Ok(())
    }
}

fn compare(
    buffer: &Buffer<u64>,
    words: &[u64],
    expected: &str,
    is_right: impl Fn(usize, u64) -> bool,
) -> Result<(), Fault> {
    let mut wrong = words.iter().enumerate().filter(|&(index, &found)| !is_right(index, found));
    let Some((index, found)) = wrong.next() else { return Ok(()) };
    let address = buffer.address() + (index * size_of::<u64>()) as u64;
    Err(Fault(format!(
        "{} of a block's {} words differ from {expected} (the first, at {address:#x}, reads {found:#x})",
        wrong.count() + 1,
        words.len()
    )))
}
