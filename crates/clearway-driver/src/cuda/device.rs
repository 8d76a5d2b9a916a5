//! One CUDA device: each trait method as one driver call.
//!
//! Every pointer that a call writes through is to a live local of the type in `symbols`. The safety
//! notes below call that "a local".

use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, ptr, thread};

use super::context::Context;
use super::driver::Driver;
use super::symbols::*;
use crate::{
    Address, Device, DeviceInfo, Error, ErrorKind, HostFunction, MemoryInfo, RawEvent, RawPage, RawStream,
    Result, StreamOrdering, Transfer,
};

/// The driver has no wait with a deadline, so such a wait polls, with pauses that grow to this.
const LONGEST_PAUSE: Duration = Duration::from_micros(500);

pub(super) struct CudaDevice {
    context: Context,
    device: CUdevice,
    info: DeviceInfo,
    page_properties: CUmemAllocationProp,
}

fn location(ordinal: usize) -> CUmemLocation {
    CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal as c_int }
}

fn pointer(address: Address) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl CudaDevice {
    pub(super) fn open(driver: Arc<Driver>, ordinal: usize) -> Result<Self> {
        let device = driver.device("cuDeviceGet", ordinal)?;
        let context = Context::retain(driver.clone(), ordinal, device)?;
        let what = format_args!("reading the device's properties");
        let (mut name, mut total, mut least, mut greatest) = ([0u8; 256], 0, 0, 0);
        // SAFETY: the buffer is longer than the length given.
        context.call("cuDeviceGetName", what, |cu| unsafe {
            (cu.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device)
        })?;
        // SAFETY: it writes a local.
        let read_total = |cu: &Core| unsafe { (cu.cuDeviceTotalMem_v2)(&mut total, device) };
        context.call("cuDeviceTotalMem", what, read_total)?;
        // SAFETY: it writes two locals.
        context.call("cuCtxGetStreamPriorityRange", what, |cu| unsafe {
            (cu.cuCtxGetStreamPriorityRange)(&mut least, &mut greatest)
        })?;

        // A driver that does not know an attribute lacks the feature.
        let has = |attribute| {
            let mut value = 0;
            // SAFETY: it writes a local.
            let status = unsafe { (driver.core.cuDeviceGetAttribute)(&mut value, attribute, device) };
            status == CUDA_SUCCESS && value != 0
        };
        let exportable = has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
        let page_properties = CUmemAllocationProp {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: if exportable { CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR } else { 0 },
            location: location(ordinal),
            win32HandleMetaData: 0,
            allocFlags: AllocFlags {
                gpuDirectRDMACapable: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED).into(),
                ..AllocFlags::default()
            },
        };
        let mut granularity = 0;
        if let Ok(mapping) = &driver.mapping
            && has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
        {
            // NCCL registers only buffers on the recommended granularity, not the minimum.
            let option = CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
            // SAFETY: it reads one local and writes another.
            context.call("cuMemGetAllocationGranularity", what, |_| unsafe {
                (mapping.cuMemGetAllocationGranularity)(&mut granularity, &page_properties, option)
            })?;
        }

        let info = DeviceInfo {
            ordinal,
            model: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            total_bytes: total as u64,
            page_granularity: (granularity > 0).then_some(granularity as u64),
            has_device_events: driver.context_events.is_ok(),
            host_accessible: false,
            priorities: greatest.min(least)..=least,
        };
        Ok(Self { context, device, info, page_properties })
    }

    /// The driver, for a call that has checks of its own to make first.
    fn admitted(&self, call: &'static str) -> Result<&Driver> {
        self.context.admit(call).map(|()| &*self.context.driver)
    }

    fn mapping_call(
        &self,
        call: &'static str,
        what: fmt::Arguments<'_>,
        body: impl FnOnce(&Mapping) -> CUresult,
    ) -> Result<()> {
        let cause = match &self.admitted(call)?.mapping {
            Ok(mapping) if self.info.page_granularity.is_some() => {
                return self.context.call(call, what, |_| body(mapping));
            }
            Ok(_) => "the device has no virtual memory management".into(),
            Err(symbol) => format!("the driver has no {symbol}"),
        };
        Err(Error::new(
            ErrorKind::Unsupported,
            call,
            format!("{self:?} cannot map memory: {cause}. Use plain allocations"),
        ))
    }

    fn invalid(&self, call: &'static str, message: String) -> Error {
        self.context.admit(call).err().unwrap_or_else(|| Error::new(ErrorKind::Invalid, call, message))
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fault(&self) -> Option<Error> {
        self.context.fault()
    }

    fn synchronize(&self) -> Result<()> {
        let what = format_args!("waiting for all work");
        // SAFETY: it takes no argument.
        self.context.ask("cuCtxSynchronize", what, |cu| unsafe { (cu.cuCtxSynchronize)() }).map(drop)
    }

    fn create_stream(&self, ordering: StreamOrdering, priority: i32) -> Result<RawStream> {
        let flags = if ordering == StreamOrdering::NonBlocking { CU_STREAM_NON_BLOCKING } else { 0 };
        let priority = priority.clamp(*self.info.priorities.start(), *self.info.priorities.end());
        let mut stream = 0;
        // SAFETY: it writes a local.
        self.context.call("cuStreamCreateWithPriority", format_args!("creating a stream"), |cu| unsafe {
            (cu.cuStreamCreateWithPriority)(&mut stream, flags, priority)
        })?;
        Ok(RawStream(stream))
    }

    unsafe fn destroy_stream(&self, RawStream(stream): RawStream) -> Result<()> {
        let what = format_args!("destroying stream {stream:#x}");
        // SAFETY: the caller gives up a live handle.
        self.context.call("cuStreamDestroy", what, |cu| unsafe { (cu.cuStreamDestroy_v2)(stream) })
    }

    unsafe fn describe_stream(&self, RawStream(stream): RawStream) -> Result<(StreamOrdering, i32)> {
        let what = format_args!("examining stream {stream:#x}");
        let (mut owner, mut flags, mut priority) = (0, 0, 0);
        // SAFETY: the caller's handle is live, and it writes a local.
        self.context.call("cuStreamGetCtx", what, |cu| unsafe { (cu.cuStreamGetCtx)(stream, &mut owner) })?;
        if owner != self.context.raw {
            let message = format!(
                "stream {stream:#x} is not of the primary context of {self:?}. Use it on its own device"
            );
            return Err(self.invalid("cuStreamGetCtx", message));
        }
        // SAFETY: as above.
        let read_flags = |cu: &Core| unsafe { (cu.cuStreamGetFlags)(stream, &mut flags) };
        self.context.call("cuStreamGetFlags", what, read_flags)?;
        // SAFETY: as above.
        self.context.call("cuStreamGetPriority", what, |cu| unsafe {
            (cu.cuStreamGetPriority)(stream, &mut priority)
        })?;
        let blocking = flags & CU_STREAM_NON_BLOCKING == 0;
        Ok((if blocking { StreamOrdering::Blocking } else { StreamOrdering::NonBlocking }, priority))
    }

    unsafe fn query_stream(&self, RawStream(stream): RawStream) -> Result<bool> {
        let what = format_args!("querying stream {stream:#x}");
        // SAFETY: the caller's handle is live.
        self.context.ask("cuStreamQuery", what, |cu| unsafe { (cu.cuStreamQuery)(stream) })
    }

    unsafe fn stream_wait_event(
        &self,
        RawStream(stream): RawStream,
        RawEvent(event): RawEvent,
    ) -> Result<()> {
        let what = format_args!("making stream {stream:#x} wait for event {event:#x}");
        // SAFETY: the caller's handles are live.
        self.context.call("cuStreamWaitEvent", what, |cu| unsafe { (cu.cuStreamWaitEvent)(stream, event, 0) })
    }

    unsafe fn launch_host_function(
        &self,
        RawStream(stream): RawStream,
        function: HostFunction,
    ) -> Result<()> {
        // SAFETY: the caller's handle is live.
        unsafe { self.context.launch(stream, function) }
    }

    fn create_event(&self, timing: bool) -> Result<RawEvent> {
        let (mut event, flags) = (0, if timing { 0 } else { CU_EVENT_DISABLE_TIMING });
        let what = format_args!("creating an event");
        // SAFETY: it writes a local.
        self.context.call("cuEventCreate", what, |cu| unsafe { (cu.cuEventCreate)(&mut event, flags) })?;
        Ok(RawEvent(event))
    }

    unsafe fn destroy_event(&self, RawEvent(event): RawEvent) -> Result<()> {
        let what = format_args!("destroying event {event:#x}");
        // SAFETY: the caller gives up a live handle.
        self.context.call("cuEventDestroy", what, |cu| unsafe { (cu.cuEventDestroy_v2)(event) })
    }

    unsafe fn record_event(&self, RawEvent(event): RawEvent, RawStream(stream): RawStream) -> Result<()> {
        let what = format_args!("recording event {event:#x} in stream {stream:#x}");
        // SAFETY: the caller's handles are live.
        self.context.call("cuEventRecord", what, |cu| unsafe { (cu.cuEventRecord)(event, stream) })
    }

    unsafe fn record_device_event(&self, RawEvent(event): RawEvent) -> Result<()> {
        const CALL: &str = "cuCtxRecordEvent";
        let table = self.admitted(CALL)?.context_events.as_ref().map_err(|symbol| {
            let message =
                format!("the driver has no {symbol}. Record an event on each stream, or update to CUDA 12.5");
            Error::new(ErrorKind::Unsupported, CALL, message)
        })?;
        let what = format_args!("recording event {event:#x} over all streams");
        // SAFETY: the caller's handle is live, and our context is retained for good.
        self.context.call(CALL, what, |_| unsafe { (table.cuCtxRecordEvent)(self.context.raw, event) })
    }

    unsafe fn query_event(&self, RawEvent(event): RawEvent) -> Result<bool> {
        let what = format_args!("querying event {event:#x}");
        // SAFETY: the caller's handle is live.
        self.context.ask("cuEventQuery", what, |cu| unsafe { (cu.cuEventQuery)(event) })
    }

    unsafe fn wait_event(&self, event: RawEvent, timeout: Option<Duration>) -> Result<bool> {
        let Some(deadline) = timeout.and_then(|timeout| Instant::now().checked_add(timeout)) else {
            let what = format_args!("waiting for event {:#x}", event.0);
            // SAFETY: the caller's handle is live.
            return self
                .context
                .ask("cuEventSynchronize", what, |cu| unsafe { (cu.cuEventSynchronize)(event.0) });
        };
        let mut pause = Duration::from_micros(1);
        // SAFETY: the caller's handle is live.
        while !unsafe { self.query_event(event) }? {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Ok(false);
            }
            thread::sleep(pause.min(left));
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        Ok(true)
    }

    unsafe fn elapsed(&self, RawEvent(start): RawEvent, RawEvent(end): RawEvent) -> Result<Option<Duration>> {
        let what = format_args!("comparing events {start:#x} and {end:#x}, which need timing and a record,");
        let mut milliseconds = 0.0;
        // SAFETY: the caller's handles are live, and it writes a local.
        let ended = self.context.ask("cuEventElapsedTime", what, |cu| unsafe {
            (cu.cuEventElapsedTime)(&mut milliseconds, start, end)
        })?;
        // The time is negative if `end` ended first.
        Ok(ended.then(|| Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default()))
    }

    unsafe fn copy(
        &self,
        RawStream(stream): RawStream,
        transfer: Transfer,
        to: Address,
        from: Address,
        bytes: u64,
    ) -> Result<()> {
        let what = format_args!("copying {bytes} bytes from {from:#x} to {to:#x}");
        let length = bytes as usize;
        match transfer {
            // SAFETY: the caller's handle is live, and it keeps both ranges valid until the copy ends.
            Transfer::ToDevice => self.context.call("cuMemcpyHtoDAsync", what, |cu| unsafe {
                (cu.cuMemcpyHtoDAsync_v2)(to, pointer(from), length, stream)
            }),
            // SAFETY: as above.
            Transfer::ToHost => self.context.call("cuMemcpyDtoHAsync", what, |cu| unsafe {
                (cu.cuMemcpyDtoHAsync_v2)(pointer(to), from, length, stream)
            }),
            // SAFETY: as above.
            Transfer::Within => self.context.call("cuMemcpyDtoDAsync", what, |cu| unsafe {
                (cu.cuMemcpyDtoDAsync_v2)(to, from, length, stream)
            }),
            Transfer::Peer { from: source, to: destination } => {
                const CALL: &str = "cuMemcpyPeerAsync";
                let driver = self.admitted(CALL)?;
                let (source, destination) =
                    (driver.open_context(CALL, source)?, driver.open_context(CALL, destination)?);
                // SAFETY: as above, and both contexts are retained for good.
                self.context.call(CALL, what, |cu| unsafe {
                    (cu.cuMemcpyPeerAsync)(to, destination, from, source, length, stream)
                })
            }
        }
    }

    unsafe fn memset(&self, RawStream(stream): RawStream, to: Address, value: u8, bytes: u64) -> Result<()> {
        // SAFETY: the caller's handle is live, and it keeps the range valid until the fill ends.
        self.context.call("cuMemsetD8Async", format_args!("filling {bytes} bytes at {to:#x}"), |cu| unsafe {
            (cu.cuMemsetD8Async)(to, value, bytes as usize, stream)
        })
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let (what, mut free, mut total) = (format_args!("asking for the free memory"), 0, 0);
        // SAFETY: it writes two locals.
        let read = |cu: &Core| unsafe { (cu.cuMemGetInfo_v2)(&mut free, &mut total) };
        self.context.call("cuMemGetInfo", what, read)?;
        Ok(MemoryInfo { free_bytes: free as u64, total_bytes: total as u64 })
    }

    fn allocate(&self, bytes: u64) -> Result<Address> {
        let (what, mut address) = (format_args!("allocating {bytes} bytes"), 0);
        // SAFETY: it writes a local.
        let allocate = |cu: &Core| unsafe { (cu.cuMemAlloc_v2)(&mut address, bytes as usize) };
        self.context.call("cuMemAlloc", what, allocate)?;
        Ok(address)
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        // SAFETY: the caller gives up an allocation of its own.
        self.context.call("cuMemFree", format_args!("freeing {address:#x}"), |cu| unsafe {
            (cu.cuMemFree_v2)(address)
        })
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Address> {
        const CALL: &str = "cuMemHostAlloc";
        // The driver would succeed, with a null address.
        if bytes == 0 {
            return Err(self.invalid(CALL, "0 bytes were asked for. Ask for at least 1".into()));
        }
        // The driver may pack small allocations together, off the page boundaries that the trait promises.
        let whole_pages =
            (bytes as usize).checked_next_multiple_of(rustix::param::page_size()).unwrap_or(usize::MAX);
        let mut address = ptr::null_mut();
        // SAFETY: it writes a local.
        self.context.call(CALL, format_args!("allocating {bytes} bytes of pinned memory"), |cu| unsafe {
            (cu.cuMemHostAlloc)(&mut address, whole_pages, CU_MEMHOSTALLOC_PORTABLE)
        })?;
        Ok(address.expose_provenance() as Address)
    }

    unsafe fn free_pinned(&self, address: Address) -> Result<()> {
        let what = format_args!("freeing the pinned memory at {address:#x}");
        // SAFETY: the caller gives up an allocation of its own.
        self.context.call("cuMemFreeHost", what, |cu| unsafe { (cu.cuMemFreeHost)(pointer(address)) })
    }

    fn reserve_addresses(&self, bytes: u64) -> Result<Address> {
        let (mut address, alignment) = (0, self.info.page_granularity.unwrap_or(0) as usize);
        let what = format_args!("reserving {bytes} bytes of addresses");
        // SAFETY: it writes a local.
        self.mapping_call("cuMemAddressReserve", what, |cu| unsafe {
            (cu.cuMemAddressReserve)(&mut address, bytes as usize, alignment, 0, 0)
        })?;
        Ok(address)
    }

    unsafe fn free_addresses(&self, address: Address, bytes: u64) -> Result<()> {
        let what = format_args!("freeing {bytes} bytes of addresses at {address:#x}");
        // SAFETY: the caller gives up a reservation of its own.
        self.mapping_call("cuMemAddressFree", what, |cu| unsafe {
            (cu.cuMemAddressFree)(address, bytes as usize)
        })
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        let mut page = 0;
        // SAFETY: it reads a field of ours and writes a local.
        self.mapping_call("cuMemCreate", format_args!("creating a page of {bytes} bytes"), |cu| unsafe {
            (cu.cuMemCreate)(&mut page, bytes as usize, &self.page_properties, 0)
        })?;
        Ok(RawPage(page))
    }

    unsafe fn release_page(&self, RawPage(page): RawPage) -> Result<()> {
        // SAFETY: the caller gives up a live handle.
        self.mapping_call("cuMemRelease", format_args!("releasing page {page:#x}"), |cu| unsafe {
            (cu.cuMemRelease)(page)
        })
    }

    unsafe fn map(&self, address: Address, bytes: u64, RawPage(page): RawPage) -> Result<()> {
        let what = format_args!("mapping {bytes} bytes of page {page:#x} at {address:#x}");
        // SAFETY: the caller's handle is live, and the range is its own.
        self.mapping_call("cuMemMap", what, |cu| unsafe {
            (cu.cuMemMap)(address, bytes as usize, 0, page, 0)
        })
    }

    unsafe fn set_access(&self, address: Address, bytes: u64, peers: &[usize]) -> Result<()> {
        const CALL: &str = "cuMemSetAccess";
        let driver = self.admitted(CALL)?;
        peers.iter().try_for_each(|&peer| driver.check_ordinal(CALL, peer))?;
        let users =
            (0..driver.device_count()).filter(|user| *user == self.info.ordinal || peers.contains(user));
        let access: Vec<_> = users
            .map(|user| CUmemAccessDesc {
                location: location(user),
                flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            })
            .collect();
        // SAFETY: the mappings are the caller's, and the count is that of the descriptors.
        self.mapping_call(
            CALL,
            format_args!("granting access to {bytes} bytes at {address:#x}"),
            |cu| unsafe { (cu.cuMemSetAccess)(address, bytes as usize, access.as_ptr(), access.len()) },
        )
    }

    unsafe fn unmap(&self, address: Address, bytes: u64) -> Result<()> {
        let what = format_args!("unmapping {bytes} bytes at {address:#x}");
        // SAFETY: the mappings are the caller's, and no work uses them.
        self.mapping_call("cuMemUnmap", what, |cu| unsafe { (cu.cuMemUnmap)(address, bytes as usize) })
    }

    fn can_access_peer(&self, owner: usize) -> Result<bool> {
        const CALL: &str = "cuDeviceCanAccessPeer";
        let (peer, mut can) = (self.admitted(CALL)?.device(CALL, owner)?, 0);
        // SAFETY: it writes a local.
        self.context.call(CALL, format_args!("asking about access to cuda:{owner}"), |cu| unsafe {
            (cu.cuDeviceCanAccessPeer)(&mut can, self.device, peer)
        })?;
        Ok(can != 0)
    }

    fn enable_peer_access(&self, owner: usize) -> Result<()> {
        const CALL: &str = "cuCtxEnablePeerAccess";
        let peer = self.admitted(CALL)?.open_context(CALL, owner)?;
        if owner == self.info.ordinal {
            return Err(self.invalid(CALL, format!("{self:?} is not its own peer. Name another device")));
        }
        self.context.call(CALL, format_args!("enabling access to cuda:{owner}"), |cu| {
            // SAFETY: the peer's context is retained for good.
            match unsafe { (cu.cuCtxEnablePeerAccess)(peer, 0) } {
                CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => CUDA_SUCCESS,
                status => status,
            }
        })
    }
}

impl fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.info.ordinal)
    }
}
