//! Sub-groups, and the mesh that is made of them.

use clearway::{CollectiveError, CollectiveErrorKind, Result};

use crate::fault::{Roster, Watch, digest};
use crate::rank::{Rank, Transport};
use crate::{Group, lock};

/// A digest that every build of Clearway agrees on (FNV-1a).
pub(crate) fn fingerprint(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl Group {
    /// Divides the group: the ranks that pass one `color` form a sub-group, in their present order. It is named
    /// `name[color]`, and has this group's timeout and launch order.
    ///
    /// Every rank calls it, with one `name`. It **blocks** until they have, for at most the timeout, and follows
    /// the group's earlier operations. A rank that wants no part passes a color of its own, and drops the result.
    #[track_caller]
    pub fn split(&self, name: &str, color: usize) -> Result<Self> {
        let Rank { device_groups, device, .. } = &*self.0;
        let roster = &Roster { timeout: self.timeout(), ..self.0.roster.clone() };
        let stream = device.new_stream()?;
        let ours = [fingerprint(name), color as u64];
        let all = self.0.gather(&stream, "split", &ours)?;
        let (all, _) = all.as_chunks::<2>();
        if let Some(other) = all.iter().position(|theirs| theirs[0] != ours[0]) {
            let ranks = [roster.global_rank(), roster.members[other]];
            let message =
                format!("rank {} calls it {name:?}, and rank {} does not. Use one name", ranks[0], ranks[1]);
            let mut error =
                CollectiveError::new(CollectiveErrorKind::Mismatch, &roster.name, "split", message);
            error.ranks = ranks.into();
            error.ranks.sort_unstable();
            return Err(error.into());
        }
        let fellows: Vec<_> = (0..all.len()).filter(|&rank| all[rank] == ours).collect();
        let uses = *lock(&self.0.splits).entry(name.to_owned()).and_modify(|uses| *uses += 1).or_insert(1);
        // Hang dumps are joined by name, so no two groups of a job may share one.
        let parent =
            if roster.name == crate::join::WORLD { String::new() } else { format!("{}/", roster.name) };
        let again = if uses == 1 { String::new() } else { format!("#{uses}") };
        let child = Roster {
            name: format!("{parent}{name}{again}[{color}]"),
            id: digest((roster.id, name, uses, color)),
            members: fellows.iter().map(|&rank| roster.members[rank]).collect(),
            rank: fellows.partition_point(|&rank| rank < roster.rank),
            ..*roster
        };

        // The libraries' colors are small numbers, and a sub-group's first rank is one that no other has.
        let (color, watch) = (fellows[0] as i32, Watch::start(roster.timeout, device_groups));
        let fail = |fault| device_groups.fail(roster.error("split", None, fault));
        let connect = || match &self.0.transport {
            Transport::Host(carrier) => carrier.split(color, &child, &stream, watch).map(Transport::Host),
            Transport::Nccl(communicator) => {
                let turn = device_groups.turn();
                turn.precede(&stream)?;
                communicator.split(color, &child, &stream, watch, fail).map(Transport::Nccl)
            }
        };
        let transport = device.interop().wait_for_ranks("split", roster.timeout, connect).map_err(fail)?;
        Ok(Self(Rank::new(child, device, device_groups.clone(), self.0.launch_order, transport)))
    }
}

/// A group's ranks as a grid, filled row by row, with a sub-group for each row and column.
///
/// ```
/// # use clearway_collective::{Group, Mesh};
/// # fn example(world: &Group) -> clearway::Result<()> {
/// // Of eight ranks, 0 to 3 share one copy of the model, and 4 to 7 the other.
/// let mesh = Mesh::new(world, ("replica", 2), ("shard", 4))?;
/// let (replicas, shards) = (mesh.outer(), mesh.inner());
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Mesh {
    outer: Group,
    inner: Group,
}

impl Mesh {
    /// Each dimension is a name and a size. Neighbouring ranks differ in the `inner` one. Every rank calls it
    /// alike, and it **blocks** as [`Group::split`] does.
    #[track_caller]
    pub fn new(group: &Group, outer: (&str, usize), inner: (&str, usize)) -> Result<Self> {
        let (rows, columns, rank) = (outer.1, inner.1, group.rank());
        if rows.checked_mul(columns) != Some(group.size()) {
            let problem = format!("is {rows} x {columns}: choose sizes whose product is {}", group.size());
            return Err(group.0.refusal("a mesh", problem));
        }
        Ok(Self {
            outer: group.split(outer.0, rank % columns)?,
            inner: group.split(inner.0, rank / columns)?,
        })
    }

    /// The ranks that differ from this one only in the outer dimension. Its rank is this one's place there.
    pub fn outer(&self) -> &Group {
        &self.outer
    }

    /// The ranks that differ from this one only in the inner dimension. Its rank is this one's place there.
    pub fn inner(&self) -> &Group {
        &self.inner
    }
}
