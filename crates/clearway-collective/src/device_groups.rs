//! What the groups on one device share: the order of their launches, and their fate.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use clearway::interop::any_device_has_failed;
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
/// know of no failure. So the groups on a device fail together, and new ones start afresh.
#[derive(Default)]
pub(crate) struct DeviceGroups {
    failure: OnceLock<Error>,
    ranks: Mutex<Vec<Weak<Rank>>>,
    serial: Mutex<Latest>,
}

/// It is weak because the groups hold an event, and so the device.
#[derive(Default)]
struct Current(Mutex<Weak<DeviceGroups>>);

impl DeviceGroups {
    pub(crate) fn of(device: &Device) -> Arc<Self> {
        let current = device.interop().state(Current::default);
        let mut current = lock(&current.0);
        let device_groups =
            current.upgrade().filter(|device_groups| device_groups.check().is_ok()).unwrap_or_default();
        *current = Arc::downgrade(&device_groups);
        device_groups
    }

    pub(crate) fn admit(self: &Arc<Self>, rank: &Arc<Rank>) {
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

    /// The ranks here, and those of each device that NCCL ties to this one within the process. `visit` is called
    /// for a device before its ranks are listed.
    fn tied_ranks(self: &Arc<Self>, visit: impl Fn(&Self)) -> Vec<Arc<Rank>> {
        let (mut tied, mut ranks, mut done) = (vec![self.clone()], Vec::new(), 0);
        while let Some(device_groups) = tied.get(done).cloned() {
            visit(&device_groups);
            let own: Vec<_> = lock(&device_groups.ranks).iter().filter_map(Weak::upgrade).collect();
            for other in own.iter().flat_map(|rank| rank.transport.tied_device_groups()) {
                if !tied.iter().any(|known| Arc::ptr_eq(known, &other)) {
                    tied.push(other);
                }
            }
            ranks.extend(own);
            done += 1;
        }
        ranks
    }

    /// Like [`Self::check`], but first fails the groups if a device that is tied to them has failed. After a panic
    /// in a closure, a GPU goes on to run the collectives behind it.
    pub(crate) fn check_devices(self: &Arc<Self>) -> Result<()> {
        self.check()?;
        let ranks = if any_device_has_failed() { self.tied_ranks(|_| ()) } else { Vec::new() };
        let devices = ranks.iter().flat_map(|rank| rank.transport.tied_devices());
        devices
            .filter_map(|device| device.interop().failure())
            .next()
            .map_or(Ok(()), |error| Err(self.fail(error)))
    }

    /// Fails every group here and on the devices that are tied to this one, since an aborted kernel may still send. It
    /// returns the first cause, and waits for no queued work. A stream's closure may call it.
    pub(crate) fn fail(self: &Arc<Self>, error: Error) -> Error {
        let cause = self.failure.get_or_init(|| error);
        let ranks = self.tied_ranks(|device_groups| _ = device_groups.failure.get_or_init(|| cause.clone()));
        // The runtime must know of all before any stream goes on.
        ranks
            .iter()
            .for_each(|rank| rank.member.fail(rank.device_groups.failure.get().unwrap_or(cause).clone()));
        ranks.iter().for_each(|rank| rank.transport.abort(cause));
        cause.clone()
    }
}
