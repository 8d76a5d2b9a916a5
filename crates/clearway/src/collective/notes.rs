//! What is kept with each driver, queue and marker, for the collectives and for the checker.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clearway_order::Stamp;
use clearway_queue::{Call, Driver, Marker, Note, Queue};

use super::{HangDumps, StreamStep, Upstream, UpstreamTable};
use crate::check::{Monitor, Use, slot_of};
use crate::{Error, Result};

/// The observer of each of a runtime's drivers. Its upstreams can hold the driver, until they are
/// [closed](UpstreamTable::close).
#[derive(Debug)]
pub(crate) struct DeviceObserver {
    pub monitor: Arc<Monitor>,
    hang_dumps: Arc<HangDumps>,
    pub upstreams: UpstreamTable,
    pub ordinal: usize,
}

/// The note of a point in queued work.
pub(crate) struct Past {
    upstream: Upstream,
    /// What the checker knows that it follows.
    stamp: Option<Stamp>,
    /// Whether it has a stamp that the program has not seen pass. Loom need not explore this.
    is_news: AtomicBool,
}

impl Past {
    /// It allocates only if there is something to keep.
    pub(crate) fn note(upstream: Upstream, stamp: Option<Stamp>) -> Note {
        if upstream.is_empty() && stamp.is_none() {
            return None;
        }
        Some(Box::new(Self { upstream, is_news: stamp.is_some().into(), stamp }))
    }

    #[inline]
    fn of(note: &Note) -> Option<&Self> {
        note.as_deref()?.downcast_ref()
    }

    pub(crate) fn stamp_of(note: &Note) -> Option<&Stamp> {
        Self::of(note)?.stamp.as_ref()
    }
}

impl DeviceObserver {
    pub(crate) fn new(hang_dumps: Arc<HangDumps>, ordinal: usize) -> Self {
        Self { monitor: hang_dumps.monitor.clone(), hang_dumps, upstreams: UpstreamTable::default(), ordinal }
    }

    #[inline]
    fn of(driver: &Driver) -> &Self {
        (driver.observer() as &dyn Any).downcast_ref().expect("a runtime gives each driver this observer")
    }

    pub(crate) fn stamp(&self) -> Option<Stamp> {
        self.monitor.with_order(|order| order.clocks.peek_device(self.ordinal))
    }
}

/// What is kept with a driver.
pub(crate) trait DriverExt {
    fn monitor(&self) -> &Arc<Monitor>;

    fn hang_dumps(&self) -> &HangDumps;

    fn upstreams(&self) -> &UpstreamTable;

    /// What the checker knows of all work so far on the device, if it is on.
    fn stamp(&self) -> Option<Stamp>;

    /// Tells the checker that the program has seen work end.
    fn observe(&self, stamp: Option<&Stamp>);

    /// Fails if `call` may not wait for the whole device.
    fn permit_device_wait(&self, call: Call) -> Result<()>;
}

impl DriverExt for Driver {
    #[inline]
    fn monitor(&self) -> &Arc<Monitor> {
        &DeviceObserver::of(self).monitor
    }

    fn hang_dumps(&self) -> &HangDumps {
        &DeviceObserver::of(self).hang_dumps
    }

    #[inline]
    fn upstreams(&self) -> &UpstreamTable {
        &DeviceObserver::of(self).upstreams
    }

    fn stamp(&self) -> Option<Stamp> {
        DeviceObserver::of(self).stamp()
    }

    fn observe(&self, stamp: Option<&Stamp>) {
        stamp.and_then(|stamp| self.monitor().with_order(|order| order.clocks.observe(stamp)));
    }

    fn permit_device_wait(&self, Call { name, site }: Call) -> Result<()> {
        match self.monitor().forbids_device_waits() {
            true => Err(Error::DeviceWait { device: self.name.clone(), call: name, site }),
            false => Ok(()),
        }
    }
}

/// What is kept with a queue.
pub(crate) trait QueueExt {
    /// What the checker knows of the work so far, if it is on.
    fn stamp(&self) -> Option<Stamp>;

    /// Notes work that is about to be queued, after the waits that it was given.
    fn note_work(&self, call: Call, uses: impl Iterator<Item = Use>);
}

impl QueueExt for Queue {
    fn stamp(&self) -> Option<Stamp> {
        slot_of(self).and_then(|slot| self.driver.monitor().with_order(|order| order.clocks.peek(slot)))
    }

    #[inline]
    fn note_work(&self, call: Call, uses: impl Iterator<Item = Use>) {
        let DeviceObserver { monitor, upstreams, .. } = DeviceObserver::of(&self.driver);
        upstreams.step(self, StreamStep::Work(None));
        monitor.work(self, call, uses);
    }
}

/// What is kept with a marker.
pub(crate) trait MarkerExt {
    fn upstream(&self) -> &Upstream;

    /// Tells the checker that the program has seen the work end, so that all later work follows it.
    fn observe(&self);

    /// Whether waiting for it would change nothing. Work that only the runtime has seen end is still waited
    /// for while the checker is on, so that its verdicts do not depend on timing. So is a failed collective,
    /// by whoever uses its result.
    fn needs_no_wait(&self, uses_result: bool) -> bool;
}

impl MarkerExt for Marker {
    #[inline]
    fn upstream(&self) -> &Upstream {
        static NOTHING: Upstream = Upstream::NOTHING;
        Past::of(self.note()).map_or(&NOTHING, |past| &past.upstream)
    }

    fn observe(&self) {
        if let Some(past) = Past::of(self.note()).filter(|past| past.is_news.load(Ordering::Acquire)) {
            self.driver().observe(past.stamp.as_ref());
            past.is_news.store(false, Ordering::Release);
        }
    }

    #[inline]
    fn needs_no_wait(&self, uses_result: bool) -> bool {
        self.known_passed()
            && Past::of(self.note()).is_none_or(|past| {
                !past.is_news.load(Ordering::Acquire) && (!uses_result || past.upstream.is_spent())
            })
    }
}
