//! What a backend reports when a call fails.

/// The result of a backend call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Memory or address space ran out. The device stays usable.
    OutOfMemory,
    /// An argument or handle was wrong. The device stays usable.
    Invalid,
    /// The library, a symbol or a device feature is missing.
    Unsupported,
    /// The call is not allowed here, as inside a host function or a capture. The device stays usable.
    NotPermitted,
    /// The device has failed for good, and every later call on it returns this error.
    Sticky,
    /// Any other failure. The device stays usable.
    Other,
}

/// A failed backend call.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {message}")]
pub struct Error {
    /// What a caller can do about it.
    pub kind: ErrorKind,
    /// The call that failed, by the vendor's name for it.
    pub call: &'static str,
    /// The vendor's status code, where there is one.
    pub code: Option<i32>,
    /// The cause, with its numbers.
    pub message: String,
}

impl Error {
    /// An error that has no vendor status code.
    pub fn new(kind: ErrorKind, call: &'static str, message: impl Into<String>) -> Self {
        Self { kind, call, code: None, message: message.into() }
    }

    /// Whether a backend failed to load because the machine has no such GPU, and not because it has a broken one.
    pub fn means_no_gpu(&self) -> bool {
        use crate::gpu::symbols::{INVALID_DEVICE, NO_DEVICE};
        self.call == "dlopen"
            || matches!(self.code, Some(NO_DEVICE | INVALID_DEVICE | crate::cuda::STUB_LIBRARY))
    }

    /// Whether the same call could succeed if it were made again.
    pub fn may_pass(&self) -> bool {
        matches!(self.kind, ErrorKind::OutOfMemory | ErrorKind::Invalid | ErrorKind::Other)
    }
}
