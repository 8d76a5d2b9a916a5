//! Stand-ins behind fronts, and a runtime on them.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use clearway::{Buffer, Builder, Category, Device, Error, MemoryMode, PoolOptions, Runtime};
use clearway_driver::Backend;
use clearway_driver::cuda::Cuda;
use clearway_driver::hip::Hip;
use clearway_math::Blas;
use clearway_testkit::{
    BlasStandIn, BlasVendor, DnnStandIn, Front, NcclStandIn, PATIENCE, StandIn, StandsIn, Switches,
};

use crate::saboteur::{Fault, Saboteur, is_a_descriptor};
use crate::tracker::Tracker;

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const CAPACITY: usize = 256 * MIB;

pub(crate) type SetUp = fn(Builder) -> Builder;
pub(crate) const MAPPED: SetUp = |builder| builder.memory_mode(MemoryMode::Mapped);
pub(crate) const SEGMENT: SetUp = |builder| builder.memory_mode(MemoryMode::Segment);
pub(crate) const CHECKED: SetUp = |builder| MAPPED(builder).check(true);

pub(crate) struct Machine {
    pub saboteur: Arc<Saboteur>,
    pub driver: Arc<StandIn>,
    is_rocm: bool,
    blas: BlasStandIn,
    dnn: DnnStandIn,
    nccl: NcclStandIn,
    /// The driver's, and those of the libraries, with the names that they serve.
    fronts: [(Front, &'static [&'static str]); 4],
    /// The backends' devices, which outlive a runtime until its memory has been released.
    opened: RefCell<Vec<Weak<dyn clearway_driver::Device>>>,
    has_stranded: Cell<bool>,
    tracker: Tracker,
    /// Another process's buffer.
    foreign: OnceLock<(StandIn, Buffer<u32>)>,
    /// Another process, and its handle to a raw block of several pages.
    foreign_pages: OnceLock<(StandIn, Runtime, Vec<u8>)>,
}

fn driver(is_rocm: bool) -> StandIn {
    let switches = Switches { memory_mib: (CAPACITY / MIB) as u64, ..Switches::default() };
    if is_rocm { StandIn::hip_with(switches) } else { StandIn::with(switches) }
}

impl Machine {
    pub(crate) fn new(release: BlasVendor) -> Self {
        let is_rocm = release != BlasVendor::Cuda;
        let driver = Arc::new(driver(is_rocm));
        let (saboteur, blas) = (Saboteur::new(driver.clone()), BlasStandIn::new(&driver, release));
        let dnn = DnnStandIn::new(&driver);
        let nccl = if is_rocm { NcclStandIn::rccl(&driver) } else { NcclStandIn::new(&driver) };
        let fronts = [
            (driver.path(), StandIn::LIBRARIES),
            (blas.path(), BlasStandIn::LIBRARIES),
            (dnn.path(), DnnStandIn::LIBRARIES),
            (nccl.path(), NcclStandIn::LIBRARIES),
        ];
        let fronts = fronts.map(|(path, names)| (Front::new(path, saboteur.clone()), names));
        Self {
            saboteur,
            driver,
            is_rocm,
            blas,
            dnn,
            nccl,
            fronts,
            opened: RefCell::default(),
            has_stranded: Cell::new(false),
            tracker: Tracker::default(),
            foreign: OnceLock::new(),
            foreign_pages: OnceLock::new(),
        }
    }

    pub(crate) fn foreign_buffer(&self) -> &Buffer<u32> {
        let make = || {
            let stand_in = driver(self.is_rocm);
            let device = Runtime::builder().driver(stand_in.backend()).build()?.device(0)?;
            let stream =
                device.new_stream()?.in_pool(&device.new_pool(PoolOptions::new().shareable(true))?)?;
            let buffer = stream.upload(&[7, 8, 9])?;
            stream.synchronize().map(|()| (stand_in, buffer))
        };
        &self.foreign.get_or_init(|| make().unwrap()).1
    }

    pub(crate) fn foreign_pages(&self) -> &[u8] {
        let make = || {
            let stand_in = driver(self.is_rocm);
            let runtime =
                Runtime::builder().driver(stand_in.backend()).memory_mode(MemoryMode::Mapped).build()?;
            let address = runtime.device(0)?.default_stream().alloc_raw(22 * MIB as u64)?;
            export(&runtime, address).map(|(handle, _)| (stand_in, runtime, handle))
        };
        &self.foreign_pages.get_or_init(|| make().unwrap()).2
    }

    /// Waits until the vendors have everything back, and checks that none of their rules was broken.
    pub(crate) fn check_nothing_is_left(&self, fault: Option<Fault>) {
        let opened = std::mem::take(&mut *self.opened.borrow_mut());
        let start = Instant::now();
        while opened.iter().any(|device| device.strong_count() > 0) {
            assert!(start.elapsed() < PATIENCE, "a device stays open, with {:?}", self.saboteur.held());
            std::thread::sleep(Duration::from_micros(100));
        }
        let live =
            self.nccl.counter("communicators") - self.nccl.counter("aborts") - self.nccl.counter("destroys");
        let mut held = self.saboteur.held();
        held.extend((live > 0).then(|| ("ncclComm".to_owned(), live as i64)));
        let may_strand = |kind| self.saboteur.has_struck() && fault.is_some_and(|one| one.may_strand(kind));
        match &held[..] {
            [] => self.check_no_bytes_are_left(),
            [(kind, 1)] if may_strand(kind) && is_a_descriptor(kind) => self.check_no_bytes_are_left(),
            [(kind, 1)] if may_strand(kind) => self.has_stranded.set(true),
            left => panic!("{left:?} are left"),
        }
        self.tracker.check_each_range_came_and_went();
        self.saboteur.write_off();
        self.check_no_misuse();
    }

    fn check_no_bytes_are_left(&self) {
        assert_eq!([0, 1].map(|at| self.driver.counter(at, "bytes_in_use")), [0, 0], "bytes left");
    }

    /// Whether it can serve another run. A stranded handle keeps its library's memory on the device.
    /// Stand-ins are never unloaded, so a process has mappings for about 1,400 machines.
    pub(crate) fn is_as_new(&self) -> bool {
        !self.has_stranded.get()
    }

    pub(crate) fn check_no_misuse(&self) {
        let misuses = [
            self.driver.counter(0, "misuses"),
            self.driver.counter(1, "misuses"),
            self.blas.counter("misuses"),
            self.dnn.counter("misuses"),
            self.nccl.counter("misuses"),
        ];
        assert_eq!(misuses, [0; 5], "misuses");
    }
}

pub(crate) struct Rig<'a> {
    pub machine: &'a Machine,
    pub runtime: Runtime,
    pub device: Device,
    pub other: Device,
}

impl<'a> Rig<'a> {
    pub(crate) fn open(machine: &'a Machine, set_up: SetUp) -> clearway::Result<Self> {
        let path = machine.fronts[0].0.path();
        let backend = match machine.is_rocm {
            true => Hip::load_from(path).map(|hip| Arc::new(hip) as Arc<dyn Backend>),
            false => Cuda::load_from(path).map(|cuda| Arc::new(cuda) as _),
        };
        let backend = backend.map_err(|error| Error::System(error.to_string()))?;
        let builder = Runtime::builder().driver(backend.clone());
        let builder = set_up(builder).oom_wait(PATIENCE).tuning_time(PATIENCE).tuning_file(None);
        let runtime = builder.build()?;
        runtime.observe(Box::new(machine.tracker.clone()))?;
        let open = |ordinal| {
            let device = runtime.device(ordinal)?;
            machine.opened.borrow_mut().push(Arc::downgrade(&backend.open(ordinal).unwrap()));
            Ok::<_, Error>(device)
        };
        let (device, other) = (open(0)?, open(1)?);
        for (front, names) in &machine.fronts {
            for (device, name) in names.iter().flat_map(|name| [(&device, name), (&other, name)]) {
                // SAFETY: the stand-in has each of these interfaces.
                unsafe { device.interop().use_library_file(name, front.path()) };
            }
        }
        [&device, &other].map(Blas::new).iter().for_each(|blas| blas.set_workspace_bytes(MIB as u64));
        Ok(Self { machine, runtime, device, other })
    }

    pub(crate) fn on_the_other_device(self) -> Self {
        Self { device: self.other, other: self.device, ..self }
    }

    /// With every buffer dropped, none may count as live, and a trim must give all memory back.
    /// A call that failed must not look like a race.
    pub(crate) fn check_accounts(&self) {
        assert_eq!(self.runtime.checker().races(), []);
        for device in [&self.device, &self.other] {
            assert_eq!(device.check_invariants(), Ok(()));
            clearway_testkit::eventually("the ledger is empty", || {
                device.clear_workspaces();
                device.trim_timeout(PATIENCE).unwrap();
                let ledger = device.ledger().unwrap();
                let live: u64 = ledger
                    .categories
                    .iter()
                    .filter(|line| *line.0 != Category::Pinned)
                    .map(|line| line.1)
                    .sum();
                let ours = live + ledger.pending_bytes + ledger.cached_bytes;
                assert_eq!(ours + ledger.outside_bytes + ledger.free_bytes, CAPACITY as u64);
                ours == 0 && device.pinned_stats().reserved_bytes.all.current == 0
            });
        }
    }
}

/// A handle to a raw block's memory, and its offset in that.
pub(crate) fn export(runtime: &Runtime, address: u64) -> clearway::Result<(Vec<u8>, u64)> {
    let (device, cache, class) = runtime.find(address)?;
    Ok(device.allocator().export(cache, class, address)?)
}
