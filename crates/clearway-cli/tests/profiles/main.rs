//! `clearway check` on profiler traces, as a user or a script meets it.

mod costs;
mod dumps;
mod files;
mod lateness;
mod order;
mod profiler;
mod public;
mod stalls;
