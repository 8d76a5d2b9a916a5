//! Which call comes next, if the calls go on repeating as they have.
//!
//! Ranks that have made matching calls make matching forecasts. So if each launches only the call that is forecast,
//! or one that it has seen all its partners announce, all kernels that meet agree.

use std::collections::VecDeque;

use crate::call::Header;

/// How many calls it remembers. It finds any period of up to half as many.
const MEMORY: usize = 4096;

#[derive(Default)]
pub(super) struct Forecast {
    /// The latest first.
    calls: VecDeque<Header>,
    /// The place there of the call that is to come again.
    next: usize,
    /// How many calls there have been.
    pub count: u64,
}

impl Forecast {
    pub(super) fn expects(&self, call: Header) -> bool {
        self.calls.get(self.next) == Some(&call)
    }

    pub(super) fn note(&mut self, call: Header) {
        let was_right = self.expects(call);
        self.count += 1;
        self.calls.truncate(MEMORY - 1);
        self.calls.push_front(call);
        if !was_right {
            self.next = best_period(self.calls.make_contiguous()) - 1;
        }
    }
}

/// The least shift at which the longest start of `calls` recurs, by the Z algorithm.
fn best_period(calls: &[Header]) -> usize {
    let (mut lengths, mut furthest, mut best) = (vec![0; calls.len()], 0..0, 1);
    for shift in 1..calls.len() {
        let known =
            if shift < furthest.end { lengths[shift - furthest.start].min(furthest.end - shift) } else { 0 };
        let more = calls[shift + known..].iter().zip(&calls[known..]).take_while(|(a, b)| a == b).count();
        lengths[shift] = known + more;
        if shift + lengths[shift] > furthest.end {
            furthest = shift..shift + lengths[shift];
        }
        if lengths[shift] > lengths[best] {
            best = shift;
        }
    }
    best
}
