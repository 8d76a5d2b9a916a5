//! The data structures against oracles that use brute force.

mod races;
mod waits;
