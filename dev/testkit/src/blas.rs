//! A private copy of the stand-in BLAS and Lt library in `nullgpu/blas`.

use std::ffi::{CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libloading::Library;
use tempfile::TempPath;

use crate::StandIn;

use crate::library::private_copy;

/// Whose libraries a [`BlasStandIn`] plays.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlasVendor {
    /// cuBLAS and cuBLASLt.
    Cuda,
    /// hipBLAS and hipBLASLt of ROCm 7.
    Rocm,
}

/// One file that is both BLAS and Lt, and computes small products on a [`StandIn`] driver.
#[derive(Debug)]
pub struct BlasStandIn {
    /// Never unloaded, since queued products may outlive the test.
    library: ManuallyDrop<Library>,
    path: TempPath,
}

impl BlasStandIn {
    /// A copy that shares no state with any other, on a driver of the same vendor that holds real memory.
    pub fn new(driver: &StandIn, release: BlasVendor) -> Self {
        let defines = &["-DNULLBLAS_HIP"][..release as usize];
        Self::load(driver, &["blas"], defines)
    }

    /// Any library that has the stand-in BLAS's way to the driver.
    pub(crate) fn load(driver: &StandIn, sources: &[&str], defines: &[&str]) -> Self {
        let path = private_copy(sources, defines, &[]);
        // SAFETY: it is our own library, whose initializer only looks for a driver.
        let library = unsafe { Library::new(path.as_os_str()) }.expect("loading the stand-in BLAS");
        let stand_in = Self { library: ManuallyDrop::new(library), path };
        let driver = CString::new(driver.path().as_os_str().as_bytes()).expect("a path has no zero byte");
        type Attach = unsafe extern "C" fn(*const c_char) -> bool;
        // SAFETY: that is its signature, and the path is a C string.
        assert!(unsafe { stand_in.symbol::<Attach>("nullblas_attach")(driver.as_ptr()) });
        stand_in
    }

    /// This copy's file, which exists until the value is dropped.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Any function of the library, for a test that plays another user of it.
    ///
    /// # Safety
    /// `F` is a pointer to a function with that symbol's signature.
    #[track_caller]
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        *unsafe { self.library.get(name) }.expect("a symbol of the stand-in BLAS")
    }

    /// A counter. `COUNTERS` in `nullgpu/blas/blas.h` lists the names. The two that begin with
    /// `workspace_` describe the latest product.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        type Counter = unsafe extern "C" fn(*const c_char) -> u64;
        let text = CString::new(name).unwrap_or_default();
        // SAFETY: that is its signature, and the name is a C string.
        let value = unsafe { self.symbol::<Counter>("nullblas_counter")(text.as_ptr()) };
        assert_ne!(value, u64::MAX, "there is no counter {name:?}");
        value
    }

    /// Makes Lt fail with these from now on, when it creates a handle and when it multiplies. 0 is success.
    pub fn set_lt_statuses(&self, create: i32, matmul: i32) {
        // SAFETY: that is its signature.
        unsafe {
            self.symbol::<unsafe extern "C" fn(c_int, c_int)>("nullblas_set_lt_statuses")(create, matmul)
        }
    }

    /// Makes Lt report this version from now on.
    pub fn set_version(&self, number: i32) {
        // SAFETY: that is its signature.
        unsafe { self.symbol::<unsafe extern "C" fn(c_int)>("nullblas_set_version")(number) }
    }

    /// Adds microseconds to later products: to those not done in the `fastest` way, which is 0 for BLAS and
    /// from 1 for Lt's algorithms, and to those with a size that is no multiple of 4.
    pub fn set_delays(&self, fastest: i32, others: i32, unaligned: i32) {
        type Set = unsafe extern "C" fn(c_int, c_int, c_int);
        // SAFETY: that is its signature.
        unsafe { self.symbol::<Set>("nullblas_set_delays")(fastest, others, unaligned) }
    }
}
