//! Copies of an image in the form that an algorithm needs.

use super::kernels::{Scattered, WIDEST_PANEL};
use super::machine::{Machine, SharedSlice, pieces};
use crate::conv::shape::{Layout, Tensor};

/// About how many elements one task copies.
pub(super) const TASK_ELEMENTS: usize = 1 << 15;

/// Copies an image into `to`, with zeros before and after each axis.
pub(super) fn pad(
    machine: Machine,
    (image, layout): (Tensor, Layout),
    [[top, bottom], [left, right]]: [[usize; 2]; 2],
    (from, to): (&[f32], &mut [f32]),
) {
    let [_, channels, height, width] = image.sizes;
    let pixel = if layout == Layout::Nhwc { channels } else { 1 };
    let (line, padded_line) = (width * pixel, (left + width + right) * pixel);
    let (plane, padded_plane) = (height * line, (top + height + bottom) * padded_line);
    let planes = TASK_ELEMENTS.div_ceil(padded_plane);
    machine.for_each(
        from.chunks(planes * plane).zip(to.chunks_mut(planes * padded_plane)),
        |_, (from, to)| {
            for (from, to) in from.chunks(plane).zip(to.chunks_mut(padded_plane)) {
                let mut written = 0;
                for (y, from) in from.chunks(line).enumerate() {
                    let start = (top + y) * padded_line + left * pixel;
                    to[written..start].fill(0.0);
                    written = start + line;
                    to[start..written].copy_from_slice(from);
                }
                to[written..].fill(0.0);
            }
        },
    );
}

/// Copies an image of `sizes` into the layout `into`, from the other one.
///
/// # Safety
/// Both have the image's elements. Nobody else writes either, or reads `to`.
pub(super) unsafe fn change_layout(
    machine: Machine,
    sizes: [usize; 4],
    into: Layout,
    [from, to]: [SharedSlice; 2],
) {
    const ROWS: usize = 256;
    let (channels, pixels) = (sizes[1], sizes[2] * sizes[3]);
    // The copy with its channels last is the dense matrix, with a row for each pixel.
    let (transfer, planar, dense) = match into {
        Layout::Nhwc => (machine.kernels.pack, from, to),
        Layout::Nchw => (machine.kernels.unpack, to, from),
    };
    let rows: [_; ROWS] = std::array::from_fn(|pixel| pixel as isize);
    let columns: [_; WIDEST_PANEL] = std::array::from_fn(|channel| (channel * pixels) as isize);
    let tasks = (0..sizes[0])
        .flat_map(|image| pieces(pixels, ROWS).map(move |part| (image * channels * pixels, part)));
    machine.for_each(tasks, |_, (image, (pixel, count))| {
        for (channel, width) in pieces(channels, WIDEST_PANEL) {
            let start = planar.at(image + channel * pixels + pixel);
            let matrix = Scattered { start, rows: &rows[..count], columns: &columns[..width] };
            // SAFETY: the block lies within both images, and no other task has these pixels.
            unsafe { transfer(matrix, dense.at(image + pixel * channels + channel), channels) };
        }
    });
}
