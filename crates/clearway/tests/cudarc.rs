//! The real cudarc on the stand-in driver, with Clearway's buffers.

#[path = "../examples/with_cudarc.rs"]
mod example;

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use clearway::cudarc::CudarcStream;
use clearway::{Backend, Builder, Device, MemoryMode};
use clearway_driver::RawStream;
use clearway_testkit::{BlasStandIn, BlasVendor, Gate, StandIn};
use cudarc::driver::{CudaContext, CudaStream};

/// Runs `test` in a process of its own, since cudarc loads its libraries once, from the loader's path.
fn on_stand_in(test: impl FnOnce(&StandIn, &Device)) {
    let Some(folder) = std::env::var_os("STAND_IN_FOLDER") else {
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .envs(["STAND_IN_FOLDER", "LD_LIBRARY_PATH"].map(|name| (name, folder.path())))
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains("ok. 1 passed"), "{text}{}", String::from_utf8_lossy(&output.stderr));
    };
    let driver = StandIn::new();
    let blas = BlasStandIn::new(&driver, BlasVendor::Cuda);
    symlink(driver.path(), Path::new(&folder).join("libcuda.so")).unwrap();
    symlink(blas.path(), Path::new(&folder).join("libcublas.so")).unwrap();
    let runtime =
        Builder::default().driver(driver.backend()).memory_mode(MemoryMode::Segment).build().unwrap();
    test(&driver, &runtime.device(0).unwrap());
    assert_eq!((driver.counter(0, "misuses"), blas.counter("misuses")), (0, 0));
}

fn adopt(device: &Device, stream: &Arc<CudaStream>) -> clearway::Result<CudarcStream> {
    // SAFETY: no test captures a stream.
    unsafe { CudarcStream::new(device, stream) }
}

#[test]
fn buffers_go_into_a_copy_a_product_and_a_launch_and_reach_no_driver_free() {
    on_stand_in(|driver, device| {
        // The stand-in accepts kernels, but runs none.
        let [product, _] = example::square(device, &[1.0, 2.0, 3.0, 4.0]).unwrap();
        assert_eq!(product, [7.0, 10.0, 15.0, 22.0]);
        assert_eq!((device.stats().allocations.all.current, driver.counter(0, "frees")), (0, 0));
    });
}

#[test]
fn lent_work_follows_another_streams_write_and_the_host_does_not_wait() {
    on_stand_in(|driver, device| {
        let cuda = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (stream, writer) = (adopt(device, &cuda).unwrap(), device.new_stream().unwrap());
        let (mut from, mut to) = (writer.zeros::<u8>(3).unwrap(), stream.zeros::<u8>(3).unwrap());
        device.synchronize().unwrap();
        let raw = driver.backend().open(0).unwrap();
        // SAFETY: `writer` holds its stream open.
        let gate = unsafe { Gate::hold(&*raw, RawStream(writer.handle().addr())) };
        writer.fill_bytes(&mut from, 7).unwrap();
        // SAFETY: the copy is on `cuda`.
        let queued =
            unsafe { stream.lend((&from, &mut to), |(from, mut to)| cuda.memcpy_dtod(&from, &mut to)) };
        queued.unwrap().unwrap();
        drop(from);
        assert!(!stream.is_idle().unwrap());
        drop(gate);
        assert_eq!(writer.download(&to).unwrap(), [7; 3]);
    });
}

#[test]
fn cudarcs_stream_lives_as_long_as_its_buffers_and_is_let_go_afterwards() {
    on_stand_in(|_, device| {
        let context = CudaContext::new(0).unwrap();
        let cuda = context.new_stream().unwrap();
        let numbers = adopt(device, &cuda).unwrap().upload(&[1u32, 2]).unwrap();
        let watched = Arc::downgrade(&cuda);
        drop(cuda);
        let other = || adopt(device, &context.default_stream()).unwrap();
        assert_eq!(other().download(&numbers).unwrap(), [1, 2]);
        assert_eq!(watched.strong_count(), 1);
        drop(numbers);
        other();
        assert_eq!(watched.strong_count(), 0);
    });
}

#[test]
fn a_stream_of_another_device_or_backend_is_refused() {
    on_stand_in(|_, device| {
        let host = Builder::default().backend(Backend::Host).build().unwrap().device(0).unwrap();
        for (device, ordinal) in [(device, 1), (&host, 0)] {
            let error = adopt(device, &CudaContext::new(ordinal).unwrap().default_stream());
            assert!(error.unwrap_err().to_string().contains(&format!("is on cuda:{ordinal}")));
        }
    });
}
