//! The parts of `clearway._watch` that Python cannot do: to tell whether the main thread runs any
//! bytecode, and to write a dump while another thread keeps the GIL.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use clearway::hang_dump::{HangDump, Wait};
use pyo3::prelude::*;

const CHILD_STACK_BYTES: usize = 256 << 10;

static MAIN_THREAD_HAS_RUN: AtomicBool = AtomicBool::new(true);

extern "C" fn note_main_thread(_: *mut c_void) -> c_int {
    MAIN_THREAD_HAS_RUN.store(true, Relaxed);
    0
}

/// Whether the main thread has run bytecode since the last call. Unlike a look at its stack, this tells
/// one long wait from a loop that spends all its time at the same line.
#[pyfunction]
pub(crate) fn main_thread_has_run() -> bool {
    let has_run = MAIN_THREAD_HAS_RUN.swap(false, Relaxed);
    // SAFETY: any thread may add a pending call. The function ignores its argument and is never unloaded.
    if has_run && unsafe { pyo3::ffi::Py_AddPendingCall(Some(note_main_thread), std::ptr::null_mut()) } != 0 {
        MAIN_THREAD_HAS_RUN.store(true, Relaxed);
    }
    has_run
}

/// Replaces a file with the hang dump that has these fields, which are JSON.
#[pyfunction]
pub(crate) fn write_hang_dump(python: Python<'_>, path: PathBuf, fields: &[u8]) -> io::Result<()> {
    python.detach(|| serde_json::from_slice::<HangDump>(fields)?.save(&path).map_err(io::Error::other))
}

/// A thread that writes a dump once Python has missed so many beats in a row. It counts its own ticks and
/// not the clock, so a process that was suspended has missed none.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct GilWatch(Arc<WatchState>);

#[derive(Debug, Default)]
struct WatchState {
    missed: AtomicU32,
    has_dumped: AtomicBool,
    is_stopped: AtomicBool,
    /// Where to write, and the fields that say which process this is.
    identity: Mutex<(PathBuf, HangDump)>,
}

/// How to get every thread's stack without the GIL: `faulthandler` writes them to a file, in its handler of a signal.
struct Stacks {
    signal: c_int,
    handler: libc::sighandler_t,
    file: File,
}

#[pymethods]
impl GilWatch {
    /// `faulthandler` has been set to answer `signal` by appending to the file `stacks`.
    #[new]
    fn new(tick_seconds: f64, ticks: u32, signal: c_int, stacks: PathBuf) -> PyResult<Self> {
        let tick = Duration::try_from_secs_f64(tick_seconds).map_err(io::Error::other)?;
        let mut stacks = Stacks { signal, handler: handler_of(signal), file: File::open(stacks)? };
        if [libc::SIG_DFL, libc::SIG_IGN].contains(&stacks.handler) {
            return Err(io::Error::other(format!("signal {signal} has no handler")).into());
        }
        let shared = Arc::new(WatchState::default());
        let watch = Self(shared.clone());
        std::thread::Builder::new().name("clearway-gil".into()).spawn(move || {
            loop {
                std::thread::sleep(tick);
                if shared.is_stopped.load(Relaxed) {
                    return;
                }
                if shared.missed.fetch_add(1, Relaxed) == ticks {
                    let said = match shared.dump(&mut stacks, tick.saturating_mul(ticks)) {
                        Ok(path) => format!("Wrote {}.", path.display()),
                        Err(error) => format!("Its dump cannot be written ({error}): set CLEARWAY_DUMP_DIR."),
                    };
                    let line = format!(
                        "clearway: a thread of process {} keeps the GIL. {said}\n",
                        std::process::id()
                    );
                    let _ = io::stderr().write_all(line.as_bytes());
                }
            }
        })?;
        Ok(watch)
    }

    fn identify(&self, path: PathBuf, fields: &[u8]) -> io::Result<()> {
        *self.0.identity.lock().unwrap_or_else(PoisonError::into_inner) =
            (path, serde_json::from_slice(fields)?);
        Ok(())
    }

    fn beat(&self) {
        self.0.missed.store(0, Relaxed);
    }

    /// Whether a dump has been written since the last call.
    fn take_dumped(&self) -> bool {
        self.0.has_dumped.swap(false, Relaxed)
    }

    fn stop(&self) {
        self.0.is_stopped.store(true, Relaxed);
    }
}

impl WatchState {
    fn dump(&self, stacks: &mut Stacks, waited: Duration) -> io::Result<PathBuf> {
        let (path, dump) = self.identity.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let wait = |(thread, stack)| Wait {
            thread: Some(thread),
            kind: Some("unknown".to_owned()),
            what: Some("a call, with the GIL held".to_owned()),
            waited_ns: Some(waited.as_nanos() as u64),
            stack: Some(stack),
            behind: Some(Vec::new()),
            ..Wait::default()
        };
        let mut threads = busy_threads(&stacks.read()?);
        if threads.is_empty() {
            threads.push(Default::default());
        }
        let (reason, waits) = ("a thread kept the GIL".to_owned(), threads.into_iter().map(wait).collect());
        HangDump { reason: Some(reason), waits: Some(waits), ..dump }
            .save(&path)
            .map_err(io::Error::other)?;
        self.has_dumped.store(true, Relaxed);
        Ok(path)
    }
}

impl Stacks {
    /// Empty if the program has since taken the signal for itself, or if the frames could not be read.
    fn read(&mut self) -> io::Result<String> {
        let mut text = Vec::new();
        self.file.seek(io::SeekFrom::End(0))?;
        if handler_of(self.signal) == self.handler && self.write_from_a_child() {
            self.file.read_to_end(&mut text)?;
        }
        Ok(String::from_utf8_lossy(&text).into())
    }

    /// Calls the handler in a process of its own, and returns whether that ended well.
    ///
    /// The handler follows pointers that another thread may free at any moment, and a fault would end this whole
    /// process. The child shares its memory, as that of `posix_spawn` does, so nothing is copied however large the
    /// job is. It sends no `SIGCHLD`, and the program's own `wait` does not see it.
    fn write_from_a_child(&self) -> bool {
        let mut stack = vec![0_u128; CHILD_STACK_BYTES / size_of::<u128>()];
        let mut status = 0;
        // SAFETY: all zeros is a valid signal set. This thread is ours, so its signals may stay blocked. The child has
        // an aligned stack of its own, and `CLONE_VFORK` suspends this thread until it has ended, so that stack, `self`
        // and this thread's own storage outlive it and have no other user.
        unsafe {
            // The program's handlers must not run in the child, when a signal is sent to the process group.
            let mut all: libc::sigset_t = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
            let (top, this) = (stack.as_mut_ptr_range().end, std::ptr::from_ref(self).cast_mut());
            let child =
                libc::clone(call_handler, top.cast(), libc::CLONE_VM | libc::CLONE_VFORK, this.cast());
            child > 0 && libc::waitpid(child, &mut status, libc::__WCLONE) == child && status == 0
        }
    }
}

/// The whole life of the child. It has signal handlers of its own, and makes only calls that are safe in one.
extern "C" fn call_handler(stacks: *mut c_void) -> c_int {
    extern "C" fn leave(_: c_int) {
        // SAFETY: it ends the child alone, and runs nothing on the way.
        unsafe { libc::_exit(1) }
    }
    // SAFETY: `write_from_a_child` passes a `Stacks` that outlives the child. All zeros is a valid `sigaction`. The
    // handler is `faulthandler`'s, which takes the signal's number, needs no GIL, and only reads Python's objects.
    unsafe {
        let stacks = &*stacks.cast::<Stacks>();
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = leave as extern "C" fn(c_int) as libc::sighandler_t;
        // A fault must not dump core: before Linux 5.16, that ends every process that shares the memory.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT] {
            libc::sigaction(fault, &action, std::ptr::null_mut());
            libc::sigaddset(&mut action.sa_mask, fault);
        }
        libc::sigprocmask(libc::SIG_UNBLOCK, &action.sa_mask, std::ptr::null_mut());
        std::mem::transmute::<libc::sighandler_t, extern "C" fn(c_int)>(stacks.handler)(stacks.signal);
    }
    0
}

fn handler_of(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// The threads that may hold the GIL, the oldest first, each with its innermost frame last.
fn busy_threads(text: &str) -> Vec<(String, Vec<String>)> {
    const IDLE: [&str; 4] =
        ["/threading.py:", "/selectors.py:", "/clearway/_watch/", "/clearway/_fixes/background"];
    let frame = |line: &str| {
        let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        Some(format!("{file}:{rest}"))
    };
    let thread = |part: &str| {
        let name = part.split_whitespace().find(|word| word.starts_with("0x"))?;
        let stack: Vec<_> = part.lines().rev().filter_map(frame).collect();
        let innermost = stack.last()?;
        (!IDLE.iter().any(|mark| innermost.contains(mark))).then(|| (name.to_owned(), stack))
    };
    text.rsplit("\n\n").filter_map(thread).collect()
}
