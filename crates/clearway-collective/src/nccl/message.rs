//! The two small exchanges around an operation whose ranks are in several processes.
//!
//! Before it, each rank announces its call. After it, each vouches that it had not failed by then. A kernel that is
//! aborted stops waiting but may still send, so what arrives can be left over from an earlier message. Each is
//! therefore masked with its own number, and only a rank that is sound ever writes the one that vouches.

use std::sync::Arc;

use clearway::{Buffer, Category, PinnedBuffer, Result, Stream};

use super::Communicator;
use super::link::Movement;
use crate::call::{Half, Header, Pattern};
use crate::element::Type;
use crate::fault::{Fault, Watch};
use crate::rank::Operation;

/// A header, and a word of zeros that shows whether the mask was the right one.
type Words = [u64; 5];

/// Who an exchange is with: one peer, or with `None` the whole group.
pub(super) type Channel = Option<usize>;

pub(super) fn channels(operation: &Operation) -> Vec<Channel> {
    match operation.call.pattern {
        Pattern::Transfer { .. } => operation.partners().into_iter().map(Some).collect(),
        _ => vec![None],
    }
}

pub(super) fn header(operation: &Operation, channel: Channel) -> Header {
    operation.call.header(channel.unwrap_or(operation.rank.roster.rank))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Announce,
    Vouch,
}

/// One exchange, with all the memory that it needs.
pub(super) struct Message {
    purpose: Purpose,
    channels: Vec<Channel>,
    /// What this rank has to say on each channel.
    words: Vec<Words>,
    /// The rank and the mask of each that arrives.
    senders: Vec<(usize, u64)>,
    outgoing: (PinnedBuffer<Words>, Buffer<Words>),
    incoming: (PinnedBuffer<Words>, Buffer<Words>),
}

impl Message {
    /// `count` gives the number of earlier operations on a channel.
    pub(super) fn new(
        purpose: Purpose,
        operation: &Operation,
        stream: &Stream,
        count: impl Fn(Channel) -> u64,
    ) -> Result<Self> {
        let (channels, mut words, mut senders) = (channels(operation), Vec::new(), Vec::new());
        for &channel in &channels {
            // NCCL moves four bytes at a time, so each half of a word differs from what it was before.
            let number = (2 * count(channel) + 1 + purpose as u64) as u32;
            let mask = u64::from(number.wrapping_mul(0x9e37_79b9) | 1 << 31) * 0x1_0000_0001;
            let Header([a, b, c, d]) = header(operation, channel);
            words.push([a, b, c, d, 0].map(|word| word ^ mask));
            let ranks = channel.map_or(0..operation.rank.roster.size(), |peer| peer..peer + 1);
            senders.extend(ranks.map(|rank| (rank, mask)));
        }
        let (device, stream) = (stream.device(), stream.in_category(Category::Collective));
        let outgoing = match purpose {
            Purpose::Announce => device.pinned_from(&words)?,
            Purpose::Vouch => device.pinned_zeros(words.len())?,
        };
        // SAFETY: `queue` copies into it before anything reads it.
        let outgoing = (outgoing, unsafe { stream.uninit(words.len()) }?);
        let incoming = (device.pinned_zeros(senders.len())?, stream.zeros(senders.len())?);
        Ok(Self { purpose, channels, words, senders, outgoing, incoming })
    }

    /// Queues the exchange, and a closure that fails the group before the stream goes on if it shows a fault. The
    /// closures declare no buffer, since they must run whatever has failed on the stream.
    #[track_caller]
    pub(super) fn queue(
        self,
        communicator: &Communicator,
        operation: &Operation,
        stream: &Stream,
        watch: Watch<'_>,
    ) -> Result<()> {
        let Self { purpose, channels, words, senders, outgoing: (written, mut ours), incoming } = self;
        let (written, (mut read, mut theirs)) = (Arc::new(written), incoming);
        if purpose == Purpose::Vouch {
            let (operation, written) = (operation.clone(), written.clone());
            stream.run((), move |()| {
                if operation.check().is_ok() {
                    // SAFETY: it has this length, and its only other use is the copy that follows on the stream.
                    unsafe { start_of(&written).copy_from_nonoverlapping(words.as_ptr(), words.len()) };
                }
            })?;
        }
        stream.copy_to_device(&written, &mut ours)?;

        let (input, output, count) =
            (ours.address(), theirs.address(), size_of::<Words>() / size_of::<u64>());
        let movement = |(at, channel): (usize, &Channel)| {
            let (half, offset) = (channel.map(|peer| Half { peer, count }), (at * size_of::<Words>()) as u64);
            let pattern =
                half.map_or(Pattern::AllGather, |_| Pattern::Transfer { send: half, receive: half });
            Movement { pattern, element: Type::U64, count, input: input + offset, output: output + offset }
        };
        let movements: Vec<_> = channels.iter().enumerate().map(movement).collect();
        // SAFETY: it is the device's turn, and the movements stay within the two buffers that are declared.
        unsafe {
            stream.launch((&ours, &mut theirs), |handle, _| {
                communicator.issue(operation, &movements, handle, watch)
            })
        }??;

        stream.copy_to_host(&theirs, &mut read)?;
        let operation = operation.clone();
        stream.run((), move |()| {
            // SAFETY: its only other use is the copy that came before on the stream.
            let arrived = unsafe { std::slice::from_raw_parts(start_of(&read), read.len()) };
            let check = |(&(rank, mask), words): (&(usize, u64), &Words)| match words.map(|word| word ^ mask)
            {
                [a, b, c, d, 0] => operation.call.check(rank, Header([a, b, c, d])),
                _ => Err(Fault::Unsound(rank)),
            };
            let mut others =
                senders.iter().zip(arrived).filter(|((rank, _), _)| *rank != operation.rank.roster.rank);
            if let Err(fault) = others.try_for_each(check) {
                operation.fail(fault);
            }
        })
    }
}

fn start_of(buffer: &PinnedBuffer<Words>) -> *mut Words {
    std::ptr::with_exposed_provenance_mut(buffer.address() as usize)
}
