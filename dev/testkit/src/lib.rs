//! Tools for Clearway's own tests: a private CUDA or HIP library with no GPU behind it, and a gate
//! that keeps a stream busy for exactly as long as a test wants.
//!
//! Being for tests, they panic when they cannot do their job.

mod blas;
mod dnn;
mod front;
mod gate;
mod library;
mod nccl;
mod runtime;
mod stand_in;

use std::time::{Duration, Instant};

pub use blas::{BlasStandIn, BlasVendor};
pub use dnn::DnnStandIn;
pub use front::{Front, Watcher};
pub use gate::Gate;
pub use nccl::NcclStandIn;
pub use runtime::{StandsIn, builder_on, driver_for, hold, library_waits, workspace_bytes};
pub use stand_in::{StandIn, Switches};

/// How long a test waits for something that must happen, before it fails rather than hangs.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds, and panics naming `what` if it does not within [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "after {PATIENCE:?}, still waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// The command that starts this executable as the ranks of an Open MPI job, which stays on this machine's loopback
/// interface, and needs no core for each. Arguments that are added go to the executable.
pub fn mpirun(ranks: usize) -> std::process::Command {
    let mut command = std::process::Command::new("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout", "300"]);
    for [name, value] in
        [["pml", "ob1"], ["btl", "self,vader"], ["oob_tcp_if_include", "lo"], ["plm", "isolated"]]
    {
        command.args(["--mca", name, value]);
    }
    command.args(["-n", &ranks.to_string()]).arg(std::env::current_exe().expect("the executable's own path"));
    command
}
