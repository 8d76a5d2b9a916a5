//! What a product is to compute, and the checks that keep it within its buffers.

use clearway::Buffer;

use crate::{Error, Result};

/// The vendors take sizes as 32-bit integers. The host has the same limit, so that programs carry over.
pub(super) const LARGEST: usize = i32::MAX as usize;

/// The product `C = alpha * A * B + beta * C`, where A is `m` by `k`, B is `k` by `n` and C is `m` by `n`.
///
/// Matrices are row-major, as in NumPy. For column-major ones, swap A with B and `m` with `n`.
/// By default they are dense and not transposed, `alpha` is 1 and `beta` is 0.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Gemm {
    sizes: [usize; 3],
    transposed: [bool; 2],
    leading: Option<[usize; 3]>,
    batch: usize,
    strides: Option<[usize; 3]>,
    alpha: f64,
    beta: f64,
}

impl Gemm {
    /// A product of these sizes, any of which may be 0.
    pub fn new(m: usize, n: usize, k: usize) -> Self {
        let (leading, strides) = (None, None);
        Self { sizes: [m, n, k], transposed: [false; 2], leading, batch: 1, strides, alpha: 1.0, beta: 0.0 }
    }

    /// Whether A's buffer holds its transpose, which is `k` by `m`.
    pub fn transpose_a(self, transposed: bool) -> Self {
        Self { transposed: [transposed, self.transposed[1]], ..self }
    }

    /// Whether B's buffer holds its transpose, which is `n` by `k`, as a linear layer's weights do.
    pub fn transpose_b(self, transposed: bool) -> Self {
        Self { transposed: [self.transposed[0], transposed], ..self }
    }

    /// The elements from the start of one stored row to the next. What lies between C's rows is left alone.
    pub fn leading_dimensions(self, a: usize, b: usize, c: usize) -> Self {
        Self { leading: Some([a, b, c]), ..self }
    }

    /// Makes it `count` products. Each buffer's matrices follow one another, unless [`Self::strides`]
    /// says otherwise.
    pub fn batch(self, count: usize) -> Self {
        Self { batch: count, ..self }
    }

    /// The elements from the start of one matrix of a batch to the next. With 0, all products share
    /// one A or one B. Each C must end before the next begins.
    pub fn strides(self, a: usize, b: usize, c: usize) -> Self {
        Self { strides: Some([a, b, c]), ..self }
    }

    /// The factor of `A * B`. With 0, A and B are not read.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The factor of C's old contents. With 0, they are not read.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// The product, if it stays within buffers of these lengths.
    pub(super) fn check(&self, lengths: [usize; 3]) -> Result<Product> {
        let Self { sizes: [m, n, k], transposed, batch, alpha, beta, .. } = *self;
        if let Some(size) = [m, n, k, batch].into_iter().find(|&size| size > LARGEST) {
            return Err(Error::InvalidArgument(format!(
                "a size is {size}, but at most {LARGEST} is allowed: split the product"
            )));
        }
        let matrix = |at: usize, (rows, columns), transposed| {
            let (rows, columns): (usize, usize) = if transposed { (columns, rows) } else { (rows, columns) };
            let leading = self.leading.map_or(columns, |all| all[at]);
            let stride = self.strides.map_or(rows.saturating_mul(leading), |all| all[at]);
            Matrix { rows, columns, leading, stride, transposed }.checked(
                ["A", "B", "C"][at],
                batch,
                lengths[at],
            )
        };
        let (a, b) = (matrix(0, (m, k), transposed[0])?, matrix(1, (k, n), transposed[1])?);
        let c = matrix(2, (m, n), false)?;
        if batch > 1 && (c.stride as u128) < c.span() {
            return Err(Error::InvalidArgument(format!(
                "C's stride is {}, but each of its matrices spans {} elements: give a stride of at least that",
                c.stride,
                c.span()
            )));
        }
        Ok(Product { m, n, k, batch, a, b, c, alpha, beta })
    }
}

/// A function that is applied to each element of a result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// GELU in its approximation by `tanh`, which is the one that the vendors have.
    Gelu,
}

/// What [`Blas::matmul`](super::Blas::matmul) does to a product: it adds a bias, and then applies an
/// activation. By default it does neither.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Epilogue<'a, T> {
    pub(super) bias: Option<&'a Buffer<T>>,
    pub(super) activation: Option<Activation>,
}

impl<'a, T> Epilogue<'a, T> {
    /// The defaults.
    pub fn new() -> Self {
        Self { bias: None, activation: None }
    }

    /// Exactly `n` elements, which are added to each row of each C.
    pub fn bias(self, bias: &'a Buffer<T>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The function to apply last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bias.is_none() && self.activation.is_none()
    }
}

impl<T> Default for Epilogue<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

/// Row-major matrices, as they are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
    pub stride: usize,
    pub transposed: bool,
}

impl Matrix {
    /// The elements from one matrix's first to its last.
    fn span(&self) -> u128 {
        match (self.rows, self.columns) {
            (0, _) | (_, 0) => 0,
            (rows, columns) => (rows - 1) as u128 * self.leading as u128 + columns as u128,
        }
    }

    /// The elements that a buffer needs for `batch` of them.
    pub(super) fn needs(&self, batch: usize) -> u128 {
        match (batch, self.span()) {
            (0, _) | (_, 0) => 0,
            (batch, span) => (batch - 1) as u128 * self.stride as u128 + span,
        }
    }

    fn checked(self, name: &str, batch: usize, length: usize) -> Result<Self> {
        let Self { rows, columns, leading, stride, .. } = self;
        if !(columns..=LARGEST).contains(&leading) {
            return Err(Error::InvalidArgument(format!(
                "{name}'s leading dimension is {leading}, but it is stored as {rows} by {columns}: \
                 give one from {columns} to {LARGEST}"
            )));
        }
        let needed = self.needs(batch);
        if needed > length as u128 {
            let batch =
                if batch > 1 { format!(", {batch} times at a stride of {stride}") } else { String::new() };
            return Err(Error::InvalidArgument(format!(
                "{name} needs {needed} elements ({rows} by {columns} with a leading dimension of {leading}{batch}), \
                 but its buffer has {length}: check the sizes and the transposes"
            )));
        }
        // A stride that is never taken was not checked, and some libraries check it all the same.
        Ok(Self { stride: if batch > 1 { stride } else { rows.saturating_mul(leading) }, ..self })
    }
}

/// A product whose every element lies within its buffers, whose sizes and leading dimensions fit in 31
/// bits, and whose C matrices do not overlap.
#[derive(Debug, Clone, Copy)]
pub(super) struct Product {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub alpha: f64,
    pub beta: f64,
}

impl Product {
    /// The same C, with a column of `m` elements as A and a row of `n` as B.
    pub(super) fn of_vectors(self) -> Self {
        let matrix = |rows, columns| Matrix { rows, columns, leading: columns, stride: 0, transposed: false };
        Self { k: 1, a: matrix(self.m, 1), b: matrix(1, self.n), alpha: 1.0, ..self }
    }
}

/// A product that is not empty, with the buffers that it was checked against.
pub(super) struct Call<'a, T> {
    pub product: Product,
    pub a: &'a Buffer<T>,
    pub b: &'a Buffer<T>,
    pub c: &'a mut Buffer<T>,
    pub epilogue: Epilogue<'a, T>,
}

impl<T> Call<'_, T> {
    /// A, B, the bias and C. Without a bias, A takes its place.
    pub(super) fn operands(&mut self) -> (&Buffer<T>, &Buffer<T>, &Buffer<T>, &mut Buffer<T>) {
        (self.a, self.b, self.epilogue.bias.unwrap_or(self.a), self.c)
    }
}
