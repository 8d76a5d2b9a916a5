//! Checks our declarations against the vendors' headers, and our symbols against NVIDIA's library.
//! `scripts/check-headers` provides the files.

use std::mem::offset_of;

use clearway::{Backend, Runtime};
use clearway_driver::c_types;
use clearway_driver::loader::Vendor;
use clearway_driver::loader::headers::Header;

use super::cudnn::Cudnn;
use super::symbols::*;

/// The claims that each field of a structure lies where ours does, and is as large.
macro_rules! fields {
    ($ours:ident: $($field:ident = $theirs:ident),*) => {
        [$(format!(
            "offsetof({0}, {1}) == {2} && sizeof((({0} *)0)->{1}) == {3}",
            stringify!($ours),
            stringify!($theirs),
            offset_of!($ours, $field),
            size_of_val(&$ours::default().$field),
        )),*]
    };
}

#[test]
fn every_signature_layout_and_constant_matches_cudnn_h() {
    let types = c_types! {
        Status = "cudnnStatus_t";
        RawHandle = "cudnnHandle_t";
        Tensor = "cudnnTensorDescriptor_t";
        Filter = "cudnnFilterDescriptor_t";
        Convolution = "cudnnConvolutionDescriptor_t";
        RawStream = "cudaStream_t";
        DataType = "cudnnDataType_t";
        Format = "cudnnTensorFormat_t";
        Mode = "cudnnConvolutionMode_t";
        MathType = "cudnnMathType_t";
        ForwardAlgorithm = "cudnnConvolutionFwdAlgo_t";
        DataAlgorithm = "cudnnConvolutionBwdDataAlgo_t";
        FilterAlgorithm = "cudnnConvolutionBwdFilterAlgo_t";
        ForwardEstimate = "cudnnConvolutionFwdAlgoPerf_t";
        DataEstimate = "cudnnConvolutionBwdDataAlgoPerf_t";
        FilterEstimate = "cudnnConvolutionBwdFilterAlgoPerf_t";
    };
    let fields = [
        fields!(ForwardEstimate: algorithm = algo, status = status, determinism = determinism, math = mathType),
        fields!(DataEstimate: algorithm = algo, status = status, determinism = determinism, math = mathType),
        fields!(FilterEstimate: algorithm = algo, status = status, determinism = determinism, math = mathType),
    ];
    Header::new(Vendor::Cuda, "#include <cudnn.h>")
        .types(types)
        .claims(fields.concat())
        .constants(nvidia::CONSTANTS.iter().copied())
        .functions(&[Common::SIGNATURES, Nvidia::SIGNATURES])
        .check("DNN_INCLUDE_PATH");
}

#[test]
fn every_signature_layout_and_constant_matches_miopen_h() {
    let types = c_types! {
        Status = "miopenStatus_t";
        RawHandle = "miopenHandle_t";
        Tensor = "miopenTensorDescriptor_t";
        Convolution = "miopenConvolutionDescriptor_t";
        RawStream = "hipStream_t";
        DataType = "miopenDataType_t";
        Mode = "miopenConvolutionMode_t";
        Attribute = "miopenConvolutionAttrib_t";
        Allocate = "miopenAllocatorFunction";
        Free = "miopenDeallocatorFunction";
        Solution = "miopenConvSolution_t";
    };
    let mut claims = fields!(Solution: id = solution_id, algorithm = algorithm).to_vec();
    claims.push("__builtin_types_compatible_p(Allocate, void *(*)(void *, size_t))".to_owned());
    claims.push("__builtin_types_compatible_p(Free, void (*)(void *, void *))".to_owned());
    Header::new(Vendor::Hip, "#include <miopen/miopen.h>")
        .types(types)
        .claims(claims)
        .constants(amd::CONSTANTS.iter().copied())
        .functions(&[Common::SIGNATURES, Amd::SIGNATURES])
        .check("DNN_INCLUDE_PATH");
}

#[test]
fn every_symbol_resolves_in_the_real_cudnn() {
    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    let version = Cudnn::load(&device).unwrap().version;
    assert!(version.starts_with("cuDNN 9."), "{version}");
}
