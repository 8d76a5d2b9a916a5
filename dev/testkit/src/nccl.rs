//! A private copy of the stand-in NCCL or RCCL in `nullgpu/collective`.

use std::ffi::c_int;
use std::path::Path;

use crate::{BlasStandIn, StandIn};

/// NCCL or RCCL among the devices of one [`StandIn`] driver. A collective blocks its stream until every rank runs it.
#[derive(Debug)]
pub struct NcclStandIn(BlasStandIn);

impl NcclStandIn {
    /// A copy that shares no state with any other, on a CUDA driver that holds real memory.
    pub fn new(driver: &StandIn) -> Self {
        Self::load(driver, false)
    }

    /// Like [`Self::new`], but RCCL, on a HIP runtime.
    pub fn rccl(driver: &StandIn) -> Self {
        Self::load(driver, true)
    }

    fn load(driver: &StandIn, is_hip: bool) -> Self {
        Self(BlasStandIn::load(driver, &["collective"], &["-DNULLCCL_HIP"][..usize::from(is_hip)]))
    }

    /// This copy's file, which exists until the value is dropped.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// A counter. `COUNTERS` in `nullgpu/collective/nccl.h` lists the names.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        self.0.counter(name)
    }

    /// Gives a device's communicators an asynchronous error, after which only an abort ends their kernels.
    pub fn inject_error(&self, device: usize, status: i32) {
        // SAFETY: that is its signature.
        unsafe {
            self.0.symbol::<unsafe extern "C" fn(c_int, c_int)>("nullccl_fail")(device as c_int, status)
        }
    }

    /// Sets what `ncclGetVersion` gives.
    pub fn set_version(&self, version: i32) {
        // SAFETY: that is its signature.
        unsafe { self.0.symbol::<unsafe extern "C" fn(c_int)>("nullccl_set_version")(version) }
    }

    /// While this is on, a destroy does not return.
    pub fn hang_destroys(&self, hang: bool) {
        // SAFETY: that is its signature.
        unsafe { self.0.symbol::<unsafe extern "C" fn(bool)>("nullccl_hang_destroys")(hang) }
    }

    /// While this is on, an abort does not return.
    pub fn hang_aborts(&self, hang: bool) {
        // SAFETY: that is its signature.
        unsafe { self.0.symbol::<unsafe extern "C" fn(bool)>("nullccl_hang_aborts")(hang) }
    }
}
