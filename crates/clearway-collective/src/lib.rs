//! Process groups for [Clearway](clearway), whose failures are errors and not hangs.
//!
//! ```
//! use clearway::{Backend, Runtime};
//! use clearway_collective::{GroupOptions, Reduction};
//!
//! let runtime = Runtime::builder().backend(Backend::Host).host_devices(2).build()?;
//! let mut ranks = Vec::new();
//! for group in GroupOptions::new().local(&[runtime.device(0)?, runtime.device(1)?])? {
//!     let stream = group.device().new_stream()?;
//!     let mut numbers = stream.upload(&[1.0f32, group.rank() as f32])?;
//!     group.all_reduce(&stream, &mut numbers, Reduction::Sum)?; // queued: this thread does not wait
//!     ranks.push((stream, numbers));
//! }
//! for (stream, numbers) in ranks {
//!     assert_eq!(stream.download(&numbers)?, [2.0, 1.0]);
//! }
//! # Ok::<(), clearway::Error>(())
//! ```
//!
//! GPUs use NCCL or RCCL. Host devices work directly within a process, and across processes through MPI,
//! with the feature `mpi`. One policy serves all three: see [`Group`] for order and failures.
//!
#![doc = include_str!("overview.md")]

mod call;
mod device_groups;
mod element;
mod fault;
mod group;
mod id;
mod job;
mod join;
mod local;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod rank;
mod rendezvous;
mod split;
mod tuning;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use device_groups::LaunchOrder;
pub use element::{Element, Reduction};
pub use group::Group;
pub use half::{bf16, f16};
pub use id::GroupId;
pub use job::Job;
pub use join::GroupOptions;
pub use split::Mesh;

/// No state here is left half changed by a panic, so a poisoned lock is as good as any.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn no_thread(error: std::io::Error) -> clearway::Error {
    clearway::Error::System(format!("a group could not start a thread ({error}): raise the limit on threads"))
}
