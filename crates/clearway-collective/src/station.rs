//! What the groups on one device share: the order of their launches, and their fate.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use clearway::{Device, Error, Event, Result, Stream};

use crate::lock;
use crate::rank::Rank;

/// How the collectives of different groups on one device are ordered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LaunchOrder {
    /// They run one at a time, in the order of the calls, whatever their streams. So all ranks must make their
    /// calls in one common order. NCCL and RCCL promise no more than this, and it is the default on GPUs.
    Serial,
    /// Only streams and buffers order them. It is the default on host devices.
    Concurrent,
}

/// The end of the latest operation in some order.
#[derive(Default)]
pub(crate) struct Latest(Option<(u64, Event)>);

impl Latest {
    /// Makes later work on `stream` follow that operation.
    pub(crate) fn precede(&self, stream: &Stream) -> Result<()> {
        self.0.iter().filter(|(on, _)| *on != stream.id()).try_for_each(|(_, end)| stream.wait_for(end))
    }

    pub(crate) fn set(&mut self, stream: &Stream, end: Event) {
        self.0 = Some((stream.id(), end));
    }
}

/// A collective that fails leaves garbage, and lets its stream go on. A later one would hand that to ranks that
/// know of no failure. So the groups on a device fail together, and new ones start at a new station.
#[derive(Default)]
pub(crate) struct Station {
    failure: OnceLock<Error>,
    ranks: Mutex<Vec<Weak<Rank>>>,
    serial: Mutex<Latest>,
}

/// It is weak because a station holds an event, and so the device.
#[derive(Default)]
struct Current(Mutex<Weak<Station>>);

impl Station {
    pub(crate) fn of(device: &Device) -> Arc<Self> {
        let current = device.interop().state(Current::default);
        let mut current = lock(&current.0);
        let station = current.upgrade().filter(|station| station.check().is_ok()).unwrap_or_default();
        *current = Arc::downgrade(&station);
        station
    }

    pub(crate) fn admit(&self, rank: &Arc<Rank>) {
        let mut ranks = lock(&self.ranks);
        ranks.retain(|rank| rank.strong_count() > 0);
        ranks.push(Arc::downgrade(rank));
        drop(ranks);
        self.failure.get().inspect(|&cause| _ = self.fail(cause.clone()));
    }

    /// The right to launch, which the vendors give to one thread of a device at a time. Failing never needs it.
    pub(crate) fn turn(&self) -> MutexGuard<'_, Latest> {
        lock(&self.serial)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails every group here, and returns the first cause. It waits for no queued work, and a stream's closure
    /// may call it.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let cause = self.failure.get_or_init(|| error);
        let ranks: Vec<_> = lock(&self.ranks).iter().filter_map(Weak::upgrade).collect();
        // The runtime must know of all before any stream goes on.
        ranks.iter().for_each(|rank| rank.member.fail(cause.clone()));
        ranks.iter().for_each(|rank| rank.transport.abort(cause));
        cause.clone()
    }
}
