//! The first pass over a trace: which process and thread drives which device, and what can only be
//! known of a call by looking ahead.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::NOTICEABLE_NS;
use super::activity::CLOCK_SLACK_NS;
use super::class::Class;
use super::merged::{self, Row};
use super::names::UNNAMED;
use super::store::Span;
use super::trace::Trace;

/// Far more than a driver queues, so only a launch whose work was never recorded is forgotten.
const MAX_UNMATCHED: usize = 100_000;
/// The most collectives of one file whose order is kept, and the most of any other list here.
pub(super) const MAX_LISTED: usize = 1 << 19;
pub(super) const MAX_DEVICES_PER_PROCESS: usize = 64;
/// Between its sync and its capture, PyTorch only sets the state of its random generators.
const MAX_LAUNCHES_BEFORE_CAPTURE: u64 = 4;
/// A device runs a few collectives at once. Any more than this are taken to be needed all along.
const MAX_OVERLAPPING: usize = 32;

/// A collective, as its rank issued it.
#[derive(Clone, Copy)]
pub(super) struct Issue {
    pub(super) issued: i64,
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) kind: u32,
}

#[derive(Default)]
pub(super) struct Process {
    pub(super) pid: Arc<str>,
    pub(super) rank: Option<u32>,
    pub(super) threads: usize,
    pub(super) devices: Vec<usize>,
    /// From its first event to its last.
    pub(super) time: Option<Range<i64>>,
    /// That, and on to the end of its devices' work.
    pub(super) whole_time: Option<Range<i64>>,
    pub(super) makes_calls: bool,
    pub(super) launches_kernels: bool,
    pub(super) launches: u64,
    /// The graphs that it launched, and those of them whose work is in the trace.
    graphs: u64,
    recorded_graphs: u64,
    pub(super) mallocs: u64,
    pub(super) frees: u64,
    /// Runs of frees with no launch among them.
    pub(super) flushes: u64,
    launches_at_last_free: Option<u64>,
    last_queued: Option<i64>,
    /// When its last work starts, if the launch of that is not in the trace.
    last_unlaunched: Option<i64>,
    pub(super) last_sync: Option<i64>,
    /// By the time of issue.
    pub(super) issues: Vec<Issue>,
}

impl Process {
    /// Older profilers miss launches made through the driver, as Triton's are. Work that starts after a
    /// device-wide sync has ended shows that there was one.
    pub(super) fn queues_after(&self, sync: Span) -> bool {
        self.last_queued >= Some(sync.start) || self.has_unlaunched_work_after(sync.end + CLOCK_SLACK_NS)
    }

    /// Some profilers record the launch of a graph, and none of its kernels.
    pub(super) fn hides_graphs(&self) -> bool {
        self.graphs > 2 * self.recorded_graphs
    }

    pub(super) fn has_unlaunched_work_after(&self, time: i64) -> bool {
        self.last_unlaunched > Some(time)
    }
}

#[derive(Default)]
pub(super) struct Device {
    pub(super) ordinal: Option<u32>,
    pub(super) process: Option<usize>,
    rank: Option<u32>,
    /// When its last work starts, and the last whose launch is in the trace.
    last_work: Option<i64>,
    last_launched: Option<i64>,
    pub(super) last_kernel: Option<i64>,
    /// From its first work to its last.
    time: Option<Range<i64>>,
    /// The times in which a kernel had been launched on it, and had long to wait for its turn. They ascend.
    backlogs: Vec<Range<i64>>,
    /// How much of its work each process is seen to queue.
    votes: BTreeMap<usize, u64>,
    /// Its collectives by their launches, and those whose launch is not in the trace.
    issues: Vec<Issue>,
    unlaunched: Vec<Issue>,
    /// The collectives that are running, each with its number and its end.
    running: Vec<(usize, i64)>,
}

impl Device {
    fn add_backlog(&mut self, mut time: Range<i64>) {
        while let Some(last) = self.backlogs.pop_if(|last| last.end >= time.start) {
            time = last.start.min(time.start)..last.end.max(time.end);
        }
        if self.backlogs.len() < MAX_LISTED {
            self.backlogs.push(time);
        }
    }

    pub(super) fn backlogs_after(&self, time: i64) -> &[Range<i64>] {
        &self.backlogs[self.backlogs.partition_point(|backlog| backlog.end <= time)..]
    }

    /// Whether the trace leaves open which process the work is of.
    pub(super) fn is_disputed(&self) -> bool {
        self.process.is_none() || self.votes.len() > 1
    }
}

/// A thread or a stream.
#[derive(Default)]
pub(super) struct TrackSurvey {
    /// A thread's process, or a stream's device.
    pub(super) owner: usize,
    /// The devices on which a thread queues work.
    pub(super) devices: Vec<usize>,
    pub(super) last_call: i64,
    /// From each sync that prepares the capture of a graph, to that capture.
    pub(super) before_captures: Vec<Range<i64>>,
    /// The thread's latest sync, and its launches since.
    since_sync: Option<(i64, u64)>,
    pub(super) launches_kernels: bool,
    /// In a file with several devices: the thread's first launch after each wait, and where that went.
    resumptions: Vec<(i64, Option<usize>)>,
    has_waited: bool,
    /// When a stream's latest work ends, and the work before that.
    work_ends: [Option<i64>; 2],
}

impl TrackSurvey {
    /// The device that a thread launches on next, once its wait has ended at `time`.
    pub(super) fn next_device(&self, time: i64) -> Option<usize> {
        let next = self.resumptions.partition_point(|&(launched, _)| launched < time);
        self.resumptions.get(next)?.1.filter(|device| self.devices.contains(device))
    }
}

/// The first launch of a kernel on a device, where that took long.
#[derive(Clone, Copy)]
pub(super) struct FirstLaunch {
    pub(super) kernel: u32,
    pub(super) kernel_start: i64,
    /// Its stream had nothing left to run, so the kernel could have started beside the device's other work.
    pub(super) stream_was_free: bool,
    pub(super) device: usize,
}

#[derive(Default)]
pub(super) struct Survey {
    pub(super) processes: Vec<Process>,
    pub(super) devices: Vec<Device>,
    /// One for each track.
    pub(super) lanes: Vec<TrackSurvey>,
    /// By thread and start.
    pub(super) first_launches: HashMap<(u32, i64), FirstLaunch>,
    pub(super) too_many_collectives: bool,
    /// For each collective in the order of time: when the last kernel starts beside it, or else its own start.
    /// Until then the device's work goes on without it, and it may only be spinning for a peer.
    pub(super) needed_from: Vec<i64>,
    kernels_seen: HashSet<(u32, u32)>,
    listed_issues: usize,
    listed_resumptions: usize,
}

impl Survey {
    pub(super) fn of(trace: &Trace) -> Self {
        let mut survey = Self::default();
        survey.lay_out(trace);
        let is_split = survey.split_merged(trace);
        let mut unmatched = Unmatched::default();
        let mut operator_issues = vec![Vec::new(); survey.processes.len()];
        let mut listed_operators = 0;
        for span in trace.spans.by_time() {
            let owner = survey.lanes[span.track as usize].owner;
            let (process, rank) = if span.class.is_work() {
                survey.note_work(span);
                (survey.devices[owner].process, survey.devices[owner].rank)
            } else {
                survey.note_host(span);
                (Some(owner), survey.processes[owner].rank)
            };
            let scope = if is_split { process.map(|process| process as u32) } else { rank };
            if span.class == Class::Issue && trace.collectives[span.name as usize].is_joint {
                survey.too_many_collectives |= listed_operators == MAX_LISTED;
                if listed_operators < MAX_LISTED {
                    listed_operators += 1;
                    let Span { start, end, name: kind, .. } = span;
                    operator_issues[owner].push(Issue { issued: start, start, end, kind });
                }
            }
            if span.link != 0
                && let Some((call, work)) = unmatched.pair(scope, span)
            {
                survey.join(trace, call, work);
            }
        }
        survey.settle(trace, operator_issues);
        survey
    }

    fn lay_out(&mut self, trace: &Trace) {
        let (mut processes, mut devices) = (HashMap::default(), HashMap::default());
        for track in &trace.tracks {
            let rank = track.rank.or_else(|| trace.rank_of_pid.get(&track.pid).copied());
            let owner = if track.is_stream {
                *devices.entry((&track.pid, track.device, rank)).or_insert_with(|| {
                    self.devices.push(Device { ordinal: track.device, rank, ..Device::default() });
                    self.devices.len() - 1
                })
            } else {
                let index = *processes.entry(&track.pid).or_insert_with(|| {
                    self.processes.push(Process { pid: track.pid.clone(), ..Process::default() });
                    self.processes.len() - 1
                });
                let process = &mut self.processes[index];
                process.rank = process.rank.or(rank);
                process.threads += 1;
                process.makes_calls |= track.makes_calls;
                index
            };
            self.lanes.push(TrackSurvey { owner, ..TrackSurvey::default() });
        }
        // Ranks keep the links of merged processes apart, which works only if both ends of a link have one.
        let callers = self.processes.iter().filter(|process| process.makes_calls);
        if let [only] = callers.collect::<Vec<_>>()[..] {
            let rank = only.rank;
            self.devices.iter_mut().for_each(|device| device.rank = rank);
        }
    }

    /// Gives each device its process ahead of any link, if the file is merged and its layout shows how.
    fn split_merged(&mut self, trace: &Trace) -> bool {
        let callers: Vec<_> =
            (0..self.processes.len()).filter(|&at| self.processes[at].makes_calls).collect();
        let ranks = callers.iter().map(|&at| self.processes[at].rank);
        let mut ranks = ranks.chain(self.devices.iter().map(|device| device.rank));
        if callers.len() < 2 || ranks.all(|rank| rank.is_some()) {
            return false;
        }
        let mut rows = BTreeMap::new();
        for (track, lane) in trace.tracks.iter().zip(&self.lanes) {
            if track.is_stream || self.processes[lane.owner].makes_calls {
                // Tracks are listed as they first appear.
                let first = Row { pid: &track.pid, events: track.events.clone() };
                let row = rows.entry((track.is_stream, lane.owner)).or_insert(first);
                row.events.end = row.events.end.max(track.events.end);
            }
        }
        let rows: Vec<_> = rows.into_values().collect();
        let (processes, devices) = rows.split_at(callers.len());
        let Some(owners) = merged::owners(processes, devices) else { return false };
        for (device, owner) in self.devices.iter_mut().zip(owners) {
            device.process = Some(callers[owner]);
            let process = &mut self.processes[callers[owner]];
            process.rank = process.rank.or(device.rank);
        }
        true
    }

    fn note_host(&mut self, span: Span) {
        let lane = &mut self.lanes[span.track as usize];
        let process = &mut self.processes[lane.owner];
        let time = process.time.get_or_insert(span.start..span.end);
        time.end = time.end.max(span.end);
        if span.class.is_call() {
            lane.last_call = span.start;
        }
        if span.class.launches_kernels() {
            (lane.launches_kernels, process.launches_kernels) = (true, true);
            if std::mem::take(&mut lane.has_waited) && self.listed_resumptions < MAX_LISTED {
                self.listed_resumptions += 1;
                lane.resumptions.push((span.start, None));
            }
        }
        lane.has_waited |= self.devices.len() > 1 && span.may_have_waited();
        match span.class {
            class if class.queues_work() => {
                process.graphs += u64::from(class == Class::Graph);
                process.launches += 1;
                process.last_queued = Some(span.start);
                lane.since_sync.iter_mut().for_each(|(_, launches)| *launches += 1);
            }
            Class::Malloc => process.mallocs += 1,
            Class::Free => {
                process.frees += 1;
                let before = process.launches_at_last_free.replace(process.launches);
                process.flushes += u64::from(before != Some(process.launches));
            }
            Class::DeviceSync => {
                process.last_sync = Some(span.start);
                lane.since_sync = Some((span.start, 0));
            }
            Class::BeginCapture => {
                if let Some((sync, ..=MAX_LAUNCHES_BEFORE_CAPTURE)) = lane.since_sync.take() {
                    lane.before_captures.push(sync..span.start);
                }
            }
            _ => {}
        }
    }

    fn note_work(&mut self, work: Span) {
        let stream = &mut self.lanes[work.track as usize];
        stream.work_ends = [Some(work.end), stream.work_ends[0]];
        let device = &mut self.devices[stream.owner];
        device.last_work = Some(work.start);
        if work.class != Class::HostCopy {
            device.last_kernel = Some(work.start);
        }
        if work.duration() > 0 {
            let time = device.time.get_or_insert(work.start..work.end);
            time.end = time.end.max(work.end);
        }
        device.running.retain(|&(_, end)| end.saturating_sub(work.start) > CLOCK_SLACK_NS);
        if work.class.computes() {
            device.running.iter().for_each(|&(number, _)| self.needed_from[number] = work.start);
        } else if work.class == Class::Collective && self.needed_from.len() < MAX_LISTED {
            if device.running.len() < MAX_OVERLAPPING {
                device.running.push((self.needed_from.len(), work.end));
            }
            self.needed_from.push(work.start);
        }
        // These are used only if no launch of a collective is found.
        if work.class == Class::Collective && device.issues.is_empty() && self.listed_issues < MAX_LISTED {
            self.listed_issues += 1;
            device.unlaunched.push(Issue {
                issued: work.start,
                start: work.start,
                end: work.end,
                kind: work.name,
            });
        }
    }

    fn join(&mut self, trace: &Trace, call: Span, work: Span) {
        let TrackSurvey { owner: index, work_ends: [_, earlier_end], .. } = self.lanes[work.track as usize];
        let (device, thread) = (&mut self.devices[index], &mut self.lanes[call.track as usize]);
        *device.votes.entry(thread.owner).or_default() += 1;
        device.last_launched = device.last_launched.max(Some(work.start));
        if !thread.devices.contains(&index) && thread.devices.len() < MAX_DEVICES_PER_PROCESS {
            thread.devices.push(index);
        }
        // A collective that queues behind another, which spins for a peer, does not keep the device fed.
        let queued =
            earlier_end.filter(|_| work.class == Class::Collective).map_or(call.end, |end| end.max(call.end));
        if call.class.launches_kernels() && work.start - queued >= NOTICEABLE_NS {
            device.add_backlog(queued..work.start);
        }
        if let Ok(at) = thread.resumptions.binary_search_by_key(&call.start, |&(launched, _)| launched) {
            thread.resumptions[at].1 = Some(index);
        }
        self.processes[thread.owner].recorded_graphs += u64::from(call.class == Class::Graph);
        let mut kernel = work.name;
        if work.class == Class::Collective {
            kernel = trace.collectives[work.name as usize].kernel;
            if self.listed_issues < MAX_LISTED {
                self.listed_issues += 1;
                device.issues.push(Issue {
                    issued: call.start,
                    start: work.start,
                    end: work.end,
                    kind: work.name,
                });
            }
        }
        if call.class == Class::Launch
            && kernel != UNNAMED
            && self.kernels_seen.len() < MAX_LISTED
            && self.kernels_seen.insert((index as u32, kernel))
            && call.duration() >= NOTICEABLE_NS
        {
            let stream_was_free = earlier_end <= Some(call.start + call.duration() / 2);
            let first = FirstLaunch { kernel, kernel_start: work.start, stream_was_free, device: index };
            self.first_launches.insert((call.track, call.start), first);
        }
    }

    /// Gives each device to a process, and each process its collectives.
    fn settle(&mut self, trace: &Trace, operator_issues: Vec<Vec<Issue>>) {
        self.too_many_collectives |= self.listed_issues == MAX_LISTED;
        let any_calls = self.processes.iter().any(|process| process.makes_calls);
        let mut by_rank = HashMap::<_, Vec<usize>>::default();
        for (index, process) in self.processes.iter().enumerate() {
            if process.makes_calls || !any_calls {
                by_rank.entry(process.rank).or_default().push(index);
            }
        }
        for (index, device) in self.devices.iter_mut().enumerate() {
            let voted = device.votes.iter().max_by_key(|&(_, votes)| votes).map(|(&process, _)| process);
            device.process =
                device.process.or(voted).or_else(|| match by_rank.get(&device.rank).map(Vec::as_slice) {
                    Some(&[only]) => Some(only),
                    Some(_) => None,
                    // The trace has nothing of this rank's threads.
                    None => {
                        self.processes.push(Process { rank: device.rank, ..Process::default() });
                        by_rank.insert(device.rank, vec![self.processes.len() - 1]);
                        Some(self.processes.len() - 1)
                    }
                });
            let Some(process) = device.process.map(|process| &mut self.processes[process]) else { continue };
            if process.devices.len() < MAX_DEVICES_PER_PROCESS {
                process.devices.push(index);
            }
            if device.last_work > device.last_launched {
                process.last_unlaunched = process.last_unlaunched.max(device.last_work);
            }
            let issues = if device.issues.is_empty() { &mut device.unlaunched } else { &mut device.issues };
            process.issues.extend(std::mem::take(issues));
        }
        let mut operator_issues = operator_issues.into_iter();
        for process in &mut self.processes {
            let by_operators = operator_issues.next().unwrap_or_default();
            let is_named = |issue: &Issue| trace.group_of(issue.kind).identity.is_some();
            if !by_operators.is_empty() && !process.issues.iter().any(is_named) {
                process.issues = by_operators;
            }
            process.issues.sort_by_key(|issue| issue.issued);

            // A kernel that the profiler could not time is dated zero, so the host's start is preferred.
            let work = || process.devices.iter().filter_map(|&device| self.devices[device].time.as_ref());
            let start = process.time.as_ref().or(work().min_by_key(|time| time.start)).map(|time| time.start);
            let end = work().chain(&process.time).map(|time| time.end).max();
            process.whole_time = start.zip(end).map(|(start, end)| start..end);
        }
        for lane in &mut self.lanes {
            lane.devices.retain(|&device| self.devices[device].process == Some(lane.owner));
        }
    }
}

/// Calls that await their work, and work that awaits its call, as it does when the clocks disagree.
#[derive(Default)]
struct Unmatched {
    recent: HashMap<(Option<u32>, u64), Span>,
    older: HashMap<(Option<u32>, u64), Span>,
}

impl Unmatched {
    /// The call and its work, once `span` completes the pair. Links are unique within a scope.
    fn pair(&mut self, scope: Option<u32>, span: Span) -> Option<(Span, Span)> {
        let key = (scope, span.link);
        let other = self.recent.remove(&key).or_else(|| self.older.remove(&key));
        match other.filter(|other| other.class.is_work() != span.class.is_work()) {
            Some(call) if span.class.is_work() => return Some((call, span)),
            Some(work) => return Some((span, work)),
            None => {}
        }
        if self.recent.len() == MAX_UNMATCHED {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        self.recent.insert(key, span);
        None
    }
}
