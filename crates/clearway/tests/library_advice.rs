//! The advice for a library that only a Python wheel has. It sets `PATH`, so it is alone in its process.

use std::fs;

use clearway::{Backend, Runtime};
use clearway_driver::loader::Spec;

const IN_A_WHEEL: Spec =
    Spec { name: "cuSome", files: &["libcusome.so.2", "libcusome.so.1"], product: "cuSome 1" };
const NOWHERE: Spec = Spec { name: "cuNone", files: &["libcunone.so.1"], product: "cuNone 1" };

#[test]
fn a_library_that_only_a_wheel_has_is_not_loaded_and_its_folder_is_named() {
    let environment = tempfile::tempdir().unwrap();
    let folder = environment.path().join("lib/python3.12/site-packages/nvidia/cusome/lib");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("libcusome.so.1"), "").unwrap();
    // SAFETY: this is the only test, and it has started no thread.
    unsafe { std::env::set_var("PATH", environment.path().join("bin")) };

    let device = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    let advice = |spec| device.interop().load(spec).unwrap_err().to_string();
    let (found, absent) = (advice(&IN_A_WHEEL), advice(&NOWHERE));
    assert!(found.ends_with(&format!("add {} to LD_LIBRARY_PATH", folder.display())), "{found}");
    assert!(absent.ends_with("Install cuNone 1, or add its folder to LD_LIBRARY_PATH"), "{absent}");
}
