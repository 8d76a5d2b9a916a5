//! The cases, by subject. Each is named for the promise that it checks.
#![allow(missing_docs)]

pub mod capture_rules;
pub mod copies;
pub mod devices;
pub mod errors;
pub mod events;
pub mod graphs;
pub mod host_functions;
pub mod ipc;
pub mod memory;
pub mod streams;

use clearway_driver::{ErrorKind, Result};

use crate::{Rig, Stream};

/// Bytes that differ from their neighbours, with a period that no power of two divides.
fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| (index % 251) as u8 + 1).collect()
}

/// Checks that work on `later` follows earlier work on `earlier`, once `link` has been called.
#[track_caller]
fn assert_follows(rig: &Rig, earlier: Stream<'_>, later: Stream<'_>, link: impl FnOnce()) {
    let cell = rig.memory(8);
    let gate = earlier.gate();
    earlier.fill(cell, 1);
    link();
    let end = later.fill(cell.part(0, 4), 2).record();
    assert!(end.is_held_back(), "the later work ended while the earlier stream was blocked");
    gate.open();
    assert_eq!(later.read(cell), [2, 2, 2, 2, 1, 1, 1, 1]);
}

/// Checks that `free` does work while `blocked` cannot.
#[track_caller]
fn assert_overtakes(rig: &Rig, blocked: Stream<'_>, free: Stream<'_>) {
    let cell = rig.memory(4);
    let _gate = blocked.gate();
    assert_eq!(free.fill(cell, 7).read(cell), [7; 4]);
    assert!(!blocked.is_idle());
}

/// Panics without the hook's message, which no test harness captures on a driver's thread.
fn fail() {
    std::panic::resume_unwind(Box::new("a planned failure"));
}

/// Checks that `breach`, made while `stream` captures, is refused and invalidates the capture.
#[track_caller]
pub fn assert_invalidates(rig: &Rig, stream: Stream<'_>, breach: impl FnOnce() -> Result<()>) {
    let cell = rig.memory(4);
    stream.capture().fill(cell, 1);
    // SAFETY: the stream and the memory are the rig's.
    let fill = || unsafe { rig.device.memset(stream.raw(), cell.address(), 2, 4) };
    let results = [breach(), stream.capture_id().map(drop), fill(), stream.end_capture().map(drop)];
    assert_eq!(results.map(|result| result.map_err(|error| error.kind)), [Err(ErrorKind::NotPermitted); 4]);
    assert_eq!(stream.capture_id(), Ok(None));
    assert_eq!(stream.fill(cell.part(0, 2), 3).read(cell), [3, 3, 0, 0]);
}

/// Checks that the device has no fault and still does work.
#[track_caller]
fn assert_usable(rig: &Rig) {
    assert_eq!(rig.device.fault(), None);
    let cell = rig.memory(4);
    assert_eq!(rig.stream().fill(cell, 9).read(cell), [9; 4]);
}
