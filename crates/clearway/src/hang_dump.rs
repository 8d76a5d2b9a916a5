//! The format of a hang dump. The runtime and `clearway run --watch` write it, and `clearway check` reads it.
//!
//! The format is stable, and these types are not. Ranks are those of the whole job.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::check::replace_file;

/// What `format` holds.
pub const FORMAT: &str = "clearway-hang-dump";
/// The version that is written.
pub const VERSION: u64 = 1;

/// One process's part in a hang. The format and the version come first, for a reader that looks only at a file's start.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HangDump<Recorders: Default = serde_json::Value> {
    /// [`FORMAT`].
    pub format: Option<String>,
    /// [`VERSION`].
    pub version: Option<u64>,
    /// The process that wrote it.
    pub pid: Option<u64>,
    /// Its machine.
    pub host: Option<String>,
    /// When, in nanoseconds since 1970.
    pub time_ns: Option<u64>,
    /// Why.
    pub reason: Option<String>,
    /// The ranks of this process.
    pub ranks: Option<Vec<u64>>,
    /// How many the job has.
    pub world_size: Option<u64>,
    /// The groups that they are in.
    pub groups: Option<Vec<Group>>,
    /// From the runtime: the unfinished collectives.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collectives: Option<Vec<Collective>>,
    /// Where its threads stand.
    pub waits: Option<Vec<Wait>>,
    /// From `--watch`: the JSON dump of each backend's flight recorder, by the backend's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flight_recorders: Option<Recorders>,
    /// From `--watch`: when the watch began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_ns: Option<u64>,
    /// From `--watch`: whether the stall has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumed: Option<bool>,
}

/// One rank's view of a process group.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    /// It is the same on all ranks.
    pub name: Option<String>,
    /// Its ranks.
    pub members: Option<Vec<u64>>,
    /// Whose view this is.
    pub rank: Option<u64>,
    /// How many collectives that rank has queued.
    pub enqueued: Option<u64>,
    /// How many of them have ended.
    pub completed: Option<u64>,
}

/// One rank's part in an operation.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Collective {
    /// The group's name.
    pub group: Option<String>,
    /// Whose part it is.
    pub rank: Option<u64>,
    /// Its number in the group, from 1.
    pub sequence: Option<u64>,
    /// Such as `all_reduce`.
    pub operation: Option<String>,
    /// How many elements it moves.
    pub elements: Option<u64>,
    /// Such as `f32`.
    pub element_type: Option<String>,
    /// The other end of a send or a receive.
    pub peer: Option<u64>,
    /// The line that queued it.
    pub site: Option<String>,
    /// What must end before it starts.
    pub behind: Option<Vec<Ahead>>,
}

/// Names a collective that something waits for.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ahead {
    /// The group's name.
    pub group: Option<String>,
    /// Whose part it is.
    pub rank: Option<u64>,
    /// Its number in the group.
    pub sequence: Option<u64>,
    /// Such as `all_reduce`.
    pub operation: Option<String>,
    /// The other end of a send or a receive.
    pub peer: Option<u64>,
    /// Whether it only stands ahead in a hardware queue.
    pub shared_queue: Option<bool>,
}

/// Where one thread stands.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wait {
    /// Its name.
    pub thread: Option<String>,
    /// The rank that it works for.
    pub rank: Option<u64>,
    /// A kind of wait, such as `stream`.
    pub kind: Option<String>,
    /// The call.
    pub what: Option<String>,
    /// How long it has stood there.
    pub waited_ns: Option<u64>,
    /// Whether it will give up by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub has_deadline: Option<bool>,
    /// If this is false, it only says where the thread is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck: Option<bool>,
    /// The innermost frame is last.
    pub stack: Option<Vec<String>>,
    /// The collectives that it waits for. `None` stands for all that are pending.
    pub behind: Option<Vec<Ahead>>,
}

/// This machine's name, fit for a file's.
pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

impl HangDump {
    /// Signs it as this process's, dates it unless it has a time, and replaces the file in one step.
    pub fn save(mut self, path: &Path) -> Result<()> {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        (self.format, self.version) = (Some(FORMAT.to_owned()), Some(VERSION));
        (self.pid, self.host) = (Some(std::process::id().into()), Some(host()));
        self.time_ns.get_or_insert(now);
        replace_file(path, |file| Ok(serde_json::to_writer(file, &self)?))
    }
}
