use std::fmt::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clearway::check::{CallSite, Use, WaitKind, allow_device_waits};
use clearway::{Error, Guard};
use clearway_testkit::PATIENCE;
use serde_json::Value;
use tracing::span::{Attributes, Id, Record};

use crate::fabric::{checked, devices, group};
use crate::races::declare;
use crate::rig::{A_WHILE, Driver, GIB, MIB, MODES, Rig, blank, hold, out_of_memory};

/// Writes down the fields of each span and event.
#[derive(Clone, Default)]
pub(crate) struct Listener(Arc<Mutex<String>>);

impl tracing::field::Visit for Listener {
    fn record_debug(&mut self, field: &tracing::field::Field, value: &dyn std::fmt::Debug) {
        write!(self.0.lock().unwrap(), "{field}={value:?} ").unwrap();
    }
}

impl tracing::Subscriber for Listener {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        span.record(&mut self.clone());
        Id::from_u64(1)
    }

    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut self.clone());
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn every_host_wait_is_counted_with_its_reason_length_and_line_with_the_checker_off() {
    let [device] = devices(checked().check(false).host_capacity(64 * MIB).oom_wait(A_WHILE));
    let [stream, other] = [(); 2].map(|()| device.new_stream().unwrap());
    let (small, large) = (stream.upload(&[1u8]).unwrap(), blank(&stream, 48 * MIB));
    let (mut pinned, busy) = (device.pinned_zeros::<u8>(1).unwrap(), hold(&other));
    other.run(&large, |_| ()).and(other.copy_to_host(&small, &mut pinned)).unwrap();
    drop(large);
    assert_eq!(device.checker().waits(), []);

    let line = line!();
    (0..3).for_each(|_| stream.synchronize().unwrap());
    stream.download(&small).unwrap();
    stream.staged(&small, |_| ()).unwrap();
    other.record().unwrap().wait_timeout(A_WHILE).unwrap_err();
    pinned.read_timeout(A_WHILE, |_| ()).unwrap_err();
    out_of_memory(stream.zeros::<u8>(48 << 20));
    device.trim_timeout(A_WHILE).unwrap();
    device.interop().may_wait("legacy_free", || drop(busy)).unwrap();
    device.synchronize().unwrap();

    let mut waits = device.checker().waits();
    assert!(waits.is_sorted_by_key(|wait| std::cmp::Reverse(wait.total)));
    assert!(waits.iter().all(|wait| wait.site.file() == file!() && wait.device == "host:0"), "{waits:?}");
    waits.sort_by_key(|wait| wait.site.line());
    let seen: Vec<_> =
        waits.iter().map(|wait| (wait.site.line() - line, wait.call, wait.kind, wait.count)).collect();
    let expected = [
        (1, "Stream::synchronize", WaitKind::Stream, 3),
        (2, "download", WaitKind::Stream, 1),
        (3, "staged", WaitKind::Stream, 1),
        (4, "Event::wait", WaitKind::Event, 1),
        (5, "PinnedBuffer::read", WaitKind::Event, 1),
        (6, "an allocation", WaitKind::Memory, 1),
        (7, "trim_timeout", WaitKind::Memory, 1),
        (8, "legacy_free", WaitKind::Library, 1),
        (9, "Device::synchronize", WaitKind::Device, 1),
    ];
    assert_eq!(seen, expected);
    assert!(waits[3].longest >= A_WHILE && waits[0].longest <= waits[0].total);
}

#[test]
fn a_librarys_calls_are_reported_at_its_users_line_until_it_returns() {
    #[track_caller]
    fn library(stream: &clearway::Stream, depth: u32) {
        let _site = CallSite::enter();
        (0..depth).for_each(|_| library(stream, 0));
        stream.synchronize().unwrap();
    }
    let [device] = devices(checked());
    let (stream, line) = (device.new_stream().unwrap(), line!());
    library(&stream, 2);
    stream.synchronize().unwrap();
    let mut waits = Vec::from_iter(device.checker().waits().iter().map(|w| (w.site.line() - line, w.count)));
    waits.sort();
    assert_eq!(waits, [(1, 3), (2, 1)]);
}

#[test]
fn a_strict_runtime_refuses_each_wait_for_a_device_unless_it_is_allowed() {
    let set_up = |builder: clearway::Builder| builder.strict(true).empty_cache_wait(2 * PATIENCE);
    Rig::new(Driver::host(GIB, None), MODES[0], set_up).run(|rig| {
        let (device, [stream, other]) = (rig.device(0), rig.streams());
        let (busy, guard) = (hold(&other), Guard::new("legacy_solve").waits_for_device());
        rig.cache(&stream, 8 * MIB);
        let refused = [
            device.synchronize(),
            device.synchronize_timeout(PATIENCE),
            device.trim_timeout(PATIENCE).map(drop),
            device.interop().may_wait("legacy_free", || panic!("it was called")),
            // SAFETY: it queues nothing.
            unsafe { stream.guarded(&guard, (), |()| panic!("it was called")) },
        ];
        for error in refused.map(Result::unwrap_err) {
            assert!(matches!(error, Error::DeviceWait { site, .. } if site.file() == file!()), "{error}");
        }
        assert!(rig.runtime.empty_cache(Some(0)).unwrap().pending_bytes > 0);
        stream.synchronize().unwrap();
        drop(busy);
        allow_device_waits(|| device.synchronize_timeout(PATIENCE)).unwrap();
        assert!(
            device
                .synchronize_timeout(Duration::ZERO)
                .is_err_and(|e| e.to_string().contains("CLEARWAY_STRICT"))
        );
    });
}

#[test]
fn waits_are_spans_and_findings_are_warnings_in_tracing() {
    let ([device], listener) = (devices(checked()), Listener::default());
    tracing::subscriber::with_default(listener.clone(), || {
        let streams = [(); 2].map(|()| device.new_stream().unwrap());
        streams.iter().for_each(|stream| declare(stream, "kernel", Use::write_range(4096, 8)));
        // Another test's thread may have been first to a call site, and have found nobody listening.
        while !listener.0.lock().unwrap().contains("kind=") {
            tracing::callsite::rebuild_interest_cache();
            streams[0].synchronize().unwrap();
        }
        declare(&streams[0], "kernel", Use::write_range(4096, 8));
    });
    let heard = listener.0.lock().unwrap();
    let span = format!("kind=\"stream\" call=\"Stream::synchronize\" site={}", file!());
    assert!(heard.contains(&span) && heard.contains("message=data race"), "{heard}");
}

/// The phase, category and name of each event that is not metadata.
fn events(path: &std::path::Path) -> Vec<String> {
    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let (rows, events): (Vec<_>, Vec<_>) =
        trace["traceEvents"].as_array().unwrap().iter().partition(|e| e["ph"] == "M");
    let describe = |event: &Value| {
        assert!(event["ts"].is_f64() && event["dur"].is_f64() == (event["ph"] == "X"), "{event}");
        assert!(event["args"]["site"].as_str().unwrap().starts_with(file!()), "{event}");
        assert!(event["tid"] == 0 || rows.iter().any(|row| row["tid"] == event["tid"]), "{event}");
        ["ph", "cat", "name"].map(|key| event[key].as_str().unwrap()).join(" ")
    };
    events.into_iter().map(describe).collect()
}

#[test]
fn a_run_is_saved_as_a_chrome_trace_of_its_latest_events() {
    let ([device], folder) = (devices(checked()), tempfile::tempdir().unwrap());
    let (checker, path) = (device.checker(), folder.path().join("run.json"));
    let ([alone], [stream, other]) =
        (group("alone", [&device]), [(); 2].map(|()| device.new_stream().unwrap()));
    checker.record_trace(100);
    let sum = alone.all_reduce(&stream).unwrap();
    declare(&other, "kernel", Use::read(&sum));
    stream.synchronize().unwrap();
    checker.save_trace(&path).unwrap();
    let mut all = events(&path);
    all.sort();
    let collective = ["b collective all_reduce", "e collective all_reduce", "i finding race"];
    let launches = ["i launch all_reduce", "i launch kernel", "i launch upload"];
    assert_eq!(all, [&["X stream Stream::synchronize"][..], &collective, &launches].concat());

    checker.record_trace(2);
    ["a", "b", "c"].into_iter().for_each(|name| declare(&other, name, Use::read(&sum)));
    checker.save_trace(&path).unwrap();
    assert_eq!(events(&path), ["i launch b", "i launch c"]);
    assert!(
        checker.save_trace(path.join("under a file")).unwrap_err().to_string().contains("cannot be written")
    );
}

#[test]
fn the_trace_file_is_written_when_the_runtime_is_dropped_or_the_process_exits() {
    if std::env::var_os("CLEARWAY_TRACE_FILE").is_some() {
        return clearway::Device::open(0).unwrap().synchronize().unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let [device] = devices(checked().check(false).trace_file(folder.path().join("dropped.json")));
    device.synchronize().unwrap();
    drop(device);
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.arg("the_trace_file_is_written").env("CLEARWAY_TRACE_FILE", folder.path().join("Exit-%p.json"));
    let mut child =
        child.env("CLEARWAY_BACKEND", "host").stdout(std::process::Stdio::null()).spawn().unwrap();
    assert!(child.wait().unwrap().success());
    for name in ["dropped.json".to_owned(), format!("Exit-{}.json", child.id())] {
        assert_eq!(events(&folder.path().join(name)), ["X device Device::synchronize"]);
    }
}

#[test]
fn a_trace_has_every_key_of_version_1_with_its_type() {
    const VERSION_1: &str = r#"{"format": "clearway-trace", "version": 1, "baseTimeNanoseconds": 1, "traceEvents": [
{"args":{"name":"clearway"},"name":"process_name","ph":"M","pid":7},
{"args":{"site":"a.rs:1:1"},"cat":"launch","name":"upload","ph":"i","pid":7,"s":"t","tid":3,"ts":0.5},
{"args":{"collective":"","site":"a.rs:2:1"},"cat":"collective","id":2,"name":"all_reduce","ph":"b","pid":7,"tid":0,"ts":1.5},
{"args":{"collective":"","site":"a.rs:2:1"},"cat":"collective","id":2,"name":"all_reduce","ph":"e","pid":7,"tid":0,"ts":2.5},
{"args":{"finding":"","site":"a.rs:3:1"},"cat":"finding","name":"race","ph":"i","pid":7,"s":"p","tid":0,"ts":3.5},
{"args":{"device":"host:0","site":"a.rs:4:1"},"cat":"stream","dur":0.5,"name":"Stream::synchronize","ph":"X","pid":7,"tid":2,"ts":4.5},
{"args":{"name":"thread main"},"name":"thread_name","ph":"M","pid":7,"tid":2}
]}"#;
    fn fits(old: &Value, new: &Value) -> bool {
        let is_fixed = |key: &str| ["format", "version", "ph", "cat", "s"].contains(&key);
        match (old, new) {
            (Value::Object(old), _) => old
                .iter()
                .all(|(key, old)| if is_fixed(key) { *old == new[key] } else { fits(old, &new[key]) }),
            (Value::Array(old), Value::Array(new)) => {
                old.iter().all(|old| new.iter().any(|new| fits(old, new)))
            }
            _ => std::mem::discriminant(old) == std::mem::discriminant(new),
        }
    }
    let ([device], folder) = (devices(checked()), tempfile::tempdir().unwrap());
    let ([alone], [stream, other]) =
        (group("alone", [&device]), [(); 2].map(|()| device.new_stream().unwrap()));
    device.checker().record_trace(100);
    let (sum, path) = (alone.all_reduce(&stream).unwrap(), folder.path().join("run.json"));
    declare(&other, "kernel", Use::read(&sum));
    stream.synchronize().and_then(|()| device.checker().save_trace(&path)).unwrap();
    let text = std::fs::read_to_string(path).unwrap();
    let [old, new] = [VERSION_1, &text].map(|text| serde_json::from_str(text).unwrap());
    assert!(fits(&old, &new), "{text}");
}

#[test]
fn a_wait_for_another_threads_workspace_has_a_deadline_and_is_counted() {
    let [device] = devices(checked().check(false));
    let stream = device.new_stream().unwrap();
    let from_another_thread = |_| {
        std::thread::scope(|scope| {
            scope.spawn(|| stream.with_workspace_timeout(8, Duration::ZERO, drop)).join()
        })
    };
    let outcome = stream.with_workspace(8, from_another_thread).unwrap().unwrap();
    assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
    stream.with_workspace_timeout(8, Duration::ZERO, drop).unwrap();
    let waits: Vec<_> = device.checker().waits().iter().map(|wait| (wait.kind, wait.count)).collect();
    assert_eq!(waits, [(WaitKind::Thread, 1)]);
}
