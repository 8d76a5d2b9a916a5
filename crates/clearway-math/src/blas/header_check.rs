//! Checks our declarations against the vendors' own, and our symbols against NVIDIA's libraries.
//! `scripts/check-headers` provides the files.

use std::ffi::OsString;
use std::path::Path;

use clearway_vendor::headers::{assert_claims, c_type, has_signature};

use super::classic::Classic;
use super::lt::Lt;
use super::status::{HIP_UNKNOWN, from_rocblas};
use super::symbols::*;
use crate::library::Vendor;

macro_rules! types {
    ($($ours:ident = $cuda:literal | $hip:literal;)*) => {
        &[$((stringify!($ours), size_of::<$ours>(), [$cuda, $hip])),*]
    };
}

/// Each of our types, with its size and the C type that it stands for.
const TYPES: &[(&str, usize, [&str; 2])] = types! {
    Status = "cublasStatus_t" | "hipblasStatus_t";
    BlasHandle = "cublasHandle_t" | "hipblasHandle_t";
    LtHandle = "cublasLtHandle_t" | "hipblasLtHandle_t";
    Description = "cublasLtMatmulDesc_t" | "hipblasLtMatmulDesc_t";
    Layout = "cublasLtMatrixLayout_t" | "hipblasLtMatrixLayout_t";
    Preference = "cublasLtMatmulPreference_t" | "hipblasLtMatmulPreference_t";
    CopyDescription = "cublasLtMatrixTransformDesc_t" | "hipblasLtMatrixTransformDesc_t";
    RawStream = "cudaStream_t" | "hipStream_t";
    Operation = "cublasOperation_t" | "hipblasOperation_t";
    DataType = "cudaDataType" | "hipDataType";
    ComputeType = "cublasComputeType_t" | "hipblasComputeType_t";
    GemmAlgorithm = "cublasGemmAlgo_t" | "hipblasGemmAlgo_t";
    AtomicsMode = "cublasAtomicsMode_t" | "hipblasAtomicsMode_t";
    DescriptionAttribute = "cublasLtMatmulDescAttributes_t" | "hipblasLtMatmulDescAttributes_t";
    LayoutAttribute = "cublasLtMatrixLayoutAttribute_t" | "hipblasLtMatrixLayoutAttribute_t";
    PreferenceAttribute = "cublasLtMatmulPreferenceAttributes_t" | "hipblasLtMatmulPreferenceAttributes_t";
    Stride = "long long" | "hipblasStride";
};

/// Rust's name for each C type that has another.
const PRELUDE: &str = "
#include <stddef.h>
typedef void c_void; typedef int c_int; typedef size_t usize; typedef uint64_t u64; typedef int64_t i64;
";

fn variable(name: &str) -> OsString {
    std::env::var_os(name).unwrap_or_else(|| panic!("set {name}, or run scripts/check-headers"))
}

/// Compiles all that we declare for a vendor, and `claims`, after `header`.
fn check(vendor: Vendor, folders: &str, header: &str, mut claims: Vec<String>) {
    let lt = vendor.pick(&["cublasLt", "hipblasLt"]);
    let mut source = format!(
        "{header}{PRELUDE}typedef {lt}MatmulAlgo_t Algorithm; typedef {lt}MatmulHeuristicResult_t Heuristic;\n"
    );
    let [whole, algorithm] = [HEURISTIC_WORDS, ALGORITHM_WORDS].map(|words| 8 * vendor.pick(words));
    claims.push(format!("sizeof(Heuristic) == {whole} && _Alignof(Heuristic) <= 8"));
    claims.push(format!("offsetof(Heuristic, algo) == 0 && sizeof(Algorithm) == {algorithm}"));
    claims.push(format!("offsetof(Heuristic, workspaceSize) == {algorithm}"));
    claims.push(format!("offsetof(Heuristic, state) == {algorithm} + 8"));
    for (ours, bytes, theirs) in TYPES {
        source += &format!("typedef {} {ours};\n", vendor.pick(theirs));
        claims.push(format!("sizeof({ours}) == {bytes}"));
    }
    claims.extend(
        CONSTANTS.iter().map(|both| vendor.pick(both)).map(|(name, value)| format!("{name} == {value}")),
    );
    let tables = [Handles::SIGNATURES, Workspaces::SIGNATURES, Products::SIGNATURES, Matmuls::SIGNATURES];
    let mut signatures = tables.concat();
    signatures.extend(
        Copies::SIGNATURES.iter().chain(vendor.pick(&[CudaVersion::SIGNATURES, HipVersion::SIGNATURES])),
    );
    if vendor == Vendor::Cuda {
        source += "typedef cublasMath_t MathMode;\n";
        claims.push(format!("sizeof(MathMode) == {}", size_of::<MathMode>()));
        signatures.extend(Precision::SIGNATURES);
    }
    for (names, parameters, result) in signatures {
        let parameters = parameters.iter().map(|parameter| c_type(parameter));
        claims.push(has_signature(vendor.pick(names), parameters, result));
    }
    assert_claims(folders, &source, &claims);
}

#[test]
fn every_signature_layout_and_constant_matches_cublas() {
    let claims = vec![
        format!("CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION == {FULL_PRECISION_SUMS}"),
        format!("CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK == {}", REDUCTION_SCHEMES[0]),
        format!("CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE == {IN_COMPUTE_TYPE}"),
    ];
    check(Vendor::Cuda, "CUBLAS_INCLUDE_PATH", "#include <cublasLt.h>", claims);
}

#[test]
fn every_signature_layout_and_constant_matches_hipblas() {
    let header = "#define __HIP_PLATFORM_AMD__\n#include <hipblaslt/hipblaslt.h>";
    check(
        Vendor::Hip,
        "HIPBLAS_INCLUDE_PATH",
        header,
        vec![format!("HIPBLAS_STATUS_UNKNOWN == {HIP_UNKNOWN}")],
    );
}

#[test]
fn the_workspace_call_and_its_statuses_match_rocblas_h() {
    let source = format!(
        "#include <rocblas/rocblas.h>{PRELUDE}typedef rocblas_status Status; typedef rocblas_handle BlasHandle;\n"
    );
    let mut claims = vec![format!("sizeof(Status) == {}", size_of::<Status>())];
    for (names, parameters, result) in RocblasWorkspaces::SIGNATURES {
        claims.push(has_signature(names[0], parameters.iter().map(|parameter| c_type(parameter)), result));
    }
    for (name, status, meaning) in [
        ("success", 0, SUCCESS),
        ("invalid_handle", 1, NOT_INITIALIZED),
        ("not_implemented", 2, NOT_SUPPORTED),
        ("invalid_pointer", 3, INVALID_VALUE),
        ("invalid_size", 4, INVALID_VALUE),
        ("memory_error", 5, ALLOC_FAILED),
        ("internal_error", 6, INTERNAL_ERROR),
        ("size_increased", 9, SUCCESS),
        ("size_unchanged", 10, SUCCESS),
        ("invalid_value", 11, INVALID_VALUE),
    ] {
        assert_eq!(from_rocblas(status), Vendor::Hip.pick(meaning), "{name}");
        claims.push(format!("rocblas_status_{name} == {status}"));
    }
    assert_claims("ROCBLAS_INCLUDE_PATH", &source, &claims);
}

#[test]
fn every_symbol_resolves_in_the_real_cublas() {
    let device =
        clearway::Runtime::builder().backend(clearway::Backend::Host).build().unwrap().device(0).unwrap();
    for spec in [BLAS[0], LT[0]] {
        let file = Path::new(&variable("CUBLAS_LIBRARY_DIR")).join(spec.files[0]);
        // SAFETY: it is NVIDIA's library.
        unsafe { crate::use_library_file(&device, spec.name, &file) };
    }
    let lt = Lt::load(&device, Vendor::Cuda).unwrap();
    assert!(lt.can_copy::<f32>() && lt.version(&device.default_stream()).unwrap().starts_with("cuBLASLt 13"));
    Classic::load(&device, Vendor::Cuda).unwrap();
}
