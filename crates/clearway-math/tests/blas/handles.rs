//! The libraries' handles, and the waits that come with them.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::thread;
use std::time::Duration;

use clearway::check::Use;
use clearway_math::{BlasProvider, Error, Gemm};
use clearway_testkit::{BlasVendor, PATIENCE, eventually};

use crate::rig::{MIB, PROVIDERS, RELEASES, Rig, Square, everywhere, everywhere_with, hold, on_gpus};

#[test]
fn the_checker_names_the_callers_line_for_a_product_and_for_its_librarys_waits() {
    let test = |rig: &Rig| {
        let (stream, other) = (rig.stream(), rig.stream());
        let (a, mut c) = (stream.upload(&[1.0f32]).unwrap(), stream.zeros(1).unwrap());
        let (product, line) = (rig.blas.gemm(&stream, &Gemm::new(1, 1, 1), &a, &a, &mut c), line!());
        product.unwrap();
        // SAFETY: it queues nothing.
        unsafe { other.launch_unordered("reader", &[Use::read(&c)], |_| ()) }.unwrap();
        let checker = rig.device.checker();
        let waits = checker.waits().into_iter().map(|wait| wait.site);
        for site in waits.chain([checker.races()[0].earlier.site]) {
            assert_eq!((site.file(), site.line()), (file!(), line));
        }
    };
    everywhere_with(|builder| builder.check(true), test);
}

#[test]
fn products_after_a_warm_up_never_wait_for_a_busy_stream() {
    everywhere(|rig| {
        let (busy, stream) = (rig.stream(), rig.stream());
        let mut square = Square::new(&stream, 2);
        rig.blas.warm_up(1).unwrap();
        let (waits, _gate) = (rig.device.library_waits(), hold(&busy));
        for provider in PROVIDERS {
            square.queue(&rig.through(provider), &stream).unwrap();
            square.check(&stream);
        }
        assert_eq!(rig.device.library_waits(), waits);
    });
}

#[test]
fn creating_a_handle_is_counted_by_name() {
    on_gpus(|rig| {
        let stream = rig.stream();
        let mut square = Square::new(&stream, 2);
        square.queue(&rig.blas, &stream).unwrap();
        square.check(&stream);
        rig.blas.warm_up(3).unwrap();
        rig.blas.warm_up(2).unwrap();
        let waits: Vec<_> =
            rig.device.library_waits().into_iter().map(|wait| (wait.call, wait.count)).collect();
        let names = if rig.is_rocm() {
            ["hipblasCreate", "hipblasLtCreate"]
        } else {
            ["cublasCreate", "cublasLtCreate"]
        };
        assert_eq!(waits, names.map(|name| (name, 3)));
        assert_eq!(rig.vendor().driver.counter(1, "device_syncs"), 6);
    });
}

#[test]
fn warm_up_with_a_deadline_gives_up_before_it_enters_the_library() {
    on_gpus(|rig| {
        let stream = rig.stream();
        let gate = hold(&stream);
        let result = rig.blas.warm_up_timeout(1, Duration::ZERO);
        assert!(matches!(result, Err(Error::Runtime(clearway::Error::Timeout { .. }))), "{result:?}");
        assert_eq!(rig.device.library_waits(), []);
        gate.open();
        rig.blas.warm_up_timeout(1, PATIENCE).unwrap();
        assert_eq!(rig.counter("creates"), 2);
    });
}

#[test]
fn rocm_library_is_never_asked_for_a_handle_that_has_no_room() {
    for provider in PROVIDERS {
        Rig::on(BlasVendor::Rocm).run(|rig| {
            let (stream, blas) = (rig.stream(), rig.through(provider));
            let (mut square, driver) =
                (Square::new(&stream, 2), rig.vendor().driver.backend().open(1).unwrap());
            let all = driver.allocate(rig.device.memory_info().unwrap().free_bytes - 16 * MIB).unwrap();
            let result = square.queue(&blas, &stream);
            assert!(matches!(result, Err(Error::NoRoomForHandle { .. })), "{result:?}");
            // SAFETY: nothing uses it.
            unsafe { driver.free(all) }.unwrap();
            square.queue(&blas, &stream).unwrap();
            square.check(&stream);
        });
    }
}

#[test]
fn product_leaves_the_threads_own_device_current() {
    on_gpus(|rig| {
        let (stream, driver) = (rig.stream(), &rig.vendor().driver);
        driver.set_current_device(0);
        for provider in PROVIDERS {
            Square::new(&stream, 2).queue(&rig.through(provider), &stream).unwrap();
            assert_eq!(driver.current_device(), Some(0));
        }
    });
}

#[test]
fn handles_are_destroyed_by_no_caller_and_only_once_the_device_is_idle() {
    for release in RELEASES {
        let Rig { device, blas, vendor } = Rig::on(release);
        let (stream, library) = (device.new_stream().unwrap(), &vendor.as_ref().unwrap().library);
        blas.warm_up(2).unwrap();
        let gate = hold(&stream);
        Square::new(&stream, 2).queue(&blas, &stream).unwrap();
        drop((stream, blas, device));
        assert_eq!(library.counter("destroys"), 0);
        gate.open();
        eventually("all handles are destroyed", || library.counter("destroys") == 4);
        assert_eq!((library.counter("destroys_by_callers"), library.counter("misuses")), (0, 0));
    }
}

#[test]
fn new_hipblaslt_handle_serves_no_stream_before_the_default_stream_has_cleared_its_memory() {
    Rig::on(BlasVendor::Rocm).run(|rig| {
        let (stream, blas) = (rig.stream(), rig.through(BlasProvider::Lt));
        let mut square = Square::new(&stream, 2);
        for handles in 1..=5 {
            square.queue(&blas, &stream).unwrap();
            square.check(&stream);
            eventually("the handle is given up", || blas.release_handles() == 1);
            assert_eq!(rig.counter("creates"), handles);
        }
    });
}

#[test]
fn rocm_handle_changes_streams_only_once_its_work_has_ended() {
    for provider in PROVIDERS {
        Rig::on(BlasVendor::Rocm).run(|rig| {
            let (streams, blas) = ([(); 4].map(|()| rig.stream()), rig.through(provider));
            let mut squares = streams.each_ref().map(|stream| Square::new(stream, 2));
            blas.warm_up(2).unwrap();
            let _gate = hold(&streams[0]);
            squares[0].queue(&blas, &streams[0]).unwrap();
            for (square, stream) in squares.iter_mut().zip(&streams).skip(1) {
                square.queue(&blas, stream).unwrap();
                square.check(stream);
            }
            assert_eq!(rig.counter("creates"), 4);
        });
    }
}

#[test]
fn handles_that_a_burst_leaves_over_are_destroyed_down_to_the_warm_up_and_four() {
    for provider in PROVIDERS {
        Rig::on(BlasVendor::Rocm).run(|rig| {
            let (stream, blas) = (rig.stream(), rig.through(provider));
            let mut square = Square::new(&stream, 2);
            blas.set_workspace_bytes(1024);
            let graphs = [(); 12].map(|()| {
                blas.warm_up(2).unwrap();
                rig.device.capture(|stream| Ok(square.queue(&blas, stream)?)).unwrap()
            });
            assert_eq!((rig.counter("creates"), rig.counter("destroys")), (13 + 2, 0));
            drop(graphs);
            eventually("the surplus is destroyed", || {
                if rig.counter("destroys") == 0 {
                    square.queue(&blas, &stream).unwrap();
                    square.check(&stream);
                }
                rig.counter("destroys") > 0
            });
            assert!(blas.release_handles() >= (2 + 4) + 2, "the other library has its two as well");
            eventually("all are destroyed", || {
                blas.release_handles();
                rig.counter("destroys") == 15
            });
            assert_eq!((rig.counter("creates"), rig.counter("destroys_by_callers")), (15, 0));
        });
    }
}

#[test]
fn release_takes_the_free_handles_without_waiting_and_leaves_those_in_use() {
    on_gpus(|rig| {
        let stream = rig.stream();
        let mut square = Square::new(&stream, 2);
        assert_eq!(rig.blas.release_handles(), 0);
        rig.blas.warm_up(8).unwrap();
        let gate = hold(&stream);
        square.queue(&rig.blas, &stream).unwrap();
        let free = 16 - usize::from(rig.is_rocm());
        assert_eq!((rig.blas.release_handles(), rig.counter("destroys")), (free, 0));
        gate.open();
        square.check(&stream);
        eventually("the free handles are destroyed", || rig.counter("destroys") == free as u64);
        square.queue(&rig.blas, &stream).unwrap();
        square.check(&stream);
    });
}

#[test]
fn stand_in_refuses_a_missing_or_misaligned_workspace_and_a_shared_handle() {
    type Data = *mut c_void;
    type Int = c_int;
    #[rustfmt::skip]
    type Gemm = unsafe extern "C" fn(
        usize, Int, Int, Int, Int, Int, Data, Data, Int, Int, Data, Int, Int, Data, Data, Int, Int, Int, Int,
    ) -> Int;
    let rig = Rig::on(BlasVendor::Cuda);
    let (library, interop, mut handle) = (&rig.vendor().library, rig.device.interop(), 0);
    // SAFETY: these are the signatures. Every product has no matrices, so none is queued.
    let gemm = |handle| unsafe {
        let (gemm, none) = (library.symbol::<Gemm>("cublasGemmEx"), null_mut());
        interop
            .while_current(|| {
                gemm(handle, 0, 0, 1, 1, 1, none, none, 0, 1, none, 0, 1, none, none, 0, 1, 68, -1)
            })
            .unwrap()
    };
    // SAFETY: these are the signatures, and the handle is live once it is created.
    let calls = || unsafe {
        let set_workspace =
            library.symbol::<unsafe extern "C" fn(usize, Data, usize) -> Int>("cublasSetWorkspace_v2");
        library.symbol::<unsafe extern "C" fn(*mut usize) -> Int>("cublasCreate_v2")(&mut handle);
        assert_eq!(set_workspace(handle, without_provenance_mut(128), 1024), 7, "a misaligned workspace");
        assert_eq!(set_workspace(handle, without_provenance_mut(256), 1024), 0);
        library.symbol::<unsafe extern "C" fn(usize, Data) -> Int>("cublasSetStream_v2")(handle, null_mut());
    };
    interop.while_current(calls).unwrap();
    assert_eq!(gemm(handle), 3, "a workspace that setting the stream has dropped");
    assert_eq!(
        thread::scope(|scope| scope.spawn(|| gemm(handle)).join().unwrap()),
        13,
        "another thread's handle"
    );
}

#[test]
fn reaper_takes_work_after_its_device_is_gone() {
    let reaper = Rig::new(None, |builder| builder).device.interop().reaper();
    for _ in 0..20 {
        let (sender, receiver) = std::sync::mpsc::channel();
        reaper.when_idle(move || sender.send(thread::current().id()).unwrap());
        assert_ne!(receiver.recv_timeout(PATIENCE).unwrap(), thread::current().id());
    }
}
