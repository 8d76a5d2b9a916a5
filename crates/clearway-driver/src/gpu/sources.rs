//! Which stream each event was last recorded on, for a library whose events keep a bare pointer to it.
//!
//! HIP follows that pointer whenever it is asked about the event, even after the stream is destroyed. The
//! work of such an event has ended, so we answer for it. Only the streams that we created are followed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use super::symbols::{Event, Stream};

/// A stream, as its events see it.
#[derive(Default)]
pub(super) struct EventSource {
    /// It is read for the length of each driver call that follows the pointer.
    is_retired: RwLock<bool>,
}

impl EventSource {
    /// Notes that all of the stream's work has ended. Once it returns, no call follows a pointer to it.
    pub(super) fn retire(&self) {
        *self.is_retired.write().unwrap_or_else(PoisonError::into_inner) = true;
    }
}

/// No driver call is made under its lock. It stays empty for a library that does not need it.
pub(super) struct Sources(Option<Mutex<Tables>>);

#[derive(Default)]
struct Tables {
    streams: HashMap<Stream, Arc<EventSource>>,
    events: HashMap<Event, Arc<EventSource>>,
}

impl Sources {
    pub(super) fn new(is_needed: bool) -> Self {
        Self(is_needed.then(Mutex::default))
    }

    fn tables(&self) -> Option<MutexGuard<'_, Tables>> {
        self.0.as_ref().map(|tables| tables.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn add_stream(&self, stream: Stream) {
        self.tables().and_then(|mut tables| tables.streams.insert(stream, Arc::default()));
    }

    /// Forgets a stream's handle, and gives the stream if any event still points to it.
    pub(super) fn remove_stream(&self, stream: Stream) -> Option<Arc<EventSource>> {
        self.tables()?.streams.remove(&stream).filter(|source| Arc::strong_count(source) > 1)
    }

    pub(super) fn note_record(&self, event: Event, stream: Stream) {
        let Some(mut tables) = self.tables() else { return };
        match tables.streams.get(&stream).cloned() {
            Some(source) => tables.events.insert(event, source),
            None => tables.events.remove(&event),
        };
    }

    pub(super) fn remove_event(&self, event: Event) {
        self.tables().and_then(|mut tables| tables.events.remove(&event));
    }

    /// Makes a driver call about an event, unless its stream is retired.
    pub(super) fn unless_retired<T>(&self, event: Event, call: impl FnOnce() -> T) -> Option<T> {
        let source = self.tables().and_then(|tables| tables.events.get(&event).cloned());
        let Some(source) = source else { return Some(call()) };
        let is_retired = source.is_retired.read().unwrap_or_else(PoisonError::into_inner);
        (!*is_retired).then(call)
    }
}
