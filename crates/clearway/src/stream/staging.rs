//! Pinned host memory that data passes through, so that no copy blocks its caller.

use crate::memory::{Class, Kind};
use crate::order::Mark;
use crate::{Device, Result};

#[derive(Debug)]
pub(super) struct Staging<'a> {
    device: &'a Device,
    /// 0 if it is empty.
    pub address: u64,
    bytes: u64,
    /// The end of the queued work that uses it.
    mark: Option<Mark>,
}

impl<'a> Staging<'a> {
    /// A block that no queued work uses.
    pub(super) fn new(device: &'a Device, bytes: u64) -> Result<Self> {
        device.driver().check()?;
        let (memory, shard) = device.staging();
        let address = if bytes == 0 { 0 } else { memory.allocate(shard, bytes, Kind::Tracked)? };
        Ok(Self { device, address, bytes, mark: None })
    }

    /// Notes queued work that uses the block. If that has no mark, the block is never reused.
    pub(super) fn note_use(&mut self, mark: Option<&Mark>) {
        self.mark = mark.cloned();
        if mark.is_none() {
            self.bytes = 0;
        }
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        let ((memory, shard), class) = (self.device.staging(), Class::of(self.bytes));
        // The host writes to a new block at once, so even its own stream's work must have ended.
        match self.mark.take().filter(|mark| !mark.known_passed()) {
            _ if self.bytes == 0 => {}
            Some(mark) => memory.free_after(shard, class, self.address, vec![mark]),
            None => _ = shard.free(class, self.address, Kind::Tracked),
        }
    }
}
