//! A search that meets a collective is no hang.

use std::time::Duration;

use clearway::check::WarningKind;
use clearway::tune::{Candidate, Operation, Source};
use clearway::{Builder, Device, Error, Guard, Result, Stream};

use crate::deadlocks::{cross_groups, sums};
use crate::fabric::{GRACE, checked, devices, failure, group};

/// Long enough for a false alarm to be raised.
const DEADLINE: Duration = GRACE.saturating_mul(6);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Kernel {
    size: u32,
    is_on_default_stream: bool,
}

impl Operation for Kernel {
    const NAME: &str = "kernel";
    type Algorithm = ();
    type Scratch = ();
    type Error = Error;

    fn describe(&self) -> String {
        format!("{} {}", self.size, self.is_on_default_stream)
    }

    fn library(&self, _: &Device) -> Result<String> {
        Ok("test".to_owned())
    }

    fn candidates(&self, _: &Stream) -> Result<Vec<Candidate<()>>> {
        Ok(["first", "second"].map(|name| Candidate::new(name, ()).one_kernel(true)).into())
    }

    fn scratch(&self, _: &Stream) -> Result<()> {
        Ok(())
    }

    fn trial(&self, stream: &Stream, (): &(), (): &mut ()) -> Result<()> {
        match self.is_on_default_stream {
            // SAFETY: it queues nothing.
            true => unsafe { stream.guarded(&Guard::new("legacy_kernel"), (), |()| ()) },
            false => stream.run((), |()| ()),
        }
    }
}

#[track_caller]
fn tune(device: &Device, size: u32, is_on_default_stream: bool) -> Result<Source> {
    Ok(device.default_stream().tune(&Kernel { size, is_on_default_stream })?.source())
}

/// Two devices, of which the first has the tuner's stream and has run the kernels.
fn warm(builder: Builder) -> [Device; 2] {
    let devices = devices(builder.tuning_file(None).tuning_time(DEADLINE));
    while tune(&devices[0], 0, false).unwrap() == Source::Provisional {
        std::thread::sleep(GRACE);
    }
    devices
}

fn is_empty(folder: &tempfile::TempDir) -> bool {
    folder.path().read_dir().unwrap().next().is_none()
}

#[test]
fn a_search_in_a_collectives_hardware_queue_falls_back_and_the_sharing_is_named_at_the_callers_line() {
    let folder = tempfile::tempdir().unwrap();
    let devices = warm(checked().host_queues(4).dump_dir(folder.path()));
    // The next stream after these is in the tuner's queue.
    let _others = [(); 3].map(|()| devices[0].new_stream().unwrap());
    let between = |device: &Device| tune(device, 1, false).map(|by| assert_eq!(by, Source::Provisional));
    let site = format!("tuning ({}:{}:", file!(), line!() - 1);
    assert_eq!(sums(cross_groups(&devices, between)), [[3, 3]; 2]);
    let warnings = devices[0].checker().warnings();
    let shared = warnings.iter().find(|warning| warning.kind == WarningKind::SharedQueue);
    assert!(shared.is_some_and(|warning| warning.message.starts_with(&site)), "{warnings:?}");
    assert!(is_empty(&folder));
}

#[test]
fn a_search_that_follows_a_stuck_or_failed_collective_falls_back_with_no_dump_and_no_error() {
    for has_failed in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let devices = warm(checked().dump_dir(folder.path()));
        let (pair, streams) =
            (group("pair", devices.each_ref()), devices.each_ref().map(Device::default_stream));
        // This thread serves both ranks, so a wait with no deadline would be a deadlock.
        _ = [0, 1].map(|rank| pair[rank].all_reduce(&streams[rank]).unwrap());
        let sum = pair[0].all_reduce(&streams[0]).unwrap();
        if has_failed {
            pair[0].member.fail(failure(clearway::CollectiveErrorKind::Aborted));
        }
        assert_eq!(tune(&devices[0], 1, true).unwrap(), Source::Provisional);
        assert!(is_empty(&folder));
        pair[1].all_reduce(&streams[1]).unwrap();
        assert_eq!(streams[0].download(&sum).ok(), (!has_failed).then(|| vec![3]));
    }
}
