//! Work that depends on another device's.
//!
//! A GPU's driver lets such work run even if that device has failed, and reports no error for it. So whoever
//! sees the work end asks the other device whether it is well.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use clearway_queue::{Driver, Marker};

use super::DriverExt;
use crate::Error;

/// Set in [`PeerStream::sound_until`] once somebody has been told of a failure, which must then stay one.
const FINAL: u64 = 1 << 63;

/// A stream that other devices depend on.
#[derive(Debug)]
pub(super) struct PeerStream {
    driver: Arc<Driver>,
    /// The highest ticket whose work had ended at a time when the device was well.
    sound_until: AtomicU64,
}

/// A point in that stream's work. It is no marker, since markers that held each other would form an endless chain.
#[derive(Debug, Clone)]
pub(super) struct PeerWork {
    peer_stream: Arc<PeerStream>,
    ticket: u64,
}

impl PeerWork {
    pub(super) fn of(marker: &Marker) -> Self {
        let make = || PeerStream { driver: marker.driver().clone(), sound_until: AtomicU64::new(0) };
        Self {
            peer_stream: marker.driver().upstreams().peer_stream_of(marker.queue(), make),
            ticket: marker.ticket(),
        }
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.peer_stream, &other.peer_stream) && self.ticket >= other.ticket
    }

    pub(super) fn is_spent(&self) -> bool {
        self.peer_stream.sound_until.load(Ordering::Acquire) & !FINAL >= self.ticket
    }

    pub(super) fn failure(&self) -> Option<Error> {
        let error = self.peer_stream.driver.check().err()?;
        self.peer_stream.sound_until.fetch_or(FINAL, Ordering::AcqRel);
        (!self.is_spent()).then(|| error.into())
    }

    /// Asks its device, which then knows if it has failed. `has_ended` is whether the work had, before this call.
    pub(super) fn poll(&self, has_ended: bool) {
        // Unlike a query of work, this call is allowed in any capture.
        if !self.is_spent()
            && self.peer_stream.driver.try_call(|device| device.memory_info()).is_ok()
            && has_ended
        {
            self.peer_stream.sound_until.fetch_max(self.ticket, Ordering::AcqRel);
        }
    }
}
