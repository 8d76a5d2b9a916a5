//! A private copy of the stand-in cuDNN or MIOpen in `nullgpu/dnn`.

use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

use crate::{BlasStandIn, StandIn};

/// cuDNN on a CUDA [`StandIn`], or MIOpen on a HIP one. It has three algorithms for each pass.
#[derive(Debug)]
pub struct DnnStandIn(BlasStandIn);

impl DnnStandIn {
    /// A copy that shares no state with any other, on a driver that holds real memory.
    pub fn new(driver: &StandIn) -> Self {
        let is_hip = usize::from(driver.backend().name() == "hip");
        let sources = ["blas/driver.c", "dnn/convolution.c", ["dnn/cudnn.c", "dnn/miopen.c"][is_hip]];
        Self(BlasStandIn::load(driver, &sources, &["-DNULLBLAS_HIP"][..is_hip]))
    }

    /// This copy's file, which exists until the value is dropped.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// `runs`, `compiles`, `live_descriptors`, `creates`, `destroys`, `destroys_by_callers` or `misuses`.
    /// A call to a find function is a misuse.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        type Counter = unsafe extern "C" fn(*const c_char) -> u64;
        let text = CString::new(name).unwrap_or_default();
        // SAFETY: that is its signature, and the name is a C string.
        let value = unsafe { self.0.symbol::<Counter>("nulldnn_counter")(text.as_ptr()) };
        assert_ne!(value, u64::MAX, "there is no counter {name:?}");
        value
    }

    /// From now on, the algorithms whose bits are in `absent` are not offered, and those in `broken` fail
    /// to launch. Bit 0 is the one with no workspace, and bit 2 the heuristic's first choice. With
    /// the next three bits of `broken`, asking for their workspaces' sizes fails.
    pub fn set_faults(&self, absent: i32, broken: i32) {
        // SAFETY: that is its signature.
        unsafe { self.0.symbol::<unsafe extern "C" fn(c_int, c_int)>("nulldnn_set_faults")(absent, broken) }
    }

    /// From now on, that one of the three algorithms needs this much more workspace.
    pub fn set_extra_workspace(&self, algorithm: u8, bytes: u64) {
        assert!(algorithm < 3);
        type Set = unsafe extern "C" fn(c_int, u64);
        // SAFETY: that is its signature, and there is such an algorithm.
        unsafe { self.0.symbol::<Set>("nulldnn_set_extra_workspace")(algorithm.into(), bytes) }
    }

    /// Runs `body`, and lets no pass end meanwhile.
    pub fn while_stuck<T>(&self, body: impl FnOnce() -> T) -> T {
        // SAFETY: that is its signature.
        let set = |is| unsafe { self.0.symbol::<unsafe extern "C" fn(bool)>("nulldnn_set_stuck")(is) };
        set(true);
        let outcome = catch_unwind(AssertUnwindSafe(body));
        set(false);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Sets the last part of the version that it reports, which starts as 1.
    pub fn set_patch_level(&self, level: i32) {
        // SAFETY: that is its signature.
        unsafe { self.0.symbol::<unsafe extern "C" fn(c_int)>("nulldnn_set_patch_level")(level) }
    }
}
