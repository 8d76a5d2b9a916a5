//! Ranks in processes of their own. Each test starts itself again under `mpirun`.

use std::path::{Path, PathBuf};
use std::process::Command;

use clearway::CollectiveErrorKind::Timeout;
use clearway::{Category, Device};
use clearway_collective::{Group, GroupOptions, Job, Reduction};
use clearway_testkit::{eventually, mpirun};

use crate::failures::{MISTAKES, make_mistake, sum};
use crate::job::{Timing, step};
use crate::results::{every_operation, mesh_sums};
use crate::rig::{BRIEF, builder, failure};

const FOLDER: &str = "CLEARWAY_TEST_FOLDER";

struct Process {
    job: Job,
    device: Device,
    folder: PathBuf,
}

impl Process {
    fn join(&self) -> Group {
        GroupOptions::new().join_job(&self.device, &self.job).unwrap()
    }

    /// Waits for all ranks, without a collective.
    fn meet(&self, name: &str, ranks: usize) {
        std::fs::write(self.folder.join(format!("{name}-{}", self.job.rank())), "").unwrap();
        eventually(name, || have_met(&self.folder, name, ranks));
    }
}

fn have_met(folder: &Path, name: &str, ranks: usize) -> bool {
    (0..ranks).all(|rank| folder.join(format!("{name}-{rank}")).exists())
}

/// Runs `body` in each rank, and returns whether the job ended cleanly. After a group has failed it does not.
fn as_processes(ranks: usize, body: impl FnOnce(&Process)) -> bool {
    if let Some(folder) = std::env::var_os(FOLDER) {
        let device = builder().build().unwrap().device(0).unwrap();
        let process = Process { job: Job::from_env().unwrap(), device, folder: folder.into() };
        body(&process);
        process.meet("passed", ranks);
        std::process::exit(0);
    }
    let (folder, test) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
    let mut command = mpirun(ranks);
    // Jobs that start at once can trip over each other's session folder.
    command.args(["--exact", "--nocapture", &test]).env(FOLDER, folder.path()).env("TMPDIR", folder.path());
    let output = command.output().expect("mpirun, from openmpi-bin");
    assert!(have_met(folder.path(), "passed", ranks), "{}", String::from_utf8_lossy(&output.stderr));
    output.status.success()
}

fn held(process: &Process) -> u64 {
    process.device.ledger().unwrap().categories.get(&Category::Collective).copied().unwrap_or(0)
}

fn signal(name: &str, process: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).status().unwrap().success());
}

#[test]
fn every_operation_gives_the_right_data_across_processes() {
    // The longest buffer takes several pieces, and ends within one.
    assert!(as_processes(3, |process| every_operation(&process.join(), 200_001).unwrap()));
}

#[test]
fn the_mesh_job_finishes_as_four_processes() {
    assert!(as_processes(4, |process| {
        mesh_sums(&process.join()).unwrap();
        let world = process.join();
        let (choice, stream) =
            (step(&world, Timing::Tuner).unwrap().choice, process.device.new_stream().unwrap());
        let mut padded = stream.upload(&[u32::from(choice.starts_with("padded"))]).unwrap();
        world.all_reduce(&stream, &mut padded, Reduction::Sum).unwrap();
        assert_eq!(stream.download(&padded).unwrap()[0] % 4, 0, "the ranks chose differently");
    }));
}

#[test]
fn mismatched_calls_are_errors_in_every_process() {
    as_processes(3, |process| {
        for at in 0..MISTAKES.len() {
            make_mistake(&process.join(), at);
        }
        eventually("MPI's memory is freed", || held(process) == 0);
    });
}

/// Stops the last rank, during a run of large collectives or before one, and lets it go on once the others have
/// timed out.
fn stop_a_rank(process: &Process, is_midway: bool) {
    let (world, stream) = (process.join(), process.device.new_stream().unwrap());
    let mut ids = stream.zeros(3).unwrap();
    world.all_gather(&stream, &stream.upload(&[std::process::id()]).unwrap(), &mut ids).unwrap();
    let (last, mut buffer) = (stream.download(&ids).unwrap()[2], stream.zeros::<u32>(4 << 20).unwrap());
    stream.synchronize().unwrap();
    process.meet("ready", 3);
    world.set_timeout(BRIEF * 15).unwrap();
    if !is_midway && world.rank() == 2 {
        signal("STOP", last);
        // The signal stops this thread only once another has taken it, which on a busy machine can be late.
        eventually("the others have timed out", || have_met(&process.folder, "timed-out", 2));
    }
    let outcome = (0..).try_for_each(|round| {
        world.all_reduce(&stream, &mut buffer, Reduction::Max)?;
        if is_midway && (round, world.rank()) == (1, 0) {
            signal("STOP", last);
        }
        stream.synchronize()
    });
    let error = failure(outcome, Timeout);
    if world.rank() < 2 {
        assert_eq!((&*error.group, error.operation), ("world", "all_reduce"));
        assert!(is_midway || error.ranks == [2], "{error}");
        drop(world);
        stream.fill_bytes(&mut buffer, 7).and_then(|()| stream.synchronize()).unwrap();
        process.meet("timed-out", 2);
        signal("CONT", last);
    }
    // A new group drives MPI on, and with it whatever is left of the old one.
    let again = process.join();
    assert_eq!(sum(&again, &stream).unwrap(), [3]);
    assert!(again.rank() == 2 || stream.download(&buffer).unwrap().iter().all(|&word| word == 0x0707_0707));
    drop(again);
    // MPI cannot cancel a collective that has begun, which the stopped rank may never end.
    if !is_midway && process.job.rank() < 2 {
        eventually("MPI's memory is freed", || held(process) == 0);
    }
}

#[test]
fn a_stopped_rank_is_named_in_the_others_timeout() {
    as_processes(3, |process| stop_a_rank(process, false));
}

#[test]
fn a_rank_that_is_stopped_midway_gives_a_timeout_and_later_touches_no_buffer() {
    as_processes(3, |process| stop_a_rank(process, true));
}
