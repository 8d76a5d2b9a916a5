//! A device with its BLAS, and the libraries' own view of it.

use clearway::{Buffer, Builder, Category, Device, Runtime, Stream};
use clearway_math::{Blas, BlasProvider, Gemm};
use clearway_testkit::{BlasRelease, BlasStandIn, Gate, PATIENCE, StandIn, Switches};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const PROVIDERS: [BlasProvider; 2] = [BlasProvider::Blas, BlasProvider::Lt];
pub(crate) const RELEASES: [BlasRelease; 3] = [BlasRelease::Cuda, BlasRelease::Rocm7, BlasRelease::Rocm6];

pub(crate) struct Rig {
    pub device: Device,
    pub blas: Blas,
    /// `None` on the host.
    pub vendor: Option<Vendor>,
}

pub(crate) struct Vendor {
    pub release: BlasRelease,
    pub driver: StandIn,
    pub library: BlasStandIn,
}

impl Rig {
    /// It takes the second device, so that a call that fails to select it shows.
    pub(crate) fn new(release: Option<BlasRelease>, set_up: impl Fn(Builder) -> Builder) -> Self {
        println!("on {release:?}");
        let vendor = release.map(|release| {
            // A gate then holds only the stream that it is on.
            let switches = Switches { shared_queues: false, ..Switches::default() };
            let driver = if release == BlasRelease::Cuda {
                StandIn::with(switches)
            } else {
                StandIn::hip_with(switches)
            };
            Vendor { release, library: BlasStandIn::new(&driver, release), driver }
        });
        let builder = match &vendor {
            Some(vendor) => Runtime::builder().driver(vendor.driver.backend()),
            None => {
                Runtime::builder().backend(clearway::Backend::Host).host_devices(2).host_capacity(8 << 30)
            }
        };
        let device = set_up(builder.oom_wait(PATIENCE).tuning_time(PATIENCE).tuning_file(None))
            .build()
            .unwrap()
            .device(1)
            .unwrap();
        for (vendor, name) in
            vendor.iter().flat_map(|it| ["cuBLAS", "cuBLASLt", "hipBLAS", "hipBLASLt"].map(|name| (it, name)))
        {
            // SAFETY: the stand-in has the interface of both of its vendor's libraries.
            unsafe { device.interop().use_library_file(name, vendor.library.path()) };
        }
        Self { blas: Blas::new(&device), device, vendor }
    }

    pub(crate) fn on(release: BlasRelease) -> Self {
        Self::new(Some(release), |builder| builder)
    }

    /// Runs a test, and then checks what must hold after any.
    pub(crate) fn run(&self, test: impl FnOnce(&Self)) {
        test(self);
        assert_eq!(self.device.check_invariants(), Ok(()));
        if let Some(vendor) = &self.vendor {
            assert_eq!(
                (vendor.library.counter("misuses"), vendor.driver.counter(1, "misuses")),
                (0, 0),
                "misuses"
            );
        }
    }

    pub(crate) fn vendor(&self) -> &Vendor {
        self.vendor.as_ref().unwrap()
    }

    pub(crate) fn counter(&self, name: &str) -> u64 {
        self.vendor().library.counter(name)
    }

    pub(crate) fn is_rocm(&self) -> bool {
        self.vendor.as_ref().is_some_and(|vendor| vendor.release != BlasRelease::Cuda)
    }

    pub(crate) fn stream(&self) -> Stream {
        self.device.new_stream().unwrap()
    }

    pub(crate) fn through(&self, provider: BlasProvider) -> Blas {
        self.blas.clone().prefer(provider)
    }

    /// What the ledger has under workspaces.
    pub(crate) fn workspace_bytes(&self) -> u64 {
        self.device.ledger().unwrap().categories.get(&Category::Workspace).copied().unwrap_or(0)
    }
}

pub(crate) fn everywhere_with(set_up: impl Fn(Builder) -> Builder, test: impl Fn(&Rig)) {
    for release in [None].into_iter().chain(RELEASES.map(Some)) {
        Rig::new(release, &set_up).run(&test);
    }
}

pub(crate) fn everywhere(test: impl Fn(&Rig)) {
    everywhere_with(|builder| builder, test);
}

pub(crate) fn on_gpus(test: impl Fn(&Rig)) {
    RELEASES.into_iter().for_each(|release| Rig::on(release).run(&test));
}

/// Holds all later work on the stream until the gate opens.
pub(crate) fn hold(stream: &Stream) -> Gate {
    let gate = Gate::new();
    let wait = gate.host_function();
    stream.run((), move |()| wait()).unwrap();
    gate
}

/// A small product in `bf16`, which uses the workspace on every backend.
pub(crate) struct Square {
    a: Buffer<half::bf16>,
    c: Buffer<half::bf16>,
    value: f32,
}

impl Square {
    pub(crate) fn new(stream: &Stream, value: u8) -> Self {
        let a = stream.upload(&[half::bf16::from(value); 16]).unwrap();
        Self { a, c: stream.zeros(16).unwrap(), value: value.into() }
    }

    pub(crate) fn queue(&mut self, blas: &Blas, stream: &Stream) -> clearway_math::Result<()> {
        blas.gemm(stream, &Gemm::new(4, 4, 4), &self.a, &self.a, &mut self.c)
    }

    #[track_caller]
    pub(crate) fn check(&self, stream: &Stream) {
        let expected = half::bf16::from_f32(4.0 * self.value * self.value);
        assert_eq!(stream.download_timeout(&self.c, PATIENCE).unwrap(), [expected; 16]);
    }
}
