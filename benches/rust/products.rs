//! What a workspace costs a call, and what Clearway adds to a product on the host.

use std::hint::black_box;
use std::time::Instant;

use clearway::{Backend, Runtime, Stream};
use clearway_math::{Blas, Element, Gemm, Result, bf16};

const SIDE: usize = 1024;
const ROUNDS: usize = 201;

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// The median and the least.
fn summary(mut samples: Vec<f64>) -> (f64, f64) {
    samples.sort_by(f64::total_cmp);
    (samples[samples.len() / 2], samples[0])
}

fn report(what: &str, samples: Vec<f64>) {
    let (median, least) = summary(samples);
    println!("{what:32} median {:7.2} ms, least {:7.2} ms", median * 1e3, least * 1e3);
}

fn workspace(stream: &Stream, bytes: u64) -> Result<()> {
    const CALLS: u32 = 100_000;
    let calls =
        || Ok((0..CALLS).try_for_each(|_| stream.with_workspace(black_box(bytes), black_box).map(drop))?);
    let (median, least) = summary((0..ROUNDS).map(|_| seconds(calls)).collect::<Result<_>>()?);
    let [median, least] = [median, least].map(|time| time * 1e9 / f64::from(CALLS));
    println!("{:32} median {median:7.2} ns, least {least:7.2} ns", "a call's workspace");
    Ok(())
}

/// Times one product, from before it is queued until the stream has ended it.
fn timer<T: Element>(blas: &Blas, stream: &Stream, [a, b]: [&[T]; 2]) -> Result<impl FnMut() -> Result<f64>> {
    let (a, b, mut c) = (stream.upload(a)?, stream.upload(b)?, stream.zeros(SIDE * SIDE)?);
    Ok(move || {
        seconds(|| {
            blas.gemm(stream, &Gemm::new(SIDE, SIDE, SIDE), &a, &b, &mut c)?;
            Ok(stream.synchronize()?)
        })
    })
}

fn bare(a: &[f32], b: &[f32], c: &mut [f32]) -> Result<f64> {
    assert!([a.len(), b.len(), c.len()] == [SIDE * SIDE; 3]);
    let (a, b, c, row, threads) =
        (a.as_ptr(), b.as_ptr(), c.as_mut_ptr(), SIDE as isize, gemm::Parallelism::Rayon(0));
    seconds(|| {
        // SAFETY: each slice is a whole square matrix (checked above).
        unsafe {
            gemm::gemm(
                SIDE, SIDE, SIDE, c, 1, row, false, a, 1, row, b, 1, row, 0.0, 1.0, false, false, false,
                threads,
            )
        };
        Ok(())
    })
}

fn main() -> Result<()> {
    let device = Runtime::builder().backend(Backend::Host).build()?.device(0)?;
    let (blas, stream) = (Blas::new(&device), device.new_stream()?);
    workspace(&stream, blas.workspace().bytes())?;

    let mut random = fastrand::Rng::with_seed(1);
    let [a, b, mut c] = [(); 3].map(|()| (0..SIDE * SIDE).map(|_| random.f32() - 0.5).collect::<Vec<_>>());
    let mut clearway = timer(&blas, &stream, [&a, &b])?;
    // They take turns, so that other load on the machine falls on both.
    let pairs = (0..ROUNDS).map(|_| Ok((bare(&a, &b, &mut c)?, clearway()?))).collect::<Result<Vec<_>>>()?;
    report("1024 cubed, f32, the gemm crate", pairs.iter().map(|pair| pair.0).collect());
    report("1024 cubed, f32, Clearway", pairs.iter().map(|pair| pair.1).collect());
    println!(
        "{:32} median {:7.3}",
        "Clearway over the gemm crate",
        summary(pairs.iter().map(|pair| pair.1 / pair.0).collect()).0
    );

    let [a, b] = [&a, &b].map(|values| values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>());
    let mut narrow = timer(&blas, &stream, [&a, &b])?;
    report("1024 cubed, bf16, Clearway", (0..ROUNDS).map(|_| narrow()).collect::<Result<_>>()?);
    Ok(())
}
