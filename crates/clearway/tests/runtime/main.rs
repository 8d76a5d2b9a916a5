//! The runtime's promises, on the host backend and on the CUDA backend over the stand-in driver.

#![cfg(not(loom))]

mod buffers;
mod full;
mod model;
mod release;
mod reuse;
mod rig;
mod stats;
mod streams;
