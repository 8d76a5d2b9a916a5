//! What `clearway._memory` calls, on the runtime behind the C ABI.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clearway::{Budget, Tracked, Usage};
use clearway_ffi::open;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Current and peak bytes: in all, by category and by scope.
type Figures = ((u64, u64), BTreeMap<&'static str, (u64, u64)>, BTreeMap<String, (u64, u64)>);

fn raise(error: clearway::Error) -> PyErr {
    PyRuntimeError::new_err(format!("Clearway: {error}"))
}

fn figures(seen: &Tracked) -> Figures {
    let pair = |usage: &Usage| (usage.current_bytes, usage.peak_bytes);
    (
        pair(&seen.total),
        seen.categories.iter().map(|(category, usage)| (category.name(), pair(usage))).collect(),
        seen.scopes.iter().map(|(name, usage)| (name.clone(), pair(usage))).collect(),
    )
}

/// The budget of one of PyTorch's streams.
#[pyfunction]
pub(crate) fn budget(python: Python<'_>, device: u32, stream: usize) -> PyResult<[u64; 7]> {
    // SAFETY: the handle is that of PyTorch's current stream, which outlives this call.
    let read =
        || unsafe { open(device)?.adopt_stream(std::ptr::with_exposed_provenance_mut(stream)) }?.budget();
    let Budget {
        allocatable_bytes,
        releasable_bytes,
        pending_bytes,
        driver_free_bytes,
        outside_bytes,
        reserved_bytes,
        total_bytes,
        ..
    } = python.detach(read).map_err(raise)?;
    Ok([
        allocatable_bytes,
        releasable_bytes,
        pending_bytes,
        driver_free_bytes,
        outside_bytes,
        reserved_bytes,
        total_bytes,
    ])
}

/// The released and the pending bytes. It waits in slices, between which a signal can end it.
#[pyfunction]
pub(crate) fn trim(python: Python<'_>, device: u32, seconds: f64) -> PyResult<(u64, u64)> {
    let (device, start) = (open(device).map_err(raise)?, Instant::now());
    let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    let released = || device.stats().reserved_bytes.all.removed;
    let before = released();
    let mut pending = python.detach(|| device.trim()).map_err(raise)?.pending_bytes;
    while let Some(left) = timeout.checked_sub(start.elapsed()) {
        let slice = left.min(Duration::from_millis(100));
        pending = python.detach(|| device.trim_timeout(slice)).map_err(raise)?.pending_bytes;
        python.check_signals()?;
        if pending == 0 {
            break;
        }
    }
    python.detach(clearway_ffi::reclaim).map_err(raise)?;
    Ok((released().saturating_sub(before), pending))
}

#[pyfunction]
pub(crate) fn track_every_device() {
    clearway_ffi::track_every_device();
}

/// Each device's ordinal and figures.
#[pyfunction]
pub(crate) fn tracked_devices() -> Vec<(usize, Figures)> {
    clearway_ffi::tracked_devices().iter().map(|(device, seen)| (device.ordinal(), figures(seen))).collect()
}

/// It is zero for a device that Clearway does not use.
#[pyfunction]
pub(crate) fn blocked_releases(device: usize) -> u64 {
    let mut devices = clearway_ffi::runtime().into_iter().flat_map(clearway::Runtime::devices_in_use);
    devices.find(|each| each.ordinal() == device).map_or(0, |device| device.stats().blocked_releases)
}

#[pyfunction]
pub(crate) fn deferred_flushes() -> u64 {
    clearway_ffi::deferred_flushes()
}

/// A tracker, and after its end what it had seen.
#[pyclass]
#[derive(Debug)]
pub(crate) struct Tracker(Result<clearway::Tracker, Tracked>);

#[pymethods]
impl Tracker {
    #[new]
    fn new(device: u32) -> PyResult<Self> {
        Ok(Self(Ok(open(device).map_err(raise)?.track())))
    }

    fn report(&self) -> Figures {
        figures(&self.0.as_ref().map_or_else(Tracked::clone, clearway::Tracker::report))
    }

    fn stop(&mut self) {
        // In a forked child its locks may be held by threads that are gone.
        let is_usable = clearway_ffi::runtime().is_ok();
        if let Ok(tracker) = &self.0 {
            let seen = if is_usable { tracker.report() } else { Tracked::default() };
            let ended = std::mem::replace(&mut self.0, Err(seen));
            if !is_usable {
                std::mem::forget(ended);
            }
        }
    }
}

#[pyclass(unsendable)]
#[derive(Debug)]
pub(crate) struct Scope(Option<clearway::Scope>);

#[pymethods]
impl Scope {
    #[new]
    fn new(name: &str) -> Self {
        Self(Some(clearway::Scope::open(name)))
    }

    fn close(&mut self) {
        drop(self.0.take());
    }
}
