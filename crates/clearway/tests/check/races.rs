use clearway::check::{Overlap, Race, Use};
use clearway::interop::CollectiveCall;
use clearway::{Builder, Guard, MemoryMode, Stream};
use clearway_testkit::PATIENCE;

use crate::fabric::{checked, devices, group};
use crate::rig::{Driver, GIB, MIB, Rig, blank, everywhere, everywhere_with, hold};

fn checking(test: impl Fn(&Rig)) {
    everywhere_with(GIB, |builder| builder.check(true), test);
}

#[track_caller]
pub(crate) fn declare(stream: &Stream, name: &'static str, used: Use) {
    // SAFETY: it queues nothing.
    unsafe { stream.launch_unordered(name, &[used], |_| ()) }.unwrap();
}

fn calls(races: &[Race]) -> Vec<(&'static str, &'static str)> {
    races.iter().map(|race| (race.earlier.call, race.later.call)).collect()
}

#[test]
fn an_unguarded_call_on_the_default_stream_races_with_its_input_and_with_its_reader() {
    checking(|rig| {
        let ([stream], theirs) = (rig.streams(), rig.device(0).default_stream());
        let (numbers, line) = (stream.upload(&[4.0, 7.0]).unwrap(), line!());
        declare(&theirs, "legacy_solve", Use::write(&numbers));
        stream.download(&numbers).unwrap();

        let races = rig.runtime.checker().races();
        assert_eq!(calls(&races), [("upload", "legacy_solve"), ("legacy_solve", "download")]);
        let accesses = [&races[0].earlier, &races[0].later, &races[1].later];
        assert_eq!(
            accesses.map(|access| (
                access.site.file(),
                access.site.line() - line,
                access.stream,
                access.writes
            )),
            [
                (file!(), 0, Some(stream.id()), true),
                (file!(), 1, Some(theirs.id()), true),
                (file!(), 2, Some(stream.id()), false)
            ]
        );
        let (text, device) = (races[0].to_string(), rig.device(0).name().to_owned());
        let missing =
            format!("the default stream of {device} must wait for stream {} of {device}", stream.id());
        assert!(text.contains(&missing) && text.contains("Stream::guarded"), "{text}");
    });
}

#[test]
fn the_same_call_under_a_guard_has_no_race_and_no_device_wait_even_if_it_fails() {
    everywhere_with(
        GIB,
        |builder| builder.check(true).strict(true),
        |rig| {
            let ([stream, third], theirs) = (rig.streams(), rig.device(0).default_stream());
            let _busy = hold(&third);
            for fails in [false, true] {
                let mut numbers = stream.upload(&[4.0, 7.0]).unwrap();
                let used = Use::write(&numbers);
                let solve = |_| {
                    declare(&theirs, "legacy_solve", used);
                    if fails {
                        std::panic::resume_unwind(Box::new("singular"));
                    }
                };
                // SAFETY: the routine runs on the default stream.
                let call =
                    || unsafe { stream.guarded(&Guard::new("legacy_solve"), &mut numbers, solve) }.unwrap();
                assert_eq!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err(), fails);
                stream.download(&numbers).unwrap();
            }
            assert_eq!(rig.runtime.checker().races(), []);
        },
    );
}

#[test]
fn a_raw_block_that_is_reused_under_another_streams_work_races_unless_that_was_recorded() {
    for is_recorded in [false, true] {
        checking(|rig| {
            let [home, other] = rig.streams();
            let (block, busy) = (home.alloc_raw(4096).unwrap(), hold(&other));
            declare(&other, "late_read", Use::read_range(block, 4096));
            if is_recorded {
                rig.runtime.record_stream(block, &other).unwrap();
            }
            rig.free(block);
            if is_recorded {
                drop(busy);
            }
            while let next = home.alloc_raw(4096).unwrap()
                && {
                    declare(&home, "next_owner", Use::write_range(next, 4096));
                    next != block
                }
            {
                rig.free(next);
            }
            let races = rig.runtime.checker().races();
            assert_eq!(calls(&races), [("late_read", "next_owner")][..usize::from(!is_recorded)]);
            assert!(races.iter().all(|race| race.overlap == Overlap::Reused && race.to_string().contains("record_stream")));
        });
    }
}

#[test]
fn a_race_is_followed_through_a_moved_page_and_through_its_old_mapping() {
    for driver in [Driver::host(64 * MIB, None), Driver::cuda(64 * MIB)] {
        Rig::new(driver, MemoryMode::Mapped, |builder| builder.check(true)).run(|rig| {
            let [home, user, taker] = rig.streams();
            let (old, _busy) = (blank(&home, 48 * MIB), hold(&user));
            let (stale, address) = (Use::read(&old), old.address());
            declare(&user, "before_the_move", stale);
            drop(old);
            let new = taker.zeros::<u8>(48 << 20).unwrap();
            assert!(new.address().abs_diff(address) >= 48 * MIB);
            declare(&home, "after_the_move", stale);

            let races = rig.runtime.checker().races();
            assert_eq!(calls(&races), [("before_the_move", "zeros"), ("zeros", "after_the_move")]);
            assert!(races.iter().all(|race| race.overlap == Overlap::MovedPage));
        });
    }
}

#[test]
fn what_only_the_allocator_has_seen_end_still_races() {
    checking(|rig| {
        let [first, second] = rig.streams();
        let block = first.alloc_raw(64).unwrap();
        declare(&first, "first", Use::write_range(block, 64));
        rig.cache(&first, 8 * MIB);
        assert!(rig.device(0).trim_timeout(PATIENCE).unwrap().released_bytes > 0);
        declare(&second, "second", Use::read_range(block + 63, 1));
        assert_eq!(calls(&rig.runtime.checker().races()), [("first", "second")]);
    });
}

#[test]
fn what_the_allocator_has_seen_end_still_races_after_more_streams_have_read_its_buffer() {
    checking(|rig| {
        let [home, first, others @ ..] = rig.streams::<5>();
        let (kept, dropped) = (blank(&home, 64), blank(&home, 8 * MIB));
        declare(&first, "first", Use::write_range(4096, 8));
        // SAFETY: it queues nothing.
        unsafe { first.launch((&kept, &dropped), |_, _| ()) }.unwrap();
        drop(dropped);
        rig.device(0).trim_timeout(PATIENCE).unwrap();
        // SAFETY: likewise.
        others.iter().for_each(|other| unsafe { other.launch(&kept, |_, _| ()) }.unwrap());
        declare(&home, "second", Use::write_range(4096, 8));
        assert_eq!(calls(&rig.runtime.checker().races()), [("first", "second")]);
    });
}

#[test]
fn what_only_a_collective_librarys_watchdog_has_seen_end_still_races() {
    let [device] = devices(checked());
    let ([alone], [first, second]) =
        (group("alone", [&device]), [(); 2].map(|()| device.new_stream().unwrap()));
    let mut sum = blank(&first, 64);
    let collective =
        alone.member.run(&first, &[CollectiveCall::new("all_reduce", 1)], &mut sum, |_| Ok(())).unwrap();
    while !collective.has_ended() {
        std::thread::yield_now();
    }
    declare(&second, "kernel", Use::read(&sum));
    assert_eq!(calls(&device.checker().races()), [("all_reduce", "kernel")]);
}

#[test]
fn one_access_that_races_with_thousands_from_one_line_counts_once() {
    let [device] = devices(checked());
    let [first, second] = [(); 2].map(|()| device.new_stream().unwrap());
    (0..2000).for_each(|row| declare(&first, "row", Use::write_range(64 * row, 64)));
    declare(&second, "all", Use::read_range(0, 64 * 2000));
    assert_eq!(Vec::from_iter(device.checker().races().iter().map(|race| race.count)), [1]);
}

#[test]
fn a_wait_by_any_thread_orders_what_is_queued_after_it() {
    let [device] = devices(checked());
    let [first, second] = [(); 2].map(|()| device.new_stream().unwrap());
    let used = Use::write_range(4096, u64::MAX);
    declare(&first, "first", used);
    std::thread::scope(|scope| scope.spawn(|| device.synchronize().unwrap()).join().unwrap());
    declare(&second, "second", used);
    device.checker().forget(0, u64::MAX);
    declare(&first, "third", used);
    assert_eq!(device.checker().races(), []);
}

#[test]
fn a_graphs_launch_makes_the_accesses_that_were_captured() {
    checking(|rig| {
        let [stream, other] = rig.streams();
        let (mut buffer, block) = (stream.zeros::<u8>(64).unwrap(), stream.alloc_raw(64).unwrap());
        let record = |capture: &Stream| {
            declare(capture, "captured", Use::write_range(block, 64));
            capture.fill_bytes(&mut buffer, 1)
        };
        let (graph, ()) = rig.device(0).capture(record).unwrap();
        for is_waited_for in [true, false] {
            other.synchronize().and(graph.launch(&stream)).unwrap();
            if is_waited_for {
                other.wait_for(&stream.record().unwrap()).unwrap();
            }
            declare(&other, "buffer", Use::read(&buffer));
            declare(&other, "block", Use::read_range(block, 64));
            let expected = [("Graph::launch", "buffer"), ("Graph::launch", "block")];
            assert_eq!(calls(&rig.runtime.checker().races()), expected[..if is_waited_for { 0 } else { 2 }]);
        }
    });
}

#[test]
fn the_host_races_with_an_unordered_copy_into_pinned_memory() {
    checking(|rig| {
        let ([stream], pinned) = (rig.streams(), rig.device(0).pinned_zeros::<u8>(64).unwrap());
        declare(&stream, "own_copy", Use::write_range(pinned.address(), 64));
        pinned.read(|_| ()).unwrap();
        let races = rig.runtime.checker().take_races();
        assert_eq!((calls(&races), races[0].later.stream), (vec![("own_copy", "PinnedBuffer::read")], None));
        stream.synchronize().and(pinned.read(|_| ())).unwrap();
        assert_eq!(rig.runtime.checker().races(), []);
    });
}

#[test]
fn two_lines_that_race_again_and_again_are_one_report_and_none_with_the_checker_off() {
    let race = |rig: &Rig| {
        let streams: [_; 2] = rig.streams();
        (0..100).for_each(|step| declare(&streams[step % 2], "step", Use::write_range(4096, 8)));
        rig.runtime.checker().races().iter().map(|race| race.count).collect::<Vec<_>>()
    };
    checking(|rig| assert_eq!(race(rig), [99]));
    everywhere(|rig| assert!(race(rig).is_empty()));
    assert!(Builder::default().settings().iter().any(|s| s.name == "CLEARWAY_CHECK" && s.value == "0"));
}
