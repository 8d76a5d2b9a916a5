//! Checks our declarations against the vendors' own headers, and our symbols against AMD's library.
//! NVIDIA's comes only with its driver. `scripts/check-headers` provides the files.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::symbols::{self, *};
use crate::{cuda, hip};

/// A constant's names, and its value.
pub(crate) type Constant = (&'static [&'static str], i64);
/// A function's names, parameters and result.
pub(crate) type Signature = (&'static [&'static str], &'static [&'static str], &'static str);

const SHARED: &[&[Signature]] =
    &[Core::SIGNATURES, Mapping::SIGNATURES, Graphs::SIGNATURES, Ipc::SIGNATURES, PageSharing::SIGNATURES];

macro_rules! types {
    ($($ours:ident = $cuda:literal | $hip:literal;)*) => {
        &[$((stringify!($ours), size_of::<$ours>(), [$cuda, $hip])),*]
    };
}

/// Each of our types, with its size and the C type that it stands for.
const TYPES: &[(&str, usize, [&str; 2])] = types! {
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

/// Rust's name for each C type that has another.
const PRELUDE: &str = "
#include <stddef.h>
typedef void c_void; typedef char c_char; typedef unsigned char c_uchar; typedef int c_int;
typedef unsigned c_uint; typedef unsigned long long c_ulonglong; typedef float c_float; typedef size_t usize;
typedef const void *Source;
";

fn c_type(rust: &str) -> String {
    match (rust.strip_prefix("*mut "), rust.strip_prefix("*const ")) {
        (Some(target), _) => format!("{} *", c_type(target)),
        (_, Some(target)) => format!("{} const *", c_type(target)),
        _ => rust.to_owned(),
    }
}

fn signature_claim(names: Names, (symbols, parameters, result): &Signature) -> String {
    let parameters: Vec<String> = parameters.iter().map(|parameter| c_type(parameter)).collect();
    let list = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
    let (name, result) = (names.pick(symbols), c_type(result));
    let claim = |list: &str| format!("__builtin_types_compatible_p(__typeof__({name}), {result}({list}))");
    // ROCm 6 leaves the `const` off a copy's source, which changes nothing for a caller.
    format!("{} || {}", claim(&list), claim(&list.replace("c_void const", "c_void")))
}

fn paths_in(variable: &str) -> Vec<std::path::PathBuf> {
    let value =
        std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}, or run scripts/check-headers"));
    std::env::split_paths(&value).collect()
}

/// Compiles all that we declare for a vendor after `header`, once for each folder in `variable`.
fn check(names: Names, variable: &str, header: &str, constants: &[Constant], tables: &[&[Signature]]) {
    let mut source = format!("{header}{PRELUDE}");
    let mut claims = Vec::new();
    for (ours, bytes, theirs) in TYPES {
        source += &format!("typedef {} {ours};\n", names.pick(theirs));
        claims.push(format!("sizeof({ours}) == {bytes}"));
    }
    claims.extend(
        FIELDS.iter().map(|(of, at, field)| format!("offsetof({of}, {}) == {at}", names.pick(field))),
    );
    let constants = symbols::CONSTANTS.iter().chain(constants);
    claims.extend(constants.map(|(name, value)| format!("{} == {value}", names.pick(name))));
    claims
        .extend([SHARED, tables].concat().concat().iter().map(|signature| signature_claim(names, signature)));
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));

    for folder in paths_in(variable) {
        let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
        compiler.args(["-fsyntax-only", "-w", "-x", "c", "-", "-I"]).arg(&folder).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().expect("a C compiler named cc, or in CC");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(
            compiler.wait().unwrap().success(),
            "the compiler names what differs in {}",
            folder.display()
        );
    }
}

#[test]
fn every_signature_layout_and_constant_matches_cuda_h() {
    // Only this view of the header declares each exported symbol under its own name, old versions too.
    let header = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>";
    let tables =
        [cuda::Contexts::SIGNATURES, cuda::ContextEvents::SIGNATURES, cuda::GreenContexts::SIGNATURES];
    check(Names::Cuda, "CUDA_INCLUDE_DIR", header, cuda::CONSTANTS, &tables);
}

#[test]
fn every_signature_layout_and_constant_matches_hip_runtime_api_h() {
    let header =
        "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\ntypedef hipMemcpyKind CopyKind;";
    check(Names::Hip, "HIP_INCLUDE_DIR", header, hip::CONSTANTS, &[hip::Runtime::SIGNATURES]);
}

#[test]
fn every_hip_symbol_resolves_in_the_real_library() {
    for path in paths_in("HIP_LIBRARY") {
        // SAFETY: it is AMD's library, and is never unloaded.
        let missing = unsafe {
            let library = std::mem::ManuallyDrop::new(libloading::Library::new(path.as_os_str()).unwrap());
            [
                Core::find(&library, Names::Hip).err(),
                Mapping::find(&library, Names::Hip).err(),
                Graphs::find(&library, Names::Hip).err(),
                Ipc::find(&library, Names::Hip).err(),
                PageSharing::find(&library, Names::Hip).err(),
                hip::find(&library).err(),
            ]
        };
        assert_eq!(missing, [None; 6], "in {}", path.display());
    }
}
