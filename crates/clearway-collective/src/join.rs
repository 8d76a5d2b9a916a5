//! The ways to become a rank of a new group.

use std::sync::Arc;
use std::time::Duration;

use clearway::{CollectiveErrorKind, Device, Error, Result};

use crate::device_groups::DeviceGroups;
use crate::fault::{Fault, Roster, Watch, digest};
use crate::job::MOST_RANKS;
use crate::local::Local;
use crate::nccl::{Communicator, Terms};
use crate::rank::{Rank, Transport};
use crate::rendezvous::Meeting;
use crate::{Group, GroupId, Job, LaunchOrder};

pub(crate) const WORLD: &str = "world";

/// Sets up a [`Group`]. Its ranks pass the same options, and each has a device of its own.
///
/// Joining **blocks** until every rank has joined, for at most the timeout.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct GroupOptions {
    name: Option<String>,
    timeout: Option<Duration>,
    launch_order: Option<LaunchOrder>,
    is_unverified: bool,
}

/// One rank on its way into a group.
struct Joining<'a> {
    device: &'a Device,
    roster: Roster,
    device_groups: Arc<DeviceGroups>,
}

impl GroupOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The group's name in errors and reports. The default is `world`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long joining, and then each operation, may take. The default is [the device's](Device::collective_timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How its operations, and those of its sub-groups, are ordered with other groups' on the device.
    pub fn launch_order(self, order: LaunchOrder) -> Self {
        Self { launch_order: Some(order), ..self }
    }

    /// Leaves out the two small exchanges around each operation of GPUs in several processes, and the wait of a call
    /// that was not forecast. That is done only if every rank asks for it, and none has the checker on. Other
    /// groups are verified all the same. It holds for sub-groups too.
    ///
    /// # Safety
    /// All ranks make matching calls in one order: others can overrun a buffer. And once any rank has failed, the
    /// program discards that step on all, since a rank that knows of no failure may have been given wrong data.
    pub unsafe fn unverified(self) -> Self {
        Self { is_unverified: true, ..self }
    }

    /// A group within this process, with one rank on each device, in their order.
    pub fn local(&self, devices: &[Device]) -> Result<Vec<Group>> {
        let first = devices
            .first()
            .ok_or_else(|| Error::InvalidArgument("a group needs a device: pass one".to_owned()))?;
        let id = GroupId::new(first)?;
        for (rank, device) in devices.iter().enumerate() {
            id.check(device)?;
            if devices[..rank].contains(device) {
                let message = format!("{} is given twice: give each rank its own device", device.name());
                return Err(Error::InvalidArgument(message));
            }
        }
        std::thread::scope(|scope| {
            let id = &id;
            let start = |(rank, device)| {
                let join = move || self.join(device, id, rank, devices.len());
                std::thread::Builder::new().spawn_scoped(scope, join).map_err(crate::no_thread)
            };
            let threads: Vec<_> = devices.iter().enumerate().map(start).collect::<Result<_>>()?;
            let joined = threads.into_iter().map(|thread| thread.join());
            let mut joined: Vec<_> = joined
                .map(|joined| joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect();
            // The ranks that timed out only waited for the one with the real cause.
            joined.sort_by_key(|joined| joined.as_ref().is_err_and(is_timeout));
            joined.into_iter().collect()
        })
    }

    /// Joins the group that `id` stands for, as `rank` of `size`.
    #[track_caller]
    pub fn join(&self, device: &Device, id: &GroupId, rank: usize, size: usize) -> Result<Group> {
        id.check(device)?;
        let mut joining = self.begin(device, rank, size)?;
        joining.roster.id = digest(id);
        let connect = || joining.connect(id, self.terms(&joining, false), joining.watch());
        let transport = device.interop().wait_for_ranks("join", joining.roster.timeout, connect);
        self.finish(joining, transport)
    }

    /// Joins the group of all the processes of a job.
    ///
    /// Host devices use MPI. For GPUs, rank 0 hands out the id at `MASTER_ADDR`, on the port after `MASTER_PORT` or
    /// on `CLEARWAY_RENDEZVOUS_PORT`. Without those variables it does so through MPI.
    #[track_caller]
    pub fn join_job(&self, device: &Device, job: &Job) -> Result<Group> {
        if job.size() == 1 {
            return self.join(device, &GroupId::new(device)?, 0, 1);
        }
        let mut joining = self.begin(device, job.rank(), job.size())?;
        let watch = joining.watch();
        let connect = || match device.interop().vendor() {
            None => Ok((GroupId::new(device)?, Transport::Host(joining.through_mpi(job, watch)?))),
            Some(_) => {
                let id = joining.share_id(job, watch)?;
                joining.connect(&id, self.terms(&joining, true), watch).map(|transport| (id, transport))
            }
        };
        let connected = device.interop().wait_for_ranks("join", joining.roster.timeout, connect);
        let transport = connected.map(|(id, transport)| {
            joining.roster.id = digest(id);
            transport
        });
        self.finish(joining, transport)
    }

    fn terms(&self, joining: &Joining<'_>, is_of_job: bool) -> Terms {
        Terms { device_groups: joining.device_groups.clone(), is_of_job, is_unverified: self.is_unverified }
    }

    fn begin<'a>(&self, device: &'a Device, rank: usize, size: usize) -> Result<Joining<'a>> {
        let name = self.name.as_deref().unwrap_or(WORLD).to_owned();
        let timeout = self.timeout.unwrap_or_else(|| device.collective_timeout());
        let problem = if rank >= size || size > MOST_RANKS {
            format!(
                "cannot have rank {rank} of {size}: use a rank below the size, and a size up to {MOST_RANKS}"
            )
        } else if timeout.is_zero() {
            "has a timeout of zero: give it time".to_owned()
        } else {
            let roster =
                Roster { name, id: 0, members: (0..size).collect(), rank, world_size: size, timeout };
            return Ok(Joining { device, roster, device_groups: DeviceGroups::of(device) });
        };
        Err(Error::InvalidArgument(format!("group {name:?} {problem}")))
    }

    fn finish(&self, joining: Joining<'_>, transport: Result<Transport, Fault>) -> Result<Group> {
        let Joining { device, roster, device_groups } = joining;
        let transport =
            transport.map_err(|fault| roster.error("join", None, fault)).inspect_err(|error| {
                if is_timeout(error) {
                    // The timeout is the error to report, whether or not its dump can be written.
                    let _ = device.interop().write_hang_dump(&error.to_string());
                }
            })?;
        let usual =
            if device.interop().vendor().is_some() { LaunchOrder::Serial } else { LaunchOrder::Concurrent };
        Ok(Group(Rank::new(roster, device, device_groups, self.launch_order.unwrap_or(usual), transport)))
    }
}

fn is_timeout(error: &Error) -> bool {
    matches!(error, Error::Collective(error) if error.kind == CollectiveErrorKind::Timeout)
}

impl Joining<'_> {
    fn watch(&self) -> Watch<'_> {
        Watch::start(self.roster.timeout, &self.device_groups)
    }

    fn connect(&self, id: &GroupId, terms: Terms, watch: Watch<'_>) -> Result<Transport, Fault> {
        let Some(vendor) = self.device.interop().vendor() else {
            return Ok(Transport::Host(Box::new(Local::join(&self.roster, self.device, watch)?)));
        };
        let stream = self.device.new_stream()?;
        let turn = self.device_groups.turn();
        turn.precede(&stream)?;
        Communicator::join(vendor, &id.bytes, &self.roster, terms, &stream, watch).map(Transport::Nccl)
    }

    /// Rank 0's new id for a group of GPUs.
    fn share_id(&self, job: &Job, watch: Watch<'_>) -> Result<GroupId, Fault> {
        let is_first = job.rank() == 0;
        let mut bytes = if is_first { GroupId::new(self.device)?.bytes } else { [0; _] };
        match &job.meeting {
            Some((host, port)) => {
                let meeting = Meeting { host, port: *port, run: &job.run, roster: &self.roster, watch };
                if is_first { meeting.hand_out(&bytes)? } else { bytes = meeting.ask()? }
            }
            #[cfg(feature = "mpi")]
            None if job.is_under_mpi => crate::mpi::share(&mut bytes, &self.roster, watch)?,
            None => {
                let message = "the ranks cannot find each other: set MASTER_ADDR and MASTER_PORT, as torchrun does, \
                               or use mpirun and clearway-collective's feature mpi";
                return Err(Error::InvalidArgument(message.to_owned()).into());
            }
        }
        Ok(GroupId::of(self.device, bytes))
    }

    #[cfg_attr(not(feature = "mpi"), expect(unused_variables, reason = "only MPI has anything to wait for"))]
    fn through_mpi(&self, job: &Job, watch: Watch<'_>) -> Result<Box<dyn crate::rank::Carrier>, Fault> {
        let next = match job.is_under_mpi {
            #[cfg(feature = "mpi")]
            true => return Ok(Box::new(crate::mpi::Mpi::join(&self.roster, self.device, watch)?)),
            #[cfg(not(feature = "mpi"))]
            true => "build clearway-collective with its feature mpi",
            false => "start the job with mpirun",
        };
        Err(Error::Unsupported(format!(
            "{} reaches other processes only through MPI: {next}",
            self.device.name()
        ))
        .into())
    }
}
