//! Checks our declarations against the vendors' own, and our symbols against NVIDIA's library.
//! `scripts/check-headers` provides the files.

use std::mem::offset_of;

use clearway::{Backend, Runtime};
use clearway_driver::c_types;
use clearway_driver::loader::Vendor;
use clearway_driver::loader::headers::Header;

use super::link::Api;
use super::symbols::*;
use crate::Reduction;
use crate::element::Type;

fn shared(vendor: Vendor, file: &str) -> Header {
    let types = c_types! {
        Status = "ncclResult_t";
        Handle = "ncclComm_t";
        DataType = "ncclDataType_t";
        Operator = "ncclRedOp_t";
        MemoryStat = "ncclCommMemStat_t";
        Text = "const char *";
        RawId = "ncclUniqueId";
    };
    let stream = vendor.pick(&["cudaStream_t", "hipStream_t"]);
    let fields = [
        ("size", offset_of!(Config, size)),
        ("magic", offset_of!(Config, magic)),
        ("version", offset_of!(Config, version)),
        ("blocking", offset_of!(Config, blocking)),
        ("cgaClusterSize", offset_of!(Config, cluster_size)),
        ("minCTAs", size_of::<Config>()),
    ];
    let constants =
        [(SUCCESS, "ncclSuccess"), (IN_PROGRESS, "ncclInProgress"), (TOTAL_MEMORY, "ncclStatGpuMemTotal")];
    let constants = constants
        .into_iter()
        .chain(Type::ALL.iter().copied().map(data_type))
        .chain(Reduction::ALL.map(operator));
    Header::new(
        vendor,
        &format!("#include <{file}>\ntypedef {stream} RawStream; typedef ncclConfig_t Config;"),
    )
    .types(types)
    .claims(fields.map(|(field, offset)| format!("offsetof(Config, {field}) == {offset}")))
    .constants(constants.map(|(value, name)| (name, value)))
    .functions(&[Functions::SIGNATURES, Statistics::SIGNATURES])
}

#[test]
fn every_signature_layout_and_constant_matches_nccl_h() {
    let Config { magic, version, cluster_size, .. } = Config::NON_BLOCKING;
    shared(Vendor::Cuda, "nccl.h")
        .constants([("NCCL_API_MAGIC", magic), ("NCCL_VERSION(2, 14, 0)", version)])
        .constants([("NCCL_CONFIG_UNDEF_INT", cluster_size)])
        .check("NCCL_INCLUDE_PATH");
}

#[test]
fn every_signature_layout_and_constant_matches_rccl_h() {
    shared(Vendor::Hip, "rccl/rccl.h").check("RCCL_INCLUDE_PATH");
}

#[test]
fn every_symbol_resolves_in_the_real_nccl() {
    // Loading makes no call, so any device will do.
    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    assert!(Api::load(&device, Vendor::Cuda).unwrap().statistics.is_some());
}
