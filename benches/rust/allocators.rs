//! The time for one free and one allocation, in Clearway and in its peers. `scripts/bench` runs it.
//!
//! PyTorch's allocator takes part if `PEER_LIBRARY` names a build of `benches/peer/peer_alloc.cpp`.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use clearway::{Buffer, Runtime, Stream};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion};

trait Allocator {
    type Block;

    fn allocate(&mut self, bytes: u64) -> Self::Block;
    fn free(&mut self, block: Self::Block);
}

struct Raw(Runtime, Stream);

impl Allocator for Raw {
    type Block = u64;

    fn allocate(&mut self, bytes: u64) -> u64 {
        self.1.alloc_raw(bytes).unwrap()
    }

    fn free(&mut self, block: u64) {
        // SAFETY: no work is ever queued.
        unsafe { self.0.free_raw(block) }.unwrap();
    }
}

struct Buffers(Stream);

impl Allocator for Buffers {
    type Block = Buffer<u8>;

    fn allocate(&mut self, bytes: u64) -> Buffer<u8> {
        // SAFETY: it is never read.
        unsafe { self.0.uninit(bytes as usize) }.unwrap()
    }

    fn free(&mut self, _: Buffer<u8>) {}
}

/// Placement alone, in units of 512 bytes: it has no lock, streams, statistics or lookup by address.
struct Offsets(offset_allocator::Allocator);

impl Allocator for Offsets {
    type Block = offset_allocator::Allocation;

    fn allocate(&mut self, bytes: u64) -> Self::Block {
        self.0.allocate(bytes.div_ceil(512) as u32).unwrap()
    }

    fn free(&mut self, block: Self::Block) {
        self.0.free(block);
    }
}

#[derive(Clone, Copy)]
struct PyTorch {
    allocate: unsafe extern "C" fn(usize, c_int, *mut c_void) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void) -> c_int,
    empty_cache: unsafe extern "C" fn() -> c_int,
}

impl PyTorch {
    fn load() -> Option<Self> {
        let path = std::env::var_os("PEER_LIBRARY")?;
        // SAFETY: it is our own library, with these signatures, and it is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path).unwrap()));
            assert!(library.get::<unsafe extern "C" fn() -> c_int>("peer_init").unwrap()() > 0, "no device");
            Some(Self {
                allocate: *library.get("peer_alloc").unwrap(),
                free: *library.get("peer_free").unwrap(),
                empty_cache: *library.get("peer_empty_cache").unwrap(),
            })
        }
    }
}

impl Allocator for PyTorch {
    type Block = *mut c_void;

    fn allocate(&mut self, bytes: u64) -> *mut c_void {
        // SAFETY: device 0 exists, and null is its default stream.
        let block = unsafe { (self.allocate)(bytes as usize, 0, std::ptr::null_mut()) };
        assert!(!block.is_null());
        block
    }

    fn free(&mut self, block: *mut c_void) {
        // SAFETY: it came from `allocate`, and is freed once.
        assert_eq!(unsafe { (self.free)(block) }, 0);
    }
}

/// Each step replaces one of the first `active` of `live` blocks, at random, with one of a new size.
#[derive(Clone, Copy)]
struct Pattern {
    live: usize,
    active: usize,
    size: fn(&mut fastrand::Rng) -> u64,
}

/// From 512 bytes up, with the octave and the place in it uniform.
fn spread<const OCTAVES: u32>(rng: &mut fastrand::Rng) -> u64 {
    let octave = 512 << rng.u32(..OCTAVES);
    octave + rng.u64(..octave)
}

fn time<A: Allocator>(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    pattern: Pattern,
    mut allocator: A,
) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut blocks = Vec::new();
    group.bench_function(BenchmarkId::new(name, pattern.live), |bencher| {
        blocks.resize_with(pattern.live, || Some(allocator.allocate((pattern.size)(&mut rng))));
        bencher.iter(|| {
            let slot = &mut blocks[rng.usize(..pattern.active)];
            allocator.free(slot.take().unwrap());
            *slot = Some(allocator.allocate((pattern.size)(&mut rng)));
        });
    });
    blocks.into_iter().flatten().for_each(|block| allocator.free(block));
}

fn main() {
    let pytorch = PyTorch::load();
    if pytorch.is_none() {
        println!("PEER_LIBRARY is not set, so PyTorch's allocator is left out");
    }
    let counts = [1_000, 10_000, 100_000, 1_000_000];
    let groups = [
        ("4 KiB", vec![Pattern { live: 1, active: 1, size: |_| 4096 }]),
        ("mixed", vec![Pattern { live: 256, active: 256, size: spread::<16> }]),
        // The same work at every count, on records that stay in the CPU's cache.
        ("1000 active", counts.map(|live| Pattern { live, active: 1_000, size: spread::<7> }).to_vec()),
        ("all active", counts.map(|live| Pattern { live, active: live, size: spread::<7> }).to_vec()),
    ];
    let second = Duration::from_secs(1);
    let mut criterion =
        Criterion::default().warm_up_time(second).measurement_time(second).configure_from_args();
    for (name, patterns) in groups {
        let mut group = criterion.benchmark_group(name);
        for pattern in patterns {
            let runtime = Runtime::builder().host_capacity(80 << 30).build().unwrap();
            let stream = runtime.device(0).unwrap().default_stream();
            time(&mut group, "clearway raw", pattern, Raw(runtime.clone(), stream.clone()));
            time(&mut group, "clearway Buffer", pattern, Buffers(stream));
            runtime.empty_cache(Some(0)).unwrap();
            let offsets = offset_allocator::Allocator::with_max_allocs(1 << 28, 2 * pattern.live as u32 + 16);
            time(&mut group, "offset-allocator", pattern, Offsets(offsets));
            if let Some(pytorch) = pytorch {
                time(&mut group, "pytorch", pattern, pytorch);
                // SAFETY: it takes no arguments.
                unsafe { (pytorch.empty_cache)() };
            }
        }
        group.finish();
    }
    criterion.final_summary();
}
