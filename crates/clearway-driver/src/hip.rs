//! The HIP backend: AMD's runtime, loaded at run time.
//!
//! HIP has a current device for each thread where CUDA has a current context, so a device's ordinal
//! serves as its context. Only what differs from CUDA is here.

use std::ffi::{c_char, c_int, c_uint};
use std::path::Path;

use crate::gpu::symbols::*;
use crate::gpu::{
    Context, Driver, Gpus, PageFeatures, PeerCopy, Profile, VendorCalls, impl_backend, text, unsupported,
};
use crate::{ErrorKind, Result, loader};

/// The backend named `hip`. Its clones share the same devices.
#[derive(Debug, Clone)]
pub struct Hip(Gpus);

impl Hip {
    /// Initializes the one of `libamdhip64.so.7`, `.so.6` and `.so` that is loaded, or else the first that is found.
    ///
    /// With no library or no device, the error is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn load() -> Result<Self> {
        Self::load_first(&["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"].map(Path::new))
    }

    /// Like [`Self::load`], from a given file. The file's code is run, and trusted to be a HIP runtime.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_first(&[path.as_ref()])
    }

    fn load_first(paths: &[&Path]) -> Result<Self> {
        Gpus::load(&PROFILE, paths).map(Self)
    }
}

impl_backend!(Hip);

static PROFILE: Profile = Profile {
    name: "hip",
    vendor: Vendor::Hip,
    find,
    capability: [MAJOR, MINOR],
    // AMD calls the mapping calls beta, and they have lost data on some targets.
    maps_by_default: false,
    captures_span_devices: true,
    free_blocks_launches: false,
    event_waits_block_queries: true,
    events_read_their_stream: true,
    // ROCm 7.1 changed this, and kept the symbol and its signature.
    descriptor_by_value_since: 70_100_000,
    // ROCm 6 takes the range, and releases only its first page.
    unmaps_runs_since: 70_100_000,
    classify: |status| match status {
        INVALID_DEVICE_POINTER => ErrorKind::Invalid,
        INSUFFICIENT_DRIVER => ErrorKind::Unsupported,
        _ => ErrorKind::Other,
    },
    format_version: |version| {
        format!("{}.{}.{}", version / 10_000_000, version / 100_000 % 100, version % 100_000)
    },
    product: "ROCm 6 or later",
    inspector: "rocminfo",
};

constants! {
    INVALID_DEVICE_POINTER: Status = 17, hipErrorInvalidDevicePointer;
    INSUFFICIENT_DRIVER: Status = 35, hipErrorInsufficientDriver;
    MAJOR: Attribute = 23, hipDeviceAttributeComputeCapabilityMajor;
    MINOR: Attribute = 61, hipDeviceAttributeComputeCapabilityMinor;
    CAN_MAP: Attribute = 89, hipDeviceAttributeVirtualMemoryManagementSupported;
    COPY_BY_ADDRESS: CopyKind = 4, hipMemcpyDefault;
}

table! {
    /// What every runtime since ROCm 6 has.
    Runtime {
        fn error_name(Status) -> *const c_char = hipGetErrorName;
        fn error_text(Status) -> *const c_char = hipGetErrorString;
        fn peek_last_error() -> Status = hipPeekAtLastError;
        fn take_last_error() -> Status = hipGetLastError;
        fn current(*mut c_int) -> Status = hipGetDevice;
        fn set_current(c_int) -> Status = hipSetDevice;
        fn enable_peer(c_int, c_uint) -> Status = hipDeviceEnablePeerAccess;
        fn stream_owner(Stream, *mut DeviceHandle) -> Status = hipStreamGetDevice;
        fn copy(DevicePtr, ConstDevicePtr, usize, CopyKind, Stream) -> Status = hipMemcpyAsync;
    }
}

/// A [`DevicePtr`] that the header marks as only read.
type ConstDevicePtr = DevicePtr;
type CopyKind = c_uint;

/// # Safety
/// The library is a HIP runtime, and is never unloaded.
pub(crate) unsafe fn find(library: &loader::Library) -> Result<Box<dyn VendorCalls>, Missing> {
    // SAFETY: the caller vouches for the library.
    unsafe {
        // ROCm 5 has all of our other symbols, with other layouts and constants. This one came with 6.0.
        library.function::<unsafe extern "C" fn()>("hipGetDevicePropertiesR0600")?;
        Ok(Box::new(Runtime::find(library, Vendor::Hip)?))
    }
}

impl VendorCalls for Runtime {
    fn describe(&self, status: Status) -> [Option<String>; 2] {
        // SAFETY: both take any status, and give null or a static C string.
        [self.error_name, self.error_text].map(|lookup| unsafe { text((lookup.pointer)(status)) })
    }

    fn retain(&self, _: &Driver, ordinal: usize) -> Result<ContextHandle> {
        Ok(ordinal)
    }

    fn current(&self, context: &mut ContextHandle) -> Status {
        let mut ordinal = 0;
        // SAFETY: the pointer is to a live local.
        let status = unsafe { (self.current.pointer)(&mut ordinal) };
        *context = ordinal as ContextHandle;
        status
    }

    unsafe fn set_current(&self, context: ContextHandle) -> Status {
        // SAFETY: it takes no pointer.
        unsafe { (self.set_current.pointer)(context as c_int) }
    }

    /// HIP keeps a thread's last error, and PyTorch would blame ours on its next kernel launch.
    fn forget(&self, status: Status) {
        // SAFETY: neither takes an argument.
        unsafe {
            if (self.peek_last_error.pointer)() == status {
                (self.take_last_error.pointer)();
            }
        }
    }

    fn page_features(&self, has: &dyn Fn(c_int) -> bool) -> Option<PageFeatures> {
        has(CAN_MAP).then_some(PageFeatures { exportable: true, rdma_capable: false, fabric_handles: 0 })
    }

    fn has_device_events(&self) -> bool {
        false
    }

    unsafe fn record_device_event(&self, context: &Context, _: Event) -> Result<()> {
        let message = format!("HIP has no event over all of {context}. Record an event on each stream");
        Err(unsupported("record_device_event", message))
    }

    unsafe fn stream_owner(&self, context: &Context, stream: Stream) -> Result<ContextHandle> {
        let (what, mut ordinal) = (format_args!("examining stream {stream:#x}"), 0);
        // SAFETY: the caller's handle is live, and the pointer is to a live local.
        context.call(self.stream_owner, what, |read| unsafe { read(stream, &mut ordinal) })?;
        Ok(ordinal as ContextHandle)
    }

    unsafe fn copy_peer(&self, context: &Context, stream: Stream, copy: PeerCopy) -> Result<()> {
        let PeerCopy { to: (to, destination), from: (from, source), bytes } = copy;
        let what = format_args!(
            "copying {bytes} bytes from {from:#x} of hip:{source} to {to:#x} of hip:{destination}"
        );
        // `hipMemcpyPeerAsync` makes the same copy, but on a capturing stream it runs at once and is not recorded.
        // SAFETY: the caller vouches for the stream and the ranges.
        context.call_across(SUCCESS, self.copy, what, |copy| unsafe {
            copy(to, from, bytes, COPY_BY_ADDRESS, stream)
        })
    }

    unsafe fn enable_peer_access(&self, context: &Context, owner: usize, _: ContextHandle) -> Result<()> {
        let what = format_args!("enabling access to hip:{owner}");
        // SAFETY: it takes no pointer.
        context.call_across(PEER_ALREADY_ENABLED, self.enable_peer, what, |enable| unsafe {
            enable(owner as c_int, 0)
        })
    }
}
