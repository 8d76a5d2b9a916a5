//! What can go wrong, with the cause, the numbers and a next step.

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The runtime failed, as when a workspace does not fit.
    #[error(transparent)]
    Runtime(#[from] clearway::Error),

    /// An argument is wrong, and the call did nothing.
    #[error("{0}")]
    InvalidArgument(String),

    /// A vendor library, one of its functions or a feature is missing.
    #[error("{0}")]
    Unsupported(String),

    /// A vendor library refused a call.
    #[error(transparent)]
    Library(Box<LibraryError>),
}

/// A call that a vendor library refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{device}: {call} failed with status {code}: {message}")]
#[non_exhaustive]
pub struct LibraryError {
    /// The device, such as `cuda:0`.
    pub device: String,
    /// The call, by the vendor's name for it.
    pub call: &'static str,
    /// The vendor's status code.
    pub code: i32,
    /// What the status means, and what to try.
    pub message: String,
}

impl Error {
    pub(crate) fn library(
        device: &clearway::Device,
        call: &'static str,
        code: i32,
        message: impl Into<String>,
    ) -> Self {
        // A library has no status of its own for a device that has failed.
        if let Err(failure @ clearway::Error::DeviceFailed(_)) = device.memory_info() {
            return failure.into();
        }
        let (device, message) = (device.name().to_owned(), message.into());
        Self::Library(Box::new(LibraryError { device, call, code, message }))
    }
}

/// So that `?` works on this crate's calls inside a [capture](clearway::Device::capture).
impl From<Error> for clearway::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Runtime(error) => error,
            Error::Unsupported(message) => Self::Unsupported(message),
            other => Self::InvalidArgument(other.to_string()),
        }
    }
}
