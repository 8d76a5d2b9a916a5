//! What the CUDA and HIP backends share, which is nearly all: HIP copies the driver API's calls, types
//! and status codes under other names. [`VendorCalls`] is the rest.
//!
//! Neither a library nor a context is ever given back: the driver's threads and the program's memory
//! outlive any value of ours, and destroying a context would wait for the device.

mod context;
mod device;
mod driver;
mod extents;
mod graphs;
#[cfg(all(test, feature = "header-check"))]
pub(crate) mod header_check;
mod properties;
mod sources;
pub(crate) mod symbols;

use std::ffi::c_int;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

pub(crate) use self::context::Context;
use self::device::GpuDevice;
pub(crate) use self::driver::{Driver, text};
use self::symbols::{ContextHandle, DevicePtr, Event, Missing, Status, Stream, Vendor};
use crate::{Device, Error, ErrorKind, Result, host_function, loader};

/// What is known of a vendor before its library is loaded.
pub(crate) struct Profile {
    /// The prefix of its devices' names.
    pub(crate) name: &'static str,
    pub(crate) vendor: Vendor,
    /// Finds the functions that only this vendor has, or names the first that is missing.
    pub(crate) find: unsafe fn(&loader::Library) -> Result<Box<dyn VendorCalls>, Missing>,
    /// The attributes that hold the major and the minor compute capability.
    pub(crate) capability: [c_int; 2],
    pub(crate) maps_by_default: bool,
    pub(crate) captures_span_devices: bool,
    pub(crate) free_blocks_launches: bool,
    /// Whether a thread that blocks on an event keeps others from querying it.
    pub(crate) event_waits_block_queries: bool,
    /// Whether asking about an event reads the stream on which it was recorded, even a destroyed one.
    pub(crate) events_read_their_stream: bool,
    /// The first version whose import takes a descriptor in place of a pointer, not through one.
    pub(crate) descriptor_by_value_since: c_int,
    /// The first version that is known to unmap several adjacent mappings in one call.
    pub(crate) unmaps_runs_since: c_int,
    /// The kind of a status that the vendors do not share.
    pub(crate) classify: fn(Status) -> ErrorKind,
    pub(crate) format_version: fn(c_int) -> String,
    /// What to install, and the tool that lists its devices, for the advice in errors.
    pub(crate) product: &'static str,
    pub(crate) inspector: &'static str,
}

/// What a device's pages can be.
pub(crate) struct PageFeatures {
    pub(crate) exportable: bool,
    pub(crate) rdma_capable: bool,
    /// The type of handle that reaches other machines over NVLink, or 0.
    pub(crate) fabric_handles: c_int,
}

/// A copy between devices. Each end comes with its owner's context.
pub(crate) struct PeerCopy {
    pub(crate) to: (DevicePtr, ContextHandle),
    pub(crate) from: (DevicePtr, ContextHandle),
    pub(crate) bytes: usize,
}

/// The calls whose signatures differ between the vendors.
///
/// Where a method is `unsafe`, its handles are live, and its contexts came from [`Self::retain`].
pub(crate) trait VendorCalls: Send + Sync {
    /// The name and the description of a status, where the library has them.
    fn describe(&self, status: Status) -> [Option<String>; 2];

    /// Starts using a device, and gives what makes it current.
    fn retain(&self, driver: &Driver, ordinal: usize) -> Result<ContextHandle>;

    fn current(&self, context: &mut ContextHandle) -> Status;

    /// # Safety
    /// The context came from [`Self::retain`] or [`Self::current`].
    unsafe fn set_current(&self, context: ContextHandle) -> Status;

    /// Hides a status that we have dealt with from other users of the library on this thread.
    fn forget(&self, _status: Status) {}

    /// `None` if the device cannot map memory. `has` reads one of its attributes.
    fn page_features(&self, has: &dyn Fn(c_int) -> bool) -> Option<PageFeatures>;

    fn has_device_events(&self) -> bool;

    /// # Safety
    /// See the trait.
    unsafe fn record_device_event(&self, context: &Context, event: Event) -> Result<()>;

    /// Whether the thread's current context is a green one within `context`, and so has its own default stream.
    fn is_in_green_context(&self, _context: ContextHandle) -> bool {
        false
    }

    /// # Safety
    /// See the trait.
    unsafe fn stream_owner(&self, context: &Context, stream: Stream) -> Result<ContextHandle>;

    /// # Safety
    /// See the trait, and [`Device::copy`].
    unsafe fn copy_peer(&self, context: &Context, stream: Stream, copy: PeerCopy) -> Result<()>;

    /// # Safety
    /// See the trait.
    unsafe fn enable_peer_access(&self, context: &Context, owner: usize, peer: ContextHandle) -> Result<()>;
}

/// A loaded library with its devices. Its clones share them.
#[derive(Clone)]
pub(crate) struct Gpus {
    pub(crate) driver: Arc<Driver>,
    /// A lock for each device, since opening one takes long and must not hold up another.
    devices: Arc<[Mutex<Option<Arc<GpuDevice>>>]>,
}

impl Gpus {
    /// Loads the first of `paths` that the loader accepts.
    pub(crate) fn load(profile: &'static Profile, paths: &[&Path]) -> Result<Self> {
        host_function::refuse_inside("dlopen")?;
        let driver = Arc::new(Driver::load(profile, paths)?);
        Ok(Self { devices: (0..driver.device_count()).map(|_| Mutex::default()).collect(), driver })
    }

    pub(crate) fn open(&self, ordinal: usize) -> Result<Arc<dyn Device>> {
        host_function::refuse_inside("open")?;
        self.driver.check_ordinal("open", ordinal)?;
        let mut slot = self.devices[ordinal].lock().unwrap_or_else(PoisonError::into_inner);
        let device = match &mut *slot {
            Some(device) => device,
            empty => empty.insert(Arc::new(GpuDevice::open(self.driver.clone(), ordinal)?)),
        };
        Ok(device.clone())
    }
}

impl fmt::Debug for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} devices", self.devices.len())
    }
}

/// Implements [`Backend`](crate::Backend) for a public wrapper of [`Gpus`].
macro_rules! impl_backend {
    ($wrapper:ty) => {
        impl $crate::Backend for $wrapper {
            fn name(&self) -> &'static str {
                self.0.driver.profile.name
            }

            fn library(&self) -> Option<$crate::Library> {
                Some(self.0.driver.library.clone())
            }

            fn device_count(&self) -> usize {
                self.0.driver.device_count()
            }

            fn while_relaxed(&self, work: &mut dyn FnMut()) {
                self.0.driver.relaxed(work);
            }

            fn open(&self, ordinal: usize) -> $crate::Result<std::sync::Arc<dyn $crate::Device>> {
                self.0.open(ordinal)
            }
        }
    };
}
pub(crate) use impl_backend;

pub(crate) fn unsupported(call: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, call, message)
}
