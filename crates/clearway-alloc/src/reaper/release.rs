//! Giving back all that is due in one round, with adjacent mappings in one call and the largest pieces first.
//!
//! A free waits for the device, and an unmap may. On a device that is never idle each would wait anew, so once one
//! is seen to block, the rest are made at the same time, and share its wait.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{OnceLock, PoisonError};
use std::time::{Duration, Instant};

use clearway_driver::Device;
use clearway_heap::{Address, Range, length};

use super::survive;
use crate::pages::{Batch, Handle, Mapping, Page, PageId, State};
use crate::store::Store;
use crate::{Action, Allocator, Error, Notice, Result};

/// A call that takes this long is taken to be waiting for the device.
const BLOCKS_AFTER: Duration = Duration::from_millis(5);
const MOST_THREADS: usize = 1024;
const STACK_BYTES: usize = 512 << 10;

enum Job {
    /// Unmaps adjacent mappings, and releases each page that is left with none. It has the observer's notices.
    Unmap(Range, Vec<Notice>),
    /// Releases a segment, or a page that has no mapping.
    Release(PageId),
}

/// Returns whether anything was due, and nothing had to be put off.
pub(super) fn release_what_is_due(allocator: &Allocator) -> Result<bool> {
    let store = allocator.store.lock();
    let mut fences = store.pages.open_fences(|batch| batch.parking.is_to_release && !batch.is_due());
    fences.extend(store.pages.mappings().closed().iter().map(|(fence, _)| fence.clone()));
    drop(store);
    allocator.poll(&fences, Duration::ZERO)?;
    let defers_frees = allocator.reaper.defers_frees(&allocator.queues.driver);
    let may_go = |batch: &Batch| batch.is_due() && !(defers_frees && batch.is_plain);
    let is_due = |store: &Store| {
        let is_closed = store.pages.mappings().closed().iter().any(|(fence, _)| fence.known_passed());
        is_closed || store.pages.batches().any(|(_, batch)| may_go(batch))
    };
    if !is_due(&allocator.store.lock()) {
        return Ok(false);
    }
    let (mappings, Some(pass)) = (allocator.mappings.read(), allocator.queues.pass_to_release()) else {
        return Ok(false);
    };
    let (batches, jobs) = {
        let store = &mut *allocator.store.lock();
        let batches = store.pages.begin_release(may_go);
        let jobs =
            plan(allocator, store, batches.iter().flat_map(|(_, pages)| pages.iter().copied()).collect());
        (batches, jobs)
    };
    let (error, gone) = (OnceLock::new(), std::sync::Mutex::new(Vec::new()));
    let round = Round { allocator, gone: &gone };
    allocator.reaper.state.lock().busy_since = Some(Instant::now());
    let has_deferred = AtomicBool::new(false);
    share_waits(jobs, |job| match round.is_deferred(&job) {
        true => has_deferred.store(true, Ordering::Relaxed),
        false => _ = round.run(job).map_err(|refusal| error.set(refusal)),
    });
    allocator.reaper.state.lock().busy_since = None;
    allocator.store.lock().pages.end_release(batches);
    drop((pass, mappings));
    gone.into_inner()
        .unwrap_or_else(PoisonError::into_inner)
        .into_iter()
        .for_each(|page| survive(|| drop(page)));
    error.into_inner().map_or(Ok(!has_deferred.into_inner()), Err)
}

fn plan(allocator: &Allocator, store: &mut Store, pages: Vec<PageId>) -> Vec<Job> {
    let (mapped, whole): (Vec<_>, Vec<_>) = pages
        .into_iter()
        .partition(|&id| store.pages[id].is_mapped() && !store.pages[id].addresses.is_empty());
    let closed = store.pages.mappings().closed().iter().filter(|(fence, _)| fence.known_passed());
    let of_pages = mapped.iter().flat_map(|&id| &store.pages[id].addresses);
    let mut addresses: Vec<Address> =
        closed.flat_map(|(_, addresses)| addresses).chain(of_pages).copied().collect();
    addresses.sort_unstable();
    addresses.dedup();
    let (mut jobs, joins) = (Vec::new(), allocator.queues.driver.unmaps_runs());
    for (at, mapping) in addresses.into_iter().filter_map(|at| Some((at, store.pages.mappings().get(at)?))) {
        store.layout.retire(at, mapping);
        let notice = mapping.is_announced.then(|| store.pages.notice(mapping.page, at, false));
        match jobs.last_mut() {
            Some(Job::Unmap(run, notices)) if joins && run.end == at => {
                run.end += mapping.bytes;
                notices.extend(notice);
            }
            _ => jobs.push(Job::Unmap(at..at + mapping.bytes, notice.into_iter().collect())),
        }
    }
    jobs.extend(whole.into_iter().map(Job::Release));
    jobs.sort_by_key(|job| match job {
        Job::Unmap(run, _) => Reverse(length(run)),
        Job::Release(page) => Reverse(store.pages[*page].bytes),
    });
    jobs
}

/// Runs the jobs in order on one thread, until one blocks. Then each of the rest gets a thread.
fn share_waits(jobs: Vec<Job>, run: impl Fn(Job) + Sync) {
    let (count, jobs) = (jobs.len(), std::sync::Mutex::new(jobs.into_iter()));
    let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || std::iter::from_fn(next).for_each(&run);
    if count < 2 || cfg!(loom) {
        return work();
    }
    std::thread::scope(|scope| {
        let (thread, (ended, has_ended)) =
            (|| std::thread::Builder::new().name("release".into()).stack_size(STACK_BYTES), mpsc::channel());
        let run = &run;
        let first = move || std::iter::from_fn(next).map(run).for_each(|()| _ = ended.send(()));
        let _ = thread().spawn_scoped(scope, first);
        let mut left = count;
        let is_blocked = loop {
            match has_ended.recv_timeout(BLOCKS_AFTER) {
                Ok(()) => left -= 1,
                Err(error) => break error == RecvTimeoutError::Timeout,
            }
        };
        // A thread that cannot be started leaves its jobs to the others.
        let more = if is_blocked { left.min(MOST_THREADS).saturating_sub(2) } else { 0 };
        let _ = (0..more).try_for_each(|_| thread().spawn_scoped(scope, work).map(drop));
        work();
    });
}

struct Round<'a> {
    allocator: &'a Allocator,
    /// The pages that have gone. One may hold the last handle to a source, whose destructor must find no lock held.
    gone: &'a std::sync::Mutex<Vec<Page>>,
}

impl Round<'_> {
    /// A collective may have been queued since the round began. The segment is then parked again.
    fn is_deferred(&self, job: &Job) -> bool {
        let Allocator { reaper, queues, store, .. } = self.allocator;
        matches!(job, Job::Release(page) if !store.lock().pages[*page].is_mapped())
            && reaper.defers_frees(&queues.driver)
    }

    fn run(&self, job: Job) -> Result<()> {
        let (run, notices) = match job {
            Job::Release(page) => return self.release(page),
            Job::Unmap(run, notices) => (run, notices),
        };
        // SAFETY: these are whole mappings of ours, which no heap can have again. They are closed, or are those of
        // pages that the reaper has claimed, and a fence has passed that was made after their last use.
        self.call(&notices, |device| unsafe { device.unmap(run.start, length(&run)) })?;
        let mut bare = Vec::new();
        let mut store = self.allocator.store.lock();
        while let Some((at, &Mapping { page, .. })) = store.pages.mappings().last_under(run.clone())
            && let Some(mapping) = store.pages.remove_mapping(page, at)
        {
            store.layout.vacate(at, &mapping);
            let page = &store.pages[mapping.page];
            bare.extend(
                (page.state == State::Releasing && page.addresses.is_empty()).then_some(mapping.page),
            );
        }
        drop(store);
        bare.into_iter().map(|page| self.release(page)).fold(Ok(()), Result::and)
    }

    fn release(&self, id: PageId) -> Result<()> {
        let store = self.allocator.store.lock();
        let (handle, bytes, pool) =
            (store.pages[id].handle, store.pages[id].bytes, store.pages[id].pool.clone());
        let notices: Vec<_> =
            store.pages[id].addresses.iter().map(|&at| store.pages.notice(id, at, false)).collect();
        drop(store);
        // SAFETY: the page is in no heap and the reaper has claimed it. Its fence has passed, so no queued work uses
        // it, but for work that the driver's free waits for. It keeps its source alive, and is forgotten below.
        self.call(&notices, |device| unsafe {
            match handle {
                Handle::Page(raw) => device.release_page(raw),
                Handle::Segment(address) => {
                    pool.free_segment(device, self.allocator.malloc.get(), address, bytes)
                }
            }
        })?;
        let page = self.allocator.store.lock().pages.remove(id);
        self.gone.lock().unwrap_or_else(PoisonError::into_inner).push(page);
        Ok(())
    }

    /// Tells the observer that ranges leave, and that they are back if the driver refuses.
    fn call(
        &self,
        notices: &[Notice],
        call: impl FnOnce(&dyn Device) -> clearway_driver::Result<()>,
    ) -> Result<()> {
        let Allocator { queues, reporter, reaper, store, .. } = self.allocator;
        if queues.driver.gate.is_stopped() {
            return Err(Error::system(
                "the process is ending, so its memory is left to the driver".to_owned(),
            ));
        }
        notices.iter().for_each(|notice| reporter.range(notice));
        let start = Instant::now();
        let outcome = queues.driver.call(call);
        store.lock().pages.accounts.note_release(start);
        reaper.state.lock().busy_since = Some(Instant::now());
        for notice in notices.iter().filter(|_| outcome.is_err()) {
            let action =
                if notice.action == Action::SegmentFree { Action::SegmentAlloc } else { Action::SegmentMap };
            reporter.range(&Notice { action, ..*notice });
        }
        Ok(outcome?)
    }
}
