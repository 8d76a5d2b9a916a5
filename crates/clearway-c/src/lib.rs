//! `libclearway_c.so`: the functions of [`clearway_ffi`], for C programs. The header is `include/clearway.h`.
//!
//! Each library that holds these functions has an allocator of its own, so a process loads either this one or
//! the Python package.

// Naming the crate links it, which exports its functions.
use clearway_ffi as _;
