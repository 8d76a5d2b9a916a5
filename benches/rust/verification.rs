//! Measures what verifying a collective adds on the host, with two ranks on the stand-in NCCL.

use std::time::Instant;

use clearway_collective::{GroupOptions, Reduction};

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../crates/clearway-collective/tests/groups/rig.rs"]
mod rig;

use rig::{Kind, Rig, each};

const CALLS: usize = 100;
const ROUNDS: usize = 30;

/// The microseconds of each call and until its end, both the least of all rounds.
fn measure(name: &str, rig: &Rig, options: &GroupOptions, len: fn(usize) -> usize) {
    let times = each(&rig.group(options, &rig.devices), |group| {
        let (stream, mut least) = (group.device().new_stream().unwrap(), [f64::MAX; 2]);
        for round in 0..ROUNDS {
            let zeros = |call| stream.zeros::<u8>(len(round * CALLS + call)).unwrap();
            let mut buffers: Vec<_> = (0..CALLS).map(zeros).collect();
            stream.synchronize().unwrap();
            let start = Instant::now();
            buffers.iter_mut().for_each(|buffer| group.all_reduce(&stream, buffer, Reduction::Max).unwrap());
            let queued = start.elapsed();
            stream.synchronize().unwrap();
            for (least, time) in least.iter_mut().zip([queued, start.elapsed()]) {
                *least = least.min(time.as_secs_f64() * 1e6 / CALLS as f64);
            }
        }
        least
    });
    println!("{name}: {:.0} us in the call, {:.0} us until its end", times[0][0], times[0][1]);
}

fn main() {
    // SAFETY: the calls match, and no rank fails.
    let (usual, unverified) = (GroupOptions::new(), unsafe { GroupOptions::new().unverified() });
    let (local, job) = (Rig::new(Kind::Nccl, 2), Rig::job(Kind::Nccl, 2));
    measure("a job, unverified", &job, &unverified, |_| 4);
    measure("one process", &local, &usual, |_| 4);
    measure("a job, forecast", &job, &usual, |_| 4);
    measure("a job, never forecast", &job, &usual, |call| 1 + call);
}
