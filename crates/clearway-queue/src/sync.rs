//! Locks, atomics and threads, from one place so that loom can replace them.
//!
//! Every lock has a [`Rank`], and a thread takes locks in rising order only. Debug builds check
//! that, and check that no driver call is made under any of them.

use std::ops::{Deref, DerefMut};
use std::sync::{PoisonError, TryLockError};
use std::time::Duration;

#[cfg(loom)]
use loom::{sync as imp, thread, thread_local};
#[cfg(not(loom))]
use std::{sync as imp, thread};

pub use imp::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

/// A lock's place in the order in which a thread may take them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// A device's pages and accounts.
    Store,
    /// One stream's heaps. A thread that holds the store may hold several.
    Cache,
    /// A list or a cell, under which no other lock is taken but those below.
    Leaf,
    /// One of the checker's records.
    Notes,
    /// The failures among one stream's collectives.
    Failures,
    /// A device's spare events.
    Events,
}

thread_local! {
    // Loom's form of this macro takes no `const` block.
    #[allow(clippy::missing_const_for_thread_local)]
    static HELD: std::cell::Cell<[u32; 6]> = std::cell::Cell::new([0; 6]);
}

#[inline(always)]
fn note_lock(rank: Rank, change: i32) {
    if cfg!(debug_assertions) {
        let _ = HELD.try_with(|cell| {
            let mut held = cell.get();
            let may_repeat = rank == Rank::Cache && held[Rank::Store as usize] > 0;
            let first_forbidden = rank as usize + usize::from(may_repeat);
            assert!(change < 0 || held[first_forbidden..].iter().all(|&n| n == 0), "{rank:?} after {held:?}");
            held[rank as usize] = held[rank as usize].wrapping_add_signed(change);
            cell.set(held);
        });
    }
}

/// Checks, in debug builds, that this thread may call the driver.
#[inline(always)]
pub fn assert_no_lock_held() {
    if cfg!(debug_assertions) {
        let _ = HELD.try_with(|held| assert_eq!(held.get(), [0; 6], "a driver call under a lock"));
    }
}

/// A ranked lock. No user code runs under one, so poisoning is ignored.
#[derive(Debug)]
pub struct Mutex<T> {
    inner: imp::Mutex<T>,
    rank: Rank,
}

/// A guard that keeps its lock's rank noted.
#[derive(Debug)]
pub struct Ranked<G> {
    inner: G,
    held: Held,
}

/// The guard of a [`Mutex`].
pub type Guard<'a, T> = Ranked<imp::MutexGuard<'a, T>>;

#[derive(Debug)]
struct Held(Rank);

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        note_lock(self.0, -1);
    }
}

impl<T> Mutex<T> {
    /// An unlocked one.
    pub fn new(rank: Rank, value: T) -> Self {
        Self { inner: imp::Mutex::new(value), rank }
    }

    /// Blocks until it is taken.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        note_lock(self.rank, 1);
        Guard { inner: self.inner.lock().unwrap_or_else(PoisonError::into_inner), held: Held(self.rank) }
    }

    /// The value, which nobody else can reach.
    #[inline(always)]
    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A lock of [`Rank::Notes`]. It can be a static, so loom does not see it, and nothing that loom does
/// see is used under one.
#[derive(Debug, Default)]
pub struct RecordLock<T>(std::sync::Mutex<T>);

impl<T> RecordLock<T> {
    /// An unlocked one.
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    /// Blocks until it is taken.
    #[inline]
    pub fn lock(&self) -> impl DerefMut<Target = T> {
        note_lock(Rank::Notes, 1);
        Ranked { inner: self.0.lock().unwrap_or_else(PoisonError::into_inner), held: Held(Rank::Notes) }
    }

    /// `None` if someone holds it.
    pub fn try_lock(&self) -> Option<impl DerefMut<Target = T>> {
        self.0.try_lock().ok()
    }
}

/// A ranked lock that is held only briefly, and mostly by one thread.
///
/// It is unlocked with a plain store and wakes nobody, which spares a cache hit and a free a third of
/// their time. So a thread that finds it taken spins for a moment, and then sleeps between tries.
#[cfg(not(loom))]
#[derive(Debug)]
pub struct BriefMutex<T> {
    inner: spin::mutex::SpinMutex<T>,
    rank: Rank,
}

/// An ordinary lock, which loom can see.
#[cfg(loom)]
pub type BriefMutex<T> = Mutex<T>;

#[cfg(not(loom))]
impl<T> BriefMutex<T> {
    /// An unlocked one.
    pub fn new(rank: Rank, value: T) -> Self {
        Self { inner: spin::mutex::SpinMutex::new(value), rank }
    }

    /// Blocks until it is taken.
    #[inline(always)]
    pub fn lock(&self) -> impl DerefMut<Target = T> {
        note_lock(self.rank, 1);
        Ranked { inner: self.inner.try_lock().unwrap_or_else(|| self.contend()), held: Held(self.rank) }
    }

    #[cold]
    #[inline(never)]
    fn contend(&self) -> spin::mutex::SpinMutexGuard<'_, T> {
        let mut pause = Duration::from_micros(10);
        loop {
            for _ in 0..200 {
                if let Some(guard) = (!self.inner.is_locked()).then(|| self.inner.try_lock()).flatten() {
                    return guard;
                }
                std::hint::spin_loop();
            }
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_micros(500));
        }
    }
}

impl<G: Deref> Deref for Ranked<G> {
    type Target = G::Target;

    #[inline(always)]
    fn deref(&self) -> &G::Target {
        &self.inner
    }
}

impl<G: DerefMut> DerefMut for Ranked<G> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.inner
    }
}

/// A condition variable for a [`Mutex`].
#[derive(Debug, Default)]
pub struct Condvar(imp::Condvar);

impl Condvar {
    /// Wakes all who wait.
    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    /// Unlocks, and blocks until woken.
    pub fn wait<'a, T>(&self, Guard { inner, held }: Guard<'a, T>) -> Guard<'a, T> {
        Guard { inner: self.0.wait(inner).unwrap_or_else(PoisonError::into_inner), held }
    }

    /// Likewise, for at most `timeout`.
    pub fn wait_timeout<'a, T>(&self, guard: Guard<'a, T>, timeout: Duration) -> Guard<'a, T> {
        let Guard { inner, held } = guard;
        Guard { inner: self.0.wait_timeout(inner, timeout).unwrap_or_else(PoisonError::into_inner).0, held }
    }
}

/// A lock under which driver calls are allowed. Allocating, freeing and reading statistics never
/// wait for a call that is made under one.
#[derive(Debug)]
pub struct DriverLock<T>(imp::RwLock<T>);

impl<T> DriverLock<T> {
    /// An unlocked one.
    pub fn new(value: T) -> Self {
        Self(imp::RwLock::new(value))
    }

    /// Blocks until it is shared.
    pub fn read(&self) -> impl Deref<Target = T> {
        assert_no_lock_held();
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Blocks until it is held alone.
    pub fn write(&self) -> imp::RwLockWriteGuard<'_, T> {
        assert_no_lock_held();
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if someone holds it.
    pub fn try_write(&self) -> Option<imp::RwLockWriteGuard<'_, T>> {
        match self.0.try_write() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// Starts a thread that nobody joins.
pub fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let builder = thread::Builder::new().name(name);
    #[cfg(loom)]
    let builder = builder.stack_size(1 << 17);
    builder.spawn(work).map(drop)
}

/// Sleeps between polls, a little longer each time.
#[derive(Debug)]
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self::new()
    }
}

impl Backoff {
    /// The longest sleep.
    pub const LONGEST: Duration = Duration::from_millis(2);

    /// One that starts with the shortest sleep.
    pub fn new() -> Self {
        Self(Duration::from_micros(50))
    }

    /// Sleeps once.
    pub fn sleep(&mut self) {
        assert_no_lock_held();
        #[cfg(loom)]
        thread::yield_now();
        #[cfg(not(loom))]
        thread::sleep(self.0);
        self.0 = (self.0 * 2).min(Self::LONGEST);
    }
}

#[cfg(all(test, not(loom), target_os = "linux"))]
mod tests {
    use super::*;

    /// A holder that sleeps is one that has lost its core.
    #[test]
    fn a_thread_that_finds_a_brief_lock_taken_gives_up_its_core() {
        let (lock, held_for) = (BriefMutex::new(Rank::Cache, ()), Duration::from_millis(400));
        let (guard, (begun, has_begun)) = (lock.lock(), std::sync::mpsc::channel());
        thread::scope(|scope| {
            let waiter = scope.spawn(|| {
                begun.send(()).unwrap();
                drop(lock.lock());
                let switches = std::fs::read_to_string("/proc/thread-self/status").unwrap();
                let switches =
                    switches.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
                switches.unwrap().trim().parse::<u64>().unwrap()
            });
            has_begun.recv().unwrap();
            thread::sleep(held_for);
            drop(guard);
            assert!(waiter.join().unwrap() >= 5);
        });
    }
}
