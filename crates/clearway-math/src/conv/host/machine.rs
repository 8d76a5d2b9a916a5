//! The threads that run a convolution, and the memory that they share.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::kernels::Kernels;
use crate::blas::pool;

/// The elements of a cache line, which is also the longest vector.
pub(super) const LINE: usize = 16;

/// The kernels to use, and the number of threads to plan for.
#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub kernels: &'static Kernels,
    pub threads: usize,
}

impl Machine {
    /// This processor, with the threads of host products.
    pub(super) fn this() -> Self {
        Self {
            kernels: Kernels::fastest(),
            threads: pool().map_or(1, rayon::ThreadPool::current_num_threads),
        }
    }

    /// Does each task once, on this thread or one of the pool's. `work` is also given a number below
    /// `threads`, which no other thread has meanwhile.
    pub(super) fn for_each<T>(self, tasks: impl Iterator<Item = T> + Send, work: impl Fn(usize, T) + Sync) {
        let threads = self.threads.min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        on_threads(threads, &|thread| std::iter::from_fn(next).for_each(|task| work(thread, task)));
    }
}

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// Work that the pool's threads may join until it is withdrawn. Each holds the lock while it helps.
struct OpenWork {
    work: RwLock<Option<Work<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl OpenWork {
    fn join(&self, thread: usize) {
        if let Ok(open) = self.work.try_read()
            && let Some(work) = *open
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(thread)))
        {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

/// Runs `work` here, and on those of the pool's threads that come free meanwhile. A scope would wait for
/// the others too, and so for whatever another device has them doing.
fn on_threads(count: usize, work: Work<'_>) {
    let Some(pool) = (count > 1).then(pool).flatten() else { return work(0) };
    // SAFETY: it is used only under its lock, and is withdrawn before this returns or unwinds.
    let lasting = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
    let shared = Arc::new(OpenWork { work: RwLock::new(Some(lasting)), panic: Mutex::default() });
    let own = catch_unwind(AssertUnwindSafe(|| {
        for (thread, shared) in (1..count).map(|thread| (thread, shared.clone())) {
            pool.spawn(move || shared.join(thread));
        }
        work(0);
    }));
    *shared.work.write().unwrap_or_else(PoisonError::into_inner) = None;
    if let Some(panic) = own.err().or(shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take()) {
        resume_unwind(panic);
    }
}

/// The start of some elements that several threads use, each in a part of its own.
#[derive(Clone, Copy)]
pub(super) struct SharedSlice(pub *mut f32);

// SAFETY: it is only an address. Each use of it is unsafe, and says why it does not race.
unsafe impl Send for SharedSlice {}
// SAFETY: as above.
unsafe impl Sync for SharedSlice {}

impl SharedSlice {
    pub(super) fn at(self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }

    pub(super) fn offset(self, offset: isize) -> *mut f32 {
        self.0.wrapping_offset(offset)
    }
}

/// Lays out a workspace, so that its size and the places in it come from the same sums.
#[derive(Default)]
pub(super) struct Arena {
    pub elements: usize,
}

impl Arena {
    /// The offset of a new part, which starts a cache line.
    pub(super) fn take(&mut self, elements: usize) -> usize {
        let start = self.elements;
        self.elements += elements.next_multiple_of(LINE);
        start
    }
}

/// The start and the length of each piece, when `whole` is cut into pieces of `size`.
pub(super) fn pieces(whole: usize, size: usize) -> impl Iterator<Item = (usize, usize)> + Clone + Send {
    (0..whole).step_by(size).map(move |start| (start, size.min(whole - start)))
}
