//! A snapshot that Clearway writes reads back with the allocator's own figures.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use clearway::{Backend, Buffer, Device, Error, MemoryMode, Runtime, Scope, Stream, history};
use clearway_trace::{Action, History, Snapshot, Timeline, replay, write_snapshot};
use fastrand::Rng;

const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const MODES: [MemoryMode; 2] = [MemoryMode::Mapped, MemoryMode::Segment];

fn runtime(mode: MemoryMode) -> Runtime {
    let settings = Runtime::builder().backend(Backend::Host).host_devices(3).host_capacity(192 * MIB as u64);
    settings.memory_mode(mode).oom_wait(Duration::ZERO).build().unwrap()
}

fn read_back(snapshots: &[history::Snapshot]) -> Result<Snapshot, clearway_trace::ReadError> {
    let mut file = Vec::new();
    write_snapshot(snapshots, &mut file).unwrap();
    Snapshot::read(&file[..])
}

fn count(timeline: &Timeline, action: Action) -> usize {
    timeline.events().iter().filter(|event| event.action == action).count()
}

/// Random requests on three streams of a device that is often full, with trims and deferred frees.
struct Program {
    rng: Rng,
    device: Device,
    streams: [Stream; 3],
    live: Vec<Buffer<u8>>,
    /// Each holds up a stream that reads a buffer, until it is dropped.
    holds: Vec<Sender<()>>,
}

impl Program {
    fn new(mode: MemoryMode, seed: u64, max_events: usize) -> Self {
        let device = runtime(mode).device(0).unwrap();
        device.record_history(max_events);
        let streams = [(); 3].map(|()| device.new_stream().unwrap());
        Self { rng: Rng::with_seed(seed), device, streams, live: Vec::new(), holds: Vec::new() }
    }

    fn step(&mut self) {
        let stream = &self.streams[self.rng.usize(..3)];
        let _scope = self.rng.bool().then(|| Scope::open(["encoder", "decoder"][self.rng.usize(..2)]));
        match self.rng.u8(..40) {
            0..19 => {
                let most = [4096, MIB, 16 * MIB, 64 * MIB][self.rng.usize(..4)];
                // SAFETY: no element is ever read.
                match unsafe { stream.uninit(self.rng.usize(1..most)) } {
                    Ok(buffer) => self.live.push(buffer),
                    Err(error) => assert!(matches!(error, Error::OutOfMemory(_)), "{error}"),
                }
            }
            choice @ 19..35 if !self.live.is_empty() => {
                let buffer = self.live.swap_remove(self.rng.usize(..self.live.len()));
                if choice < 23 {
                    let (hold, held) = mpsc::channel();
                    stream.run(&buffer, move |_| _ = held.recv()).unwrap();
                    self.holds.push(hold);
                }
            }
            choice => {
                self.holds.clear();
                self.device.synchronize_timeout(PATIENCE).unwrap();
                if choice == 39 {
                    assert_eq!(self.device.trim_timeout(PATIENCE).unwrap().pending_bytes, 0);
                }
            }
        }
    }

    /// The device's snapshot as it reads back, which ends as the allocator does.
    #[track_caller]
    fn timeline(&self, case: &str) -> Timeline {
        // The reaper may be releasing what a request that failed had asked it to.
        let (snapshot, stats) = loop {
            let (before, snapshot, stats) =
                (self.device.stats(), self.device.snapshot(), self.device.stats());
            if before.reserved_bytes == stats.reserved_bytes {
                break (snapshot, stats);
            }
        };
        let snapshot = read_back(&[snapshot]).unwrap_or_else(|error| panic!("{case}: {error}"));
        let timeline = snapshot.devices()[0].clone();
        let segments = timeline.segments();
        let requested = segments.iter().flat_map(|segment| &segment.live).map(|block| block.requested_bytes);
        let reserved = segments.iter().map(|segment| segment.size_bytes);
        let expected = (stats.requested_bytes.all.current, stats.reserved_bytes.all.current);
        assert_eq!((requested.sum(), reserved.sum()), expected, "{case}");
        timeline
    }
}

#[test]
fn complete_history_has_the_allocators_peaks_through_moves_trims_and_deferred_frees() {
    for mode in MODES {
        let (mut moves, mut releases, mut deferred, mut failures) = (0, 0, 0, 0);
        for seed in 0..10 {
            let case = &format!("{mode:?}, seed {seed}");
            let mut program = Program::new(mode, seed, usize::MAX);
            (0..400).for_each(|_| program.step());
            let (timeline, stats) = (program.timeline(case), program.device.stats());

            assert_eq!(timeline.history(), History::Complete, "{case}");
            assert_eq!(timeline.peak_requested_bytes(), stats.requested_bytes.all.peak, "{case}");
            assert_eq!(timeline.recorded_peak_reserved_bytes(), stats.reserved_bytes.all.peak, "{case}");
            assert_eq!(count(&timeline, Action::OutOfMemory) as u64, stats.out_of_memory_errors, "{case}");
            let replayed = replay(&timeline, Runtime::builder()).unwrap();
            assert_eq!(replayed.peak_requested_bytes, stats.requested_bytes.all.peak, "{case}");

            moves += stats.mappings_made.saturating_sub(stats.pages.all.added);
            releases += stats.pages.all.removed;
            failures += stats.out_of_memory_errors;
            deferred += (timeline.events().windows(2))
                .filter(|pair| pair[0].action == Action::FreeRequested && pair[0].address != pair[1].address)
                .count();
        }
        assert_eq!(moves > 0, mode == MemoryMode::Mapped);
        assert!(releases > 0 && deferred > 0 && failures > 0, "{mode:?}: {releases}, {deferred}, {failures}");
    }
}

#[test]
fn bounded_history_stays_readable_wherever_it_is_cut() {
    for (mode, max_events) in MODES.into_iter().flat_map(|mode| [1, 2, 7, 50].map(|most| (mode, most))) {
        let mut program = Program::new(mode, max_events as u64, max_events);
        program.live.push(program.streams[0].zeros(1).unwrap());
        for step in 0..300 {
            let case = &format!("{mode:?}, {max_events} events, step {step}");
            program.step();
            let (timeline, stats) = (program.timeline(case), program.device.stats());
            assert!(timeline.events().len() <= max_events, "{case}");
            assert!(timeline.peak_requested_bytes() <= stats.requested_bytes.all.peak, "{case}");
            assert!(timeline.recorded_peak_reserved_bytes() <= stats.reserved_bytes.all.peak, "{case}");
        }
        let timeline = program.timeline("the end");
        assert_eq!((timeline.history(), timeline.events().len()), (History::Partial, max_events));
        let replayed = replay(&timeline, Runtime::builder()).unwrap();
        assert_eq!(replayed.peak_requested_bytes, timeline.peak_requested_bytes());
    }
}

#[test]
fn each_device_keeps_its_ordinal_with_or_without_a_history() {
    let runtime = runtime(MemoryMode::Mapped);
    let devices = [2, 0].map(|ordinal| runtime.device(ordinal).unwrap());
    devices[0].record_history(10);
    let _live =
        devices.each_ref().map(|device| device.default_stream().zeros::<u8>(100 + device.ordinal()).unwrap());
    let snapshot = read_back(&devices.each_ref().map(Device::snapshot)).unwrap();
    let found: Vec<_> = snapshot
        .devices()
        .iter()
        .map(|device| (device.device(), device.history(), device.peak_requested_bytes()))
        .collect();
    assert_eq!(found, [(0, History::None, 100), (2, History::Complete, 102)]);
    assert_eq!(read_back(&[]).unwrap().devices(), []);
}

#[test]
fn repeated_or_impossible_ordinal_is_refused_before_anything_is_written() {
    let device = runtime(MemoryMode::Mapped).device(1).unwrap();
    let mut far = device.snapshot();
    far.device = usize::MAX;
    for (snapshots, cause) in
        [(vec![device.snapshot(), device.snapshot()], "device 1"), (vec![far], "0 to 255")]
    {
        let mut file = Vec::new();
        let error = write_snapshot(&snapshots, &mut file).unwrap_err();
        assert_eq!((error.kind(), file.len()), (ErrorKind::InvalidInput, 0));
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn output_that_is_full_is_an_error() {
    let error = write_snapshot(&[], io::Cursor::new([0; 16])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WriteZero);
}
