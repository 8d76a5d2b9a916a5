//! Each fault is planted in a healthy trace, beside the harmless thing that looks most like it.

use clearway_trace::check::{StallKind, check};
use serde_json::json;

use crate::profiler::{MS, Trace, check_job, folder_of};

/// A call in the middle of the run that returns when a kernel of `duration` ends.
fn wait(trace: &mut Trace, call: &str, start: i64, duration: i64) {
    trace.long_kernel(start - 100, duration + 90);
    trace.call(call, start, duration);
}

fn in_empty_cache(trace: &mut Trace, start: i64, duration: i64) {
    trace.frame("python_function", "serve.py(40): unload", start - 3, duration + 6);
    trace.frame("python_function", "torch/cuda/memory.py(212): empty_cache", start - 2, duration + 4);
    trace.frame("python_function", "<built-in function _cuda_emptyCache>", start - 1, duration + 2);
}

#[test]
fn waits_are_ranked_by_time_lost_with_the_operator_and_line_behind_each() {
    let mut trace = Trace::new();
    trace.check().assert_clean();
    for start in [100 * MS, 200 * MS] {
        trace.frame("python_function", "train.py(12): step", start - 2, 40 * MS);
        trace.frame("python_function", "torch/nn/functional.py(9): linear", start - 1, 39 * MS);
        trace.frame("cpu_op", "aten::mm", start, 30 * MS);
        wait(&mut trace, "cudaDeviceSynchronize", start, 30 * MS);
    }
    in_empty_cache(&mut trace, 400 * MS, 80 * MS);
    wait(&mut trace, "hipFree", 400 * MS, 80 * MS);

    let report = trace.check();
    let line = "serve.py(40): unload > torch/cuda/memory.py(212): empty_cache";
    report.assert_finds(&["free", "device-sync"], &["hipFree", line, "80.0 ms"]);
    let syncs = json!({"kind": "device-sync", "call": "cudaDeviceSynchronize", "operator": "aten::mm",
        "python": "train.py(12): step", "ranks": [0], "count": 2, "total_ns": 60_000_000, "max_ns": 30_000_000,
        "cost_ns": 60_000_000});
    assert_eq!(report.0["waits"][1], syncs);
    assert_eq!(
        report.0["calls"]["device_sync"],
        json!({"count": 3, "total_ns": 60_020_000, "max_ns": 30_000_000})
    );
}

#[test]
fn function_that_opened_an_annotation_and_returned_is_not_behind_its_waits() {
    let mut trace = Trace::new();
    trace.frame("python_function", "train.py(1): main", 20 * MS, 900 * MS);
    trace.frame("python_function", "log.py(5): begin", 30 * MS, 30);
    trace.frame("python_function", "torch/autograd/profiler.py(750): __enter__", 30 * MS + 5, 20);
    trace.frame("user_annotation", "forward", 30 * MS + 10, 500 * MS);
    trace.frame("python_function", "torch/cuda/__init__.py(975): synchronize", 100 * MS - 1, 51 * MS);
    wait(&mut trace, "cudaDeviceSynchronize", 100 * MS, 50 * MS);
    let place = "in forward at train.py(1): main > torch/cuda/__init__.py(975): synchronize";
    trace.check().assert_finds(&["device-sync"], &[place]);
}

#[test]
fn free_after_the_last_work_has_ended_is_listed_but_is_no_problem() {
    let mut trace = Trace::of_rank(0, 1);
    trace.work(0);
    trace.call("cudaFree", 100 * MS, 200 * MS);
    let report = trace.check();
    report.assert_clean();
    assert_eq!(report.kinds("waits"), ["free"]);

    trace.long_kernel(90 * MS, 209 * MS);
    trace.work(500 * MS);
    trace.check().assert_finds(&["free"], &["busy for 199 ms"]);
}

#[test]
fn brief_wait_is_listed_but_is_no_problem() {
    let mut trace = Trace::new();
    wait(&mut trace, "cudaDeviceSynchronize", 100 * MS, 2 * MS);
    let report = trace.check();
    report.assert_clean();
    assert_eq!(report.kinds("waits"), ["device-sync"]);
}

#[test]
fn format_of_2021_gives_its_operator_and_line() {
    let mut trace = Trace::new();
    let operator = trace.frame("Operator", "aten::cudnn_convolution", 100 * MS, 51 * MS);
    operator["args"]["Call stack"] =
        "/env/torch/nn/conv.py(395): forward;net.py(7): forward;main.py(1): <module>".into();
    wait(&mut trace, "cudaFree", 100 * MS, 50 * MS);
    let text = trace.text().replace("\"cuda_runtime\"", "\"Runtime\"").replace("\"kernel\"", "\"Kernel\"");
    let report = crate::profiler::check_bytes(text.replace("\"tid\": 1,", "\"tid\": \"1\","));
    report.assert_finds(&["free"], &["in aten::cudnn_convolution at net.py(7): forward"]);
}

#[test]
fn drivers_call_inside_the_runtimes_is_one_stall() {
    let mut trace = Trace::new();
    wait(&mut trace, "cudaDeviceSynchronize", 100 * MS, 50 * MS);
    trace.frame("cuda_driver", "cuCtxSynchronize", 100 * MS + 1, 50 * MS - 2);
    trace.check().assert_finds(&["device-sync"], &["cudaDeviceSynchronize"]);
}

#[test]
fn closing_sync_is_no_finding_even_across_two_groups() {
    let mut trace = Trace::of_rank(0, 1);
    trace.work(0);
    trace.collective(0, 11 * MS, (12 * MS, 200 * MS));
    trace.collective(1, 11 * MS + 50, (12 * MS, 200 * MS));
    trace.call("cudaDeviceSynchronize", 13 * MS, 200 * MS);
    let report = trace.check();
    report.assert_clean();
    assert_eq!(report.0["waits"], json!([]));

    // With more work after it, only the Python stack can excuse it.
    trace.work(300 * MS);
    trace.check().assert_finds(&["wait-across-groups"], &[]);
    trace.frame("python_function", "torch/autograd/profiler.py(379): __exit__", 13 * MS - 1, 201 * MS);
    trace.check().assert_clean();
}

#[test]
fn sync_is_not_the_closing_one_if_work_follows_whose_launch_was_not_recorded() {
    let mut trace = Trace::of_rank(0, 1);
    trace.work(0);
    wait(&mut trace, "cudaDeviceSynchronize", 100 * MS, 50 * MS);
    trace.check().assert_clean();

    trace.long_kernel(200 * MS, MS);
    trace.events.remove(trace.events.len() - 2);
    trace.check().assert_finds(&["device-sync"], &["50.0 ms"]);
}

#[test]
fn wait_during_a_collective_is_found_however_short_and_is_worse_with_another_group() {
    for call in ["cudaDeviceSynchronize", "cudaFree"] {
        let mut trace = Trace::new();
        trace.collective(0, 99 * MS, (99 * MS + 50, 1400));
        trace.call(call, 100 * MS, 500);
        trace.collective(0, 102 * MS, (103 * MS, 100));
        trace.check().assert_finds(&["wait-during-collective"], &[call, "allreduce of group 0"]);

        trace.collective(1, 101 * MS, (101 * MS + 50, 100));
        trace.check().assert_finds(&["wait-across-groups"], &["group 0", "group 1", "deadlock"]);
    }
}

#[test]
fn collective_that_a_call_cannot_have_waited_for_is_no_hazard() {
    let mut trace = Trace::new();
    trace.collective(0, 99 * MS, (99 * MS + 50, MS - 50));
    trace.call("cudaDeviceSynchronize", 100 * MS, 500);
    trace.collective(0, 200 * MS, (200 * MS + 50, 50 * MS));
    trace.call("cudaFree", 210 * MS, 2);
    trace.call("cudaStreamSynchronize", 220 * MS, 30 * MS + 60);
    trace.check().assert_clean();
}

#[test]
fn rank_that_alone_waits_during_a_collective_is_the_suspect() {
    let mut job = [0, 1, 2].map(|rank| Trace::of_rank(rank, 3));
    for trace in &mut job {
        trace.collective(0, 0, (50, 5 * MS));
        trace.work(10 * MS);
    }
    check_job(&job).assert_clean();
    job[1].call("cudaDeviceSynchronize", MS, 4 * MS + 60);
    let report = check_job(&job);
    assert_eq!((&report.0["suspect_ranks"], &report.0["findings"][0]["ranks"]), (&json!([1]), &json!([1])));
}

/// Thread 2 drives device 1, and goes quiet at 100 ms. Thread 1 frees from then until 400 ms.
fn two_workers() -> Trace {
    let mut trace = Trace::new();
    in_empty_cache(&mut trace, 100 * MS, 300 * MS);
    trace.call("cudaFree", 100 * MS, 300 * MS);
    (trace.thread, trace.device) = (2, 1);
    trace.work(90 * MS);
    trace.work(500 * MS);
    trace
}

#[test]
fn flush_that_waits_for_a_neighbours_device_is_a_convoy() {
    let mut trace = two_workers();
    trace.long_kernel(100 * MS, 300 * MS - 50);
    trace.call("cudaStreamSynchronize", 100 * MS + 10, 300 * MS - 20);
    trace.long_kernel(400 * MS + 50, 90 * MS);
    trace.check().assert_finds(&["convoy"], &["thread 1 wait for device 1", "empty_cache"]);
}

#[test]
fn thread_that_resumes_just_as_a_flush_ends_was_held_up() {
    for (category, name) in [("cpu_op", "aten::empty"), ("cuda_runtime", "cudaLaunchKernel")] {
        let mut trace = two_workers();
        trace.frame(category, name, 350 * MS, 50 * MS + 30);
        let report = trace.check();
        report.assert_finds(&["free", "convoy"], &[]);
        let message = report.0["findings"][1]["message"].as_str().unwrap();
        let parts = ["thread 2", "device 1", name, "50.0 ms", "empty_cache"];
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
    for (start, duration) in [(150 * MS, 100 * MS), (350 * MS, 80 * MS)] {
        let mut trace = two_workers();
        trace.frame("cpu_op", "aten::empty", start, duration);
        trace.check().assert_finds(&["free"], &[]);
    }
}

#[test]
fn freeing_between_all_launches_is_caching_off_unless_the_program_asks_for_it() {
    let mut trace = Trace::new();
    let starts = || (100 * MS..200 * MS).step_by(2000);
    for start in starts() {
        trace.call("cudaMalloc", start - 300, 50);
        wait(&mut trace, "cudaFree", start, MS);
    }
    trace.check().assert_finds(&["caching-off"], &["50 calls"]);
    starts().for_each(|start| in_empty_cache(&mut trace, start, MS));
    trace.check().assert_finds(&["free"], &["empty_cache"]);
}

#[test]
fn long_free_on_an_idle_device_is_start_up_only_once() {
    let mut trace = Trace::new();
    let convolve = |trace: &mut Trace, start| {
        trace.frame("cpu_op", "aten::cudnn_convolution", start, 201 * MS);
        trace.call("cudaFree", start + 10, 200 * MS);
    };
    convolve(&mut trace, 100 * MS);
    let report = trace.check();
    report.assert_clean();
    assert_eq!(report.kinds("notes"), ["start-up"]);

    convolve(&mut trace, 400 * MS);
    trace.check().assert_finds(&["free"], &["200 ms"]);
}

#[test]
fn wait_that_prepares_a_capture_is_a_note() {
    let mut trace = Trace::new();
    wait(&mut trace, "cudaDeviceSynchronize", 100 * MS, 200 * MS);
    trace.call("cudaStreamBeginCapture", 301 * MS, 5);
    let report = trace.check();
    report.assert_clean();
    assert_eq!(report.kinds("notes"), ["graph-capture"]);
}

#[test]
fn first_launch_that_blocks_behind_a_resident_kernel_is_a_lazy_load() {
    let launch = |name, is_behind_resident, kernel| {
        let mut trace = Trace::new();
        if is_behind_resident {
            trace.stream = 8;
            trace.long_kernel(50 * MS, 250 * MS);
            trace.stream = 7;
        }
        trace.launch(name, (100 * MS, 201 * MS), kernel);
        trace.check()
    };
    let report = launch("fresh_kernel", true, (301 * MS + 5, 10));
    report.assert_finds(&["lazy-load"], &["first launch of fresh_kernel", "lazy-load wait", "201 ms"]);
    assert_eq!(report.0["calls"]["device_sync"]["count"], 1, "only the profiler's");

    // A kernel that has run before; a full queue; launches made synchronous; a load on an idle device.
    launch("add_kernel", true, (301 * MS + 5, 10)).assert_clean();
    launch("fresh_kernel", true, (600 * MS, 10)).assert_clean();
    launch("fresh_kernel", false, (100 * MS + 20, 201 * MS - 30)).assert_clean();
    assert_eq!(launch("fresh_kernel", false, (301 * MS + 5, 10)).kinds("notes"), ["start-up"]);
}

#[test]
fn explicit_load_that_waits_for_a_collective_is_a_lazy_load() {
    let mut trace = Trace::new();
    trace.collective(0, 99 * MS, (99 * MS + 50, 4 * MS));
    trace.frame("cuda_driver", "cuModuleLoadData", 100 * MS, 3 * MS + 200);
    trace.check().assert_finds(&["lazy-load"], &["cuModuleLoadData", "allreduce of group 0"]);
}

#[test]
fn trace_that_could_not_show_a_wait_is_never_clean() {
    let without = |categories: &[&str]| {
        let mut trace = Trace::new();
        trace.events.retain(|event| !categories.contains(&event["cat"].as_str().unwrap()));
        trace.check()
    };
    without(&["kernel", "cuda_runtime"]).assert_cannot_tell("ProfilerActivity.CUDA");
    without(&["kernel", "cuda_runtime", "cpu_op"]).assert_cannot_tell("no driver call");
    without(&["kernel"]).assert_cannot_tell("no kernels");
    without(&["cuda_runtime"]).assert_cannot_tell("no driver calls");
    Trace { world_size: 4, ..Trace::new() }.check().assert_cannot_tell("no profile of ranks 1-3");
}

#[test]
fn timelines_share_one_clock_whatever_each_files_base() {
    let mut job = [0, 1].map(|rank| Trace::of_rank(rank, 2));
    for trace in &mut job {
        trace.device = trace.rank;
        trace.work(0);
        trace.collective(0, 20 * MS, (21 * MS, 5 * MS));
        trace.call("cudaFree", 22 * MS, 4 * MS);
    }
    let later =
        job[1].text().replace("\"distributedInfo\"", "\"baseTimeNanoseconds\": 7, \"distributedInfo\"");
    let timelines = check(&[folder_of([later, job[0].text()]).path()], |_, _| {}).unwrap().timelines;
    for (timeline, (rank, base_ns)) in timelines.iter().zip([(0, 0), (1, 7)]) {
        let ([stall], [collective]) = (&timeline.stalls[..], &timeline.collectives[..]) else {
            panic!("{timeline:?}")
        };
        assert_eq!((timeline.rank, stall.device, stall.kind), (Some(rank), Some(rank), StallKind::Free));
        assert_eq!(
            (stall.start_ns, stall.duration_ns, &*stall.thread),
            (22_000_000 + base_ns, 4_000_000, "1")
        );
        assert_eq!((collective.start_ns, &*collective.label), (21_000_000 + base_ns, "allreduce of group 0"));
    }
    assert_eq!(timelines.len(), 2);
}
