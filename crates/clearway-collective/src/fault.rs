//! The deadline of an operation, what can go wrong in a transport, and the error that the user sees.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use clearway::{CollectiveError, CollectiveErrorKind, Error};

use crate::call::Header;
use crate::device_groups::DeviceGroups;

/// What a transport reports. Ranks here are the group's own.
#[derive(Debug, Clone)]
pub(crate) enum Fault {
    /// With the ranks that are known not to have come.
    Timeout(Vec<usize>),
    Mismatch {
        partner: usize,
        ours: Header,
        theirs: Header,
    },
    /// This rank has dropped its group.
    Left(usize),
    /// This rank does not vouch for what it has sent.
    Unsound(usize),
    /// A call waits for this rank's, which only the waiting thread would make.
    SameThread(usize),
    Library(String),
    /// An error that is whole already, such as another group's.
    Failed(Error),
}

impl Fault {
    /// The same, but if it is a timeout, with these ranks as the absent ones.
    pub(crate) fn blaming(self, absent: impl FnOnce() -> Vec<usize>) -> Self {
        if matches!(self, Self::Timeout(_)) { Self::Timeout(absent()) } else { self }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Who is in a group, as one rank sees it.
#[derive(Debug, Clone)]
pub(crate) struct Roster {
    pub name: String,
    /// The same on all of its ranks in this process, and for no other group.
    pub id: u128,
    /// The job's rank for each of the group's.
    pub members: Vec<usize>,
    pub rank: usize,
    pub world_size: usize,
    pub timeout: Duration,
}

/// A number that stands for `value` within this process.
pub(crate) fn digest(value: impl Hash) -> u128 {
    let half = |salt: u8| {
        let mut hasher = DefaultHasher::new();
        (salt, &value).hash(&mut hasher);
        u128::from(hasher.finish())
    };
    half(0) << 64 | half(1)
}

fn listed(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let shown = ranks.iter().take(SHOWN).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        1 => format!("rank {shown}"),
        ..=SHOWN => format!("ranks {shown}"),
        count => format!("ranks {shown} and {} more", count - SHOWN),
    }
}

impl Roster {
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn global_rank(&self) -> usize {
        self.members[self.rank]
    }

    /// The error for a fault in one operation. It speaks of the job's ranks.
    pub(crate) fn error(&self, operation: &'static str, sequence: Option<u64>, fault: Fault) -> Error {
        let (here, timeout) = (self.global_rank(), self.timeout);
        let (kind, mut ranks, message) = match fault {
            Fault::Failed(error) => return error,
            Fault::Timeout(absent) => {
                let absent = if absent.is_empty() && self.size() == 2 { vec![1 - self.rank] } else { absent };
                let absent: Vec<_> = absent.iter().map(|&rank| self.members[rank]).collect();
                let who = if absent.is_empty() { "the other ranks".to_owned() } else { listed(&absent) };
                let message = format!(
                    "rank {here} waited {timeout:?} for {who}. Look for a rank that has died, is stuck or skipped \
                     the call, or raise CLEARWAY_COLLECTIVE_TIMEOUT or the group's own timeout"
                );
                (CollectiveErrorKind::Timeout, absent, message)
            }
            Fault::Mismatch { partner, ours, theirs } => {
                let there = self.members[partner];
                let message = format!(
                    "rank {here} called {ours}, but rank {there} called {theirs}. Make matching calls in one order"
                );
                (CollectiveErrorKind::Mismatch, vec![here, there], message)
            }
            Fault::Left(rank) => {
                let there = self.members[rank];
                let message =
                    format!("rank {there} has dropped the group without making the call. See why it left");
                (CollectiveErrorKind::Aborted, vec![there], message)
            }
            Fault::Unsound(rank) => {
                let there = self.members[rank];
                let message = format!(
                    "rank {there}, or one that passes on its data, has failed, so the result on rank {here} cannot be \
                     trusted. See that rank's error, and join a new group to go on"
                );
                (CollectiveErrorKind::Aborted, vec![there], message)
            }
            Fault::SameThread(rank) => {
                let there = self.members[rank];
                let message = format!(
                    "rank {here} waits in the call to connect to rank {there}, whose calls the same thread makes. \
                     Give each rank a thread"
                );
                (CollectiveErrorKind::Timeout, vec![there], message)
            }
            Fault::Library(text) => {
                (CollectiveErrorKind::Library, Vec::new(), format!("on rank {here}, {text}"))
            }
        };
        ranks.sort_unstable();
        let mut error = CollectiveError::new(kind, &self.name, operation, message);
        (error.sequence, error.ranks) = (sequence, ranks);
        error.into()
    }
}

/// The clock of one operation. It runs out at the timeout, or once a group on the device has failed.
#[derive(Clone, Copy)]
pub(crate) struct Watch<'a> {
    start: Instant,
    timeout: Duration,
    device_groups: &'a DeviceGroups,
}

impl<'a> Watch<'a> {
    pub(crate) fn start(timeout: Duration, device_groups: &'a DeviceGroups) -> Self {
        Self { start: Instant::now(), timeout, device_groups }
    }

    /// The time left, which is never zero. `absent` names the ranks to blame if there is none.
    pub(crate) fn left(&self, absent: impl FnOnce() -> Vec<usize>) -> Result<Duration, Fault> {
        self.device_groups.check()?;
        let left = self.timeout.checked_sub(self.start.elapsed()).filter(|left| !left.is_zero());
        left.ok_or_else(|| Fault::Timeout(absent()))
    }

    /// Polls until `is_done`. The pauses grow with the wait, so a long one costs next to no processor time,
    /// and ends at most a sixteenth late.
    pub(crate) fn until(&self, mut is_done: impl FnMut() -> Result<bool, Fault>) -> Result<(), Fault> {
        const EAGER: Duration = Duration::from_millis(2);
        const LONGEST_PAUSE: Duration = Duration::from_millis(5);
        let start = Instant::now();
        while !is_done()? {
            let left = self.left(Vec::new)?;
            match start.elapsed() {
                waited if waited < EAGER => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 16).min(LONGEST_PAUSE).min(left)),
            }
        }
        Ok(())
    }
}
