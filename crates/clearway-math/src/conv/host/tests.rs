//! What the public API cannot reach: the kernels of slower processors, and other numbers of threads.

use std::sync::{Arc, RwLock, mpsc};

use clearway_testkit::PATIENCE;

use super::kernels::Kernels;
use super::*;
use crate::conv::Conv2d;

/// The definition, one multiplication at a time.
fn by_definition(problem: &Problem, a: &[f32], b: &[f32]) -> Vec<f32> {
    let (conv, tensors) = (problem.conv, problem.tensors());
    let every = |[n, c, h, w]: [usize; 4]| {
        (0..n * c * h * w).map(move |at| [at / (c * h * w), at / (h * w) % c, at / w % h, at % w])
    };
    let place =
        |of: usize, index: [usize; 4]| (0..4).map(|at| index[at] * tensors[of].steps[at] as usize).sum();
    let mut result = vec![0.0; problem.lens()[2]];
    for output @ [n, k, y, x] in every(problem.output) {
        for [_, c, r, s] in every([1, conv.filter[1], conv.filter[2], conv.filter[3]]) {
            let y = (y * conv.stride[0] + r * conv.dilation[0]).wrapping_sub(conv.padding[0]);
            let x = (x * conv.stride[1] + s * conv.dilation[1]).wrapping_sub(conv.padding[1]);
            if y < conv.input[2] && x < conv.input[3] {
                let input = [n, k / (conv.filter[0] / conv.groups) * conv.filter[1] + c, y, x];
                let places: [usize; 3] =
                    problem.operands([place(0, input), place(1, [k, c, r, s]), place(2, output)]);
                result[places[2]] += a[places[0]] * b[places[1]];
            }
        }
    }
    result
}

#[test]
fn every_instruction_set_and_thread_count_computes_the_definition_within_its_workspace() {
    const FENCE: usize = 64;
    let mut random = fastrand::Rng::with_seed(1);
    let convs = [
        Conv2d::new([2, 19, 9, 11], [21, 19, 3, 3]).padding([1, 2]),
        Conv2d::new([3, 6, 24, 25], [70, 6, 3, 3]),
        Conv2d::new([2, 70, 9, 20], [70, 1, 3, 2]).groups(70).padding([2, 1]).stride([2, 1]),
        Conv2d::new([1, 6, 13, 21], [10, 3, 4, 3]).groups(2).stride([3, 2]).dilation([2, 2]).padding([8, 1]),
        Conv2d::new([1, 2, 3, 3], [2, 2, 1, 2])
            .stride([i32::MAX as usize; 2])
            .dilation([i32::MAX as usize, 1]),
    ];
    for conv in convs.into_iter().flat_map(|conv| [conv, conv.layout(Layout::Nhwc)]) {
        for pass in [Pass::Forward, Pass::BackwardData, Pass::BackwardFilter] {
            let problem = Problem::new(&conv, pass, Kind::F32).unwrap();
            let [a, b, _] = problem.lens().map(|len| Vec::from_iter((0..len).map(|_| random.f32() - 0.5)));
            let expected = by_definition(&problem, &a, &b);
            let machines =
                Kernels::available().flat_map(|kernels| [1, 5].map(|threads| Machine { kernels, threads }));
            for (machine, (method, name)) in machines.flat_map(|machine| METHODS.map(|it| (machine, it))) {
                let Some(plan) = Plan::new(machine, &problem, method) else { continue };
                let mut got = vec![f32::NAN; expected.len()];
                let mut workspace = vec![f32::MAX; plan.elements + FENCE];
                // SAFETY: the workspace is ours, and larger than the plan's.
                unsafe { plan.run(&a, &b, &mut got, SharedSlice(workspace.as_mut_ptr())) };
                let case =
                    format!("{problem}: {name}, {}, {} threads", machine.kernels.name, machine.threads);
                assert!(
                    got.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() < 1e-3),
                    "{case}"
                );
                assert_eq!(workspace[plan.elements..], [f32::MAX; FENCE], "{case}");
            }
        }
    }
}

#[test]
fn tasks_end_while_another_device_has_every_thread_of_the_pool() {
    let (pool, gate) = (crate::blas::pool().unwrap(), Arc::new(RwLock::new(())));
    let (_shut, (arrive, arrivals)) = (gate.write().unwrap(), mpsc::channel());
    let (their_gate, (finish, finished)) = (gate.clone(), mpsc::channel());
    pool.spawn_broadcast(move |_| drop((arrive.send(()), their_gate.read())));
    assert_eq!(arrivals.iter().take(pool.current_num_threads()).count(), pool.current_num_threads());
    std::thread::spawn(move || {
        Machine { threads: 4, ..Machine::this() }.for_each(0..8, |thread, _| assert_eq!(thread, 0));
        finish.send(())
    });
    finished.recv_timeout(PATIENCE).unwrap();
}
