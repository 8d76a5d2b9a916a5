//! What the CUDA backend promises beyond the suite, checked on the stand-in driver.

use std::ffi::c_int;
use std::thread;
use std::time::Duration;

use clearway_conformance::Rig;
use clearway_driver::cuda::Cuda;
use clearway_driver::{Backend, ErrorKind, RawStream};
use clearway_testkit::{StandIn, Switches};

fn without(hidden_symbols: &'static [&'static str]) -> StandIn {
    StandIn::with(Switches { hidden_symbols, ..Switches::default() })
}

/// Uses most kinds of call, among them one that fails.
fn exercise(rig: &Rig) {
    let cell = rig.memory(4);
    rig.stream().fill(cell, 1).run(|| ()).read(cell);
    rig.event(false).record_device().finish();
    rig.device.allocate(u64::MAX).unwrap_err();
}

#[test]
fn a_thread_finds_its_context_unchanged() {
    let stand_in = StandIn::new();
    for current in [None, Some(0), Some(1)] {
        let check = || {
            current.inspect(|&device| stand_in.set_current_device(device));
            exercise(&Rig::open(&stand_in.cuda(), 1));
            stand_in.current_device()
        };
        assert_eq!(thread::scope(|scope| scope.spawn(check).join().unwrap()), current);
    }
    assert_eq!([0, 1].map(|device| stand_in.counter(device, "misuses")), [0; 2]);
    assert_eq!([0, 1].map(|device| stand_in.counter(device, "allocs")), [0, 3]);
}

#[test]
fn a_device_that_was_not_opened_is_not_touched() {
    let stand_in = StandIn::new();
    let retains = || [0, 1].map(|device| stand_in.counter(device, "context_retains"));
    assert_eq!((stand_in.cuda().device_count(), retains()), (2, [0, 0]));
    let rig = Rig::open(&stand_in.cuda(), 1);
    exercise(&rig);
    assert_eq!(rig.device.can_access_peer(0), Ok(true));
    assert!(rig.device.enable_peer_access(0).unwrap_err().message.contains("cuda:0 is not open"));
    stand_in.cuda().open(1).unwrap();
    assert_eq!(retains(), [0, 1]);
}

#[test]
fn no_call_waits_unless_it_says_so() {
    let stand_in = StandIn::new();
    let rig = Rig::open(&stand_in.cuda(), 0);
    exercise(&rig);
    for counter in ["device_syncs", "implicit_syncs", "stream_syncs", "event_syncs"] {
        assert_eq!(stand_in.counter(0, counter), 0, "{counter}");
    }
}

#[test]
fn the_first_sticky_error_is_latched() {
    let stand_in = StandIn::new();
    let (device, other) = (stand_in.cuda().open(0).unwrap(), Rig::open(&stand_in.cuda(), 1));
    stand_in.inject_sticky_error(0);
    assert_eq!(device.fault(), None, "asking for the fault makes no driver call");
    let fault = device.allocate(512).unwrap_err();
    assert_eq!((fault.kind, fault.code), (ErrorKind::Sticky, Some(700)));
    assert!(fault.message.contains("512 bytes on cuda:0 gave CUDA_ERROR_ILLEGAL_ADDRESS"), "{fault}");
    stand_in.inject_status(0, 719);
    assert_eq!((device.synchronize(), device.fault()), (Err(fault.clone()), Some(&fault)));
    exercise(&other);
}

#[test]
fn exactly_the_fatal_statuses_are_sticky() {
    let fatal = [4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
    for status in fatal.into_iter().chain([1, 2, 400, 701, 712, 713, 720, 801, 900, 999, 12345]) {
        let stand_in = StandIn::new();
        let device = stand_in.cuda().open(0).unwrap();
        stand_in.inject_status(0, status);
        assert_eq!(device.memory_info().unwrap_err().code, Some(status));
        assert_eq!(device.fault().is_some(), fatal.contains(&status), "status {status}");
    }
}

#[test]
fn a_driver_without_context_events_lacks_only_those() {
    let stand_in = without(&["cuCtxRecordEvent"]);
    let rig = Rig::open(&stand_in.cuda(), 0);
    assert!(!rig.device.info().has_device_events && rig.device.info().page_granularity.is_some());
    // SAFETY: the event is the rig's.
    let error = unsafe { rig.device.record_device_event(rig.event(false).raw()) }.unwrap_err();
    assert!(error.kind == ErrorKind::Unsupported && error.message.contains("cuCtxRecordEvent"), "{error}");
}

#[test]
fn a_driver_without_one_mapping_call_lacks_only_mapping() {
    let stand_in = without(&["cuMemSetAccess"]);
    let rig = Rig::open(&stand_in.cuda(), 0);
    assert_eq!((rig.device.info().page_granularity, rig.device.info().maps_by_default), (None, false));
    let error = rig.device.create_page(2 << 20).unwrap_err();
    assert!(error.kind == ErrorKind::Unsupported && error.message.contains("cuMemSetAccess"), "{error}");
    exercise(&rig);
}

#[test]
fn a_driver_without_graphs_or_ipc_lacks_only_those() {
    let stand_in = without(&["cuGraphLaunch", "cuIpcCloseMemHandle"]);
    let rig = Rig::open(&stand_in.cuda(), 0);
    // SAFETY: the stream and the memory are the rig's.
    let results = unsafe {
        [
            rig.device.begin_capture(rig.stream().raw()),
            rig.device.export_memory(rig.memory(4).address()).map(drop),
        ]
    };
    for (error, symbol) in
        results.map(Result::unwrap_err).iter().zip(["cuGraphLaunch", "cuIpcCloseMemHandle"])
    {
        assert!(error.kind == ErrorKind::Unsupported && error.message.contains(symbol), "{error}");
    }
    exercise(&rig);
}

#[test]
fn the_backend_names_its_library_and_maps_by_default() {
    let stand_in = StandIn::new();
    let library = stand_in.cuda().library().unwrap();
    assert_eq!((library.path.as_ref(), &*library.version), (stand_in.path(), "13.2"));
    assert!(stand_in.cuda().open(0).unwrap().info().maps_by_default);
}

#[test]
fn a_missing_library_symbol_or_device_is_an_error_that_names_it() {
    let (old, empty) =
        (without(&["cuLaunchHostFunc"]), StandIn::with(Switches { devices: 0, ..Switches::default() }));
    for (path, cause) in [
        ("/nonexistent/libcuda.so.1".as_ref(), "/nonexistent/libcuda.so.1"),
        (old.path(), "cuLaunchHostFunc"),
        (empty.path(), "CUDA_ERROR_NO_DEVICE"),
    ] {
        let error = Cuda::load_from(path).unwrap_err();
        assert!(error.kind == ErrorKind::Unsupported && error.message.contains(cause), "{error}");
    }
}

#[test]
fn allocating_is_allowed_during_a_capture_and_the_threads_mode_is_restored() {
    const GLOBAL: c_int = 0;
    let stand_in = StandIn::new();
    let rig = Rig::open(&stand_in.cuda(), 0);
    let (stream, mut mode, mut graph) = (rig.stream().raw().0, GLOBAL, 0);
    // SAFETY: those are their signatures, the stream is the rig's, and the pointers are to locals.
    let allocated = unsafe {
        type Exchange = unsafe extern "C" fn(*mut c_int) -> c_int;
        type Begin = unsafe extern "C" fn(usize, c_int) -> c_int;
        type End = unsafe extern "C" fn(usize, *mut usize) -> c_int;
        assert_eq!(stand_in.symbol::<Begin>("cuStreamBeginCapture_v2")(stream, GLOBAL), 0);
        let allocated = rig.device.allocate(1);
        stand_in.symbol::<Exchange>("cuThreadExchangeStreamCaptureMode")(&mut mode);
        stand_in.symbol::<End>("cuStreamEndCapture")(stream, &mut graph);
        allocated
    };
    assert_eq!((allocated.err(), mode), (None, GLOBAL));
}

#[test]
fn the_backend_runs_with_every_switch_off() {
    let stand_in = StandIn::with(Switches::plain());
    let rig = Rig::open(&stand_in.cuda(), 0);
    exercise(&rig);
    let cell = rig.memory(4);
    assert_eq!(rig.stream().fill(cell, 1).read(cell), [0; 4]);
    let stream = rig.stream().capture().repeat(|| unreachable!("these graphs replay nothing"));
    stream.launch(stream.end_capture().unwrap()).finish();
    let _gate = rig.per_thread_stream().gate();
    assert!(!thread::scope(|scope| scope.spawn(|| rig.per_thread_stream().is_idle()).join().unwrap()));
    assert_eq!(stand_in.counter(0, "misuses"), 0);
}

#[test]
fn stand_ins_share_no_state() {
    for switches in [Switches::default(), Switches::plain()] {
        let (busy, idle) = (StandIn::with(switches.clone()), StandIn::with(switches));
        let devices = [&busy, &idle].map(|stand_in| stand_in.cuda().open(0).unwrap());
        devices[0].allocate(512).unwrap();
        // SAFETY: the default stream is always live.
        let idleness = unsafe {
            busy.busy(0, RawStream::DEFAULT, Duration::from_secs(3600));
            devices.map(|device| device.query_stream(RawStream::DEFAULT))
        };
        assert_eq!(idleness, [Ok(false), Ok(true)]);
        assert_eq!([busy.counter(0, "allocs"), idle.counter(0, "allocs")], [1, 0]);
        busy.reset_counters();
        assert_eq!([busy.counter(0, "allocs"), busy.counter(0, "bytes_in_use")], [0, 512]);
    }
}
