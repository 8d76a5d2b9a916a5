//! The few driver calls that the fixes need, and that PyTorch does not offer. None holds the GIL.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use clearway_driver::cuda::Cuda;
use clearway_driver::hip::Hip;
use clearway_driver::{Backend, ErrorKind, RawEvent, StreamOrdering};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(
    clearway,
    DriverError,
    PyException,
    "The driver could not be loaded, or refused a call."
);

fn detached<T: Send>(
    python: Python<'_>,
    call: impl FnOnce() -> clearway_driver::Result<T> + Send,
) -> PyResult<T> {
    python.detach(call).map_err(|error| DriverError::new_err(error.to_string()))
}

/// Whether CUDA's driver has an event over a whole device. Asking does not start it.
#[pyfunction]
pub(crate) fn cuda_has_fences() -> bool {
    Cuda::has_device_events()
}

/// Its streams and events are kept for the life of the process.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Driver {
    backend: Box<dyn Backend>,
    /// Each device's latest fence.
    fences: Mutex<HashMap<usize, RawEvent>>,
}

impl Driver {
    fn fence(&self, device: usize) -> Option<RawEvent> {
        self.fences.lock().unwrap_or_else(PoisonError::into_inner).get(&device).copied()
    }
}

#[pymethods]
impl Driver {
    #[new]
    fn new(python: Python<'_>, is_hip: bool) -> PyResult<Self> {
        let load =
            || Ok(if is_hip { Box::new(Hip::load()?) as Box<dyn Backend> } else { Box::new(Cuda::load()?) });
        Ok(Self { backend: detached(python, load)?, fences: Mutex::default() })
    }

    /// A new stream that has no implicit order with the default one.
    fn create_stream(&self, python: Python<'_>, device: usize) -> PyResult<usize> {
        detached(python, || Ok(self.backend.open(device)?.create_stream(StreamOrdering::NonBlocking, 0)?.0))
    }

    /// Calls `work`, whose queries and frees then do not invalidate captures on other devices.
    fn relaxed<'py>(&self, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let mut outcome = None;
        self.backend.while_relaxed(&mut || outcome = Some(work.call0()));
        outcome.unwrap_or_else(|| unreachable!("a backend calls the work"))
    }

    /// Marks the work of all the device's streams. Returns `false` if the driver cannot, as before CUDA 12.5.
    fn record_fence(&self, python: Python<'_>, device: usize) -> PyResult<bool> {
        detached(python, || {
            let open = self.backend.open(device)?;
            if !open.info().has_device_events {
                return Ok(false);
            }
            let event = self.fence(device).map_or_else(|| open.create_event(false), Ok)?;
            self.fences.lock().unwrap_or_else(PoisonError::into_inner).insert(device, event);
            // SAFETY: the event is this device's, and is never destroyed.
            match unsafe { open.record_device_event(event) } {
                Err(error) if error.kind == ErrorKind::Unsupported => Ok(false),
                other => other.map(|()| true),
            }
        })
    }

    /// Whether the device's latest fence has passed, if it has one.
    fn has_passed_fence(&self, python: Python<'_>, device: usize) -> PyResult<bool> {
        let Some(event) = self.fence(device) else { return Ok(true) };
        // SAFETY: the event is this device's, and is never destroyed.
        detached(python, || unsafe { self.backend.open(device)?.query_event(event) })
    }
}
