//! The times of one key's candidates: which to run next, and which has won.

use std::time::Duration;

/// The samples that decide between two candidates, and those that do if they are close.
const SAMPLES: usize = 5;
const SAMPLES_IF_CLOSE: usize = 13;
const CLOSE: f64 = 1.2;
/// A candidate is out once even its best run took this many times the leader's estimate.
const HOPELESS: f64 = 1.6;
/// More samples are taken while they are cheap: up to this many runs of a candidate that is close, and of one
/// that is plausible, within this time for each.
const CHEAP_RUNS: [u32; 2] = [48, 8];
const CHEAP_TIME: Duration = Duration::from_millis(60);
const PLAUSIBLE: f64 = 2.5;
/// Short runs are timed several at once, so that the launch and the events' resolution do not decide.
const SHORTEST_SAMPLE: Duration = Duration::from_micros(200);
const MOST_REPEATS: u32 = 32;

#[derive(Debug, Default)]
struct Runner {
    margin: f64,
    /// Its first run, which may have loaded code or touched new pages.
    warm_up: Option<Duration>,
    /// In rising order.
    samples: Vec<Duration>,
    is_skipped: bool,
}

impl Runner {
    /// The lower quartile. Other work on the device only ever adds time, and one odd reading cannot set it.
    fn estimate(&self) -> Option<Duration> {
        self.samples.get(self.samples.len().saturating_sub(1) / 4).copied().filter(|_| !self.is_skipped)
    }

    fn fastest(&self) -> Option<Duration> {
        self.samples.first().copied().into_iter().chain(self.warm_up).min()
    }

    fn score(&self, time: Duration) -> f64 {
        time.as_secs_f64() * (1.0 + self.margin)
    }
}

#[derive(Debug, Default)]
pub(super) struct Timings(Vec<Runner>);

impl Timings {
    pub(super) fn new(margins: impl Iterator<Item = f64>) -> Self {
        Self(margins.map(|margin| Runner { margin, ..Runner::default() }).collect())
    }

    /// Notes the time of one run.
    pub(super) fn record(&mut self, index: usize, time: Duration) {
        let runner = &mut self.0[index];
        match runner.warm_up {
            None => runner.warm_up = Some(time),
            Some(_) => runner.samples.insert(runner.samples.partition_point(|&other| other < time), time),
        }
    }

    pub(super) fn skip(&mut self, index: usize) {
        self.0[index].is_skipped = true;
    }

    pub(super) fn is_skipped(&self, index: usize) -> bool {
        self.0[index].is_skipped
    }

    pub(super) fn has_run(&self, index: usize) -> bool {
        self.0[index].warm_up.is_some()
    }

    pub(super) fn estimate(&self, index: usize) -> Option<Duration> {
        self.0[index].estimate()
    }

    /// How many runs the candidate's next sample has, and how long they should take if that is known.
    pub(super) fn next_sample(&self, index: usize) -> (u32, Duration) {
        let Some(time) = self.0[index].fastest() else { return (1, Duration::ZERO) };
        let repeats =
            (SHORTEST_SAMPLE.as_nanos() / time.as_nanos().max(1)).clamp(1, MOST_REPEATS.into()) as u32;
        (repeats, self.0[index].estimate().unwrap_or_default().saturating_mul(repeats))
    }

    /// The best so far, and its score. Of two that are equal it is the earlier.
    fn leader(&self) -> Option<(usize, f64)> {
        let scores = self.0.iter().enumerate().filter_map(|(at, one)| Some((at, one.score(one.estimate()?))));
        scores.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub(super) fn winner(&self) -> Option<usize> {
        self.leader().map(|(index, _)| index)
    }

    /// The candidates that need another run, the most urgent first. Rounds are interleaved, so that a
    /// change in the device's speed falls on all alike. With none, the search is over.
    pub(super) fn wanted(&self) -> Vec<usize> {
        self.lacking(true)
    }

    fn lacking(&self, with_cheap: bool) -> Vec<usize> {
        let lead = self.leader().map_or(f64::INFINITY, |(_, score)| score);
        let is_within = |runner: &Runner, factor: f64| match runner.fastest() {
            _ if runner.is_skipped => false,
            Some(time) if !runner.samples.is_empty() => runner.score(time) <= lead * factor,
            _ => true,
        };
        let count = |factor| self.0.iter().filter(|runner| is_within(runner, factor)).count();
        let (in_the_race, close) = (count(HOPELESS), count(CLOSE));
        let needed = |runner: &Runner| match () {
            () if close > 1 && is_within(runner, CLOSE) => SAMPLES_IF_CLOSE,
            () if in_the_race > 1 && is_within(runner, HOPELESS) => SAMPLES,
            () => usize::from(!runner.is_skipped),
        };
        let plausible = count(PLAUSIBLE);
        let cheap = |at: usize| {
            let (runner, (repeats, time)) = (&self.0[at], self.next_sample(at));
            let runs = match () {
                () if close > 1 && is_within(runner, CLOSE) => CHEAP_RUNS[0],
                () if plausible > 1 && is_within(runner, PLAUSIBLE) => CHEAP_RUNS[1],
                () => 0,
            };
            (CHEAP_TIME.as_nanos() / time.as_nanos().max(1)).min((runs / repeats).into()) as usize
        };
        let needs = |at: usize| needed(&self.0[at]).max(if with_cheap { cheap(at) } else { 0 });
        let mut wanted: Vec<_> =
            (0..self.0.len()).filter(|&at| self.0[at].samples.len() < needs(at)).collect();
        wanted.sort_by_key(|&at| self.0[at].samples.len());
        wanted
    }

    /// Whether the leader can be trusted although there was no time for every sample.
    pub(super) fn is_good_enough(&self) -> bool {
        self.lacking(false).into_iter().all(|index| self.0[index].samples.len() >= SAMPLES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The winner, and each candidate's runs. `time` gives microseconds for a candidate and its run.
    fn race(margins: &[f64], mut time: impl FnMut(usize, usize) -> u64) -> (Option<usize>, Vec<usize>) {
        let (mut tally, mut runs) = (Timings::new(margins.iter().copied()), vec![0; margins.len()]);
        while let Some(&index) = tally.wanted().first() {
            tally.record(index, Duration::from_micros(time(index, runs[index])));
            runs[index] += 1;
        }
        (tally.winner(), runs)
    }

    #[test]
    fn a_slow_first_launch_does_not_count_and_a_hopeless_candidate_runs_only_twice() {
        let time = |index, run| [1000, if run == 0 { 900_000 } else { 700 }, 50_000][index];
        assert_eq!(race(&[0.0; 3], time), (Some(1), vec![9, 9, 2]));
    }

    #[test]
    fn interference_and_one_reading_that_is_too_low_do_not_change_the_winner() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let too_low = rng.usize(3..6);
            let time = |index, run| match (index, run) {
                (0, run) if run == too_low => 800,
                (_, run) if run % 3 == seed as usize % 3 => rng.u64(1100..9000),
                _ => [1060, 1000][index] + rng.u64(..20),
            };
            assert_eq!(race(&[0.0; 2], time).0, Some(1), "seed {seed}");
        }
    }

    #[test]
    fn a_cheap_candidate_survives_a_burst_of_interference_and_a_dear_one_is_not_run_more() {
        let time = |unit: u64| move |index, run| unit * [10, if run < 3 { 20 } else { 8 }][index];
        assert_eq!(race(&[0.0; 2], time(100)).0, Some(1));
        assert_eq!(race(&[0.0; 2], time(10_000)).1, [2, 2]);
    }

    #[test]
    fn a_candidate_with_a_margin_must_win_by_more_than_that() {
        for (plain, winner) in [(1000, 0), (1090, 0), (1110, 1)] {
            assert_eq!(race(&[0.0, 0.1], |index, _| [plain, 1000][index]).0, Some(winner));
        }
    }
}
