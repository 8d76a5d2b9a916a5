//! Compiles the declarations in `symbols` against NVIDIA's own header.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::symbols::*;

/// Rust's name for each C type that has another.
const PRELUDE: &str = "
#include <cuda.h>
#include <stddef.h>
typedef void c_void; typedef char c_char; typedef unsigned char c_uchar; typedef int c_int;
typedef unsigned c_uint; typedef unsigned long long c_ulonglong; typedef float c_float; typedef size_t usize;
";

fn c_type(rust: &str) -> String {
    match (rust.strip_prefix("*mut "), rust.strip_prefix("*const ")) {
        (Some(target), _) => format!("{} *", c_type(target)),
        (_, Some(target)) => format!("{} const *", c_type(target)),
        _ => rust.to_owned(),
    }
}

macro_rules! layout {
    ($type:ident $(, $($field:ident).+)*) => {
        [format!("sizeof({}) == {}", stringify!($type), size_of::<$type>()) $(, format!(
            "offsetof({}, {}) == {}",
            stringify!($type),
            stringify!($($field).+).replace("r#", ""),
            offset_of!($type, $($field).+)
        ))*]
    };
}

#[test]
fn every_signature_layout_and_constant_matches_cuda_h() {
    let include = std::env::var("CUDA_INCLUDE_DIR").expect("CUDA_INCLUDE_DIR names the folder of cuda.h");
    let mut claims: Vec<String> =
        CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    for (name, parameters) in [Core::SIGNATURES, Mapping::SIGNATURES, ContextEvents::SIGNATURES].concat() {
        let parameters: Vec<String> = parameters.iter().map(|parameter| c_type(parameter)).collect();
        let list = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        claims.push(format!("__builtin_types_compatible_p(__typeof__({name}), CUresult({list}))"));
    }
    claims.extend(layout!(CUcontext));
    claims.extend(layout!(CUdevice));
    claims.extend(layout!(CUdeviceptr));
    claims.extend(layout!(CUresult));
    claims.extend(layout!(CUmemLocation, r#type, id));
    claims.extend(layout!(CUmemAccessDesc, location, flags));
    claims.extend(layout!(CUmemAllocationProp, r#type, requestedHandleTypes, location, win32HandleMetaData));
    claims.extend(layout!(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable, allocFlags.usage));

    let assertions: String =
        claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")).collect();
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-x", "c", "-I", &include, "-"]).stdin(Stdio::piped());
    let mut compiler = compiler.spawn().expect("a C compiler named cc");
    compiler.stdin.take().unwrap().write_all(format!("{PRELUDE}{assertions}").as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "the compiler's messages name what differs");
}
