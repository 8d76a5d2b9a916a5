//! Other processes that use device 0 while a probe measures.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Duration;

use clearway_conformance::Case;
use clearway_driver::Backend;

use super::busy::Busy;
use super::{open, smallest_page, timings};
use crate::child;

pub(super) const MAPPING: Case = Case { name: "neighbour_that_maps", needs: &[], run: map };
pub(super) const COMPUTING: Case = Case { name: "neighbour_that_computes", needs: &[], run: compute };
const RESTING: Case = Case { name: "neighbour_that_rests", needs: &[], run: rest };
pub(crate) const NEIGHBOURS: &[Case] = &[MAPPING, COMPUTING, RESTING];

/// They end when this is dropped or the process dies, since either closes their standard input.
pub(crate) struct Neighbours(Vec<Child>);

impl Neighbours {
    /// Returns once all are at work. It is `None` if one could not start, as in exclusive-process mode.
    pub(super) fn start(backend: &dyn Backend, role: Case, count: usize) -> Option<Self> {
        let start = |_| {
            let mut command = child::command(role.name, backend.name()).ok()?;
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()
        };
        let mut all = Self((0..count).map(start).collect::<Option<_>>()?);
        let is_at_work = |child: &mut Child| {
            BufReader::new(child.stdout.as_mut().unwrap())
                .read_line(&mut String::new())
                .is_ok_and(|bytes| bytes > 0)
        };
        all.0.iter_mut().all(is_at_work).then_some(all)
    }

    /// Whether another process can use the device while this one has it open.
    pub(crate) fn are_possible(backend: &dyn Backend) -> bool {
        Self::start(backend, RESTING, 1).is_some()
    }

    /// A figure means nothing if they did not last.
    pub(super) fn assert_still_at_work(&mut self) {
        assert!(
            self.0.iter_mut().all(|child| matches!(child.try_wait(), Ok(None))),
            "a neighbour has failed"
        );
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.stdin.take()));
        // The next probe needs the device to itself.
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

fn until_dismissed(mut work: impl FnMut()) {
    let dismissal = std::thread::spawn(|| std::io::stdin().read_line(&mut String::new()));
    work();
    println!("at work");
    while !dismissal.is_finished() {
        work();
    }
}

fn rest(backend: &dyn Backend) {
    open(backend, 0);
    until_dismissed(|| std::thread::sleep(Duration::from_millis(1)));
}

fn map(backend: &dyn Backend) {
    let rig = open(backend, 0);
    until_dismissed(|| timings::map_pages(rig, smallest_page(rig), 32, |_, _| ()));
}

fn compute(backend: &dyn Backend) {
    let rig = open(backend, 0);
    let (busy, stream) = (Busy::choose(backend, rig), rig.stream());
    until_dismissed(|| {
        let _work = busy.start(rig, stream, Duration::from_millis(50));
        stream.finish();
    });
}
