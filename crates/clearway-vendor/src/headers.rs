//! Has a C compiler hold our declarations against a vendor's header. Being for tests, it panics.

use std::io::Write;
use std::process::{Command, Stdio};

/// C's spelling of a Rust type whose innermost name has a `typedef`.
pub fn c_type(rust: &str) -> String {
    match rust.split_whitespace().collect::<Vec<_>>()[..] {
        ["*mut", target] => format!("{target} *"),
        ["*const", target] => format!("{target} const *"),
        _ => rust.to_owned(),
    }
}

/// The claim that the function `name` has these C types.
pub fn has_signature(name: &str, parameters: impl Iterator<Item = String>, result: &str) -> String {
    let list = parameters.collect::<Vec<_>>().join(", ");
    let list = if list.is_empty() { "void" } else { &list };
    format!("__builtin_types_compatible_p(__typeof__({name}), {result}({list}))")
}

/// Panics unless each claim, a constant expression, holds after `source`. The variable named `folders`
/// has the include path.
pub fn assert_claims(folders: &str, source: &str, claims: &[String]) {
    let folders =
        std::env::var_os(folders).unwrap_or_else(|| panic!("set {folders}, or run scripts/check-headers"));
    let mut source = source.to_owned();
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));

    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-fsyntax-only", "-w", "-x", "c", "-"]).env("CPATH", folders).stdin(Stdio::piped());
    let mut compiler = compiler.spawn().expect("a C compiler named cc, or in CC");
    compiler.stdin.take().expect("a pipe").write_all(source.as_bytes()).expect("writing to the compiler");
    assert!(compiler.wait().is_ok_and(|status| status.success()), "the compiler names what differs");
}
