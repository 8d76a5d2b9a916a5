//! Memory that is kept apart: named, user-supplied, shareable and checkpointed pools.

use std::sync::{Arc, Mutex};

use clearway::history::Action::{SegmentAlloc, SegmentFree};
use clearway::{Error, Export, MemoryMode, PoolOptions, PoolSource, Stream};
use clearway_testkit::{Gate, PATIENCE, eventually};

use crate::rig::{
    A_WHILE, Driver, GIB, MIB, Rig, blank, everywhere, everywhere_with, hold, off_hip, out_of_memory, refusal,
};

#[test]
fn dropping_one_models_pool_gives_its_bytes_back_and_leaves_the_others_alone() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let pools = ["draft", "target"].map(|name| device.new_pool(PoolOptions::new().name(name)).unwrap());
        let [draft, target] = pools.map(|pool| (blank(&stream.in_pool(&pool).unwrap(), 64 * MIB), pool));
        assert_eq!(device.pool_named("draft").map(|pool| pool.id()), Some(draft.1.id()));
        assert!(refusal(device.new_pool(PoolOptions::new().name("draft"))).contains("pool_named"));
        rig.cache(&stream, 32 * MIB);
        rig.cache(&stream.in_pool(&target.1).unwrap(), 16 * MIB);

        let gate = rig.hold(&stream);
        std::thread::spawn(move || drop(draft)).join().unwrap();
        std::thread::sleep(A_WHILE);
        assert_eq!((rig.seen(0).returned, device.pool_named("draft").is_none()), (0, true));
        drop(gate);
        eventually("the release", || device.stats().pending_release_bytes == 0);
        assert_eq!(rig.seen(0).bytes, (64 + 32 + 16) * MIB);
    });
}

#[test]
fn a_pools_cache_serves_no_other_pool_but_is_released_for_one_on_a_full_device() {
    everywhere_with(
        GIB,
        |builder| builder,
        |rig| {
            let (pool, [stream]) = (rig.device(0).new_pool(PoolOptions::new()).unwrap(), rig.streams());
            let pooled = stream.in_pool(&pool).unwrap();
            rig.cache(&pooled, 384 * MIB);
            rig.cache(&stream, 384 * MIB);
            assert_eq!((rig.seen(0).bytes, rig.seen(0).returned), (768 * MIB, 0));
            rig.cache(&stream, GIB);
            rig.cache(&pooled, GIB);
        },
    );
}

/// Plain driver allocations, up to a number of them.
struct Source(Arc<dyn clearway_driver::Device>, Arc<Mutex<Vec<(u64, u64)>>>);

// SAFETY: each address is a fresh allocation of the device's.
unsafe impl PoolSource for Source {
    fn allocate(&self, bytes: u64) -> Option<u64> {
        let mut given = self.1.lock().unwrap();
        let address = (given.len() < 2).then(|| self.0.allocate(bytes).unwrap())?;
        given.push((address, bytes));
        Some(address)
    }

    fn free(&self, address: u64, bytes: u64) {
        // SAFETY: it came from `allocate`, and the pool has done with it.
        unsafe { self.0.free(address) }.unwrap();
        self.1.lock().unwrap().retain(|&given| given != (address, bytes));
    }
}

#[test]
fn a_pool_over_the_users_memory_works_beside_the_default_one_and_each_piece_returns_to_its_source() {
    everywhere(|rig| {
        let (device, [stream], given) = (rig.device(0), rig.streams(), Arc::default());
        let pool =
            device.new_pool(PoolOptions::new().source(Source(rig.raw(0), Arc::clone(&given)))).unwrap();
        let pooled = stream.in_pool(&pool).unwrap();
        let (mut theirs, ours) =
            (pooled.zeros::<u8>(12 << 20).unwrap(), stream.upload(&vec![5; 12 << 20]).unwrap());
        stream.copy(&ours, &mut theirs).unwrap();
        assert_eq!(stream.download(&theirs).unwrap()[99], 5);
        let second = blank(&pooled, 30 * MIB);
        assert_eq!(*given.lock().unwrap(), [(theirs.address(), 12 * MIB), (second.address(), 30 * MIB)]);
        assert!(out_of_memory(pooled.alloc_raw(MIB)).to_string().contains("source has no more memory"));

        drop((theirs, ours, second, pooled, pool));
        device.trim_timeout(PATIENCE).unwrap();
        assert_eq!((given.lock().unwrap().len(), rig.seen(0).bytes), (0, 0));
        eventually("the end of the source", || Arc::strong_count(&given) == 1);
    });
}

#[test]
fn a_shareable_pools_buffer_can_be_exported_even_under_capture_and_any_other_says_why_not() {
    for driver in [|| Driver::host(GIB, None), || Driver::cuda_never_idle(GIB, false), || Driver::hip(GIB)] {
        // A second driver stands in for the other process.
        let [ours, theirs] = [(); 2].map(|()| Rig::new(driver(), MemoryMode::Mapped, |builder| builder));
        let (device, [stream], [importer]) = (ours.device(0), ours.streams(), theirs.streams());
        let message = refusal(stream.upload(&[1u32]).unwrap().export());
        assert!(message.contains("only plain allocations") && message.contains("PoolOptions::shareable"));

        let fill = |stream: &Stream| {
            let (_earlier, buffer) = (stream.zeros::<u32>(1000)?, stream.upload(&[1u32, 2, 3])?);
            Ok((buffer.export()?.to_bytes(), buffer))
        };
        let pools = [(); 2].map(|()| device.new_pool(PoolOptions::new().shareable(true)).unwrap());
        let (graph, captured) = pools[0].capture(fill).unwrap();
        graph.launch(&stream).unwrap();
        for (bytes, buffer) in [&captured, &fill(&stream.in_pool(&pools[1]).unwrap()).unwrap()] {
            stream.synchronize().unwrap();
            // SAFETY: the exporter keeps the buffer, and uses it only after the importer's work has ended.
            let mut imported =
                unsafe { theirs.device(0).import::<u32>(&Export::from_bytes(bytes).unwrap()) }.unwrap();
            importer.run(&mut imported, |numbers| numbers.reverse()).unwrap();
            importer.synchronize().unwrap();
            assert_eq!((stream.download(buffer).unwrap(), theirs.reserved(0)), (vec![3, 2, 1], 0));
            // The importer is never idle: each gate is shut before the last one opens.
            let mut gate = theirs.hold(&importer);
            drop(imported);
            eventually("the import's end", || {
                gate = theirs.hold(&importer);
                theirs.driver.counter("live_imports").unwrap_or(0) == 0
            });
            refusal(Export::from_bytes(&bytes[1..]));
        }
    }
}

#[test]
fn a_restore_brings_back_the_checkpoints_blocks_and_a_wrong_live_set_changes_nothing() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let pool = device.new_pool(PoolOptions::new()).unwrap();
        let pooled = stream.in_pool(&pool).unwrap();
        let [small, gap, large] = [1000, 3 * MIB, 5 * MIB].map(|bytes| pooled.alloc_raw(bytes).unwrap());
        rig.free(gap);
        let (checkpoint, segments) = (pool.checkpoint().unwrap(), device.snapshot().segments);

        [small, large].into_iter().for_each(|address| rig.free(address));
        assert_eq!(device.trim_timeout(PATIENCE).unwrap().released_bytes, 0);
        let branch = pooled.alloc_raw(7 * MIB).unwrap();
        // SAFETY: no work is queued.
        unsafe {
            assert!(refusal(pool.restore(&checkpoint, &[])).contains(&format!("{branch:#x}")));
            assert_eq!(device.stats().allocated_bytes.all.current, 7 * MIB);
            pool.restore(&checkpoint, &[branch]).unwrap();
        }
        assert_eq!(device.snapshot().segments, segments);
        checkpoint.addresses().for_each(|address| rig.free(address));
        assert_eq!(device.stats().requested_bytes.all.current, 0);
    });
}

#[test]
fn a_restore_that_stops_halfway_says_so_and_can_be_finished() {
    everywhere(|rig| {
        let (device, [stream, other]) = (rig.device(0), rig.streams());
        let pool = device.new_pool(PoolOptions::new()).unwrap();
        let pooled = stream.in_pool(&pool).unwrap();
        let (block, checkpoint) = (pooled.alloc_raw(3 * MIB).unwrap(), pool.checkpoint().unwrap());
        let (branch, gate) = (pooled.alloc_raw(1000).unwrap(), rig.hold(&other));
        rig.runtime.record_stream(block, &other).unwrap();
        rig.free(block);

        // SAFETY: no work uses the branch.
        let outcome = unsafe { pool.restore(&checkpoint, &[branch]) };
        assert!(
            matches!(outcome, Err(Error::PartlyRestored { address, .. }) if address == block),
            "{outcome:?}"
        );
        rig.drain(gate);
        // SAFETY: it has no block to free.
        unsafe { pool.restore(&checkpoint, &[]) }.unwrap();
        assert_eq!(device.stats().requested_bytes.all.current, 3 * MIB);
    });
}

/// Has one address, and holds each free up until the gate opens.
struct OneAddress(Arc<Gate>);

// SAFETY: the test asks for the address again only after its free, and never touches it.
unsafe impl PoolSource for OneAddress {
    fn allocate(&self, _: u64) -> Option<u64> {
        Some(1 << 40)
    }

    fn free(&self, _: u64, _: u64) {
        self.0.host_function()();
    }
}

#[test]
fn a_segment_leaves_the_history_before_another_arrives_at_its_address() {
    off_hip(
        8 * GIB,
        |builder| builder,
        |rig| {
            let (device, [stream], gate) = (rig.device(0), rig.streams(), Arc::new(Gate::new()));
            device.record_history(100);
            let pool = device.new_pool(PoolOptions::new().source(OneAddress(gate.clone()))).unwrap();
            let pooled = stream.in_pool(&pool).unwrap();
            rig.cache(&pooled, 2 * MIB);
            device.trim().unwrap();
            gate.wait_until_entered();
            let block = pooled.alloc_raw(2 * MIB).unwrap();
            let during = device.snapshot();
            gate.open();
            eventually("the release's end", || device.stats().pending_release_bytes == 0);
            for snapshot in [during, device.snapshot()] {
                let actions = snapshot.events.iter().map(|event| event.action);
                let actions: Vec<_> =
                    actions.filter(|action| matches!(action, SegmentAlloc | SegmentFree)).collect();
                assert_eq!(
                    (snapshot.segments.len(), actions),
                    (1, vec![SegmentAlloc, SegmentFree, SegmentAlloc])
                );
            }
            rig.free(block);
        },
    );
}

#[test]
fn a_source_that_has_run_out_neither_flushes_nor_waits_for_other_pools_and_is_no_part_of_their_budget() {
    everywhere_with(
        GIB,
        |builder| builder,
        |rig| {
            let (device, [stream]) = (rig.device(0), rig.streams());
            let options = || PoolOptions::new().source(Source(rig.raw(0), Arc::default()));
            refusal(device.new_pool(options().shareable(true)));
            let pooled = stream.in_pool(&device.new_pool(options()).unwrap()).unwrap();
            let held = [(); 2].map(|()| blank(&pooled, 64 * MIB));
            rig.cache(&stream, 256 * MIB);
            let gate = rig.hold(&stream);
            out_of_memory(pooled.alloc_raw(64 * MIB));
            assert_eq!((device.stats().waits, device.stats().pending_release_bytes), (0, 0));
            rig.drain(gate);
            drop(held);
            assert!((0..20).all(|_| stream.budget().unwrap().allocatable_bytes <= 896 * MIB));
        },
    );
}

#[test]
fn a_raw_block_that_outlives_its_pool_goes_back_when_it_is_freed() {
    everywhere(|rig| {
        let (pool, [stream]) = (rig.device(0).new_pool(PoolOptions::new()).unwrap(), rig.streams());
        let block = stream.in_pool(&pool).unwrap().alloc_raw(64 * MIB).unwrap();
        drop(pool);
        rig.free(block);
        eventually("the release", || rig.seen(0).bytes == 0);
    });
}

#[test]
fn no_memory_of_a_dropped_pool_goes_back_under_a_launch_even_for_an_allocation_that_waits() {
    Rig::new(Driver::host(GIB, None), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let (device, [launcher, other]) = (rig.device(0), rig.streams());
        let (graph, ()) = device.capture(|stream| stream.zeros::<u8>(64).map(drop)).unwrap();
        // It lies on that graph's scratch memory, and keeps the segment in use past the pool's end.
        let block = graph.pool().capture(|stream| stream.alloc_raw(64)).unwrap().1;
        // The reaper meets earlier work. Once that has ended, a waiting allocation lets it go ahead.
        let earlier = hold(&other);
        rig.cache(&other, 2 * MIB);
        device.trim().unwrap();
        std::thread::sleep(A_WHILE);
        let _taken_back = other.alloc_raw(2 * MIB).unwrap();
        let launch = hold(&launcher);
        graph.launch(&launcher).unwrap();
        drop(graph);
        rig.free(block);
        std::thread::scope(|threads| {
            let waiting = threads.spawn(|| other.alloc_raw(GIB - 2 * MIB));
            eventually("the wait", || device.stats().waits > 0);
            drop(earlier);
            std::thread::sleep(A_WHILE);
            let Driver::Host(host) = &rig.driver else { unreachable!() };
            assert_eq!((host.counters(0).frees, host.counters(0).implicit_syncs), (0, 0));
            drop(launch);
            waiting.join().unwrap().unwrap();
        });
    });
}

#[test]
fn the_bytes_of_an_export_of_version_1_still_read() {
    // The driver's handle, an offset of 512, and a length of 6.
    let numbers = b"\x00\x02\0\0\0\0\0\0\x06\0\0\0\0\0\0\0";
    let mut bytes = [&b"clrwyip\x01"[..], &[0xa5; 64], numbers].concat();
    let export = Export::from_bytes(&bytes).unwrap();
    assert!(format!("{export:?}").ends_with("offset: 512, bytes: 6 }"), "{export:?}");
    assert_eq!(export.to_bytes(), bytes);
    bytes[7] = 2;
    refusal(Export::from_bytes(&bytes));
}
