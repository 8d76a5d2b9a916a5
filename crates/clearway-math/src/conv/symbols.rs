//! What we use of cuDNN and MIOpen. No find function is among it: those allocate, time and wait by themselves.
//!
//! Each type here stands for one C type of a vendor, which `header_check` lists and verifies.

use std::ffi::{c_char, c_int, c_void};

use clearway_driver::loader::Spec;
use clearway_driver::table;

pub(super) const CUDNN: &Spec = &Spec { name: "cuDNN", files: &["libcudnn.so.9"], product: "cuDNN 9" };
pub(super) const MIOPEN: &Spec = &Spec {
    name: "MIOpen",
    files: &["libMIOpen.so.1", "libMIOpen.so"],
    product: "MIOpen of ROCm 6 or later",
};

pub(super) type Status = c_int;
// These are pointers that only the library follows, and are passed exactly as integers of their size.
pub(super) type RawHandle = usize;
pub(super) type Tensor = usize;
pub(super) type Filter = usize;
pub(super) type Convolution = usize;
pub(super) type RawStream = *mut c_void;
pub(super) type DataType = c_int;
pub(super) type Format = c_int;
pub(super) type Mode = c_int;
pub(super) type MathType = c_int;
pub(super) type Attribute = c_int;
pub(super) type ForwardAlgorithm = c_int;
pub(super) type DataAlgorithm = c_int;
pub(super) type FilterAlgorithm = c_int;
pub(super) type ForwardEstimate = Estimate;
pub(super) type DataEstimate = Estimate;
pub(super) type FilterEstimate = Estimate;
pub(super) type Allocate = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;
pub(super) type Free = unsafe extern "C" fn(*mut c_void, *mut c_void);

/// One answer of cuDNN's heuristics.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Estimate {
    pub algorithm: c_int,
    pub status: Status,
    pub time: f32,
    pub memory: usize,
    pub determinism: c_int,
    pub math: MathType,
    pub reserved: [c_int; 3],
}

/// One of MIOpen's solutions.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Solution {
    pub time: f32,
    pub workspace_size: usize,
    pub id: u64,
    pub algorithm: c_int,
}

/// Declares one vendor's constants, and its names for algorithms, each with its name in the header.
macro_rules! constants {
    ($module:ident { $($name:ident = $value:literal $theirs:ident;)* }
     $($list:ident { $($text:literal = $number:literal $known_as:ident;)* })*) => {
        pub(super) mod $module {
            use std::ffi::c_int;

            $(pub(in crate::conv) const $name: c_int = $value;)*
            $(pub(in crate::conv) const $list: &[(c_int, &str)] = &[$(($number, $text)),*];)*

            #[cfg(all(test, feature = "header-check"))]
            pub(in crate::conv) const CONSTANTS: &[(&str, c_int)] =
                &[$((stringify!($theirs), $value),)* $($((stringify!($known_as), $number),)*)*];
        }
    };
}

constants! {
    nvidia {
        SUCCESS = 0 CUDNN_STATUS_SUCCESS;
        NOT_SUPPORTED = 3000 CUDNN_STATUS_NOT_SUPPORTED;
        F32 = 0 CUDNN_DATA_FLOAT;
        F16 = 2 CUDNN_DATA_HALF;
        BF16 = 9 CUDNN_DATA_BFLOAT16;
        NCHW = 0 CUDNN_TENSOR_NCHW;
        NHWC = 1 CUDNN_TENSOR_NHWC;
        UNFLIPPED = 1 CUDNN_CROSS_CORRELATION;
        DEFAULT_MATH = 0 CUDNN_DEFAULT_MATH;
        TENSOR_CORES = 1 CUDNN_TENSOR_OP_MATH;
        FULL_PRECISION = 3 CUDNN_FMA_MATH;
        DETERMINISTIC = 1 CUDNN_DETERMINISTIC;
    }
    FORWARD_NAMES {
        "implicit-gemm" = 0 CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
        "implicit-precomp-gemm" = 1 CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
        "gemm" = 2 CUDNN_CONVOLUTION_FWD_ALGO_GEMM;
        "direct" = 3 CUDNN_CONVOLUTION_FWD_ALGO_DIRECT;
        "fft" = 4 CUDNN_CONVOLUTION_FWD_ALGO_FFT;
        "fft-tiling" = 5 CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING;
        "winograd" = 6 CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD;
        "winograd-nonfused" = 7 CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED;
    }
    DATA_NAMES {
        "algo-0" = 0 CUDNN_CONVOLUTION_BWD_DATA_ALGO_0;
        "algo-1" = 1 CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
        "fft" = 2 CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT;
        "fft-tiling" = 3 CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING;
        "winograd" = 4 CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD;
        "winograd-nonfused" = 5 CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED;
    }
    FILTER_NAMES {
        "algo-0" = 0 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0;
        "algo-1" = 1 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;
        "fft" = 2 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT;
        "algo-3" = 3 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3;
        "winograd" = 4 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD;
        "winograd-nonfused" = 5 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED;
        "fft-tiling" = 6 CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING;
    }
}

constants! {
    amd {
        SUCCESS = 0 miopenStatusSuccess;
        BAD_PARAMETER = 3 miopenStatusBadParm;
        NOT_IMPLEMENTED = 6 miopenStatusNotImplemented;
        UNSUPPORTED = 8 miopenStatusUnsupportedOp;
        F16 = 0 miopenHalf;
        F32 = 1 miopenFloat;
        BF16 = 5 miopenBFloat16;
        UNFLIPPED = 0 miopenConvolution;
        DETERMINISTIC = 1 MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC;
    }
    NAMES {
        "gemm" = 0 miopenConvolutionAlgoGEMM;
        "direct" = 1 miopenConvolutionAlgoDirect;
        "fft" = 2 miopenConvolutionAlgoFFT;
        "winograd" = 3 miopenConvolutionAlgoWinograd;
        "implicit-gemm" = 5 miopenConvolutionAlgoImplicitGEMM;
    }
}

/// `MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE` and `miopenMathPedantic`. They came with TF32, so older headers lack them.
pub(super) const NO_TF32: (Attribute, c_int) = (3, 1);

table! {
    /// What both libraries have alike. cuDNN's name comes first.
    Common {
        fn describe_status(Status) -> *const c_char = cudnnGetErrorString | miopenGetErrorString;
        fn create(*mut RawHandle) -> Status = cudnnCreate | miopenCreate;
        fn destroy(RawHandle) -> Status = cudnnDestroy | miopenDestroy;
        fn set_stream(RawHandle, RawStream) -> Status = cudnnSetStream | miopenSetStream;
        fn create_tensor(*mut Tensor) -> Status = cudnnCreateTensorDescriptor | miopenCreateTensorDescriptor;
        fn destroy_tensor(Tensor) -> Status = cudnnDestroyTensorDescriptor | miopenDestroyTensorDescriptor;
        fn create_convolution(*mut Convolution) -> Status
            = cudnnCreateConvolutionDescriptor | miopenCreateConvolutionDescriptor;
        fn destroy_convolution(Convolution) -> Status
            = cudnnDestroyConvolutionDescriptor | miopenDestroyConvolutionDescriptor;
        fn set_groups(Convolution, c_int) -> Status = cudnnSetConvolutionGroupCount | miopenSetConvolutionGroupCount;
    }
}

table! {
    /// The rest of cuDNN that we use.
    Nvidia {
        fn version() -> usize = cudnnGetVersion;
        fn set_tensor(Tensor, Format, DataType, c_int, c_int, c_int, c_int) -> Status = cudnnSetTensor4dDescriptor;
        fn create_filter(*mut Filter) -> Status = cudnnCreateFilterDescriptor;
        fn destroy_filter(Filter) -> Status = cudnnDestroyFilterDescriptor;
        fn set_filter(Filter, DataType, Format, c_int, c_int, c_int, c_int) -> Status = cudnnSetFilter4dDescriptor;
        fn set_convolution(Convolution, c_int, c_int, c_int, c_int, c_int, c_int, Mode, DataType) -> Status
            = cudnnSetConvolution2dDescriptor;
        fn set_math(Convolution, MathType) -> Status = cudnnSetConvolutionMathType;

        fn list_forward(RawHandle, Tensor, Filter, Convolution, Tensor, c_int, *mut c_int, *mut ForwardEstimate)
            -> Status = cudnnGetConvolutionForwardAlgorithm_v7;
        fn list_data(RawHandle, Filter, Tensor, Convolution, Tensor, c_int, *mut c_int, *mut DataEstimate)
            -> Status = cudnnGetConvolutionBackwardDataAlgorithm_v7;
        fn list_filter(RawHandle, Tensor, Tensor, Convolution, Filter, c_int, *mut c_int, *mut FilterEstimate)
            -> Status = cudnnGetConvolutionBackwardFilterAlgorithm_v7;

        fn size_forward(RawHandle, Tensor, Filter, Convolution, Tensor, ForwardAlgorithm, *mut usize)
            -> Status = cudnnGetConvolutionForwardWorkspaceSize;
        fn size_data(RawHandle, Filter, Tensor, Convolution, Tensor, DataAlgorithm, *mut usize)
            -> Status = cudnnGetConvolutionBackwardDataWorkspaceSize;
        fn size_filter(RawHandle, Tensor, Tensor, Convolution, Filter, FilterAlgorithm, *mut usize)
            -> Status = cudnnGetConvolutionBackwardFilterWorkspaceSize;

        fn run_forward(
            RawHandle, *const c_void, Tensor, *const c_void, Filter, *const c_void, Convolution,
            ForwardAlgorithm, *mut c_void, usize, *const c_void, Tensor, *mut c_void
        ) -> Status = cudnnConvolutionForward;
        fn run_data(
            RawHandle, *const c_void, Filter, *const c_void, Tensor, *const c_void, Convolution,
            DataAlgorithm, *mut c_void, usize, *const c_void, Tensor, *mut c_void
        ) -> Status = cudnnConvolutionBackwardData;
        fn run_filter(
            RawHandle, *const c_void, Tensor, *const c_void, Tensor, *const c_void, Convolution,
            FilterAlgorithm, *mut c_void, usize, *const c_void, Filter, *mut c_void
        ) -> Status = cudnnConvolutionBackwardFilter;
    }
}

table! {
    /// The rest of MIOpen that we use, which is its immediate mode.
    Amd {
        fn version(*mut usize, *mut usize, *mut usize) -> Status = miopenGetVersion;
        fn set_allocator(RawHandle, Allocate, Free, *mut c_void) -> Status = miopenSetAllocator;
        fn set_tensor(Tensor, DataType, c_int, c_int, c_int, c_int, c_int, c_int, c_int, c_int) -> Status
            = miopenSet4dTensorDescriptorEx;
        fn set_convolution(Convolution, Mode, c_int, c_int, c_int, c_int, c_int, c_int) -> Status
            = miopenInitConvolutionDescriptor;
        fn set_attribute(Convolution, Attribute, c_int) -> Status = miopenSetConvolutionAttribute;

        fn count_forward(RawHandle, Tensor, Tensor, Convolution, Tensor, *mut usize) -> Status
            = miopenConvolutionForwardGetSolutionCount;
        fn count_data(RawHandle, Tensor, Tensor, Convolution, Tensor, *mut usize) -> Status
            = miopenConvolutionBackwardDataGetSolutionCount;
        fn count_filter(RawHandle, Tensor, Tensor, Convolution, Tensor, *mut usize) -> Status
            = miopenConvolutionBackwardWeightsGetSolutionCount;

        fn list_forward(RawHandle, Tensor, Tensor, Convolution, Tensor, usize, *mut usize, *mut Solution)
            -> Status = miopenConvolutionForwardGetSolution;
        fn list_data(RawHandle, Tensor, Tensor, Convolution, Tensor, usize, *mut usize, *mut Solution)
            -> Status = miopenConvolutionBackwardDataGetSolution;
        fn list_filter(RawHandle, Tensor, Tensor, Convolution, Tensor, usize, *mut usize, *mut Solution)
            -> Status = miopenConvolutionBackwardWeightsGetSolution;

        fn size_forward(RawHandle, Tensor, Tensor, Convolution, Tensor, u64, *mut usize) -> Status
            = miopenConvolutionForwardGetSolutionWorkspaceSize;
        fn size_data(RawHandle, Tensor, Tensor, Convolution, Tensor, u64, *mut usize) -> Status
            = miopenConvolutionBackwardDataGetSolutionWorkspaceSize;
        fn size_filter(RawHandle, Tensor, Tensor, Convolution, Tensor, u64, *mut usize) -> Status
            = miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize;

        fn compile_forward(RawHandle, Tensor, Tensor, Convolution, Tensor, u64) -> Status
            = miopenConvolutionForwardCompileSolution;
        fn compile_data(RawHandle, Tensor, Tensor, Convolution, Tensor, u64) -> Status
            = miopenConvolutionBackwardDataCompileSolution;
        fn compile_filter(RawHandle, Tensor, Tensor, Convolution, Tensor, u64) -> Status
            = miopenConvolutionBackwardWeightsCompileSolution;

        fn run_forward(
            RawHandle, Tensor, *const c_void, Tensor, *const c_void, Convolution, Tensor, *mut c_void,
            *mut c_void, usize, u64
        ) -> Status = miopenConvolutionForwardImmediate;
        fn run_data(
            RawHandle, Tensor, *const c_void, Tensor, *const c_void, Convolution, Tensor, *mut c_void,
            *mut c_void, usize, u64
        ) -> Status = miopenConvolutionBackwardDataImmediate;
        fn run_filter(
            RawHandle, Tensor, *const c_void, Tensor, *const c_void, Convolution, Tensor, *mut c_void,
            *mut c_void, usize, u64
        ) -> Status = miopenConvolutionBackwardWeightsImmediate;
    }
}
