//! `clearway._native`: the C ABI and the command line in one library.
//!
//! It is the package's only library, since a second would hold a second allocator.

// Naming the crate links it, which exports its functions.
use clearway_ffi as _;

#[cfg(feature = "python")]
mod driver;
#[cfg(feature = "python")]
mod memory;
#[cfg(feature = "python")]
mod watch;

#[cfg(feature = "python")]
#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::driver::{Driver, DriverError, cuda_has_fences};

    #[pymodule_export]
    use crate::memory::{
        Scope, Tracker, blocked_releases, budget, deferred_flushes, track_every_device, tracked_devices, trim,
    };

    #[pymodule_export]
    use crate::watch::{GilWatch, main_thread_has_run, write_hang_dump};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The shared library of the stand-in GPU.
    #[pyfunction]
    fn null_gpu() -> &'static [u8] {
        include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"))
    }

    /// Runs the command line, and returns its exit status.
    #[pyfunction]
    fn main(python: Python<'_>, arguments: Vec<OsString>) -> u8 {
        python.detach(|| clearway_cli::main(arguments))
    }

    /// The settings that the package acts on. Times are in seconds.
    #[pyclass(frozen, get_all)]
    struct Settings {
        wants_segments: bool,
        context_events: bool,
        empty_cache_wait: Option<f64>,
        tuning_wait: f64,
        fixes_only: bool,
        report: bool,
        watch: Option<f64>,
    }

    #[pymethods]
    impl Settings {
        /// Reads the variables. It loads no driver.
        #[new]
        fn new() -> PyResult<Self> {
            let builder =
                clearway::Builder::from_env().map_err(|error| PyValueError::new_err(error.to_string()))?;
            let values = builder.values();
            Ok(Self {
                wants_segments: values.memory_mode == Some(clearway::MemoryMode::Segment),
                context_events: values.context_events,
                empty_cache_wait: values.empty_cache_wait.map(|time| time.as_secs_f64()),
                tuning_wait: values.tuning_wait.as_secs_f64(),
                fixes_only: values.fixes_only,
                report: values.report,
                watch: values.watch.map(|time| time.as_secs_f64()),
            })
        }
    }
}
