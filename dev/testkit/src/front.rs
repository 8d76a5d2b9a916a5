//! Puts a library in front of a stand-in, through which a test sees each call and can make it fail.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use libloading::Library;
use tempfile::TempPath;

use crate::library::private_copy;

/// Hears of the calls that pass a [`Front`], on the threads that make them.
pub trait Watcher: Send + Sync + 'static {
    /// The status that the call is to return in place of being made, if any.
    fn before(&self, function: &'static str) -> Option<i32>;

    /// The call was made, and has returned this.
    fn after(&self, function: &'static str, status: i32);
}

/// A file that has the vendor's functions of a loaded stand-in, and passes each call on to it.
#[derive(Debug)]
pub struct Front(TempPath);

/// `Watcher` of `nullgpu/front/front.c`.
#[repr(C)]
struct Callbacks<W> {
    context: *const W,
    before: unsafe extern "C" fn(*const W, *const c_char) -> c_int,
    after: unsafe extern "C" fn(*const W, *const c_char, c_int),
}

/// # Safety
/// The watcher is leaked, and the name is a literal of a library that is never unloaded.
unsafe extern "C" fn before<W: Watcher>(watcher: *const W, name: *const c_char) -> c_int {
    // SAFETY: as the caller says.
    unsafe { (*watcher).before(CStr::from_ptr(name).to_str().unwrap_or_default()).unwrap_or(0) }
}

/// # Safety
/// As for [`before`].
unsafe extern "C" fn after<W: Watcher>(watcher: *const W, name: *const c_char, status: c_int) {
    // SAFETY: as the caller says.
    unsafe { (*watcher).after(CStr::from_ptr(name).to_str().unwrap_or_default(), status) }
}

/// A front with the functions of this library.
fn built(library: &Path) -> TempPath {
    let symbols = Command::new("nm").args(["-D", "--defined-only"]).arg(library).output().expect("nm");
    let functions: String = String::from_utf8_lossy(&symbols.stdout)
        .lines()
        .filter_map(|line| line.split_once(" T "))
        .filter(|(_, name)| !name.starts_with("null") && !name.starts_with('_'))
        .map(|(_, name)| format!("X({name})"))
        .collect();
    private_copy(&["front"], &["-O0", &format!("-DFUNCTIONS(X)={functions}")], &[])
}

impl Front {
    /// The library at `stand_in` is loaded already.
    pub fn new<W: Watcher>(stand_in: &Path, watcher: Arc<W>) -> Self {
        let path = built(stand_in);
        let behind = CString::new(stand_in.as_os_str().as_bytes()).expect("a path has no zero byte");
        let callbacks = Callbacks { context: Arc::into_raw(watcher), before: before::<W>, after: after::<W> };
        type Attach<W> = unsafe extern "C" fn(*const c_char, *const Callbacks<W>) -> bool;
        // SAFETY: it is our own library, which has no initializer and is never unloaded. That is the
        // function's signature, and the watcher is leaked.
        unsafe {
            let library = ManuallyDrop::new(Library::new(path.as_os_str()).expect("loading the front"));
            let attach = library.get::<Attach<W>>("front_attach").expect("a symbol of the front");
            assert!(attach(behind.as_ptr(), &callbacks), "{} is not loaded", stand_in.display());
        }
        Self(path)
    }

    /// The file to load in place of the stand-in's, which exists until the value is dropped.
    pub fn path(&self) -> &Path {
        &self.0
    }
}
