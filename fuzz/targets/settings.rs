//! Lines of `NAME=value`: Clearway's variables, and the syntax of `PYTORCH_ALLOC_CONF`.

#![no_main]

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use clearway::{Builder, Error};
use clearway_fuzz::assert_printable;
use clearway_trace::PyTorchOptions;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

/// The C library keeps every value that was ever set, so other names are not worth their memory.
static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let own = Builder::default().settings().into_iter().map(|setting| setting.name);
    own.chain(["PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"]).collect()
});

fuzz_target!(|input: &[u8]| {
    // SAFETY: no other thread of this process uses the environment.
    NAMES.iter().for_each(|name| unsafe { env::remove_var(name) });
    for line in input.split(|&byte| byte == b'\n' || byte == 0) {
        let value_of = |name: &str| line.strip_prefix(name.as_bytes())?.strip_prefix(b"=");
        if let Some(value) = value_of("PYTORCH_ALLOC_CONF") {
            read_options(&String::from_utf8_lossy(value));
        } else if let Some((name, value)) = NAMES.iter().find_map(|name| Some((name, value_of(name)?))) {
            // SAFETY: as above.
            unsafe { env::set_var(name, OsStr::from_bytes(value)) };
        }
    }
    match Builder::from_env() {
        Ok(builder) => drop(builder.settings()),
        Err(error @ Error::Setting { name, .. }) => {
            assert!(env::var_os(name).is_some() && error.to_string().contains(name), "{error}");
        }
        Err(error) => panic!("this names no variable: {error}"),
    }
});
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    clearway_fuzz::mutate(data, size, max_size, seed)
});

fn read_options(text: &str) {
    match PyTorchOptions::default().with(text) {
        Ok(options) => assert_eq!(PyTorchOptions::default().with(&options.to_string()), Ok(options)),
        Err(error) => assert_printable(&error),
    }
}
