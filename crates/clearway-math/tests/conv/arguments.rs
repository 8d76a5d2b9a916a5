//! What is refused, and how it is explained.

use std::path::Path;

use clearway::{Backend, Runtime};
use clearway_math::conv::{Conv2d, Convolver, Pass};
use clearway_math::{Error, Result, f16};
use clearway_testkit::StandIn;

use crate::rig::{BACKENDS, GPUS, Layer, PASSES, Rig, on};

#[track_caller]
fn says<T: std::fmt::Debug>(outcome: Result<T>, words: &str) -> Error {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
    error
}

#[test]
fn sizes_that_do_not_agree_are_named() {
    let (conv, most) = (Layer::conv(), i32::MAX as usize);
    for (wrong, words) in [
        (conv.stride([1, 0]), "of 0"),
        (conv.dilation([0, 1]), "of 0"),
        (conv.groups(0), "of 0"),
        (conv.groups(3), "has 3 input channels, but its filter takes 3 in each of 3 groups"),
        (Conv2d::new([1, 4, 8, 8], [3, 2, 1, 1]).groups(2), "has 3 output channels"),
        (conv.dilation([1, 4]), "spans 9 columns, of only 8"),
        (conv.padding([usize::MAX, 0]), "a size above"),
        (conv.padding([most, 0]), "rows with its padding"),
        (Conv2d::new([most; 4], [1, most, 1, 1]), "a tensor of more than"),
    ] {
        assert!(matches!(says(wrong.output(), words), Error::InvalidArgument(_)));
    }
    assert_eq!(conv.stride([2, 1]).padding([0, 2]).dilation([1, 3]).output().unwrap(), [2, 4, 3, 6]);
}

#[test]
fn wrong_buffer_device_or_algorithm_queues_nothing() {
    let elsewhere = Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap();
    let (foreign, conv) = (elsewhere.new_stream().unwrap(), Layer::conv());
    let hosts = Convolver::new(&elsewhere).algorithms::<f32>(&foreign, &conv, Pass::Forward).unwrap();
    on(&BACKENDS, |rig @ Rig { stream, convolver, .. }| {
        let mut layer = Layer::new(stream, 1.0);
        let Layer { input, filter, output, .. } = &mut layer;
        let outcome = convolver.backward_data(stream, &conv, input, filter, output);
        says(outcome, "the output's gradient has 384 elements, but is [2, 4, 6, 6]");
        says(
            convolver.forward(stream, &conv, input, &foreign.zeros(108).unwrap(), output),
            "the filter is on",
        );
        says(layer.forward(rig, &foreign), "the stream is on");
        let narrow = convolver.algorithms::<f16>(stream, &conv, Pass::Forward).unwrap();
        says(layer.run(rig, stream, &narrow[0]), "not for f32");
        if rig.backend != Backend::Host {
            says(layer.run(rig, stream, &hosts[0]), "on the host, not for");
        }
        assert_eq!(stream.download(&layer.output).unwrap(), [0.0; 288]);
    });
}

#[test]
fn enormous_shapes_are_listed_or_refused_without_a_panic() {
    on(&BACKENDS, |rig| {
        let vast = Conv2d::new([1 << 20, 1 << 10, 32, 32], [1 << 10, 1 << 10, 3, 3]);
        let sparse = Conv2d::new([1, 1, 1, 1], [1, 1, 2, 2]).padding([1 << 29; 2]).dilation([1 << 30; 2]);
        for pass in PASSES {
            let listed = rig.convolver.algorithms::<f32>(&rig.stream, &vast, pass);
            if rig.backend == Backend::Host {
                assert_eq!(listed.unwrap().len(), if pass == Pass::BackwardData { 5 } else { 4 });
                let listed = rig.convolver.algorithms::<f32>(&rig.stream, &sparse, pass).unwrap();
                assert!(listed.iter().any(|one| one.workspace_bytes() == 0));
            } else {
                assert!(matches!(says(listed, "split the batch"), Error::Unsupported(_)));
            }
        }
    });
}

#[test]
fn library_that_fails_or_has_no_algorithm_is_named() {
    on(&GPUS, |rig| {
        let (mut layer, algorithm) = (Layer::new(&rig.stream, 2.0), Layer::hungriest(rig));
        let is_cuda = rig.backend == Backend::Cuda;
        rig.library().set_faults(0, 7);
        let cause = if is_cuda {
            "cudnnConvolutionForward failed with status 5000: CUDNN_STATUS_EXECUTION_FAILED"
        } else {
            "miopenConvolutionForwardImmediate failed with status 5"
        };
        says(layer.run(rig, &rig.stream, &algorithm), cause);
        rig.library().set_faults(7, 0);
        let cause = if is_cuda { "cuDNN 9.28.1 has no algorithm" } else { "MIOpen 3.5.1 has no algorithm" };
        assert!(matches!(says(layer.forward(rig, &rig.stream), cause), Error::Unsupported(_)));
        rig.library().set_faults(0, 0);
        layer.forward(rig, &rig.stream).unwrap();
        layer.check(&rig.stream);
    });
}

#[test]
fn missing_library_says_what_to_install() {
    let driver = StandIn::new();
    let device = Runtime::builder().driver(driver.backend()).build().unwrap().device(0).unwrap();
    // SAFETY: there is no such file to load.
    unsafe { device.interop().use_library_file("cuDNN", Path::new("/no/such/libcudnn.so")) };
    assert!(matches!(says(Convolver::new(&device).warm_up(1), "Install cuDNN 9"), Error::Unsupported(_)));
}
