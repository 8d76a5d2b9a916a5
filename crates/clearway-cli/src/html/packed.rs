//! Long runs of numbers, packed for the page at a few bytes each. `packed.js` unpacks them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// Up to this many events, a curve is exact.
const MAX_EXACT_EVENTS: usize = 2_000_000;
/// A script's numbers are exact up to twice this.
const MAX_VALUE: u64 = 1 << 51;

pub(crate) fn numbers(numbers: impl Iterator<Item = u64>) -> String {
    let mut bytes = Vec::new();
    numbers.for_each(|number| push(&mut bytes, number));
    BASE64_STANDARD.encode(bytes)
}

/// A step function: pairs of an event's number, ascending, and the value from there on.
///
/// Of a longer history, each run of events keeps its lowest, highest and last point, so no peak is lost.
pub(crate) fn curve(points: impl Iterator<Item = (usize, u64)>, event_count: usize) -> String {
    let run_events =
        if event_count <= MAX_EXACT_EVENTS { 1 } else { (3 * event_count).div_ceil(MAX_EXACT_EVENTS) };
    let (mut bytes, mut previous) = (Vec::new(), (0, 0));
    let mut points = points.map(|(event, value)| (event, value.min(MAX_VALUE))).peekable();
    while let Some(first) = points.next() {
        let (mut lowest, mut highest, mut last) = (first, first, first);
        while let Some(point) = points.next_if(|point| point.0 / run_events == first.0 / run_events) {
            lowest = if point.1 < lowest.1 { point } else { lowest };
            highest = if point.1 > highest.1 { point } else { highest };
            last = point;
        }
        for (event, value) in [lowest.min(highest), lowest.max(highest), last] {
            if value != previous.1 {
                push(&mut bytes, (event - previous.0) as u64);
                // The lowest bit is the sign.
                push(&mut bytes, 2 * value.abs_diff(previous.1) - u64::from(value < previous.1));
                previous = (event, value);
            }
        }
    }
    BASE64_STANDARD.encode(bytes)
}

/// Seven bits a byte, lowest first. The eighth says that more follow.
fn push(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_history_is_thinned_but_keeps_a_spike_of_one_event() {
        let events = 10 * MAX_EXACT_EVENTS;
        let spike = |event| if event == 37 { 1000 } else { 5 + event as u64 % 2 };
        let bytes =
            BASE64_STANDARD.decode(curve((0..300).map(|event| (event, spike(event))), events)).unwrap();
        let mut rise = Vec::new();
        push(&mut rise, 2 * (1000 - 5));
        assert!(bytes.len() < 100 && bytes.windows(2).any(|pair| pair == rise), "{bytes:?}");
    }
}
