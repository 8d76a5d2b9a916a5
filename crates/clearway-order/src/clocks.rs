//! Vector clocks over streams, events and the host.
//!
//! A stream's time advances whenever it is given work or comes to follow something new. So whoever
//! follows one moment of a stream follows all that the stream did then, and most joins end at one
//! comparison. A stream shares its clock with its events until it next learns something.

use std::collections::VecDeque;
use std::sync::Arc;

/// How many closed streams keep their slots although the host never waited for them.
const LINGERING: usize = 64;

/// A stream's place in every clock. It is reused after [`Clocks::close`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slot(u32);

/// A point in one stream's work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Moment {
    slot: Slot,
    time: u64,
}

/// How a stream relates to its device's default stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamKind {
    /// It is the default stream: it follows every blocking stream, and they follow it.
    Default,
    /// It follows the default stream, and that follows it.
    Blocking,
    /// It has no implicit order with any other.
    NonBlocking,
}

/// Clones share their times until one changes.
#[derive(Debug, Clone, Default)]
struct Clock(Arc<[u64]>);

/// All that an event follows.
#[derive(Debug, Clone)]
pub struct Stamp {
    /// The stream's own entry, which `others` may lag behind. A stamp of several streams has none.
    own: Option<Moment>,
    others: Clock,
}

#[derive(Debug)]
struct Stream {
    time: u64,
    others: Clock,
    device: usize,
    kind: StreamKind,
}

#[derive(Debug, Default)]
struct Device {
    default: Option<Slot>,
    blocking: Vec<Slot>,
}

/// The order of all work so far.
///
/// The host is one party, whatever its threads: what any of them has seen end has ended before all that
/// is queued later. So programs may order their threads by any means.
#[derive(Debug, Default)]
pub struct Clocks {
    streams: Vec<Stream>,
    devices: Vec<Device>,
    /// What the program has waited for, or polled until it ended.
    observed: Clock,
    /// What anyone has seen end, the allocator included.
    ended: Clock,
    closed: VecDeque<Slot>,
}

impl Clock {
    #[inline]
    fn has(&self, moment: Moment) -> bool {
        self.0.get(moment.slot.0 as usize).copied().unwrap_or(0) >= moment.time
    }

    fn join(&mut self, stamp: &Stamp) {
        if stamp.own.is_some_and(|own| self.has(own)) {
            return;
        }
        let width = stamp.others.0.len().max(stamp.own.map_or(0, |own| own.slot.0 as usize + 1));
        if self.0.len() < width {
            self.0 = (0..width).map(|at| self.0.get(at).copied().unwrap_or(0)).collect();
        }
        let times = Arc::make_mut(&mut self.0);
        times.iter_mut().zip(&*stamp.others.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
        if let Some(Moment { slot, time }) = stamp.own {
            times[slot.0 as usize] = time;
        }
    }
}

impl Clocks {
    /// Adds a stream of the device with this ordinal.
    pub fn open(&mut self, device: usize, kind: StreamKind) -> Slot {
        let is_quiet = |&slot: &Slot| self.observed.has(self.now(slot));
        let spare = self.closed.iter().position(is_quiet).or((self.closed.len() > LINGERING).then_some(0));
        let mut stream = Stream { time: 0, others: Clock::default(), device, kind };
        let slot = match spare.and_then(|at| self.closed.remove(at)) {
            Some(slot) => {
                // The new stream's times go on from the old one's, and so it follows all of that.
                self.observe(&self.stamp(slot));
                let old = &mut self.streams[slot.0 as usize];
                let Device { default, blocking } = &mut self.devices[old.device];
                default.take_if(|other| *other == slot);
                blocking.retain(|&other| other != slot);
                stream.time = old.time;
                *old = stream;
                slot
            }
            None => {
                self.streams.push(stream);
                Slot(self.streams.len() as u32 - 1)
            }
        };
        if self.devices.len() <= device {
            self.devices.resize_with(device + 1, Device::default);
        }
        match kind {
            StreamKind::Default => self.devices[device].default = Some(slot),
            StreamKind::Blocking => self.devices[device].blocking.push(slot),
            StreamKind::NonBlocking => {}
        }
        slot
    }

    /// Notes that a stream gets no more work. Its stamps stay valid.
    ///
    /// Its slot is reused once the host has waited for its work. To keep clocks short, that is taken for
    /// granted once 64 more such streams have closed, and a race with its work is then missed.
    pub fn close(&mut self, slot: Slot) {
        self.closed.push_back(slot);
    }

    /// How many entries a clock can have.
    pub fn width(&self) -> usize {
        self.streams.len()
    }

    #[inline]
    fn now(&self, slot: Slot) -> Moment {
        Moment { slot, time: self.streams[slot.0 as usize].time }
    }

    #[inline]
    fn stamp(&self, slot: Slot) -> Stamp {
        Stamp { own: Some(self.now(slot)), others: self.streams[slot.0 as usize].others.clone() }
    }

    /// The streams that one follows by the default stream's rules.
    #[inline]
    fn implicit(&self, slot: Slot) -> &[Slot] {
        let Stream { device, kind, .. } = self.streams[slot.0 as usize];
        match kind {
            StreamKind::Default => &self.devices[device].blocking,
            StreamKind::Blocking => self.devices[device].default.as_slice(),
            StreamKind::NonBlocking => &[],
        }
    }

    #[inline]
    fn follow_implicit(&mut self, slot: Slot) {
        for at in 0..self.implicit(slot).len() {
            let other = self.implicit(slot)[at];
            if !self.follows(slot, self.now(other)) {
                self.learn(slot, &self.stamp(other));
            }
        }
    }

    fn learn(&mut self, slot: Slot, stamp: &Stamp) {
        let stream = &mut self.streams[slot.0 as usize];
        stream.others.join(stamp);
        stream.time += 1;
    }

    fn joined(&self, slots: impl Iterator<Item = Slot>) -> Stamp {
        let mut all = Clock::default();
        slots.for_each(|slot| all.join(&self.stamp(slot)));
        Stamp { own: None, others: all }
    }

    /// Gives a stream one piece of work, and returns its moment.
    #[inline]
    pub fn work(&mut self, slot: Slot) -> Moment {
        self.follow_implicit(slot);
        self.streams[slot.0 as usize].time += 1;
        self.now(slot)
    }

    /// Records an event on a stream. Like work, that obeys the default stream's rules.
    #[inline]
    pub fn record(&mut self, slot: Slot) -> Stamp {
        self.follow_implicit(slot);
        self.stamp(slot)
    }

    /// What [`Self::record`] would give, with no effect on any stream.
    pub fn peek(&self, slot: Slot) -> Stamp {
        match self.implicit(slot) {
            [] => self.stamp(slot),
            others => self.joined(others.iter().copied().chain([slot])),
        }
    }

    /// A stamp after all work so far on one device.
    pub fn peek_device(&self, device: usize) -> Stamp {
        let slots = (0..self.streams.len() as u32).map(Slot);
        self.joined(slots.filter(|slot| self.streams[slot.0 as usize].device == device))
    }

    /// Makes a stream's later work follow an event.
    pub fn wait(&mut self, slot: Slot, event: &Stamp) {
        self.follow_implicit(slot);
        if !event.own.is_some_and(|own| self.follows(slot, own)) {
            self.learn(slot, event);
        }
    }

    /// Notes that the program has seen an event pass. All work from now on follows it.
    pub fn observe(&mut self, event: &Stamp) {
        self.observed.join(event);
        self.ended.join(event);
    }

    /// Notes that an event has passed, though the program has not asked. That orders nothing, since in
    /// another run it might not have passed. But its memory may be given out again.
    pub fn note_end(&mut self, event: &Stamp) {
        self.ended.join(event);
    }

    /// Whether the work that a stream was given last follows `earlier`.
    #[inline]
    pub(crate) fn follows(&self, slot: Slot, earlier: Moment) -> bool {
        slot == earlier.slot || self.streams[slot.0 as usize].others.has(earlier) || self.is_observed(earlier)
    }

    /// Whether the program has seen the work end.
    #[inline]
    pub(crate) fn is_observed(&self, moment: Moment) -> bool {
        self.observed.has(moment)
    }

    /// Whether anyone has seen the work end.
    #[inline]
    pub fn has_ended(&self, moment: Moment) -> bool {
        self.ended.has(moment)
    }
}

impl Moment {
    /// The stream that it is on.
    pub fn slot(self) -> Slot {
        self.slot
    }
}
