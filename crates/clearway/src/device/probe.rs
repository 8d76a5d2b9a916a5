//! Tries a driver's mapping calls before trusting them, where the vendor has not vouched for them.

use std::time::{Duration, Instant};

use clearway_driver::{Device, Error, ErrorKind, RawPage, RawStream, Result, StreamOrdering, Transfer};
use clearway_queue::sync::Backoff;
use clearway_queue::twice;

const TIMEOUT: Duration = Duration::from_secs(10);

/// What the probe has from the driver.
struct Probe<'a> {
    device: &'a dyn Device,
    page: u64,
    stream: RawStream,
    addresses: Option<u64>,
    pages: Vec<RawPage>,
    mapped: Vec<u64>,
}

/// Moves a page and unmaps its old place beside another, and says what went wrong, if anything. Its
/// unmapping can wait for the device. It leaks its 4 MiB if its own work does not end.
pub(crate) fn mapping_fault(device: &dyn Device, granularity: u64) -> Result<Option<&'static str>> {
    let (page, start) = ((2u64 << 20).next_multiple_of(granularity.max(1)), Instant::now());
    let stream = device.create_stream(StreamOrdering::NonBlocking, 0)?;
    let mut probe = Probe { device, page, stream, addresses: None, pages: Vec::new(), mapped: Vec::new() };
    let verdict = probe.run();
    let released = probe.release(start);
    verdict.and_then(|verdict| released.map(|()| verdict))
}

impl Probe<'_> {
    fn run(&mut self) -> Result<Option<&'static str>> {
        let Self { device, page, stream, .. } = *self;
        let start = *self.addresses.insert(device.reserve_addresses(3 * page)?);
        let [old, neighbour, new] = [0, 1, 2].map(|index| start + index * page);
        let mut create = || device.create_page(page).inspect(|&made| self.pages.push(made));
        let (moving, staying) = (create()?, create()?);
        // SAFETY: the stream, the reservation and the pages are ours. Each range is mapped before it is used,
        // and `holds` returns only once all work so far has ended, so none is unmapped under work.
        unsafe {
            let mut map =
                |address, handle| device.map(address, page, handle).map(|()| self.mapped.push(address));
            map(old, moving)?;
            map(neighbour, staying)?;
            device.set_access(old, 2 * page, &[])?;
            device.memset(stream, old, 1, page)?;
            device.memset(stream, neighbour, 2, page)?;
            let written = holds(device, stream, old, page, 1)?;
            map(new, moving)?;
            device.set_access(new, page, &[])?;
            let moved = holds(device, stream, new, page, 1)?;
            device.unmap(old, page)?;
            self.mapped.retain(|&address| address != old);
            let intact = holds(device, stream, neighbour, page, 2)? && holds(device, stream, new, page, 1)?;
            let faults = [
                (written, "mapped memory did not keep what was written to it"),
                (moved, "a page read differently at its second address"),
                (intact, "unmapping one page damaged another"),
            ];
            Ok(faults.into_iter().find_map(|(passed, fault)| (!passed).then_some(fault)))
        }
    }

    fn release(self, start: Instant) -> Result<()> {
        let (Self { device, page, stream, addresses, pages, mapped }, mut backoff) = (self, Backoff::new());
        // SAFETY: all of it is ours and is not used again. Nothing is unmapped before the stream is idle.
        unsafe {
            while !twice(|| device.query_stream(stream))? {
                if start.elapsed() > TIMEOUT {
                    return Ok(());
                }
                backoff.sleep();
            }
            mapped.into_iter().try_for_each(|address| twice(|| device.unmap(address, page)))?;
            pages.into_iter().try_for_each(|handle| twice(|| device.release_page(handle)))?;
            let freed = addresses.map_or(Ok(()), |start| device.free_addresses(start, 3 * page));
            device.destroy_stream(stream).and(freed)
        }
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
        let ended = ended.and_then(|()| device.wait_event(event, Some(TIMEOUT)));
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
