//! Plain column-major arithmetic, to check results by.

use clearway::{Buffer, Stream};
use clearway_math::solver::Real;

pub(crate) trait Element: Real + Into<f64> + std::fmt::Debug {
    /// The error allowed, as a share of a matrix's largest element.
    const TOLERANCE: f64;

    fn round(value: f64) -> Self;
}

impl Element for f32 {
    const TOLERANCE: f64 = 2e-4;

    fn round(value: f64) -> Self {
        value as f32
    }
}

impl Element for f64 {
    const TOLERANCE: f64 = 1e-10;

    fn round(value: f64) -> Self {
        value
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub data: Vec<f64>,
}

impl Matrix {
    pub(crate) fn of(rows: usize, columns: usize, mut element: impl FnMut(usize, usize) -> f64) -> Self {
        Self { rows, columns, data: (0..rows * columns).map(|at| element(at % rows, at / rows)).collect() }
    }

    pub(crate) fn diagonal(values: &[f64]) -> Self {
        Self::of(values.len(), values.len(), |i, j| if i == j { values[i] } else { 0.0 })
    }

    pub(crate) fn identity(n: usize) -> Self {
        Self::diagonal(&vec![1.0; n])
    }

    pub(crate) fn at(&self, i: usize, j: usize) -> f64 {
        self.data[i + j * self.rows]
    }

    pub(crate) fn transposed(&self) -> Self {
        Self::of(self.columns, self.rows, |i, j| self.at(j, i))
    }

    pub(crate) fn times(&self, other: &Self) -> Self {
        Self::of(self.rows, other.columns, |i, j| {
            (0..self.columns).map(|k| self.at(i, k) * other.at(k, j)).sum()
        })
    }

    /// The upper triangle, without the rows that lie wholly below it.
    pub(crate) fn upper(&self) -> Self {
        Self::of(self.rows.min(self.columns), self.columns, |i, j| if i <= j { self.at(i, j) } else { 0.0 })
    }

    pub(crate) fn lower(&self) -> Self {
        self.transposed().upper().transposed()
    }

    /// The sign of an eigenvector, a singular vector or a column of Q is the solver's choice.
    pub(crate) fn magnitudes(&self) -> Self {
        Self::of(self.rows, self.columns, |i, j| self.at(i, j).abs())
    }

    pub(crate) fn upload<T: Element>(&self, stream: &Stream) -> Buffer<T> {
        stream.upload(&self.data.iter().map(|&value| T::round(value)).collect::<Vec<_>>()).unwrap()
    }

    #[track_caller]
    pub(crate) fn download<T: Element>(
        stream: &Stream,
        buffer: &Buffer<T>,
        rows: usize,
        columns: usize,
    ) -> Self {
        assert_eq!(buffer.len(), rows * columns);
        Self { rows, columns, data: stream.download(buffer).unwrap().into_iter().map(Into::into).collect() }
    }

    #[track_caller]
    pub(crate) fn assert_near<T: Element>(&self, expected: &Self) {
        assert_eq!((self.rows, self.columns), (expected.rows, expected.columns));
        let allowed = T::TOLERANCE * expected.data.iter().fold(1.0, |most, value| value.abs().max(most));
        for (at, (got, wanted)) in self.data.iter().zip(&expected.data).enumerate() {
            let (rows, columns) = (self.rows, self.columns);
            assert!(
                (got - wanted).abs() <= allowed,
                "element {at} of {rows} by {columns} is {got}, not {wanted}"
            );
        }
    }
}
