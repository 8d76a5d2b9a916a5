//! `clearway check` on profiler traces, as a user or a script meets it.

mod dumps;
mod files;
mod order;
mod public;
mod rig;
mod stalls;
