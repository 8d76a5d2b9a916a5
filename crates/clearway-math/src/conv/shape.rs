//! What a convolution is, and the checks that every backend relies on.

use std::fmt;

use super::element::Kind;
use crate::{Error, Result};

/// The libraries take every size as an `int`.
const LARGEST_SIZE: usize = i32::MAX as usize;
/// No device holds a larger tensor, and no offset into a smaller one can overflow.
const MOST_ELEMENTS: u64 = 1 << 44;

/// The order in which the elements of all three tensors are stored, with no gaps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Images by batch, channel, row and column. Filters by output channel, input channel, row and column.
    #[default]
    Nchw,
    /// The second of those comes last, for filters too. This is PyTorch's `channels_last`.
    Nhwc,
}

/// Which of a convolution's three results is computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// The output, from the input and the filter.
    Forward,
    /// The input's gradient, from the output's gradient and the filter.
    BackwardData,
    /// The filter's gradient, from the input and the output's gradient.
    BackwardFilter,
}

/// A 2-D convolution as deep learning means it, with a filter that is not flipped.
///
/// Sizes are given in the order of [`Layout::Nchw`] whatever the layout, and pairs as height and width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct Conv2d {
    pub(super) input: [usize; 4],
    pub(super) filter: [usize; 4],
    pub(super) stride: [usize; 2],
    pub(super) padding: [usize; 2],
    pub(super) dilation: [usize; 2],
    pub(super) groups: usize,
    pub(super) layout: Layout,
}

impl Conv2d {
    /// `input` is the batch, channels, height and width. `filter` is the output channels, the input
    /// channels of one group, the height and the width.
    pub fn new(input: [usize; 4], filter: [usize; 4]) -> Self {
        let layout = Layout::default();
        Self { input, filter, stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1, layout }
    }

    /// How far the filter moves from one output to the next. The default is 1.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// How many zeros lie on each side of the input. The default is none.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding, ..self }
    }

    /// How far apart the filter's elements fall on the input. The default is 1.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// Splits the input and the output channels into groups that are convolved apart. The default is 1.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// How the tensors are stored.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The input's sizes.
    pub fn input(&self) -> [usize; 4] {
        self.input
    }

    /// The filter's sizes.
    pub fn filter(&self) -> [usize; 4] {
        self.filter
    }

    /// The output's batch, channels, height and width, or what is wrong with the convolution.
    pub fn output(&self) -> Result<[usize; 4]> {
        let Self { input, filter, stride, padding, dilation, groups, .. } = *self;
        let wrong = |cause: String| Err(Error::InvalidArgument(format!("the convolution {self} {cause}")));
        let all = [&input[..], &filter, &stride, &padding, &dilation, &[groups]];
        if all.into_iter().flatten().any(|&size| size > LARGEST_SIZE) {
            return wrong(format!("has a size above {LARGEST_SIZE}: split it"));
        }
        if [&input[2..], &filter[2..], &stride, &dilation, &[groups]].iter().any(|sizes| sizes.contains(&0)) {
            return wrong("has a height, width, stride, dilation or group count of 0: give 1 or more".into());
        }
        if filter[1] * groups != input[1] {
            return wrong(format!(
                "has {} input channels, but its filter takes {} in each of {groups} groups: \
                 give the filter the channels of one group",
                input[1], filter[1]
            ));
        }
        if filter[0] % groups != 0 {
            return wrong(format!("has {} output channels: make that a multiple of its groups", filter[0]));
        }
        let mut output = [input[0], filter[0], 0, 0];
        for (axis, lines) in ["rows", "columns"].into_iter().enumerate() {
            let padded = input[axis + 2] + 2 * padding[axis];
            let reach = (filter[axis + 2] - 1) * dilation[axis] + 1;
            if padded > LARGEST_SIZE {
                return wrong(format!(
                    "has {padded} {lines} with its padding, above {LARGEST_SIZE}: split it"
                ));
            }
            if reach > padded {
                return wrong(format!(
                    "has a filter that spans {reach} {lines}, of only {padded} with the padding: pad it more"
                ));
            }
            output[axis + 2] = (padded - reach) / stride[axis] + 1;
        }
        if [input, filter, output].into_iter().any(|sizes| Tensor::checked(sizes, self.layout).is_none()) {
            return wrong(format!("has a tensor of more than {MOST_ELEMENTS} elements: split it"));
        }
        Ok(output)
    }
}

/// Names everything that sets it apart, as in `8x3x224x224 by 64x3x7x7, stride 2x2, padding 3x3, NCHW`.
impl fmt::Display for Conv2d {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([n, c, h, w], [k, g, r, s]) = (self.input, self.filter);
        write!(f, "{n}x{c}x{h}x{w} by {k}x{g}x{r}x{s}")?;
        let pairs =
            [("stride", self.stride, 1), ("padding", self.padding, 0), ("dilation", self.dilation, 1)];
        for (name, [height, width], _) in pairs.into_iter().filter(|(_, pair, usual)| *pair != [*usual; 2]) {
            write!(f, ", {name} {height}x{width}")?;
        }
        if self.groups != 1 {
            write!(f, ", {} groups", self.groups)?;
        }
        f.write_str(match self.layout {
            Layout::Nchw => ", NCHW",
            Layout::Nhwc => ", NHWC",
        })
    }
}

/// A dense tensor: its sizes in the order of NCHW, and the elements from one index of each to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Tensor {
    pub sizes: [usize; 4],
    pub steps: [isize; 4],
}

impl Tensor {
    /// `None` if it is too large.
    pub(super) fn checked(sizes: [usize; 4], layout: Layout) -> Option<Self> {
        let len = sizes.iter().try_fold(1u64, |len, &size| len.checked_mul(size.max(1) as u64))?;
        (len <= MOST_ELEMENTS).then(|| Self::new(sizes, layout))
    }

    pub(super) fn new(sizes: [usize; 4], layout: Layout) -> Self {
        let [_, c, h, w] = sizes.map(|size| size as isize);
        let steps = match layout {
            Layout::Nchw => [c * h * w, h * w, w, 1],
            Layout::Nhwc => [h * w * c, 1, w * c, c],
        };
        Self { sizes, steps }
    }

    pub(super) fn len(&self) -> usize {
        self.sizes.iter().product()
    }
}

/// One pass of a convolution that has been checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub conv: Conv2d,
    pub output: [usize; 4],
    pub pass: Pass,
    pub kind: Kind,
}

impl Problem {
    pub(super) fn new(conv: &Conv2d, pass: Pass, kind: Kind) -> Result<Self> {
        Ok(Self { conv: *conv, output: conv.output()?, pass, kind })
    }

    /// Puts what belongs to the input, the filter and the output in the order of the pass's operands:
    /// the two that it reads, and then the one that it writes.
    pub(super) fn operands<T>(&self, [input, filter, output]: [T; 3]) -> [T; 3] {
        match self.pass {
            Pass::Forward => [input, filter, output],
            Pass::BackwardData => [output, filter, input],
            Pass::BackwardFilter => [input, output, filter],
        }
    }

    /// The input, the filter and the output.
    pub(super) fn tensors(&self) -> [Tensor; 3] {
        [self.conv.input, self.conv.filter, self.output].map(|sizes| Tensor::new(sizes, self.conv.layout))
    }

    /// The elements of each operand.
    pub(super) fn lens(&self) -> [usize; 3] {
        self.operands(self.tensors()).map(|tensor| tensor.len())
    }

    /// Whether there is nothing to sum, as with a batch of 0.
    pub(super) fn is_empty(&self) -> bool {
        self.lens().contains(&0)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pass = match self.pass {
            Pass::Forward => "forward",
            Pass::BackwardData => "backward-data",
            Pass::BackwardFilter => "backward-filter",
        };
        write!(f, "{pass} {} {}", self.kind.name(), self.conv)
    }
}
