//! Warns when two ranks queue the collectives of two groups in opposite orders.
//!
//! Each collective notes how many its rank had queued in its other groups. Two ranks that share both groups
//! agree on that count exactly if they agree on the order.

use clearway_queue::Site;

use super::member::memberships;
use super::{CollectiveOp, DriverExt, Membership};
use crate::check::WarningKind;

/// How far one rank may run ahead of another in a group, and still be compared with it.
const HISTORY: usize = 64;

/// One collective of a group, as one rank queued it.
#[derive(Debug, Clone)]
pub(super) struct Launch {
    sequence: u64,
    site: Site,
    /// The rank's other groups, each with how many collectives it had.
    others: Vec<(u128, u64)>,
}

/// Notes an operation that has just been queued, and compares it with those of the process's other ranks.
pub(super) fn compare(op: &CollectiveOp) {
    let Some(call) = op.calls.iter().find(|call| call.peer.is_none()) else { return };
    let (membership, memberships, sequence) = (&*op.membership, memberships(), call.sequence);
    let is_sibling = |other: &&std::sync::Arc<Membership>| {
        other.is_same_rank(membership) && other.group.id != membership.group.id
    };
    let siblings: Vec<_> = memberships.iter().filter(is_sibling).collect();
    if siblings.is_empty() {
        return;
    }
    let others: Vec<_> = siblings.iter().map(|other| (other.group.id, other.queued(None))).collect();
    {
        let launches = &mut membership.progress.lock().launches;
        launches.push_front(Launch { sequence, site: op.site, others: others.clone() });
        launches.truncate(HISTORY);
    }
    for peer in memberships
        .iter()
        .filter(|peer| peer.group.id == membership.group.id && peer.group.rank != membership.group.rank)
    {
        let theirs = peer.progress.lock().launches.iter().find(|launch| launch.sequence == sequence).cloned();
        let Some(theirs) = theirs else { continue };
        for (sibling, &(id, our_count)) in siblings.iter().zip(&others) {
            let differs = |other: &&(u128, u64)| other.0 == id && other.1 != our_count;
            let Some(&(_, their_count)) = theirs.others.iter().find(differs) else { continue };
            let mut ranks =
                [(our_count, membership.group.rank, op.site), (their_count, peer.group.rank, theirs.site)];
            ranks.sort_by_key(|&(count, ..)| count);
            let [(count, early, early_site), (_, late, late_site)] = ranks;
            let (operation, group, other) = (call.operation, &membership.group.name, &sibling.group.name);
            let message = format_args!(
                "opposite order: rank {early} queues {operation} #{sequence} of group {group:?} ({early_site}) \
                 before #{} of group {other:?}, and rank {late} queues it ({late_site}) after that. A wait or a \
                 shared stream between the two would deadlock: use one order on every rank",
                count + 1
            );
            let subject = format!("{} {}", id.min(membership.group.id), id.max(membership.group.id));
            membership.driver.monitor().warn(WarningKind::OppositeOrder, subject, op.call(), message);
        }
    }
}
