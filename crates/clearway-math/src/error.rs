//! What can go wrong, with the cause, the numbers and a next step.

use clearway::Device;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call, or a matrix that a [solver](crate::solver) could not factor.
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

    /// One of AMD's libraries was not asked for a handle, since it can end the process if that does not fit.
    #[error(
        "{call} needs up to {} MiB outside Clearway, and the device has {} MiB free: trim it, or warm up earlier",
        needed_bytes >> 20,
        free_bytes >> 20
    )]
    #[non_exhaustive]
    NoRoomForHandle {
        /// The call that was not made, by the vendor's name for it.
        call: &'static str,
        /// The most that the handle can take.
        needed_bytes: u64,
        /// What the driver has free.
        free_bytes: u64,
    },

    /// LU met a pivot of exactly zero.
    #[error("the matrix is singular: pivot {pivot}, counted from 0, is zero. Regularize it, or use the SVD")]
    #[non_exhaustive]
    Singular {
        /// The first such place on the diagonal, counted from 0.
        pivot: usize,
    },

    /// LU met a pivot that is a NaN or an infinity.
    #[error(
        "pivot {pivot}, counted from 0, is not finite: look for NaN or infinity in the matrix, or scale it down"
    )]
    #[non_exhaustive]
    NotFinite {
        /// The first such place on the diagonal, counted from 0.
        pivot: usize,
    },

    /// Cholesky met a pivot that is not positive, or not finite.
    #[error(
        "the matrix is not positive definite: pivot {pivot}, counted from 0, is not positive, or not finite. \
         Look for NaN or infinity, add to its diagonal, or use LU"
    )]
    #[non_exhaustive]
    NotPositiveDefinite {
        /// The first such place on the diagonal, counted from 0.
        pivot: usize,
    },

    /// The iteration for eigenvalues or singular values did not converge.
    #[error("the iteration did not converge: look for NaN or infinity in the matrix, or use f64")]
    #[non_exhaustive]
    NoConvergence,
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
        device: &Device,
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

/// Fails unless `owner`, which holds `what`, is the device that the `operation` runs on.
pub(crate) fn check_device(device: &Device, operation: &str, what: &str, owner: &Device) -> Result<()> {
    if owner == device {
        return Ok(());
    }
    let (theirs, ours) = (owner.name(), device.name());
    let theirs = if theirs == ours { "another runtime's device" } else { theirs };
    Err(Error::InvalidArgument(format!(
        "{what} is on {theirs}, but the {operation} is on {ours}: keep all of a {operation} on one device"
    )))
}

/// So that `?` works on this crate's calls inside a [capture](clearway::Device::capture). An error for
/// which the runtime has no variant, such as a library's, keeps only its message.
impl From<Error> for clearway::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Runtime(error) => error,
            Error::Unsupported(message) => Self::Unsupported(message),
            other => Self::InvalidArgument(other.to_string()),
        }
    }
}

impl From<clearway_driver::loader::Missing> for Error {
    fn from(missing: clearway_driver::loader::Missing) -> Self {
        Self::Unsupported(missing.message)
    }
}
