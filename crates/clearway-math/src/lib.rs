//! Vendor math libraries for [Clearway](clearway), wrapped so that they hide no memory and no waits.
//!
//! [`Blas`] multiplies matrices, [`conv`] convolves images, and [`solver`] factors matrices.
//!
//! One policy serves CUDA, ROCm and the host. The vendors' libraries are loaded when they are first
//! needed, so a missing one is an error only for the calls that need it.
//!
#![doc = include_str!("blas/overview.md")]

mod blas;
pub mod conv;
mod error;
mod handles;
pub mod solver;

pub use blas::{Activation, Blas, BlasProvider, Element, Epilogue, Gemm};
pub use error::{Error, LibraryError, Result};
pub use half::{bf16, f16};
