//! The part of `cuda.h` that the backend uses, and the tables that find it in the driver.
//!
//! Types and functions keep the header's names, which lets `header_check` compile them against it.
#![allow(non_camel_case_types, non_snake_case, clippy::upper_case_acronyms)]

use std::ffi::{c_char, c_float, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

use libloading::Library;

pub(super) type CUresult = c_int;
pub(super) type CUdevice = c_int;
pub(super) type CUdeviceptr = u64;
// Handles are pointers that only the driver follows, and are passed exactly as integers of their size.
pub(super) type CUcontext = usize;
type CUstream = usize;
type CUevent = usize;
type CUmemGenericAllocationHandle = u64;
type CUdevice_attribute = c_int;
type CUstreamCaptureMode = c_int;
type CUmemAllocationGranularity_flags = c_int;
type CUhostFn = unsafe extern "C" fn(*mut c_void);

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct CUmemLocation {
    pub(super) r#type: c_int,
    pub(super) id: c_int,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct AllocFlags {
    pub(super) compressionType: c_uchar,
    pub(super) gpuDirectRDMACapable: c_uchar,
    pub(super) usage: c_ushort,
    pub(super) reserved: [c_uchar; 4],
}

#[repr(C)]
pub(super) struct CUmemAllocationProp {
    pub(super) r#type: c_int,
    pub(super) requestedHandleTypes: c_int,
    pub(super) location: CUmemLocation,
    pub(super) win32HandleMetaData: usize,
    pub(super) allocFlags: AllocFlags,
}

#[repr(C)]
pub(super) struct CUmemAccessDesc {
    pub(super) location: CUmemLocation,
    pub(super) flags: c_int,
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(super) const $name: $type = $value;)*

        #[cfg(all(test, feature = "header-check"))]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

constants! {
    CUDA_SUCCESS: CUresult = 0;
    CUDA_ERROR_INVALID_VALUE: CUresult = 1;
    CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;
    CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
    CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER: CUresult = 36;
    CUDA_ERROR_NO_DEVICE: CUresult = 100;
    CUDA_ERROR_INVALID_DEVICE: CUresult = 101;
    CUDA_ERROR_INVALID_CONTEXT: CUresult = 201;
    CUDA_ERROR_ALREADY_MAPPED: CUresult = 208;
    CUDA_ERROR_NOT_MAPPED: CUresult = 211;
    CUDA_ERROR_ECC_UNCORRECTABLE: CUresult = 214;
    CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: CUresult = 217;
    CUDA_ERROR_CONTAINED: CUresult = 226;
    CUDA_ERROR_INVALID_HANDLE: CUresult = 400;
    CUDA_ERROR_NOT_READY: CUresult = 600;
    CUDA_ERROR_ILLEGAL_ADDRESS: CUresult = 700;
    CUDA_ERROR_LAUNCH_TIMEOUT: CUresult = 702;
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: CUresult = 704;
    CUDA_ERROR_ASSERT: CUresult = 710;
    CUDA_ERROR_HARDWARE_STACK_ERROR: CUresult = 714;
    CUDA_ERROR_LAUNCH_FAILED: CUresult = 719;
    CUDA_ERROR_TENSOR_MEMORY_LEAK: CUresult = 721;
    CUDA_ERROR_NOT_PERMITTED: CUresult = 800;
    CUDA_ERROR_NOT_SUPPORTED: CUresult = 801;
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: CUresult = 803;
    CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE: CUresult = 804;
    CUDA_ERROR_MPS_CLIENT_TERMINATED: CUresult = 810;
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: CUresult = 900;
    CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD: CUresult = 908;
    CUDA_ERROR_EXTERNAL_DEVICE: CUresult = 911;

    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: c_int = 103;
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_int = 110;
    CU_STREAM_NON_BLOCKING: c_uint = 1;
    CU_STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
    CU_EVENT_DISABLE_TIMING: c_uint = 2;
    CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
    CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_int = 1;
    CU_MEM_LOCATION_TYPE_DEVICE: c_int = 1;
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_int = 3;
    CU_MEM_ALLOC_GRANULARITY_RECOMMENDED: c_int = 1;
}

/// Declares functions that are needed together, and so are found together or not at all.
macro_rules! table {
    ($(#[$doc:meta])* $table:ident { $(fn $name:ident($($parameter:ty),*);)* }) => {
        $(#[$doc])*
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> CUresult,)*
        }

        impl $table {
            /// Finds every function, or names the first that is missing.
            ///
            /// # Safety
            /// The library is a CUDA driver, and stays loaded for as long as the table is used.
            pub(super) unsafe fn find(library: &Library) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: in a CUDA driver, this name has this signature.
                    $name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,
                )*})
            }

            #[cfg(all(test, feature = "header-check"))]
            pub(super) const SIGNATURES: &[(&str, &[&str])] =
                &[$((stringify!($name), &[$(stringify!($parameter)),*])),*];
        }
    };
}

table! {
    /// What every driver since CUDA 11 has.
    Core {
        fn cuInit(c_uint);
        fn cuGetErrorName(CUresult, *mut *const c_char);
        fn cuGetErrorString(CUresult, *mut *const c_char);
        fn cuDeviceGetCount(*mut c_int);
        fn cuDeviceGet(*mut CUdevice, c_int);
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice);
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        fn cuDeviceTotalMem_v2(*mut usize, CUdevice);
        fn cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        fn cuCtxGetCurrent(*mut CUcontext);
        fn cuCtxSetCurrent(CUcontext);
        fn cuCtxSynchronize();
        fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
        fn cuCtxEnablePeerAccess(CUcontext, c_uint);
        fn cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
        fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
        fn cuStreamDestroy_v2(CUstream);
        fn cuStreamGetCtx(CUstream, *mut CUcontext);
        fn cuStreamGetFlags(CUstream, *mut c_uint);
        fn cuStreamGetPriority(CUstream, *mut c_int);
        fn cuStreamQuery(CUstream);
        fn cuStreamWaitEvent(CUstream, CUevent, c_uint);
        fn cuLaunchHostFunc(CUstream, CUhostFn, *mut c_void);
        fn cuEventCreate(*mut CUevent, c_uint);
        fn cuEventDestroy_v2(CUevent);
        fn cuEventRecord(CUevent, CUstream);
        fn cuEventQuery(CUevent);
        fn cuEventSynchronize(CUevent);
        fn cuEventElapsedTime(*mut c_float, CUevent, CUevent);
        fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
        fn cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
        fn cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
        fn cuMemGetInfo_v2(*mut usize, *mut usize);
        fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
        fn cuMemFree_v2(CUdeviceptr);
        fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        fn cuMemFreeHost(*mut c_void);
    }
}

table! {
    /// Virtual memory management.
    Mapping {
        fn cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags);
        fn cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong);
        fn cuMemAddressFree(CUdeviceptr, usize);
        fn cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, c_ulonglong);
        fn cuMemRelease(CUmemGenericAllocationHandle);
        fn cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong);
        fn cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
        fn cuMemUnmap(CUdeviceptr, usize);
    }
}

table! {
    /// Events over a whole context, from CUDA 12.5.
    ContextEvents {
        fn cuCtxRecordEvent(CUcontext, CUevent);
    }
}
