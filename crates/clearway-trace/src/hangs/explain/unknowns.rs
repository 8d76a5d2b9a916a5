//! What the files lack, and why they name no root.

use super::Story;
use crate::diagnosis::Finding;
use crate::hangs::dependencies::Dependencies;
use crate::hangs::drawing::Drawn;
use crate::hangs::job::Job;
use crate::hangs::words::{place, subject, verb};
use crate::hangs::{Source, WaitReason};
use crate::rank_list;

impl Story<'_> {
    /// What the files lack.
    pub(super) fn gaps(&mut self) {
        let (job, unknowns) = (self.job, &mut self.diagnosis.unknowns);
        let absent: Vec<_> =
            job.missing.iter().copied().filter(|rank| !job.out_of_date.contains(rank)).collect();
        if !absent.is_empty() && job.context.source == Source::Logs {
            unknowns.push(format!("The logs hold no line from the watchdog of {}.", rank_list(&absent)));
        } else if !absent.is_empty() {
            let dumps = verb(&absent, "dump of", "dumps of");
            let are = verb(&absent, "is", "are");
            unknowns.push(format!(
                "The {dumps} {} {are} missing, so nothing is known of what happened there.",
                rank_list(&absent)
            ));
        }
        if !job.out_of_date.is_empty() {
            let ranks = Vec::from_iter(job.out_of_date.iter().copied());
            unknowns.push(format!(
                "{} yet to issue collectives that other members have finished. Either the dumps were written at \
                 different times, or an abort ended those collectives. Dump all ranks while the job stands still.",
                subject(&ranks, "has", "have")
            ));
        }
        if job.size_is_unknown && job.ranks.len() == 1 && job.missing.is_empty() {
            unknowns.push(
                "There is a dump of rank 0 only, and it does not say how many ranks the job has. \
                 Pass the dumps of all ranks."
                    .into(),
            );
        }
        if job.record.lacks_entries {
            unknowns.push(
                "Some dumps count unfinished work, but hold no entries. Dump with includeCollectives=True."
                    .into(),
            );
        }
        let unobserved = job.record.group_views.iter().filter(|group_view| group_view.retires_at_issue);
        let ranks: Vec<_> = unobserved.filter_map(|group_view| group_view.rank).collect();
        if !ranks.is_empty() {
            let level =
                if uneven(job).is_none() { " Every member has issued the same collectives." } else { "" };
            self.diagnosis.notes.push(Finding::new(
                "ends-not-recorded",
                ranks,
                format!(
                    "Entries that are `scheduled` and retired are not stuck: their backend cannot see an \
                     operation end, so the flight recorder retires each as it is issued.{level}"
                ),
                "If the job hangs all the same, `clearway run --watch` records where each host stands.",
            ));
        }
    }

    /// Why no root can be named.
    pub(super) fn open_questions(&mut self) {
        let (job, unknowns) = (self.job, &mut self.diagnosis.unknowns);
        let blind = self.edges.iter().filter(|drawn| drawn.edge.reason == WaitReason::NoDump);
        if let Some(Drawn { edge, pending, .. }) =
            blind.min_by_key(|drawn| (drawn.depth, drawn.edge.awaited.len()))
        {
            let wait = job.main_wait(job.rank_of(*pending)).filter(|wait| wait.host.stuck);
            let lack = match job.context.source {
                Source::Dumps => {
                    "there is no current dump. A process that has crashed writes none: look at its log"
                }
                Source::Logs => "the logs say nothing. Pass the logs of all ranks",
            };
            unknowns.push(format!(
                "{} in {}{}, and may be waiting for {}, of which {lack}.",
                subject(&edge.waiting, "is", "are"),
                job.describe(*pending),
                wait.map(|wait| format!(", at {}", place(&wait.host))).unwrap_or_default(),
                rank_list(&edge.awaited),
            ));
        } else if let Some(unknown) = unfinished(job, self.dependencies).or_else(|| uneven(job)) {
            unknowns.push(unknown);
        } else if job.context.source == Source::Logs {
            unknowns.push(
                "The watchdog's lines show nothing unfinished, but they cover only some groups. Pass the logs of \
                 all ranks, or the flight recorder's dumps."
                    .into(),
            );
        } else if job.groups.is_empty() && self.diagnosis.findings.is_empty() && !has_counters(job) {
            unknowns.push(
                "The dumps record no collective. If the job ran any, turn the flight recorder on with \
                 TORCH_FR_BUFFER_SIZE=2000, or TORCH_NCCL_TRACE_BUFFER_SIZE before PyTorch 2.8."
                    .into(),
            );
        } else if job.ranks.values().any(|rank| !rank.waits.is_empty()) && !job.has_timed_out() {
            unknowns.push(
                "These ranks wrote their dumps because they had issued no collective for long, and none was stuck."
                    .into(),
            );
        }
    }
}

fn has_counters(job: &Job) -> bool {
    !job.record.loose_counters.is_empty()
        || job.record.group_views.iter().any(|group_view| group_view.counters.is_some())
}

/// Operations are pending, and nothing shows why.
fn unfinished(job: &Job, dependencies: &Dependencies) -> Option<String> {
    let busy: Vec<_> =
        job.ranks.iter().filter(|(_, rank)| !rank.pending.is_empty()).map(|(&rank, _)| rank).collect();
    let oldest = job.ranks[busy.first()?].pending[0];
    let operation = dependencies.operation(dependencies.node_of[oldest]?)?;
    let why = match operation.absent_peer {
        _ if operation.is_blind => "The files do not say which ranks take part in it".into(),
        Some(peer) => format!("Rank {peer} has not answered it, but nothing shows that anyone waits for it"),
        None if operation.lacks_member => "Some members had not issued it when they were dumped".into(),
        None => {
            "No rank is absent from it: it may be running, or the network or a device may have failed".into()
        }
    };
    let slow = Vec::from_iter(dependencies.stopped.keys().copied());
    let slow = if slow.is_empty() {
        String::new()
    } else {
        format!(" {} behind the others.", subject(&slow, "is", "are"))
    };
    Some(format!(
        "{} unfinished operations, such as {}. {why}.{slow} Dump again later, to see whether the job moves.",
        subject(&busy, "has", "have"),
        job.describe(oldest),
    ))
}

/// Nothing is pending, but members have issued different numbers of collectives.
fn uneven(job: &Job) -> Option<String> {
    job.groups.iter().find_map(|group| {
        let most = group.progress.values().map(|view| view.issued).max()?;
        let behind: Vec<_> = group.progress.iter().filter(|(_, view)| view.issued < most).map(|(&rank, _)| rank).collect();
        (!behind.is_empty()).then(|| {
            format!(
                "{} not issued collective {most} of {}, which has ended on other members. It may have timed out \
                 there, or the dumps were written at different times.",
                subject(&behind, "has", "have"),
                group.label
            )
        })
    })
}
