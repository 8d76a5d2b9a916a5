//! One rank's part in a training step on a 2 x 2 mesh, which meets a new shape while a collective is pending.

use std::time::{Duration, Instant};

use clearway::{Error, Result};
use clearway_collective::{Group, Mesh, Reduction};
use clearway_math::{Blas, Epilogue, Gemm};

/// None is a multiple of 4, so the product can be padded.
const SIZES: [usize; 3] = [33, 35, 37];

/// How the ways to do the product are timed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// Between two waits for the whole device, as most autotuners do it.
    DeviceWide,
    /// By Clearway's tuner, on a stream of its own.
    Tuner,
}

#[derive(Debug)]
pub(crate) struct Outcome {
    /// The way to do the product that the ranks agreed on.
    pub(crate) choice: String,
    /// Whether this rank ran trials while its collective could not yet have ended.
    pub(crate) tuned_while_pending: bool,
}

fn expect(what: &str, found: Vec<f32>, wanted: usize) -> Result<()> {
    match found.into_iter().find(|&sum| sum != wanted as f32) {
        None => Ok(()),
        Some(sum) => Err(Error::InvalidArgument(format!("{what} is {sum}, and should be {wanted}"))),
    }
}

pub(crate) fn step(world: &Group, timing: Timing) -> Result<Outcome> {
    let (device, rank, [m, n, k]) = (world.device(), world.rank(), SIZES);
    let mesh = Mesh::new(world, ("replica", 2), ("shard", 2))?;
    let (compute, early_stream, late_stream) =
        (device.new_stream()?, device.new_stream()?, device.new_stream()?);
    let (blas, gemm) = (Blas::new(device).tuned(), Gemm::new(m, n, k));
    // An earlier step has loaded the kernels. The tuner would load none while a collective is pending.
    compute.tune(&blas.operation::<f32>(&Gemm::new(m, k, n), Epilogue::new())?)?;

    let own = (rank + 1) as f32;
    let (a, b) = (compute.upload(&vec![own; m * k])?, compute.upload(&vec![1.0; k * n])?);
    let mut c = compute.zeros(m * n)?;
    let (mut early_sum, mut late_sum) = (early_stream.upload(&[own; 256])?, late_stream.upload(&[own; 256])?);
    // Ranks 0 and 3 begin with their shards. Ranks 1 and 2 begin with their replicas, and need that result.
    let begins_with_shard = mesh.outer().rank() == mesh.inner().rank();
    let (early, late) =
        if begins_with_shard { (mesh.inner(), mesh.outer()) } else { (mesh.outer(), mesh.inner()) };
    let sum_over = |group: &Group| group.members().iter().map(|member| member + 1).sum();

    early.all_reduce(&early_stream, &mut early_sum, Reduction::Sum)?;
    let (product, trials) = (blas.operation::<f32>(&gemm, Epilogue::new())?, device.tuning_stats().trials);
    match timing {
        Timing::Tuner => _ = world.tune(&compute, &product)?,
        Timing::DeviceWide if begins_with_shard => {
            _ = time_device_wide(world, || Ok(Blas::new(device).gemm(&compute, &gemm, &a, &b, &mut c)?))?
        }
        // These two have it in their caches.
        Timing::DeviceWide => {}
    }
    let tuned_while_pending = begins_with_shard && device.tuning_stats().trials > trials;
    if !begins_with_shard {
        expect("the sum over replicas", early_stream.download(&early_sum)?, sum_over(early))?;
    }
    late.all_reduce(&late_stream, &mut late_sum, Reduction::Sum)?;
    expect("the first sum", early_stream.download(&early_sum)?, sum_over(early))?;
    expect("the second sum", late_stream.download(&late_sum)?, sum_over(late))?;

    world.agree(&compute)?;
    blas.gemm(&compute, &gemm, &a, &b, &mut c)?;
    world.all_reduce(&compute, &mut c, Reduction::Sum)?;
    expect("the sum of the products", compute.download(&c)?, sum_over(world) * k)?;
    Ok(Outcome { choice: compute.tune(&product)?.name().to_owned(), tuned_while_pending })
}

/// The mistake: these waits include the pending collective.
fn time_device_wide(group: &Group, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    group.device().synchronize()?;
    let start = Instant::now();
    work()?;
    group.device().synchronize()?;
    Ok(start.elapsed())
}

/// Runs the step on four host devices of a runtime, with a thread for each rank.
pub(crate) fn in_one_process(builder: clearway::Builder, timing: Timing) -> Result<Vec<Result<Outcome>>> {
    let runtime = builder.backend(clearway::Backend::Host).host_devices(4).tuning_file(None).build()?;
    let devices = (0..4).map(|ordinal| runtime.device(ordinal)).collect::<Result<Vec<_>>>()?;
    let worlds =
        clearway_collective::GroupOptions::new().timeout(Duration::from_secs(120)).local(&devices)?;
    let outcomes = std::thread::scope(|scope| {
        let start = |world: Group| {
            let thread = std::thread::Builder::new().name(format!("rank-{}", world.rank()));
            thread.spawn_scoped(scope, move || step(&world, timing)).expect("a thread for each rank")
        };
        let threads: Vec<_> = worlds.into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("no rank panics")).collect()
    });
    match runtime.checker().races().first() {
        Some(race) => Err(Error::InvalidArgument(race.to_string())),
        None => Ok(outcomes),
    }
}
