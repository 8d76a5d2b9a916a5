//! What a finding tells its reader: what happened, what that cost, and what to change.

use super::class::Class;
use std::collections::BTreeSet;

use super::findings::{COSTLY, LATE_RANK, SPREAD, Site, SiteKey};
use super::lateness::{Loss, Straggler};
use super::member::Member;
use super::sweep::Concern;
use crate::diagnosis::{Finding, StallKind};
use crate::{duration, percent, rank_list};

/// What a verdict on profiles speaks of.
pub(super) fn covers(compares_ranks: bool) -> [String; 2] {
    let ranks = if compares_ranks {
        let (share, spread) = (LATE_RANK.percent, SPREAD.percent);
        format!(
            " Ranks that issue collectives in different orders, or are late to them: a few for {share}% of the \
             trace, or any number for {spread}%."
        )
    } else {
        String::new()
    };
    [
        format!(
            "Looked for: syncs, .item(), blocking copies, pinned allocations, frees and slow driver calls that \
             left a GPU idle or held a thread up, for {}% of the trace and {}, or for {} at once. \
             Device-wide waits during collectives.{ranks}",
            COSTLY.percent, duration(COSTLY.total_ns),
            duration(COSTLY.single_ns)
        ),
        "Not looked for: slow kernels, a slow network, and a GPU that idles while the host is busy with Python, \
         launches or loading data. Steps outside the trace may differ."
            .into(),
    ]
}

/// Such as `490 ms, 49% of the trace`.
fn loss(cost_ns: u64, length_ns: u64) -> String {
    format!("{}, {} of the trace", duration(cost_ns), percent(cost_ns, length_ns))
}

fn names(indices: &[usize], members: &[Member]) -> String {
    let mut ranks: Vec<_> = indices.iter().filter_map(|&index| members[index].rank).collect();
    ranks.sort_unstable();
    match indices {
        _ if ranks.len() == indices.len() => rank_list(&ranks),
        &[only] => members[only].name.clone(),
        _ => format!("{} processes", indices.len()),
    }
}

/// What to do about the lateness of `who`, and where.
fn remedy(who: &str, others: &str, cause: Option<&str>) -> (String, String) {
    let advice = match cause {
        Some(place) => format!("Start with the costliest wait of {who}: {place}."),
        None => format!(
            "Compare the work of {who} before the collective with that of {others}: loading data, a larger \
             batch, logging or a checkpoint of its own, garbage collection, or a throttled GPU."
        ),
    };
    (advice, cause.map_or_else(|| format!("the work of {who} before collectives"), String::from))
}

/// The job's loss. `cause` is the costliest finding of the latest rank's own, if it has one.
pub(super) fn lateness(lost: &Loss, cause: Option<&str>, members: &[Member]) -> Finding {
    let late = Vec::from_iter(lost.laggards.iter().map(|one| one.sequence));
    let length_ns = members.iter().map(|member| member.length_ns).max().unwrap_or(0);
    let cost = format!(
        "Ranks come to collectives at different times, and wait for the last with nothing else to run. In all that \
         cost {}.",
        loss(lost.cost_ns(), length_ns)
    );
    let (message, (advice, place)) = if let Some(latest) = lost.laggards.first() {
        let (who, early) = (names(&late, members), &members[lost.idlest].name);
        let (count, latest_name) = (latest.delays.len(), &members[latest.sequence].name);
        let stands_out = lost.laggards.iter().any(|one| one.cost.total_ns < latest.cost.total_ns / 10 * 9);
        let most = if stands_out { format!(", and {latest_name} the most") } else { String::new() };
        let mean_ns =
            latest.delays.iter().map(|delay| delay.time.end.abs_diff(delay.time.start) / count as u64).sum();
        let message = format!(
            "{cost} The longest to wait was {early}, and {who} came late{most}: to {count} of {} collectives, by \
             {} on average.",
            latest.collectives,
            duration(mean_ns),
        );
        (message, remedy(if cause.is_some() { latest_name } else { &who }, early, cause))
    } else {
        let advice = "Even out what varies from step to step: the sizes of batches, the time to load data, and \
                      garbage collection, which all ranks can run in the same step.";
        let place = "the work before collectives that varies from step to step";
        (format!("{cost} No rank stands out: they take turns at being late."), (advice.into(), place.into()))
    };
    let ranks: BTreeSet<_> = late.iter().filter_map(|&index| members[index].rank).collect();
    Finding::new(StallKind::LateRank.as_str(), ranks, message, advice).costing(lost.cost_ns(), place)
}

/// `alike` were late together. `cause` is the costliest finding of their own, if they have one.
pub(super) fn late_ranks(alike: &[&Straggler], cause: Option<&str>, members: &[Member]) -> Option<Finding> {
    let name = |indices: &[usize]| names(indices, members);
    let (first, late) = (alike.first()?, Vec::from_iter(alike.iter().map(|one| one.sequence)));
    let lateness = || first.delays.iter().map(|delay| (delay.time.end.abs_diff(delay.time.start), delay));
    let (_, worst) = lateness().max_by_key(|&(late_ns, _)| late_ns)?;
    let count = first.delays.len();
    let mean_ns = lateness().map(|(late_ns, _)| late_ns / count as u64).sum();
    let (who, length_ns) = (name(&late), members.iter().map(|member| member.length_ns).max()?);
    let message = format!(
        "The others waited for {who}, which came late to {count} of {} collectives, by {} on average, and most \
         of all to {}. That held {} up for {}, with nothing else to run.",
        first.collectives,
        duration(mean_ns),
        worst.label,
        name(&worst.early),
        loss(first.cost.total_ns, length_ns),
    );
    let (advice, place) = remedy(&who, "the others", cause);
    let ranks = late.iter().filter_map(|&index| members[index].rank);
    Some(
        Finding::new(StallKind::LateRank.as_str(), ranks, message, advice)
            .costing(first.cost.total_ns, place),
    )
}

pub(super) fn finding(key: &SiteKey, site: &Site, members: &[Member]) -> Finding {
    let (took, thread) = (site.time(), &site.thread);
    let (member, cost_ns) = site.worst_cost();
    let loss = member.map_or(duration(cost_ns), |member| {
        let Member { name, length_ns, .. } = &members[member];
        let whose =
            if site.costs.len() > 1 { format!(" of {name}, which lost the most") } else { String::new() };
        loss(cost_ns, *length_ns) + &whose
    });
    let idle = format!("That left the GPU idle for {loss}.");
    let device = site.device.map_or("the device".into(), |device| format!("device {device}"));
    let in_flight = match (&site.collective, &site.rival) {
        (Some(collective), Some(rival)) => format!(
            " It waited for {collective}, while the rank also had to run {rival}, of another group. If a peer \
             waits for that one first, the job deadlocks."
        ),
        (Some(collective), None) => {
            format!(" It waited for {collective}, and so for every rank in that group.")
        }
        _ => String::new(),
    };
    let (kind, message) = match (key.kind, key.concern) {
        (StallKind::LazyLoad, _) => {
            let what = site
                .subject
                .as_ref()
                .map_or("Loading a module".into(), |kernel| format!("The first launch of {kernel}"));
            let message = format!(
                "{what} blocked until {device} had drained: {key} took {took}. This is a lazy-load wait, \
                 though no sync call appears. It cost {loss}.{in_flight}"
            );
            ("lazy-load", message)
        }
        (StallKind::HeldUp, _) => {
            let inside = site.subject.as_ref().map(|name| format!(" in {name}")).unwrap_or_default();
            let driving =
                if site.device.is_some() { format!(", which drives {device},") } else { String::new() };
            let message = format!(
                "{} held up another thread for {}{}: thread {thread}{driving} stood still{inside} until \
                 {key} returned.",
                if is_pinning(key) { "A pinned allocation" } else { "A flush" },
                duration(site.calls.total_ns),
                site.on_ranks()
            );
            ("convoy", message)
        }
        (_, Concern::OtherDevice) => (
            "convoy",
            format!(
                "A flush made thread {thread} wait for {device}, which it does not use: {key} took {took}."
            ),
        ),
        (_, Concern::OtherGroup | Concern::Collective) => (
            if site.rival.is_some() { "wait-across-groups" } else { "wait-during-collective" },
            format!("{key} waited for all of {device} with a collective in flight: {took}.{in_flight}"),
        ),
        (kind, _) => {
            let message = match kind {
                StallKind::DeviceSync => format!("{key} waited for all of {device}: {took}. {idle}"),
                StallKind::StreamSync => format!("{key} waited for a stream or an event: {took}. {idle}"),
                StallKind::Item => format!("{key} waited for a value from {device}: {took}. {idle}"),
                StallKind::BlockingCopy => format!(
                    "{key} blocked the host for {took}. That left the GPU idle, or only copying, for {loss}."
                ),
                StallKind::PinnedAlloc => format!("{key} pinned host memory for {took}. {idle}"),
                StallKind::Free => format!(
                    "{key} took {took}. A free waits for all of {device}, which was busy for {} of that. {idle}",
                    duration(site.busy_ns)
                ),
                _ => format!("{key} took {took}. {idle}"),
            };
            (kind.as_str(), message)
        }
    };
    let hint = match (&key.operator, &key.python) {
        (None, None) => " To see the line behind it, profile with with_stack=True.",
        _ => "",
    };
    Finding::new(kind, site.ranks.iter().copied(), message, format!("{}{hint}", advice(key)))
        .costing(cost_ns, key)
}

fn is_pinning(key: &SiteKey) -> bool {
    Class::OtherCall.refine(key.call.as_bytes()) == Class::Pin
}

fn advice(key: &SiteKey) -> &'static str {
    match key.kind {
        _ if is_pinning(key) => {
            "Allocate pinned buffers once and reuse them. With a DataLoader's pin_memory=True, pad batches to a \
             few sizes, so that PyTorch's cache of pinned memory can serve them."
        }
        StallKind::LazyLoad => {
            "Set CUDA_MODULE_LOADING=EAGER (on ROCm, HIP_ENABLE_DEFERRED_LOADING=0), or launch each kernel once \
             before any collective or long-running kernel starts."
        }
        StallKind::DeviceSync => {
            "Wait for one stream or event instead, or drop the call. If it comes from autotuning, tune before \
             the job starts, or run under `clearway run`, whose tuning waits for its own stream only."
        }
        StallKind::Item if key.operator.as_deref() == Some("aten::item") => {
            "Keep the value on the GPU: sum it in a tensor, and call .item() once in many steps. Or copy it with \
             non_blocking=True, and read it a step later. float(), bool() and `if` on a tensor call .item() too."
        }
        StallKind::Item => {
            "This operator must read the data to give its result. Use a form with a fixed shape, such as \
             torch.where() or a mask to multiply by, or move it out of the loop."
        }
        StallKind::BlockingCopy => {
            "Copy from or to pinned memory with non_blocking=True, ahead of time and on a stream of its own, so \
             that kernels run meanwhile. Or keep the data on the GPU."
        }
        StallKind::StreamSync => {
            "Queue the next work before waiting. If only the GPU needs the result, order the streams with \
             wait_stream() or wait_event(), which do not block the host."
        }
        StallKind::SlowCall => {
            "Make this call once, before the loop. If it allocates, keep the sizes of tensors steady, or set \
             PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that the cache can serve them."
        }
        _ => {
            "Keep torch.cuda.empty_cache() out of the loop. Frees inside an operator come from an algorithm \
             search or a full device: leave more room, or run under `clearway run`, which releases memory only \
             on an idle device and under no lock."
        }
    }
}
