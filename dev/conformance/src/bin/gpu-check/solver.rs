//! Checks the machine's cuSOLVER or hipSOLVER, by multiplying the factors back together.

use clearway::{Buffer, Runtime, Stream};
use clearway_conformance::Case;
use clearway_driver::Backend;
use clearway_math::solver::{Real, Solver};
use clearway_math::{Error, Result};

pub(crate) const SOLVER_CASES: &[Case] = &[
    Case { name: "solver_factors_multiply_back", needs: &[], run: factors_multiply_back },
    Case { name: "solver_breakdowns_are_errors", needs: &[], run: breakdowns_are_errors },
];

/// A stream of the first GPU. Without the library, it ends the process as a skipped case.
fn warmed_up(backend: &dyn Backend) -> Stream {
    let runtime = Runtime::builder().backend(crate::vendor_of(backend)).build().unwrap();
    let stream = runtime.device(0).unwrap().new_stream().unwrap();
    crate::child::skip_if_unsupported(Solver::new().warm_up(&stream));
    stream
}

/// Column-major, like the solver's.
#[derive(Debug)]
struct Matrix {
    rows: usize,
    values: Vec<f64>,
}

impl Matrix {
    fn new(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f64) -> Self {
        Self { rows, values: Vec::from_iter((0..rows * columns).map(|at| element(at % rows, at / rows))) }
    }

    /// Well conditioned, with values that `f32` holds exactly. A square one is positive definite.
    fn sample(rows: usize, columns: usize) -> Self {
        let diagonal = rows.max(columns) as f64;
        Self::new(
            rows,
            columns,
            |i, j| if i == j { diagonal } else { ((i * j + i + j) % 13) as f64 / 8.0 - 0.75 },
        )
    }

    fn columns(&self) -> usize {
        self.values.len() / self.rows
    }

    fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row + column * self.rows]
    }

    fn transposed(&self) -> Self {
        Self::new(self.columns(), self.rows, |i, j| self.at(j, i))
    }

    /// Its first rows, with zeros below the diagonal.
    fn upper(&self, rows: usize) -> Self {
        Self::new(rows, self.columns(), |i, j| if i <= j { self.at(i, j) } else { 0.0 })
    }

    /// `self * diag(scales)`, where `scales` has one column.
    fn scaled(&self, scales: &Self) -> Self {
        Self::new(self.rows, self.columns(), |i, j| self.at(i, j) * scales.values[j])
    }

    fn times(&self, other: &Self) -> Self {
        Self::new(self.rows, other.columns(), |i, j| {
            (0..other.rows).map(|k| self.at(i, k) * other.at(k, j)).sum()
        })
    }
}

fn multiply_back<T: Real + Into<f64>>(stream: &Stream, narrow: fn(f64) -> T, tolerance: f64) -> Result<()> {
    let solver = Solver::new();
    let upload = |matrix: &Matrix| stream.upload(&Vec::from_iter(matrix.values.iter().copied().map(narrow)));
    let read = |buffer: &Buffer<T>, rows| Matrix {
        rows,
        values: stream.download(buffer).unwrap().into_iter().map(Into::into).collect(),
    };
    let require = |what: &str, got: Matrix, expected: &Matrix| {
        let limit = tolerance * expected.rows.max(expected.columns()) as f64;
        let is_close = got.values.iter().zip(&expected.values).all(|(a, b)| (a - b).abs() <= limit);
        assert!(is_close && got.values.len() == expected.values.len(), "{what}: {got:?}, not {expected:?}");
    };
    for n in [1, 5, 40] {
        let (a, b) = (Matrix::sample(n, n), Matrix::sample(n, 3));
        // With its rows reversed, it cannot be factored without pivots.
        let reversed = Matrix::new(n, n, |i, j| a.at(n - 1 - i, j));
        let lu = solver.lu(stream, &upload(&reversed)?, n)?.wait()?;
        require("LU", reversed.times(&read(&solver.solve(stream, &lu, &upload(&b)?, 3)?, n)), &b);

        let upper = read(&solver.cholesky(stream, &upload(&a)?, n)?.wait()?.lower, n).transposed().upper(n);
        require("Cholesky", upper.transposed().times(&upper), &a);

        let eigen = solver.symmetric_eigen(stream, &upload(&a)?, n)?.wait()?;
        let vectors = read(&eigen.vectors, n);
        require("eigenvalues", vectors.scaled(&read(&eigen.values, n)).times(&vectors.transposed()), &a);
    }
    for (rows, columns) in [(6, 6), (40, 7), (7, 40)] {
        let (a, k) = (Matrix::sample(rows, columns), rows.min(columns));
        let qr = solver.qr(stream, &upload(&a)?, rows, columns)?;
        require("QR", read(&qr.q, rows).times(&read(&qr.upper, rows).upper(k)), &a);

        let svd = solver.svd(stream, &upload(&a)?, rows, columns)?.wait()?;
        require("SVD", read(&svd.u, rows).scaled(&read(&svd.values, k)).times(&read(&svd.vt, k)), &a);
    }
    Ok(())
}

fn factors_multiply_back(backend: &dyn Backend) {
    let stream = warmed_up(backend);
    multiply_back(&stream, |value| value, 1e-11).unwrap();
    multiply_back(&stream, |value| value as f32, 1e-4).unwrap();
}

fn breakdowns_are_errors(backend: &dyn Backend) {
    let (stream, solver) = (warmed_up(backend), Solver::new());
    let singular = stream.upload(&[1.0f64, 2.0, 2.0, 4.0]).unwrap();
    let lu = solver.lu(&stream, &singular, 2).unwrap().wait();
    assert!(matches!(lu, Err(Error::Singular { pivot: 1, .. })), "{lu:?}");
    let indefinite = stream.upload(&[1.0f64, 2.0, 2.0, 1.0]).unwrap();
    let cholesky = solver.cholesky(&stream, &indefinite, 2).unwrap().wait();
    assert!(matches!(cholesky, Err(Error::NotPositiveDefinite { pivot: 1, .. })), "{cholesky:?}");
    // It is larger than the smallest page.
    let n = 520;
    let infinite =
        Matrix::new(n, n, |i, j| if (i, j) == (n - 1, n - 1) { f64::INFINITY } else { f64::from(i == j) });
    let cholesky = solver.cholesky(&stream, &stream.upload(&infinite.values).unwrap(), n).unwrap().wait();
    assert!(matches!(cholesky, Err(Error::NotPositiveDefinite { pivot: 519, .. })), "{cholesky:?}");
}
