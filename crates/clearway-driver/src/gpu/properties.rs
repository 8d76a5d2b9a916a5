//! Reads what never changes about a device.

use std::ffi::CStr;
use std::path::Path;

use super::context::Context;
use super::symbols::*;
use crate::{DeviceInfo, Result};

/// How WSL reaches its GPUs. Its mapping calls are reported to fail when memory is short.
const WSL_DEVICE: &str = "/dev/dxg";

/// The device's description, and the properties that its pages get.
pub(super) fn read(
    context: &Context,
    ordinal: usize,
    device: DeviceHandle,
) -> Result<(DeviceInfo, PageProperties)> {
    let (driver, what) = (&context.driver, format_args!("reading the device's properties"));
    let (mut name, mut total, mut least, mut greatest) = ([0u8; 256], 0, 0, 0);
    // SAFETY: the buffer is longer than the length given, and the other pointers are to live locals.
    unsafe {
        context.call(driver.core.device_name, what, |read| read(name.as_mut_ptr().cast(), 255, device))?;
        context.call(driver.core.total_memory, what, |read| read(&mut total, device))?;
        context.call(driver.core.priorities, what, |read| read(&mut least, &mut greatest))?;
    }

    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a live local.
        let read =
            driver.call(driver.core.attribute, what, |read| unsafe { read(&mut value, attribute, device) });
        read.ok().and(u32::try_from(value).ok())
    };
    let [major, minor] = driver.profile.capability.map(attribute);
    // A driver that does not know an attribute lacks the feature.
    let features = driver.vendor.page_features(&|which| attribute(which).is_some_and(|value| value != 0));
    let mut pages = PageProperties {
        kind: PAGE_PINNED,
        handle_types: 0,
        location: Location::of_device(ordinal),
        win32_metadata: 0,
        compression: 0,
        rdma_capable: 0,
        usage: 0,
        reserved: [0; 4],
    };
    let mut unit = 0;
    if let (Ok(mapping), Some(features)) = (&driver.mapping, features) {
        pages.handle_types = if features.exportable { HANDLE_DESCRIPTOR } else { 0 };
        pages.rdma_capable = features.rdma_capable.into();
        // NCCL registers only buffers on the recommended granularity, not the minimum.
        // SAFETY: both pointers are to live locals.
        context.call(mapping.granularity, what, |read| unsafe { read(&mut unit, &pages, RECOMMENDED) })?;
        // Only a page's creation tells whether the machine's fabric is set up.
        pages.handle_types |= features.fabric_handles;
    }

    let info = DeviceInfo {
        ordinal,
        model: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        capability: major.zip(minor),
        total_bytes: total as u64,
        page_granularity: (unit > 0).then_some(unit as u64),
        maps_by_default: unit > 0 && driver.profile.maps_by_default && !Path::new(WSL_DEVICE).exists(),
        captures_span_devices: driver.profile.captures_span_devices,
        free_blocks_launches: driver.profile.free_blocks_launches,
        has_device_events: driver.vendor.has_device_events(),
        host_accessible: false,
        priorities: greatest.min(least)..=least,
    };
    Ok((info, pages))
}
