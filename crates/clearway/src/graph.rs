//! Work that is recorded once and launched many times.

use std::sync::{Arc, Weak};

use clearway_alloc::BackgroundCall;
use clearway_driver::RawGraph;
use clearway_queue::{Call, Fence, Marker};

use crate::block::{SharedBlock, Stage};
use crate::check::Use;
use crate::stream::{Access, Capture, Uses, add_use, has_no_contents};
use crate::{Device, Error, Pool, PoolOptions, Result, Stream};

/// Recorded work that can be launched any number of times. [`Device::capture`] makes one.
///
/// It owns every buffer that it uses, at a fixed address, until it has been dropped and its last launch
/// has ended. Dropping it never blocks.
#[derive(Debug)]
pub struct Graph {
    raw: RawGraph,
    uses: Uses,
    /// Those of them whose earlier contents it reads.
    inputs: Vec<Arc<SharedBlock>>,
    /// What its unordered work declared.
    unordered: Vec<Use>,
    pool: Pool,
    /// It lives until the graph is destroyed, after its last launch.
    life: Arc<()>,
}

/// Ends a capture, also if the user's closure panics.
struct Recording<'a> {
    pool: &'a Pool,
    stream: &'a Stream,
    capture: &'a Capture,
    life: Arc<()>,
}

impl Recording<'_> {
    /// `None` if it has ended already.
    fn end(&self) -> Option<Result<Graph>> {
        if !std::mem::replace(&mut *self.capture.is_open.write(), false) {
            return None;
        }
        let handle = self.stream.queue().raw;
        // SAFETY: `self.stream` holds the stream open.
        let raw = self.stream.device().driver().call(|device| unsafe { device.end_capture(handle) });
        let mut uses = std::mem::take(&mut *self.capture.uses.lock());
        let born = std::mem::take(&mut *self.capture.born.lock());
        let mut outputs = self.pool.0.outputs.write();
        let launches = self.pool.0.state.launches.conflicts(true);
        for shared in born.iter().filter_map(Weak::upgrade) {
            shared.block.with_usage(|usage| usage.stage = Stage::Unlaunched);
            // It may lie on the scratch memory of a graph that is still running.
            match &launches {
                Ok(markers) => markers.iter().for_each(|marker| shared.block.note_use(true, Some(marker))),
                Err(_) => shared.block.note_use(true, None),
            }
            add_use(&mut uses, &shared, true);
            outputs.push(shared);
        }
        let unordered = std::mem::take(&mut *self.capture.unordered.lock());
        let inputs = std::mem::take(&mut *self.capture.inputs.lock());
        let (pool, life) = (self.pool.clone(), self.life.clone());
        Some(raw.map(|raw| Graph { raw, uses, inputs, unordered, pool, life }).map_err(Error::from))
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl Device {
    /// Records the work that `record` queues on the stream it is given, and runs none of it.
    ///
    /// ```
    /// # let device = clearway::Device::open(0)?;
    /// # let stream = device.new_stream()?;
    /// let mut input = stream.upload(&[1, 2, 3])?;
    /// let (graph, output) = device.capture(|stream| {
    ///     let mut output = stream.zeros::<i32>(1)?;
    ///     stream.run_repeating((&input, &mut output), |(input, output)| output[0] = input.iter().sum())?;
    ///     Ok(output)
    /// })?;
    /// graph.launch(&stream)?;
    /// assert_eq!(stream.download(&output)?, [6]);
    /// stream.write(&mut input, &[4, 5, 6])?;
    /// graph.launch(&stream)?;
    /// assert_eq!(stream.download(&output)?, [15]);
    /// # Ok::<(), clearway::Error>(())
    /// ```
    ///
    /// What it allocates comes from a pool of the graph's own. A call that a capture cannot hold, such as
    /// a download or an event, is an error that leaves the capture valid, and so is running out of memory.
    ///
    /// Fences and releases on the device pause during a capture, since they would invalidate it. So
    /// this **blocks** until those in progress have ended, for at most
    /// [`Builder::oom_wait`](crate::Builder::oom_wait). It first lets pending releases happen: all of them on
    /// an idle device, and for up to ten seconds on a busy one that is short of memory.
    #[track_caller]
    pub fn capture<R>(&self, record: impl FnOnce(&Stream) -> Result<R>) -> Result<(Graph, R)> {
        self.new_pool(PoolOptions::new())?.capture(record)
    }
}

impl Pool {
    /// Like [`Device::capture`], but allocates from this pool, and reuses what its earlier captures freed.
    ///
    /// The pool's graphs never run at the same time. Launching one may overwrite the buffers that a later
    /// capture allocated, so launch them in the order of their capture.
    #[track_caller]
    pub fn capture<R>(&self, record: impl FnOnce(&Stream) -> Result<R>) -> Result<(Graph, R)> {
        let (state, device) = (&self.0.state, self.device());
        let cache = state.cache_for_captures()?;
        if !device.allocator().config.deterministic {
            let is_quiet =
                |markers: Vec<Marker>| markers.iter().all(|marker| marker.is_over().unwrap_or(false));
            let is_needed = |shared: &Arc<SharedBlock>| {
                Arc::strong_count(shared) > 1 || !shared.block.conflicts(true).is_ok_and(is_quiet)
            };
            self.0.outputs.write().retain(is_needed);
        }
        let (base, life) = (device.new_stream()?, Arc::new(()));
        let capture = Capture::new(base.queue().id, Arc::downgrade(&life));
        let stream = base.for_capture(state.clone(), cache, capture.clone());

        let _closed = device.close_gate()?;
        // SAFETY: `base` holds the stream open, and only `recording` ends the capture.
        device.driver().call(|device| unsafe { device.begin_capture(base.queue().raw) })?;
        let recording = Recording { pool: self, stream: &stream, capture: &capture, life };
        let value = record(&stream)?;
        Ok((recording.end().unwrap_or_else(|| unreachable!("only `recording` ends the capture"))?, value))
    }
}

impl Graph {
    /// Queues one run on `stream`. It follows all conflicting work on its buffers, on any stream, and
    /// later work on them follows it. It is an error while the host is using a pinned buffer that conflicts.
    ///
    /// It **blocks**, with no deadline, while another thread is queuing work on one of its buffers. That is
    /// brief, unless a library waits on its own account inside a [guarded](Stream::guarded) call.
    #[track_caller]
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let state = &self.pool.0.state;
        stream.check_eager("launch a graph")?;
        stream.check_device(&state.device, "graph")?;
        stream.check_can_queue()?;
        let mut outputs = self.pool.0.outputs.write();
        let abandoned: Vec<_> = outputs.iter().map(|shared| Arc::strong_count(shared) == 1).collect();
        let mut uses = self.uses.clone();
        outputs.iter().for_each(|shared| add_use(&mut uses, shared, true));
        let _order: Vec<_> = uses.values().map(|(shared, _)| shared.order.write()).collect();

        let mut accesses = vec![Access { block: &state.launches, writes: true, len: 0 }];
        for (shared, writes) in uses.values() {
            let ([reading, writing], stage) = shared.block.with_usage(|usage| (usage.on_host, usage.stage));
            let is_only_read = self.uses.get(&Arc::as_ptr(shared).addr()).is_some_and(|(_, writes)| !writes);
            if is_only_read && stage != Stage::Ready {
                return Err(has_no_contents(&shared.block));
            }
            if writing > 0 || (*writes && reading > 0) {
                return Err(Error::InvalidArgument(format!(
                    "the host is using the graph's pinned buffer at {:#x}: launch once that has ended",
                    shared.block.address
                )));
            }
            accesses.push(Access { block: &shared.block, writes: *writes, len: 0 });
        }
        // The pool's other outputs are only perhaps overwritten, which the checker must not call a race.
        let declared = self.uses.values().map(|(shared, writes)| shared.block.used(*writes));
        let declared = declared.chain(self.unordered.iter().copied());
        let inputs = self.inputs.iter().map(|shared| &shared.block);
        let written = self.uses.values().filter(|(_, writes)| *writes).map(|(shared, _)| &shared.block);
        stream.order_and_queue(Call::here("Graph::launch"), &accesses, declared, |handle| {
            // SAFETY: the graph lives as long as `self`, and `stream` is open. The launch is ordered with
            // every use of the blocks that it was captured with, and with all launches in its pool.
            let launch =
                || Ok(state.device.driver().call(|d| unsafe { d.launch_graph(self.raw, handle) })?);
            stream.derive(inputs, written, None, launch)
        })?;
        for (shared, _) in self.uses.values().filter(|(_, writes)| *writes) {
            shared.block.with_usage(|usage| usage.stage = Stage::Ready);
        }
        // This launch has waited for their last users, and later launches follow it.
        let mut abandoned = abandoned.into_iter();
        for shared in outputs.extract_if(.., |_| abandoned.next() == Some(true)) {
            shared.block.with_usage(|usage| *usage = Default::default());
        }
        Ok(())
    }

    /// The pool that it allocated from, which later captures can share.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (raw, state, life) = (self.raw, &self.pool.0.state, self.life.clone());
        if let Ok(launches) = state.launches.conflicts(true) {
            let run = Box::new(move |device: &dyn clearway_driver::Device| {
                drop(life);
                // SAFETY: nobody else has the graph, and the background call follows its last launch.
                unsafe { device.destroy_graph(raw) }
            });
            state
                .device
                .allocator()
                .call_in_background(BackgroundCall { after: Fence::after(launches), run });
        }
    }
}
