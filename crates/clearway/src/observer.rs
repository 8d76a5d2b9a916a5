//! Hears of a device's queues, and passes that on to the checker, the collectives and the count of waits.

use std::time::Duration;

use clearway_order::{Slot, StreamKind};
use clearway_queue::{
    Call, Driver, Marker, Note, ObservedWait, Observer, Owner, Queue, QueueId, Recorder, WaitKind,
};

use crate::check::slot_of;
use crate::collective::{DeviceObserver, MarkerExt, Past, QueueExt, StreamStep, Upstream};
use crate::wait::Wait;

impl Observer for DeviceObserver {
    fn open_queue(&self, owner: Owner, is_blocking: bool) -> Note {
        let kind = match (owner, is_blocking) {
            (Owner::Device, _) => StreamKind::Default,
            (_, true) => StreamKind::Blocking,
            (_, false) => StreamKind::NonBlocking,
        };
        let slot: Slot = self.monitor.with_order(|order| order.clocks.open(self.ordinal, kind))?;
        Some(Box::new(slot))
    }

    fn retire_queue(&self, queue: QueueId) {
        self.upstreams.forget(queue);
    }

    fn drop_queue(&self, queue: &Queue) {
        slot_of(queue).and_then(|slot| self.monitor.with_order(|order| order.clocks.close(slot)));
    }

    fn record(&self, queue: &Queue, by: Recorder) -> Note {
        let upstream = self
            .upstreams
            .step(queue, if by == Recorder::Program { StreamStep::Record } else { StreamStep::Peek });
        let stamp = match (slot_of(queue), by) {
            (Some(slot), Recorder::Program) => self.monitor.with_order(|order| order.clocks.record(slot)),
            _ => queue.stamp(),
        };
        Past::note(upstream, stamp)
    }

    fn wait_for(&self, queue: &Queue, marker: &Marker) {
        self.upstreams.step(queue, StreamStep::Wait(marker.upstream()));
        if let (Some(slot), Some(stamp)) = (slot_of(queue), Past::stamp_of(marker.note())) {
            self.monitor.with_order(|order| order.clocks.wait(slot, stamp));
        }
    }

    fn has_pending_collective(&self) -> bool {
        self.upstreams.has_unended()
    }

    fn peek_queue(&self, queue: &Queue) -> Note {
        Past::note(Upstream::NOTHING, queue.stamp())
    }

    fn peek_device(&self) -> Note {
        Past::note(Upstream::NOTHING, self.stamp())
    }

    fn note_end(&self, note: &Note) {
        Past::stamp_of(note).and_then(|stamp| self.monitor.with_order(|order| order.clocks.note_end(stamp)));
    }

    fn begin_wait<'a>(
        &self,
        driver: &'a Driver,
        kind: WaitKind,
        call: Call,
        timeout: Option<Duration>,
    ) -> Option<Box<dyn ObservedWait + 'a>> {
        Some(Box::new(Wait::begin(driver, kind, call, timeout)))
    }
}
