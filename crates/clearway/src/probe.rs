//! Tries a driver's mapping calls before trusting them, where the vendor has not vouched for them.

use std::time::Duration;

use clearway_driver::{Device, Error, ErrorKind, RawStream, Result, StreamOrdering, Transfer};

const PATIENCE: Duration = Duration::from_secs(10);

/// Moves a page and unmaps its old place beside another, and says what went wrong, if anything. Its
/// unmapping can wait for the device. A failed call leaks the probe's 4 MiB.
pub(crate) fn mapping_fault(device: &dyn Device, granularity: u64) -> Result<Option<&'static str>> {
    let page = (2u64 << 20).next_multiple_of(granularity.max(1));
    let stream = device.create_stream(StreamOrdering::NonBlocking, 0)?;
    let start = device.reserve_addresses(3 * page)?;
    let [old, neighbour, new] = [0, 1, 2].map(|index| start + index * page);
    let (moving, staying) = (device.create_page(page)?, device.create_page(page)?);
    // SAFETY: the stream, the reservation and the pages are ours. Each range is mapped before it is used,
    // and `holds` returns only once all work so far has ended, so none is unmapped under work.
    unsafe {
        device.map(old, page, moving)?;
        device.map(neighbour, page, staying)?;
        device.set_access(old, 2 * page, &[])?;
        device.memset(stream, old, 1, page)?;
        device.memset(stream, neighbour, 2, page)?;
        let written = holds(device, stream, old, page, 1)?;
        device.map(new, page, moving)?;
        device.set_access(new, page, &[])?;
        let moved = holds(device, stream, new, page, 1)?;
        device.unmap(old, page)?;
        let intact = holds(device, stream, neighbour, page, 2)? && holds(device, stream, new, page, 1)?;
        [neighbour, new].into_iter().try_for_each(|address| device.unmap(address, page))?;
        [moving, staying].into_iter().try_for_each(|handle| device.release_page(handle))?;
        device.free_addresses(start, 3 * page)?;
        device.destroy_stream(stream)?;
        let faults = [
            (written, "mapped memory did not keep what was written to it"),
            (moved, "a page read differently at its second address"),
            (intact, "unmapping one page damaged another"),
        ];
        Ok(faults.into_iter().find_map(|(passed, fault)| (!passed).then_some(fault)))
    }
}

/// Whether each byte of a range has `value`, after the stream's work so far.
///
/// # Safety
/// The stream is live, and the range is mapped.
unsafe fn holds(device: &dyn Device, stream: RawStream, address: u64, bytes: u64, value: u8) -> Result<bool> {
    let mut copy = vec![!value; bytes as usize];
    let event = device.create_event(false)?;
    // SAFETY: the caller vouches for the stream and the range. The vector is leaked unless the copy ends.
    let ended = unsafe {
        let queued = device.copy(
            stream,
            Transfer::ToHost,
            copy.as_mut_ptr().expose_provenance() as u64,
            address,
            bytes,
        );
        let ended = queued.and_then(|()| device.record_event(event, stream));
        let ended = ended.and_then(|()| device.wait_event(event, Some(PATIENCE)));
        device.destroy_event(event).and(ended)
    };
    if ended != Ok(true) {
        std::mem::forget(copy);
        return ended.and(Err(Error::new(
            ErrorKind::Other,
            "the mapping probe",
            "its copy did not end in 10 s",
        )));
    }
    Ok(copy.iter().all(|&byte| byte == value))
}
