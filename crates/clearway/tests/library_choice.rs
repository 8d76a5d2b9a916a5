//! Which of a library's files is loaded.

use std::process::Command;

use clearway::{Backend, Runtime};
use clearway_driver::loader::Spec;

#[test]
fn a_release_that_the_process_has_is_preferred_to_a_newer_one() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("some.c");
    std::fs::write(&source, "int release(void) { return RELEASE; }").unwrap();
    let [new, old] = [2, 1].map(|release| {
        let file = format!("{}/libsome.so.{release}", folder.path().display());
        let flags = ["-shared", "-fPIC", &format!("-DRELEASE={release}"), "-o", &file];
        assert!(Command::new("cc").args(flags).arg(&source).status().unwrap().success());
        &*file.leak()
    });
    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    let release_of = |files: &[&'static str]| {
        let spec = Box::leak(Box::new(Spec { name: "Some", files: files.to_vec().leak(), product: "Some" }));
        let library = device.interop().load(spec).unwrap();
        // SAFETY: that is its signature.
        unsafe { (library.function::<unsafe extern "C" fn() -> i32>("release").unwrap().pointer)() }
    };
    assert_eq!([release_of(&[old]), release_of(&[new, old])], [1, 1]);
}
