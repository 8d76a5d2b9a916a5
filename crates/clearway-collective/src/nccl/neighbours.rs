//! The ranks of one communicator that are in this process.
//!
//! If that is all of them, they compare their calls here, and nobody waits: the first rank to make a call launches
//! it, and a later one launches only a call that fits. So all kernels that meet agree.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::thread::ThreadId;

use clearway::Device;

use crate::call::{Call, Header};
use crate::device_groups::DeviceGroups;
use crate::fault::{Fault, Roster};
use crate::lock;

static BY_GROUP: Mutex<BTreeMap<u128, Weak<Mutex<State>>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct State {
    places: BTreeMap<usize, Neighbour>,
    /// For a rank and a partner, the calls of the first that the second has yet to make.
    unmatched: BTreeMap<(usize, usize), VecDeque<Header>>,
}

struct Neighbour {
    device: Device,
    device_groups: Weak<DeviceGroups>,
    /// The thread of its latest call.
    thread: Option<ThreadId>,
}

pub(crate) struct Neighbours {
    state: Arc<Mutex<State>>,
    rank: usize,
    size: usize,
}

impl Neighbours {
    /// A rank enters before it calls the library, so all are known once the communicator is ready. One that is a
    /// process of a job has no neighbour.
    pub(super) fn enter(
        roster: &Roster,
        device: &Device,
        device_groups: &Arc<DeviceGroups>,
        is_of_job: bool,
    ) -> Self {
        let mut state = Arc::<Mutex<State>>::default();
        if !is_of_job {
            let mut groups = lock(&BY_GROUP);
            groups.retain(|_, state| state.strong_count() > 0);
            state = groups.get(&roster.id).and_then(Weak::upgrade).unwrap_or(state);
            groups.insert(roster.id, Arc::downgrade(&state));
        }
        let place =
            Neighbour { device: device.clone(), device_groups: Arc::downgrade(device_groups), thread: None };
        lock(&state).places.entry(roster.rank).or_insert(place);
        Self { state, rank: roster.rank, size: roster.size() }
    }

    pub(super) fn are_all(&self) -> bool {
        lock(&self.state).places.len() == self.size
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        lock(&self.state).places.values().map(|place| place.device.clone()).collect()
    }

    pub(crate) fn tied(&self) -> Vec<Arc<DeviceGroups>> {
        lock(&self.state).places.values().filter_map(|place| place.device_groups.upgrade()).collect()
    }

    /// Fails unless the call fits that of each partner who has made its own, and else leaves it for the rest.
    pub(super) fn compare(&self, call: &Call) -> Result<(), Fault> {
        let (State { places, unmatched }, rank) = (&mut *lock(&self.state), self.rank);
        let partners = call.partners(rank, self.size);
        for &partner in &partners {
            let theirs = unmatched.get(&(partner, rank)).and_then(VecDeque::front);
            theirs.map_or(Ok(()), |&theirs| call.check(partner, theirs))?;
        }
        for partner in partners {
            if unmatched.get_mut(&(partner, rank)).and_then(VecDeque::pop_front).is_none() {
                unmatched.entry((rank, partner)).or_default().push_back(call.header(partner));
            }
        }
        places.entry(rank).and_modify(|place| place.thread = Some(std::thread::current().id()));
        Ok(())
    }

    /// The ranks that have yet to make one of this rank's calls, each with whether this thread made its latest.
    pub(super) fn late(&self) -> Vec<(usize, bool)> {
        let (state, thread) = (lock(&self.state), Some(std::thread::current().id()));
        let is_late =
            |other: usize| state.unmatched.get(&(self.rank, other)).is_some_and(|calls| !calls.is_empty());
        let late = state.places.iter().filter(|(other, _)| is_late(**other));
        late.map(|(&other, place)| (other, place.thread == thread)).collect()
    }
}
