//! The handles and plain values that cross the backend traits.

use std::ops::RangeInclusive;
use std::sync::Arc;

/// An address in the one address space that the host and all devices share.
pub type Address = u64;

/// Work that a stream runs on the host. It must make no backend call.
pub type HostFunction = Box<dyn FnOnce() + Send>;

/// A host function that a graph can run on each launch. It must make no backend call.
pub type RepeatingHostFunction = Arc<dyn Fn() + Send + Sync>;

/// A vendor's stream handle. Vendors reuse the value of a destroyed stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawStream(pub usize);

impl RawStream {
    /// The device's default stream, which orders with every blocking stream.
    pub const DEFAULT: Self = Self(0);
    /// A second name for [`Self::DEFAULT`].
    pub const LEGACY: Self = Self(1);
    /// The calling thread's own blocking stream: one value, but another stream in each thread.
    pub const PER_THREAD: Self = Self(2);
}

/// A vendor's event handle.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawEvent(pub usize);

/// A vendor's handle to physical memory, which has no address until it is mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawPage(pub u64);

/// A backend's handle to an executable graph. It is not the vendor's own, and its value is reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawGraph(pub usize);

/// Names a plain allocation to another process. Its bytes can be sent by any means.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// The vendor library behind a backend.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Library {
    /// The file that the loader chose.
    pub path: String,
    /// The version of the API that it reports, such as `13.2`.
    pub version: String,
}

/// How a stream relates to the device's default stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamOrdering {
    /// It waits for earlier work on the default stream, and the default stream waits for it.
    Blocking,
    /// It has no implicit order with any other stream.
    NonBlocking,
}

/// The direction of a copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    /// From host memory to this device.
    ToDevice,
    /// From this device to host memory.
    ToHost,
    /// Within this device.
    Within,
    /// Between two open devices of this backend, by ordinal. It needs no peer access, but a GPU may
    /// refuse mapped memory that the stream's device was not granted: HIP always, and CUDA in a capture.
    Peer {
        /// The device that owns the source.
        from: usize,
        /// The device that owns the destination.
        to: usize,
    },
}

/// What never changes about a device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The device's index within its backend.
    pub ordinal: usize,
    /// The product name.
    pub model: String,
    /// The major and minor compute capability, where the driver gives one. On HIP, `gfx942` is (9, 4).
    pub capability: Option<(u32, u32)>,
    /// All of the device's memory.
    pub total_bytes: u64,
    /// The unit of pages and mappings, or `None` where memory cannot be mapped.
    pub page_granularity: Option<u64>,
    /// Whether the vendor's mapping calls exist and are mature enough to use without being asked to.
    pub maps_by_default: bool,
    /// Whether [`Device::synchronize`](crate::Device::synchronize) also invalidates other devices' captures.
    pub captures_span_devices: bool,
    /// Whether other threads' launches on the device block for as long as a free, pinned or not, waits for it.
    pub free_blocks_launches: bool,
    /// Whether [`Device::record_device_event`](crate::Device::record_device_event) exists.
    pub has_device_events: bool,
    /// Whether a host function may read and write device memory in place.
    pub host_accessible: bool,
    /// The stream priorities. A lower number is more urgent, and 0 is the default.
    pub priorities: RangeInclusive<i32>,
}

/// The driver's own account of a device's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryInfo {
    /// What nobody holds.
    pub free_bytes: u64,
    /// All of the device's memory.
    pub total_bytes: u64,
}
