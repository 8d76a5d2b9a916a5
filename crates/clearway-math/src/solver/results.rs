//! What the solvers give: factors, and the verdict on whether they exist.

use std::time::Duration;

use clearway::{Buffer, PinnedBuffer, Stream};

use super::Real;
use crate::{Error, Result};

/// What a positive `info` means.
#[derive(Debug, Clone, Copy)]
pub(super) enum Breakdown {
    Singular,
    NotPositiveDefinite,
    NoConvergence,
}

/// The pivots, or the eigenvalues or singular values. A NaN or an infinity anywhere in the factors spreads to
/// one of them, while a vendor's `info` may stay zero.
trait Diagonal: std::fmt::Debug + Send + Sync {
    #[track_caller]
    fn first_not_finite(&self) -> Result<Option<usize>>;
}

impl<T: Real> Diagonal for PinnedBuffer<T> {
    fn first_not_finite(&self) -> Result<Option<usize>> {
        Ok(self.read(|numbers| numbers.iter().position(|&number| !number.into().is_finite()))?)
    }
}

/// Factors whose work is queued. Only once that has ended is it known whether the matrix has any.
#[derive(Debug)]
#[must_use = "only a wait tells whether the factorization succeeded"]
pub struct Pending<F> {
    factors: F,
    info: PinnedBuffer<i32>,
    /// Its copy is queued before that of `info`, so it needs no wait of its own.
    diagonal: Box<dyn Diagonal>,
    breakdown: Breakdown,
}

impl<F> Pending<F> {
    pub(super) fn new<T: Real>(
        stream: &Stream,
        info: &Buffer<i32>,
        diagonal: PinnedBuffer<T>,
        breakdown: Breakdown,
        factors: F,
    ) -> Result<Self> {
        let mut on_host = stream.device().pinned_zeros(1)?;
        stream.copy_to_host(info, &mut on_host)?;
        Ok(Self { factors, info: on_host, diagonal: Box::new(diagonal), breakdown })
    }

    #[track_caller]
    fn judge(&self, info: i32) -> Result<()> {
        let place = info.unsigned_abs() as usize;
        if info < 0 {
            return Err(Error::Unsupported(format!(
                "the vendor's solver refused its argument {place}: update the library, or try another provider"
            )));
        }
        let reported = place.checked_sub(1);
        let Some(pivot) = reported.into_iter().chain(self.diagonal.first_not_finite()?).min() else {
            return Ok(());
        };
        Err(match self.breakdown {
            Breakdown::Singular if reported == Some(pivot) => Error::Singular { pivot },
            Breakdown::Singular => Error::NotFinite { pivot },
            Breakdown::NotPositiveDefinite => Error::NotPositiveDefinite { pivot },
            Breakdown::NoConvergence => Error::NoConvergence,
        })
    }

    /// **Blocks** until the factorization has ended, and gives its factors or why there are none.
    /// It waits for no later work, and for no other stream.
    #[track_caller]
    pub fn wait(self) -> Result<F> {
        self.judge(self.info.read(|info| info[0])?).map(|()| self.factors)
    }

    /// Like [`Self::wait`], but gives up with [`clearway::Error::Timeout`], and can then be called again.
    #[track_caller]
    pub fn wait_timeout(&self, timeout: Duration) -> Result<&F> {
        self.judge(self.info.read_timeout(timeout, |info| info[0])?).map(|()| &self.factors)
    }

    /// The factors, for queueing more work without a wait. If a later wait fails, their numbers and all
    /// that came of them mean nothing.
    pub fn unchecked(&self) -> &F {
        &self.factors
    }
}

/// `P A = L U`, as LAPACK's `getrf` stores it. It cannot be changed, since a solve trusts the pivots.
#[derive(Debug)]
pub struct Lu<T> {
    pub(super) factors: Buffer<T>,
    pub(super) pivots: Buffer<i32>,
}

impl<T> Lu<T> {
    /// `U` on and above the diagonal, and below it `L`, whose own diagonal is ones.
    pub fn factors(&self) -> &Buffer<T> {
        &self.factors
    }

    /// `P`, as swaps in order: row `i` with row `pivots[i] - 1`, where rows are counted from 0.
    pub fn pivots(&self) -> &Buffer<i32> {
        &self.pivots
    }
}

/// `A = L Lᵀ`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cholesky<T> {
    /// `L` is its lower triangle. As in LAPACK, what lies above the diagonal is **not** zeroed.
    pub lower: Buffer<T>,
}

/// `A = Q R`, where `k` is the lesser of the rows and the columns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Qr<T> {
    /// `rows` by `k`, with orthonormal columns.
    pub q: Buffer<T>,
    /// `rows` by `columns`, and `R` is its upper triangle. As in LAPACK, what lies below the diagonal is
    /// **not** zeroed.
    pub upper: Buffer<T>,
}

/// `A = V diag(values) Vᵀ`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Eigen<T> {
    /// The eigenvalues, least first.
    pub values: Buffer<T>,
    /// `V`, whose orthonormal columns are the eigenvectors, in the same order.
    pub vectors: Buffer<T>,
}

/// `A = U diag(values) Vᵀ`, where `k` is the lesser of the rows and the columns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Svd<T> {
    /// `rows` by `k`, with orthonormal columns.
    pub u: Buffer<T>,
    /// The `k` singular values, greatest first.
    pub values: Buffer<T>,
    /// `Vᵀ`: `k` by `columns`, with orthonormal rows.
    pub vt: Buffer<T>,
}
