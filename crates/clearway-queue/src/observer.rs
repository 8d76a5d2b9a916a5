//! How the layers above hear of queues, markers and waits.

use std::any::Any;
use std::fmt::Debug;
use std::time::Duration;

use crate::{Call, Driver, Marker, Owner, Queue, QueueId, WaitKind};

/// What an observer keeps with a queue or with a point in its work. Only the observer reads it.
pub type Note = Option<Box<dyn Any + Send + Sync>>;

/// Who records a marker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recorder {
    /// The program, which may order its work by it.
    Program,
    /// The runtime, for a fence. That happens only in some runs, so it must lend the program no order.
    Runtime,
}

/// Hears of one device's work. By default it notes nothing.
///
/// The [`Driver`] owns it, so it must let go of that driver's queues and markers when the device is closed.
#[allow(unused_variables)]
pub trait Observer: Any + Debug + Send + Sync {
    /// A queue is being made, and will carry the note.
    fn open_queue(&self, owner: Owner, is_blocking: bool) -> Note {
        None
    }

    /// A closed queue has left the registry.
    fn retire_queue(&self, queue: QueueId) {}

    /// A queue is being dropped.
    fn drop_queue(&self, queue: &Queue) {}

    /// A marker is about to be recorded on `queue`, and will carry the note.
    fn record(&self, queue: &Queue, by: Recorder) -> Note {
        None
    }

    /// The later work of `queue` waits for `marker`.
    fn wait_for(&self, queue: &Queue, marker: &Marker) {}

    /// Whether work is queued that ends only once other ranks have made their calls. It may poll.
    fn has_pending_collective(&self) -> bool {
        false
    }

    /// A note for the work so far on `queue`.
    fn peek_queue(&self, queue: &Queue) -> Note {
        None
    }

    /// A note for the work so far on the whole device.
    fn peek_device(&self) -> Note {
        None
    }

    /// The runtime has seen the work end that a note stands for.
    fn note_end(&self, note: &Note) {}

    /// This thread begins to wait, until the result is dropped.
    fn begin_wait<'a>(
        &self,
        driver: &'a Driver,
        kind: WaitKind,
        call: Call,
        timeout: Option<Duration>,
    ) -> Option<Box<dyn ObservedWait + 'a>> {
        None
    }
}

/// An observer's side of a [`Wait`](crate::Wait).
pub trait ObservedWait {
    /// See [`Wait::poll_collectives`](crate::Wait::poll_collectives).
    fn poll_collectives(&self);
}
