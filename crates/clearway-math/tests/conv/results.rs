//! Every algorithm against PyTorch's CPU results, which `dev/generators/conv_cases.py` recorded as digests.

use std::collections::BTreeSet;

use clearway::{Backend, Buffer};
use clearway_math::conv::{Conv2d, Element, Layout, Pass};
use clearway_math::{bf16, f16};

use crate::rig::{BACKENDS, GPUS, PASSES, Rig, on};

fn noise(at: usize, salt: u64) -> u64 {
    let bits = (at as u64 + (salt << 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (bits ^ bits >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9)
}

/// For each place in memory, the place that its element has in NCHW.
fn places([n, c, h, w]: [usize; 4], layout: Layout) -> Vec<usize> {
    let (outer, inner) = if layout == Layout::Nhwc { (h * w, c) } else { (c * h * w, 1) };
    let mut places = Vec::with_capacity(n * c * h * w);
    for first in (0..n).flat_map(|image| (0..outer).map(move |at| image * c * h * w + at)) {
        places.extend((0..inner).map(|channel| first + channel * h * w));
    }
    places
}

/// The convolutions of one set, each with the digest of each pass.
fn cases(set: &str) -> Vec<(Conv2d, [u64; 3])> {
    let case = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        let [n, c, h, w, k, g, r, s, u, v, p, q, d, e, groups] =
            std::array::from_fn(|at| words[at].parse().unwrap());
        let conv = Conv2d::new([n, c, h, w], [k, g, r, s]).stride([u, v]).padding([p, q]).dilation([d, e]);
        (conv.groups(groups), [15, 16, 17].map(|at| u64::from_str_radix(words[at], 16).unwrap()))
    };
    include_str!("pytorch.txt")
        .lines()
        .filter_map(|line| line.strip_prefix(set)?.strip_prefix(' '))
        .map(case)
        .collect()
}

struct Trial<'a> {
    rig: &'a Rig,
    conv: Conv2d,
    pass: Pass,
    read: [&'a [f32]; 2],
    result_len: usize,
}

impl Trial<'_> {
    /// Gives `check` the result of each algorithm, and then that of the pass's own method.
    fn run<T: Element + Into<f32>>(&self, narrow: fn(f32) -> T, mut check: impl FnMut(&str, Vec<f32>)) {
        let (Rig { stream, convolver, .. }, conv) = (self.rig, &self.conv);
        let [a, b] = self
            .read
            .map(|values| stream.upload(&Vec::from_iter(values.iter().map(|&it| narrow(it)))).unwrap());
        let mut c: Buffer<T> = stream.zeros(self.result_len).unwrap();
        let algorithms = convolver.algorithms::<T>(stream, conv, self.pass).unwrap();
        for algorithm in algorithms.iter().map(Some).chain([None]) {
            // Whatever is not written stays a NaN.
            stream.fill_bytes(&mut c, 0xff).unwrap();
            match (algorithm, self.pass) {
                (Some(algorithm), _) => convolver.run(stream, algorithm, &a, &b, &mut c),
                (None, Pass::Forward) => convolver.forward(stream, conv, &a, &b, &mut c),
                (None, Pass::BackwardData) => convolver.backward_data(stream, conv, &a, &b, &mut c),
                (None, _) => convolver.backward_filter(stream, conv, &a, &b, &mut c),
            }
            .unwrap();
            let got = stream.download(&c).unwrap().into_iter().map(Into::into).collect();
            check(algorithm.map_or("the default", |it| it.name()), got);
        }
    }
}

/// Checks both layouts and all passes, and the 16-bit types if `is_narrowed`. Returns the algorithms' names.
fn check(rig: &Rig, (conv, digests): (Conv2d, [u64; 3]), is_narrowed: bool) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for layout in [Layout::Nchw, Layout::Nhwc] {
        let conv = conv.layout(layout);
        let places = [conv.input(), conv.filter(), conv.output().unwrap()].map(|sizes| places(sizes, layout));
        let contents = [0, 1, 2].map(|of| {
            Vec::from_iter(places[of].iter().map(|&at| ((noise(at, of as u64 + 1) >> 40) % 5) as f32 - 2.0))
        });
        for ((pass, [a, b, c]), digest) in
            PASSES.into_iter().zip([[0, 1, 2], [2, 1, 0], [0, 2, 1]]).zip(digests)
        {
            let trial =
                Trial { rig, conv, pass, read: [&contents[a], &contents[b]], result_len: places[c].len() };
            // The first result is rounded and proved by its digest. Then it is PyTorch's, element for element.
            let mut expected = Vec::new();
            trial.run(
                |value| value,
                |name, got| {
                    if expected.is_empty() {
                        expected =
                            got.iter().map(|value| (value + 0.5f32.copysign(*value)) as i32 as f32).collect();
                        let terms = expected
                            .iter()
                            .zip(&places[c])
                            .map(|(&it, &at)| (it as i64 as u64).wrapping_mul(noise(at, 9) | 1));
                        assert_eq!(terms.fold(0, u64::wrapping_add), digest, "{conv}, {pass:?}, {name}");
                    }
                    compare(&trial, name, [&got, &expected], 0.0);
                    names.insert(name.to_owned());
                },
            );
            if is_narrowed {
                // One rounding is half a unit in the last place.
                trial.run(f16::from_f32, |name, got| compare(&trial, name, [&got, &expected], 1.0 / 2048.0));
                trial.run(bf16::from_f32, |name, got| compare(&trial, name, [&got, &expected], 1.0 / 256.0));
            }
        }
    }
    names
}

#[track_caller]
fn compare(Trial { conv, pass, .. }: &Trial<'_>, name: &str, [got, expected]: [&[f32]; 2], rounding: f32) {
    // Only Winograd's transforms are inexact on these integers.
    let slack = if name.starts_with("winograd") || name == "the default" { 0.03 } else { 0.0 };
    let is_close = |at: &usize| (got[*at] - expected[*at]).abs() <= slack + rounding * expected[*at].abs();
    if let Some(at) = (0..expected.len()).find(|at| !is_close(at)) {
        panic!(
            "{conv}, {pass:?}, {name}, rounding {rounding}: element {at} is {}, not {}",
            got[at], expected[at]
        );
    }
}

#[test]
fn every_host_algorithm_matches_pytorch_on_every_shape_of_resnet_18() {
    on(&[Backend::Host], |rig| {
        let cases = cases("resnet");
        assert_eq!(cases.len(), 11);
        let names: BTreeSet<_> = cases.into_iter().flat_map(|case| check(rig, case, false)).collect();
        assert!(
            ["direct", "im2col", "winograd-2x2", "winograd-4x4"].iter().all(|&name| names.contains(name))
        );
    });
}

#[test]
fn every_host_algorithm_matches_pytorch_on_random_shapes_in_every_type() {
    on(&[Backend::Host], |rig| {
        let cases = cases("small").into_iter().chain(cases("large")).enumerate();
        let names: BTreeSet<_> = cases.flat_map(|(at, case)| check(rig, case, at % 3 == 0)).collect();
        let all =
            ["depthwise", "direct", "direct-padded", "im2col", "the default", "winograd-2x2", "winograd-4x4"];
        assert_eq!(Vec::from_iter(names), all);
    });
}

#[test]
fn every_algorithm_of_cudnn_and_miopen_matches_pytorch_on_random_shapes_in_every_type() {
    on(&GPUS, |rig| {
        let cases = cases("small").into_iter().enumerate();
        let names: BTreeSet<_> = cases.flat_map(|(at, case)| check(rig, case, at % 5 == 0)).collect();
        let winograd = if rig.backend == Backend::Cuda { "winograd-nonfused" } else { "winograd-86" };
        assert!(names.contains(winograd), "{names:?}");
    });
}

#[test]
fn empty_batch_gives_a_filter_gradient_of_zeros() {
    on(&BACKENDS, |Rig { stream, convolver, .. }| {
        let conv = Conv2d::new([0, 2, 5, 5], [3, 2, 1, 1]);
        let (input, mut output) = (stream.zeros(0).unwrap(), stream.zeros(0).unwrap());
        let mut filter = stream.upload(&[1.0f32; 6]).unwrap();
        convolver.forward(stream, &conv, &input, &filter, &mut output).unwrap();
        convolver.backward_filter(stream, &conv, &input, &output, &mut filter).unwrap();
        assert_eq!(stream.download(&filter).unwrap(), [0.0; 6]);
    });
}
