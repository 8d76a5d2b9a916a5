//! A library that runs on another stream is ordered with its caller's, and with nothing else.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clearway::{Buffer, Error, Guard, MemoryMode, Stream};
use clearway_driver::{RawStream, Transfer};
use clearway_testkit::{Gate, PATIENCE, eventually};

use crate::rig::{A_WHILE, Driver, GIB, Rig, everywhere, hold, refusal};

/// A library's routine: it queues a copy of one number on `stream`, behind Clearway's back.
fn foreign_copy(rig: &Rig, stream: &Stream, from: *const u32, to: *mut u32) {
    let (stream, to, from) = (RawStream(stream.handle().addr()), to.addr() as u64, from.addr() as u64);
    // SAFETY: the stream is live, and each test keeps both buffers until the copy has ended.
    unsafe { rig.raw(0).copy(stream, Transfer::Within, to, from, 4) }.unwrap();
}

fn guarded_copy(rig: &Rig, guard: &Guard, [ours, theirs]: [&Stream; 2], from: &Buffer<u32>) -> Buffer<u32> {
    let mut to = ours.zeros(1).unwrap();
    // SAFETY: each test's guard names `theirs`, and both buffers hold one number.
    unsafe { ours.guarded(guard, (from, &mut to), |(from, to)| foreign_copy(rig, theirs, from, to)) }
        .unwrap();
    to
}

/// The default stream and a library's own, each with its guard.
fn places(rig: &Rig) -> [(Stream, Guard); 2] {
    let [own] = rig.streams();
    [(rig.device(0).default_stream(), Guard::new("copy")), (own.clone(), Guard::new("copy").on(&own))]
}

fn is_held(stream: &Stream) -> bool {
    matches!(stream.synchronize_timeout(A_WHILE), Err(Error::Timeout { .. }))
}

fn nothing(stream: &Stream, guard: &Guard) -> clearway::Result<()> {
    // SAFETY: the call does nothing.
    unsafe { stream.guarded(guard, (), |()| ()) }
}

#[test]
fn the_library_follows_the_callers_stream_and_nobody_waits_for_a_third() {
    everywhere(|rig| {
        for (theirs, guard) in places(rig) {
            let [ours, third] = rig.streams();
            // On HIP, new memory can wait for the default stream, so all of it is taken first.
            drop((ours.zeros::<u32>(2).unwrap(), ours.upload(&[0]).unwrap()));
            let (_busy, gate) = (hold(&third), hold(&ours));
            let from = ours.upload(&[7]).unwrap();
            let to = guarded_copy(rig, &guard, [&ours, &theirs], &from);
            assert!(is_held(&theirs));
            gate.open();
            assert_eq!(ours.download_timeout(&to, PATIENCE).unwrap(), [7]);
            assert!(!third.is_idle().unwrap());
        }
    });
}

#[test]
fn the_callers_stream_follows_the_library_even_if_it_fails_or_panics() {
    everywhere(|rig| {
        for (theirs, guard) in places(rig) {
            for panics in [false, true] {
                let ([ours], mut gate) = (rig.streams(), None::<Gate>);
                let call = |()| {
                    gate = Some(rig.hold(&theirs));
                    if panics { std::panic::resume_unwind(Box::new(())) } else { Err::<(), _>("refused") }
                };
                // SAFETY: the call queues its work on `theirs`, and uses no buffer.
                let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { ours.guarded(&guard, (), call) }));
                assert_eq!(outcome.ok().map(Result::unwrap), (!panics).then_some(Err("refused")));
                assert!(is_held(&ours));
                drop(gate);
                ours.synchronize_timeout(PATIENCE).unwrap();
            }
        }
    });
}

#[test]
fn a_hostile_order_breaks_the_bare_call_and_never_the_guarded_one() {
    for seed in 0..16 {
        Rig::new(Driver::host(GIB, Some(seed)), MemoryMode::Mapped, |builder| builder).run(|rig| {
            let ([ours], theirs) = (rig.streams(), rig.device(0).default_stream());
            let (mut from, bare) = (ours.zeros(1).unwrap(), ours.zeros::<u32>(1).unwrap());
            ours.synchronize().unwrap();
            ours.write(&mut from, &[7]).unwrap();
            foreign_copy(rig, &theirs, from.address() as _, bare.address() as _);
            theirs.synchronize().unwrap();
            assert_eq!(ours.download(&bare).unwrap(), [0]);

            ours.write(&mut from, &[8]).unwrap();
            let to = guarded_copy(rig, &Guard::new("copy"), [&ours, &theirs], &from);
            assert_eq!(ours.download(&to).unwrap(), [8]);
        });
    }
}

#[test]
fn on_the_default_stream_it_records_no_more_than_a_launch() {
    everywhere(|rig| {
        let stream = rig.device(0).default_stream();
        let before = rig.seen(0).events;
        // SAFETY: it queues nothing.
        unsafe { stream.launch((), |_, ()| ()) }.unwrap();
        let launched = rig.seen(0).events;
        nothing(&stream, &Guard::new("nothing")).unwrap();
        assert_eq!(rig.seen(0).events - launched, launched - before);
    });
}

#[test]
fn a_routine_that_blocks_waits_for_the_callers_stream_alone_and_with_a_deadline() {
    everywhere(|rig| {
        for guard in [Guard::new("blocks").on_unknown_streams(), Guard::new("blocks").waits_for_device()] {
            let [ours, third] = rig.streams();
            let (_busy, gate) = (hold(&third), hold(&ours));
            // SAFETY: the call is never made.
            let late =
                unsafe { ours.guarded(&guard.clone().timeout(Duration::ZERO), (), |()| panic!("too early")) };
            assert!(matches!(late, Err(Error::Timeout { what, .. }) if what.contains("blocks")));
            gate.open();
            nothing(&ours, &guard.timeout(PATIENCE)).unwrap();
        }
    });
}

#[test]
fn a_graph_can_be_launched_while_the_guard_blocks_and_the_call_then_follows_it() {
    everywhere(|rig| {
        let ([ours, other], has_run) = (rig.streams(), Arc::new(AtomicBool::new(false)));
        let (mut x, flag) = (ours.zeros::<u32>(1).unwrap(), has_run.clone());
        let record =
            |stream: &Stream| stream.run_repeating(&mut x, move |_| flag.store(true, Ordering::SeqCst));
        let (graph, ()) = rig.device(0).capture(record).unwrap();
        let guard = Guard::new("blocks").on_unknown_streams().timeout(PATIENCE);
        std::thread::scope(|scope| {
            let (first, second) = (hold(&ours), hold(&other));
            let before = rig.seen(0).events;
            // SAFETY: the call queues nothing.
            let guarded =
                scope.spawn(|| unsafe { ours.guarded(&guard, &x, |_| has_run.load(Ordering::SeqCst)) });
            eventually("the guard's wait", || rig.seen(0).events > before);
            graph.launch(&other).unwrap();
            drop(first);
            assert!(is_held(&other));
            drop(second);
            assert!(guarded.join().unwrap().unwrap());
        });
    });
}

#[test]
fn declared_device_waits_are_counted_by_name() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        for guard in [Guard::new("frees").waits_for_device(), Guard::new("queues")] {
            (0..2).for_each(|_| nothing(&stream, &guard).unwrap());
        }
        let waits: Vec<_> =
            rig.device(0).library_waits().iter().map(|wait| (wait.call, wait.count)).collect();
        assert_eq!(waits, [("frees", 2)]);
    });
}

#[test]
fn an_error_that_no_wait_would_report_is_reported_once_and_blamed_rightly() {
    for (driver, prefix) in [(Driver::cuda(GIB), "cuda"), (Driver::hip(GIB), "hip")] {
        let rig = Rig::new(driver, MemoryMode::Segment, |builder| builder);
        let (Driver::StandIn(stand_in), [stream]) = (&rig.driver, rig.streams()) else { unreachable!() };
        // SAFETY: those are their signatures.
        let (last_error, set_device): (_, unsafe extern "C" fn(c_int) -> c_int) = unsafe {
            (
                stand_in.symbol(&format!("{prefix}GetLastError")),
                stand_in.symbol(&format!("{prefix}SetDevice")),
            )
        };
        // SAFETY: it takes no pointer, and refuses this device.
        let fail = || unsafe { set_device(99) };
        let guard = Guard::new("careless").last_error(last_error);
        // SAFETY: the call queues nothing.
        let error = unsafe { stream.guarded(&guard, (), |()| fail()) }.unwrap_err();
        assert!(
            matches!(&error, Error::Driver(error) if (error.call, error.code) == ("careless", Some(101)))
        );
        stream.synchronize().unwrap();
        nothing(&stream, &guard).unwrap();

        fail();
        assert!(nothing(&stream, &guard).unwrap_err().to_string().contains("an earlier call"));
        nothing(&stream, &guard).unwrap();
    }
}

#[test]
fn a_fault_during_the_call_is_reported_by_the_guard() {
    let rig = Rig::new(Driver::cuda(GIB), MemoryMode::Segment, |builder| builder);
    let (Driver::StandIn(stand_in), [stream]) = (&rig.driver, rig.streams()) else { unreachable!() };
    // SAFETY: the call queues nothing.
    let outcome = unsafe { stream.guarded(&Guard::new("faults"), (), |()| stand_in.inject_sticky_error(0)) };
    assert!(matches!(outcome, Err(Error::DeviceFailed(_))));
}

#[test]
fn a_capture_and_another_devices_stream_are_refused_and_the_capture_survives() {
    everywhere(|rig| {
        let ([stream], guard) = (rig.streams(), Guard::new("legacy"));
        let elsewhere = guard.clone().on(&rig.device(1).new_stream().unwrap());
        assert!(refusal(nothing(&stream, &elsewhere)).contains("library's stream"));
        let refusals = |captured: &Stream| Ok([captured, &stream].map(|on| refusal(nothing(on, &guard))));
        let (_graph, [inside, beside]) = rig.device(0).capture(refusals).unwrap();
        assert!(
            inside.contains("a capture's stream") && beside.contains("legacy runs on the default stream")
        );
    });
}
