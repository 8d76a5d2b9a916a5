//! A GPU runtime with no hidden waits, no hidden memory and no silent races.
//!
//! ```
//! let device = clearway::Device::open(0)?; // a GPU if there is one, else the host
//! let (first, second) = (device.new_stream()?, device.new_stream()?);
//!
//! let mut numbers = first.upload(&[1u32, 2, 3])?;
//! // The second stream waits for the upload by itself. This thread does not.
//! second.run(&mut numbers, |numbers| numbers.reverse())?;
//! assert_eq!(first.download(&numbers)?, [3, 2, 1]);
//! # Ok::<(), clearway::Error>(())
//! ```
//!
//! - **No hidden waits.** A call blocks only if its documentation says so, and each that waits for
//!   queued work has a form with a deadline. Memory goes back to the driver on a thread of its own, behind
//!   the work queued so far: see [`Device::trim`].
//! - **No hidden memory.** [`Device::ledger`] accounts for every byte, [`Device::track`] follows a stretch
//!   of code, and an [`OutOfMemory`] error says where the memory is.
//! - **No silent races.** Work declares the [`Buffer`]s that it reads and writes, and streams order
//!   themselves by that. [`Stream::run`] queues a closure, and [`Stream::launch`] a kernel of your own.
//!
//! [`Builder`] lists the settings. Frameworks that track their own memory use [`Stream::alloc_raw`].
//!
//! `docs/reference/compatibility.md` says what stays supported. Hidden items serve Clearway's own crates, and never are.

mod block;
mod buffer;
#[cfg(doctest)]
mod cannot_race;
pub mod check;
mod collective;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod device;
mod error;
mod event;
mod graph;
#[doc(hidden)]
pub mod hang_dump;
pub mod history;
pub mod interop;
mod ledger;
mod observer;
mod pinned;
mod pool;
mod runtime;
mod searching;
mod settings;
mod share;
mod stream;
pub mod tune;
mod units;
mod wait;

pub use buffer::Buffer;
pub use bytemuck::Pod;
pub use clearway_alloc::{Budget, BySize, Category, OutOfMemory, PoolSource, Scope, Stat, Stats, Trimmed};
pub use device::{Device, MemoryInfo, Tracker};
pub use error::{CollectiveError, CollectiveErrorKind, DriverError, Error, Result};
pub use event::Event;
pub use graph::Graph;
pub use ledger::{Ledger, Tracked, Usage};
pub use pinned::PinnedBuffer;
pub use pool::{Checkpoint, Pool, PoolOptions};
pub use runtime::{Library, Runtime};
pub use settings::{Backend, Builder, MemoryMode, Setting, SettingSource};
pub use share::Export;
pub use stream::{Guard, Operands, Pointers, Slices, Stream, StreamOptions};
#[doc(hidden)]
pub use {settings::Settings, units::parse_bytes};
