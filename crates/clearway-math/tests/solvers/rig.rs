//! A device and a provider, on each backend.

use clearway::{Backend, Device, Runtime, Stream};
use clearway_math::solver::{Provider, Solver};
use clearway_testkit::{Gate, StandIn, Switches};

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
    fn new(runtime: Runtime, provider: Provider, stand_in: Option<StandIn>) -> Self {
        let device = runtime.device(1).unwrap();
        println!("on {} with {provider:?}", device.name());
        if let Some(stand_in) = &stand_in {
            for name in ["cuSOLVER", "hipSOLVER", "MAGMA"] {
                // SAFETY: the stand-in has each of these interfaces.
                unsafe { device.interop().use_library_file(name, stand_in.path()) };
            }
        }
        let (stream, solver) = (device.new_stream().unwrap(), Solver::new().provider(provider));
        Self { runtime, device, stream, solver, stand_in }
    }

    pub(crate) fn host(provider: Provider) -> Self {
        Self::new(Runtime::builder().backend(Backend::Host).host_devices(2).build().unwrap(), provider, None)
    }

    /// Its streams share no queues, so that a gate holds only the stream that it is on.
    pub(crate) fn gpu(backend: Backend, provider: Provider) -> Self {
        let switches = Switches { shared_queues: false, ..Switches::default() };
        let stand_in =
            if backend == Backend::Hip { StandIn::hip_with(switches) } else { StandIn::with(switches) };
        Self::new(Runtime::builder().driver(stand_in.backend()).build().unwrap(), provider, Some(stand_in))
    }

    pub(crate) fn stand_in(&self) -> &StandIn {
        self.stand_in.as_ref().unwrap()
    }

    pub(crate) fn waits(&self) -> Vec<(&'static str, u64)> {
        self.device.library_waits().iter().map(|wait| (wait.call, wait.count)).collect()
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
    GPUS.into_iter().for_each(|backend| Rig::gpu(backend, provider).run(&test));
}

pub(crate) fn natively(test: impl Fn(&Rig)) {
    on_gpus(Provider::Native, &test);
    if cfg!(feature = "faer") {
        Rig::host(Provider::Native).run(test);
    }
}

pub(crate) fn everywhere(test: impl Fn(&Rig)) {
    natively(&test);
    on_gpus(Provider::Magma, test);
}

/// Keeps a stream busy until the gate is dropped.
pub(crate) fn hold(stream: &Stream) -> Gate {
    let gate = Gate::new();
    let wait = gate.host_function();
    stream.run((), |()| wait()).unwrap();
    gate
}
