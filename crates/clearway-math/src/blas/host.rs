//! Products on a host device, through the `gemm` crate.
//!
//! It multiplies `f32` and `f64` in place. The 16-bit types are widened to `f32` a tile at a time, in the
//! stream's workspace, so that a sum is rounded to 16 bits only once.

use std::f64::consts::FRAC_2_PI;
use std::sync::OnceLock;

use clearway::{Buffer, Stream};
use gemm::Parallelism;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::element::Kind;
use super::shape::{Call, Matrix, Product};
use super::{Activation, Element, Share};
use crate::Result;

/// The side of a tile, where the workspace has no room for longer ones and they lie on the stack.
const LEAST_TILE: usize = 32;

pub(super) fn queue<T: Element>(stream: &Stream, call: &mut Call<'_, T>, share: Share) -> Result<()> {
    let (product, activation, has_bias) =
        (call.product, call.epilogue.activation, call.epilogue.bias.is_some());
    let words = share.bytes as usize / size_of::<f32>();
    Ok(stream.with_workspace(share.whole_bytes, |workspace| {
        let workspace = workspace.expose_provenance();
        stream.run_repeating(call.operands(), move |(a, b, bias, c)| {
            let finish = Finish { bias: has_bias.then_some(bias), activation };
            for index in 0..product.batch {
                let (a, b) = (&a[index * product.a.stride..], &b[index * product.b.stride..]);
                let c = &mut c[index * product.c.stride..];
                if matches!(T::KIND, Kind::F32 | Kind::F64) {
                    in_place(&product, a, b, c, &finish);
                } else if words < 3 * LEAST_TILE * LEAST_TILE {
                    in_tiles(&product, a, b, c, &finish, &mut [0.0; 3 * LEAST_TILE * LEAST_TILE]);
                } else {
                    let start = std::ptr::with_exposed_provenance_mut(workspace);
                    // SAFETY: this closure was queued within `with_workspace`, so while it runs that many
                    // aligned bytes are its own. On a host device they are mapped, and any are a valid `f32`.
                    in_tiles(&product, a, b, c, &finish, unsafe {
                        std::slice::from_raw_parts_mut(start, words)
                    });
                }
            }
        })
    })??)
}

/// What the time of a product depends on.
pub(super) fn version() -> String {
    let threads = pool().map_or(1, ThreadPool::current_num_threads);
    format!("clearway-math {} on {threads} threads", env!("CARGO_PKG_VERSION"))
}

/// Copies `batch` matrices of one size between two layouts, which lie within their buffers.
pub(super) fn copy<T: Element>(
    stream: &Stream,
    (from, of_from): (&Buffer<T>, Matrix),
    (to, of_to): (&mut Buffer<T>, Matrix),
    batch: usize,
) -> Result<()> {
    Ok(stream.run_repeating((from, to), move |(from, to)| {
        for (index, row) in (0..batch).flat_map(|index| (0..of_from.rows).map(move |row| (index, row))) {
            let [source, target] =
                [of_from, of_to].map(|matrix| index * matrix.stride + row * matrix.leading);
            to[target..][..of_to.columns].copy_from_slice(&from[source..][..of_from.columns]);
        }
    })?)
}

struct Finish<'a, T> {
    bias: Option<&'a [T]>,
    activation: Option<Activation>,
}

impl<T: Element> Finish<'_, T> {
    #[inline]
    fn apply(&self, value: f64, column: usize) -> T {
        let x = self.bias.map_or(value, |bias| value + bias[column].widen());
        T::narrow(match self.activation {
            Some(Activation::Relu) if x < 0.0 => 0.0,
            Some(Activation::Gelu) => {
                0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh())
            }
            _ => x,
        })
    }
}

/// A matrix as the product uses it: its elements, and the steps to the next row and the next column.
#[derive(Clone, Copy)]
struct View<'a, T> {
    data: &'a [T],
    down: usize,
    right: usize,
}

impl<'a, T: Element> View<'a, T> {
    fn new(data: &'a [T], matrix: &Matrix) -> Self {
        let (down, right) = if matrix.transposed { (1, matrix.leading) } else { (matrix.leading, 1) };
        Self { data, down, right }
    }

    /// Copies the tile of `size` that starts at `corner`, keeping the order in which it is stored.
    fn widen<'t>(self, corner: [usize; 2], size: [usize; 2], tile: &'t mut [f32]) -> View<'t, f32> {
        let data = &self.data[corner[0] * self.down + corner[1] * self.right..];
        let (step, length, down, right) = if self.right == 1 {
            (self.down, size[1], size[1], 1)
        } else {
            (self.right, size[0], 1, size[0])
        };
        for (index, line) in tile[..size[0] * size[1]].chunks_exact_mut(length).enumerate() {
            line.iter_mut().zip(&data[index * step..]).for_each(|(to, from)| *to = from.widen() as f32);
        }
        View { data: tile, down, right }
    }

    fn holds(&self, rows: usize, columns: usize) -> bool {
        (rows - 1) * self.down + (columns - 1) * self.right < self.data.len()
    }
}

/// The threads of all host products, or `None` if they cannot be started. Rayon's global pool will not do:
/// its threads may all be the user's, waiting for the very stream that needs them.
pub(crate) fn pool() -> Option<&'static ThreadPool> {
    static POOL: OnceLock<Option<ThreadPool>> = OnceLock::new();
    POOL.get_or_init(|| ThreadPoolBuilder::new().thread_name(|index| format!("gemm {index}")).build().ok())
        .as_ref()
}

/// `C = alpha * A * B + beta * C`, for `f32` or `f64` and sizes that are not 0.
fn multiply<T: Element>(
    [m, n, k]: [usize; 3],
    (a, b): (View<'_, T>, View<'_, T>),
    (c, leading): (&mut [T], usize),
    [alpha, beta]: [f64; 2],
) {
    assert!(
        a.holds(m, k)
            && b.holds(k, n)
            && View { data: c, down: leading, right: 1 }.holds(m, n)
            && leading >= n
    );
    let (alpha, beta) = (T::narrow(alpha), T::narrow(beta));
    let [a_right, a_down, b_right, b_down, c_down] =
        [a.right, a.down, b.right, b.down, leading].map(|step| step as isize);
    let mut run = |threads| {
        let (a, b, c, reads_c) = (a.data.as_ptr(), b.data.as_ptr(), c.as_mut_ptr(), beta.widen() != 0.0);
        // SAFETY: every element that it reaches lies in its slice, and C's rows do not overlap (checked above).
        // The crate calls the factor of C alpha, and that of the product beta.
        unsafe {
            gemm::gemm(
                m, n, k, c, 1, c_down, reads_c, a, a_right, a_down, b, b_right, b_down, beta, alpha, false,
                false, false, threads,
            );
        }
    };
    // The crate would not split a smaller product, so that is spared the trip to another thread.
    let is_large = m.saturating_mul(n).saturating_mul(k) >= gemm::get_threading_threshold();
    match is_large.then(pool).flatten() {
        Some(pool) => pool.install(|| run(Parallelism::Rayon(0))),
        None => run(Parallelism::None),
    }
}

fn in_place<T: Element>(product: &Product, a: &[T], b: &[T], c: &mut [T], finish: &Finish<'_, T>) {
    let Product { m, n, k, alpha, beta, .. } = *product;
    multiply(
        [m, n, k],
        (View::new(a, &product.a), View::new(b, &product.b)),
        (c, product.c.leading),
        [alpha, beta],
    );
    if finish.bias.is_some() || finish.activation.is_some() {
        for row in c.chunks_mut(product.c.leading).take(m) {
            row[..n]
                .iter_mut()
                .enumerate()
                .for_each(|(column, value)| *value = finish.apply(value.widen(), column));
        }
    }
}

fn in_tiles<T: Element>(
    product: &Product,
    a: &[T],
    b: &[T],
    c: &mut [T],
    finish: &Finish<'_, T>,
    scratch: &mut [f32],
) {
    let Product { m, n, k, alpha, .. } = *product;
    let beta = f64::from(product.beta as f32);
    let (a, b) = (View::new(a, &product.a), View::new(b, &product.b));
    let side = (scratch.len() / 3).isqrt() / LEAST_TILE * LEAST_TILE;
    let (a_tile, rest) = scratch.split_at_mut(side * side);
    let (b_tile, sums) = rest.split_at_mut(side * side);
    let pieces = |whole: usize| (0..whole).step_by(side).map(move |start| (start, side.min(whole - start)));
    for (top, rows) in pieces(m) {
        for (left, columns) in pieces(n) {
            for (start, depth) in pieces(k) {
                let tiles = (
                    a.widen([top, start], [rows, depth], a_tile),
                    b.widen([start, left], [depth, columns], b_tile),
                );
                multiply(
                    [rows, columns, depth],
                    tiles,
                    (sums, columns),
                    [alpha, if start == 0 { 0.0 } else { 1.0 }],
                );
            }
            for (row, sums) in sums.chunks_exact(columns).take(rows).enumerate() {
                let line = &mut c[(top + row) * product.c.leading + left..];
                for (column, (value, &sum)) in line.iter_mut().zip(sums).enumerate() {
                    let old = if beta == 0.0 { 0.0 } else { beta * value.widen() };
                    *value = finish.apply(f64::from(sum) + old, left + column);
                }
            }
        }
    }
}
