//! Every byte has a line, and the lines add up to the driver's own count.

use clearway::history::{Action, BlockState};
use clearway::{Category, Ledger, PoolOptions, Scope};

use crate::rig::{GIB, MIB, Rig, any_size, blank, everywhere, everywhere_with, hold};

fn on_device(ledger: &Ledger) -> u64 {
    ledger
        .categories
        .iter()
        .filter(|(category, _)| **category != Category::Pinned)
        .map(|(_, bytes)| bytes)
        .sum()
}

/// The ledger of device 0, which agrees with the allocator and with the driver.
#[track_caller]
fn balanced(rig: &Rig) -> Ledger {
    let ledger = rig.device(0).ledger().unwrap();
    assert_eq!(on_device(&ledger), rig.device(0).stats().allocated_bytes.all.current);
    let lines = on_device(&ledger) + ledger.pending_bytes + ledger.cached_bytes + ledger.outside_bytes;
    assert_eq!((lines, ledger.total_bytes - ledger.free_bytes), (rig.seen(0).bytes, rig.seen(0).bytes));
    ledger
}

#[test]
fn each_kind_of_memory_has_its_own_line_and_nothing_is_unattributed() {
    everywhere(|rig| {
        let (device, [stream, other]) = (rig.device(0), rig.streams());
        let pool = device.new_pool(PoolOptions::new()).unwrap();
        let _buffers = (blank(&stream, 1000), blank(&stream.in_pool(&pool).unwrap(), 3 * MIB));
        let _others = [Category::Workspace, Category::Tuning, Category::Collective]
            .map(|category| blank(&stream.in_category(category), MIB << category as u32));
        let _graph = device.capture(|stream| stream.zeros::<u8>(4096)).unwrap();
        let _pinned = device.pinned_zeros::<u8>(512).unwrap();
        let (freed, _gate) = (stream.alloc_raw(7 * MIB).unwrap(), hold(&other));
        rig.runtime.record_stream(freed, &other).unwrap();
        rig.free(freed);

        let ledger = balanced(rig);
        let lines: Vec<_> =
            ledger.categories.iter().map(|(category, &bytes)| (category.name(), bytes)).collect();
        let expected = [
            ("buffer", 3 * MIB + 1024),
            ("workspace", 2 * MIB),
            ("tuning", 4 * MIB),
            ("graph", 4096),
            ("collective", 16 * MIB),
            ("pinned", 512),
        ];
        assert_eq!((&lines[..], ledger.pending_bytes, ledger.outside_bytes), (&expected[..], 7 * MIB, 0));
    });
}

#[test]
fn memory_that_a_library_takes_for_itself_is_a_line_of_its_own_and_leaves_the_budget() {
    everywhere_with(
        40 * GIB,
        |builder| builder,
        |rig| {
            let [stream] = rig.streams();
            let _weights = blank(&stream, GIB);
            let before = stream.budget().unwrap();
            rig.raw(0).allocate(14 * GIB).unwrap();
            let after = stream.budget().unwrap();
            assert_eq!((balanced(rig).outside_bytes, after.outside_bytes), (14 * GIB, 14 * GIB));
            assert_eq!(before.allocatable_bytes - after.allocatable_bytes, 14 * GIB);
        },
    );
}

#[test]
fn a_tracker_gives_peaks_by_scope_and_category_over_its_own_stretch_of_code() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        drop(blank(&stream, 100 * MIB));
        let earlier = blank(&stream, MIB);
        let tracker = rig.device(0).track();
        let encoder = Scope::open("encoder");
        let _output = blank(&stream, 2 * MIB);
        {
            let _attention = Scope::open("attention");
            drop(blank(&stream.in_category(Category::Workspace), 8 * MIB));
            // A scope belongs to its thread.
            std::thread::scope(|threads| _ = threads.spawn(|| blank(&stream, 4 * MIB)).join());
        }
        drop((encoder, earlier));

        let seen = tracker.report();
        let mib = |usage: &clearway::Usage| (usage.current_bytes / MIB, usage.peak_bytes / MIB);
        let scopes: Vec<_> = seen.scopes.iter().map(|(name, usage)| (&name[..], mib(usage))).collect();
        assert_eq!(scopes, [("", (0, 5)), ("encoder", (2, 2)), ("encoder/attention", (0, 8))]);
        assert_eq!(seen.categories.values().map(mib).collect::<Vec<_>>(), [(2, 7), (0, 8)]);
        assert_eq!(mib(&seen.total), (2, 11));
    });
}

#[test]
fn a_trackers_totals_are_the_allocators_whatever_threads_do() {
    everywhere(|rig| {
        let (device, streams) = (rig.device(0), rig.streams::<3>());
        let tracker = device.track();
        let kept: Vec<_> = std::thread::scope(|threads| {
            let work = |index: usize| {
                let (mut rng, mut live) = (fastrand::Rng::with_seed(index as u64), Vec::new());
                let _scope = Scope::open(&format!("thread {index}"));
                for _ in 0..1000 {
                    let category = [Category::Buffer, Category::Workspace][rng.usize(..2)];
                    live.push(blank(&streams[index].in_category(category), any_size(&mut rng, 8 * MIB, 24)));
                    if live.len() > 20 {
                        let buffer = live.swap_remove(rng.usize(..20));
                        // SAFETY: it queues nothing, and only makes the buffer another stream's too.
                        unsafe { streams[rng.usize(..3)].launch(&buffer, |_, _| ()) }.unwrap();
                    }
                }
                live
            };
            [0, 1, 2]
                .map(|index| threads.spawn(move || work(index)))
                .map(|thread| thread.join().unwrap())
                .into()
        });
        let (seen, allocated) = (tracker.report(), device.stats().allocated_bytes.all);
        assert_eq!((seen.total.current_bytes, seen.total.peak_bytes), (allocated.current, allocated.peak));
        assert_eq!(seen.scopes.values().map(|usage| usage.current_bytes).sum::<u64>(), allocated.current);
        assert_eq!((balanced(rig).outside_bytes, kept.len()), (0, 3));
    });
}

#[test]
fn history_is_off_by_default_and_bounded_when_on() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        rig.cache(&stream, 1000);
        assert_eq!(device.snapshot().events, []);
        device.record_history(4);
        (1..=100).for_each(|bytes| _ = rig.cache(&stream, bytes));
        let _scope = Scope::open("head");
        let kept = blank(&stream, 700);

        let snapshot = device.snapshot();
        let events: Vec<_> = snapshot.events.iter().map(|event| (event.action, event.bytes)).collect();
        let expected = [
            (Action::Alloc, 100),
            (Action::FreeRequested, 100),
            (Action::FreeCompleted, 100),
            (Action::Alloc, 700),
        ];
        assert_eq!(events, expected);
        let [block, rest] = &snapshot.segments[0].blocks[..] else { panic!("{snapshot:?}") };
        assert_eq!(
            (block.address, block.bytes, block.scope.as_deref()),
            (kept.address(), 1024, Some("head"))
        );
        assert_eq!((rest.state, block.bytes + rest.bytes), (BlockState::Free, rig.seen(0).bytes));
        device.record_history(0);
        assert_eq!(device.snapshot().events, []);
    });
}
