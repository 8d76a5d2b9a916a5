//! The inner loops of every host algorithm, compiled once for each instruction set.
//!
//! They find a matrix's elements through two tables of offsets, one for its rows and one for its columns.
//! So they read a tensor of any layout, or the overlapping patches of an image, where it lies.
//!
//! They use no closure around a vector, since that would be compiled without the vector's instructions.

#![allow(clippy::needless_range_loop, reason = "these loops are unrolled, and their arrays are registers")]

use pulp::Scalar128b;

use super::transforms::{MOST_POINTS, TRANSFORMS, Transform};
use super::vector::{InstructionSet, MOST_LANES, Vector};

/// The rows that one trip through a panel serves.
pub(super) const TILE_ROWS: usize = 6;
/// The most columns that a panel has on any processor.
pub(super) const WIDEST_PANEL: usize = 64;

/// The matrix whose element in row `i` and column `j` is at `start + rows[i] + columns[j]`.
#[derive(Clone, Copy)]
pub(super) struct Scattered<'a> {
    pub start: *mut f32,
    pub rows: &'a [isize],
    pub columns: &'a [isize],
}

/// `sums = a * panel`, or `sums += a * panel`. The rows of the panel and of the sums are dense, and have
/// `width` columns rounded up to whole vectors.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub a: Scattered<'a>,
    pub panel: *const f32,
    pub sums: *mut f32,
    pub width: usize,
    pub accumulates: bool,
}

type Transfer = unsafe fn(Scattered<'_>, *mut f32, usize);

/// The kernels of one instruction set. Each needs all that its arguments describe to be valid memory, and
/// what it writes to be its own.
pub(super) struct Kernels {
    pub name: &'static str,
    pub lanes: usize,
    /// The most columns that a product may have.
    pub panel_width: usize,
    pub multiply: unsafe fn(Product<'_>),
    /// The same, but column `j` of the sums has its own `a`, which starts `j` elements later.
    pub multiply_apart: unsafe fn(Product<'_>),
    /// Copies a matrix of at most [`WIDEST_PANEL`] columns into dense rows, which lie a pitch apart.
    pub pack: Transfer,
    /// The way back.
    pub unpack: Transfer,
    /// One for each of [`TRANSFORMS`]. It takes the addresses of a square of inputs and of a square of
    /// outputs, row by row, and the number of channels that lie side by side at each.
    pub transforms: [unsafe fn(&Points, &Points, usize); TRANSFORMS.len()],
}

pub(super) type Points = [*mut f32; MOST_POINTS];

/// Runs a kernel in a function that is compiled for `S`.
macro_rules! with_instructions {
    ($set:ident, $kernel:expr) => {{
        let $set = S::detect().unwrap_or_else(|| unreachable!("only kernels that can run are offered"));
        $set.vectorize(
            #[inline(always)]
            // SAFETY: the caller owes the same.
            || unsafe { $kernel },
        )
    }};
}

unsafe fn multiply_on<S: InstructionSet, const APART: bool>(product: Product<'_>) {
    with_instructions!(set, multiply::<S, APART>(set, product))
}

unsafe fn transfer_on<S: InstructionSet, const PACKS: bool>(
    matrix: Scattered<'_>,
    dense: *mut f32,
    pitch: usize,
) {
    with_instructions!(set, transfer::<S, PACKS>(set, matrix, dense, pitch))
}

unsafe fn at<S: InstructionSet, const WHICH: usize>(from: &Points, to: &Points, channels: usize) {
    with_instructions!(set, transform::<S, WHICH>(set, from, to, channels))
}

impl Kernels {
    #[rustfmt::skip]
    const fn of<S: InstructionSet>() -> &'static Self {
        &const { Self {
            name: S::NAME,
            lanes: Vector::<S>::LANES,
            panel_width: Vector::<S>::LANES * Vector::<S>::TILE_VECTORS,
            multiply: multiply_on::<S, false>,
            multiply_apart: multiply_on::<S, true>,
            pack: transfer_on::<S, true>,
            unpack: transfer_on::<S, false>,
            transforms: [
                at::<S, 0>, at::<S, 1>, at::<S, 2>, at::<S, 3>, at::<S, 4>,
                at::<S, 5>, at::<S, 6>, at::<S, 7>, at::<S, 8>, at::<S, 9>,
            ],
        } }
    }

    /// Those that this processor can run, the fastest first.
    pub(super) fn available() -> impl Iterator<Item = &'static Self> {
        #[cfg(target_arch = "x86_64")]
        let special = {
            use pulp::x86::{V3, V4};
            [V4::detect().map(|_| Self::of::<V4>()), V3::detect().map(|_| Self::of::<V3>())]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let special = [None];
        special.into_iter().flatten().chain([Self::of::<Scalar128b>()])
    }

    pub(super) fn fastest() -> &'static Self {
        Self::available().next().unwrap_or(Self::of::<Scalar128b>())
    }
}

#[inline(always)]
unsafe fn multiply<S: InstructionSet, const APART: bool>(set: S, product: Product<'_>) {
    // SAFETY: the caller vouches for the product, and each arm is given its number of vectors.
    unsafe {
        match product.width.div_ceil(Vector::<S>::LANES) {
            1 => multiply_rows::<S, APART, 1>(set, product),
            2 => multiply_rows::<S, APART, 2>(set, product),
            3 if Vector::<S>::TILE_VECTORS >= 3 => multiply_rows::<S, APART, 3>(set, product),
            4 if Vector::<S>::TILE_VECTORS >= 4 => multiply_rows::<S, APART, 4>(set, product),
            _ => unreachable!("a product is at most one panel wide"),
        }
    }
}

#[inline(always)]
unsafe fn multiply_rows<S: InstructionSet, const APART: bool, const VECTORS: usize>(
    set: S,
    product: Product<'_>,
) {
    let mut top = 0;
    while top < product.a.rows.len() {
        // SAFETY: the caller vouches for the product, and each tile has no more rows than are left.
        top += unsafe {
            match product.a.rows.len() - top {
                TILE_ROWS.. => multiply_tile::<S, APART, VECTORS, TILE_ROWS>(set, product, top),
                3.. => multiply_tile::<S, APART, VECTORS, 3>(set, product, top),
                _ => multiply_tile::<S, APART, VECTORS, 1>(set, product, top),
            }
        };
    }
}

/// Keeps `ROWS` rows of the sums in registers for one trip through the panel, and returns that number.
#[inline(always)]
unsafe fn multiply_tile<S: InstructionSet, const APART: bool, const VECTORS: usize, const ROWS: usize>(
    set: S,
    Product { a, mut panel, sums, width, accumulates }: Product<'_>,
    top: usize,
) -> usize {
    let (lanes, last_lanes) = (Vector::<S>::LANES, width - (VECTORS - 1) * Vector::<S>::LANES);
    // SAFETY: only elements of the product are touched, and the caller vouches for those.
    unsafe {
        let sums = sums.add(top * VECTORS * lanes);
        let (mut rows, mut tile) = ([a.start; ROWS], [[Vector::splat(set, 0.0); VECTORS]; ROWS]);
        for row in 0..ROWS {
            rows[row] = a.start.wrapping_offset(a.rows[top + row]);
        }
        if accumulates {
            for row in 0..ROWS {
                for at in 0..VECTORS {
                    tile[row][at] = Vector::load(set, sums.add((row * VECTORS + at) * lanes), lanes);
                }
            }
        }
        for &column in a.columns {
            let mut b = [Vector::splat(set, 0.0); VECTORS];
            for at in 0..VECTORS {
                b[at] = Vector::load(set, panel.add(at * lanes), lanes);
            }
            panel = panel.add(VECTORS * lanes);
            for row in 0..ROWS {
                let element = rows[row].wrapping_offset(column);
                for at in 0..VECTORS {
                    let a = match APART {
                        true => Vector::load(
                            set,
                            element.add(at * lanes),
                            if at + 1 < VECTORS { lanes } else { last_lanes },
                        ),
                        false => Vector::splat(set, *element),
                    };
                    tile[row][at] = tile[row][at].add_product(a, b[at]);
                }
            }
        }
        for row in 0..ROWS {
            for at in 0..VECTORS {
                tile[row][at].store(sums.add((row * VECTORS + at) * lanes), lanes);
            }
        }
    }
    ROWS
}

/// How many of the first offsets are consecutive, up to `most`. There is at least one offset.
#[inline(always)]
fn run(offsets: &[isize], most: usize) -> usize {
    let most = most.min(offsets.len());
    (1..most).find(|&at| offsets[at] != offsets[0] + at as isize).unwrap_or(most)
}

/// Moves whole vectors along whichever axis has runs of neighbours, and single elements if neither has.
#[inline(always)]
unsafe fn transfer<S: InstructionSet, const PACKS: bool>(
    set: S,
    matrix: Scattered<'_>,
    dense: *mut f32,
    pitch: usize,
) {
    let Scattered { start, rows, columns } = matrix;
    let (mut runs, mut count, mut left) = ([(0, 0); WIDEST_PANEL], 0, 0);
    while left < columns.len() {
        runs[count] = (left, run(&columns[left..], Vector::<S>::LANES));
        (left, count) = (left + runs[count].1, count + 1);
    }
    let has_runs = 3 * count <= columns.len();
    let mut top = 0;
    // SAFETY: only elements of the two matrices are touched, and the caller vouches for those.
    unsafe {
        while top < rows.len() {
            let (line, dense) = (start.wrapping_offset(rows[top]), dense.add(top * pitch));
            let height = if has_runs { 1 } else { run(&rows[top..], Vector::<S>::LANES) };
            if has_runs {
                for &(left, len) in &runs[..count] {
                    let (there, here) = (line.wrapping_offset(columns[left]), dense.add(left));
                    let (from, to) = if PACKS { (there, here) } else { (here, there) };
                    Vector::load(set, from, len).store(to, len);
                }
            } else if 4 * height > Vector::<S>::LANES {
                for (at, columns) in columns.chunks(Vector::<S>::LANES).enumerate() {
                    transpose::<S, PACKS>(
                        set,
                        (line, columns),
                        (dense.add(at * Vector::<S>::LANES), pitch),
                        height,
                    );
                }
            } else {
                for row in 0..height {
                    for (at, &column) in columns.iter().enumerate() {
                        let (there, here) =
                            (line.wrapping_offset(column).add(row), dense.add(row * pitch + at));
                        if PACKS { *here = *there } else { *there = *here }
                    }
                }
            }
            top += height;
        }
    }
}

/// Moves a block of at most a vector each way, whose scattered columns are each one run.
#[inline(always)]
unsafe fn transpose<S: InstructionSet, const PACKS: bool>(
    set: S,
    (line, columns): (*mut f32, &[isize]),
    (dense, pitch): (*mut f32, usize),
    height: usize,
) {
    // SAFETY: only the block's elements are touched, and the caller vouches for those.
    unsafe {
        let mut block = [Vector::splat(set, 0.0); MOST_LANES];
        for at in 0..Vector::<S>::LANES {
            if PACKS && at < columns.len() {
                block[at] = Vector::load(set, line.wrapping_offset(columns[at]), height);
            } else if !PACKS && at < height {
                block[at] = Vector::load(set, dense.add(at * pitch), columns.len());
            }
        }
        // Each round rotates the bits of an element's position by one, so these swap its row and its lane.
        block = shuffle(shuffle(block));
        if Vector::<S>::LANES >= 8 {
            block = shuffle(block);
        }
        if Vector::<S>::LANES >= 16 {
            block = shuffle(block);
        }
        for at in 0..Vector::<S>::LANES {
            if PACKS && at < height {
                block[at].store(dense.add(at * pitch), columns.len());
            } else if !PACKS && at < columns.len() {
                block[at].store(line.wrapping_offset(columns[at]), height);
            }
        }
    }
}

#[inline(always)]
fn shuffle<S: InstructionSet>(block: [Vector<S>; MOST_LANES]) -> [Vector<S>; MOST_LANES] {
    let mut next = block;
    for at in 0..Vector::<S>::LANES / 2 {
        [next[2 * at], next[2 * at + 1]] = block[at].interleave(block[at + Vector::<S>::LANES / 2]);
    }
    next
}

/// `to = M * from * transposed M`, in each channel.
#[inline(always)]
unsafe fn transform<S: InstructionSet, const WHICH: usize>(
    set: S,
    from: &Points,
    to: &Points,
    channels: usize,
) {
    let Transform { inputs, outputs, .. } = const { TRANSFORMS[WHICH] };
    for channel in (0..channels).step_by(Vector::<S>::LANES) {
        let count = Vector::<S>::LANES.min(channels - channel);
        // SAFETY: the caller vouches for that many channels at each of the transform's points.
        unsafe {
            let mut halfway = [[Vector::splat(set, 0.0); 6]; 6];
            for row in 0..inputs {
                let mut line = [Vector::splat(set, 0.0); 6];
                for at in 0..inputs {
                    line[at] = Vector::load(set, from[row * inputs + at].add(channel), count);
                }
                halfway[row] = transform_line::<S, WHICH>(set, line);
            }
            for column in 0..outputs {
                let mut line = [Vector::splat(set, 0.0); 6];
                for at in 0..inputs {
                    line[at] = halfway[at][column];
                }
                let line = transform_line::<S, WHICH>(set, line);
                for at in 0..outputs {
                    line[at].store(to[at * outputs + column].add(channel), count);
                }
            }
        }
    }
}

/// It is written out, so that the matrix's zeros cost nothing.
#[inline(always)]
fn transform_line<S: InstructionSet, const WHICH: usize>(set: S, line: [Vector<S>; 6]) -> [Vector<S>; 6] {
    macro_rules! sum {
        ($row:literal: $($column:literal)*) => {{
            // The compiler can drop an addition to this zero, unlike one to the positive zero.
            let mut sum = Vector::splat(set, -0.0);
            $(if const { TRANSFORMS[WHICH].matrix[$row][$column] != 0.0 } {
                sum = sum.add_product(Vector::splat(set, const { TRANSFORMS[WHICH].matrix[$row][$column] }), line[$column]);
            })*
            sum
        }};
        ($($row:literal)*) => { [$(sum!($row: 0 1 2 3 4 5)),*] };
    }
    sum!(0 1 2 3 4 5)
}
