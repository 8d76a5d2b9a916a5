//! Queues closures that run on the host, on the contents of the buffers that they declare.

use std::sync::Arc;

use clearway_driver::{Device, RawStream, Transfer};
use clearway_queue::Call;

use super::operands::{Access, Region, Shape};
use super::{Making, Operands, Slices, Stream};
use crate::Result;
use crate::block::Block;
use crate::collective::{CollectiveOp, Upstream};

impl Stream {
    /// Has `queue` queue a host function that works on the operands' contents, at the regions it is given.
    /// It is also given what those contents were made from.
    #[track_caller]
    fn on_host(
        &self,
        operands: &impl Operands,
        op: Option<&Arc<CollectiveOp>>,
        queue: impl FnOnce(&dyn Device, RawStream, Vec<Region>, Upstream) -> clearway_driver::Result<()>,
    ) -> Result<()> {
        let mut buffers = Vec::new();
        operands.declare(&mut buffers);
        buffers.iter().try_for_each(|access| self.check_local(access))?;
        let driver = self.device().driver();
        let copied = if driver.info().host_accessible { &[] } else { &buffers[..] };
        let call = op.map_or(Call::here("run"), |op| op.call());
        if !copied.is_empty() {
            self.device().pinned_allocator().0.wait_for_copies(self.queue().id, call)?;
        }
        let stage = |access: &Access<'_>| Block::pinned(self.device(), access.block.bytes);
        let staging = copied.iter().map(stage).collect::<Result<Vec<_>>>()?;
        let region = |(at, access): (usize, &Access<'_>)| {
            (staging.get(at).unwrap_or(access.block).address, access.len)
        };
        let regions = buffers.iter().enumerate().map(region).collect();
        let pairs = || copied.iter().zip(&staging).filter(|(access, _)| access.block.bytes > 0);
        let staged = staging.iter().map(|block| Access { block, writes: true, len: 0 });
        let accesses: Vec<_> = buffers.iter().copied().chain(staged).collect();
        // A capture's closure outlives the contents of the moment.
        let inputs = buffers.iter().filter(|_| !self.is_capturing()).map(|access| access.block);
        // SAFETY: `self` holds the stream open. `submit` keeps the buffers and the staging blocks valid
        // and free of conflicting work until these copies have ended.
        let enqueue = |handle| unsafe {
            let origin = self.origin_of(inputs);
            driver.call(|device| {
                for (Access { block, .. }, staged) in pairs() {
                    device.copy(handle, Transfer::ToHost, staged.address, block.address, block.bytes)?;
                }
                queue(device, handle, regions, origin)?;
                for (Access { block, .. }, staged) in pairs().filter(|(access, _)| access.writes) {
                    device.copy(handle, Transfer::ToDevice, block.address, staged.address, block.bytes)?;
                }
                Ok(())
            })
        };
        self.submit(call, &accesses, Making::by(op.map(|op| &**op)), |handle| match op {
            Some(op) => op.queue(self.queue(), || Ok(enqueue(handle)?)),
            None => Ok(enqueue(handle)?),
        })
    }

    /// Queues a closure that runs on the host, on the contents of the buffers that it declares.
    ///
    /// ```
    /// # let stream = clearway::Device::open(0)?.new_stream()?;
    /// let a = stream.upload(&[1.0f32, 2.0, 3.0])?;
    /// let mut b = stream.zeros::<f32>(3)?;
    /// stream.run((&a, &mut b), |(a, b)| b.iter_mut().zip(a).for_each(|(b, a)| *b = a * 2.0))?;
    /// assert_eq!(stream.download(&b)?, [2.0, 4.0, 6.0]);
    /// # Ok::<(), clearway::Error>(())
    /// ```
    ///
    /// On a host device the slices are the buffers themselves. On a GPU they are copies in pinned
    /// memory, made before and after the closure, for which it waits as [`Self::upload`] does. Later work on the stream waits for the closure, so
    /// it must not wait for that work. Clearway calls that reach the driver fail inside it, though it
    /// may drop buffers. If it panics, the device [fails](crate::Error::DeviceFailed).
    ///
    /// If one of the buffers holds the result of work that has failed, such as a collective's, the closure is
    /// dropped without running, and the failure passes to the buffers declared with `&mut`.
    #[track_caller]
    pub fn run<O: Operands>(
        &self,
        operands: O,
        work: impl for<'a> FnOnce(Slices<'a, O>) + Send + 'static,
    ) -> Result<()> {
        self.check_eager("hold a closure that runs only once, unlike run_repeating's")?;
        // SAFETY: the stream is open and is not capturing. `on_host` queues the function so that no
        // conflicting work runs beside it, and the operands' borrows keep them from overlapping.
        self.on_host(&operands, None, |device, handle, regions, origin| unsafe {
            let work = once::<O::Shape>(regions, work);
            device.launch_host_function(handle, Box::new(move || _ = origin.failure().is_none().then(work)))
        })
    }

    /// Like [`Self::run`], for a closure that carries out a collective.
    pub(crate) fn run_part<O: Operands>(
        &self,
        op: &Arc<CollectiveOp>,
        operands: O,
        work: impl for<'a> FnOnce(Slices<'a, O>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let running = op.clone();
        // SAFETY: as in `run`. An operation is never made for a capture's stream.
        self.on_host(&operands, Some(op), |device, handle, regions, _| unsafe {
            let work = once::<O::Shape>(regions, move |slices| running.finish(work(slices)));
            device.launch_host_function(handle, work)
        })
    }

    /// Like [`Self::run`], but a [capture](crate::Device::capture) can hold it, and runs it on each launch.
    #[track_caller]
    pub fn run_repeating<O: Operands>(
        &self,
        operands: O,
        work: impl for<'a> Fn(Slices<'a, O>) + Send + Sync + 'static,
    ) -> Result<()> {
        // SAFETY: as in `run`. A capture cannot end during `submit`, and its launches never overlap.
        self.on_host(&operands, None, |device, handle, regions, origin| unsafe {
            let work = repeating::<O::Shape>(regions, work);
            let unless_failed = Arc::new(move || _ = origin.failure().is_none().then(&*work));
            device.launch_repeating_host_function(handle, unless_failed)
        })
    }
}

/// # Safety
/// The regions are the operands' in the order of their declaration, in host memory. Until `'a` ends,
/// nothing else writes any of them or reads one that is declared as written.
pub(super) unsafe fn slices<'a, S: Shape>(regions: &[Region]) -> S::Slices<'a> {
    let mut regions = regions.iter().copied();
    // SAFETY: as the caller says.
    unsafe { S::slices(&mut || regions.next().unwrap_or_default()) }
}

/// # Safety
/// What [`slices`] needs holds while the result runs.
unsafe fn once<S: Shape>(
    regions: Vec<Region>,
    work: impl for<'a> FnOnce(S::Slices<'a>) + Send + 'static,
) -> clearway_driver::HostFunction {
    // SAFETY: as the caller says. `work` accepts any lifetime, so it cannot keep the slices.
    Box::new(move || work(unsafe { slices::<S>(&regions) }))
}

/// # Safety
/// What [`slices`] needs holds whenever the result runs.
unsafe fn repeating<S: Shape>(
    regions: Vec<Region>,
    work: impl for<'a> Fn(S::Slices<'a>) + Send + Sync + 'static,
) -> clearway_driver::RepeatingHostFunction {
    // SAFETY: as the caller says. `work` accepts any lifetime, so it cannot keep the slices.
    Arc::new(move || work(unsafe { slices::<S>(&regions) }))
}
