//! Collectives among the host devices of one process, which read and write each other's buffers directly.
//!
//! The rules of access:
//! 1. A rank posts its buffers, and leaves them alone until it is done or has withdrawn.
//! 2. Once all of its partners have posted, a rank pins their posts and does its share of the work. The shares
//!    write disjoint bytes, and none reads what another writes.
//! 3. A rank is done when it has done its share, and each partner has done its own.
//! 4. A post that is withdrawn takes no new pins, and its rank waits out the old ones, which only copy.

use std::collections::BTreeMap;
use std::ptr::copy_nonoverlapping;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

use clearway::{Device, Error, Stream};

use crate::call::{Call, Pattern};
use crate::fault::{Fault, Roster, Watch};
use crate::lock;
use crate::rank::Carrier;

/// The groups that have a rank in this process, by their id.
static HUBS: Mutex<BTreeMap<u128, Weak<Hub>>> = Mutex::new(BTreeMap::new());

struct Hub {
    places: Mutex<Vec<Mailbox>>,
    changed: Condvar,
}

#[derive(Default)]
struct Mailbox {
    device: Option<Device>,
    post: Option<Post>,
    /// Why the rank will post no more.
    gone: Option<Fault>,
}

#[derive(Clone, Copy, Default)]
struct Addresses {
    input: usize,
    output: usize,
}

struct Post {
    call: Call,
    addresses: Addresses,
    /// The partners that have yet to do their share, in their order.
    awaited: Vec<usize>,
    pins: usize,
    is_withdrawn: bool,
}

type Places<'a> = MutexGuard<'a, Vec<Mailbox>>;

impl Mailbox {
    fn post_for(&self, rank: usize) -> Option<&Post> {
        self.post.as_ref().filter(|post| post.awaited.binary_search(&rank).is_ok())
    }
}

pub(crate) struct Local {
    hub: Arc<Hub>,
    rank: usize,
}

impl Local {
    /// **Blocks** until all ranks have joined.
    pub(crate) fn join(roster: &Roster, device: &Device, watch: Watch<'_>) -> Result<Self, Fault> {
        let hub = {
            let mut hubs = lock(&HUBS);
            hubs.retain(|_, hub| hub.strong_count() > 0);
            hubs.get(&roster.id).and_then(Weak::upgrade).unwrap_or_else(|| {
                let places = Mutex::new(roster.members.iter().map(|_| Mailbox::default()).collect());
                let hub = Arc::new(Hub { places, changed: Condvar::new() });
                hubs.insert(roster.id, Arc::downgrade(&hub));
                hub
            })
        };
        let (rank, size) = (roster.rank, roster.size());
        let mut places = lock(&hub.places);
        let problem = if places.len() != size {
            Some(format!("has {} ranks, and not {size}: pass one size", places.len()))
        } else if places[rank].device.is_some() {
            Some(format!("has a rank {rank} already: pass each rank once, and use a new id for each group"))
        } else {
            let is_shared = places.iter().any(|place| place.device.as_ref() == Some(device));
            is_shared.then(|| format!("has a rank on {} already: give each its own device", device.name()))
        };
        if let Some(problem) = problem {
            return Err(Error::InvalidArgument(format!("group {:?} {problem}", roster.name)).into());
        }
        places[rank].device = Some(device.clone());
        drop(places);
        hub.changed.notify_all();

        let local = Self { hub, rank };
        let absent =
            |places: &[Mailbox]| Ok((0..size).filter(|&other| places[other].device.is_none()).collect());
        let joined = local.await_ranks(lock(&local.hub.places), watch, absent).1;
        joined.map(|()| local)
    }

    /// Waits until `missing` names no rank. It fails at once if one that it names is gone.
    fn await_ranks<'a>(
        &self,
        mut places: Places<'a>,
        watch: Watch<'_>,
        missing: impl Fn(&[Mailbox]) -> Result<Vec<usize>, Fault>,
    ) -> (Places<'a>, Result<(), Fault>) {
        loop {
            let missing = match missing(&places) {
                Ok(missing) if missing.is_empty() => return (places, Ok(())),
                Ok(missing) => missing,
                Err(fault) => return (places, Err(fault)),
            };
            if let Some(fault) = missing.iter().find_map(|&rank| places[rank].gone.clone()) {
                return (places, Err(fault));
            }
            // A rank that came, and gave up a moment before this one, is not to blame.
            let has_come = |rank: &usize| places[*rank].post.as_ref().is_some_and(|post| post.is_withdrawn);
            let left = match watch.left(|| missing.iter().copied().filter(|rank| !has_come(rank)).collect()) {
                Ok(left) => left,
                Err(fault) => return (places, Err(fault)),
            };
            places = self.hub.changed.wait_timeout(places, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn leave(&self, why: Fault) {
        lock(&self.hub.places)[self.rank].gone.get_or_insert(why);
        self.hub.changed.notify_all();
    }

    /// Does this rank's share, for a caller who has posted, and waits for the other shares.
    fn take_part<'a>(
        &'a self,
        places: Places<'a>,
        call: &Call,
        partners: &[usize],
        watch: Watch<'_>,
    ) -> (Places<'a>, Result<(), Fault>) {
        let rank = self.rank;
        let (mut places, met) = self.await_ranks(places, watch, |places| {
            let mut missing = Vec::new();
            for &partner in partners {
                let post = places[partner].post_for(rank);
                post.map_or(Ok(()), |post| call.check(partner, post.call.header(rank)))?;
                missing.extend(post.is_none_or(|post| post.is_withdrawn).then_some(partner));
            }
            Ok(missing)
        });
        if met.is_err() {
            return (places, met);
        }
        let addresses = |place: &Mailbox| place.post.as_ref().map(|post| post.addresses).unwrap_or_default();
        let all: Vec<_> = places.iter().map(addresses).collect();
        partners.iter().for_each(|&partner| places[partner].post.iter_mut().for_each(|post| post.pins += 1));
        drop(places);

        // SAFETY: our own post and the pinned ones stay valid (rules 1 and 4), and their calls fit ours, so their
        // buffers have the type and sizes that ours implies.
        unsafe { do_share(call, rank, &all) };

        let mut places = lock(&self.hub.places);
        for &partner in partners {
            if let Some(post) = &mut places[partner].post {
                post.pins -= 1;
                post.awaited.retain(|&awaited| awaited != rank);
            }
        }
        self.hub.changed.notify_all();
        self.await_ranks(places, watch, |places| {
            Ok(places[rank].post.iter().flat_map(|post| post.awaited.clone()).collect())
        })
    }
}

/// # Safety
/// The addresses of `rank` and its partners are those of buffers that fit `call`, and rule 2 holds for them.
unsafe fn do_share(call: &Call, rank: usize, all: &[Addresses]) {
    let input = |of: usize, offset: usize| std::ptr::with_exposed_provenance::<u8>(all[of].input + offset);
    let output =
        |of: usize, offset: usize| std::ptr::with_exposed_provenance_mut::<u8>(all[of].output + offset);
    let (ranks, bytes, element) = (0..all.len(), call.bytes(), call.element);
    // SAFETY: each range lies within its buffer, by the sizes that `Group` has checked. An all-reduce touches
    // only this rank's stretch of each buffer, and the rest write only this rank's output, which nobody reads.
    unsafe {
        match call.pattern {
            Pattern::AllReduce(how) => {
                let share = call.count.div_ceil(all.len());
                let [start, end] = [rank, rank + 1].map(|rank| call.count.min(rank * share));
                let outputs: Vec<_> = ranks.map(|of| output(of, start * element.bytes())).collect();
                let inputs: Vec<_> = outputs.iter().map(|output| output.cast_const()).collect();
                element.reduce(how, &inputs, &outputs, end - start);
            }
            Pattern::ReduceScatter(how) => {
                let inputs: Vec<_> = ranks.map(|of| input(of, rank * bytes)).collect();
                element.reduce(how, &inputs, &[output(rank, 0)], call.count);
            }
            Pattern::AllGather => {
                ranks.for_each(|of| copy_nonoverlapping(input(of, 0), output(rank, of * bytes), bytes))
            }
            Pattern::AllToAll => {
                ranks.for_each(|of| {
                    copy_nonoverlapping(input(of, rank * bytes), output(rank, of * bytes), bytes)
                });
            }
            Pattern::Broadcast { root } if root != rank => {
                copy_nonoverlapping(output(root, 0), output(rank, 0), bytes)
            }
            Pattern::Transfer { receive: Some(half), .. } => {
                copy_nonoverlapping(input(half.peer, 0), output(rank, 0), half.count * element.bytes());
            }
            Pattern::Broadcast { .. } | Pattern::Transfer { .. } => {}
        }
    }
}

impl Carrier for Local {
    fn carry_out(&self, call: &Call, input: &[u8], output: &mut [u8], watch: Watch<'_>) -> Result<(), Fault> {
        let addresses = Addresses {
            input: input.as_ptr().expose_provenance(),
            output: output.as_mut_ptr().expose_provenance(),
        };
        let mut places = lock(&self.hub.places);
        let partners = call.partners(self.rank, places.len());
        places[self.rank].post =
            Some(Post { call: *call, addresses, awaited: partners.clone(), pins: 0, is_withdrawn: false });
        self.hub.changed.notify_all();

        let (mut places, outcome) = self.take_part(places, call, &partners, watch);
        if outcome.is_ok() {
            places[self.rank].post = None;
            return outcome;
        }
        places[self.rank].post.iter_mut().for_each(|post| post.is_withdrawn = true);
        let is_pinned =
            |places: &mut Vec<Mailbox>| places[self.rank].post.as_ref().is_some_and(|post| post.pins > 0);
        drop(self.hub.changed.wait_while(places, is_pinned));
        outcome
    }

    fn abort(&self, cause: &Error) {
        self.leave(Fault::Failed(cause.clone()));
    }

    fn split(
        &self,
        _: i32,
        child: &Roster,
        stream: &Stream,
        watch: Watch<'_>,
    ) -> Result<Box<dyn Carrier>, Fault> {
        match Self::join(child, stream.device(), watch) {
            Ok(local) => Ok(Box::new(local)),
            Err(fault) => Err(child.error("split", None, fault).into()),
        }
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.leave(Fault::Left(self.rank));
    }
}
