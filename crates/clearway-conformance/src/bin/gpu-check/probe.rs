//! Measures whether a memory call waits on a busy device, and which other threads it stalls.
//!
//! The memory is never in use, and the busy stream is non-blocking. Either answer passes: vendors
//! promise neither, and the point is to learn which this driver gives.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use clearway_conformance::{Case, Need, Rig};
use clearway_driver::{Address, Backend, Result};

use crate::busy::Busy;

/// How long the device is busy. A call that takes half of it has waited.
const BUSY: Duration = Duration::from_secs(1);

pub(crate) const PROBES: &[Case] = &[
    Case { name: "probe_set_access", needs: &[Need::Mapping], run: probe_set_access },
    Case { name: "probe_unmap", needs: &[Need::Mapping], run: probe_unmap },
    Case { name: "probe_free", needs: &[], run: probe_free },
];

/// Maps one page, for the life of the process.
fn map_page(rig: &Rig) -> (Address, u64) {
    let bytes = rig.device.info().page_granularity.unwrap();
    let (base, page) = (rig.device.reserve_addresses(bytes).unwrap(), rig.device.create_page(bytes).unwrap());
    // SAFETY: both were just made.
    unsafe { rig.device.map(base, bytes, page) }.unwrap();
    (base, bytes)
}

fn probe_set_access(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (base, bytes) = map_page(&rig);
    // SAFETY: it is one whole mapping of ours.
    measure(backend, &rig, || unsafe { rig.device.set_access(base, bytes, &[]) });
}

fn probe_unmap(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (base, bytes) = map_page(&rig);
    // SAFETY: it is one whole mapping of ours, which no work uses.
    unsafe {
        rig.device.set_access(base, bytes, &[]).unwrap();
        measure(backend, &rig, || rig.device.unmap(base, bytes));
    }
}

fn probe_free(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    // Large enough to be an allocation of its own, and not a part of one that the driver keeps.
    let address = rig.device.allocate(64 << 20).unwrap();
    // SAFETY: it is ours, and no work uses it.
    measure(backend, &rig, || unsafe { rig.device.free(address) });
}

fn timed(action: impl FnOnce()) -> Duration {
    let start = Instant::now();
    action();
    start.elapsed()
}

fn verdict(took: Duration, slow: &str, fast: &str) -> String {
    format!("{} ({:.2} ms)", if took >= BUSY / 2 { slow } else { fast }, took.as_secs_f64() * 1e3)
}

/// Makes `call` while device 0 is busy and other threads keep using each device, and prints the result.
fn measure(backend: &dyn Backend, rig: &Rig, call: impl FnOnce() -> Result<()>) {
    let stream = rig.stream();
    let busy = Busy::choose(backend.name(), stream);
    let other = (backend.device_count() > 1).then(|| Rig::open(backend, 1));
    let mut bystanders: Vec<(String, Box<dyn Fn() + Sync>)> = Vec::new();
    for (rig, place) in [(Some(rig), "the same device"), (other.as_ref(), "another device")] {
        let Some(rig) = rig else { continue };
        let (stream, cell) = (rig.stream(), rig.memory(4));
        bystanders.push((format!("queueing work on {place}"), Box::new(move || _ = stream.fill(cell, 0))));
        // Never freed, since a free may itself wait.
        bystanders
            .push((format!("allocating on {place}"), Box::new(|| _ = rig.device.allocate(512).unwrap())));
    }
    // A first call may set things up and wait for that reason.
    bystanders.iter().for_each(|(_, action)| action());

    assert!(busy.start(stream, BUSY), "the kernel could not be launched");
    let (ready, done) = (&Barrier::new(bystanders.len() + 1), &AtomicBool::new(false));
    let (result, took, stalls) = thread::scope(|scope| {
        let watch = |action: &dyn Fn()| {
            ready.wait();
            let mut longest = Duration::ZERO;
            loop {
                thread::sleep(BUSY / 200);
                longest = longest.max(timed(action));
                if done.load(Ordering::Relaxed) {
                    return longest;
                }
            }
        };
        let threads: Vec<_> =
            bystanders.iter().map(|(_, action)| scope.spawn(move || watch(action))).collect();
        ready.wait();
        let mut result = Ok(());
        let took = timed(|| result = call());
        done.store(true, Ordering::Relaxed);
        (result, took, threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>())
    });
    result.unwrap();

    println!("behind {} of {BUSY:?}, the call {}", busy.name(), verdict(took, "waits", "does not wait"));
    for ((what, _), stall) in bystanders.iter().zip(stalls) {
        println!("a thread {what} {}", verdict(stall, "is blocked", "is not blocked"));
    }
}
