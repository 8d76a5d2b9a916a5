//! Who hung: one analysis for the dumps of PyTorch's flight recorder and for Clearway's own.
//!
//! The readers turn each file into a [`model::Dump`]. [`select`] keeps those of one moment, [`job`] joins
//! them by group, [`dependencies`] says what waits for what, [`roots`] follows that to its ends, and
//! [`explain`] writes the findings.

mod cursor;
mod dependencies;
mod digraph;
mod drawing;
mod entries;
mod explain;
mod groups;
mod hang_dump;
mod job;
mod model;
mod naming;
mod recorder;
mod roots;
mod select;
mod wait_graph;
mod words;

use std::path::Path;

pub use self::wait_graph::{CycleStep, HostWait, RankNode, RankState, Root, WaitEdge, WaitGraph, WaitReason};

use self::model::{Dump, Record};
use crate::ReadError;
use crate::check::{Diagnosis, Finding};
use crate::input::Input;
use crate::pickle::Document;

const MAX_GROUPS_PER_DUMP: usize = 16_384;

/// The dumps that have been read so far.
#[derive(Default)]
pub(crate) struct Dumps {
    dumps: Vec<Dump>,
    lists: recorder::MemberLists,
}

impl Dumps {
    pub(crate) fn read_recorder_json(&mut self, path: &Path, input: Input<'_>) -> Result<(), ReadError> {
        let read = cursor::read_json(input, |json| recorder::read(json, &mut self.lists))?;
        self.add_recorder(path, read)
    }

    pub(crate) fn read_recorder_pickle(&mut self, path: &Path, document: &Document) -> Result<(), ReadError> {
        let read = cursor::read_pickle(document, |root| recorder::read(root, &mut self.lists))?;
        self.add_recorder(path, read)
    }

    fn add_recorder(&mut self, path: &Path, (record, time_ns): (Record, u64)) -> Result<(), ReadError> {
        self.add(Dump { path: path.into(), time_ns, record, ..Dump::default() })
    }

    pub(crate) fn read_hang_dump(&mut self, path: &Path, input: Input<'_>) -> Result<(), ReadError> {
        let dump = hang_dump::read(input, &mut self.lists)?;
        self.add(Dump { path: path.into(), ..dump })
    }

    fn add(&mut self, dump: Dump) -> Result<(), ReadError> {
        model::at_most(MAX_GROUPS_PER_DUMP, dump.record.lanes.len(), "groups")?;
        self.dumps.push(dump);
        Ok(())
    }

    pub(crate) fn finish(self, diagnosis: &mut Diagnosis) {
        let (ranked, unranked): (Vec<_>, Vec<_>) =
            select::select(self.dumps, diagnosis).into_iter().partition(|dump| !dump.ranks.is_empty());
        if !ranked.is_empty() {
            explain_job(ranked, diagnosis);
        }
        unranked.iter().for_each(|dump| explain_alone(dump, diagnosis));
    }
}

fn explain_job(dumps: Vec<Dump>, diagnosis: &mut Diagnosis) {
    let unexplained = dumps.iter().find_map(|dump| dump.process.as_ref()).map(|process| {
        format!(
            "The dump of {process} shows no wait that explains it.{} Look at that process's log.",
            words::why_dumped(process)
        )
    });
    let job = match job::Job::new(dumps) {
        Ok(job) => job,
        Err(unknown) => return diagnosis.unknowns.push(unknown),
    };
    let dependencies = dependencies::Dependencies::new(&job);
    explain::explain(&job, &dependencies, &roots::find(&job, &dependencies), diagnosis);
    // Clearway writes a dump only when something stands still, so its own are never clean.
    if diagnosis.findings.is_empty() && diagnosis.unknowns.is_empty() {
        diagnosis.unknowns.extend(unexplained);
    }
}

/// A process that is no rank of a job.
fn explain_alone(dump: &Dump, diagnosis: &mut Diagnosis) {
    let Some(process) = &dump.process else { return };
    let reason = words::why_dumped(process);
    let mut stuck = dump.record.waits.iter().map(|wait| &wait.host).filter(|wait| wait.stuck).peekable();
    if stuck.peek().is_none() {
        diagnosis.unknowns.push(format!("The dump of {process} names no rank and no wait.{reason}"));
    }
    for wait in stuck {
        let thread =
            if wait.thread.is_empty() { "A thread".into() } else { format!("Thread {}", wait.thread) };
        let message =
            format!("{thread} of {process} stood in {}{}.", words::place(wait), words::how_long(wait));
        diagnosis.findings.push(Finding::new("host-wait", [], message, explain::LONE_WAIT_ADVICE));
    }
}
