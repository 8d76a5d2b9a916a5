//! The solvers' promises: on the CUDA and HIP stand-ins with both providers, and with the `faer` feature
//! on the host.

mod answers;
mod failures;
mod matrix;
mod resources;
mod rig;
mod stand_in;
