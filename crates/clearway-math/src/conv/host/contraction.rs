//! Matrix products whose rows, columns and depth each walk through three nested indices of a tensor.
//!
//! The first factor is read where it lies. The second is packed, a panel at a time.

use std::mem::MaybeUninit;

use super::kernels::{Product, Scattered, TILE_ROWS, WIDEST_PANEL};
use super::machine::{Machine, SharedSlice, pieces};

/// The rows of a panel.
const PANEL_DEPTH: usize = 256;
/// The most rows that one packing of a panel serves, with the sums in the workspace and on the stack.
const MOST_ROWS: usize = 1026;
const MOST_ROWS_ON_STACK: usize = 396;

/// Where a matrix's elements lie: its first, and the steps of the group and of its two kinds of index.
#[derive(Debug, Clone, Copy)]
pub(super) struct Map {
    pub start: isize,
    pub group: isize,
    pub outer: [isize; 3],
    pub inner: [isize; 3],
}

/// In each group, `c[row, column]` is the sum over the depth of `a[row, depth] * b[column, depth]`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Contraction {
    pub groups: usize,
    pub rows: [usize; 3],
    pub columns: [usize; 3],
    pub depth: [usize; 3],
    pub a: Map,
    pub b: Map,
    pub c: Map,
}

/// Which factor is packed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Packed {
    /// The second.
    Direct,
    /// The first, so that the image's patches become the columns of a matrix.
    Columns,
    /// The second, whose groups become its columns. Each has only one, and they are neighbours in the first.
    Depthwise,
}

impl Contraction {
    fn arranged(self, order: Packed) -> Self {
        let Self { groups, rows, columns, a, b, c, .. } = self;
        match order {
            Packed::Direct => self,
            Packed::Columns => Self {
                rows: columns,
                columns: rows,
                a: b,
                b: a,
                c: Map { outer: c.inner, inner: c.outer, ..c },
                ..self
            },
            Packed::Depthwise => {
                assert!(a.group == 1 && columns == [1; 3]);
                let (b, c) = (Map { outer: [0, 0, b.group], ..b }, Map { inner: [0, 0, c.group], ..c });
                Self { groups: 1, columns: [1, 1, groups], b, c, ..self }
            }
        }
    }

    /// Whether it stays within tensors of these lengths.
    fn fits(&self, lens: [usize; 3]) -> bool {
        let (rows, columns, depth) = (self.rows, self.columns, self.depth);
        let matrices = [(self.a, rows, depth), (self.b, columns, depth), (self.c, rows, columns)];
        matrices.into_iter().zip(lens).all(|((map, outer, inner), len)| {
            let counts = outer.into_iter().chain(inner).chain([self.groups]);
            let steps = map.outer.into_iter().chain(map.inner).chain([map.group]);
            let moves = counts.zip(steps).map(|(count, step)| (count as isize - 1) * step);
            let [low, high] =
                moves.fold([map.start; 2], |[low, high], by| [low + by.min(0), high + by.max(0)]);
            inner.contains(&0) || (low >= 0 && high < len as isize)
        })
    }
}

fn total(counts: [usize; 3]) -> usize {
    counts.iter().product()
}

/// The offsets of `len` places of a walk, from its place `first` on.
fn offsets(
    table: &mut [isize],
    (counts, steps): ([usize; 3], [isize; 3]),
    (first, len): (usize, usize),
) -> &[isize] {
    let (line, mut inner) = (first / counts[2], first % counts[2]);
    let (mut outer, mut middle) = (line / counts[1], line % counts[1]);
    for offset in &mut table[..len] {
        *offset = outer as isize * steps[0] + middle as isize * steps[1] + inner as isize * steps[2];
        inner += 1;
        if inner == counts[2] {
            (inner, middle) = (0, middle + 1);
            if middle == counts[1] {
                (middle, outer) = (0, outer + 1);
            }
        }
    }
    &table[..len]
}

/// A block of one product's results.
struct Task {
    product: Contraction,
    group: usize,
    rows: (usize, usize),
    columns: (usize, usize),
}

/// The elements that each thread needs for a panel and its sums, if they are to lie in the workspace.
pub(super) fn scratch_elements(products: impl Iterator<Item = Contraction>, order: Packed) -> usize {
    let rows = products.map(|product| total(product.arranged(order).rows)).max().unwrap_or(0);
    (PANEL_DEPTH + rows.min(MOST_ROWS)) * WIDEST_PANEL
}

#[repr(align(64))]
struct Stack([MaybeUninit<f32>; (PANEL_DEPTH + MOST_ROWS_ON_STACK) * WIDEST_PANEL]);

/// Computes the products. `scratch` has the given number of elements for each thread. Without it, each
/// thread's stack serves.
///
/// # Safety
/// The tensors have `lens` elements, and the scratch has [`scratch_elements`] for these products. Nobody
/// else writes any of them, or reads the last tensor or the scratch. No two results share a place.
pub(super) unsafe fn contract(
    machine: Machine,
    (products, order): (impl Iterator<Item = Contraction> + Send, Packed),
    (mut tensors, mut lens): ([SharedSlice; 3], [usize; 3]),
    scratch: Option<(SharedSlice, usize)>,
) {
    if order == Packed::Columns {
        tensors.swap(0, 1);
        lens.swap(0, 1);
    }
    let most_rows = if scratch.is_some() { MOST_ROWS } else { MOST_ROWS_ON_STACK };
    let tasks = products.flat_map(|product| {
        assert!(product.fits(if order == Packed::Columns { [lens[1], lens[0], lens[2]] } else { lens }));
        let product = product.arranged(order);
        let (rows, panels) =
            (total(product.rows), pieces(total(product.columns), machine.kernels.panel_width));
        // Rows are split further only to give every thread an equal share, since each block packs anew.
        let others = product.groups * panels.size_hint().0;
        let mut blocks = rows.div_ceil(most_rows);
        if blocks * others < 4 * machine.threads {
            blocks = (blocks * others).next_multiple_of(machine.threads).div_ceil(others);
        }
        let blocks = pieces(rows, rows.div_ceil(blocks).next_multiple_of(TILE_ROWS));
        let of_group = blocks.flat_map(move |rows| panels.clone().map(move |columns| (rows, columns)));
        (0..product.groups).flat_map(move |group| {
            of_group.clone().map(move |(rows, columns)| Task { product, group, rows, columns })
        })
    });
    machine.for_each(tasks, |thread, task| {
        let mut stack = Stack([const { MaybeUninit::uninit() }; _]);
        let panel = scratch.map_or(stack.0.as_mut_ptr().cast(), |(start, each)| start.at(thread * each));
        // SAFETY: the product fits the tensors (checked above), and no other task has these results. The
        // scratch is this thread's, and the block has no more rows than it was sized for.
        unsafe { compute(machine, &task, order, tensors, panel) };
    });
}

/// # Safety
/// The task lies within the tensors, and has its results to itself. `panel` is the caller's own, with
/// room for [`PANEL_DEPTH`] rows and the task's.
unsafe fn compute(machine: Machine, task: &Task, order: Packed, tensors: [SharedSlice; 3], panel: *mut f32) {
    let (Task { product, group, rows, columns }, kernels) = (task, machine.kernels);
    let Contraction { a, b, c, depth, .. } = *product;
    let start = |at: usize, map: Map| tensors[at].offset(map.start + *group as isize * map.group);
    let (width, pitch) = (columns.1, columns.1.next_multiple_of(kernels.lanes));
    let (multiply, a_start) = match order {
        Packed::Depthwise => (kernels.multiply_apart, start(0, a).wrapping_add(columns.0)),
        _ => (kernels.multiply, start(0, a)),
    };
    let (mut row_table, mut column_table, mut depth_table) =
        ([0; MOST_ROWS], [0; WIDEST_PANEL], [0; PANEL_DEPTH]);
    let a_rows = offsets(&mut row_table, (product.rows, a.outer), *rows);
    let b_columns = offsets(&mut column_table, (product.columns, b.outer), *columns);
    let whole_depth = total(depth);
    // SAFETY: the tables describe parts of the task's matrices, and the panel and the sums have room for
    // theirs. Each is written before it is read: a panel's spare columns, and an empty sum, with zeros.
    unsafe {
        let sums = panel.add(PANEL_DEPTH * pitch);
        if whole_depth == 0 {
            sums.write_bytes(0, rows.1 * pitch);
        } else if width < pitch {
            panel.write_bytes(0, whole_depth.min(PANEL_DEPTH) * pitch);
        }
        for part in pieces(whole_depth, PANEL_DEPTH) {
            let b_rows = offsets(&mut depth_table, (depth, b.inner), part);
            (kernels.pack)(Scattered { start: start(1, b), rows: b_rows, columns: b_columns }, panel, pitch);
            let a = Scattered {
                start: a_start,
                rows: a_rows,
                columns: offsets(&mut depth_table, (depth, a.inner), part),
            };
            multiply(Product { a, panel, sums, width, accumulates: part.0 > 0 });
        }
        let rows = offsets(&mut row_table, (product.rows, c.outer), *rows);
        let columns = offsets(&mut column_table, (product.columns, c.inner), *columns);
        (kernels.unpack)(Scattered { start: start(2, c), rows, columns }, sums, pitch);
    }
}
