//! Mutations that leave JSON well formed, so that they reach the analysis behind its reader.

use std::ops::Range;

use fastrand::Rng;

/// The edges of the integer types, and of the readers' limits on sizes and times.
const EDGES: [i128; 14] = [
    0,
    512,
    1 << 16,
    1 << 20,
    20 << 20,
    1 << 31,
    1 << 32,
    1 << 40,
    1 << 42,
    3_000_000_000_000_000,
    3_000_000_000_000_000_000,
    1 << 62,
    1 << 63,
    1 << 64,
];

/// Half of the time this is libFuzzer's own mutation. Otherwise it changes a number, a string or a line.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let text = &data[..size];
    let changed = match rng.u8(..8) {
        0 | 1 => change_number(text, &mut rng),
        2 => change_string(text, &mut rng),
        3 => change_line(text, &mut rng),
        _ => None,
    };
    match changed.filter(|changed| changed.len() <= max_size) {
        Some(changed) => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
}

/// The stretches of bytes that `belongs` accepts.
fn runs(text: &[u8], belongs: impl Fn(u8) -> bool) -> Vec<Range<usize>> {
    let mut end = 0;
    let all = text.chunk_by(|&first, &second| belongs(first) == belongs(second)).map(|run| {
        end += run.len();
        end - run.len()..end
    });
    all.filter(|run| belongs(text[run.start])).collect()
}

fn change_number(text: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let numbers = runs(text, |byte| byte.is_ascii_digit() || byte == b'-');
    let (old, other) = (rng.choice(&numbers)?, rng.choice(&numbers)?);
    let value =
        |at: &Range<usize>| str::from_utf8(&text[at.clone()]).ok()?.parse::<i64>().ok().map(i128::from);
    let new = match rng.u8(..6) {
        0 => value(old)?,
        1 => value(other)?,
        2 => value(old)? << rng.u32(1..12),
        3 => -rng.choice(EDGES)?,
        _ => rng.choice(EDGES)?,
    };
    let new = (new + rng.i128(-1..=1)).to_string();
    // A file stays consistent only if a size or an address changes wherever it occurs.
    let everywhere = rng.bool();
    let places =
        numbers.iter().filter(|&at| at == old || everywhere && text[at.clone()] == text[old.clone()]);
    let mut changed = text.to_vec();
    places.rev().for_each(|at| drop(changed.splice(at.clone(), new.bytes())));
    Some(changed)
}

/// Gives a field the string that another field of the same name has.
fn change_string(text: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let parts = runs(text, |byte| byte != b'"');
    let fields: Vec<_> =
        parts.windows(3).filter(|field| text[field[1].clone()].trim_ascii() == b":").collect();
    let field = rng.choice(&fields)?;
    let namesakes = fields.iter().filter(|other| text[other[0].clone()] == text[field[0].clone()]);
    let other = rng.choice(namesakes.collect::<Vec<_>>())?;
    Some([&text[..field[2].start], &text[other[2].clone()], &text[field[2].end..]].concat())
}

/// The seeds have a record on each line.
fn change_line(text: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut lines: Vec<_> = text.split_inclusive(|&byte| byte == b'\n').collect();
    let (first, second) = (rng.choice(0..lines.len())?, rng.choice(0..lines.len())?);
    match rng.u8(..3) {
        0 => drop(lines.remove(first)),
        1 => lines.insert(first, lines[second]),
        _ => lines.swap(first, second),
    }
    Some(lines.concat())
}
