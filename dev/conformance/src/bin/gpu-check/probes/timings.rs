//! What the mapping calls and a context event cost on an idle device, alone and beside other processes.

use std::time::{Duration, Instant};

use clearway_conformance::Need::{DeviceEvents, IdleDevice, Mapping};
use clearway_conformance::{Case, Rig};
use clearway_driver::{Backend, Result};

use super::neighbours::{COMPUTING, MAPPING, Neighbours};
use super::{open, timed};
use crate::child::skip;

const SAMPLES: u64 = 1000;

pub(super) const PROBES: &[Case] = &[
    Case { name: "probe_mapping_times", needs: &[Mapping, IdleDevice], run: mapping_times },
    Case { name: "probe_context_event_times", needs: &[DeviceEvents, IdleDevice], run: context_event_times },
    Case {
        name: "probe_context_event_times_beside_a_busy_process",
        needs: &[DeviceEvents, IdleDevice],
        run: |backend| beside(backend, (COMPUTING, 1), context_event_times),
    },
    Case {
        name: "probe_mapping_times_beside_processes_that_map",
        needs: &[Mapping, IdleDevice],
        run: |backend| beside(backend, (MAPPING, (crate::cores() - 1).clamp(1, 7)), mapping_times),
    },
];

fn beside(backend: &dyn Backend, (role, count): (Case, usize), probe: fn(&dyn Backend)) {
    open(backend, 0);
    let Some(mut neighbours) = Neighbours::start(backend, role, count) else {
        skip(format_args!("no other process could use the device"))
    };
    println!("other processes: {count}");
    probe(backend);
    neighbours.assert_still_at_work();
}

fn print_heading(title: &str) {
    println!("{title:44}{:>10}{:>10}{:>10}{:>12}", "median us", "99% us", "most us", "total ms");
}

fn print_row(what: &str, mut times: Vec<Duration>) {
    times.sort_unstable();
    let [median, high, most] =
        [50, 99, 100].map(|rank| times[(times.len() - 1) * rank / 100].as_secs_f64() * 1e6);
    let total = times.iter().sum::<Duration>().as_secs_f64() * 1e3;
    println!("  {what:42}{median:10.1}{high:10.1}{most:10.1}{total:12.1}");
}

/// Takes `count` pages through their whole life, and reports the times of each kind of call.
pub(super) fn map_pages(rig: &Rig, bytes: u64, count: u64, mut report: impl FnMut(&str, Vec<Duration>)) {
    let mut time = |what, count, call: &mut dyn FnMut(u64) -> Result<()>| {
        let times =
            (0..count).map(|at| timed(|| call(at).unwrap_or_else(|error| panic!("{what} {at}: {error}"))).1);
        report(what, times.collect());
    };
    let (device, whole, mut ranges, mut pages) = (&rig.device, count * bytes, Vec::new(), Vec::new());
    let [home, away] = [(); 2].map(|()| device.reserve_addresses(whole).unwrap());
    // SAFETY: the ranges and the pages are ours, and no work uses them. Each call covers whole mappings.
    unsafe {
        time("reserve", count, &mut |_| device.reserve_addresses(bytes).map(|range| ranges.push(range)));
        time("free addresses", count, &mut |at| device.free_addresses(ranges[at as usize], bytes));
        time("create", count, &mut |_| device.create_page(bytes).map(|page| pages.push(page)));
        time("map", count, &mut |at| device.map(home + at * bytes, bytes, pages[at as usize]));
        time("set access", count, &mut |at| device.set_access(home + at * bytes, bytes, &[]));
        time("map at a second address", count, &mut |at| {
            device.map(away + at * bytes, bytes, pages[at as usize])
        });
        time("set access, all in one call", 1, &mut |_| device.set_access(away, whole, &[]));
        time("unmap, all in one call", 1, &mut |_| device.unmap(away, whole));
        time("unmap", count, &mut |at| device.unmap(home + at * bytes, bytes));
        time("release", count, &mut |at| device.release_page(pages[at as usize]));
        [home, away].into_iter().for_each(|range| device.free_addresses(range, whole).unwrap());
    }
}

fn mapping_times(backend: &dyn Backend) {
    let rig = open(backend, 0);
    for bytes in [2u64 << 20, 32 << 20].map(|bytes| bytes.next_multiple_of(rig.granule())) {
        let count = (rig.device.memory_info().unwrap().free_bytes / 2 / bytes).clamp(1, SAMPLES);
        print_heading(&format!("{count} pages of {} MiB", bytes >> 20));
        map_pages(rig, bytes, count, print_row);
    }
}

/// The allocator gives a fresh event 100 us to pass, and the reaper gives it 1 ms.
fn context_event_times(backend: &dyn Backend) {
    let rig = open(backend, 0);
    let (event, cell) = (rig.event(false), rig.memory(4));
    // PyTorch makes its pools of streams all at once.
    for streams in [0, 128] {
        (0..streams).for_each(|_| rig.stream().fill(cell, 0).finish());
        let (start, mut calls, mut passes) = (Instant::now(), Vec::new(), Vec::new());
        while calls.is_empty() || calls.len() < SAMPLES as usize && start.elapsed() < Duration::from_secs(2) {
            calls.push(timed(|| event.record_device()).1);
            passes.push(timed(|| while !event.has_ended() {}).1);
        }
        print_heading(&format!("{} events, with {streams} more streams", calls.len()));
        let late = [100, 1000].map(|us| passes.iter().filter(|time| time.as_micros() > us).count());
        print_row("record", calls);
        print_row("from then until it has passed", passes);
        println!("  {} took over 100 us to pass, and {} over 1 ms", late[0], late[1]);
    }
}
