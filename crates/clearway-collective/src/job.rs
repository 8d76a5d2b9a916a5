//! A process's place in a job, as its launcher's variables give it.

use clearway::{Error, Result};

/// The most ranks in a group. The libraries count them in a C `int`, and this keeps a slip from taking gigabytes.
pub(crate) const MOST_RANKS: usize = 1 << 24;

/// The variables for the rank, the size and the local rank: torchrun's, Open MPI's, MPICH's and Slurm's.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

/// This process's place in a job that `torchrun`, `mpirun` or `srun` started. Without one, it is a job of one rank.
///
/// ```
/// use clearway_collective::{GroupOptions, Job};
///
/// let (job, runtime) = (Job::from_env()?, clearway::Runtime::global()?);
/// let device = runtime.device(job.local_rank() % runtime.device_count())?;
/// let world = GroupOptions::new().join_job(&device, &job)?;
/// # Ok::<(), clearway::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Job {
    rank: usize,
    size: usize,
    local_rank: usize,
    pub(crate) is_under_mpi: bool,
    /// The host and port at which rank 0 hands out the id of a group of GPUs.
    pub(crate) meeting: Option<(String, u16)>,
    /// What tells this run from others that use the same port.
    pub(crate) run: String,
}

impl Job {
    /// Reads the process's variables. One that is empty counts as not set.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// Like [`Self::from_env`], with the variables that `lookup` finds. It is for Clearway's own tests, and
    /// not stable.
    #[doc(hidden)]
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text =
            |name: &str| lookup(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let number = |name: &str, range: std::ops::Range<usize>| {
            let value = text(name);
            value
                .as_ref()
                .and_then(|value| value.parse().ok())
                .filter(|number| range.contains(number))
                .ok_or_else(|| {
                    let value = value.map_or("not set".to_owned(), |value| format!("{value:?}"));
                    let (least, most) = (range.start, range.end - 1);
                    Error::InvalidArgument(format!(
                        "{name} is {value}, but must be a whole number from {least} to {most}"
                    ))
                })
        };
        let is_launcher = |[_, size, _]: &[&str; 3]| text(size).is_some();
        let (rank, size, local_rank) = match LAUNCHERS.into_iter().find(is_launcher) {
            None if text("RANK").is_some() => (0, number("WORLD_SIZE", 1..MOST_RANKS + 1)?, 0),
            None => (0, 1, 0),
            Some([rank, size, local_rank]) => {
                let size = number(size, 1..MOST_RANKS + 1)?;
                let rank = number(rank, 0..size)?;
                (rank, size, text(local_rank).map_or(Ok(rank), |_| number(local_rank, 0..MOST_RANKS))?)
            }
        };
        let port = || match text("CLEARWAY_RENDEZVOUS_PORT") {
            Some(_) => number("CLEARWAY_RENDEZVOUS_PORT", 1..1 << 16),
            // torchrun's own store listens on MASTER_PORT.
            None => number("MASTER_PORT", 1..(1 << 16) - 1).map(|port| port + 1),
        };
        let host = text("MASTER_ADDR").filter(|_| size > 1);
        let meeting = host.map(|host| port().map(|port| (host, port as u16))).transpose()?;
        let run =
            ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"].map(|name| text(name).unwrap_or_default());
        let is_under_mpi = LAUNCHERS[1..].iter().any(is_launcher);
        Ok(Self { rank, size, local_rank, is_under_mpi, meeting, run: run.join("/") })
    }

    /// This process's number in the job, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes the job has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Its number among those on this machine, which is usually its device's. If the launcher gives none, it
    /// is the rank.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }
}
