//! The life of MPI in this process.
//!
//! Starting and finalizing it wait for every rank, with no deadline. So a thread of its own does both, and
//! callers wait for that thread.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, RwLock, RwLockReadGuard, mpsc};
use std::time::{Duration, Instant};

use clearway::Error;
use mpi::ffi;

use crate::fault::{Fault, Watch};
use crate::lock;

unsafe extern "C" {
    /// Like `atexit`, but the handler is told the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Whether MPI is still open. It is read for as long as a thread uses MPI.
static IS_OPEN: RwLock<bool> = RwLock::new(true);
/// Whether a request was given up, which MPI would wait for if it were finalized.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);
static STARTED: OnceLock<Result<(), Fault>> = OnceLock::new();
static KEEPER: Mutex<Option<Keeper>> = Mutex::new(None);

/// The way to the thread that starts and finalizes MPI.
struct Keeper {
    finalize: mpsc::Sender<()>,
    /// It is hung up when the thread has ended.
    ended: mpsc::Receiver<()>,
    timeout: Duration,
}

pub(super) fn check(call: &str, status: c_int) -> Result<(), Fault> {
    if status == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the text has room for MPI's longest.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut len) };
    let cause = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(Fault::Library(format!("{call} gave status {status}: {cause}. See what mpirun has printed")))
}

/// The right to call MPI, which keeps us from finalizing it.
pub(super) fn enter() -> Result<RwLockReadGuard<'static, bool>, Fault> {
    let is_open = IS_OPEN.try_read().ok().filter(|is_open| **is_open && !mpi::environment::is_finalized());
    is_open.ok_or_else(|| Fault::Library("MPI has been finalized. Wait for all collectives first".to_owned()))
}

pub(super) fn note_failure() {
    HAS_FAILED.store(true, Ordering::Relaxed);
}

/// **Blocks** until MPI has started. If the program has started it, the program finalizes it too.
pub(super) fn start(timeout: Duration, watch: Watch<'_>) -> Result<(), Fault> {
    let mut keeper = lock(&KEEPER);
    if keeper.is_none() {
        let ((finalize, asked), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("clearway-mpi".to_owned());
        thread.spawn(move || keep(&asked, alive)).map_err(crate::no_thread)?;
        *keeper = Some(Keeper { finalize, ended, timeout });
    }
    drop(keeper);
    watch
        .until(|| STARTED.get().cloned().transpose().map(|started| started.is_some()))
        .inspect_err(|_| note_failure())
}

fn keep(finalize: &mpsc::Receiver<()>, _alive: mpsc::Sender<()>) {
    let (is_ours, mut level) = (!mpi::environment::is_initialized(), 0);
    // SAFETY: MPI is started once, and these write a local. The handler is sound to call at any time.
    let started = unsafe {
        let started = if is_ours {
            let (none, multiple) = (std::ptr::null_mut(), ffi::RSMPI_THREAD_MULTIPLE);
            let started =
                check("MPI_Init_thread", ffi::MPI_Init_thread(none, none.cast(), multiple, &mut level));
            started.inspect(|()| _ = on_exit(at_exit, std::ptr::null_mut()))
        } else {
            enter().and_then(|_open| check("MPI_Query_thread", ffi::MPI_Query_thread(&mut level)))
        };
        started.map(|()| level >= ffi::RSMPI_THREAD_MULTIPLE)
    };
    let message =
        "streams call MPI from several threads: start it with MPI_THREAD_MULTIPLE, or leave that to Clearway";
    let _ = STARTED.set(
        started
            .and_then(|fits| if fits { Ok(()) } else { Err(Error::Unsupported(message.to_owned()).into()) }),
    );
    if is_ours && finalize.recv().is_ok() && !mpi::environment::is_finalized() {
        // SAFETY: this thread started MPI, and `at_exit` has shut all others out.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// Finalizes MPI after a clean run. After any other, leaving it open makes the launcher end the job, where
/// finalizing would wait for ranks that are waiting for this one.
extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    const LAST_CALLS: Duration = Duration::from_secs(1);
    let Some(keeper) = lock(&KEEPER).take().filter(|_| status == 0) else { return };
    let start = Instant::now();
    while !HAS_FAILED.load(Ordering::Relaxed) && start.elapsed() < LAST_CALLS {
        if let Ok(mut is_open) = IS_OPEN.try_write() {
            *is_open = false;
            let _ = keeper.finalize.send(()).map(|()| keeper.ended.recv_timeout(keeper.timeout));
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
