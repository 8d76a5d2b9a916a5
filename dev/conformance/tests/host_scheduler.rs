//! What the host backend promises about when work runs: the seed, shared queues and failures.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use clearway_conformance::{Rig, Stream};
use clearway_driver::host::{Host, HostConfig};
use clearway_driver::{ErrorKind, RawStream, Transfer, in_host_function};
use clearway_testkit::{Gate, PATIENCE, eventually};

fn host(seed: Option<u64>, queues: Option<usize>) -> Host {
    Host::new(HostConfig { devices: 2, seed, queues, ..HostConfig::default() }).unwrap()
}

fn fail() {
    std::panic::resume_unwind(Box::new("a planned failure"));
}

/// Runs a random program on two devices, and gives the order in which its steps ran. Whatever that
/// order, it checks it against a model of the rules.
fn run_program(program: u64, host: &Host) -> Vec<usize> {
    let rigs = [Rig::open(host, 0), Rig::open(host, 1)];
    // Of each device's four streams, the first is the default and the second is blocking.
    let streams: Vec<Stream> = rigs
        .iter()
        .flat_map(|rig| [rig.default_stream(), rig.blocking_stream(), rig.stream(), rig.stream()])
        .collect();
    let partner = |stream: usize| if stream % 4 < 2 { stream ^ 1 } else { stream };
    let mut random = fastrand::Rng::with_seed(program);
    let log = Arc::new(Mutex::new(Vec::new()));
    // The steps that each stream's next work must follow, and those that each step had to.
    let mut known = vec![HashSet::new(); streams.len()];
    let mut required = Vec::new();
    for step in 0..60 {
        let (stream, other) = (random.usize(..streams.len()), random.usize(..streams.len()));
        match random.u8(..8) {
            0 | 1 => {
                streams[stream].wait(streams[other].record());
                known[stream] = &known[stream] | &known[other];
            }
            2 => _ = streams[other].is_idle(),
            _ => {}
        }
        known[stream] = &known[stream] | &known[partner(stream)];
        required.push(known[stream].clone());
        known[stream].insert(step);
        let log = log.clone();
        streams[stream].run(move || log.lock().unwrap().push(step));
    }
    rigs.iter().for_each(|rig| rig.device.synchronize().unwrap());

    let order = log.lock().unwrap().clone();
    assert_eq!(order.len(), required.len());
    for (position, &step) in order.iter().enumerate() {
        let early = required[step].iter().find(|earlier| !order[..position].contains(earlier));
        assert_eq!(early, None, "step {step} of program {program} ran too early");
    }
    order
}

#[test]
fn the_same_seed_gives_the_same_order() {
    for seed in 0..20 {
        let first = run_program(seed, &host(Some(seed), None));
        assert!((0..3).all(|_| run_program(seed, &host(Some(seed), None)) == first), "seed {seed}");
    }
}

#[test]
fn other_seeds_give_other_orders() {
    let orders: HashSet<_> = (0..10).map(|seed| run_program(0, &host(Some(seed), None))).collect();
    assert!(orders.len() >= 8, "only {} orders", orders.len());
}

#[test]
fn every_kind_of_scheduler_keeps_the_ordering_rules() {
    for program in 100..130 {
        for (seed, queues) in [(None, None), (None, Some(2)), (Some(program), None), (Some(program), Some(3))]
        {
            assert_eq!(run_program(program, &host(seed, queues)).len(), 60);
        }
    }
}

#[test]
fn a_missing_stream_wait_shows_under_every_seed() {
    for (seed, waits) in (0..50).flat_map(|seed| [(seed, false), (seed, true)]) {
        let rig = Rig::open(&host(Some(seed), None), 0);
        let (producer, consumer, input, output) = (rig.stream(), rig.stream(), rig.memory(1), rig.memory(1));
        let produced = producer.fill(input, 1).fill(input, 2).record();
        if waits {
            consumer.wait(produced);
        }
        consumer.copy(Transfer::Within, output, input);
        produced.finish();
        assert_eq!(consumer.read(output), [if waits { 2 } else { 0 }], "seed {seed}");
    }
}

#[test]
fn memory_reused_too_early_shows_under_every_seed() {
    for seed in 0..50 {
        let rig = Rig::open(&host(Some(seed), None), 0);
        let (old_user, new_user, block, output) = (rig.stream(), rig.stream(), rig.memory(1), rig.memory(1));
        old_user.copy(Transfer::Within, output, block);
        new_user.fill(block, 0xee);
        old_user.finish();
        assert_eq!(old_user.read(output), [0xee], "seed {seed}");
    }
}

#[test]
fn where_two_races_exclude_each_other_a_few_seeds_show_both() {
    let seen = |seed| {
        let rig = Rig::open(&host(Some(seed), None), 0);
        let (writer, reader, cell, output) = (rig.stream(), rig.stream(), rig.memory(1), rig.memory(1));
        writer.fill(cell, 1);
        reader.copy(Transfer::Within, output, cell);
        writer.fill(cell, 2);
        rig.device.synchronize().unwrap();
        reader.read(output)[0]
    };
    // Never 1, which is what running in the order of queueing gives.
    assert_eq!((0..8).map(seen).collect::<HashSet<_>>(), HashSet::from([0, 2]));
}

#[test]
fn seeded_work_does_not_run_before_the_host_waits_for_it() {
    for seed in 0..50 {
        let rig = Rig::open(&host(Some(seed), None), 0);
        let ran = Arc::new(AtomicBool::new(false));
        let (flag, forgotten, awaited) = (ran.clone(), rig.stream(), rig.stream());
        forgotten.run(move || flag.store(true, SeqCst));
        awaited.run(|| ()).finish();
        assert!(!ran.load(SeqCst), "seed {seed}");
    }
}

#[test]
fn seeded_work_never_overlaps_even_when_it_computes_for_long() {
    let rig = Rig::open(&host(Some(1), None), 0);
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    for _ in 0..3 {
        let (running, most) = (running.clone(), most.clone());
        rig.stream().run(move || {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(60) {}
            running.fetch_sub(1, SeqCst);
        });
    }
    rig.device.synchronize().unwrap();
    assert_eq!(most.load(SeqCst), 1);
}

#[test]
fn a_polling_loop_drives_seeded_work_in_few_polls() {
    let rig = Rig::open(&host(Some(2), None), 0);
    let event = (0..2000).fold(rig.stream(), |stream, _| stream.run(|| ())).record();
    assert!((0..200).any(|_| event.has_ended()));
}

#[test]
fn seeded_work_runs_even_if_nobody_asks() {
    let rig = Rig::open(&host(Some(3), None), 0);
    let (sender, receiver) = mpsc::channel();
    rig.stream().run(move || sender.send(()).unwrap());
    assert_eq!(receiver.recv_timeout(PATIENCE), Ok(()));
}

#[test]
fn a_spinning_host_function_does_not_stop_seeded_work() {
    let rig = Rig::open(&host(Some(4), None), 0);
    let released = Arc::new(AtomicBool::new(false));
    let (setter, spinner) = (released.clone(), released.clone());
    rig.stream().run(move || setter.store(true, SeqCst));
    let spin = move || {
        while !spinner.load(SeqCst) {
            std::thread::yield_now();
        }
    };
    let outcome = rig.stream().run(spin).record().wait(Some(PATIENCE));
    released.store(true, SeqCst);
    assert_eq!(outcome, Ok(true));
}

#[test]
fn an_event_recorded_on_idle_work_has_ended_at_once() {
    for (seed, queues) in [(None, None), (Some(5), None), (Some(5), Some(1))] {
        let host = host(seed, queues);
        let (rig, other) = (Rig::open(&host, 0), Rig::open(&host, 1));
        let _gate = rig.stream().gate();
        assert!(rig.stream().record().has_ended());
        assert!(other.event(false).record_device().has_ended());
    }
}

#[test]
fn a_stream_sits_behind_a_blocked_one_in_its_queue_only() {
    for seed in [None, Some(6)] {
        let rig = Rig::open(&host(seed, Some(2)), 0);
        let [first, second, third] = [(); 3].map(|()| rig.stream());
        let gate = first.gate();
        let behind = third.run(|| ()).record();
        second.run(|| ()).finish();
        assert!(behind.is_held_back());
        gate.open();
        behind.finish();
    }
}

#[test]
fn a_stream_wait_blocks_its_whole_queue() {
    let host = host(None, Some(1));
    let (rig, other) = (Rig::open(&host, 0), Rig::open(&host, 1));
    let far = other.stream();
    let _gate = far.gate();
    rig.stream().wait(far.record());
    assert!(rig.stream().run(|| ()).record().is_held_back());
}

#[test]
fn unseeded_streams_run_at_the_same_time() {
    let rig = Rig::open(&host(None, None), 0);
    let gates: Vec<Gate> = (0..8).map(|_| rig.stream().gate()).collect();
    gates.iter().for_each(Gate::wait_until_entered);
    assert!(!rig.event(false).record_device().has_ended());
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let rig = Rig::open(&host(Some(7), None), 0);
    let (stream, event) = (rig.stream(), rig.event(false));
    let gate = stream.gate();
    (0..100_000).for_each(|_| _ = event.record(stream));
    gate.open();
    assert_eq!(stream.run(|| ()).record().wait(None), Ok(true));
}

#[test]
fn a_waiter_learns_of_a_failure_while_its_own_work_is_still_blocked() {
    for seed in [None, Some(8)] {
        let rig = Rig::open(&host(seed, None), 0);
        let blocked = rig.stream();
        let _gate = blocked.gate();
        let event = blocked.record();
        rig.stream().run(fail);
        assert_eq!(event.wait(Some(PATIENCE / 2)).unwrap_err().kind, ErrorKind::Sticky);
    }
}

#[test]
fn a_device_that_waited_for_failed_work_fails_too() {
    let host = host(None, None);
    let (failing, waiting) = (Rig::open(&host, 0), Rig::open(&host, 1));
    let stream = failing.stream();
    let gate = stream.gate();
    waiting.stream().wait(stream.run(fail).record());
    gate.open();
    let error = waiting.device.synchronize().unwrap_err();
    assert!(
        error.kind == ErrorKind::Sticky && error.message.contains("waited for work on host:0"),
        "{error}"
    );
}

#[test]
fn waiting_for_a_device_that_has_already_failed_is_refused_and_harmless() {
    let host = host(None, None);
    let (failed, waiting) = (Rig::open(&host, 0), Rig::open(&host, 1));
    let blocked = failed.stream();
    let gate = blocked.gate();
    gate.wait_until_entered();
    let event = blocked.record();
    failed.stream().run(fail);
    eventually("the device fails", || failed.device.fault().is_some());
    // SAFETY: the default stream is always live, and the event is a rig's.
    let refusal = unsafe { waiting.device.stream_wait_event(RawStream::DEFAULT, event.raw()) }.unwrap_err();
    gate.open();
    assert_eq!((refusal.kind, waiting.device.synchronize()), (ErrorKind::Other, Ok(())));
}

#[test]
fn closures_are_dropped_outside_the_backends_locks() {
    /// Needs another thread to get through the scheduler, the handles, the memory and the counters.
    struct Capture(Host, mpsc::Sender<bool>);
    impl Drop for Capture {
        fn drop(&mut self) {
            let (host, (done, finished)) = (self.0.clone(), mpsc::channel());
            std::thread::spawn(move || {
                Rig::open(&host, 1).memory(1);
                done.send(host.counters(0).calls)
            });
            finished.recv_timeout(PATIENCE / 2).unwrap();
            self.1.send(in_host_function()).unwrap();
        }
    }
    for seed in [None, Some(9)] {
        let host = host(seed, None);
        let (rig, (sender, dropped)) = (Rig::open(&host, 0), mpsc::channel());
        let [run, skipped, refused] = [(); 3].map(|()| Capture(host.clone(), sender.clone()));
        let stream = rig.stream();
        let gate = stream.gate();
        stream.run(move || drop(run)).run(fail).run(move || drop(skipped));
        gate.open();
        assert_eq!([dropped.recv_timeout(PATIENCE), dropped.recv_timeout(PATIENCE)], [Ok(true); 2]);
        // SAFETY: the default stream is always live.
        let launched =
            unsafe { rig.device.launch_host_function(RawStream::DEFAULT, Box::new(move || drop(refused))) };
        assert_eq!((launched.is_err(), dropped.try_recv()), (true, Ok(false)));
    }
}

#[test]
fn a_panic_whose_payload_panics_still_only_fails_the_device() {
    struct Payload;
    impl Drop for Payload {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(Payload));
        }
    }
    let rig = Rig::open(&host(None, None), 0);
    rig.stream().run(|| std::panic::resume_unwind(Box::new(Payload)));
    eventually("the device fails", || rig.device.fault().is_some());
}
