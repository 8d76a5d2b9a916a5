//! Products in captures.

use std::thread;

use clearway::PoolOptions;
use clearway_testkit::{BlasVendor, PATIENCE, eventually, workspace_bytes};

use crate::rig::{MIB, PROVIDERS, Rig, Square, everywhere, hold, on_gpus};

#[test]
fn hundred_graphs_leave_no_memory_behind() {
    everywhere(|rig| {
        let (stream, bytes) = (rig.stream(), rig.blas.workspace().bytes());
        let mut square = Square::new(&stream, 3);
        let held = || {
            let stats = rig.device.stats();
            (stats.allocated_bytes.all.current, stats.reserved_bytes.all.current)
        };
        let baseline = held();
        for _ in 0..100 {
            rig.blas.warm_up(1).unwrap();
            let mut both =
                |stream: &_| PROVIDERS.into_iter().try_for_each(|it| square.queue(&rig.through(it), stream));
            let (graph, ()) = rig.device.capture(|stream| Ok(both(stream)?)).unwrap();
            assert_eq!(workspace_bytes(&rig.device), bytes);
            graph.launch(&stream).unwrap();
            square.check(&stream);
            drop(graph);
            eventually("the graph is destroyed", || {
                rig.vendor.as_ref().is_none_or(|vendor| vendor.driver.counter(1, "live_graphs") == 0)
            });
        }
        eventually("memory is at its baseline", || held() == baseline);
        if rig.vendor.is_some() {
            assert_eq!((rig.counter("creates"), rig.counter("products_in_own_memory")), (2, 0));
            // hipBLASLt's one handle has memory of its own from the start.
            assert_eq!(rig.device.ledger().unwrap().outside_bytes, if rig.is_rocm() { 26 * MIB } else { 0 });
        }
    });
}

#[test]
fn graph_keeps_its_workspace_when_its_sibling_and_its_thread_are_gone() {
    everywhere(|rig| {
        let (stream, bytes) = (rig.stream(), rig.blas.workspace().bytes());
        let (mut first, mut second) = (Square::new(&stream, 3), Square::new(&stream, 5));
        let pool = rig.device.new_pool(PoolOptions::new()).unwrap();
        rig.blas.warm_up(2).unwrap();
        let capture =
            |square: &mut Square| pool.capture(|stream| Ok(square.queue(&rig.blas, stream)?)).unwrap().0;
        let (graph, sibling) = thread::scope(|scope| {
            scope.spawn(|| (capture(&mut first), capture(&mut second))).join().unwrap()
        });
        drop(sibling);
        assert_eq!(rig.device.clear_workspaces(), 0);
        rig.device.trim_timeout(PATIENCE).unwrap();
        assert_eq!(workspace_bytes(&rig.device), bytes);

        let words = bytes as usize / 8;
        let (filler, neighbours) =
            pool.capture(|stream| Ok([stream.zeros::<u64>(words)?, stream.zeros(words)?])).unwrap();
        filler.launch(&stream).unwrap();
        graph.launch(&stream).unwrap();
        first.check(&stream);
        assert!(
            neighbours.iter().all(|buffer| stream.download(buffer).unwrap().iter().all(|&word| word == 0))
        );
    });
}

#[test]
fn dropped_graph_keeps_its_workspace_until_its_launch_has_ended() {
    everywhere(|rig| {
        let stream = rig.stream();
        let mut square = Square::new(&stream, 3);
        rig.blas.warm_up(1).unwrap();
        let (graph, ()) = rig.device.capture(|stream| Ok(square.queue(&rig.blas, stream)?)).unwrap();
        let gate = hold(&stream);
        graph.launch(&stream).unwrap();
        drop(graph);
        assert_eq!(rig.device.ledger().unwrap().pending_bytes, rig.blas.workspace().bytes());
        gate.open();
        square.check(&stream);
    });
}

#[test]
fn capture_with_no_handle_ready_is_told_to_warm_up_and_stays_valid() {
    on_gpus(|rig| {
        let mut square = Square::new(&rig.stream(), 3);
        let (_, error) =
            rig.device.capture(|stream| Ok(square.queue(&rig.blas, stream).unwrap_err())).unwrap();
        assert!(error.to_string().contains("warm the library up before capturing"), "{error}");
        assert_eq!(rig.counter("creates"), 0);
    });
}

#[test]
fn rocm_handle_of_a_live_graph_is_lent_to_no_stream_and_no_other_graph() {
    for provider in PROVIDERS {
        Rig::on(BlasVendor::Rocm).run(|rig| {
            let (stream, blas) = (rig.stream(), rig.through(provider));
            let mut square = Square::new(&stream, 3);
            blas.warm_up(1).unwrap();
            let mut capture = || rig.device.capture(|stream| Ok(square.queue(&blas, stream)?));
            let _graph = capture().unwrap();
            let error = capture().unwrap_err();
            assert!(error.to_string().contains("warm the library up before capturing"), "{error}");
            square.queue(&blas, &stream).unwrap();
            assert_eq!(rig.counter("creates"), 3);
        });
    }
}
