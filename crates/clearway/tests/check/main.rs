//! The checker's promises, on the host backend and on the CUDA and HIP backends over their stand-ins.

#![cfg(not(loom))]

mod deadlocks;
mod fabric;
mod failures;
mod oracle;
mod origins;
mod races;
#[allow(dead_code, reason = "the runtime's tests use the rest")]
#[path = "../runtime/rig.rs"]
mod rig;
mod tuning;
mod waits;
