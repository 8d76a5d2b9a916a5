//! Passes a failure on from the buffers that work reads to those that it writes.
//!
//! A stream is free of a failure once any thread's wait has returned it. So the stream cannot be what carries it.

use super::{Access, Stream};
use crate::Result;
use crate::block::Block;
use crate::collective::{CollectiveOp, DriverExt, StreamStep, Upstream};

/// How work makes the contents of the buffers that it writes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Making<'a> {
    /// Whether it writes all of each, and reads none of them.
    pub replaces: bool,
    /// The collective that the work is.
    pub op: Option<&'a CollectiveOp>,
}

impl<'a> Making<'a> {
    pub(crate) const REPLACING: Self = Self { replaces: true, op: None };

    pub(crate) fn by(op: Option<&'a CollectiveOp>) -> Self {
        Self { replaces: op.is_some_and(|op| op.calls.iter().all(|call| call.replaces)), op }
    }

    pub(crate) fn reads(self, access: &Access<'_>) -> bool {
        !(self.replaces && access.writes)
    }
}

impl Stream {
    /// All whose failure would make one of the blocks wrong.
    pub(super) fn origin_of<'a>(&self, blocks: impl Iterator<Item = &'a Block>) -> Upstream {
        let mut origin = Upstream::default();
        blocks.for_each(|block| origin.add(&block.origin(self.device().driver())));
        origin
    }

    /// Runs `queue`, which queues work that makes `outputs` from `inputs`. It is called within
    /// [`Self::order_and_queue`].
    pub(crate) fn derive<'a, R>(
        &self,
        inputs: impl Iterator<Item = &'a Block>,
        outputs: impl Iterator<Item = &'a Block> + Clone,
        op: Option<&CollectiveOp>,
        queue: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let mut origin = self.origin_of(inputs);
        let spoil = |origin: &Upstream| {
            outputs.clone().for_each(|block| block.with_usage(|usage| usage.origin.add(origin)));
        };
        if !origin.is_empty() {
            self.stand_behind(&origin);
            // `queue` may fail or panic halfway.
            spoil(&origin);
        }
        let outcome = queue();
        op.inspect(|op| origin.add(&op.upstream()));
        match outcome {
            Ok(_) => outputs.for_each(|block| block.with_usage(|usage| usage.origin = origin.clone())),
            Err(_) => spoil(&origin),
        }
        outcome
    }

    /// Has the waits for this stream's later work return a failure among `causes`.
    pub(super) fn stand_behind(&self, causes: &Upstream) {
        self.device().driver().upstreams().step(self.queue(), StreamStep::Wait(causes));
    }
}
