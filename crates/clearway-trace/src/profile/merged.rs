//! Which process of a merged file drives which device, where nothing gives their ranks.
//!
//! The numbers that tie a launch to its kernel cannot say: every rank counts them up alike, at nearly the
//! same moments. But tools that merge traces leave one of two marks.

use std::ops::Range;

use foldhash::HashMap;

/// A process that makes driver calls, or a device.
pub(super) struct Row<'a> {
    pub(super) pid: &'a str,
    /// From its first event in the file to its last, by position.
    pub(super) events: Range<u64>,
}

/// For each device, the index of its process, if the file shows that for all of them.
pub(super) fn owners(processes: &[Row<'_>], devices: &[Row<'_>]) -> Option<Vec<usize>> {
    by_pid(processes, devices).or_else(|| by_position(processes, devices))
}

/// Some tools give all the events of a rank one `pid`.
fn by_pid(processes: &[Row<'_>], devices: &[Row<'_>]) -> Option<Vec<usize>> {
    let index: HashMap<_, _> = processes.iter().map(|process| process.pid).zip(0..).collect();
    devices.iter().map(|device| index.get(device.pid).copied()).collect()
}

/// Most append one file's events to another's. In each, the kernels come among or after the host's events.
fn by_position(processes: &[Row<'_>], devices: &[Row<'_>]) -> Option<Vec<usize>> {
    let mut parts: Vec<_> = processes.iter().map(|process| &process.events).zip(0..).collect();
    parts.sort_by_key(|(events, _)| events.start);
    if parts.windows(2).any(|pair| pair[0].0.end > pair[1].0.start) {
        return None;
    }
    let part_at = |position| parts.partition_point(|(events, _)| events.start <= position).checked_sub(1);
    let owner = |device: &Row<'_>| {
        let part = part_at(device.events.start)?;
        (part_at(device.events.end - 1)? == part).then_some(parts[part].1)
    };
    let owners: Vec<usize> = devices.iter().map(owner).collect::<Option<_>>()?;
    // A file sorted by `pid` has all its devices after the last process.
    owners.iter().any(|&owner| owner != owners[0]).then_some(owners)
}
