//! Checks our declarations against the vendors' own, and our symbols against NVIDIA's library.
//! `scripts/check-headers` provides the files.

use std::mem::offset_of;

use clearway::{Backend, Runtime};
use clearway_vendor::Vendor;
use clearway_vendor::headers::{assert_claims, c_type, has_signature};

use super::link::Api;
use super::symbols::*;
use crate::Reduction;
use crate::element::Type;

/// Each of our types, with its size and the C type that it stands for.
const TYPES: &[(&str, usize, &str)] = &[
    ("Status", size_of::<Status>(), "ncclResult_t"),
    ("Handle", size_of::<Handle>(), "ncclComm_t"),
    ("DataType", size_of::<DataType>(), "ncclDataType_t"),
    ("Operator", size_of::<Operator>(), "ncclRedOp_t"),
    ("MemoryStat", size_of::<MemoryStat>(), "ncclCommMemStat_t"),
    ("Text", size_of::<Text>(), "const char *"),
    ("RawId", size_of::<RawId>(), "ncclUniqueId"),
];

fn check(folders: &str, header: &str, stream: &str, mut claims: Vec<String>) {
    let mut source = format!(
        "{header}\n#include <stddef.h>\ntypedef {stream} RawStream; typedef ncclConfig_t Config;
         typedef void c_void; typedef int c_int; typedef size_t usize; typedef uint64_t u64;\n"
    );
    for (ours, bytes, theirs) in TYPES {
        source += &format!("typedef {theirs} {ours};\n");
        claims.push(format!("sizeof({ours}) == {bytes}"));
    }
    let fields = [
        ("size", offset_of!(Config, size)),
        ("magic", offset_of!(Config, magic)),
        ("version", offset_of!(Config, version)),
        ("blocking", offset_of!(Config, blocking)),
        ("cgaClusterSize", offset_of!(Config, cluster_size)),
        ("minCTAs", size_of::<Config>()),
    ];
    claims.extend(fields.map(|(field, offset)| format!("offsetof(Config, {field}) == {offset}")));
    let constants =
        [(SUCCESS, "ncclSuccess"), (IN_PROGRESS, "ncclInProgress"), (TOTAL_MEMORY, "ncclStatGpuMemTotal")];
    let constants = constants
        .into_iter()
        .chain(Type::ALL.iter().copied().map(data_type))
        .chain(Reduction::ALL.map(operator));
    claims.extend(constants.map(|(value, name)| format!("{name} == {value}")));
    for (names, parameters, result) in [Functions::SIGNATURES, Statistics::SIGNATURES].concat() {
        claims.push(has_signature(names[0], parameters.iter().map(|parameter| c_type(parameter)), result));
    }
    assert_claims(folders, &source, &claims);
}

#[test]
fn every_signature_layout_and_constant_matches_nccl_h() {
    let Config { magic, version, cluster_size, .. } = Config::NON_BLOCKING;
    let claims = vec![
        format!("NCCL_API_MAGIC == {magic}"),
        format!("NCCL_VERSION(2, 14, 0) == {version}"),
        format!("NCCL_CONFIG_UNDEF_INT == {cluster_size}"),
    ];
    check("NCCL_INCLUDE_PATH", "#include <nccl.h>", "cudaStream_t", claims);
}

#[test]
fn every_signature_layout_and_constant_matches_rccl_h() {
    check(
        "RCCL_INCLUDE_PATH",
        "#define __HIP_PLATFORM_AMD__\n#include <rccl/rccl.h>",
        "hipStream_t",
        Vec::new(),
    );
}

#[test]
fn every_symbol_resolves_in_the_real_nccl() {
    // Loading makes no call, so any device will do.
    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    assert!(Api::load(&device, Vendor::Cuda).unwrap().statistics.is_some());
}
