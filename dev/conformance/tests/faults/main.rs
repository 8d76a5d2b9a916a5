//! Fails each call to the driver and the libraries in turn, over a scenario that uses every feature.
//!
//! Where a part calls one function many times, only some of those calls are failed, unless `FAULTS_EVERY_CALL=1`.

mod rig;
mod saboteur;
mod scenario;
mod tracker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use clearway::CollectiveErrorKind::Timeout;
use clearway::Error::{Collective, DeviceFailed};
use clearway::PoolOptions;
use clearway_math::Error::Runtime;
use clearway_testkit::{BlasVendor, PATIENCE};

use rig::{CHECKED, MAPPED, MIB, Machine, Rig, SEGMENT, SetUp};
use saboteur::{Effect, Fault, selects_a_device};
use scenario::{PARTS, Part};

const INVALID: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;

/// The faults to try, given how often an undisturbed run calls each function.
fn faults(calls: &[(&'static str, usize)]) -> Vec<Fault> {
    let every = std::env::var_os("FAULTS_EVERY_CALL").is_some_and(|value| value == "1");
    let mut faults = Vec::new();
    for &(function, count) in calls {
        let takes_memory = ["MemAlloc", "Malloc", "HostAlloc", "MemCreate", "MemMap", "MemSetAccess"];
        let can_run_out = takes_memory.iter().any(|name| function.contains(name));
        let most = if selects_a_device(function) || count > 60 { 3 } else { 12 };
        let step = if every { 1 } else { count.div_ceil(most) | 1 };
        for nth in (1..=count).step_by(step) {
            let statuses = [INVALID].into_iter().chain(can_run_out.then_some(OUT_OF_MEMORY));
            faults.extend(statuses.map(|status| Fault { function, nth, effect: Effect::Refuse(status) }));
        }
    }
    faults
}

/// Runs a part with a fault and again without, and then lets go of everything. Tells whether the fault
/// became an error.
fn survives(machine: &Machine, set_up: SetUp, part: &Part, fault: Option<Fault>) -> bool {
    let (rig, mut failed) = (Rig::open(machine, set_up).unwrap(), false);
    machine.saboteur.arm(fault);
    if let Err(error) = (part.run)(&rig) {
        let fault = fault.unwrap_or_else(|| panic!("{error}"));
        // A rank may have given up on the one with the cause, or on one that was only slow.
        let is_timeout = matches!(&error, Runtime(Collective(error)) if error.kind == Timeout);
        assert!(
            is_timeout || machine.saboteur.has_struck() && fault.explains(&error),
            "this does not name the cause: {error}"
        );
        failed = true;
    }
    if machine.saboteur.has_struck() {
        let again = (part.run)(&rig).or_else(|error| match error {
            // Whether it needs one more handle, beside the first run's cache, depends on timing.
            clearway_math::Error::NoRoomForHandle { .. } => {
                rig.device.clear_workspaces();
                rig.device.trim_timeout(clearway_testkit::PATIENCE)?;
                (part.run)(&rig)
            }
            other => Err(other),
        });
        again.unwrap_or_else(|error| panic!("the device is no longer usable: {error}"));
        rig.check_accounts();
    }
    drop(rig);
    machine.check_nothing_is_left(fault);
    failed
}

/// Tries each fault, and then names all with which `test` panicked.
fn try_each(what: &str, faults: &[Fault], mut test: impl FnMut(Fault)) -> Vec<String> {
    let mut failures: Vec<&Fault> = Vec::new();
    for fault in faults {
        let is_known = failures.iter().any(|other| other.function == fault.function);
        if !is_known && catch_unwind(AssertUnwindSafe(|| test(*fault))).is_err() {
            println!("that was in {what}, with {fault:?}\n");
            failures.push(fault);
        }
    }
    failures.iter().map(|fault| format!("{} in {what}", fault.function)).collect()
}

fn each_call_fails_in_turn(release: BlasVendor, set_up: SetUp, takes: impl Fn(&Part) -> bool) {
    let (mut spare, mut failures) = (None, Vec::new());
    for part in PARTS.iter().filter(|part| takes(part)) {
        let machine = spare.get_or_insert_with(|| Machine::new(release));
        survives(machine, set_up, part, None);
        let (faults, mut errors) = (faults(&machine.saboteur.calls()), 0);
        let start = Instant::now();
        failures.extend(try_each(part.name, &faults, |fault| {
            let machine = spare.take().unwrap_or_else(|| Machine::new(release));
            errors += usize::from(survives(&machine, set_up, part, Some(fault)));
            spare = Some(machine).filter(Machine::is_as_new);
        }));
        let (name, count, time) = (part.name, faults.len(), start.elapsed());
        println!("{release:?}, {name}: {count} faults in {time:.0?}, of which {errors} became errors");
        assert!(errors > 0, "{} hid every fault", part.name);
    }
    assert_eq!(failures, [""; 0]);
}

macro_rules! on_each_platform {
    ($($test:ident: $release:ident, $set_up:ident, $takes:expr;)*) => {
        mod a_refused_call_is_an_error_that_leaks_nothing_and_leaves_the_device_usable {
            use super::*;
            $(#[test]
            fn $test() {
                each_call_fails_in_turn(BlasVendor::$release, $set_up, $takes);
            })*
        }
    };
}

on_each_platform! {
    in_the_runtime_on_cuda: Cuda, MAPPED, |part| !part.needs_libraries;
    in_the_runtime_on_rocm: Rocm, SEGMENT, |part| !part.needs_libraries;
    in_the_runtime_on_rocm_with_mapping: Rocm, MAPPED, |part| !part.needs_libraries;
    in_the_runtime_with_the_checker_on: Cuda, CHECKED, |part| !part.needs_libraries;
    in_the_libraries_on_cuda: Cuda, MAPPED, |part| part.needs_libraries && part.name != "tuned_products";
    in_the_libraries_on_rocm: Rocm, SEGMENT, |part| part.needs_libraries && part.name != "tuned_products";
    in_the_tuner_on_cuda: Cuda, MAPPED, |part| part.name == "tuned_products";
    in_the_tuner_on_rocm: Rocm, SEGMENT, |part| part.name == "tuned_products";
}

#[test]
fn a_call_that_is_refused_while_the_driver_starts_can_be_tried_again() {
    for release in [BlasVendor::Cuda, BlasVendor::Rocm] {
        let mut machine = Machine::new(release);
        machine.saboteur.arm(None);
        drop(Rig::open(&machine, MAPPED).unwrap());
        machine.check_nothing_is_left(None);
        let failures = try_each("opening", &faults(&machine.saboteur.calls()), |fault| {
            if !machine.is_as_new() {
                machine = Machine::new(release);
            }
            machine.saboteur.arm(Some(fault));
            let rig = Rig::open(&machine, MAPPED).unwrap_or_else(|error| {
                assert!(fault.explains(&error), "this does not name the cause: {error}");
                Rig::open(&machine, MAPPED).unwrap()
            });
            if machine.saboteur.has_struck() {
                (PARTS[0].run)(&rig).unwrap();
            }
            drop(rig);
            machine.check_nothing_is_left(Some(fault));
        });
        assert_eq!(failures, [""; 0]);
    }
}

#[test]
fn a_page_that_can_be_neither_mapped_nor_released_shares_its_address_with_no_other() {
    let machine = Machine::new(BlasVendor::Cuda);
    let rig = Rig::open(&machine, MAPPED).unwrap();
    let stream = rig.device.new_stream().unwrap();
    // Until a mapping has worked, a refused one is tried again.
    drop(stream.zeros::<u8>(1).unwrap());
    let refuse = |function, nth| Fault { function, nth, effect: Effect::Refuse(INVALID) };
    machine.saboteur.arm([refuse("cuMemMap", 2), refuse("cuMemRelease", 1)]);
    stream.zeros::<u8>(20 * MIB).unwrap_err();
    let buffer = stream.zeros::<u8>(2 * MIB).unwrap();

    let segments = rig.device.snapshot().segments;
    assert!(segments.is_sorted_by(|one, next| one.address + one.bytes <= next.address), "{segments:#?}");
    drop(buffer);
    rig.check_accounts();
    drop((stream, rig));
    machine.check_nothing_is_left(None);
}

fn has_failed<T>(result: Result<T, impl Into<clearway_math::Error>>) -> bool {
    matches!(result.map_err(Into::into), Err(Runtime(DeviceFailed(_))))
}

fn the_device_fails_at_each_function(release: BlasVendor, set_up: SetUp) {
    let (mut tried, mut failures) = (std::collections::HashSet::new(), Vec::new());
    for part in PARTS {
        let machine = Machine::new(release);
        survives(&machine, set_up, part, None);
        let new = machine.saboteur.calls().into_iter().filter(|call| tried.insert(call.0));
        let faults: Vec<_> =
            new.map(|(function, _)| Fault { function, nth: 1, effect: Effect::FailDevice }).collect();
        failures.extend(try_each(part.name, &faults, |fault| {
            let machine = Machine::new(release);
            let rig = Rig::open(&machine, set_up).unwrap();
            let (device, stream) = (&rig.device, rig.device.new_stream().unwrap());
            let mut buffer = stream.zeros::<u8>(512).unwrap();
            let event = stream.record().unwrap();
            let pool = device.new_pool(PoolOptions::new()).unwrap();
            let checkpoint = pool.checkpoint().unwrap();
            let cached = stream.alloc_raw(512).unwrap();
            // SAFETY: no work uses it.
            unsafe { rig.runtime.free_raw(cached) }.unwrap();

            machine.saboteur.arm(Some(fault));
            let outcome = (part.run)(&rig);
            if !machine.saboteur.has_struck() {
                return;
            }
            assert!(outcome.is_ok() || part.needs_both_devices || has_failed(outcome.clone()), "{outcome:?}");
            assert!(has_failed(stream.synchronize_timeout(PATIENCE)));
            let answers = [
                has_failed(stream.alloc_raw(512)),
                has_failed(stream.fill_bytes(&mut buffer, 1)),
                has_failed(stream.download(&buffer)),
                has_failed(stream.is_idle()),
                has_failed(event.wait()),
                has_failed(event.is_done()),
                has_failed(device.new_stream()),
                has_failed(device.pinned_zeros::<u8>(1)),
                has_failed(device.synchronize()),
                has_failed(device.ledger()),
                has_failed(device.budget()),
                has_failed(device.trim()),
                has_failed(
                    stream
                        .device()
                        .allocator()
                        .allocate_at(stream.cache(), 512, cached)
                        .map_err(clearway::Error::from),
                ),
                has_failed(device.new_pool(PoolOptions::new())),
                has_failed(stream.in_pool(&pool)),
                has_failed(pool.checkpoint()),
                // SAFETY: the pool has no block.
                has_failed(unsafe { pool.restore(&checkpoint, &[]) }),
            ];
            assert_eq!(answers, [true; 17]);
            for part in PARTS.iter().filter(|part| !part.needs_both_devices) {
                assert!(has_failed((part.run)(&rig)), "{}", part.name);
            }
            assert_eq!(device.check_invariants(), Ok(()));
            let rig = rig.on_the_other_device();
            for part in PARTS.iter().filter(|other| other.name == part.name && !other.needs_both_devices) {
                (part.run)(&rig).unwrap();
            }
            (PARTS[0].run)(&rig).unwrap();
            drop((rig, buffer, event, stream, checkpoint, pool));
            machine.check_no_misuse();
        }));
    }
    assert_eq!(failures, [""; 0]);
}

#[test]
fn after_a_sticky_error_every_call_says_so_and_the_other_cuda_device_works() {
    the_device_fails_at_each_function(BlasVendor::Cuda, MAPPED);
}

#[test]
fn after_a_sticky_error_every_call_says_so_and_the_other_rocm_device_works() {
    the_device_fails_at_each_function(BlasVendor::Rocm, SEGMENT);
}
