//! What every suite needs of a runtime: one to test, on the host or on a stand-in, and ways to look at it.

use std::path::Path;

use clearway::{Backend, Builder, Category, Device, Runtime, Stream};

use crate::{BlasStandIn, DnnStandIn, Gate, NcclStandIn, PATIENCE, StandIn, Switches};

/// A stand-in for the backend, or `None` for the host. Its streams share no queues, so that a gate holds only the
/// stream that it is on.
pub fn driver_for(backend: Backend, devices: usize) -> Option<StandIn> {
    let switches = Switches { devices, shared_queues: false, ..Switches::default() };
    match backend {
        Backend::Host => None,
        Backend::Cuda => Some(StandIn::with(switches)),
        _ => Some(StandIn::hip_with(switches)),
    }
}

/// A runtime on the stand-in, or else on two host devices. It has no tuning file, and no deadline that a slow
/// machine could miss.
pub fn builder_on(driver: Option<&StandIn>) -> Builder {
    let builder = Runtime::builder().tuning_file(None).oom_wait(PATIENCE).tuning_time(PATIENCE);
    match driver {
        Some(driver) => builder.driver(driver.backend()),
        None => builder.backend(Backend::Host).host_devices(2),
    }
}

/// Holds all later work on the stream until the gate opens.
pub fn hold(stream: &Stream) -> Gate {
    let gate = Gate::new();
    let wait = gate.host_function();
    stream.run((), |()| wait()).expect("queueing the gate");
    gate
}

/// What the ledger has under workspaces.
pub fn workspace_bytes(device: &Device) -> u64 {
    device.ledger().expect("the ledger").categories.get(&Category::Workspace).copied().unwrap_or(0)
}

/// The libraries' calls that were counted as waits, with their counts.
pub fn library_waits(device: &Device) -> Vec<(&'static str, u64)> {
    device.library_waits().iter().map(|wait| (wait.call, wait.count)).collect()
}

/// A stand-in for vendor libraries. The driver's has the solvers.
pub trait StandsIn {
    /// The libraries whose interfaces it has, each for its own vendor.
    const LIBRARIES: &[&str];

    /// Its file.
    fn file(&self) -> &Path;

    /// Has the device load it in place of those libraries.
    fn serve(&self, device: &Device) {
        for name in Self::LIBRARIES {
            // SAFETY: it is our own library, and a device asks only for its own vendor's.
            unsafe { device.interop().use_library_file(name, self.file()) };
        }
    }
}

macro_rules! stands_in {
    ($($kind:ty: $libraries:expr;)*) => {$(
        impl StandsIn for $kind {
            const LIBRARIES: &[&str] = &$libraries;

            fn file(&self) -> &Path {
                self.path()
            }
        }
    )*};
}

stands_in! {
    StandIn: ["cuSOLVER", "hipSOLVER", "MAGMA"];
    BlasStandIn: ["cuBLAS", "cuBLASLt", "hipBLAS", "hipBLASLt"];
    DnnStandIn: ["cuDNN", "MIOpen"];
    NcclStandIn: ["NCCL", "RCCL"];
}
