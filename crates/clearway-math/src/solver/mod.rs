//! Dense factorizations: LU and solve, Cholesky, QR, symmetric eigenvalues and SVD.
//!
//! Matrices are column-major and packed: element `(i, j)` is at `i + j * rows`. No call changes its
//! input, and results and workspaces come from the stream's allocator.
//!
//! ```no_run
//! use clearway_math::solver::Solver;
//!
//! let stream = clearway::Device::open(0)?.new_stream()?;
//! let (a, b) = (stream.upload(&[2.0, 1.0, 1.0, 3.0])?, stream.upload(&[4.0, 7.0])?);
//! let solver = Solver::new();
//! let lu = solver.lu(&stream, &a, 2)?.wait()?; // a singular matrix is an error here
//! let x = solver.solve(&stream, &lu, &b, 1)?;
//! assert_eq!(stream.download(&x)?, [1.0f64, 2.0]);
//! # Ok::<(), clearway_math::Error>(())
//! ```
//!
#![doc = include_str!("overview.md")]

mod diagonal;
mod engine;
#[cfg(all(test, feature = "header-check"))]
mod header_check;
#[cfg(feature = "faer")]
mod host;
mod magma;
mod results;
mod symbols;
mod vendor;

use std::sync::Arc;
use std::time::Duration;

use clearway::check::CallSite;
use clearway::{Buffer, PinnedBuffer, Stream};

pub use engine::Real;
use engine::{Engine, Routines};
use results::Breakdown;
pub use results::{Cholesky, Eigen, Lu, Pending, Qr, Svd};

use crate::{Error, Result};

/// Whose routines a [`Solver`] calls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provider {
    /// cuSOLVER on CUDA, hipSOLVER on ROCm, and `faer` on the host, which needs this crate's `faer` feature.
    #[default]
    Native,
    /// MAGMA for LU, solve, Cholesky and SVD on a GPU, and the native provider for the rest.
    ///
    /// MAGMA's calls **block** until the whole device is idle, and are counted in
    /// [`Device::library_waits`](clearway::Device::library_waits). See [`Solver::timeout`].
    Magma,
}

/// The settings for factorizations. It holds no resource, and serves any stream of any device.
///
/// With the native provider a call queues its work and returns, unless it needs a new handle of the
/// vendor's library: see [`Self::warm_up`]. The exceptions are [`Self::svd`] and [`Self::symmetric_eigen`],
/// which **block** on a GPU. No call can be captured in a graph.
///
/// A [`Pending`] never gives factors that are not finite. A vendor's library may also refuse a NaN at once,
/// with [`Error::Library`].
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct Solver {
    provider: Provider,
    timeout: Option<Duration>,
}

/// A matrix's sides. Each of them, and their product, fits the vendors' 32-bit integers.
fn check_shape<T>(stream: &Stream, matrix: &Buffer<T>, rows: usize, columns: usize) -> Result<()> {
    let (len, most) = (matrix.len(), i32::MAX as usize);
    let message = if stream.is_capturing() {
        "a solver cannot be captured in a graph: call it before or after the capture".to_owned()
    } else if rows.max(columns).max(rows.saturating_mul(columns)) > most {
        format!(
            "a {rows} by {columns} matrix is too large for the solvers, whose limit is {most} elements: split it"
        )
    } else if rows * columns != len {
        format!(
            "a {rows} by {columns} matrix has {} elements, but its buffer has {len}: pass a packed matrix",
            rows * columns
        )
    } else {
        return Ok(());
    };
    Err(Error::InvalidArgument(message))
}

/// A copy for a routine to overwrite.
fn duplicate<T: Real>(stream: &Stream, matrix: &Buffer<T>) -> Result<Buffer<T>> {
    // SAFETY: the copy writes all of it.
    let mut copy = unsafe { stream.uninit(matrix.len()) }?;
    stream.copy(matrix, &mut copy)?;
    Ok(copy)
}

/// A GPU's matrix passes through pinned memory for this, which costs little beside an SVD.
fn transposed<T: Real>(stream: &Stream, matrix: &Buffer<T>, rows: usize) -> Result<Buffer<T>> {
    let (mut result, columns) = (stream.zeros(matrix.len())?, matrix.len() / rows);
    stream.run((matrix, &mut result), move |(from, to)| {
        for (at, &value) in from.iter().enumerate() {
            to[at / rows + at % rows * columns] = value;
        }
    })?;
    Ok(result)
}

fn on_host<T: Real>(stream: &Stream, values: &Buffer<T>) -> Result<PinnedBuffer<T>> {
    let mut copy = stream.device().pinned_zeros(values.len())?;
    stream.copy_to_host(values, &mut copy)?;
    Ok(copy)
}

/// Making a handle can wait for the device, so with a `timeout` that wait is made first, where it can end.
fn native(stream: &Stream, timeout: Option<Duration>) -> Result<Arc<dyn Engine>> {
    match stream.device().interop().vendor() {
        Some(vendor) => {
            let dense = vendor::Dense::of(stream.device(), vendor)?;
            if let Some(timeout) = timeout.filter(|_| !dense.has_handle_for(stream)) {
                stream.device().synchronize_timeout(timeout)?;
            }
            Ok(dense)
        }
        #[cfg(feature = "faer")]
        None => Ok(Arc::new(host::Faer)),
        #[cfg(not(feature = "faer"))]
        None => Err(Error::Unsupported(format!(
            "{} has no solvers in this build: turn on the `faer` feature of clearway-math",
            stream.device().name()
        ))),
    }
}

impl Solver {
    /// The native provider.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects the provider. One provider can solve with another's [`Lu`].
    pub fn provider(self, provider: Provider) -> Self {
        Self { provider, ..self }
    }

    /// A call that can block first waits at most this long for the work that the library would wait for, and
    /// otherwise gives up with [`clearway::Error::Timeout`]. For MAGMA and for a new handle that is the whole
    /// device's, and for an SVD or eigenvalues on a GPU it is the stream's. Nothing can interrupt a library's
    /// wait for work that another thread queues after that.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    fn engine(&self, stream: &Stream) -> Result<Arc<dyn Engine>> {
        match self.provider {
            Provider::Native => native(stream, self.timeout),
            Provider::Magma => Ok(Arc::new(magma::Magma::of(stream.device(), self.timeout)?)),
        }
    }

    /// A GPU's iterative routines can wait for their stream. Here that wait has a deadline, and holds up
    /// no capture.
    fn catch_up(&self, stream: &Stream) -> clearway::Result<()> {
        match (stream.device().interop().vendor(), self.timeout) {
            (None, _) => Ok(()),
            (Some(_), None) => stream.synchronize(),
            (Some(_), Some(timeout)) => stream.synchronize_timeout(timeout),
        }
    }

    /// Runs a routine, unless one of its matrices is empty, which vendors treat each in their own way.
    fn unless_empty<T: Real>(
        &self,
        stream: &Stream,
        is_empty: bool,
        routine: impl FnOnce(&dyn Routines<T>) -> Result<()>,
    ) -> Result<()> {
        if is_empty { Ok(()) } else { routine(T::routines(&*self.engine(stream)?)) }
    }

    /// Loads the provider and makes its handle now, by factoring a matrix of one element.
    ///
    /// That can **block** until the device is idle, and is counted in
    /// [`Device::library_waits`](clearway::Device::library_waits). Later calls need another handle only
    /// if this one is in use by another thread or by another stream's unfinished work.
    #[track_caller]
    pub fn warm_up(&self, stream: &Stream) -> Result<()> {
        let _site = CallSite::enter();
        self.cholesky(stream, &stream.upload(&[1.0f32])?, 1).map(drop)
    }

    /// Factors an `n` by `n` matrix as `P A = L U`, with partial pivoting.
    /// A pivot of exactly zero is [`Error::Singular`], and one that is not finite is [`Error::NotFinite`].
    #[track_caller]
    pub fn lu<T: Real>(&self, stream: &Stream, a: &Buffer<T>, n: usize) -> Result<Pending<Lu<T>>> {
        let _site = CallSite::enter();
        check_shape(stream, a, n, n)?;
        let (mut factors, mut pivots, mut info) = (duplicate(stream, a)?, stream.zeros(n)?, stream.zeros(1)?);
        let mut diagonal = stream.device().pinned_zeros(n)?;
        self.unless_empty(stream, n == 0, |routines| {
            routines.lu(stream, n, &mut factors, &mut pivots, &mut info)?;
            routines.diagonal(stream, &factors, &mut diagonal)
        })?;
        Pending::new(stream, &info, diagonal, Breakdown::Singular, Lu { factors, pivots })
    }

    /// Gives the `X` of `A X = B`, where `lu` factors `A`, and `b` has `columns` right-hand sides.
    #[track_caller]
    pub fn solve<T: Real>(
        &self,
        stream: &Stream,
        lu: &Lu<T>,
        b: &Buffer<T>,
        columns: usize,
    ) -> Result<Buffer<T>> {
        let _site = CallSite::enter();
        let (n, owner) = (lu.pivots.len(), lu.factors.device());
        check_shape(stream, b, n, columns)?;
        if owner != stream.device() {
            let (owner, here) = (owner.name(), stream.device().name());
            let message = format!(
                "the factors are on {owner}, but the stream is on {here}: use a stream of their device"
            );
            return Err(Error::InvalidArgument(message));
        }
        let mut x = duplicate(stream, b)?;
        self.unless_empty(stream, b.is_empty(), |routines| {
            routines.solve(stream, [n, columns], &lu.factors, &lu.pivots, &mut x)
        })?;
        Ok(x)
    }

    /// Factors a symmetric `n` by `n` matrix as `A = L Lᵀ`. It reads only the lower triangle.
    /// A pivot that is not positive, or not finite, is [`Error::NotPositiveDefinite`].
    #[track_caller]
    pub fn cholesky<T: Real>(
        &self,
        stream: &Stream,
        a: &Buffer<T>,
        n: usize,
    ) -> Result<Pending<Cholesky<T>>> {
        let _site = CallSite::enter();
        check_shape(stream, a, n, n)?;
        let (mut lower, mut info) = (duplicate(stream, a)?, stream.zeros(1)?);
        let mut diagonal = stream.device().pinned_zeros(n)?;
        self.unless_empty(stream, n == 0, |routines| {
            routines.cholesky(stream, n, &mut lower, &mut info)?;
            routines.diagonal(stream, &lower, &mut diagonal)
        })?;
        Pending::new(stream, &info, diagonal, Breakdown::NotPositiveDefinite, Cholesky { lower })
    }

    /// Factors a matrix as `A = Q R`, in the reduced form. Every matrix has such factors.
    #[track_caller]
    pub fn qr<T: Real>(&self, stream: &Stream, a: &Buffer<T>, rows: usize, columns: usize) -> Result<Qr<T>> {
        let _site = CallSite::enter();
        check_shape(stream, a, rows, columns)?;
        let (mut upper, mut q) = (duplicate(stream, a)?, stream.zeros(rows * rows.min(columns))?);
        self.unless_empty(stream, a.is_empty(), |routines| {
            routines.qr(stream, [rows, columns], &mut upper, &mut q)
        })?;
        Ok(Qr { q, upper })
    }

    /// The eigenvalues and eigenvectors of a symmetric `n` by `n` matrix. It reads only the lower triangle.
    ///
    /// On a GPU it **blocks** for the work on the stream (see [`Self::timeout`]) and can block for its own.
    /// It is counted in [`Device::library_waits`](clearway::Device::library_waits), and is an error during
    /// any capture on the device.
    #[track_caller]
    pub fn symmetric_eigen<T: Real>(
        &self,
        stream: &Stream,
        a: &Buffer<T>,
        n: usize,
    ) -> Result<Pending<Eigen<T>>> {
        let _site = CallSite::enter();
        check_shape(stream, a, n, n)?;
        let (mut vectors, mut values, mut info) = (duplicate(stream, a)?, stream.zeros(n)?, stream.zeros(1)?);
        self.unless_empty(stream, n == 0, |routines| {
            self.catch_up(stream)?;
            routines.eigen(stream, n, &mut vectors, &mut values, &mut info)
        })?;
        Pending::new(
            stream,
            &info,
            on_host(stream, &values)?,
            Breakdown::NoConvergence,
            Eigen { values, vectors },
        )
    }

    /// Factors a matrix as `A = U diag(values) Vᵀ`, in the reduced form.
    ///
    /// On a GPU it **blocks** for the work on the stream (see [`Self::timeout`]) and can block for its own.
    /// It is counted in [`Device::library_waits`](clearway::Device::library_waits), and is an error during
    /// any capture on the device.
    #[track_caller]
    pub fn svd<T: Real>(
        &self,
        stream: &Stream,
        a: &Buffer<T>,
        rows: usize,
        columns: usize,
    ) -> Result<Pending<Svd<T>>> {
        let _site = CallSite::enter();
        check_shape(stream, a, rows, columns)?;
        // cuSOLVER takes no wide matrix, so that is factored as its transpose.
        let (m, n, is_wide) = (rows.max(columns), rows.min(columns), rows < columns && rows > 0);
        let mut tall = duplicate(stream, a)?;
        if is_wide {
            tall = transposed(stream, &tall, rows)?;
        }
        let mut svd = Svd { u: stream.zeros(m * n)?, values: stream.zeros(n)?, vt: stream.zeros(n * n)? };
        let mut info = stream.zeros(1)?;
        self.unless_empty(stream, n == 0, |routines| {
            self.catch_up(stream)?;
            routines.svd(stream, [m, n], &mut tall, &mut svd, &mut info)
        })?;
        if is_wide {
            (svd.u, svd.vt) = (transposed(stream, &svd.vt, n)?, transposed(stream, &svd.u, m)?);
        }
        Pending::new(stream, &info, on_host(stream, &svd.values)?, Breakdown::NoConvergence, svd)
    }
}
