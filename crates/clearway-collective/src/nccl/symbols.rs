//! What we use of NCCL and RCCL, which have the same names and values.
//!
//! Each type here stands for one C type, which `header_check` lists and verifies.

use std::ffi::{c_char, c_int, c_uint, c_void};

use clearway_driver::loader::Spec;
use clearway_driver::table;

use crate::Reduction;
use crate::element::Type;

pub(super) const SPECS: [&Spec; 2] = [
    &Spec { name: "NCCL", files: &["libnccl.so.2"], product: "NCCL 2.23 or later" },
    &Spec { name: "RCCL", files: &["librccl.so.1", "librccl.so"], product: "the RCCL of ROCm 7 or later" },
];

pub(super) type Status = c_int;
/// A pointer that only the library follows, and is passed exactly as an integer of its size.
pub(super) type Handle = usize;
pub(super) type RawStream = *mut c_void;
pub(super) type DataType = c_int;
pub(super) type Operator = c_int;
pub(super) type MemoryStat = c_int;
pub(super) type Text = *const c_char;

#[repr(C)]
pub(super) struct RawId(pub super::UniqueId);

/// The start of `ncclConfig_t`. The library reads `size` bytes, and has defaults for what follows.
#[repr(C)]
pub(super) struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    /// It fills what would be padding, which the library copies too.
    pub cluster_size: c_int,
}

impl Config {
    /// The version is that of NCCL 2.14, whose last field is `blocking`.
    pub(super) const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21400,
        blocking: 0,
        cluster_size: c_int::MIN,
    };
}

pub(super) const SUCCESS: Status = 0;
pub(super) const IN_PROGRESS: Status = 7;
pub(super) const TOTAL_MEMORY: MemoryStat = 3;

/// The value, and its name in the header.
pub(super) fn data_type(element: Type) -> (DataType, &'static str) {
    match element {
        Type::I8 => (0, "ncclInt8"),
        Type::U8 => (1, "ncclUint8"),
        Type::I32 => (2, "ncclInt32"),
        Type::U32 => (3, "ncclUint32"),
        Type::I64 => (4, "ncclInt64"),
        Type::U64 => (5, "ncclUint64"),
        Type::F16 => (6, "ncclFloat16"),
        Type::F32 => (7, "ncclFloat32"),
        Type::F64 => (8, "ncclFloat64"),
        Type::Bf16 => (9, "ncclBfloat16"),
    }
}

/// The value, and its name in the header.
pub(super) fn operator(how: Reduction) -> (Operator, &'static str) {
    match how {
        Reduction::Sum => (0, "ncclSum"),
        Reduction::Product => (1, "ncclProd"),
        Reduction::Max => (2, "ncclMax"),
        Reduction::Min => (3, "ncclMin"),
        Reduction::Average => (4, "ncclAvg"),
    }
}

table! {
    /// What both have.
    Functions {
        fn version(*mut c_int) -> Status = ncclGetVersion;
        fn unique_id(*mut RawId) -> Status = ncclGetUniqueId;
        fn init(*mut Handle, c_int, RawId, c_int, *mut Config) -> Status = ncclCommInitRankConfig;
        fn split(Handle, c_int, c_int, *mut Handle, *mut Config) -> Status = ncclCommSplit;
        fn async_error(Handle, *mut Status) -> Status = ncclCommGetAsyncError;
        fn count(Handle, *mut c_int) -> Status = ncclCommCount;
        fn finalize(Handle) -> Status = ncclCommFinalize;
        fn destroy(Handle) -> Status = ncclCommDestroy;
        fn abort(Handle) -> Status = ncclCommAbort;
        fn error_string(Status) -> Text = ncclGetErrorString;
        fn last_error(Handle) -> Text = ncclGetLastError;
        fn group_start() -> Status = ncclGroupStart;
        fn group_end() -> Status = ncclGroupEnd;
        fn all_reduce(*const c_void, *mut c_void, usize, DataType, Operator, Handle, RawStream) -> Status = ncclAllReduce;
        fn reduce_scatter(*const c_void, *mut c_void, usize, DataType, Operator, Handle, RawStream) -> Status = ncclReduceScatter;
        fn all_gather(*const c_void, *mut c_void, usize, DataType, Handle, RawStream) -> Status = ncclAllGather;
        fn broadcast(*const c_void, *mut c_void, usize, DataType, c_int, Handle, RawStream) -> Status = ncclBroadcast;
        fn send(*const c_void, usize, DataType, c_int, Handle, RawStream) -> Status = ncclSend;
        fn receive(*mut c_void, usize, DataType, c_int, Handle, RawStream) -> Status = ncclRecv;
    }
}

table! {
    /// Only recent releases have it.
    Statistics {
        fn memory(Handle, MemoryStat, *mut u64) -> Status = ncclCommMemStats;
    }
}
