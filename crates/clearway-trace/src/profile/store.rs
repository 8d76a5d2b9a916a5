//! Spans, taken in any order and given back by time, at about ten bytes each.
//!
//! A trace lists a call long after or before the operator around it, and only the end of the file
//! shows what can be forgotten. So spans are sorted a batch at a time, packed as differences, and
//! merged when they are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::NOTICEABLE_NS;
use super::class::Class;

const BATCH_SPANS: usize = 1 << 16;
/// Queueing a copy takes some ten microseconds. One of pageable memory blocks, whatever it is called.
const BLOCKED_COPY_NS: i64 = 50_000;

/// An event that lasts. Times are in nanoseconds, and `end` is not part of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) class: Class,
    /// The thread or the stream.
    pub(super) track: u32,
    /// An index into the trace's names, or into its collectives for those and the operators that issue them.
    pub(super) name: u32,
    /// What ties a call to the work that it queued, or zero.
    pub(super) link: u64,
}

impl Span {
    pub(super) fn duration(&self) -> i64 {
        self.end - self.start
    }

    /// Whether a call is one that waits, or took longer than one that does not.
    pub(super) fn may_have_waited(&self) -> bool {
        match self.class {
            Class::DeviceSync | Class::StreamSync | Class::BlockingCopy | Class::Free | Class::Pin => true,
            Class::Transfer => self.duration() >= BLOCKED_COPY_NS,
            class => class.is_call() && self.duration() >= NOTICEABLE_NS,
        }
    }

    /// Whatever encloses a span comes before it.
    fn order(&self) -> SortKey {
        (self.start, Reverse(self.end), self.class)
    }
}

type SortKey = (i64, Reverse<i64>, Class);

#[derive(Default)]
pub(super) struct Store {
    batch: Vec<Span>,
    runs: Vec<Box<[u8]>>,
    scratch: Vec<u8>,
}

impl Store {
    #[inline]
    pub(super) fn push(&mut self, span: Span) {
        self.batch.push(span);
        if self.batch.len() == BATCH_SPANS {
            self.seal();
        }
    }

    /// Makes the spans pushed so far readable.
    pub(super) fn seal(&mut self) {
        self.batch.sort_by_key(Span::order);
        let (mut start, mut link) = (0, 0_u64);
        self.scratch.clear();
        for span in self.batch.drain(..) {
            let bytes = &mut self.scratch;
            bytes.push((span.class as u8) << 1 | u8::from(span.link != 0));
            put(bytes, span.start.wrapping_sub(start).cast_unsigned());
            put(bytes, span.duration().cast_unsigned());
            put(bytes, span.track.into());
            put(bytes, span.name.into());
            if span.link != 0 {
                let step = span.link.wrapping_sub(link).cast_signed();
                put(bytes, (step << 1 ^ step >> 63).cast_unsigned());
                link = span.link;
            }
            start = span.start;
        }
        self.runs.push(self.scratch[..].into());
    }

    pub(super) fn by_time(&self) -> impl Iterator<Item = Span> {
        let mut runs: Vec<_> = self.runs.iter().map(|bytes| Run { bytes, start: 0, link: 0 }).collect();
        let mut heads: Vec<_> = runs.iter_mut().map(Run::next).collect();
        let mut queue: BinaryHeap<_> = heads
            .iter()
            .enumerate()
            .filter_map(|(run, head)| Some(Reverse((head.as_ref()?.order(), run))))
            .collect();
        std::iter::from_fn(move || {
            let mut first = queue.peek_mut()?;
            let run = first.0.1;
            let following = runs[run].next();
            match following {
                Some(span) => first.0.0 = span.order(),
                None => drop(PeekMut::pop(first)),
            }
            std::mem::replace(&mut heads[run], following)
        })
    }
}

#[inline]
fn put(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

struct Run<'a> {
    bytes: &'a [u8],
    start: i64,
    link: u64,
}

impl Run<'_> {
    #[inline]
    fn next(&mut self) -> Option<Span> {
        let tag = *self.bytes.split_off_first()?;
        self.start = self.start.wrapping_add(self.number().cast_signed());
        let end = self.start + self.number().cast_signed();
        let (track, name) = (self.number() as u32, self.number() as u32);
        let mut link = 0;
        if tag & 1 == 1 {
            let step = self.number();
            self.link = self.link.wrapping_add(step >> 1 ^ (step & 1).wrapping_neg());
            link = self.link;
        }
        Some(Span { start: self.start, end, class: Class::ALL[usize::from(tag >> 1)], track, name, link })
    }

    #[inline(always)]
    fn number(&mut self) -> u64 {
        let (mut number, mut shift) = (0, 0);
        while let Some(&byte) = self.bytes.split_off_first() {
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
            shift += 7;
        }
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_of_many_batches_come_back_unchanged_and_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut spans: Vec<_> = (0..2 * BATCH_SPANS + 100)
            .map(|_| {
                let start = random.i64(-(1 << 61)..1 << 61);
                let class = random.choice(Class::ALL).unwrap();
                let link = if random.bool() { random.u64(..) } else { 0 };
                Span {
                    start,
                    end: start + random.i64(0..1 << 61),
                    class,
                    track: random.u32(..),
                    name: random.u32(..),
                    link,
                }
            })
            .collect();
        let mut store = Store::default();
        spans.iter().for_each(|&span| store.push(span));
        store.seal();
        spans.sort_by_key(Span::order);
        assert!(store.by_time().eq(spans));
    }
}
