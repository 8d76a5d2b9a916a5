//! Process groups, on host devices, on the stand-in NCCL and RCCL, and with the feature `mpi` across processes.

mod deadlocks;
mod failures;
mod gpus;
#[path = "../../examples/cross_group/job.rs"]
mod job;
mod joining;
#[cfg(feature = "mpi")]
mod processes;
mod results;
mod rig;
mod soundness;
mod tuning;
