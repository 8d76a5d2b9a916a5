//! Tells when a stream's work, captured or not, can no longer run.

use std::sync::Weak;

use clearway_queue::Marker;

use crate::{Result, Stream};

/// The work that a stream had been given at one moment. Unlike an [`Event`](crate::Event), it can be
/// taken in a capture, and does not keep the device open.
#[derive(Debug, Clone)]
pub struct Progress(Until);

#[derive(Debug, Clone)]
enum Until {
    Marker(Marker),
    GraphIsGone(Weak<()>),
}

impl Progress {
    /// The work queued on `stream` so far.
    pub fn of(stream: &Stream) -> Result<Self> {
        Ok(Self(match stream.capture() {
            Some(capture) => Until::GraphIsGone(capture.life.clone()),
            None => Until::Marker(stream.mark(false)?),
        }))
    }

    /// Whether that work is known to have ended. Captured work has once its graph has been dropped, and
    /// its last launch has ended. It never waits.
    pub fn has_ended(&self) -> bool {
        match &self.0 {
            Until::Marker(marker) => marker.is_over().unwrap_or(false),
            Until::GraphIsGone(life) => life.strong_count() == 0,
        }
    }
}
