//! Brings the diagonal of a GPU's matrix to the host, through the BLAS that a solver is linked to.

use std::ffi::c_int;

use clearway::{Buffer, PinnedBuffer, Stream};

use super::Real;
use super::symbols::Vectors;
use crate::{Error, Result};

impl Vectors {
    /// Queues the copy. `a` is square, and `to` has an element for each of its columns.
    pub(super) fn diagonal<T: Real>(
        &self,
        stream: &Stream,
        a: &Buffer<T>,
        to: &mut PinnedBuffer<T>,
    ) -> Result<()> {
        let (device, n, width) = (stream.device(), to.len() as c_int, size_of::<T>() as c_int);
        // SAFETY: the copy is queued on this stream, and the last element that it reads is the last of `a`.
        let status = unsafe {
            stream.launch_to_host((a, to), |raw, (a, to)| {
                device
                    .interop()
                    .while_current(|| (self.get.pointer)(n, width, a.cast(), n + 1, to.cast(), 1, raw))
            })
        }??;
        if status == 0 {
            return Ok(());
        }
        Err(Error::library(
            device,
            self.get.name,
            status,
            "the pivots could not be checked. Update the library",
        ))
    }
}
