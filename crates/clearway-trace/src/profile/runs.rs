//! When a device was at work, in few enough pieces to draw.

use std::ops::Range;

use crate::diagnosis::BusySpan;

/// The steps of time that the first device's lane tells apart. Later ones get fewer, down to the least.
const MOST_STEPS: usize = 20_000;
const LEAST_STEPS: usize = 200;

/// Joins work that overlaps, or that lies within one step. Times count from the start of the trace.
#[derive(Clone)]
pub(super) struct Runs {
    origin: i64,
    step_ns: u64,
    pub(super) spans: Vec<BusySpan>,
}

impl Runs {
    pub(super) fn new(time: &Range<i64>, earlier_devices: usize) -> Self {
        let steps = (MOST_STEPS / (1 + earlier_devices / 4)).max(LEAST_STEPS);
        Self { origin: time.start, step_ns: time.end.abs_diff(time.start) / steps as u64, spans: Vec::new() }
    }

    /// Work must be added by its start.
    pub(super) fn add(&mut self, work: Range<i64>) {
        let [start_ns, end_ns] = [work.start, work.end].map(|time| time.abs_diff(self.origin));
        match self.spans.last_mut() {
            Some(last) if start_ns <= last.end_ns || end_ns - last.start_ns <= self.step_ns => {
                last.busy_ns += end_ns.saturating_sub(start_ns.max(last.end_ns));
                last.end_ns = last.end_ns.max(end_ns);
            }
            _ if start_ns == end_ns => {}
            _ => self.spans.push(BusySpan { start_ns, end_ns, busy_ns: end_ns - start_ns }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_kernels_make_few_spans_that_keep_all_their_time() {
        let (mut random, mut runs) = (fastrand::Rng::with_seed(1), Runs::new(&(0..100_000_000), 0));
        let mut busy_ns = 0;
        for start in (0..100_000_000).step_by(100) {
            let length = random.i64(1..100);
            runs.add(start..start + length);
            busy_ns += length.cast_unsigned();
        }
        assert!(runs.spans.len() <= 2 * MOST_STEPS, "{}", runs.spans.len());
        assert_eq!(runs.spans.iter().map(|span| span.busy_ns).sum::<u64>(), busy_ns);
    }
}
