//! The matrices of Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3).
//!
//! They interpolate at 0, 1, -1 and infinity, and the larger also at 2 and -2.

/// The most points that a transformed tile has.
pub(super) const MOST_POINTS: usize = 36;

/// A matrix of `outputs` rows and `inputs` columns, with zeros beyond them.
#[derive(Clone, Copy)]
pub(super) struct Transform {
    pub inputs: usize,
    pub outputs: usize,
    pub matrix: [[f32; 6]; 6],
}

/// What a transform is applied to, in the order of [`TRANSFORMS`].
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Input,
    Filter,
    Output,
    OutputGradient,
    FilterGradient,
}

impl Stage {
    /// Its place in [`TRANSFORMS`], for output tiles whose side is 2 or 4.
    pub(super) fn index(self, side: usize) -> usize {
        2 * self as usize + usize::from(side == 4)
    }
}

const fn of<const INPUTS: usize, const OUTPUTS: usize>(rows: [[f32; INPUTS]; OUTPUTS]) -> Transform {
    let (mut matrix, mut at) = ([[0.0; 6]; 6], 0);
    while at < INPUTS * OUTPUTS {
        matrix[at / INPUTS][at % INPUTS] = rows[at / INPUTS][at % INPUTS];
        at += 1;
    }
    Transform { inputs: INPUTS, outputs: OUTPUTS, matrix }
}

/// A gradient flows back through the transpose.
const fn transposed(of: Transform) -> Transform {
    let (mut matrix, mut at) = ([[0.0; 6]; 6], 0);
    while at < MOST_POINTS {
        matrix[at % 6][at / 6] = of.matrix[at / 6][at % 6];
        at += 1;
    }
    Transform { inputs: of.outputs, outputs: of.inputs, matrix }
}

const INPUT_2: Transform = of([[1., 0., -1., 0.], [0., 1., 1., 0.], [0., -1., 1., 0.], [0., 1., 0., -1.]]);
const FILTER_2: Transform = of([[1., 0., 0.], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0., 0., 1.]]);
const OUTPUT_2: Transform = of([[1., 1., 1., 0.], [0., 1., -1., -1.]]);

const INPUT_4: Transform = of([
    [4., 0., -5., 0., 1., 0.],
    [0., -4., -4., 1., 1., 0.],
    [0., 4., -4., -1., 1., 0.],
    [0., -2., -1., 2., 1., 0.],
    [0., 2., -1., -2., 1., 0.],
    [0., 4., 0., -5., 0., 1.],
]);
const FILTER_4: Transform = of([
    [1. / 4., 0., 0.],
    [-1. / 6., -1. / 6., -1. / 6.],
    [-1. / 6., 1. / 6., -1. / 6.],
    [1. / 24., 1. / 12., 1. / 6.],
    [1. / 24., -1. / 12., 1. / 6.],
    [0., 0., 1.],
]);
const OUTPUT_4: Transform = of([
    [1., 1., 1., 1., 1., 0.],
    [0., 1., -1., 2., -2., 0.],
    [0., 1., 1., 4., 4., 0.],
    [0., 1., -1., 8., -8., 1.],
]);

pub(super) const TRANSFORMS: [Transform; 10] = [
    INPUT_2,
    INPUT_4,
    FILTER_2,
    FILTER_4,
    OUTPUT_2,
    OUTPUT_4,
    transposed(OUTPUT_2),
    transposed(OUTPUT_4),
    transposed(FILTER_2),
    transposed(FILTER_4),
];
