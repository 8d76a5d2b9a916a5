//! What one rank has asked for, and how ranks find out that they asked for different things.

use std::fmt;

use crate::Reduction;
use crate::element::Type;
use crate::fault::Fault;

/// One half of a transfer between two ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Half {
    pub peer: usize,
    pub count: usize,
}

/// How the data moves. Ranks here are the group's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pattern {
    /// In place, in the output.
    AllReduce(Reduction),
    AllGather,
    ReduceScatter(Reduction),
    /// In place, in the output.
    Broadcast {
        root: usize,
    },
    AllToAll,
    Transfer {
        send: Option<Half>,
        receive: Option<Half>,
    },
}

/// Every operation that involves the whole group. A header names one by its place here.
const COLLECTIVES: [&str; 8] =
    ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "barrier", "split", "agree"];
const TRANSFER: u64 = u64::MAX;
const NOTHING: u64 = u64::MAX;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub name: &'static str,
    pub pattern: Pattern,
    pub element: Type,
    /// The elements in one rank's share, or in all of a buffer that is changed in place.
    pub count: usize,
}

/// What a rank tells a partner of its call: the operation, the type, and two numbers. Those are the count
/// and the reduction or root, or for a transfer the counts to and from that partner.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Header(pub [u64; 4]);

impl Call {
    pub(crate) fn bytes(&self) -> usize {
        self.count * self.element.bytes()
    }

    /// Whether `rank` reads its output, and does not only replace it.
    pub(crate) fn reads_output(&self, rank: usize) -> bool {
        matches!(self.pattern, Pattern::AllReduce(_)) || self.pattern == Pattern::Broadcast { root: rank }
    }

    /// The other ranks that must take part, in their order.
    pub(crate) fn partners(&self, rank: usize, size: usize) -> Vec<usize> {
        let Pattern::Transfer { send, receive } = self.pattern else {
            return (0..size).filter(|&other| other != rank).collect();
        };
        let mut peers: Vec<_> = send.into_iter().chain(receive).map(|half| half.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    pub(crate) fn header(&self, partner: usize) -> Header {
        let detail = match self.pattern {
            Pattern::AllReduce(how) | Pattern::ReduceScatter(how) => how as usize,
            Pattern::Broadcast { root } => root,
            Pattern::AllGather | Pattern::AllToAll => 0,
            Pattern::Transfer { send, receive } => {
                let count = |half: Option<Half>| {
                    half.filter(|half| half.peer == partner).map_or(NOTHING, |half| half.count as u64)
                };
                return Header([TRANSFER, self.element as u64, count(send), count(receive)]);
            }
        };
        let operation = COLLECTIVES.iter().take_while(|&&name| name != self.name).count();
        Header([operation, self.element as usize, self.count, detail].map(|number| number as u64))
    }

    /// Fails unless `theirs`, which `partner` sent to this rank, fits this call.
    pub(crate) fn check(&self, partner: usize, theirs: Header) -> Result<(), Fault> {
        let ours = self.header(partner);
        let wanted = match ours.0 {
            [TRANSFER, element, to, from] => [TRANSFER, element, from, to],
            same => same,
        };
        if theirs.0 == wanted { Ok(()) } else { Err(Fault::Mismatch { partner, ours, theirs }) }
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [operation, element, first, second] = self.0;
        let element = Type::ALL.get(element as usize).map_or("elements", |element| element.name());
        if operation == TRANSFER {
            let halves = [("send", first), ("receive", second)].into_iter().filter(|half| half.1 != NOTHING);
            let halves: Vec<_> = halves.map(|(name, count)| format!("{name} of {count} {element}")).collect();
            return f.write_str(&halves.join(" and "));
        }
        match (COLLECTIVES.get(operation as usize).copied(), Reduction::ALL.get(second as usize)) {
            (Some(name @ "all_reduce"), Some(how)) => write!(f, "{name} ({how:?}) of {first} {element}"),
            (Some(name @ "reduce_scatter"), Some(how)) => {
                write!(f, "{name} ({how:?}) of {first} {element} a rank")
            }
            (Some(name @ ("all_gather" | "all_to_all")), _) => {
                write!(f, "{name} of {first} {element} a rank")
            }
            (Some(name @ "broadcast"), _) => write!(f, "{name} of {first} {element} from root {second}"),
            (name, _) => f.write_str(name.unwrap_or("an operation of another version of Clearway")),
        }
    }
}
