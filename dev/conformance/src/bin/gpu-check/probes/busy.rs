//! Keeps device 0 busy for a set time: with a spinning kernel if it can, else with a host function.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use clearway_conformance::{Rig, Stream};
use clearway_driver::Backend;

use super::raw::Raw;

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

#[rustfmt::skip]
type Launch = unsafe extern "C" fn(
    usize, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, usize, *mut *mut c_void, *mut *mut c_void,
) -> c_int;

/// A way to keep a stream of one device busy.
#[derive(Clone, Copy)]
pub(super) enum Busy {
    Kernel { launch: Launch, function: usize },
    HostFunction,
}

/// Dropping it ends a host function early. A kernel runs its time.
pub(super) struct Work {
    _held: Sender<()>,
}

impl Busy {
    /// Chooses the kernel if it loads and is seen to take time. The trial also gets its first launch,
    /// which may load code and wait, out of the way. HIP has no portable form of a kernel to load.
    pub(super) fn choose(backend: &dyn Backend, rig: &Rig) -> Self {
        let kernel = (backend.name() == "cuda").then(|| load_kernel(&Raw::of(backend), rig)).flatten();
        let Some(kernel) = kernel else { return Self::HostFunction };
        let stream = rig.stream();
        kernel.start(rig, stream, Duration::from_millis(100));
        let spins = !stream.is_idle();
        stream.finish();
        if spins { kernel } else { Self::HostFunction }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Kernel { .. } => "a spinning kernel",
            Self::HostFunction => "a host function",
        }
    }

    /// Queues the work.
    pub(super) fn start(self, rig: &Rig, stream: Stream<'_>, duration: Duration) -> Work {
        let (held, released) = mpsc::channel();
        if let Self::Kernel { launch, function } = self {
            let (mut nanoseconds, mut status, raw) = (duration.as_nanos() as u64, 0, stream.raw().0);
            let mut parameters = [(&raw mut nanoseconds).cast()];
            // SAFETY: the stream is live, and the kernel takes one 64-bit value and touches no memory.
            let mut queue = || unsafe {
                status = launch(function, 1, 1, 1, 1, 1, 1, 0, raw, parameters.as_mut_ptr(), ptr::null_mut());
            };
            rig.device.while_current(&mut queue).unwrap();
            assert_eq!(status, 0, "the kernel could not be launched");
        } else {
            stream.run(move || _ = released.recv_timeout(duration));
        }
        Work { _held: held }
    }
}

fn load_kernel(raw: &Raw, rig: &Rig) -> Option<Busy> {
    let (mut module, mut function) = (0usize, 0usize);
    let [to_module, to_function] = [&raw mut module, &raw mut function].map(<*mut usize>::expose_provenance);
    let [code, name] = [SPIN, c"spin"].map(|text| text.as_ptr().expose_provenance());
    // SAFETY: these are the functions' parameters, and each pointer is to a live local or a C string.
    unsafe {
        let loaded = raw.call(rig, ["cuModuleLoadData"; 2], [to_module, code, 0]) == 0
            && raw.call(rig, ["cuModuleGetFunction"; 2], [to_function, module, name]) == 0;
        loaded.then(|| Busy::Kernel { launch: raw.function(["cuLaunchKernel"; 2]), function })
    }
}
