//! The hang dump: this process's part of a wait graph, for `clearway check` to join with the others'.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use clearway_queue::Site;
use clearway_queue::sync::RecordLock;

use super::member::memberships;
use super::{CollectiveCall, DriverExt, Membership, Peer, Thread, Upstream};
use crate::check::Monitor;
use crate::hang_dump::{self, Ahead, Collective, Group, HangDump, Wait};
use crate::{Error, Result};

/// The first failure of a hang says most, since waits return after it. Its dump is kept this long.
const KEPT: Duration = Duration::from_secs(10);

/// How long a failure is held back for a dump that another thread is writing.
const WRITING: Duration = Duration::from_secs(5);

fn line(site: Site) -> String {
    format!("{}:{}", site.file(), site.line())
}

fn peer(call: &CollectiveCall) -> Option<u64> {
    call.peer.map(|(Peer::To(rank) | Peer::From(rank))| rank as u64)
}

/// The first and the last unfinished collective on each stream. Those between stand behind the first.
fn ahead(upstream: &Upstream) -> Option<Vec<Ahead>> {
    let links = upstream.links().iter();
    let ops =
        links.flat_map(|link| link.op_list.first_and_last_open(link.last).map(|op| (op, link.by_queue)));
    let mut all = Vec::new();
    for (op, by_queue) in ops {
        all.extend(op.calls.iter().map(|call| Ahead {
            group: Some(op.membership.group.name.clone()),
            rank: Some(op.membership.group.rank as u64),
            sequence: Some(call.sequence),
            operation: Some(call.operation.to_owned()),
            peer: peer(call),
            shared_queue: Some(by_queue),
        }));
    }
    Some(all)
}

fn collective(
    membership: &Membership,
    call: &CollectiveCall,
    site: Site,
    upstream: Option<Vec<Ahead>>,
) -> Collective {
    Collective {
        group: Some(membership.group.name.clone()),
        rank: Some(membership.group.rank as u64),
        sequence: Some(call.sequence),
        operation: Some(call.operation.to_owned()),
        elements: call.elements.map(|(count, _)| count),
        element_type: call.elements.map(|(_, name)| name.to_owned()),
        peer: peer(call),
        site: Some(line(site)),
        behind: upstream,
    }
}

/// Writes one runtime's dumps, and not too often.
#[derive(Debug)]
pub(crate) struct HangDumps {
    pub monitor: Arc<Monitor>,
    /// When the latest was written, and whether for a failure.
    last: RecordLock<Option<(Instant, bool)>>,
    /// How many threads are writing one that nobody asked for.
    writers: AtomicUsize,
}

impl HangDumps {
    pub(crate) fn new(monitor: Arc<Monitor>) -> Arc<Self> {
        Arc::new(Self { monitor, last: RecordLock::default(), writers: AtomicUsize::new(0) })
    }

    /// It covers every runtime of the process that writes to the same folder.
    fn describe(&self, reason: &str) -> HangDump {
        let is_ours = |monitor: &Monitor| monitor.settings.dump_dir == self.monitor.settings.dump_dir;
        let mut memberships = memberships();
        memberships.retain(|membership| is_ours(membership.driver.monitor()));
        let mut pending = Membership::pending_of(&memberships);
        pending.retain(|queued| queued.op.is_open() && !queued.op.poll());

        let (mut groups, mut collectives) = (Vec::new(), Vec::new());
        for membership in &memberships {
            // A collective that failed never finished, whatever has become of its work.
            let failed = membership.progress.lock().failed.clone();
            let mut unfinished: Vec<_> = failed.into_iter().map(|(call, site)| (call, site, None)).collect();
            for queued in pending.iter().filter(|queued| Arc::ptr_eq(&queued.op.membership, membership)) {
                unfinished
                    .extend(queued.op.calls.iter().map(|&call| (call, queued.op.site, ahead(&queued.after))));
            }
            let (group, enqueued) = (&membership.group, membership.queued(None));
            let numbers =
                unfinished.iter().filter(|(call, ..)| call.peer.is_none()).map(|(call, ..)| call.sequence);
            let completed = numbers.min().map_or(enqueued, |first| first.saturating_sub(1));
            groups.push(Group {
                name: Some(group.name.clone()),
                members: Some(group.members.iter().map(|&rank| rank as u64).collect()),
                rank: Some(group.rank as u64),
                enqueued: Some(enqueued),
                completed: Some(completed),
            });
            collectives.extend(
                unfinished
                    .into_iter()
                    .map(|(call, site, upstream)| collective(membership, &call, site, upstream)),
            );
        }

        let mut waits = Vec::new();
        for thread in Thread::all() {
            let Some(wait) = thread.blocked().filter(|wait| is_ours(&wait.monitor)) else { continue };
            let mut on_device: Vec<_> = memberships.iter().collect();
            on_device.retain(|membership| {
                Arc::ptr_eq(membership.driver.monitor(), &wait.monitor)
                    && membership.driver.info().ordinal == wait.device
            });
            let is_its_own = |membership: &&&Arc<Membership>| {
                membership.progress.lock().thread.as_ptr() == Arc::as_ptr(&thread)
            };
            let rank = on_device
                .iter()
                .find(is_its_own)
                .or(on_device.first())
                .map(|membership| membership.group.rank);
            waits.push(Wait {
                thread: Some(thread.name.to_string()),
                rank: rank.map(|rank| rank as u64),
                kind: Some(wait.kind.name().to_owned()),
                what: Some(format!("{} on {}:{}", wait.call.name, wait.monitor.backend, wait.device)),
                waited_ns: Some(wait.since.elapsed().as_nanos() as u64),
                has_deadline: Some(wait.has_deadline),
                stuck: None,
                stack: Some(vec![line(wait.call.site)]),
                behind: ahead(&wait.upstream),
            });
        }

        let ranks = BTreeSet::from_iter(memberships.iter().map(|membership| membership.group.rank as u64));
        HangDump {
            reason: Some(reason.to_owned()),
            ranks: Some(Vec::from_iter(ranks)),
            world_size: memberships
                .iter()
                .filter_map(|membership| membership.group.world_size)
                .max()
                .map(|size| size as u64),
            groups: Some(groups),
            collectives: Some(collectives),
            waits: Some(waits),
            ..HangDump::default()
        }
    }

    fn write_now(&self, reason: &str) -> Result<Option<PathBuf>> {
        let Some(folder) = &self.monitor.settings.dump_dir else { return Ok(None) };
        let path = folder.join(format!("clearway-hang-{}-{}.json", hang_dump::host(), std::process::id()));
        self.describe(reason).save(&path).map(|()| Some(path))
    }

    pub(crate) fn write(&self, reason: &str) -> Result<Option<PathBuf>> {
        *self.last.lock() = Some((Instant::now(), true));
        self.write_now(reason)
    }

    /// Writes the dump before a collective fails.
    pub(crate) fn write_for_failure(&self, error: &Error) {
        self.write_unless(error, true, |age, was_failure| was_failure && age < KEPT);
    }

    /// Writes the dump for a wait that gave up, which a program may do many times a second.
    pub(crate) fn write_for_wait(&self, error: &Error) {
        self.write_unless(error, false, |age, was_failure| age < if was_failure { KEPT } else { KEPT / 10 });
    }

    fn write_unless(&self, error: &Error, is_failure: bool, is_kept: impl Fn(Duration, bool) -> bool) {
        if self.monitor.settings.dump_dir.is_none() {
            return;
        }
        let mut last = self.last.lock();
        if let Some((time, _)) = last.filter(|(time, was_failure)| is_kept(time.elapsed(), *was_failure)) {
            drop(last);
            // Whoever learns of the failure may end the process, and its wait belongs in the dump.
            while is_failure && self.writers.load(Ordering::Acquire) > 0 && time.elapsed() < WRITING {
                std::thread::sleep(Duration::from_millis(1));
            }
            return;
        }
        *last = Some((Instant::now(), is_failure));
        self.writers.fetch_add(1, Ordering::AcqRel);
        drop(last);
        let written = self.write_now(&error.to_string());
        self.writers.fetch_sub(1, Ordering::AcqRel);
        if let Err(error) = written {
            clearway_queue::warn(format_args!("no hang dump: {error}"));
        }
    }
}
