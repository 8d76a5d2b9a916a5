//! A device and a provider, on each backend.

use clearway::{Backend, Device, Runtime, Stream};
use clearway_math::solver::{Provider, Solver};
pub(crate) use clearway_testkit::hold;
use clearway_testkit::{StandIn, StandsIn, builder_on, driver_for};

pub(crate) struct Rig {
    pub runtime: Runtime,
    pub device: Device,
    pub stream: Stream,
    pub solver: Solver,
    stand_in: Option<StandIn>,
}

pub(crate) const GPUS: [Backend; 2] = [Backend::Cuda, Backend::Hip];

impl Rig {
    /// The device is the second, which is no thread's current one.
    pub(crate) fn on(backend: Backend, provider: Provider) -> Self {
        let stand_in = driver_for(backend, 2);
        let runtime = builder_on(stand_in.as_ref()).build().unwrap();
        let device = runtime.device(1).unwrap();
        println!("on {} with {provider:?}", device.name());
        stand_in.iter().for_each(|stand_in| stand_in.serve(&device));
        let (stream, solver) = (device.new_stream().unwrap(), Solver::new().provider(provider));
        Self { runtime, device, stream, solver, stand_in }
    }

    pub(crate) fn stand_in(&self) -> &StandIn {
        self.stand_in.as_ref().unwrap()
    }

    /// Runs a test, and then checks what must hold after any.
    pub(crate) fn run(self, test: impl FnOnce(&Self)) {
        test(&self);
        for counter in ["misuses", "device_syncs"] {
            let count = |stand_in: &StandIn| stand_in.counter(0, counter) + stand_in.counter(1, counter);
            assert_eq!(self.stand_in.as_ref().map_or(0, count), 0, "{counter}");
        }
    }
}

pub(crate) fn on_gpus(provider: Provider, test: impl Fn(&Rig)) {
    GPUS.into_iter().for_each(|backend| Rig::on(backend, provider).run(&test));
}

pub(crate) fn natively(test: impl Fn(&Rig)) {
    on_gpus(Provider::Native, &test);
    if cfg!(feature = "faer") {
        Rig::on(Backend::Host, Provider::Native).run(test);
    }
}

pub(crate) fn everywhere(test: impl Fn(&Rig)) {
    natively(&test);
    on_gpus(Provider::Magma, test);
}
