//! A private copy of the stand-in CUDA driver or HIP runtime, with its counters and controls.

use std::ffi::{CString, c_char, c_int, c_long};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clearway_driver::cuda::Cuda;
use clearway_driver::hip::Hip;
use clearway_driver::loader::Vendor;
use clearway_driver::{Backend, RawPage, RawStream};
use libloading::Library;
use tempfile::TempPath;

use crate::library::private_copy;

/// How a [`StandIn`] behaves. The default is the most faithful: two devices with no fault, on which an unmap
/// waits and a release invalidates a capture.
#[derive(Debug, Clone)]
pub struct Switches {
    /// How many devices there are, up to 16.
    pub devices: usize,
    /// The capacity of each.
    pub memory_mib: u64,
    /// Device memory holds bytes, and two mappings of a page share them. Otherwise it reads as zeros.
    pub real_memory: bool,
    /// Copies and fills run in stream order, and a blocked stream holds up no other. Otherwise they
    /// happen at once, and a blocked host function stalls all later work on every device.
    pub ordered_work: bool,
    /// [`RawStream::PER_THREAD`] is a stream of its own in each thread, and not the default stream.
    pub per_thread_streams: bool,
    /// A copy or fill may touch only memory that its device owns or was granted, and no range that
    /// queued work uses may be unmapped.
    pub checked_access: bool,
    /// Graphs replay their copies, fills and host functions, and a call that a capture forbids
    /// invalidates it. Otherwise graphs are empty, and fewer calls fail.
    pub real_graphs: bool,
    /// Plain allocations and pages can be exported, and imported by another stand-in. An exported page
    /// cannot be mapped at a second address in its own. On CUDA, events can be shared too. Otherwise
    /// none of this is supported.
    pub sharing: bool,
    /// On HIP, a device's streams of one priority share four hardware queues. CUDA ignores it.
    pub shared_queues: bool,
    /// A fault: an unmap zeroes the pages that are mapped just before and just after its range.
    pub damaging_unmap: bool,
    /// A fault: every mapping of a page after its first reads as zeros, and shares nothing.
    pub blank_remap: bool,
    /// An unmap waits for the device. Otherwise it returns at once, whatever work is running.
    pub unmap_waits: bool,
    /// Nothing can be queued on a device while a free waits for it.
    pub free_blocks_launches: bool,
    /// A free or an unmap from a thread in relaxed mode leaves captures alone. Otherwise it invalidates them.
    pub harmless_releases: bool,
    /// Asking for a capturing stream's flags, id or device invalidates the capture.
    pub fragile_queries: bool,
    /// A fault: fabric handles and RDMA are offered, but the first is refused and the second cannot be granted.
    pub odd_pages: bool,
    /// A fault: no mapping can be granted.
    pub broken_access: bool,
    /// How many mappings the machine has, each counted once for every device with access.
    pub most_mappings: u32,
    /// Symbols that the library lacks, as an older driver does: `cuCtxRecordEvent`, for one.
    pub hidden_symbols: &'static [&'static str],
}

impl Switches {
    /// Every switch off, as under `nullgpu/run`.
    pub fn plain() -> Self {
        Self {
            real_memory: false,
            ordered_work: false,
            per_thread_streams: false,
            checked_access: false,
            real_graphs: false,
            sharing: false,
            shared_queues: false,
            ..Self::default()
        }
    }
}

/// As an H100 behaves, except that a release invalidates captures, which is the harsher rule.
impl Default for Switches {
    fn default() -> Self {
        Self {
            devices: 2,
            memory_mib: 80 << 10,
            real_memory: true,
            ordered_work: true,
            per_thread_streams: true,
            checked_access: true,
            real_graphs: true,
            sharing: true,
            shared_queues: true,
            damaging_unmap: false,
            blank_remap: false,
            unmap_waits: false,
            free_blocks_launches: true,
            harmless_releases: false,
            fragile_queries: true,
            odd_pages: false,
            broken_access: false,
            most_mappings: 1 << 19,
            hidden_symbols: &[],
        }
    }
}

/// The CUDA or HIP backend on a stand-in library that shares no state with any other.
#[derive(Debug)]
pub struct StandIn {
    /// Never unloaded, since the driver's threads may outlive the test.
    library: ManuallyDrop<Library>,
    path: TempPath,
    vendor: Vendor,
    cuda: OnceLock<Cuda>,
    hip: OnceLock<Hip>,
}

impl StandIn {
    /// A CUDA stand-in with the default [`Switches`].
    pub fn new() -> Self {
        Self::with(Switches::default())
    }

    /// A CUDA stand-in with the given switches, whatever the `NULLGPU_*` variables say.
    pub fn with(switches: Switches) -> Self {
        Self::load(Vendor::Cuda, &switches)
    }

    /// A HIP stand-in with the default [`Switches`].
    pub fn hip() -> Self {
        Self::hip_with(Switches::default())
    }

    /// A HIP stand-in with the given switches, whatever the `NULLGPU_*` variables say. Its frees, unmaps and
    /// queries keep HIP's own rules.
    pub fn hip_with(switches: Switches) -> Self {
        let switches =
            Switches { unmap_waits: true, free_blocks_launches: false, fragile_queries: false, ..switches };
        Self::load(Vendor::Hip, &switches)
    }

    fn load(vendor: Vendor, switches: &Switches) -> Self {
        let path = match vendor {
            Vendor::Cuda => private_copy(&["driver", "solver"], &[], switches.hidden_symbols),
            Vendor::Hip => {
                let hidden = [switches.hidden_symbols, &["cu*", "__cuda*", "nvml*"]].concat();
                private_copy(&["driver", "solver", "hip"], &["-DNULLGPU_HIP"], &hidden)
            }
        };
        // SAFETY: it is our own library, whose initializer only reads the environment.
        let library = unsafe { Library::new(path.as_os_str()) }.expect("loading the stand-in driver");
        let stand_in = Self {
            library: ManuallyDrop::new(library),
            path,
            vendor,
            cuda: OnceLock::new(),
            hip: OnceLock::new(),
        };
        for (name, value) in [
            (c"NULLGPU_DEVICES", switches.devices as c_long),
            (c"NULLGPU_MEMORY_MIB", switches.memory_mib as c_long),
            (c"NULLGPU_REAL_MEMORY", switches.real_memory.into()),
            (c"NULLGPU_ORDERED_WORK", switches.ordered_work.into()),
            (c"NULLGPU_PER_THREAD_STREAMS", switches.per_thread_streams.into()),
            (c"NULLGPU_CHECKED_ACCESS", switches.checked_access.into()),
            (c"NULLGPU_REAL_GRAPHS", switches.real_graphs.into()),
            (c"NULLGPU_SHARING", switches.sharing.into()),
            (c"NULLGPU_SHARED_QUEUES", switches.shared_queues.into()),
            (c"NULLGPU_DAMAGING_UNMAP", switches.damaging_unmap.into()),
            (c"NULLGPU_BLANK_REMAP", switches.blank_remap.into()),
            (c"NULLGPU_UNMAP_WAITS", switches.unmap_waits.into()),
            (c"NULLGPU_FREE_BLOCKS_LAUNCHES", switches.free_blocks_launches.into()),
            (c"NULLGPU_HARMLESS_RELEASES", switches.harmless_releases.into()),
            (c"NULLGPU_FRAGILE_QUERIES", switches.fragile_queries.into()),
            (c"NULLGPU_ODD_PAGES", switches.odd_pages.into()),
            (c"NULLGPU_BROKEN_ACCESS", switches.broken_access.into()),
            (c"NULLGPU_MOST_MAPPINGS", switches.most_mappings.into()),
            // The test harness cannot capture what C prints. Misuse is still an error, and counted.
            (c"NULLGPU_QUIET", 1),
        ] {
            type Set = unsafe extern "C" fn(*const c_char, c_long) -> c_int;
            // SAFETY: that is its signature, and the name is a C string.
            let status = unsafe { stand_in.symbol::<Set>("nullgpu_set")(name.as_ptr(), value) };
            assert_eq!(status, 0, "{name:?} cannot be {value}");
        }
        stand_in
    }

    /// The backend, of either vendor. Every call gives the same devices.
    pub fn backend(&self) -> Arc<dyn Backend> {
        let hip = || Hip::load_from(&self.path).expect("starting the stand-in runtime");
        match self.vendor {
            Vendor::Cuda => Arc::new(self.cuda()),
            Vendor::Hip => Arc::new(self.hip.get_or_init(hip).clone()),
        }
    }

    /// The backend of a CUDA stand-in. Every call gives the same one.
    pub fn cuda(&self) -> Cuda {
        self.cuda.get_or_init(|| Cuda::load_from(&self.path).expect("starting the stand-in driver")).clone()
    }

    /// This copy's file, which exists until the value is dropped.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Any function of the driver, for a test that plays another user of it.
    ///
    /// # Safety
    /// `F` is a pointer to a function with that symbol's signature.
    #[track_caller]
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        *unsafe { self.library.get(name) }.expect("a symbol of the stand-in driver")
    }

    /// Like [`Self::symbol`], for a function that has a name under each vendor.
    unsafe fn either<F: Copy>(&self, cuda: &str, hip: &str) -> F {
        // SAFETY: the caller vouches for the type.
        unsafe { self.symbol(if self.vendor == Vendor::Cuda { cuda } else { hip }) }
    }

    /// Exports a page as a collective library does, after which it may not move.
    #[track_caller]
    pub fn export_page(&self, page: RawPage) {
        type Export = unsafe extern "C" fn(*mut c_int, u64, c_int, u64) -> c_int;
        const AS_DESCRIPTOR: c_int = 1;
        let mut descriptor = -1;
        // SAFETY: that is its signature. It checks the page, and writes a local with a new descriptor.
        unsafe {
            let export: Export = self.either("cuMemExportToShareableHandle", "hipMemExportToShareableHandle");
            assert_eq!(export(&mut descriptor, page.0, AS_DESCRIPTOR, 0), 0, "{page:?} cannot be exported");
            drop(OwnedFd::from_raw_fd(descriptor));
        }
    }

    /// Makes a HIP stand-in report a version such as `60342134`, and take descriptors as that version
    /// does. Call it before [`Self::backend`].
    #[track_caller]
    pub fn set_hip_version(&self, version: i32) {
        // SAFETY: that is its signature.
        unsafe { self.symbol::<unsafe extern "C" fn(c_int)>("nullgpu_set_hip_version")(version) }
    }

    /// Makes every device report a compute capability other than 9.0. Call it before opening one.
    pub fn set_capability(&self, major: i32, minor: i32) {
        // SAFETY: that is its signature.
        unsafe { self.symbol::<unsafe extern "C" fn(c_int, c_int)>("nullgpu_set_capability")(major, minor) }
    }

    /// One device's counter. `COUNTERS` in `nullgpu/driver/nullgpu.h` lists the names.
    #[track_caller]
    pub fn counter(&self, device: usize, name: &str) -> u64 {
        type Counter = unsafe extern "C" fn(c_int, *const c_char) -> u64;
        let text = CString::new(name).unwrap_or_default();
        // SAFETY: that is its signature, and the name is a C string.
        let value = unsafe { self.symbol::<Counter>("nullgpu_counter")(device as c_int, text.as_ptr()) };
        assert_ne!(value, u64::MAX, "there is no counter {name:?} on device {device}");
        value
    }

    /// Zeroes the call counts, and lowers each peak to the bytes now in use.
    pub fn reset_counters(&self) {
        // SAFETY: that is its signature.
        unsafe { self.symbol::<unsafe extern "C" fn()>("nullgpu_reset_counters")() }
    }

    /// Queues work that takes `duration`. To prove that a call does not wait, use a [`Gate`](crate::Gate).
    ///
    /// # Safety
    /// The stream is built in, or was created by this stand-in.
    #[track_caller]
    pub unsafe fn busy(&self, device: usize, stream: RawStream, duration: Duration) {
        type Busy = unsafe extern "C" fn(c_int, usize, f64) -> c_int;
        let milliseconds = duration.as_secs_f64() * 1e3;
        // SAFETY: that is its signature, and the caller vouches for the stream.
        let status = unsafe { self.symbol::<Busy>("nullgpu_busy")(device as c_int, stream.0, milliseconds) };
        assert_eq!(status, 0, "{stream:?} of device {device} takes no work");
    }

    /// Fails a device for good, as a kernel does that uses an illegal address (status 700).
    #[track_caller]
    pub fn inject_sticky_error(&self, device: usize) {
        self.inject_status(device, 700);
    }

    /// Makes every later call on a device return a status.
    #[track_caller]
    pub fn inject_status(&self, device: usize, status: i32) {
        type Fail = unsafe extern "C" fn(c_int, c_int) -> c_int;
        // SAFETY: that is its signature.
        let refusal = unsafe { self.symbol::<Fail>("nullgpu_fail")(device as c_int, status) };
        assert_eq!(refusal, 0, "device {device} cannot fail with status {status}");
    }

    /// The device whose context is current on this thread, if any. On HIP there always is one.
    pub fn current_device(&self) -> Option<usize> {
        let mut ordinal = 0;
        // SAFETY: that is its signature, and it writes a local.
        let status = unsafe {
            self.either::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuCtxGetDevice", "hipGetDevice")(
                &mut ordinal,
            )
        };
        (status == 0).then_some(ordinal as usize)
    }

    /// Makes a device's context current on this thread, as a framework does.
    #[track_caller]
    pub fn set_current_device(&self, device: usize) {
        // SAFETY: that is its signature.
        let status = unsafe {
            self.either::<unsafe extern "C" fn(c_int) -> c_int>("cudaSetDevice", "hipSetDevice")(
                device as c_int,
            )
        };
        assert_eq!(status, 0, "there is no device {device}");
    }
}

impl Default for StandIn {
    fn default() -> Self {
        Self::new()
    }
}
