//! Clearway's backend traits, with the CUDA, HIP and host backends.
//!
//! A backend translates one call into one vendor operation. It caches nothing, orders nothing and
//! holds no policy: all of that is written once, in the `clearway` crate.
//!
//! **This crate is internal.** Any release may change any of its items, and backends written elsewhere are
//! not supported. Use `clearway`.

mod api;
mod capture;
pub mod cuda;
mod error;
mod fault;
mod gpu;
pub mod hip;
pub mod host;
mod host_function;
mod libraries;
pub mod loader;
mod types;

pub use api::{Backend, Device};
pub use error::{Error, ErrorKind, Result};
pub use fault::{any_device_has_failed, despite_panics};
pub use host_function::in_host_function;
pub use libraries::LoadedLibraries;
pub use types::{
    Address, DeviceInfo, HostFunction, IpcHandle, Library, MemoryInfo, RawEvent, RawGraph, RawPage,
    RawStream, RepeatingHostFunction, StreamOrdering, Transfer,
};
