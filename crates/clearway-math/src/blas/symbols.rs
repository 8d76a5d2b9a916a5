//! What we use of cuBLAS, cuBLASLt, hipBLAS and hipBLASLt. Wherever two names or values are given,
//! CUDA's comes first.
//!
//! Each type here stands for one C type of each vendor, which `header_check` lists and verifies.

use std::ffi::{c_int, c_void};

use clearway_driver::loader::{Spec, Vendor};
use clearway_driver::table;

use super::element::Kind;

const CUDA: &str = "cuBLAS 12 or later";
const ROCM: &str = "ROCm 7 or later";

pub(super) const BLAS: [&Spec; 2] = [
    &Spec { name: "cuBLAS", files: &["libcublas.so.13", "libcublas.so.12"], product: CUDA },
    &Spec { name: "hipBLAS", files: &["libhipblas.so.3", "libhipblas.so"], product: ROCM },
];

pub(super) const LT: [&Spec; 2] = [
    &Spec { name: "cuBLASLt", files: &["libcublasLt.so.13", "libcublasLt.so.12"], product: CUDA },
    &Spec {
        name: "hipBLASLt",
        files: &["libhipblaslt.so.1", "libhipblaslt.so.0", "libhipblaslt.so"],
        product: ROCM,
    },
];

pub(super) type Status = c_int;
// These are pointers that only the library follows, and are passed exactly as integers of their size.
pub(super) type BlasHandle = usize;
pub(super) type LtHandle = usize;
pub(super) type Description = usize;
pub(super) type Layout = usize;
pub(super) type Preference = usize;
pub(super) type RawStream = *mut c_void;
pub(super) type Operation = c_int;
pub(super) type DataType = c_int;
pub(super) type ComputeType = c_int;
pub(super) type GemmAlgorithm = c_int;
pub(super) type AtomicsMode = c_int;
pub(super) type MathMode = c_int;
pub(super) type DescriptionAttribute = c_int;
pub(super) type LayoutAttribute = c_int;
pub(super) type PreferenceAttribute = c_int;
pub(super) type Stride = i64;
pub(super) type Algorithm = c_void;
pub(super) type CopyDescription = usize;
/// The vendors' heuristic results differ in size, so an array of them is read as 64-bit words.
pub(super) type Heuristic = c_void;

/// The words of one heuristic result, and of the algorithm that it starts with. The size of the workspace
/// follows that, and then the status.
pub(super) const HEURISTIC_WORDS: &[usize] = &[12, 7];
pub(super) const ALGORITHM_WORDS: &[usize] = &[8, 3];

/// Declares constants, each with its value and its name in each vendor's header.
macro_rules! constants {
    ($($name:ident = $cuda:literal $cuda_name:ident | $hip:literal $hip_name:ident;)*) => {
        $(pub(super) const $name: &[c_int] = &[$cuda, $hip];)*

        #[cfg(all(test, feature = "header-check"))]
        pub(super) const CONSTANTS: &[[(&str, c_int); 2]] =
            &[$([(stringify!($cuda_name), $cuda), (stringify!($hip_name), $hip)]),*];
    };
}

constants! {
    SUCCESS = 0 CUBLAS_STATUS_SUCCESS | 0 HIPBLAS_STATUS_SUCCESS;
    NOT_INITIALIZED = 1 CUBLAS_STATUS_NOT_INITIALIZED | 1 HIPBLAS_STATUS_NOT_INITIALIZED;
    ALLOC_FAILED = 3 CUBLAS_STATUS_ALLOC_FAILED | 2 HIPBLAS_STATUS_ALLOC_FAILED;
    INVALID_VALUE = 7 CUBLAS_STATUS_INVALID_VALUE | 3 HIPBLAS_STATUS_INVALID_VALUE;
    ARCH_MISMATCH = 8 CUBLAS_STATUS_ARCH_MISMATCH | 8 HIPBLAS_STATUS_ARCH_MISMATCH;
    MAPPING_ERROR = 11 CUBLAS_STATUS_MAPPING_ERROR | 4 HIPBLAS_STATUS_MAPPING_ERROR;
    EXECUTION_FAILED = 13 CUBLAS_STATUS_EXECUTION_FAILED | 5 HIPBLAS_STATUS_EXECUTION_FAILED;
    INTERNAL_ERROR = 14 CUBLAS_STATUS_INTERNAL_ERROR | 6 HIPBLAS_STATUS_INTERNAL_ERROR;
    NOT_SUPPORTED = 15 CUBLAS_STATUS_NOT_SUPPORTED | 7 HIPBLAS_STATUS_NOT_SUPPORTED;

    AS_STORED = 0 CUBLAS_OP_N | 111 HIPBLAS_OP_N;
    TRANSPOSED = 1 CUBLAS_OP_T | 112 HIPBLAS_OP_T;
    DATA_F32 = 0 CUDA_R_32F | 0 HIP_R_32F;
    DATA_F64 = 1 CUDA_R_64F | 1 HIP_R_64F;
    DATA_F16 = 2 CUDA_R_16F | 2 HIP_R_16F;
    DATA_BF16 = 14 CUDA_R_16BF | 14 HIP_R_16BF;
    COMPUTE_F32 = 68 CUBLAS_COMPUTE_32F | 2 HIPBLAS_COMPUTE_32F;
    COMPUTE_F64 = 70 CUBLAS_COMPUTE_64F | 7 HIPBLAS_COMPUTE_64F;
    DEFAULT_ALGORITHM = -1 CUBLAS_GEMM_DEFAULT | 160 HIPBLAS_GEMM_DEFAULT;
    NO_ATOMICS = 0 CUBLAS_ATOMICS_NOT_ALLOWED | 0 HIPBLAS_ATOMICS_NOT_ALLOWED;

    TRANSPOSE_A = 3 CUBLASLT_MATMUL_DESC_TRANSA | 0 HIPBLASLT_MATMUL_DESC_TRANSA;
    TRANSPOSE_B = 4 CUBLASLT_MATMUL_DESC_TRANSB | 1 HIPBLASLT_MATMUL_DESC_TRANSB;
    EPILOGUE = 7 CUBLASLT_MATMUL_DESC_EPILOGUE | 2 HIPBLASLT_MATMUL_DESC_EPILOGUE;
    BIAS_POINTER = 8 CUBLASLT_MATMUL_DESC_BIAS_POINTER | 3 HIPBLASLT_MATMUL_DESC_BIAS_POINTER;
    BATCH_COUNT = 5 CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT | 0 HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
    BATCH_STRIDE = 6 CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET | 1 HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
    MOST_WORKSPACE = 1 CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES | 1 HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
    NO_EPILOGUE = 1 CUBLASLT_EPILOGUE_DEFAULT | 1 HIPBLASLT_EPILOGUE_DEFAULT;
    RELU = 2 CUBLASLT_EPILOGUE_RELU | 2 HIPBLASLT_EPILOGUE_RELU;
    GELU = 32 CUBLASLT_EPILOGUE_GELU | 32 HIPBLASLT_EPILOGUE_GELU;
    BIAS = 4 CUBLASLT_EPILOGUE_BIAS | 4 HIPBLASLT_EPILOGUE_BIAS;
    BIAS_RELU = 6 CUBLASLT_EPILOGUE_RELU_BIAS | 6 HIPBLASLT_EPILOGUE_RELU_BIAS;
    BIAS_GELU = 36 CUBLASLT_EPILOGUE_GELU_BIAS | 36 HIPBLASLT_EPILOGUE_GELU_BIAS;
}

// Only CUDA has these. Without them, the parts of a split 16-bit sum may be added in 16 bits.
pub(super) const FULL_PRECISION_SUMS: MathMode = 16;
pub(super) const REDUCTION_SCHEMES: &[PreferenceAttribute] = &[3];
pub(super) const IN_COMPUTE_TYPE: u32 = 2;

table! {
    /// Only cuBLAS is asked for it.
    Precision {
        fn set_math(BlasHandle, MathMode) -> Status = cublasSetMathMode;
    }
}

table! {
    /// What BLAS has under the same names since CUDA 12 and ROCm 7.
    Handles {
        fn create(*mut BlasHandle) -> Status = cublasCreate_v2 | hipblasCreate;
        fn destroy(BlasHandle) -> Status = cublasDestroy_v2 | hipblasDestroy;
        fn set_stream(BlasHandle, RawStream) -> Status = cublasSetStream_v2 | hipblasSetStream;
        fn set_atomics(BlasHandle, AtomicsMode) -> Status = cublasSetAtomicsMode | hipblasSetAtomicsMode;
    }
}

table! {
    Workspaces {
        fn set(BlasHandle, *mut c_void, usize) -> Status = cublasSetWorkspace_v2 | hipblasSetWorkspace;
    }
}

table! {
    Products {
        fn single(
            BlasHandle, Operation, Operation, c_int, c_int, c_int,
            *const c_void, *const c_void, DataType, c_int, *const c_void, DataType, c_int,
            *const c_void, *mut c_void, DataType, c_int, ComputeType, GemmAlgorithm
        ) -> Status = cublasGemmEx | hipblasGemmEx;
        fn batched(
            BlasHandle, Operation, Operation, c_int, c_int, c_int,
            *const c_void, *const c_void, DataType, c_int, Stride, *const c_void, DataType, c_int, Stride,
            *const c_void, *mut c_void, DataType, c_int, Stride, c_int, ComputeType, GemmAlgorithm
        ) -> Status = cublasGemmStridedBatchedEx | hipblasGemmStridedBatchedEx;
    }
}

table! {
    /// All of Lt that we use.
    Matmuls {
        fn create(*mut LtHandle) -> Status = cublasLtCreate | hipblasLtCreate;
        fn destroy(LtHandle) -> Status = cublasLtDestroy | hipblasLtDestroy;
        fn create_description(*mut Description, ComputeType, DataType) -> Status
            = cublasLtMatmulDescCreate | hipblasLtMatmulDescCreate;
        fn set_description(Description, DescriptionAttribute, *const c_void, usize) -> Status
            = cublasLtMatmulDescSetAttribute | hipblasLtMatmulDescSetAttribute;
        fn destroy_description(Description) -> Status = cublasLtMatmulDescDestroy | hipblasLtMatmulDescDestroy;
        fn create_layout(*mut Layout, DataType, u64, u64, i64) -> Status
            = cublasLtMatrixLayoutCreate | hipblasLtMatrixLayoutCreate;
        fn set_layout(Layout, LayoutAttribute, *const c_void, usize) -> Status
            = cublasLtMatrixLayoutSetAttribute | hipblasLtMatrixLayoutSetAttribute;
        fn destroy_layout(Layout) -> Status = cublasLtMatrixLayoutDestroy | hipblasLtMatrixLayoutDestroy;
        fn create_preference(*mut Preference) -> Status
            = cublasLtMatmulPreferenceCreate | hipblasLtMatmulPreferenceCreate;
        fn set_preference(Preference, PreferenceAttribute, *const c_void, usize) -> Status
            = cublasLtMatmulPreferenceSetAttribute | hipblasLtMatmulPreferenceSetAttribute;
        fn destroy_preference(Preference) -> Status
            = cublasLtMatmulPreferenceDestroy | hipblasLtMatmulPreferenceDestroy;
        fn suggest(
            LtHandle, Description, Layout, Layout, Layout, Layout, Preference, c_int, *mut Heuristic, *mut c_int
        ) -> Status = cublasLtMatmulAlgoGetHeuristic | hipblasLtMatmulAlgoGetHeuristic;
        fn matmul(
            LtHandle, Description, *const c_void, *const c_void, Layout, *const c_void, Layout,
            *const c_void, *const c_void, Layout, *mut c_void, Layout,
            *const Algorithm, *mut c_void, usize, RawStream
        ) -> Status = cublasLtMatmul | hipblasLtMatmul;
    }
}

table! {
    /// Lt's copy between two layouts, which pads a matrix.
    Copies {
        fn create(*mut CopyDescription, DataType) -> Status
            = cublasLtMatrixTransformDescCreate | hipblasLtMatrixTransformDescCreate;
        fn destroy(CopyDescription) -> Status
            = cublasLtMatrixTransformDescDestroy | hipblasLtMatrixTransformDescDestroy;
        fn copy(
            LtHandle, CopyDescription, *const c_void, *const c_void, Layout,
            *const c_void, *const c_void, Layout, *mut c_void, Layout, RawStream
        ) -> Status = cublasLtMatrixTransform | hipblasLtMatrixTransform;
    }
}

table! {
    /// cuBLASLt's, which is also that of cuBLAS.
    CudaVersion {
        fn get() -> usize = cublasLtGetVersion;
    }
}

table! {
    /// hipBLASLt's, which comes with one release of hipBLAS.
    HipVersion {
        fn get(LtHandle, *mut c_int) -> Status = hipblasLtGetVersion;
    }
}

pub(super) fn operation(vendor: Vendor, transposed: bool) -> Operation {
    vendor.pick(if transposed { TRANSPOSED } else { AS_STORED })
}

/// The vendor's names for an element type, and for how it is summed and scaled.
#[derive(Debug, Clone, Copy)]
pub(super) struct Types {
    pub data: DataType,
    pub compute: ComputeType,
    pub scale: DataType,
}

impl Types {
    pub(super) fn of(vendor: Vendor, kind: Kind) -> Self {
        let [data, compute, scale] = match kind {
            Kind::F32 => [DATA_F32, COMPUTE_F32, DATA_F32],
            Kind::F64 => [DATA_F64, COMPUTE_F64, DATA_F64],
            Kind::F16 => [DATA_F16, COMPUTE_F32, DATA_F32],
            Kind::Bf16 => [DATA_BF16, COMPUTE_F32, DATA_F32],
        }
        .map(|values| vendor.pick(values));
        Self { data, compute, scale }
    }
}

/// A factor, in the type of [`Types::scale`].
pub(super) enum Factor {
    Single(f32),
    Double(f64),
}

impl Factor {
    pub(super) fn new(kind: Kind, value: f64) -> Self {
        if kind == Kind::F64 { Self::Double(value) } else { Self::Single(value as f32) }
    }

    pub(super) fn pointer(&self) -> *const c_void {
        match self {
            Self::Single(value) => std::ptr::from_ref(value).cast(),
            Self::Double(value) => std::ptr::from_ref(value).cast(),
        }
    }
}
