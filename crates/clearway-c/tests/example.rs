//! The library and its header, as a C compiler meets them.

use std::process::Command;

#[test]
fn the_c_example_compiles_links_and_runs_on_the_host() {
    let folder = tempfile::tempdir().unwrap();
    let (test, program) = (std::env::current_exe().unwrap(), folder.path().join("allocate"));
    let libraries = test.parent().unwrap();
    let compiled = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Iinclude", "examples/allocate.c"])
        .args(["-lclearway_c", "-L"])
        .arg(libraries)
        .arg("-o")
        .arg(&program)
        .output()
        .expect("a C compiler named cc, or in CC");
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));

    let run = |backend| {
        let mut command = Command::new(&program);
        command.env("LD_LIBRARY_PATH", libraries).env("CLEARWAY_BACKEND", backend).output().unwrap()
    };
    let output = run("host");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    assert!(text.starts_with("in use: 1048576 bytes allocated\nrefused: "), "{text}");
    assert!(text.contains("128 MiB requested") && text.ends_with("freed: 0 bytes allocated\n"), "{text}");

    let output = run("abacus");
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("CLEARWAY_BACKEND"), "{output:?}");
}
