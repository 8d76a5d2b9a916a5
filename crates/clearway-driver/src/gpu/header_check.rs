//! Checks our declarations against the vendors' own headers, and our symbols against AMD's library.
//! NVIDIA's comes only with its driver. `scripts/check-headers` provides the files.

use std::mem::offset_of;
use std::path::Path;

use super::symbols::{self, *};
use crate::loader::headers::{Header, Type};
use crate::loader::{Library, Signature};
use crate::{c_types, cuda, hip};

/// A constant's names, and its value.
pub(crate) type Constant = (&'static [&'static str], i64);

const SHARED: &[&[Signature]] =
    &[Core::SIGNATURES, Mapping::SIGNATURES, Graphs::SIGNATURES, Ipc::SIGNATURES, PageSharing::SIGNATURES];

const TYPES: &[Type] = c_types! {
    Status = "CUresult" | "hipError_t";
    DeviceHandle = "CUdevice" | "hipDevice_t";
    DevicePtr = "CUdeviceptr" | "hipDeviceptr_t";
    PageHandle = "CUmemGenericAllocationHandle" | "hipMemGenericAllocationHandle_t";
    Stream = "CUstream" | "hipStream_t";
    Event = "CUevent" | "hipEvent_t";
    Graph = "CUgraph" | "hipGraph_t";
    GraphNode = "CUgraphNode" | "hipGraphNode_t";
    Executable = "CUgraphExec" | "hipGraphExec_t";
    ContextHandle = "CUcontext" | "size_t";
    GreenContext = "CUgreenCtx" | "size_t";
    Attribute = "CUdevice_attribute" | "hipDeviceAttribute_t";
    CaptureMode = "CUstreamCaptureMode" | "hipStreamCaptureMode";
    CaptureStatus = "CUstreamCaptureStatus" | "hipStreamCaptureStatus";
    CaptureId = "cuuint64_t" | "unsigned long long";
    GranularityOption = "CUmemAllocationGranularity_flags" | "hipMemAllocationGranularity_flags";
    HandleType = "CUmemAllocationHandleType" | "hipMemAllocationHandleType";
    HostFn = "CUhostFn" | "hipHostFn_t";
    Location = "CUmemLocation" | "hipMemLocation";
    PageProperties = "CUmemAllocationProp" | "hipMemAllocationProp";
    Access = "CUmemAccessDesc" | "hipMemAccessDesc";
    IpcHandle = "CUipcMemHandle" | "hipIpcMemHandle_t";
};

macro_rules! fields {
    ($($type:ident.$field:ident = $($c_name:literal)|+;)*) => {
        &[$((stringify!($type), offset_of!($type, $field), &[$($c_name),+])),*]
    };
}

/// Each field of ours, with its offset and its names in C.
const FIELDS: &[(&str, usize, &[&str])] = fields! {
    Location.kind = "type";
    Location.id = "id";
    Access.location = "location";
    Access.flags = "flags";
    PageProperties.kind = "type";
    PageProperties.handle_types = "requestedHandleTypes" | "requestedHandleType";
    PageProperties.location = "location";
    PageProperties.win32_metadata = "win32HandleMetaData";
    PageProperties.compression = "allocFlags.compressionType";
    PageProperties.rdma_capable = "allocFlags.gpuDirectRDMACapable";
    PageProperties.usage = "allocFlags.usage";
};

fn shared(vendor: Vendor, source: &str, own: &[Constant]) -> Header {
    Header::new(vendor, source)
        .types(TYPES)
        .claims(
            FIELDS.iter().map(|(of, at, field)| format!("offsetof({of}, {}) == {at}", vendor.pick(field))),
        )
        .constants(symbols::CONSTANTS.iter().chain(own).map(|(names, value)| (vendor.pick(names), *value)))
        .functions(SHARED)
}

#[test]
fn every_signature_layout_and_constant_matches_cuda_h() {
    // Only this view of the header declares each exported symbol under its own name, old versions too.
    shared(Vendor::Cuda, "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>", cuda::CONSTANTS)
        .functions(&[
            cuda::Contexts::SIGNATURES,
            cuda::ContextEvents::SIGNATURES,
            cuda::GreenContexts::SIGNATURES,
        ])
        .check("CUDA_INCLUDE_DIR");
}

#[test]
fn every_signature_layout_and_constant_matches_hip_runtime_api_h() {
    let source = "#include <hip/hip_runtime_api.h>\ntypedef hipMemcpyKind CopyKind; typedef const void *ConstDevicePtr;";
    shared(Vendor::Hip, source, hip::CONSTANTS)
        .functions(&[hip::Runtime::SIGNATURES])
        .check("HIP_INCLUDE_DIR");
}

#[test]
fn every_hip_symbol_resolves_in_the_real_library() {
    let path = std::env::var_os("HIP_LIBRARY").expect("set HIP_LIBRARY, or run scripts/check-headers");
    // SAFETY: it is AMD's library.
    unsafe {
        let library = Library::open(&[Path::new(&path)], "a ROCm that has it").unwrap();
        Core::find(&library, Vendor::Hip).unwrap();
        Mapping::find(&library, Vendor::Hip).unwrap();
        Graphs::find(&library, Vendor::Hip).unwrap();
        Ipc::find(&library, Vendor::Hip).unwrap();
        PageSharing::find(&library, Vendor::Hip).unwrap();
        hip::find(&library).unwrap();
    }
}
