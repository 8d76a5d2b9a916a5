//! A tuning file: read, added to and rewritten. Whatever else it holds, no entry may be lost.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use clearway::tune::{Entry, File};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

/// Only the crate can make an entry from nothing.
static TEMPLATE: LazyLock<Entry> = LazyLock::new(|| {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/tuning/entries");
    File::new(path).read().unwrap().entries.remove(0)
});

fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let file = File::new(folder.path().join("tuning"));
    std::fs::write(file.path(), input).unwrap();
    let before = file.read();
    let new = entry_from(input);
    if file.add(std::slice::from_ref(&new)).is_err() {
        assert!(file.retain(|_| false).is_err());
        return assert_eq!(std::fs::read(file.path()).unwrap(), input);
    }
    let (before, added) = (before.unwrap(), file.read().unwrap());
    assert_eq!(added.entries.split_last(), Some((&new, &before.entries[..])));
    assert_eq!(added.newer, before.newer);

    file.retain(|entry| *entry != new).unwrap();
    let after = file.read().unwrap();
    assert_eq!((after.entries, after.newer, after.damaged), (before.entries, before.newer, 0));
});
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    clearway_fuzz::mutate(data, size, max_size, seed)
});

/// A mutated entry fails its checksum, so this is how strange values get into a sound one.
fn entry_from(input: &[u8]) -> Entry {
    let mut entry = TEMPLATE.clone();
    let number = input.last_chunk().map(|&bytes| u64::from_le_bytes(bytes));
    entry.operation = "added".into();
    entry.key = String::from_utf8_lossy(&input[input.len().saturating_sub(64)..]).into();
    entry.room_bytes = number;
    entry.candidates[0].time = number.map(Duration::from_nanos);
    assert!(!entry.to_json().contains('\n'));
    entry
}
