//! Warns when two ranks queue the collectives of two groups in opposite orders.
//!
//! Each collective notes how many its rank had queued in its other groups. Two ranks that share both groups
//! agree on that count exactly if they agree on the order.

use clearway_queue::Site;

use super::member::seats;
use super::{DriverExt, Part, Seat};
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

/// Notes a part that has just been queued, and compares it with those of the process's other ranks.
pub(super) fn compare(part: &Part) {
    let Some(call) = part.calls.iter().find(|call| call.peer.is_none()) else { return };
    let (seat, seats, sequence) = (&*part.seat, seats(), call.sequence);
    let is_sibling =
        |other: &&std::sync::Arc<Seat>| other.is_same_rank(seat) && other.group.id != seat.group.id;
    let siblings: Vec<_> = seats.iter().filter(is_sibling).collect();
    if siblings.is_empty() {
        return;
    }
    let others: Vec<_> = siblings.iter().map(|other| (other.group.id, other.queued(None))).collect();
    {
        let launches = &mut seat.progress.lock().launches;
        launches.push_front(Launch { sequence, site: part.site, others: others.clone() });
        launches.truncate(HISTORY);
    }
    for peer in
        seats.iter().filter(|peer| peer.group.id == seat.group.id && peer.group.rank != seat.group.rank)
    {
        let theirs = peer.progress.lock().launches.iter().find(|launch| launch.sequence == sequence).cloned();
        let Some(theirs) = theirs else { continue };
        for (sibling, &(id, our_count)) in siblings.iter().zip(&others) {
            let differs = |other: &&(u128, u64)| other.0 == id && other.1 != our_count;
            let Some(&(_, their_count)) = theirs.others.iter().find(differs) else { continue };
            let mut ranks =
                [(our_count, seat.group.rank, part.site), (their_count, peer.group.rank, theirs.site)];
            ranks.sort_by_key(|&(count, ..)| count);
            let [(count, early, early_site), (_, late, late_site)] = ranks;
            let (operation, group, other) = (call.operation, &seat.group.name, &sibling.group.name);
            let message = format_args!(
                "opposite order: rank {early} queues {operation} #{sequence} of group {group:?} ({early_site}) \
                 before #{} of group {other:?}, and rank {late} queues it ({late_site}) after that. A wait or a \
                 shared stream between the two would deadlock: use one order on every rank",
                count + 1
            );
            let subject = format!("{} {}", id.min(seat.group.id), id.max(seat.group.id));
            seat.driver.monitor().warn(WarningKind::OppositeOrder, subject, part.call(), message);
        }
    }
}
