//! Joins the ranks' views of each group, and works out how far each member has come.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::model::{Counters, GroupView, Numbering, Record};

/// How many collectives a broadcast's root, which waits for nobody, may finish ahead of a member.
const MAX_LEAD: u64 = 64;
/// A few bytes can name the whole job as a group's members, and each member costs time and memory.
const MAX_UNSEEN_MEMBERS: usize = 1 << 22;

pub(super) struct Group {
    /// Such as `group 72 (EXPERT_GROUP)`.
    pub(super) label: String,
    /// In the order of their places in the group.
    pub(super) members: Arc<[u32]>,
    /// If not, `members` are only those that have used the group.
    pub(super) members_are_known: bool,
    pub(super) on_host: bool,
    pub(super) numbering: Numbering,
    /// The members that have a dump.
    pub(super) progress: BTreeMap<u32, MemberCounts>,
    /// Every view of it. A rank with two kinds of dump has two.
    pub(super) group_views: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct MemberCounts {
    /// The member's fullest view.
    pub(super) group_view: Option<usize>,
    pub(super) issued: u64,
    /// The collective up to which all have surely succeeded.
    pub(super) finished: u64,
    /// `issued` is the dump's own word, and no inference.
    pub(super) is_exact: bool,
}

impl Group {
    pub(super) fn most_finished(&self) -> u64 {
        self.progress.values().map(|progress| progress.finished).max().unwrap_or(0)
    }

    /// The members that have yet to issue a collective which could not have finished without them.
    pub(super) fn out_of_date(&self, group_views: &[GroupView]) -> Vec<u32> {
        let proof = |progress: &MemberCounts| {
            let mut history = group_views[progress.group_view?].history.iter();
            let (sequence, _) = history
                .rfind(|(sequence, call)| *sequence <= progress.finished && call.family.needs_everyone())?;
            Some(*sequence)
        };
        let proven = self.progress.values().filter_map(proof).max().unwrap_or(0);
        let proven = proven.max(self.most_finished().saturating_sub(MAX_LEAD));
        let behind =
            self.progress.iter().filter(|(_, progress)| progress.is_exact && progress.issued < proven);
        behind.map(|(&rank, _)| rank).collect()
    }
}

/// The groups that any rank has used. `dumped` are the ranks that have a dump, out of `world`.
pub(super) fn join(
    record: &Record,
    dumped: &BTreeSet<u32>,
    world: &Arc<[u32]>,
) -> Result<Vec<Group>, String> {
    let mut is_used: Vec<_> =
        record.group_views.iter().map(|group_view| group_view.issued.is_some()).collect();
    record.pending.iter().for_each(|operation| is_used[operation.group_view] = true);
    let loose: HashMap<_, _> =
        record.loose_counters.iter().map(|&(rank, id, counters)| ((rank, id), counters)).collect();
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for (index, group_view) in record.group_views.iter().enumerate() {
        if let Some(rank) = group_view.rank {
            by_name.entry((group_view.name.len(), &group_view.name)).or_default().push((rank, index));
        }
    }
    by_name.retain(|_, views| views.iter().any(|&(_, group_view)| is_used[group_view]));
    let unseen: usize = by_name.values().map(|views| unseen_members(views, &record.group_views, world)).sum();
    if unseen > MAX_UNSEEN_MEMBERS {
        return Err(format!(
            "The dumps were not joined: their groups have {unseen} members whose dumps do not show the group, \
             which is past the limit of {MAX_UNSEEN_MEMBERS}. Pass the dumps of all ranks of one job."
        ));
    }
    let mut groups = Vec::new();
    for views in by_name.values() {
        for (members, views) in namesakes(views, &record.group_views, world) {
            let used = || views.iter().filter(|&&(_, group_view)| is_used[group_view]);
            let mut sides: BTreeSet<_> =
                used().map(|&(_, group_view)| record.group_views[group_view].on_host).collect();
            if sides.len() > 1 {
                sides.remove(&None);
            }
            for side in sides {
                let fits = |&&(_, group_view): &&(u32, usize)| {
                    side.is_none()
                        || record.group_views[group_view].on_host.is_none_or(|on_host| Some(on_host) == side)
                };
                let views: Vec<_> = views.iter().filter(fits).copied().collect();
                let mut group = assemble(members.clone(), &views, &record.group_views, world);
                group.on_host = side == Some(true);
                group.progress = progress(&group, &views, record, &loose, dumped);
                groups.push(group);
            }
        }
    }
    Ok(groups)
}

type Views = Vec<(u32, usize)>;

/// How many more members the groups of one name are said to have than there are views of them.
fn unseen_members(views: &Views, group_views: &[GroupView], world: &Arc<[u32]>) -> usize {
    let lists = views.iter().filter_map(|&(_, group_view)| match &group_views[group_view].members {
        Some(list) => Some(if list.is_empty() { world } else { list }),
        None => (group_views[group_view].description.as_deref() == Some("default_pg")).then_some(world),
    });
    let sizes: HashMap<_, _> = lists.map(|list| (Arc::as_ptr(list), list.len())).collect();
    sizes.values().sum::<usize>().saturating_sub(views.len())
}

/// Groups that were split from one parent may share a name, and differ in their members. Lists that
/// overlap cannot both be right, so the one that more ranks give wins.
fn namesakes(
    views: &Views,
    group_views: &[GroupView],
    world: &Arc<[u32]>,
) -> Vec<(Option<Arc<[u32]>>, Views)> {
    let mut votes = HashMap::new();
    for &(rank, group_view) in views {
        let Some(list) = &group_views[group_view].members else { continue };
        let list = if list.is_empty() { world } else { list };
        if list.binary_search(&rank).is_ok() || list.contains(&rank) {
            votes.entry(Arc::as_ptr(list)).or_insert((0, list)).0 += 1;
        }
    }
    let mut lists = Vec::from_iter(votes.into_values());
    lists.sort_by(|one, other| other.0.cmp(&one.0).then_with(|| one.1.cmp(other.1)));
    let (mut groups, mut owner) = (Vec::new(), HashMap::new());
    for (_, list) in lists {
        if !list.iter().any(|rank| owner.contains_key(rank)) {
            owner.extend(list.iter().map(|&rank| (rank, groups.len())));
            groups.push((Some(list.clone()), Vec::new()));
        }
    }
    let others = if groups.len() == 1 { 0 } else { groups.len() };
    groups.push((None, Vec::new()));
    for &(rank, group_view) in views {
        groups[owner.get(&rank).copied().unwrap_or(others)].1.push((rank, group_view));
    }
    groups
}

fn assemble(
    listed: Option<Arc<[u32]>>,
    views: &Views,
    group_views: &[GroupView],
    world: &Arc<[u32]>,
) -> Group {
    let seen = || views.iter().map(|&(_, group_view)| &group_views[group_view]);
    let name = seen().next().map_or("", |group_view| &group_view.name);
    let description = seen().find_map(|group_view| group_view.description.as_deref());
    // A group of one cannot hang, so with two ranks there is only one other that matters.
    let is_world = description == Some("default_pg") || name == "0" || world.len() == 2;
    let listed = listed.or_else(|| is_world.then(|| world.clone()));
    let mut strangers: BTreeSet<_> = views.iter().map(|&(rank, _)| rank).collect();
    let mut unique = BTreeSet::new();
    let known = listed.as_deref().unwrap_or_default().iter().copied().filter(|&rank| unique.insert(rank));
    let mut members: Vec<_> = known.collect();
    strangers.retain(|rank| !unique.contains(rank));
    members.extend(strangers);
    Group {
        label: description.map_or_else(|| format!("group {name}"), |text| format!("group {name} ({text})")),
        members: members.into(),
        members_are_known: listed.is_some(),
        on_host: false,
        numbering: seen().map(|group_view| group_view.numbering).max().unwrap_or_default(),
        progress: BTreeMap::new(),
        group_views: views.iter().map(|&(_, group_view)| group_view).collect(),
    }
}

fn progress(
    group: &Group,
    views: &Views,
    record: &Record,
    loose: &HashMap<(Option<u32>, u64), Counters>,
    dumped: &BTreeSet<u32>,
) -> BTreeMap<u32, MemberCounts> {
    let group_views = &record.group_views;
    let counted = |counters: Counters| {
        let count = |number: Option<u64>| match group.numbering {
            Numbering::Plain => Some(number.unwrap_or(0)),
            Numbering::CountersFromZero => Some(number.map_or(0, |number| number.saturating_add(1))),
            Numbering::CountersMixed | Numbering::EntriesMixed => None,
        };
        count(counters.enqueued).zip(count(counters.completed))
    };
    let hides_failure = views.iter().any(|&(_, group_view)| group_views[group_view].hides_failure);
    let mut progress = BTreeMap::<u32, MemberCounts>::new();
    for &(rank, index) in views {
        let group_view = &group_views[index];
        let counters = group_view.counters.and_then(counted);
        let (issued, finished) = match group_view.issued {
            Some(issued) => {
                let finished = group_view.finished.unwrap_or(0);
                (Some(issued), counters.map_or(finished, |(_, completed)| finished.min(completed)))
            }
            None => (counters.map(|(enqueued, _)| enqueued), counters.map_or(0, |(_, completed)| completed)),
        };
        let view = MemberCounts {
            group_view: Some(index),
            issued: issued.unwrap_or(0),
            finished: if hides_failure { 0 } else { finished },
            is_exact: issued.is_some(),
        };
        let best = progress.entry(rank).or_insert(view);
        if (view.issued, view.is_exact) > (best.issued, best.is_exact) {
            *best = view;
        }
    }

    // A member with no word on the group has either finished what the others wait in, or not issued it.
    let most_issued = progress.values().map(|view| view.issued).max().unwrap_or(0);
    let most_finished = progress.values().map(|view| view.finished).max().unwrap_or(0);
    let usual_id = views.iter().find_map(|&(_, group_view)| group_views[group_view].id);
    for &rank in group.members.iter().filter(|rank| dumped.contains(rank)) {
        let view = progress.entry(rank).or_default();
        if !view.is_exact {
            let counters = usual_id.and_then(|id| counted(*loose.get(&(Some(rank), id))?));
            let likely = counters.map(|(enqueued, _)| enqueued).filter(|&enqueued| enqueued <= most_issued);
            view.issued = most_finished.max(likely.unwrap_or(0));
        }
    }
    progress
}
