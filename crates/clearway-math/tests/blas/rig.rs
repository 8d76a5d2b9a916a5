//! A device with its BLAS, and the libraries' own view of it.

use clearway::{Backend, Buffer, Builder, Device, Stream};
use clearway_math::{Blas, BlasProvider, Gemm};
pub(crate) use clearway_testkit::hold;
use clearway_testkit::{BlasStandIn, BlasVendor, PATIENCE, StandIn, StandsIn, builder_on, driver_for};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const PROVIDERS: [BlasProvider; 2] = [BlasProvider::Blas, BlasProvider::Lt];
pub(crate) const RELEASES: [BlasVendor; 2] = [BlasVendor::Cuda, BlasVendor::Rocm];

pub(crate) struct Rig {
    pub device: Device,
    pub blas: Blas,
    /// `None` on the host.
    pub vendor: Option<Vendor>,
}

pub(crate) struct Vendor {
    pub release: BlasVendor,
    pub driver: StandIn,
    pub library: BlasStandIn,
}

impl Rig {
    /// It takes the second device, so that a call that fails to select it shows.
    pub(crate) fn new(release: Option<BlasVendor>, set_up: impl Fn(Builder) -> Builder) -> Self {
        println!("on {release:?}");
        let vendor = release.map(|release| {
            let backend = if release == BlasVendor::Cuda { Backend::Cuda } else { Backend::Hip };
            let driver = driver_for(backend, 2).unwrap();
            Vendor { release, library: BlasStandIn::new(&driver, release), driver }
        });
        let builder = builder_on(vendor.as_ref().map(|vendor| &vendor.driver)).host_capacity(8 << 30);
        let device = set_up(builder).build().unwrap().device(1).unwrap();
        vendor.iter().for_each(|vendor| vendor.library.serve(&device));
        Self { blas: Blas::new(&device), device, vendor }
    }

    pub(crate) fn on(release: BlasVendor) -> Self {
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
        self.vendor.as_ref().is_some_and(|vendor| vendor.release != BlasVendor::Cuda)
    }

    pub(crate) fn stream(&self) -> Stream {
        self.device.new_stream().unwrap()
    }

    pub(crate) fn through(&self, provider: BlasProvider) -> Blas {
        self.blas.clone().prefer(provider)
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
