//! Typed device memory that knows which queued work uses it.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::memory::{Class, Kind};
use crate::order::Mark;
use crate::sync::{Mutex, Rank};
use crate::{Device, Error, Result, Stream};

/// An array in a device's memory.
///
/// Work that reads it takes `&Buffer`, and work that writes it takes `&mut Buffer`. It may be used on
/// any stream of its device: that stream is made to wait for the earlier work that it depends on, and
/// for nothing else. Dropping it never blocks, and its memory is not reused before its last use ends.
pub struct Buffer<T> {
    pub(crate) block: Block,
    element: PhantomData<fn() -> T>,
    len: usize,
}

/// A buffer without its type.
#[derive(Debug)]
pub(crate) struct Block {
    /// 0 if it is empty.
    pub address: u64,
    pub bytes: u64,
    /// The stream whose heap it is in.
    pub home: Stream,
    usage: Mutex<Usage>,
}

#[derive(Debug, Default)]
struct Usage {
    /// Until the first write, the memory may still be in use by earlier work on the home stream.
    writer: Option<Mark>,
    /// The last read since then on each stream.
    readers: Vec<Mark>,
    /// Work was queued but its end could not be marked, so the memory can never be used or reused.
    lost: bool,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn allocate(stream: &Stream, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 256, "device memory is aligned to 256 bytes") };
        stream.device().driver().check()?;
        let bytes = (len as u64).saturating_mul(size_of::<T>() as u64);
        let address = stream.allocate(bytes, Kind::Tracked)?;
        let block =
            Block { address, bytes, home: stream.clone(), usage: Mutex::new(Rank::Leaf, Usage::default()) };
        Ok(Self { block, element: PhantomData, len })
    }
}

impl<T> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.block.home.device()
    }

    /// Its device address, which never changes, or 0 if it holds no bytes. Work that uses the address
    /// must declare the buffer, as with [`Stream::launch`].
    pub fn address(&self) -> u64 {
        self.block.address
    }
}

impl<T> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (element, device) = (std::any::type_name::<T>(), self.device().name());
        write!(f, "Buffer([{element}; {}] at {:#x} on {device})", self.len, self.address())
    }
}

impl Block {
    /// Adds the marks that work on `stream` must wait for before it reads or writes.
    pub(crate) fn dependencies(&self, stream: &Stream, writes: bool, marks: &mut Vec<Mark>) -> Result<()> {
        let usage = self.usage.lock();
        if usage.lost {
            return Err(Error::InvalidArgument(format!(
                "the buffer at {:#x} is unusable, since the end of earlier work on it could not be \
                 recorded: drop it and allocate another",
                self.address
            )));
        }
        let readers = if writes { &usage.readers[..] } else { &[] };
        let others = usage.writer.iter().chain(readers).filter(|mark| mark.lane() != stream.lane().id);
        marks.extend(others.filter(|mark| !mark.known_passed()).cloned());
        let unwritten = usage.writer.is_none();
        drop(usage);
        if unwritten && self.bytes > 0 && *stream != self.home {
            marks.push(self.home.mark(false)?);
        }
        Ok(())
    }

    /// Notes work that waited for its [dependencies](Self::dependencies). `None` if it has no mark.
    pub(crate) fn note_use(&self, writes: bool, mark: Option<&Mark>) {
        let usage = &mut *self.usage.lock();
        let Some(mark) = mark else { return usage.lost = true };
        if writes {
            usage.writer = Some(mark.clone());
            usage.readers.clear();
        } else if !usage
            .readers
            .iter()
            .any(|other| other.lane() == mark.lane() && other.ticket() > mark.ticket())
        {
            usage.readers.retain(|other| other.lane() != mark.lane() && !other.known_passed());
            usage.readers.push(mark.clone());
        }
    }

    /// Polls the readers if there are many, so that a buffer which outlives its readers' streams
    /// does not collect their events.
    pub(crate) fn forget_ended_readers(&self) -> Result<()> {
        let readers = Some(&self.usage.lock().readers).filter(|readers| readers.len() > 16).cloned();
        readers.iter().flatten().try_for_each(|mark| mark.is_over().map(drop))
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let usage = self.usage.get_mut();
        if self.bytes == 0 || usage.lost {
            return;
        }
        let (home, class) = (&self.home, Class::of(self.bytes));
        let mut marks = std::mem::take(&mut usage.readers);
        let is_foreign = |mark: &Mark| mark.lane() != home.lane().id && !mark.known_passed();
        marks.retain(is_foreign);
        marks.extend(usage.writer.take().filter(is_foreign));
        if marks.is_empty() {
            home.shard().free(class, self.address, Kind::Tracked);
        } else {
            home.device().memory().free_after(home.shard(), class, self.address, marks);
        }
    }
}
