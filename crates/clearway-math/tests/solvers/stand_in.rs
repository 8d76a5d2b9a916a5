//! The stand-in refuses what a vendor would, so that the other tests mean something.

use std::ffi::c_int;

use clearway::Backend;
use clearway_math::solver::Provider;

use crate::rig::Rig;

#[test]
fn it_refuses_a_bad_workspace_a_bad_array_a_shared_handle_and_another_device() {
    type Potrf = unsafe extern "C" fn(usize, c_int, c_int, u64, c_int, u64, c_int, u64) -> c_int;
    for (backend, prefix, lower) in [(Backend::Cuda, "cusolverDn", 0), (Backend::Hip, "hipsolver", 122)] {
        let rig = Rig::on(backend, Provider::Native);
        let stand_in = rig.stand_in();
        let buffers = [(); 3].map(|()| rig.stream.zeros::<f64>(1024).unwrap());
        let ([a, work, info], mut handle) = (buffers.each_ref().map(|buffer| buffer.address()), 0);
        rig.stream.synchronize().unwrap();
        stand_in.set_current_device(1);
        // SAFETY: those are the signatures, and the handle is written to a local.
        let potrf: Potrf = unsafe {
            stand_in.symbol::<unsafe extern "C" fn(*mut usize) -> c_int>(&format!("{prefix}Create"))(
                &mut handle,
            );
            stand_in.symbol(&format!("{prefix}Dpotrf"))
        };
        // SAFETY: it checks every array, and the buffers outlive the one call that it accepts.
        let accepts =
            |a, leading, work, size| unsafe { potrf(handle, lower, 2, a, leading, work, size, info) == 0 };
        assert!(!accepts(a, 2, 0, 512), "a missing workspace");
        assert!(!accepts(a, 2, work, 1), "a short workspace");
        assert!(!accepts(a, 2, work + 8, 512), "a misaligned workspace");
        assert!(!accepts(a, 1, work, 512), "a short leading dimension");
        assert!(!accepts([0.0f64; 4].as_ptr() as u64, 2, work, 512), "a host array");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                stand_in.set_current_device(1);
                assert!(!accepts(a, 2, work, 512), "another thread");
            });
        });
        stand_in.set_current_device(0);
        assert!(!accepts(a, 2, work, 512), "another device");
        stand_in.set_current_device(1);
        assert!(accepts(a, 2, work, 512));
        rig.device.default_stream().synchronize().unwrap();
    }
}
