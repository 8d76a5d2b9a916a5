//! Which calls invalidate a capture that is open on a non-blocking stream.
//!
//! The capture is begun as another library would begin it, unknown to the backend. The calls are made in relaxed mode.

use std::thread;

use clearway_conformance::{Case, Need, Rig};
use clearway_driver::{Backend, RawStream};

use super::raw::{GLOBAL, RELAXED, Raw};
use super::{
    Call, Prepare, context_event, create, free, free_pinned, map, open, release, set_access, synchronize,
    unmap,
};

macro_rules! probes {
    (asking { $($query:ident $names:expr;)* } beside { $($call:ident [$($need:ident)*];)* }) => {
        pub(super) const PROBES: &[Case] = &[
            $(Case {
                name: concat!("probe_asking_a_capturing_stream_its_", stringify!($query)),
                needs: &[],
                run: |backend| ask(backend, $names),
            },)*
            $(Case {
                name: concat!("probe_capture_beside_", stringify!($call)),
                needs: &[$(Need::$need),*],
                run: |backend| call_from_another_thread(backend, $call),
            },)*
        ];
    };
}

probes! {
    asking {
        flags ["cuStreamGetFlags", "hipStreamGetFlags"];
        priority ["cuStreamGetPriority", "hipStreamGetPriority"];
        context ["cuStreamGetCtx", "hipStreamGetCtx"];
        green_context ["cuStreamGetCtx_v2", "hipStreamGetCtx_v2"];
        device ["cuStreamGetDevice", "hipStreamGetDevice"];
        id ["cuStreamGetId", "hipStreamGetId"];
    }
    beside {
        nothing [];
        context_event [DeviceEvents];
        synchronize [];
        free [];
        free_pinned [];
        unmap [Mapping];
        release [Mapping];
        create [Mapping];
        map [Mapping];
        set_access [Mapping];
        default_stream_event [];
        default_stream_query [];
        earlier_event_query [];
    }
}

/// The control, which no driver can object to.
fn nothing(_: &'static Rig) -> Call {
    Box::new(|| Ok(()))
}

fn default_stream_event(rig: &'static Rig) -> Call {
    let (device, event) = (&rig.device, rig.event(false).raw());
    // SAFETY: the event is the rig's.
    Box::new(move || unsafe {
        device.record_event(event, RawStream::DEFAULT)?;
        device.query_event(event).map(drop)
    })
}

fn default_stream_query(rig: &'static Rig) -> Call {
    // SAFETY: the default stream is always live.
    Box::new(|| unsafe { rig.device.query_stream(RawStream::DEFAULT) }.map(drop))
}

fn earlier_event_query(rig: &'static Rig) -> Call {
    let event = rig.default_stream().record().raw();
    // SAFETY: the event is the rig's.
    Box::new(move || unsafe { rig.device.query_event(event) }.map(drop))
}

fn call_from_another_thread(backend: &dyn Backend, prepare: Prepare) {
    let rig = open(backend, 0);
    let mut calls = vec![prepare(rig), prepare(rig)];
    in_each_mode(backend, rig, |raw, _| {
        let call = calls.pop().unwrap();
        let relaxed = || {
            raw.relax();
            call().map_err(|error| error.to_string())
        };
        thread::scope(|scope| scope.spawn(relaxed).join().unwrap())
    });
}

/// The capturing thread asks, as it does when a stream's first allocation is in a capture.
fn ask(backend: &dyn Backend, names: [&str; 2]) {
    let rig = open(backend, 0);
    in_each_mode(backend, rig, |raw, stream| {
        let mut answers = [0u64; 2];
        let [first, second] = answers.each_mut().map(|answer| std::ptr::from_mut(answer).expose_provenance());
        raw.relax();
        // SAFETY: each query takes a stream, and writes one or two answers of at most 64 bits.
        match unsafe { raw.call(rig, names, [stream.0, first, second]) } {
            0 => Ok(()),
            status => Err(format!("status {status}")),
        }
    });
}

/// PyTorch captures in global mode, and CuPy in relaxed mode.
fn in_each_mode(
    backend: &dyn Backend,
    rig: &Rig,
    mut action: impl FnMut(&Raw, RawStream) -> Result<(), String>,
) {
    let (raw, cell) = (Raw::of(backend), rig.memory(4));
    for (name, mode, stream) in [("global", GLOBAL, rig.stream()), ("relaxed", RELAXED, rig.stream())] {
        let (handle, mut graph) = (stream.raw().0, 0usize);
        // SAFETY: it takes a stream and a mode.
        let begun =
            unsafe { raw.call(rig, ["cuStreamBeginCapture_v2", "hipStreamBeginCapture"], [handle, mode, 0]) };
        assert_eq!(begun, 0, "a {name} capture could not begin");
        stream.fill(cell, 1);
        let call = action(&raw, stream.raw())
            .map_or_else(|why| format!("is refused: {why}"), |()| "succeeds".into());
        let out = (&raw mut graph).expose_provenance();
        // SAFETY: it takes a stream, and writes a handle.
        let fate =
            match unsafe { raw.call(rig, ["cuStreamEndCapture", "hipStreamEndCapture"], [handle, out, 0]) } {
                0 => "stays valid".to_owned(),
                status => format!("is INVALIDATED (status {status})"),
            };
        println!("a {name} capture {fate}, and the call {call}");
    }
}
