//! The header that C callers and the PyTorch bridge compile against.

use std::path::Path;

#[test]
fn the_committed_header_declares_what_the_library_defines() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    let path = root.join("../../python/clearway/bridge/clearway.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == generated, "run `UPDATE_HEADER=1 cargo test -p clearway-ffi`");
}
