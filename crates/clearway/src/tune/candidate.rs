//! A way to do an operation, and the tuner's answer.

use std::sync::Arc;

/// One way to do an [`Operation`](super::Operation).
#[derive(Debug, Clone)]
#[must_use]
pub struct Candidate<A> {
    name: String,
    algorithm: A,
    workspace_bytes: u64,
    pub(super) is_deterministic: bool,
    pub(super) margin: f64,
    pub(super) has_one_kernel: bool,
}

impl<A> Candidate<A> {
    /// A deterministic candidate that needs no workspace.
    pub fn new(name: impl Into<String>, algorithm: A) -> Self {
        let name = name.into();
        Self {
            name,
            algorithm,
            workspace_bytes: 0,
            is_deterministic: true,
            margin: 0.0,
            has_one_kernel: false,
        }
    }

    /// The scratch memory that one run needs.
    pub fn workspace(self, bytes: u64) -> Self {
        Self { workspace_bytes: bytes, ..self }
    }

    /// Whether it gives the same bits on every run. [`Mode::Deterministic`](super::Mode) takes no other.
    pub fn deterministic(self, is_deterministic: bool) -> Self {
        Self { is_deterministic, ..self }
    }

    /// By how much it must win: with 0.1, another candidate is kept unless that takes over 10% longer.
    pub fn margin(self, fraction: f64) -> Self {
        Self { margin: fraction.max(0.0), ..self }
    }

    /// Whether this name runs the same code for every key. Once it has run for one, it may then be timed
    /// for another while a collective is pending. By default each key may load code of its own.
    pub fn one_kernel(self, has_one_kernel: bool) -> Self {
        Self { has_one_kernel, ..self }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What a caller needs to run it.
    pub fn algorithm(&self) -> &A {
        &self.algorithm
    }

    /// The scratch memory that one run needs.
    pub fn workspace_bytes(&self) -> u64 {
        self.workspace_bytes
    }
}

/// How a choice was made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// By the order of the candidates, for good: the mode allows no timing, or there is nothing to decide.
    Heuristic,
    /// By the order of the candidates, for now: the search could not begin or end. A later call goes on.
    Provisional,
    /// By timing, in this process.
    Search,
    /// By timing, as the tuning file has it.
    Stored,
    /// By [`impose`](super::impose).
    Imposed,
}

impl Source {
    pub(super) const ALL: [Self; 5] =
        [Self::Heuristic, Self::Provisional, Self::Search, Self::Stored, Self::Imposed];
}

/// What holds one key's candidates.
pub(super) trait Listing<A>: Send + Sync {
    fn candidates(&self) -> &[Candidate<A>];
}

/// The candidate that the tuner chose, which it dereferences to.
pub struct Choice<A> {
    pub(super) listing: Arc<dyn Listing<A>>,
    pub(super) index: usize,
    pub(super) source: Source,
}

impl<A> Choice<A> {
    /// How it was made.
    pub fn source(&self) -> Source {
        self.source
    }

    /// Whether a later call may choose another.
    pub fn is_provisional(&self) -> bool {
        self.source == Source::Provisional
    }
}

impl<A> Clone for Choice<A> {
    fn clone(&self) -> Self {
        Self { listing: self.listing.clone(), ..*self }
    }
}

impl<A> std::fmt::Debug for Choice<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Choice").field("name", &self.name()).field("source", &self.source).finish()
    }
}

impl<A> std::ops::Deref for Choice<A> {
    type Target = Candidate<A>;

    #[inline]
    fn deref(&self) -> &Candidate<A> {
        &self.listing.candidates()[self.index]
    }
}
