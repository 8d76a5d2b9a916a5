//! The driver's own functions, for what a backend leaves out or would make safe.

use std::mem::ManuallyDrop;

use clearway_conformance::Rig;
use clearway_driver::Backend;
use libloading::Library;

use crate::child::skip;

/// The values of a capture mode, which both vendors share.
pub(super) const GLOBAL: usize = 0;
pub(super) const RELAXED: usize = 2;

/// The library that a backend has loaded.
pub(super) struct Raw {
    library: ManuallyDrop<Library>,
    is_hip: bool,
}

impl Raw {
    pub(super) fn of(backend: &dyn Backend) -> Self {
        // SAFETY: it is loaded already, and stays so.
        let library = unsafe { Library::new(backend.library().unwrap().path) }.unwrap();
        Self { library: ManuallyDrop::new(library), is_hip: backend.name() == "hip" }
    }

    /// Finds a function, or ends the process as a skipped case.
    ///
    /// # Safety
    /// `F` is the type of a pointer to it.
    pub(super) unsafe fn function<F: Copy>(&self, [cuda, hip]: [&str; 2]) -> F {
        let name = if self.is_hip { hip } else { cuda };
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        *unsafe { self.library.get(name) }.unwrap_or_else(|_| skip(format_args!("the driver has no {name}")))
    }

    /// Calls a function with the device current, and gives its status.
    ///
    /// # Safety
    /// It takes at most three integers or pointers, which are passed in registers, and these suit it.
    pub(super) unsafe fn call(&self, rig: &Rig, names: [&str; 2], [a, b, c]: [usize; 3]) -> i32 {
        let mut status = 0;
        // SAFETY: as the caller says.
        unsafe {
            let function: unsafe extern "C" fn(usize, usize, usize) -> i32 = self.function(names);
            rig.device.while_current(&mut || status = function(a, b, c)).unwrap();
        }
        status
    }

    /// Puts this thread in relaxed mode, as each of Clearway's calls does.
    pub(super) fn relax(&self) {
        let names = ["cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"];
        // SAFETY: that is its signature, and the pointer is to a live temporary.
        let status =
            unsafe { self.function::<unsafe extern "C" fn(*mut i32) -> i32>(names)(&mut (RELAXED as i32)) };
        assert_eq!(status, 0, "the thread's capture mode could not be set");
    }
}
