//! The part of a diagnosis that comes from the dumps of a hung job.

use serde::Serialize;

/// Who waits for whom.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WaitGraph {
    /// Every rank that has a dump or that a dump mentions, ascending.
    pub nodes: Vec<RankNode>,
    /// The waits. One edge joins two sets of ranks, so their number follows the groups and not their sizes.
    pub edges: Vec<WaitEdge>,
    /// Where the waits end.
    pub roots: Vec<Root>,
    /// What all this was read from.
    pub source: Source,
}

/// The files that a wait graph rests on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Source {
    /// The flight recorder's dumps, or Clearway's.
    #[default]
    Dumps,
    /// The lines of PyTorch's watchdog, which stand in for each rank's dump.
    Logs,
}

/// One rank of the job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankNode {
    /// Its rank in the whole job.
    pub rank: u32,
    /// Its part in the hang.
    pub state: RankState,
    /// How many of its collectives, sends and receives have not finished.
    pub unfinished: usize,
    /// The first of those, such as `all_reduce 7 of group 2`.
    pub oldest: Option<String>,
    /// Where its host stands. Only Clearway's own dumps say.
    pub host_wait: Option<HostWait>,
}

/// A rank's part in a hang.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RankState {
    /// It belongs to a root.
    Suspect,
    /// It has unfinished operations, or a thread in a wait.
    Waiting,
    /// It waits for nothing that the dumps show.
    Idle,
    /// It has no dump, or only one that is out of date. It may be a root all the same.
    Missing,
}

/// Where a thread stands.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HostWait {
    /// `device`, `stream`, `event`, `collective`, `memory`, `library` or `unknown`.
    pub kind: String,
    /// The call, such as `torch.cuda.synchronize()`.
    pub what: String,
    /// The thread's name.
    pub thread: String,
    /// For how long it had stood there.
    pub waited_ns: Option<u64>,
    /// False if the thread is in no known wait, and was only recorded because another rank is stuck.
    pub stuck: bool,
    /// The innermost frame outside installed packages, or failing that the innermost of all.
    pub site: Option<String>,
    /// Its frames, the innermost last.
    pub stack: Vec<String>,
}

/// Each rank of `waiting` waits for each of `awaited`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WaitEdge {
    /// The ranks that have issued the operation, ascending.
    pub waiting: Vec<u32>,
    /// The ranks that hold it up, ascending.
    pub awaited: Vec<u32>,
    /// How they hold it up.
    pub reason: WaitReason,
    /// The group's name, with its description if it has one.
    pub group: String,
    /// The operation, such as `all_reduce` or `recv`.
    pub operation: String,
    /// Its number in the group, or 0 if a log does not give one.
    pub sequence: u64,
}

/// How a rank holds up an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum WaitReason {
    /// It has not issued the operation.
    NotIssued,
    /// It has queued the operation behind another, which is stuck.
    Queued,
    /// It has issued the operation, but its device does not run it.
    NotStarted,
    /// It has issued a different operation.
    Mismatch,
    /// It has no dump, so it may or may not hold the operation up.
    NoDump,
}

/// Ranks that are waited for, and wait for nobody outside themselves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Root {
    /// The kind of its finding: `never-arrived`, `device-stopped`, `mismatch`, `cycle`, `host-wait` or
    /// `silent-rank`.
    pub kind: &'static str,
    /// Its ranks, ascending.
    pub ranks: Vec<u32>,
    /// For a cycle, one short way round it. The last step awaits the first step's rank.
    pub cycle: Vec<CycleStep>,
}

/// One rank's wait for the next in a cycle.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CycleStep {
    /// The rank that waits.
    pub rank: u32,
    /// The wait that its thread is in, if the cycle passes through one that is known.
    pub host_wait: Option<HostWait>,
    /// What it waits for, such as `all_reduce 7 of group 2`.
    pub operation: String,
    /// The rank that holds that up.
    pub awaited: u32,
    /// How it does.
    pub reason: WaitReason,
}
