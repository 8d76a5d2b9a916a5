//! Every provider gives NumPy's answers, and factors that multiply back to their matrix.

use clearway_math::solver::{Provider, Solver};

use crate::matrix::{Element, Matrix};
use crate::rig::{Rig, everywhere, on_gpus};

// Each of these runs one routine, checks the identity that defines it, and gives NumPy's form of the result.

fn solve<T: Element>(Rig { stream, solver, .. }: &Rig, a: &Matrix, b: &Matrix) -> Vec<Matrix> {
    let (n, input) = (a.rows, a.upload::<T>(stream));
    let lu = solver.lu(stream, &input, n).unwrap().wait().unwrap();
    let packed = Matrix::download(stream, lu.factors(), n, n);
    let l = Matrix::of(n, n, |i, j| if i > j { packed.at(i, j) } else { f64::from(i == j) });
    let mut order: Vec<_> = (0..n).collect();
    for (row, pivot) in stream.download(lu.pivots()).unwrap().into_iter().enumerate() {
        order.swap(row, pivot as usize - 1);
    }
    l.times(&packed.upper()).assert_near::<T>(&Matrix::of(n, n, |i, j| a.at(order[i], j)));
    Matrix::download(stream, &input, n, n).assert_near::<T>(a);
    let x = solver.solve(stream, &lu, &b.upload(stream), b.columns).unwrap();
    let x = Matrix::download(stream, &x, n, b.columns);
    a.times(&x).assert_near::<T>(b);
    vec![x]
}

fn cholesky<T: Element>(Rig { stream, solver, .. }: &Rig, a: &Matrix) -> Vec<Matrix> {
    let factor = solver.cholesky(stream, &a.upload::<T>(stream), a.rows).unwrap().wait().unwrap();
    let l = Matrix::download(stream, &factor.lower, a.rows, a.rows).lower();
    l.times(&l.transposed()).lower().assert_near::<T>(&a.lower());
    vec![l]
}

#[track_caller]
fn assert_orthonormal<T: Element>(columns: &Matrix) {
    columns.transposed().times(columns).assert_near::<T>(&Matrix::identity(columns.columns));
}

fn qr<T: Element>(Rig { stream, solver, .. }: &Rig, a: &Matrix) -> Vec<Matrix> {
    let qr = solver.qr(stream, &a.upload::<T>(stream), a.rows, a.columns).unwrap();
    let q = Matrix::download(stream, &qr.q, a.rows, a.rows.min(a.columns));
    let r = Matrix::download(stream, &qr.upper, a.rows, a.columns).upper();
    assert_orthonormal::<T>(&q);
    q.times(&r).assert_near::<T>(a);
    vec![q, r]
}

fn eigh<T: Element>(Rig { stream, solver, .. }: &Rig, a: &Matrix) -> Vec<Matrix> {
    let n = a.rows;
    let eigen = solver.symmetric_eigen(stream, &a.upload::<T>(stream), n).unwrap().wait().unwrap();
    let (values, v) =
        (Matrix::download(stream, &eigen.values, n, 1), Matrix::download(stream, &eigen.vectors, n, n));
    assert!(values.data.is_sorted());
    assert_orthonormal::<T>(&v);
    v.times(&Matrix::diagonal(&values.data)).times(&v.transposed()).lower().assert_near::<T>(&a.lower());
    vec![values, v]
}

fn svd<T: Element>(Rig { stream, solver, .. }: &Rig, a: &Matrix) -> Vec<Matrix> {
    let k = a.rows.min(a.columns);
    let svd = solver.svd(stream, &a.upload::<T>(stream), a.rows, a.columns).unwrap().wait().unwrap();
    let (u, vt) =
        (Matrix::download(stream, &svd.u, a.rows, k), Matrix::download(stream, &svd.vt, k, a.columns));
    let values = Matrix::download(stream, &svd.values, k, 1);
    assert!(values.data.iter().all(|&value| value >= 0.0));
    assert_orthonormal::<T>(&u);
    assert_orthonormal::<T>(&vt.transposed());
    u.times(&Matrix::diagonal(&values.data)).times(&vt).assert_near::<T>(a);
    vec![u, values, vt]
}

fn parse(field: &str) -> Matrix {
    let numbers: Vec<f64> = field.split(' ').map(|number| number.parse().unwrap()).collect();
    Matrix { rows: numbers[0] as usize, columns: numbers[1] as usize, data: numbers[2..].to_vec() }
}

fn compare_with_numpy<T: Element>(rig: &Rig) {
    for line in include_str!("numpy.txt").lines().skip(1) {
        let (routine, fields) = line.split_once(" | ").unwrap();
        let matrices: Vec<_> = fields.split(" | ").map(parse).collect();
        let a = &matrices[0];
        println!("{routine} of {} by {} in {}", a.rows, a.columns, std::any::type_name::<T>());
        let results = match routine {
            "solve" => solve::<T>(rig, a, &matrices[1]),
            "cholesky" => cholesky::<T>(rig, a),
            "qr" => qr::<T>(rig, a),
            "eigh" => eigh::<T>(rig, a),
            "svd" => svd::<T>(rig, a),
            _ => panic!("no routine is called {routine}"),
        };
        // The identities above have checked each sign that is not the solver's choice.
        for (result, expected) in results.iter().rev().zip(matrices.iter().rev()) {
            result.magnitudes().assert_near::<T>(&expected.magnitudes());
        }
    }
}

#[test]
fn results_match_numpys_in_odd_and_empty_shapes() {
    everywhere(|rig| {
        compare_with_numpy::<f32>(rig);
        compare_with_numpy::<f64>(rig);
    });
}

fn factor_in_every_way<T: Element>(rig: &Rig, n: usize) {
    let mut random = fastrand::Rng::with_seed(n as u64);
    let mut noise = |rows, columns| Matrix::of(rows, columns, |_, _| random.f64() - 0.5);
    // Its large elements are off the diagonal, so it is well conditioned but needs its rows swapped.
    let base = noise(n, n);
    let square = Matrix::of(n, n, |i, j| base.at(i, j) + if (j + 2) % n == i { n as f64 } else { 0.0 });
    solve::<T>(rig, &square, &noise(n, 3));
    cholesky::<T>(rig, &square.times(&square.transposed()));
    eigh::<T>(rig, &base);
    let repeated = Matrix::of(n, 5, |i, j| base.at(i, j / 2));
    for a in
        [noise(2 * n + 1, n), noise(n, n + 2), repeated.transposed(), repeated, Matrix::of(4, 3, |_, _| 0.0)]
    {
        qr::<T>(rig, &a);
        svd::<T>(rig, &a);
    }
}

#[test]
fn larger_and_rank_deficient_matrices_multiply_back() {
    everywhere(|rig| {
        // The host's is past the sizes at which `faer` begins to work in blocks.
        let n = if rig.device.name().starts_with("host") { 141 } else { 17 };
        factor_in_every_way::<f32>(rig, n);
        factor_in_every_way::<f64>(rig, n);
    });
}

#[test]
fn one_provider_solves_with_the_factors_of_another() {
    on_gpus(Provider::Magma, |Rig { stream, solver: magma, .. }| {
        let (a, b) = (stream.upload(&[0.0, 2.0, 4.0, 1.0]).unwrap(), stream.upload(&[8.0, 4.0]).unwrap());
        for (first, second) in [(*magma, Solver::new()), (Solver::new(), *magma)] {
            let x = second.solve(stream, first.lu(stream, &a, 2).unwrap().unchecked(), &b, 1).unwrap();
            assert_eq!(stream.download(&x).unwrap(), [1.0f64, 2.0]);
        }
    });
}

#[test]
fn a_matrix_whose_squares_would_overflow_or_vanish_keeps_its_accuracy() {
    everywhere(|rig @ Rig { stream, solver, .. }| {
        let mut random = fastrand::Rng::with_seed(3);
        let a = Matrix::of(5, 5, |_, _| random.f64() - 0.5);
        let expected =
            [svd::<f64>(rig, &a).remove(1), eigh::<f64>(rig, &a).remove(0), qr::<f64>(rig, &a).remove(1)];
        for scale in [1e-38, 1e-30, 1e30, 1e38] {
            let scaled = Matrix::of(5, 5, |i, j| a.at(i, j) * scale).upload::<f32>(stream);
            let unscaled = |result, columns| {
                let result = Matrix::download::<f32>(stream, &result, 5, columns);
                Matrix::of(5, columns, |i, j| result.at(i, j) / scale)
            };
            let results = [
                unscaled(solver.svd(stream, &scaled, 5, 5).unwrap().wait().unwrap().values, 1),
                unscaled(solver.symmetric_eigen(stream, &scaled, 5).unwrap().wait().unwrap().values, 1),
                unscaled(solver.qr(stream, &scaled, 5, 5).unwrap().upper, 5).upper(),
            ];
            results.iter().zip(&expected).for_each(|(result, expected)| result.assert_near::<f32>(expected));
        }
    });
}

#[cfg(feature = "faer")]
mod tall {
    use clearway::Category;

    use super::{Matrix, Provider, Rig, qr, svd};

    /// Noise, columns that are nearly parallel, and columns that repeat or vanish before one that does not.
    fn matrices() -> [Matrix; 3] {
        let mut random = fastrand::Rng::with_seed(5);
        let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        let noise = Matrix::of(600_000, 2, |_, _| normal());
        let parallel = Matrix::of(100_000, 2, |_, j| if j == 0 { 1.0 } else { 10.0 + normal() });
        let deficient = Matrix::of(100_000, 4, |i, j| {
            [1.0, 2.0, 0.0, 10.0][j] * noise.at(i, 0) + [0.0, 0.0, 0.0, 1.0][j] * noise.at(i, 1)
        });
        [parallel, noise, deficient]
    }

    #[test]
    fn the_hosts_qr_multiplies_back_in_single_precision() {
        Rig::on(clearway::Backend::Host, Provider::Native)
            .run(|rig| matrices().iter().for_each(|a| drop(qr::<f32>(rig, a))));
    }

    #[test]
    fn the_hosts_svd_multiplies_back_in_single_precision_with_a_workspace_like_its_matrix() {
        Rig::on(clearway::Backend::Host, Provider::Native).run(|rig| {
            for a in matrices() {
                let tracker = rig.device.track();
                svd::<f32>(rig, &a);
                let peak = tracker.report().categories[&Category::Workspace].peak_bytes;
                assert!(peak as usize <= 2 * size_of::<f32>() * a.data.len(), "{peak}");
                svd::<f32>(rig, &a.transposed());
            }
        });
    }
}
