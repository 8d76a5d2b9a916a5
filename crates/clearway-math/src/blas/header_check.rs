//! Checks our declarations against the vendors' own, and our symbols against NVIDIA's libraries.
//! `scripts/check-headers` provides the files.

use std::path::Path;

use clearway_driver::c_types;
use clearway_driver::loader::Vendor;
use clearway_driver::loader::headers::{Header, Type};

use super::classic::Classic;
use super::lt::Lt;
use super::symbols::*;

const TYPES: &[Type] = c_types! {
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

fn shared(vendor: Vendor, include: &str) -> Header {
    let lt = vendor.pick(&["cublasLt", "hipblasLt"]);
    let source = format!(
        "{include}\ntypedef {lt}MatmulAlgo_t Algorithm; typedef {lt}MatmulHeuristicResult_t Heuristic;"
    );
    let [whole, algorithm] = [HEURISTIC_WORDS, ALGORITHM_WORDS].map(|words| 8 * vendor.pick(words));
    Header::new(vendor, &source)
        .claims([
            format!("sizeof(Heuristic) == {whole} && _Alignof(Heuristic) <= 8"),
            format!("offsetof(Heuristic, algo) == 0 && sizeof(Algorithm) == {algorithm}"),
            format!("offsetof(Heuristic, workspaceSize) == {algorithm}"),
            format!("offsetof(Heuristic, state) == {algorithm} + 8"),
        ])
        .types(TYPES)
        .constants(CONSTANTS.iter().map(|both| vendor.pick(both)))
        .functions(&[Handles::SIGNATURES, Workspaces::SIGNATURES, Products::SIGNATURES])
        .functions(&[Matmuls::SIGNATURES, Copies::SIGNATURES])
}

#[test]
fn every_signature_layout_and_constant_matches_cublas() {
    shared(Vendor::Cuda, "#include <cublasLt.h>")
        .types(c_types! { MathMode = "cublasMath_t"; })
        .functions(&[CudaVersion::SIGNATURES, Precision::SIGNATURES])
        .constants([("CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION", FULL_PRECISION_SUMS)])
        .constants([("CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK", REDUCTION_SCHEMES[0])])
        .constants([("CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE", IN_COMPUTE_TYPE)])
        .check("CUBLAS_INCLUDE_PATH");
}

#[test]
fn every_signature_layout_and_constant_matches_hipblas() {
    shared(Vendor::Hip, "#include <hipblaslt/hipblaslt.h>")
        .functions(&[HipVersion::SIGNATURES])
        .check("HIPBLAS_INCLUDE_PATH");
}

#[test]
fn every_symbol_resolves_in_the_real_cublas() {
    let device =
        clearway::Runtime::builder().backend(clearway::Backend::Host).build().unwrap().device(0).unwrap();
    for spec in [BLAS[0], LT[0]] {
        let file = Path::new(&std::env::var_os("CUBLAS_LIBRARY_DIR").expect("run scripts/check-headers"))
            .join(spec.files[0]);
        // SAFETY: it is NVIDIA's library.
        unsafe { device.interop().use_library_file(spec.name, &file) };
    }
    let lt = Lt::load(&device, Vendor::Cuda).unwrap();
    assert!(lt.can_copy::<f32>() && lt.version(&device.default_stream()).unwrap().starts_with("cuBLASLt 13"));
    Classic::load(&device, Vendor::Cuda).unwrap();
}
