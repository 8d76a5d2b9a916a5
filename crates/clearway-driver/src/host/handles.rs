//! The tables behind stream and event handles. Like a vendor's, they reuse a destroyed handle's value.

use std::sync::Mutex;

use slab::Slab;

use super::capture::Point;
use super::graph::{OpId, Stamp, Stream, StreamId};
use super::{invalid, lock};
use crate::{Error, RawEvent, RawStream, Result, StreamOrdering};

/// Keeps handles clear of the values that name the default and per-thread streams.
const FIRST_HANDLE: usize = 0x1000;

#[derive(Clone)]
pub(super) struct Event {
    pub(super) device: usize,
    pub(super) timing: bool,
    /// What it holds, or `None` if that had ended by the time it was recorded.
    pub(super) marker: Option<OpId>,
    /// Present once a timing event has been recorded.
    pub(super) stamp: Option<Stamp>,
    pub(super) recorded: bool,
    /// Present if it was last recorded in a capture.
    pub(super) captured: Option<Point>,
}

pub(super) struct Handles {
    queues: Option<usize>,
    tables: Mutex<Tables>,
}

struct Tables {
    streams: Slab<Stream>,
    events: Slab<Event>,
    /// How many streams each device has ever created.
    created: Vec<u64>,
}

impl Handles {
    pub(super) fn new(devices: usize, queues: Option<usize>) -> Self {
        let tables = Tables { streams: Slab::new(), events: Slab::new(), created: vec![0; devices] };
        Self { queues, tables: Mutex::new(tables) }
    }

    pub(super) fn create_stream(&self, device: usize, ordering: StreamOrdering, priority: i32) -> RawStream {
        let mut tables = lock(&self.tables);
        tables.created[device] += 1;
        let number = tables.created[device];
        let queue = self.queues.map(|queues| number as usize % queues);
        let stream = Stream { device, stream_id: StreamId::Created(number), ordering, priority, queue };
        RawStream(FIRST_HANDLE + tables.streams.insert(stream))
    }

    pub(super) fn destroy_stream(&self, call: &'static str, device: usize, handle: RawStream) -> Result<()> {
        if !matches!(self.stream(call, device, handle)?.stream_id, StreamId::Created(_)) {
            let message = format!("stream {} is built in. Destroy only streams that you created", handle.0);
            return Err(invalid(call, message));
        }
        let removed = lock(&self.tables).streams.try_remove(index(handle.0));
        removed.map(drop).ok_or_else(|| dead(call, "stream", handle.0))
    }

    /// The stream that a handle names for this thread, which must belong to `device`.
    pub(super) fn stream(&self, call: &'static str, device: usize, handle: RawStream) -> Result<Stream> {
        let stream_id = match handle {
            RawStream::DEFAULT | RawStream::LEGACY => StreamId::Default,
            RawStream::PER_THREAD => StreamId::Thread(std::thread::current().id()),
            RawStream(value) => {
                let found = lock(&self.tables).streams.get(index(value)).copied();
                let stream = found.ok_or_else(|| dead(call, "stream", value))?;
                return check_owner(call, "stream", value, stream.device, device).map(|()| stream);
            }
        };
        Ok(Stream {
            device,
            stream_id,
            ordering: StreamOrdering::Blocking,
            priority: 0,
            queue: self.queues.map(|_| 0),
        })
    }

    pub(super) fn create_event(&self, device: usize, timing: bool) -> RawEvent {
        let event = Event { device, timing, marker: None, stamp: None, recorded: false, captured: None };
        RawEvent(FIRST_HANDLE + lock(&self.tables).events.insert(event))
    }

    pub(super) fn destroy_event(&self, call: &'static str, device: usize, handle: RawEvent) -> Result<()> {
        self.event(call, device, handle)?;
        let removed = lock(&self.tables).events.try_remove(index(handle.0));
        removed.map(drop).ok_or_else(|| dead(call, "event", handle.0))
    }

    pub(super) fn event_of_any_device(&self, call: &'static str, handle: RawEvent) -> Result<Event> {
        lock(&self.tables).events.get(index(handle.0)).cloned().ok_or_else(|| dead(call, "event", handle.0))
    }

    pub(super) fn event(&self, call: &'static str, device: usize, handle: RawEvent) -> Result<Event> {
        let event = self.event_of_any_device(call, handle)?;
        check_owner(call, "event", handle.0, event.device, device).map(|()| event)
    }

    pub(super) fn replace_event(&self, call: &'static str, handle: RawEvent, event: Event) -> Result<()> {
        *lock(&self.tables).events.get_mut(index(handle.0)).ok_or_else(|| dead(call, "event", handle.0))? =
            event;
        Ok(())
    }
}

/// A value below the first handle wraps to an index that no table reaches.
fn index(handle: usize) -> usize {
    handle.wrapping_sub(FIRST_HANDLE)
}

fn dead(call: &'static str, noun: &str, handle: usize) -> Error {
    invalid(
        call,
        format!("{noun} {handle:#x} was destroyed or never created. Keep it alive while it is in use"),
    )
}

fn check_owner(call: &'static str, noun: &str, handle: usize, owner: usize, caller: usize) -> Result<()> {
    if owner != caller {
        let message = format!(
            "{noun} {handle:#x} belongs to host:{owner}, not host:{caller}. Use it on its own device"
        );
        return Err(invalid(call, message));
    }
    Ok(())
}
