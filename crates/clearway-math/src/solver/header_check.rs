//! Checks our declarations against the vendors' own, and our symbols against NVIDIA's library.
//! `scripts/check-headers` provides the files.

use clearway::{Backend, Runtime};
use clearway_driver::c_types;
use clearway_driver::loader::headers::{Header, Type};
use clearway_driver::loader::{Signature, Vendor};

use super::symbols::*;
use super::vendor::Dense;

const TYPES: &[Type] = c_types! {
    Status = "cusolverStatus_t" | "hipsolverStatus_t";
    RawHandle = "cusolverDnHandle_t" | "hipsolverHandle_t";
    RawStream = "cudaStream_t" | "hipStream_t";
    Operation = "cublasOperation_t" | "hipblasOperation_t";
    Fill = "cublasFillMode_t" | "hipblasFillMode_t";
    Job = "cusolverEigMode_t" | "hipsolverEigMode_t";
};

/// No caller can tell whether an array is `const`, so that is defined away.
fn header(vendor: Vendor, file: &str) -> Header {
    Header::new(vendor, &format!("#include <stdbool.h>\n#define const\n#include <{file}>"))
}

/// The routines' names come in pairs, for `f32` and `f64`.
fn in_both_precisions(header: Header, routines: &[Signature], pair: usize) -> Header {
    let single = header.functions_of(&[routines], |names| names[2 * pair], "f32");
    single.functions_of(&[routines], |names| names[2 * pair + 1], "f64")
}

fn check(vendor: Vendor, file: &str, own: &[Signature]) {
    let pairs = STATUSES.iter().map(|(pair, _)| pair).chain([&NO_TRANSPOSE, &LOWER, &VECTORS]);
    let constants = pairs.map(|pair| vendor.pick(pair)).map(|(value, name)| (name, value));
    let header = header(vendor, file).types(TYPES).constants(constants).functions(&[Handles::SIGNATURES]);
    let header = in_both_precisions(header, Shared::<f32>::SIGNATURES, vendor as usize);
    in_both_precisions(header, own, 0).check("SOLVER_INCLUDE_PATH");
}

#[test]
fn every_signature_and_constant_matches_cusolver_dn_h() {
    check(Vendor::Cuda, "cusolverDn.h", CudaOnly::<f32>::SIGNATURES);
}

#[test]
fn every_signature_and_constant_matches_hipsolver_h() {
    check(Vendor::Hip, "hipsolver/hipsolver.h", HipOnly::<f32>::SIGNATURES);
}

#[test]
fn the_vector_copy_matches_cublas_v2_h() {
    header(Vendor::Cuda, "cublas_v2.h")
        .types(c_types! { Status = "cublasStatus_t"; RawStream = "cudaStream_t"; })
        .functions(&[Vectors::SIGNATURES])
        .check("SOLVER_INCLUDE_PATH");
}

#[test]
fn the_vector_copy_matches_rocblas_h() {
    header(Vendor::Hip, "rocblas/rocblas.h")
        .types(c_types! { Status = "rocblas_status"; RawStream = "hipStream_t"; })
        .functions(&[Vectors::SIGNATURES])
        .check("ROCBLAS_INCLUDE_PATH");
}

#[test]
fn every_signature_and_constant_matches_magma_v2_h() {
    let types = c_types! {
        Status = "magma_int_t";
        Operation = "magma_trans_t";
        Fill = "magma_uplo_t";
        Job = "magma_vec_t";
    };
    let constants =
        MAGMA_STATUSES.iter().map(|(status, _)| *status).chain([MAGMA_NO_TRANSPOSE, MAGMA_LOWER, MAGMA_THIN]);
    let header = header(Vendor::Cuda, "magma_v2.h")
        .types(types)
        .constants(constants.map(|(value, name)| (name, value)))
        .functions(&[MagmaStart::SIGNATURES]);
    in_both_precisions(header, MagmaRoutines::<f32>::SIGNATURES, 0).check("SOLVER_INCLUDE_PATH");
}

#[test]
fn every_symbol_resolves_in_the_real_cusolver() {
    // Loading makes no call, so any device will do.
    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    Dense::of(&device, Vendor::Cuda).unwrap();
}
