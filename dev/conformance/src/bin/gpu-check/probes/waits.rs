//! Whether a call waits for a busy stream, and which other threads it stalls. The memory is never in use.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use clearway_conformance::{Case, Need, Rig, Stream};
use clearway_driver::Backend;

use super::busy::Busy;
use super::{
    Prepare, allocate, allocate_pinned, context_event, create, free, free_pinned, map, open, release,
    set_access, synchronize, timed, unmap,
};

/// How long the device is busy. A call that takes half of it has waited.
const BUSY: Duration = Duration::from_secs(1);

/// PyTorch runs on the default stream, which a driver may wait for where it waits for no other.
macro_rules! probes {
    ($($call:ident [$($need:ident)*];)*) => {
        pub(super) const PROBES: &[Case] = &[$(
            Case {
                name: concat!("probe_", stringify!($call), "_behind_the_default_stream"),
                needs: &[$(Need::$need,)* Need::IdleDevice],
                run: |backend| measure(backend, Rig::default_stream, $call),
            },
            Case {
                name: concat!("probe_", stringify!($call), "_behind_a_non_blocking_stream"),
                needs: &[$(Need::$need,)* Need::IdleDevice],
                run: |backend| measure(backend, Rig::stream, $call),
            },
        )*];
    };
}

probes! {
    set_access [Mapping];
    unmap [Mapping];
    map [Mapping];
    create [Mapping];
    release [Mapping];
    context_event [DeviceEvents];
    allocate [];
    free [];
    allocate_pinned [];
    free_pinned [];
    synchronize [];
}

fn verdict(took: Duration, slow: &str, fast: &str) -> String {
    format!("{} ({:.2} ms)", if took >= BUSY / 2 { slow } else { fast }, took.as_secs_f64() * 1e3)
}

/// Makes a call while device 0 is busy and other threads keep using each device, and prints the result.
fn measure(backend: &dyn Backend, stream: fn(&'static Rig) -> Stream<'static>, prepare: Prepare) {
    let rig = open(backend, 0);
    let (stream, busy, call) = (stream(rig), Busy::choose(backend, rig), prepare(rig));
    let other = (backend.device_count() > 1).then(|| open(backend, 1));
    let mut bystanders: Vec<(String, Box<dyn Fn() + Sync>)> = Vec::new();
    for (rig, place) in [(Some(rig), "the same device"), (other, "another device")] {
        let Some(rig) = rig else { continue };
        let (stream, cell) = (rig.stream(), rig.memory(4));
        bystanders.push((format!("queueing a fill on {place}"), Box::new(move || _ = stream.fill(cell, 0))));
        // Never freed, since a free may itself wait. It is too large to come from a block that the driver keeps.
        let allocate = || _ = rig.device.allocate(2 << 20).unwrap();
        bystanders.push((format!("allocating on {place}"), Box::new(allocate)));
    }
    if let Busy::Kernel { .. } = busy {
        let stream = rig.stream();
        let launch = move || _ = busy.start(rig, stream, Duration::ZERO);
        bystanders.push(("launching a kernel on the same device".to_owned(), Box::new(launch)));
    }
    // A first call may set things up and wait for that reason.
    bystanders.iter().for_each(|(_, action)| action());

    let (ready, done) = (&Barrier::new(bystanders.len() + 1), &AtomicBool::new(false));
    let watch = |action: &dyn Fn()| {
        ready.wait();
        let mut longest = Duration::ZERO;
        loop {
            thread::sleep(BUSY / 100);
            longest = longest.max(timed(action).1);
            if done.load(Ordering::Relaxed) {
                return longest;
            }
        }
    };
    let work = busy.start(rig, stream, BUSY);
    let ((result, took), stalls) = thread::scope(|scope| {
        let threads: Vec<_> = bystanders.iter().map(|(_, action)| scope.spawn(|| watch(action))).collect();
        ready.wait();
        let outcome = timed(call);
        done.store(true, Ordering::Relaxed);
        (outcome, threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>())
    });
    result.unwrap();

    println!("behind {} of {BUSY:?}, the call {}", busy.name(), verdict(took, "waits", "does not wait"));
    for ((what, _), stall) in bystanders.iter().zip(stalls) {
        println!("a thread {what} {}", verdict(stall, "is blocked", "is not blocked"));
    }
    drop(work);
    stream.finish();
}
