//! Which stalls are problems, and what to tell their owner.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::NOTICEABLE_NS;
use super::survey::Process;
use super::sweep::Concern;
use crate::check::{CallTotal, Diagnosis, Finding, StallKind, WaitSite};
use crate::{duration, rank_list};

/// Waits of one kind are a problem once they take this share of a process's time, or one takes this long.
const COSTLY_PERCENT: u64 = 1;
const COSTLY_NS: u64 = 100_000_000;
/// The list of waits has the others.
const MAX_FINDINGS_PER_KIND: usize = 10;
const MAX_WAIT_SITES: usize = 1000;

/// A place in the program, and how it stalls.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SiteKey {
    pub(super) kind: StallKind,
    pub(super) call: String,
    pub(super) operator: Option<String>,
    pub(super) python: Option<String>,
    pub(super) concern: Concern,
}

impl fmt::Display for SiteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.call.is_empty() { "a driver call" } else { &self.call })?;
        self.operator.iter().try_for_each(|operator| write!(f, " in {operator}"))?;
        self.python.iter().try_for_each(|python| write!(f, " at {python}"))
    }
}

#[derive(Default)]
pub(super) struct Site {
    pub(super) calls: CallTotal,
    pub(super) busy_ns: u64,
    pub(super) ranks: BTreeSet<u32>,
    /// On some process, waits of its kind cost enough to be a problem.
    pub(super) is_costly: bool,
    /// Its process has no cache, which one finding says for all such sites.
    pub(super) is_uncached: bool,

    // Of the longest stall.
    pub(super) thread: Arc<str>,
    pub(super) device: Option<u32>,
    pub(super) collective: Option<Arc<str>>,
    pub(super) rival: Option<Arc<str>>,
    pub(super) subject: Option<String>,
}

impl Site {
    pub(super) fn absorb(&mut self, mut other: Self) {
        if other.calls.max_ns >= self.calls.max_ns {
            std::mem::swap(self, &mut other);
        }
        self.calls.add(other.calls);
        self.busy_ns = self.busy_ns.saturating_add(other.busy_ns);
        self.ranks.extend(other.ranks);
        self.is_costly |= other.is_costly;
        self.is_uncached |= other.is_uncached;
    }

    fn on_ranks(&self) -> String {
        match &Vec::from_iter(self.ranks.iter().copied())[..] {
            [] => String::new(),
            ranks => format!(" on {}", rank_list(ranks)),
        }
    }

    /// Such as `3.35 s in 12 calls on rank 0`.
    fn cost(&self) -> String {
        let calls =
            if self.calls.count > 1 { format!(" in {} calls", self.calls.count) } else { String::new() };
        format!("{}{calls}{}", duration(self.calls.total_ns), self.on_ranks())
    }
}

pub(super) fn is_costly(waits: CallTotal, process_ns: u64) -> bool {
    waits.max_ns >= COSTLY_NS
        || waits.total_ns >= (process_ns / 100 * COSTLY_PERCENT).max(NOTICEABLE_NS as u64)
}

/// Whether a process allocates and frees between its launches all along. With a cache, frees come in rare
/// bursts, each after hundreds of launches.
pub(super) fn frees_as_it_goes(process: &Process) -> bool {
    process.flushes >= 16 && 10 * process.flushes >= process.launches && 2 * process.mallocs >= process.frees
}

pub(super) fn report(sites: BTreeMap<SiteKey, Site>, profiled_ranks: usize, diagnosis: &mut Diagnosis) {
    let mut ranked: Vec<_> = sites.iter().collect();
    ranked.sort_by_key(|(_, site)| Reverse(site.calls.total_ns));

    let mut findings: Vec<_> =
        ranked.iter().filter_map(|&(key, site)| Some((gravity(key, site)?, key, site))).collect();
    findings.sort_by_key(|&(gravity, ..)| gravity);
    let mut counts = BTreeMap::<_, usize>::new();
    for (gravity, key, site) in findings {
        // Where every rank does the same, none is more suspect than another.
        if gravity < Gravity::Time && site.ranks.len() < profiled_ranks {
            diagnosis.suspect_ranks.extend(&site.ranks);
        }
        let count = counts.entry((gravity, key.kind)).or_default();
        let is_worth_it =
            *count == 0 || gravity < Gravity::Convoy || site.calls.total_ns >= NOTICEABLE_NS as u64;
        if is_worth_it && *count < MAX_FINDINGS_PER_KIND {
            *count += 1;
            diagnosis.findings.push(finding(key, site));
        }
    }

    let total = |wanted: fn(&SiteKey, &Site) -> bool| {
        let mut matching = ranked.iter().filter(|(key, site)| wanted(key, site)).peekable();
        let (first, mut sum) = (matching.peek()?.0, Site::default());
        for (_, site) in matching {
            sum.calls.add(site.calls);
            sum.ranks.extend(&site.ranks);
        }
        Some((first, sum))
    };
    if let Some((first, sum)) = total(|_, site| site.is_uncached) {
        let message = format!(
            "Caching is off, or the allocator is bypassed: memory is allocated and freed between launches all \
             along, and each free waits for the device. Frees took {}, most of all {first}.",
            sum.cost()
        );
        let advice = "Unset PYTORCH_NO_CUDA_MEMORY_CACHING and PYTORCH_NO_HIP_MEMORY_CACHING. If neither is \
                      set, make that code take its memory from PyTorch's allocator, or keep its buffers.";
        diagnosis.findings.push(Finding::new("caching-off", sum.ranks, message, advice));
    }
    if let Some((first, sum)) = total(|key, _| key.kind == StallKind::StartUp) {
        let message = format!(
            "Starting the driver and its libraries took {}, most of all {first}. The device was idle, so this \
             was no wait for its work.",
            sum.cost()
        );
        let advice = "Nothing, unless it recurs. Warm up before profiling to leave it out.";
        diagnosis.notes.push(Finding::new("start-up", sum.ranks, message, advice));
    }
    if let Some((first, sum)) = total(|key, _| key.concern == Concern::BeforeCapture) {
        let message = format!(
            "Waiting and emptying the cache before graph captures took {}, most of all {first}.",
            sum.cost()
        );
        let advice = "Nothing, if graphs are captured once, before the real work.";
        diagnosis.notes.push(Finding::new("graph-capture", sum.ranks, message, advice));
    }
    diagnosis.waits = waits(sites);
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Gravity {
    /// These two can deadlock, however short they were this time.
    OtherGroup,
    Collective,
    Convoy,
    Time,
}

fn gravity(key: &SiteKey, site: &Site) -> Option<Gravity> {
    match key.concern {
        Concern::OtherGroup => Some(Gravity::OtherGroup),
        Concern::Collective => Some(Gravity::Collective),
        _ if !site.is_costly => None,
        Concern::OtherDevice => Some(Gravity::Convoy),
        Concern::Time if key.kind == StallKind::HeldUp => Some(Gravity::Convoy),
        Concern::Time if !site.is_uncached => Some(Gravity::Time),
        _ => None,
    }
}

fn finding(key: &SiteKey, site: &Site) -> Finding {
    let (cost, thread) = (site.cost(), &site.thread);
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
                "{what} blocked until {device} had drained: {key} took {cost}. This is a lazy-load wait, \
                 though no sync call appears.{in_flight}"
            );
            ("lazy-load", message)
        }
        (StallKind::HeldUp, _) => {
            let inside = site.subject.as_ref().map(|name| format!(" in {name}")).unwrap_or_default();
            let driving =
                if site.device.is_some() { format!(", which drives {device},") } else { String::new() };
            let message = format!(
                "A flush held up another thread for {}{}: thread {thread}{driving} stood still{inside} until \
                 {key} returned.",
                duration(site.calls.total_ns),
                site.on_ranks()
            );
            ("convoy", message)
        }
        (_, Concern::OtherDevice) => (
            "convoy",
            format!(
                "A flush made thread {thread} wait for {device}, which it does not use: {key} took {cost}."
            ),
        ),
        (_, Concern::OtherGroup | Concern::Collective) => (
            if site.rival.is_some() { "wait-across-groups" } else { "wait-during-collective" },
            format!("{key} waited for all of {device} with a collective in flight: {cost}.{in_flight}"),
        ),
        (StallKind::DeviceSync, _) => ("device-sync", format!("{key} waited for all of {device}: {cost}.")),
        _ => {
            let busy = duration(site.busy_ns);
            (
                "free",
                format!(
                    "{key} took {cost}. A free waits for all of {device}, which was busy for {busy} of that."
                ),
            )
        }
    };
    let advice = match key.kind {
        StallKind::LazyLoad => {
            "Set CUDA_MODULE_LOADING=EAGER (on ROCm, HIP_ENABLE_DEFERRED_LOADING=0), or launch each kernel once \
             before any collective or long-running kernel starts."
        }
        StallKind::DeviceSync => {
            "Wait for one stream or event instead, or drop the call. If it comes from autotuning, tune before \
             the job starts, or run under `clearway run`, whose tuning waits for its own stream only."
        }
        _ => {
            "Keep torch.cuda.empty_cache() out of the loop. Frees inside an operator come from an algorithm \
             search or a full device: leave more room, or run under `clearway run`, which releases memory only \
             on an idle device and under no lock."
        }
    };
    let hint = match (&key.operator, &key.python) {
        (None, None) => " To see the line behind it, profile with with_stack=True.",
        _ => "",
    };
    Finding::new(kind, site.ranks.iter().copied(), message, format!("{advice}{hint}"))
}

/// Every place that stalled, whatever the concern. The profiler's own sync is none of the program's.
fn waits(sites: BTreeMap<SiteKey, Site>) -> Vec<WaitSite> {
    let mut waits = Vec::<WaitSite>::new();
    for (SiteKey { kind, call, operator, python, .. }, site) in sites {
        match waits.last_mut() {
            _ if kind == StallKind::ProfilerSync => {}
            Some(last)
                if (last.kind, &last.call, &last.operator, &last.python)
                    == (kind, &call, &operator, &python) =>
            {
                last.calls.add(site.calls);
                last.ranks = site
                    .ranks
                    .into_iter()
                    .chain(last.ranks.drain(..))
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .collect();
            }
            _ => waits.push(WaitSite {
                kind,
                call,
                operator,
                python,
                ranks: Vec::from_iter(site.ranks),
                calls: site.calls,
            }),
        }
    }
    waits.sort_by_key(|wait| Reverse(wait.calls.total_ns));
    waits.truncate(MAX_WAIT_SITES);
    waits
}
