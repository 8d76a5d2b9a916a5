//! What the checker reports, and its wording.

use std::fmt;
use std::panic::Location;
use std::time::Duration;

use clearway_queue::WaitKind;

use crate::units::Bytes;

/// Two accesses to the same memory, of which one writes, and neither follows the other.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Race {
    /// The one that was queued first.
    pub earlier: Access,
    /// The one that does not wait for it.
    pub later: Access,
    /// How the two come to touch the same memory.
    pub overlap: Overlap,
    /// How many calls at the later line have raced with the earlier one. The rest describes the first time.
    pub count: u64,
}

/// One side of a [`Race`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// The call that made it, such as `upload`, or the name that a launch was given.
    pub call: &'static str,
    /// Where that was called.
    pub site: &'static Location<'static>,
    /// The device of its stream, such as `cuda:0`.
    pub device: String,
    /// The [id](crate::Stream::id) of its stream, or `None` if the host made it.
    pub stream: Option<u64>,
    /// Whether that is the default stream.
    pub is_on_default_stream: bool,
    /// Where it starts.
    pub address: u64,
    /// How long it is.
    pub bytes: u64,
    /// Whether it writes.
    pub writes: bool,
}

/// How two accesses come to touch the same memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overlap {
    /// They use one allocation.
    Same,
    /// The memory was freed and allocated again between them.
    Reused,
    /// Their addresses differ, but a page was freed and moved from one to the other.
    MovedPage,
}

impl Access {
    fn party(&self) -> String {
        match self.stream {
            None => "the host".to_owned(),
            Some(_) if self.is_on_default_stream => format!("the default stream of {}", self.device),
            Some(id) => format!("stream {id} of {}", self.device),
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { call, site, address, .. } = self;
        let verb = if self.writes { "writes" } else { "reads" };
        write!(f, "{call} ({site}) {verb} {} at {address:#x} on {}", Bytes(self.bytes), self.party())
    }
}

impl fmt::Display for Race {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { earlier, later, .. } = self;
        let (first, second) = (earlier.party(), later.party());
        write!(f, "data race\n  earlier: {earlier}\n  later:   {later}\n  missing: ")?;
        let how = if later.stream.is_some() { "Stream::wait_for" } else { "Event::wait" };
        write!(f, "{second} must wait for {first}: Stream::record after {}, ", earlier.site)?;
        write!(f, "and {how} before {}", later.site)?;
        let freed = match self.overlap {
            Overlap::Reused => "the memory was freed and allocated again in between",
            Overlap::MovedPage => "the memory was freed in between, and its page moved to the other address",
            Overlap::Same if earlier.is_on_default_stream || later.is_on_default_stream => {
                return write!(
                    f,
                    "\n  note:    Stream::guarded orders a library that uses the default stream"
                );
            }
            Overlap::Same => return Ok(()),
        };
        write!(
            f,
            "\n  note:    {freed}. Queue no work on it after the free, and let the allocator know of earlier \
             work, by Stream::launch for a buffer or Runtime::record_stream for a raw block"
        )
    }
}

/// Something that has done no harm yet.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// What it is about.
    pub kind: WarningKind,
    /// What was seen, where, and what to do.
    pub message: String,
}

/// What a [`Warning`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WarningKind {
    /// Two ranks queued collectives of two groups in opposite orders.
    OppositeOrder,
    /// A wait timed out on a stream that shares, or may share, a hardware queue with a collective.
    SharedQueue,
    /// The checker has dropped accesses to keep its memory bounded, and so may miss a race.
    Forgetting,
    /// Ranks have waited for seconds in what is a deadlock, unless a thread that is not known makes a missing call.
    Stalled,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The host waits of one call site on one device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaitTotal {
    /// What they were for.
    pub kind: WaitKind,
    /// The call, such as `download`.
    pub call: &'static str,
    /// Where it was called.
    pub site: &'static Location<'static>,
    /// The device, such as `cuda:0`.
    pub device: String,
    /// How many there were, however they ended.
    pub count: u64,
    /// How long they took together.
    pub total: Duration,
    /// How long the longest took.
    pub longest: Duration,
}

impl fmt::Display for WaitTotal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, call, site, device, count, total, longest } = self;
        let kind = kind.name();
        write!(
            f,
            "{call} ({site}): {count} {kind} wait(s) on {device}, {total:.1?} in all, longest {longest:.1?}"
        )
    }
}
