//! The CUDA backend: NVIDIA's driver API, loaded at run time.
//!
//! It works in each device's primary context, so its streams and memory are those of the runtime API
//! and of PyTorch. Neither the library nor a context is ever given back: the driver's threads and the
//! program's memory outlive any value of ours, and destroying a context would wait for the device.

mod context;
mod device;
mod driver;
#[cfg(all(test, feature = "header-check"))]
mod header_check;
mod symbols;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use self::device::CudaDevice;
use self::driver::Driver;
use crate::{Backend, Device, Result, host_function};

/// The backend named `cuda`. Its clones share the same devices.
#[derive(Clone)]
pub struct Cuda {
    driver: Arc<Driver>,
    /// A lock for each device, since opening one takes long and must not hold up another.
    devices: Arc<[Mutex<Option<Arc<CudaDevice>>>]>,
}

impl Cuda {
    /// Loads and initializes `libcuda.so.1`, which creates no context.
    ///
    /// With no driver or no device, the error is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn load() -> Result<Self> {
        Self::load_from("libcuda.so.1")
    }

    /// Like [`Self::load`], from a given file. The file's code is run, and trusted to be a CUDA driver.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        host_function::refuse_inside("cuInit")?;
        let driver = Arc::new(Driver::load(path.as_ref())?);
        Ok(Self { devices: (0..driver.device_count()).map(|_| Mutex::default()).collect(), driver })
    }
}

impl Backend for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn device_count(&self) -> usize {
        self.devices.len()
    }

    fn open(&self, ordinal: usize) -> Result<Arc<dyn Device>> {
        const CALL: &str = "cuDevicePrimaryCtxRetain";
        host_function::refuse_inside(CALL)?;
        self.driver.check_ordinal(CALL, ordinal)?;
        let mut slot = self.devices[ordinal].lock().unwrap_or_else(PoisonError::into_inner);
        let device = match &mut *slot {
            Some(device) => device,
            empty => empty.insert(Arc::new(CudaDevice::open(self.driver.clone(), ordinal)?)),
        };
        Ok(device.clone())
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuda").field("devices", &self.devices.len()).finish_non_exhaustive()
    }
}
