//! What a collective library says of its groups and its calls.

use crate::{Error, Result};

/// A process group, as one of its ranks sees it. All ranks here are the job's global ranks.
#[derive(Debug, Clone)]
#[must_use]
pub struct GroupInfo {
    pub(crate) name: String,
    pub(crate) id: u128,
    pub(crate) members: Vec<usize>,
    pub(crate) rank: usize,
    pub(crate) world_size: Option<usize>,
}

impl GroupInfo {
    /// `id` is the same for all ranks of the group, and differs from that of every other group in the
    /// process, those of other jobs included. `name` is for people, and joins the hang dumps of several
    /// processes, so two groups with a rank in common should not share one.
    pub fn new(name: impl Into<String>, id: u128, members: impl Into<Vec<usize>>, rank: usize) -> Self {
        Self { name: name.into(), id, members: members.into(), rank, world_size: None }
    }

    /// How many ranks the whole job has, for the hang dump.
    pub fn world_size(self, ranks: usize) -> Self {
        Self { world_size: Some(ranks), ..self }
    }
}

/// The other end of a send or a receive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Peer {
    To(usize),
    From(usize),
}

/// One rank's call of one collective operation.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct CollectiveCall {
    pub(crate) operation: &'static str,
    pub(crate) sequence: u64,
    pub(crate) elements: Option<(u64, &'static str)>,
    pub(crate) peer: Option<Peer>,
    pub(crate) replaces: bool,
}

impl CollectiveCall {
    /// `operation` is a name such as `all_reduce`. `sequence` counts the group's collectives from 1, so
    /// that it is the same on every rank. Sends and receives are counted apart from those, from 1 for
    /// each pair of ranks and direction.
    pub fn new(operation: &'static str, sequence: u64) -> Self {
        Self { operation, sequence, elements: None, peer: None, replaces: false }
    }

    /// How many elements it moves, and their type, such as `f32`.
    pub fn elements(self, count: u64, element_type: &'static str) -> Self {
        Self { elements: Some((count, element_type)), ..self }
    }

    /// It writes all of each buffer that is declared with `&mut`, and reads none of them. So a failure that they
    /// held does not pass to the result.
    pub fn replaces_outputs(self) -> Self {
        Self { replaces: true, ..self }
    }

    /// It is a send to this global rank, and involves no other.
    pub fn send_to(self, rank: usize) -> Self {
        Self { peer: Some(Peer::To(rank)), ..self }
    }

    /// It is a receive from this global rank, and involves no other.
    pub fn receive_from(self, rank: usize) -> Self {
        Self { peer: Some(Peer::From(rank)), ..self }
    }
}

/// What the runtime asks of the library behind one [`Member`](crate::interop::Member).
///
/// Any thread may call these, several at once, but never under a lock of the runtime's or inside a
/// stream's closure. Neither may wait for queued work, or for a lock that is held while someone does.
pub trait Supervisor: Send + Sync {
    /// Looks for an asynchronous error and for a collective that is past its timeout. An error
    /// [fails the member](crate::interop::Member::fail).
    ///
    /// It is called every few milliseconds by each host wait that depends on one of the member's
    /// collectives, and once more after a collective's work has ended, before it counts as a success.
    /// Nobody calls it while nobody waits or polls.
    fn poll(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the member's unfinished collectives end soon, so that their streams go on. It is called when
    /// the checker has found the group in a deadlock, for each of its members in this process. They
    /// have [failed](crate::interop::Member::fail) with `cause` already.
    fn abort(&self, cause: &Error);
}
