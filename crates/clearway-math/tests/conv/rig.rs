//! A device with its convolutions, and the library's own view of it.

use clearway::tune::Mode;
use clearway::{Backend, Buffer, Builder, Category, Device, Runtime, Stream};
use clearway_math::Result;
use clearway_math::conv::{Algorithm, Conv2d, Convolver, Key, Pass};
use clearway_testkit::{DnnStandIn, Gate, PATIENCE, StandIn, Switches};

pub(crate) const GPUS: [Backend; 2] = [Backend::Cuda, Backend::Hip];
pub(crate) const BACKENDS: [Backend; 3] = [Backend::Host, Backend::Cuda, Backend::Hip];
pub(crate) const PASSES: [Pass; 3] = [Pass::Forward, Pass::BackwardData, Pass::BackwardFilter];

pub(crate) struct Rig {
    pub backend: Backend,
    pub device: Device,
    pub stream: Stream,
    pub convolver: Convolver,
    vendor: Option<(StandIn, DnnStandIn)>,
}

impl Rig {
    pub(crate) fn library(&self) -> &DnnStandIn {
        &self.vendor.as_ref().unwrap().1
    }

    pub(crate) fn counter(&self, name: &str) -> u64 {
        self.library().counter(name)
    }

    pub(crate) fn workspace_bytes(&self) -> u64 {
        self.device.ledger().unwrap().categories.get(&Category::Workspace).copied().unwrap_or(0)
    }

    /// The calls that were counted as waits, with their counts.
    pub(crate) fn waits(&self) -> Vec<(&'static str, u64)> {
        self.device.library_waits().iter().map(|wait| (wait.call, wait.count)).collect()
    }
}

/// Runs a test on each backend, and then checks what must hold after any. It takes the second device, so
/// that a call that fails to select it shows.
pub(crate) fn on_with(backends: &[Backend], set_up: impl Fn(Builder) -> Builder, test: impl Fn(&Rig)) {
    for &backend in backends {
        println!("on {backend:?}");
        // A gate then holds only the stream that it is on.
        let switches = Switches { shared_queues: false, ..Switches::default() };
        let vendor = (backend != Backend::Host).then(|| {
            let driver =
                if backend == Backend::Cuda { StandIn::with(switches) } else { StandIn::hip_with(switches) };
            let library = DnnStandIn::new(&driver);
            (driver, library)
        });
        let builder = match &vendor {
            Some((driver, _)) => Runtime::builder().driver(driver.backend()),
            None => Runtime::builder().backend(Backend::Host).host_devices(2),
        };
        let builder = builder.oom_wait(PATIENCE).tuning_file(None).tuning_time(PATIENCE);
        let device = set_up(builder).build().unwrap().device(1).unwrap();
        if let Some((_, library)) = &vendor {
            // SAFETY: the stand-in has the interface of its vendor's library, and the other is never loaded.
            ["cuDNN", "MIOpen"]
                .into_iter()
                .for_each(|name| unsafe { device.interop().use_library_file(name, library.path()) });
        }
        let (stream, convolver) = (device.new_stream().unwrap(), Convolver::new(&device));
        let rig = Rig { backend, device, stream, convolver, vendor };
        test(&rig);
        assert_eq!(rig.device.check_invariants(), Ok(()));
        if let Some((driver, library)) = &rig.vendor {
            let counts = (
                library.counter("misuses"),
                driver.counter(1, "misuses"),
                library.counter("live_descriptors"),
            );
            assert_eq!(counts, (0, 0, 0), "misuses of the library and of the driver, and leaked descriptors");
        }
    }
}

pub(crate) fn searching(backends: &[Backend], test: impl Fn(&Rig)) {
    on_with(backends, |builder| builder.tuning(Mode::Search), test);
}

/// With no search.
pub(crate) fn on(backends: &[Backend], test: impl Fn(&Rig)) {
    on_with(backends, |builder| builder.tuning(Mode::Heuristic), test);
}

/// Holds all later work on the stream until the gate opens.
pub(crate) fn hold(stream: &Stream) -> Gate {
    let gate = Gate::new();
    let wait = gate.host_function();
    stream.run((), move |()| wait()).unwrap();
    gate
}

/// A small forward pass whose operands all hold one value.
pub(crate) struct Layer {
    pub input: Buffer<f32>,
    pub filter: Buffer<f32>,
    pub output: Buffer<f32>,
    value: f32,
}

impl Layer {
    pub(crate) fn conv() -> Conv2d {
        Conv2d::new([2, 3, 8, 8], [4, 3, 3, 3])
    }

    pub(crate) fn new(stream: &Stream, value: f32) -> Self {
        let (input, filter) = (stream.upload(&[value; 384]).unwrap(), stream.upload(&[value; 108]).unwrap());
        Self { input, filter, output: stream.zeros(288).unwrap(), value }
    }

    pub(crate) fn key() -> Key<f32> {
        Key::new(&Self::conv(), Pass::Forward).unwrap()
    }

    /// The one that needs the most memory.
    pub(crate) fn hungriest(rig: &Rig) -> Algorithm {
        let algorithms = rig.convolver.algorithms::<f32>(&rig.stream, &Self::conv(), Pass::Forward).unwrap();
        algorithms.into_iter().max_by_key(Algorithm::workspace_bytes).unwrap()
    }

    pub(crate) fn forward(&mut self, rig: &Rig, stream: &Stream) -> Result<()> {
        rig.convolver.forward(stream, &Self::conv(), &self.input, &self.filter, &mut self.output)
    }

    pub(crate) fn run(&mut self, rig: &Rig, stream: &Stream, algorithm: &Algorithm) -> Result<()> {
        rig.convolver.run(stream, algorithm, &self.input, &self.filter, &mut self.output)
    }

    /// It also clears the output, for the next check.
    #[track_caller]
    pub(crate) fn check(&mut self, stream: &Stream) {
        let (got, expected) =
            (stream.download_timeout(&self.output, PATIENCE).unwrap(), 27.0 * self.value * self.value);
        assert!(got.iter().all(|got| (got - expected).abs() < 0.01), "{got:?}, not {expected}");
        stream.fill_bytes(&mut self.output, 0).unwrap();
        stream.synchronize_timeout(PATIENCE).unwrap();
    }
}
