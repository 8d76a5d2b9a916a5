//! The flight-recorder dumps and hang dumps of a job, through `check`.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};

fuzz_target!(|input: &[u8]| clearway_fuzz::check_job(input));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    clearway_fuzz::mutate(data, size, max_size, seed)
});
