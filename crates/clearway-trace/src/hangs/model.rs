//! What a dump says, whichever program wrote it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::standstill::Standstill;
use super::{HostWait, Source};
use crate::ReadError;

/// Higher numbers are not taken for ranks.
pub(super) const MAX_RANKS: u64 = 1 << 20;
/// How far the clocks of a job's machines are allowed to differ.
pub(super) const CLOCK_SLACK_NS: u64 = 1_000_000_000;
/// Names and frames are cut to this.
const MAX_TEXT_CHARS: usize = 400;

pub(super) fn as_rank(number: u64) -> Option<u32> {
    (number < MAX_RANKS).then_some(number as u32)
}

/// Refuses a dump with more of something than a process has. Joining compares some of these pairwise.
pub(super) fn at_most(limit: usize, count: usize, things: &str) -> Result<(), ReadError> {
    if count <= limit {
        return Ok(());
    }
    Err(ReadError::PastLimit {
        cause: format!("the dump has {count} {things}, which is over {limit}"),
        advice: "Pass the dump of each process as it was written",
    })
}

pub(super) fn shortened(text: &str) -> &str {
    text.char_indices().nth(MAX_TEXT_CHARS).map_or(text, |(end, _)| &text[..end])
}

/// The first frame that is the program's own, or else the first of all.
pub(super) fn own_frame<'a>(mut innermost_first: impl Iterator<Item = &'a String> + Clone) -> Option<String> {
    const INSTALLED: [&str; 7] =
        ["-packages/", "-packages\\", "/lib/python", "torch/distributed/", "<frozen ", "/rustc/", "/.cargo/"];
    let is_own = |frame: &&String| !INSTALLED.iter().any(|mark| frame.contains(mark));
    innermost_first.clone().find(is_own).or_else(|| innermost_first.next()).cloned()
}

/// One file.
#[derive(Default)]
pub(super) struct Dump {
    pub(super) path: PathBuf,
    /// Empty until known. The flight recorder does not write its rank.
    pub(super) ranks: Vec<u32>,
    pub(super) world_size: Option<u32>,
    /// When it was written or, for the flight recorder, the last time that it mentions.
    pub(super) time_ns: u64,
    /// `Some` for Clearway's own dumps.
    pub(super) process: Option<Process>,
    pub(super) record: Record,
    pub(super) standstill: Option<Standstill>,
}

/// What is known of a job besides its dumps.
#[derive(Default)]
pub(super) struct Context {
    pub(super) source: Source,
    /// Ranks that the logs show to be waiting, whether they have a dump or not.
    pub(super) waiting: BTreeSet<u32>,
    /// Some rank's report could not be used, so a rank that seems silent may not have been.
    pub(super) is_partial: bool,
}

#[derive(Default)]
pub(super) struct Process {
    pub(super) pid: Option<u64>,
    pub(super) host: Option<String>,
    pub(super) reason: Option<String>,
    pub(super) started_ns: Option<u64>,
    /// The stall ended, and the job went on.
    pub(super) resumed: bool,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "process {pid}")?,
            None => f.write_str("a process")?,
        }
        self.host.as_ref().map_or(Ok(()), |host| write!(f, " on {host}"))
    }
}

/// Operations and waits, which refer to each other by index.
#[derive(Default)]
pub(super) struct Record {
    pub(super) group_views: Vec<GroupView>,
    /// Each rank's are in the order of issue.
    pub(super) pending: Vec<Pending>,
    /// Sets of `pending` that something is queued behind.
    pub(super) queues: Vec<Vec<usize>>,
    pub(super) waits: Vec<Wait>,
    /// The flight recorder's counters whose group is not known, by rank and the rank's own id for it.
    pub(super) loose_counters: Vec<(Option<u32>, u64, Counters)>,
    /// The counters show unfinished work, but the entries were left out.
    pub(super) lacks_entries: bool,
}

impl Record {
    pub(super) fn append(&mut self, other: Self) {
        let (group_views, pending, queues) = (self.group_views.len(), self.pending.len(), self.queues.len());
        let shifted = |indices: Vec<usize>| indices.into_iter().map(|index| index + pending).collect();
        self.group_views.extend(other.group_views);
        self.pending.extend(other.pending.into_iter().map(|operation| Pending {
            group_view: operation.group_view + group_views,
            queue: operation.queue.map(|queue| queue + queues),
            ..operation
        }));
        self.queues.extend(other.queues.into_iter().map(shifted));
        self.waits
            .extend(other.waits.into_iter().map(|wait| Wait { behind: wait.behind.map(shifted), ..wait }));
        self.loose_counters.extend(other.loose_counters);
        self.lacks_entries |= other.lacks_entries;
    }

    /// Gives `rank` to whatever names none.
    pub(super) fn assign(&mut self, rank: u32) {
        let group_views = self.group_views.iter_mut().map(|group_view| &mut group_view.rank);
        for slot in group_views.chain(self.loose_counters.iter_mut().map(|(rank, ..)| rank)) {
            slot.get_or_insert(rank);
        }
    }
}

/// One rank's view of one group.
#[derive(Default)]
pub(super) struct GroupView {
    pub(super) rank: Option<u32>,
    pub(super) name: Arc<str>,
    pub(super) description: Option<Arc<str>>,
    /// As this rank lists them. An empty list stands for the whole job.
    pub(super) members: Option<Arc<[u32]>>,
    /// Whether the host runs it, as with gloo. A name may stand for one group on the host and one on devices.
    pub(super) on_host: Option<bool>,
    /// The rank's own id for the group.
    pub(super) id: Option<u64>,
    /// The highest collective that it has issued, if entries or a count of Clearway's say.
    pub(super) issued: Option<u64>,
    /// The collective up to which all have finished, likewise.
    pub(super) finished: Option<u64>,
    /// Its entries end alike whether they succeed or fail.
    pub(super) hides_failure: bool,
    /// Its backend cannot see an operation end, and retires each entry as it is issued.
    pub(super) retires_at_issue: bool,
    pub(super) counters: Option<Counters>,
    pub(super) numbering: Numbering,
    /// The collectives that are still on record, finished or not, ascending.
    pub(super) history: Vec<(u64, Arc<Call>)>,
    /// If the record goes back to the start: how many transfers there were, by direction and peer.
    pub(super) transfers: Option<HashMap<(Direction, u32), u64>>,
}

/// An entry of the flight recorder's `pg_status`. Its -1 is `None`.
#[derive(Clone, Copy, Default)]
pub(super) struct Counters {
    pub(super) enqueued: Option<u64>,
    pub(super) completed: Option<u64>,
}

/// How a group's numbers relate to its collectives, from the plainest to the least useful.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Numbering {
    #[default]
    Plain,
    /// `pg_status` counts from 0, where entries count from 1.
    CountersFromZero,
    /// `pg_status` counts something else too, such as sends and receives.
    CountersMixed,
    /// So do the entries' own numbers, which therefore differ between ranks.
    EntriesMixed,
}

/// An operation that has not finished.
pub(super) struct Pending {
    pub(super) group_view: usize,
    pub(super) sequence: u64,
    pub(super) call: Arc<Call>,
    pub(super) transfer: Option<Transfer>,
    pub(super) site: Option<String>,
    /// What must end first on this rank.
    pub(super) queue: Option<usize>,
    /// `queue` comes from the order of issue, and the streams may not keep to that.
    pub(super) queue_is_assumed: bool,
    /// Something that was issued later has finished, so the program did not wait for this at once.
    pub(super) overtaken: bool,
    pub(super) started: bool,
    pub(super) timed_out: bool,
    pub(super) issued_ns: Option<u64>,
    pub(super) timeout_ns: Option<u64>,
}

impl Pending {
    /// The `sequence` of an operation whose number is not known. Real ones count from 1.
    pub(super) const UNNUMBERED: u64 = 0;

    /// A collective of which nothing else is known.
    pub(super) fn new(group_view: usize, sequence: u64, call: Arc<Call>) -> Self {
        Self {
            group_view,
            sequence,
            call,
            transfer: None,
            site: None,
            queue: None,
            queue_is_assumed: false,
            overtaken: false,
            started: false,
            timed_out: false,
            issued_ns: None,
            timeout_ns: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// A send or a receive.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) direction: Direction,
    pub(super) peer: Peer,
    /// Its number among those of this pair and direction.
    pub(super) number: Option<u64>,
}

#[derive(Clone, Copy)]
pub(super) enum Peer {
    Rank(u32),
    /// Both ends, by their places in the group.
    RankPosition {
        own: u32,
        peer: u32,
    },
    /// Any member.
    Any,
}

/// A thread that stands still.
pub(super) struct Wait {
    pub(super) ranks: Vec<u32>,
    pub(super) host: HostWait,
    /// The operations that it waits for, if that is known.
    pub(super) behind: Option<Vec<usize>>,
}

/// An operation as it was called, with as much as every member must agree on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Call {
    pub(super) name: String,
    pub(super) family: Family,
    pub(super) elements: Option<u64>,
    pub(super) element_type: Option<String>,
}

impl Call {
    pub(super) fn new(name: &str, elements: Option<u64>, element_type: Option<&str>) -> Self {
        let family = Family::of(name);
        let (sized, typed) = match family {
            // The root's buffers differ from the others'.
            Family::Gather | Family::Scatter | Family::Barrier | Family::Unknown => (false, false),
            Family::AllToAll => (false, true),
            _ => (true, true),
        };
        Self {
            name: shortened(name).into(),
            family,
            elements: elements.filter(|_| sized),
            element_type: element_type.filter(|_| typed).map(|name| shortened(name).into()),
        }
    }

    /// What the two disagree on, if anything.
    pub(super) fn conflict(&self, other: &Self) -> Option<&'static str> {
        fn differ<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
            one.zip(other).is_some_and(|(one, other)| one != other)
        }
        let family = |call: &Self| Some(call.family).filter(|&family| family != Family::Unknown);
        if differ(family(self), family(other)) {
            Some("operation")
        } else if differ(
            self.element_type.as_deref().map(spelled),
            other.element_type.as_deref().map(spelled),
        ) {
            Some("element type")
        } else {
            differ(self.elements, other.elements).then_some("size")
        }
    }
}

/// PyTorch's name for an element type in place of Rust's, so that the two kinds of dump compare.
fn spelled(element_type: &str) -> &str {
    match element_type {
        "f16" => "Half",
        "bf16" => "BFloat16",
        "f32" => "Float",
        "f64" => "Double",
        "u8" => "Byte",
        "i8" => "Char",
        "i32" => "Int",
        "i64" => "Long",
        other => other,
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.elements, &self.element_type) {
            (Some(count), Some(name)) => write!(f, "{} of {count} x {name}", self.name),
            (Some(count), None) => write!(f, "{} of {count} elements", self.name),
            (None, Some(name)) => write!(f, "{} of {name}", self.name),
            (None, None) => f.write_str(&self.name),
        }
    }
}

/// Operations that match each other, such as `all_gather` and `_all_gather_base`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    Barrier,
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Transfer,
    Unknown,
}

impl Family {
    pub(super) fn of(name: &str) -> Self {
        const WORDS: [(&str, Family); 12] = [
            ("barrier", Family::Barrier),
            ("allreduce", Family::AllReduce),
            ("allgather", Family::AllGather),
            ("reducescatter", Family::ReduceScatter),
            ("alltoall", Family::AllToAll),
            ("broadcast", Family::Broadcast),
            ("reduce", Family::Reduce),
            ("gather", Family::Gather),
            ("scatter", Family::Scatter),
            ("send", Family::Transfer),
            ("recv", Family::Transfer),
            ("receive", Family::Transfer),
        ];
        let name = shortened(name).replace('_', "").to_ascii_lowercase();
        WORDS.iter().find(|(word, _)| name.contains(word)).map_or(Self::Unknown, |&(_, family)| family)
    }

    /// Whether it can finish on one member only after all have issued it.
    pub(super) fn needs_everyone(self) -> bool {
        self <= Self::AllToAll
    }
}
