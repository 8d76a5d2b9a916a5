//! Checks the machine's cuDNN or MIOpen against the host's convolutions.

use clearway::tune::Mode;
use clearway::{Runtime, Stream};
use clearway_conformance::Case;
use clearway_driver::Backend;
use clearway_math::conv::{Conv2d, Convolver, Element, Layout, Pass};
use clearway_math::{Error, Result, bf16, f16};

pub(crate) const CONV_CASES: &[Case] = &[
    Case { name: "conv_algorithms_match_the_hosts", needs: &[], run: algorithms_match_the_hosts },
    Case {
        name: "conv_search_frees_nothing_and_its_choice_is_captured",
        needs: &[],
        run: search_then_capture,
    },
];

fn open(backend: clearway::Backend) -> (Convolver, Stream) {
    let runtime = Runtime::builder().backend(backend).tuning(Mode::Search).tuning_file(None).build().unwrap();
    let device = runtime.device(0).unwrap();
    (Convolver::new(&device), device.new_stream().unwrap())
}

/// The first GPU's convolutions. Without the library, it ends the process as a skipped case.
fn warmed_up(backend: &dyn Backend) -> (Convolver, Stream) {
    let gpu = open(crate::vendor_of(backend));
    crate::child::skip_if_unsupported(gpu.0.warm_up(1));
    gpu
}

/// Each algorithm's name and result, on values that every element type holds exactly.
fn results<T: Element + Into<f32>>(
    (convolver, stream): &(Convolver, Stream),
    (conv, pass): (&Conv2d, Pass),
    narrow: fn(f32) -> T,
) -> Result<Vec<(String, Result<Vec<f32>>)>> {
    let [x, w, y] = [conv.input(), conv.filter(), conv.output()?].map(|sizes| {
        let len: usize = sizes.iter().product();
        stream.upload(&Vec::from_iter((len..2 * len).map(|at| narrow((at * at % 13) as f32 / 8.0 - 0.75))))
    });
    let (a, b, mut c) = match pass {
        Pass::Forward => (x?, w?, y?),
        Pass::BackwardData => (y?, w?, x?),
        _ => (x?, y?, w?),
    };
    let algorithms = convolver.algorithms::<T>(stream, conv, pass)?;
    let mut result = |algorithm| {
        stream.fill_bytes(&mut c, 0xff)?;
        convolver.run(stream, algorithm, &a, &b, &mut c)?;
        Ok(stream.download(&c)?.into_iter().map(Into::into).collect())
    };
    Ok(algorithms.iter().map(|algorithm| (algorithm.name().to_owned(), result(algorithm))).collect())
}

/// Prints each fault, and counts them. One must not hide what the other algorithms do.
fn compare<T: Element + Into<f32>>(
    gpu: &(Convolver, Stream),
    case: (&Conv2d, Pass),
    expected: &[f32],
    narrow: fn(f32) -> T,
    tolerance: f32,
) -> usize {
    let all = match results(gpu, case, narrow) {
        Err(Error::Unsupported(cause)) if size_of::<T>() == 2 => {
            println!("{cause}");
            return 0;
        }
        all => all.unwrap_or_else(|error| vec![("listing".to_owned(), Err(error))]),
    };
    // The errors of Winograd's and Fourier's transforms follow the largest result, not each one.
    let bound = tolerance * expected.iter().fold(1.0, |most, value| value.abs().max(most));
    let is_wrong = |(got, expected): &(&f32, &f32)| got.is_nan() || (*got - *expected).abs() > bound;
    let mut faults = 0;
    for (name, got) in all {
        let fault = match got.map(|got| got.iter().zip(expected).filter(is_wrong).count()) {
            Ok(0) => continue,
            Ok(wrong) => format!("{wrong} elements differ"),
            Err(error) => error.to_string(),
        };
        println!("{name}, {}, {:?}, {}: {fault}", case.0, case.1, std::any::type_name::<T>());
        faults += 1;
    }
    faults
}

/// There are few shapes, since MIOpen may take seconds to compile each kernel.
fn algorithms_match_the_hosts(backend: &dyn Backend) {
    let (gpu, host) = (warmed_up(backend), open(clearway::Backend::Host));
    let plain = Conv2d::new([2, 8, 9, 10], [16, 8, 3, 3]).padding([1, 1]);
    let odd =
        Conv2d::new([3, 6, 11, 8], [4, 3, 2, 3]).groups(2).stride([2, 1]).padding([0, 2]).dilation([1, 2]);
    let mut faults = 0;
    for pass in [Pass::Forward, Pass::BackwardData, Pass::BackwardFilter] {
        for conv in [plain, plain.layout(Layout::Nhwc), odd] {
            let expected = results(&host, (&conv, pass), |value| value).unwrap().remove(0).1.unwrap();
            faults += compare(&gpu, (&conv, pass), &expected, |value| value, 1e-4);
            if conv != odd {
                faults += compare(&gpu, (&conv, pass), &expected, f16::from_f32, 1e-2);
                faults += compare(&gpu, (&conv, pass), &expected, bf16::from_f32, 5e-2);
            }
        }
    }
    assert!(faults == 0, "{faults} convolutions failed or differ");
}

fn search_then_capture(backend: &dyn Backend) {
    let (convolver, stream) = warmed_up(backend);
    let (device, conv) = (convolver.device(), Conv2d::new([1, 8, 10, 10], [8, 8, 3, 3]));
    let (input, filter) = (stream.upload(&[1.0f32; 800]).unwrap(), stream.upload(&[0.5; 576]).unwrap());
    let mut output = stream.zeros(512).unwrap();
    stream.synchronize().unwrap();
    // The first run loads the kernels, which a capture must not.
    convolver.forward(&stream, &conv, &input, &filter, &mut output).unwrap();
    stream.fill_bytes(&mut output, 0).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(device.stats().reserved_bytes.all.removed, 0);
    convolver.warm_up(1).unwrap();
    let (graph, ()) =
        device.capture(|stream| Ok(convolver.forward(stream, &conv, &input, &filter, &mut output)?)).unwrap();
    device.clear_workspaces();
    graph.launch(&stream).unwrap();
    assert!(stream.download(&output).unwrap().iter().all(|value| (value - 36.0).abs() < 0.01));
}
