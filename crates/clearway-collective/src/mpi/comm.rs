//! An MPI communicator, used only through calls that can be given up.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, mpsc};

use clearway::Error;
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use super::library::{self, check};
use crate::fault::{Fault, Roster, Watch};
use crate::lock;

pub(super) struct Comm {
    raw: MPI_Comm,
    /// Whether MPI may still be working on a request that was given up. It is then never freed.
    pub is_abandoned: bool,
}

// SAFETY: MPI runs at MPI_THREAD_MULTIPLE, where any thread may use a handle.
unsafe impl Send for Comm {}

/// The requests that were given up, and that MPI may still be working on.
static GIVEN_UP: Mutex<Vec<Open>> = Mutex::new(Vec::new());

/// A request that has not been seen to end.
struct Open {
    raw: MPI_Request,
    _memory: Arc<dyn Send + Sync>,
}

// SAFETY: as for `Comm`.
unsafe impl Send for Open {}

impl Open {
    fn has_ended(&mut self) -> Result<bool, Fault> {
        let mut has_ended = 0;
        // SAFETY: the request is live until this says that it has ended, and is then dropped.
        check("MPI_Test", unsafe { ffi::MPI_Test(&mut self.raw, &mut has_ended, ffi::RSMPI_STATUS_IGNORE) })?;
        Ok(has_ended != 0)
    }
}

/// Frees the memory of the requests that were given up, and have ended since. MPI is open.
pub(super) fn sweep() {
    let mut given_up = std::mem::take(&mut *lock(&GIVEN_UP));
    given_up.retain_mut(|open| !open.has_ended().unwrap_or(false));
    lock(&GIVEN_UP).append(&mut given_up);
}

/// A call that MPI is working on. It lives only while MPI is held open, and dropping it gives the call up.
pub(super) struct Request {
    open: Option<Open>,
    can_cancel: bool,
}

impl Request {
    /// # Safety
    /// `begin` is a non-blocking call of that name, which is given the place for its request. What it uses stays
    /// valid for as long as `memory` lives.
    pub(super) unsafe fn begin(
        call: &str,
        memory: Arc<dyn Send + Sync>,
        begin: impl FnOnce(*mut MPI_Request) -> c_int,
    ) -> Result<Self, Fault> {
        // SAFETY: MPI's constants never change.
        let mut raw = unsafe { ffi::RSMPI_REQUEST_NULL };
        check(call, begin(&mut raw))?;
        Ok(Self { open: Some(Open { raw, _memory: memory }), can_cancel: call == "MPI_Irecv" })
    }

    pub(super) fn has_ended(&mut self) -> Result<bool, Fault> {
        if self.open.as_mut().map_or(Ok(true), Open::has_ended)? {
            self.open = None;
        }
        Ok(self.open.is_none())
    }

    pub(super) fn wait(mut self, watch: Watch<'_>) -> Result<(), Fault> {
        watch.until(|| self.has_ended())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let Some(mut open) = self.open.take() else { return };
        if self.can_cancel {
            // SAFETY: it is a live receive. The call only marks it, and a later test sees it end.
            unsafe { ffi::MPI_Cancel(&mut open.raw) };
        }
        lock(&GIVEN_UP).push(open);
        sweep();
    }
}

impl Comm {
    fn new(raw: MPI_Comm) -> Result<Self, Fault> {
        // SAFETY: the communicator is live.
        check("MPI_Comm_set_errhandler", unsafe {
            ffi::MPI_Comm_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN)
        })?;
        Ok(Self { raw, is_abandoned: false })
    }

    pub(super) fn raw(&self) -> MPI_Comm {
        self.raw
    }

    /// A copy of the world, so that our messages never meet the program's. It **blocks** until all ranks ask.
    pub(super) fn world(roster: &Roster, watch: Watch<'_>) -> Result<Self, Fault> {
        library::start(roster.timeout, watch)?;
        let (_open, mut rank, mut size) = (library::enter()?, 0, 0);
        // SAFETY: MPI is open, and these write locals. The new handle's place is freed only once it is written.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            check("MPI_Comm_rank", ffi::MPI_Comm_rank(world, &mut rank))?;
            check("MPI_Comm_size", ffi::MPI_Comm_size(world, &mut size))?;
            if (rank as usize, size as usize) != (roster.rank, roster.size()) {
                return Err(Fault::Failed(Error::InvalidArgument(format!(
                    "the variables make this rank {} of {}, but MPI makes it {rank} of {size}: start the job with \
                     the mpirun of the MPI that it was built with, and unset RANK and WORLD_SIZE",
                    roster.rank,
                    roster.size()
                ))));
            }
            let copy = Box::into_raw(Box::new(ffi::RSMPI_COMM_NULL));
            let request = Request::begin("MPI_Comm_idup", Arc::new(()), |request| {
                ffi::MPI_Comm_idup(world, copy, request)
            });
            request.and_then(|request| request.wait(watch)).inspect_err(|_| library::note_failure())?;
            Self::new(*Box::from_raw(copy))
        }
    }

    /// MPI has only a blocking form of this, so a thread makes it, and is left behind if it does not return.
    pub(super) fn split(&mut self, color: c_int, key: c_int, watch: Watch<'_>) -> Result<Self, Fault> {
        let (parent, (sender, receiver)) = (Self { raw: self.raw, is_abandoned: true }, mpsc::channel());
        let split = move || {
            let (_open, mut child) = (library::enter()?, parent.raw());
            // SAFETY: the parent is not freed unless this has returned, and it writes a local.
            check("MPI_Comm_split", unsafe { ffi::MPI_Comm_split(parent.raw(), color, key, &mut child) })?;
            Self::new(child)
        };
        std::thread::Builder::new().spawn(move || _ = sender.send(split())).map_err(crate::no_thread)?;
        loop {
            let left = watch.left(Vec::new).inspect_err(|_| self.abandon())?;
            if let Ok(child) = receiver.recv_timeout(left.min(std::time::Duration::from_millis(50))) {
                return child;
            }
        }
    }

    pub(super) fn abandon(&mut self) {
        self.is_abandoned = true;
        library::note_failure();
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if let (false, Ok(_open)) = (self.is_abandoned, library::enter()) {
            // SAFETY: it is ours, and idle. The call only marks it for release, and waits for no other rank.
            unsafe { ffi::MPI_Comm_free(&mut self.raw) };
        }
    }
}
