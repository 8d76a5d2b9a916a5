//! The checker's settings.

use std::path::PathBuf;
use std::time::Duration;

use super::Builder;

#[derive(Debug, Clone)]
pub(crate) struct CheckSettings {
    pub is_on: bool,
    pub is_strict: bool,
    pub grace: Duration,
    pub dump_dir: Option<PathBuf>,
    pub trace_file: Option<PathBuf>,
}

impl Default for CheckSettings {
    fn default() -> Self {
        let grace = Duration::from_millis(250);
        Self { is_on: false, is_strict: false, grace, dump_dir: None, trace_file: None }
    }
}

impl Builder {
    /// Whether the [checker](crate::check) looks for races and deadlocks (`CLEARWAY_CHECK`, off by default).
    pub fn check(mut self, on: bool) -> Self {
        self.0.check.is_on = on;
        self
    }

    /// Makes each call that waits for a whole device fail with [`Error::DeviceWait`](crate::Error::DeviceWait)
    /// (`CLEARWAY_STRICT`, off by default), except in [`allow_device_waits`](crate::check::allow_device_waits). It needs no checker.
    pub fn strict(mut self, on: bool) -> Self {
        self.0.check.is_strict = on;
        self
    }

    /// How long a cycle must last to be a deadlock, if a thread that the checker does not know of could
    /// still end it (`CLEARWAY_DEADLOCK_GRACE`). The default is 250 ms.
    pub fn deadlock_grace(mut self, time: Duration) -> Self {
        self.0.check.grace = time;
        self
    }

    /// The folder that the process writes its hang dump to, on a deadlock or when a collective, or a wait
    /// behind one, times out (`CLEARWAY_DUMP_DIR`). By default none is written.
    pub fn dump_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.check.dump_dir = Some(folder.into());
        self
    }

    /// [Records](crate::check::Checker::record_trace) the latest million events, and saves them to this file when the
    /// runtime and its devices have been dropped, or the process exits (`CLEARWAY_TRACE_FILE`). `%p` in the
    /// path stands for the process's id.
    pub fn trace_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.check.trace_file = Some(path.into());
        self
    }
}
