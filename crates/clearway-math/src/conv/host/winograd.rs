//! Winograd's algorithm for 3x3 filters, on images whose channels come last.
//!
//! Tiles of the image and the filters are transformed, so that each point of a tile is one matrix product
//! over the channels. The backward-data pass is a forward one with the filter flipped and transposed.

use std::ptr::null_mut;

use super::kernels::{Points, Product, Scattered, TILE_ROWS, WIDEST_PANEL};
use super::machine::{Arena, LINE, Machine, SharedSlice, pieces};
use super::transforms::{MOST_POINTS, Stage};
use crate::conv::shape::{Layout, Pass, Problem, Tensor};

/// The channels whose filters are transformed together.
const FILTER_BLOCK: usize = 16;
/// The tiles that the backward-filter pass sums at once.
const SUMMED_TILES: usize = 128;

pub(super) fn applies(problem: &Problem) -> bool {
    let conv = &problem.conv;
    conv.filter[2..] == [3, 3] && conv.stride == [1, 1] && conv.dilation == [1, 1] && conv.groups == 1
}

pub(super) struct Winograd {
    machine: Machine,
    pass: Pass,
    /// The side of an output tile.
    side: usize,
    /// The image that is cut into overlapping tiles, and the one whose tiles only touch.
    source: Tensor,
    target: Tensor,
    padding: [isize; 2],
    filter: Tensor,
    tiles: [usize; 3],
    /// The tiles that are transformed at once: by each thread, or in the backward-filter pass by all.
    block: usize,
    /// Places in the workspace. Transformed filters lie by panel, point, source channel and column.
    filters: usize,
    /// By thread, point, tile and channel.
    sources: usize,
    /// By thread or else panel, and then by point, tile and column.
    targets: usize,
    /// What a tile reads beyond the image's edges.
    zeros: usize,
}

impl Winograd {
    pub(super) fn new(machine: Machine, problem: &Problem, side: usize, arena: &mut Arena) -> Self {
        let (conv, pass) = (&problem.conv, problem.pass);
        let [input, output] = [conv.input, problem.output].map(|sizes| Tensor::new(sizes, Layout::Nhwc));
        let (mut filter, padding) = (problem.tensors()[1], conv.padding.map(|it| it as isize));
        let (source, target, padding) = if pass == Pass::BackwardData {
            filter.steps.swap(0, 1);
            (output, input, padding.map(|it| 2 - it))
        } else {
            (input, output, padding)
        };
        let tiles = [target.sizes[0], target.sizes[2].div_ceil(side), target.sizes[3].div_ceil(side)];
        let count: usize = tiles.iter().product();
        let (filters, sources, targets, zeros, block) = (0, 0, 0, 0, 0);
        let mut this = Self {
            machine,
            pass,
            side,
            source,
            target,
            padding,
            filter,
            tiles,
            block,
            filters,
            sources,
            targets,
            zeros,
        };
        let panels = this.panels().count();
        let owners = if pass == Pass::BackwardFilter {
            this.block = count.min(SUMMED_TILES);
            [1, panels]
        } else {
            // Few tiles stay in the cache beside small filters. Large filters are better read less often.
            let most = if source.sizes[1] * target.sizes[1] <= 64 * 64 { 18 } else { 66 };
            let blocks = count.div_ceil(most).next_multiple_of(machine.threads);
            this.block = count.div_ceil(blocks).next_multiple_of(TILE_ROWS);
            [machine.threads; 2]
        };
        this.filters = arena.take(panels * this.points() * this.filter_plane());
        this.sources = arena.take(owners[0] * this.points() * this.source_plane());
        this.targets = arena.take(owners[1] * this.points() * this.target_plane());
        this.zeros = arena.take(this.most_channels());
        this
    }

    fn points(&self) -> usize {
        (self.side + 2) * (self.side + 2)
    }

    fn most_channels(&self) -> usize {
        self.source.sizes[1].max(self.target.sizes[1])
    }

    /// Pitches are odd numbers of cache lines, so that what lies a pitch apart falls into different sets.
    fn source_pitch(&self) -> usize {
        self.source.sizes[1].next_multiple_of(LINE) | LINE
    }

    fn source_plane(&self) -> usize {
        (self.block * self.source_pitch()) | LINE
    }

    fn target_plane(&self) -> usize {
        (self.block * self.machine.kernels.panel_width).next_multiple_of(LINE) | LINE
    }

    fn filter_plane(&self) -> usize {
        (self.source.sizes[1] * self.machine.kernels.panel_width).next_multiple_of(LINE) | LINE
    }

    fn panels(&self) -> impl Iterator<Item = Panel> + Clone + Send + use<> {
        let kernels = self.machine.kernels;
        let panel = |(index, (first, width)): (usize, (usize, usize))| Panel {
            index,
            first,
            width,
            pitch: width.next_multiple_of(kernels.lanes),
        };
        pieces(self.target.sizes[1], kernels.panel_width).enumerate().map(panel)
    }

    /// # Safety
    /// `tensors` are the pass's operands, whose images have their channels last, and the workspace has
    /// what [`Self::new`] took. Nobody else writes any of them, or reads the result or the workspace.
    pub(super) unsafe fn run(&self, [image, other, result]: [SharedSlice; 3], workspace: SharedSlice) {
        // SAFETY: each step is given the operands that it names, and ends before the next begins.
        unsafe {
            workspace.at(self.zeros).write_bytes(0, self.most_channels());
            if self.pass == Pass::BackwardFilter {
                self.sum_gradients(image, other, workspace);
                self.transform_filters(result, workspace);
            } else {
                self.transform_filters(other, workspace);
                self.convolve(image, result, workspace);
            }
        }
    }

    /// One address in each plane.
    fn planes(&self, start: *mut f32, plane: usize) -> Points {
        std::array::from_fn(|point| start.wrapping_add(point * plane))
    }

    /// The pixels of a tile of the source or of the target, with `outside` for those beyond the edges.
    fn pixels(&self, is_source: bool, start: *mut f32, tile: usize, outside: *mut f32) -> Points {
        let (of, side, padding) = if is_source {
            (&self.source, self.side + 2, self.padding)
        } else {
            (&self.target, self.side, [0; 2])
        };
        let (line, across) = (tile / self.tiles[2], tile % self.tiles[2]);
        let (image, down) = (line / self.tiles[1], line % self.tiles[1]);
        let [top, left] =
            [(down * self.side) as isize - padding[0], (across * self.side) as isize - padding[1]];
        let mut pixels = [outside; MOST_POINTS];
        for y in top.max(0)..(top + side as isize).min(of.sizes[2] as isize) {
            for x in left.max(0)..(left + side as isize).min(of.sizes[3] as isize) {
                let offset = image as isize * of.steps[0] + y * of.steps[2] + x * of.steps[3];
                pixels[(y - top) as usize * side + (x - left) as usize] = start.wrapping_offset(offset);
            }
        }
        pixels
    }

    /// # Safety
    /// As for the kernel.
    unsafe fn transform(&self, stage: Stage, from: &Points, to: &Points, channels: usize) {
        // SAFETY: the caller owes the same.
        unsafe { self.machine.kernels.transforms[stage.index(self.side)](from, to, channels) }
    }

    fn filters_of(&self, panel: Panel, workspace: SharedSlice) -> *mut f32 {
        workspace.at(self.filters + panel.index * self.points() * self.filter_plane())
    }

    /// Takes the filter to the workspace, or in the backward-filter pass takes its gradient from there.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn transform_filters(&self, filter: SharedSlice, workspace: SharedSlice) {
        let (kernels, steps) = (self.machine.kernels, self.filter.steps);
        let blocks = |panel| pieces(self.source.sizes[1], FILTER_BLOCK).map(move |block| (panel, block));
        self.machine.for_each(self.panels().flat_map(blocks), |_, (panel, (first, count))| {
            // Rows are in the order of memory, so that they are copied in runs.
            let row = |channel, tap| if steps[3] == 1 { channel * 9 + tap } else { tap * count + channel };
            let mut rows = [0; 9 * FILTER_BLOCK];
            for (channel, tap) in (0..count).flat_map(|channel| (0..9).map(move |tap| (channel, tap))) {
                rows[row(channel, tap)] = (first + channel) as isize * steps[1] + tap as isize * steps[3];
            }
            let columns: [_; WIDEST_PANEL] = std::array::from_fn(|at| (panel.first + at) as isize * steps[0]);
            let stored =
                Scattered { start: filter.at(0), rows: &rows[..9 * count], columns: &columns[..panel.width] };
            let mut taps = [0.0; 9 * FILTER_BLOCK * WIDEST_PANEL];
            let (taps, is_gradient) = (taps.as_mut_ptr(), self.pass == Pass::BackwardFilter);
            // SAFETY: this task alone has these channels of this panel, in the filter and in the workspace.
            unsafe {
                if !is_gradient {
                    (kernels.pack)(stored, taps, panel.pitch);
                }
                for channel in 0..count {
                    let mut square = [null_mut(); MOST_POINTS];
                    (0..9).for_each(|tap| square[tap] = taps.add(row(channel, tap) * panel.pitch));
                    if self.pass == Pass::BackwardData {
                        square[..9].reverse();
                    }
                    let start = self.filters_of(panel, workspace).add((first + channel) * panel.pitch);
                    let points = self.planes(start, self.filter_plane());
                    match is_gradient {
                        true => self.transform(Stage::FilterGradient, &points, &square, panel.pitch),
                        false => self.transform(Stage::Filter, &square, &points, panel.pitch),
                    }
                }
                if is_gradient {
                    (kernels.unpack)(stored, taps, panel.pitch);
                }
            }
        });
    }

    /// The offsets of a plane's tiles, and of a tile's channels.
    fn tables(&self) -> [Vec<isize>; 2] {
        let tiles = (0..self.block).map(|tile| (tile * self.source_pitch()) as isize);
        [tiles.collect(), (0..self.source.sizes[1] as isize).collect()]
    }

    /// # Safety
    /// As for [`Self::run`], and the filters have been transformed.
    unsafe fn convolve(&self, source: SharedSlice, target: SharedSlice, workspace: SharedSlice) {
        let ([tiles, channels], points) = (self.tables(), self.points());
        let (source_plane, target_plane) = (self.source_plane(), self.target_plane());
        self.machine.for_each(pieces(self.tiles.iter().product(), self.block), |thread, (first, count)| {
            let sources = workspace.at(self.sources + thread * points * source_plane);
            let targets = workspace.at(self.targets + thread * points * target_plane);
            let mut discarded = [0.0; WIDEST_PANEL];
            // SAFETY: those two parts are this thread's, and hold a block. No other task has these tiles
            // of the target, and the rest is only read.
            unsafe {
                for (tile, &offset) in tiles[..count].iter().enumerate() {
                    let pixels = self.pixels(true, source.at(0), first + tile, workspace.at(self.zeros));
                    let to = self.planes(sources.offset(offset), source_plane);
                    self.transform(Stage::Input, &pixels, &to, channels.len());
                }
                for panel in self.panels() {
                    for point in 0..points {
                        (self.machine.kernels.multiply)(Product {
                            a: Scattered {
                                start: sources.add(point * source_plane),
                                rows: &tiles[..count],
                                columns: &channels,
                            },
                            panel: self.filters_of(panel, workspace).add(point * self.filter_plane()),
                            sums: targets.add(point * target_plane),
                            width: panel.width,
                            accumulates: false,
                        });
                    }
                    for tile in 0..count {
                        let from = self.planes(targets.add(tile * panel.pitch), target_plane);
                        let pixels =
                            self.pixels(false, target.at(panel.first), first + tile, discarded.as_mut_ptr());
                        self.transform(Stage::Output, &from, &pixels, panel.width);
                    }
                }
            }
        });
    }

    /// Leaves the gradient of the transformed filters in the workspace.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn sum_gradients(&self, source: SharedSlice, gradient: SharedSlice, workspace: SharedSlice) {
        let ([tiles, channels], points) = (self.tables(), self.points());
        let (source_plane, target_plane) = (self.source_plane(), self.target_plane());
        let targets = |panel: Panel| workspace.at(self.targets + panel.index * points * target_plane);
        for (first, count) in pieces(self.tiles.iter().product(), self.block) {
            // SAFETY: each task writes only its own tiles' rows of the planes, which hold a block.
            self.machine.for_each(pieces(count, 8), |_, (start, len)| unsafe {
                for (tile, &offset) in tiles.iter().enumerate().skip(start).take(len) {
                    let zeros = workspace.at(self.zeros);
                    let to = self.planes(workspace.at(self.sources).offset(offset), source_plane);
                    self.transform(
                        Stage::Input,
                        &self.pixels(true, source.at(0), first + tile, zeros),
                        &to,
                        channels.len(),
                    );
                    for panel in self.panels() {
                        let pixels = self.pixels(false, gradient.at(panel.first), first + tile, zeros);
                        let to = self.planes(targets(panel).add(tile * panel.pitch), target_plane);
                        self.transform(Stage::OutputGradient, &pixels, &to, panel.width);
                    }
                }
            });
            let tasks = (0..points).flat_map(|point| self.panels().map(move |panel| (point, panel)));
            // SAFETY: each task writes only its own plane of the filters, and reads what was written above.
            self.machine.for_each(tasks, |_, (point, panel)| unsafe {
                let start = workspace.at(self.sources + point * source_plane);
                (self.machine.kernels.multiply)(Product {
                    a: Scattered { start, rows: &channels, columns: &tiles[..count] },
                    panel: targets(panel).add(point * target_plane),
                    sums: self.filters_of(panel, workspace).add(point * self.filter_plane()),
                    width: panel.width,
                    accumulates: first > 0,
                });
            });
        }
    }
}

/// Some of the target's channels, which are the columns of a product.
#[derive(Clone, Copy)]
struct Panel {
    index: usize,
    first: usize,
    width: usize,
    /// The width in whole vectors.
    pitch: usize,
}
