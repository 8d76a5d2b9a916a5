//! Times a 64 MiB all-reduce of `f32` through Clearway and through bare MPI, in turns, in the same processes.
//!
//! It starts itself under `mpirun`, on 2 ranks and on 4, unless it is under one already.

use std::time::Instant;

use clearway::{Backend, Result, Runtime};
use clearway_collective::{GroupOptions, Job, Reduction};
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::CommunicatorCollectives;

const LEN: usize = (64 << 20) / size_of::<f32>();
const ROUNDS: usize = 15;

fn measure(job: &Job) -> Result<()> {
    let device = Runtime::builder().backend(Backend::Host).build()?.device(0)?;
    let (group, stream) = (GroupOptions::new().join_job(&device, job)?, device.new_stream()?);
    let world = SimpleCommunicator::world();
    let (input, mut output) = (vec![1.0f32; LEN], vec![1.0f32; LEN]);
    let mut buffer = stream.upload(&input)?;

    let mut times = [const { Vec::new() }; 3];
    // The first round touches the pages.
    for round in 0..=ROUNDS {
        for (way, times) in times.iter_mut().enumerate() {
            world.barrier();
            let start = Instant::now();
            match way {
                0 => world.all_reduce_into(&input[..], &mut output[..], SystemOperation::sum()),
                1 => in_place(&mut output),
                _ => group
                    .all_reduce(&stream, &mut buffer, Reduction::Sum)
                    .and_then(|()| stream.synchronize())?,
            }
            world.barrier();
            times.extend((round > 0).then(|| start.elapsed().as_secs_f64() * 1e3));
        }
    }
    let sum = (job.size() as f32).powi(ROUNDS as i32 + 1);
    assert!(
        stream.download(&buffer)?.iter().all(|&element| (element / sum - 1.0).abs() < 1e-4),
        "wrong sums"
    );

    let [apart, in_place, ours] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    if job.rank() == 0 {
        println!(
            "{} ranks, medians: MPI_Allreduce {apart:.1} ms, in place {in_place:.1} ms; Clearway {ours:.1} ms, {:.2}x the faster",
            job.size(),
            ours / apart.min(in_place)
        );
    }
    Ok(())
}

fn in_place(numbers: &mut [f32]) {
    use mpi::ffi;
    // The bindings lack MPI_IN_PLACE, which is 1 in Open MPI and -1 in MPICH.
    let is_open_mpi = mpi::environment::library_version().is_ok_and(|version| version.contains("Open MPI"));
    let marker = std::ptr::without_provenance(if is_open_mpi { 1 } else { usize::MAX });
    let (start, len) = (numbers.as_mut_ptr().cast(), numbers.len() as i32);
    // SAFETY: MPI is open, and the call ends with the slice still borrowed.
    unsafe {
        ffi::MPI_Allreduce(marker, start, len, ffi::RSMPI_FLOAT, ffi::RSMPI_SUM, ffi::RSMPI_COMM_WORLD)
    };
}

fn main() -> Result<()> {
    let job = Job::from_env()?;
    if job.size() > 1 {
        return measure(&job);
    }
    for ranks in [2, 4] {
        assert!(clearway_testkit::mpirun(ranks).status().expect("mpirun").success());
    }
    Ok(())
}
