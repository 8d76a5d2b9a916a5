//! What a provider must do, and the element types that it does it for.

use std::sync::{Arc, OnceLock};

use clearway::{Buffer, Category, Device, Pod, Stream};

pub(super) use sealed::{Engine, Routines};

use crate::Result;

/// An element that the solvers take: `f32` or `f64`.
///
/// It is sealed: only Clearway implements it.
pub trait Real: sealed::Precision {}

impl Real for f32 {}
impl Real for f64 {}

// These are `pub` only because `Real` leads to them. No other crate can name them.
#[allow(unreachable_pub)]
mod sealed {
    use clearway::{Buffer, PinnedBuffer, Pod, Stream};

    use crate::Result;
    use crate::solver::Svd;

    pub trait Precision: Pod + Send + Sync + Into<f64> {
        /// Its place in a pair, where single precision comes first.
        const INDEX: usize;

        fn routines(engine: &dyn Engine) -> &dyn Routines<Self>;
    }

    pub trait Engine: Routines<f32> + Routines<f64> {}

    impl<E: Routines<f32> + Routines<f64>> Engine for E {}

    /// LAPACK's routines, which overwrite `a`, and set an `info` that was zero if they break down.
    ///
    /// Only `Solver` calls them, and every provider leans on **the shape rule** that it keeps: each buffer
    /// is on the stream's device and has exactly the elements of its shape, no side is zero, every length
    /// fits an `i32`, and the pivots given to `solve` came from `lu`.
    pub trait Routines<T> {
        fn lu(
            &self,
            stream: &Stream,
            n: usize,
            a: &mut Buffer<T>,
            pivots: &mut Buffer<i32>,
            info: &mut Buffer<i32>,
        ) -> Result<()>;

        /// The shape is that of `b`.
        fn solve(
            &self,
            stream: &Stream,
            shape: [usize; 2],
            factors: &Buffer<T>,
            pivots: &Buffer<i32>,
            b: &mut Buffer<T>,
        ) -> Result<()>;

        fn cholesky(
            &self,
            stream: &Stream,
            n: usize,
            a: &mut Buffer<T>,
            info: &mut Buffer<i32>,
        ) -> Result<()>;

        /// Queues a copy of the diagonal of `a`, which is square.
        fn diagonal(&self, stream: &Stream, a: &Buffer<T>, to: &mut PinnedBuffer<T>) -> Result<()>;

        /// `q` comes as zeros.
        fn qr(&self, stream: &Stream, shape: [usize; 2], a: &mut Buffer<T>, q: &mut Buffer<T>) -> Result<()>;

        fn eigen(
            &self,
            stream: &Stream,
            n: usize,
            a: &mut Buffer<T>,
            values: &mut Buffer<T>,
            info: &mut Buffer<i32>,
        ) -> Result<()>;

        /// There are at least as many rows as columns.
        fn svd(
            &self,
            stream: &Stream,
            shape: [usize; 2],
            a: &mut Buffer<T>,
            svd: &mut Svd<T>,
            info: &mut Buffer<i32>,
        ) -> Result<()>;
    }

    impl Precision for f32 {
        const INDEX: usize = 0;

        fn routines(engine: &dyn Engine) -> &dyn Routines<Self> {
            engine
        }
    }

    impl Precision for f64 {
        const INDEX: usize = 1;

        fn routines(engine: &dyn Engine) -> &dyn Routines<Self> {
            engine
        }
    }
}

/// Memory for one call, which stands in the ledger as a workspace.
///
/// # Safety
/// Each element is written before it is read.
pub(super) unsafe fn scratch<T: Pod>(stream: &Stream, len: usize) -> Result<Buffer<T>> {
    // SAFETY: as the caller says.
    Ok(unsafe { stream.in_category(Category::Workspace).uninit(len) }?)
}

/// The device's one `L`, which `load` makes on first use. A failure is not remembered.
pub(super) fn loaded<L: Send + Sync + 'static>(
    device: &Device,
    load: impl FnOnce() -> Result<L>,
) -> Result<Arc<L>> {
    let slot = device.interop().state(OnceLock::<Arc<L>>::new);
    match slot.get() {
        Some(known) => Ok(known.clone()),
        None => load().map(|made| slot.get_or_init(|| Arc::new(made)).clone()),
    }
}

/// Whether an iteration on these numbers can converge. On others, some never end.
pub(super) fn are_finite<T: Real>(numbers: &[T]) -> bool {
    numbers.iter().all(|&number| number.into().is_finite())
}
