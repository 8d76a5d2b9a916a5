//! The search for the smallest device that a workload fits.
//!
//! Fitting is not monotonic. A full device makes a policy release its cache, and what it obtains afterwards
//! is laid out differently, so a run can fit one capacity and fail at a larger one. Bisection therefore only
//! finds a candidate. The capacities below it are then tried upwards for as long as a budget lasts, and
//! some above it are sampled.

use super::{MAX_CAPACITY_BYTES, Policy, Releases, ReplayError, Workload, play};
use crate::pytorch_options::GRANULE_BYTES;

/// How many steps of a model the scan may play. Counting them, and not time, makes the result repeat.
const SCAN_STEPS: usize = 40_000_000;
/// What a step of the real allocator costs in those of a model, with its share of the mappings.
const CLEARWAY_STEP_COST: usize = 20;
/// Likewise the start of a replay, for each granule of its capacity.
const CLEARWAY_GRANULE_COST: usize = 20;
const SAMPLES_ABOVE: u64 = 16;

/// What a search found out about the capacities that a workload fits. All are multiples of 2 MiB.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fit {
    /// The smallest capacity that was seen to fit.
    pub capacity_bytes: u64,
    /// Nothing below this fits. If it equals `capacity_bytes`, that is the smallest of all.
    pub lower_bound_bytes: u64,
    /// The largest capacity above `capacity_bytes` that was seen to fail. Those were only sampled.
    pub larger_failure_bytes: Option<u64>,
}

struct Search<'a> {
    workload: &'a Workload<'a>,
    /// A capacity fits if all of these do.
    cases: Vec<Policy>,
    /// In steps of a model.
    spent: usize,
    largest_failure_bytes: u64,
}

enum Trial {
    Fits { peak_bytes: u64 },
    Fails { next_bytes: u64 },
}

impl Search<'_> {
    fn try_at(&mut self, capacity_bytes: u64) -> Result<Trial, ReplayError> {
        let mut most_bytes = 0;
        for policy in self.cases.clone() {
            match self.try_case(&policy, capacity_bytes)? {
                Trial::Fits { peak_bytes } => most_bytes = most_bytes.max(peak_bytes),
                failure => return Ok(failure),
            }
        }
        Ok(Trial::Fits { peak_bytes: most_bytes })
    }

    fn try_case(&mut self, policy: &Policy, capacity_bytes: u64) -> Result<Trial, ReplayError> {
        let steps = &self.workload.steps;
        let mut allocator = self.workload.allocator(policy, capacity_bytes)?;
        let refused = play(&mut *allocator, steps, Releases::Asked, |_, _| ())?;
        let played = refused.unwrap_or(steps.len()) + self.workload.slot_count + 1;
        self.spent += match policy {
            Policy::Clearway(_) | Policy::ClearwayAtWorst(_) => {
                let granules = (allocator.peak_reserved_bytes() / GRANULE_BYTES) as usize;
                played * CLEARWAY_STEP_COST + (granules + 1000) * CLEARWAY_GRANULE_COST
            }
            _ => played,
        };
        if refused.is_none() {
            return Ok(Trial::Fits { peak_bytes: whole(allocator.peak_reserved_bytes()) });
        }
        self.largest_failure_bytes = self.largest_failure_bytes.max(capacity_bytes);
        let distinct_bytes = allocator.next_distinct_capacity_bytes().unwrap_or(0).min(MAX_CAPACITY_BYTES);
        Ok(Trial::Fails { next_bytes: whole(distinct_bytes).max(capacity_bytes + GRANULE_BYTES) })
    }

    fn fits(&mut self, capacity_bytes: u64) -> Result<bool, ReplayError> {
        Ok(matches!(self.try_at(capacity_bytes)?, Trial::Fits { .. }))
    }
}

fn whole(bytes: u64) -> u64 {
    bytes.next_multiple_of(GRANULE_BYTES)
}

impl Workload<'_> {
    /// Searches for the smallest capacity at which `policy` grants every request, in its worst case too. It takes some seconds.
    ///
    /// The answer is `None` if no capacity will do, as under a memory limit in the policy's settings.
    pub fn fit(&self, policy: &Policy) -> Result<Option<Fit>, ReplayError> {
        let cases = [policy.clone()].into_iter().chain(self.worst_case(policy)).collect();
        let mut search = Search { workload: self, cases, spent: 0, largest_failure_bytes: 0 };
        let Trial::Fits { peak_bytes } = search.try_at(MAX_CAPACITY_BYTES)? else { return Ok(None) };
        // A device of just the peak is nearly always enough, but the capacity can itself change placement.
        let (mut roomy_bytes, mut margin_bytes) = (peak_bytes, GRANULE_BYTES);
        while roomy_bytes < MAX_CAPACITY_BYTES && !search.fits(roomy_bytes)? {
            roomy_bytes = (peak_bytes + margin_bytes).min(MAX_CAPACITY_BYTES);
            margin_bytes *= 2;
        }

        let mut lower_bound_bytes = whole(self.least_bytes()).min(roomy_bytes);
        let (mut low_bytes, mut capacity_bytes) = (lower_bound_bytes, roomy_bytes);
        while low_bytes < capacity_bytes {
            let middle_bytes = low_bytes.midpoint(capacity_bytes) / GRANULE_BYTES * GRANULE_BYTES;
            match search.try_at(middle_bytes)? {
                Trial::Fits { .. } => capacity_bytes = middle_bytes,
                Trial::Fails { next_bytes } => low_bytes = next_bytes,
            }
        }

        search.spent = 0;
        while lower_bound_bytes < capacity_bytes && search.spent < SCAN_STEPS {
            match search.try_at(lower_bound_bytes)? {
                Trial::Fits { .. } => capacity_bytes = lower_bound_bytes,
                Trial::Fails { next_bytes } => lower_bound_bytes = next_bytes.min(capacity_bytes),
            }
        }

        // The samples are densest just above the answer, where failures are likeliest.
        let mut previous_bytes = capacity_bytes;
        for sample in 1..SAMPLES_ABOVE {
            let above_bytes = (roomy_bytes - capacity_bytes) * sample.pow(2) / SAMPLES_ABOVE.pow(2);
            let sample_bytes = capacity_bytes + whole(above_bytes);
            if sample_bytes > previous_bytes.max(search.largest_failure_bytes) {
                search.fits(sample_bytes)?;
            }
            previous_bytes = sample_bytes;
        }
        let larger_failure_bytes = Some(search.largest_failure_bytes).filter(|&bytes| bytes > capacity_bytes);
        Ok(Some(Fit { capacity_bytes, lower_bound_bytes, larger_failure_bytes }))
    }
}
