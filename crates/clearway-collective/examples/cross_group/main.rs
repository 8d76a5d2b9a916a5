//! The tuning deadlock across process groups: named by the checker, and avoided by Clearway's tuner.
//!
//! ```sh
//! cargo run --release --example cross_group [SEEDS]
//!
//! cargo build --release --example cross_group --features clearway-collective/mpi
//! mpirun --oversubscribe -n 4 target/release/examples/cross_group
//! ```

mod job;

use std::error::Error;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use clearway::{Backend, Builder, Runtime};
use clearway_collective::{GroupOptions, Job};
use job::Timing;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// A seeded run mostly sleeps, while its scheduler makes sure that a rank is blocked. So many run at once.
const RUNS_AT_ONCE: usize = 24;

fn show_the_deadlock() -> Result<()> {
    println!("Timing with waits for the whole device:");
    let start = Instant::now();
    let outcomes = job::in_one_process(Runtime::builder().check(true), Timing::DeviceWide)?;
    let told = outcomes.iter().filter(|outcome| matches!(outcome, Err(clearway::Error::Deadlock(_)))).count();
    if told != outcomes.len() {
        return Err(format!("every rank should have been told of a deadlock: {outcomes:#?}").into());
    }
    println!("all {told} ranks returned that error, {:.2?} after the start\n", start.elapsed());
    Ok(())
}

/// Returns whether trials ran while a collective was pending.
fn run_with_the_tuner(seed: u64) -> Result<bool> {
    let outcomes = job::in_one_process(Runtime::builder().check(true).host_seed(seed), Timing::Tuner)?;
    let outcomes = outcomes.into_iter().collect::<clearway::Result<Vec<_>>>()?;
    if outcomes.iter().any(|outcome| outcome.choice != outcomes[0].choice) {
        return Err(format!("the ranks chose differently: {outcomes:?}").into());
    }
    Ok(outcomes.iter().any(|outcome| outcome.tuned_while_pending))
}

fn show_the_tuner(seeds: u64) -> Result<()> {
    println!("Timing with Clearway's tuner, under {seeds} scheduling seeds:");
    let (start, next, overlapped) = (Instant::now(), AtomicU64::new(0), AtomicU64::new(0));
    let run_some = || -> Result<()> {
        for seed in
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&seed| seed < seeds)
        {
            let overlaps = run_with_the_tuner(seed).map_err(|error| format!("seed {seed}: {error}"))?;
            overlapped.fetch_add(overlaps.into(), Ordering::Relaxed);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..RUNS_AT_ONCE).map(|_| scope.spawn(run_some)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no run panics"))
    })?;
    let (overlapped, time) = (overlapped.into_inner(), start.elapsed());
    println!("all finished with the right sums and one choice, in {time:.1?}");
    println!("in {overlapped} of them, trials ran while a collective was pending");
    Ok(())
}

fn be_one_rank(job: &Job) -> Result<()> {
    if job.size() != 4 {
        return Err(format!("the mesh has 4 ranks, and the job has {}", job.size()).into());
    }
    let device = Builder::from_env()?.backend(Backend::Host).tuning_file(None).build()?.device(0)?;
    let outcome = job::step(&GroupOptions::new().join_job(&device, job)?, Timing::Tuner)?;
    println!("rank {} finished with the right sums, and chose {}", job.rank(), outcome.choice);
    Ok(())
}

fn run() -> Result<()> {
    let job = Job::from_env()?;
    if job.size() > 1 {
        return be_one_rank(&job);
    }
    let seeds = std::env::args().nth(1).map_or(Ok(1000), |seeds| seeds.parse());
    let seeds = seeds.map_err(|_| "the one argument is a number of seeds")?;
    show_the_deadlock()?;
    show_the_tuner(seeds)
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("cross_group: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
