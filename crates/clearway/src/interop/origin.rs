//! Tells a collective library whether data is fit to be sent to other ranks.

use super::Interop;
use crate::collective::Upstream;
use crate::{Buffer, Error, Stream};

/// The collectives and the other devices' work that a buffer's contents were made from.
#[derive(Debug, Clone, Default)]
pub struct Origin(Upstream);

impl Origin {
    /// That of the contents which work queued now on `stream` would read.
    pub fn of<T>(buffer: &Buffer<T>, stream: &Stream) -> Self {
        Self(buffer.block.origin(stream.device().driver()))
    }

    /// The error that makes the contents wrong, as far as is known. A stream's closure may call it.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure()
    }

    /// Whether another device has a part in it that is not known to have succeeded.
    pub fn crosses_devices(&self) -> bool {
        self.0.crosses_devices()
    }
}

/// Whether any device of the process is known to have failed. It costs one load.
pub fn any_device_has_failed() -> bool {
    clearway_driver::any_device_has_failed()
}

impl Interop<'_> {
    /// The error that the device is known to have failed with. A stream's closure may call it.
    pub fn failure(self) -> Option<Error> {
        self.0.driver().check().err().map(Into::into)
    }
}
