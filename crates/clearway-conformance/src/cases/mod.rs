//! The cases, by subject. Each is named for the promise that it checks.
#![allow(missing_docs)]

pub mod copies;
pub mod devices;
pub mod errors;
pub mod events;
pub mod host_functions;
pub mod memory;
pub mod streams;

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

/// Checks that the device has no fault and still does work.
#[track_caller]
fn assert_usable(rig: &Rig) {
    assert_eq!(rig.device.fault(), None);
    let cell = rig.memory(4);
    assert_eq!(rig.stream().fill(cell, 9).read(cell), [9; 4]);
}
