//! What a tuned choice costs to look up, and what a second process has left to do.

use std::hint::black_box;
use std::process::Command;
use std::time::Instant;

use clearway::tune::Operation;
use clearway::{Backend, Runtime, Stream};
use clearway_math::{Blas, Epilogue, Error, Gemm, Result};

const KEYS: usize = 1000;
const ROUNDS: usize = 201;
const FILE: &str = "TUNING_BENCH_FILE";

/// The median nanoseconds of a lookup, going round `keys`.
fn lookup(stream: &Stream, keys: &[impl Operation<Error = Error>]) -> Result<f64> {
    const CALLS: usize = 100_000;
    let round = || {
        let start = Instant::now();
        for key in keys.iter().cycle().take(CALLS) {
            black_box(stream.tune(black_box(key))?.algorithm());
        }
        Ok(start.elapsed().as_secs_f64() * 1e9 / CALLS as f64)
    };
    let mut times = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[ROUNDS / 2])
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let inherited = std::env::var_os(FILE);
    let file = inherited.clone().map_or_else(|| folder.path().join("tuning.jsonl"), Into::into);
    let device =
        Runtime::builder().backend(Backend::Host).tuning_file(Some(file.clone())).build()?.device(0)?;
    let (blas, stream, start) = (Blas::new(&device), device.new_stream()?, Instant::now());
    let gemms = (0..KEYS).map(|index| Gemm::new(32 + index / 32, 32 + index % 32, 33));
    let keys = gemms.map(|gemm| blas.operation::<f32>(&gemm, Epilogue::new())).collect::<Result<Vec<_>>>()?;
    for key in &keys {
        while stream.tune(key)?.is_provisional() {}
    }
    let (which, trials) =
        (if inherited.is_some() { "second" } else { "first" }, device.tuning_stats().trials);
    println!("{KEYS} products in the {which} process: {trials} trials, {:.1?}", start.elapsed());
    if inherited.is_some() {
        return Ok(());
    }
    assert!(Command::new(std::env::current_exe()?).env(FILE, &file).status()?.success());

    println!("a lookup, of one key: {:.1} ns", lookup(&stream, &keys[..1])?);
    println!("a lookup, among {KEYS} keys: {:.1} ns", lookup(&stream, &keys)?);
    let both = std::thread::scope(|scope| {
        let other = scope.spawn(|| lookup(&stream, &keys[..1]));
        lookup(&stream, &keys[..1]).and_then(|own| Ok(own.max(other.join().expect("no panic")?)))
    });
    println!("a lookup, of one key on two threads at once: {:.1} ns", both?);
    Ok(())
}
