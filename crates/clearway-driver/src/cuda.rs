//! The CUDA backend: NVIDIA's driver API, loaded at run time.
//!
//! It works in each device's primary context, so its streams and memory are those of the runtime API
//! and of PyTorch. Only what differs from HIP is here.

use std::ffi::{c_char, c_int, c_uint};
use std::path::Path;
use std::ptr;

use crate::gpu::symbols::*;
use crate::gpu::{
    Context, Driver, Gpus, PageFeatures, PeerCopy, Profile, VendorCalls, impl_backend, text, unsupported,
};
use crate::{ErrorKind, Result, loader};

const FILE: &str = "libcuda.so.1";

/// The backend named `cuda`. Its clones share the same devices.
#[derive(Debug, Clone)]
pub struct Cuda(Gpus);

impl Cuda {
    /// Loads and initializes `libcuda.so.1`, which creates no context.
    ///
    /// With no driver or no device, the error is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn load() -> Result<Self> {
        Self::load_from(FILE)
    }

    /// Whether the installed driver has events over a whole device. Asking does not initialize it.
    pub fn has_device_events() -> bool {
        // SAFETY: the file is trusted to be a CUDA driver.
        unsafe {
            loader::Library::open(&[Path::new(FILE)], PROFILE.product)
                .is_ok_and(|library| ContextEvents::find(&library, Vendor::Cuda).is_ok())
        }
    }

    /// Like [`Self::load`], from a given file. The file's code is run, and trusted to be a CUDA driver.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        Gpus::load(&PROFILE, &[path.as_ref()]).map(Self)
    }
}

impl_backend!(Cuda);

static PROFILE: Profile = Profile {
    name: "cuda",
    vendor: Vendor::Cuda,
    find,
    capability: [MAJOR, MINOR],
    maps_by_default: true,
    captures_span_devices: false,
    free_blocks_launches: true,
    event_waits_block_queries: false,
    events_read_their_stream: false,
    descriptor_by_value_since: 0,
    unmaps_runs_since: 0,
    classify,
    format_version: |version| format!("{}.{}", version / 1000, version % 1000 / 10),
    product: "NVIDIA's driver for CUDA 12 or later",
    inspector: "nvidia-smi",
};

constants! {
    DEINITIALIZED: Status = 4, CUDA_ERROR_DEINITIALIZED;
    STUB_LIBRARY: Status = 34, CUDA_ERROR_STUB_LIBRARY;
    NEEDS_NEWER_DRIVER: Status = 36, CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;
    NVLINK_UNCORRECTABLE: Status = 220, CUDA_ERROR_NVLINK_UNCORRECTABLE;
    CONTAINED: Status = 226, CUDA_ERROR_CONTAINED;
    CONTEXT_IS_DESTROYED: Status = 709, CUDA_ERROR_CONTEXT_IS_DESTROYED;
    HARDWARE_STACK_ERROR: Status = 714, CUDA_ERROR_HARDWARE_STACK_ERROR;
    TENSOR_MEMORY_LEAK: Status = 721, CUDA_ERROR_TENSOR_MEMORY_LEAK;
    NOT_PERMITTED: Status = 800, CUDA_ERROR_NOT_PERMITTED;
    DRIVER_MISMATCH: Status = 803, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    COMPAT_UNSUPPORTED: Status = 804, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE;
    MPS_CLIENT_TERMINATED: Status = 810, CUDA_ERROR_MPS_CLIENT_TERMINATED;
    EXTERNAL_DEVICE: Status = 911, CUDA_ERROR_EXTERNAL_DEVICE;

    MAJOR: Attribute = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    MINOR: Attribute = 76, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
    CAN_MAP: Attribute = 102, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    CAN_EXPORT: Attribute = 103, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    CAN_RDMA: Attribute = 110, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    HAS_FABRIC: Attribute = 128, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
    HANDLE_FABRIC: HandleType = 8, CU_MEM_HANDLE_TYPE_FABRIC;
}

table! {
    /// What every driver since CUDA 11 has.
    Contexts {
        fn error_name(Status, *mut *const c_char) -> Status = cuGetErrorName;
        fn error_text(Status, *mut *const c_char) -> Status = cuGetErrorString;
        fn retain(*mut ContextHandle, DeviceHandle) -> Status = cuDevicePrimaryCtxRetain;
        fn current(*mut ContextHandle) -> Status = cuCtxGetCurrent;
        fn set_current(ContextHandle) -> Status = cuCtxSetCurrent;
        fn enable_peer(ContextHandle, c_uint) -> Status = cuCtxEnablePeerAccess;
        fn stream_owner(Stream, *mut ContextHandle) -> Status = cuStreamGetCtx;
        fn copy_peer(DevicePtr, ContextHandle, DevicePtr, ContextHandle, usize, Stream) -> Status
            = cuMemcpyPeerAsync;
        fn copy_by_address(DevicePtr, DevicePtr, usize, Stream) -> Status = cuMemcpyAsync;
    }
}

table! {
    /// Events over a whole context, from CUDA 12.5.
    ContextEvents {
        fn record(ContextHandle, Event) -> Status = cuCtxRecordEvent;
    }
}

table! {
    /// The primary context behind a green one, from CUDA 12.5.
    GreenContexts {
        fn stream_owner(Stream, *mut ContextHandle, *mut GreenContext) -> Status = cuStreamGetCtx_v2;
    }
}

fn classify(status: Status) -> ErrorKind {
    match status {
        STUB_LIBRARY | NEEDS_NEWER_DRIVER | DRIVER_MISMATCH | COMPAT_UNSUPPORTED => ErrorKind::Unsupported,
        NOT_PERMITTED => ErrorKind::NotPermitted,
        DEINITIALIZED
        | NVLINK_UNCORRECTABLE
        | CONTAINED
        | CONTEXT_IS_DESTROYED
        | HARDWARE_STACK_ERROR..LAUNCH_FAILED
        | TENSOR_MEMORY_LEAK
        | MPS_CLIENT_TERMINATED
        | EXTERNAL_DEVICE => ErrorKind::Sticky,
        _ => ErrorKind::Other,
    }
}

struct Nvidia {
    contexts: Contexts,
    events: Result<ContextEvents, Missing>,
    green: Option<GreenContexts>,
}

/// # Safety
/// The library is a CUDA driver, and is never unloaded.
unsafe fn find(library: &loader::Library) -> Result<Box<dyn VendorCalls>, Missing> {
    // SAFETY: the caller vouches for the library.
    unsafe {
        Ok(Box::new(Nvidia {
            contexts: Contexts::find(library, Vendor::Cuda)?,
            events: ContextEvents::find(library, Vendor::Cuda),
            green: GreenContexts::find(library, Vendor::Cuda).ok(),
        }))
    }
}

impl VendorCalls for Nvidia {
    fn describe(&self, status: Status) -> [Option<String>; 2] {
        [self.contexts.error_name, self.contexts.error_text].map(|lookup| {
            let mut found = ptr::null();
            // SAFETY: the pointer is to a live local, which the driver sets to null or to a static C string.
            unsafe { if (lookup.pointer)(status, &mut found) == SUCCESS { text(found) } else { None } }
        })
    }

    fn retain(&self, driver: &Driver, ordinal: usize) -> Result<ContextHandle> {
        let (retain, mut context) = (self.contexts.retain, 0);
        let device = driver.device(retain.name, ordinal)?;
        // SAFETY: the pointer is to a live local.
        driver.call(retain, format_args!("opening cuda:{ordinal}"), |retain| unsafe {
            retain(&mut context, device)
        })?;
        Ok(context)
    }

    fn current(&self, context: &mut ContextHandle) -> Status {
        // SAFETY: it writes through a live reference.
        unsafe { (self.contexts.current.pointer)(context) }
    }

    unsafe fn set_current(&self, context: ContextHandle) -> Status {
        // SAFETY: the caller vouches for the context.
        unsafe { (self.contexts.set_current.pointer)(context) }
    }

    fn page_features(&self, has: &dyn Fn(c_int) -> bool) -> Option<PageFeatures> {
        has(CAN_MAP).then(|| PageFeatures {
            exportable: has(CAN_EXPORT),
            rdma_capable: has(CAN_RDMA),
            fabric_handles: if has(HAS_FABRIC) { HANDLE_FABRIC } else { 0 },
        })
    }

    fn has_device_events(&self) -> bool {
        self.events.is_ok()
    }

    unsafe fn record_device_event(&self, context: &Context, event: Event) -> Result<()> {
        let events = self.events.as_ref().map_err(|missing| {
            let symbol = missing.name;
            let advice = "Record an event on each stream, or update to CUDA 12.5";
            unsupported(symbol, format!("the driver has no {symbol}. {advice}"))
        })?;
        let what = format_args!("recording event {event:#x} over all streams");
        // SAFETY: the caller's handle is live, and the context is retained for good.
        context.call(events.record, what, |record| unsafe { record(context.raw, event) })
    }

    fn is_in_green_context(&self, context: ContextHandle) -> bool {
        let (mut current, mut primary, mut green) = (0, 0, 0);
        // SAFETY: the default stream is always live, and the pointers are to live locals.
        let mut ask =
            |table: &GreenContexts| unsafe { (table.stream_owner.pointer)(0, &mut primary, &mut green) };
        self.current(&mut current) == SUCCESS
            && ![0, context].contains(&current)
            && self.green.as_ref().map(&mut ask) == Some(SUCCESS)
            && primary == context
            && green != 0
    }

    unsafe fn stream_owner(&self, context: &Context, stream: Stream) -> Result<ContextHandle> {
        let (what, mut owner, mut green) = (format_args!("examining stream {stream:#x}"), 0, 0);
        // SAFETY: the caller's handle is live, and the pointers are to live locals.
        unsafe {
            match &self.green {
                Some(table) => {
                    context.call(table.stream_owner, what, |read| read(stream, &mut owner, &mut green))
                }
                None => context.call(self.contexts.stream_owner, what, |read| read(stream, &mut owner)),
            }
        }
        .map(|()| owner)
    }

    unsafe fn copy_peer(&self, context: &Context, stream: Stream, copy: PeerCopy) -> Result<()> {
        let PeerCopy { to, from, bytes } = copy;
        let what = format_args!("copying {bytes} bytes from {:#x} to {:#x}", from.0, to.0);
        let Contexts { copy_peer, copy_by_address, .. } = self.contexts;
        // SAFETY: the caller vouches for the stream, the contexts and the ranges.
        unsafe {
            // Only the copy that names the contexts reaches mapped memory without a grant, and no capture holds it.
            match context.capture_id(stream)? {
                None => context.call_across(SUCCESS, copy_peer, what, |copy| {
                    copy(to.0, to.1, from.0, from.1, bytes, stream)
                }),
                Some(_) => context
                    .call_across(SUCCESS, copy_by_address, what, |copy| copy(to.0, from.0, bytes, stream)),
            }
        }
    }

    unsafe fn enable_peer_access(&self, context: &Context, owner: usize, peer: ContextHandle) -> Result<()> {
        let (enable, what) = (self.contexts.enable_peer, format_args!("enabling access to cuda:{owner}"));
        // SAFETY: the caller vouches for the peer's context.
        context.call_across(PEER_ALREADY_ENABLED, enable, what, |enable| unsafe { enable(peer, 0) })
    }
}
