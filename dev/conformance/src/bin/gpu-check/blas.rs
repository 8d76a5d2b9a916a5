//! Checks the machine's BLAS and Lt against the host's products.

use clearway::{Category, Device, Runtime};
use clearway_conformance::Case;
use clearway_driver::Backend;
use clearway_math::{Activation, Blas, BlasProvider, Element, Epilogue, Error, Gemm, Result, bf16, f16};

pub(crate) const BLAS_CASES: &[Case] = &[
    Case { name: "blas_products_match_the_hosts", needs: &[], run: products_match_the_hosts },
    Case { name: "blas_graph_owns_its_workspace", needs: &[], run: graph_owns_its_workspace },
];

const PROVIDERS: [BlasProvider; 2] = [BlasProvider::Blas, BlasProvider::Lt];

fn open(backend: clearway::Backend) -> Device {
    Runtime::builder().backend(backend).build().unwrap().device(0).unwrap()
}

/// The first GPU's products. Without the library, it ends the process as a skipped case.
fn warmed_up(backend: &dyn Backend) -> Blas {
    let blas = Blas::new(&open(crate::vendor_of(backend)));
    crate::child::skip_if_unsupported(blas.warm_up(1));
    blas
}

/// Each buffer has room for two matrices, with values that every element type holds exactly.
fn product<T: Element + Into<f64>>(
    blas: &Blas,
    (gemm, [m, n, k]): (&Gemm, [usize; 3]),
    activation: Option<Activation>,
    narrow: fn(f64) -> T,
) -> Result<Vec<f64>> {
    let stream = blas.device().new_stream()?;
    let values =
        |len: usize| Vec::from_iter((len..2 * len).map(|at| narrow((at * at % 13) as f64 / 8.0 - 0.75)));
    let upload = |len| stream.upload(&values(len));
    let (a, b, mut c, bias) = (upload(2 * m * k)?, upload(2 * k * n)?, upload(2 * m * n)?, upload(n)?);
    let epilogue = activation.map_or(Epilogue::new(), |it| Epilogue::new().bias(&bias).activation(it));
    blas.matmul(&stream, gemm, &a, &b, &mut c, epilogue)?;
    Ok(stream.download(&c)?.into_iter().map(Into::into).collect())
}

/// Prints the first fault of each epilogue, and counts them all. One must not hide what the others do.
fn compare<T: Element + Into<f64>>(gpu: &Blas, host: &Blas, narrow: fn(f64) -> T, tolerance: f64) -> usize {
    let (mut unsupported, mut faults, element) = (0, Vec::new(), std::any::type_name::<T>());
    for (sizes @ [m, n, k], turn) in
        [[3, 5, 7], [32, 16, 64], [4, 3, 0]].into_iter().flat_map(|it| (0..8).map(move |turn| (it, turn)))
    {
        let gemm = Gemm::new(m, n, k)
            .transpose_a(turn & 1 > 0)
            .transpose_b(turn & 2 > 0)
            .batch(1 + turn / 4)
            .alpha(0.5)
            .beta(2.0);
        for activation in [None, Some(Activation::Relu), Some(Activation::Gelu)] {
            let expected = product(host, (&gemm, sizes), activation, narrow).unwrap();
            let is_close =
                |(got, expected): (&f64, &f64)| (got - expected).abs() <= tolerance * expected.abs().max(1.0);
            let fault = match product(gpu, (&gemm, sizes), activation, narrow) {
                Err(Error::Unsupported(_)) if activation.is_some() => {
                    unsupported += 1;
                    continue;
                }
                Err(error) => error.to_string(),
                Ok(got) => match got.iter().zip(&expected).find(|&pair| !is_close(pair)) {
                    Some((got, expected)) => format!("{got}, not {expected}"),
                    None => continue,
                },
            };
            if !faults.contains(&activation) {
                println!("{gpu:?}, {element}, {gemm:?}, {activation:?}: {fault}");
            }
            faults.push(activation);
        }
    }
    if unsupported > 0 {
        println!("{gpu:?} has no algorithm for {unsupported} epilogues in {element}");
    }
    faults.len()
}

fn products_match_the_hosts(backend: &dyn Backend) {
    let (gpu, host, mut faults) = (warmed_up(backend), Blas::new(&open(clearway::Backend::Host)), 0);
    for gpu in PROVIDERS.map(|provider| gpu.clone().prefer(provider)) {
        // A GPU's tanh is an approximation.
        faults += compare(&gpu, &host, |value| value, 1e-3);
        faults += compare(&gpu, &host, |value| value as f32, 1e-3);
        faults += compare(&gpu, &host, f16::from_f64, 4e-3);
        faults += compare(&gpu, &host, bf16::from_f64, 2e-2);
    }
    assert!(faults == 0, "{faults} products failed or differ");
}

fn graph_owns_its_workspace(backend: &dyn Backend) {
    let blas = warmed_up(backend);
    let (device, gemm) = (blas.device(), Gemm::new(8, 8, 4096).beta(1.0));
    let stream = device.new_stream().unwrap();
    let (ones, mut c) = (stream.upload(&vec![1.0f32; 8 * 4096]).unwrap(), stream.zeros(64).unwrap());
    let mut both = |stream: &_| {
        PROVIDERS
            .into_iter()
            .try_for_each(|provider| blas.clone().prefer(provider).gemm(stream, &gemm, &ones, &ones, &mut c))
    };
    // The first run loads the kernels, which a capture must not.
    both(&stream).unwrap();
    stream.synchronize().unwrap();
    let (graph, ()) = device.capture(|stream| Ok(both(stream)?)).unwrap();
    device.clear_workspaces();
    let held = device.ledger().unwrap().categories.get(&Category::Workspace).copied();
    assert_eq!(held.unwrap_or(0), blas.workspace().bytes());
    graph.launch(&stream).unwrap();
    assert_eq!(stream.download(&c).unwrap(), [4.0 * 4096.0; 64]);
}
