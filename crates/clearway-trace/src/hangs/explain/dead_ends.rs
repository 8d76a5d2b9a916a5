//! The findings for waits that end at no rank which the files show to be at fault.

use std::collections::BTreeSet;

use super::{HOST_ADVICE, STALL_ADVICE, Story};
use crate::diagnosis::Finding;
use crate::hangs::dead_end::{self, DeadEnd};
use crate::hangs::drawing::Drawn;
use crate::hangs::model::Pending;
use crate::hangs::words::{at_site, place, subject, timed_out, verb};
use crate::hangs::{Source, WaitReason};

/// Each edge to the silent ranks lists them all.
const MAX_DRAWN_RANKS: usize = 1 << 20;

impl Story<'_> {
    pub(super) fn dead_end(&mut self) {
        match dead_end::find(self.job, self.dependencies) {
            Some(DeadEnd::Silent { ranks, fronts }) => {
                self.draw_guesses(&ranks, &fronts);
                self.silent_ranks(ranks, fronts[0]);
            }
            Some(DeadEnd::Stalled(node)) => self.stalled(node),
            Some(DeadEnd::TimedOut(node)) => self.unexplained_timeout(node),
            None => {}
        }
    }

    /// The ranks that are in the operation of a node, and a record of it.
    fn waiting_in(&self, node: usize) -> (Vec<u32>, usize) {
        let pending = self.dependencies.operation(node).map_or(&[][..], |operation| &operation.pending);
        let ranks: BTreeSet<_> = pending.iter().map(|&one| self.job.rank_of(one)).collect();
        (Vec::from_iter(ranks), pending[0])
    }

    /// Such as `all_reduce 7 of group 2 at train.py:12 in step`.
    fn operation_at_site(&self, pending: usize) -> String {
        self.job.describe(pending) + &at_site(self.job.pending(pending))
    }

    /// Joins to the silent ranks the operations from which no edge leads yet, as their members are not known.
    fn draw_guesses(&mut self, silent: &[u32], fronts: &[usize]) {
        let node_of = &self.dependencies.node_of;
        let drawn: BTreeSet<_> = self.edges.iter().filter_map(|drawn| node_of[drawn.pending]).collect();
        for &node in fronts.iter().filter(|node| !drawn.contains(node)).take(MAX_DRAWN_RANKS / silent.len()) {
            let (waiting, pending) = self.waiting_in(node);
            if self.job.context.source == Source::Logs || !self.job.knows_members(pending) {
                let [waiting, awaited] = [&waiting, silent].map(|ranks| ranks.iter().copied().collect());
                self.edges.extend(Drawn::new(self.job, WaitReason::NoDump, &[pending], waiting, awaited));
            }
        }
    }

    fn silent_ranks(&mut self, ranks: Vec<u32>, node: usize) {
        let (waiting, pending) = self.waiting_in(node);
        let (silence, reason, files) = match self.job.context.source {
            Source::Dumps => ("wrote no dump", "writes none, nor from PyTorch 2.16 does", "dumps"),
            Source::Logs => ("logged no timeout", "logs none, nor does", "logs"),
        };
        let wait = self.job.main_wait(self.job.rank_of(pending)).filter(|wait| wait.host.stuck);
        let message = format!(
            "{}, and {} the probable root. {} for {}{}, and no other rank is known to hold that up.{} A rank that \
             has crashed {reason} one that is stuck outside any collective.",
            subject(&ranks, silence, silence),
            verb(&ranks, "is", "one or more of them is"),
            subject(&waiting, "waits", "wait"),
            self.operation_at_site(pending),
            wait.map(|wait| format!(", in {}", place(&wait.host))).unwrap_or_default(),
            timed_out(self.records(pending)).unwrap_or_default(),
        );
        let advice =
            format!("{HOST_ADVICE} If some {files} lie on another machine, add them and check again.");
        self.root("silent-rank", ranks, message, &advice);
    }

    fn stalled(&mut self, node: usize) {
        let (ranks, pending) = self.waiting_in(node);
        let size = self.job.ranks.len() + self.job.missing.len();
        let who =
            if ranks.len() == size { format!("All {size} ranks are") } else { subject(&ranks, "is", "are") };
        let what = match self.job.pending(pending).sequence {
            Pending::UNNUMBERED => "and the logs do not say whether it is the same one",
            _ => "which has not ended",
        };
        let time = timed_out(self.records(pending)).unwrap_or_else(|| {
            " The files do not say for how long: if they are of a job that still ran, dump it again.".into()
        });
        let absent = match self.job.context.source {
            Source::Dumps => "No member is absent from it.".into(),
            Source::Logs => format!(
                "If the job has more than {size} ranks, one that logged nothing is the probable root."
            ),
        };
        let hint = self.least_ahead(pending).unwrap_or_default();
        let message = format!("{who} in {}, {what}.{time} {absent}{hint}", self.operation_at_site(pending));
        self.diagnosis.findings.push(Finding::new("collective-stalled", ranks, message, STALL_ADVICE));
    }

    /// A sentence after a space, if a few members have queued less behind a collective than the rest.
    fn least_ahead(&self, pending: usize) -> Option<String> {
        let progress = &self.job.groups[self.job.places[pending]?.0].progress;
        let least = progress.values().map(|view| view.issued).min()?;
        let ranks =
            Vec::from_iter(progress.iter().filter(|(_, view)| view.issued == least).map(|(&rank, _)| rank));
        (2 * ranks.len() < progress.len()).then(|| {
            format!(" {} queued the least behind it: look there first.", subject(&ranks, "has", "have"))
        })
    }

    fn unexplained_timeout(&mut self, node: usize) {
        let (ranks, pending) = self.waiting_in(node);
        let message = format!(
            "{} in {}.{} The files do not show which rank held it up.",
            subject(&ranks, "waited", "waited"),
            self.operation_at_site(pending),
            timed_out(self.records(pending)).unwrap_or_default(),
        );
        self.diagnosis.findings.push(Finding::new(
            "timed-out",
            ranks,
            message,
            "Pass the logs and the flight recorder's dumps of all ranks, and look first at any rank that logged no \
             timeout. TORCH_FR_DUMP_TEMP_FILE says where the dumps go.",
        ));
    }
}
