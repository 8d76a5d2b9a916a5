//! Devices of each kind, and a thread for each rank.

use std::net::TcpListener;
use std::time::Duration;

use clearway::{Backend, Builder, CollectiveError, CollectiveErrorKind, Device, Error, Result, Runtime};
use clearway_collective::{Group, GroupOptions, Job};
use clearway_testkit::{NcclStandIn, PATIENCE, StandIn, StandsIn, driver_for};

/// The timeout of an operation that a test lets run out.
pub(crate) const BRIEF: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Host,
    Nccl,
    Rccl,
}

pub(crate) const ALL: [Kind; 3] = [Kind::Host, Kind::Nccl, Kind::Rccl];
pub(crate) const GPUS: [Kind; 2] = [Kind::Nccl, Kind::Rccl];

pub(crate) struct Rig {
    pub(crate) devices: Vec<Device>,
    vendor: Option<(StandIn, NcclStandIn)>,
    /// Whether its groups are joined as a job, whose ranks know no more of each other than processes do.
    is_job: bool,
}

pub(crate) fn builder() -> Builder {
    Runtime::builder().backend(Backend::Host).tuning_file(None).collective_timeout(PATIENCE)
}

impl Rig {
    pub(crate) fn new(kind: Kind, ranks: usize) -> Self {
        Self::with(kind, ranks, builder())
    }

    pub(crate) fn with(kind: Kind, ranks: usize, builder: Builder) -> Self {
        let backend = match kind {
            Kind::Host => Backend::Host,
            Kind::Nccl => Backend::Cuda,
            Kind::Rccl => Backend::Hip,
        };
        let driver = driver_for(backend, ranks);
        let builder = match &driver {
            Some(driver) => builder.driver(driver.backend()),
            None => builder.host_devices(ranks),
        };
        let runtime = builder.build().unwrap();
        let devices: Vec<_> = (0..ranks).map(|ordinal| runtime.device(ordinal).unwrap()).collect();
        let vendor = driver.map(|driver| {
            let library =
                if kind == Kind::Nccl { NcclStandIn::new(&driver) } else { NcclStandIn::rccl(&driver) };
            devices.iter().for_each(|device| library.serve(device));
            (driver, library)
        });
        Self { devices, vendor, is_job: false }
    }

    pub(crate) fn job(kind: Kind, ranks: usize) -> Self {
        Self::new(kind, ranks).into_job()
    }

    pub(crate) fn into_job(mut self) -> Self {
        self.is_job = true;
        self
    }

    /// One of each kind, and for GPUs also one that is a job.
    pub(crate) fn all(ranks: usize) -> Vec<Self> {
        let jobs = GPUS.map(|kind| Self::job(kind, ranks));
        ALL.map(|kind| Self::new(kind, ranks)).into_iter().chain(jobs).collect()
    }

    pub(crate) fn is_job(&self) -> bool {
        self.is_job
    }

    pub(crate) fn library(&self) -> &NcclStandIn {
        &self.vendor.as_ref().unwrap().1
    }

    pub(crate) fn world(&self) -> Vec<Group> {
        self.group(&GroupOptions::new(), &self.devices)
    }

    pub(crate) fn group(&self, options: &GroupOptions, devices: &[Device]) -> Vec<Group> {
        if !self.is_job {
            return options.local(devices).unwrap();
        }
        let variables = torchrun(devices.len());
        each(&Vec::from_iter(devices.iter().enumerate()), |(rank, device)| {
            options.join_job(device, &job(&format!("{variables} RANK={rank}")).unwrap()).unwrap()
        })
    }

    /// Runs `rank` on a thread for each rank of a new group. The groups outlive all of the threads.
    pub(crate) fn run<R: Send>(&self, rank: impl Fn(&Group) -> R + Sync) -> Vec<R> {
        each(&self.world(), rank)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let (Some((_, library)), false) = (&self.vendor, std::thread::panicking()) {
            assert_eq!(library.counter("misuses"), 0, "a rule of the vendor's was broken");
            assert_eq!(library.counter("mismatches"), 0, "kernels that disagree have met");
            assert_eq!(library.counter("stranded_jobs"), 0, "a thread left a job of the library's behind");
        }
    }
}

pub(crate) fn job(variables: &str) -> Result<Job> {
    let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    Job::from_variables(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
}

/// The variables of a job on this machine, but for the rank. `MASTER_PORT` is the one before a free port.
pub(crate) fn torchrun(size: usize) -> String {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    format!("WORLD_SIZE={size} MASTER_ADDR=127.0.0.1 MASTER_PORT={}", port - 1)
}

pub(crate) fn library_name(kind: Kind) -> &'static str {
    if kind == Kind::Nccl { "NCCL" } else { "RCCL" }
}

pub(crate) fn each<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The error in `outcome`, which must be a collective's, of that kind.
#[track_caller]
pub(crate) fn failure<T: std::fmt::Debug>(outcome: Result<T>, kind: CollectiveErrorKind) -> CollectiveError {
    match outcome {
        Err(Error::Collective(error)) if error.kind == kind => *error,
        other => panic!("expected a failure of kind {kind:?}, but got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    match outcome {
        Err(Error::InvalidArgument(message) | Error::Unsupported(message)) if message.contains(words) => {}
        other => panic!("expected a refusal with {words:?}, but got {other:?}"),
    }
}
