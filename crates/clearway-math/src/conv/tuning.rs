//! A pass of a convolution, as the tuner sees it.

use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use clearway::tune::{Candidate, Operation};
use clearway::{Buffer, Device, Stream};

use super::shape::Problem;
use super::{Algorithm, Conv2d, Convolver, Element, Pass};
use crate::{Error, Result};

/// The tuner's key for one pass of a convolution in elements of `T`.
///
/// Give it to [`Stream::tune`] to search ahead of time or to see the choice, and to
/// [`impose`](clearway::tune::impose) to make every later call use one algorithm.
#[derive(Clone, Copy)]
pub struct Key<T> {
    pub(super) problem: Problem,
    element: PhantomData<T>,
}

impl<T: Element> Key<T> {
    /// It fails if the convolution's sizes do not agree.
    pub fn new(conv: &Conv2d, pass: Pass) -> Result<Self> {
        Ok(Self { problem: Problem::new(conv, pass, T::KIND)?, element: PhantomData })
    }
}

impl<T: Element> Operation for Key<T> {
    const NAME: &str = "conv2d";
    type Algorithm = Algorithm;
    type Scratch = [Buffer<T>; 3];
    type Error = Error;

    fn describe(&self) -> String {
        self.problem.to_string()
    }

    fn library(&self, device: &Device) -> Result<String> {
        Convolver::new(device).version()
    }

    fn candidates(&self, stream: &Stream) -> Result<Vec<Candidate<Algorithm>>> {
        let is_host = stream.device().interop().vendor().is_none();
        let candidate = |one: Algorithm| {
            let (bytes, is_deterministic) = (one.workspace_bytes(), one.is_deterministic());
            Candidate::new(one.name().to_owned(), one)
                .workspace(bytes)
                .deterministic(is_deterministic)
                .one_kernel(is_host)
        };
        Ok(Convolver::new(stream.device()).list(stream, &self.problem)?.into_iter().map(candidate).collect())
    }

    fn scratch(&self, stream: &Stream) -> Result<Self::Scratch> {
        let [a, b, c] = self.problem.lens();
        Ok([stream.zeros(a)?, stream.zeros(b)?, stream.zeros(c)?])
    }

    fn trial(&self, stream: &Stream, algorithm: &Algorithm, [a, b, c]: &mut Self::Scratch) -> Result<()> {
        // Anyone may call this, with any algorithm and any buffers.
        Convolver::new(stream.device()).run(stream, algorithm, a, b, c)
    }
}

impl<T> PartialEq for Key<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.problem.conv == other.problem.conv && self.problem.pass == other.problem.pass
    }
}

impl<T> Eq for Key<T> {}

/// Every call hashes its key, so the sizes go in two to a word.
impl<T> Hash for Key<T> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Conv2d { input: [n, c, h, w], filter: [k, _, r, s], stride, padding, dilation, groups, layout } =
            self.problem.conv;
        let choices = (self.problem.pass as usize) << 8 | layout as usize;
        for [high, low] in [[n, c], [h, w], [k, groups], [r, s], stride, padding, dilation, [0, choices]] {
            state.write_u64((high as u64) << 32 | low as u64);
        }
    }
}

impl<T> std::fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Key({})", self.problem)
    }
}
