//! Who hung: one analysis for the dumps of PyTorch's flight recorder, Clearway's own, and the watchdog's logs.
//!
//! The readers turn each file, or each rank's lines, into a [`model::Dump`]. [`select`] keeps those of one
//! moment, [`standstill`] undoes what came after a timeout, [`job`] joins them by group, [`dependencies`] says
//! what waits for what, [`roots`] and [`dead_end`] follow that to its ends, and [`explain`] writes the findings.

mod cursor;
mod dead_end;
mod dependencies;
mod digraph;
mod drawing;
mod entries;
mod explain;
mod groups;
mod hang_dump;
mod job;
mod lenient;
mod log_lines;
mod logs;
mod model;
mod naming;
mod recorder;
mod roots;
mod select;
mod standstill;
mod words;

use std::path::Path;

use self::model::{Context, Dump};
use crate::diagnosis::{
    CycleStep, Diagnosis, Finding, HostWait, RankNode, RankState, Root, Source, WaitEdge, WaitGraph,
    WaitReason,
};
use crate::input::Input;
use crate::pickle::Document;
use crate::{ReadError, rank_list};

const MAX_GROUPS_PER_DUMP: usize = 16_384;

/// The dumps and logs that have been read so far.
#[derive(Default)]
pub(crate) struct Dumps {
    dumps: Vec<Dump>,
    lists: recorder::MemberLists,
    log: log_lines::Log,
}

impl Dumps {
    pub(crate) fn read_recorder_json(&mut self, path: &Path, input: Input<'_>) -> Result<(), ReadError> {
        let read = cursor::read_json(input, |json| recorder::read(json, &mut self.lists))?;
        self.add(path, read)
    }

    pub(crate) fn read_recorder_pickle(&mut self, path: &Path, document: &Document) -> Result<(), ReadError> {
        let read = cursor::read_pickle(document, |root| recorder::read(root, &mut self.lists))?;
        self.add(path, read)
    }

    pub(crate) fn read_hang_dump(&mut self, path: &Path, input: Input<'_>) -> Result<(), ReadError> {
        let dump = hang_dump::read(input, &mut self.lists)?;
        self.add(path, dump)
    }

    /// Returns whether the text holds any line of the watchdog.
    pub(crate) fn read_log(&mut self, input: Input<'_>) -> Result<bool, ReadError> {
        self.log.read(input)
    }

    fn add(&mut self, path: &Path, dump: Dump) -> Result<(), ReadError> {
        model::at_most(MAX_GROUPS_PER_DUMP, dump.record.group_views.len(), "groups")?;
        self.dumps.push(Dump { path: path.into(), ..dump });
        Ok(())
    }

    /// `unused` are the files that could not be read, or are of no known kind.
    pub(crate) fn finish(self, unused: &[&Path], diagnosis: &mut Diagnosis) {
        let mut context =
            Context { is_partial: select::has_namesake(&self.dumps, unused), ..Context::default() };
        let selected = select::select(self.dumps, &mut context, diagnosis);
        let (mut ranked, unranked): (Vec<_>, Vec<_>) =
            selected.into_iter().partition(|dump| !dump.ranks.is_empty());

        // Dumps say more than logs, which count only where they alone name a root or show a fault.
        let mut by_logs = diagnosis.clone();
        let (logged, is_partial) = logs::interpret(&self.log, &mut by_logs);
        context.waiting = logs::confirm(&logged, &mut ranked);
        if !logged.is_empty() {
            explain_job(
                logged,
                Context { source: Source::Logs, is_partial, ..Context::default() },
                &mut by_logs,
            );
        }
        let has_dumps = !ranked.is_empty();
        if has_dumps {
            explain_job(ranked, context, diagnosis);
        }
        let insight = |one: &Diagnosis| (!one.suspect_ranks.is_empty(), !one.findings.is_empty());
        if !has_dumps || insight(&by_logs) > insight(diagnosis) {
            *diagnosis = by_logs;
        }
        unranked.iter().for_each(|dump| explain_alone(dump, diagnosis));
    }
}

fn explain_job(mut dumps: Vec<Dump>, context: Context, diagnosis: &mut Diagnosis) {
    let rewound = standstill::rewind(&mut dumps);
    if !rewound.is_empty() {
        let message = format!(
            "What {} issued or completed after the timeout is left out, since an abort completes what was stuck.",
            rank_list(&rewound)
        );
        let advice = "Do not trust the results of those operations. If a rank was only slow, raise the group's timeout.";
        diagnosis.notes.push(Finding::new("after-timeout", rewound, message, advice));
    }
    let unexplained = dumps.iter().find_map(|dump| dump.process.as_ref()).map(|process| {
        format!(
            "The dump of {process} shows no wait that explains it.{} Look at that process's log.",
            words::why_dumped(process)
        )
    });
    let job = match job::Job::new(dumps, context) {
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
