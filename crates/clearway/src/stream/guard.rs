//! Orders a call of a library that does not run on its caller's stream.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use clearway_queue::{Call, WaitKind};

use super::operands::{Access, pointers};
use super::{Making, Operands, Pointers, Stream};
use crate::collective::DriverExt;
use crate::device::while_current;
use crate::wait::Wait;
use crate::{DriverError, Error, Result};

/// The status of a query of unfinished work, which HIP keeps as if it were an error.
const NOT_READY: c_int = 600;

/// What [`Stream::guarded`] must know of a library's routine: where it runs, and whether it waits.
#[derive(Debug, Clone)]
#[must_use]
pub struct Guard {
    call: &'static str,
    place: WorkTarget,
    waits_for_device: bool,
    last_error: Option<unsafe extern "C" fn() -> c_int>,
    timeout: Option<Duration>,
}

#[derive(Debug, Clone)]
enum WorkTarget {
    DefaultStream,
    Stream(Stream),
    Unknown,
}

impl Guard {
    /// A routine that runs on the default stream, or on blocking streams of its own.
    /// `call` names it in errors and counts.
    pub fn new(call: &'static str) -> Self {
        Self {
            call,
            place: WorkTarget::DefaultStream,
            waits_for_device: false,
            last_error: None,
            timeout: None,
        }
    }

    /// The routine runs on `stream`, which may be [adopted](crate::Device::adopt_stream) from the library.
    pub fn on(self, stream: &Stream) -> Self {
        Self { place: WorkTarget::Stream(stream.clone()), ..self }
    }

    /// The routine runs on non-blocking streams that it does not reveal, and waits for them itself.
    /// No event reaches those, so the guard **blocks** until the work on the caller's stream has ended.
    pub fn on_unknown_streams(self) -> Self {
        Self { place: WorkTarget::Unknown, ..self }
    }

    /// The routine can **block** until the whole device is idle, as one does that frees memory.
    /// Each call is counted in [`Device::library_waits`](crate::Device::library_waits).
    pub fn waits_for_device(self) -> Self {
        Self { waits_for_device: true, ..self }
    }

    /// The `cudaGetLastError` or `hipGetLastError` of the runtime that the library is linked to.
    /// A kernel launch that fails is reported only there, and no later wait repeats it.
    pub fn last_error(self, take: unsafe extern "C" fn() -> c_int) -> Self {
        Self { last_error: Some(take), ..self }
    }

    /// For a routine that blocks: the guard first waits at most this long for the caller's stream, and
    /// otherwise gives up with [`Error::Timeout`]. Once the routine has begun, nothing can interrupt it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    fn waits_on_host(&self) -> bool {
        matches!(self.place, WorkTarget::Unknown) || self.waits_for_device && self.timeout.is_some()
    }

    /// # Safety
    /// The function given to [`Self::last_error`] can be called.
    unsafe fn take_error(&self, stream: &Stream, meaning: &str) -> Result<()> {
        // SAFETY: as the caller says.
        match self.last_error.map_or(0, |take| unsafe { take() }) {
            0 | NOT_READY => Ok(()),
            code => Err(Error::Driver(Box::new(DriverError {
                device: stream.device().name().to_owned(),
                call: self.call,
                code: Some(code),
                message: format!("the runtime's last error is {code}, {meaning}"),
            }))),
        }
    }

    /// Makes the call with the device current. A panic is returned, so that the streams can be joined.
    ///
    /// # Safety
    /// As for [`Self::take_error`].
    unsafe fn make<R>(
        &self,
        stream: &Stream,
        named: Call,
        call: impl FnOnce() -> R,
    ) -> std::thread::Result<Result<R>> {
        // SAFETY: as the caller says.
        let check = |meaning| unsafe { self.take_error(stream, meaning) };
        let checked = || {
            check(
                "from an earlier call on this thread. This call was not made: deal with that one, and retry",
            )?;
            let value = call();
            check("so its results cannot be trusted. Look that code up, and check the call's arguments")?;
            Ok(value)
        };
        catch_unwind(AssertUnwindSafe(|| match self.waits_for_device {
            true => stream.device().call_library(named, checked)?,
            false => while_current(stream.device().driver(), checked)?,
        }))
    }
}

impl Stream {
    /// Calls a library that runs on another stream, as if it ran on this one.
    ///
    /// `call` is made at once, with the device current and with the buffers' device pointers, and its
    /// result is passed on. The library's stream first waits for this stream, and this stream then waits
    /// for the library's, even if `call` fails or panics. Both are waits for an event, so the calling
    /// thread blocks only where the [`Guard`] says so. If the two streams are one, no event is added.
    ///
    /// While the guard blocks, other threads can launch graphs that use the buffers. It then waits for
    /// those too, within the one [timeout](Guard::timeout), so launches that never pause can keep it waiting.
    ///
    /// The default stream follows every blocking stream, so a routine that runs there does too. During a
    /// [capture](crate::Device::capture) on the device, which that could invalidate, it is an error.
    ///
    /// ```
    /// # unsafe fn legacy_scale(_: *mut f32, _: usize) -> i32 { 0 }
    /// # let stream = clearway::Device::open(0)?.new_stream()?;
    /// let mut x = stream.upload(&[1.0f32; 1024])?;
    /// let guard = clearway::Guard::new("legacy_scale");
    /// // SAFETY: the routine runs on the default stream, and uses 1024 elements of `x`.
    /// let status = unsafe { stream.guarded(&guard, &mut x, |x| legacy_scale(x, 1024)) }?;
    /// # assert_eq!(status, 0);
    /// # Ok::<(), clearway::Error>(())
    /// ```
    ///
    /// # Safety
    /// As for [`Self::launch`], except that the work is queued where the guard says. On unknown streams,
    /// it has ended when `call` returns or unwinds. The guard's [`last_error`](Guard::last_error) is sound
    /// to call.
    #[track_caller]
    pub unsafe fn guarded<O: Operands, R>(
        &self,
        guard: &Guard,
        operands: O,
        call: impl FnOnce(Pointers<O>) -> R,
    ) -> Result<R> {
        let named = Call::here(guard.call);
        if guard.waits_for_device {
            self.device().driver().permit_device_wait(named)?;
        }
        self.check_eager("call a library that runs on another stream")?;
        let theirs = match &guard.place {
            WorkTarget::DefaultStream => self.device().default_stream(),
            WorkTarget::Stream(stream) => stream.clone(),
            WorkTarget::Unknown => self.clone(),
        };
        self.check_device(theirs.device(), "library's stream")?;
        theirs.check_eager("be a library's own stream")?;
        let mut accesses = Vec::new();
        operands.declare(&mut accesses);
        let pointers = pointers::<O::Shape>(&accesses);
        let (start, mut call) = (Instant::now(), Some(|| call(pointers)));
        loop {
            if guard.waits_on_host() {
                // The empty submission puts this stream behind the conflicts. The wait holds no lock or pass.
                self.submit(named, &accesses, Making::default(), |_| Ok(()))?;
                let marker = self.mark(false)?;
                Wait::begin(self.device().driver(), WaitKind::Stream, named, guard.timeout)
                    .counting_from(start)
                    .for_marker(&marker, format_args!("the work before {}", guard.call))?;
            }
            let pass = theirs.handle().is_null().then(|| self.device().driver().gate.pass().ok_or(()));
            let _pass = pass.transpose().map_err(|()| {
                Error::InvalidArgument(format!(
                    "{} runs on the default stream of {}, which could invalidate the open capture: \
                 call it before or after",
                    guard.call,
                    self.device().name()
                ))
            })?;
            let made = self.submit(named, &accesses, Making::default(), |_| {
                let is_overtaken = guard.waits_on_host() && are_in_use(&accesses)?;
                let Some(call) = call.take_if(|_| !is_overtaken) else { return Ok(None) };
                theirs.follow(self)?;
                // SAFETY: the caller vouches for the guard.
                let outcome = unsafe { guard.make(self, named, call) };
                let joined = self.follow(&theirs).inspect_err(|error| lose(&accesses, error));
                let value = outcome.unwrap_or_else(|panic| resume_unwind(panic));
                joined.and(value).map(Some)
            })?;
            if let Some(value) = made {
                return Ok(value);
            }
        }
    }

    /// Makes later work on this stream wait for the work so far on `other`.
    fn follow(&self, other: &Self) -> Result<()> {
        if self == other { Ok(()) } else { Ok(self.queue().wait_for(&other.mark(false)?)?) }
    }
}

/// Whether conflicting work has yet to end, as that of a graph which was launched during the guard's wait.
fn are_in_use(accesses: &[Access<'_>]) -> Result<bool> {
    for access in accesses {
        for marker in access.block.conflicts(access.writes)? {
            match marker.poll() {
                Ok(false) => return Ok(true),
                Err(error) if !error.has_stopped_the_device() => return Err(error.into()),
                _ => {}
            }
        }
    }
    Ok(false)
}

/// Retires buffers whose last use nobody can wait for. On a device that has stopped, it has ended.
fn lose(accesses: &[Access<'_>], cause: &Error) {
    if !cause.has_stopped_the_device() {
        accesses.iter().for_each(|access| access.block.note_use(access.writes, None));
    }
}
