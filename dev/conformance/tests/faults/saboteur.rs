//! Makes chosen calls fail, and keeps count of what the vendors have handed out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clearway_testkit::{StandIn, Watcher};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    /// The call does nothing, and returns this status.
    Refuse(i32),
    /// Device 0 fails for good just before the call.
    FailDevice,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Fault {
    pub function: &'static str,
    /// Which of its calls, from 1.
    pub nth: usize,
    pub effect: Effect,
}

pub(crate) fn selects_a_device(function: &str) -> bool {
    ["CtxGetCurrent", "CtxSetCurrent", "hipGetDevice", "hipSetDevice", "ExchangeStreamCaptureMode"]
        .iter()
        .any(|name| function.ends_with(name))
}

/// Whether its result is something other than a status.
fn cannot_fail(function: &str) -> bool {
    let endings = ["String", "ErrorName", "StatusName", "LastError", "LtGetVersion", "cudnnGetVersion"];
    function == "magma_version" || endings.iter().any(|end| function.ends_with(end))
}

/// What a function hands out (1) or takes back (-1), if anything.
fn resource(function: &str) -> Option<(String, i64)> {
    let name = ["_v2", "WithFlags", "WithPriority", "WithStream"]
        .iter()
        .fold(function, |name, end| name.trim_end_matches(end));
    let (kind, change) = match name.trim_start_matches("cu").trim_start_matches("hip") {
        "MemAlloc" | "Malloc" | "MemCreate" | "MemImportFromShareableHandle" => ("memory", 1),
        "MemFree" | "Free" | "MemRelease" => ("memory", -1),
        "MemHostAlloc" | "HostMalloc" => ("pinned memory", 1),
        "MemFreeHost" | "HostFree" => ("pinned memory", -1),
        "MemAddressReserve" => ("addresses", 1),
        "MemAddressFree" => ("addresses", -1),
        "IpcOpenMemHandle" => ("import", 1),
        "IpcCloseMemHandle" => ("import", -1),
        "StreamEndCapture" => ("Graph", 1),
        "GraphInstantiate" => ("GraphExec", 1),
        "ncclCommAbort" => ("ncclComm", -1),
        other if other.contains("Create") => return Some((other.replace("Create", ""), 1)),
        other if other.contains("Destroy") => return Some((other.replace("Destroy", ""), -1)),
        _ => return None,
    };
    Some((kind.to_owned(), change))
}

/// Whether this kind of resource only describes a call, and so holds nothing on the device.
pub(crate) fn is_a_descriptor(kind: &str) -> bool {
    ["Descriptor", "Desc", "Layout", "Preference"].iter().any(|end| kind.ends_with(end))
}

impl Fault {
    pub(crate) fn explains(&self, error: &impl std::fmt::Display) -> bool {
        let message = error.to_string();
        message.contains(self.function.trim_end_matches("_v2"))
            || selects_a_device(self.function)
            // That is how an older driver says that it lacks the feature.
            || self.function.ends_with("DeviceGetAttribute")
            || self.effect == Effect::Refuse(crate::OUT_OF_MEMORY) && message.contains("out of memory")
    }

    /// A handle is never destroyed twice, so one whose destruction was refused stays. Memory never does.
    pub(crate) fn may_strand(&self, kind: &str) -> bool {
        !kind.ends_with("memory")
            && (selects_a_device(self.function) || resource(self.function) == Some((kind.to_owned(), -1)))
    }
}

#[derive(Default)]
struct Record {
    faults: Vec<Fault>,
    has_struck: bool,
    calls: BTreeMap<&'static str, usize>,
    held: BTreeMap<String, i64>,
}

pub(crate) struct Saboteur {
    driver: Arc<StandIn>,
    record: Mutex<Record>,
}

impl Saboteur {
    pub(crate) fn new(driver: Arc<StandIn>) -> Arc<Self> {
        Arc::new(Self { driver, record: Mutex::default() })
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls are counted from here.
    pub(crate) fn arm(&self, faults: impl IntoIterator<Item = Fault>) {
        let record = &mut *self.record();
        (record.faults, record.has_struck, record.calls) = (Vec::from_iter(faults), false, BTreeMap::new());
    }

    pub(crate) fn is_lurking(&self) -> bool {
        let record = self.record();
        !record.faults.is_empty() && !record.has_struck
    }

    pub(crate) fn has_struck(&self) -> bool {
        self.record().has_struck
    }

    pub(crate) fn calls(&self) -> Vec<(&'static str, usize)> {
        self.record().calls.clone().into_iter().collect()
    }

    /// What has been handed out and not taken back, or the reverse.
    pub(crate) fn held(&self) -> Vec<(String, i64)> {
        self.record().held.clone().into_iter().filter(|&(_, count)| count != 0).collect()
    }

    /// Ends the fault, and forgets what is held.
    pub(crate) fn write_off(&self) {
        let record = &mut *self.record();
        (record.faults, record.held) = (Vec::new(), BTreeMap::new());
    }
}

impl Watcher for Saboteur {
    fn before(&self, function: &'static str) -> Option<i32> {
        if cannot_fail(function) {
            return None;
        }
        let record = &mut *self.record();
        let nth = *record.calls.entry(function).and_modify(|count| *count += 1).or_insert(1);
        let fault = *record.faults.iter().find(|fault| (fault.function, fault.nth) == (function, nth))?;
        record.has_struck = true;
        match fault.effect {
            // MAGMA's positive statuses are about the matrix.
            Effect::Refuse(_) if function.starts_with("magma") => Some(-100),
            Effect::Refuse(status) => Some(status),
            Effect::FailDevice => {
                self.driver.inject_sticky_error(0);
                None
            }
        }
    }

    fn after(&self, function: &'static str, status: i32) {
        // A split that has begun may never make its communicator, so the stand-in counts those.
        if !selects_a_device(function)
            && !function.starts_with("nccl")
            && status == 0
            && let Some((kind, change)) = resource(function)
        {
            *self.record().held.entry(kind).or_default() += change;
        }
    }
}
