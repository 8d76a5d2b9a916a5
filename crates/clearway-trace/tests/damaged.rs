//! Damaged files give an error or a sound snapshot, and never a panic.

mod support;

use std::collections::HashMap;

use clearway_trace::{Action, ReadError, Snapshot};
use fastrand::Rng;
use support::{gzip, pickle, two_devices};

/// Runs each history forwards, which the reader never does, and checks what it promised.
fn assert_sound(snapshot: &Snapshot, seed: u64) {
    for timeline in snapshot.devices() {
        let mut live: HashMap<_, _> =
            timeline.live_at_start().iter().map(|block| (block.address, block.requested_bytes)).collect();
        let mut peak: u64 = live.values().sum();
        for event in timeline.events() {
            match event.action {
                Action::Alloc => {
                    assert_eq!(live.insert(event.address, event.size_bytes), None, "seed {seed}")
                }
                Action::FreeCompleted => {
                    assert_eq!(live.remove(&event.address), Some(event.size_bytes), "seed {seed}");
                }
                _ => {}
            }
            peak = peak.max(live.values().sum());
        }
        assert_eq!(peak, timeline.peak_requested_bytes(), "seed {seed}");
    }
}

fn mutate(file: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..file.len());
        let span = at..(at + rng.usize(1..24)).min(file.len());
        match rng.u8(..5) {
            0 => file[at] ^= 1 << rng.u8(..8),
            1 => file[at] = rng.u8(..),
            2 => file[span].fill(0xff),
            3 => drop(file.drain(span)),
            _ => {
                let (copy, to) = (file[span].to_vec(), rng.usize(..file.len()));
                file.splice(to..to, copy);
            }
        }
    }
}

#[test]
fn file_cut_at_any_byte_is_reported_as_truncated() {
    let plain = pickle(&two_devices());
    // One byte is too few to know gzip by.
    for (file, shortest) in [(gzip(&plain), 2), (plain, 1)] {
        for len in shortest..file.len() {
            let result = Snapshot::read(&file[..len]);
            assert!(matches!(result, Err(ReadError::Truncated { .. })), "{len} bytes gave {result:?}");
        }
    }
}

#[test]
fn mutated_pickle_is_refused_or_sound() {
    let original = pickle(&two_devices());
    let (mut accepted, mut inconsistent) = (0, 0);
    for seed in 0..50_000 {
        let mut file = original.clone();
        mutate(&mut file, &mut Rng::with_seed(seed));
        match Snapshot::read(&file[..]) {
            Ok(snapshot) => {
                assert_sound(&snapshot, seed);
                accepted += 1;
            }
            Err(ReadError::Inconsistent { .. }) => inconsistent += 1,
            Err(error) => assert!(!error.to_string().contains(char::is_control), "seed {seed}: {error:?}"),
        }
    }
    assert!(accepted > 100 && inconsistent > 100, "too few got past the pickle: {accepted}, {inconsistent}");
}

#[test]
fn mutated_gzip_never_gives_a_different_snapshot() {
    let original = gzip(&pickle(&two_devices()));
    let expected = Snapshot::read(&original[..]).unwrap();
    for seed in 0..10_000 {
        let mut file = original.clone();
        mutate(&mut file, &mut Rng::with_seed(seed));
        assert!(Snapshot::read(&file[..]).ok().is_none_or(|snapshot| snapshot == expected), "seed {seed}");
    }
}

#[test]
fn random_opcodes_never_make_a_device() {
    const OPCODES: &[u8] = b"((]]}})NNKK\x00\x01\x94\x94hhq012aesutld\x85\x86\x87\x8f\x90\x91\x8a\x8c\x93";
    for seed in 0..50_000 {
        let mut rng = Rng::with_seed(seed);
        let mut file = b"\x80\x05(]\x94}\x94".to_vec();
        file.extend((0..rng.usize(..24)).map(|_| OPCODES[rng.usize(..OPCODES.len())]));
        file.extend(b"l.");
        assert!(Snapshot::read(&file[..]).ok().is_none_or(|read| read.devices().is_empty()), "seed {seed}");
    }
}
