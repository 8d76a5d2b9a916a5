//! 2-D convolutions and their gradients, through cuDNN, MIOpen or the host's own kernels.
//!
//! ```
//! use clearway_math::conv::{Conv2d, Convolver, Pass};
//!
//! # let runtime = clearway::Runtime::builder().tuning_file(None).build()?;
//! # let device = runtime.device(0)?;
//! let (convolver, stream) = (Convolver::new(&device), device.new_stream()?);
//! let conv = Conv2d::new([1, 1, 3, 3], [1, 1, 2, 2]);
//! let input = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0])?;
//! let filter = stream.upload(&[1.0, 0.0, 0.0, 1.0])?;
//! let mut output = stream.zeros(conv.output()?.iter().product())?;
//!
//! convolver.forward(&stream, &conv, &input, &filter, &mut output)?;
//! assert_eq!(stream.download(&output)?, [6.0, 8.0, 12.0, 14.0]);
//!
//! // That used the tuner's choice. Any other algorithm can be forced.
//! for algorithm in convolver.algorithms::<f32>(&stream, &conv, Pass::Forward)? {
//!     convolver.run(&stream, &algorithm, &input, &filter, &mut output)?;
//! }
//! # Ok::<(), clearway_math::Error>(())
//! ```
//!
#![doc = include_str!("overview.md")]

mod algorithm;
mod cudnn;
mod element;
mod gpu;
#[cfg(all(test, feature = "header-check"))]
mod header_check;
mod host;
mod miopen;
mod shape;
mod symbols;
mod tuning;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clearway::check::CallSite;
use clearway::{Buffer, Device, Stream};
use clearway_driver::loader::Vendor;

pub use self::algorithm::Algorithm;
use self::cudnn::Cudnn;
pub use self::element::Element;
use self::miopen::Miopen;
use self::shape::Problem;
pub use self::shape::{Conv2d, Layout, Pass};
pub use self::tuning::Key;
use crate::error::check_device;
use crate::handles::Demand;
use crate::{Error, Result};

/// The two tensors that a pass reads, and the one that it writes.
type Operands<'a, T> = (&'a Buffer<T>, &'a Buffer<T>, &'a mut Buffer<T>);

/// Convolutions on one device. Any thread may use it, on any of the device's streams.
///
/// Each buffer has exactly its tensor's elements, and a result replaces what its buffer held. A call whose
/// arguments do not agree is an error, and queues nothing. All values for one device share its handles.
#[derive(Clone)]
pub struct Convolver {
    device: Device,
    library: Arc<OnceLock<Result<Engine>>>,
}

enum Engine {
    Host,
    Cudnn(Box<Cudnn>),
    Miopen(Box<Miopen>),
}

impl Convolver {
    /// The device's convolutions. It loads no library and allocates nothing.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), library: device.interop().state(OnceLock::new) }
    }

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Loads the library, and creates handles until `count` are free for callers, and one for the tuner. That
    /// can **block** until the device is idle, and is counted in [`Device::library_waits`].
    ///
    /// A call that finds no free handle creates one itself, or fails if a capture is open. So call this
    /// before a capture, and before work that must not be waited for, with the number of threads that will
    /// convolve at once.
    ///
    /// On ROCm, each busy stream and each live graph also holds a handle, and each handle loads kernels of its
    /// own. This loads those of every convolution that has run so far, so call it before every capture.
    #[track_caller]
    pub fn warm_up(&self, count: usize) -> Result<()> {
        let _site = CallSite::enter();
        let demand = Demand { callers: count, has_trials: true };
        match self.engine()? {
            Engine::Host => Ok(()),
            Engine::Cudnn(cudnn) => cudnn.warm_up(&self.device, demand),
            Engine::Miopen(miopen) => miopen.warm_up(&self.device, demand),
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
        match self.library.get() {
            Some(Ok(Engine::Cudnn(cudnn))) => cudnn.release_handles(),
            Some(Ok(Engine::Miopen(miopen))) => miopen.release_handles(),
            _ => 0,
        }
    }

    /// Queues the convolution of `input` with `filter`, by the algorithm that the tuner chooses.
    ///
    /// For a new shape this **blocks** while the tuner [searches](Stream::tune). Otherwise it waits for
    /// nothing, unless it needs a handle or a kernel that is not [ready](Self::warm_up).
    #[track_caller]
    pub fn forward<T: Element>(
        &self,
        stream: &Stream,
        conv: &Conv2d,
        input: &Buffer<T>,
        filter: &Buffer<T>,
        output: &mut Buffer<T>,
    ) -> Result<()> {
        let _site = CallSite::enter();
        self.tuned(stream, &Key::new(conv, Pass::Forward)?, (input, filter, output))
    }

    /// Queues the gradient of the input, which is also a transposed convolution. It **blocks** only as
    /// [`Self::forward`] does.
    #[track_caller]
    pub fn backward_data<T: Element>(
        &self,
        stream: &Stream,
        conv: &Conv2d,
        output_gradient: &Buffer<T>,
        filter: &Buffer<T>,
        input_gradient: &mut Buffer<T>,
    ) -> Result<()> {
        let _site = CallSite::enter();
        self.tuned(stream, &Key::new(conv, Pass::BackwardData)?, (output_gradient, filter, input_gradient))
    }

    /// Queues the gradient of the filter. It **blocks** only as [`Self::forward`] does.
    #[track_caller]
    pub fn backward_filter<T: Element>(
        &self,
        stream: &Stream,
        conv: &Conv2d,
        input: &Buffer<T>,
        output_gradient: &Buffer<T>,
        filter_gradient: &mut Buffer<T>,
    ) -> Result<()> {
        let _site = CallSite::enter();
        self.tuned(stream, &Key::new(conv, Pass::BackwardFilter)?, (input, output_gradient, filter_gradient))
    }

    /// Every algorithm that the device has for a pass, the likeliest to be fastest first, whatever the
    /// tuner's settings. It times and queues nothing, and waits only if it needs a [handle](Self::warm_up).
    #[track_caller]
    pub fn algorithms<T: Element>(
        &self,
        stream: &Stream,
        conv: &Conv2d,
        pass: Pass,
    ) -> Result<Vec<Algorithm>> {
        let _site = CallSite::enter();
        self.check_device("the stream", stream.device())?;
        self.list(stream, &Problem::new(conv, pass, T::KIND)?)
    }

    /// Queues the pass that `algorithm` was [listed](Self::algorithms) or [chosen](Key) for, with no tuning.
    /// The buffers come in the order that the pass's own method takes them.
    #[track_caller]
    pub fn run<T: Element>(
        &self,
        stream: &Stream,
        algorithm: &Algorithm,
        first: &Buffer<T>,
        second: &Buffer<T>,
        result: &mut Buffer<T>,
    ) -> Result<()> {
        let _site = CallSite::enter();
        let (problem, operands) = (&algorithm.problem, (first, second, result));
        if algorithm.vendor != self.device.interop().vendor() || problem.kind != T::KIND {
            return Err(Error::InvalidArgument(format!(
                "{} was listed for {problem} on {}, not for {} on {}: list the algorithms again",
                algorithm.name(),
                algorithm.vendor.map_or("the host", |vendor| vendor.pick(&["CUDA", "ROCm"])),
                T::KIND.name(),
                self.device.name()
            )));
        }
        self.check(stream, problem, &operands)?;
        self.queue(stream, algorithm, operands)
    }

    fn tuned<T: Element>(&self, stream: &Stream, key: &Key<T>, operands: Operands<'_, T>) -> Result<()> {
        self.check(stream, &key.problem, &operands)?;
        self.queue(stream, stream.tune(key)?.algorithm(), operands)
    }

    fn check<T: Element>(
        &self,
        stream: &Stream,
        problem: &Problem,
        (a, b, c): &Operands<'_, T>,
    ) -> Result<()> {
        self.check_device("the stream", stream.device())?;
        let names = match problem.pass {
            Pass::Forward => ["the input", "the filter", "the output"],
            Pass::BackwardData => ["the output's gradient", "the filter", "the input's gradient"],
            Pass::BackwardFilter => ["the input", "the output's gradient", "the filter's gradient"],
        };
        for ((name, buffer), tensor) in
            names.into_iter().zip([*a, *b, *c]).zip(problem.operands(problem.tensors()))
        {
            self.check_device(name, buffer.device())?;
            if buffer.len() != tensor.len() {
                return Err(Error::InvalidArgument(format!(
                    "{name} has {} elements, but is {:?} in {problem}: give a buffer of {}",
                    buffer.len(),
                    tensor.sizes,
                    tensor.len()
                )));
            }
        }
        Ok(())
    }

    fn check_device(&self, what: &str, owner: &Device) -> Result<()> {
        check_device(&self.device, "convolution", what, owner)
    }

    fn list(&self, stream: &Stream, problem: &Problem) -> Result<Vec<Algorithm>> {
        // The libraries refuse a size of 0.
        let mut algorithms = match self.engine()? {
            _ if problem.is_empty() => vec![Algorithm::new(problem, 0, "empty", 0, true)],
            Engine::Host => host::algorithms(problem),
            Engine::Cudnn(cudnn) => cudnn.algorithms(stream, problem)?,
            Engine::Miopen(miopen) => miopen.algorithms(stream, problem)?,
        };
        if algorithms.is_empty() {
            return Err(Error::Unsupported(format!(
                "{} has no algorithm for {problem} on {}: try another element type or the other layout",
                self.version()?,
                self.device.name()
            )));
        }
        algorithms.iter_mut().for_each(|algorithm| algorithm.vendor = self.device.interop().vendor());
        Ok(algorithms)
    }

    /// The algorithm is this kind of device's, and the operands have been checked against it.
    fn queue<T: Element>(
        &self,
        stream: &Stream,
        algorithm: &Algorithm,
        operands: Operands<'_, T>,
    ) -> Result<()> {
        match self.engine()? {
            _ if algorithm.problem.is_empty() => Ok(stream.fill_bytes(operands.2, 0)?),
            Engine::Host => host::queue(stream, algorithm, operands),
            Engine::Cudnn(cudnn) => cudnn.queue(stream, algorithm, operands),
            Engine::Miopen(miopen) => miopen.queue(stream, algorithm, operands),
        }
    }

    fn version(&self) -> Result<String> {
        Ok(match self.engine()? {
            Engine::Host => host::version(),
            Engine::Cudnn(cudnn) => cudnn.version.clone(),
            Engine::Miopen(miopen) => miopen.version.clone(),
        })
    }

    fn engine(&self) -> Result<&Engine> {
        let load = || match self.device.interop().vendor() {
            None => Ok(Engine::Host),
            Some(Vendor::Cuda) => Cudnn::load(&self.device).map(Box::new).map(Engine::Cudnn),
            Some(Vendor::Hip) => Miopen::load(&self.device).map(Box::new).map(Engine::Miopen),
        };
        let known = match self.library.get() {
            Some(known) => known,
            None => match load() {
                // Unlike a library that is missing, this may pass.
                Err(error @ (Error::Library(_) | Error::Runtime(_))) => return Err(error),
                loaded => self.library.get_or_init(|| loaded),
            },
        };
        known.as_ref().map_err(Error::clone)
    }
}

impl std::fmt::Debug for Convolver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Convolver({})", self.device.name())
    }
}
