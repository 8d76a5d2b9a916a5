//! The libraries' status codes, as errors.

use clearway::Device;
use clearway_driver::loader::{Function, Vendor};

use super::symbols::*;
use crate::{Error, Result};

const MEANINGS: &[(&[Status], &str)] = &[
    (
        NOT_INITIALIZED,
        "the library could not start. Check that it suits the driver, and that the device has free memory",
    ),
    (ALLOC_FAILED, "the library ran out of memory. Give it a larger workspace, or trim the device"),
    (INVALID_VALUE, "the library refused an argument. Try the other provider, or other leading dimensions"),
    (ARCH_MISMATCH, "the device lacks a feature that the call needs. Use another element type"),
    (
        MAPPING_ERROR,
        "the library could not reach the device's memory. Look for an earlier failure on the device",
    ),
    (EXECUTION_FAILED, "a kernel could not be launched. Look for an earlier failure on the device"),
    (INTERNAL_ERROR, "the library failed inside. Look for an earlier failure on the device"),
    (NOT_SUPPORTED, "the library cannot do this here. Try the other provider, or another element type"),
];

/// Makes calls to one vendor's libraries, for one device.
#[derive(Debug, Clone, Copy)]
pub(super) struct Caller<'a> {
    pub device: &'a Device,
    pub vendor: Vendor,
}

impl Caller<'_> {
    pub(super) fn call<F>(self, function: Function<F>, body: impl FnOnce(F) -> Status) -> Result<()> {
        let status = body(function.pointer);
        if status == self.vendor.pick(SUCCESS) {
            return Ok(());
        }
        let known = MEANINGS.iter().find(|(codes, _)| self.vendor.pick(codes) == status);
        let meaning =
            known.map_or("the cause is unknown. Turn on the library's log to see it", |known| known.1);
        Err(Error::library(self.device, function.name, status, meaning))
    }
}
