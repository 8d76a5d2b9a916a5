//! The host's solvers, from `faer`. Each runs on the stream's thread, in a workspace from the ledger.

use std::mem::MaybeUninit;

use clearway::{Buffer, PinnedBuffer, Stream};
use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::cholesky::llt::factor as llt;
use faer::linalg::lu::partial_pivoting::factor as lu;
use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::qr::no_pivoting::factor as qr;
use faer::linalg::{evd, householder, svd, triangular_solve};
use faer::traits::RealField;
use faer::{Accum, Auto, ColMut, Conj, MatMut, MatRef, Par};

use super::engine::{Routines, are_finite, scratch};
use super::{Real, Svd};
use crate::Result;

pub(super) struct Faer;

const PAR: Par = Par::Seq;

fn workspace(stream: &Stream, needed: StackReq) -> Result<Buffer<u8>> {
    // SAFETY: `stack` hands it to `faer` as uninitialized memory.
    unsafe { scratch(stream, needed.unaligned_bytes_required()) }
}

fn stack(workspace: &mut [u8]) -> &mut MemStack {
    // SAFETY: the two types have one layout, and nothing reads a workspace as bytes after its call.
    MemStack::new(unsafe { &mut *(std::ptr::from_mut(workspace) as *mut [MaybeUninit<u8>]) })
}

fn matrix<T>(data: &mut [T], rows: usize) -> MatMut<'_, T> {
    let columns = data.len() / rows;
    MatMut::from_column_major_slice_mut(data, rows, columns)
}

/// Multiplies by a power of two, which is exact. The factor itself may be out of range, so it takes two steps.
fn scale<T: Real + RealField>(numbers: &mut [T], exponent: i32) {
    let [first, second] = [exponent / 2, exponent - exponent / 2].map(|part| 2f64.powi(part));
    numbers.iter_mut().for_each(|number| *number = T::from_f64_impl((*number).into() * first * second));
}

/// Brings the largest element near 1, and gives the exponent that undoes it. Unlike LAPACK, `faer` does
/// not, and is then silently wrong where the squares of the elements are out of range.
fn normalize<T: Real + RealField>(numbers: &mut [T]) -> i32 {
    let largest = numbers.iter().fold(0.0, |largest, &number| number.into().abs().max(largest));
    let exponent = if largest > 0.0 && largest.is_finite() { largest.log2() as i32 } else { 0 };
    scale(numbers, -exponent);
    exponent
}

/// Writes a permutation as LAPACK's swaps. Row `i` of the result is now at `source[i]`, and the row
/// that is now at `i` belongs at `target[i]`.
fn write_swaps(source: &mut [u32], target: &mut [u32], pivots: &mut [i32]) {
    for (row, pivot) in pivots.iter_mut().enumerate() {
        let (from, displaced) = (source[row], target[row]);
        (source[displaced as usize], target[from as usize]) = (from, displaced);
        *pivot = from as i32 + 1;
    }
}

/// Factors as many columns of `a` as the square `factor` has, and reflects the other columns to match.
/// The reflectors go below the diagonal, and their block Householder factor into `factor`'s upper triangle.
///
/// `faer`'s own QR drops a column whose remainder is under a threshold that grows with the rows. For a
/// tall `f32` matrix that is much of the column, so the factors would not multiply back.
fn reflect<T: RealField>(a: MatMut<'_, T>, mut factor: MatMut<'_, T>, stack: &mut MemStack) {
    let (width, half) = (factor.ncols(), factor.ncols() / 2);
    let (mut panel, rest) = a.split_at_col_mut(width);
    if width == 1 {
        let (mut head, tail) = panel.as_mut().col_mut(0).split_at_row_mut(1);
        factor[(0, 0)] = householder::make_householder_in_place(&mut head[0], tail).tau;
    } else {
        let (first, mut corner, _, second) = factor.as_mut().split_at_mut(half, half);
        reflect(panel.as_mut(), first, stack);
        reflect(panel.as_mut().get_mut(half.., half..), second, stack);
        // The corner holds the inner products of the first half's reflectors with the second's.
        let (left, right, left_below, right_below) =
            panel.as_ref().get(half.., ..).split_at(width - half, half);
        let (full, unit) = (BlockStructure::Rectangular, BlockStructure::UnitTriangularLower);
        triangular::matmul(
            corner.as_mut(),
            full,
            Accum::Replace,
            left.transpose(),
            full,
            right,
            unit,
            T::one_impl(),
            PAR,
        );
        matmul(corner, Accum::Add, left_below.transpose(), right_below, T::one_impl(), PAR);
    }
    if rest.ncols() > 0 {
        householder::apply_block_householder_transpose_on_the_left_in_place_with_conj(
            panel.as_ref(),
            factor.as_ref(),
            Conj::No,
            rest,
            PAR,
            stack,
        );
    }
}

impl<T: Real + RealField> Routines<T> for Faer {
    fn lu(
        &self,
        stream: &Stream,
        n: usize,
        a: &mut Buffer<T>,
        pivots: &mut Buffer<i32>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        let mut work = workspace(stream, lu::lu_in_place_scratch::<u32, T>(n, n, PAR, Default::default()))?;
        // SAFETY: `faer` writes both directions of the permutation before it reads them.
        let mut order = unsafe { scratch::<u32>(stream, 2 * n) }?;
        Ok(stream.run((a, pivots, info, &mut order, &mut work), move |(a, pivots, info, order, work)| {
            let (source, target) = order.split_at_mut(n);
            lu::lu_in_place(matrix(a, n), source, target, PAR, stack(work), Default::default());
            write_swaps(source, target, pivots);
            let zero = a.iter().step_by(n + 1).position(|&pivot| pivot == T::zeroed());
            info[0] = zero.map_or(0, |pivot| pivot as i32 + 1);
        })?)
    }

    fn solve(
        &self,
        stream: &Stream,
        [n, _]: [usize; 2],
        factors: &Buffer<T>,
        pivots: &Buffer<i32>,
        b: &mut Buffer<T>,
    ) -> Result<()> {
        Ok(stream.run((factors, pivots, b), move |(factors, pivots, b)| {
            for column in b.chunks_exact_mut(n) {
                pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot as usize - 1));
            }
            let factors = MatRef::from_column_major_slice(factors, n, n);
            triangular_solve::solve_unit_lower_triangular_in_place(factors, matrix(b, n), PAR);
            triangular_solve::solve_upper_triangular_in_place(factors, matrix(b, n), PAR);
        })?)
    }

    fn cholesky(&self, stream: &Stream, n: usize, a: &mut Buffer<T>, info: &mut Buffer<i32>) -> Result<()> {
        let mut work = workspace(stream, llt::cholesky_in_place_scratch::<T>(n, PAR, Default::default()))?;
        Ok(stream.run((a, info, &mut work), move |(a, info, work)| {
            let outcome = llt::cholesky_in_place(
                matrix(a, n),
                Default::default(),
                PAR,
                stack(work),
                Default::default(),
            );
            if let Err(llt::LltError::NonPositivePivot { index }) = outcome {
                info[0] = index as i32 + 1;
            }
        })?)
    }

    fn diagonal(&self, stream: &Stream, a: &Buffer<T>, to: &mut PinnedBuffer<T>) -> Result<()> {
        // SAFETY: the closure fills it.
        let mut packed = unsafe { scratch::<T>(stream, to.len()) }?;
        stream.run((a, &mut packed), |(a, packed)| {
            let diagonal = a.iter().step_by(packed.len() + 1);
            packed.iter_mut().zip(diagonal).for_each(|(to, from)| *to = *from);
        })?;
        Ok(stream.copy_to_host(&packed, to)?)
    }

    fn qr(&self, stream: &Stream, [m, n]: [usize; 2], a: &mut Buffer<T>, q: &mut Buffer<T>) -> Result<()> {
        let (k, block) = (m.min(n), qr::recommended_block_size::<T>(m, n));
        let factoring =
            householder::apply_block_householder_transpose_on_the_left_in_place_scratch::<T>(m, block, n);
        let forming =
            householder::apply_block_householder_sequence_on_the_left_in_place_scratch::<T>(m, block, k);
        let mut work = workspace(stream, factoring.or(forming))?;
        // SAFETY: the closure fills it first.
        let mut blocks = unsafe { scratch::<T>(stream, block * k) }?;
        Ok(stream.run((a, q, &mut blocks, &mut work), move |(a, q, blocks, work)| {
            blocks.fill(T::zeroed());
            let (exponent, mut q, mut blocks) = (normalize(a), matrix(q, m), matrix(blocks, block));
            for at in (0..k).step_by(block) {
                let width = block.min(k - at);
                let factor = blocks.as_mut().submatrix_mut(0, at, width, width);
                reflect(matrix(a, m).get_mut(at.., at..), factor, stack(work));
            }
            q.as_mut().diagonal_mut().fill(T::one_impl());
            householder::apply_block_householder_sequence_on_the_left_in_place_with_conj(
                matrix(a, m).as_ref().subcols(0, k),
                blocks.as_ref(),
                Conj::No,
                q,
                PAR,
                stack(work),
            );
            scale(a, exponent);
        })?)
    }

    fn eigen(
        &self,
        stream: &Stream,
        n: usize,
        a: &mut Buffer<T>,
        values: &mut Buffer<T>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        let needed =
            evd::self_adjoint_evd_scratch::<T>(n, evd::ComputeEigenvectors::Yes, PAR, Default::default());
        let mut work = workspace(stream, needed)?;
        // SAFETY: the closure fills it first.
        let mut input = unsafe { scratch::<T>(stream, a.len()) }?;
        Ok(stream.run((a, values, info, &mut input, &mut work), move |(a, values, info, input, work)| {
            input.copy_from_slice(a);
            input.chunks_exact_mut(n).enumerate().for_each(|(j, column)| column[..j].fill(T::zeroed()));
            let exponent = normalize(input);
            let (diagonal, vectors) = (ColMut::from_slice_mut(values).as_diagonal_mut(), Some(matrix(a, n)));
            let lower = MatRef::from_column_major_slice(input, n, n);
            let converged = are_finite(input)
                && evd::self_adjoint_evd(lower, diagonal, vectors, PAR, stack(work), Default::default())
                    .is_ok();
            scale(values, exponent);
            info[0] = i32::from(!converged);
        })?)
    }

    fn svd(
        &self,
        stream: &Stream,
        [m, n]: [usize; 2],
        a: &mut Buffer<T>,
        Svd { u, values, vt }: &mut Svd<T>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        let thin = svd::ComputeSvdVectors::Thin;
        // A tall matrix would otherwise pass through `faer`'s own QR: see `reflect`.
        let params = svd::SvdParams { qr_ratio_threshold: f64::INFINITY, ..Auto::<T>::auto() };
        let mut work = workspace(stream, svd::svd_scratch::<T>(m, n, thin, thin, PAR, params.into()))?;
        Ok(stream.run((a, u, values, vt, info, &mut work), move |(a, u, values, vt, info, work)| {
            let (exponent, diagonal) = (normalize(a), ColMut::from_slice_mut(values).as_diagonal_mut());
            let (u, v) = (Some(matrix(u, m)), Some(matrix(vt, n).transpose_mut()));
            let input = MatRef::from_column_major_slice(a, m, n);
            let converged =
                are_finite(a) && svd::svd(input, diagonal, u, v, PAR, stack(work), params.into()).is_ok();
            scale(values, exponent);
            info[0] = i32::from(!converged);
        })?)
    }
}
