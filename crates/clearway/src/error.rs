//! What can go wrong, with the cause, the numbers and a next step.

use std::fmt;
use std::panic::Location;
use std::time::Duration;

use crate::OutOfMemory;

/// The result of a Clearway call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. Unless it is [`Error::DeviceFailed`], the device stays usable.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request did not fit.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),

    /// The device has failed for good. Every later call on it that can fail says so, except a free and the
    /// [`record_stream`](crate::Runtime::record_stream) before one.
    #[error("{0}. The device cannot be used again: restart the process")]
    DeviceFailed(Box<DriverError>),

    /// The driver refused a call.
    #[error(transparent)]
    Driver(Box<DriverError>),

    /// The backend or the device lacks something that the call needs.
    #[error("{0}")]
    Unsupported(String),

    /// An argument is wrong, and the call did nothing.
    #[error("{0}")]
    InvalidArgument(String),

    /// A `CLEARWAY_*` variable has a value that cannot be used.
    #[error("{name} is {value:?}, but must be {expected}")]
    #[non_exhaustive]
    Setting {
        /// The variable.
        name: &'static str,
        /// What it holds.
        value: String,
        /// What it may hold.
        expected: &'static str,
    },

    /// A wait reached its deadline. The work goes on, and its memory stays reserved until it ends.
    #[error("{what} has not ended after {timeout:?}. The work goes on: wait again, or for longer")]
    #[non_exhaustive]
    Timeout {
        /// What was waited for.
        what: String,
        /// For how long.
        timeout: Duration,
    },

    /// A collective that the call depends on has failed.
    #[error(transparent)]
    Collective(Box<CollectiveError>),

    /// The call was in a cycle of waits, or behind one, and the [checker](crate::check) has broken it.
    #[error(transparent)]
    Deadlock(Box<Deadlock>),

    /// The call would have waited for a whole device, which the [strict](crate::Builder::strict) setting
    /// forbids. It did nothing.
    #[error(
        "{call} ({site}) can wait for all of {device}, which CLEARWAY_STRICT forbids: wait for a stream or an \
         event, or make the call in check::allow_device_waits"
    )]
    #[non_exhaustive]
    DeviceWait {
        /// The device, such as `cuda:0`.
        device: String,
        /// The call.
        call: &'static str,
        /// Where it was made.
        site: &'static Location<'static>,
    },

    /// [`Pool::restore`](crate::Pool::restore) has freed the blocks that are not in the checkpoint, and has
    /// allocated the missing ones only up to `address`.
    #[error(
        "the pool is only partly restored, since the memory at {address:#x} is still in use: wait for the \
         streams that were recorded for it, and restore again"
    )]
    #[non_exhaustive]
    PartlyRestored {
        /// The first block that it could not allocate.
        address: u64,
    },

    /// The operating system refused a thread or host memory.
    #[error("{0}")]
    System(String),
}

/// A call that the driver refused.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{device}: {call} failed: {message}")]
#[non_exhaustive]
pub struct DriverError {
    /// The device, such as `cuda:0`, or the backend if no device was open.
    pub device: String,
    /// The call, by the vendor's name for it.
    pub call: &'static str,
    /// The vendor's status code, where there is one.
    pub code: Option<i32>,
    /// The cause.
    pub message: String,
}

/// Why a collective failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CollectiveErrorKind {
    /// Some rank did not arrive, or did not finish, in time.
    Timeout,
    /// The ranks disagree about the operation, its size or its type.
    Mismatch,
    /// The group was aborted, here or by another rank.
    Aborted,
    /// The library or the network reported an error.
    Library,
}

/// A collective, or the set-up of a group, that failed.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{operation}{} of group {group:?} failed: {message}", sequence.map(|n| format!(" #{n}")).unwrap_or_default())]
#[non_exhaustive]
pub struct CollectiveError {
    /// Why.
    pub kind: CollectiveErrorKind,
    /// The group's name.
    pub group: String,
    /// Such as `all_reduce`.
    pub operation: &'static str,
    /// Its number in the group, from 1.
    pub sequence: Option<u64>,
    /// The global ranks that are to blame, where that can be known.
    pub ranks: Vec<usize>,
    /// The cause, with those ranks, and a next step.
    pub message: String,
}

impl CollectiveError {
    /// An error with no sequence number and no ranks, which the caller may then set.
    pub fn new(
        kind: CollectiveErrorKind,
        group: impl Into<String>,
        operation: &'static str,
        message: impl Into<String>,
    ) -> Self {
        Self {
            kind,
            group: group.into(),
            operation,
            sequence: None,
            ranks: Vec::new(),
            message: message.into(),
        }
    }
}

impl From<CollectiveError> for Error {
    fn from(error: CollectiveError) -> Self {
        Self::Collective(Box::new(error))
    }
}

impl From<clearway_driver::loader::Missing> for Error {
    fn from(missing: clearway_driver::loader::Missing) -> Self {
        Self::Unsupported(missing.message)
    }
}

impl From<clearway_queue::Error> for Error {
    #[cold]
    fn from(error: clearway_queue::Error) -> Self {
        match error {
            clearway_queue::Error::Driver { device, error } => Self::from_driver(&device, error),
            clearway_queue::Error::InvalidArgument(message) => Self::InvalidArgument(message),
            clearway_queue::Error::System(message) => Self::System(message),
            clearway_queue::Error::Timeout { what, timeout } => Self::Timeout { what, timeout },
        }
    }
}

impl From<clearway_alloc::Error> for Error {
    #[cold]
    fn from(error: clearway_alloc::Error) -> Self {
        match error {
            clearway_alloc::Error::OutOfMemory(error) => Self::OutOfMemory(error),
            clearway_alloc::Error::Unsupported(message) => Self::Unsupported(message),
            clearway_alloc::Error::PartlyRestored { address } => Self::PartlyRestored { address },
            clearway_alloc::Error::Queue(error) => error.into(),
        }
    }
}

impl Error {
    /// Whether the driver itself has failed the device, which ends all its work.
    pub(crate) fn has_stopped_the_device(&self) -> bool {
        matches!(self, Self::DeviceFailed(error) if error.code.is_some())
    }

    pub(crate) fn from_driver(device: &str, error: clearway_driver::Error) -> Self {
        let clearway_driver::Error { kind, call, code, message } = error;
        let error = Box::new(DriverError { device: device.to_owned(), call, code, message });
        match kind {
            clearway_driver::ErrorKind::Sticky => Self::DeviceFailed(error),
            clearway_driver::ErrorKind::Unsupported => Self::Unsupported(error.to_string()),
            _ => Self::Driver(error),
        }
    }
}

/// A cycle of waits that could never have ended. The groups in it have been aborted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deadlock {
    /// The global ranks in the cycle, in rising order.
    pub ranks: Vec<usize>,
    /// The names of its groups, in rising order.
    pub groups: Vec<String>,
    /// The calls in it, both those that wait and those that queued collectives, in its order.
    pub sites: Vec<&'static Location<'static>>,
    /// Who waits for whom, a sentence for each step. The last leads back to the first.
    pub steps: Vec<String>,
    /// Whether it passes through a wait for a whole device.
    pub has_device_wait: bool,
    /// Whether it passes through a hardware queue that two streams share.
    pub has_shared_queue: bool,
}

impl fmt::Display for Deadlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "deadlock among ranks {:?} in groups {:?}", self.ranks, self.groups)?;
        self.steps.iter().try_for_each(|step| writeln!(f, "  {step}"))?;
        let advice = if self.has_device_wait {
            "Wait for a stream or an event, not for the device"
        } else if self.has_shared_queue {
            "Give the wait a deadline, or use fewer streams or more hardware queues"
        } else {
            "Queue the collectives in the same order on every rank, and wait for none before all have it"
        };
        write!(f, "The groups have been aborted. {advice}")
    }
}

impl std::error::Error for Deadlock {}
