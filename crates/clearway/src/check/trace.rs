//! Keeps the latest events of a run, and saves them as a Chrome trace.
//!
//! All times are the host's: a launch is the instant at which it was queued, and a collective lasts from
//! then until it was seen to end.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant, SystemTime};

use clearway_queue::Call;
use clearway_queue::sync::RecordLock;
use serde_json::{Value, json};

use super::Monitor;
use crate::{Error, Result};

/// How many events a [`TraceFile`] holds.
const FILE_EVENTS: usize = 1_000_000;

/// Where an event is shown.
#[derive(Debug, Clone)]
pub(crate) enum TraceRow {
    /// A thread's number and name, and the device that it waited for.
    Thread(u64, Arc<str>, usize),
    /// A stream's id and device.
    Stream(u64, usize),
    /// A collective, with its description.
    Collective(Arc<str>),
    /// A race, a deadlock or a warning, with its text.
    Finding(Arc<str>),
}

#[derive(Debug, Clone)]
struct Event {
    category: &'static str,
    call: Call,
    /// Nanoseconds since the trace's origin.
    start: u64,
    end: u64,
    place: TraceRow,
}

const _: () = assert!(size_of::<Event>() <= 96, "Checker::record_trace states this size");

#[derive(Debug)]
pub(crate) struct Trace {
    backend: &'static str,
    origin: (Instant, SystemTime),
    max_events: AtomicUsize,
    events: RecordLock<VecDeque<Event>>,
}

impl Trace {
    pub(super) fn new(backend: &'static str) -> Self {
        let origin = (Instant::now(), SystemTime::now());
        Self { backend, origin, max_events: AtomicUsize::new(0), events: RecordLock::default() }
    }

    pub(super) fn keep(&self, max_events: usize) {
        let events = &mut *self.events.lock();
        self.max_events.store(max_events, Ordering::Relaxed);
        events.drain(..events.len().saturating_sub(max_events));
        events.shrink_to(max_events);
    }

    /// Adds what has lasted `since` then, or else happens now.
    #[inline]
    pub(crate) fn add(
        &self,
        category: &'static str,
        call: Call,
        since: Option<Instant>,
        place: impl FnOnce() -> TraceRow,
    ) {
        if self.max_events.load(Ordering::Relaxed) > 0 {
            self.push(category, call, since, place());
        }
    }

    #[cold]
    fn push(&self, category: &'static str, call: Call, since: Option<Instant>, place: TraceRow) {
        let (now, offset) = (Instant::now(), |time: Instant| (time - self.origin.0).as_nanos() as u64);
        let event = Event { category, call, start: offset(since.unwrap_or(now)), end: offset(now), place };
        let mut events = self.events.lock();
        let max_events = self.max_events.load(Ordering::Relaxed);
        if max_events > 0 {
            if events.len() >= max_events {
                events.pop_front();
            }
            events.push_back(event);
        }
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let events = self.events.lock().clone();
        replace_file(path, |file| self.write(events, file))
    }

    fn write(&self, events: VecDeque<Event>, file: &mut dyn Write) -> std::io::Result<()> {
        let (pid, backend, mut rows) = (std::process::id(), self.backend, BTreeMap::new());
        let origin =
            self.origin.1.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO).as_nanos();
        let process = json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": "clearway"}});
        write!(file, r#"{{"format": "clearway-trace", "version": 1, "baseTimeNanoseconds": {origin}, "#)?;
        write!(file, "\"traceEvents\": [\n{process}")?;
        let mut emit = |event: &Value| write!(file, ",\n{event}");
        for (id, Event { category, call, start, end, place }) in events.into_iter().enumerate() {
            let micros = |nanos: u64| Value::from(nanos as f64 / 1e3);
            let mut event = json!({"name": call.name, "cat": category, "pid": pid, "tid": 0, "ts": micros(start),
                                   "args": {"site": call.site.to_string()}});
            // Threads have the even rows, and streams the odd ones.
            match place {
                TraceRow::Thread(number, name, device) => {
                    rows.entry(2 * number).or_insert_with(|| format!("thread {name}"));
                    (event["ph"], event["tid"], event["dur"]) =
                        ("X".into(), (2 * number).into(), micros(end - start));
                    event["args"]["device"] = format!("{backend}:{device}").into();
                }
                TraceRow::Stream(stream, device) => {
                    rows.entry(2 * stream + 1)
                        .or_insert_with(|| format!("{backend}:{device} stream {stream}"));
                    (event["ph"], event["tid"], event["s"]) =
                        ("i".into(), (2 * stream + 1).into(), "t".into());
                }
                TraceRow::Collective(text) => {
                    (event["ph"], event["id"], event["args"]["collective"]) =
                        ("b".into(), id.into(), (*text).into());
                    emit(&event)?;
                    (event["ph"], event["ts"]) = ("e".into(), micros(end));
                }
                TraceRow::Finding(text) => {
                    (event["ph"], event["s"], event["args"]["finding"]) =
                        ("i".into(), "p".into(), (*text).into());
                }
            }
            emit(&event)?;
        }
        for (row, name) in rows {
            emit(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": row, "args": {"name": name}}))?;
        }
        writeln!(file, "\n]}}")
    }
}

/// Saves a runtime's trace when it is dropped, or when the process exits first.
#[derive(Debug)]
pub(crate) struct TraceFile {
    monitor: Arc<Monitor>,
    path: PathBuf,
    /// A forked child has a copy of the events, which it must not save.
    process: u32,
}

static OPEN_FILES: RecordLock<Vec<Weak<TraceFile>>> = RecordLock::new(Vec::new());

unsafe extern "C" {
    safe fn atexit(function: extern "C" fn()) -> std::ffi::c_int;
}

extern "C" fn save_open_files() {
    // A child that was forked while another thread held the list finds it taken for good.
    let files: Vec<_> =
        OPEN_FILES.try_lock().iter().flat_map(|files| files.iter()).filter_map(Weak::upgrade).collect();
    files.iter().for_each(|file| file.save());
}

impl TraceFile {
    /// Starts recording, if the settings name a file.
    pub(crate) fn start(monitor: &Arc<Monitor>) -> Option<Arc<Self>> {
        static REGISTERED: Once = Once::new();
        let (path, process) = (monitor.settings.trace_file.as_ref()?, std::process::id());
        let path = path
            .to_str()
            .map_or_else(|| path.clone(), |path| path.replace("%p", &process.to_string()).into());
        let path = std::path::absolute(&path).unwrap_or(path);
        monitor.trace.keep(FILE_EVENTS);
        let file = Arc::new(Self { monitor: monitor.clone(), path, process });
        REGISTERED.call_once(|| _ = atexit(save_open_files));
        let mut files = OPEN_FILES.lock();
        files.retain(|file| file.strong_count() > 0);
        files.push(Arc::downgrade(&file));
        Some(file)
    }

    fn save(&self) {
        if self.process == std::process::id()
            && let Err(error) = self.monitor.trace.save(&self.path)
        {
            // At exit, a subscriber of `tracing` may be gone.
            let _ = writeln!(std::io::stderr(), "clearway: warning: no trace: {error}");
        }
    }
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        self.save();
    }
}

/// Replaces a file as a whole, so that a reader never sees half of one.
pub(crate) fn replace_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
) -> Result<()> {
    static DRAFTS: AtomicUsize = AtomicUsize::new(0);
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".{}-{}.tmp", std::process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed)));
    let attempt = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let mut file = BufWriter::new(std::fs::File::create(&draft)?);
        write(&mut file).and_then(|()| file.flush())?;
        std::fs::rename(&draft, path)
    };
    attempt().map_err(|error| {
        let _ = std::fs::remove_file(&draft);
        Error::System(format!("{} cannot be written ({error}): choose another place", path.display()))
    })
}
