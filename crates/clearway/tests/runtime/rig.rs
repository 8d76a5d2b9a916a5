//! A runtime together with the driver's own view of it.

use std::sync::Arc;
use std::time::Duration;

use clearway::{Buffer, Builder, Device, Error, MemoryMode, OutOfMemory, Runtime, Stream};
use clearway_driver::host::{Host, HostConfig};
use clearway_driver::{Backend, RawStream, StreamOrdering};
pub(crate) use clearway_testkit::hold;
use clearway_testkit::{Gate, PATIENCE, StandIn, Switches, builder_on};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
pub(crate) const MODES: [MemoryMode; 2] = [MemoryMode::Mapped, MemoryMode::Segment];

pub(crate) enum Driver {
    Host(Host),
    StandIn(StandIn),
}

pub(crate) struct Rig {
    pub runtime: Runtime,
    pub driver: Driver,
    pub mode: MemoryMode,
}

/// What the driver has seen on one device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Seen {
    /// Pages and plain allocations made.
    pub made: u64,
    pub maps: u64,
    /// Frees and unmaps.
    pub returned: u64,
    pub pinned_frees: u64,
    /// Reservations of addresses.
    pub reserves: u64,
    pub events: u64,
    pub device_syncs: u64,
    pub misuses: u64,
    pub bytes: u64,
}

impl Driver {
    pub(crate) fn host(capacity: u64, seed: Option<u64>) -> Self {
        let config = HostConfig { devices: 2, capacity_bytes: Some(capacity), seed, queues: None };
        Self::Host(Host::new(config).unwrap())
    }

    pub(crate) fn cuda(capacity: u64) -> Self {
        Self::cuda_with(capacity, Switches::default())
    }

    /// For a test that shuts each gate before it opens the last, which a free that blocks launches would forbid.
    pub(crate) fn cuda_never_idle(capacity: u64, unmap_waits: bool) -> Self {
        Self::cuda_with(
            capacity,
            Switches { unmap_waits, free_blocks_launches: false, ..Switches::default() },
        )
    }

    pub(crate) fn cuda_with(capacity: u64, switches: Switches) -> Self {
        Self::StandIn(StandIn::with(Switches { memory_mib: capacity / MIB, ..switches }))
    }

    /// Its streams share no queues, so that a gate holds only the stream that it is on.
    pub(crate) fn hip(capacity: u64) -> Self {
        let switches = Switches { memory_mib: capacity / MIB, shared_queues: false, ..Switches::default() };
        Self::StandIn(StandIn::hip_with(switches))
    }

    /// One of a stand-in's counters on device 0. The host has none.
    pub(crate) fn counter(&self, name: &str) -> Option<u64> {
        match self {
            Self::Host(_) => None,
            Self::StandIn(stand_in) => Some(stand_in.counter(0, name)),
        }
    }

    pub(crate) fn backend(&self) -> Arc<dyn Backend> {
        match self {
            Self::Host(host) => Arc::new(host.clone()),
            Self::StandIn(stand_in) => stand_in.backend(),
        }
    }

    pub(crate) fn seen(&self, device: usize) -> Seen {
        match self {
            Self::Host(host) => {
                let c = host.counters(device);
                Seen {
                    made: c.page_creates + c.allocations,
                    maps: c.maps,
                    returned: c.frees + c.unmaps,
                    pinned_frees: c.pinned_frees,
                    reserves: c.address_reserves,
                    events: c.event_records + c.device_event_records + c.event_queries,
                    device_syncs: c.device_syncs,
                    misuses: c.misuses,
                    bytes: c.bytes_in_use,
                }
            }
            Self::StandIn(stand_in) => {
                let sum = |names: &[&str]| names.iter().map(|name| stand_in.counter(device, name)).sum();
                Seen {
                    made: sum(&["creates", "allocs"]),
                    maps: sum(&["maps"]),
                    returned: sum(&["frees", "unmaps"]),
                    pinned_frees: sum(&["host_frees"]),
                    reserves: sum(&["reserves"]),
                    events: sum(&["event_records", "event_queries"]),
                    device_syncs: sum(&["device_syncs"]),
                    misuses: sum(&["misuses"]),
                    bytes: sum(&["bytes_in_use"]),
                }
            }
        }
    }
}

/// Runs a test on the host and on CUDA in both memory modes, and on HIP in its default one, with two
/// devices of `capacity` each.
pub(crate) fn everywhere_with(capacity: u64, set_up: impl Fn(Builder) -> Builder, test: impl Fn(&Rig)) {
    off_hip(capacity, &set_up, &test);
    Rig::new(Driver::hip(capacity), MemoryMode::Segment, set_up).run(test);
}

/// Like [`everywhere_with`], for a test that needs what HIP's own rules forbid.
pub(crate) fn off_hip(capacity: u64, set_up: impl Fn(Builder) -> Builder, test: impl Fn(&Rig)) {
    for mode in MODES {
        for driver in [Driver::host(capacity, None), Driver::cuda(capacity)] {
            Rig::new(driver, mode, &set_up).run(&test);
        }
    }
}

pub(crate) fn everywhere(test: impl Fn(&Rig)) {
    everywhere_with(8 * GIB, |builder| builder, test);
}

/// Runs a test on the host and on CUDA in mapped mode.
pub(crate) fn mapped(capacity: u64, test: impl Fn(&Rig)) {
    for driver in [Driver::host(capacity, None), Driver::cuda(capacity)] {
        Rig::new(driver, MemoryMode::Mapped, |builder| builder).run(&test);
    }
}

impl Rig {
    pub(crate) fn new(driver: Driver, mode: MemoryMode, set_up: impl Fn(Builder) -> Builder) -> Self {
        let builder = builder_on(None).driver(driver.backend()).memory_mode(mode);
        Self { runtime: set_up(builder).build().unwrap(), driver, mode }
    }

    /// Runs a test, and then checks what must hold after any.
    pub(crate) fn run(&self, test: impl FnOnce(&Self)) {
        self.run_with_device_waits(test);
        for device in self.runtime.devices_in_use() {
            assert_eq!(self.seen(device.ordinal()).device_syncs, 0, "device syncs");
        }
    }

    /// Likewise, where a fence has to be a wait for the device on a thread of Clearway's.
    pub(crate) fn run_with_device_waits(&self, test: impl FnOnce(&Self)) {
        println!("on {} in {:?} mode", self.runtime.backend_name(), self.mode);
        test(self);
        for device in self.runtime.devices_in_use() {
            assert_eq!(device.check_invariants(), Ok(()));
            assert_eq!(self.seen(device.ordinal()).misuses, 0, "misuses");
        }
    }

    pub(crate) fn device(&self, ordinal: usize) -> Device {
        self.runtime.device(ordinal).unwrap()
    }

    /// New streams on device 0.
    pub(crate) fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.device(0).new_stream().unwrap())
    }

    pub(crate) fn seen(&self, device: usize) -> Seen {
        self.driver.seen(device)
    }

    pub(crate) fn reserved(&self, device: usize) -> u64 {
        self.device(device).stats().reserved_bytes.all.current
    }

    pub(crate) fn raw(&self, device: usize) -> Arc<dyn clearway_driver::Device> {
        self.driver.backend().open(device).unwrap()
    }

    pub(crate) fn free(&self, address: u64) {
        // SAFETY: no test queues work on a block after it has freed it.
        unsafe { self.runtime.free_raw(address) }.unwrap();
    }

    /// Leaves a free block of this size in the stream's heap, and returns its address.
    pub(crate) fn cache(&self, stream: &Stream, bytes: u64) -> u64 {
        let address = stream.alloc_raw(bytes).unwrap();
        self.free(address);
        address
    }

    /// Keeps a stream busy behind Clearway's back, as a framework's kernel does.
    pub(crate) fn hold(&self, stream: &Stream) -> Gate {
        // SAFETY: the stream is live.
        unsafe { Gate::hold(&*self.raw(stream.device().ordinal()), RawStream(stream.handle().addr())) }
    }

    /// Keeps a device busy on a non-blocking stream that Clearway has never seen.
    pub(crate) fn hold_unseen(&self, device: usize) -> Gate {
        let raw = self.raw(device);
        // SAFETY: the stream has just been made.
        unsafe { Gate::hold(&*raw, raw.create_stream(StreamOrdering::NonBlocking, 0).unwrap()) }
    }

    /// Like [`Self::hold_unseen`], but where no event would show that stream's work, Clearway knows the stream.
    pub(crate) fn hold_visibly(&self, device: usize) -> Gate {
        match self.raw(device).info().has_device_events {
            true => self.hold_unseen(device),
            false => self.hold(&self.device(device).new_stream().unwrap()),
        }
    }

    /// Opens a gate, and waits until device 0 is idle.
    pub(crate) fn drain(&self, gate: Gate) {
        drop(gate);
        self.device(0).synchronize_timeout(PATIENCE).unwrap();
    }
}

/// A buffer of `bytes` whose contents are never read.
pub(crate) fn blank(stream: &Stream, bytes: u64) -> Buffer<u8> {
    // SAFETY: no test reads one before it has written it.
    unsafe { stream.uninit(bytes as usize) }.unwrap()
}

/// A size of up to `most` bytes, whose limit is halved a random number of times, fewer than `halvings`.
pub(crate) fn any_size(rng: &mut fastrand::Rng, most: u64, halvings: u32) -> u64 {
    let limit = most >> rng.u32(..halvings);
    rng.u64(1..=limit)
}

/// The message of an error that says that an argument is wrong.
#[track_caller]
pub(crate) fn refusal<T: std::fmt::Debug>(result: clearway::Result<T>) -> String {
    match result {
        Err(Error::InvalidArgument(message)) => message,
        other => panic!("expected a refusal, but got {other:?}"),
    }
}

pub(crate) fn out_of_memory<T: std::fmt::Debug>(result: clearway::Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(error)) => *error,
        other => panic!("expected to be out of memory, but got {other:?}"),
    }
}

/// Long enough for a thread that should not act to have shown that it does.
pub(crate) const A_WHILE: Duration = Duration::from_millis(30);
