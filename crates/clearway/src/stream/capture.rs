//! Notes what a capture's work uses, for the graph that it becomes.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use clearway_queue::QueueId;
use clearway_queue::sync::{DriverLock, Mutex, Rank};

use super::{Access, Making};
use crate::block::{Block, SharedBlock, Stage};
use crate::check::Use;
use crate::{Error, Result};

/// Blocks, each with whether it is written, in the order in which their locks are taken.
pub(crate) type Uses = BTreeMap<usize, (Arc<SharedBlock>, bool)>;

pub(crate) fn add_use(uses: &mut Uses, shared: &Arc<SharedBlock>, writes: bool) {
    uses.entry(Arc::as_ptr(shared).addr()).or_insert_with(|| (shared.clone(), false)).1 |= writes;
}

/// One capture, as its stream sees it.
#[derive(Debug)]
pub(crate) struct Capture {
    queue: QueueId,
    /// Whether it is still open. It is read while work is recorded, and written to end it.
    pub is_open: DriverLock<bool>,
    /// The blocks from outside that it has used.
    pub uses: Mutex<Uses>,
    pub inputs: Mutex<Vec<Arc<SharedBlock>>>,
    pub unordered: Mutex<Vec<Use>>,
    /// The blocks allocated in it. One that is dropped is free for later work in the capture.
    pub born: Mutex<Vec<Weak<SharedBlock>>>,
    /// It is gone once the capture's work can never run again.
    pub life: Weak<()>,
}

impl Capture {
    pub(crate) fn new(queue: QueueId, life: Weak<()>) -> Arc<Self> {
        Arc::new(Self {
            queue,
            is_open: DriverLock::new(true),
            uses: Mutex::new(Rank::Leaf, Uses::new()),
            inputs: Mutex::new(Rank::Leaf, Vec::new()),
            unordered: Mutex::new(Rank::Leaf, Vec::new()),
            born: Mutex::new(Rank::Leaf, Vec::new()),
            life,
        })
    }

    /// Runs `work`, unless the capture has ended, and keeps it from ending meanwhile.
    pub(crate) fn while_open<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_open = self.is_open.read();
        if !*is_open {
            return Err(Error::InvalidArgument(
                "this stream's capture has ended: use another stream".to_owned(),
            ));
        }
        work()
    }

    pub(crate) fn adopt(&self, block: &Block) {
        block.with_usage(|usage| usage.stage = Stage::InCapture(self.queue));
        let shared = Arc::downgrade(block.share());
        self.born.lock().push(shared);
    }

    pub(crate) fn declare_unordered(&self, uses: &[Use]) {
        self.unordered.lock().extend(uses);
    }

    /// Has the graph own the blocks that recorded work uses.
    pub(crate) fn declare(&self, accesses: &[Access<'_>], making: Making<'_>) -> Result<()> {
        for access @ Access { block, writes, .. } in accesses {
            match block.with_usage(|usage| usage.stage) {
                Stage::InCapture(queue) if queue == self.queue => {}
                Stage::InCapture(_) => return Err(has_no_contents(block)),
                Stage::Ready | Stage::Unlaunched => {
                    let shared = block.share();
                    let is_new = !self.uses.lock().contains_key(&Arc::as_ptr(shared).addr());
                    self.inputs.lock().extend((is_new && making.reads(access)).then(|| shared.clone()));
                    add_use(&mut self.uses.lock(), shared, *writes);
                }
            }
        }
        Ok(())
    }
}

pub(crate) fn has_no_contents(block: &Block) -> Error {
    Error::InvalidArgument(format!(
        "the buffer at {:#x} was allocated in a capture, and has no contents yet: launch its graph first",
        block.address
    ))
}
