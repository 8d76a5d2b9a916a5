//! Every host wait passes through here, to be counted, and to notice a failed collective or a deadlock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clearway_queue::{Call, Driver, Marker, ObservedWait, QueueId, WaitKind};

use crate::check::{TraceRow, WarningKind};
use crate::collective::{Blocked, DriverExt, MarkerExt, Thread, Upstream, deadlock};
use crate::{Error, Result};

/// How long a wait that is behind a collective blocks before it looks for a failure.
const SLICE: Duration = Duration::from_millis(5);

/// Deals with the collectives and devices behind work that a poll has found ended, or not. `queue` is its stream.
pub(crate) fn polled(driver: &Driver, queue: QueueId, upstream: &Upstream, has_ended: bool) -> Result<bool> {
    if upstream.is_empty() {
        return Ok(has_ended);
    }
    if !clearway_driver::in_host_function() {
        upstream.poll_devices(has_ended);
        if has_ended {
            upstream.retire();
        } else {
            upstream.poll_libraries();
            deadlock::look(driver, &Thread::current(), upstream);
        }
    }
    let Some(error) = upstream.failure() else { return Ok(has_ended) };
    // A run of collectives from before the failure must not be joined with one from after it.
    upstream.retire_ended();
    driver.upstreams().clear_reported(queue, upstream);
    Err(error)
}

/// One call's wait. It is counted when it is dropped.
pub(crate) struct Wait<'a> {
    driver: &'a Driver,
    kind: WaitKind,
    call: Call,
    since: Instant,
    /// The timeout, and since when it runs.
    limit: Option<(Duration, Instant)>,
    /// Whether a timeout behind a collective is taken for a hang.
    dumps: bool,
    thread: Arc<Thread>,
    /// The wait that this one is inside of.
    outer: Option<Blocked>,
    _span: tracing::span::EnteredSpan,
}

impl<'a> Wait<'a> {
    pub(crate) fn begin(driver: &'a Driver, kind: WaitKind, call: Call, timeout: Option<Duration>) -> Self {
        let span = tracing::debug_span!(
            target: "clearway", "wait", kind = kind.name(), call = call.name, site = %call.site, device = driver.name
        );
        driver.monitor().waits.begin(driver, kind, call);
        let (since, thread) = (Instant::now(), Thread::current());
        let blocked = Blocked {
            kind,
            call,
            since,
            // One that is too far off to name never comes.
            has_deadline: timeout.is_some_and(|timeout| since.checked_add(timeout).is_some()),
            upstream: Upstream::default(),
            monitor: driver.monitor().clone(),
            device: driver.info().ordinal,
            verdict: None,
        };
        let (limit, outer) = (timeout.map(|timeout| (timeout, since)), thread.wait.lock().replace(blocked));
        Self { driver, kind, call, since, limit, dumps: true, thread, outer, _span: span.entered() }
    }

    /// Has the timeout run since `start`.
    pub(crate) fn counting_from(mut self, start: Instant) -> Self {
        self.limit = self.limit.map(|(timeout, _)| (timeout, start));
        self
    }

    /// For a caller to whom a timeout is an ordinary outcome, and no sign of a hang.
    pub(crate) fn without_dump(mut self) -> Self {
        self.dumps = false;
        self
    }

    /// Says which collectives the thread now waits for.
    pub(crate) fn stand_behind(&self, upstream: &Upstream) {
        if let Some(blocked) = &mut *self.thread.wait.lock() {
            blocked.upstream = upstream.clone();
        }
    }

    fn verdict(&self) -> Result<()> {
        self.thread.wait.lock().as_mut().and_then(|blocked| blocked.verdict.take()).map_or(Ok(()), Err)
    }

    /// **Blocks** until the work before a marker has ended. `what` names it in the error for a timeout.
    pub(crate) fn for_marker(&self, marker: &Marker, what: std::fmt::Arguments<'_>) -> Result<()> {
        self.for_markers(
            marker.driver(),
            marker.queue(),
            std::slice::from_ref(marker),
            marker.upstream(),
            what,
        )
    }

    /// Likewise for markers that together follow all work on the device, which is behind these collectives.
    pub(crate) fn for_device(&self, markers: &[Marker], upstream: &Upstream) -> Result<()> {
        self.for_markers(self.driver, QueueId::NONE, markers, upstream, format_args!("the work"))
    }

    fn for_markers(
        &self,
        driver: &Driver,
        queue: QueueId,
        mut markers: &[Marker],
        upstream: &Upstream,
        what: std::fmt::Arguments<'_>,
    ) -> Result<()> {
        self.stand_behind(upstream);
        loop {
            let left = self.limit.map(|(timeout, start)| timeout.saturating_sub(start.elapsed()));
            let slice = if upstream.is_empty() { left } else { Some(left.unwrap_or(SLICE).min(SLICE)) };
            if let [marker, rest @ ..] = markers
                && marker.block(slice)?
            {
                marker.observe();
                markers = rest;
                if !rest.is_empty() {
                    continue;
                }
            }
            let has_ended = polled(driver, queue, upstream, markers.is_empty())?;
            self.verdict()?;
            match self.limit {
                _ if has_ended => return Ok(()),
                Some((timeout, _)) if slice == left => {
                    return Err(self.time_out(driver, upstream, what, timeout));
                }
                _ => {}
            }
        }
    }

    #[cold]
    fn time_out(
        &self,
        driver: &Driver,
        upstream: &Upstream,
        what: std::fmt::Arguments<'_>,
        timeout: Duration,
    ) -> Error {
        let (monitor, Call { name, site }) = (&driver.monitor(), self.call);
        let what = format!("{what} on {}", driver.name);
        if let Some(op) = upstream.first_unfinished(false) {
            let error = Error::Timeout { what: format!("{what}, which is behind {op},"), timeout };
            if self.dumps {
                driver.hang_dumps().write_for_wait(&error);
            }
            return error;
        }
        let (shares, op) = match upstream.first_unfinished(true) {
            Some(op) => ("shares", Some(op)),
            None if driver.hides_queues() => {
                ("may share", driver.upstreams().of_device().first_unfinished(false))
            }
            None => ("", None),
        };
        let Some(op) = op else { return Error::Timeout { what, timeout } };
        let what = format!("{what}, which {shares} a hardware queue with {op},");
        if monitor.is_on() {
            let message = format_args!(
                "{name} ({site}) gave up: {what} has not ended after {timeout:?}. On a shared queue, a wait for a \
                 stream is a wait for the collective: use fewer streams, or raise GPU_MAX_HW_QUEUES or \
                 CUDA_DEVICE_MAX_CONNECTIONS"
            );
            monitor.warn(WarningKind::SharedQueue, site.to_string(), self.call, message);
        }
        Error::Timeout { what, timeout }
    }

    /// Makes a library's call that can wait for the device. Nothing can interrupt it, so while collectives
    /// are pending another thread looks out for their timeouts and for a deadlock.
    pub(crate) fn in_library<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        struct Stop<'a>(&'a AtomicBool, Option<std::thread::Thread>);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Release);
                self.1.as_ref().inspect(|lookout| lookout.unpark());
            }
        }
        let upstream = self.driver.upstreams().of_device();
        if !upstream.has_collectives() {
            return Ok(work());
        }
        self.stand_behind(&upstream);
        let (is_over, driver, thread) = (AtomicBool::new(false), self.driver, &self.thread);
        let look_out = || {
            std::thread::park_timeout(SLICE);
            while !is_over.load(Ordering::Acquire) {
                upstream.poll_libraries();
                deadlock::look(driver, thread, &upstream);
                std::thread::park_timeout(SLICE);
            }
        };
        let value = std::thread::scope(|scope| {
            // Without a thread, the call is as safe as it is without Clearway.
            let lookout =
                std::thread::Builder::new().name("clearway lookout".into()).spawn_scoped(scope, look_out);
            let _stop = Stop(&is_over, lookout.ok().map(|lookout| lookout.thread().clone()));
            work()
        });
        self.verdict().map(|()| value)
    }
}

impl ObservedWait for Wait<'_> {
    fn poll_collectives(&self) {
        let upstream = self.driver.upstreams().of_device();
        upstream.poll_libraries();
        self.stand_behind(&upstream);
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let _this = std::mem::replace(&mut *self.thread.wait.lock(), self.outer.take());
        let Self { driver, kind, call, since, .. } = *self;
        let (length, ordinal) = (since.elapsed(), driver.info().ordinal);
        let place = || TraceRow::Thread(self.thread.number, self.thread.name.clone(), ordinal);
        driver.monitor().trace.add(kind.name(), call, Some(since), place);
        driver.monitor().waits.end(driver, kind, call, length);
    }
}
