//! The part of the two vendors' headers that is the same but for its names, and the tables that find
//! it in a library. Wherever two names are given, CUDA's comes first.
//!
//! Each type here stands for one C type of each vendor, which `header_check` lists and verifies.

use std::ffi::{c_char, c_float, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

pub(crate) use crate::loader::{Function, Missing, Vendor};
pub(crate) use crate::{IpcHandle, table};

pub(crate) type Status = c_int;
pub(crate) type DeviceHandle = c_int;
// These are pointers that only the driver follows, and are passed exactly as integers of their size.
pub(crate) type DevicePtr = u64;
pub(crate) type PageHandle = u64;
pub(crate) type Stream = usize;
pub(crate) type Event = usize;
pub(crate) type Graph = usize;
pub(crate) type GraphNode = usize;
pub(crate) type Executable = usize;
/// CUDA's context, or HIP's device ordinal.
pub(crate) type ContextHandle = usize;
pub(crate) type GreenContext = usize;
pub(crate) type Attribute = c_int;
pub(crate) type CaptureMode = c_int;
pub(crate) type CaptureStatus = c_int;
pub(crate) type CaptureId = u64;
pub(crate) type GranularityOption = c_int;
pub(crate) type HandleType = c_int;
pub(crate) type HostFn = unsafe extern "C" fn(*mut c_void);

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub(crate) kind: c_int,
    pub(crate) id: c_int,
}

impl Location {
    pub(crate) fn of_device(ordinal: usize) -> Self {
        Self { kind: LOCATION_DEVICE, id: ordinal as c_int }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct PageProperties {
    pub(crate) kind: c_int,
    pub(crate) handle_types: c_int,
    pub(crate) location: Location,
    pub(crate) win32_metadata: usize,
    pub(crate) compression: c_uchar,
    pub(crate) rdma_capable: c_uchar,
    pub(crate) usage: c_ushort,
    /// Padding in HIP.
    pub(crate) reserved: [c_uchar; 4],
}

#[repr(C)]
pub(crate) struct Access {
    pub(crate) location: Location,
    pub(crate) flags: c_int,
}

/// Declares constants, each with its names in the headers.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal, $($c_name:ident)|+;)*) => {
        $(pub(crate) const $name: $type = $value;)*

        #[cfg(all(test, feature = "header-check"))]
        pub(crate) const CONSTANTS: &[$crate::gpu::header_check::Constant] =
            &[$((&[$(stringify!($c_name)),+], $name as i64)),*];
    };
}
pub(crate) use constants;

constants! {
    SUCCESS: Status = 0, CUDA_SUCCESS | hipSuccess;
    INVALID_VALUE: Status = 1, CUDA_ERROR_INVALID_VALUE | hipErrorInvalidValue;
    OUT_OF_MEMORY: Status = 2, CUDA_ERROR_OUT_OF_MEMORY | hipErrorOutOfMemory;
    NO_DEVICE: Status = 100, CUDA_ERROR_NO_DEVICE | hipErrorNoDevice;
    INVALID_DEVICE: Status = 101, CUDA_ERROR_INVALID_DEVICE | hipErrorInvalidDevice;
    INVALID_CONTEXT: Status = 201, CUDA_ERROR_INVALID_CONTEXT | hipErrorInvalidContext;
    ALREADY_MAPPED: Status = 208, CUDA_ERROR_ALREADY_MAPPED | hipErrorAlreadyMapped;
    NOT_MAPPED: Status = 211, CUDA_ERROR_NOT_MAPPED | hipErrorNotMapped;
    ECC_UNCORRECTABLE: Status = 214, CUDA_ERROR_ECC_UNCORRECTABLE | hipErrorECCNotCorrectable;
    PEER_ACCESS_UNSUPPORTED: Status = 217, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED | hipErrorPeerAccessUnsupported;
    INVALID_HANDLE: Status = 400, CUDA_ERROR_INVALID_HANDLE | hipErrorInvalidHandle;
    ILLEGAL_STATE: Status = 401, CUDA_ERROR_ILLEGAL_STATE | hipErrorIllegalState;
    NOT_READY: Status = 600, CUDA_ERROR_NOT_READY | hipErrorNotReady;
    ILLEGAL_ADDRESS: Status = 700, CUDA_ERROR_ILLEGAL_ADDRESS | hipErrorIllegalAddress;
    LAUNCH_TIMEOUT: Status = 702, CUDA_ERROR_LAUNCH_TIMEOUT | hipErrorLaunchTimeOut;
    PEER_ALREADY_ENABLED: Status = 704,
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED | hipErrorPeerAccessAlreadyEnabled;
    ASSERT: Status = 710, CUDA_ERROR_ASSERT | hipErrorAssert;
    LAUNCH_FAILED: Status = 719, CUDA_ERROR_LAUNCH_FAILED | hipErrorLaunchFailure;
    NOT_SUPPORTED: Status = 801, CUDA_ERROR_NOT_SUPPORTED | hipErrorNotSupported;
    CAPTURE_UNSUPPORTED: Status = 900,
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED | hipErrorStreamCaptureUnsupported;
    CAPTURE_INVALIDATED: Status = 901,
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED | hipErrorStreamCaptureInvalidated;
    CAPTURE_UNJOINED: Status = 904, CUDA_ERROR_STREAM_CAPTURE_UNJOINED | hipErrorStreamCaptureUnjoined;
    CAPTURE_IMPLICIT: Status = 906, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT | hipErrorStreamCaptureImplicit;
    CAPTURE_WRONG_THREAD: Status = 908,
        CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD | hipErrorStreamCaptureWrongThread;

    STREAM_NON_BLOCKING: c_uint = 1, CU_STREAM_NON_BLOCKING | hipStreamNonBlocking;
    CAPTURE_RELAXED: CaptureMode = 2, CU_STREAM_CAPTURE_MODE_RELAXED | hipStreamCaptureModeRelaxed;
    NOT_CAPTURING: CaptureStatus = 0, CU_STREAM_CAPTURE_STATUS_NONE | hipStreamCaptureStatusNone;
    CAPTURING: CaptureStatus = 1, CU_STREAM_CAPTURE_STATUS_ACTIVE | hipStreamCaptureStatusActive;
    EVENT_DISABLE_TIMING: c_uint = 2, CU_EVENT_DISABLE_TIMING | hipEventDisableTiming;
    PINNED_PORTABLE: c_uint = 1, CU_MEMHOSTALLOC_PORTABLE | hipHostMallocPortable;
    IPC_LAZY_PEERS: c_uint = 1, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS | hipIpcMemLazyEnablePeerAccess;
    PAGE_PINNED: c_int = 1, CU_MEM_ALLOCATION_TYPE_PINNED | hipMemAllocationTypePinned;
    HANDLE_DESCRIPTOR: HandleType = 1,
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | hipMemHandleTypePosixFileDescriptor;
    LOCATION_DEVICE: c_int = 1, CU_MEM_LOCATION_TYPE_DEVICE | hipMemLocationTypeDevice;
    READ_WRITE: c_int = 3, CU_MEM_ACCESS_FLAGS_PROT_READWRITE | hipMemAccessFlagsProtReadWrite;
    RECOMMENDED: c_int = 1, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED | hipMemAllocationGranularityRecommended;
}

table! {
    /// What every library since CUDA 11 and ROCm 6 has.
    Core {
        fn init(c_uint) -> Status = cuInit | hipInit;
        fn version(*mut c_int) -> Status = cuDriverGetVersion | hipRuntimeGetVersion;
        fn device_count(*mut c_int) -> Status = cuDeviceGetCount | hipGetDeviceCount;
        fn device(*mut DeviceHandle, c_int) -> Status = cuDeviceGet | hipDeviceGet;
        fn device_name(*mut c_char, c_int, DeviceHandle) -> Status = cuDeviceGetName | hipDeviceGetName;
        fn attribute(*mut c_int, Attribute, DeviceHandle) -> Status
            = cuDeviceGetAttribute | hipDeviceGetAttribute;
        fn total_memory(*mut usize, DeviceHandle) -> Status = cuDeviceTotalMem_v2 | hipDeviceTotalMem;
        fn can_access_peer(*mut c_int, DeviceHandle, DeviceHandle) -> Status
            = cuDeviceCanAccessPeer | hipDeviceCanAccessPeer;
        fn synchronize() -> Status = cuCtxSynchronize | hipDeviceSynchronize;
        fn priorities(*mut c_int, *mut c_int) -> Status
            = cuCtxGetStreamPriorityRange | hipDeviceGetStreamPriorityRange;
        fn exchange_capture_mode(*mut CaptureMode) -> Status
            = cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode;
        fn create_stream(*mut Stream, c_uint, c_int) -> Status
            = cuStreamCreateWithPriority | hipStreamCreateWithPriority;
        fn destroy_stream(Stream) -> Status = cuStreamDestroy_v2 | hipStreamDestroy;
        fn stream_flags(Stream, *mut c_uint) -> Status = cuStreamGetFlags | hipStreamGetFlags;
        fn stream_priority(Stream, *mut c_int) -> Status = cuStreamGetPriority | hipStreamGetPriority;
        fn query_stream(Stream) -> Status = cuStreamQuery | hipStreamQuery;
        fn stream_wait_event(Stream, Event, c_uint) -> Status = cuStreamWaitEvent | hipStreamWaitEvent;
        fn launch_host_function(Stream, HostFn, *mut c_void) -> Status = cuLaunchHostFunc | hipLaunchHostFunc;
        fn create_event(*mut Event, c_uint) -> Status = cuEventCreate | hipEventCreateWithFlags;
        fn destroy_event(Event) -> Status = cuEventDestroy_v2 | hipEventDestroy;
        fn record_event(Event, Stream) -> Status = cuEventRecord | hipEventRecord;
        fn query_event(Event) -> Status = cuEventQuery | hipEventQuery;
        fn wait_event(Event) -> Status = cuEventSynchronize | hipEventSynchronize;
        fn elapsed(*mut c_float, Event, Event) -> Status = cuEventElapsedTime | hipEventElapsedTime;
        fn copy_to_device(DevicePtr, *const c_void, usize, Stream) -> Status
            = cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync;
        fn copy_to_host(*mut c_void, DevicePtr, usize, Stream) -> Status
            = cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync;
        fn copy_within(DevicePtr, DevicePtr, usize, Stream) -> Status
            = cuMemcpyDtoDAsync_v2 | hipMemcpyDtoDAsync;
        fn memset(DevicePtr, c_uchar, usize, Stream) -> Status = cuMemsetD8Async | hipMemsetD8Async;
        fn memory_info(*mut usize, *mut usize) -> Status = cuMemGetInfo_v2 | hipMemGetInfo;
        fn allocate(*mut DevicePtr, usize) -> Status = cuMemAlloc_v2 | hipMalloc;
        fn free(DevicePtr) -> Status = cuMemFree_v2 | hipFree;
        fn allocate_pinned(*mut *mut c_void, usize, c_uint) -> Status = cuMemHostAlloc | hipHostMalloc;
        fn free_pinned(*mut c_void) -> Status = cuMemFreeHost | hipHostFree;
    }
}

table! {
    /// Virtual memory management.
    Mapping {
        fn granularity(*mut usize, *const PageProperties, GranularityOption) -> Status
            = cuMemGetAllocationGranularity | hipMemGetAllocationGranularity;
        fn reserve(*mut DevicePtr, usize, usize, DevicePtr, c_ulonglong) -> Status
            = cuMemAddressReserve | hipMemAddressReserve;
        fn free_addresses(DevicePtr, usize) -> Status = cuMemAddressFree | hipMemAddressFree;
        fn create(*mut PageHandle, usize, *const PageProperties, c_ulonglong) -> Status
            = cuMemCreate | hipMemCreate;
        fn release(PageHandle) -> Status = cuMemRelease | hipMemRelease;
        fn map(DevicePtr, usize, usize, PageHandle, c_ulonglong) -> Status = cuMemMap | hipMemMap;
        fn set_access(DevicePtr, usize, *const Access, usize) -> Status = cuMemSetAccess | hipMemSetAccess;
        fn unmap(DevicePtr, usize) -> Status = cuMemUnmap | hipMemUnmap;
    }
}

table! {
    /// Stream capture and graphs.
    Graphs {
        fn begin(Stream, CaptureMode) -> Status = cuStreamBeginCapture_v2 | hipStreamBeginCapture;
        fn end(Stream, *mut Graph) -> Status = cuStreamEndCapture | hipStreamEndCapture;
        fn capture_info(Stream, *mut CaptureStatus, *mut CaptureId, *mut Graph, *mut *const GraphNode, *mut usize)
            -> Status = cuStreamGetCaptureInfo_v2 | hipStreamGetCaptureInfo_v2;
        fn instantiate(*mut Executable, Graph, c_ulonglong) -> Status
            = cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags;
        fn destroy(Graph) -> Status = cuGraphDestroy | hipGraphDestroy;
        fn launch(Executable, Stream) -> Status = cuGraphLaunch | hipGraphLaunch;
        fn destroy_executable(Executable) -> Status = cuGraphExecDestroy | hipGraphExecDestroy;
    }
}

table! {
    /// Sharing plain allocations between processes.
    Ipc {
        fn export(*mut IpcHandle, DevicePtr) -> Status = cuIpcGetMemHandle | hipIpcGetMemHandle;
        fn import(*mut DevicePtr, IpcHandle, c_uint) -> Status = cuIpcOpenMemHandle_v2 | hipIpcOpenMemHandle;
        fn close(DevicePtr) -> Status = cuIpcCloseMemHandle | hipIpcCloseMemHandle;
    }
}

table! {
    /// Sharing pages between processes.
    PageSharing {
        fn export(*mut c_void, PageHandle, HandleType, c_ulonglong) -> Status
            = cuMemExportToShareableHandle | hipMemExportToShareableHandle;
        fn import(*mut PageHandle, *mut c_void, HandleType) -> Status
            = cuMemImportFromShareableHandle | hipMemImportFromShareableHandle;
    }
}
