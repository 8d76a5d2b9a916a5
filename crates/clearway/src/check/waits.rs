//! The count of host waits, and the strict setting that forbids those for a whole device.

use std::cell::Cell;
use std::time::Duration;

use clearway_queue::sync::RecordLock;
use clearway_queue::{Call, Driver, WaitKind};
use hashbrown::HashMap;

use super::{Monitor, WaitTotal};

/// The calls of one name in which a vendor library could wait for the whole device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LibraryWait {
    /// The call, by the vendor's name for it, such as `cublasCreate`.
    pub call: &'static str,
    /// How often it has begun.
    pub count: u64,
    /// How long those that have ended took.
    pub total: Duration,
}

/// One runtime's waits, by call site and device.
#[derive(Default)]
pub(crate) struct WaitTable(RecordLock<HashMap<(Call, WaitKind, usize), Row>>);

struct Row {
    ended: WaitTotal,
    /// It is kept only for a library's calls, which may never end.
    begun: u64,
    /// How many rows there were before it.
    place: usize,
}

impl WaitTable {
    fn change(&self, driver: &Driver, kind: WaitKind, call: Call, change: impl FnOnce(&mut Row)) {
        let mut rows = self.0.lock();
        let place = rows.len();
        change(rows.entry((call, kind, driver.info().ordinal)).or_insert_with(|| {
            let (Call { name: call, site }, device) = (call, driver.name.clone());
            let [total, longest] = [Duration::ZERO; 2];
            Row { ended: WaitTotal { kind, call, site, device, count: 0, total, longest }, begun: 0, place }
        }));
    }

    pub(crate) fn begin(&self, driver: &Driver, kind: WaitKind, call: Call) {
        if kind == WaitKind::Library {
            self.change(driver, kind, call, |row| row.begun += 1);
        }
    }

    pub(crate) fn end(&self, driver: &Driver, kind: WaitKind, call: Call, length: Duration) {
        self.change(driver, kind, call, |Row { ended, .. }| {
            (ended.count, ended.total) = (ended.count + 1, ended.total + length);
            ended.longest = ended.longest.max(length);
        });
    }

    /// Those that have ended, with the longest total first.
    pub(super) fn by_site(&self) -> Vec<WaitTotal> {
        let rows = self.0.lock();
        let mut waits: Vec<_> =
            rows.values().map(|row| row.ended.clone()).filter(|wait| wait.count > 0).collect();
        waits.sort_by_key(|wait| std::cmp::Reverse(wait.total));
        waits
    }

    /// Those of one device's libraries, by name, in the order of first use.
    pub(crate) fn of_libraries(&self, device: &str) -> Vec<LibraryWait> {
        let (rows, mut waits) = (self.0.lock(), Vec::<LibraryWait>::new());
        let mut rows: Vec<_> =
            rows.values().filter(|row| row.begun > 0 && row.ended.device == device).collect();
        rows.sort_by_key(|row| row.place);
        for &Row { ended: WaitTotal { call, total, .. }, begun: count, .. } in rows {
            match waits.iter_mut().find(|wait| wait.call == call) {
                Some(wait) => (wait.count, wait.total) = (wait.count + count, wait.total + total),
                None => waits.push(LibraryWait { call, count, total }),
            }
        }
        waits
    }
}

thread_local!(static MAY_WAIT_FOR_DEVICE: Cell<bool> = const { Cell::new(false) });

/// Runs `work`, in which this thread may wait for a whole device although the runtime is
/// [strict](crate::Builder::strict). It is for set-up, such as a library's first call.
pub fn allow_device_waits<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            MAY_WAIT_FOR_DEVICE.set(self.0);
        }
    }
    let _restore = Restore(MAY_WAIT_FOR_DEVICE.replace(true));
    work()
}

impl Monitor {
    pub(crate) fn forbids_device_waits(&self) -> bool {
        self.settings.is_strict && !MAY_WAIT_FOR_DEVICE.get()
    }
}
