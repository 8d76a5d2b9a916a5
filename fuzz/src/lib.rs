//! What the fuzz targets share.

mod mutate;
mod pickler;

use clearway_trace::check::check;

pub use self::mutate::mutate;

/// A line of this in an input ends one file and begins the next.
const DIVIDER: &[u8] = b"\n----\n";
/// JSON after this stands for its pickle, whose counts and lengths most mutations would break.
const PICKLED: &[u8] = b"pickle ";
const MAX_FILES: usize = 8;

/// The file that a part of an input stands for.
pub fn content(part: &[u8]) -> Vec<u8> {
    let value = part.strip_prefix(PICKLED).and_then(|json| serde_json::from_slice(json).ok());
    value.map_or_else(|| part.to_vec(), |value| pickler::pickle(&value))
}

/// Splits an input into a file for each rank, and checks them as one job.
pub fn check_job(mut input: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..MAX_FILES {
        let end = input.windows(DIVIDER.len()).position(|bytes| bytes == DIVIDER);
        let part = &input[..end.unwrap_or(input.len())];
        std::fs::write(folder.path().join(format!("rank-{rank}")), content(part)).unwrap();
        let Some(end) = end else { break };
        input = &input[end + DIVIDER.len()..];
    }
    match check(&[&folder], |_, _| {}) {
        Ok(diagnosis) => assert!(diagnosis.suspect_ranks.is_sorted()),
        Err(error) => assert_printable(&error),
    }
}

/// An error goes to a terminal as it is, so it must have escaped what it quotes.
pub fn assert_printable(error: &impl ToString) {
    let message = error.to_string();
    assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
}
