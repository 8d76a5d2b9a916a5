//! Turns a pass into matrix products over the patches of an image, with no padding left in them.
//!
//! Along each axis a pass keeps one index and sums over another, and the two lead to a position in the
//! image. The kept indices are split into spans that sum over the same set, and each pair of a vertical
//! and a horizontal span is one product. So nothing is multiplied by the padding, or by the zeros that a
//! stride puts into a backward pass.

use super::contraction::{Contraction, Map};
use crate::conv::shape::{Layout, Pass, Problem, Tensor};

/// Evenly spaced indices, and how far each step moves in the image.
#[derive(Debug, Clone, Copy)]
struct Run {
    start: isize,
    step: isize,
    count: isize,
    in_image: isize,
}

impl Run {
    fn all(count: isize, in_image: isize) -> Self {
        Self { start: 0, step: 1, count, in_image }
    }

    fn part(self, first: isize, count: isize) -> Self {
        // A step that is never taken is made 0, since it could overflow an offset.
        let [step, in_image] = if count > 1 { [self.step, self.in_image] } else { [0; 2] };
        Self { start: self.start + first * self.step, step, count, in_image }
    }
}

#[derive(Debug, Clone, Copy)]
struct Span {
    kept: Run,
    summed: Run,
    /// Where the first of each leads.
    image: isize,
}

impl Span {
    /// The least and the greatest position that it leads to.
    fn reach(&self) -> [isize; 2] {
        let [kept, summed] = [self.kept, self.summed].map(|run| (run.count - 1) * run.in_image);
        [self.image + summed.min(0), self.image + kept + summed.max(0)]
    }

    /// The first and the number of the summed indices that lead into the image, for one kept index.
    fn inside(&self, kept: isize, len: isize) -> (isize, isize) {
        let (position, step) = (self.image + kept * self.kept.in_image, self.summed.in_image.abs());
        let position = if self.summed.in_image < 0 { len - 1 - position } else { position };
        let first = (step - 1 - position).div_euclid(step).max(0);
        let end = ((len - 1 - position).div_euclid(step) + 1).min(self.summed.count);
        if first < end { (first, end - first) } else { (0, 0) }
    }

    /// Splits it into spans that stay within an image of `len`.
    fn clip(self, len: isize, spans: &mut Vec<Self>) {
        let mut first = 0;
        while first < self.kept.count {
            let inside @ (first_summed, count) = self.inside(first, len);
            let end = (first..self.kept.count).find(|&kept| self.inside(kept, len) != inside);
            let kept = self.kept.part(first, end.unwrap_or(self.kept.count) - first);
            let image = self.image + first * self.kept.in_image + first_summed * self.summed.in_image;
            let summed = self.summed.part(first_summed, count);
            spans.push(match count {
                0 => Self { kept: Run { in_image: 0, ..kept }, summed, image: 0 },
                _ => Self { kept, summed, image },
            });
            first += kept.count;
        }
    }
}

/// The spans of one axis, over an image with endless padding.
fn spans(Problem { conv, output, pass, .. }: &Problem, axis: usize) -> Vec<Span> {
    let [input, filter, output] = [conv.input, conv.filter, *output].map(|sizes| sizes[axis + 2] as isize);
    let [stride, padding, dilation] = [conv.stride, conv.padding, conv.dilation].map(|it| it[axis] as isize);
    let (outputs, taps) = (Run::all(output, stride), Run::all(filter, dilation));
    // Inputs that lie a stride apart meet the same taps, and those are evenly spaced.
    let phase = |start: isize| {
        let mut met = (0..filter).filter(|tap| (start + padding - tap * dilation) % stride == 0);
        let kept = Run { start, step: stride, count: (input - start - 1) / stride + 1, in_image: 1 };
        let Some(first) = met.next() else { return Span { kept, summed: Run::all(0, 1), image: 0 } };
        let step = met.next().unwrap_or(filter) - first;
        let (count, in_image) = ((filter - first - 1) / step + 1, -(step * dilation / stride).max(1));
        let image = (start + padding - first * dilation) / stride;
        Span { kept, summed: Run { start: first, step, count, in_image }, image }
    };
    match pass {
        Pass::Forward => vec![Span { kept: outputs, summed: taps, image: -padding }],
        Pass::BackwardFilter => vec![Span { kept: taps, summed: outputs, image: -padding }],
        Pass::BackwardData => (0..stride.min(input)).map(phase).collect(),
    }
}

/// The zeros that the image needs before and after each axis, for no span to be split at its edges.
pub(super) fn margins(problem: &Problem) -> [[usize; 2]; 2] {
    let image = problem.operands(problem.tensors())[0];
    [0, 1].map(|axis| {
        let reaches = spans(problem, axis).into_iter().filter(|it| it.summed.count > 0).map(|it| it.reach());
        let last = image.sizes[axis + 2] as isize - 1;
        let widen =
            |[before, after]: [isize; 2], [low, high]: [isize; 2]| [before.max(-low), after.max(high - last)];
        reaches.fold([0; 2], widen).map(|margin| margin as usize)
    })
}

/// A pass, as products whose first factor is the image. Together they write each result once.
pub(super) struct Lowering {
    problem: Problem,
    tensors: [Tensor; 3],
    spans: [Vec<Span>; 2],
}

impl Lowering {
    /// `tensors` are the pass's operands as they lie in memory, where the image may have gained `margins`.
    pub(super) fn new(problem: &Problem, tensors: [Tensor; 3], margins: [[usize; 2]; 2]) -> Self {
        let spans = [0, 1].map(|axis| {
            let mut clipped = Vec::new();
            for span in spans(problem, axis) {
                let span = Span { image: span.image + margins[axis][0] as isize, ..span };
                span.clip(tensors[0].sizes[axis + 2] as isize, &mut clipped);
            }
            clipped
        });
        Self { problem: *problem, tensors, spans }
    }

    pub(super) fn contractions(&self) -> impl Iterator<Item = Contraction> + Send {
        let [vertical, horizontal] = &self.spans;
        vertical.iter().flat_map(move |&y| horizontal.iter().map(move |&x| self.contraction([y, x])))
    }

    fn contraction(&self, spans: [Span; 2]) -> Contraction {
        let (Problem { conv, pass, .. }, [image, other, result]) = (&self.problem, self.tensors);
        let [batch, channels, filters] = [conv.input[0], conv.filter[1], conv.filter[0] / conv.groups];
        // Of each tensor's first two dimensions: which one goes with its spatial ones, and the sizes.
        let ([with_rows, with_depth], [rows, columns, depth]) = match pass {
            Pass::Forward => ([0, 1], [batch, filters, channels]),
            Pass::BackwardData => ([0, 0], [batch, channels, filters]),
            Pass::BackwardFilter => ([1, 0], [channels, filters, batch]),
        };
        let to_next_group = self.problem.operands([(1, channels), (0, filters), (1, filters)]);
        let group = |at: usize| self.tensors[at].steps[to_next_group[at].0] * to_next_group[at].1 as isize;
        let (kept, summed) = (spans.map(|span| span.kept), spans.map(|span| span.summed));
        let counts = |outer, [y, x]: [Run; 2]| [outer, y.count as usize, x.count as usize];
        let steps = |of: Tensor, outer: usize, [y, x]: [isize; 2]| {
            [of.steps[outer], y * of.steps[2], x * of.steps[3]]
        };
        let start = |of: Tensor, [y, x]: [isize; 2]| y * of.steps[2] + x * of.steps[3];
        let mut product = Contraction {
            groups: conv.groups,
            rows: counts(rows, kept),
            columns: [1, 1, columns],
            depth: counts(depth, summed),
            a: Map {
                start: start(image, spans.map(|span| span.image)),
                group: group(0),
                outer: steps(image, with_rows, kept.map(|run| run.in_image)),
                inner: steps(image, 1 - with_rows, summed.map(|run| run.in_image)),
            },
            b: Map {
                start: start(other, summed.map(|run| run.start)),
                group: group(1),
                outer: [0, 0, other.steps[1 - with_depth]],
                inner: steps(other, with_depth, summed.map(|run| run.step)),
            },
            c: Map {
                start: start(result, kept.map(|run| run.start)),
                group: group(2),
                outer: steps(result, with_rows, kept.map(|run| run.step)),
                inner: [0, 0, result.steps[1 - with_rows]],
            },
        };
        // Channels are walked innermost where they are neighbours in memory.
        if conv.layout == Layout::Nhwc {
            let Contraction { rows, depth, a, b, c, .. } = &mut product;
            let (counts, steps) = match pass {
                Pass::BackwardFilter => (rows, [&mut a.outer, &mut c.outer]),
                _ => (depth, [&mut a.inner, &mut b.inner]),
            };
            counts.rotate_left(1);
            steps.into_iter().for_each(|steps| steps.rotate_left(1));
        }
        product
    }
}
