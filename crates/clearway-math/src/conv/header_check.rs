//! Checks our declarations against the vendors' headers, and our symbols against NVIDIA's library.
//! `scripts/check-headers` provides the files.

use std::mem::offset_of;

use clearway::{Backend, Runtime};
use clearway_vendor::headers::{assert_claims, c_type, has_signature};

use super::cudnn::Cudnn;
use super::symbols::*;
use crate::library::{Signature, Vendor};

/// Each of our types, with its size and the C type that it stands for.
macro_rules! types {
    ($($ours:ident = $theirs:literal;)*) => { &[$((stringify!($ours), size_of::<$ours>(), $theirs)),*] };
}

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

const PRELUDE: &str = "
#include <stddef.h>
#include <stdint.h>
typedef void c_void; typedef char c_char; typedef int c_int; typedef size_t usize; typedef uint64_t u64;
";

fn check(
    (vendor, header): (Vendor, &str),
    types: &[(&str, usize, &str)],
    (signatures, constants): (&[Signature], &[(&str, i32)]),
    mut claims: Vec<String>,
) {
    let mut source = format!("{header}{PRELUDE}");
    for (ours, bytes, theirs) in types {
        source += &format!("typedef {theirs} {ours};\n");
        claims.push(format!("sizeof({ours}) == {bytes}"));
    }
    claims.extend(constants.iter().map(|(name, value)| format!("{name} == {value}")));
    for (names, parameters, result) in Common::SIGNATURES.iter().chain(signatures) {
        claims.push(has_signature(
            vendor.pick(names),
            parameters.iter().map(|it| c_type(it)),
            &c_type(result),
        ));
    }
    assert_claims("DNN_INCLUDE_PATH", &source, &claims);
}

#[test]
fn every_signature_layout_and_constant_matches_cudnn_h() {
    let types = types! {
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
    check(
        (Vendor::Cuda, "#include <cudnn.h>"),
        types,
        (Nvidia::SIGNATURES, nvidia::CONSTANTS),
        fields.concat(),
    );
}

#[test]
fn every_signature_layout_and_constant_matches_miopen_h() {
    let types = types! {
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
    let header = "#define __HIP_PLATFORM_AMD__\n#include <miopen/miopen.h>";
    check((Vendor::Hip, header), types, (Amd::SIGNATURES, amd::CONSTANTS), claims);
}

#[test]
fn every_symbol_resolves_in_the_real_cudnn() {
    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    let version = Cudnn::load(&device).unwrap().version;
    assert!(version.starts_with("cuDNN 9."), "{version}");
}
