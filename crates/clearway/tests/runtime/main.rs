//! The runtime's promises, on the host backend and on the CUDA and HIP backends over their stand-ins.

#![cfg(not(loom))]

mod budget;
mod buffers;
mod deterministic;
mod exit;
mod fences;
mod full;
mod graphs;
mod guard;
mod ledger;
mod long_jobs;
mod mapping_faults;
mod model;
mod moving;
mod pinned;
mod pools;
mod release;
mod reuse;
mod rig;
mod staging;
mod stats;
mod streams;
mod tuning;
mod uncached;
mod unseen_captures;
