//! A wait is a problem by what it cost, and not by how long it took.

use clearway_trace::check::check;
use serde_json::{Value, json};

use crate::profiler::{MS, Report, Trace, check_bytes, clearway, folder_of, sample};

/// Ten steps of 20 ms of kernels. After each the host spends `host_us` before it launches the next.
fn steps(host_us: i64, wait: impl Fn(&mut Trace, i64, i64)) -> Trace {
    let mut trace = Trace::of_rank(0, 1);
    for step in 0..=10 {
        let start = step * (20 * MS + host_us);
        trace.long_kernel(start, 20 * MS);
        if step < 10 {
            wait(&mut trace, start, 20 * MS);
        }
    }
    trace
}

fn cost_ms(item: &Value) -> u64 {
    (item["cost_ns"].as_u64().unwrap() + 500_000) / 1_000_000
}

#[test]
fn copy_that_blocks_while_the_gpu_idles_is_found_at_its_line() {
    let report = Report::of(sample("blocking-copy.json"));
    report.assert_finds(&["blocking-copy"], &["hipMemcpyWithStream", "serve.py(10)", "500 ms"]);
    assert_eq!(cost_ms(&report.0["findings"][0]), 500);
}

#[test]
fn item_in_each_step_is_one_finding_with_its_count_and_the_idle_time_after_it() {
    let report = Report::of(sample("item-each-step.json"));
    report.assert_finds(&["item"], &["aten::item at train.py(30)", "50 calls", "490 ms, 49% of the trace"]);
    let (_, text, _) = clearway("check", sample("item-each-step.json"), &[]);
    assert!(text.contains("Change first: cudaStreamSynchronize in aten::item at train.py(30)"), "{text}");
}

#[test]
fn sync_through_which_the_gpu_stays_busy_is_listed_but_is_no_problem() {
    let report = Report::of(sample("harmless-sync.json"));
    report.assert_clean();
    assert_eq!(
        (report.kinds("waits"), &report.0["waits"][0]["cost_ns"]),
        (vec!["device-sync"], &json!(30_000))
    );
}

#[test]
fn every_kind_of_wait_is_a_problem_only_if_the_gpu_starves_after_it() {
    for (call, operator, kind) in [
        ("cudaDeviceSynchronize", "", "device-sync"),
        ("hipStreamSynchronize", "", "stream-sync"),
        ("cudaEventSynchronize", "", "stream-sync"),
        ("cudaStreamSynchronize", "aten::_local_scalar_dense", "item"),
        ("hipMemcpyWithStream", "aten::item", "item"),
        ("cudaMemcpyAsync", "aten::nonzero", "item"),
        ("cudaStreamSynchronize", "aten::copy_", "blocking-copy"),
        ("cuMemcpyDtoH_v2", "", "blocking-copy"),
        ("cudaHostAlloc", "aten::_pin_memory", "pinned-alloc"),
        ("hipHostRegister", "", "pinned-alloc"),
        ("cudaFree", "", "free"),
    ] {
        let wait = |trace: &mut Trace, start, duration| {
            if !operator.is_empty() {
                trace.frame("cpu_op", operator, start, duration);
            }
            trace.call(call, start, duration);
        };
        steps(50, wait).check().assert_clean();
        steps(5 * MS, wait).check().assert_finds(&[kind], &[call, "10 calls", "50.0 ms, 19% of the trace"]);
    }
}

#[test]
fn wait_costs_at_most_its_own_length() {
    let report =
        steps(100 * MS, |trace, start, _| _ = trace.call("cudaStreamSynchronize", start + 19 * MS, MS))
            .check();
    report.assert_clean();
    assert_eq!(cost_ms(&report.0["waits"][0]), 10);
}

#[test]
fn short_wait_that_starves_the_gpu_ranks_above_a_long_one_that_hardly_does() {
    let mut trace = Trace::of_rank(0, 1);
    trace.long_kernel(0, 500 * MS);
    trace.call("cudaDeviceSynchronize", 0, 500 * MS);
    trace.long_kernel(540 * MS, 200 * MS);
    trace.call("cudaMemcpy", 740 * MS, 80 * MS);
    trace.long_kernel(821 * MS, MS);
    let report = trace.check();
    report.assert_finds(&["blocking-copy", "device-sync"], &[]);
    assert_eq!(report.0["waits"].as_array().unwrap().iter().map(cost_ms).collect::<Vec<_>>(), [80, 40]);
}

#[test]
fn gap_counts_past_a_brief_kernel_but_not_once_the_gpu_is_fed_again() {
    let check = |kernel_us| {
        let wait = |trace: &mut Trace, start, duration| {
            trace.call("cudaStreamSynchronize", start, duration);
            trace.long_kernel(start + duration + 30, kernel_us);
        };
        steps(15 * MS, wait).check()
    };
    check(10).assert_finds(&["stream-sync"], &["150 ms"]);
    check(5 * MS).assert_clean();
}

#[test]
fn wait_costs_nothing_while_kernels_are_queued_though_none_shows() {
    let mut trace = Trace::new();
    trace.call("cudaMemcpyAsync", 100 * MS, 200 * MS);
    trace.check().assert_finds(&["blocking-copy"], &[]);
    trace.launch("queued_kernel", (99 * MS, 10), (400 * MS, 10));
    trace.check().assert_clean();
}

fn receive(trace: &mut Trace, issued: i64, kernel: (i64, i64)) {
    trace.collective(9, issued, kernel)["Collective name"] = "recv".into();
}

#[test]
fn communication_that_spins_beside_the_kernels_hides_no_cost() {
    let receives: [fn(&mut Trace); 3] = [
        |trace| receive(trace, -50, (-40, 420 * MS)),
        // All are posted at first, and each queues behind the one before.
        |trace| (0..5).for_each(|at| receive(trace, at - 50, (at * 84 * MS - 40, 84 * MS))),
        // Each is posted as a wait ends.
        |trace| {
            (0..10).map(|at| (40 * at + 20) * MS).for_each(|at| receive(trace, at + 20, (at + 40, 25 * MS)))
        },
    ];
    for add_receives in receives {
        let mut trace = steps(20 * MS, |trace, start, duration| {
            trace.frame("cpu_op", "aten::item", start, duration);
            trace.call("cudaStreamSynchronize", start, duration);
        });
        add_receives(&mut trace);
        let report = trace.check();
        report.assert_finds(&["item"], &[]);
        assert!(cost_ms(&report.0["findings"][0]) >= 160, "{:#}", report.0);
        assert!(report.0["overview"]["gpu_idle_share"].as_f64().unwrap() > 0.38, "{:#}", report.0);
    }
}

#[test]
fn communication_that_outlasts_a_wait_does_not_show_that_the_thread_caught_up() {
    let wait = |trace: &mut Trace, start, duration| {
        receive(trace, start + 10, (start + 30, duration + 5 * MS));
        trace.call("cudaStreamSynchronize", start + 50, duration - 50);
    };
    steps(20 * MS, wait).check().assert_finds(&["stream-sync"], &["idle for 150 ms"]);
}

#[test]
fn copy_that_blocks_beside_communication_costs_only_if_the_next_kernel_does_not_need_that() {
    let check = |kernel_start| {
        let mut trace = Trace::of_rank(0, 1);
        trace.long_kernel(0, 10 * MS);
        receive(&mut trace, 10, (30, 300 * MS));
        trace.call("cudaMemcpy", 10 * MS, 200 * MS);
        trace.launch("next_kernel", (210 * MS, 10), (kernel_start, 10 * MS));
        trace.check()
    };
    check(210 * MS + 20).assert_finds(&["blocking-copy"], &["for 200 ms"]);
    check(300 * MS + 40).assert_clean();
}

#[test]
fn sync_that_waits_for_a_collective_costs_nothing_whatever_runs_beside_it() {
    let besides: [fn(&mut Trace); 3] = [
        |_| {},
        |trace| receive(trace, -50, (-40, 600 * MS)),
        |trace| {
            (trace.thread, trace.stream) = (2, 8);
            (0..10).for_each(|step| trace.long_kernel((50 * step + 39) * MS, 10));
        },
    ];
    for beside in besides {
        let mut trace = Trace::of_rank(0, 1);
        for start in (0..10).map(|step| step * 50 * MS) {
            trace.long_kernel(start, 10 * MS);
            trace.collective(0, start, (start + 10 * MS, 30 * MS));
            trace.call("cudaStreamSynchronize", start + 10 * MS, 30 * MS + 10);
        }
        beside(&mut trace);
        trace.check().assert_clean();
    }
}

#[test]
fn copy_and_its_sync_are_one_wait_whichever_takes_longer() {
    let item = |trace: &mut Trace, start, duration| {
        let copy_us = if start < 100 * MS { 19 * MS } else { MS };
        trace.frame("python_function", "train.py(30): log", start, duration);
        trace.frame("cpu_op", "aten::item", start, duration);
        trace.call("cudaMemcpyAsync", start, copy_us);
        trace.call("cudaStreamSynchronize", start + copy_us, duration - copy_us);
    };
    let report = steps(10 * MS, item).check();
    report.assert_finds(&["item"], &["200 ms in 10 calls", "idle for 100 ms"]);
    assert_eq!(report.kinds("waits"), ["item"]);
}

#[test]
fn copy_is_no_work_that_keeps_the_gpu_busy_unless_kernels_run_beside_it() {
    for (category, name) in
        [("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"), ("kernel", "__amd_rocclr_copyBuffer")]
    {
        let mut trace = Trace::new();
        let copy = trace.launch(name, (100 * MS, 200 * MS), (100 * MS + 20, 200 * MS - 30));
        copy["cat"] = category.into();
        let call = trace.events.len() - 2;
        trace.events[call]["name"] = "hipMemcpyWithStream".into();
        let report = trace.check();
        report.assert_finds(&["blocking-copy"], &["only copying, for 200 ms"]);
        assert_eq!(report.0["overview"]["gpus"][0]["copying_ns"], 199_970_000);

        trace.stream = 8;
        trace.long_kernel(90 * MS, 300 * MS);
        trace.check().assert_clean();
    }
}

#[test]
fn thread_that_launches_nothing_is_charged_only_if_the_gpu_resumes_as_its_wait_ends() {
    let check = |call, end| {
        let mut trace = Trace::new();
        trace.thread = 2;
        trace.call(call, end - 300 * MS, 300 * MS);
        trace.check()
    };
    check("cudaMemcpy", 500 * MS).assert_clean();
    check("cudaMemcpy", 999 * MS).assert_finds(&["blocking-copy"], &["300 ms"]);
    check("cudaHostAlloc", 500 * MS).assert_clean();
}

#[test]
fn pinned_allocation_that_blocks_another_threads_launch_is_a_convoy() {
    let mut trace = Trace::new();
    trace.long_kernel(50 * MS, 500 * MS);
    trace.launch("add_kernel", (110 * MS, 40 * MS + 30), (550 * MS, 10));
    trace.thread = 2;
    trace.call("cudaHostAlloc", 100 * MS, 50 * MS);
    let report = trace.check();
    report.assert_finds(&["convoy"], &["A pinned allocation held up", "thread 1", "40.0 ms"]);
    report.assert_says("findings", "pinned buffers");
}

#[test]
fn wait_for_one_gpu_is_charged_to_the_one_that_the_thread_feeds_next() {
    let check = |next_device| {
        let mut trace = Trace::of_rank(0, 1);
        trace.device = 1;
        trace.long_kernel(0, MS);
        trace.device = 0;
        trace.long_kernel(2 * MS, 100 * MS);
        trace.call("cudaStreamSynchronize", 2 * MS, 100 * MS);
        trace.device = next_device;
        trace.long_kernel(102 * MS + 50, 100 * MS);
        trace.check()
    };
    check(0).assert_clean();
    check(1).assert_finds(&["stream-sync"], &["idle for 100 ms"]);
}

#[test]
fn allocation_that_is_slow_in_every_step_is_found() {
    let malloc = |trace: &mut Trace, start, duration| _ = trace.call("cudaMalloc", start + duration, 8 * MS);
    steps(9 * MS, malloc).check().assert_finds(&["slow-call"], &["cudaMalloc", "9 calls"]);
}

#[test]
fn sync_is_not_blamed_for_kernels_that_the_profiler_missed() {
    let mut trace = Trace::of_rank(0, 1);
    trace.call("cudaStreamSynchronize", 0, 200 * MS);
    trace.long_kernel(200 * MS + 50, 20 * MS);
    trace.check().assert_clean();

    trace.call("hipGraphLaunch", 300 * MS, 50);
    trace.call("hipStreamSynchronize", 301 * MS, 200 * MS);
    trace.long_kernel(502 * MS, MS);
    trace.check().assert_cannot_tell("Graphs are launched");
}

#[test]
fn events_at_any_times_never_panic_and_no_wait_costs_more_than_it_took() {
    const CALLS: [&str; 6] = [
        "cudaStreamSynchronize",
        "cudaMemcpyAsync",
        "cudaHostAlloc",
        "cudaFree",
        "cudaMalloc",
        "cudaDeviceSynchronize",
    ];
    const FAR_US: i64 = 2_999_999_999_999_999;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let job = [0, 1, 2].map(|rank| {
            let mut trace = Trace::of_rank(rank, 3);
            for _ in 0..40 {
                (trace.thread, trace.device) = (random.u32(1..3), random.u32(0..2));
                let (start, duration) = (random.i64(0..200 * MS), random.i64(0..10 * MS));
                match random.u8(0..4) {
                    0 => _ = trace.launch("kernel", (start - random.i64(0..2 * MS), 10), (start, duration)),
                    1 => _ = trace.collective(random.u32(0..2), start, (start, duration)),
                    _ => _ = trace.call(random.choice(CALLS).unwrap(), start, duration),
                }
            }
            for event in &mut trace.events {
                match random.u64(0..4 + seed) {
                    0 => event["ts"] = random.choice([-FAR_US, 0, FAR_US]).into(),
                    1 => event["dur"] = FAR_US.into(),
                    _ => {}
                }
            }
            let base_ns = random.choice([0, 0, -1000 * FAR_US, 1000 * FAR_US]).unwrap();
            trace.text().replacen('{', &format!("{{\"baseTimeNanoseconds\": {base_ns},"), 1)
        });
        let diagnosis = check(&[folder_of(job).path()], |_, _| {}).unwrap();
        assert!(diagnosis.waits.iter().all(|wait| wait.cost_ns <= wait.calls.total_ns), "seed {seed}");
        assert!((0.0..=1.0).contains(&diagnosis.overview.unwrap().gpu_idle_share.unwrap()), "seed {seed}");
    }
}

#[test]
fn length_idle_share_and_longest_call_are_given_whatever_the_verdict() {
    let report = Report::of(sample("item-each-step.json"));
    let overview = &report.0["overview"];
    assert_eq!(
        (&overview["length_ns"], &overview["gpus"][0]["idle_ns"]),
        (&json!(990_035_000), &json!(490_035_000))
    );
    assert!((overview["gpu_idle_share"].as_f64().unwrap() - 0.495).abs() < 0.001);
    assert_eq!(overview["longest_call"]["python"], "train.py(30): log");

    let (_, text, _) = clearway("check", sample("harmless-sync.json"), &[]);
    let parts = [
        "Length:       50.0 ms",
        "GPU idle:     2%",
        "Longest call: 13.9 ms, cudaDeviceSync",
        "Not looked for",
    ];
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");

    let operator =
        json!([{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 5, "dur": 70}]);
    let overview = &check_bytes(operator.to_string()).0["overview"];
    assert_eq!((&overview["length_ns"], &overview["gpu_idle_share"]), (&json!(70_000), &Value::Null));
    assert_eq!(overview["longest_call"]["call"], "aten::mm");
}
