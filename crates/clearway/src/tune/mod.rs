//! Chooses the fastest way to do an operation, and stalls nobody while it does.
//!
//! ```
//! use clearway::tune::{Candidate, Operation};
//! use clearway::{Buffer, Device, Result, Stream};
//!
//! #[derive(Clone, PartialEq, Eq, Hash)]
//! struct Sort {
//!     len: usize,
//! }
//!
//! impl Operation for Sort {
//!     const NAME: &str = "sort";
//!     type Algorithm = fn(&mut [u32]);
//!     type Scratch = Buffer<u32>;
//!     type Error = clearway::Error;
//!
//!     fn describe(&self) -> String {
//!         format!("len={}", self.len)
//!     }
//!
//!     fn library(&self, _: &Device) -> Result<String> {
//!         Ok("my sorts 1.0".to_owned())
//!     }
//!
//!     fn candidates(&self, _: &Stream) -> Result<Vec<Candidate<Self::Algorithm>>> {
//!         Ok(vec![Candidate::new("unstable", <[u32]>::sort_unstable), Candidate::new("stable", <[u32]>::sort)])
//!     }
//!
//!     fn scratch(&self, stream: &Stream) -> Result<Buffer<u32>> {
//!         stream.zeros(self.len)
//!     }
//!
//!     fn trial(&self, stream: &Stream, &sort: &Self::Algorithm, scratch: &mut Buffer<u32>) -> Result<()> {
//!         stream.run(scratch, move |numbers| sort(numbers))
//!     }
//! }
//!
//! # let runtime = clearway::Runtime::builder().tuning_file(None).build()?;
//! # let stream = runtime.device(0)?.new_stream()?;
//! let mut numbers = stream.upload(&[3u32, 1, 2])?;
//! let sort = *stream.tune(&Sort { len: 3 })?.algorithm();
//! stream.run(&mut numbers, move |numbers| sort(numbers))?;
//! assert_eq!(stream.download(&numbers)?, [1, 2, 3]);
//! # Ok::<(), clearway::Error>(())
//! ```
//!
//! A search times the candidates with events, on a stream and operands of its own. It never waits for a
//! device, releases no memory, and ends at a [deadline](crate::Builder::tuning_time). What it cannot finish
//! gives a [provisional](Source::Provisional) choice, and a later call goes on from there.
//!
//! Results are kept in a file in the user's cache folder, which `clearway tune` lists and clears. A test names
//! [its own, or none](crate::Builder::tuning_file).
//!
#![doc = include_str!("overview.md")]

mod candidate;
mod entry;
mod file;
mod results;
mod search;
mod slot;
mod table;
mod tally;
mod tuner;

use std::hash::Hash;

use clearway_queue::Call;

pub use candidate::{Candidate, Choice, Source};
// These two lines serve `clearway tune`. The file's format is stable, and they are not.
#[doc(hidden)]
pub use entry::{Entry, Timing};
#[doc(hidden)]
pub use file::{Contents, File};
use results::Results;
pub use tuner::Stats;
use tuner::Tuner;

// This serves `clearway-math`, and is not stable.
#[doc(hidden)]
pub use crate::searching::is_searching;
pub use crate::settings::Mode;
use crate::{Device, Error, Stream};

/// Something that can be done in several ways. Its value is the key: equal values share one choice.
///
/// The device keeps each key and its algorithms, so they must not hold the device, or a stream, an event
/// or a buffer of it.
pub trait Operation: Clone + Eq + Hash + Send + Sync + 'static {
    /// Its name in the tuning file, such as `conv2d-forward`.
    const NAME: &str;

    /// What a caller needs to run one candidate.
    type Algorithm: Send + Sync + 'static;

    /// The operands of the trials.
    type Scratch;

    /// How its calls fail.
    type Error: From<Error> + std::fmt::Display;

    /// The key as text. Keys that differ have texts that differ, and a text is the same in every process.
    fn describe(&self) -> String;

    /// The name and version of the code that is timed. Results that were stored for another are not used.
    fn library(&self, device: &Device) -> Result<String, Self::Error>;

    /// The ways to do it on the stream's device, under distinct names, the likeliest to be fastest first.
    /// It is called for a key that is new to the device, by each thread that finds it so, and is not part of
    /// the search: no deadline holds, and `stream` is the caller's. It queues nothing.
    fn candidates(&self, stream: &Stream) -> Result<Vec<Candidate<Self::Algorithm>>, Self::Error>;

    /// Makes operands on the tuner's stream.
    fn scratch(&self, stream: &Stream) -> Result<Self::Scratch, Self::Error>;

    /// Queues one run on the tuner's stream, and waits for nothing. It takes its workspace from that
    /// stream, as with [`Stream::with_workspace`]. If it fails, the candidate is skipped.
    fn trial(
        &self,
        stream: &Stream,
        algorithm: &Self::Algorithm,
        scratch: &mut Self::Scratch,
    ) -> Result<(), Self::Error>;
}

impl Stream {
    /// The way to do `operation` on this stream's device. Nothing is queued on this stream.
    ///
    /// For a key that has no result yet, this **blocks** while it searches, or while another thread does,
    /// for at most [`Builder::tuning_time`](crate::Builder::tuning_time). Listing a new key's
    /// [candidates](Operation::candidates) and using the tuning file come on top. A known key costs a table lookup.
    #[inline]
    #[track_caller]
    pub fn tune<O: Operation>(&self, operation: &O) -> Result<Choice<O::Algorithm>, O::Error> {
        match self.device().tuner().table.chosen(operation) {
            Some(choice) => Ok(choice),
            None => slot::Slot::of(self, operation)?.choose(self, Call::here("tuning")),
        }
    }
}

impl Device {
    /// How its tuner chooses.
    #[inline]
    pub fn tuning_mode(&self) -> Mode {
        self.tuner().mode
    }

    /// What its tuner has done so far.
    pub fn tuning_stats(&self) -> Stats {
        *self.tuner().stats.lock()
    }
}

/// Whether the device has no work now, so that a call made only for tuning's sake may risk waiting for it.
/// It is a hint, and false during a capture. It serves `clearway-math`, and is not stable.
#[doc(hidden)]
pub fn is_idle(device: &Device) -> crate::Result<bool> {
    crate::searching::is_idle(&device.allocator().queues)
}

/// The names of the candidates that the settings allow, in the heuristic's order. It times nothing.
pub fn candidates<O: Operation>(stream: &Stream, operation: &O) -> Result<Vec<String>, O::Error> {
    let slot = slot::Slot::of(stream, operation)?;
    Ok(slot.candidates.iter().map(|candidate| candidate.name().to_owned()).collect())
}

/// Makes the candidate of this name the choice on the stream's device, in this process, as when the ranks
/// of a job have agreed on one. It times nothing, stores nothing, and outranks a search in progress.
pub fn impose<O: Operation>(
    stream: &Stream,
    operation: &O,
    name: &str,
) -> Result<Choice<O::Algorithm>, O::Error> {
    Ok(slot::Slot::of(stream, operation)?.impose(stream.device(), name)?)
}
