//! Deterministic mode: offsets and peaks that do not depend on how far the device has got.

use std::collections::VecDeque;
use std::sync::mpsc;

use clearway::{Buffer, MemoryMode};
use clearway_testkit::PATIENCE;

use crate::rig::{A_WHILE, Driver, GIB, MIB, MODES, Rig, any_size, blank, everywhere_with, hold};

/// A sharded model's forward pass, which gathers two layers ahead on a stream of its own. The host stays
/// at most `lead` layers ahead of the device. Returns the peak reserved.
fn gather_and_compute(rig: &Rig, lead: usize) -> u64 {
    let ([gather, compute], (report, reports)) = (rig.streams(), mpsc::channel());
    let (mut gathered, mut running) = (VecDeque::<Buffer<u8>>::new(), VecDeque::new());
    for layer in 0..32 + 2 {
        if layer < 32 {
            let mut weights = blank(&gather, GIB);
            gather.run(&mut weights, move |weights| weights[0] = layer).unwrap();
            gathered.push_back(weights);
        }
        if layer >= 2 {
            let (gate, report) = (hold(&compute), report.clone());
            compute
                .run(&gathered.pop_front().unwrap(), move |weights| report.send(weights[0]).unwrap())
                .unwrap();
            running.push_back((gate, compute.record().unwrap()));
        }
        if let Some((gate, done)) = (running.len() > lead).then(|| running.pop_front()).flatten() {
            drop(gate);
            done.wait_timeout(PATIENCE).unwrap();
        }
    }
    drop(running);
    compute.synchronize_timeout(PATIENCE).unwrap();
    assert!(reports.try_iter().eq(0..32));
    rig.device(0).stats().reserved_bytes.all.peak
}

#[test]
fn a_host_that_runs_ahead_needs_three_gather_buffers_for_any_lead_and_never_waits() {
    let peak = |mode, deterministic, lead| {
        let rig =
            Rig::new(Driver::host(80 * GIB, None), mode, |builder| builder.deterministic(deterministic));
        gather_and_compute(&rig, lead)
    };
    for mode in MODES {
        (0..=32).for_each(|lead| assert_eq!(peak(mode, true, lead), 3 * GIB, "with a lead of {lead}"));
        assert_eq!(peak(mode, false, 32), 32 * GIB);
    }
}

/// One program, whose streams advance as `timing` has it. Returns each block's offset from the first one
/// in its piece of memory, and the peaks.
fn offsets(
    mode: MemoryMode,
    deterministic: bool,
    capacity: u64,
    timing: u64,
) -> (Vec<(usize, u64)>, [u64; 2]) {
    let rig =
        Rig::new(Driver::host(capacity, Some(timing)), mode, |builder| builder.deterministic(deterministic));
    let (streams, mut program, mut clock) =
        (rig.streams::<3>(), fastrand::Rng::with_seed(12), fastrand::Rng::with_seed(timing));
    let (mut live, mut offsets, mut first_seen) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..150 {
        let stream = &streams[program.usize(..3)];
        let mut buffer = blank(stream, any_size(&mut program, 24 * MIB, 8));
        stream.run(&mut buffer, |bytes| bytes[0] = 1).unwrap();
        let (address, segments) = (buffer.address(), rig.device(0).snapshot().segments);
        let segment = segments.iter().rfind(|segment| segment.address <= address).unwrap();
        if !first_seen.contains(&address) {
            first_seen.push(address);
        }
        let reused = first_seen.iter().position(|&seen| seen == address).filter(|_| capacity > GIB);
        offsets.push((reused.unwrap_or(0), address - segment.address));
        live.push(buffer);
        if live.len() > 12 {
            let buffer = live.swap_remove(program.usize(..12));
            streams[program.usize(..3)].run(&buffer, |bytes| assert_eq!(bytes[0], 1)).unwrap();
        }
        if clock.u8(..4) == 0 {
            streams[clock.usize(..3)].synchronize().unwrap();
        }
    }
    rig.device(0).synchronize_timeout(PATIENCE).unwrap();
    let stats = rig.device(0).stats();
    (offsets, [stats.reserved_bytes.all.peak, stats.active_bytes.all.peak])
}

#[test]
fn one_program_gets_the_same_offsets_and_peaks_under_a_hundred_timings() {
    for (mode, capacity) in
        [(MemoryMode::Mapped, 8 * GIB), (MemoryMode::Segment, 8 * GIB), (MemoryMode::Mapped, 112 * MIB)]
    {
        let agree = |deterministic| {
            let first = offsets(mode, deterministic, capacity, 0);
            (1..100).all(|timing| offsets(mode, deterministic, capacity, timing) == first)
        };
        assert!(agree(true) && !agree(false), "{mode:?} mode with {capacity} bytes");
    }
}

#[test]
fn no_poll_and_no_trim_lets_the_devices_pace_decide_where_a_block_goes() {
    let offset = |is_quick: bool| {
        let rig =
            Rig::new(Driver::host(GIB, None), MemoryMode::Mapped, |builder| builder.deterministic(true));
        let (device, [own, other]) = (rig.device(0), rig.streams());
        let (anchor, mut shared) = (blank(&own, 512), blank(&own, 512));
        let _gate = (!is_quick).then(|| hold(&other));
        other.write(&mut shared, &[1; 512]).unwrap();
        let _ = other.synchronize_timeout(A_WHILE);
        let _polls = (device.pinned_zeros::<u8>(4 << 20).unwrap(), device.budget().unwrap());
        drop(shared);
        device.trim().unwrap();
        std::thread::sleep(A_WHILE);
        blank(&own, 512).address() - anchor.address()
    };
    assert_eq!(offset(true), offset(false));
}

#[test]
fn recapturing_does_not_grow_a_pool_and_a_trim_that_waits_leaves_nothing() {
    everywhere_with(
        GIB,
        |builder| builder.deterministic(true),
        |rig| {
            let (device, [stream, other]) = (rig.device(0), rig.streams());
            let (kept, ()) = device.capture(|_| Ok(())).unwrap();
            for _ in 0..5 {
                kept.pool().capture(|stream| Ok(blank(stream, 32 * MIB))).unwrap().0.launch(&stream).unwrap();
                kept.launch(&stream).unwrap();
            }
            assert_eq!(rig.reserved(0), 32 * MIB);
            other.fill_bytes(&mut blank(&stream, 16 * MIB), 0).unwrap();
            drop(kept);
            device.trim_timeout(PATIENCE).unwrap();
            assert_eq!(rig.reserved(0), 0);
        },
    );
}
