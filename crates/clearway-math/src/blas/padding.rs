//! A product whose sizes are rounded up, so that the libraries' aligned kernels can take it.

use clearway::{Buffer, Category, Stream};

use super::shape::{Call, LARGEST, Matrix, Product};
use super::{Blas, Element, Epilogue, host};
use crate::Result;

/// The kernels that use tensor cores want rows of whole 16-byte words.
const ALIGNMENT_BYTES: usize = 16;

/// The multiplications for each element that is read or written, from which a product of 16-bit and of wider
/// elements counts as compute-bound. They lie below the balance of current GPUs, since timing has the last word.
const COMPUTE_BOUND: [f64; 2] = [32.0, 8.0];

/// The product with aligned sizes, if its own are not, and it is compute-bound.
pub(super) fn padded<T>(product: &Product) -> Option<Product> {
    let sizes = [product.m, product.n, product.k];
    let aligned =
        sizes.map(|size| if size == 1 { 1 } else { size.next_multiple_of(ALIGNMENT_BYTES / size_of::<T>()) });
    let [m, n, k] = sizes.map(|size| size as f64);
    let is_compute_bound =
        m * n * k / (m * k + n * k + m * n) >= COMPUTE_BOUND[usize::from(size_of::<T>() > 2)];
    if aligned == sizes || !is_compute_bound || aligned.iter().any(|&size| size > LARGEST) {
        return None;
    }
    // A matrix whose own sizes are aligned is used where it lies.
    let grow = |matrix: Matrix, (rows, columns): (usize, usize)| {
        let (rows, columns) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
        let stride = if matrix.stride == 0 { 0 } else { rows * columns };
        let grown = Matrix { rows, columns, leading: columns, stride, ..matrix };
        if has_grown(matrix, grown) { grown } else { matrix }
    };
    let [m, n, k] = aligned;
    let (a, b, c) = (grow(product.a, (m, k)), grow(product.b, (k, n)), grow(product.c, (m, n)));
    Some(Product { m, n, k, a, b, c, ..*product })
}

fn has_grown(plain: Matrix, padded: Matrix) -> bool {
    (plain.rows, plain.columns) != (padded.rows, padded.columns)
}

/// The memory that the padded copies take.
pub(super) fn bytes<T>(plain: &Product, padded: &Product) -> u64 {
    let pairs = [(plain.a, padded.a), (plain.b, padded.b), (plain.c, padded.c)];
    let copies = pairs.into_iter().filter(|&(plain, padded)| has_grown(plain, padded));
    let elements = copies.map(|(_, padded)| padded.needs(plain.batch)).sum::<u128>() + padded.n as u128;
    (elements * size_of::<T>() as u128).try_into().unwrap_or(u64::MAX)
}

impl Blas {
    /// Has `multiply` queue `padded` on copies of the operands, and copies the result back. If the copies do
    /// not fit or `multiply` fails, C is left as it was.
    pub(super) fn queue_padded<T: Element>(
        &self,
        stream: &Stream,
        call: &mut Call<'_, T>,
        padded: Product,
        multiply: impl FnOnce(&mut Call<'_, T>) -> Result<()>,
    ) -> Result<()> {
        let (plain, scratch) = (call.product, stream.in_category(Category::Workspace));
        let count = |matrix: Matrix| if matrix.stride == 0 { 1 } else { plain.batch };
        let corner =
            |plain: Matrix, padded: Matrix| Matrix { rows: plain.rows, columns: plain.columns, ..padded };
        let pad = |buffer: Option<&Buffer<T>>, from: Matrix, to: Matrix| -> Result<_> {
            if !has_grown(from, to) {
                return Ok(None);
            }
            let len = to.needs(count(to)).try_into().unwrap_or(usize::MAX);
            // SAFETY: only a C that is not read has no buffer to copy, and the product writes all of it.
            let Some(buffer) = buffer else { return Ok(Some(unsafe { scratch.uninit(len) }?)) };
            let mut copy = scratch.zeros(len)?;
            self.copy(stream, (buffer, from), (&mut copy, corner(from, to)), count(to))?;
            Ok(Some(copy))
        };
        let row = |columns| Matrix { rows: 1, columns, leading: columns, stride: 0, transposed: false };
        let (a, b) = (pad(Some(call.a), plain.a, padded.a)?, pad(Some(call.b), plain.b, padded.b)?);
        let bias =
            call.epilogue.bias.map_or(Ok(None), |bias| pad(Some(bias), row(plain.n), row(padded.n)))?;
        let mut c = pad((plain.beta != 0.0).then_some(&*call.c), plain.c, padded.c)?;
        multiply(&mut Call {
            product: Product { alpha: plain.alpha, beta: plain.beta, ..padded },
            a: a.as_ref().unwrap_or(call.a),
            b: b.as_ref().unwrap_or(call.b),
            c: c.as_mut().unwrap_or(call.c),
            epilogue: Epilogue { bias: bias.as_ref().or(call.epilogue.bias), ..call.epilogue },
        })?;
        c.map_or(Ok(()), |c| {
            self.copy(stream, (&c, corner(plain.c, padded.c)), (call.c, plain.c), plain.batch)
        })
    }

    fn copy<T: Element>(
        &self,
        stream: &Stream,
        from: (&Buffer<T>, Matrix),
        to: (&mut Buffer<T>, Matrix),
        batch: usize,
    ) -> Result<()> {
        match self.state.vendor {
            Some(vendor) => self.lt(vendor)?.copy(stream, from, to, batch),
            None => host::copy(stream, from, to, batch),
        }
    }
}
