//! Every feature, in parts that share nothing. Each checks the results of the calls that succeed.

use std::time::Duration;

use clearway::{Guard, PoolOptions, Stream, StreamOptions};
use clearway_alloc::Import;
use clearway_collective::{Group, GroupOptions, Reduction};
use clearway_driver::{RawStream, StreamOrdering};
use clearway_math::conv::{Conv2d, Convolver};
use clearway_math::solver::{Provider, Solver};
use clearway_math::{Activation, Blas, BlasProvider, Epilogue, Gemm};
use clearway_testkit::PATIENCE;

use crate::rig::{CAPACITY, MIB, Rig};

type Outcome = clearway_math::Result<()>;

pub(crate) struct Part {
    pub name: &'static str,
    pub run: fn(&Rig) -> Outcome,
    pub needs_libraries: bool,
    pub needs_both_devices: bool,
}

macro_rules! part {
    ($run:ident $(, $need:ident)*) => {{
        #[allow(clippy::needless_update)]
        Part { $($need: true,)* ..Part { name: stringify!($run), run: $run, needs_libraries: false, needs_both_devices: false } }
    }};
}

pub(crate) const PARTS: &[Part] = &[
    part!(buffers),
    part!(events),
    part!(raw_blocks),
    part!(a_full_device),
    part!(peers, needs_both_devices),
    part!(graphs),
    part!(sharing),
    part!(sharing_raw_blocks),
    part!(foreign_streams),
    part!(products, needs_libraries),
    part!(tuned_products, needs_libraries),
    part!(convolutions, needs_libraries),
    part!(factorizations, needs_libraries),
    part!(spectra, needs_libraries),
    part!(magma, needs_libraries),
    part!(collectives, needs_libraries, needs_both_devices),
];

fn streams(rig: &Rig) -> clearway::Result<(Stream, Stream)> {
    Ok((rig.device.new_stream()?, rig.device.new_stream_with(StreamOptions::new().priority(-1))?))
}

fn buffers(rig: &Rig) -> Outcome {
    let (first, second) = streams(rig)?;
    let (mut numbers, mut copy) = (first.upload(&[1u32, 2, 3])?, second.zeros(3)?);
    second.run(&mut numbers, |numbers| numbers.reverse())?;
    first.copy(&numbers, &mut copy)?;
    let mut pinned = rig.device.pinned_zeros(3)?;
    second.copy_to_host(&copy, &mut pinned)?;
    assert_eq!(pinned.read(<[u32]>::to_vec)?, [3, 2, 1]);
    assert_eq!(first.download(&numbers)?, [3, 2, 1]);
    Ok(())
}

fn events(rig: &Rig) -> Outcome {
    let (first, second) = streams(rig)?;
    let (start, end) = (first.record_timed()?, first.record_timed()?);
    second.wait_for(&end)?;
    second.synchronize_timeout(PATIENCE)?;
    assert!(end.is_done()? && first.is_idle()? && end.elapsed_since(&start)?.is_some());
    rig.device.synchronize()?;
    rig.device.synchronize_timeout(PATIENCE)?;
    assert_eq!(rig.device.ledger()?.total_bytes, rig.device.memory_info()?.total_bytes);
    Ok(())
}

fn raw_blocks(rig: &Rig) -> Outcome {
    let (first, second) = streams(rig)?;
    for (own, other) in [(&first, &second), (&second, &first)] {
        let address = own.alloc_raw(6 * MIB as u64)?;
        let recorded = rig.runtime.record_stream(address, other);
        // SAFETY: no work uses it.
        unsafe { rig.runtime.free_raw(address) }?;
        recorded?;
        other.synchronize()?;
    }
    rig.device.budget()?;
    rig.runtime.empty_cache(Some(rig.device.ordinal()))?;
    Ok(())
}

fn a_full_device(rig: &Rig) -> Outcome {
    let neighbour = rig.machine.driver.backend().open(rig.device.ordinal()).unwrap();
    let taken = neighbour.allocate((CAPACITY - 32 * MIB) as u64);
    let outcome = in_32_mib(rig);
    // SAFETY: nothing uses it.
    let _ = taken.and_then(|address| unsafe { neighbour.free(address) });
    outcome
}

/// The second buffer fits only in the first one's memory, and the third only once that is released.
fn in_32_mib(rig: &Rig) -> Outcome {
    let (first, second) = streams(rig)?;
    let in_a_pool = first.in_pool(&rig.device.new_pool(PoolOptions::new().name("model"))?)?;
    let kept = first.upload(&[5u8; 100])?;
    for stream in [&first, &second, &in_a_pool] {
        // SAFETY: it is never read.
        unsafe { stream.uninit::<u8>(18 * MIB) }?;
    }
    assert_eq!(second.download(&kept)?, [5; 100]);
    rig.device.trim_timeout(PATIENCE)?;
    Ok(())
}

fn peers(rig: &Rig) -> Outcome {
    let (here, there) = (rig.device.new_stream()?, rig.other.new_stream()?);
    let (source, mut copy) = (here.upload(&[4u32, 5])?, there.zeros(2)?);
    rig.other.enable_peer_access(&rig.device)?;
    there.copy(&source, &mut copy)?;
    let copied = there.download(&copy)?;
    // Only its own device tells whether the source was written.
    here.synchronize()?;
    assert_eq!(copied, [4, 5]);
    Ok(())
}

fn graphs(rig: &Rig) -> Outcome {
    let stream = rig.device.new_stream()?;
    let input = stream.upload(&[1, 2, 3])?;
    let (graph, output) = rig.device.capture(|stream| {
        let mut output = stream.zeros::<i32>(1)?;
        stream
            .run_repeating((&input, &mut output), |(input, output)| output[0] += input.iter().sum::<i32>())?;
        Ok(output)
    })?;
    graph.launch(&stream)?;
    assert_eq!(stream.download(&output)?, [6]);
    Ok(graph.launch(&stream)?)
}

fn sharing(rig: &Rig) -> Outcome {
    let stream =
        rig.device.new_stream()?.in_pool(&rig.device.new_pool(PoolOptions::new().shareable(true))?)?;
    stream.zeros::<u32>(1)?.export()?;
    // SAFETY: the machine keeps its buffer, which nothing writes.
    let imported = unsafe { rig.device.import::<u32>(&rig.machine.foreign_buffer().export()?) }?;
    assert_eq!(stream.download(&imported)?, [7, 8, 9]);
    Ok(())
}

fn sharing_raw_blocks(rig: &Rig) -> Outcome {
    let address = rig.device.new_stream()?.alloc_raw(6 * MIB as u64)?;
    let exported = crate::rig::export(&rig.runtime, address);
    // SAFETY: no work uses it, and nobody imports it.
    unsafe { rig.runtime.free_raw(address) }?;
    exported?;
    assert_ne!(
        Import::open(rig.device.allocator(), rig.machine.foreign_pages())
            .map_err(clearway::Error::from)?
            .address,
        0
    );
    rig.device.trim_timeout(PATIENCE)?;
    Ok(())
}

fn foreign_streams(rig: &Rig) -> Outcome {
    let stream = rig.device.new_stream()?;
    let behind_the_front = rig.machine.driver.backend().open(rig.device.ordinal()).unwrap();
    let RawStream(handle) = behind_the_front.create_stream(StreamOrdering::NonBlocking, 0).unwrap();
    // SAFETY: the stream has just been made, and is never destroyed.
    let adopted = unsafe { rig.device.adopt_stream(handle as _) }?;
    let mut numbers = adopted.upload(&[1u32, 2])?;
    // SAFETY: the routine does nothing.
    unsafe { stream.guarded(&Guard::new("a routine"), &mut numbers, |_| ()) }?;
    stream.staged(&mut numbers, |numbers| numbers.reverse())?;
    assert_eq!(adopted.download(&numbers)?, [2, 1]);
    Ok(())
}

fn products(rig: &Rig) -> Outcome {
    let (stream, blas) = (rig.device.new_stream()?, Blas::new(&rig.device));
    let (a, mut c) = (stream.upload(&[1.0f32, -2.0, 3.0, 4.0])?, stream.zeros(4)?);
    let (square, rows) = (Gemm::new(2, 2, 2), Gemm::new(1, 1, 2).batch(2));
    blas.gemm(&stream, &square, &a, &a, &mut c)?;
    blas.clone().prefer(BlasProvider::Lt).gemm(&stream, &square.beta(1.0), &a, &a, &mut c)?;
    blas.gemm(&stream, &rows.beta(1.0), &a, &a, &mut c)?;
    let epilogue = Epilogue::new().activation(Activation::Relu);
    blas.matmul(&stream, &square.beta(1.0), &a, &a, &mut c, epilogue)?;
    assert_eq!(stream.download(&c)?, [0.0, 0.0, 45.0, 30.0]);
    Ok(())
}

/// It is unaligned, and just large enough to be tried padded.
fn tuned_products(rig: &Rig) -> Outcome {
    const N: usize = 25;
    let (stream, blas) = (rig.device.new_stream()?, Blas::new(&rig.device).tuned());
    let (a, mut c) = (stream.upload(&[1.0f32; N * N])?, stream.zeros(N * N)?);
    blas.warm_up(2)?;
    blas.gemm(&stream, &Gemm::new(N, N, N), &a, &a, &mut c)?;
    assert_eq!(stream.download(&c)?, [N as f32; N * N]);
    Ok(())
}

fn convolutions(rig: &Rig) -> Outcome {
    let (stream, convolver) = (rig.device.new_stream()?, Convolver::new(&rig.device));
    let conv = Conv2d::new([1, 1, 1, 2], [1, 1, 1, 2]);
    let (mut input, mut filter) = (stream.upload(&[1.0f32, 2.0])?, stream.upload(&[3.0, 4.0])?);
    let mut output = stream.zeros(1)?;
    convolver.forward(&stream, &conv, &input, &filter, &mut output)?;
    convolver.backward_data(&stream, &conv, &output, &filter, &mut input)?;
    convolver.backward_filter(&stream, &conv, &input, &output, &mut filter)?;
    assert_eq!(stream.download(&filter)?, [363.0, 484.0]);
    Ok(())
}

fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = |(a, b): (&f64, &f64)| (a.abs() - b).abs() < 1e-9;
    assert!(actual.iter().zip(expected).all(is_close), "{actual:?} is not {expected:?}");
}

fn factor_with(rig: &Rig, solver: Solver) -> Outcome {
    let stream = rig.device.new_stream()?;
    let (a, b) = (stream.upload(&[4.0, 2.0, 2.0, 5.0])?, stream.upload(&[8.0, 12.0])?);
    let lu = solver.lu(&stream, &a, 2)?.wait()?;
    assert_close(&stream.download(&solver.solve(&stream, &lu, &b, 1)?)?, &[1.0, 2.0]);
    assert_close(&stream.download(&solver.cholesky(&stream, &a, 2)?.wait()?.lower)?, &[2.0, 1.0]);
    Ok(())
}

fn factorizations(rig: &Rig) -> Outcome {
    factor_with(rig, Solver::new())
}

fn magma(rig: &Rig) -> Outcome {
    factor_with(rig, Solver::new().provider(Provider::Magma))
}

fn spectra(rig: &Rig) -> Outcome {
    let (stream, solver) = (rig.device.new_stream()?, Solver::new());
    let a = stream.upload(&[2.0, 1.0, 1.0, 2.0])?;
    assert_close(&stream.download(&solver.qr(&stream, &a, 2, 2)?.upper)?, &[5f64.sqrt()]);
    assert_close(&stream.download(&solver.symmetric_eigen(&stream, &a, 2)?.wait()?.values)?, &[1.0, 3.0]);
    assert_close(&stream.download(&solver.svd(&stream, &a, 2, 2)?.wait()?.values)?, &[3.0, 1.0]);
    Ok(())
}

fn as_one_rank(group: &Group) -> clearway::Result<()> {
    let (stream, rank) = (group.device().new_stream()?, group.rank() as u32);
    let (mut one, mut two) = (stream.upload(&[rank + 1])?, stream.zeros(2)?);
    group.all_gather(&stream, &one, &mut two)?;
    group.all_reduce(&stream, &mut two, Reduction::Sum)?;
    group.reduce_scatter(&stream, &two, &mut one, Reduction::Sum)?;
    group.broadcast(&stream, &mut one, 1)?;
    let mut theirs = stream.zeros(1)?;
    group.exchange(&stream, &one, 1 - group.rank(), &mut theirs, 1 - group.rank())?;
    assert_eq!(stream.download(&theirs)?, [8]);
    let mut swapped = stream.zeros(2)?;
    group.split("both", 0)?.all_to_all(&stream, &two, &mut swapped).and_then(|()| stream.synchronize())?;
    assert_eq!(stream.download(&swapped)?, [2 * rank + 2; 2]);
    Ok(())
}

/// A rank that fails has the other give up too, as a launcher would.
fn collectives(rig: &Rig) -> Outcome {
    let timeout = if rig.machine.saboteur.is_lurking() { Duration::from_millis(250) } else { PATIENCE };
    let groups = GroupOptions::new().timeout(timeout).local(&[rig.device.clone(), rig.other.clone()])?;
    let first_error = std::sync::OnceLock::new();
    std::thread::scope(|scope| {
        for group in &groups {
            scope.spawn(|| {
                if let Err(error) = as_one_rank(group) {
                    first_error.get_or_init(|| error);
                    groups.iter().for_each(Group::abort);
                }
            });
        }
    });
    first_error.into_inner().map_or(Ok(()), |error| Err(error.into()))
}
