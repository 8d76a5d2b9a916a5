//! The process's one runtime, from its start to a fork.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use clearway::{
    Backend, Builder, Device, Error, MemoryMode, Result, Runtime, SettingSource, Tracked, Tracker,
};

use crate::ClearwayStatus;
use crate::device::if_in_use;

/// Null, or leaked. A forked child forgets it.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(null_mut());
static FORKED: AtomicBool = AtomicBool::new(false);
/// Set if each device is to be tracked from its first use.
static TRACKERS: OnceLock<Mutex<Vec<(Device, Tracker)>>> = OnceLock::new();

/// The memory fractions of the devices that are not in use yet.
static FRACTIONS: Mutex<BTreeMap<u32, f64>> = Mutex::new(BTreeMap::new());

/// What `clearway_set_expandable_segments` was last given.
static EXPANDABLE: Mutex<Option<bool>> = Mutex::new(None);

pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// The runtime behind the C ABI.
#[inline]
pub fn runtime() -> Result<&'static Runtime> {
    // SAFETY: it is null or leaked.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }.ok_or_else(no_runtime)
}

#[cold]
fn no_runtime() -> Error {
    Error::InvalidArgument(match is_forked() {
        true => {
            "a GPU cannot be used in a process that was forked after its first use: spawn the process".into()
        }
        false => "Clearway has not started: call clearway_start first".into(),
    })
}

/// Starts using one of the runtime's devices.
pub fn open(ordinal: u32) -> Result<Device> {
    let device = runtime()?.device(ordinal as usize)?;
    crate::malloc::apply(&device);
    if let Some(fraction) = FRACTIONS.lock().unwrap_or_else(PoisonError::into_inner).remove(&ordinal) {
        device.set_memory_limit((fraction < 1.0).then(|| (fraction * device.total_bytes() as f64) as u64));
    }
    EXPANDABLE
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .inspect(|&on| device.allocator().set_expandable_segments(on));
    if let Some(trackers) = TRACKERS.get() {
        let mut trackers = trackers.lock().unwrap_or_else(PoisonError::into_inner);
        if trackers.iter().all(|(tracked, _)| *tracked != device) {
            trackers.push((device.clone(), device.track()));
        }
    }
    Ok(device)
}

/// Follows PyTorch's setting of that name, from the next allocation on. With it on, pools that have no source take
/// mapped pages too. With it off, all memory comes in plain allocations. A device that cannot map its memory, or was
/// started in segment mode, takes no notice. It opens no device.
#[unsafe(no_mangle)]
pub extern "C" fn clearway_set_expandable_segments(on: bool) -> ClearwayStatus {
    crate::status::guard(|| {
        let (runtime, mut setting) = (runtime()?, EXPANDABLE.lock().unwrap_or_else(PoisonError::into_inner));
        *setting = Some(on);
        runtime.devices_in_use().for_each(|device| device.allocator().set_expandable_segments(on));
        Ok(())
    })
}

/// Reads whether any device in use takes mapped pages for its next allocation. With none in use, it writes nothing.
///
/// # Safety
/// `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_expandable_segments(out: *mut bool) -> ClearwayStatus {
    crate::status::guard(|| {
        let on = runtime()?.devices_in_use().map(|device| device.memory_mode() == MemoryMode::Mapped).max();
        // SAFETY: the caller says that it is writable.
        on.map_or(Ok(()), |on| unsafe { crate::status::write(on, out) })
    })
}

/// Limits a device to a fraction of its memory, from 0 to 1. It does not open the device.
#[unsafe(no_mangle)]
pub extern "C" fn clearway_set_memory_fraction(device: u32, fraction: f64) -> ClearwayStatus {
    crate::status::guard(|| {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::InvalidArgument(format!(
                "the memory fraction is {fraction}, but must be from 0 to 1"
            )));
        }
        if_in_use(device)?;
        FRACTIONS.lock().unwrap_or_else(PoisonError::into_inner).insert(device, fraction);
        if_in_use(device)?.map_or(Ok(()), |_| open(device).map(drop))
    })
}

/// Reads the fraction of a device's memory that Clearway may reserve. It does not open the device, and until
/// something does, leaves `CLEARWAY_MEMORY_LIMIT` out.
///
/// # Safety
/// `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_memory_fraction(device: u32, out: *mut f64) -> ClearwayStatus {
    crate::status::guard(|| {
        let of =
            |device: Device| device.memory_limit().map(|limit| limit as f64 / device.total_bytes() as f64);
        let set = FRACTIONS.lock().unwrap_or_else(PoisonError::into_inner).get(&device).copied();
        let fraction = set.or(if_in_use(device)?.and_then(of)).map_or(1.0, |fraction| fraction.min(1.0));
        // SAFETY: the caller says that it is writable.
        unsafe { crate::status::write(fraction, out) }
    })
}

/// Has each device tracked from the next time that it is opened, for [`tracked_devices`].
pub fn track_every_device() {
    TRACKERS.get_or_init(Mutex::default);
}

/// What [`track_every_device`] has seen.
pub fn tracked_devices() -> Vec<(Device, Tracked)> {
    let Some(trackers) = TRACKERS.get().filter(|_| !is_forked()) else { return Vec::new() };
    let trackers = trackers.lock().unwrap_or_else(PoisonError::into_inner);
    trackers.iter().map(|(device, tracker)| (device.clone(), tracker.report())).collect()
}

fn follow_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
        RUNTIME.store(null_mut(), Ordering::Release);
    }
    // SAFETY: it stays loaded, and only stores atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

fn build(backend: Option<&str>, memory_mode: Option<&str>) -> Result<Runtime> {
    let unknown =
        |what, name, names| Err(Error::InvalidArgument(format!("there is no {what} {name:?}: use {names}")));
    let builder = Builder::from_env()?;
    let builder = match backend {
        None => builder,
        Some("cuda") => builder.backend(Backend::Cuda),
        Some("hip") => builder.backend(Backend::Hip),
        Some("host") => builder.backend(Backend::Host),
        Some(other) => return unknown("backend", other, "cuda, hip or host"),
    };
    let mode = match memory_mode {
        None => None,
        Some("mapped") => Some(MemoryMode::Mapped),
        Some("segment") => Some(MemoryMode::Segment),
        Some(other) => return unknown("memory mode", other, "mapped or segment"),
    };
    let is_chosen = (builder.settings().iter())
        .any(|setting| setting.name == "CLEARWAY_MEMORY_MODE" && setting.source == SettingSource::Variable);
    mode.filter(|_| !is_chosen).into_iter().fold(builder, Builder::memory_mode).build()
}

/// Builds the runtime from the `CLEARWAY_*` variables, and touches no device.
///
/// `backend` is "cuda", "hip" or "host", or null to leave the choice to `CLEARWAY_BACKEND`. `memory_mode` is
/// "mapped", "segment" or null, and counts unless `CLEARWAY_MEMORY_MODE` is set. Calling it again does nothing,
/// and fails if it names another backend.
///
/// # Safety
/// Each is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_start(
    backend: *const c_char,
    memory_mode: *const c_char,
) -> ClearwayStatus {
    // SAFETY: the caller says that each is a C string if it is not null.
    let text =
        |name: *const c_char| (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    let (name, memory_mode) = (text(backend), text(memory_mode));
    crate::status::guard(|| {
        if runtime().is_err() && !is_forked() {
            let built = Box::into_raw(Box::new(build(name.as_deref(), memory_mode.as_deref())?));
            if RUNTIME.compare_exchange(null_mut(), built, Ordering::AcqRel, Ordering::Acquire).is_ok() {
                follow_forks();
            } else {
                // SAFETY: another thread's runtime was first, so this one is still ours alone.
                drop(unsafe { Box::from_raw(built) });
            }
        }
        let running = runtime()?.backend_name();
        match name {
            Some(name) if name != running => Err(Error::InvalidArgument(format!(
                "Clearway runs on {running} already, and cannot start on {name}: a process has one backend"
            ))),
            _ => Ok(()),
        }
    })
}
