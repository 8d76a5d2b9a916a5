//! Workspaces, handles, waits and captures.

use std::thread;

use clearway::check::Use;
use clearway::tune::Mode;
use clearway::{Backend, Builder};
use clearway_math::conv::{Algorithm, Pass};
use clearway_testkit::{eventually, library_waits, workspace_bytes};

use crate::rig::{BACKENDS, GPUS, Layer, Rig, hold, on, on_with};

#[test]
fn each_algorithm_takes_the_workspace_that_it_declares_and_nothing_else() {
    on(&BACKENDS, |rig| {
        let mut layer = Layer::new(&rig.stream, 2.0);
        let algorithms = rig.convolver.algorithms::<f32>(&rig.stream, &Layer::conv(), Pass::Forward).unwrap();
        let mut needs: Vec<_> = algorithms.iter().map(Algorithm::workspace_bytes).collect();
        needs.sort_unstable();
        needs.dedup();
        assert!(needs.len() >= 3 && needs[0] == 0, "{needs:?}");
        for algorithm in &algorithms {
            rig.device.clear_workspaces();
            let before = rig.device.stats().requested_bytes.all.added;
            layer.run(rig, &rig.stream, algorithm).unwrap();
            assert_eq!(rig.device.stats().requested_bytes.all.added - before, algorithm.workspace_bytes());
            assert!(workspace_bytes(&rig.device) >= algorithm.workspace_bytes());
            layer.check(&rig.stream);
        }
    });
}

#[test]
fn warmed_up_convolution_waits_for_nothing_and_runs_in_stream_order() {
    on(&BACKENDS, |rig| {
        let (mut layer, other) = (Layer::new(&rig.stream, 3.0), rig.device.new_stream().unwrap());
        layer.forward(rig, &rig.stream).unwrap();
        layer.check(&rig.stream);
        rig.convolver.warm_up(1).unwrap();
        let (waits, threes) = (library_waits(&rig.device), other.upload(&[3.0f32; 384]).unwrap());
        other.fill_bytes(&mut layer.input, 0).unwrap();
        let gate = hold(&other);
        other.copy(&threes, &mut layer.input).unwrap();
        layer.forward(rig, &rig.stream).unwrap();
        assert_eq!(library_waits(&rig.device), waits);
        gate.open();
        layer.check(&rig.stream);
    });
}

#[test]
fn creating_a_handle_and_compiling_are_counted_and_only_the_reaper_destroys() {
    on(&GPUS, |rig| {
        let mut layer = Layer::new(&rig.stream, 1.0);
        for _ in 0..3 {
            layer.forward(rig, &rig.stream).unwrap();
        }
        layer.check(&rig.stream);
        let expected: &[_] = match rig.backend {
            Backend::Cuda => &[("cudnnCreate", 1)],
            _ => &[("miopenCreate", 1), ("miopenConvolutionForwardCompileSolution", 1)],
        };
        assert_eq!(library_waits(&rig.device), expected);
        rig.convolver.warm_up(2).unwrap();
        assert_eq!((rig.counter("creates"), rig.convolver.release_handles()), (3, 3));
        eventually("the handles are destroyed", || rig.counter("destroys") == 3);
        assert_eq!(rig.counter("destroys_by_callers"), 0);
    });
}

#[test]
fn threads_that_share_a_stream_or_a_device_get_their_own_results() {
    on(&BACKENDS, |rig| {
        let algorithm = &Layer::hungriest(rig);
        thread::scope(|scope| {
            for value in 1..=4u8 {
                scope.spawn(move || {
                    let stream =
                        if value > 2 { rig.device.new_stream().unwrap() } else { rig.stream.clone() };
                    let mut layer = Layer::new(&stream, value.into());
                    for _ in 0..20 {
                        layer.run(rig, &stream, algorithm).unwrap();
                        layer.check(&stream);
                    }
                });
            }
        });
    });
}

#[test]
fn each_graph_owns_its_workspace_and_can_be_launched_again() {
    on(&BACKENDS, |rig| {
        let (mut layer, algorithm) = (Layer::new(&rig.stream, 2.0), Layer::hungriest(rig));
        layer.run(rig, &rig.stream, &algorithm).unwrap();
        layer.check(&rig.stream);
        // On ROCm each graph keeps a handle, so the later ones need kernels for handles that never ran any.
        let graphs = [(); 3].map(|()| {
            rig.convolver.warm_up(1).unwrap();
            rig.device.capture(|stream| Ok(layer.run(rig, stream, &algorithm)?)).unwrap().0
        });
        rig.device.clear_workspaces();
        assert_eq!(workspace_bytes(&rig.device) / algorithm.workspace_bytes(), 3);
        for graph in graphs.iter().chain(&graphs) {
            graph.launch(&rig.stream).unwrap();
            layer.check(&rig.stream);
        }
    });
}

#[test]
fn capture_that_lacks_a_handle_or_a_kernel_is_told_to_warm_up_and_stays_valid() {
    on(&GPUS, |rig| {
        let mut layer = Layer::new(&rig.stream, 1.0);
        let mut capture = || rig.device.capture(|stream| Ok(layer.forward(rig, stream))).unwrap().1;
        let error = capture().unwrap_err().to_string();
        assert!(error.contains("Create can wait") && error.contains("warm the library up"), "{error}");
        rig.convolver.warm_up(1).unwrap();
        match capture() {
            Ok(()) => assert_eq!(rig.backend, Backend::Cuda),
            Err(error) => assert!(error.to_string().contains("CompileSolution can wait"), "{error}"),
        }
        assert_eq!((rig.counter("creates"), rig.counter("compiles")), (2, 0));
    });
}

#[test]
fn checker_names_the_callers_line_for_a_convolution_and_for_its_librarys_waits() {
    let checked = |builder: Builder| builder.check(true).tuning(Mode::Heuristic);
    on_with(&BACKENDS, checked, |Rig { device, stream, convolver, .. }| {
        let (conv, other) = (Layer::conv(), device.new_stream().unwrap());
        let Layer { input, filter, output, .. } = &mut Layer::new(stream, 1.0);
        let (queued, line) = (convolver.forward(stream, &conv, input, filter, output), line!());
        queued.unwrap();
        // SAFETY: it queues nothing.
        unsafe { other.launch_unordered("reader", &[Use::read(output)], |_| ()) }.unwrap();
        let waits = device.checker().waits().into_iter().map(|wait| wait.site);
        for site in waits.chain([device.checker().races()[0].earlier.site]) {
            assert_eq!((site.file(), site.line()), (file!(), line));
        }
    });
}

#[test]
fn miopen_is_denied_tf32_where_it_has_that_and_still_works_where_it_does_not() {
    for patch_level in [0, 1] {
        // The stand-in takes a pass in `f32` that may round to TF32 for a misuse.
        on(&[Backend::Hip], |rig| {
            rig.library().set_patch_level(patch_level);
            let mut layer = Layer::new(&rig.stream, 2.0);
            layer.forward(rig, &rig.stream).unwrap();
            layer.check(&rig.stream);
        });
    }
}
