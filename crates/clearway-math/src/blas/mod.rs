//! Matrix products. The policy is here, and `classic`, `lt` and `host` only translate.

mod classic;
mod element;
#[cfg(all(test, feature = "header-check"))]
mod header_check;
mod host;
mod lt;
mod padding;
mod shape;
mod status;
mod symbols;
mod tuning;

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use clearway::check::CallSite;
use clearway::interop::BlasWorkspace;
use clearway::{Buffer, Category, Device, Stream};
use clearway_driver::loader::Vendor;

use self::classic::Classic;
pub use self::element::Element;
pub(crate) use self::host::pool;
use self::lt::Lt;
use self::shape::Call;
pub use self::shape::{Activation, Epilogue, Gemm};
use crate::error::check_device;
use crate::handles::Demand;
use crate::{Error, Result};

/// Which of a GPU's two libraries computes a product that either can.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlasProvider {
    /// cuBLAS or hipBLAS.
    #[default]
    Blas,
    /// cuBLASLt or hipBLASLt. Where it is missing, or has no algorithm for a product, BLAS steps in.
    Lt,
}

/// Matrix products on one device. Any thread may use it, on any of the device's streams.
///
/// ```
/// use clearway_math::{Activation, Blas, Epilogue, Gemm};
///
/// let device = clearway::Device::open(0)?;
/// let (blas, stream) = (Blas::new(&device), device.new_stream()?);
/// let a = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// let b = stream.upload(&[1.0, 0.0, -1.0])?;
/// let mut c = stream.zeros(2)?;
///
/// blas.gemm(&stream, &Gemm::new(2, 1, 3), &a, &b, &mut c)?;
/// assert_eq!(stream.download(&c)?, [-2.0, -2.0]);
///
/// let bias = stream.upload(&[5.0])?;
/// let epilogue = Epilogue::new().bias(&bias).activation(Activation::Relu);
/// blas.matmul(&stream, &Gemm::new(2, 1, 3), &a, &b, &mut c, epilogue)?;
/// assert_eq!(stream.download(&c)?, [3.0, 3.0]);
/// # Ok::<(), clearway_math::Error>(())
/// ```
///
/// All values for one device share its handles, its workspaces and their size.
#[derive(Clone)]
pub struct Blas {
    device: Device,
    state: Arc<State>,
    provider: BlasProvider,
    is_tuned: bool,
}

/// No workspace can have this size.
const UNSET: u64 = u64::MAX;

struct State {
    vendor: Option<Vendor>,
    from_env: BlasWorkspace,
    /// The setter's size, or [`UNSET`].
    set_bytes: AtomicU64,
    warned: Once,
    classic: OnceLock<Result<Classic>>,
    lt: OnceLock<Result<Lt>>,
    /// The version of Lt, once it has listed candidates.
    lt_version: OnceLock<String>,
}

/// The size of the stream's workspace, and how much of it one library may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Share {
    whole_bytes: u64,
    bytes: u64,
}

fn warn(size: &BlasWorkspace) {
    for warning in &size.warnings {
        let _ = writeln!(std::io::stderr(), "clearway: warning: {warning}");
    }
}

impl Blas {
    /// The device's products. It loads no library and allocates nothing. The first one for a device reads
    /// the workspace variables, and prints their warnings on standard error.
    pub fn new(device: &Device) -> Self {
        let state = device.interop().state(|| State {
            vendor: device.interop().vendor(),
            from_env: BlasWorkspace::from_env(device),
            set_bytes: AtomicU64::new(UNSET),
            warned: Once::new(),
            classic: OnceLock::new(),
            lt: OnceLock::new(),
            lt_version: OnceLock::new(),
        });
        state.warned.call_once(|| warn(&state.from_env));
        Self { device: device.clone(), state, provider: BlasProvider::default(), is_tuned: false }
    }

    /// The same, with a preference for one library. The host has only one.
    #[must_use]
    pub fn prefer(self, provider: BlasProvider) -> Self {
        Self { provider, ..self }
    }

    /// The same, with each product done in the way that the [tuner](clearway::tune) finds fastest: by BLAS
    /// or one of Lt's algorithms, and padded to aligned sizes if that wins by 10%.
    ///
    /// The first product of each shape then **blocks** while it is tuned, for at most
    /// [`Builder::tuning_time`](clearway::Builder::tuning_time).
    #[must_use]
    pub fn tuned(self) -> Self {
        Self { is_tuned: true, ..self }
    }

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The size of each stream's workspace, and where it comes from.
    pub fn workspace(&self) -> BlasWorkspace {
        match self.state.set_bytes.load(Ordering::Relaxed) {
            UNSET => self.state.from_env.clone(),
            bytes => BlasWorkspace::from_setter(&self.device, bytes),
        }
    }

    /// Sets the size of the device's workspaces, for BLAS and Lt alike and whatever the variables say.
    /// It [clears](Device::clear_workspaces) those that exist.
    pub fn set_workspace_bytes(&self, bytes: u64) {
        self.state.set_bytes.store(bytes.min(UNSET - 1), Ordering::Relaxed);
        self.device.clear_workspaces();
        warn(&self.workspace());
    }

    /// Loads the libraries, and creates handles until `count` of each are free. That can **block** until
    /// the device is idle, and is counted in [`Device::library_waits`].
    ///
    /// A product that finds no free handle creates one itself, or fails if a capture is open. So call
    /// this before a capture, and before work that must not be waited for, with the number of threads
    /// that will make products at once. On ROCm, each busy stream and each live graph also holds a handle
    /// of each library that it uses, so count the streams, and call this before every capture.
    /// A [tuned](Self::tuned) value creates one more there, for the trials.
    ///
    /// A missing Lt is no error, and one that fails is an error only if it is [preferred](Self::prefer).
    /// Its handles are created either way, and on ROCm each takes about 25 MiB of the device.
    #[track_caller]
    pub fn warm_up(&self, count: usize) -> Result<()> {
        let _site = CallSite::enter();
        let Some(vendor) = self.state.vendor else { return Ok(()) };
        let demand = Demand { callers: count, has_trials: self.is_tuned && vendor == Vendor::Hip };
        self.classic(vendor)?.warm_up(&self.device, demand, self.shares()[0])?;
        // Otherwise only an epilogue needs Lt, and says what is wrong with it.
        match self.lt(vendor).map(|lt| lt.warm_up(&self.device, demand)) {
            Ok(outcome) if self.provider == BlasProvider::Lt => outcome,
            _ => Ok(()),
        }
    }

    /// Like [`Self::warm_up`], but it first waits at most `timeout` for the work that the device has now, and
    /// otherwise gives up with [`clearway::Error::Timeout`].
    #[track_caller]
    pub fn warm_up_timeout(&self, count: usize, timeout: Duration) -> Result<()> {
        if self.device.interop().vendor().is_some() {
            self.device.synchronize_timeout(timeout)?;
        }
        self.warm_up(count)
    }

    /// Gives up the device's free handles, which undoes every [warm-up](Self::warm_up), and returns their
    /// number. It never waits: they are destroyed in the background, once the device is idle.
    pub fn release_handles(&self) -> usize {
        let classic = self.state.classic.get().into_iter().flatten().map(Classic::release_handles);
        classic.chain(self.state.lt.get().into_iter().flatten().map(Lt::release_handles)).sum()
    }

    /// Queues a product, or a strided batch of them, on `stream`.
    ///
    /// It waits for nothing, unless it is [tuned](Self::tuned) or has to create a handle: see [`Self::warm_up`].
    /// A product that does not fit its buffers is an error, and nothing is queued.
    #[track_caller]
    pub fn gemm<T: Element>(
        &self,
        stream: &Stream,
        gemm: &Gemm,
        a: &Buffer<T>,
        b: &Buffer<T>,
        c: &mut Buffer<T>,
    ) -> Result<()> {
        self.matmul(stream, gemm, a, b, c, Epilogue::new())
    }

    /// Like [`Self::gemm`], with an epilogue. On a GPU that takes Lt, whatever the preference, and is
    /// [`Error::Unsupported`] where Lt has no algorithm for it.
    #[track_caller]
    pub fn matmul<T: Element>(
        &self,
        stream: &Stream,
        gemm: &Gemm,
        a: &Buffer<T>,
        b: &Buffer<T>,
        c: &mut Buffer<T>,
        epilogue: Epilogue<'_, T>,
    ) -> Result<()> {
        let _site = CallSite::enter();
        let owners =
            [("the stream", stream.device()), ("A", a.device()), ("B", b.device()), ("C", c.device())];
        let bias_owner = epilogue.bias.map(|bias| ("the bias", bias.device()));
        for (what, owner) in owners.into_iter().chain(bias_owner) {
            check_device(&self.device, "product", what, owner)?;
        }
        let product = gemm.check([a.len(), b.len(), c.len()])?;
        if let Some(bias) = epilogue.bias.filter(|bias| bias.len() != product.n) {
            return Err(Error::InvalidArgument(format!(
                "the bias has {} elements, but C has {} columns: give one for each",
                bias.len(),
                product.n
            )));
        }
        if product.m == 0 || product.n == 0 || product.batch == 0 {
            return Ok(());
        }
        if product.k > 0 && product.alpha != 0.0 {
            let call = &mut Call { product, a, b, c, epilogue };
            return if self.is_tuned { self.queue_tuned(stream, call) } else { self.queue(stream, call) };
        }
        // The libraries differ on an empty sum, so it becomes a product of zeros.
        let zeros = stream.in_category(Category::Workspace).zeros(product.m.max(product.n))?;
        self.queue(stream, &mut Call { product: product.of_vectors(), a: &zeros, b: &zeros, c, epilogue })
    }

    fn queue<T: Element>(&self, stream: &Stream, call: &mut Call<'_, T>) -> Result<()> {
        let [blas, lt] = self.shares();
        let Some(vendor) = self.state.vendor else { return host::queue(stream, call, blas) };
        let is_plain = call.epilogue.is_empty();
        if !is_plain || self.provider == BlasProvider::Lt {
            match self.lt(vendor).and_then(|library| library.queue(stream, call, lt, None)) {
                Err(Error::Unsupported(_)) if is_plain => {}
                outcome => return outcome,
            }
        }
        self.classic(vendor)?.queue(stream, call, blas)
    }

    /// BLAS's, and Lt's.
    #[inline]
    fn shares(&self) -> [Share; 2] {
        let sizes = match self.state.set_bytes.load(Ordering::Relaxed) {
            UNSET => [self.state.from_env.blas_bytes, self.state.from_env.lt_bytes],
            bytes => [bytes; 2],
        };
        sizes.map(|bytes| Share { whole_bytes: sizes[0].max(sizes[1]), bytes })
    }

    fn classic(&self, vendor: Vendor) -> Result<&Classic> {
        self.state.classic.get_or_init(|| Classic::load(&self.device, vendor)).as_ref().map_err(Error::clone)
    }

    fn lt(&self, vendor: Vendor) -> Result<&Lt> {
        self.state.lt.get_or_init(|| Lt::load(&self.device, vendor)).as_ref().map_err(Error::clone)
    }
}

impl std::fmt::Debug for Blas {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Blas({:?} on {})", self.provider, self.device.name())
    }
}
