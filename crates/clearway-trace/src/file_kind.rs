//! The kinds of file that Clearway knows.

use std::fmt;

use serde::Serialize;

/// The kinds of file that Clearway knows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FileKind {
    /// What `torch.cuda.memory._dump_snapshot()` writes.
    Snapshot,
    /// A trace of `torch.profiler`, in Chrome's format.
    Profile,
    /// A dump of PyTorch's flight recorder of collectives, as a pickle or as JSON.
    FlightRecorder,
    /// What a stuck process writes under Clearway.
    HangDump,
    /// Clearway's saved tuning results.
    Tuning,
    /// A log with lines of PyTorch's NCCL watchdog.
    WatchdogLog,
}

impl FileKind {
    pub(crate) fn use_with(self) -> &'static str {
        match self {
            Self::Snapshot => "Pass it to `clearway replay`",
            Self::Profile | Self::FlightRecorder | Self::HangDump | Self::WatchdogLog => {
                "Pass it to `clearway check`"
            }
            Self::Tuning => "Pass it to `clearway tune list --file`",
        }
    }
}

impl fmt::Display for FileKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Snapshot => "a PyTorch memory snapshot",
            Self::Profile => "a profiler trace",
            Self::FlightRecorder => "a flight-recorder dump",
            Self::HangDump => "a Clearway hang dump",
            Self::Tuning => "a Clearway tuning file",
            Self::WatchdogLog => "a watchdog log",
        })
    }
}
