//! Which stalls are problems, and in which order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::lateness::{Loss, Straggler};
use super::member::Member;
use super::survey::Process;
use super::sweep::Concern;
use super::wording;
use crate::diagnosis::{CallTotal, Diagnosis, Finding, StallKind, WaitSite};
use crate::{duration, rank_list};

/// The least that waits of one kind must cost a process to be a problem.
pub(super) struct Threshold {
    /// Both of these together,
    pub(super) percent: u64,
    pub(super) total_ns: u64,
    /// or this in one wait.
    pub(super) single_ns: u64,
}

/// Healthy jobs lose a little to their copies and syncs.
pub(super) const COSTLY: Threshold = Threshold { percent: 3, total_ns: 5_000_000, single_ns: 100_000_000 };
/// They have no convoys.
const CONVOY: Threshold = Threshold { percent: 1, total_ns: 1_000_000, ..COSTLY };
/// One of their ranks is always the last. Lateness short of this, but `COSTLY`, is a note.
pub(super) const LATE_RANK: Threshold = Threshold { percent: 10, ..COSTLY };
/// And all come at different times, so the first waits longer than for the last alone.
pub(super) const SPREAD: Threshold = Threshold { percent: 20, ..COSTLY };
/// Their first steps have slow calls, which fill the caches.
const SLOW_CALL: Threshold = Threshold { single_ns: u64::MAX, ..COSTLY };

impl Threshold {
    pub(super) fn of(key: &SiteKey) -> Self {
        match (key.kind, key.concern) {
            (StallKind::HeldUp, _) | (_, Concern::OtherDevice) => CONVOY,
            (StallKind::SlowCall, _) => SLOW_CALL,
            _ => COSTLY,
        }
    }

    pub(super) fn is_reached(&self, cost: CallTotal, length_ns: u64) -> bool {
        cost.max_ns >= self.single_ns || cost.total_ns >= (length_ns / 100 * self.percent).max(self.total_ns)
    }
}

/// The list of waits has the others.
const MAX_FINDINGS_PER_KIND: usize = 10;
/// It also has those that cost this many times less than the first of their kind.
const MAX_COST_RATIO: u64 = 20;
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
    /// What they cost in one file, and what they cost each member over all.
    pub(super) cost: CallTotal,
    pub(super) costs: BTreeMap<usize, u64>,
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
        let (ranks, costs) = (std::mem::take(&mut self.ranks), std::mem::take(&mut self.costs));
        if other.calls.max_ns >= self.calls.max_ns {
            std::mem::swap(self, &mut other);
            (other.ranks, other.costs) = (std::mem::take(&mut self.ranks), std::mem::take(&mut self.costs));
        }
        (self.ranks, self.costs) = (ranks, costs);
        self.add(&other);
    }

    fn add(&mut self, other: &Self) {
        self.calls.add(other.calls);
        for (&member, &cost_ns) in &other.costs {
            let sum_ns = self.costs.entry(member).or_default();
            *sum_ns = sum_ns.saturating_add(cost_ns);
        }
        self.busy_ns = self.busy_ns.saturating_add(other.busy_ns);
        self.ranks.extend(&other.ranks);
        self.is_costly |= other.is_costly;
        self.is_uncached |= other.is_uncached;
    }

    /// The member that lost the most, and how much. Ranks run side by side, so their losses do not add up.
    pub(super) fn worst_cost(&self) -> (Option<usize>, u64) {
        let worst = self.costs.iter().min_by_key(|&(_, cost_ns)| Reverse(cost_ns));
        worst.map_or((None, 0), |(&member, &cost_ns)| (Some(member), cost_ns))
    }

    pub(super) fn on_ranks(&self) -> String {
        match &Vec::from_iter(self.ranks.iter().copied())[..] {
            [] => String::new(),
            ranks => format!(" on {}", rank_list(ranks)),
        }
    }

    /// Such as `3.35 s in 12 calls on rank 0`.
    pub(super) fn time(&self) -> String {
        let calls =
            if self.calls.count > 1 { format!(" in {} calls", self.calls.count) } else { String::new() };
        format!("{}{calls}{}", duration(self.calls.total_ns), self.on_ranks())
    }
}

/// Whether a process allocates and frees between its launches all along. With a cache, frees come in rare
/// bursts, each after hundreds of launches.
pub(super) fn frees_as_it_goes(process: &Process) -> bool {
    process.flushes >= 16 && 10 * process.flushes >= process.launches && 2 * process.mallocs >= process.frees
}

/// The lateness that is worth telling.
#[derive(Default)]
pub(super) struct Lateness {
    /// Those that are problems, and those that are notes.
    late: Vec<Straggler>,
    slightly_late: Vec<Straggler>,
    /// The job's loss if no straggler accounts for it, and whether it is a problem.
    loss: Option<(Loss, bool)>,
    /// Stragglers that the loss tells of.
    unnamed: Vec<Straggler>,
}

impl Lateness {
    pub(super) fn judge(
        stragglers: Vec<Straggler>,
        loss: Option<Loss>,
        members: usize,
        length_ns: u64,
    ) -> Self {
        let reaches = |threshold: &Threshold, cost| threshold.is_reached(cost, length_ns);
        let (mut late, rest): (Vec<_>, Vec<_>) =
            stragglers.into_iter().partition(|one| reaches(&LATE_RANK, one.cost));
        let (mut slightly_late, mut unnamed): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|one| reaches(&COSTLY, one.cost));
        let loss = loss.and_then(|loss| {
            let is_problem = reaches(&LATE_RANK, loss.to_stragglers) || reaches(&SPREAD, loss.to_spread);
            let is_costly = reaches(&COSTLY, loss.to_stragglers) || reaches(&COSTLY, loss.to_spread);
            let told = late.iter().chain(slightly_late.iter().filter(|_| !is_problem));
            let is_told = told.map(|one| one.cost.total_ns).any(|cost_ns| cost_ns >= loss.cost_ns() / 4 * 3);
            (is_costly && !is_told).then_some((loss, is_problem))
        });
        let Some((Loss { laggards, .. }, is_problem)) = &loss else {
            return Self { late, slightly_late, ..Self::default() };
        };
        // Where most ranks take turns, none is more suspect than another.
        if 2 * late.len() > members {
            let lagging: BTreeSet<_> = laggards.iter().map(|one| one.sequence).collect();
            unnamed.extend(late.extract_if(.., |one| !lagging.contains(&one.sequence)));
        }
        if *is_problem {
            unnamed.append(&mut slightly_late);
        }
        Self { late, slightly_late, loss, unnamed }
    }

    /// The ranks whose delays go on the timelines, each once.
    pub(super) fn shown(&self) -> impl Iterator<Item = &Straggler> {
        let laggards = self.loss.iter().flat_map(|(loss, _)| &loss.laggards);
        let mut seen = BTreeSet::new();
        laggards
            .chain(&self.late)
            .chain(&self.slightly_late)
            .chain(&self.unnamed)
            .filter(move |one| seen.insert(one.sequence))
    }
}

pub(super) fn report(
    sites: BTreeMap<SiteKey, Site>,
    lateness: &Lateness,
    members: &[Member],
    diagnosis: &mut Diagnosis,
) {
    let sites = by_line(sites);
    let mut ranked: Vec<_> = sites.iter().collect();
    ranked.sort_by_cached_key(|(_, site)| Reverse((site.worst_cost().1, site.calls.total_ns)));
    let profiled_ranks = members.iter().filter(|member| member.rank.is_some()).count();

    let mut findings = Vec::new();
    let mut firsts = BTreeMap::new();
    for &(key, site) in &ranked {
        let Some(gravity) = gravity(key, site) else { continue };
        // Where every rank does the same, none is more suspect than another.
        if gravity < Gravity::Time && site.ranks.len() < profiled_ranks {
            diagnosis.suspect_ranks.extend(&site.ranks);
        }
        let cost_ns = site.worst_cost().1;
        let (first_ns, count) = firsts.entry((gravity, key.kind)).or_insert((cost_ns, 0));
        let is_worth_it = gravity < Gravity::Convoy || cost_ns >= *first_ns / MAX_COST_RATIO;
        if is_worth_it && *count < MAX_FINDINGS_PER_KIND {
            *count += 1;
            findings.push((gravity, wording::finding(key, site, members)));
        }
    }
    let mut late = late_ranks(&lateness.late, &ranked, members);
    diagnosis.notes.extend(late_ranks(&lateness.slightly_late, &ranked, members));
    if let Some((loss, is_problem)) = &lateness.loss {
        let cause = loss.laggards.first().and_then(|latest| cause(latest, &ranked));
        let list = if *is_problem { &mut late } else { &mut diagnosis.notes };
        list.push(wording::lateness(loss, cause.as_deref(), members));
    }
    for finding in late {
        diagnosis.suspect_ranks.extend(&finding.ranks);
        findings.push((Gravity::Time, finding));
    }

    let total = |wanted: fn(&SiteKey, &Site) -> bool| {
        let mut matching = ranked.iter().filter(|(key, site)| wanted(key, site)).peekable();
        let (first, mut sum) = (matching.peek()?.0, Site::default());
        matching.for_each(|(_, site)| sum.add(site));
        Some((first, sum))
    };
    if let Some((first, sum)) = total(|_, site| site.is_uncached) {
        let message = format!(
            "Caching is off, or the allocator is bypassed: memory is allocated and freed between launches all \
             along, and each free waits for the device. Frees took {}, most of all {first}.",
            sum.time()
        );
        let advice = "Unset PYTORCH_NO_CUDA_MEMORY_CACHING and PYTORCH_NO_HIP_MEMORY_CACHING. If neither is \
                      set, make that code take its memory from PyTorch's allocator, or keep its buffers.";
        let finding = Finding::new("caching-off", sum.ranks.iter().copied(), message, advice);
        findings.push((Gravity::Time, finding.costing(sum.worst_cost().1, first)));
    }
    // What can deadlock comes first, and all the rest by its cost.
    findings.sort_by_key(|(gravity, finding)| (Gravity::Convoy.min(*gravity), Reverse(finding.cost_ns)));
    diagnosis.findings.extend(findings.into_iter().map(|(_, finding)| finding));

    if let Some((first, sum)) = total(|key, _| key.kind == StallKind::StartUp) {
        let message = format!(
            "Starting the driver and its libraries took {}, most of all {first}. The device was idle, so this \
             was no wait for its work.",
            sum.time()
        );
        let advice = "Nothing, unless it recurs. Warm up before profiling to leave it out.";
        diagnosis.notes.push(Finding::new("start-up", sum.ranks, message, advice));
    }
    if let Some((first, sum)) = total(|key, _| key.concern == Concern::BeforeCapture) {
        let message = format!(
            "Waiting and emptying the cache before graph captures took {}, most of all {first}.",
            sum.time()
        );
        let advice = "Nothing, if graphs are captured once, before the real work.";
        diagnosis.notes.push(Finding::new("graph-capture", sum.ranks, message, advice));
    }
    diagnosis.waits = waits(sites);
}

/// PyTorch's copy is two calls, and either may be the one that blocks. A line that copies is one site, under
/// the call that took longer.
fn by_line(sites: BTreeMap<SiteKey, Site>) -> BTreeMap<SiteKey, Site> {
    let mut sites = Vec::from_iter(sites);
    sites.sort_by_key(|(_, site)| Reverse(site.calls.total_ns));
    let mut lines = BTreeMap::<_, (SiteKey, Site)>::new();
    for (key, site) in sites {
        let copies = matches!(key.kind, StallKind::Item | StallKind::BlockingCopy) && key.operator.is_some();
        let line = SiteKey { call: if copies { String::new() } else { key.call.clone() }, ..key.clone() };
        lines.entry(line).or_insert((key, Site::default())).1.absorb(site);
    }
    lines.into_values().collect()
}

/// One finding for each set of ranks that were late together, the costliest first.
fn late_ranks(stragglers: &[Straggler], ranked: &[(&SiteKey, &Site)], members: &[Member]) -> Vec<Finding> {
    let likeness = |one: &Straggler| Reverse((one.cost.total_ns, one.cost.count, one.collectives));
    let mut stragglers = Vec::from_iter(stragglers);
    stragglers.sort_by_key(|one| likeness(one));
    let finding =
        |alike: &[&Straggler]| wording::late_ranks(alike, cause(alike[0], ranked).as_deref(), members);
    let alike = stragglers.chunk_by(|first, second| likeness(first) == likeness(second));
    alike.take(MAX_FINDINGS_PER_KIND).filter_map(finding).collect()
}

/// A wait explains lateness if it cost the rank that much more than it cost a rank that was on time.
fn cause(late: &Straggler, ranked: &[(&SiteKey, &Site)]) -> Option<String> {
    let early = *late.delays.first()?.early.first()?;
    let (key, _) = ranked.iter().find(|(_, site)| {
        let cost_ns = |member| site.costs.get(&member).copied().unwrap_or(0);
        cost_ns(late.sequence).saturating_sub(cost_ns(early)) > late.cost.total_ns / 2
    })?;
    Some(key.to_string())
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

/// Every place that stalled, whatever the concern. The profiler's own sync is none of the program's.
fn waits(sites: BTreeMap<SiteKey, Site>) -> Vec<WaitSite> {
    let mut places = BTreeMap::<_, Site>::new();
    for (SiteKey { kind, call, operator, python, .. }, site) in sites {
        if kind != StallKind::ProfilerSync {
            places.entry((kind, call, operator, python)).or_default().add(&site);
        }
    }
    let wait = |((kind, call, operator, python), site): (_, Site)| {
        let (calls, cost_ns) = (site.calls, site.worst_cost().1);
        WaitSite { kind, call, operator, python, ranks: Vec::from_iter(site.ranks), calls, cost_ns }
    };
    let mut waits: Vec<_> = places.into_iter().map(wait).collect();
    waits.sort_by_key(|wait| Reverse((wait.cost_ns, wait.calls.total_ns)));
    waits.truncate(MAX_WAIT_SITES);
    waits
}
