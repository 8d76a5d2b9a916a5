//! Static allocation problems, given to online allocators one request at a time.

use std::fs::File;
use std::io::read_to_string;
use std::path::Path;

use clearway::{Backend, Runtime};
use clearway_heap::{GRAIN, Heap};
use flate2::read::GzDecoder;

use crate::{Result, against, amount, files, pytorch, table};

const KIB: u64 = 1 << 10;
/// The range that each allocator gets. In grains, it fits offset-allocator's 32 bits.
const ARENA_BYTES: u64 = 1 << 40;
const NO_ROOM: &str = "it does not fit in 1 TiB. Scale its sizes down";

/// Lifetimes are half open, so at one instant the frees come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Free,
    Allocate,
}

struct Problem {
    sizes: Vec<u64>,
    /// Each with its time and the index of its buffer, in order.
    steps: Vec<(u64, Action, usize)>,
}

impl Problem {
    fn read(path: &Path) -> Result<Self> {
        let text = read_to_string(GzDecoder::new(File::open(path)?))?;
        let mut lines = text.lines();
        if lines.next() != Some("id,lower,upper,size") {
            return Err("its first line must be id,lower,upper,size".into());
        }
        let mut problem = Self { sizes: Vec::new(), steps: Vec::new() };
        for (number, line) in (2..).zip(lines).filter(|(_, line)| !line.trim().is_empty()) {
            let index = problem.sizes.len();
            let numbers: Vec<_> = line.split(',').skip(1).map(|field| field.parse::<u64>().ok()).collect();
            match numbers[..] {
                [Some(lower), Some(upper), Some(size @ 1..ARENA_BYTES)] if lower < upper => {
                    problem.sizes.push(size);
                    problem.steps.extend([(lower, Action::Allocate, index), (upper, Action::Free, index)]);
                }
                _ => {
                    return Err(format!(
                        "line {number} must have an id and three whole numbers: lower < upper, and a size below 1 TiB but not 0"
                    )
                    .into());
                }
            }
        }
        problem.steps.sort_unstable();
        Ok(problem)
    }

    /// Plays the steps on `allocator`. `allocate` gives a block, and a figure whose maximum is returned.
    fn play<A, B>(
        &self,
        mut allocator: A,
        allocate: impl Fn(&mut A, u64) -> Result<(B, u64)>,
        free: impl Fn(&mut A, B),
    ) -> Result<u64> {
        let mut blocks: Vec<Option<B>> = self.sizes.iter().map(|_| None).collect();
        let mut most = 0;
        for &(_, _, index) in &self.steps {
            if let Some(block) = blocks[index].take() {
                free(&mut allocator, block);
            } else {
                let (block, figure) = allocate(&mut allocator, self.sizes[index])?;
                blocks[index] = Some(block);
                most = most.max(figure);
            }
        }
        Ok(most)
    }

    fn requests(&self) -> Vec<pytorch::Request> {
        let request = |&(_, action, index): &(u64, Action, usize)| {
            (index as u64, (action == Action::Allocate).then_some((self.sizes[index], 0)))
        };
        self.steps.iter().map(request).collect()
    }

    fn max_load(&self) -> Result<u64> {
        let allocate = |load: &mut u64, bytes| {
            *load += bytes;
            Ok((bytes, *load))
        };
        self.play(0, allocate, |load, bytes| *load -= bytes)
    }

    fn heap_high_water(&self) -> Result<u64> {
        let mut heap = Heap::<()>::default();
        heap.add(0..ARENA_BYTES);
        let allocate = |heap: &mut Heap<()>, bytes: u64| {
            let address = heap.allocate(bytes.next_multiple_of(GRAIN), ()).ok_or(NO_ROOM)?;
            Ok((address, address + bytes))
        };
        self.play(heap, allocate, |heap, address| {
            let block = heap.block(address).expect("the block is live").id;
            heap.free(block);
        })
    }

    fn offset_allocator_high_water(&self) -> Result<u64> {
        let nodes = u32::try_from(2 * self.sizes.len() + 16)?;
        let allocator = offset_allocator::Allocator::with_max_allocs((ARENA_BYTES / GRAIN) as u32, nodes);
        let allocate = |allocator: &mut offset_allocator::Allocator, bytes: u64| {
            let block = allocator.allocate(bytes.div_ceil(GRAIN) as u32).ok_or(NO_ROOM)?;
            Ok((block, u64::from(block.offset) * GRAIN + bytes))
        };
        self.play(allocator, allocate, |allocator, block| allocator.free(block))
    }

    fn peak_reserved(&self) -> Result<u64> {
        let device =
            Runtime::builder().backend(Backend::Host).host_capacity(ARENA_BYTES).build()?.device(0)?;
        let allocate = |stream: &mut clearway::Stream, bytes| {
            // SAFETY: it is never read.
            Ok((unsafe { stream.uninit::<u8>(bytes as usize) }?, 0))
        };
        self.play(device.new_stream()?, allocate, |_, buffer| drop(buffer))?;
        Ok(device.stats().reserved_bytes.all.peak)
    }
}

fn row(name: &str, path: &Path) -> Result<Vec<String>> {
    let problem = Problem::read(path)?;
    let load = problem.max_load()?;
    let mut row = vec![format!("`{name}`"), amount(problem.sizes.len() as u64, 1), amount(load, KIB)];
    let marks = [problem.offset_allocator_high_water()?, problem.heap_high_water()?];
    row.extend(marks.map(|bytes| against(bytes, load, KIB)));
    row.extend(pytorch::cells(&problem.requests(), load, KIB)?);
    row.push(against(problem.peak_reserved()?, load, KIB));
    Ok(row)
}

pub(crate) fn problems(folder: &Path) -> Result<String> {
    let mut rows = Vec::new();
    for (name, path) in files(folder, ".csv.gz")? {
        rows.push(row(&name, &path).map_err(|error| format!("{}: {error}", path.display()))?);
    }
    let header = [
        "Problem",
        "Buffers",
        "Max load, KiB",
        "Placement: offset-allocator",
        "Placement: Clearway's heap",
        pytorch::HEADER[0],
        pytorch::HEADER[1],
        "Clearway, mapped",
    ];
    Ok(table(&header, &rows))
}
