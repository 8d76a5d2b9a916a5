//! Keeps device 0 busy for a set time: with a spinning kernel if it can, else with a host function.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::time::Duration;
use std::{ptr, thread};

use clearway_conformance::Stream;
use libloading::Library;

/// One thread reads the device's clock until the given nanoseconds have passed.
const SPIN: &CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 nanoseconds)
{
    .reg .u64 %deadline, %time;
    .reg .pred %early;
    ld.param.u64 %deadline, [nanoseconds];
    mov.u64 %time, %globaltimer;
    add.u64 %deadline, %deadline, %time;
AGAIN:
    mov.u64 %time, %globaltimer;
    setp.lt.u64 %early, %time, %deadline;
    @%early bra AGAIN;
    ret;
}
";

type Retain = unsafe extern "C" fn(*mut usize, c_int) -> c_int;
type SetCurrent = unsafe extern "C" fn(usize) -> c_int;
type LoadModule = unsafe extern "C" fn(*mut usize, *const c_char) -> c_int;
type GetFunction = unsafe extern "C" fn(*mut usize, usize, *const c_char) -> c_int;
#[rustfmt::skip]
type Launch = unsafe extern "C" fn(
    usize, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, usize, *mut *mut c_void, *mut *mut c_void,
) -> c_int;

/// A way to keep a stream of device 0 busy, for the thread that chose it.
pub(crate) enum Busy {
    Kernel { launch: Launch, function: usize },
    HostFunction,
}

impl Busy {
    /// Chooses the kernel if it loads and is seen to take time. The trial also gets its first launch,
    /// which may load code and wait, out of the way. HIP has no portable form of a kernel to load.
    pub(crate) fn choose(vendor: &str, stream: Stream<'_>) -> Self {
        let Some(kernel) = (vendor == "cuda").then(load_kernel).flatten() else { return Self::HostFunction };
        let spins = kernel.start(stream, Duration::from_millis(200)) && !stream.is_idle();
        stream.finish();
        if spins { kernel } else { Self::HostFunction }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Kernel { .. } => "a spinning kernel",
            Self::HostFunction => "a host function",
        }
    }

    /// Queues the work, and tells whether the driver took it.
    pub(crate) fn start(&self, stream: Stream<'_>, duration: Duration) -> bool {
        let Self::Kernel { launch, function } = *self else {
            stream.run(move || thread::sleep(duration));
            return true;
        };
        let mut nanoseconds = duration.as_nanos() as u64;
        let mut parameters = [(&raw mut nanoseconds).cast()];
        // SAFETY: the stream is live, and the kernel takes one 64-bit value and touches no memory.
        unsafe {
            launch(function, 1, 1, 1, 1, 1, 1, 0, stream.raw().0, parameters.as_mut_ptr(), ptr::null_mut())
                == 0
        }
    }
}

/// Loads the kernel, and leaves device 0's context current on this thread for its launches.
fn load_kernel() -> Option<Busy> {
    let (mut context, mut module, mut function) = (0, 0, 0);
    // SAFETY: the driver is never unloaded, these are its functions' signatures, and each pointer is to
    // a live local or a C string.
    unsafe {
        let driver = ManuallyDrop::new(Library::new("libcuda.so.1").ok()?);
        let loaded = driver.get::<Retain>("cuDevicePrimaryCtxRetain").ok()?(&mut context, 0) == 0
            && driver.get::<SetCurrent>("cuCtxSetCurrent").ok()?(context) == 0
            && driver.get::<LoadModule>("cuModuleLoadData").ok()?(&mut module, SPIN.as_ptr()) == 0
            && driver.get::<GetFunction>("cuModuleGetFunction").ok()?(
                &mut function,
                module,
                c"spin".as_ptr(),
            ) == 0;
        loaded.then_some(Busy::Kernel { launch: *driver.get("cuLaunchKernel").ok()?, function })
    }
}
