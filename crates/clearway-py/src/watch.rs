//! The parts of `clearway._watch` that Python cannot do: to tell whether the main thread runs any
//! bytecode, and to write a dump while another thread keeps the GIL.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use pyo3::prelude::*;
use serde_json::{Value, json};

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

/// A thread that writes a dump once Python has missed so many beats in a row. It counts its own ticks and
/// not the clock, so a process that was suspended has missed none.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct GilWatch(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    missed: AtomicU32,
    has_dumped: AtomicBool,
    is_stopped: AtomicBool,
    /// Where to write, and the JSON object that says which process this is.
    identity: Mutex<(PathBuf, String)>,
}

/// How to get every thread's stack without the GIL: `faulthandler` writes them to a file on a signal.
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
        let shared = Arc::new(Shared::default());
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

    fn identify(&self, path: PathBuf, fields: String) {
        *self.0.identity.lock().unwrap_or_else(PoisonError::into_inner) = (path, fields);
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

impl Shared {
    fn dump(&self, stacks: &mut Stacks, waited: Duration) -> io::Result<PathBuf> {
        let (path, fields) = self.identity.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut dump: Value = serde_json::from_str(&fields)?;
        let wait = |(thread, stack): (String, Vec<String>)| {
            json!({"thread": thread, "kind": "unknown", "what": "a call, with the GIL held",
                   "waited_ns": waited.as_nanos() as u64, "stack": stack, "behind": []})
        };
        let mut threads = busy_threads(&stacks.read()?);
        if threads.is_empty() {
            threads.push(Default::default());
        }
        let time = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let Some(object) = dump.as_object_mut() else { return Err(io::ErrorKind::InvalidInput.into()) };
        object.insert("time_ns".into(), (time.as_nanos() as u64).into());
        object.insert("reason".into(), "a thread kept the GIL".into());
        object.insert("waits".into(), threads.into_iter().map(wait).collect());

        let draft = path.with_extension("gil-draft");
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&draft, dump.to_string()).and_then(|()| fs::rename(&draft, &path))?;
        self.has_dumped.store(true, Relaxed);
        Ok(path)
    }
}

impl Stacks {
    /// Empty if the program has since taken the signal for itself.
    fn read(&mut self) -> io::Result<String> {
        let mut text = Vec::new();
        if handler_of(self.signal) == self.handler {
            self.file.seek(io::SeekFrom::End(0))?;
            // SAFETY: the handler is `faulthandler`'s, which is made to run on any thread without the GIL.
            // It has returned when `raise` does.
            unsafe { libc::raise(self.signal) };
            self.file.read_to_end(&mut text)?;
        }
        Ok(String::from_utf8_lossy(&text).into())
    }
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
