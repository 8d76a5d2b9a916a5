//! One non-blocking communicator, and the calls on it.
//!
//! The rules of access:
//! 1. Every call on the handle is made under its lock, so by one thread at a time. None of them blocks.
//! 2. Whoever ends the communicator takes the handle out first, so no thread is inside the library with it, and
//!    none gets there later.
//! 3. Operations are issued only during the device's turn, and each has settled before that turn ends.
//! 4. A thread that begins something stays, and begins nothing else, until it has seen the communicator ready or
//!    has waited for its abort. Before 2.27 the library keeps that job in the thread's own storage.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use clearway::interop::LibraryMemory;
use clearway::{Device, Error};
use clearway_driver::loader::Vendor;

use super::symbols::*;
use crate::call::{Half, Pattern};
use crate::element::Type;
use crate::fault::{Fault, Watch};
use crate::lock;

/// A launch that takes longer than this is waiting for other ranks, and is counted as a wait.
const PROMPT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(super) struct Api {
    pub name: &'static str,
    pub functions: Functions,
    pub statistics: Option<Statistics>,
}

impl Api {
    pub(super) fn load(device: &Device, vendor: Vendor) -> Result<Self, Error> {
        let spec = vendor.pick(&SPECS);
        let library = device.interop().load(spec)?;
        // SAFETY: it is that vendor's library.
        let (functions, statistics) =
            unsafe { (Functions::find(&library, vendor)?, Statistics::find(&library, vendor)) };
        Ok(Self { name: spec.name, functions, statistics: statistics.ok() })
    }

    /// Such as 22304 for 2.23.4.
    fn version(&self) -> Result<c_int, Fault> {
        let (call, mut version) = (self.functions.version, 0);
        // SAFETY: it writes one integer.
        self.outcome(call.name, unsafe { (call.pointer)(&mut version) }).map(|_| version)
    }

    /// Fails if the library would block a call until other ranks arrive, where no timeout reaches it.
    pub(super) fn check_keeps_timeouts(&self) -> Result<(), Fault> {
        let refuse = |message: String| Err(Error::InvalidArgument(message).into());
        let blocking = std::env::var_os("NCCL_COMM_BLOCKING");
        if let Some(value) = blocking.filter(|value| !value.is_empty() && value != "0") {
            return refuse(format!(
                "NCCL_COMM_BLOCKING is {value:?}, with which no timeout can be kept: unset it"
            ));
        }
        let version = self.version()?;
        // Earlier releases write into other ranks' buffers after an abort, or block while they connect.
        if version < 22300 {
            return refuse(format!(
                "{} is release {}.{}, in which a failure can hang or corrupt memory: install 2.23 or later",
                self.name,
                version / 10000,
                version / 100 % 100
            ));
        }
        Ok(())
    }

    /// Whether what `call` began has ended.
    pub(super) fn outcome(&self, call: &str, status: Status) -> Result<bool, Fault> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both take any argument, and give a C string of the library's that lives for good.
        let [cause, detail] = unsafe {
            [(self.functions.error_string.pointer)(status), (self.functions.last_error.pointer)(0)]
                .map(|text| if text.is_null() { "".into() } else { CStr::from_ptr(text).to_string_lossy() })
        };
        let detail = if detail.is_empty() { String::new() } else { format!(" ({})", detail.trim()) };
        let name = self.name;
        Err(Fault::Library(format!(
            "{name}'s {call} gave status {status}: {cause}{detail}. NCCL_DEBUG=WARN tells more"
        )))
    }
}

/// One call's data, at device addresses. What is changed in place is the output.
#[derive(Clone, Copy)]
pub(super) struct Movement {
    pub pattern: Pattern,
    pub element: Type,
    pub count: usize,
    pub input: u64,
    pub output: u64,
}

pub(super) struct Link {
    pub api: Api,
    pub device: Device,
    pub size: usize,
    handle: Mutex<Option<Handle>>,
    pub memory: Mutex<Option<LibraryMemory>>,
}

impl Link {
    pub(super) fn new(api: Api, device: &Device, handle: Handle, size: usize) -> Self {
        let memory = Mutex::new(Some(device.interop().library_memory(api.name)));
        Self { api, device: device.clone(), size, handle: Mutex::new(Some(handle)), memory }
    }

    /// Makes calls on the handle, with the device current.
    pub(super) fn with<R>(&self, calls: impl FnOnce(Handle) -> Result<R, Fault>) -> Result<R, Fault> {
        let aborted = || Fault::Library(format!("{}'s communicator has been aborted", self.api.name));
        self.device.interop().while_current(|| {
            let handle = lock(&self.handle);
            calls(handle.ok_or_else(aborted)?)
        })?
    }

    /// The handle, for the one caller who ends the communicator.
    pub(super) fn take(&self) -> Option<Handle> {
        lock(&self.handle).take()
    }

    /// Whether the communicator is ready for a call. It fails on an asynchronous error.
    pub(super) fn is_ready(&self) -> Result<bool, Fault> {
        let Functions { async_error, count, .. } = self.api.functions;
        self.with(|handle| {
            let mut status = SUCCESS;
            // SAFETY: the handle is live (rule 2), and it writes a local.
            self.api.outcome(async_error.name, unsafe { (async_error.pointer)(handle, &mut status) })?;
            if !self.api.outcome(async_error.name, status)? {
                return Ok(false);
            }
            // Before 2.26 a job that has ended is retired only by the communicator's next call (rule 4).
            // SAFETY: as above.
            self.api.outcome(count.name, unsafe { (count.pointer)(handle, &mut 0) })
        })
    }

    /// Makes a call that can wait for the device, and counts it. It is one that cannot be left out, so it is made
    /// exactly once even where the runtime refuses such waits, or the device has failed.
    pub(super) fn counted<R>(&self, call: &'static str, work: impl Fn() -> R) -> R {
        let mut outcome = None;
        let _ = self.device.interop().may_wait(call, || outcome = Some(work()));
        outcome.unwrap_or_else(work)
    }

    pub(super) fn set_memory(&self, bytes: u64) {
        lock(&self.memory).iter().for_each(|memory| memory.set(bytes));
    }

    /// Tells the ledger what the library says it holds, if it can say.
    fn count_memory(&self) -> Result<(), Fault> {
        let Some(statistics) = self.api.statistics else { return Ok(()) };
        let mut bytes = 0;
        // SAFETY: the handle is live (rule 2), and it writes a local.
        if self.with(|handle| Ok(unsafe { (statistics.memory.pointer)(handle, TOTAL_MEMORY, &mut bytes) }))?
            == SUCCESS
        {
            self.set_memory(bytes);
        }
        Ok(())
    }

    /// Issues the movements as one group, and **blocks** until they are on the stream. That is at once, unless
    /// the library must first connect to other ranks. `look` is told how long that has taken, and may end it.
    ///
    /// # Safety
    /// It is the device's turn. The stream is live, and the addresses are those of buffers of the device that fit
    /// their movements, and stay valid until the stream has passed this point.
    pub(super) unsafe fn issue(
        &self,
        movements: &[Movement],
        stream: RawStream,
        watch: Watch<'_>,
        look: impl Fn(Duration) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let Functions { group_start, group_end, .. } = self.api.functions;
        // SAFETY: the group is closed on this thread whatever happens within it. The rest is as the caller says.
        self.with(|handle| unsafe {
            self.api.outcome(group_start.name, (group_start.pointer)())?;
            let added = movements.iter().try_for_each(|movement| self.add(movement, handle, stream));
            let ended = self.api.outcome(group_end.name, (group_end.pointer)());
            added.and(ended)
        })?;
        let (start, mut is_ready) = (Instant::now(), false);
        watch.until(|| {
            is_ready = self.is_ready()?;
            Ok(is_ready || start.elapsed() > PROMPT)
        })?;
        if !is_ready {
            self.counted(group_end.name, || {
                watch.until(|| look(start.elapsed()).and_then(|()| self.is_ready()))
            })?;
        }
        self.count_memory()
    }

    /// # Safety
    /// As for [`Self::issue`], within its group.
    unsafe fn add(&self, movement: &Movement, handle: Handle, stream: RawStream) -> Result<(), Fault> {
        let (Movement { pattern, element, count, input, output }, f) = (*movement, &self.api.functions);
        let at = |address: u64, offset: usize| {
            std::ptr::with_exposed_provenance_mut::<c_void>(address as usize + offset)
        };
        let (kind, source, target) = (data_type(element).0, at(input, 0), at(output, 0));
        macro_rules! call {
            ($function:ident($($argument:expr),*)) => {
                // SAFETY: the handle is live (rule 2), and the caller vouches for the stream and the buffers.
                self.api.outcome(f.$function.name, unsafe { (f.$function.pointer)($($argument,)* handle, stream) }).map(drop)
            };
        }
        let send = |Half { peer, count }, offset| call!(send(at(input, offset), count, kind, peer as c_int));
        let receive =
            |Half { peer, count }, offset| call!(receive(at(output, offset), count, kind, peer as c_int));
        match pattern {
            Pattern::AllReduce(how) => call!(all_reduce(target, target, count, kind, operator(how).0)),
            Pattern::ReduceScatter(how) => {
                call!(reduce_scatter(source, target, count, kind, operator(how).0))
            }
            Pattern::AllGather => call!(all_gather(source, target, count, kind)),
            Pattern::Broadcast { root } => call!(broadcast(target, target, count, kind, root as c_int)),
            Pattern::AllToAll => (0..self.size).try_for_each(|peer| {
                let (half, offset) = (Half { peer, count }, peer * count * element.bytes());
                send(half, offset).and_then(|()| receive(half, offset))
            }),
            Pattern::Transfer { send: out, receive: back } => out
                .map_or(Ok(()), |half| send(half, 0))
                .and_then(|()| back.map_or(Ok(()), |half| receive(half, 0))),
        }
    }
}
