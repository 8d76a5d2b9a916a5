//! Lends a stream's scratch memory to one library call at a time.

use std::ffi::c_void;
use std::time::Duration;

use clearway_alloc::{Role, Scratch};
use clearway_queue::Call;

use super::{Access, Making, Stream, refused_in_host_function};
use crate::block::{Block, Home};
use crate::{Category, Device, Result};

impl Stream {
    /// Calls `queue` with at least `bytes` of scratch memory, aligned to 256 bytes, for the work of a
    /// library call. Zero bytes give a null pointer.
    ///
    /// The stream keeps the memory, under [`Category::Workspace`], so only a call that needs more than
    /// any before it allocates. It is freed with the stream, by [`Device::clear_workspaces`], and when
    /// an allocation finds the device full. In a capture, the graph owns it instead.
    ///
    /// The memory may be used by the work that `queue` queues on this stream with [`Self::launch`] or
    /// [`Self::run_repeating`], and by nothing else. Its contents do not last from one call to the next.
    /// Another thread's call on this stream **blocks** until `queue` has returned, so `queue` must not
    /// wait for work, or ask for this stream's workspace again.
    #[inline]
    #[track_caller]
    pub fn with_workspace<R>(&self, bytes: u64, queue: impl FnOnce(*mut c_void) -> R) -> Result<R> {
        self.lend_workspace(bytes, None, queue)
    }

    /// Like [`Self::with_workspace`], but gives up on another thread's call with
    /// [`Error::Timeout`](crate::Error::Timeout).
    #[track_caller]
    pub fn with_workspace_timeout<R>(
        &self,
        bytes: u64,
        timeout: Duration,
        queue: impl FnOnce(*mut c_void) -> R,
    ) -> Result<R> {
        self.lend_workspace(bytes, Some(timeout), queue)
    }

    #[inline]
    #[track_caller]
    fn lend_workspace<R>(
        &self,
        bytes: u64,
        timeout: Option<Duration>,
        queue: impl FnOnce(*mut c_void) -> R,
    ) -> Result<R> {
        if bytes == 0 {
            return Ok(queue(std::ptr::null_mut()));
        }
        // The lock's holder may be waiting for memory that the closure which this thread is in holds back.
        if clearway_driver::in_host_function() {
            return Err(refused_in_host_function("use a workspace"));
        }
        let (lock, call) = (&self.state.workspace.scratch, Call::here("with_workspace"));
        let mut held =
            self.device().driver().await_lock(lock, call, timeout, "another thread's library call")?;
        if held.bytes < bytes {
            self.grow_workspace(&mut held, bytes)?;
        }
        Ok(queue(std::ptr::with_exposed_provenance_mut(held.address as usize)))
    }

    #[cold]
    #[track_caller]
    fn grow_workspace(&self, held: &mut Scratch, bytes: u64) -> Result<()> {
        let state = &self.state;
        state.device.driver().check()?;
        let (Some(capture), Some(pool)) = (&self.capture, &state.pool) else {
            let category = if state.is_borrowed { Category::Tuning } else { Category::Workspace };
            return Ok(state.allocator.resize_workspace(&state.workspace, held, bytes, category)?);
        };
        capture.while_open(|| {
            let address =
                state.allocator.allocate(&state.cache, bytes, Role::Tracked, Category::Workspace)?;
            let block = Block::new(address, bytes, Home::Graph(pool.clone(), state.cache.clone()));
            capture.declare(&[Access { block: &block, writes: true, len: 0 }], Making::REPLACING)?;
            *held = Scratch { address, bytes };
            Ok(())
        })
    }
}

impl Device {
    /// Frees the [workspace](Stream::with_workspace) of each stream, and returns their bytes. It never
    /// blocks, and queued work keeps the memory that it uses.
    ///
    /// A graph keeps its own, and so does a stream on which another thread is in a library call.
    pub fn clear_workspaces(&self) -> u64 {
        self.allocator().clear_workspaces()
    }
}
