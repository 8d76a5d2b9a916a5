//! Has a C compiler hold our declarations against a vendor's header. Being for tests, it panics.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{Signature, Vendor};

/// Rust's name for each C type that has another.
const PRELUDE: &str = "
#include <stddef.h>
#include <stdint.h>
typedef void c_void; typedef char c_char; typedef signed char c_schar; typedef unsigned char c_uchar;
typedef int c_int; typedef unsigned c_uint; typedef unsigned long long c_ulonglong; typedef float c_float;
typedef size_t usize; typedef uint64_t u64; typedef int64_t i64; typedef float f32; typedef double f64;
";

/// One of our types, with its size and the C type that it stands for at each vendor.
pub type Type = (&'static str, usize, &'static [&'static str]);

/// Lists [`Type`]s as `Ours = "NVIDIA's" | "AMD's";`.
#[macro_export]
macro_rules! c_types {
    ($($ours:ident = $($theirs:literal)|+;)*) => {
        &[$((stringify!($ours), size_of::<$ours>(), &[$($theirs),+] as &[&str])),*]
    };
}

/// C's spelling of a Rust type whose innermost name has a `typedef`. `T` stands for `element`.
fn c_type(rust: &str, element: &str) -> String {
    match (rust.strip_prefix("*mut "), rust.strip_prefix("*const "), rust) {
        (Some(target), ..) => format!("{} *", c_type(target, element)),
        (_, Some(target), _) => format!("{} const *", c_type(target, element)),
        (.., "()") => "void".to_owned(),
        (.., "T") => element.to_owned(),
        _ => rust.to_owned(),
    }
}

/// A vendor's header, and what we claim of it.
#[derive(Debug)]
#[must_use]
pub struct Header {
    vendor: Vendor,
    source: String,
}

impl Header {
    /// `source` includes it.
    pub fn new(vendor: Vendor, source: &str) -> Self {
        let platform = vendor.pick(&["", "#define __HIP_PLATFORM_AMD__"]);
        Self { vendor, source: format!("{platform}\n{source}\n{PRELUDE}") }
    }

    /// Each of these constant expressions holds.
    pub fn claims(mut self, claims: impl IntoIterator<Item = String>) -> Self {
        self.source
            .extend(claims.into_iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
        self
    }

    /// Each of our types is as large as the vendor's, for which it stands from here on.
    pub fn types(mut self, types: &[Type]) -> Self {
        for (ours, _, theirs) in types {
            self.source += &format!("typedef {} {ours};\n", self.vendor.pick(theirs));
        }
        self.claims(types.iter().map(|(ours, bytes, _)| format!("sizeof({ours}) == {bytes}")))
    }

    /// Each name has its value.
    pub fn constants<'a>(self, constants: impl IntoIterator<Item = (&'a str, impl Into<i64>)>) -> Self {
        self.claims(constants.into_iter().map(|(name, value)| format!("{name} == {}", value.into())))
    }

    /// Each function has its signature.
    pub fn functions(self, tables: &[&[Signature]]) -> Self {
        let vendor = self.vendor;
        self.functions_of(tables, |names| vendor.pick(names), "")
    }

    /// Likewise, under the name that `pick` chooses, and for one type of element.
    pub fn functions_of(
        self,
        tables: &[&[Signature]],
        pick: impl Fn(&[&'static str]) -> &'static str,
        element: &str,
    ) -> Self {
        self.claims(tables.concat().into_iter().map(|(names, parameters, result)| {
            let list =
                Vec::from_iter(parameters.iter().map(|parameter| c_type(parameter, element))).join(", ");
            let (list, result) = (if list.is_empty() { "void" } else { &list }, c_type(result, element));
            format!("__builtin_types_compatible_p(__typeof__({}), {result}({list}))", pick(names))
        }))
    }

    /// Panics unless all of that is so. The variable named `folders` has the include path.
    pub fn check(self, folders: &str) {
        let folders = std::env::var_os(folders)
            .unwrap_or_else(|| panic!("set {folders}, or run scripts/check-headers"));
        let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
        compiler.args(["-fsyntax-only", "-w", "-x", "c", "-"]).env("CPATH", folders).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().expect("a C compiler named cc, or in CC");
        compiler
            .stdin
            .take()
            .expect("a pipe")
            .write_all(self.source.as_bytes())
            .expect("writing to the compiler");
        assert!(compiler.wait().is_ok_and(|status| status.success()), "the compiler names what differs");
    }
}
