//! The checker: it names races and deadlocks, and counts every host wait.

#![allow(dead_code)]

mod collectives;
mod monitor;
mod trail;

use std::panic::Location;
use std::sync::Arc;

pub(crate) use collectives::{Part, Seat};
pub(crate) use monitor::{CheckSettings, Monitor};
pub(crate) use trail::{Behind, Step, Trails};

/// A line of the user's program.
pub(crate) type Site = &'static Location<'static>;

/// A call of the public API, and where it was made.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub name: &'static str,
    pub site: Site,
}

/// A thread, for as long as it lives.
#[derive(Debug)]
pub(crate) struct ThreadInfo;

impl ThreadInfo {
    fn current() -> Arc<Self> {
        Arc::new(Self)
    }
}

/// A cycle of waits that could never have ended. Its collectives have been aborted.
#[derive(Debug, Clone, thiserror::Error)]
#[error("deadlock")]
#[non_exhaustive]
pub struct Deadlock {}
