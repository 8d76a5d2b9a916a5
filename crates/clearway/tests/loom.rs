//! The allocator's locks and its reaper under every interleaving, on the host backend.
//!
//! `scripts/test` runs these, with `RUSTFLAGS="--cfg loom"`.

#![cfg(loom)]

use std::sync::Arc;
use std::time::Duration;

use clearway::{Device, MemoryMode, Runtime, Stream};
use clearway_driver::host::{Host, HostConfig};
use loom::thread::JoinHandle;

const MIB: u64 = 1 << 20;
const FOR_EVER: Duration = Duration::from_secs(3600);

#[derive(Clone)]
struct Rig {
    runtime: Runtime,
    device: Device,
    host: Host,
}

impl Rig {
    fn free(&self, address: u64) {
        // SAFETY: no work is ever queued.
        unsafe { self.runtime.free_raw(address) }.unwrap();
    }

    fn stream(&self) -> Stream {
        self.device.new_stream().unwrap()
    }

    /// A stream with a free block of this size.
    fn stream_with(&self, bytes: u64) -> Stream {
        let stream = self.stream();
        self.free(stream.alloc_raw(bytes).unwrap());
        stream
    }

    fn beside<T: Send + 'static>(&self, work: impl FnOnce(Self) -> T + Send + 'static) -> JoinHandle<T> {
        let rig = self.clone();
        spawn(move || work(rig))
    }

    /// Writes to a block, which faults if it has lost its memory.
    fn stamp(&self, address: u64, value: u8) -> impl Fn() -> bool + use<> {
        let byte = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: a live block is host memory, and is ours.
        unsafe { byte.write_volatile(value) };
        // SAFETY: as above.
        move || unsafe { byte.read_volatile() } == value
    }
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 17).spawn(work).unwrap()
}

fn model(capacity: u64, scenario: fn(&Rig)) {
    for mode in [MemoryMode::Mapped, MemoryMode::Segment] {
        let mut builder = loom::model::Builder::new();
        (builder.preemption_bound, builder.max_branches) = (builder.preemption_bound.or(Some(2)), 100_000);
        builder.check(move || {
            let main = spawn(move || {
                let host =
                    Host::new(HostConfig { capacity_bytes: Some(capacity), ..Default::default() }).unwrap();
                let runtime =
                    Runtime::builder().driver(Arc::new(host.clone())).memory_mode(mode).build().unwrap();
                let rig = Rig { device: runtime.device(0).unwrap(), runtime, host };
                scenario(&rig);
                assert_eq!((rig.device.check_invariants(), rig.host.counters(0).misuses), (Ok(()), 0));
            });
            main.join().unwrap();
        });
    }
}

#[test]
fn the_peak_is_exact_when_two_streams_allocate_at_once() {
    model(64 * MIB, |rig| {
        let [first, second] = [(); 2].map(|()| rig.stream());
        let _anchors = [&first, &second].map(|stream| stream.alloc_raw(512).unwrap());
        let other = rig.beside(move |_| second.alloc_raw(1024).unwrap());
        first.alloc_raw(2048).unwrap();
        other.join().unwrap();
        rig.free(_anchors[0]);
        assert_eq!(rig.device.stats().allocated_bytes.all.peak, 4096);
    });
}

#[test]
fn two_misses_on_one_stream_get_distinct_memory() {
    model(64 * MIB, |rig| {
        let stream = rig.stream_with(2 * MIB);
        let other = rig.beside({
            let stream = stream.clone();
            move |_| stream.alloc_raw(11 * MIB).unwrap()
        });
        let mine = stream.alloc_raw(11 * MIB).unwrap();
        assert!(other.join().unwrap().abs_diff(mine) >= 11 * MIB);
    });
}

#[test]
fn a_page_goes_to_its_owner_or_to_another_stream_and_never_to_both() {
    model(64 * MIB, |rig| {
        let (owner, thief) = (rig.stream_with(16 * MIB), rig.stream());
        let other = rig.beside(move |_| thief.alloc_raw(16 * MIB).unwrap());
        let mine = rig.stamp(owner.alloc_raw(16 * MIB).unwrap(), 1);
        let theirs = rig.stamp(other.join().unwrap(), 2);
        assert!(mine() && theirs());
    });
}

#[test]
fn the_reaper_never_releases_memory_that_was_reused() {
    model(64 * MIB, |rig| {
        let stream = rig.stream_with(16 * MIB);
        rig.device.trim().unwrap();
        let intact = rig.stamp(stream.alloc_raw(16 * MIB).unwrap(), 1);
        rig.device.trim_timeout(FOR_EVER).unwrap();
        assert!(intact());
        assert_eq!(rig.host.counters(0).bytes_in_use, 16 * MIB);
    });
}

#[test]
fn a_full_device_does_not_report_memory_that_the_reaper_is_releasing_as_gone() {
    model(16 * MIB, |rig| {
        let (_owner, other) = (rig.stream_with(16 * MIB), rig.stream());
        rig.device.trim().unwrap();
        other.alloc_raw(16 * MIB).unwrap();
    });
}

#[test]
fn a_trim_that_races_with_a_deferred_free_loses_no_block_and_no_wakeup() {
    model(64 * MIB, |rig| {
        let (own, other) = (rig.stream(), rig.stream());
        let block = own.alloc_raw(16 * MIB).unwrap();
        rig.runtime.record_stream(block, &other).unwrap();
        let freeing = rig.beside(move |rig| rig.free(block));
        rig.device.trim().unwrap();
        freeing.join().unwrap();
        assert_eq!(rig.device.trim_timeout(FOR_EVER).unwrap().pending_bytes, 0);
        assert_eq!(rig.host.counters(0).bytes_in_use, 0);
    });
}

#[test]
fn a_fence_that_passes_while_a_request_is_planned_is_not_taken_for_a_full_device() {
    model(16 * MIB, |rig| {
        let (owner, other) = (rig.stream_with(16 * MIB), rig.stream());
        // The next stream takes the closed one's heaps, and parks its memory behind a fence.
        drop(owner);
        let _heir = rig.stream();
        let polling = rig.beside(|rig| rig.device.budget().unwrap());
        other.alloc_raw(16 * MIB).unwrap();
        polling.join().unwrap();
    });
}

#[test]
fn no_release_is_under_way_once_a_capture_has_begun() {
    model(64 * MIB, |rig| {
        let _stream = rig.stream_with(2 * MIB);
        let trimming = rig.beside(|rig| rig.device.trim().unwrap());
        // The host invalidates a capture that meets a fence or a release.
        rig.device.capture(|_| Ok(trimming.join().unwrap())).unwrap();
    });
}
