//! A device with its convolutions, and the library's own view of it.

use clearway::tune::Mode;
use clearway::{Backend, Buffer, Builder, Device, Stream};
use clearway_math::Result;
use clearway_math::conv::{Algorithm, Conv2d, Convolver, Key, Pass};
pub(crate) use clearway_testkit::hold;
use clearway_testkit::{DnnStandIn, PATIENCE, StandIn, StandsIn, builder_on, driver_for};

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
}

/// Runs a test on each backend, and then checks what must hold after any. It takes the second device, so
/// that a call that fails to select it shows.
pub(crate) fn on_with(backends: &[Backend], set_up: impl Fn(Builder) -> Builder, test: impl Fn(&Rig)) {
    for &backend in backends {
        println!("on {backend:?}");
        let driver = driver_for(backend, 2);
        let device = set_up(builder_on(driver.as_ref())).build().unwrap().device(1).unwrap();
        let vendor = driver.map(|driver| {
            let library = DnnStandIn::new(&driver);
            library.serve(&device);
            (driver, library)
        });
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
