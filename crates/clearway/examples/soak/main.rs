//! A long, mixed load on nearly full host devices. It fails if a byte is wrong, or if anything keeps growing.
//!
//! `cargo run --release --example soak -- [OPERATIONS [SEED]]`, with 100 million operations by default.

mod gauges;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use clearway::{Result, Runtime};
use clearway_driver::host::{Host, HostConfig};

use gauges::Reading;
use worker::{Tally, Worker};

const THREADS: u64 = 8;
const DEVICES: usize = 4;
const CAPACITY: u64 = 512 << 20;
/// What the live blocks take of each device. Pending blocks and each stream's part-used pages take the rest.
const FILL: f64 = 0.6;
const STAGES: u64 = 12;
const PATIENCE: Duration = Duration::from_secs(60);

/// Returns the names of what has not levelled off.
fn soak(operations: u64, seed: u64) -> Result<Vec<&'static str>> {
    let config = HostConfig { devices: DEVICES, capacity_bytes: Some(CAPACITY), seed: None, queues: None };
    let host = Host::new(config).expect("host devices");
    let runtime =
        Runtime::builder().driver(Arc::new(host.clone())).oom_wait(PATIENCE).tuning_file(None).build()?;
    let (tally, share) = (Arc::new(Tally::default()), (CAPACITY as f64 * FILL) as u64 / THREADS);
    let mut workers = (0..THREADS)
        .map(|index| Worker::new(&runtime, seed * THREADS + index, share, tally.clone()))
        .collect::<Result<Vec<_>>>()?;

    let (start, mut readings) = (Instant::now(), Vec::new());
    println!("{:>11} {:>8} {}", "operations", "seconds", Reading::heading());
    for stage in 1..=STAGES {
        let until = operations * stage / STAGES;
        while tally.operations.load(Relaxed) < until {
            // Each thread ends after a shift, and a new one inherits its streams and blocks.
            std::thread::scope(|scope| {
                let shifts: Vec<_> =
                    workers.iter_mut().map(|one| scope.spawn(move || one.shift(until))).collect();
                shifts.into_iter().try_for_each(|shift| shift.join().expect("no worker panics"))
            })?;
        }
        for device in runtime.devices_in_use() {
            device.synchronize_timeout(PATIENCE)?;
            assert_eq!(device.check_invariants(), Ok(()));
        }
        assert_eq!(tally.wrong_words.load(Relaxed), 0, "words that were overwritten");
        let reading = Reading::take(&host, DEVICES);
        println!("{:>11} {:>8.1} {reading}", tally.operations.load(Relaxed), start.elapsed().as_secs_f64());
        readings.push(reading);
    }

    workers.into_iter().try_for_each(Worker::finish)?;
    for device in runtime.devices_in_use() {
        device.synchronize_timeout(PATIENCE)?;
        let (stats, peak) = (device.stats(), host.counters(device.ordinal()).peak_bytes_in_use);
        println!(
            "{}: {:.0}% full at the peak, {} waits for memory",
            device.name(),
            peak as f64 * 100.0 / CAPACITY as f64,
            stats.waits
        );
        assert!(peak >= CAPACITY / 10 * 9, "the load did not come near the capacity");
        let is_empty =
            || device.trim_timeout(PATIENCE).is_ok() && host.counters(device.ordinal()).bytes_in_use == 0;
        clearway_testkit::eventually("the driver has all memory back", is_empty);
        assert_eq!(host.counters(device.ordinal()).misuses, 0);
    }
    // A slow leak hides in the gauges' noise, but not from an exact count.
    drop(runtime);
    let handles = || {
        let counters = (0..DEVICES).map(|device| host.counters(device));
        counters
            .map(|live| live.live_streams + live.live_events + live.live_graphs + live.live_mappings)
            .sum::<u64>()
    };
    clearway_testkit::eventually("the driver has every handle back", || handles() == 0);
    println!("{tally:#?}");
    assert_eq!(tally.wrong_words.load(Relaxed), 0, "words that were overwritten");
    assert!(
        [&tally.checked_blocks, &tally.captures, &tally.tunings, &tally.trims]
            .iter()
            .all(|count| count.load(Relaxed) > 0)
    );
    Ok(gauges::still_growing(&readings))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |text| text.parse());
    match &soak(argument(1, 100_000_000)?, argument(2, 1)?)?[..] {
        [] => Ok(()),
        growing => Err(format!("still growing: {}", growing.join(", ")).into()),
    }
}

#[test]
fn a_short_soak_corrupts_nothing_and_levels_off() {
    assert_eq!(soak(2_000_000, 1).unwrap(), [""; 0]);
}
