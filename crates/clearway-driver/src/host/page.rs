//! Physical memory, and how processes share it without moving it.
//!
//! A page is a range of its creator's file. An exported descriptor is that file opened anew, positioned
//! at the page. The exporter, each descriptor and each importer hold a claim on the range, which the
//! kernel ends even if its process is killed. A page that is dropped while nobody else has a claim
//! gives the RAM back.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::invalid;
use super::os::{self, SparseFile};
use super::status::Status;
use crate::{Error, ErrorKind, Result};

/// How the name of each device's file begins.
pub(super) const FILE_PREFIX: &str = "clearway-host-";

/// It is dropped when its handle and its last mapping are gone.
pub(super) struct Page {
    pub(super) owner: Arc<Status>,
    pub(super) file: Arc<SparseFile>,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    /// What it takes from the device's capacity, or `None` if it was imported.
    charge: Option<u64>,
    /// Whether `file` has a claim on it, as it does once the page is shared.
    claimed: AtomicBool,
}

impl Page {
    /// Takes over a new range of a file, and what was charged for it.
    pub(super) fn new(
        owner: Arc<Status>,
        file: Arc<SparseFile>,
        offset: u64,
        bytes: u64,
        charge: u64,
    ) -> Self {
        Self { owner, file, offset, bytes, charge: Some(charge), claimed: false.into() }
    }

    pub(super) fn export(&self, call: &'static str) -> Result<OwnedFd> {
        if self.charge.is_none() {
            return Err(invalid(call, "the page was imported. Pass on the descriptor that it came from"));
        }
        let export = || {
            self.file.claim(self.offset, self.bytes)?;
            self.claimed.store(true, Ordering::Relaxed);
            let file = SparseFile::reopen(self.file.as_fd())?;
            file.claim(self.offset, self.bytes)?;
            file.into_descriptor_at(self.offset)
        };
        export().map_err(|error| no_file(call, &error))
    }

    pub(super) fn import(
        call: &'static str,
        owner: Arc<Status>,
        descriptor: BorrowedFd<'_>,
        bytes: u64,
    ) -> Result<Self> {
        let Some((file, offset, exported)) =
            open_export(descriptor).map_err(|error| no_file(call, &error))?
        else {
            let message = "the descriptor names no page of a host device. Pass one from `export_page`, \
                           and neither read nor seek it";
            return Err(invalid(call, message));
        };
        if bytes != exported {
            return Err(invalid(
                call,
                format!("the page has {exported} bytes, not {bytes}. Import it whole"),
            ));
        }
        file.claim(offset, bytes).map_err(|error| no_file(call, &error))?;
        owner.counters().live_imports += 1;
        Ok(Self { owner, file: Arc::new(file), offset, bytes, charge: None, claimed: true.into() })
    }

    /// Ends our claim, and tells whether there is no other. In this order, of two holders that leave at
    /// once, at least one finds itself the last.
    fn leave(&mut self) -> io::Result<bool> {
        if !*self.claimed.get_mut() {
            return Ok(true);
        }
        self.file.unclaim(self.offset, self.bytes)?;
        Ok(self.file.other_claim(self.offset)?.is_none())
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // If either fails, the RAM goes back with the whole file instead.
        if self.leave().unwrap_or(false) {
            let _ = self.file.discard(self.offset, self.bytes);
        }
        match self.charge {
            Some(charge) => self.owner.counters().bytes_in_use -= charge,
            None => self.owner.counters().live_imports -= 1,
        }
    }
}

/// The file, offset and size of the page that a descriptor names, if it names one.
fn open_export(descriptor: BorrowedFd<'_>) -> io::Result<Option<(SparseFile, u64, u64)>> {
    let Some(offset) = os::position_in_sparse_file(descriptor, FILE_PREFIX)? else { return Ok(None) };
    let file = SparseFile::reopen(descriptor)?;
    Ok(file.other_claim(offset)?.map(|bytes| (file, offset, bytes)))
}

fn no_file(call: &'static str, error: &io::Error) -> Error {
    let message = format!(
        "the page could get no file: {error}. Share fewer or raise `ulimit -n`, and check that /proc is mounted"
    );
    Error::new(ErrorKind::Other, call, message)
}
