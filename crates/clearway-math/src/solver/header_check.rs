//! Checks our declarations against the vendors' own, and our symbols against NVIDIA's library.
//! `scripts/check-headers` provides the files.

use clearway::{Backend, Runtime};
use clearway_vendor::headers::{assert_claims, has_signature};

use super::symbols::*;
use super::vendor::Dense;
use crate::library::{Signature, Vendor};

/// Rust's names for C's types. No caller can tell whether an array is `const`, so that is defined away.
const PRELUDE: &str = "
#include <stdbool.h>
#define const
typedef int c_int; typedef signed char c_schar;
";

fn c_type(rust: &str, element: &str) -> String {
    match rust {
        "()" | "c_void" => "void".to_owned(),
        "*const c_void" => "void *".to_owned(),
        "T" => element.to_owned(),
        _ => rust.strip_prefix("*mut ").map_or(rust.to_owned(), |target| c_type(target, element) + " *"),
    }
}

/// The claims that the functions have our signatures, under the name at `at` in each one's list.
fn claims(signatures: &[Signature], at: usize, element: &str) -> Vec<String> {
    let claim = |(names, parameters, result): &Signature| {
        let parameters = parameters.iter().map(|parameter| c_type(parameter, element));
        has_signature(names[at], parameters, &c_type(result, element))
    };
    signatures.iter().map(claim).collect()
}

fn in_both_precisions(signatures: &[Signature], pair: usize) -> Vec<String> {
    [claims(signatures, 2 * pair, "float"), claims(signatures, 2 * pair + 1, "double")].concat()
}

/// Compiles the claims after `header`. `types` pairs our names for types with the vendor's.
fn check(header: &str, types: &[(&str, &str)], constants: &[Named], mut claims: Vec<String>) {
    let mut source = format!("{PRELUDE}#include <{header}>\n");
    for (ours, theirs) in types {
        source += &format!("typedef {theirs} {ours};\n");
        let bytes = if ours.starts_with("Raw") { size_of::<RawHandle>() } else { size_of::<Status>() };
        claims.push(format!("sizeof({ours}) == {bytes}"));
    }
    claims.extend(constants.iter().map(|(value, name)| format!("{name} == {value}")));
    assert_claims("SOLVER_INCLUDE_PATH", &source, &claims);
}

fn check_vendor(vendor: Vendor, header: &str, theirs: [&str; 6], own: &[Signature]) {
    let ours = ["Status", "RawHandle", "RawStream", "Operation", "Fill", "Job"];
    let pairs = STATUSES.iter().map(|(pair, _)| pair).chain([&NO_TRANSPOSE, &LOWER, &VECTORS]);
    let constants: Vec<_> = pairs.map(|pair| vendor.pick(pair)).collect();
    let at = vendor as usize;
    let claims = [
        claims(Handles::SIGNATURES, at, ""),
        in_both_precisions(Shared::<f32>::SIGNATURES, at),
        in_both_precisions(own, 0),
    ];
    check(header, &ours.into_iter().zip(theirs).collect::<Vec<_>>(), &constants, claims.concat());
}

#[test]
fn every_signature_and_constant_matches_cusolver_dn_h() {
    let types = [
        "cusolverStatus_t",
        "cusolverDnHandle_t",
        "cudaStream_t",
        "cublasOperation_t",
        "cublasFillMode_t",
        "cusolverEigMode_t",
    ];
    check_vendor(Vendor::Cuda, "cusolverDn.h", types, CudaOnly::<f32>::SIGNATURES);
}

#[test]
fn every_signature_and_constant_matches_hipsolver_h() {
    let types = [
        "hipsolverStatus_t",
        "hipsolverHandle_t",
        "hipStream_t",
        "hipblasOperation_t",
        "hipblasFillMode_t",
        "hipsolverEigMode_t",
    ];
    check_vendor(Vendor::Hip, "hipsolver/hipsolver.h", types, HipOnly::<f32>::SIGNATURES);
}

#[test]
fn the_vector_copy_matches_cublas_v2_h() {
    let types = [("Status", "cublasStatus_t"), ("RawStream", "cudaStream_t")];
    check("cublas_v2.h", &types, &[], claims(Vectors::SIGNATURES, 0, ""));
}

#[test]
fn the_version_call_and_the_vector_copy_match_rocblas_h() {
    let source = format!(
        "{PRELUDE}#include <rocblas/rocblas.h>
        typedef rocblas_status Status; typedef hipStream_t RawStream; typedef char c_char; typedef size_t usize;\n"
    );
    let claims = [claims(RocblasVersion::SIGNATURES, 0, ""), claims(Vectors::SIGNATURES, 1, "")];
    assert_claims("ROCBLAS_INCLUDE_PATH", &source, &claims.concat());
}

#[test]
fn every_signature_and_constant_matches_magma_v2_h() {
    let types = [
        ("Status", "magma_int_t"),
        ("Operation", "magma_trans_t"),
        ("Fill", "magma_uplo_t"),
        ("Job", "magma_vec_t"),
    ];
    let statuses = MAGMA_STATUSES.iter().map(|(status, _)| *status);
    let constants: Vec<_> = statuses.chain([MAGMA_NO_TRANSPOSE, MAGMA_LOWER, MAGMA_THIN]).collect();
    let claims =
        [claims(MagmaStart::SIGNATURES, 0, ""), in_both_precisions(MagmaRoutines::<f32>::SIGNATURES, 0)];
    check("magma_v2.h", &types, &constants, claims.concat());
}

#[test]
fn every_symbol_resolves_in_the_real_cusolver() {
    // Loading makes no call, so any device will do.
    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    Dense::of(&device, Vendor::Cuda).unwrap();
}
