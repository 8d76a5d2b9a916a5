//! What we declare of cuSOLVER, hipSOLVER and MAGMA. Where there is a pair, CUDA's comes first.
//!
//! Arrays are all `*mut`, since the vendors disagree on which are `const`.

use std::ffi::{c_int, c_schar, c_void};

use clearway_driver::loader::{Function, Library};
use clearway_driver::table;

use super::Real;
use crate::Result;

pub(super) type Status = c_int;
pub(super) type RawHandle = *mut c_void;
pub(super) type RawStream = *mut c_void;
pub(super) type Operation = c_int;
pub(super) type Fill = c_int;
pub(super) type Job = c_int;

/// A value, and its name in the vendor's header.
pub(super) type Named = (c_int, &'static str);

pub(super) const NO_TRANSPOSE: [Named; 2] = [(0, "CUBLAS_OP_N"), (111, "HIPBLAS_OP_N")];
pub(super) const LOWER: [Named; 2] = [(0, "CUBLAS_FILL_MODE_LOWER"), (122, "HIPBLAS_FILL_MODE_LOWER")];
pub(super) const VECTORS: [Named; 2] = [(1, "CUSOLVER_EIG_MODE_VECTOR"), (202, "HIPSOLVER_EIG_MODE_VECTOR")];
pub(super) const THIN: c_schar = b'S' as c_schar;

macro_rules! statuses {
    ($($name:ident = $cuda:literal | $hip:literal, $advice:expr;)*) => {
        /// The failures that a dense routine can report, each with a next step.
        pub(super) const STATUSES: &[([Named; 2], &str)] = &[$((
            [
                ($cuda, concat!("CUSOLVER_STATUS_", stringify!($name))),
                ($hip, concat!("HIPSOLVER_STATUS_", stringify!($name))),
            ],
            $advice,
        )),*];
    };
}

const TRY_ANOTHER: &str = "Update the library, or try another provider";

statuses! {
    NOT_INITIALIZED = 1 | 1, "Check that the library matches the driver, and that the device has free memory";
    ALLOC_FAILED = 2 | 2, "The library could not allocate for itself: trim the device, and retry";
    INVALID_VALUE = 3 | 3, "The matrix may be too large for the routine: split it, or try another provider";
    ARCH_MISMATCH = 4 | 8, "Install a build of the library for this GPU";
    MAPPING_ERROR = 5 | 4, "Synchronize the stream to see whether the device has failed";
    EXECUTION_FAILED = 6 | 5, "Check the matrix for NaN and infinity, and synchronize the stream to see whether the device has failed";
    INTERNAL_ERROR = 7 | 6, TRY_ANOTHER;
    NOT_SUPPORTED = 9 | 7, TRY_ANOTHER;
}

pub(super) const MAGMA_NO_TRANSPOSE: Named = (111, "MagmaNoTrans");
pub(super) const MAGMA_LOWER: Named = (122, "MagmaLower");
pub(super) const MAGMA_THIN: Named = (305, "MagmaSomeVec");
pub(super) const MAGMA_STATUSES: &[(Named, &str)] = &[
    ((-103, "MAGMA_ERR_NOT_SUPPORTED"), "Install a build of MAGMA for this GPU"),
    ((-112, "MAGMA_ERR_HOST_ALLOC"), "MAGMA could not allocate host memory: free some, and retry"),
    ((-113, "MAGMA_ERR_DEVICE_ALLOC"), "MAGMA allocates outside Clearway: trim the device, and retry"),
];

table! {
    /// The life of a handle.
    Handles {
        fn create(*mut RawHandle) -> Status = cusolverDnCreate | hipsolverCreate;
        fn destroy(RawHandle) -> Status = cusolverDnDestroy | hipsolverDestroy;
        fn set_stream(RawHandle, RawStream) -> Status = cusolverDnSetStream | hipsolverSetStream;
    }
}

table! {
    /// A strided copy to the host, which takes no handle. It is in the BLAS that every solver is linked to.
    Vectors {
        fn get(c_int, c_int, *const c_void, c_int, *mut c_void, c_int, RawStream) -> Status
            = cublasGetVectorAsync | rocblas_get_vector_async;
    }
}

table! {
    /// What MAGMA needs before its first routine.
    MagmaStart {
        fn version(*mut c_int, *mut c_int, *mut c_int) -> () = magma_version;
        fn init() -> Status = magma_init;
    }
}

macro_rules! names {
    ([$($prefix:literal),+], $routine:literal) => { [$(concat!($prefix, $routine)),+] };
}

/// Declares routines that exist for each element type `T`. The prefixes come in pairs, for `f32` and `f64`.
macro_rules! routines {
    ($(#[$doc:meta])* $table:ident $prefixes:tt { $(fn $field:ident($($parameter:ty),*) = $routine:literal;)* }) => {
        $(#[$doc])*
        pub(super) struct $table<T> {
            $(pub(super) $field: Function<unsafe extern "C" fn($($parameter),*) -> Status>,)*
        }

        impl<T: Real> $table<T> {
            /// Finds every routine under one pair of prefixes, or names the first that is missing.
            ///
            /// # Safety
            /// The library is the one that declares the routines under those prefixes.
            pub(super) unsafe fn find(library: &Library, pair: usize) -> Result<Self> {
                let at = 2 * pair + T::INDEX;
                // SAFETY: in that library, the name for `T` has this signature.
                unsafe { Ok(Self { $($field: library.function(names!($prefixes, $routine)[at])?,)* }) }
            }

            #[cfg(all(test, feature = "header-check"))]
            pub(super) const SIGNATURES: &[clearway_driver::loader::Signature] =
                &[$((&names!($prefixes, $routine), &[$(stringify!($parameter)),*], "Status")),*];
        }
    };
}

routines! {
    /// What cuSOLVER and hipSOLVER have alike.
    Shared ["cusolverDnS", "cusolverDnD", "hipsolverS", "hipsolverD"] {
        fn getrf_size(RawHandle, c_int, c_int, *mut T, c_int, *mut c_int) = "getrf_bufferSize";
        fn potrf_size(RawHandle, Fill, c_int, *mut T, c_int, *mut c_int) = "potrf_bufferSize";
        fn potrf(RawHandle, Fill, c_int, *mut T, c_int, *mut T, c_int, *mut c_int) = "potrf";
        fn geqrf_size(RawHandle, c_int, c_int, *mut T, c_int, *mut c_int) = "geqrf_bufferSize";
        fn geqrf(RawHandle, c_int, c_int, *mut T, c_int, *mut T, *mut T, c_int, *mut c_int) = "geqrf";
        fn orgqr_size(RawHandle, c_int, c_int, c_int, *mut T, c_int, *mut T, *mut c_int) = "orgqr_bufferSize";
        fn orgqr(RawHandle, c_int, c_int, c_int, *mut T, c_int, *mut T, *mut T, c_int, *mut c_int) = "orgqr";
        fn syevd_size(RawHandle, Job, Fill, c_int, *mut T, c_int, *mut T, *mut c_int) = "syevd_bufferSize";
        fn syevd(RawHandle, Job, Fill, c_int, *mut T, c_int, *mut T, *mut T, c_int, *mut c_int) = "syevd";
        fn gesvd(
            RawHandle, c_schar, c_schar, c_int, c_int, *mut T, c_int, *mut T, *mut T, c_int, *mut T, c_int,
            *mut T, c_int, *mut T, *mut c_int
        ) = "gesvd";
    }
}

routines! {
    /// cuSOLVER's form of the rest.
    CudaOnly ["cusolverDnS", "cusolverDnD"] {
        fn getrf(RawHandle, c_int, c_int, *mut T, c_int, *mut T, *mut c_int, *mut c_int) = "getrf";
        fn getrs(RawHandle, Operation, c_int, c_int, *mut T, c_int, *mut c_int, *mut T, c_int, *mut c_int) = "getrs";
        fn gesvd_size(RawHandle, c_int, c_int, *mut c_int) = "gesvd_bufferSize";
    }
}

routines! {
    /// hipSOLVER's regular API. Its copy of cuSOLVER's would allocate for itself where that has no workspace.
    HipOnly ["hipsolverS", "hipsolverD"] {
        fn getrf(RawHandle, c_int, c_int, *mut T, c_int, *mut T, c_int, *mut c_int, *mut c_int) = "getrf";
        fn getrs_size(
            RawHandle, Operation, c_int, c_int, *mut T, c_int, *mut c_int, *mut T, c_int, *mut c_int
        ) = "getrs_bufferSize";
        fn getrs(
            RawHandle, Operation, c_int, c_int, *mut T, c_int, *mut c_int, *mut T, c_int, *mut T, c_int,
            *mut c_int
        ) = "getrs";
        fn gesvd_size(RawHandle, c_schar, c_schar, c_int, c_int, *mut c_int) = "gesvd_bufferSize";
    }
}

routines! {
    /// MAGMA's routines for one matrix. A batch of one is no safe substitute for them.
    MagmaRoutines ["magma_s", "magma_d"] {
        fn getrf(c_int, c_int, *mut T, c_int, *mut c_int, *mut c_int) = "getrf_gpu";
        fn getrs(Operation, c_int, c_int, *mut T, c_int, *mut c_int, *mut T, c_int, *mut c_int) = "getrs_gpu";
        fn potrf(Fill, c_int, *mut T, c_int, *mut c_int) = "potrf_gpu";
        fn gesvd(
            Job, Job, c_int, c_int, *mut T, c_int, *mut T, *mut T, c_int, *mut T, c_int, *mut T, c_int,
            *mut c_int
        ) = "gesvd";
    }
}
